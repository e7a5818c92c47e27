"""Turns a graph's outputs into what the recorded call returned, and repeats what it wrote."""

import copy
import dataclasses
import functools
import operator
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from snn_rhythm import clock
from snn_rhythm.compiler.capture.bytecode import Use
from snn_rhythm.compiler.capture.neurons import Interceptor
from snn_rhythm.compiler.capture.objects import BY_VALUE
from snn_rhythm.compiler.capture.recorder import KeptNumber
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.tables import ABSENT, Table
from snn_rhythm.compiler.ir.graph import inputs_of, needed_for
from snn_rhythm.compiler.ir.nodes import Call
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.conventions import copies
from snn_rhythm.support.snapshot import refill

_REMEDY = "Return or keep tensors in tuples, lists, dicts or dataclasses."


@dataclasses.dataclass
class Ending:
    """The calls that follow a graph, in their order."""

    inputs: list[Value] = dataclasses.field(default_factory=list)
    """One for each output of the graph."""
    calls: list[Call] = dataclasses.field(default_factory=list)
    result: Value = dataclasses.field(default_factory=Value)
    is_recorded_call: Value = dataclasses.field(default_factory=Value)

    def run(self, env: Env, outputs: Sequence[Any], is_recorded_call: bool = False) -> Any:
        """Return the call's result. The recorded call has had its effects, and gets only its tensors replaced."""
        env.update(zip(self.inputs, outputs, strict=True))
        env[self.is_recorded_call] = is_recorded_call
        for call in self.calls:
            call.run(env)
        return env[self.result]

    def of_result(self) -> tuple[list[int], Callable[[Sequence[Any]], Any]]:
        """Return the places of the outputs in the result, and a function that builds it from them, with no clock."""
        calls = needed_for([self.result], [*self.calls])
        calls = [call.replaced(func=lambda tensor, _: tensor) if call.func is _stamped else call for call in calls]  # type: ignore[attr-defined]
        places = [at for at, value in enumerate(self.inputs) if value in inputs_of(calls)]
        own = Ending([self.inputs[at] for at in places], calls, self.result)  # type: ignore[arg-type]
        return places, lambda outputs: own.run({}, outputs)


