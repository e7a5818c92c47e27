"""Captures layers of a `Sequential`: the same recording as for a loop, but of one step, which stands for all."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import State, bare_class_of
from snn_rhythm.compiler.capture.neuron_calls import NeuronSteps
from snn_rhythm.compiler.capture.recorder import Recorder, Sources
from snn_rhythm.compiler.capture.watch import Refusal, Watch
from snn_rhythm.compiler.ir.graph import Before, Call, Graph, Place, Value
from snn_rhythm.gating.registry import named_neurons
from snn_rhythm.sequence.layers import FoldTime, Pool
from snn_rhythm.sequence.reduction import over_time
from snn_rhythm.sequence.stage import Stage, has_hooks
from snn_rhythm.support import private


class ChainInputs(NamedTuple):
    """The values that a run supplies itself, since their length varies."""

    x: Value
    start: Value
    steps: Value
    weights: Value | None
    """[T, B, 1], for pooling a padded batch."""


class ChainCapture:
    """Takes stages for as long as it can. Its graph returns the output and, if `keeps_state`, the last states."""

    def __init__(self, watch: Watch, x: Tensor, carried: dict[str, State], is_padded: bool, keeps_state: bool) -> None:
        self.watch, self.sources, self._carried, self._keeps_state = watch, Sources(), carried, keeps_state
        sequence = Value.like(x, shape=tuple(x.shape[1:]), is_sequence=True)
        weights = Value((x.shape[1], 1), torch.float32, x.device, is_sequence=True) if is_padded else None
        self.inputs = ChainInputs(sequence, Value(), Value(), weights)
        self._now, self._calls, self._steps = [sequence], [], NeuronSteps()  # type: ignore[var-annotated]
        self._states: dict[str, dict[str, Value]] = {}

    def add(self, stage: Stage) -> None:
        """Raises `Refusal`, and is then as it was."""
        layer, place = stage.layer, Place(stage.name, bare_class_of(stage.layer).__name__)
        if has_hooks(layer):
            raise Refusal("it has hooks, which must see every step")
        if isinstance(layer, Pool):
            calls, self._now = self._pooled(layer)
        elif len(self._now) > 1 or isinstance(layer, FoldTime):
            raise Refusal("not a neuron: PyTorch runs it on all steps at once")
        elif stage.adapter is None and any(named_neurons(layer)):
            raise Refusal("its neurons are inside another module; put them directly in the Sequential, or use compile")
        else:
            record = self._layer if stage.adapter is None else self._neuron
            trial = Watch()  # A layer that is refused may change at every call, and must not be guarded.
            record(stage, trial, Sources())
            calls, self._now, states = record(stage, self.watch, self.sources)
            self._states |= states
        for call in calls:
            call.place = place
        self._calls += calls

    def graph(self) -> Graph:
        names = {layer: list(state) for layer, state in self._states.items()}
        last = [value for state in self._states.values() for value in state.values()]
        ending = Call(functools.partial(_ending, len(self._now), names), (*self._now, *last), (Value(),))
        return Graph([], self._calls, [ending], ending.results[0])

    def _recorded(self, layer: nn.Module, function: Any, watch: Watch, sources: Sources) -> tuple[Any, Recorder]:
        recorder = Recorder(watch, sources)
        watch.add(layer)
        try:
            with watch.following(), recorder.recording():
                result = function(recorder.symbol(self._now[0]))
        except Exception as error:  # The plain loop will raise it too, unless it is the recording's own.
            raise Refusal(f"it could not be recorded: {error!r}") from error
        finally:
            had_effects = bool(watch.backup.changed())
            watch.undo()
        if had_effects or recorder.first or recorder.edited_sources():
            raise Refusal("it changes its own attributes or buffers: PyTorch runs it step by step")
        return result, recorder

    def _layer(self, stage: Stage, watch: Watch, sources: Sources) -> tuple[list[Call], list[Value], dict[str, Any]]:
        y, recorder = self._recorded(stage.layer, lambda x: stage.layer(stage.accepted(x)), watch, sources)
        if not isinstance(y, Tensor):
            raise Refusal("it does not return a tensor")
        if any(call.is_random and call.name != "dropout" for call in recorder.calls):
            raise Refusal("it draws random numbers: PyTorch runs it step by step")
        if not self._rolled(recorder.calls, recorder.value_of(y)).is_sequence:
            raise Refusal("its result does not depend on its input")
        return recorder.calls, [recorder.value_of(y)], {}

    def _rolled(self, calls: list[Call], result: Value) -> Value:
        for call in calls:
            if call.is_random or any(value.is_sequence for value in call.inputs):
                call.steps = self.inputs.steps
            for value in call.results:
                value.is_sequence = call.steps is not None
        return result

    def _neuron(self, stage: Stage, watch: Watch, sources: Sources) -> tuple[list[Call], list[Value], dict[str, Any]]:
        if "forward" in vars(stage.layer):
            raise Refusal("its forward has been replaced")

        def begin(x: Tensor) -> tuple[Tensor, State]:
            x = stage.accepted(x)
            return x, stage.starting_state(x, self._carried.get(stage.name))

        (x, state), recorder = self._recorded(stage.layer, begin, watch, sources)
        operands = [self._rolled(recorder.calls, recorder.value_of(x)), *map(recorder.value_of, state.values())]
        if x.dtype is not torch.float32 and not (
            private.autocast_state() and x.dtype in (torch.float16, torch.bfloat16)
        ):
            raise Refusal(f"the kernels compute in float32, and its input is {x.dtype}")
        try:
            step, results = self._steps.infer(stage.layer, tuple(state), operands)
        except Exception as error:
            raise Refusal(f"its step raises {error!r}") from error
        named = {name: Value.like(value, is_sequence=True) for name, value in zip(step.results, results, strict=True)}
        for value in named.values():
            value.requires_grad = torch.is_grad_enabled() and value.dtype.is_floating_point  # type: ignore[union-attr]
        before = [Before(named[name], initial) for name, initial in zip(state, operands[1:], strict=True)]
        call = Call(step, (operands[0], self.inputs.start, 0, *before), tuple(named.values()), steps=self.inputs.steps)
        call.records_gradient = torch.is_grad_enabled()
        last = {name: Value.like(named[name], is_sequence=False) for name in state} if self._keeps_state else {}
        calls = [*recorder.calls, call, *(Call(over_time, (named[name], "last"), (last[name],)) for name in last)]
        passed = [named[step.output_variable if name is None else name] for name in stage.passed_on(state)]
        return calls, passed, {stage.name: last} if self._keeps_state else {}

    def _pooled(self, pool: Pool) -> tuple[list[Call], list[Value]]:
        weights, calls, pooled = self.inputs.weights, [], []
        kind = pool.kind if pool.kind == "max" or (pool.kind == "last" and weights is None) else "sum"
        for sequence in self._now:
            if not sequence.dtype.is_floating_point:  # type: ignore[union-attr]
                raise Refusal("it pools whole numbers")
            pooled.append(Value.like(sequence, is_sequence=False))
            calls.append(Call(over_time, (sequence, kind, weights), (pooled[-1],)))
            if pool.kind == "mean" and weights is None:
                calls.append(Call(torch.div, (pooled[-1], self.inputs.steps), (Value.like(pooled[-1]),)))
                pooled[-1] = calls[-1].results[0]
        return calls, pooled


def _ending(outputs: int, names: dict[str, list[str]], *tensors: Tensor) -> tuple[Any]:
    last = iter(tensors[outputs:])
    states = {layer: dict(zip(variables, last)) for layer, variables in names.items()}  # noqa: B905
    return ((tensors[0] if outputs == 1 else tensors[:outputs], states),)
