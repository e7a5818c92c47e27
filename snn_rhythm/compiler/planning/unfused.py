"""Runs nodes of a loop in PyTorch: all steps at once where none depends on another, and else one step at a time."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.nodes import Call, NeuronStep, Node, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Carried, Env, Operand, Value, blank, is_varying


def steps_of(node: Node, env: Env) -> int:
    """Return the length of a node's loop in this run."""
    return env[node.steps] if isinstance(node.steps, Value) else node.steps  # type: ignore[return-value]


@dataclass(frozen=True)
class Stepwise:
    """The plain loop over some nodes."""

    nodes: list[Node]
    sequences: Collection[Value]
    """The results that are wanted whole. Of the others, only the last step is kept."""

    def run(self, env: Env, steps: int | None = None, start: int | None = None) -> None:
        """Add the results to `env`. `steps` and `start` replace the loop's own length and first step."""
        own = {value for node in self.nodes for value in node.results}
        read = {value for node in self.nodes for value in node.inputs if value.is_sequence}
        rows = {value: env[value].unbind(0) for value in read - own}
        records: dict[Value, list[Tensor]] = {value: [] for value in own if value in self.sequences}
        now: Env = {}

        def lookup(operand: Operand) -> Any:
            if isinstance(operand, Carried):
                return before[operand.sequence] if t else env[operand.initial]
            return now[operand] if operand.is_sequence else env[operand]

        for t in range(steps or steps_of(self.nodes[0], env)):
            before, now = now, {value: each[t] for value, each in rows.items()}
            for node in self.nodes:
                if isinstance(node, NeuronStep):
                    results = node.at((node.first_step(lookup) if start is None else start) + t, lookup)
                else:
                    results = node.apply(lookup)
                now.update(zip(node.results, results, strict=True))
            for value, record in records.items():
                record.append(now[value])
        env |= {value: torch.stack(records[value]) if value in records else now[value][None] for value in own}


@dataclass(frozen=True)
class Folded:
    """One call for all the steps of a loop."""

    node: Node

    def run(self, env: Env) -> None:
        """Add the results to `env`."""
        node = self.node
        sequences = {operand: whole(operand, env) for operand in node.operands if is_varying(operand)}
        if _takes_any_rank(node):
            results = node.apply(lambda operand: sequences[operand] if operand in sequences else env[operand])
        else:

            def one_step(*steps: Tensor) -> tuple[Tensor, ...]:
                now = dict(zip(sequences, steps, strict=True))
                return tuple(node.apply(lambda operand: now[operand] if operand in now else env[operand]))

            results = torch.vmap(one_step)(*sequences.values())
        env.update(zip(node.results, results, strict=True))


def whole(operand: Operand, env: Env) -> Tensor:
    """Return all steps of an operand that varies, with time first."""
    if isinstance(operand, Value):
        return env[operand]
    return torch.cat([env[operand.initial][None], env[operand.sequence][:-1]])


def _takes_any_rank(node: Node) -> bool:
    if is_call(node, Kind.POINTWISE):
        return len(node.operands) == 1
    varying = [*filter(is_varying, node.operands)]
    is_along_last_axis = isinstance(node, Call) and is_call(node, Kind.LINEAR, Kind.DROPOUT, Kind.EMBEDDING)
    return is_along_last_axis and varying == [node.arguments["input"]]  # type: ignore[attr-defined]


def can_fold(node: Node) -> bool:
    """Return whether one call can serve all steps. Random numbers are otherwise drawn in the plain loop's order."""
    if not isinstance(node, Call) or not any(map(is_varying, node.operands)):
        return False
    if _takes_any_rank(node):
        return True
    if node.is_random:
        return False
    # Only trying shows whether `vmap` has a rule for a function.
    env = {
        value: blank((2,) * value.is_sequence + value.shape, value.dtype, value.device)
        for value in node.inputs
        if value.dtype
    }
    try:
        with warnings.catch_warnings(action="error"):  # vmap warns where it would loop.
            Folded(node).run(env)
    except (RuntimeError, ValueError, TypeError, Warning):
        return False
    return True
