"""The CPU's products, convolutions and dropout against PyTorch's, around neurons that have no threshold to cross."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
from snn_rhythm.compiler.backends.cpu import backend
from snn_rhythm.compiler.backends.cpu.passes import forward_listing
from snn_rhythm.compiler.backends.cpu.simd import vectors
from snn_rhythm.compiler.ir import masks
from snn_rhythm.compiler.ir.circuit import Convolution, Filter

pytestmark = pytest.mark.filterwarnings("error:snn_rhythm")
tile_widths = st.sampled_from([8, vectors.WIDEST])


@sr.register(state={"v": "held"})
class Smooth(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, v):
        v = self.decay * v + x
        return v.tanh(), v


def gated(duty, seed, **options):
    return Smooth() if duty == 1 else sr.gate(Smooth(), sr.Rhythm(period=(2, 9), duty=duty, seed=seed, **options))


@contextlib.contextmanager
def in_kernels(lanes):
    """Keeps every product in the kernel, and yields the circuits that are made."""
    circuits, make = [], backend.make_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_lanes_for", lambda _: lanes)
        patch.setattr(backend, "prefers_pytorch", lambda *_: False)
        patch.setattr(backend, "make_kernel", lambda circuit: circuits.append(circuit) or make(circuit))
        yield circuits


def assert_same_as_plain(layers, x):
    def results(engine):
        y = sr.Sequential(*layers, engine=engine)(x.requires_grad_())
        weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        return y, *torch.autograd.grad(y, [x, *nn.ModuleList(layers).parameters()], weights)

    torch.testing.assert_close(results("fused"), results("reference"), rtol=1e-4, atol=1e-4)


@settings(max_examples=25)
@example(widths=(3, 70, 40), duties=(0.2, 1), batch=9, lanes=8)
@example(widths=(45, 70, 70), duties=(0.2, 1), batch=65, lanes=vectors.WIDEST)
@example(widths=(32, 64, 17), duties=(1, 1), batch=65, lanes=vectors.WIDEST)
@given(
    widths=st.tuples(*[st.integers(1, 70)] * 3),
    duties=st.tuples(*[st.sampled_from([0.2, 0.6, 1])] * 2),
    batch=st.integers(1, 70),
    lanes=tile_widths,
)
def test_products(widths, duties, batch, lanes):
    torch.manual_seed(batch)
    layers = [nn.Linear(*widths[:2]), gated(duties[0], 0), nn.Linear(*widths[1:], bias=batch % 2), gated(duties[1], 1)]
    with in_kernels(lanes):
        assert_same_as_plain(layers, torch.randn(6, batch, widths[0]))


@settings(max_examples=25)
@example(channels=(2, 5), groups=1, size=(13, 12), kernel=3, step=(1, 1), padding=1, duty=1, waves=True, lanes=8)
@given(
    channels=st.tuples(*[st.integers(1, 7)] * 2),
    groups=st.integers(1, 3),
    size=st.tuples(*[st.integers(5, 9)] * 2),
    kernel=st.integers(1, 3),
    step=st.tuples(*[st.integers(1, 2)] * 2),
    padding=st.integers(0, 2),
    duty=st.sampled_from([0.3, 0.6, 1]),
    waves=st.booleans(),
    lanes=tile_widths,
)
def test_convolutions(channels, groups, size, kernel, step, padding, duty, waves, lanes):
    torch.manual_seed(sum(size))
    inputs, outputs = (groups * count for count in channels)
    convolution = nn.Conv2d(inputs, outputs, kernel, step[0], padding, step[1], groups, bias=kernel > 1)
    layers = [gated(duty, 0, per_channel=waves), convolution, gated(duty, 1, per_channel=waves)]
    with in_kernels(lanes) as circuits:
        assert_same_as_plain(layers, torch.randn(4, 11, inputs, *size))
    (node,) = (node for node in circuits[0].nodes if isinstance(node, Convolution))
    assert node.is_by_channel == (waves or duty == 1)


@pytest.mark.parametrize("size", [8, 9])
def test_a_convolution_before_pooling_still_goes_by_channel(size):
    layers = [nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), gated(0.5, 0, per_channel=True)]
    with in_kernels(8) as circuits:
        assert_same_as_plain(layers, torch.randn(4, 3, 2, size, size))
    assert [node.is_by_channel for node in circuits[0].nodes if isinstance(node, Convolution)] == [True]


@pytest.mark.parametrize("waves", [False, True])
def test_pooling_between_gated_layers(waves):
    layers = [gated(0.6, 0, per_channel=waves), nn.AvgPool2d(3, 2), gated(0.6, 1, per_channel=waves), nn.AvgPool2d(2)]
    with in_kernels(8):
        assert_same_as_plain(layers, torch.randn(6, 3, 4, 7, 9))


@settings(max_examples=100)
@given(seed=st.integers(0, 1000))
def test_neurons_with_one_label_are_on_together(seed):
    random = np.random.default_rng(seed)

    def mask(depth):
        if depth == 0:
            return masks.On.of(sr.Rhythm.from_steps(3, 1, torch.from_numpy(random.integers(0, 3, 12))), (12,))
        a, b, index = mask(depth - 1), mask(depth - 1), masks.Index(random.integers(-1, 12, 12).astype(np.int32))
        choices = masks.either([a, b]), masks.both(a, b), masks.gathered(a, index), masks.scattered(a, index, 12)
        return choices[random.integers(4)]

    labels, table = masks.Labels()(made := mask(2)), masks.Stretch(0, 3)(made)
    for label in set(labels):
        assert (table[:, labels == label] == table[:, labels == label][:, :1]).all()
    assert not table[:, labels == masks.NEVER].any()


@pytest.mark.parametrize("lanes", [8, vectors.WIDEST])
def test_dropout_is_independent_across_steps_samples_neurons_and_calls(lanes):
    net, x = sr.Sequential(Smooth(), nn.Dropout(0.3), engine="fused"), torch.ones(40, 128, 50)
    with in_kernels(lanes):
        kept = torch.stack([net(x) != 0 for _ in range(4)]).float()
        torch.manual_seed(1)
        y = net(x)
        torch.manual_seed(1)
        assert torch.equal(net(x), y)
    torch.testing.assert_close(y, (y != 0) * net[:1](x) / 0.7)
    noise = (kept - 0.7) / 0.21**0.5
    limit = 4.5 / noise.numel() ** 0.5
    assert noise.mean().abs() < limit
    for axis, shift in [(0, 1), (1, 1), (2, 1), (2, 2), (2, 8), (2, 16), (3, 1), (3, 2)]:
        assert (noise * noise.roll(shift, axis)).mean().abs() < limit


@pytest.mark.parametrize("duty", [0.5, 1])
def test_the_backward_pass_drops_what_the_forward_pass_did(duty):
    """The readout is square, so the factors can be read from its output."""
    first, neurons, readout = nn.Linear(5, 20), gated(duty, 0), nn.Linear(20, 20, bias=False)
    nn.init.orthogonal_(readout.weight)
    x, weights, leaves = torch.randn(7, 19, 5), torch.randn(7, 19, 20), [first.weight, readout.weight]
    with in_kernels(8) as circuits:
        y = sr.Sequential(first, neurons, nn.Dropout(0.5), readout, engine="fused")(x)
    assert len(forward_listing(circuits[0], 8).tapes) == 1  # Only the neurons save anything.
    spikes = sr.Sequential(first, neurons, engine="reference")(x)
    is_kept = (y @ readout.weight).abs() > spikes.abs()
    assert 0.4 < is_kept[spikes != 0].float().mean() < 0.6
    expected = readout(2 * is_kept * spikes)
    found, wanted = ((each, *torch.autograd.grad(each, leaves, weights)) for each in (y, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@settings(max_examples=10)
@given(branches=st.integers(1, 4), recurrent=st.booleans(), size=st.integers(1, 20), batch=st.integers(1, 19))
def test_dendrites_filter_at_every_step_and_the_soma_skips_its_pauses(branches, recurrent, size, batch):
    torch.manual_seed(size)
    neuron = sr.neurons.DHLIF(9, size, branches=branches, recurrent=recurrent, threshold=0.05)
    layer, x = sr.gate(neuron, sr.Rhythm(period=(3, 9), duty=0.3)), torch.randn(30, batch, 9) + 1

    def results(engine):
        net = sr.Sequential(layer, engine=engine)
        head, state = net.stream(x[:13])
        tail, state = net.stream(x[13:], state)
        outputs = [head, tail, *(value for name, value in state.layers["0"].items() if name.startswith("branch"))]
        weights = [torch.linspace(-1, 2, each.numel()).view(each.shape) for each in outputs]
        return outputs, torch.autograd.grad(outputs, [*layer.parameters()], weights)

    with in_kernels(8) as circuits:
        torch.testing.assert_close(results("fused"), results("reference"), rtol=1e-4, atol=1e-4)
    assert sum(isinstance(node, Filter) for node in circuits[0].nodes) == branches
    assert [timing.skips_off_steps for timing in circuits[0].timings] == [True]


@pytest.mark.parametrize("duty", [0.2, 0.6])
def test_only_the_pairs_that_are_on_are_computed_and_kept(duty):
    layers = [nn.Linear(3, 20), gated(duty, 0), nn.Linear(20, 30), gated(duty, 1), nn.Linear(30, 1), sr.Pool()]
    net, x, saved = sr.Sequential(*layers, engine="fused"), torch.rand(40, 8, 3), []
    with in_kernels(8):
        net(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda kept: kept):
            net(x)
    # Each neuron that a kernel computes at a step leaves its one or two saved values on its layer's tape.
    rows = [len(each) for each in saved if each.shape[1:] == (8,)]
    on = [int(layer.rhythm.mask(40).sum()) for layer in layers[1:4:2]]
    assert rows in (on, [2 * each for each in on])
