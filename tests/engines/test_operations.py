"""Each lowered operation, in a kernel, against PyTorch's own."""

import pytest
import torch
from devices import on_the_cpu
from torch import nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm.compiler.lowering import lower
from snn_rhythm.compiler.lowering.operations import ELEMENTWISE, FILLED_WITH


def edited(edit):
    def function(x, y):
        z = x.clone()
        edit(z, y)
        return z + y

    return function


class Filling(torch.autograd.Function):
    """Calls that only a hand-written function makes out of the recorder's sight."""

    @staticmethod
    def forward(ctx, x):
        made = [
            torch.empty_like(x).zero_(),
            x.new_empty(x.shape).fill_(2),
            torch.empty(x.shape, device=x.device).copy_(x),
        ]
        made += [
            torch.ops.aten.alias(x),
            torch.ops.aten._unsafe_view(x.clone(), x.shape),
            x.view(x.shape).expand(x.shape),
        ]
        chosen = x.clone()
        chosen[x > 0] *= 3
        return sum(made) + chosen

    @staticmethod
    def backward(ctx, grad):
        return grad.detach()


FUNCTIONS = {
    "arithmetic": lambda x, y: torch.add(x, y, alpha=2) * torch.sub(x, y, alpha=3) + (1 - x) / (2 + y * y) - (-x),
    "roots": lambda x, y: (x.abs() + 1).sqrt() + (y.exp() + 1).rsqrt() + (x * x + 1).log() + (y * y + 1).reciprocal(),
    "powers": lambda x, y: (x / 2) ** 18 + y**3 + (x * x + 1) ** -1.5 + (y * y + 1) ** 0.3 + 2**x,
    "comparisons": lambda x, y: (
        x * (x > y) + 2.0 * (x >= 1) + 4.0 * (x < y) + 8.0 * (y <= 1) + 16.0 * (x == 1) + (y != 1)
    ),
    "logic": lambda x, y: x * ((x > 0) & (y > 0)) + 2.0 * ((x > 0) | (y > 0)) + 4.0 * ~(x > 0) + x.isnan().float(),
    "logic by name": lambda x, y: (
        x * torch.logical_and(x > 0, y > 0) + 2.0 * torch.logical_or(x > 0, y > 0) + torch.logical_not(y > 0)
    ),
    "signs": lambda x, y: x.sign() * y + 2 * y.sgn(),
    "clamps": lambda x, y: (
        x.clamp(-0.5, 0.7) + 2 * y.clamp_min(0.1) + 4 * y.clamp_max(0.2) + 8 * F.hardtanh(x, -0.3, 0.4)
    ),
    "extremes": lambda x, y: torch.maximum(x, y + 0.01) + 2 * torch.minimum(x, -y - 0.01),
    "selections": lambda x, y: torch.where(x > 0, x, y) + 2 * x.masked_fill(y > 0, 3),
    "mixtures": lambda x, y: torch.lerp(x, y, 0.3) + torch.addcmul(x, x, y, value=2),
    "activations": lambda x, y: x.relu() + 2 * y.sigmoid() + 4 * x.tanh() + 8 * F.softplus(y, beta=2, threshold=3),
    "constants": lambda x, y: (
        x * torch.ones_like(x) + torch.zeros_like(x) + y * torch.full_like(x, 3) + x.new_full(x.shape, 4)
    ),
    "constants by shape": lambda x, y: (
        x * torch.ones(x.shape, device=x.device) * x.new_ones(x.shape)
        + torch.zeros(x.shape, device=x.device)
        + x.new_zeros(x.shape)
        + y * torch.full(x.shape, 5.0, device=x.device)
    ),
    "a masked write": edited(lambda z, y: z.__setitem__(y > 0, 0.5)),
    "a hand-written function": lambda x, y: Filling.apply(x) + y,
}


@sr.register(state={"v": "held"})
class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, v):
        return self.function(x, v), x.clone()


def run(function, device="cpu"):
    x = torch.randn(2, 9, 13, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 1  # Comparisons must meet equal values.
    x = x.to(device).requires_grad_()
    y, expected = sr.Sequential(Applying(function), engine="fused")(x)[1], function(x[1], x[0])
    return [(result.cpu(), torch.autograd.grad(result.sum(), x)[0].cpu()) for result in (y, expected)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, device):
    torch.testing.assert_close(*run(FUNCTIONS[name], device), rtol=2e-5, atol=2e-5)


@on_the_cpu
def test_every_lowered_operation_is_among_them(monkeypatch):
    used = set()

    class Noting(dict):
        def __getitem__(self, name):
            used.add(name)
            return super().__getitem__(name)

    for name, table in {"ELEMENTWISE": ELEMENTWISE, "FILLED_WITH": FILLED_WITH}.items():
        monkeypatch.setattr(lower, name, Noting(table))
    for function in FUNCTIONS.values():
        run(function)
    assert used == ELEMENTWISE.keys() | FILLED_WITH.keys()


class Sloped(torch.autograd.Function):
    """The step function, whose surrogate reads a tensor that is not among its arguments."""

    @staticmethod
    def forward(ctx, x, derivative):
        ctx.save_for_backward(x)
        ctx.derivative = derivative
        return (x > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.derivative(*ctx.saved_tensors), None


@sr.register(state={"v": "held"})
class Firing(nn.Module):
    def __init__(self, slope, surrogate):
        super().__init__()
        self.slope, self.surrogate = slope, surrogate

    def derivative(self, x):
        return self.surrogate(x, self.slope)

    def forward(self, x, v):
        return Sloped.apply(x, self.derivative), v


PASSED = {
    "as it is": (3.0, lambda x, slope: 1 / (slope * x.abs() + 1)),
    "a whole number": (3, lambda x, slope: 1 / (slope * x.abs() + 1)),
    "with arithmetic of its own": ([3.0], lambda x, slope: (slope / 2).sqrt() / (x * x + (slope.detach() > 4))),
}
FIXED = {
    "through an operation that no kernel has": (3.0, lambda x, slope: x * (slope / 2).atan()),
    "read by Python": (3.0, lambda x, slope: x * float(slope + 1)),
    "as an exponent": (3.0, lambda x, slope: x**slope),
    "edited in a copy": (3.0, lambda x, slope: x * (2 * slope).add_(1)),
    "one of several": ([1.0, 3.0], lambda x, slope: x * slope[1].clone()),
}


def assert_follows_edits(value, surrogate, device):
    """Edits the slope after three calls, in a way that no version counter sees."""
    slope, x = torch.tensor(value).to(device), torch.randn(2, 3, 5)
    net = sr.Sequential(Firing(slope, surrogate), engine="fused")
    for call in range(4):
        if call == 3:
            slope.data.add_(2)
        leaf = x.clone().to(device).requires_grad_()
        (grad,) = torch.autograd.grad(net(leaf).sum(), leaf)
        torch.testing.assert_close(grad.cpu(), surrogate(x, torch.tensor(value) + 2 * (call == 3)))


@pytest.mark.parametrize("name", PASSED)
def test_a_setting_is_passed_to_the_kernel_at_each_call(name, device, monkeypatch):
    lowerings, make = [], lower.Lowering.__init__
    monkeypatch.setattr(lower.Lowering, "__init__", lambda self, *args: lowerings.append(self) or make(self, *args))
    assert_follows_edits(*PASSED[name], device)
    assert [each.constants for each in lowerings] == [[]]


@on_the_cpu
@pytest.mark.parametrize("name", FIXED)
def test_a_setting_that_the_kernel_cannot_take_is_guarded(name):
    assert_follows_edits(*FIXED[name], "cpu")
