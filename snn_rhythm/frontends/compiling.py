"""The fused engine for models that hold their own loop over time."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from snn_rhythm.compiler.capture.loop import LoopCapture
from snn_rhythm.compiler.capture.watch import Refusal
from snn_rhythm.compiler.ir.graph import Env
from snn_rhythm.compiler.lowering.trace import Tracer
from snn_rhythm.compiler.passes.roll import roll
from snn_rhythm.compiler.planning.planner import Verdict, plan_stages
from snn_rhythm.compiler.runtime.explain import Explanation, LayerPlan, row_for, unfused_neuron
from snn_rhythm.compiler.runtime.plan import CHANGES_TOO_OFTEN, Plan, Plans
from snn_rhythm.errors import NotFusableError
from snn_rhythm.frontends.sequential import Engine, Sequential, checked_engine
from snn_rhythm.gating.registry import is_neuron
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.support import private

_FEW = 3
"""A line that runs no more often is not worth explaining."""


def compile(model: Callable[..., Any], engine: Engine = "auto") -> Any:
    """`model` with its loop over time fused. The call, results, parameters and state dict are the same.

    A module is not copied: the result shares all its attributes. `explain(*args)` on the result says what is fused.

    Args:
        model: A module or function whose call steps neurons, gated or bare, through a sequence.
        engine: "auto" fuses what it can and leaves the rest to PyTorch. "fused" raises `NotFusableError` unless
            every neuron's loop is fused. "reference" is the plain call.
    """
    checked_engine(engine)
    model = uncompiled(model)
    if type(model) is Sequential:
        return model if engine in ("auto", model.engine) else _with_engine(model, engine)
    if not callable(model):
        raise TypeError(f"expected a module or a function, got {type(model).__name__}")
    if not isinstance(model, nn.Module):
        return CompiledFunction(model, engine)
    bare: type = type(model)
    fast: Any = object.__new__(_compiled_class(bare))
    object.__setattr__(fast, "__dict__", vars(model))
    object.__setattr__(fast, "_loop", _Loop(model, engine))
    return fast


def uncompiled(model: Any) -> Any:
    """What `compile` was given, or else `model` itself."""
    return model._loop.model if isinstance(model, Compiled | CompiledFunction) else model


def _with_engine(net: Sequential, engine: Engine) -> Sequential:
    twin = net[:]
    twin.engine = engine
    return twin


class _Loop:
    """Runs a model's call by a plan."""

    def __init__(self, model: Any, engine: Engine) -> None:
        self.model, self.engine, self._plans = model, engine, Plans()

    @private.hidden_from_compiler
    def _outside_the_compiler(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self(args, kwargs)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if private.is_tracing_python():
            return self._outside_the_compiler(args, kwargs)
        found = self._find(args, kwargs)
        if isinstance(found, str):
            if self.engine == "fused" and not private.outside_interest():
                with leaving_no_trace(self._module()):
                    self._plain(*args, **kwargs)  # A fault of the model's own says more than ours.
                raise NotFusableError(found)
            return self._plain(*args, **kwargs)
        plan, env = found
        if self.engine == "fused" and plan.extra:
            raise NotFusableError(plan.extra)
        with private.ignoring_subclasses():
            return plan.run(env)

    def _module(self) -> nn.Module:
        owner = getattr(self.model, "__self__", self.model)
        return owner if isinstance(owner, nn.Module) else nn.Module()

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        return (self.model.forward if isinstance(self.model, nn.Module) else self.model)(*args, **kwargs)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Env] | str:
        """Or why the plain call is to run."""
        if reason := 'engine="reference"' if self.engine == "reference" else private.outside_interest():
            return reason
        with private.ignoring_subclasses():
            shapes = tuple(value.shape for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            found = self._plans.find(shapes, (args, kwargs), functools.partial(self._plan, args, kwargs))
        return CHANGES_TOO_OFTEN if found is None else found[0].refusal or found

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
        capture = LoopCapture((args, kwargs))
        try:
            graph = roll(*capture.graph(self._plain, self.model))
        except (Refusal, Exception) as error:
            reason = str(error) if isinstance(error, Refusal) else f"it could not be recorded: {error!r}"
            return Plan.guarded_by(capture.watch, capture.sources, refusal=reason)
        stages, verdicts = plan_stages(graph, Tracer(capture.watch, capture.sources), is_brief=False)
        steps = max(call.steps or 0 for call in graph.calls)  # type: ignore[type-var]
        parts = {"stages": stages, "result": graph.result, "verdicts": verdicts, "steps": steps}
        problem = unfused_neuron(Plan(None, [], [], verdicts=verdicts))  # type: ignore[arg-type]
        if not any(verdict.is_fused for verdict in verdicts):  # Replaying the loop would only add to its cost.
            parts = {"refusal": problem or "it has nothing that a kernel can take"}
        return Plan.guarded_by(capture.watch, capture.sources, extra=problem, **parts)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        found = self._find(args, kwargs)
        if isinstance(found, str):
            name = getattr(self.model, "__name__", type(self.model).__name__)
            return Explanation([LayerPlan("(whole call)", name, "reference", found)])
        lines: dict[tuple[str, str], list[Verdict]] = {}
        layers = {
            name
            for name, part in self._module().named_modules()
            if name and (is_neuron(part) or not any(part.children()))
        }
        few = max(_FEW, found[0].steps // 2)
        repeats = Counter((verdict.call.place.line, verdict.call.name) for verdict in found[0].verdicts)
        for verdict in found[0].verdicts:
            call, (name, kind, line) = verdict.call, verdict.call.place
            if name in layers:
                lines.setdefault((name, kind), []).append(verdict)
            elif line and (verdict.is_fused or call.steps is not None or repeats[line, call.name] > few):
                lines.setdefault((Path(line).name, call.name.strip("_")), []).append(verdict)
        explanation = Explanation(row_for(*key, verdicts) for key, verdicts in lines.items())
        explanation.add_kernels(found[0])
        return explanation


class Compiled(nn.Module):
    """Mixed into the class of a compiled module."""

    _loop: _Loop

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._loop(args, kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """For each layer and line of a call with these arguments: whether it is fused, and if not, why."""
        return self._loop.explain(args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compile, (self._loop.model, self._loop.engine)


@functools.cache
def _compiled_class(bare: Any) -> type:
    @functools.wraps(bare.forward)  # Norse and Lightning read the signature.
    def forward(self: Compiled, *args: Any, **kwargs: Any) -> Any:
        return Compiled.forward(self, *args, **kwargs)

    return type(bare)(
        bare.__name__, (Compiled, bare), {"__slots__": ("_loop",), "forward": forward, "__module__": __name__}
    )


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], engine: Engine) -> None:
        functools.update_wrapper(self, function)
        self._loop = _Loop(function, engine)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._loop(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a decorator on a method."""
        return self if instance is None else functools.partial(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """As for a compiled module."""
        return self._loop.explain(args, kwargs)
