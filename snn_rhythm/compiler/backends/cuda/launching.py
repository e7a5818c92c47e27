"""Every Triton kernel is launched from here."""

from typing import Any

import torch


def blocks(count: int, size: int) -> int:
    """Count the blocks of `size` that cover `count`. On the host, `triton.cdiv` takes many times as long."""
    return -(-count // size)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if all(grid):
        # Unfused, so that a spike which the backward pass computes again falls on the same side of its threshold.
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants, enable_fp_fusion=False)
