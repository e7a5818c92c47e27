"""Under "auto", the plain loop's result or a fallback that `explain` accounts for, whatever is done to the model."""

import copy

import numpy as np
import pytest
import snntorch as snn
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from snntorch import surrogate
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import snn_rhythm as sr
from snn_rhythm.compiler.lowering import operations
from snn_rhythm.compiler.runtime import chains

X = 3 * torch.rand(14, 3, 4, generator=torch.Generator().manual_seed(0))


def gated(neuron=None, seed=0):
    return sr.gate(neuron or snn.Leaky(0.9, threshold=0.4), sr.Rhythm(period=(2, 5), duty=0.5, seed=seed))


def network(engine, middle=nn.Identity, neuron=None):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), gated(neuron and neuron()), middle(), nn.Linear(8, 8), gated(seed=1), nn.Linear(8, 3)
    return sr.Sequential(*layers, engine=engine)


def outcome(net, x=X):
    torch.manual_seed(1)
    y, leaves = net(x), [parameter for parameter in net.parameters() if parameter.requires_grad]
    return y, torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True) if y.requires_grad else ()


def assert_engines_agree(result):
    torch.testing.assert_close(result("auto"), result("reference"), rtol=1e-4, atol=1e-4)


def prune_head(net):
    net[-1].weight.data, net[-1].bias.data = net[-1].weight.data[1:].clone(), net[-1].bias.data[1:].clone()


EDITS = {
    "scale weights through data": lambda net: net[0].weight.data.mul_(1.3),
    "transpose weights through data": lambda net: setattr(net[3].weight, "data", net[3].weight.data.T),
    "prune the head": lambda net: len(net[-1].weight) > 1 and prune_head(net),
    "replace a parameter": lambda net: setattr(net[3], "weight", nn.Parameter(torch.rand(8, 8))),
    "drop a bias": lambda net: setattr(net[3], "bias", None),
    "freeze": lambda net: net[0].requires_grad_(not net[0].bias.requires_grad),
    "decay": lambda net: net[1].beta.data.fill_(0.6),
    "threshold per neuron": lambda net: setattr(net[1], "threshold", torch.linspace(0.1, 0.9, 8)),
    "learn the decay": lambda net: setattr(net[4], "beta", nn.Parameter(torch.tensor(0.7))),
    "surrogate": lambda net: setattr(net[1], "spike_grad", surrogate.atan(alpha=5)),
    "reset on wake": lambda net: setattr(net[1], "reset_on_wake", False),
    "reset at once": lambda net: setattr(net[4], "reset_delay", False),
    "shift the rhythm": lambda net: isinstance(net[1], sr.Gated) and net[1].rhythm.shift.data.add_(1),
    "another rhythm": lambda net: sr.gate(sr.ungate(net[1]), sr.Rhythm(8, period=3, duty=0.4)),
    "ungate": lambda net: sr.ungate(net[4]),
    "replace a forward": lambda net: setattr(net[2], "forward", lambda x: 2 * x),
    "replace a layer": lambda net: net.__setitem__(2, nn.Tanh()),
    "a norm": lambda net: net.__setitem__(2, nn.BatchNorm1d(8, eps=1.0).train(net.training)),
    "mode": lambda net: net.train(not net.training),
    "hook": lambda net: net[3].register_forward_hook(lambda _, __, y: y + 0.1),
    "pre-hook on a neuron": lambda net: net[4].register_forward_pre_hook(lambda _, args: (1.5 * args[0], *args[1:])),
    "backward hook": lambda net: net[5].register_full_backward_hook(lambda _, grads, __: (0.5 * grads[0],)),
}


@settings(max_examples=40)
@given(names=st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=4))
def test_edits_between_calls_are_followed(names):
    nets = network("auto"), network("reference")
    for name in [None, *names]:
        for net in nets if name else ():
            torch.manual_seed(2)
            EDITS[name](net)
        torch.testing.assert_close(*map(outcome, nets), rtol=1e-4, atol=1e-4)


def test_a_plan_serves_every_length_and_outlives_training(monkeypatch):
    net, made = network("fused"), []
    net(X)
    monkeypatch.setattr(chains, "ChainCapture", made.append)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for steps in (3, 14, 9):
        net(X[:steps]).sum().backward()
        optimizer.step()
        net.load_state_dict(copy.deepcopy(net.state_dict()))
    assert not made


