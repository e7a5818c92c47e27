"""Which axis of each layer runs over the samples. A rhythm on that axis would treat equal samples differently."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.gating.gates import observe
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.support import private

Shapes = Mapping[str, tuple[int, ...]]


def batch_axes(model: nn.Module, inputs: tuple[Any, ...], shapes: Shapes) -> dict[str, int | None]:
    """For each layer, given the `shapes` that the layers have in `model(*inputs)`. None stands for no batch.

    The batch has the length of one of the input's axes. Where that does not settle it, the model is tried on an input
    with one such axis longer, and the axis that grows with it is the batch.
    """
    tensors = [leaf for leaf in private.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    lengths = tuple(max(tensors, key=torch.numel).shape) if tensors else ()
    fitting = {name: [at for at, size in enumerate(shape) if size in lengths] for name, shape in shapes.items()}
    if any(axes != [0] or len(shapes[name]) == 1 for name, axes in fitting.items()):
        for axis in range(len(lengths)):
            longer = _shapes_in(model, _lengthened(inputs, axis, lengths[axis]), len(shapes))
            grown = {name: _changed_axis(shape, longer.get(name, shape)) for name, shape in shapes.items()}
            if any(at is not None for at in grown.values()):
                return {name: _guessed(shapes[name], []) if at is None else at for name, at in grown.items()}
    return {name: _guessed(shapes[name], axes) for name, axes in fitting.items()}


def _guessed(shape: tuple[int, ...], fitting: list[int]) -> int | None:
    """For a model that has one batch size built in, or takes no batch."""
    if len(shape) < 2:
        return None
    return 1 if len(shape) == 2 and fitting == [1] else 0


def _changed_axis(shape: tuple[int, ...], other: tuple[int, ...]) -> int | None:
    return next((at for at, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b), None)


def _lengthened(inputs: tuple[Any, ...], axis: int, length: int) -> tuple[Any, ...]:
    """With one more row in every tensor that has an axis of this `length`, at `axis` if it can be."""

    def lengthen(x: Tensor) -> Tensor:
        if length not in x.shape:
            return x.clone()
        at = axis if axis < x.ndim and x.shape[axis] == length else x.shape.index(length)
        return x.index_select(at, torch.arange(length + 1, device=x.device) % length)

    return private.tree_map_only(Tensor, lengthen, inputs)


class _AllSeenError(Exception):
    pass


def _shapes_in(model: nn.Module, inputs: tuple[Any, ...], layers: int) -> Shapes:
    """Empty if the model cannot take these inputs. The call ends as soon as so many `layers` have made a step."""
    shapes: dict[str, tuple[int, ...]] = {}

    def see(name: str, step: Observation) -> Observation:
        shapes.setdefault(name, tuple(max([step.output, *step.state.values()], key=torch.numel).shape))
        if len(shapes) == layers:
            raise _AllSeenError
        return step

    devices = [leaf.device for leaf in private.tree_leaves(inputs) if isinstance(leaf, Tensor)]
    with leaving_no_trace(model, *devices), torch.no_grad(), contextlib.suppress(Exception):
        observe(model, see)(*inputs)
    return shapes if len(shapes) == layers else {}
