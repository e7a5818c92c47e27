"""A BatchNorm in training, for several groups of samples at once."""

import math
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.backends import memory
from snn_rhythm.compiler.backends.cpu.dense import jobs, loops

_TASK_COLUMNS = 1024
"""A task takes as many channels as have about this many entries in one sample."""


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Normalise each group of `x`, [groups, batch, channels, ...], by its own statistics.

    Returns the result, and each group's mean and biased variance as float64 [groups, 2, channels].
    """
    weight = x.new_ones(x.shape[2]) if weight is None else weight
    bias = x.new_zeros(x.shape[2]) if bias is None else bias
    return _BatchNorm.apply(x.contiguous(), weight.contiguous(), bias.contiguous(), eps)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, moments = memory.empty(*x.shape), x.new_empty((len(x), 2, x.shape[2]), dtype=torch.float64)
        _run_pass(eps, x, None, out, weight, bias, moments, None)
        ctx.save_for_backward(x, weight, moments)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return out, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, weight, moments = ctx.saved_tensors
        # The pass checks no bounds, and `.data` can be replaced without autograd noticing.
        is_intact = x.shape == grad.shape and weight.shape == x.shape[2:3]
        if jobs.needs_pytorch(grad) or not (is_intact and all(map(_is_plain, (x, weight)))):
            mean, inverse = moments[:, 0].float(), (moments[:, 1] + ctx.eps).rsqrt().float()
            backward, wanted = torch.ops.aten.native_batch_norm_backward, [True] * 3
            groups = [
                backward(*pair, weight, None, None, mean[at], inverse[at], True, ctx.eps, wanted)
                for at, pair in enumerate(zip(grad.unbind(), x.unbind(), strict=True))
            ]
            grad_x, grad_weights, grad_biases = map(torch.stack, zip(*groups, strict=True))
            return grad_x, grad_weights.sum(0), grad_biases.sum(0), None
        out, sums = memory.empty(*x.shape) if ctx.needs_input_grad[0] else None, torch.empty_like(moments)
        _run_pass(ctx.eps, x, grad.contiguous(), out, weight, None, moments, sums)
        return out, sums[:, 1].sum(0).float(), sums[:, 0].sum(0).float(), None


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


def _run_pass(eps: float, x: Tensor, *others: Tensor | None) -> None:
    """Run `loops.normalise`. The tensors come in the order of its job."""
    (groups, rows, channels), positions = x.shape[:3], math.prod(x.shape[3:])
    size = min(channels, max(1, _TASK_COLUMNS // positions))
    tensors = x.new_full((), eps, dtype=torch.float64), x, *others, x.new_empty(groups, 4, channels)
    tasks = groups * -(-channels // size)
    jobs.run(loops.normalise, (groups, rows, channels, positions, size), tensors, tasks, x.numel())
