"""Captures one call of a module or function that holds its own loop over time."""

import copy
import dataclasses
import functools
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Gated, Role, State, bare_class_of
from snn_rhythm.compiler.capture import recorder as recording
from snn_rhythm.compiler.capture.guards import BY_VALUE
from snn_rhythm.compiler.capture.neuron_calls import NeuronSteps
from snn_rhythm.compiler.capture.recorder import Recorder, Sources, Symbol, key_of
from snn_rhythm.compiler.capture.watch import Refusal, Watch
from snn_rhythm.compiler.ir import primitives
from snn_rhythm.compiler.ir.graph import Call, Graph, Place, Value, inputs_of
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import adapter_for, supported_neurons
from snn_rhythm.gating.traceless import isolating, leaving_no_trace, refill
from snn_rhythm.support import private


class LoopCapture:
    """`watch` and `sources` serve the guards, whether or not `graph` succeeds."""

    def __init__(self, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self.sources, self._arguments = Sources(), arguments
        self._intercepted: list[nn.Module] = []
        self._called: set[nn.Module] = set()
        self.watch = Watch(on_module=self._intercept)

    def graph(self, function: Callable[..., Any], model: Any) -> tuple[Graph, Recorder]:
        """Raises `Refusal`. Nothing that the call would change is changed."""
        watch, recorder = self.watch, Recorder(self.watch, self.sources)
        owner = getattr(model, "__self__", model)
        recorder.names = (
            {module: name for name, module in owner.named_modules()} if isinstance(owner, nn.Module) else {}
        )
        self._steppers: dict[nn.Module, _Stepper] = {}
        self._steps = NeuronSteps()
        try:
            try:
                watch.add(model)
                watch.take_arguments(self._arguments)
                with isolating(watch.modules), watch.following(), recorder.recording():
                    result = function(*self._arguments[0], **self._arguments[1])
            finally:
                for neuron in self._intercepted:
                    del vars(neuron)["forward"]
                watch.on_module = lambda _: None
            ending = _Ending(recorder)
            returned = ending.result(result)
            ending.side_effects(self._called)
        finally:
            watch.undo()
        self._check_neurons(recorder)
        return Graph(recorder.first, recorder.calls, ending.calls, returned), recorder

    def _intercept(self, module: nn.Module) -> None:
        if private.has_backward_hooks(module):
            raise Refusal(f"a {type(module).__name__} has backward hooks, which must see every step")
        if getattr(module, "runs_whole_sequences", False):
            raise Refusal("it holds an snn_rhythm.Sequential, which fuses its own layers")
        if module in dict(supported_neurons(module)).values():
            if "forward" in vars(module) or vars(module).get("observers"):
                raise Refusal(f"a {bare_class_of(module).__name__} is observed, or its forward has been replaced")
            vars(module)["forward"] = functools.partial(self._neuron_call, module)
            self._intercepted.append(module)

    def _neuron_call(self, neuron: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder, profile = recording.current(), sys.getprofile()
        if recorder is None:  # Another thread's call, or a rehearsal.
            return type(neuron).forward(neuron, *args, **kwargs)
        sys.setprofile(None)
        try:
            if neuron not in self._steppers:
                self._steppers[neuron] = _Stepper(neuron, recorder, self._steps)
                self._called.update(neuron.modules())
            return adapter_for(neuron).intercept(neuron, self._steppers[neuron], *args, **kwargs)
        except UnsupportedNeuronError as error:
            raise Refusal(str(error)) from None
        finally:
            sys.setprofile(profile)

    def _check_neurons(self, recorder: Recorder) -> None:
        """A plan steps the neurons as they are before the call, and does not update their scratch attributes."""
        used = {id(source) for source in self.sources.objects.values()}
        edited = {id(self.sources.objects[source]) for source, _ in recorder.edited_sources()}
        for neuron, stepper in self._steppers.items():
            scratch = set(getattr(stepper.adapter, "scratch", ())) - set(stepper.variables)
            if any(id(getattr(neuron, name, None)) in used for name in scratch):
                raise Refusal(f"it reads one of {sorted(scratch)} from a {bare_class_of(neuron).__name__}")
            if any(id(tensor) in edited for tensor in stepper.own_tensors()):
                raise Refusal(f"it edits a tensor of a {bare_class_of(neuron).__name__} between steps")
        operands = {*inputs_of(recorder.calls), *self.sources.read}
        computed_with = {id(source) for value, source in self.sources.objects.items() if value in operands}
        if any(id(clock.step_of([source])) in computed_with for source in self.sources.objects.values()):
            raise Refusal("it computes with a neuron's clock")


class _Stepper:
    """The `Stepper` of one neuron."""

    def __init__(self, neuron: nn.Module, recorder: Recorder, steps: NeuronSteps) -> None:
        self.neuron, self.adapter, self.recorder, self._steps = neuron, adapter_for(neuron), recorder, steps
        self.variables: tuple[str, ...] = ()
        self._rehearsed: dict[Any, Any] = {}

    def own_tensors(self) -> list[Tensor]:
        named = [*self.neuron.named_parameters(), *self.neuron.named_buffers()]
        return [tensor for name, tensor in named if name not in self.variables and type(tensor) is not Symbol]

    def rehearse(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.recorder.paused():
            leaves, layout = private.tree_flatten(arguments)
            key = layout, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
            if key not in self._rehearsed:
                zeros = private.tree_map_only(
                    Tensor, lambda like: primitives.blank(*Value.like(like).form).clone(), arguments
                )
                with torch.no_grad(), leaving_no_trace(self.neuron, keep_rhythms=True):
                    self._rehearsed[key] = function(*zeros)
        return self._rehearsed[key]

    def advance(self, x: Tensor, state: State, t: int | Tensor | None = None) -> tuple[Tensor, State]:
        recorder = self.recorder
        with recorder.paused():
            t = clock.step_of(state.values()) if t is None else t
            if not self.variables:
                self.variables = tuple(state)
                recorder.mark_as_read(self.own_tensors())
            operands = [recorder.value_of(tensor) for tensor in (x, *(state[name] for name in self.variables))]
            step, results = self._steps.infer(self.neuron, self.variables, operands)
            start, offset = counted_from(t, recorder) if isinstance(self.neuron, Gated) else (0, 0)
            call = Call(step, (operands[0], start, offset, *operands[1:]), results)
            call.records_gradient = torch.is_grad_enabled()
            recorder.add(call, recorder.site(), is_settled=False)
            name = recorder.names.get(self.neuron, "")
            call.place = Place(name, bare_class_of(self.neuron).__name__, call.place.line)
            symbols = {name: recorder.symbol(value) for name, value in zip(step.results, results, strict=True)}
            output, new = symbols[step.output_variable], {name: symbols[name] for name in self.variables}
            if isinstance(self.neuron, Gated):
                following: Any = clock.now(None, t) + 1
                following.counted_from = start, offset + 1
                timed = [name for name in new if self.adapter.role(self.neuron, name) is not Role.SPIKE]
                for name in timed or list(new):
                    new[name] = clock.stamp(recorder.symbol(recorder.value_of(new[name])), following)
        return output, new


def counted_from(step: Any, recorder: Recorder) -> tuple[Value | int, int]:
    """A step as that of a state from before the call, or 0, and a number of steps since."""
    if not isinstance(step, Tensor):
        return 0, step or 0
    if not hasattr(step, "counted_from"):
        objects = recorder.sources.objects
        owners = [value for value in objects if getattr(objects[value], "next_step", None) is step]
        if not owners or step.ndim:
            raise Refusal("it gives a neuron its step as a tensor; give a number")
        call = Call(primitives.step_of, (owners[0],), (Value(),))
        if (key := key_of(call, id)) not in recorder.known:
            recorder.known[key] = call
            recorder.add(call, None, is_settled=False)
        return recorder.known[key].results[0], 0
    return step.counted_from  # type: ignore[attr-defined]


class _Ending:
    """Calls that build the Python objects which the captured call returned, or left behind."""

    def __init__(self, recorder: Recorder) -> None:
        self.calls: list[Call] = []
        self._recorder, self._watch = recorder, recorder.watch
        self._built: dict[int, Value] = {}

    def result(self, value: Any) -> Value:
        return self._add(_boxed, self._template(value))

    def side_effects(self, neurons: set[nn.Module]) -> None:
        owners = {id(table): part for part in neurons for table in private.tables_of(part)}
        for container, before in self._watch.backup.changed():
            is_found_anew = id(container) in self._watch.containers
            target = self._template(container) if is_found_anew else _Kept(container)
            if not isinstance(container, dict):
                self._add(refill, target, [*map(self._template, container)])
                continue
            changed = [key for key in container if key not in before or container[key] is not before[key]]
            if (part := owners.get(id(container))) is not None and not set(changed) <= _state_names(part):
                raise Refusal(f"it sets {changed} of a {bare_class_of(part).__name__} during the call")
            values = [self._template(container[key]) for key in changed]
            self._add(_update, target, changed, values, [*before.keys() - container.keys()])
        for source, last in self._recorder.edited_sources():
            self._add(_overwrite, source, last)

    def _add(self, func: Any, *args: Any) -> Value:
        self.calls.append(Call(func, args, (Value(),)))
        return self.calls[-1].results[0]

    def _template(self, value: Any) -> Any:
        if value is None or isinstance(value, BY_VALUE):
            return value
        if id(value) not in self._built:
            self._built[id(value)] = self._build(value)
        return self._built[id(value)]

    def _build(self, value: Any) -> Any:
        recorder = self._recorder
        if type(value) is Symbol:
            built, step = recorder.value_of(value), clock.step_of([value])
            return built if step is None else self._add(primitives.stamped, built, *counted_from(step, recorder))
        if isinstance(value, Tensor) or id(value) in self._watch.containers:
            return recorder.sources.value_of(value)
        if isinstance(value, dict):
            return self._add(_rebuilt, _Kept(_emptied(value)), [*value], [*map(self._template, value.values())])
        if isinstance(value, list | deque | set):
            return self._add(_rebuilt, _Kept(_emptied(value)), None, [*map(self._template, value)])
        if isinstance(value, tuple):
            return self._add(_tuple, type(value), [*map(self._template, value)])
        if id(value) in self._watch.objects or isinstance(value, type | types.ModuleType):
            return value
        if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            return self._add(_record, type(value), self._template(vars(value)))
        raise Refusal(f"it makes a {type(value).__name__} that outlives the call; use a tuple, dict or dataclass")


@dataclasses.dataclass(frozen=True, eq=False)
class _Kept:
    """A container as an argument that is passed on as it is."""

    container: Any


def _state_names(part: nn.Module) -> set[str]:
    if part not in dict(supported_neurons(part)).values():
        return set()
    adapter: Any = adapter_for(part)
    return {*adapter.roles_of(part), *adapter.scratch} if hasattr(adapter, "roles_of") else set()


def _emptied(container: Any) -> Any:
    empty = copy.copy(container)
    empty.clear()
    return empty


# A call's lone result is returned in a tuple wherever it could be taken for several.
def _boxed(value: Any) -> tuple[Any]:
    return (value,)


def _rebuilt(empty: _Kept, keys: list[Any] | None, items: list[Any]) -> tuple[Any]:
    container = copy.copy(empty.container)
    refill(container, items if keys is None else dict(zip(keys, items, strict=True)))
    return (container,)


def _tuple(kind: Any, items: list[Any]) -> tuple[Any]:
    return (kind(*items) if hasattr(kind, "_fields") else kind(items),)


def _record(kind: type, fields: dict[str, Any]) -> Any:
    record: Any = kind.__new__(kind)  # type: ignore[call-overload]
    vars(record).update(fields)
    return record


def _update(table: Any, keys: list[Any], values: list[Any], deleted: list[Any]) -> None:
    table = table.container if isinstance(table, _Kept) else table
    table.update(zip(keys, values, strict=True))
    for key in deleted:
        table.pop(key, None)


def _overwrite(source: Tensor, values: Tensor) -> None:
    source.copy_(values)
