"""Models with the habits of research code. Each maps [T, B, ...] to logits, [B, classes]."""

import math
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn


class _Boxcar(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return excess.gt(0).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return grad * (excess.abs() < 0.5)


class _AdaptiveLayer(nn.Module):
    """A linear map, a BatchNorm over all steps, and adaptive neurons that are written out in the loop. Batch first."""

    def __init__(self, inputs: int, size: int, is_recurrent: bool) -> None:
        super().__init__()
        self.fc, self.norm = nn.Linear(inputs, size, bias=False), nn.BatchNorm1d(size, momentum=0.05)
        self.recurrent = nn.Linear(size, size, bias=False) if is_recurrent else None
        self.alpha = nn.Parameter(torch.empty(size).uniform_(math.exp(-1 / 5), math.exp(-1 / 25)))
        self.beta = nn.Parameter(torch.empty(size).uniform_(math.exp(-1 / 30), math.exp(-1 / 120)))
        self.a, self.b = nn.Parameter(torch.rand(size)), nn.Parameter(2 * torch.rand(size))

    def forward(self, x: Tensor) -> Tensor:
        currents = self.fc(x)
        currents = self.norm(currents.reshape(-1, currents.shape[2])).reshape(currents.shape)
        alpha, beta = self.alpha.clamp(0.8, 0.97), self.beta.clamp(0.96, 0.995)
        a, b = self.a.clamp(0, 1), self.b.clamp(0, 2)
        weight = None if self.recurrent is None else self.recurrent.weight.clone().fill_diagonal_(0)
        u, w, s = (torch.rand(len(x), len(alpha), device=x.device) for _ in range(3))
        spikes = []
        for t in range(x.shape[1]):
            current = currents[:, t, :] if weight is None else currents[:, t, :] + torch.matmul(s, weight)
            w = beta * w + a * u + b * s
            u = alpha * (u - s) + (1 - alpha) * (current - w)
            s = _Boxcar.apply(u - 1.0)
            spikes.append(s)
        return torch.stack(spikes, dim=1)


class InlineAdaptive(nn.Module):
    """40-128-128-20 with no neuron class, read out by the summed softmax of a leaky integrator. [T, B, 40] in."""

    def __init__(self, steps: int, is_recurrent: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential(_AdaptiveLayer(40, 128, is_recurrent), _AdaptiveLayer(128, 128, is_recurrent))
        self.fc, self.norm = nn.Linear(128, 20, bias=False), nn.BatchNorm1d(20, momentum=0.05)
        self.alpha = nn.Parameter(torch.full((20,), 0.9))

    def forward(self, x: Tensor) -> Tensor:
        currents = self.fc(self.layers(x.transpose(0, 1)))
        currents = self.norm(currents.reshape(-1, 20)).reshape(currents.shape)
        alpha = self.alpha.clamp(0.8, 0.97)
        u, total = torch.rand(len(currents), 20, device=x.device), x.new_zeros(len(currents), 20)
        for t in range(currents.shape[1]):
            u = alpha * u + (1 - alpha) * currents[:, t, :]
            total = total + u.softmax(dim=1)
        return total


class NormalisedBlocks(nn.Module):
    """Three blocks of 32C3, BatchNorm, neurons and max pooling, and a linear readout. [T, B, 2, 32, 32] in."""

    def __init__(self, steps: int, is_per_step: bool = True) -> None:
        super().__init__()
        self.is_per_step = is_per_step
        self.convs = nn.ModuleList(nn.Conv2d(inputs, 32, 3, padding=1, bias=False) for inputs in (2, 32, 32))
        self.norms = nn.ModuleList(nn.BatchNorm2d(32) for _ in range(3))
        self.neurons = nn.ModuleList(snn.Leaky(0.5) for _ in range(3))
        self.pool, self.readout = nn.MaxPool2d(2), nn.Linear(32 * 4 * 4, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self._step_by_step(x) if self.is_per_step else self._layer_by_layer(x)

    def _step_by_step(self, x: Tensor) -> Tensor:
        mems, outputs = [lif.init_leaky() for lif in self.neurons], []  # type: ignore[operator]
        for z in x:
            for layer, (conv, norm, lif) in enumerate(zip(self.convs, self.norms, self.neurons, strict=True)):
                spk, mems[layer] = lif(norm(conv(z)), mems[layer])
                z = self.pool(spk)
            outputs.append(self.readout(z.flatten(1)))
        return torch.stack(outputs).mean(0)

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        steps, z = len(x), x.flatten(0, 1)
        for conv, norm, lif in zip(self.convs, self.norms, self.neurons, strict=True):
            mem, spikes = lif.init_leaky(), []  # type: ignore[operator]
            for current in norm(conv(z)).unflatten(0, (steps, -1)):
                spk, mem = lif(current, mem)
                spikes.append(spk)
            z = self.pool(torch.stack(spikes).flatten(0, 1))
        return self.readout(z.flatten(1)).unflatten(0, (steps, -1)).mean(0)


class Speech(nn.Module):
    """40-128-128-10, averaged over however many steps it is given. [T, B, 40] in."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.fc1, self.lif1 = nn.Linear(40, 128), snn.Leaky(0.9, 0.3)
        self.fc2, self.lif2 = nn.Linear(128, 128), snn.Leaky(0.9, 0.3)
        self.readout = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, outputs = self.lif1.init_leaky(), self.lif2.init_leaky(), []
        for t in range(x.shape[0]):
            spk1, mem1 = self.lif1(self.fc1(x[t]), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            outputs.append(self.readout(spk2))
        return torch.stack(outputs).mean(0)


class Checked(Speech):
    """The same network, which checks its input and its output and counts its calls."""

    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        if not torch.isfinite(x).all():
            raise ValueError("the input is not finite")
        self.calls += 1
        logits = super().forward(x)
        if logits.isnan().any():
            raise ValueError("the output is not a number")
        return logits
