"""The fused engine against the reference.

Every test runs on the CPU and, where there is one, on a GPU. With TRITON_INTERPRET=1 they run the CUDA kernels in
Triton's interpreter instead, on a pretend device; `test_triton.py` does that.
"""

import pytest
import snntorch as snn
import torch
from catalogue import ALL, N
from devices import INTERPRETED, needs_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
from snn_rhythm.compiler.planning import planner
from snn_rhythm.neurons import ALIF, DHLIF, AdLIF, Integrator
from snn_rhythm.testing import check_engines_agree


def rhythm(seed=0):
    return sr.Rhythm(period=(2, 7), duty=(0.2, 0.7), seed=seed)


def leaky(size=N, **options):
    beta, threshold = 0.5 + 0.4 * torch.rand(size), torch.tensor(0.3)
    return snn.Leaky(beta, threshold, learn_beta=True, learn_threshold=True, **options)


def deep(widths, rhythms):
    a, b, c, d = widths
    return sr.Sequential(
        *(nn.Linear(a, b), sr.gate(leaky(b), rhythms[0])),
        *(nn.Linear(b, c, bias=False), sr.gate(snn.RLeaky(0.8, linear_features=c, threshold=0.2), rhythms[1])),
        nn.Linear(c, d),
    )


@st.composite
def rhythms(draw, size):
    """Any integers, so there are dead neurons and steps on which none is on."""
    period = torch.tensor(draw(st.lists(st.integers(1, 12), min_size=size, max_size=size)))
    on, shift = (torch.tensor(draw(st.lists(st.integers(0, 4), min_size=size, max_size=size))) for _ in "ab")
    return sr.Rhythm.from_steps(period, on.minimum(period), shift)


def check_from_a_carried_state(net, x, lead):
    state = net.stream(x[:lead])[1] if lead else None
    check_engines_agree(net, x[lead:], state)


def noise(*shape, seed=0):
    """Not contiguous."""
    return (0.5 + torch.randn(shape[::-1], generator=torch.Generator().manual_seed(seed))).permute(
        *range(len(shape))[::-1]
    )


@settings(max_examples=4 if INTERPRETED else 30)
@given(data=st.data(), widths=st.tuples(*[st.integers(1, 19)] * 4), steps=st.integers(1, 14), lead=st.integers(0, 5))
def test_random_networks(device, data, widths, steps, lead):
    torch.manual_seed(steps)
    net = deep(widths, [data.draw(rhythms(size)) for size in widths[1:3]]).to(device)
    check_from_a_carried_state(
        net, noise(lead + steps, data.draw(st.integers(1, 3 if INTERPRETED else 8)), widths[0]).to(device), lead
    )


NEURONS = ["Leaky", "RSynaptic", "LSNNRecurrentCell", "LICell", "ALIF", "DEXAT", "AdLIF", "DHLIF", "GSN"]


@pytest.mark.parametrize("name", NEURONS)
@settings(max_examples=2 if INTERPRETED else 15)
@given(waves=rhythms(N), steps=st.integers(1, 16), lead=st.integers(0, 6), batch=st.integers(1, 5))
def test_random_rhythms(device, name, waves, steps, lead, batch):
    torch.manual_seed(steps)
    case = ALL[name]
    net = sr.Sequential(sr.gate(case.make(), waves)).to(device)
    check_from_a_carried_state(net, case.scale * noise(lead + steps, batch, *case.shape).to(device), lead)


@needs_gpu
@pytest.mark.parametrize("name", [name for name, case in ALL.items() if case.fused and "Izhikevich" not in name])
def test_every_class_on_a_gpu(name):
    case = ALL[name]
    net = sr.Sequential(sr.gate(case.make(), rhythm())).cuda()
    check_from_a_carried_state(net, case.scale * noise(30, 37, *case.shape).cuda(), 5)


