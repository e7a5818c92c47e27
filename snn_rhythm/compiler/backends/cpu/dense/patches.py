"""A convolution of data with few channels and the BatchNorm after it, as one linear map of the data's patches.

An output channel with weights w has the mean w·μ and the variance wᵀΣw, where μ and Σ are those of the patches. So the
norm folds into the weights, and the convolution's own result, the largest tensor of most networks, is never made.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.backends import memory
from snn_rhythm.compiler.backends.cpu.dense import jobs, loops

_FEWEST_POSITIONS = 64
"""`loops.mix_rows` needs this many, to fill four of the widest registers."""


def is_worthwhile(weight: Sequence[int], positions: int) -> bool:
    """Tell, from the weight's shape, whether the patches are hardly larger than the result and fill the vectors."""
    return math.prod(weight[1:]) <= min(64, 2 * weight[0]) and positions >= _FEWEST_POSITIONS


def normalised_convolution(
    x: Tensor, filters: Sequence[Any], window: Sequence[Sequence[int]], affine: Sequence[Any], eps: float
) -> tuple[Tensor, Tensor]:
    """Convolve `x`, [groups, batch, channels, ...], which needs no gradient, and return what `batch_norm` makes of it.

    Args:
        filters: The convolution's weight and bias.
        window: Its stride, padding and dilation, with an entry for each axis.
        affine: The norm's weight and bias. Any bias, and this weight, may be None.
    """
    (weight, bias), (gain, shift) = filters, affine
    patches, centres = _centred_patches(x, weight.shape[2:], *window)
    rows = patches.flatten(3)
    assert rows.shape[3] >= _FEWEST_POSITIONS
    products = _summed_products(rows, rows) / (rows.shape[1] * rows.shape[3])
    means = products[:, -1, :-1]
    covariance = products[:, :-1, :-1] - means[:, :, None] * means[:, None]
    matrix = weight.flatten(1).double()
    variance = ((matrix @ covariance) * matrix).sum(2).abs()  # Rounding can take it below zero.
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    offset = (0 if shift is None else shift) - scale * (means @ matrix.T)
    mean = (means + centres) @ matrix.T
    if bias is not None:  # The norm cancels it, so its gradient is zero, which an optimiser treats otherwise than none.
        mean, offset = mean + bias, offset + 0 * bias
    maps = torch.cat([scale[..., None] * matrix, offset[..., None]], dim=2).float()
    return _Map.apply(maps, patches), torch.stack([mean, variance], dim=1).detach()


def _centred_patches(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return [groups, batch, taps + 1, ...], whose last row is ones, and what was subtracted, [groups, taps].

    Without centring, a large mean would swamp the covariance in float32.
    """
    rank, taps = len(kernel), x.shape[2] * math.prod(kernel)
    centres = x.mean([1, *range(3, x.ndim)], keepdim=True)
    windows = F.pad(x, [side for each in padding[::-1] for side in (each, each)]) - centres
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 3):
        windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    windows = windows.movedim([*range(3, 3 + rank)], [*range(-rank, 0)])
    patches = memory.empty(*x.shape[:2], taps + 1, *windows.shape[-rank:])
    patches[:, :, :-1].view(windows.shape).copy_(windows)
    patches[:, :, -1] = 1
    return patches, centres.flatten(1).repeat_interleave(math.prod(kernel), dim=1)


def _summed_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.mT` in float64, summed over the batch. Both are contiguous [groups, batch, rows, length]."""
    products = memory.empty(*left.shape[:3], right.shape[2])
    _run(loops.multiply_rows, left, right, products)
    return products.sum(1, dtype=torch.float64)


def _run(loop: Any, left: Tensor, right: Tensor, products: Tensor) -> None:
    groups, batch, rows, length = left.shape
    numbers = groups * batch, batch, rows, right.shape[2], length
    jobs.run(loop, numbers, (left, right, products), groups * batch, left.numel())


class _Map(torch.autograd.Function):
    """Applies each group's own matrix to its patches."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, patches: Tensor) -> Tensor:
        out = memory.empty(*patches.shape[:2], maps.shape[1], *patches.shape[3:])
        _run(loops.mix_rows, out.flatten(3), patches.flatten(3), maps.contiguous())
        ctx.save_for_backward(patches)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        patches, grad = ctx.saved_tensors[0].flatten(3), grad.reshape(*grad.shape[:3], -1)
        if jobs.needs_pytorch(grad):
            return (grad @ patches.mT).sum(1), None
        return _summed_products(grad.contiguous(), patches.contiguous()).float(), None
