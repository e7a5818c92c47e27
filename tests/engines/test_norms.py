"""BatchNorm in training, the convolutions before it, and neurons that are written out in the loop."""

import pytest
import snntorch as snn
import torch
from pairs import INPUTS, WIDTH, Pair, inputs, outcome
from torch import nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm.compiler.backends.cpu.dense import jobs, norm, patches, pieces
from snn_rhythm.compiler.ir.circuit import Cell
from snn_rhythm.compiler.planning import dense, planner

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_same_function(ours, theirs, tensors):
    """Compare values, and first, second and batched derivatives."""
    found = []
    for y in (ours, theirs):
        (seeds,) = leaves((2, *y.shape))
        first = torch.autograd.grad(y, tensors, seeds[0], retain_graph=True)
        batched = torch.autograd.grad(y, tensors, seeds, retain_graph=True, is_grads_batched=True)
        again = torch.autograd.grad(y.square(), tensors, seeds[0], create_graph=True)
        second = torch.autograd.grad(sum(each.square().mean() for each in again), tensors)
        found.append([y, *first, *batched, *second])
    for got, expected in zip(*found, strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-4 * max(1, expected.abs().max().item()))


def by_groups(x, weight, bias):
    return torch.stack([F.batch_norm(group, None, None, weight, bias, True, eps=1e-3) for group in x])


def moments_of(x):
    columns = x.detach().double().movedim(2, 1).flatten(2)
    return torch.stack([columns.mean(2), columns.var(2, correction=0)], dim=1)


@pytest.mark.parametrize("shape", [(1, 5, 3), (4, 7, 1100), (3, 2, 5, 3), (2, 1, 7, 13, 23), (2, 3, 2, 1500)])
def test_the_norm_is_pytorchs(shape):
    x, weight, bias = tensors = leaves(shape, shape[2], shape[2])
    y, moments = norm.batch_norm(x, weight, bias, 1e-3)
    assert_same_function(y, by_groups(x, weight, bias), tensors)
    torch.testing.assert_close(moments, moments_of(x))


def test_several_threads_share_the_work(monkeypatch):
    monkeypatch.setattr(jobs.threads, "workers_for", lambda *_: 3)
    test_the_norm_is_pytorchs((5, 3, 7, 600))
    test_a_norm_folds_into_a_convolution(*WINDOWS[0])


WINDOWS = [
    (F.conv2d, (2, 9, 8), (5, 2, 3, 3), [[1, 1], [1, 1], [1, 1]]),
    (F.conv2d, (1, 17, 13), (4, 1, 2, 3), [[2, 1], [0, 3], [1, 2]]),
    (F.conv1d, (3, 241), (7, 3, 4), [[3], [2], [2]]),
]


@pytest.mark.parametrize(("convolve", "sample", "filters", "window"), WINDOWS)
def test_a_norm_folds_into_a_convolution(convolve, sample, filters, window):
    x, *tensors = leaves((3, 4, *sample), filters, *filters[:1] * 3)
    x = x.detach() + 1
    y, moments = patches.normalised_convolution(x, tensors[:2], window, tensors[2:], 1e-3)
    # In float32, PyTorch's own gradient of the convolution's bias, which is zero, would be all rounding error.
    weight, bias, *affine = (each.double() for each in tensors)
    convolved = torch.stack([convolve(group.double(), weight, bias, *window) for group in x])
    assert_same_function(y, by_groups(convolved, *affine).float(), tensors)
    torch.testing.assert_close(moments, moments_of(convolved), rtol=1e-5, atol=1e-5)


def test_a_large_mean_does_not_swamp_the_variance():
    x, weight = (each.detach() for each in leaves((2, 4, 2, 70), (3, 2, 3)))
    x += 3000
    torch.testing.assert_close(norm.batch_norm(x, None, None, 1e-3)[1], moments_of(x), rtol=1e-6, atol=0)
    moments = patches.normalised_convolution(x, (weight, None), [[1], [0], [1]], (None, None), 1e-3)[1]
    exact = torch.stack([F.conv1d(group.double(), weight.double()) for group in x])
    torch.testing.assert_close(moments, moments_of(exact), rtol=1e-5, atol=0)


