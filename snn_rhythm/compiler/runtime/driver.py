"""Takes a call through a plan that holds for it, through a new recording, or plainly. Every front end uses it."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, Literal, Protocol, TypeVar, get_args

import torch

from snn_rhythm.compiler.capture.refusal import Refusal, users_frame
from snn_rhythm.compiler.capture.watch import without_collection
from snn_rhythm.compiler.ir.nodes import CheckFailed
from snn_rhythm.compiler.ir.values import Env
from snn_rhythm.compiler.runtime.plan import Plan
from snn_rhythm.errors import NotFusableError
from snn_rhythm.support import private

Engine = Literal["auto", "reference", "fused"]
AnyPlan = TypeVar("AnyPlan", bound=Plan)

PENDING: Any = object()
"""The result of a recording that has not made the call itself."""

_KEYS_KEPT, _PLANS_PER_KEY, _PLANS_COMPARED = 64, 4, 8
_MOST_CREDIT = 8.0
"""So many recordings in a row are made without any having paid."""
_TOLERATED_WASTE = 0.01
"""After that, the share of the plain calls' time that may go on trying again."""

_lock = threading.RLock()


class Request(Protocol[AnyPlan]):
    """One call of a model."""

    arguments: Any

    @property
    def keys(self) -> tuple[Any, ...]:
        """Where a plan for it may be filed. The first stands for its very shapes."""

    def key_of(self, plan: AnyPlan) -> Any:
        """Return the one of those under which a new plan belongs."""

    def record(self, others: list[AnyPlan]) -> tuple[AnyPlan | None, Any]:
        """Return a new plan, if one can be made now, and the call's result or `PENDING`. `others` are recent plans."""

    def run(self, plan: AnyPlan, env: Env) -> Any:
        """Return the call's result by a plan that holds."""

    def run_plainly(self, reason: Refusal) -> Any:
        """Return the call's result without a plan."""

    def is_free(self, has_plans: bool) -> bool:
        """Return whether to record whatever the credit. `has_plans` says that earlier calls had these shapes."""

    def worth(self, plan: AnyPlan) -> float:
        """Return the time of the plain call, as a share of the time that a recording adds."""


def checked_engine(engine: Engine) -> Engine:
    """Return `engine`, or raise if there is no such engine."""
    if engine not in get_args(Engine):
        raise ValueError(f"engine must be one of {get_args(Engine)}, got {engine!r}")
    return engine


@contextmanager
def recording(waits: bool = True) -> Iterator[bool]:
    """Let one thread record at a time, since that replaces neurons' methods. Yield whether it is this one."""
    is_ours = _lock.acquire(blocking=waits)
    try:
        with without_collection():  # A long recording makes many objects, all of which a collection would go through.
            yield is_ours
    finally:
        if is_ours:
            _lock.release()


