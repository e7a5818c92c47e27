"""Finds a module's step from one step of its input: where it wants time, and which of its numbers are sizes.

The module is captured with two batch sizes and two lengths. A number that differs between the two graphs is a
multiple of the batch size, or the length.
"""

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.compiler.capture.loop import LoopCapture
from snn_rhythm.compiler.capture.watch import Refusal
from snn_rhythm.compiler.ir.graph import Before, Call, Graph, Value, inputs_of, needed_for, ordered_groups
from snn_rhythm.compiler.ir.primitives import NeuronStep, blank, cut, laid_out
from snn_rhythm.compiler.passes.roll import NO_LOOP, roll
from snn_rhythm.compiler.runtime.plan import capturing
from snn_rhythm.errors import NotFusableError
from snn_rhythm.gating.gates import reset
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.sequence.reduction import over_time
from snn_rhythm.support import private

_BATCHES, _LENGTHS = (3, 5), (11, 13)
_LONG = 2000
"""For a module that reads a fixed number of steps."""


class _WrongAxis(Refusal):
    """The input was not laid out as the module wants it."""


@dataclass
class Loop:
    """`calls` are in an order in which one step can run them."""

    calls: list[Call]
    result: Value
    x: Value
    axis: int | None
    """Of time in the module's input. None for a still one."""
    steps: int
    sources: dict[Value, Any]
    """Each is the name of a parameter or buffer, or a constant."""
    per_sample: dict[Value, int] = field(default_factory=dict)
    """Multiples of the batch size."""
    count: Value = field(default_factory=Value)
    """The number of steps so far."""


def probed(net: nn.Module, x: Tensor, steps: int | None) -> Loop:
    """For steps like `x`, [B, ...]. Raises `NotFusableError` with the most telling of the reasons that it met."""
    problems: list[BaseException] = []
    for function, axis, lengths, batches in _guesses(net, x, steps, problems):
        try:
            with capturing(), leaving_no_trace(net, x.device):  # A wrong guess would also give a rhythm a wrong size.
                reset(net)
                return _general(functools.partial(_captured, net, function, x, axis), lengths, batches)
        except (Refusal, Exception) as problem:
            problems.append(problem)
    reason = min(problems, key=lambda each: (type(each) is not Refusal, str(each) == NO_LOOP, type(each) is _WrongAxis))
    raise NotFusableError(
        f"{type(net).__name__} cannot be made into steps of shape {tuple(x.shape)}: "
        + (str(reason) if isinstance(reason, Refusal) else f"it raises {reason!r}")
    ) from reason


def _guesses(net: nn.Module, x: Tensor, steps: int | None, problems: list[BaseException]) -> Iterator[Any]:
    def in_a_loop(sequence: Tensor) -> Any:
        passes_state, state, outputs = "state" in inspect.signature(net.forward).parameters, None, []  # As in Norse.
        for frame in sequence:
            y, state = net(frame, state=state) if passes_state else (net(frame), None)
            outputs.append(y)
        return private.tree_map(lambda *each: torch.stack(each), *outputs)

    for batches in (_BATCHES, (len(x),) * 2):
        for lengths in [(steps, steps)] if steps else [_LENGTHS, (_LONG, _LONG)]:
            for axis in dict.fromkeys([0, 1, x.ndim, None]):
                yield net, axis, lengths, batches
            if str(problems[-1]) == NO_LOOP:
                yield in_a_loop, 0, _LENGTHS, batches
            if any(type(problem) is Refusal for problem in problems):  # The input fitted, and the fault lies elsewhere.
                return


