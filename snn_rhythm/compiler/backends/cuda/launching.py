"""The one place where a Triton kernel is launched."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    if all(grid):
        # Unfused, so that a spike which the backward pass computes again falls on the same side of its threshold.
        with torch.cuda.device_of(args[0]):
            kernel[grid](*args, **constants, enable_fp_fusion=False)
