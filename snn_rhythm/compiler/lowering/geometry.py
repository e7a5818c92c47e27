"""Which neuron reads which, in convolutions, pooling windows and rearrangements."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.compiler.ir.masks import Index
from snn_rhythm.compiler.ir.nodes import Call
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.errors import NotFusableError

_LARGEST_POOLING_WINDOW = 16


def numbered(shape: tuple[int, ...]) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


def index_of(sources: Tensor) -> Index:
    return Index(sources.flatten().numpy().astype(np.int32))


def zeros(size: int) -> np.ndarray:
    return np.zeros(size, dtype=np.int32)


def own_positions(count: int) -> np.ndarray:
    """`window_taps` for a window of one."""
    return np.arange(count, dtype=np.int32)[:, None]


def window_taps(source: tuple[int, ...], output: tuple[int, ...], kernel: Any, given: dict[str, Any]) -> np.ndarray:
    """int32 [output positions, kernel size]: the source's position under each tap, or -1 outside it."""
    rank = len(source)
    kernel, dilation = (np.broadcast_to(value, rank) for value in (kernel, given.get("dilation", 1)))
    stride = np.broadcast_to(given["stride"] or kernel, rank)
    padding = given["padding"]
    if isinstance(padding, str):
        padding = dilation * (kernel - 1) // 2 * (padding == "same")
    corners = np.indices(output).reshape(rank, -1, 1) * stride[:, None, None]
    offsets = np.indices(kernel).reshape(rank, 1, -1) * dilation[:, None, None]
    places = corners + offsets - np.broadcast_to(padding, rank)[:, None, None]
    is_inside = ((places >= 0) & (places < np.array(source)[:, None, None])).all(axis=0)
    return np.where(is_inside, np.ravel_multi_index(tuple(places), source, mode="clip"), -1).astype(np.int32)


def pooling_windows(source: tuple[int, ...], output: tuple[int, ...], given: dict[str, Any]) -> list[Index]:
    """For each place in the window, what each output reads. `source` has its channels first."""
    taps = window_taps(source[1:], output, given["kernel_size"], given)
    if taps.min() < 0 or taps.shape[1] > _LARGEST_POOLING_WINDOW:
        raise NotFusableError(f"the kernels pool whole windows of at most {_LARGEST_POOLING_WINDOW}, with no padding")
    channels = np.arange(source[0], dtype=np.int32)[:, None] * math.prod(source[1:])
    return [Index((channels + column).flatten()) for column in taps.T]


def rearranged(call: Call, wires: list[Value]) -> list[list[Index | Literal[False] | None]]:
    """For each result and each of the `wires`: the index, None for the same order, or False if none of it is used."""
    batch, sizes = wires[0].shape[0], [math.prod(wire.shape[1:]) for wire in wires]
    if any(wire.shape[:1] != (batch,) for wire in wires):
        raise NotFusableError("it mixes the samples of a batch")
    parts = iter(zip(numbered((batch, sum(sizes))).split(sizes, dim=1), wires, strict=True))

    def next_part(_: Any) -> Tensor:
        part, wire = next(parts)
        return part.reshape(wire.shape)

    found = []
    for result in call.apply(next_part):
        own = result.reshape(batch, -1) - sum(sizes) * numbered((batch, 1)) if result.shape[:1] == (batch,) else None
        if own is None or result.ndim < 2 or not own.numel() or (own != own[0]).any():
            raise NotFusableError("it mixes the samples of a batch")
        row: list[Index | Literal[False] | None] = []
        for first, size in zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False):
            sources = torch.where((own[0] >= first) & (own[0] < first + size), own[0] - first, -1)
            row.append(
                False if sources.max() < 0 else None if torch.equal(sources, numbered((size,))) else index_of(sources)
            )
        found.append(row)
    return found
