"""Makes and records one call of a module or function that holds its own loop over time."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from snn_rhythm.compiler.capture.ending import Ending, EndingBuilder
from snn_rhythm.compiler.capture.neurons import Interceptor
from snn_rhythm.compiler.capture.recorder import Recorder
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.trials import trial
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.nodes import Node
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.gating.registry import adapters_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class CallTrace:
    """A call as it was recorded, with its loops unrolled."""

    graph: Graph
    sites: dict[Node, Any]
    """For each node, the chain of Python calls that led to it. It is the same at every turn of a loop."""
    repeats: Counter[Node]
    """How often the same site made the same call again."""
    parameters: set[Value]
    decisions: set[Any]
    has_cuts: bool
    ending: Ending
    expected: list[Any]
    """What the call gave for each output of the graph."""


class LoopCapture:
    """One recording. Its watch and its sources serve the guards, whether or not it succeeds."""

    def __init__(self, model: Any, arguments: Arguments) -> None:
        self.watch, self.sources = Watch(arguments), Sources()
        self.recorder = Recorder(self.watch, self.sources)
        self.interceptor = Interceptor(self.recorder)
        self._model, self._arguments = model, arguments
        owner = getattr(model, "__self__", model)
        # A host's cache may lead to them before any name does.
        self._parts = (*owner.modules(),) if isinstance(owner, nn.Module) else ()
        if isinstance(owner, nn.Module):
            self.recorder.places.names = {id(vars(module)): name for name, module in owner.named_modules()}
            self.watch.reach.host_caches.update(name for adapter in adapters_in(owner) for name in adapter.caches)

    def call(self, function: Callable[..., Any]) -> tuple[Any, CallTrace | Refusal]:
        """Call `function`, whose side effects happen as usual. Return its result, and its trace or why it has none."""
        recorder, reach, had_gradients = self.recorder, self.watch.reach, torch.is_grad_enabled()
        with self.interceptor.intercepting():
            recorder.attempt(reach.add, (self._model, function, self._parts))
            recorder.attempt(reach.take_arguments)
            with recorder.recording():
                result = function(*self._arguments[0], **self._arguments[1])
        if torch.is_grad_enabled() != had_gradients:
            recorder.stop(Refusal("it leaves gradients switched on or off", "Do that outside the call.", ""))
        trace = recorder.attempt(self._trace, result)
        return result, recorder.refusal or trace

    def rehearse(self, function: Callable[..., Any]) -> tuple[Any, CallTrace | Refusal]:
        """Record a call that nobody asked for. It ends at the first thing that `take_back` could not undo."""
        self.recorder.stops_the_code = True
        try:
            return self.call(function)
        except Refusal as refusal:
            return None, refusal

    def taking_back(self) -> ExitStack:
        """Return a context at whose end all that a rehearsal in it wrote is as before."""
        stack = ExitStack()
        stack.enter_context(self.watch.reach.undoing())
        stack.callback(self.recorder.edits.undo)
        return stack

    def _trace(self, result: Any) -> CallTrace:
        recorder, decisions = self.recorder, set(self.watch.decisions.seen)
        self.interceptor.check()
        builder = EndingBuilder(self.interceptor, result)
        for function in recorder.functions.examples.values():
            self._require_pure(function)
        parameters = {value for value, source in self.sources.objects.items() if isinstance(source, nn.Parameter)}
        graph = Graph(recorder.nodes, builder.outputs).check(self.sources.objects)
        seen = recorder.sites, recorder.repeats, parameters, decisions, self.watch.decisions.has_cuts
        return CallTrace(graph, *seen, builder.ending, builder.expected)

    def _require_pure(self, function: Node) -> None:
        arguments = [Value.like(value) for value in function.inputs]

        def run(*tensors: torch.Tensor) -> Any:
            queue = iter(tensors)
            return function.apply(lambda _: next(queue))

        try:
            trial(self.watch, self.sources, run, arguments, outer=self.recorder)
        except Refusal as refusal:
            raise refusal.within(f"an autograd function{function.place.suffix}") from refusal
