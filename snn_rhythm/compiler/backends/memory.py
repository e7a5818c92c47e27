"""Reuses large buffers from one training step to the next.

The system takes big blocks back as soon as they are freed, and faulting them in again would take longer than the
kernels that fill them.
"""

import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 16
_SMALL = torch.empty(0, dtype=torch.float32, device="cpu")
_ALIGNMENT = 64
_IDLE_LIMIT = 1 << 29
"""At most this many floats, 2 GiB, are kept. The rest is given back to the system."""

# Only atomic operations are used on it, since finalisers can run on any thread at any time.
_idle: dict[int, np.ndarray] = {}
recordings: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
"""These are the CUDA graphs of each computation that is still in use. They keep their buffers on the card."""


def empty(*shape: int) -> Tensor:
    """Return an uninitialised float32 tensor, whose memory is recycled once nothing refers to it."""
    count = math.prod(shape)
    if count < _SMALLEST:
        return _SMALL.new_empty(shape)
    block = _take(count)
    first = -block.ctypes.data % _ALIGNMENT // block.itemsize
    view = block[first : first + count].reshape(shape)
    weakref.finalize(view, _give_back, block).atexit = False
    return torch.from_numpy(view)


def release_memory() -> None:
    """Give back the buffers that the kernels keep between training steps: up to 2 GiB, and the CUDA graphs."""
    _idle.clear()
    recordings.clear()


def _take(count: int) -> np.ndarray:
    needed = count + _ALIGNMENT
    idle = sorted(_idle.copy().values(), key=len)
    for block in idle:
        if needed <= len(block) <= 1.5 * needed and _idle.pop(id(block), None) is not None:
            return block
    # Sizes that have gone out of use, as when sequences vary in length, make way for the new one.
    if len(idle) > 8:
        _idle.pop(next(iter(_idle.copy()), 0), None)
    return np.empty(needed, dtype=np.float32)


def _give_back(block: np.ndarray) -> None:
    if len(block) + sum(map(len, _idle.copy().values())) <= _IDLE_LIMIT:
        _idle[id(block)] = block
