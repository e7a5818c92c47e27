"""Registered neurons that are reset by their last spike, which a pause would otherwise wipe out."""

import pytest
import torch
from torch import nn

import snn_rhythm as sr
from snn_rhythm.conventions import AttributeAdapter
from snn_rhythm.testing import check_conformance

N = 6
fire = sr.surrogates.Triangular()
X = 1.5 * torch.rand(20, 3, N, generator=torch.Generator().manual_seed(0))
W = torch.randn(N, N, generator=torch.Generator().manual_seed(1)) / 2

# Each takes the input, the potential, the trace, the spike as the neuron itself knows it, and the spike as emitted.
DYNAMICS = {
    "to zero": lambda x, u, a, own, out: (0.9 * u * (1 - own) + x, 0.5 * a),
    "by subtraction": lambda x, u, a, own, out: (0.9 * u + x - own.detach(), 0.5 * a),
    "by selection": lambda x, u, a, own, out: (torch.where(own > 0, -0.2, 0.9 * u) + x, 0.5 * a),
    "recurrent": lambda x, u, a, own, out: (0.9 * u + x + nn.functional.linear(out, W) - own, 0.5 * a),
    "with dropout": lambda x, u, a, own, out: (0.9 * u + x + nn.functional.dropout(out, 0.0) @ W - own, 0.5 * a),
    "only recurrent": lambda x, u, a, own, out: (0.5 * u + x + nn.functional.linear(out, W), 0.5 * a),
    "adaptive": lambda x, u, a, own, out: (0.9 * u + x - (1 + (a := 0.8 * a + 0.2 * out)) * own, a),
}


def neuron_of(kind, is_hidden=False):
    @sr.register(state={"z": "spike", "u": "held", "a": "free"})
    class Passed(nn.Module):
        def forward(self, x, z, u, a):
            u, a = DYNAMICS[kind](x, u, a, z, z)
            return fire(u - 1 - a), u, a

    @sr.register(state={"z": "spike", "u": "held", "a": "free"})
    class Hidden(nn.Module):
        def forward(self, x):
            self.u, self.a = DYNAMICS[kind](x, self.u, self.a, self.z, self.z)
            self.z = fire(self.u - 1 - self.a)
            return self.z

    return Hidden() if is_hidden else Passed()


def rhythm():
    return sr.Rhythm(N, period=(2, 5), duty=0.5)


def by_the_equations(kind, x, pays=True):
    out = own = u = a = torch.zeros(x.shape[1:])
    spikes = []
    for step, on in zip(x, rhythm().mask(len(x)), strict=True):
        new, a = DYNAMICS[kind](step, u, a, own if pays else out, out)
        z = fire(new - 1 - a)
        out, own, u = z * on, torch.where(on, z, own), torch.where(on, new, u)
        spikes.append(out)
    return torch.stack(spikes)


def loop(neuron, x, between=lambda value: value, state=None):
    is_hidden = neuron.bare_class.__name__ == "Hidden"
    state, spikes = state or [torch.zeros(x.shape[1:])] * 3, []
    if is_hidden:
        neuron.z, neuron.u, neuron.a = state
    for step in x:
        state = [neuron(step)] if is_hidden else [*map(between, neuron(step, *state))]
        spikes.append(state[0])
    return torch.stack(spikes), state


def with_gradient(run):
    x = X.clone().requires_grad_()
    y = run(x)
    return y, torch.autograd.grad((y * X.flip(0)).sum(), x)


@pytest.mark.parametrize("pays", [True, False])
@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize("kind", DYNAMICS)
def test_the_neuron_hears_its_own_spike_on_waking_and_all_else_hears_the_emitted_one(kind, is_hidden, pays):
    neuron = sr.gate(neuron_of(kind, is_hidden), rhythm(), reset_on_wake=pays)
    expected = with_gradient(lambda x: by_the_equations(kind, x, pays))
    assert kind == "only recurrent" or not torch.equal(expected[0], by_the_equations(kind, X, not pays))
    for run in [lambda x: loop(neuron, x)[0]] * 2 + [sr.Sequential(neuron, engine="reference")]:
        torch.testing.assert_close(with_gradient(run), expected)


