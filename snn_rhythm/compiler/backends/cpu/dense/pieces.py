"""A large convolution, computed by PyTorch a few samples at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.backends import memory
from snn_rhythm.compiler.backends.cpu.dense import jobs

_PIECE = 1 << 17
"""A thread's share of a piece of a convolution has this many outputs, which stay in its cache."""
_OUTPUTS_PER_WEIGHT = 8
"""PyTorch rearranges the weights for every piece, so a piece has at least this many outputs for each."""
_FEWEST_PIECES = 8


def samples_per_piece(samples: int, outputs: int, weights: int) -> int | None:
    """Tell how to divide a convolution that has so many `outputs` for each sample, or None if it is best left whole."""
    count = torch.get_num_threads()
    piece = max(count, max(_PIECE * count, _OUTPUTS_PER_WEIGHT * weights) // outputs)
    return piece if samples >= _FEWEST_PIECES * piece else None


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[Any], piece: int) -> Tensor:
    """Convolve `piece` samples at a time. `geometry` holds the other arguments of `torch.convolution`."""
    return _Convolution.apply(x, weight, bias, geometry, piece)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, piece: int) -> Tensor:
        out = None
        for at in range(0, len(x), piece):
            part = torch.convolution(x[at : at + piece], weight, bias, *geometry)
            out = memory.empty(len(x), *part.shape[1:]) if out is None else out
            out[at : at + piece] = part
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.geometry, ctx.piece = geometry, piece
        assert out is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]

        def gradients(grad: Tensor, x: Tensor) -> Any:
            return torch.ops.aten.convolution_backward(grad, x, weight, weight.shape[:1], *ctx.geometry, wanted)

        if jobs.needs_pytorch(grad):
            return *gradients(grad, x), None, None
        totals = [memory.empty(*x.shape) if wanted[0] else None, None, None]
        for at in range(0, len(x), ctx.piece):
            parts = gradients(grad[at : at + ctx.piece], x[at : at + ctx.piece])
            if totals[0] is not None:
                totals[0][at : at + ctx.piece] = parts[0]
            for index in (1, 2):
                if wanted[index]:
                    totals[index] = parts[index].add_(totals[index]) if at else parts[index]
        return *totals, None, None
