"""Which adapter serves which neuron class."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from typing import Any, TypeVar

from torch import nn

from snn_rhythm.adapter import Adapter, Gated, Role, StatefulLayer
from snn_rhythm.conventions.attributes import AttributeAdapter
from snn_rhythm.errors import UnsupportedNeuronError

ENTRY_POINT_GROUP = "snn_rhythm.adapters"

NeuronClass = TypeVar("NeuronClass", bound=type[nn.Module])

# A string in place of an adapter says why the class is refused.
_entries: dict[type | str, Adapter | str] = {}
_stateful_layers: dict[type | str, StatefulLayer] = {}
_broken_plugins: list[str] = []
_plugins_loaded = False
_plugin_lock = threading.RLock()


def register_adapter(neuron_class: type[nn.Module] | str, adapter: Adapter) -> None:
    """Serve a class and its subclasses with `adapter`.

    A dotted name, `"module.QualifiedName"`, registers a class without importing its library.
    """
    _add(neuron_class, adapter)


def refuse(neuron_class: type[nn.Module] | str, reason: str) -> None:
    """Mark a class as one that cannot be stepped through time. `reason` should name an alternative."""
    _add(neuron_class, reason)


def register_stateful(layer_class: type[nn.Module] | str, description: StatefulLayer) -> None:
    """Let `reset` and `Sequential` know a host's class of layers that keep state between calls, neurons or not."""
    _stateful_layers[layer_class] = description


def register(
    *,
    state: Mapping[str, Role | str],
    initial: Mapping[str, float] | None = None,
    scratch: Iterable[str] = (),
) -> Callable[[NeuronClass], NeuronClass]:
    """A class decorator for your own neuron, whose `forward` makes one step and returns its output first.

    Args:
        state: The role of each state variable: "held", "free" or "spike". A variable is an attribute of the
            module, or an argument of `forward` that is returned after the output, in the same order. Or
            `forward(x, state)` takes them all as one tuple, in the order given here, and returns `(output, state)`.
        initial: Starting values other than zero.
        scratch: Attributes that a step writes but the next step does not read.
    """

    def decorate(neuron_class: NeuronClass) -> NeuronClass:
        inherited = _find(neuron_class.__mro__[1:])
        # A subclass of a host's neuron keeps that host's way of resetting.
        base = inherited if isinstance(inherited, AttributeAdapter) else AttributeAdapter({})
        register_adapter(neuron_class, base.extended(state, initial or {}, scratch))
        return neuron_class

    return decorate


def is_neuron(module: nn.Module) -> bool:
    """Say whether the registry knows the module's class, be it supported or refused."""
    return _find(type(module).__mro__) is not None


def adapter_for(neuron: nn.Module) -> Adapter:
    """Return the adapter of the nearest registered class among the neuron's bases."""
    if isinstance(neuron, Gated):
        return neuron.adapter
    entry = _find(type(neuron).__mro__)
    name = type(neuron).__name__
    if entry is None:
        broken = "".join(f" {problem}." for problem in _broken_plugins)
        raise UnsupportedNeuronError(
            f"{name} is not a known neuron class. Declare its state with @snn_rhythm.register(state=...), "
            f"or use gate_model for a model that contains neurons.{broken}"
        )
    if isinstance(entry, str):
        raise UnsupportedNeuronError(f"{name} cannot be run step by step: {entry}")
    return entry


def named_neurons(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every neuron layer in `model`, at any depth, once."""
    return ((name, module) for name, module in model.named_modules(prefix=prefix) if is_neuron(module))


def supported_neurons(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the same, without those that are refused."""
    return (pair for pair in model.named_modules() if isinstance(_find(type(pair[1]).__mro__), Adapter))


def adapters_in(model: nn.Module) -> list[Adapter]:
    return [adapter_for(neuron) for _, neuron in supported_neurons(model)]


def stateful_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, StatefulLayer]]:
    """Yield each layer in `model` that its host says is stateful, with its name and its description."""
    for name, module in model.named_modules(prefix=prefix):
        if (description := _find(type(module).__mro__, _stateful_layers)) is not None:
            yield name, module, description


def reset_state(model: nn.Module) -> None:
    """Clear what the neurons and the other stateful layers in `model` remember, and rewind the clocks."""
    for _, layer, description in stateful_layers(model):
        description.reset(layer)
    for _, neuron in supported_neurons(model):  # The others take whole sequences, and keep nothing between calls.
        adapter_for(neuron).reset(neuron)


def _add(key: type | str, entry: Adapter | str) -> None:
    if key in _entries:
        raise ValueError(f"{key} is already registered")
    _entries[key] = entry


def _find(classes: Iterable[type], table: Mapping[type | str, Any] = _entries) -> Any:
    load_plugins()
    for cls in classes:
        for key in (cls, f"{cls.__module__}.{cls.__qualname__}"):
            if key in table:
                return table[key]
    return None


def load_plugins() -> None:
    """Import every installed adapter, once."""
    global _plugins_loaded
    with _plugin_lock:
        if _plugins_loaded:
            return
        _plugins_loaded = True
        # The bundled adapters go first, since a plugin may extend a host's neuron.
        plugins = metadata.entry_points(group=ENTRY_POINT_GROUP)
        for plugin in sorted(plugins, key=lambda plugin: not plugin.value.startswith("snn_rhythm_adapters.")):
            try:
                plugin.load()
            except Exception as error:
                problem = f"The adapter plugin {plugin.name!r} ({plugin.value}) failed to load: {error!r}"
                _broken_plugins.append(problem)
                warnings.warn(problem, RuntimeWarning, stacklevel=2)