@pytest.mark.parametrize(("kind", "is_hidden"), [("to zero", False), ("recurrent", True), ("adaptive", False)])
def test_the_kernels_agree(kind, is_hidden):
    neuron = sr.gate(neuron_of(kind, is_hidden), rhythm())
    expected = with_gradient(lambda x: by_the_equations(kind, x))
    for run in [sr.compile(lambda x: loop(neuron, x)[0], "fused")] * 3 + [sr.Sequential(neuron, engine="fused")] * 2:
        torch.testing.assert_close(with_gradient(run), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_owed_spike_follows_a_state_that_is_cut_from_the_graph(is_compiled):
    neuron = sr.gate(neuron_of("by selection"), rhythm())
    run, weight = lambda x, state: loop(neuron, x, state=state), torch.ones((), requires_grad=True)
    run = sr.compile(run) if is_compiled else run
    for _ in range(2):
        state, chunks = None, []
        for chunk in X.split(5):
            y, state = run(chunk * weight, state)
            y.sum().backward()
            state = [value.detach() for value in state]
            chunks.append(y)
        assert torch.equal(torch.cat(chunks), by_the_equations("by selection", X))


def test_the_owed_spike_follows_reordered_samples_and_sequences_that_take_turns():
    neuron, order = sr.gate(neuron_of("to zero"), rhythm()), torch.tensor([2, 0])
    expected = by_the_equations("to zero", X)
    for cut in range(3, 8):
        state = loop(neuron, X[:cut])[1]
        loop(neuron, 1.5 - X[:cut])
        assert torch.equal(
            loop(neuron, X[cut:, order], state=[each[order] for each in state])[0], expected[cut:, order]
        )
    with pytest.raises(RuntimeError, match="owes was lost"):
        loop(neuron, X[:, :1], state=[each.narrow(0, 0, 1) for each in state])


def test_a_spike_that_the_caller_edits_counts_while_the_neuron_is_on():
    neuron = sr.gate(neuron_of("to zero"), sr.Rhythm.from_steps(9, 8))
    z, u, a = neuron(torch.full((1, 1), 2.0), *torch.zeros(3, 1, 1))
    assert neuron(torch.zeros(1, 1), 0 * z, u, a)[1].item() == pytest.approx(1.8)


def test_conformance_catches_a_lost_reset(monkeypatch):
    @sr.register(state={"z": "spike", "u": "held"})
    class Late(nn.Module):
        def forward(self, x, z, u):
            u = 0.9 * u * (1 - z) + x
            return fire(u - 1), u

    check_conformance(Late, (N,))
    check_conformance(lambda: neuron_of("recurrent"), (N,))
    monkeypatch.setattr(AttributeAdapter, "owed_names", lambda self, neuron: {})
    with pytest.raises(AssertionError, match="not paid on waking"):
        check_conformance(Late, (N,))


def test_a_held_variable_that_only_keeps_the_last_spike_gets_the_owed_one():
    @sr.register(state={"z": "spike", "u": "held", "before": "held"})
    class LaterStill(nn.Module):
        def forward(self, x, z, u, before):
            u = 0.9 * u * (1 - before) + x
            return fire(u - 1), u, z.clone()

    check_conformance(LaterStill, (N,), fused=True)


def test_torch_compile_leaves_the_step_to_python():
    neuron = sr.gate(neuron_of("recurrent"), rhythm())
    torch.compiler.reset()
    spikes = torch.compile(lambda x: loop(neuron, x)[0], backend="eager")(X[:8])
    assert torch.equal(spikes, by_the_equations("recurrent", X[:8]))


def test_one_value_that_both_resets_and_feeds_back_is_refused():
    @sr.register(state={"z": "spike", "u": "held"})
    class Entangled(nn.Module):
        def forward(self, x, z, u):
            drop = z * u
            u = u - drop + drop @ W + x
            return fire(u - 1), u

    with pytest.raises(sr.UnsupportedNeuronError, match="both resets it and feeds back"):
        sr.gate(Entangled(), rhythm())(*torch.zeros(3, 1, N))
