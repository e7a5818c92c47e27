"""Finds a module's step from one step of its input: where it wants time, and which of its numbers are sizes.

The module is captured with two batch sizes and two lengths. A number that differs between the two graphs is a
multiple of the batch size, or the length.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm.compiler.capture.loop import LoopCapture
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir.graph import needed_for, ordered_groups
from snn_rhythm.compiler.ir.nodes import Call, Check, NeuronStep, Node, Reduce, Slice, Stack, is_call
from snn_rhythm.compiler.ir.ops import DIVISIONS
from snn_rhythm.compiler.ir.values import Carried, Value, blank
from snn_rhythm.compiler.lowering.trace import plain_autograd
from snn_rhythm.compiler.passes import loops_of
from snn_rhythm.compiler.passes.roll import NoLoop
from snn_rhythm.compiler.runtime.driver import recording
from snn_rhythm.errors import NotFusableError
from snn_rhythm.gating.gates import reset
from snn_rhythm.gating.traceless import leaving_no_trace
from snn_rhythm.support import private

_BATCHES, _LENGTHS = (3, 5), (11, 13)
_LONG = 2000
"""For a module that reads a fixed number of steps."""


class _WrongAxis(Refusal):
    """The input was not laid out as the module wants it."""


@dataclass
class StepGraph:
    """A graph whose `nodes` are in an order in which one step can run them."""

    nodes: list[Node]
    outputs: list[Value]
    result: Callable[[list[Tensor]], Any]
    """Builds what the module returns from the outputs."""
    x: Value
    axis: int | None
    """The axis of time in the module's input, or None for a still input."""
    steps: int
    sources: dict[Value, Any]
    """Each is the name of a parameter or buffer, or a constant."""
    per_sample: dict[Value, int] = field(default_factory=dict)
    """The numbers that are multiples of the batch size."""
    count: Value = field(default_factory=Value)
    """The number of steps so far."""


def probed(net: nn.Module, x: Tensor, steps: int | None) -> StepGraph:
    """Return the graph for steps like `x`, [B, ...], or raise `NotFusableError` with the most telling reason."""
    problems: list[Exception] = []
    for function, axis, lengths, batches in _guesses(net, x, steps, problems):
        try:
            # A wrong guess would also give a rhythm a wrong size.
            with recording(), plain_autograd(), leaving_no_trace(net, x.device):
                reset(net)
                return _general(functools.partial(_captured, net, function, x, axis), lengths, batches)
        except Exception as problem:
            problems.append(problem)
    reason = min(problems, key=lambda each: _TELLING.index(type(each)) if type(each) in _TELLING else len(_TELLING))
    raise NotFusableError(
        f"{type(net).__name__} cannot be made into steps of shape {tuple(x.shape)}: "
        + (str(reason) if isinstance(reason, Refusal) else f"it raises {reason!r}")
    ) from reason


_TELLING = [Refusal, NoLoop, _WrongAxis]


def _guesses(net: nn.Module, x: Tensor, steps: int | None, problems: list[Exception]) -> Iterator[Any]:
    passes_state = "state" in inspect.signature(net.forward).parameters  # As in Norse.

    def in_a_loop(sequence: Tensor) -> Any:
        state, outputs = None, []
        for frame in sequence:
            y, state = net(frame, state=state) if passes_state else (net(frame), None)
            outputs.append(y)
        return private.tree_map(lambda *each: torch.stack(each), *outputs)

    for batches in (_BATCHES, (len(x),) * 2):
        for lengths in [(steps, steps)] if steps else [_LENGTHS, (_LONG, _LONG)]:
            for axis in dict.fromkeys([0, 1, x.ndim, None]):
                yield net, axis, lengths, batches
            if isinstance(problems[-1], NoLoop):
                yield in_a_loop, 0, _LENGTHS, batches
            if any(type(problem) is Refusal for problem in problems):  # The input fitted, and the fault lies elsewhere.
                return


def _general(capture: Any, lengths: tuple[int, int], batches: tuple[int, int]) -> StepGraph:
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
        if isinstance(one, Value | Carried) or one == other:
            return one
        if type(one) is int and one * batches[1] == other * batches[0]:
            first.per_sample[value := Value()] = one // batches[0]
            return value
        if (one, other) == lengths and call.steps is None and is_call(call, *DIVISIONS):
            return first.count
        raise Refusal(f"its {call.name} depends on the length or the batch size", line=call.place.line)

    if [node.name for node in first.nodes] != [node.name for node in second.nodes]:
        raise Refusal("it does something else for another length or batch size", line="")
    for at, (node, other) in enumerate(zip(first.nodes, second.nodes, strict=True)):
        if isinstance(node, Call):
            kwargs = {key: merged(value, other.kwargs[key], node) for key, value in node.kwargs.items()}
            first.nodes[at] = node.replaced(args=merged(node.args, other.args, node), kwargs=kwargs)
    return first


def _captured(net: nn.Module, function: Any, step: Tensor, axis: int | None, batch: int, steps: int) -> StepGraph:
    shape = [batch, *step.shape[1:]]
    if axis is not None:
        shape.insert(axis, steps)
    x = blank(tuple(shape), step.dtype, step.device)
    capture = LoopCapture(net, ((x,), {}))
    with capture.taking_back(), torch.enable_grad():
        trace = capture.rehearse(function)[1]
    if isinstance(trace, Refusal):
        raise trace
    if capture.recorder.edits.before_call:
        raise Refusal("it edits one of its tensors in place", line="")
    graph = loops_of(trace, capture.sources.objects)
    if check := next((node for node in graph.nodes if isinstance(node, Check)), None):
        raise Refusal("Python reads the value of a tensor", line=check.place.line)
    places, result = trace.ending.of_result()
    outputs = [graph.outputs[at] for at in places]
    nodes = [node for group in ordered_groups(needed_for(outputs, graph.nodes)) for node in group]
    names = {id(tensor): name for name, tensor in (*net.named_parameters(), *net.named_buffers())}
    sources = {value: names.get(id(source), source) for value, source in capture.sources.objects.items()}
    length = max((node.steps for node in nodes if isinstance(node.steps, int)), default=0)
    loop = StepGraph(nodes, outputs, result, capture.sources.value_of(x), axis, length, sources)
    axes = {node.axis if isinstance(node, Slice) else None for node in nodes if loop.x in node.inputs}
    if axes - {axis}:
        problem = Refusal if axis is not None and axis in axes else _WrongAxis
        raise problem("it does not only read its input one step at a time", line="")
    return loop


def _require_one_pass(loop: StepGraph, length: int) -> None:
    """Refuse a graph unless each step follows from the input up to it, in the same way."""
    late: set[Value] = set()
    whole: set[Value] = set()
    for node in loop.nodes:
        if isinstance(node, NeuronStep):
            is_regular = node.steps == loop.steps and any(isinstance(each, Carried) for each in node.operands)
        elif isinstance(node, Slice):
            is_regular = node.source is loop.x and (node.start, node.length) == (0, length)
        elif node.steps is None:
            values = *node.inputs, *node.results
            is_regular = isinstance(node, Reduce | Stack) or not any(value.is_sequence for value in values)
        else:
            is_regular = node.steps == loop.steps
        is_early = node.steps is not None and not late.isdisjoint(node.inputs)
        if not is_regular or is_early or not whole.isdisjoint(node.inputs):
            raise Refusal(f"its {node.name} is not the same at every step, or needs later steps", line=node.place.line)
        if isinstance(node, Reduce | Stack) or not late.isdisjoint(node.inputs):
            late.update(node.results)
        if isinstance(node, Stack):
            whole.update(node.results)