def test_a_class_patched_between_calls(monkeypatch):
    nets = network("auto"), network("reference")
    before = nets[0](X)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight))
    torch.testing.assert_close(*map(outcome, nets), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(nets[0](X), before)


@pytest.mark.parametrize(
    ("name", "wrong", "problem"),
    [("gt", lambda x, y: x < y, "results differ"), ("reciprocal", lambda x: 3 / x, "gradients differ")],
)
def test_a_kernel_that_disagrees_is_dropped(monkeypatch, name, wrong, problem):
    monkeypatch.setitem(operations.ELEMENTWISE, name, wrong)
    assert_engines_agree(lambda engine: outcome(network(engine)))
    assert problem in network("auto").explain(X)[1].reason
    with pytest.raises(sr.NotFusableError, match=problem):
        network("fused")(X)


class DropConnect(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.dropout(self.weight, 0.3), self.bias)


class Recording(nn.Module):
    def forward(self, x):
        self.last, self.calls = x.detach(), getattr(self, "calls", 0) + 1
        return x


def pruned():
    layer = nn.Linear(8, 8)
    return prune.l1_unstructured(layer, "weight", 0.3)


@pytest.mark.parametrize(
    "middle",
    [
        lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
        lambda: DropConnect(8, 8),
        lambda: nn.LayerNorm(8),
        lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Linear(4, 4), nn.Flatten()),
        lambda: nn.PReLU(),
        pruned,
        Recording,
    ],
)
def test_other_layers_are_right_and_leave_the_neurons_fused(middle):
    assert_engines_agree(lambda engine: (outcome(net := network(engine, middle)), outcome(net), net.state_dict()))
    assert [row.engine for row in network("auto", middle).explain(X) if row.layer == "Leaky"] == ["fused"] * 2


def test_noise_from_elsewhere_is_drawn_at_every_step():
    generator = np.random.default_rng(0)
    for draw in (np.random.normal, generator.normal):

        class Noisy(snn.Leaky):
            def forward(self, x, mem=None, draw=draw):
                return super().forward(x + float(draw()), mem)

        net = sr.Sequential(sr.StateOf(Noisy(0.0, reset_mechanism="none"), "mem"))
        assert len(net(torch.zeros(50, 1, 1)).unique()) == 50
        assert net.explain(torch.zeros(50, 1, 1))[0].engine == "reference"


@pytest.mark.parametrize("convert", [torch.Tensor.long, torch.Tensor.bool, torch.Tensor.byte, torch.Tensor.to_sparse])
@pytest.mark.parametrize("first", [0, 1])
def test_events_of_any_type(convert, first):
    x = (X > 1).float().repeat(1, 1, 1 + first)
    for engine in ("fused", "reference"):
        net = network(engine)[first:]
        torch.testing.assert_close(
            outcome(net, convert(x)), outcome(network("reference")[first:], x), rtol=1e-4, atol=1e-4
        )


def test_indices_reach_an_embedding():
    tokens = (3 * X[..., 0]).long()
    assert_engines_agree(
        lambda engine: outcome(
            sr.Sequential(*(net := network(engine)).insert(0, nn.Embedding(9, 4)), engine=net.engine), tokens
        )
    )


@pytest.mark.parametrize(
    "neuron", [lambda: snn.Leaky(0.9, learn_beta=True), lambda: sr.neurons.AdLIF(8, threshold=0.05)]
)
def test_second_derivatives(neuron):
    def penalised(engine):
        net, x = network(engine, neuron=neuron), X.clone().requires_grad_()
        y = net(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(y.mean() + slope.square().sum(), [*net.parameters()], materialize_grads=True)

    assert_engines_agree(penalised)


def test_transforms_and_tracers_get_the_plain_loop():
    def per_sample(engine):
        net = network(engine)[5:]
        return torch.func.vmap(torch.func.grad(lambda x: net(x[:, None]).square().sum()), in_dims=1)(X.repeat(1, 1, 2))

    assert_engines_agree(per_sample)
    net = network("fused")
    expected = net(X[:5])
    torch.testing.assert_close(torch.export.export(net, (X[5:10],)).module()(X[:5]), expected)
    torch.testing.assert_close(torch.jit.trace(net, X[5:10], check_trace=False)(X[:5]), expected)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "global hooks" in net.explain(X)[1].reason


def test_a_default_device_is_not_used():
    net = network("fused")
    with torch.device("meta"):
        y = net(X)
    torch.testing.assert_close(y, network("reference")(X))


@pytest.mark.parametrize("last", [5, 6])
def test_autocast_gives_the_plain_loops_type(last):
    with torch.autocast("cpu", torch.bfloat16):
        assert network("fused")[:last](X).dtype == network("reference")[:last](X).dtype


class Unknown(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.t = kind, 0
        self.register_buffer("trace", torch.zeros(3, 8))

    def forward(self, x):
        if self.kind == "counter":
            self.t += 1
            return x + self.t
        if self.kind == "in place":
            return (self.trace.mul_(0.9).add_(x.detach() + 1) > 99).float()
        earlier, self.earlier = getattr(self, "earlier", 0 * x), x + getattr(self, "earlier", 1)
        return earlier


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("kind", ["counter", "in place", "attribute"])
def test_a_stateful_layer_that_is_not_known_is_refused(engine, kind):
    with pytest.raises(sr.UnsupportedNeuronError, match=r"layer 2 \(Unknown\) keeps .*register"):
        network(engine, lambda: Unknown(kind))(X)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda: snn.BatchNormTT1d(8, 14), r"layer 2 \(ModuleList\) cannot be called on one step"),
        (lambda: nn.MaxPool1d(1, return_indices=True), r"layer 2 \(MaxPool1d\) returns a tuple"),
    ],
)
def test_a_layer_that_cannot_be_stepped_is_named(middle, message):
    with pytest.raises(TypeError, match=message):
        network("auto", middle)(X)


def test_weights_replaced_before_the_backward_pass_are_refused():
    net = network("fused")
    y = net(X)
    net[3].weight.data = torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="changed its shape"):
        y.sum().backward()
