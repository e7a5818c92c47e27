"""Turns a graph into tasks: a verified kernel for each part that one can take, and PyTorch for the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from snn_rhythm.compiler.backends.protocol import Backend, backend_for
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir import circuit as circuits
from snn_rhythm.compiler.ir.circuit import Circuit, Convolution, Product, assemble, outputs_of
from snn_rhythm.compiler.ir.graph import Graph, feeds_back, inputs_of, needed_for, ordered_groups, producers_of
from snn_rhythm.compiler.ir.masks import Stretch
from snn_rhythm.compiler.ir.nodes import Call, NeuronStep, Node, Reduce
from snn_rhythm.compiler.ir.schedule import Windows
from snn_rhythm.compiler.ir.values import Carried, Env, Value
from snn_rhythm.compiler.lowering.formulas import lower_formulas
from snn_rhythm.compiler.lowering.fragments import Fragment, lower_call, lower_reduction
from snn_rhythm.compiler.lowering.neuron_fragments import lower_neuron
from snn_rhythm.compiler.lowering.trace import Tracer
from snn_rhythm.compiler.passes.batching import with_a_batch_axis
from snn_rhythm.compiler.passes.readouts import with_readouts_after_pooling
from snn_rhythm.compiler.planning.constants import Task, with_constants
from snn_rhythm.compiler.planning.dense import dense_layer, with_norms_in_convolutions
from snn_rhythm.compiler.planning.partition import Loop, kernels_of, loose_ends, rounds_of
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.planning.unfused import Folded, Stepwise, can_fold
from snn_rhythm.compiler.planning.verify import verify
from snn_rhythm.errors import NotFusableError
from snn_rhythm.support import private

_STEPS_FOR_DUTY = 64
_SMALL_PRODUCT = 1e6
"""In a brief call, leaving the kernel for fewer multiply-adds than this costs more than they do."""


@dataclass(frozen=True)
class Verdict:
    """What became of one node."""

    node: Node
    is_fused: bool
    reason: str
    fault: Refusal | None = None
    """The compiler's own failure, if that is why PyTorch runs it."""


def plan_tasks(graph: Graph, tracer: Tracer, is_brief: bool) -> tuple[list[Task], list[Verdict]]:
    """Return what to run, in order, and what became of each node. A call that `is_brief` has only a few steps."""
    given = {*inputs_of(graph.nodes), *graph.outputs} - producers_of(graph.nodes).keys()
    planner = _Planner(with_a_batch_axis(with_readouts_after_pooling(graph)).check(given), tracer, is_brief)
    return with_constants(planner.tasks(), graph.outputs), planner.verdicts()


