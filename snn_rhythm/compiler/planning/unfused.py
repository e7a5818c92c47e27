"""Runs calls of a loop in PyTorch: all steps at once where none depends on another, else one step at a time."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.capture.inference import stand_in
from snn_rhythm.compiler.ir.graph import Before, Call, Env, Value
from snn_rhythm.compiler.ir.primitives import NeuronStep
from snn_rhythm.compiler.lowering.fragments import is_varying


def steps_of(call: Call, env: Env) -> int:
    return env[call.steps] if isinstance(call.steps, Value) else call.steps  # type: ignore[return-value]


@dataclass(frozen=True)
class Stepwise:
    """The plain loop over some calls."""

    calls: list[Call]
    sequences: Collection[Value]
    """The results that are wanted whole. Of the others, only the last step is kept."""

    def run(self, env: Env) -> None:
        own = {value for call in self.calls for value in call.results}
        read = {value for call in self.calls for value in call.inputs if value.is_sequence}
        rows = {value: env[value].unbind(0) for value in read - own}
        records: dict[Value, list[Tensor]] = {value: [] for value in own if value in self.sequences}
        now: Env = {}

        def lookup(operand: Value | Before) -> Any:
            if isinstance(operand, Before):
                return before[operand.sequence] if t else env[operand.initial]
            return now[operand] if operand.is_sequence else env[operand]

        for t in range(steps_of(self.calls[0], env)):
            before, now = now, {value: steps[t] for value, steps in rows.items()}
            for call in self.calls:
                if isinstance(call.func, NeuronStep):
                    call = replace(call, args=(*call.args[:2], call.args[2] + t, *call.args[3:]))
                now.update(zip(call.results, call.apply(lookup), strict=True))
            for value, record in records.items():
                record.append(now[value])
        env |= {value: torch.stack(records[value]) if value in records else now[value][None] for value in own}


@dataclass(frozen=True)
class Folded:
    """One call for all steps."""

    call: Call

    def run(self, env: Env) -> None:
        call = self.call
        sequences = {operand: _whole(operand, env) for operand in call.operands if is_varying(operand)}
        if len(sequences) == 1 and is_varying(call.args[0] if call.args else None) and _takes_any_rank(call):
            results = call.apply(lambda operand: sequences[operand] if operand in sequences else env[operand])
        else:

            def one_step(*steps: Tensor) -> tuple[Tensor, ...]:
                now = dict(zip(sequences, steps, strict=True))
                return tuple(call.apply(lambda operand: now[operand] if operand in now else env[operand]))

            results = torch.vmap(one_step)(*sequences.values())
        env.update(zip(call.results, results, strict=True))


def _whole(operand: Any, env: Env) -> Tensor:
    if isinstance(operand, Value):
        return env[operand]
    return torch.cat([env[operand.initial][None], env[operand.sequence][:-1]])


def _takes_any_rank(call: Call) -> bool:
    return call.func is F.linear or call.name in ("dropout", "embedding", "relu", "float")


def can_fold(call: Call) -> bool:
    """Found by trying. Random numbers are otherwise drawn in the plain loop's order, step by step."""
    if isinstance(call.func, NeuronStep) or not any(map(is_varying, call.operands)):
        return False
    if _takes_any_rank(call) and [*map(is_varying, call.operands)].count(True) == 1 and is_varying(call.args[0]):
        return True
    if call.is_random:
        return False
    values = [value for value in call.inputs if value.dtype is not None]
    env = {value: stand_in(value, roomy=False) for value in values}
    env |= {value: env[value].expand(2, *value.shape) for value in values if value.is_sequence}
    try:
        with warnings.catch_warnings(action="error"):  # vmap warns where it would loop.
            Folded(call).run(env)
    except (RuntimeError, ValueError, TypeError, Warning):
        return False
    return True
