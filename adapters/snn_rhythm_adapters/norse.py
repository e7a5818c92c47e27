"""Norse's cells and sequence modules. Classes are registered by name, so Norse need not be installed."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Stepper, bare_class_of
from snn_rhythm.conventions import TupleAdapter, TupleGate
from snn_rhythm.conventions.tuples import flatten
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import refuse, register_adapter
from snn_rhythm.support.private import tree_map
from snn_rhythm_adapters.nir import guard_nir_export


class NorseCellAdapter(TupleAdapter):
    """For `SNNCell`, `SNNRecurrentCell` and their subclasses."""

    def initial_tuple(self, neuron: Any, x: Tensor) -> Any:
        return neuron.state_fallback(x)

    def is_vetted(self, neuron: nn.Module) -> bool:
        cls = bare_class_of(neuron)
        step = vars(neuron).get("activation", cls)  # The user may have given it one of their own.
        return _are_norses(cls.__module__, getattr(getattr(step, "func", step), "__module__", "torch"))

    def output_variable(self, neuron: nn.Module) -> str | None:
        is_integrator = "leaky_integrator" in bare_class_of(neuron).__module__ and self.is_vetted(neuron)
        return "v" if is_integrator else super().output_variable(neuron)

    def state_shape(self, neuron: Any, x: Tensor) -> tuple[int, ...]:
        return (*x.shape[:-1], int(getattr(neuron, "hidden_size", x.shape[-1])))


@functools.cache
def _are_norses(class_module: str, step_module: str) -> bool:
    return class_module.startswith("norse.") and step_module.startswith(("norse.", "torch"))


class _CobaAdapter(NorseCellAdapter):
    def initial_tuple(self, neuron: Any, x: Tensor) -> Any:
        from norse.torch.functional.coba_lif import CobaLIFState

        return CobaLIFState(*(x.new_zeros(self.state_shape(neuron, x)) for _ in CobaLIFState._fields))


class _LinearIntegratorAdapter(NorseCellAdapter):
    def initial_tuple(self, neuron: Any, x: Tensor) -> Any:
        from norse.torch.functional.leaky_integrator import LIState

        return LIState(v=neuron.p.v_leak.detach(), i=x.new_zeros(self.state_shape(neuron, x)))


class NorseSequenceGate(TupleGate):
    """Gates a module that takes whole sequences."""

    def forward(self, input_tensor: Tensor, state: Any = None, t: int | Tensor | None = None) -> tuple[Tensor, Any]:
        """[T, B, ...] in and out. `t` overrides the number of the first step."""
        step = None if state is None else clock.step_of(flatten(state).values())
        if step is not None and step.ndim:
            raise ValueError("this state has a time axis, as record_states=True gives it; pass only its last step")
        outputs, states = [], []
        for index, x in enumerate(input_tensor):
            output, state = self.advance(x, state, t if index == 0 else None)
            outputs.append(output)
            if self.record_states:
                states.append(state)
        return torch.stack(outputs), tree_map(_recorded, *states) if states else state


def _recorded(*steps: Tensor) -> Tensor:
    """[T, B, ...], each row of which keeps its step."""
    clocks = [clock.step_of([value]) for value in steps]
    return torch.stack(steps) if clocks[0] is None else clock.stamp(torch.stack(steps), torch.stack(clocks))


class NorseSequenceAdapter(NorseCellAdapter):
    """For `SNN`, `SNNRecurrent` and their subclasses, which loop over an `activation`."""

    mixin = NorseSequenceGate

    def check(self, neuron: nn.Module) -> None:
        if not bare_class_of(neuron).forward.__module__.startswith("norse."):
            raise UnsupportedNeuronError(
                f"{bare_class_of(neuron).__name__} has its own loop over time, which the gate cannot enter. "
                "Write it as a cell, and put that in norse.torch.Lift."
            )

    def initial_tuple(self, neuron: Any, x: Tensor) -> Any:
        return neuron.state_fallback(torch.empty(1, *x.shape, dtype=x.dtype, device=x.device))

    def bare_step(self, neuron: Any, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        self.check(neuron)
        weights = (neuron.input_weights, neuron.recurrent_weights) if hasattr(neuron, "recurrent_weights") else ()
        return neuron.activation(x, state, *weights, neuron.p, neuron.dt)

    def intercept(self, neuron: Any, stepper: Stepper, *args: Any, **kwargs: Any) -> Any:
        def run(input_tensor: Tensor, state: Any = None, t: Any = None) -> tuple[Tensor, Any]:
            outputs = []
            for index, x in enumerate(input_tensor.unbind(0)):
                output, state = self.intercept_step(neuron, stepper, x, state, t if index == 0 else None)
                outputs.append(output)
            return torch.stack(outputs), state

        if neuron.record_states:
            raise UnsupportedNeuronError("record_states=True keeps every state; use a cell and a loop")
        return run(*args, **kwargs)

    def call_module(self, neuron: nn.Module, x: Tensor, state: Any, options: dict[str, Any]) -> tuple[Tensor, Any]:
        output, state = neuron(x[None], state, **options)
        return output[0], tree_map(lambda steps: steps[0], state) if neuron.record_states else state


_ADAPTERS = {
    "snn.SNNCell": NorseCellAdapter(),
    "snn.SNNRecurrentCell": NorseCellAdapter(),
    "snn.SNN": NorseSequenceAdapter(),
    "snn.SNNRecurrent": NorseSequenceAdapter(),
    "coba_lif.CobaLIFCell": _CobaAdapter(),
    "leaky_integrator.LILinearCell": _LinearIntegratorAdapter(),
}

for _name, _adapter in _ADAPTERS.items():
    register_adapter(f"norse.torch.module.{_name}", _adapter)
refuse(
    "norse.torch.module.lif_correlation.LIFCorrelation",
    "its correlation sensors belong to synapses, which have no rhythm. Use LIFRecurrentCell.",
)
guard_nir_export()
