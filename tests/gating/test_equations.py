"""Equations 5 and 11 to 13, worked by hand, under both engines."""

import pytest
import snntorch as snn
import torch
from torch import nn

import snn_rhythm as sr

engines = pytest.mark.parametrize("engine", ["reference", "fused"])


@engines
@pytest.mark.parametrize(
    ("reset_delay", "reset_on_wake", "potentials", "spikes"),
    [
        (True, True, [1.5, 0.35, 0.315], [1, 0, 0]),
        (False, True, [0.5, 0.45, 0.405], [1, 0, 0]),
        (False, False, [0.5, 0.45, 0.405], [1, 0, 0]),
        (True, False, [1.5, 1.35, 1.215], [1, 1, 1]),
    ],
)
def test_a_spike_just_before_a_pause(engine, reset_delay, reset_on_wake, potentials, spikes):
    lif = sr.gate(snn.Leaky(0.9, reset_delay=reset_delay), sr.Rhythm.from_steps(3, 1), reset_on_wake=reset_on_wake)
    net, state = sr.Sequential(lif, engine=engine), None
    for t, x in enumerate([1.5, 9, 9, 0, 9, 9, 0]):
        y, state = net.stream(torch.full((1, 1, 1), float(x)), state)
        assert state.layers["0"]["mem"].item() == pytest.approx(potentials[t // 3])
        assert y.item() == (spikes[t // 3] if t % 3 == 0 else 0)


@engines
def test_equation_5_resets_within_a_burst(engine):
    lif = sr.gate(snn.Leaky(0.5), sr.Rhythm.from_steps(3, 2), reset_on_wake=False)
    y, state = sr.Sequential(lif, engine=engine).stream(torch.full((5, 1, 1), 1.6))
    # 1.6; 0.8 + 1.6 - 1 = 1.4; held; 0.7 + 1.6 = 2.3, unreset; 1.15 + 1.6 - 1 = 1.75.
    assert y.flatten().tolist() == [1, 1, 0, 1, 1]
    assert state.layers["0"]["mem"].item() == pytest.approx(1.75)


@engines
def test_equations_11_to_13(engine):
    lif = sr.gate(
        snn.Leaky(0.5, spike_grad=sr.surrogates.Rectangular()), sr.Rhythm.from_steps(2, 1), reset_on_wake=False
    )
    linear = nn.Linear(1, 1)
    linear.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.tensor([0.1])})
    x = torch.tensor([0.4, 7, 0, 7, 0.4]).view(5, 1, 1).requires_grad_()
    sr.Sequential(linear, lif, engine=engine)(x).sum().backward()
    # U = 0.9, 0.55, 1.175 on the on-steps, so h(U) = 1, 0, 1 and dL/dU = 1 + 0.5 * 0.5, 0.5, 1.
    assert x.grad.flatten().tolist() == pytest.approx([2 * 1.25, 0, 2 * 0.5, 0, 2 * 1])
    assert linear.bias.grad.item() == pytest.approx(1.25 + 0.5 + 1)
    assert linear.weight.grad.item() == pytest.approx(1.25 * 0.4 + 1 * 0.4)


@pytest.mark.parametrize("noise", [1.0, 3e38, torch.nan])
def test_a_large_layer_holds_exactly_whatever_arrives_while_it_is_off(noise):
    lif = sr.gate(snn.Leaky(0.9, reset_mechanism="none"), sr.Rhythm.from_steps(2, 1, torch.arange(128) % 2))
    x, mem = torch.randn(2, 128, 128)
    x[:, 1::2] *= noise
    expected = torch.where(torch.arange(128) % 2 == 0, lif.beta * mem + x, mem)
    assert torch.equal(lif(x, mem)[1], expected)
