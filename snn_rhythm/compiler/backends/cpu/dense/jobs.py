"""Compiles and runs the functions of `loops`."""

import array
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.backends import kernel_cache
from snn_rhythm.compiler.backends.cpu import threads
from snn_rhythm.compiler.backends.cpu.dense import loops, registers
from snn_rhythm.compiler.backends.cpu.simd import arithmetic, pointers, vectors
from snn_rhythm.support import private


def run(loop: Any, numbers: Sequence[int], tensors: Sequence[Tensor | None], tasks: int, work: int) -> None:
    """Run a job of these `numbers` and contiguous `tensors`, whose `tasks` compute `work` values in all."""
    job = array.array("q", [0, *numbers, *(0 if each is None else each.data_ptr() for each in tensors)])
    threads.run(_entry(loop.__name__), job.buffer_info()[0], threads.workers_for(tasks, work))


@functools.cache
def _entry(name: str) -> Any:
    return kernel_cache.compiled(
        f"# {vectors.COMPILER}\nfrom {loops.__name__} import {name}\n\n\ndef entry(job, _):\n    {name}(job)\n",
        tuple(Path(str(module.__file__)) for module in (loops, registers, arithmetic, pointers, vectors)),
        lambda module, is_cached: vectors.entry_point(module.entry, is_cached),
    )


def needs_pytorch(grad: Tensor) -> bool:
    """Tell whether a backward pass is itself differentiated or batched, which the loops cannot be."""
    return torch.is_grad_enabled() or private.is_batched(grad)
