"""Wide layers at a small batch, whose samples the CPU kernels cut into strips, against the plain loop."""

import pytest
import snntorch as snn
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
from snn_rhythm.compiler.backends.cpu import backend
from snn_rhythm.compiler.backends.cpu.folding import FoldedCircuit, folded

pytestmark = pytest.mark.filterwarnings("error:snn_rhythm")


@sr.register(state={"v": "held"})
class Soft(nn.Module):
    def __init__(self, shape=()):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(shape))

    def forward(self, x, v):
        v = self.decay * v + x
        return v.tanh(), v


class Transposed(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2)


class Flipped(nn.Module):
    def forward(self, x):
        return x.flip(1, 2, 3)


def gated(neuron, shape):
    period = torch.randint(2, 6, shape)
    return sr.gate(neuron, sr.Rhythm.from_steps(period, period // 2, torch.randint(0, 2, shape)))


def folds(layers, x):
    """Check two calls of a stream, and tell whether all their kernels were folded."""

    def results(engine):
        net = sr.Sequential(*layers, engine=engine)
        head, state = net.stream(x[:3])
        tail, state = net.stream(x[3:], state)
        parts = [head, tail, *(value for layer in state.layers.values() for value in layer.values())]
        generator = torch.Generator().manual_seed(0)
        loss = sum((part * torch.randn(part.shape, generator=generator)).sum() for part in parts)
        return parts, torch.autograd.grad(loss, [x, *net.parameters()])

    circuits = []
    x.requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "folded", lambda circuit: circuits.append(folded(circuit)) or circuits[-1])
        torch.testing.assert_close(results("fused"), results("reference"), rtol=1e-3, atol=1e-4)
    assert circuits
    return all(isinstance(circuit, FoldedCircuit) for circuit in circuits)


AFTER = {
    "nothing": lambda: [],
    "pooling": lambda: [nn.MaxPool2d(2), Soft()],
    "overlapping windows": lambda: [nn.AvgPool2d(3, 1)],
    "transposition": lambda: [Transposed(), Soft()],
    "reversal": lambda: [Flipped(), Soft()],
}


@settings(max_examples=8)
@given(
    batch=st.integers(1, 7),
    shape=st.tuples(st.sampled_from([3, 8, 16]), st.sampled_from([9, 16, 32]), st.sampled_from([6, 13, 32])),
    shared=st.none() | st.tuples(*[st.booleans()] * 3),
    after=st.sampled_from(list(AFTER)),
)
@example(batch=2, shape=(3, 32, 13), shared=(False, True, True), after="nothing")
def test_any_shape_rhythm_and_wiring(batch, shape, shared, after):
    torch.manual_seed(batch)
    waves = shared and tuple(1 if is_shared else size for size, is_shared in zip(shape, shared, strict=True))
    folds([gated(Soft(), waves) if waves else Soft(), *AFTER[after]()], torch.randn(7, batch, *shape))


@pytest.mark.parametrize(
    ("waves", "after", "is_folded"),
    [
        (None, "nothing", True),
        (None, "transposition", True),
        (None, "overlapping windows", True),
        ((16, 1, 1), "pooling", True),
        ((1, 32, 20), "pooling", True),
        ((16, 32, 20), "nothing", False),
        ((16, 1, 1), "overlapping windows", False),
        (None, "reversal", False),
    ],
)
def test_only_strips_that_are_alike_and_apart_become_samples(waves, after, is_folded):
    torch.manual_seed(0)
    x = torch.randn(2, 7, 16, 32, 20).transpose(0, 1)
    assert folds([gated(Soft(), waves) if waves else Soft(), *AFTER[after]()], x) == is_folded


@pytest.mark.parametrize("shape", [(16, 1, 1), (16, 8, 8)])
def test_neurons_keep_their_own_parameters(shape):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(16).eval()
    nn.init.normal_(norm.weight)
    assert folds([norm, gated(Soft(shape), (16, 1, 1))], torch.randn(7, 3, 16, 8, 8))


@pytest.mark.parametrize(
    "make",
    [lambda: snn.Leaky(0.5, learn_beta=True), lambda: snn.Synaptic(0.5, torch.rand(4, 1, 1), learn_alpha=True)],
    ids=["Leaky", "Synaptic"],
)
def test_spiking_neurons_wake_from_a_pause_as_in_the_plain_loop(make):
    torch.manual_seed(0)
    assert folds([gated(make(), (4, 1, 1))], torch.randn(9, 1, 4, 16, 16) + 0.5)
