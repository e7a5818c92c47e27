"""A plan is an immutable value: its guards, and the stages to run while they hold. `Plans` keeps a model's."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from snn_rhythm.compiler.capture.guards import Guards
from snn_rhythm.compiler.capture.recorder import Sources
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.graph import Env, Value
from snn_rhythm.compiler.lowering.trace import plain_autograd
from snn_rhythm.compiler.planning.planner import Stage, Verdict
from snn_rhythm.support import private

_SHAPES_KEPT, _PLANS_PER_SHAPE = 64, 4
_PATIENCE, _RETRY_EVERY = 8, 64
_WORTH_PLANNING_ANEW = 200
"""Steps. Planning takes about as long as half as many steps of a plain loop."""

_lock = threading.RLock()


@contextmanager
def capturing() -> Iterator[None]:
    """One thread at a time, since a capture replaces methods and resets generators for a moment."""
    with _lock, plain_autograd():
        yield


@dataclass(frozen=True)
class Plan:
    guards: Guards
    sources: list[Value]
    places: list[int]
    """Where each source is among the leaves that the guards return."""
    stages: list[Stage] = field(default_factory=list)
    result: Value | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    refusal: str = ""
    """Why the plain loop is to run instead, if it is."""
    steps: int = 0
    extra: Any = None
    """For whoever made it."""

    @classmethod
    def guarded_by(cls, watch: Watch, sources: Sources, **parts: Any) -> "Plan":
        with private.ignoring_subclasses():
            guards, places = watch.guards([*sources.objects.values()], [*sources.read.values()])
        return cls(guards, [*sources.objects], places, **parts)

    def bind(self, arguments: Any) -> Env | None:
        """The sources for a call with these arguments, if the plan holds for it."""
        leaves = self.guards.leaves(arguments)
        return None if leaves is None else dict(zip(self.sources, map(leaves.__getitem__, self.places)))  # noqa: B905

    def run(self, env: Env) -> Any:
        for stage in self.stages:
            stage.run(env)
        return env[self.result]  # type: ignore[index]


class Plans:
    """The recent plans of one model. Copies and files of the model start without any."""

    def __init__(self) -> None:
        self._by_shape: dict[Any, list[Plan]] = {}
        self._misses: Counter[Any] = Counter()

    def find(self, shapes: Any, arguments: Any, make: Callable[[], Plan], steps: int = 0) -> tuple[Plan, Env] | None:
        """A plan that holds, and its sources. None if the model changes so often that planning does not pay."""
        key = (
            shapes,
            torch.is_grad_enabled(),
            private.autocast_state(),
            private.default_device(),
            torch.get_default_dtype(),
        )
        plans = self._by_shape.get(key, ())
        for plan in plans:
            if (env := plan.bind(arguments)) is not None:
                if self._misses:
                    self._misses.pop(key, None)
                return plan, env
        self._misses[key] += 1
        is_costly = plans and (plans[0].refusal or max(steps, plans[0].steps) < _WORTH_PLANNING_ANEW)
        if is_costly and self._misses[key] > _PATIENCE and self._misses[key] % _RETRY_EVERY:
            return None
        with capturing():
            plan = make()
            others = [item for item in self._by_shape.items() if item[0] != key]
            self._by_shape = dict([*others[1 - _SHAPES_KEPT :], (key, [plan, *plans[: _PLANS_PER_SHAPE - 1]])])
            env = plan.bind(arguments)
        return None if env is None else (plan, env)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, ()


CHANGES_TOO_OFTEN = "something that it reads changes with every call, so planning would cost more than it saves"
