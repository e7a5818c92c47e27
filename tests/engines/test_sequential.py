import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import snntorch as snn
import torch
from snntorch import surrogate
from torch import nn

import snn_rhythm as sr
from snn_rhythm.testing import check_engines_agree

engines = pytest.mark.parametrize("engine", ["reference", "auto"])


def gated(neuron=None):
    return sr.gate(neuron or snn.Leaky(0.9, threshold=0.3), sr.Rhythm(period=(2, 6), duty=0.5))


def network(engine="auto"):
    torch.manual_seed(0)
    return sr.Sequential(nn.Linear(4, 9), gated(), nn.Linear(9, 2), engine=engine)


def inputs(steps=20, batch=3):
    return torch.randn(steps, batch, 4, generator=torch.Generator().manual_seed(1)) + 0.5


@engines
def test_it_equals_a_hand_written_loop(engine):
    net = network(engine)
    y, mem, expected = net(inputs()), net[1].init_leaky(), []
    for step in inputs():
        spikes, mem = net[1](net[0](step), mem)
        expected.append(net[2](spikes))
    torch.testing.assert_close(y, torch.stack(expected))
    torch.testing.assert_close(net(inputs()), y)
    assert net[1].clock == 20


def test_chunks_equal_one_call_across_engines():
    net, state, chunks = network(), None, []
    for net.engine, chunk in zip(["fused", "reference", "fused", "fused"], inputs().split([1, 7, 2, 10]), strict=True):
        y, state = net.stream(chunk, state)
        chunks.append(y)
    whole, last = net.stream(inputs())
    torch.testing.assert_close((torch.cat(chunks), state), (whole, last))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), net[0].weight) for y in (torch.cat(chunks), whole)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_saved_without_gradients(context):
    net, saved = network("fused"), []
    with context(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y, state = net.stream(inputs(23))
    assert not saved
    assert not y.requires_grad
    assert not state.layers["1"]["mem"].requires_grad
    check_engines_agree(net, inputs(23))


def test_two_forward_passes_before_one_backward():
    grads = []
    for engine in ("fused", "reference"):
        net = network(engine)
        loss = net(inputs(600, 8)).mean() * net(-inputs(600, 8)).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        grads.append([parameter.grad for parameter in net.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-6)


def test_changes_between_calls_are_followed():
    net = network()
    lif = net[1]
    changes = [
        lambda: net[0].weight.data.mul_(1.5),
        lambda: lif.beta.fill_(0.6),
        lambda: setattr(lif, "threshold", torch.linspace(0.1, 0.9, 9)),
        lambda: lif.rhythm.shift.add_(1),
        lambda: setattr(lif, "rhythm", sr.Rhythm(period=3, duty=0.4)),
        lambda: setattr(lif, "spike_grad", surrogate.atan(alpha=5)),
        lambda: setattr(lif, "reset_on_wake", False),
    ]
    for change in changes:
        check_engines_agree(net, inputs())
        change()
    check_engines_agree(net, inputs())


def test_a_surrogate_annealed_through_a_class_attribute():
    class Spike(torch.autograd.Function):
        scale = 10.0

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            spikes = torch.zeros_like(x)
            spikes[x > 0] = 1.0
            return spikes

        @staticmethod
        def backward(ctx, grad):
            return grad / (Spike.scale * ctx.saved_tensors[0].abs() + 1) ** 2

    net = sr.Sequential(gated(snn.Leaky(0.9, spike_grad=Spike.apply)))
    for Spike.scale in (10.0, 2.0):
        check_engines_agree(net, inputs())


@pytest.mark.parametrize(
    "name", ["fast_sigmoid", "sigmoid", "triangular", "straight_through_estimator", "SFS", "heaviside"]
)
def test_snntorchs_surrogates(name):
    check_engines_agree(sr.Sequential(gated(snn.Leaky(0.9, spike_grad=getattr(surrogate, name)()))), inputs() / 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: snn.Leaky(
            0.9, reset_mechanism="zero", reset_delay=False, graded_spikes_factor=1.5, learn_graded_spikes_factor=True
        ),
        lambda: snn.RLeaky(0.9, all_to_all=False, V=torch.rand(4), reset_mechanism="zero", init_hidden=True),
        lambda: snn.Synaptic(0.5, 0.9, reset_mechanism="zero", init_hidden=True, output=True),
    ],
)
def test_ungated_neurons_with_other_options_are_fused(make):
    check_engines_agree(sr.Sequential(make()), inputs())


def test_explain_names_the_obstacle_and_fused_raises_it():
    noisy = snn.Leaky(0.9, spike_grad=surrogate.SSO())
    net = sr.Sequential(nn.Linear(4, 9), gated(), nn.Linear(9, 2), nn.BatchNorm1d(2), gated(noisy), nn.Dropout())
    random_state = torch.get_rng_state()
    plan = net.explain(inputs())
    assert [layer.engine for layer in plan] == ["fused"] * 3 + ["reference"] * 3
    assert "random numbers" in str(plan).splitlines()[5]
    assert net[3].num_batches_tracked == 0
    assert torch.equal(random_state, torch.get_rng_state())
    net.engine = "fused"
    with pytest.raises(sr.NotFusableError, match=r"layer 4 .*random numbers"):
        net(inputs())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x - x.mean(dim=1, keepdim=True), "uses mean"),
        (lambda x: x if x[0, 0] > 0 else -x, "reads the value of a tensor"),
        (lambda x: torch.add(x.detach(), 1, out=torch.empty_like(x)), "in a form"),
    ],
)
def test_an_unusual_step_runs_by_reference(change, reason):
    class Unusual(snn.Leaky):
        def forward(self, input_, mem=None):
            return super().forward(change(input_), mem)

    auto, reference = (sr.Sequential(gated(Unusual(0.9)), engine=engine) for engine in ("auto", "reference"))
    assert reason in auto.explain(inputs())[0].reason
    assert torch.equal(auto(inputs()), reference(inputs()))


