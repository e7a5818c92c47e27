"""Catches state that a neuron changes without its adapter knowing, and that the gate would therefore not hold."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from snn_rhythm.adapter import bare_class_of
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.support import private


@contextmanager
def refusing_undeclared_state(neuron: nn.Module, declared: Collection[str]) -> Iterator[None]:
    """Raise if the enclosed step changes an attribute of `neuron` or its submodules that is not in `declared`."""
    before = _attributes(neuron)
    marks = {name: private.mark_of(value) for name, value in before.items()}
    yield
    changed = [
        name
        for name, value in _attributes(neuron).items()
        if name not in declared and private.mark_of(value) != marks.get(name)
    ]
    if changed:
        raise UnsupportedNeuronError(
            f"a step of {bare_class_of(neuron).__name__} changes {changed}, which its adapter does not know. "
            f"Declare each with @snn_rhythm.register(state={{{changed[0]!r}: 'held'}}), "
            "or with scratch=[...] if the next step does not read it."
        )


def _attributes(neuron: nn.Module) -> dict[str, Any]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in neuron.named_modules()
        for name, value in (vars(module) | private.buffers_of(module)).items()
        if name not in private.MODULE_INTERNALS
    }
