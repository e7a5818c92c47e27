"""Models with their own loop over time, as users write them. Each maps its input to logits, [B, classes]."""

from collections.abc import Callable
from functools import partial

import snntorch as snn
import torch
from snntorch import utils
from torch import Tensor, nn

from snn_rhythm_recipes.benchmark.research import Checked, InlineAdaptive, NormalisedBlocks, Speech


class StillImage(nn.Module):
    """784-1000-10 with a spiking output, on an image [B, 784] that is shown at every step."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.fc1, self.lif1 = nn.Linear(784, 1000), snn.Leaky(0.95)
        self.fc2, self.lif2 = nn.Linear(1000, 10), snn.Leaky(0.95)

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, spikes = self.lif1.init_leaky(), self.lif2.init_leaky(), []
        for _ in range(self.steps):
            spk1, mem1 = self.lif1(self.fc1(x), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            spikes.append(spk2)
        return torch.stack(spikes).sum(0)


class Skips(nn.Module):
    """Three layers of 128, each of which adds its spikes to what it was given. [T, B, 16] in."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.weights = nn.ModuleList(nn.Linear(inputs, 128) for inputs in (16, 128, 128))
        self.neurons = nn.ModuleList(snn.Leaky(0.9, 0.3) for _ in range(3))
        self.readout = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        mems, total = [lif.init_leaky() for lif in self.neurons], x.new_zeros(())  # type: ignore[operator]
        for z in x:
            for layer, (fc, lif) in enumerate(zip(self.weights, self.neurons, strict=True)):
                spk, mems[layer] = lif(fc(z), mems[layer])
                z = z + spk if layer else spk
            total = total + self.readout(z)
        return total / len(x)


class NorseRecurrent(nn.Module):
    """A recurrent cell of 256 and an integrator, read out by its highest voltage. [T, B, 16] in."""

    def __init__(self, steps: int) -> None:
        import norse.torch as norse

        super().__init__()
        self.cell, self.integrator = norse.LIFRecurrentCell(16, 256), norse.LILinearCell(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        hidden, out, voltages = None, None, []
        for t in range(len(x)):
            z, hidden = self.cell(x[t], hidden)
            voltage, out = self.integrator(z, out)
            voltages.append(voltage)
        return torch.stack(voltages).max(0).values


class EventFrames(nn.Module):
    """12C5, max pooling, 32C5, max pooling and a spiking output, with hidden state. [T, B, 2, 34, 34] in."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(2, 12, 5), nn.MaxPool2d(2), snn.Leaky(0.5, 0.3, init_hidden=True)),
            *(nn.Conv2d(12, 32, 5), nn.MaxPool2d(2), snn.Leaky(0.5, 0.3, init_hidden=True)),
            *(nn.Flatten(), nn.Linear(800, 10), snn.Leaky(0.5, init_hidden=True)),
        )

    def forward(self, x: Tensor) -> Tensor:
        utils.reset(self.net)
        return torch.stack([self.net(frame) for frame in x]).sum(0)


LOOPS: dict[str, tuple[Callable[[int], nn.Module], tuple[int, ...]]] = {
    "still image": (StillImage, (784,)),
    "skips": (Skips, (16,)),
    "Norse recurrent": (NorseRecurrent, (16,)),
    "convolutions": (EventFrames, (2, 34, 34)),
    "inline adaptive": (InlineAdaptive, (40,)),
    "inline adaptive, recurrent": (partial(InlineAdaptive, is_recurrent=True), (40,)),
    "BatchNorm per step": (NormalisedBlocks, (2, 32, 32)),
    "BatchNorm over all steps": (partial(NormalisedBlocks, is_per_step=False), (2, 32, 32)),
    "checks and a counter": (Checked, (40,)),
    "speech": (Speech, (40,)),
}
"""Each is built from the number of steps, and takes steps of this shape."""
