"""Decides which calls of a graph share a kernel, and in what order everything runs."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from snn_rhythm import clock
from snn_rhythm.adapter import Gated
from snn_rhythm.compiler.backends.protocol import Backend, backend_for
from snn_rhythm.compiler.ir.circuit import Circuit, Convolution, Node, Product, assemble, outputs_of
from snn_rhythm.compiler.ir.graph import (
    Before,
    Call,
    Env,
    Graph,
    Value,
    feeds_back,
    inputs_of,
    needed_for,
    ordered_groups,
    producers_of,
)
from snn_rhythm.compiler.ir.masks import Stretch
from snn_rhythm.compiler.ir.primitives import NeuronStep
from snn_rhythm.compiler.ir.schedule import Windows
from snn_rhythm.compiler.lowering.fragments import Fragment, lower_call, lower_pooling_over_time
from snn_rhythm.compiler.lowering.neuron_fragments import carries_own_state, lower_neuron
from snn_rhythm.compiler.lowering.trace import Tracer
from snn_rhythm.compiler.planning.constants import with_constants
from snn_rhythm.compiler.planning.readouts import with_readouts_after_pooling
from snn_rhythm.compiler.planning.segment import Segment
from snn_rhythm.compiler.planning.unfused import Folded, Stepwise, can_fold
from snn_rhythm.compiler.planning.verify import verify
from snn_rhythm.errors import NotFusableError
from snn_rhythm.sequence.reduction import over_time
from snn_rhythm.support import private

_STEPS_FOR_DUTY = 64
_SMALL_PRODUCT = 1e6
"""Multiply-adds. In a brief call, leaving the kernel for fewer costs more than they do."""


class Stage(Protocol):
    def run(self, env: Env) -> None: ...


@dataclass(frozen=True)
class Verdict:
    call: Call
    is_fused: bool
    reason: str


def plan_stages(graph: Graph, tracer: Tracer, is_brief: bool) -> tuple[list[Stage], list[Verdict]]:
    """What to run, in order; and what became of each call. A call that `is_brief` has only a few steps."""
    planner = _Planner(graph._replace(calls=with_readouts_after_pooling(graph)), tracer, is_brief)
    return with_constants(planner.stages()), planner.verdicts()


class _Planner:
    def __init__(self, graph: Graph, tracer: Tracer, is_brief: bool) -> None:
        self.graph, self.tracer, self.is_brief = graph, tracer, is_brief
        self.groups, self.producers = ordered_groups(graph.calls), producers_of(graph.calls)
        self.readers: dict[Value, list[Call]] = defaultdict(list)
        for call in (*graph.calls, *graph.last):
            for value in call.inputs:
                self.readers[value].append(call)
        self.fragments: dict[Call, Fragment] = {}
        self.reasons: dict[Call, str] = {}
        self.loops: dict[Call, tuple[Any, int, torch.device]] = {}
        """The steps, batch and device of each call that has a fragment."""
        for group in self.groups:
            self._lower(group)
        self._leave_dense_products()

    def _lower(self, group: list[Call]) -> None:
        try:
            if group[0].steps is not None or self._is_pooling(group[0]):
                loops = {call: self._loop_of(call) for call in group}
                backend = backend_for(loops[group[0]][2])
                has_delays = any(isinstance(operand, Before) for call in group for operand in call.operands)
                needs_delays = has_delays and not _only_carries_state(group)
                if len(set(loops.values())) > 1 or (needs_delays and not backend.HAS_DELAYS):
                    raise NotFusableError("these kernels cannot take what feeds back to it from the step before")
                self.fragments |= {call: self._fragment(call, backend, len(group) > 1) for call in group}
                self.loops |= loops
        except Exception as error:
            self.reasons |= dict.fromkeys(group, _reason(error, group[0].results[0].device, is_expected=True))

    def _is_pooling(self, call: Call) -> bool:
        return call.func is over_time and self.producers.get(call.args[0]) in self.fragments

    def _loop_of(self, call: Call) -> tuple[Any, int, torch.device]:
        if call.func is over_time:
            return self.loops[self.producers[call.args[0]]]
        if call.kwargs.get("training") and clock.name_of(getattr(call.func, "func", call.func)) == "batch_norm":
            raise NotFusableError("in training, a BatchNorm couples the samples of a batch at every step")
        allowed = (torch.float32, torch.bool, *((torch.float16, torch.bfloat16) if private.autocast_state() else ()))
        for value in call.results:
            if value.dtype not in allowed:
                raise NotFusableError(f"the kernels compute in float32, and it computes in {value.dtype}")
            if len(value.shape) < 2 or 0 in value.shape:
                raise NotFusableError("its result is not [batch, features...]")
        return call.steps, call.results[0].shape[0], call.results[0].device

    def _fragment(self, call: Call, backend: Backend, is_in_cycle: bool) -> Fragment:
        try:
            if self._is_final_state(call):
                return Fragment(note="the kernel's last state")
            if call.func is over_time:
                return lower_pooling_over_time(self.tracer, call, self.loops[self.producers[call.args[0]]][0])
            if not isinstance(call.func, NeuronStep):
                return lower_call(self.tracer, call)
            if not call.records_gradient and torch.is_grad_enabled():
                raise NotFusableError("it runs under no_grad")
            readers = {value: self.readers[value] for value in call.results}
            finals = {
                value: each.results[0] for value in readers for each in readers[value] if self._is_final_state(each)
            }
            own = [call] if carries_own_state(call) else []
            wanted = {
                v for v in readers if any(each not in own and not self._is_final_state(each) for each in readers[v])
            }
            wanted |= {call.args[0].sequence} if isinstance(call.args[0], Before) else set()
            return lower_neuron(self.tracer, backend, call, wanted, finals, self.is_brief)
        except NotFusableError as error:
            if is_in_cycle and not isinstance(call.func, NeuronStep):
                where = f" at {call.place.line}" if call.place.line else ""
                raise NotFusableError(f"it feeds back through {call.name}{where}, where {error}") from error
            raise

    def _is_final_state(self, call: Call) -> bool:
        source = self.producers.get(call.args[0]) if call.func is over_time and call.args[1] == "last" else None
        if source is None or not isinstance(source.func, NeuronStep) or not carries_own_state(source):
            return False
        return source.func.results[source.results.index(call.args[0])] is not None

    def _leave_dense_products(self) -> None:
        """Products and convolutions go back to PyTorch where it is the quicker, unless they feed back."""
        alone = {group[0] for group in self.groups if not feeds_back(group)}
        for calls in self._kernels().values():
            circuit, stretch = self._circuit(calls, self._nodes(calls)), Stretch(0, _STEPS_FOR_DUTY)
            for call in (call for call in calls if call in alone and not isinstance(call.func, NeuronStep)):
                own = {wire for node in self.fragments[call].nodes for wire in outputs_of(node)}
                if any(self._is_dense(node, circuit, stretch) for node in circuit.nodes if own & {*outputs_of(node)}):
                    del self.fragments[call]
                    self.reasons[call] = "at this size and duty its dense product is the quicker"
        self._drop_loose_ends()

    def _is_dense(self, node: Node, circuit: Circuit, stretch: Stretch) -> bool:
        if not isinstance(node, Product | Convolution) or len(outputs_of(node)) > 1:
            return False
        senders, receivers = (float(stretch(circuit.masks[side]).mean()) for side in (node.source, node))
        if (
            self.is_brief
            and isinstance(node, Product)
            and circuit.batch * math.prod(node.weight.shape) < _SMALL_PRODUCT
        ):
            return False
        return backend_for(node.weight.device).prefers_pytorch(node, senders, receivers, circuit.batch)

    def _drop_loose_ends(self) -> None:
        """What shares its kernel with no neuron and no feedback is as well off in PyTorch."""
        import networkx

        anchors = {call for group in self.groups if feeds_back(group) for call in group}
        while True:
            loose = []
            for calls in self._kernels().values():
                joined = networkx.Graph()
                joined.add_nodes_from(calls)
                joined.add_edges_from(
                    (call, self.producers[v]) for call in calls for v in call.inputs if self.producers.get(v) in joined
                )
                parts = networkx.connected_components(joined)
                loose += [
                    call
                    for part in parts
                    if anchors.isdisjoint(part) and not any(isinstance(c.func, NeuronStep) for c in part)
                    for call in part
                ]
                loose += [
                    call for call in calls if call.func is over_time and self.producers[call.args[0]] not in joined
                ]
            if not loose:
                return
            for call in loose:
                self.fragments.pop(call, None)

    def _levels(self) -> dict[Call, int]:
        """Kernels have odd levels, and all else even ones. Nothing reads from a higher level."""
        levels: dict[Call, int] = {}
        for group in self.groups:
            is_fused = group[0] in self.fragments
            level = int(is_fused)
            for value in inputs_of(group):
                if (source := self.producers.get(value)) in levels:
                    is_apart = not value.is_sequence or self.loops.get(source) != self.loops.get(group[0])
                    gap = 1 if is_fused != (source in self.fragments) else 2 * (is_fused and is_apart)
                    level = max(level, levels[source] + gap)
            if is_fused and group[0].func is over_time and self.producers[group[0].args[0]] in self.fragments:
                level = max(level, levels[self.producers[group[0].args[0]]])
            levels |= dict.fromkeys(group, level)
        return levels

    def _kernels(self) -> dict[tuple[Any, ...], list[Call]]:
        levels, kernels = self._levels(), defaultdict(list)
        for call in (call for group in self.groups for call in group if call in self.fragments):
            kernels[levels[call], self.loops[call]].append(call)
        return kernels

    def _nodes(self, calls: list[Call]) -> list[Node]:
        return [node for call in calls for node in self.fragments[call].nodes]

    def _leaving(self, calls: list[Call]) -> list[Value]:
        inside = set(calls)
        return [value for call in calls for value in call.results if not inside.issuperset(self.readers[value])]

    def _circuit(self, calls: list[Call], nodes: list[Node]) -> Circuit:
        return assemble(nodes, [value for value in self._leaving(calls) if value.is_sequence], self.loops[calls[0]][1])

    def stages(self) -> list[Stage]:
        levels, kernels = self._levels(), self._kernels()
        by_level: dict[int, list[Stage]] = defaultdict(list)
        for (level, _), calls in kernels.items():
            try:
                by_level[level].append(self._verified_segment(calls))
            except NotFusableError as error:
                for call in calls:
                    del self.fragments[call]
                    self.reasons[call] = str(error)
        for group in self.groups:
            if group[0] not in self.fragments:
                by_level[levels[group[0]]].append(self._unfused(group))
        edits = needed_for(inputs_of(self.graph.first), self.graph.calls)
        middle = [stage for level in sorted(by_level) for stage in by_level[level]]
        return [*edits, *self.graph.first, *middle, *self.graph.last]

    def _unfused(self, group: list[Call]) -> Stage:
        if group[0].steps is None:
            return group[0]
        is_folded = not feeds_back(group) and can_fold(group[0])
        manner = "PyTorch runs it on all steps at once" if is_folded else "PyTorch runs it step by step"
        for call in group:
            self.reasons[call] = f"{self.reasons[call]}: {manner}" if call in self.reasons else manner
        return Folded(group[0]) if is_folded else self._stepwise(group)

    def _stepwise(self, calls: list[Call]) -> Stepwise:
        def needs_all(reader: Call) -> bool:
            return reader not in calls and not (reader.func is over_time and reader.args[1] == "last")

        return Stepwise(
            calls, {value for call in calls for value in call.results if any(map(needs_all, self.readers[value]))}
        )

    def _verified_segment(self, calls: list[Call]) -> Segment:
        device = self.loops[calls[0]][2]
        try:
            segment = self._segment(calls, backend_for(device))
            verify(segment, self._known(segment), with_gradients=torch.is_grad_enabled())
        except Exception as error:
            raise NotFusableError(_reason(error, device, is_expected=device.type == "cpu")) from error
        return segment

    def _known(self, segment: Segment) -> Env:
        """The inputs that follow from the model's own tensors, with no neuron and no chance in it."""
        env, wanted = dict(self.tracer.sources.objects), [value for value in segment.inputs if not value.is_sequence]
        with torch.no_grad():
            for call in needed_for(wanted, self.graph.calls):
                is_settled = call.steps is None and not call.is_random and not isinstance(call.func, NeuronStep)
                if is_settled and all(value in env for value in call.inputs):
                    call.run(env)
        return env

    def _segment(self, calls: list[Call], backend: Backend) -> Segment:
        fragments = [self.fragments[call] for call in calls]
        prelude = [call for fragment in fragments for call in fragment.prelude]
        nodes = self._without_dense_inputs(calls, prelude)
        circuit, postlude = self._circuit(calls, nodes), [call for fragment in fragments for call in fragment.postlude]
        prelude = needed_for([*circuit.tensors, *inputs_of(postlude)], prelude)
        made = producers_of([*calls, *prelude])
        inputs = [value for value in dict.fromkeys(inputs_of(calls)) if value not in made]
        neurons = [call for call in calls if isinstance(call.func, NeuronStep)]
        objects = self.tracer.sources.objects
        read = [value for value in (*inputs_of(prelude), *circuit.tensors) if value in objects]
        owned = {value: _owners(objects[value], neurons) for value in read}
        owned = {value: owners for value, owners in owned.items() if owners or value not in inputs}
        outputs = self._leaving(calls)
        timed = [call for call in neurons if isinstance(call.func.neuron, Gated)]
        clocks = {call.args[1:3] for call in timed if not call.func.neuron.rhythm.is_always_on}
        is_float32 = all(value.dtype is torch.float32 for value in (*circuit.tensors, *outputs))
        return Segment(
            loop=self._stepwise([call for call in calls if call.steps is not None]),
            reductions=[call for call in calls if call.steps is None],
            inputs=[value for value in inputs if value not in owned],
            owned=owned,
            outputs=outputs,
            clocks=list(clocks),
            prelude=prelude,
            pauses={value: cell for fragment in fragments for value, cell in fragment.pauses.items()},
            circuit=circuit,
            kernel=backend.make_kernel(circuit),
            windows=Windows([*{*circuit.masks.values()}], circuit.timings, backend.NEEDS_EXACT_WINDOWS),
            postlude=postlude,
            is_float32=is_float32 and not private.autocast_state(),
        )

    def _without_dense_inputs(self, calls: list[Call], prelude: list[Call]) -> list[Node]:
        """The nodes, but for neurons' own products of an outside input that PyTorch takes in the `prelude`."""
        nodes, stretch = self._nodes(calls), Stretch(0, _STEPS_FOR_DUTY)
        circuit, given = self._circuit(calls, nodes), {wire for node in nodes for wire in outputs_of(node)}
        wired = {node.outputs: node for node in circuit.nodes if isinstance(node, Product)}
        kept: list[Node] = []
        for node in nodes:
            if isinstance(node, Product) and node.route is None and node.source not in given and node.outputs in wired:
                is_dense = not node.source.is_sequence or self._is_dense(wired[node.outputs], circuit, stretch)
                if is_dense and node.outputs[0] not in self.producers:
                    node.outputs[0].is_sequence = node.source.is_sequence
                    prelude.append(Call(_float_linear, (node.source, node.weight, node.bias), node.outputs))
                    continue
            kept.append(node)
        return kept

    def verdicts(self) -> list[Verdict]:
        once = "it is not the same at every step, or runs outside the loop: PyTorch runs it as it stands"
        return [
            Verdict(
                call,
                call in self.fragments,
                self.fragments[call].note if call in self.fragments else self.reasons.get(call, once),
            )
            for call in self.graph.calls
        ]


def _reason(error: Exception, device: torch.device, is_expected: bool) -> str:
    """For a fallback. It comes with a warning, unless it is a refusal that `is_expected`."""
    reason = str(error) if isinstance(error, NotFusableError) else f"making its kernel failed with {error!r}"
    if not (is_expected and isinstance(error, NotFusableError)):
        warnings.warn(f"snn_rhythm runs some layers as a plain loop on {device}: {reason}", RuntimeWarning, 1)
    return reason


def _only_carries_state(group: list[Call]) -> bool:
    call, *others = group
    is_lone_neuron = not others and isinstance(call.func, NeuronStep)
    return is_lone_neuron and carries_own_state(call) and isinstance(call.args[0], Value)


def _float_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.float(), weight, bias)


def _owners(tensor: Tensor, neurons: Iterable[Call]) -> list[tuple[Any, str]]:
    modules = {call.func.neuron for call in neurons}
    tables = (nn.Module.named_parameters, nn.Module.named_buffers)
    named = [(module, pair) for module in modules for table in tables for pair in table(module, remove_duplicate=False)]
    return [(module, name) for module, (name, own) in named if own is tensor]
