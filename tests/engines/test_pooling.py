"""`Pool`, `lengths=`, `batch_first`, and streams."""

import copy

import pytest
import snntorch as snn
import torch
from devices import INTERPRETED, on_the_cpu
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
from snn_rhythm.compiler.backends import memory

BY_HAND = {
    "mean": lambda y: y.mean(0),
    "sum": lambda y: y.sum(0),
    "max": lambda y: y.max(0).values,
    "last": lambda y: y[-1],
}
engines = pytest.mark.parametrize("engine", ["fused"] if INTERPRETED else ["fused", "reference"])


def layers(ending="readout"):
    torch.manual_seed(0)
    lif = sr.gate(snn.Leaky(0.9, threshold=0.3), sr.Rhythm(period=(2, 5), duty=0.5))
    endings = {"readout": [lif, nn.Linear(7, 2)], "spikes": [lif], "both": [sr.StateOf(lif, "spk", "mem")]}
    return [nn.Linear(4, 7), *endings[ending]]


def inputs(steps=11, batch=4):
    return 2 * torch.rand(steps, batch, 4, generator=torch.Generator().manual_seed(0))


def with_gradients(y, net):
    parts = [part.cpu() for part in (y if isinstance(y, tuple) else (y,))]
    loss = sum((part * torch.linspace(-1, 2, part.numel()).view(part.shape)).sum() for part in parts)
    return parts, [grad.cpu() for grad in torch.autograd.grad(loss, list(net.parameters()))]


@engines
@pytest.mark.parametrize("ending", ["readout", "spikes", "both"])
@pytest.mark.parametrize("kind", BY_HAND)
@settings(max_examples=2 if INTERPRETED else 4)
@given(lengths=st.none() | st.lists(st.integers(1, 11), min_size=4, max_size=4), batch_first=st.booleans())
def test_each_sample_gets_what_it_would_get_alone(device, engine, ending, kind, lengths, batch_first):
    net, x = sr.Sequential(*layers(ending), sr.Pool(kind), engine=engine, batch_first=batch_first), inputs()
    plain, alone = sr.Sequential(*net[:-1], engine="reference"), []
    for sample, length in enumerate(lengths or [11] * 4):
        y = plain(x[:length, sample : sample + 1].clone())
        alone.append([BY_HAND[kind](part) for part in (y if isinstance(y, tuple) else (y,))])
        x[length:, sample] = torch.nan
    expected = tuple(torch.cat(parts) for parts in zip(*alone, strict=True))
    moved = copy.deepcopy(net).to(device)
    y = moved((x.transpose(0, 1) if batch_first else x).to(device), lengths=lengths)
    torch.testing.assert_close(with_gradients(y, moved), with_gradients(expected, net), rtol=1e-4, atol=1e-4)


@engines
def test_without_a_pool_the_output_is_zero_after_each_end(device, engine):
    net, x = sr.Sequential(*layers(), engine=engine, batch_first=True).to(device), inputs().transpose(0, 1).to(device)
    expected = sr.Sequential(*layers(), engine="reference")(inputs()).transpose(0, 1).clone()
    expected[1, 3:] = 0
    torch.testing.assert_close(net(x, [11, 3, 11, 11]).cpu(), expected)
    head, state = net.stream(x[:, :5])
    torch.testing.assert_close(head[0].cpu(), expected[0, :5])
    assert state.t == 5


def test_padding_reaches_no_statistics():
    norm, x = nn.BatchNorm1d(4, momentum=1), inputs()
    sr.Sequential(sr.FoldTime(norm), *layers())(x, lengths=[2, 1, 1, 1])
    torch.testing.assert_close(norm.running_mean, torch.cat([x[0], x[1, :1]]).mean(0))
    with pytest.raises(ValueError, match="FoldTime"):
        sr.Sequential(norm, *layers())(x, lengths=[2, 1, 1, 1])


@on_the_cpu
@pytest.mark.parametrize("kind", ["mean", "max"])
def test_the_pooled_sequence_is_never_stored(monkeypatch, kind):
    net, sizes, empty = (
        sr.Sequential(*layers("spikes"), sr.Pool(kind), nn.Linear(7, 2), engine="fused"),
        [],
        memory.empty,
    )
    with torch.no_grad():
        expected = net[-1](BY_HAND[kind](net[:-2](inputs(3000))))
        net(inputs())
        monkeypatch.setattr(memory, "empty", lambda *shape: sizes.append(shape) or empty(*shape))
        torch.testing.assert_close(net(inputs(3000)), expected, rtol=1e-4, atol=1e-4)
    assert max(torch.Size(shape).numel() for shape in sizes) < 3000
    assert [row.engine for row in net.explain(inputs())] == ["fused"] * 3 + ["reference"]


def test_bad_use_is_named():
    net = sr.Sequential(*layers(), sr.Pool())
    for lengths, message in [([3], "4 whole numbers"), ([1.0] * 4, "whole numbers"), ([0, 1, 1, 12], "from 1 to 11")]:
        with pytest.raises(ValueError, match=message):
            net(inputs(), lengths)
    with pytest.raises(ValueError, match=r"net\[:-1\]\.stream"):
        net.stream(inputs())
    with pytest.raises(ValueError, match="follows a Pool"):
        sr.Sequential(*net, snn.Leaky(0.9))(inputs())
    with pytest.raises(ValueError, match="'median'"):
        sr.Pool("median")
    with pytest.raises(TypeError, match="Only a Pool"):
        sr.Sequential(*layers("both"), nn.Linear(7, 2))(inputs())


@on_the_cpu
@pytest.mark.parametrize(
    "neuron",
    [lambda: snn.Leaky(0.9, 0.3), lambda: snn.RLeaky(0.8, linear_features=7), lambda: sr.neurons.ALIF(7, tau_mem=2.0)],
)
@pytest.mark.parametrize("chunk", [1, 9])
@torch.no_grad()
def test_a_long_stream_is_right_and_keeps_few_schedules(neuron, chunk):
    net = sr.Sequential(
        nn.Linear(4, 7), sr.gate(neuron(), sr.Rhythm(period=(2, 9), duty=0.4), reset_on_wake=False), engine="fused"
    )
    x, first = inputs(2700, 1), sr.StreamState(10**15, {})
    state, parts = first, []
    for part in x.split(chunk):
        y, state = net.stream(part, state)
        parts.append(y)
    (segment,) = [task for plans in net._driver._plans.values() for task in plans[0].tasks if hasattr(task, "windows")]
    assert sum(window.steps for window in segment.windows._recent) <= 2048
    net.engine = "reference"
    torch.testing.assert_close((torch.cat(parts), state), net.stream(x, first), rtol=1e-4, atol=1e-4)


@on_the_cpu
def test_denormals_are_flushed_only_inside_the_kernels():
    x = torch.zeros(135, 1, 1)
    x[0] = 1
    trace = sr.Sequential(sr.StateOf(snn.Leaky(0.5, threshold=9), "mem"), engine="fused")(x).flatten()
    assert trace[120] == 2.0**-120
    assert trace[-1] in (0, 2.0**-134)
    assert (trace[120] * 2.0**-14).item() == 2.0**-134


def test_released_memory_is_given_back():
    memory.empty(1 << 17)
    assert memory._idle
    sr.release_memory()
    assert not memory._idle
