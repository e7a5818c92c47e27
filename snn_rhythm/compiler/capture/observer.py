"""Finds out what a PyTorch call does, beyond computing its results."""

from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.nodes import Call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.support import private


class Observer(draws.DispatchMode):
    """Sees the operators of one call. In a trial, it leaves the generators as they were."""

    def __init__(self, watch: Watch, is_trial: bool) -> None:
        super().__init__()
        self._watch, self._is_trial = watch, is_trial
        self.drawn: list[Any] = []
        self.reads_values = False
        """Whether a result's shape, or a number that Python is given, depends on the data."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watch.muted += 1
        try:
            return self._dispatch(func, args, kwargs)
        finally:
            self._watch.muted -= 1

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            is_plain_index = func.overloadpacket.__name__ == "index" and not any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            )
            self.reads_values |= not is_plain_index and id(args[0]) not in self._watch.reach.unrecorded
        if not draws.is_random(func):
            return func(*args, **(kwargs or {}))
        devices = [each.device if isinstance(each, Tensor) else each for each in private.tree_leaves((args, kwargs))]
        cards = {each for each in devices if isinstance(each, torch.device) and each.type == "cuda"}
        with torch.random.fork_rng([*cards]) if self._is_trial else self._watch.generators.drawing(cards):
            result = func(*args, **(kwargs or {}))
        self.drawn.append(draws.packed(func, result))
        return result


def edited_operands(call: Call) -> tuple[int, ...]:
    """Return the positions of the operands that a call changes in place, going by PyTorch's conventions."""
    op = call.op
    if op.kind is Kind.BATCH_NORM or op.kind is Kind.INSTANCE_NORM:
        given = call.arguments
        is_training = given["training" if op.kind is Kind.BATCH_NORM else "use_input_stats"]
        edited = [given["running_mean"], given["running_var"]] * bool(is_training)
    elif "out" in call.kwargs:
        edited = [call.kwargs["out"]]
    else:
        return (0,) if (op.is_in_place or call.kwargs.get("inplace")) and call.operands else ()
    return tuple(at for at, operand in enumerate(call.operands) if any(operand is each for each in edited))