class _Planner:
    def __init__(self, graph: Graph, tracer: Tracer, is_brief: bool) -> None:
        self.graph, self.tracer, self.is_brief = graph, tracer, is_brief
        self.groups, self.producers = ordered_groups(graph.nodes), producers_of(graph.nodes)
        self.readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.outputs})
        """None stands for the caller."""
        for node in graph.nodes:
            for value in node.inputs:
                self.readers[value].append(node)
        self.fragments: dict[Node, Fragment] = {}
        self.loops: dict[Node, Loop] = {}
        """It holds the nodes that kernels are to take."""
        self.reasons: dict[Node, str] = {}
        self.faults: dict[Node, Refusal] = {}
        for group in self.groups:
            self._lower(group)
        self._leave_dense_products()
        while loose := loose_ends(self.groups, self.loops):
            self._leave(loose, "")

    def _leave(self, nodes: Iterable[Node], why: str | Exception) -> None:
        """Leave nodes to PyTorch."""
        fault = None if isinstance(why, str | NotFusableError) else Refusal.of(why)
        for node in nodes:
            self.loops.pop(node, None)
            self.reasons[node] = str(fault or why)
            if fault is not None and fault.is_own_fault:
                self.faults[node] = fault

    def _lower(self, group: list[Node]) -> None:
        first = group[0]
        if first.steps is None and not (isinstance(first, Reduce) and self.producers.get(first.sequence) in self.loops):
            return
        try:
            loops = {node: self._loop_of(node) for node in group}
            backend = backend_for(loops[first].device)
            has_delays = any(isinstance(operand, Carried) for node in group for operand in node.operands)
            needs_delays = has_delays and not _only_carries_state(group)
            if len(set(loops.values())) > 1 or (needs_delays and not backend.HAS_DELAYS):
                raise NotFusableError("these kernels cannot take what feeds back to it from the step before")
            self.fragments |= {node: self._fragment(node, backend, len(group) > 1) for node in group}
            self.fragments |= lower_formulas(self.tracer, group, self.readers) if len(group) > 1 else {}
            self.loops |= loops
        except Exception as error:
            self._leave(group, error)

    def _loop_of(self, node: Node) -> Loop:
        if isinstance(node, Reduce):
            return self.loops[self.producers[node.sequence]]
        allowed = (torch.float32, torch.bool, *((torch.float16, torch.bfloat16) if private.autocast_state() else ()))
        for value in node.results:
            if value.dtype not in allowed:
                raise NotFusableError(f"the kernels compute in float32, and it computes in {value.dtype}")
        result = node.results[-1]  # An edit in place lists what it edits first.
        if len(result.shape) < 2 or 0 in result.shape:
            raise NotFusableError("its result is not [batch, features...]")
        return Loop(node.steps, result.shape[0], result.device)

    def _fragment(self, node: Node, backend: Backend, is_in_cycle: bool) -> Fragment:
        match node:
            case Reduce():
                return (
                    Fragment(note="the kernel's last state")
                    if self._is_final_state(node)
                    else lower_reduction(self.tracer, node)
                )
            case NeuronStep():
                return self._neuron_fragment(node, backend)
            case Call():
                try:
                    return lower_call(self.tracer, node)
                except NotFusableError as error:
                    cycle = f"it feeds back through {node.name}{node.place.suffix}, where " * is_in_cycle
                    raise NotFusableError(f"{cycle}{error}") from error
        raise TypeError(f"a {node.name} is no kind of node that a loop can hold")

    def _neuron_fragment(self, node: NeuronStep, backend: Backend) -> Fragment:
        if not node.records_gradient and torch.is_grad_enabled():
            raise NotFusableError("it runs under no_grad")
        finals, wanted = {}, {node.x.sequence} if isinstance(node.x, Carried) else set()
        for value in node.results:
            for reader in self.readers[value]:
                if reader is not None and self._is_final_state(reader):
                    finals[value] = reader.results[0]
                elif reader is not node or not node.carries_own_state:
                    wanted.add(value)
        return lower_neuron(self.tracer, backend, node, wanted, finals, self.is_brief)

    def _is_final_state(self, node: Node) -> bool:
        """Return whether `node` takes the last state of a neuron, which its kernel has anyway."""
        if not isinstance(node, Reduce) or node.kind != "last":
            return False
        source = self.producers.get(node.sequence)
        return isinstance(source, NeuronStep) and source.carries_own_state and node.sequence in source.new_state

    def _leave_dense_products(self) -> None:
        """Products and convolutions go back to PyTorch where it is the quicker, unless they feed back."""
        alone = {group[0] for group in self.groups if not feeds_back(group) and isinstance(group[0], Call)}
        for _, nodes in kernels_of(self.groups, self.loops):
            circuit, stretch = self._circuit(nodes, self._parts(nodes)), Stretch(0, _STEPS_FOR_DUTY)
            for node in alone.intersection(nodes):
                own = {wire for part in self.fragments[node].nodes for wire in outputs_of(part)}
                if any(self._is_dense(part, circuit, stretch) for part in circuit.nodes if own & {*outputs_of(part)}):
                    self._leave([node], "at this size and duty its dense product is the quicker")

    def _is_dense(self, part: circuits.Node, circuit: Circuit, stretch: Stretch) -> bool:
        if not isinstance(part, Product | Convolution) or len(outputs_of(part)) > 1:
            return False
        if (
            self.is_brief
            and isinstance(part, Product)
            and circuit.batch * math.prod(part.weight.shape) < _SMALL_PRODUCT
        ):
            return False
        senders, receivers = (float(stretch(circuit.masks[side]).mean()) for side in (part.source, part))
        return backend_for(part.weight.device).prefers_pytorch(part, senders, receivers, circuit.batch)

    def _parts(self, nodes: list[Node]) -> list[circuits.Node]:
        return [part for node in nodes for part in self.fragments[node].nodes]

    def _leaving(self, nodes: list[Node]) -> list[Value]:
        inside = set(nodes)
        return [value for node in nodes for value in node.results if not inside.issuperset(self.readers[value])]

    def _circuit(self, nodes: list[Node], parts: list[circuits.Node]) -> Circuit:
        return assemble(
            parts, [value for value in self._leaving(nodes) if value.is_sequence], self.loops[nodes[0]].batch
        )

    def tasks(self) -> list[Task]:
        rounds, by_round = rounds_of(self.groups, self.loops), defaultdict[int, list[Task]](list)
        for number, nodes in kernels_of(self.groups, self.loops):
            try:
                segment = self._segment(nodes, backend_for(self.loops[nodes[0]].device))
                by_round[number].append(replace(segment, reach=verify(segment, self._known(segment))))
            except Exception as error:
                self._leave(nodes, error)
        for group in self.groups:
            if group[0] not in self.loops:
                by_round[rounds[group[0]]].append(self._unfused(group))
        tasks = [task for number in sorted(by_round) for task in by_round[number]]
        return with_norms_in_convolutions(tasks, self.readers)

    def _unfused(self, group: list[Node]) -> Task:
        if group[0].steps is None:
            return dense_layer(group, group[0]) or group[0]
        plain = Folded(group[0]) if not feeds_back(group) and can_fold(group[0]) else self._stepwise(group)
        task = dense_layer(group, plain) or plain
        manner = "PyTorch runs it on all steps at once" if isinstance(plain, Folded) else "PyTorch runs it step by step"
        if task is not plain and isinstance(plain, Stepwise):
            manner = "it runs between kernels, on all steps at once"
        for node in group:
            self.reasons[node] = f"{self.reasons[node]}: {manner}" if self.reasons.get(node) else manner
        return task

    def _stepwise(self, nodes: list[Node]) -> Stepwise:
        def needs_all(reader: Node | None) -> bool:
            return reader not in nodes and not (isinstance(reader, Reduce) and reader.kind == "last")

        return Stepwise(
            nodes, {each for node in nodes for each in node.results if any(map(needs_all, self.readers[each]))}
        )

    def _known(self, segment: Segment) -> Env:
        """Return the inputs that follow from the model's own tensors, with no neuron and no chance in it."""
        env, wanted = dict(self.tracer.sources.objects), [value for value in segment.inputs if not value.is_sequence]
        with torch.no_grad():
            for node in needed_for(wanted, self.graph.nodes):
                is_constant = node.steps is None and not node.is_random and not isinstance(node, NeuronStep)
                if is_constant and all(value in env for value in node.inputs):
                    node.run(env)
        return env

    def _segment(self, nodes: list[Node], backend: Backend) -> Segment:
        fragments = [self.fragments[node] for node in nodes]
        prelude = [node for fragment in fragments for node in fragment.prelude]
        circuit = self._circuit(nodes, self._without_dense_inputs(nodes, prelude))
        postlude = [node for fragment in fragments for node in fragment.postlude]
        prelude = needed_for([*circuit.tensors, *inputs_of(postlude)], prelude)
        made = producers_of([*nodes, *prelude])
        inputs = [value for value in dict.fromkeys(inputs_of(nodes)) if value not in made]
        neurons = [node for node in nodes if isinstance(node, NeuronStep)]
        objects = self.tracer.sources.objects
        read = [value for value in (*inputs_of(prelude), *circuit.tensors) if value in objects]
        owned = {value: _owners(objects[value], neurons) for value in read}
        owned = {value: owners for value, owners in owned.items() if owners or value not in inputs}
        outputs = self._leaving(nodes)
        timed = [node for node in neurons if node.dynamics.is_gated and not node.dynamics.neuron.rhythm.is_always_on]
        is_float32 = all(value.dtype is torch.float32 for value in (*circuit.tensors, *outputs))
        return Segment(
            loop=self._stepwise([node for node in nodes if node.steps is not None]),
            reductions=[node for node in nodes if node.steps is None],
            inputs=[value for value in inputs if value not in owned],
            owned=owned,
            outputs=outputs,
            clocks=[*{(node.start, node.offset): node for node in timed}.values()],
            prelude=prelude,
            pauses={value: cell for fragment in fragments for value, cell in fragment.pauses.items()},
            circuit=circuit,
            kernel=backend.make_kernel(circuit),
            windows=Windows([*{*circuit.masks.values()}], circuit.timings, backend.NEEDS_EXACT_WINDOWS),
            postlude=postlude,
            is_float32=is_float32 and not private.autocast_state(),
        )

    def _without_dense_inputs(self, nodes: list[Node], prelude: list[Node]) -> list[circuits.Node]:
        """Return the circuit's parts, less the products of a neuron's input that it moves to `prelude`."""
        parts, stretch = self._parts(nodes), Stretch(0, _STEPS_FOR_DUTY)
        circuit, given = self._circuit(nodes, parts), {wire for part in parts for wire in outputs_of(part)}
        wired = {part.outputs: part for part in circuit.nodes if isinstance(part, Product)}
        kept: list[circuits.Node] = []
        for part in parts:
            if isinstance(part, Product) and part.route is None and part.source not in given and part.outputs in wired:
                is_dense = not part.source.is_sequence or self._is_dense(wired[part.outputs], circuit, stretch)
                if is_dense and part.outputs[0] not in self.producers:
                    part.outputs[0].is_sequence = part.source.is_sequence
                    prelude.append(Call(part.outputs, _float_linear, (part.source, part.weight, part.bias)))
                    continue
            kept.append(part)
        return kept

    def verdicts(self) -> list[Verdict]:
        once = "it is not the same at every step, or runs outside the loop: PyTorch runs it as it stands"
        return [
            Verdict(node, True, self.fragments[node].note)
            if node in self.loops
            else Verdict(node, False, self.reasons.get(node) or once, self.faults.get(node))
            for node in self.graph.nodes
        ]


def _only_carries_state(group: list[Node]) -> bool:
    node, *others = group
    return not others and isinstance(node, NeuronStep) and node.carries_own_state and isinstance(node.x, Value)


def _float_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.float(), weight, bias)


def _owners(tensor: Tensor, steps: Iterable[NeuronStep]) -> list[tuple[Any, str]]:
    neurons = {step.dynamics.neuron for step in steps}
    tables = (nn.Module.named_parameters, nn.Module.named_buffers)
    named = [(neuron, pair) for neuron in neurons for table in tables for pair in table(neuron, remove_duplicate=False)]
    return [(neuron, name) for neuron, (name, own) in named if own is tensor]