class Driver(Generic[AnyPlan]):
    """Keeps the recent plans of one model. Copies and files of the model start without any."""

    def __init__(self) -> None:
        self._plans: dict[Any, list[AnyPlan]] = {}
        self._credit = _MOST_CREDIT
        """How many recordings the time that plans have saved would pay for."""
        self._warned: set[str] = set()
        self._giving_up: Refusal | None = None

    def call(self, request: Request[AnyPlan], is_strict: bool) -> Any:
        """Return the call's result. If `is_strict`, raise `NotFusableError` unless every neuron's loop is fused."""
        modes, failure = _modes(), None
        for plan in self._candidates(modes, request):
            if (env := plan.bind(request.arguments)) is not None:
                try:
                    return self._run(request, plan, env, is_strict)
                except CheckFailed as error:
                    failure = error
        key = request.keys[0], modes
        is_free = is_strict or request.is_free(has_plans=key in self._plans)
        if self._credit < 1 and not is_free:
            return self._give_up(key, request, failure)
        return self._record(request, is_strict, is_free)

    def _record(self, request: Request[AnyPlan], is_strict: bool, is_free: bool) -> Any:
        plan, result = request.record(
            [plan for (_, modes), plans in reversed(self._plans.items()) if modes == _modes() for plan in plans][
                :_PLANS_COMPARED
            ]
        )
        if plan is None:
            return result
        self._credit -= not is_free
        self.keep(request, plan)
        if result is not PENDING:
            self._report(plan, is_strict)
            return result
        if (env := plan.bind(request.arguments)) is None:  # Another thread has changed it, or a lazy layer was sized.
            return request.run_plainly(Refusal("it changed while it was recorded", line=""))
        return self._run(request, plan, env, is_strict)

    def find(self, request: Request[AnyPlan]) -> AnyPlan | Refusal | None:
        """Return a plan that holds for the call, or why the model is no longer recorded, or else None."""
        plans = self._candidates(_modes(), request)
        found = next((plan for plan in plans if plan.bind(request.arguments) is not None), None)
        return found or (self._giving_up if self._credit < 1 else None)

    def keep(self, request: Request[AnyPlan], plan: AnyPlan) -> None:
        """Add a plan. One that runs plainly goes last, since another may differ from it only in its checks."""
        key = request.key_of(plan), _modes()
        kept = self._plans.get(key, [])[: _PLANS_PER_KEY - 1]
        others = [item for item in self._plans.items() if item[0] != key]
        self._plans = dict([*others[1 - _KEYS_KEPT :], (key, [*kept, plan] if plan.refusal else [plan, *kept])])

    def warn(self, refusal: Refusal, what: str = "runs this call as a plain loop") -> None:
        """Tell the user why speed is lost, once for each reason."""
        if str(refusal) not in self._warned:
            self._warned.add(str(refusal))
            category = RuntimeWarning if refusal.is_own_fault else UserWarning
            warnings.warn(
                f"snn_rhythm {what}: {refusal}. {refusal.remedy}".rstrip(), category, stacklevel=users_frame()[1]
            )

    def warn_of_global_hooks(self) -> None:
        """Warn if hooks on all modules force the plain loop. Whoever runs a transform or a mode has asked for it."""
        if private.has_global_hooks() and not private.is_transforming():
            self.warn(Refusal("global hooks must see every step", "Remove them while you train.", ""))

    def _candidates(self, modes: Any, request: Request[AnyPlan]) -> list[AnyPlan]:
        return [plan for key in request.keys for plan in self._plans.get((key, modes), ())]

    def _run(self, request: Request[AnyPlan], plan: AnyPlan, env: Env, is_strict: bool) -> Any:
        if plan.refusal or plan.unfused or plan.faults:
            self._report(plan, is_strict)
        if plan.refusal:
            return request.run_plainly(plan.refusal)
        result = request.run(plan, env)
        if self._credit < _MOST_CREDIT:
            self._credit = min(self._credit + request.worth(plan), _MOST_CREDIT)
        return result

    def _report(self, plan: AnyPlan, is_strict: bool) -> None:
        if is_strict and (problem := plan.refusal or plan.unfused):
            raise NotFusableError(f"{problem}. {problem.remedy}".rstrip())
        for fault in plan.faults:
            self.warn(fault, "runs some layers as a plain loop")
        if plan.refusal and not plan.faults:
            self.warn(plan.refusal)
        elif plan.unfused and not plan.faults:
            self.warn(plan.unfused, "runs some layers as a plain loop")

    def _give_up(self, key: Any, request: Request[AnyPlan], failure: CheckFailed | None) -> Any:
        newest = (self._plans.get(key) or [*self._plans.values()][-1])[0]
        if self._giving_up is None:
            what = newest.guards.culprit(request.arguments) if key in self._plans else "the shape of its input"
            remedy = "Pass or keep what changes as a tensor." if key in self._plans else "Pad it to a few sizes."
            reason = f"{what} changes with every call, so that recording it would cost more than it saves"
            self._giving_up = newest.refusal or Refusal(str(failure or reason), remedy, newest.line * (not failure))
        self._credit += _TOLERATED_WASTE * request.worth(newest)
        self.warn(self._giving_up)
        return request.run_plainly(self._giving_up)

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, ()


def _modes() -> tuple[Any, ...]:
    """Return the modes of PyTorch that a recording takes for granted."""
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return gradients, private.autocast_state(), private.default_device(), torch.get_default_dtype()
