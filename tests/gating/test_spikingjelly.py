"""Gated SpikingJelly nodes against SpikingJelly's own."""

import ast
import copy
import inspect
import pickle

import pytest
import torch
from catalogue import SPIKINGJELLY, N
from hypothesis import given, settings
from hypothesis import strategies as st
from pairs import recordings
from torch import nn
from torch.utils._pytree import tree_map_only

import snn_rhythm as sr
import snn_rhythm_adapters.spikingjelly
from snn_rhythm.testing import check_conformance

pytest.importorskip("spikingjelly")
from spikingjelly.activation_based import functional, layer, neuron, surrogate

RHYTHM = {"period": (2, 5), "duty": 0.5}
X = 3 * torch.rand(14, 3, 4, generator=torch.Generator().manual_seed(0))


def run(net, x, mode):
    functional.set_step_mode(net, mode)
    return net(x) if mode == "m" else torch.stack([net(step) for step in x])


def with_gradients(y, *leaves):
    return y, torch.autograd.grad((y * torch.linspace(-1, 2, y.numel()).view_as(y)).sum(), leaves)


@settings(max_examples=40)
@given(
    node=st.sampled_from([neuron.IFNode, neuron.LIFNode, neuron.ParametricLIFNode]),
    options=st.fixed_dictionaries(
        {
            "v_reset": st.sampled_from([None, 0.0, -0.3]),
            "detach_reset": st.booleans(),
            "surrogate_function": st.sampled_from([surrogate.Sigmoid(), surrogate.ATan()]),
        }
    ),
    decay_input=st.booleans(),
    mode=st.sampled_from("sm"),
)
def test_a_gated_node_is_the_bare_one_in_its_own_time(node, options, decay_input, mode):
    bare = node(**options, **({} if node is neuron.IFNode else {"decay_input": decay_input}))
    gated, x = sr.gate(copy.deepcopy(bare), sr.Rhythm.from_steps(5, 3, 1)), X.clone().requires_grad_()
    on = (torch.arange(len(x)) - 1) % 5 < 3
    y = torch.cat([run(gated, x[:8], mode), run(gated, x[8:], mode)])
    expected = with_gradients(run(bare, x[on], mode), x, *bare.parameters())
    torch.testing.assert_close(with_gradients(y[on], x, *gated.parameters()), expected)
    torch.testing.assert_close(gated.v, bare.v)
    assert y.any() and not y[~on].any()


def dense():
    layers = layer.Linear(4, 8), neuron.LIFNode(v_threshold=0.3), layer.Linear(8, 6), neuron.IFNode(0.2)
    return sr.gate_model(nn.Sequential(*layers, layer.Linear(6, 2)), **RHYTHM)


@pytest.mark.parametrize("mode", "sm")
@pytest.mark.parametrize("reset", [functional.reset_net, sr.reset])
def test_a_reset_rewinds_the_clock_and_detaching_does_not(mode, reset):
    net = dense()
    whole = run(net, X, mode)
    reset(net)
    first = run(net, X[:7], mode)
    functional.detach_net(net)
    torch.testing.assert_close(torch.cat([first, run(net, X[7:], mode)]), whole)


def test_a_gated_network_can_be_pickled():
    net = dense()
    assert torch.equal(run(pickle.loads(pickle.dumps(net)), X, "m"), run(net, X, "m"))


def test_stored_potentials_are_held():
    node = sr.gate(neuron.IFNode(9.0, step_mode="m", store_v_seq=True), sr.Rhythm.from_steps(2, 1))
    node(torch.ones(5, 1, 1))
    assert node.v_seq.flatten().tolist() == [1, 1, 2, 2, 3]


