"""The shapes and habits of eight public SpikingJelly models, which their training loops reset after each batch."""

import functools

import torch
from spikingjelly.activation_based import functional, layer, neuron, surrogate
from torch import Tensor, nn

from studies.public.case import Case, events


def _integrator(**settings: bool) -> nn.Module:
    return neuron.IFNode(surrogate_function=surrogate.ATan(), **settings)


class Fashion(nn.Module):
    """This is the 128C3-128C3-2048-10 of fangwei123456/spikingjelly, which repeats [B, 1, 28, 28] for 4 steps."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for inputs in 1, 128:
            conv = layer.Conv2d(inputs, 128, 3, padding=1, bias=False)
            self.net.extend([conv, layer.BatchNorm2d(128), _integrator(), layer.MaxPool2d(2, 2)])
        self.net.append(layer.Flatten())
        for inputs, outputs in (128 * 49, 2048), (2048, 10):
            self.net.extend([layer.Linear(inputs, outputs, bias=False), _integrator()])
        functional.set_step_mode(self, "m")

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image.unsqueeze(0).repeat(4, 1, 1, 1, 1)).mean(0)


class Columns(nn.Module):
    """These are the two 28-32-10 of fangwei123456/spikingjelly, with feedback or a synapse, on [28, B, 28]."""

    def __init__(self, feedback: bool) -> None:
        super().__init__()
        if feedback:
            hidden = [layer.LinearRecurrentContainer(_integrator(detach_reset=True), 32, 32)]
        else:
            hidden = [_integrator(), layer.SynapseFilter(2.0, learnable=True)]
        self.net = nn.Sequential(layer.Linear(28, 32), *hidden, layer.Linear(32, 10), _integrator())
        functional.set_step_mode(self, "m")

    def forward(self, columns: Tensor) -> Tensor:
        return self.net(columns).mean(0)


class _Silent(neuron.SimpleLIFNode):
    """This node charges and never fires."""

    def single_step_forward(self, x: Tensor) -> Tensor:
        self.neuronal_charge(x)
        return self.v


class Balancer(nn.Module):
    """This is the 4-256-2 Q-network of fangwei123456/spikingjelly, which reads a node's `v` for a still [B, 4]."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(layer.Linear(4, 256), neuron.IFNode(), layer.Linear(256, 2), _Silent(2.0, True))

    def forward(self, observation: Tensor) -> Tensor:
        for _ in range(16):
            self.net(observation)
        return self.net[-1].v


class Spectrograms(nn.Module):
    """This is the speech model of fangwei123456/spikingjelly, whose convolutions span the time of [B, 1, T, 40]."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(inputs, 64, (4, 3), padding=padding, dilation=dilation, bias=False)
            for inputs, padding, dilation in ((1, (2, 1), 1), (64, (6, 3), (4, 3)), (64, (24, 9), (16, 9)))
        )
        self.lifs = nn.ModuleList(
            neuron.LIFNode(10 / 7, surrogate_function=surrogate.Sigmoid(10.0), step_mode="m") for _ in self.convs
        )
        self.out = nn.Linear(64 * 40, 12)

    def forward(self, x: Tensor) -> Tensor:
        for conv, lif in zip(self.convs, self.lifs, strict=True):
            spikes = lif(conv(x).transpose(0, 2))
            x = spikes.transpose(0, 2)
        frames = spikes.permute(2, 0, 1, 3)
        return self.out(frames.reshape(*frames.shape[:2], -1)).mean(dim=1)


class SpokenDigits(nn.Module):
    """This is the 140-256-256-20 baseline of Thvnvtos/SNN-delays, which returns `v_seq` for [T, B, 140]."""

    def __init__(self) -> None:
        super().__init__()
        lif = functools.partial(
            neuron.LIFNode, 1.005, False, surrogate_function=surrogate.ATan(5.0), detach_reset=True, store_v_seq=True
        )
        self.blocks = [
            [layer.Linear(inputs, 256, bias=False), layer.BatchNorm1d(256), lif(), layer.Dropout(0.3)]
            for inputs in (140, 256)
        ]
        self.blocks.append([layer.Linear(256, 20, bias=False), lif(v_threshold=1e9)])
        self.registered = nn.Sequential(*(part for block in self.blocks for part in block))
        functional.set_step_mode(self, "m")

    def forward(self, x: Tensor) -> Tensor:
        for weights, norm, lif, drop in self.blocks[:-1]:
            x = drop(lif(norm(weights(x).unsqueeze(3)).squeeze()))
        weights, lif = self.blocks[-1]
        lif(weights(x))
        return lif.v_seq


def _spiking_convolution(inputs: int, size: int) -> nn.Module:
    conv = nn.Conv2d(inputs, 32, size, padding=size // 2, bias=False)
    lif = neuron.ParametricLIFNode(2.0, detach_reset=True, step_mode="m")
    return nn.Sequential(layer.SeqToANNContainer(conv, nn.BatchNorm2d(32)), lif)


class Gestures(nn.Module):
    """This is the net of fangwei123456/Spike-Element-Wise-ResNet less one stage, so on [B, T, 2, 64, 64]."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.pool = _spiking_convolution(2, 1), layer.SeqToANNContainer(nn.MaxPool2d(2, 2))
        self.blocks = nn.ModuleList(nn.Sequential(*(_spiking_convolution(32, 3) for _ in range(2))) for _ in range(6))
        self.flat, self.out = nn.Flatten(2), nn.Linear(32, 11)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stem(frames.permute(1, 0, 2, 3, 4))
        for block in self.blocks:
            spikes = block(x)
            spikes += x
            x = self.pool(spikes)
        return self.out(self.flat(x).mean(0))


