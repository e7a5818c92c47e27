"""Gated SpikingJelly nodes against SpikingJelly's own."""

import ast
import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
import snn_rhythm_adapters.spikingjelly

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


@pytest.mark.parametrize("mode", "sm")
def test_compile_carries_the_state_until_a_reset(mode):
    net = dense()
    expected = with_gradients(run(net, X, mode), *net.parameters())
    fast = sr.compile(net if mode == "m" else lambda x: torch.stack([net(step) for step in x]), "fused")
    for _ in range(2):
        functional.reset_net(net)
        torch.testing.assert_close(with_gradients(torch.cat([fast(X[:7]), fast(X[7:])]), *net.parameters()), expected)
    assert {row.engine for row in fast.explain(X[:7])} == {"fused"}


def test_other_dynamics_are_refused():
    class Adaptive(neuron.LIFNode):
        def __init__(self):
            super().__init__()
            self.register_memory("w", 0.0)

    class Doubled(neuron.IFNode):
        def single_step_forward(self, x):
            return super().single_step_forward(2 * x)

    for node in (Adaptive(), Doubled(), neuron.QIFNode()):
        with pytest.raises(sr.UnsupportedNeuronError, match=type(node).__name__):
            sr.gate_model(nn.Sequential(node), **RHYTHM)


def test_the_adapter_uses_only_the_public_protocol():
    tree = ast.parse(inspect.getsource(snn_rhythm_adapters.spikingjelly))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "snn_rhythm" in node.module]
    assert {node.module.partition(".")[2] for node in imports} <= {"adapter", "conventions", "errors", "registry"}