class Convolutional(nn.Module):
    """In the manner of SpikingJelly's tutorials: a still image, repeated, through multi-step layers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(layer.Conv2d(1, 4, 3, padding=1), neuron.IFNode(0.5), layer.MaxPool2d(2)),
            *(layer.Conv2d(4, 4, 3), neuron.ParametricLIFNode(v_threshold=0.1), layer.Flatten()),
            *(layer.Linear(16, 2), neuron.IFNode(0.1)),
        )
        functional.set_step_mode(self, "m")

    def forward(self, x):
        functional.reset_net(self)
        return self.layers(x.unsqueeze(0).repeat(8, 1, 1, 1, 1)).mean(0)


@pytest.mark.parametrize("batch", [1, 3])
def test_compile_fuses_a_convolutional_network(batch):
    x = torch.rand(batch, 1, 8, 8)
    net = sr.gate_model(Convolutional(), x)
    fast, weights = sr.compile(net, "fused"), list(net.parameters())
    for _ in range(2):
        torch.testing.assert_close(with_gradients(fast(x), *weights), with_gradients(net(x), *weights))
    rows = {row.name: row for row in fast.explain(x)}
    assert "once" in rows["layers.0"].reason
    assert {rows[f"layers.{at}"].engine for at in (1, 2, 3, 4, 6, 7)} == {"fused"}


def test_a_model_that_resets_itself_is_not_recorded_at_every_call(monkeypatch):
    x = torch.rand(3, 1, 8, 8)
    fast, made = sr.compile(sr.gate_model(Convolutional(), x), "fused"), recordings(monkeypatch)
    for _ in range(5):
        fast(x)
    assert len(made) <= 2  # Its state is a number at first, and a tensor from then on.


@pytest.mark.parametrize("mode", "sm")
def test_compile_carries_the_state_until_a_reset(mode):
    net = dense()
    expected = with_gradients(run(net, X, mode), *net.parameters())
    fast = sr.compile(net if mode == "m" else lambda x: torch.stack([net(step) for step in x]), "fused")
    for _ in range(2):
        functional.reset_net(net)
        torch.testing.assert_close(with_gradients(torch.cat([fast(X[:7]), fast(X[7:])]), *net.parameters()), expected)
    assert {row.engine for row in fast.explain(X[:7])} == {"fused"}


@pytest.mark.parametrize("mode", "sm")
@pytest.mark.parametrize("name", [*SPIKINGJELLY, "STBIFNode"])
def test_each_gated_node_gives_spikingjellys_own_results_and_records(name, mode):
    bare = neuron.STBIFNode(0.5, 8) if name == "STBIFNode" else SPIKINGJELLY[name].make()
    x = (3 * torch.rand(10, 2, N)).requires_grad_(name != "STBIFNode")
    record = "state_seqs" if hasattr(bare, "state_seqs") else "v_seq"
    if hasattr(bare, record):
        setattr(bare, f"store_{record}", True)
    gated = sr.gate(copy.deepcopy(bare), sr.Rhythm.from_steps(2, 1))
    y, expected = run(gated, x, mode), run(bare, x[::2], mode)
    assert y.any() and not y[1::2].any()
    torch.testing.assert_close([y[::2], *gated.memories()], [expected, *bare.memories()])
    if x.requires_grad:
        torch.testing.assert_close(with_gradients(y[::2], x), with_gradients(expected, x))
    kept = tree_map_only(torch.Tensor, lambda steps: steps[::2], getattr(gated, record, None))
    torch.testing.assert_close(kept, getattr(bare, record, None))


@pytest.mark.parametrize("is_gated", [False, True])
def test_compile_fuses_a_node_that_stores_its_potentials(is_gated):
    net = nn.Sequential(nn.Linear(4, 8), neuron.CUBALIFNode())
    net[1].step_mode, net[1].store_v_seq = "m", True
    net = sr.gate_model(net, layers="1", **RHYTHM) if is_gated else net
    results = []
    for call in (net, *[sr.compile(net, "fused")] * 3):
        sr.reset(net)
        results.append([call(X), with_gradients(net[1].v_seq, *net.parameters()), *net[1].memories()])
    torch.testing.assert_close(results[1:], results[:1] * 3)


def test_a_users_own_nodes_are_gated_and_fused():
    class Squaring(neuron.SimpleBaseNode):
        def neuronal_charge(self, x):
            self.v = 0.5 * self.v + x * x

    class Functional(neuron.BaseNode):
        def single_step_functional_forward(self, inputs, states):
            v = 0.5 * states[0] + inputs[0]
            spike = self.surrogate_function(v - 1)
            return (spike,), (v - spike,)

    for cls in (Squaring, Functional):
        check_conformance(cls, (4,), fused=True)
        gated = sr.gate(cls(), sr.Rhythm.from_steps(2, 1))
        assert torch.equal(run(gated, X, "m")[::2], run(cls(), X[::2], "m"))


STATEFUL = {
    "filter": lambda: layer.SynapseFilter(3.0),
    "delay": lambda: layer.Delay(2),
    "dropout": lambda: layer.Dropout(0.5),
    "recurrent": lambda: layer.LinearRecurrentContainer(neuron.LIFNode(v_threshold=0.1), 4, 4),
    "block": lambda: layer.ElementWiseRecurrentContainer(neuron.IFNode(), torch.add),
}


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("mode", "sm")
@pytest.mark.parametrize("kind", STATEFUL)
def test_a_stateful_layer_starts_afresh_in_a_sequential_and_after_a_reset(kind, mode, engine):
    own = nn.Sequential(neuron.IFNode(), STATEFUL[kind]())
    torch.manual_seed(1)
    expected = run(own, X, mode)
    sr.reset(own)
    run(own, X, mode)
    net = sr.Sequential(*own, engine=engine)  # It comes with the state that the call above has left.
    for _ in range(3):
        torch.manual_seed(1)
        torch.testing.assert_close(net(X), expected)
    with pytest.raises(sr.UnsupportedNeuronError, match="a stream's state cannot carry"):
        net.stream(X, net.stream(X)[1])
    assert own[1].step_mode == mode
    own(X if mode == "m" else X[0])
    sr.reset(own)
    torch.manual_seed(1)
    torch.testing.assert_close(run(own, X, mode), expected)


def test_a_readout_of_whole_sequences_is_left_alone_but_cannot_be_stepped():
    net = nn.Sequential(neuron.IFNode(step_mode="m"), nn.Linear(4, 2), neuron.NonSpikingLIFNode(decode="max-mem"))
    assert sr.gate_model(net, X, **RHYTHM)(X).shape == (3, 2)
    with pytest.raises(sr.UnsupportedNeuronError, match="NonSpikingLIFNode takes whole sequences"):
        sr.Sequential(*net)(X)


def test_the_release_before_two_is_named():
    base = type("BaseNode", (nn.Module,), {"__module__": "spikingjelly.activation_based.neuron"})
    with pytest.raises(sr.UnsupportedNeuronError, match=r"0\.0\.0\.0\.14.*2\.0"):
        sr.gate(type("IFNode", (base,), {})(), sr.Rhythm())


def test_other_dynamics_are_refused():
    class Adaptive(neuron.LIFNode):
        def __init__(self):
            super().__init__()
            self.register_memory("w", 0.0)

    class Doubled(neuron.IFNode):
        def single_step_forward(self, x):
            return super().single_step_forward(2 * x)

    for node in (Adaptive(), Doubled(), neuron.PSN(4), neuron.OTTTLIFNode(), neuron.MPBNLIFNode(out_features=4)):
        with pytest.raises(sr.UnsupportedNeuronError, match=type(node).__name__):
            sr.gate_model(nn.Sequential(node), **RHYTHM)


def test_the_adapter_uses_only_the_public_protocol():
    tree = ast.parse(inspect.getsource(snn_rhythm_adapters.spikingjelly))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "snn_rhythm" in node.module]
    used = {node.module.partition(".")[2] for node in imports if node.module.startswith("snn_rhythm.")}
    assert used <= {"adapter", "conventions", "errors", "gating.registry"}
