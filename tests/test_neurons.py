"""The paper's neurons against their equations, written out here for one gated layer."""

import pytest
import torch
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm.neurons import ALIF, DEXAT, DHLIF, GSN, PLIF, AdLIF, Integrator, SEAdLIF

N = 6


def alif(n, x, u, s, b=0.01):
    rho, alpha = torch.exp(-1 / n.tau_adapt), torch.exp(-1 / n.tau_mem)
    b = rho * b + (1 - rho) * s
    threshold = 0.01 + 1.8 * b
    return alpha * u + (1 - alpha) * (x + n.recurrent(s)) - threshold * s, threshold, [b]


def dexat(n, x, u, s, b1=0.01, b2=0.01):
    alpha, rho1, rho2 = torch.exp(-1 / torch.tensor([20.0, 30.0, 600.0], dtype=x.dtype))
    b1, b2 = rho1 * b1 + (1 - rho1) * s, rho2 * b2 + (1 - rho2) * s
    threshold = 0.01 + 1.8 * b1 + 9 * b2
    return alpha * u + (1 - alpha) * x - threshold * s, threshold, [b1, b2]


def plif(n, x, u, s):
    return 0.5 * (u - s) + 0.5 * x, 1, []


def adlif(n, x, u, s, w=0):
    w = n.beta * w + n.a * u + n.b * s
    return n.alpha * (u - s) + (1 - n.alpha) * (x - w), 1, [w]


def dhlif(n, x, u, s, d=0):
    z, beta, alpha = torch.cat([x, s], dim=1), n.branch_logit.sigmoid(), n.soma_logit.sigmoid()
    synapses = torch.einsum("bi,ni,nij->bjn", z, n.weight, F.one_hot(n.branch_of).to(z))
    d = beta * d + (1 - beta) * (synapses + n.bias)
    return alpha * u + (1 - alpha) * d.sum(dim=1) - s, 1, [d]


@pytest.mark.parametrize(
    ("make", "equations"),
    [
        (lambda: ALIF(N, tau_mem=5.0, tau_adapt=30.0, recurrent=True), alif),
        (lambda: DEXAT(N), dexat),
        (lambda: PLIF(N), plif),
        (lambda: AdLIF(N), adlif),
        (lambda: DHLIF(N, N, branches=3, recurrent=True), dhlif),
    ],
)
def test_only_the_membrane_is_held(make, equations):
    rhythm = sr.Rhythm(N, period=(2, 5), duty=0.5)
    neuron = sr.gate(make(), rhythm, reset_on_wake=False).double()
    u = s = torch.zeros(4, N, dtype=torch.float64)
    state, free, count = neuron.reset_mem(), [], 0
    for x, on in zip(2 + 8 * torch.randn(60, 4, N, dtype=torch.float64), rhythm.mask(60), strict=True):
        candidate, threshold, free = equations(neuron, x, u, s, *free)
        u = torch.where(on, candidate, u)
        s = (on & (u > threshold)).double()
        state = neuron(x, *state)
        torch.testing.assert_close(state[:2], (s, u))
        count += s.sum()
    assert count > 10


def test_se_adlif_adapts_to_the_potential_after_its_reset_and_holds_both_while_off():
    rhythm = sr.Rhythm(N, period=(1, 4), duty=0.5)
    neuron = sr.gate(SEAdLIF(N, recurrent=True), rhythm).double()
    share = {name: getattr(neuron, f"{name}_logit").sigmoid() for name in ("tau_mem", "tau_adapt", "a", "b")}
    alpha, beta = torch.exp(-1 / (5 + 20 * share["tau_mem"])), torch.exp(-1 / (60 + 240 * share["tau_adapt"]))
    u = s = w = torch.zeros(4, N, dtype=torch.float64)
    state, count = neuron.reset_mem(), 0
    for x, on in zip(4 + 12 * torch.randn(80, 4, N, dtype=torch.float64), rhythm.mask(80), strict=True):
        charged = alpha * u + (1 - alpha) * (x + neuron.recurrent(s) - w)
        s = (on & (charged > 1)).double()
        u = torch.where(on, charged * (1 - s), u)
        w = torch.where(on, beta * w + (1 - beta) * 120 * (share["a"] * u + 2 * share["b"] * s), w)
        state = neuron(x, *state)
        torch.testing.assert_close(state, (s, u, w))
        count += s.sum()
    assert count > 10


def test_gsn_normalises_the_held_potential():
    rhythm = sr.Rhythm(N, period=(2, 5), duty=0.5)
    n = sr.gate(GSN(3, N), rhythm).double()
    u = s = torch.zeros(8, N, dtype=torch.float64)
    state = n.reset_mem()
    for x, on in zip(torch.randn(12, 8, 3, dtype=torch.float64), rhythm.mask(12), strict=True):
        g = x @ n.weight.T + s @ n.recurrent_weight.T
        f = torch.sigmoid(g + n.forget_bias)
        u = F.batch_norm(torch.where(on, f * u + (1 - f) * (g + n.input_bias), u), None, None, training=True)
        s = (on & (u > 0)).double()
        state = n(x, *state)
        torch.testing.assert_close(state, (s, u))


@pytest.mark.parametrize("make", [lambda: PLIF(N), lambda: PLIF(N, reset_mechanism="zero"), lambda: ALIF(N, gain=0.0)])
def test_by_default_a_pending_reset_is_paid_on_waking(make):
    rhythm, x = sr.Rhythm.from_steps(3, 1), 2 * torch.randn(60, 4, N) + 1
    gated = sr.Sequential(sr.gate(make(), rhythm), engine="reference")
    assert torch.equal(gated(x)[::3], sr.Sequential(make(), engine="reference")(x[::3]))


def test_the_integrator_approaches_its_input():
    integrator = Integrator(1, beta=0.5, init_hidden=True)
    assert [integrator(torch.ones(1, 1)).item() for _ in range(3)] == [0.5, 0.75, 0.875]


def test_branches_share_the_synapses_evenly():
    assert (F.one_hot(DHLIF(24, N, branches=8).branch_of).sum(dim=1) == 3).all()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="tau_mem must lie in"):
        ALIF(N, tau_mem=-1.0)
    with pytest.raises(ValueError, match="tau_adapt must be a positive"):
        SEAdLIF(N, tau_adapt=(300, 60))
    with pytest.raises(ValueError, match="expected 6 input features"):
        ALIF(N)(torch.ones(2, 5))
    with pytest.raises(TypeError, match="expected the state"):
        ALIF(N)(torch.ones(2, N), torch.ones(2, N))