def test_float64_is_handed_to_the_reference():
    net = network().double()
    assert "float64" in net.explain(inputs().double())[1].reason
    y = net(inputs().double())
    assert y.dtype == torch.float64
    torch.testing.assert_close(y, network("reference").double()(inputs().double()), rtol=0, atol=1e-14)


def test_hooks_see_every_step():
    net, seen = network(), []
    net[1].register_forward_hook(lambda module, _, result: seen.append((module, result[0])))
    y = net(inputs())
    assert [module for module, _ in seen] == [net[1]] * 20
    torch.testing.assert_close(net[2](torch.stack([spikes for _, spikes in seen])), y)


@engines
def test_a_block_with_neurons_inside_is_reset_and_carried(engine):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.lif = gated(snn.Leaky(0.9, init_hidden=True))

        def forward(self, x):
            return x + self.lif(x)

    net = sr.Sequential(Residual(), engine=engine)
    expected = inputs() + sr.Sequential(gated(snn.Leaky(0.9)), engine="reference")(inputs())
    head, state = net.stream(inputs()[:7])
    assert torch.equal(net(inputs()), expected)
    assert torch.equal(torch.cat([head, net.stream(inputs()[7:], state)[0]]), expected)


def test_nesting_slicing_and_compiling():
    net = network("fused")
    assert net[:2].engine == (net[1:2] * 2).engine == "fused"
    torch.testing.assert_close((net[:1] + net[1:])(inputs()), net(inputs()))
    torch.testing.assert_close(sr.Sequential(nn.Sequential(net[0]), net[1:])(inputs()), net(inputs()))
    torch.testing.assert_close(torch.compile(net, backend="eager")(inputs()), net(inputs()))


@engines
def test_bad_input_is_named(engine):
    net = network(engine)
    with pytest.raises(ValueError, match=r"\[time, batch, features...\], got \(3, 4\)"):
        net(inputs()[0])
    with pytest.raises(ValueError, match="non-empty"):
        net(inputs()[:0])
    with pytest.raises(ValueError, match="state of layer 1 does not fit"):
        net.stream(inputs(batch=2), net.stream(inputs())[1])
    with pytest.raises(ValueError, match="state is for the layers"):
        net[1:].stream(torch.ones(2, 3, 9), sr.StreamState(3, {"other": {}}))
    with pytest.raises(ValueError, match=r"engine must be one of .*'fast'"):
        net.engine = "fast"
    with pytest.raises(ValueError, match="no state variable 'v'"):
        sr.Sequential(sr.StateOf(gated(), "v"), engine=engine)(inputs())
    with pytest.raises(TypeError, match="returns a tuple"):
        sr.Sequential(nn.LSTMCell(4, 4), engine=engine)(inputs())


def test_two_python_threads_share_one_network(two_threads):
    net, batches = network("fused"), [inputs(800, 64) * scale for scale in range(1, 9)]

    def gradient(x):
        return torch.autograd.grad(net(x).square().mean(), net[0].weight)

    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(gradient, batches)), [gradient(x) for x in batches], rtol=0, atol=0)


FORKING_SCRIPT = """
import snntorch as snn, torch, snn_rhythm as sr
net = sr.Sequential(sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(2, 1)), engine="fused")
x = torch.full((400, 64, 20), 3.0)
torch.set_num_threads(2)
assert net(x).mean() == 0.5
loader = torch.utils.data.DataLoader(
    [0, 1], num_workers=2, multiprocessing_context="fork", collate_fn=lambda _: net(x).mean(), timeout=200
)
assert list(loader) == [0.5, 0.5] and net(x).mean() == 0.5
"""


def test_forked_workers_can_use_it():
    subprocess.run([sys.executable, "-c", FORKING_SCRIPT], check=True, timeout=300)
