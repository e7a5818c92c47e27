"""The shapes and habits of four public Norse models."""

from typing import Any

import norse.torch as norse
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from studies.public.case import Case


class Commands(nn.Module):
    """This is the 80-128-10 LSNN of norse/norse's speech task, which reads the last potential for [T, B, 80]."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = norse.LSNNRecurrentCell(80, 128), norse.LILinearCell(128, 10)

    def forward(self, sound: Tensor) -> Tensor:
        hidden = out = None
        for t in range(sound.shape[0]):
            z, hidden = self.hidden(sound[t, :], hidden)
            v, out = self.out(z, out)
        return F.log_softmax(v, dim=1)


class Policy(nn.Module):
    """This is the 8-128-2 cart-pole policy of norse/norse, which encodes each sign of [1, 4] for 40 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.drop = norse.ConstantCurrentLIFEncoder(40), nn.Dropout(0.5)
        self.hidden = norse.LIFRecurrentCell(8, 128, p=norse.LIFParameters(method="super", alpha=100.0))
        self.out = norse.LILinearCell(128, 2)

    def forward(self, observation: Tensor) -> Tensor:
        trains = torch.cat([self.encoder(F.relu(gain * observation)) for gain in (50, -50)], dim=2)
        steps, batch, _ = trains.shape
        record, hidden, out = torch.zeros(steps, batch, 2, device=trains.device), None, None
        for t in range(steps):
            z, hidden = self.hidden(trains[t, :, :], hidden)
            record[t, :, :], out = self.out(self.drop(z), out)
        peak, _ = torch.max(record, 0)
        return F.softmax(peak, dim=1)


class RecurrentDigits(nn.Module):
    """This is the recurrent 784-100-10 of norse/notebooks, which encodes [B, 1, 28, 28] for 32 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = norse.ConstantCurrentLIFEncoder(32)
        self.hidden = norse.LIFRecurrentCell(784, 100, p=norse.LIFParameters(alpha=100, v_th=torch.tensor(0.5)))
        self.weights, self.out = nn.Linear(100, 10, bias=False), norse.LICell()

    def forward(self, image: Tensor) -> Tensor:
        trains, hidden, out, record = self.encoder(image), None, None, []
        for t in range(trains.shape[0]):
            z, hidden = self.hidden(trains[t, :, :, :].view(-1, 784), hidden)
            v, out = self.out(self.weights(z), out)
            record += [v]
        peak, _ = torch.max(torch.stack(record), 0)
        return F.log_softmax(peak, dim=1)


class Brainwaves(nn.Module):
    """This is the 8-2-1 of Izhikevich cells of skiwan/SnnVsAnn, with a loop for each layer, on a lone [T, 8]."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ModuleList([nn.Linear(8, 2), nn.Linear(2, 1)])
        self.cells = nn.ModuleList(norse.IzhikevichCell(norse.tonic_spiking) for _ in range(2))

    def forward(self, signal: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        states = []
        for weights, cell in zip(self.weights, self.cells, strict=True):
            state, spikes = None, []
            for current in weights(signal):
                z, state = cell(current, state)
                spikes.append(z)
            signal = torch.stack(spikes)
            states.append(state)
        return signal, tuple(states)


CASES = {
    "commands": Case(Commands, (81, 16, 80), torch.randn),
    "policy": Case(Policy, (1, 4), torch.randn),
    "recurrent digits": Case(RecurrentDigits, (128, 1, 28, 28), torch.randn),
    "brainwaves": Case(Brainwaves, (250, 8), lambda shape: 100 * torch.randn(shape)),
}