def _general(capture: Any, lengths: tuple[int, int], batches: tuple[int, int]) -> Loop:
    first = capture(batches[0], lengths[0])
    if first.axis is not None and first.steps != lengths[0]:
        lengths = first.steps, first.steps
        first = capture(batches[0], first.steps)
    second = capture(batches[1], lengths[1])
    _require_one_pass(first, lengths[0])

    def merged(one: Any, other: Any, call: Call) -> Any:
        if isinstance(one, tuple | list) and type(one) is type(other) and len(one) == len(other):
            parts = [merged(*pair, call) for pair in zip(one, other, strict=True)]
            return parts if isinstance(one, list) else tuple(parts)
        if isinstance(one, Value | Before) or one == other:
            return one
        if type(one) is int and one * batches[1] == other * batches[0]:
            first.per_sample[value := Value()] = one // batches[0]
            return value
        if (one, other) == lengths and call.steps is None and "div" in call.name:
            return first.count
        raise Refusal(f"its {call.name} depends on the length or the batch size ({call.place.line})")

    if [call.name for call in first.calls] != [call.name for call in second.calls]:
        raise Refusal("it does something else for another length or batch size")
    for at, (call, other) in enumerate(zip(first.calls, second.calls, strict=True)):
        if call.func is not cut and all(value.dtype is not None for value in call.results):
            kwargs = {key: merged(value, other.kwargs[key], call) for key, value in call.kwargs.items()}
            first.calls[at] = replace(call, args=merged(call.args, other.args, call), kwargs=kwargs)
    return first


def _captured(net: nn.Module, function: Any, step: Tensor, axis: int | None, batch: int, steps: int) -> Loop:
    shape = [batch, *step.shape[1:]]
    if axis is not None:
        shape.insert(axis, steps)
    x = blank(tuple(shape), step.dtype, step.device)
    capture = LoopCapture(((x,), {}))
    capture.watch.add(net)
    with torch.enable_grad():
        graph: Graph = roll(*capture.graph(function, net))
    if edits := [call.name for call in graph.first if call.name != "detach_"]:
        raise Refusal(f"it edits one of its tensors in place, with {edits[0]}")
    ending = needed_for([graph.result], graph.last)
    calls = [call for group in ordered_groups(needed_for(inputs_of(ending), graph.calls)) for call in group] + ending
    names = {id(tensor): name for name, tensor in (*net.named_parameters(), *net.named_buffers())}
    sources = {value: names.get(id(source), source) for value, source in capture.sources.objects.items()}
    loop = Loop(calls, graph.result, capture.sources.value_of(x), axis, 0, sources)
    readers = [call for call in calls if loop.x in call.inputs]
    if any((call.args[1] if call.func is cut else None) != axis for call in readers):
        problem = Refusal if any(call.func is cut and call.args[1] == axis for call in readers) else _WrongAxis
        raise problem("it does not only read its input one step at a time")
    loop.steps = max((call.steps for call in calls if isinstance(call.steps, int)), default=0)
    return loop


def _require_one_pass(loop: Loop, length: int) -> None:
    """Each step must follow from the input up to it, in the same way."""
    late: set[Value] = set()
    whole: set[Value] = set()
    for call in loop.calls:
        is_ending = any(value.dtype is None for value in call.results) or call.name == "stamped"
        if isinstance(call.func, NeuronStep):
            is_regular = call.steps == loop.steps and any(isinstance(each, Before) for each in call.operands)
        elif call.func is cut:
            is_regular = call.args[0] is loop.x and call.args[2:4] == (0, length)
        elif call.steps is None:
            is_gathering = call.func in (over_time, laid_out)
            is_regular = is_gathering or not any(value.is_sequence for value in (*call.inputs, *call.results))
        else:
            is_regular = call.steps == loop.steps
        is_early = call.steps is not None and not late.isdisjoint(call.inputs)
        if not is_regular or is_early or not (is_ending or whole.isdisjoint(call.inputs)):
            where = f" ({call.place.line})" if call.place.line else ""
            raise Refusal(f"its {call.name} is not the same at every step, or needs later steps{where}")
        if call.func in (over_time, laid_out) or not late.isdisjoint(call.inputs):
            late.update(call.results)
        if call.func is laid_out:
            whole.update(call.results)
