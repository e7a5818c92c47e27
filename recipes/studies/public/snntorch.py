"""The shapes and habits of eight public snnTorch models."""

import snntorch as snn
import torch
from snntorch import surrogate, utils
from torch import Tensor, nn
from torch.nn import functional as F

from studies.public.case import Case, events


class Heartbeats(nn.Module):
    """This is the 250-128-5 arrhythmia classifier that counts spikes over a still [B, 250], from
    cepdnaclk/e19-4yp-LowComplexity-Algorithms-For-EnergyEfficient-Arrhythmia-Classification-In-Wearable-Devices.
    """

    def __init__(self) -> None:
        super().__init__()
        slope = surrogate.fast_sigmoid(25)
        self.hidden, self.out = nn.Linear(250, 128), nn.Linear(128, 5)
        self.hidden_lif, self.out_lif = (snn.Leaky(0.9, spike_grad=slope) for _ in range(2))
        self.steps = 25

    def forward(self, beat: Tensor) -> Tensor:
        u, v, votes = self.hidden_lif.init_leaky(), self.out_lif.init_leaky(), []
        for _ in range(self.steps):
            z, u = self.hidden_lif(self.hidden(beat), u)
            z, v = self.out_lif(self.out(z), v)
            votes.append(z)
        return torch.stack(votes, dim=0).sum(dim=0)


class Keywords(nn.Module):
    """This is the 20-256-256-256-35 keyword spotter of NeuroBench/neurobench, with hidden state, on [B, T, 20]."""

    def __init__(self) -> None:
        super().__init__()
        self.net, slope = nn.Sequential(nn.Flatten()), surrogate.fast_sigmoid()
        for inputs, outputs in (20, 256), (256, 256), (256, 256), (256, 35):
            self.net.append(nn.Linear(inputs, outputs))
            self.net.append(snn.Leaky(0.9, spike_grad=slope, init_hidden=True, output=outputs == 35))

    def forward(self, sound: Tensor) -> Tensor:
        utils.reset(self.net)
        return torch.stack([self.net(sound[:, t, ...])[0] for t in range(sound.shape[1])])


class Activities(nn.Module):
    """This is the activity recogniser of NeuroBench/neurobench, which convolves each reading of [B, 40, 6] alone."""

    def __init__(self) -> None:
        super().__init__()
        self.wide, self.mix, self.out = nn.Conv1d(6, 200, 2, padding=4), nn.Conv1d(200, 256, 1), nn.Linear(512, 7)
        self.pool1, self.pool2, self.flat = nn.MaxPool1d(2), nn.MaxPool1d(2), nn.Flatten()
        self.lif1, self.lif2 = snn.Leaky(0.4, 0.002, init_hidden=True), snn.Leaky(0.3, 0.001, init_hidden=True)
        self.lif3 = snn.Leaky(0.5, 0.001, init_hidden=True, output=True)

    def forward(self, readings: Tensor) -> tuple[Tensor, Tensor]:
        for lif in self.lif1, self.lif2, self.lif3:
            lif.init_leaky()
        utils.reset(self)
        spikes, potentials = [], []
        for t in range(40):
            now = readings[:, t, :]
            z = self.lif1(self.pool1(self.wide(now.reshape(now.shape[0], now.shape[1], 1))))
            z = self.lif2(self.pool2(self.mix(z)))
            z, v = self.lif3(self.out(self.flat(z)))
            spikes.append(z)
            potentials.append(v)
        return torch.stack(spikes), torch.stack(potentials)


class WideDigits(nn.Module):
    """This is the full-precision 700-3000-20 of jeshraghian/snn-tha, which drops currents, on [T, B, 1, 700]."""

    def __init__(self) -> None:
        super().__init__()
        slope = surrogate.fast_sigmoid(0.257)
        self.hidden, self.hidden_drop = nn.Linear(700, 3000), nn.Dropout(0.186)
        self.out, self.out_drop = nn.Linear(3000, 20), nn.Dropout(0.0176)
        # The published thresholds suit binary weights. These untrained ones would never reach them.
        self.hidden_lif, self.out_lif = (snn.Leaky(0.95, spike_grad=slope) for _ in range(2))

    def forward(self, sound: Tensor) -> tuple[Tensor, Tensor]:
        u, v, spikes, potentials = self.hidden_lif.init_leaky(), self.out_lif.init_leaky(), [], []
        for t in range(sound.size(0)):
            z, u = self.hidden_lif(self.hidden_drop(self.hidden(sound[t].flatten(1))), u)
            z, v = self.out_lif(self.out_drop(self.out(z)), v)
            spikes.append(z)
            potentials.append(v)
        return torch.stack(spikes, dim=0), torch.stack(potentials, dim=0)


class Clothes(nn.Module):
    """This is the 16C5-64C5-10 of jeshraghian/QSNNs, which pools and then normalises a still [B, 1, 28, 28]."""

    def __init__(self) -> None:
        super().__init__()
        slope = surrogate.fast_sigmoid(7.66)
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 5, bias=False), nn.BatchNorm2d(16)
        self.conv2, self.norm2 = nn.Conv2d(16, 64, 5, bias=False), nn.BatchNorm2d(64)
        self.out, self.drop = nn.Linear(1024, 10), nn.Dropout(0.13)
        self.lif1, self.lif2, self.lif3 = (snn.Leaky(0.39, 1.47, spike_grad=slope) for _ in range(3))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        u, v, w = self.lif1.init_leaky(), self.lif2.init_leaky(), self.lif3.init_leaky()
        spikes, potentials = [], []
        for _ in range(100):
            z, u = self.lif1(self.norm1(F.avg_pool2d(self.conv1(image), 2)), u)
            z, v = self.lif2(self.norm2(F.avg_pool2d(self.conv2(z), 2)), v)
            z, w = self.lif3(self.drop(self.out(z.flatten(1))), w)
            spikes.append(z)
            potentials.append(w)
        return torch.stack(spikes, dim=0), torch.stack(potentials, dim=0)


