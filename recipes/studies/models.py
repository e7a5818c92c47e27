"""Models as their users write them: an ordinary loop over time, and nothing from snn_rhythm."""

import norse.torch as norse
import snntorch as snn
import torch
from snntorch import surrogate, utils
from torch import Tensor, nn


class Dense(nn.Module):
    """784-1000-10 with explicit state. A still image, [B, 1, 28, 28], to output spikes, [25, B, 10]."""

    def __init__(self, rate_coded: bool = False) -> None:
        super().__init__()
        self.encode = torch.bernoulli if rate_coded else nn.Identity()
        self.fc1, self.lif1 = nn.Linear(784, 1000), snn.Leaky(0.95)
        self.fc2, self.lif2 = nn.Linear(1000, 10), snn.Leaky(0.95)

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, record = self.lif1.init_leaky(), self.lif2.init_leaky(), []
        for _ in range(25):
            spk1, mem1 = self.lif1(self.fc1(self.encode(x.flatten(1))), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            record.append(spk2)
        return torch.stack(record)


class Convolutional(nn.Module):
    """Two pooled convolutions with hidden state. A still image to output spikes, [20, B, 10]."""

    def __init__(self) -> None:
        super().__init__()

        def lif() -> nn.Module:
            return snn.Leaky(0.5, spike_grad=surrogate.fast_sigmoid(), init_hidden=True)

        self.net = nn.Sequential(
            *(nn.Conv2d(1, 12, 5), nn.MaxPool2d(2), lif()),
            *(nn.Conv2d(12, 32, 5), nn.MaxPool2d(2), lif()),
            *(nn.Flatten(), nn.Linear(32 * 16, 10), lif()),
        )

    def forward(self, x: Tensor) -> Tensor:
        utils.reset(self.net)
        return torch.stack([self.net(x) for _ in range(20)])


class NorseIntegrator(nn.Module):
    """Two LIF layers and a leaky integrator. A still image to the highest voltage of 32 steps, [B, 10]."""

    def __init__(self) -> None:
        super().__init__()
        p = norse.LIFParameters(v_th=torch.tensor(0.4), alpha=torch.tensor(10.0))
        self.net = norse.SequentialState(
            *(nn.Linear(784, 256), norse.LIFCell(p), nn.Linear(256, 128), norse.LIFCell(p)),
            norse.LILinearCell(128, 10),
        )

    def forward(self, x: Tensor) -> Tensor:
        state, voltages = None, []
        for _ in range(32):
            voltage, state = self.net(x.flatten(1), state)
            voltages.append(voltage)
        return torch.stack(voltages).max(0).values


class Listener(nn.Module):
    """Hidden layers of 128 and a linear readout. Mel frames, [B, T, 40], to the mean output, [B, classes]."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.weights = nn.ModuleList([nn.Linear(40, 128), nn.Linear(128, 128)])
        self.neurons = nn.ModuleList([snn.Leaky(0.9), snn.Leaky(0.9)])
        self.readout = nn.Linear(128, classes)

    def forward(self, x: Tensor) -> Tensor:
        mems, total = [lif.init_leaky() for lif in self.neurons], 0
        for spk in x.unbind(1):
            for layer, (fc, lif) in enumerate(zip(self.weights, self.neurons, strict=True)):
                spk, mems[layer] = lif(fc(spk), mems[layer])
            total = total + self.readout(spk)
        return total / x.shape[1]


def long_chain() -> list[nn.Module]:
    """The layers of a 1-64-256-256-10 network of stock neurons."""
    return [
        *(nn.Linear(1, 64), snn.Leaky(0.9), nn.Linear(64, 256), snn.Leaky(0.9)),
        *(nn.Linear(256, 256), snn.Leaky(0.9), nn.Linear(256, 10)),
    ]
