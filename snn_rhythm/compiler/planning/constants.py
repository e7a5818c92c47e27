"""Starting states that are always the same are made once. On a GPU, making one takes as long as a layer does."""

import math
from dataclasses import dataclass, replace
from typing import Any

from snn_rhythm.compiler.ir.graph import Call, Env, Value, inputs_of
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.planning.unfused import Folded, Stepwise

_FILLED = frozenset(["blank", "_constant", "zeros", "ones", "full", "zeros_like", "full_like", "new_zeros", "new_full"])
_MOST_ENTRIES = 1 << 18
"""Of one constant. A model may keep many plans."""


@dataclass(frozen=True)
class Constants:
    values: Env

    def run(self, env: Env) -> None:
        env.update(self.values)


def with_constants(stages: list[Any]) -> list[Any]:
    """`stages`, less the constants that kernels alone read, which a first stage supplies."""
    values: Env = {}
    fixed: set[Call] = set()
    for call in (call for stage in stages for call in (stage.prelude if isinstance(stage, Segment) else [stage])):
        if isinstance(call, Call) and _is_constant(call, values):
            call.run(values)
            fixed.add(call)
    # Any other reader might edit a constant, or hand it to the user.
    exposed = {value for stage in stages if not _is_among(stage, fixed) for value in _read_openly(stage)}
    fixed = {call for call in fixed if exposed.isdisjoint(call.results)}
    rest = [
        replace(stage, prelude=[call for call in stage.prelude if call not in fixed])
        if isinstance(stage, Segment)
        else stage
        for stage in stages
        if not _is_among(stage, fixed)
    ]
    kept = {value: values[value].contiguous() for call in fixed for value in call.results}
    return [Constants(kept), *rest] if kept else rest


def _is_constant(call: Call, known: Env) -> bool:
    is_small = all(not each.requires_grad and math.prod(each.shape) <= _MOST_ENTRIES for each in call.results)
    return is_small and call.name in _FILLED and all(value in known for value in call.inputs)


def _is_among(stage: Any, calls: set[Call]) -> bool:
    return isinstance(stage, Call) and stage in calls


def _read_openly(stage: Any) -> list[Value]:
    if isinstance(stage, Segment):
        return []
    if isinstance(stage, Stepwise):
        return inputs_of(stage.calls)
    return (stage.call if isinstance(stage, Folded) else stage).inputs
