"""Records a gated step and its gradient as a `Program`."""

import enum
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.adapter import Phase, Role, State
from snn_rhythm.engines.schedule import Flag
from snn_rhythm.engines.tracing.graph import Node, inputs_of
from snn_rhythm.engines.tracing.pause import after_pause, decay_of, evaluate
from snn_rhythm.engines.tracing.probe import Probe, StandIns, recording_gradients
from snn_rhythm.engines.tracing.program import Program
from snn_rhythm.engines.tracing.recorder import Recorder
from snn_rhythm.errors import NotFusableError

_CACHE_SIZE = 256


class Gating(enum.Enum):
    NONE = enum.auto()
    PERIODIC = enum.auto()
    IRREGULAR = enum.auto()
    """A neuron's pauses differ in length."""


@dataclass(frozen=True)
class Trace:
    program: Program
    skips_off_steps: bool
    silent_when_off: bool
    free_decays: dict[str, Node]
    note: str
    """What the kernel computes, for `explain`."""

    def decays(self, params: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each free-running variable's decay per off-step, from the kernel's parameters, each [size]."""
        return {name: torch.as_tensor(evaluate(node, params)) for name, node in self.free_decays.items()}


_cache: dict[tuple[Any, ...], Trace | str] = {}
_lock = threading.Lock()


def trace(probe: Probe, gating: Gating) -> Trace:
    """The trace of a probed step, recorded only if no step with the same signature has been."""
    key = probe.signature, probe.skips_reset, probe.shape, probe.input_shape, gating
    with _lock:
        result = _cache.pop(key, None)
        if result is None:
            try:
                with recording_gradients():
                    result = _record(probe, gating)
            except NotFusableError as error:
                result = str(error)
        _cache[key] = result
        if len(_cache) > _CACHE_SIZE:
            del _cache[next(iter(_cache))]
    if isinstance(result, str):
        raise NotFusableError(result)
    return result


def _record(probe: Probe, gating: Gating) -> Trace:
    bare = _Visit(probe)
    with bare.recorder:
        output, new = bare.step(bare.state)
        selected = output if probe.stage.variable is None else new[probe.stage.variable]
        silent = all(probe.roles[name] is Role.SPIKE for name, value in new.items() if value is selected)
    decays = _free_decays(probe, {name: bare.recorder.node(value) for name, value in new.items()})

    if gating is Gating.NONE:
        return Trace(_Visit(probe).program(hold=False), False, silent, {}, "always on, so every step is computed")
    if not silent:
        obstacle = "its output is not zero while it is off"
    elif isinstance(decays, str):
        obstacle = decays
    elif decays and gating is Gating.IRREGULAR:
        obstacle = "its pauses differ in length"
    else:
        program = _Visit(probe).program(hold=False, pauses=True, free=list(decays))
        return Trace(program, True, True, decays, "computes only the neurons that are on")
    return Trace(_Visit(probe).program(hold=True), False, silent, {}, f"visits every step, because {obstacle}")


def _free_decays(probe: Probe, new: dict[str, Node]) -> dict[str, Node] | str:
    """The decay of each free-running variable, or why a pause has no closed form."""
    inputs = {name: f"state{index}" for index, name in enumerate(probe.roles)}
    free = [name for name, role in probe.roles.items() if role is Role.FREE]
    settled = {inputs[name] for name in inputs if name not in free}
    decays = {}
    for name in free:
        others = inputs_of([new[name]]) - settled - {inputs[name]}
        if any(not other.startswith("param") for other in others):
            return f"{name} goes on taking input while it is off"
        decay = decay_of(new[name], inputs[name])
        if decay is None:
            return f"{name} does not decay linearly"
        decays[name] = decay
    return decays


class _Visit:
    """The inputs of one visit, as tensors that a recorder follows."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.recorder = recorder = Recorder(probe.shape, probe.device)

        def differentiable(kind: str, indices: range) -> list[Tensor]:
            return [recorder.input(f"{kind}{index}", requires_grad=True) for index in indices]

        self.drives = differentiable("drive", range(len(probe.projections) or 1))
        self.feedbacks = differentiable("feedback", range(len(probe.feedbacks)))
        self.state = dict(zip(probe.roles, differentiable("state", range(len(probe.roles))), strict=True))
        self.params = [recorder.input(f"param{i}", requires_grad=p.requires_grad) for i, p in enumerate(probe.params)]
        self.flags = {flag: recorder.input(f"flag{flag.value}", torch.bool) for flag in Flag}
        if probe.input_shape != probe.shape:
            self.x = self.drives[0].new_ones(probe.input_shape).requires_grad_()
        else:
            self.x = recorder.input("x", requires_grad=True) if probe.projections else self.drives[0]

    def step(self, state: State) -> tuple[Tensor, State]:
        phase = Phase(self.flags[Flag.ON], self.flags[Flag.MAY_RESET])
        stand_ins = StandIns(self.params, self.drives, self.feedbacks)
        # A clone, because the step may change its input in place and may run more than once.
        return self.probe.step(self.x.clone(), state, phase, stand_ins)[1:]

    def program(self, hold: bool, pauses: bool = False, free: Sequence[str] = ()) -> Program:
        """Record a step that first catches up on `pauses`, or that applies the gate itself (`hold`)."""
        probe, recorder = self.probe, self.recorder
        with recorder:
            state = self.state
            if pauses:
                factors = {name: self._pause_factors() for name in free}
                paused = self.flags[Flag.AFTER_PAUSE]
                state = after_pause(lambda state: self.step(state)[1], state, probe.roles, paused, factors)
            output, new = self.step(state)
            if hold:
                output, new = probe.adapter.hold(probe.stage.layer, self.flags[Flag.ON], state, output, new)
            output = output if probe.stage.variable is None else new[probe.stage.variable]
            output_node, state_nodes = recorder.node(output), [*map(recorder.node, new.values())]
            learned = [index for index, param in enumerate(self.params) if param.requires_grad]
            gradients = self._gradients(
                {"grad_output": [output], "grad_state": list(new.values())},
                [self.drives, self.feedbacks, [*self.state.values()], [self.params[index] for index in learned]],
            )
        if "x" in inputs_of([output_node, *state_nodes]):
            raise NotFusableError("its step uses its input both directly and through weights")
        sources = {list(probe.roles).index(feedback.source) for feedback in probe.feedbacks}
        if len(sources) > 1:
            raise NotFusableError("more than one of its state variables feeds back")
        return Program(output_node, state_nodes, next(iter(sources), None), learned, *gradients)

    def _pause_factors(self) -> tuple[Tensor, Tensor]:
        """Four more parameters: `geometric` for the pause before a neuron's first visit, and for later ones."""
        learned = any(param.requires_grad for param in self.probe.params)
        for _ in range(4):
            self.params.append(self.recorder.input(f"param{len(self.params)}", requires_grad=learned))
        first_power, first_total, power, total = self.params[-4:]
        first = self.flags[Flag.FIRST]
        return torch.where(first, first_power, power), torch.where(first, first_total, total)

    def _gradients(self, results: dict[str, list[Tensor]], groups: list[list[Tensor]]) -> list[list[Node]]:
        seeds = [
            (result, self.recorder.input(f"{kind}{index}"))
            for kind, tensors in results.items()
            for index, result in enumerate(tensors)
            if result.requires_grad
        ]
        leaves = [leaf for group in groups for leaf in group]
        with torch.autograd.set_detect_anomaly(False):
            found = torch.autograd.grad([y for y, _ in seeds], leaves, [g for _, g in seeds], allow_unused=True)
        nodes = iter(map(self.recorder.node, found))
        return [[next(nodes) for _ in group] for group in groups]