@needs_gpu
def test_a_training_step_never_waits_for_the_gpu():
    net, x = deep((3, 40, 50, 4), [rhythm(0), rhythm(1)]).cuda(), noise(30, 20, 3).cuda()
    assert {plan.engine for plan in net.explain(x)} == {"fused"}
    net(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        net(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("batch", [3] if INTERPRETED else [61, 203])
def test_several_tiles_blocks_and_threads(device, two_threads, batch):
    widths, steps = ((3, 35, 34, 5), 4) if INTERPRETED else ((3, 70, 67, 5), 50)
    net = deep(widths, [sr.Rhythm(period=(2, 4), duty=(0.7, 1), seed=seed) for seed in (0, 1)]).to(device)
    check_from_a_carried_state(net, noise(steps, batch, 3).to(device), 2)


def test_no_neuron_is_ever_on(device):
    net = deep((2, 3, 4, 2), [sr.Rhythm.from_steps(50, 1, 40) for _ in "ab"]).to(device)
    check_from_a_carried_state(net, noise(6, 2, 2).to(device), 2)


def test_equation_5_and_the_papers_stack(device):
    net = sr.Sequential(
        *(nn.Linear(3, N), sr.gate(ALIF(N, tau_mem=3.0, recurrent=True), rhythm(), reset_on_wake=False)),
        *(nn.Linear(N, 5), sr.gate(leaky(5, reset_mechanism="zero"), rhythm(1), reset_on_wake=False)),
        *(nn.Linear(5, 4), Integrator(4)),
    )
    check_from_a_carried_state(net.to(device), noise(20, 3, 3).to(device), 3)


@pytest.mark.parametrize("branches", [2, 3])
def test_dendrites_behind_a_gated_layer(device, branches):
    dendritic = DHLIF(11, 19, branches=branches, recurrent=True, threshold=0.05)
    net = sr.Sequential(sr.gate(leaky(11), rhythm()), sr.gate(dendritic, rhythm(1)), nn.Linear(19, 2))
    check_from_a_carried_state(net.to(device), noise(12, 3, 11).to(device), 3)


def test_membranes_as_output_and_irregular_pauses(device):
    pulses = sr.Rhythm.pulse(N, period=(2, 3), length=7)
    net = sr.Sequential(
        sr.gate(AdLIF(N, recurrent=True), pulses),
        nn.Linear(N, 4),
        sr.StateOf(sr.gate(snn.RLeaky(0.9, linear_features=4, threshold=0.2), rhythm()), "mem"),
    )
    check_from_a_carried_state(net.to(device), 9 * noise(20, 3, N).to(device), 3)


def test_convolutions_and_norms_leave_their_neighbours_fused(device):
    net = sr.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), sr.gate(leaky(4), sr.Rhythm((3, 1, 1), period=(2, 4), duty=0.5))),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(12, N), sr.FoldTime(nn.LayerNorm(N)), sr.gate(leaky(), rhythm())),
    )
    net[0].bias = None  # BatchNorm leaves it a gradient of pure rounding error.
    check_from_a_carried_state(net.to(device), noise(9, 3, 2, 6, 6).to(device), 2)


def test_dropout_scales_what_it_keeps_and_passes_gradients_only_there(device):
    lif = sr.gate(snn.Leaky(0.0, spike_grad=sr.surrogates.Rectangular(99), reset_mechanism="none"), rhythm())
    net = sr.Sequential(lif, nn.Dropout(0.25), engine="fused").to(device)
    x = torch.full((20, 8, 40), 2.0, device=device, requires_grad=True)
    y = net(x)
    y.sum().backward()
    plain = net.eval()(x)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((y > 0).sum() / plain.sum()).item() == pytest.approx(0.75, abs=0.03)
    assert not y[plain == 0].any()
    torch.testing.assert_close(x.grad, y)


def test_nan_behaves_as_in_the_reference(device):
    net = sr.Sequential(sr.gate(leaky(), sr.Rhythm.from_steps(2, 1))).to(device)
    x = noise(8, 3, N).to(device)
    x[2, 0, 1] = x[3, 1, 2] = torch.nan  # One in an on-step, one in an off-step.
    results = []
    for net.engine in ("fused", "reference"):
        results.append(net.stream(x))
    torch.testing.assert_close(*results, equal_nan=True)
    assert results[0][1].layers["0"]["mem"].isnan().nonzero().tolist() == [[0, 1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_computes_fused_layers_in_float32(device, monkeypatch, dtype):
    if INTERPRETED:  # The pretend device has no autocast.
        from snn_rhythm.compiler.backends.cuda import backend

        device = "cpu"
        monkeypatch.setattr(planner, "backend_for", lambda _: backend)
    net, x = deep((3, 9, 8, 2), [rhythm(0), rhythm(1)]).to(device), noise(9, 2, 3).to(device, dtype)
    net.engine = "fused"
    expected = net(x.float())
    with torch.autocast(device, dtype):
        y = net(x)
    torch.testing.assert_close(y, expected.to(dtype))
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), net[0].weight) for out in (y, expected)))
