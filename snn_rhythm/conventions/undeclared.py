"""Catches state that a neuron changes without its adapter knowing, and that the gate would therefore not hold."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from snn_rhythm.adapter import Gated, bare_class_of
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.support import private
from snn_rhythm.support.snapshot import Snapshot


def is_for_python_alone(neuron: Gated) -> bool:
    """Returns whether `torch.compile` is reading a step that must be watched, which it could not follow."""
    return private.is_tracing_python() and not neuron.adapter.is_vetted(neuron)


@private.hidden_from_compiler
def call_in_python(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` outside of `torch.compile`."""
    return function(*args, **kwargs)


@contextmanager
def refusing_undeclared_state(neuron: nn.Module, declared: Collection[str]) -> Iterator[None]:
    """Raises if the enclosed step changes an attribute of `neuron` or its submodules that is not in `declared`."""
    modules = [(name, part) for name, part in neuron.named_modules() if not isinstance(part, Rhythm)]
    snapshot = Snapshot(modules, ignoring={*declared, "gate_phase"})
    yield
    changed = snapshot.changed()
    if changed:
        raise UnsupportedNeuronError(
            f"a step of {bare_class_of(neuron).__name__} changes {changed}, which its adapter does not know. "
            f"Declare each with @snn_rhythm.register(state={{{changed[0]!r}: 'held'}}), "
            "or with scratch=[...] if the next step does not read it."
        )