def _leaky(threshold: float = 1.0) -> nn.Module:
    return neuron.LIFNode(2.0, v_threshold=threshold, detach_reset=True, step_mode="m")


class _Projection(nn.Module):
    """Weights, BatchNorm and neurons turn [T, B, N, inputs] into [T, B, N, outputs]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weights, self.norm, self.lif = nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), _leaky()

    def forward(self, x: Tensor) -> Tensor:
        current = self.norm(self.weights(x.flatten(0, 1)).transpose(-1, -2)).transpose(-1, -2)
        return self.lif(current.reshape(*x.shape[:3], -1).contiguous())


class _Attention(nn.Module):
    """Eight heads with no softmax and then a perceptron each add their spikes to [T, B, N, 256]."""

    def __init__(self) -> None:
        super().__init__()
        self.roles, self.lif = nn.ModuleList(_Projection(256, 256) for _ in range(3)), _leaky(0.5)
        self.merge, self.mlp = _Projection(256, 256), nn.Sequential(_Projection(256, 1024), _Projection(1024, 256))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (role(x).reshape(*x.shape[:3], 8, 32).permute(0, 1, 3, 2, 4).contiguous() for role in self.roles)
        heads = (q @ k.transpose(-2, -1) * 0.125) @ v
        x = x + self.merge(self.lif(heads.transpose(2, 3).reshape(x.shape).contiguous()))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """This is ZK-Zhou/spikformer with four blocks of 256, which repeats [B, 3, 32, 32] for 4 steps."""

    def __init__(self) -> None:
        super().__init__()
        widths = [(3, 32), (32, 64), (64, 128), (128, 256), (256, 256)]
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=False) for pair in widths)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _, width in widths)
        self.lifs, self.pool = nn.ModuleList(_leaky() for _ in widths), nn.MaxPool2d(3, 2, 1)
        self.blocks, self.out = nn.Sequential(*(_Attention() for _ in range(4))), nn.Linear(256, 10)

    def stage(self, at: int, x: Tensor) -> Tensor:
        current = self.norms[at](self.convs[at](x))
        return self.lifs[at](current.reshape(4, -1, *current.shape[1:]).contiguous())

    def forward(self, image: Tensor) -> Tensor:
        x = image.unsqueeze(0).repeat(4, 1, 1, 1, 1).flatten(0, 1)
        for at in range(4):
            x = self.stage(at, x).flatten(0, 1).contiguous()
            x = self.pool(x) if at >= 2 else x
        positions = self.stage(4, x)
        tokens = (positions + x.reshape(positions.shape).contiguous()).flatten(-2).transpose(-1, -2)
        return self.out(self.blocks(tokens).mean(2).mean(0))


_Case = functools.partial(Case, reset=functional.reset_net)
CASES = {
    "fashion": _Case(Fashion, (4, 1, 28, 28)),
    "columns, synapse": _Case(lambda: Columns(feedback=False), (28, 128, 28)),
    "columns, feedback": _Case(lambda: Columns(feedback=True), (28, 128, 28)),
    "balancer": _Case(Balancer, (128, 4), torch.randn),
    "spectrograms": _Case(Spectrograms, (2, 1, 101, 40), lambda shape: 3 * torch.randn(shape)),
    "spoken digits": _Case(SpokenDigits, (100, 32, 140), events),
    "gestures": _Case(Gestures, (1, 16, 2, 64, 64), events),
    "transformer": _Case(Transformer, (1, 3, 32, 32), torch.randn),
}