class EndingBuilder:
    """Builds the ending of a call that has just returned `result`."""

    def __init__(self, interceptor: Interceptor, result: Any) -> None:
        self.ending = Ending()
        self.outputs: list[Value] = []
        self.expected: list[Any] = []
        """What the recorded call gave for each output."""
        self._interceptor, self._recorder = interceptor, interceptor.recorder
        self._reach = self._recorder.watch.reach
        self._built: dict[int, Any] = {}
        self._timed: dict[int, list[Value]] = defaultdict(list)
        self._numbers = {id(kept.number): kept for kept in self._recorder.kept_numbers if kept.use is not Use.COUNT}
        self._unused = {kept.attribute for kept in self._recorder.kept_numbers}
        self.ending.result = self._add(_boxed, self._template(result))
        self._add_writes()
        if self._unused:
            remedy = "Keep it as a tensor, or read it after the compiled call."
            raise Refusal(f"Python reads the value of a tensor, and then reads {min(self._unused)}", remedy, "")

    def _add_writes(self) -> None:
        reach, recorder, again = self._reach, self._recorder, self.ending.is_recorded_call
        accumulated = [table.before[key] for table in reach.tables.values() for key in table.accumulated]
        histories = Counter(id(before) for before in accumulated if type(before) is list)
        if max(histories.values(), default=0) > 1:
            raise Refusal("it appends to one list by two names", "Use one of them.", "")
        for table in [*reach.tables.values()]:
            for key in table.accumulated:
                before, now = table.before[key], table.contents.get(key)
                if type(before) is list and (items := reach.history_of(before)):
                    self._add(_append, table, key, [self._kept(table, key, item) for item in items], again)
                elif (terms := self._terms(key, before, now)) is not None:
                    table.counted.add(key)
                    self._add(_count, table, key, terms, again)
            if keys := [key for key in reach.written(table) if key not in table.counted]:
                if any(isinstance(each, Tensor) and vars(each) is table.contents for each in reach.objects.values()):
                    raise Refusal(f"it sets {keys[0]} on a tensor", "Keep it on a module.", "")
                self._add(
                    _write, table, keys, [self._kept(table, key, table.contents.get(key, ABSENT)) for key in keys]
                )
        for neuron, stepper in self._interceptor.steppers.items():
            if keys := [name for name in stepper.scratch if name in vars(neuron)]:
                values = [vars(neuron)[key] for key in keys]
                kept = [self._template(value) if recorder.holds(value) else ABSENT for value in values]
                self._add(_write, reach.table(vars(neuron)), keys, kept)
        for container, _ in reach.changed_containers():
            if not isinstance(container, dict | list | deque | set):
                raise Refusal("it edits a NumPy array from outside", "Keep it in a tensor.", "")
            self._add(_refill, self._template(container), *self._items(container))
        for neuron, stepper in self._interceptor.steppers.items():
            if stepper.last_step is not None:
                self._add(_remember, neuron, self._timed.get(id(stepper.last_step), []))
        for source, tensor in recorder.edits.after_reading().items():
            self._add(_overwrite, source, self._output(tensor), self._number(tensor), again)

    def _kept(self, table: Table, attribute: str, value: Any) -> Any:
        """Return the template of what an attribute holds, which may be a number that was read from a tensor."""
        if id(value) not in self._numbers:
            return self._template(value)
        if self._reach.loaded.get(attribute) is not Use.READ and not table.is_open:
            self._unused.discard(attribute)
        return self._converted(self._numbers[id(value)])

    def _terms(self, attribute: str, before: Any, now: Any) -> list[Any] | None:
        """Return what a call adds to a counter, if that is known whatever the counter holds."""
        kept = [each for each in self._recorder.kept_numbers if each[:2] == (Use.COUNT, attribute)]
        if not kept:
            return [now - before] if type(before) is type(now) is int and now != before else None
        # The terms are known only by the attribute's name.
        owners = sum(table.is_attributes and attribute in table.before for table in self._reach.tables.values())
        if (
            owners > 1
            or type(now) not in (int, float)
            or functools.reduce(operator.add, (each.number for each in kept), before) != now
        ):
            return None
        self._unused.discard(attribute)
        return [*map(self._converted, kept)]

    def _converted(self, kept: KeptNumber) -> Value:
        return self._add(kept.conversion, self._passed(kept.value, kept.tensor))

    def _add(self, func: Any, *args: Any) -> Value:
        self.ending.calls.append(Call((Value(),), func, args))
        return self.ending.calls[-1].results[0]

    def _items(self, container: Any) -> tuple[list[Any] | None, list[Any]]:
        keys = [*map(self._template, container)]
        return (
            (keys, [*map(self._template, type(container).values(container))])
            if isinstance(container, dict)
            else (None, keys)
        )

    def _template(self, value: Any) -> Any:
        if value is ABSENT or isinstance(value, BY_VALUE):
            return value
        if id(value) not in self._built:
            self._built[id(value)] = value, self._build(value)
        return self._built[id(value)][1]

    def _build(self, value: Any) -> Any:
        reach, kind = self._reach, type(value)
        if isinstance(value, Tensor) and id(value) not in reach.objects:
            if not reach.stored.isdisjoint(vars(value)):
                raise Refusal("it sets an attribute on a tensor", "Keep it on a module.", "")
            output, number = self._output(value), self._number(value)
            if number is None:
                return output
            self._timed[id(clock.step_of([value]))].append(stamped := self._add(_stamped, output, number))
            return stamped
        if isinstance(value, Tensor) or id(value) in reach.containers:
            return self._recorder.sources.value_of(value, is_loose=True)
        if isinstance(value, tuple):
            return self._add(_tuple, kind, [*map(self._template, value)])
        if id(value) in reach.objects:
            return value
        if isinstance(value, dict | list | deque | set) and not getattr(value, "__dict__", None):
            empty = copy.copy(value)
            empty.clear()
            return self._add(_rebuilt, _Constant(empty), *self._items(value))
        if (dataclasses.is_dataclass(kind) and hasattr(value, "__dict__")) or kind is types.SimpleNamespace:
            return self._add(_record, kind, *self._items(vars(value)))
        raise Refusal(f"it makes a {kind.__name__} that outlives the call", _REMEDY, "")

    def _output(self, tensor: Tensor) -> Value:
        return self._passed(self._recorder.value_of(tensor, form_matters=False), tensor)

    def _passed(self, value: Value, expected: Any) -> Value:
        self.outputs.append(value)
        self.expected.append(expected)
        self.ending.inputs.append(Value.like(value))
        return self.ending.inputs[-1]

    def _number(self, tensor: Tensor) -> Any:
        """Return the step that a tensor knows, if it knows one."""
        if (step := clock.step_of([tensor])) is None:
            return None
        start, offset = self._interceptor.number_of(step)
        return self._passed(start, None) if isinstance(start, Value) else start, offset


@dataclasses.dataclass(frozen=True)
class _Constant:
    """An argument that is passed on as it is, even if it is a container."""

    value: Any


# A lone result is returned in a tuple wherever it could be taken for several.
def _boxed(value: Any) -> tuple[Any]:
    return (value,)


def _refill(container: Any, keys: list[Any] | None, items: list[Any]) -> tuple[Any]:
    refill(container, items if keys is None else dict(zip(keys, items, strict=True)))
    return (container,)


def _rebuilt(empty: _Constant, keys: list[Any] | None, items: list[Any]) -> tuple[Any]:
    return _refill(copy.copy(empty.value), keys, items)


def _tuple(kind: Any, items: list[Any]) -> tuple[Any]:
    return (tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items),)


def _record(kind: Any, keys: list[str], items: list[Any]) -> Any:
    record = kind.__new__(kind)
    vars(record).update(zip(keys, items, strict=True))
    return record


def _stamped(tensor: Tensor, number: tuple[int, int]) -> Tensor:
    return clock.stamp(tensor, clock.now(None, sum(number)))


def _remember(neuron: Any, state: list[Tensor]) -> None:
    copies.remember(neuron, state) if state else copies.forget_last_state(neuron)


def _write(table: Table, keys: list[Any], values: list[Any]) -> None:
    for key, value in zip(keys, values, strict=True):
        table.write(key, value)


def _count(table: Table, key: str, terms: list[float], is_recorded_call: bool) -> None:
    if not is_recorded_call:
        table.write(key, functools.reduce(operator.add, terms, table.contents[key]))


def _append(table: Table, key: str, items: list[Any], is_recorded_call: bool) -> None:
    history = table.contents[key]
    history[len(history) - len(items) * is_recorded_call :] = items


def _overwrite(source: Tensor, values: Tensor, number: tuple[int, int] | None, is_recorded_call: bool) -> None:
    if not is_recorded_call:
        source.copy_(values)
        clock.unstamp(source) if number is None else _stamped(source, number)
