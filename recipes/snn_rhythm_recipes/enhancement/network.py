"""Rhythm-GSNN: a full-band model and three sub-band models that predict a filter for each frequency."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import snn_rhythm as sr
from snn_rhythm_recipes import models
from snn_rhythm_recipes.config import Config

WINDOW, HOP = 512, 128
DELAY = WINDOW - HOP
"""How many samples `Denoiser.stream` lags its input."""
_BINS, _FULL_BAND_BINS, _NEIGHBOURS = 256, 64, 15
_OVERLAPPED_WINDOW_POWER = 1.5


class Band(NamedTuple):
    first: int
    end: int
    group: int
    """Bins that one run of the band's model filters."""
    order: int
    """Frames that each filter spans."""


_BANDS = (Band(0, 32, 4, 5), Band(32, 128, 32, 3), Band(128, 256, 64, 1))
_PAST_FRAMES = max(band.order for band in _BANDS) - 1

BlockState = list[sr.StreamState | None]


class DenoiserState(NamedTuple):
    heard: Tensor
    """The last `DELAY` input samples."""
    past: Tensor
    """The last noisy frames."""
    overlap: Tensor
    """Output that later frames still add to."""
    blocks: list[BlockState]


class Block(nn.Module):
    """LayerNorm, two gated GSN layers and a linear map: [T, B, inputs] to [T, B, outputs]."""

    def __init__(self, config: Config, place: int, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.widths = inputs, width, width, outputs
        self.norm, self.output, self.layers = nn.LayerNorm(inputs), nn.Linear(width, outputs), nn.ModuleList()
        for index, fan_in in enumerate((inputs, width), 2 * place):
            neuron = config.model.neuron(index, fan_in, width)
            self.layers.append(sr.Sequential(models.gated(config, index, neuron, width), engine=config.engine))
        self.firing_rates: list[Tensor] = []
        """Of each layer, in the last call."""

    def forward(self, x: Tensor, state: BlockState) -> tuple[Tensor, BlockState]:
        x, after, self.firing_rates = self.norm(x), [], []
        for layer, before in zip(self.layers, state, strict=True):
            x, carried = layer.stream(x, before)  # type: ignore[operator]
            after.append(carried)
            self.firing_rates.append(x.detach().mean())
        return self.output(x), after


class Denoiser(nn.Module):
    """Noisy audio at 16 kHz, [samples, B], to clean audio. `model.widths` is (full band, sub-bands)."""

    window: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        full, sub = config.model.widths[0], config.model.widths[-1]
        blocks = [Block(config, 0, _FULL_BAND_BINS, full, _FULL_BAND_BINS)]
        for place, band in enumerate(_BANDS, 1):
            blocks.append(Block(config, place, 2 * band.group + 2 * _NEIGHBOURS, sub, 2 * band.group * band.order))
            with torch.no_grad():  # Begin near the filter that changes nothing.
                blocks[-1].output.weight.mul_(0.1)
                blocks[-1].output.bias.zero_().view(band.group, band.order, 2)[:, -1, 0] = 1
        self.blocks = nn.ModuleList(blocks)
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)

    def forward(self, noisy: Tensor) -> Tensor:
        padded = F.pad(noisy, (0, 0, 0, DELAY + -len(noisy) % HOP))
        return self.stream(padded, None)[0][DELAY : DELAY + len(noisy)]

    def stream(self, noisy: Tensor, state: DenoiserState | None) -> tuple[Tensor, DenoiserState]:
        """The next chunk, [a multiple of HOP, B], to as many clean samples, `DELAY` late."""
        if len(noisy) % HOP or not len(noisy):
            raise ValueError(f"a chunk must be a positive multiple of {HOP} samples, got {len(noisy)}")
        if state is None:
            silence, past = (
                noisy.new_zeros(DELAY, noisy.shape[1]),
                noisy.new_zeros(_PAST_FRAMES, noisy.shape[1], _BINS + 1),
            )
            state = DenoiserState(silence, past, silence, [[None, None] for _ in self.blocks])
        heard = torch.cat([state.heard, noisy])
        spectrum = torch.fft.rfft(heard.unfold(0, WINDOW, HOP) * self.window)
        frames = torch.cat([state.past, spectrum])
        enhanced, blocks = self._enhance(frames, state.blocks)

        hops = (torch.fft.irfft(enhanced) * self.window / _OVERLAPPED_WINDOW_POWER).mT.unflatten(1, (-1, HOP))
        clean = F.pad(state.overlap, (0, 0, 0, len(noisy)))
        for index, part in enumerate(hops.unbind(1)):
            clean = clean + F.pad(part.flatten(0, 1), (0, 0, index * HOP, DELAY - index * HOP))
        return clean[:-DELAY], DenoiserState(heard[-DELAY:], frames[-_PAST_FRAMES:], clean[-DELAY:], blocks)

    def _enhance(self, frames: Tensor, states: list[BlockState]) -> tuple[Tensor, list[BlockState]]:
        """Complex [past + T, B, 257] to [T, B, 257]. The highest bin passes unchanged."""
        current = frames[_PAST_FRAMES:]
        features = current[..., :_BINS].abs().sqrt()
        context, full_band_state = self.blocks[0](features[..., :_FULL_BAND_BINS], states[0])
        context = context.tile(_BINS // _FULL_BAND_BINS)
        reflected = F.pad(features, (_NEIGHBOURS, _NEIGHBOURS), mode="reflect")
        parts, after = [], [full_band_state]
        for band, block, state in zip(_BANDS, self.blocks[1:], states[1:], strict=True):
            bins, span = slice(band.first, band.end), band.group + 2 * _NEIGHBOURS
            around = reflected[..., band.first : band.end + 2 * _NEIGHBOURS].unfold(-1, span, band.group)
            groups = torch.cat([around, context[..., bins].unflatten(-1, (-1, band.group))], dim=-1)
            taps, state = block(groups.flatten(1, 2), state)
            taps = torch.view_as_complex(taps.float().reshape(*current.shape[:2], -1, band.order, 2))
            parts.append((taps * frames[_PAST_FRAMES - band.order + 1 :, :, bins].unfold(0, band.order, 1)).sum(dim=-1))
            after.append(state)
        return torch.cat([*parts, current[..., _BINS:]], dim=-1), after