def test_a_convolution_in_pieces_is_pytorchs():
    tensors, window = leaves((7, 4, 6, 5), (6, 2, 3, 2), 6), ([2, 1], [1, 0], [1, 2])
    y = pieces.convolution(*tensors, (*window, False, [0], 2), piece=3)
    assert_same_function(y, F.conv2d(*tensors, *window, 2), tensors)


class Normalised(nn.Module):
    def __init__(self, use=lambda net, x, t, spk: net.norm(net.fc(x[t])), **options):
        super().__init__()
        self.use, self.fc, self.norm = use, nn.Linear(INPUTS, WIDTH), nn.BatchNorm1d(WIDTH, **options)
        self.lif = snn.Leaky(0.8, 0.4)

    def forward(self, x):
        mem, spikes = self.lif.reset_mem(), [torch.zeros(x.shape[1], WIDTH, device=x.device)]
        for t in range(len(x)):
            spk, mem = self.lif(self.use(self, x, t, spikes[-1]), mem)
            spikes.append(spk)
        return torch.stack(spikes[1:]), mem


def reasons(pair, x, layer):
    return " ".join(row.reason for row in pair.fast.explain(x) if row.layer == layer)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 1.0}, {"momentum": 0, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}]
)
def test_a_norm_per_step_runs_on_all_steps_at_once(options):
    pair = Pair(lambda: Normalised(**options), layers=["lif"])
    for seed, steps in enumerate([9, 9, 9, 7, 12, 10]):
        pair.check(inputs(steps, batch=8, seed=seed))
    assert "all steps at once" in reasons(pair, inputs(batch=8), "BatchNorm1d")
    with torch.no_grad():
        pair.check(inputs(batch=8)), pair.check(inputs(batch=8))
    pair.change(nn.Module.eval)
    pair.check(inputs(batch=8)), pair.check(inputs(batch=8))


def without_gradient(net, x, t, spk):
    current = net.fc(x[t])
    with torch.no_grad():
        normalised = net.norm(current)
    return current + normalised


USES = {
    "of a still input": lambda net, x, t, spk: net.norm(net.fc(x[0])),
    "that feeds back": lambda net, x, t, spk: net.norm(net.fc(x[t]) + spk),
    "used twice": lambda net, x, t, spk: net.norm(net.fc(x[t])) + net.norm(net.fc(x[t].square())),
    "whose statistics are read": lambda net, x, t, spk: net.norm(net.fc(x[t])) + net.norm.running_mean.clone(),
    "without a gradient": without_gradient,
}


@pytest.mark.filterwarnings("ignore:snn_rhythm runs:UserWarning")
@pytest.mark.parametrize(("use", "options"), [*((use, {}) for use in USES), ("of a still input", {"momentum": None})])
def test_a_norm(use, options):
    pair = Pair(lambda: Normalised(USES[use], **options), "auto", layers=["lif"])
    for seed in range(3):
        pair.check(inputs(batch=8, seed=seed))


