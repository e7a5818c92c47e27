"""The shapes of public snnTorch and Norse models that the compiler was tuned on, written anew."""

import norse.torch as norse
import snntorch as snn
import torch
from snntorch import spikegen, surrogate, utils
from torch import Tensor, nn
from torch.nn import functional as F

from studies.public.case import Case


class SynapticRecords(nn.Module):
    """784-1000-10 for 100 steps of a still image, with spikes and potentials recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.lif1 = nn.Linear(784, 1000), snn.Synaptic(0.9, 0.85)
        self.fc2, self.lif2 = nn.Linear(1000, 10), snn.Synaptic(0.9, 0.85)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, second, spikes, potentials = self.lif1.init_synaptic(), self.lif2.init_synaptic(), [], []
        for _ in range(100):
            spk, *first = self.lif1(self.fc1(x), *first)
            spk, *second = self.lif2(self.fc2(spk), *second)
            spikes.append(spk)
            potentials.append(second[1])
        return torch.stack(spikes), torch.stack(potentials)


class Muscles(nn.Module):
    """8-32-2, on [T, B, 8]."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(8, 32), snn.Leaky(0.95, init_hidden=True), nn.Linear(32, 2), snn.Leaky(0.95, init_hidden=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        utils.reset(self.net)
        return torch.stack([self.net(x[t]) for t in range(x.size(0))])


class RateCodedLeNet(nn.Module):
    """6C5 and 16C5 with pooling after the neurons, on 25 steps that `spikegen.rate` draws."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(1, 6, 5, padding="same"), nn.Conv2d(6, 16, 5, padding="same")])
        self.lifs, self.fc = nn.ModuleList(snn.Leaky(0.9) for _ in range(3)), nn.Linear(16 * 49, 10)

    def forward(self, x: Tensor) -> Tensor:
        mems, spikes = [lif.init_leaky() for lif in self.lifs], []
        for z in spikegen.rate(x, num_steps=25):
            for at, conv in enumerate(self.convs):
                z, mems[at] = self.lifs[at](conv(z), mems[at])
                z = F.max_pool2d(z, 2)
            z, mems[2] = self.lifs[2](self.fc(z.view(z.size(0), -1)), mems[2])
            spikes.append(z)
        return torch.stack(spikes)


class Normalised(nn.Module):
    """Three convolutions with BatchNorm, for 8 steps of a still colour image. `per_step` gives each its own."""

    def __init__(self, per_step: bool) -> None:
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64)]
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=False) for pair in widths)
        self.norms = nn.ModuleList(
            snn.BatchNormTT2d(width, 8) if per_step else nn.ModuleList([nn.BatchNorm2d(width)]) for _, width in widths
        )
        self.lifs = nn.ModuleList(snn.Leaky(0.5, spike_grad=surrogate.fast_sigmoid()) for _ in widths)
        self.fc = nn.Linear(64 * 16, 10)

    def forward(self, x: Tensor) -> Tensor:
        mems, total = [lif.init_leaky() for lif in self.lifs], 0
        for t in range(8):
            z = x
            for at, (conv, norms, lif) in enumerate(zip(self.convs, self.norms, self.lifs, strict=True)):
                z, mems[at] = lif(norms[t % len(norms)](conv(z)), mems[at])
                z = F.avg_pool2d(z, 2)
            total = total + self.fc(z.flatten(1))
        return total / 8


class Reservoir(nn.Module):
    """An input that is summed up by hand drives 100 recurrent neurons. [B, T, 1] in."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.head = nn.Linear(1, 1), nn.Linear(1, 100), nn.Linear(100, 2)
        self.lif = snn.RLeaky(0.9, linear_features=100)

    def forward(self, x: Tensor) -> Tensor:
        level, (spk, mem), spikes = x.new_zeros(len(x), 1), self.lif.init_rleaky(), []
        for t in range(x.shape[1]):
            level = level + self.fc1(x[:, t, :]) / 100
            spk, mem = self.lif(self.fc2(level), spk, mem)
            spikes.append(spk)
        self.raster = torch.stack(spikes).detach().cpu()
        return self.head(torch.stack(spikes, 1).mean(1))


