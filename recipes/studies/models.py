"""Models as their users write them: an ordinary loop over time, and nothing from snn_rhythm."""

import itertools
from collections.abc import Callable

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


class Normalised(nn.Module):
    """Two convolutions with BatchNorm. A still image to the mean output of 4 steps, [B, 10]."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, channels: int) -> list[nn.Module]:
            convolution = nn.Conv2d(inputs, channels, 3, stride=2, padding=1, bias=False)
            return [convolution, nn.BatchNorm2d(channels), snn.Leaky(0.5, init_hidden=True)]

        self.net = nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Linear(16 * 49, 10))

    def forward(self, x: Tensor) -> Tensor:
        utils.reset(self.net)
        return torch.stack([self.net(x) for _ in range(4)]).mean(0)


def leaky(width: int) -> nn.Module:
    return snn.Leaky(0.9)


def synaptic(width: int) -> nn.Module:
    return snn.Synaptic(0.8, 0.9)


def recurrent(width: int) -> nn.Module:
    return snn.RLeaky(0.9, linear_features=width)


class Listener(nn.Module):
    """Hidden layers of snnTorch's neurons, and a readout that is linear or `spikes`. [B, T, inputs] to [T, B, C]."""

    def __init__(self, *widths: int, neuron: Callable[[int], nn.Module] = leaky, spikes: bool = False) -> None:
        super().__init__()
        spiking = widths if spikes else widths[:-1]
        self.weights = nn.ModuleList([nn.Linear(*pair) for pair in itertools.pairwise(spiking)])
        self.neurons = nn.ModuleList([neuron(width) for width in spiking[1:]])
        self.readout = nn.Identity() if spikes else nn.Linear(*widths[-2:])

    def forward(self, x: Tensor) -> Tensor:
        for lif in self.neurons:
            lif.reset_mem()
        outputs = []
        for spk in x.unbind(1):
            for fc, lif in zip(self.weights, self.neurons, strict=True):
                spk = lif(fc(spk))[0]
            outputs.append(self.readout(spk))
        return torch.stack(outputs)


class Classifier(Listener):
    """The same with its mean output, [B, C]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).mean(0)


class Forecaster(nn.Module):
    """Two hidden layers with learned decays, and an integrator. [B, T, 1] to its potential at each step, [B, T, 1]."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.lif1 = nn.Linear(1, 64), snn.Leaky(torch.rand(64), learn_beta=True)
        self.fc2, self.lif2 = nn.Linear(64, 64), snn.Leaky(torch.rand(64), learn_beta=True)
        self.fc3, self.out = nn.Linear(64, 1), snn.Leaky(0.5, learn_beta=True, reset_mechanism="none")

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, mem3, record = self.lif1.init_leaky(), self.lif2.init_leaky(), self.out.init_leaky(), []
        for frame in x.unbind(1):
            spk1, mem1 = self.lif1(self.fc1(frame), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            _, mem3 = self.out(self.fc3(spk2), mem3)
            record.append(mem3)
        return torch.stack(record, 1)


class NorseListener(nn.Module):
    """A recurrent LIF layer, a plain one and a leaky integrator. [B, T, inputs] to the highest voltage, [B, C]."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        p = norse.LIFParameters(v_th=torch.tensor(0.4), alpha=torch.tensor(10.0))
        self.net = norse.SequentialState(
            *(norse.LIFRecurrentCell(inputs, 64, p), nn.Linear(64, 64), norse.LIFCell(p)),
            norse.LILinearCell(64, classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        state, voltages = None, []
        for frame in x.unbind(1):
            voltage, state = self.net(frame, state)
            voltages.append(voltage)
        return torch.stack(voltages).max(0).values


def long_chain() -> list[nn.Module]:
    """The layers of a 1-64-256-256-10 network of stock neurons."""
    return [
        *(nn.Linear(1, 64), snn.Leaky(0.9), nn.Linear(64, 256), snn.Leaky(0.9)),
        *(nn.Linear(256, 256), snn.Leaky(0.9), nn.Linear(256, 10)),
    ]
