"""Lowers a neuron's step, with its gate, to a `Program`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snn_rhythm.adapter import Gated, Role, State
from snn_rhythm.compiler.ir.arithmetic import Expr, free_variables
from snn_rhythm.compiler.ir.nodes import Dynamics
from snn_rhythm.compiler.ir.program import Program
from snn_rhythm.compiler.ir.schedule import Flag
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.compiler.lowering.pause import after_pause, decay_of
from snn_rhythm.compiler.lowering.trace import SplitStep, Tracer, Visit
from snn_rhythm.conventions.gated_step import gated_step
from snn_rhythm.phase import Phase


@dataclass(frozen=True)
class LoweredNeuron:
    program: Program
    skips_off_steps: bool
    is_deaf: bool
    decays: dict[str, Expr]
    """Of the free-running variables, per off-step, where pauses are skipped."""
    note: str
    """What the kernel computes, for `explain`."""


class TracedNeuron:
    """One step of the bare dynamics, for inputs like `x` and state like `state`.

    For a call that `is_brief`, visiting every step is quicker than catching up on pauses outside the kernel.
    """

    def __init__(self, tracer: Tracer, dynamics: Dynamics, x: Value, state: list[Value], is_brief: bool) -> None:
        self.tracer, self.dynamics, neuron = tracer, dynamics, dynamics.neuron
        self.roles = {name: dynamics.adapter.role(neuron, name) for name in dynamics.variables}
        self.is_gated = isinstance(neuron, Gated) and not neuron.rhythm.is_always_on
        self._is_brief = is_brief
        self._skips_reset = self.is_gated and not neuron.reset_on_wake

        def one_step(value: Value, dtype: torch.dtype) -> Value:
            return Value(value.shape, dtype, value.device, requires_grad=dtype.is_floating_point)

        self.x, self.state = one_step(x, torch.float32), [one_step(value, torch.float32) for value in state]
        self.flags = {flag: one_step(state[0], torch.bool) for flag in (Flag.ON, Flag.MAY_RESET)}
        arguments = [self.x, *self.flags.values(), *self.state]
        self.step: SplitStep = tracer.trace(
            self._bare, arguments, arguments, state[0].shape, is_brief and Role.FREE not in self.roles.values()
        )

    def _bare(self, x: Tensor, on: Tensor, may_reset: Tensor, *values: Tensor) -> list[Tensor]:
        layer, phase = self.dynamics, Phase(on, may_reset if self._skips_reset else None, was_on=may_reset)
        old = dict(zip(layer.variables, values, strict=True))
        output, new = layer.adapter.step(layer.neuron, x, old, phase if self.is_gated else None)
        return [output, *(new[name] for name in layer.variables)]

    def is_silent(self, result: str | None) -> bool:
        """Whether a result of the step is zero while the neuron is off."""
        result = result or self.dynamics.adapter.output_variable(self.dynamics.neuron)
        return result is None or self.roles[result] is Role.SPIKE

    def lower(self, drives: list[Value], outputs: list[str | None], keeps_state: bool) -> LoweredNeuron:
        """A program that gives `outputs`. Unless it `keeps_state`, the state is among its `drives` and `outputs`."""
        if not self.is_gated:
            program = self._program(drives, outputs, keeps_state)
            return LoweredNeuron(program, False, False, {}, "always on, so every step is computed")
        decays = self._free_decays(drives) if keeps_state else "its state is edited between steps"
        if isinstance(decays, str):
            obstacle = decays
        elif not all(map(self.is_silent, outputs)):
            obstacle = "its output is not zero while it is off"
        elif decays and self.dynamics.neuron.rhythm.wrap:
            obstacle = "its pauses differ in length"
        elif self._is_brief and set(self.roles.values()) != {Role.HELD}:
            obstacle = "the call is too short for a pause to be worth skipping"
        else:
            program = self._program(drives, outputs, keeps_state, catching_up=list(decays))
            return LoweredNeuron(program, True, True, decays, "computes only the neurons that are on")
        program = self._program(drives, outputs, keeps_state, holding=True)
        return LoweredNeuron(program, False, not isinstance(decays, str), {}, f"visits every step, because {obstacle}")

    def _visit(self, drives: list[Value], keeps_state: bool) -> tuple[Visit, dict[Flag, Tensor]]:
        visit = Visit(self.tracer, self.step, drives, self.state if keeps_state else [])
        flags = {flag: visit.lowering.input(f"flag{flag.value}", torch.bool) for flag in Flag}
        visit.env |= {value: flags[flag] for flag, value in self.flags.items()}
        return visit, flags

    def _run(self, visit: Visit, state: State) -> tuple[Tensor, State]:
        output, *new = self.step.run(visit.env | dict(zip(self.state, state.values(), strict=True)))
        return output, dict(zip(self.roles, new, strict=True))

    def _program(
        self,
        drives: list[Value],
        outputs: list[str | None],
        keeps_state: bool,
        catching_up: list[str] | None = None,
        holding: bool = False,
    ) -> Program:
        """Return the program of one visit.

        Args:
            catching_up: The free-running variables. Given them, the kernel skips off-steps, and a visit first catches
                up on the pause before it. Neither `gated_step` nor the adapter's `hold` then runs.
            holding: The kernel visits off-steps too, and so the visit includes the gate.
        """
        visit, flags = self._visit(drives, keeps_state)
        with visit.lowering_arithmetic():
            old = {name: visit.env[value] for name, value in zip(self.roles, self.state, strict=True)}
            if catching_up is not None:
                factors = {name: self._pause_factors(visit, flags[Flag.FIRST]) for name in catching_up}
                old = after_pause(
                    lambda state: self._run(visit, state)[1], old, self.roles, flags[Flag.AFTER_PAUSE], factors
                )
            output, new = self._run(visit, old)
            if holding:
                twin = getattr(self.dynamics.adapter, "twin", lambda neuron: neuron)(self.dynamics.neuron)
                output, new = gated_step(twin, output, old, 0, Phase(flags[Flag.ON], None), output, new)
            results = [output if name is None else new[name] for name in outputs]
            spikes = tuple(at for at, name in enumerate(outputs) if self.is_silent(name))
            recomputed = () if holding else spikes
            variables = tuple(self.roles) * keeps_state
            return visit.program(results, [*new.values()] * keeps_state, recomputed=recomputed, variables=variables)

    def _pause_factors(self, visit: Visit, is_first: Tensor) -> tuple[Tensor, Tensor]:
        """Four more parameters: `geometric` for the pause before a neuron's first visit, and for later ones."""
        learned = any(param.requires_grad for param in self.step.params)
        first_power, first_total, power, total = (visit.add_param(learned) for _ in range(4))
        return torch.where(is_first, first_power, power), torch.where(is_first, first_total, total)

    def _free_decays(self, drives: list[Value]) -> dict[str, Expr] | str:
        """The decay of each free-running variable, or why a pause has no closed form."""
        free = [name for name, role in self.roles.items() if role is Role.FREE]
        if not free:
            return {}
        visit = self._visit(drives, keeps_state=True)[0]
        with visit.lowering_arithmetic():
            new = self._run(visit, dict(zip(self.roles, visit.state, strict=True)))[1]
        inputs = {name: f"state{index}" for index, name in enumerate(self.roles)}
        settled = {inputs[name] for name in inputs if name not in free}
        decays = {}
        for name in free:
            expr = visit.lowering.expr_of(new[name])
            if any(not other.startswith("param") for other in free_variables([expr]) - settled - {inputs[name]}):
                return f"{name} goes on taking input while it is off"
            decay = decay_of(expr, inputs[name])
            if decay is None:
                return f"{name} does not decay linearly"
            decays[name] = decay
        return decays