class MotorDecoder(nn.Module):
    """96-50-2 with dropout and an output that never resets. [B, T, 96] to potentials, [B, T, 2]."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.dropout = nn.Linear(96, 50, bias=False), nn.Linear(50, 2, bias=False), nn.Dropout(0.3)
        self.lif1, self.lif2 = snn.Leaky(0.96), snn.Leaky(0.96, reset_mechanism="none")

    def forward(self, x: Tensor) -> Tensor:
        self.mem1, self.mem2, outputs = self.lif1.init_leaky(), self.lif2.init_leaky(), []
        for t in range(x.shape[1]):
            spk, self.mem1 = self.lif1(self.dropout(self.fc1(x[:, t].squeeze(dim=1))), self.mem1)
            _, self.mem2 = self.lif2(self.fc2(spk), self.mem2)
            outputs.append(self.mem2.clone())
        return torch.stack(outputs, dim=1)


class Nodes(nn.Module):
    """The same weights for each of a graph's 20 nodes. [B, T, 20, 8] to the last potentials."""

    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2, self.head = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 1)
        self.lif1, self.lif2 = (snn.Synaptic(0.8, torch.rand(32), learn_beta=True) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.lif1.init_synaptic(), self.lif2.init_synaptic()
        for frame in self.fc1(x).unbind(1):
            spk, *first = self.lif1(frame, *first)
            _, *second = self.lif2(self.fc2(spk), *second)
        return self.head(second[1])


class SpikingLstm(nn.Module):
    """Two `SLSTM` layers of 128, on [T, B, 28]."""

    def __init__(self) -> None:
        super().__init__()
        self.one, self.two, self.head = snn.SLSTM(28, 128, threshold=0.1), snn.SLSTM(128, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        first, second, outputs = self.one.init_slstm(), self.two.init_slstm(), []
        for row in x:
            spk, *first = self.one(row, *first)
            _, *second = self.two(spk, *second)
            outputs.append(self.head(second[1]))
        return torch.stack(outputs).mean(0)


class NorseConvolutions(nn.Module):
    """A constant-current encoder, 20C5, 50C5, 500 and an integrator, into a preallocated record. 32 steps."""

    def __init__(self) -> None:
        super().__init__()
        p = norse.LIFParameters(v_th=torch.tensor(0.4))
        self.encoder = norse.ConstantCurrentLIFEncoder(32)
        self.conv1, self.conv2, self.fc = nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5), nn.Linear(800, 500)
        self.lif1, self.lif2, self.lif3 = (norse.LIFCell(p) for _ in range(3))
        self.out = norse.LILinearCell(500, 10)

    def forward(self, x: Tensor) -> Tensor:
        frames, s1, s2, s3, s4 = self.encoder(5 * x), None, None, None, None
        voltages = torch.zeros(32, len(x), 10, device=x.device, dtype=x.dtype)
        for t in range(32):
            z, s1 = self.lif1(self.conv1(frames[t, :]), s1)
            z, s2 = self.lif2(10 * self.conv2(F.max_pool2d(z, 2, 2)), s2)
            z, s3 = self.lif3(self.fc(F.max_pool2d(z, 2, 2).view(-1, 800)), s3)
            voltages[t, :, :], s4 = self.out(F.relu(z), s4)
        return F.log_softmax(torch.max(voltages, 0)[0], dim=1)


class NorseLayers(nn.Module):
    """Norse's sequence modules, one layer after another. [T, B, 700] in."""

    def __init__(self) -> None:
        super().__init__()
        self.net = norse.SequentialState(
            *(
                nn.Linear(700, 200),
                norse.LIF(),
                norse.LIFRecurrent(200, 200),
                norse.Lift(nn.Linear(200, 20)),
                norse.LI(),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.net(10 * x)[0][-1]


CASES = {
    "Synaptic, with records": Case(SynapticRecords, (128, 784)),
    "8-32-2": Case(Muscles, (50, 32, 8)),
    "rate-coded LeNet": Case(RateCodedLeNet, (64, 1, 28, 28)),
    "BatchNorm, 8 steps": Case(lambda: Normalised(per_step=False), (32, 3, 32, 32)),
    "BatchNorm per step": Case(lambda: Normalised(per_step=True), (32, 3, 32, 32)),
    "reservoir": Case(Reservoir, (32, 500, 1)),
    "motor decoder": Case(MotorDecoder, (256, 50, 96)),
    "graph nodes": Case(Nodes, (32, 112, 20, 8)),
    "SLSTM": Case(SpikingLstm, (28, 64, 28)),
    "Norse convolutions": Case(NorseConvolutions, (32, 1, 28, 28)),
    "Norse layers": Case(NorseLayers, (100, 64, 700)),
}