class Blocks(nn.Module):
    def __init__(self, is_per_step):
        super().__init__()
        self.is_per_step, self.lif = is_per_step, snn.Leaky(0.8, 0.4)
        self.block = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.BatchNorm1d(3))

    def forward(self, x):
        mem, spikes = self.lif.reset_mem(), []
        for current in (
            map(self.block, x) if self.is_per_step else self.block(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        ):
            spk, mem = self.lif(current, mem)
            spikes.append(spk)
        return torch.stack(spikes).mean(3)


@pytest.mark.parametrize("is_per_step", [True, False])
@pytest.mark.parametrize("needs_gradient", [True, False])
def test_a_convolution_and_its_norm(is_per_step, needs_gradient, monkeypatch):
    calls = []
    for module, name in ((patches, "normalised_convolution"), (pieces, "convolution"), (norm, "batch_norm")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, own=own, **k: calls.append(own.__name__) or own(*a, **k))
    monkeypatch.setattr(dense, "_FEWEST_ENTRIES", 0)
    monkeypatch.setattr(pieces, "samples_per_piece", lambda *_: 5)
    pair = Pair(lambda: Blocks(is_per_step), gated=False)
    for seed in range(3):
        calls.clear()
        pair.check(
            torch.rand(6, 4, 2, 70, generator=torch.Generator().manual_seed(seed)).requires_grad_(needs_gradient)
        )
    assert calls == (["convolution", "batch_norm"] if needs_gradient else ["normalised_convolution"])


class Inline(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.fc = product, nn.Parameter(torch.randn(INPUTS, WIDTH))
        self.recurrent, self.decay = nn.Parameter(torch.randn(WIDTH, WIDTH)), nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        matrix = self.recurrent.clone().fill_diagonal_(0)
        mem = rate = adaptation = torch.zeros(x.shape[1], WIDTH, device=x.device)
        rates = []
        for frame in x:
            adaptation = 0.9 * adaptation + 0.1 * rate
            current = self.product(frame, self.fc) + self.product(rate, matrix)
            mem = self.decay * (mem - rate) + (1 - self.decay) * (current - adaptation)
            rates.append(rate := torch.sigmoid(mem - 1))
        return torch.stack(rates), mem


@pytest.mark.parametrize("product", [torch.matmul, torch.mm, lambda x, matrix: x @ matrix])
def test_a_matrix_product_may_feed_back(product):
    pair = Pair(lambda: Inline(product), gated=False)
    for seed in range(3):
        pair.check(inputs(seed=seed))
    assert {row.engine for row in pair.fast.explain(inputs())} == {"fused"}


@pytest.mark.parametrize("wrap", [sr.FoldTime, lambda layer: layer])
def test_a_chain_with_a_bias_before_its_norm(wrap, monkeypatch):
    monkeypatch.setattr(dense, "_FEWEST_ENTRIES", 0)
    found = []
    for engine in ("fused", "reference"):
        torch.manual_seed(0)
        layers = nn.Conv1d(2, 3, 3), wrap(nn.BatchNorm1d(3)), snn.Leaky(0.8, 0.4), nn.Flatten(), nn.Linear(3 * 68, 5)
        net = sr.Sequential(*layers, wrap(nn.BatchNorm1d(5)), snn.Leaky(0.8, 0.4), engine=engine)
        found.append([outcome(net, net, torch.rand(6, 8, 2, 70)) for _ in range(3)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("batch", [8, 19])
def test_a_wave_per_channel_whose_size_is_no_multiple_of_a_block(batch):
    class Gated(Blocks):
        def __init__(self):
            super().__init__(is_per_step=True)
            self.lif = sr.gate(self.lif, sr.Rhythm((3, 1), period=(2, 4), duty=0.5))

    pair = Pair(Gated, gated=False)
    for seed in range(2):
        pair.check(torch.rand(6, batch, 2, 21, generator=torch.Generator().manual_seed(seed)))


def test_each_formula_of_an_inline_neuron_is_one_cell(monkeypatch):
    circuits, verify = [], planner.verify
    monkeypatch.setattr(planner, "verify", lambda each, known: circuits.append(each.circuit) or verify(each, known))
    pair = Pair(lambda: Inline(torch.matmul), gated=False)
    pair.check(inputs()), pair.check(inputs(seed=1))
    cells = [node for node in circuits[0].nodes if isinstance(node, Cell)]
    assert len([cell for cell in cells if not cell.state]) == 3  # The adaptation, the potential and the rate.