class Autoencoder(nn.Module):
    """This is the autoencoder of jeshraghian/snntorch's tutorial, with two loops of 5 steps, on [B, 1, 32, 32]."""

    def __init__(self) -> None:
        super().__init__()

        def lif(threshold: float = 1.0, output: bool = False) -> nn.Module:
            return snn.Leaky(0.5, threshold, spike_grad=surrogate.atan(), init_hidden=True, output=output)

        self.down, self.up = nn.Sequential(), nn.Sequential(nn.Unflatten(1, (128, 4, 4)), lif())
        for inputs, outputs in (1, 32), (32, 64), (64, 128):
            self.down.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), lif()])
        self.down.extend([nn.Flatten(1, 3), nn.Linear(2048, 32), lif(output=True)])
        self.widen = nn.Sequential(nn.Linear(32, 2048), lif(output=True))
        for inputs, outputs in (128, 64), (64, 32):
            self.up.extend([nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1), nn.BatchNorm2d(outputs), lif()])
        self.up.extend([nn.ConvTranspose2d(32, 1, 3, 2, 1, 1), lif(20000.0, output=True)])

    def forward(self, image: Tensor) -> Tensor:
        for part in self.down, self.widen, self.up:
            utils.reset(part)
        encoded = [self.down(image) for _ in range(5)]
        code, _ = (torch.stack(record, dim=2) for record in zip(*encoded, strict=True))
        decoded = [self.up(self.widen(code[..., t])[0]) for t in range(5)]
        _, potentials = (torch.stack(record, dim=4) for record in zip(*decoded, strict=True))
        return potentials[:, :, :, :, -1]


class ActionValues(nn.Module):
    """This is the 8-64-64-2 Q-network of mahmoudakl/snntorch_rl, whose neurons encode [B, 8] and are all recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = snn.Leaky(0.8, 0.5)
        self.weights = nn.ModuleList([nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 2)])
        self.lifs = nn.ModuleList(snn.Leaky(0.8, 0.5, reset_mechanism=how) for how in ("subtract", "subtract", "none"))

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        sensed, mems = self.encoder.init_leaky(), [lif.init_leaky() for lif in self.lifs]
        spikes, potentials = [[], [], []], [[], [], []]
        for _ in range(10):
            z, sensed = self.encoder(observation, sensed)
            for at, (weights, lif) in enumerate(zip(self.weights, self.lifs, strict=True)):
                z, mems[at] = lif(weights(z), mems[at])
                spikes[at].append(z)
                potentials[at].append(mems[at])
        return torch.stack(spikes[-1], dim=0), torch.stack(potentials[-1], dim=0)


class _GatedUnit(nn.Module):
    """Binary gates turn [N, 128] into a current, which drives neurons for 4 steps to give [N, 128, 4]."""

    def __init__(self) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(128, 384), nn.Linear(128, 384)
        self.fire = surrogate.atan()
        self.lif = snn.Leaky(0.99, spike_grad=surrogate.atan(), init_hidden=True, output=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.zeros(size=[x.shape[0], 128], dtype=torch.float, device=x.device)
        a, b = torch.split(self.from_input(x), 128, dim=1), torch.split(self.from_state(state), 128, dim=1)
        reset, update = self.fire(a[0] + b[0]), self.fire(a[1] + b[1])
        current = (1.0 - update) * self.fire(a[2] + reset * b[2]) + update * state
        spikes, potentials = zip(*(self.lif(current) for _ in range(4)), strict=True)
        return torch.stack(spikes, dim=-1), torch.stack(potentials, dim=-1)


class Forecaster(nn.Module):
    """This is the spiking GRU of microsoft/SeqSNN, which makes 4 inner steps for each reading of [B, T, C]."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 128, (1, 3), padding=(0, 1)), nn.BatchNorm2d(128), snn.Leaky(0.99, init_hidden=True)
        )
        self.unit = _GatedUnit()

    def forward(self, series: Tensor) -> tuple[Tensor, Tensor]:
        utils.reset(self.encoder)
        utils.reset(self.unit)
        batch, length, channels = series.size()
        code = self.encoder(series.permute(0, 2, 1).unsqueeze(1))
        code = code.permute(0, 2, 3, 1).reshape(batch * channels, length, 128)
        for t in range(length):
            spikes, _ = self.unit(code[:, t, :])
        spikes = spikes.reshape(batch, channels * 128, -1)
        return spikes.transpose(1, 2), spikes[:, :, -1]


CASES = {
    "heartbeats": Case(Heartbeats, (64, 250)),
    "keywords": Case(Keywords, (5, 201, 20), events),
    "activities": Case(Activities, (32, 40, 6), torch.randn),
    "wide digits": Case(WideDigits, (100, 4, 1, 700), events),
    "clothes": Case(Clothes, (8, 1, 28, 28)),
    "autoencoder": Case(Autoencoder, (32, 1, 32, 32)),
    "action values": Case(ActionValues, (128, 8)),
    "forecaster": Case(Forecaster, (4, 168, 7), torch.randn),
}
