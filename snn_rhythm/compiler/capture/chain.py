"""Captures layers of a `Sequential`. One step of each is tried out, and stands for every step of any length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import State, bare_class_of
from snn_rhythm.compiler.capture.neurons import Interceptor, dynamics_of
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.trials import trial
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.graph import Graph
from snn_rhythm.compiler.ir.nodes import Call, NeuronStep, Node, Place, Reduce, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Carried, Value, is_varying
from snn_rhythm.conventions import AttributeAdapter
from snn_rhythm.gating.registry import adapter_for, named_neurons, reset_state, stateful_layers
from snn_rhythm.sequence.layers import FoldTime, Pool
from snn_rhythm.sequence.stage import Stage, has_hooks
from snn_rhythm.support import private


class ChainInputs(NamedTuple):
    """The values that a run supplies itself, since their length varies."""

    x: Value
    start: Value
    steps: Value
    weights: Value | None
    """[T, B, 1], for pooling a padded batch."""


class _Piece(NamedTuple):
    """What one stage adds to the graph."""

    nodes: list[Node]
    outputs: list[Value]
    states: dict[str, dict[str, Value]]
    """The sequence of each state variable of each neuron layer."""


class ChainCapture:
    """Takes stages for as long as it can.

    Args:
        net: The `Sequential`, whose structure is guarded.
        x: The input of the first stage, [T, B, ...].
        carried: The state of each neuron layer that does not start afresh.
    """

    def __init__(self, net: nn.Module, x: Tensor, carried: dict[str, State], is_padded: bool) -> None:
        self.watch, self.sources, self._carried = self._new_watch(carried), Sources(), carried
        for module in net.modules():
            self.watch.reach.add_outline(module)
        sequence = Value.like(x, shape=tuple(x.shape[1:]), is_sequence=True)
        weights = Value((x.shape[1], 1), torch.float32, x.device, is_sequence=True) if is_padded else None
        self.inputs = ChainInputs(sequence, Value(), Value(), weights)
        self._piece = _Piece([], [sequence], {})

    @staticmethod
    def _new_watch(carried: dict[str, State]) -> Watch:
        watch = Watch(carried)
        watch.reach.take_arguments()
        return watch

    def add(self, stage: Stage) -> None:
        """Add a stage, or raise `Refusal` and stay as before."""
        layer = stage.layer
        if has_hooks(layer):
            raise Refusal("it has hooks, which must see every step", "Remove them while you train.", "")
        if any(stateful_layers(layer)):  # Each call starts afresh, and so must the trial.
            reset_state(layer)
        if isinstance(layer, Pool):
            piece = self._pooled(layer)
        elif len(self._piece.outputs) > 1 or isinstance(layer, FoldTime):
            raise Refusal("not a neuron: PyTorch runs it on all steps at once", line="")
        else:
            capture = self._neuron if stage.adapter else self._block if any(named_neurons(layer)) else self._layer
            # A layer that is refused may change at every call, and so must not be guarded.
            capture(stage, self._new_watch(self._carried), Sources())
            piece = capture(stage, self.watch, self.sources)
        for node in piece.nodes:
            node.place = Place(stage.name, bare_class_of(layer).__name__)
        self._piece = _Piece(self._piece.nodes + piece.nodes, piece.outputs, self._piece.states | piece.states)

    def graph(self, keeps_state: bool) -> tuple[Graph, dict[str, list[str]]]:
        """Return the graph and, if it `keeps_state`, the names of the last states with which its outputs end."""
        nodes, outputs, states = self._piece
        states = states if keeps_state else {}
        sequences = [sequence for state in states.values() for sequence in state.values()]
        last = [Reduce((Value.like(each, is_sequence=False),), each, "last") for each in sequences]
        graph = Graph([*nodes, *last], [*outputs, *(node.results[0] for node in last)])
        return graph.check({*self.sources.objects, *filter(None, self.inputs)}), {
            name: [*state] for name, state in states.items()
        }

    def _tried(self, stage: Stage, watch: Watch, sources: Sources, function: Callable[..., Any], *more: Value) -> Any:
        watch.reach.add(stage.layer)
        x = Value.like(self._piece.outputs[0], is_sequence=False)
        intercepting = None if stage.adapter else lambda recorder: Interceptor(recorder).intercepting()
        nodes, results = trial(
            watch, sources, lambda x, *rest: function(stage.accepted(x), *rest), [x, *more], intercepting
        )
        if any(node.is_random and not is_call(node, Kind.DROPOUT) for node in nodes):
            raise Refusal("it draws random numbers: PyTorch runs it step by step", line="")
        return x, nodes, results

    def _in_loop(self, nodes: list[Node], renamed: dict[Value, Any]) -> list[Node]:
        """Put into the loop all the nodes that draw, or that read something which changes from step to step."""
        looped = []
        for node in nodes:
            node = node.mapped(lambda operand: renamed.get(operand, operand), steps=self.inputs.steps)
            if isinstance(node, NeuronStep):
                node = node.replaced(start=self.inputs.start, offset=0)
            elif not node.is_random and not any(map(is_varying, node.operands)):
                node = node.replaced(steps=None)
            for value in node.results:
                value.is_sequence = node.steps is not None
                value.requires_grad |= isinstance(node, NeuronStep) and torch.is_grad_enabled()
            looped.append(node.replaced(draws=[]) if node.is_random else node)
        return looped

    def _output(self, y: Any, renamed: dict[Value, Any]) -> Value:
        if not isinstance(y, Value):
            raise Refusal("it does not return a tensor", line="")
        if not isinstance(y := renamed.get(y, y), Value) or not y.is_sequence:
            raise Refusal("its result does not depend on its input", line="")
        return y

    def _layer(self, stage: Stage, watch: Watch, sources: Sources) -> _Piece:
        x, nodes, y = self._tried(stage, watch, sources, stage.layer)
        renamed = {x: self._piece.outputs[0]}
        return _Piece(self._in_loop(nodes, renamed), [self._output(y, renamed)], {})

    def _neuron(self, stage: Stage, watch: Watch, sources: Sources) -> _Piece:
        neuron = stage.layer
        if "forward" in vars(neuron):
            raise Refusal("its forward has been replaced", "Use a subclass.", "")
        watch.reach.add_whole(neuron)
        given, nodes, (x, state) = self._tried(
            stage, watch, sources, lambda x: (x, stage.starting_state(x, self._carried.get(stage.name)))
        )
        if x.dtype is not torch.float32 and not (private.autocast_state() and x.dtype.itemsize == 2):
            raise Refusal(f"the kernels compute in float32, and its input is {x.dtype}", "Use float32.", "")
        dynamics, results, _ = dynamics_of(watch, sources, neuron, tuple(state), [x, *state.values()])
        named = dict(zip(dynamics.results, results, strict=True))
        carried = tuple(Carried(named[name], initial) for name, initial in state.items())
        step = NeuronStep(results, dynamics, x, carried, records_gradient=torch.is_grad_enabled())
        passed = [named[dynamics.output_variable if name is None else name] for name in stage.passed_on(state)]
        looped = self._in_loop([*nodes, step], {given: self._piece.outputs[0]})
        return _Piece(looped, passed, {stage.name: {name: named[name] for name in state}})

    def _block(self, stage: Stage, watch: Watch, sources: Sources) -> _Piece:
        """Capture a layer with neurons inside it, which keep their state on the module."""
        neurons = dict(named_neurons(stage.layer, stage.name))
        adapters: dict[str, Any] = {name: adapter_for(neuron) for name, neuron in neurons.items()}
        if not all(isinstance(adapter, AttributeAdapter) for adapter in adapters.values()):
            raise Refusal(
                "its neurons do not keep their state in attributes", "Put them directly in the Sequential.", ""
            )

        def step(x: Tensor, states: dict[str, State]) -> tuple[Any, dict[str, State]]:
            kept = {name: adapters[name].read(neuron) for name, neuron in neurons.items()}
            for name, neuron in neurons.items():
                adapters[name].reset(neuron)
                adapters[name].write(neuron, states.get(name, {}))
            result = stage.layer(x), {name: adapters[name].read(neuron) for name, neuron in neurons.items()}
            for name, neuron in neurons.items():
                adapters[name].reset(neuron)
                adapters[name].write(neuron, kept[name])
            return result

        # A first step shows the shapes. A second, from a state that stands for any, shows how the state is used.
        watch.reach.add_whole(*neurons.values())
        steps = [
            node
            for node in self._tried(stage, watch, sources, lambda x: step(x, {}))[1]
            if isinstance(node, NeuronStep)
        ]
        inputs = {
            name: [node.x for node in steps if node.dynamics.neuron is neuron] for name, neuron in neurons.items()
        }
        if any(len(each) != 1 for each in inputs.values()):
            raise Refusal("it does not step each of its neurons once", line="")

        def begin(_: Tensor, *xs: Tensor) -> dict[str, State]:
            own = (Stage.of(name, neuron) for name, neuron in neurons.items())
            return {
                each.name: each.starting_state(x, self._carried.get(each.name)) for each, x in zip(own, xs, strict=True)
            }

        given = [Value.like(each[0]) for each in inputs.values()]  # type: ignore[arg-type]
        _, opening, initial = self._tried(stage, watch, sources, begin, *given)
        leaves, layout = private.tree_flatten(initial)
        old = [Value.like(value, requires_grad=torch.is_grad_enabled()) for value in leaves]
        x, nodes, (y, new) = self._tried(
            stage, watch, sources, lambda x, *state: step(x, private.tree_unflatten([*state], layout)), *old
        )
        sequences = private.tree_leaves(
            {name: {key: new[name][key] for key in state} for name, state in initial.items()}
        )
        renamed = {x: self._piece.outputs[0], **dict(zip(old, map(Carried, sequences, leaves), strict=True))}
        looped = self._in_loop([*opening, *nodes], renamed)
        if not all(sequence.is_sequence for sequence in sequences) or any(
            set(given) & {*node.inputs} for node in looped
        ):
            raise Refusal("its neurons do not go on from their last state", line="")
        return _Piece(looped, [self._output(y, renamed)], new)

    def _pooled(self, pool: Pool) -> _Piece:
        weights, piece = self.inputs.weights, _Piece([], [], {})
        kind = pool.kind if pool.kind == "max" or (pool.kind == "last" and weights is None) else "sum"
        for sequence in self._piece.outputs:
            if not sequence.is_float:
                raise Refusal("it pools whole numbers", line="")
            piece.nodes.append(Reduce((pooled := Value.like(sequence, is_sequence=False),), sequence, kind, weights))
            if pool.kind == "mean" and weights is None:
                piece.nodes.append(Call((Value.like(pooled),), torch.div, (pooled, self.inputs.steps)))
            piece.outputs.append(piece.nodes[-1].results[0])
        return piece
