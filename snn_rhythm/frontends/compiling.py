"""`compile`, for models that hold their own loop over time."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.runtime.driver import Driver, Engine, checked_engine
from snn_rhythm.compiler.runtime.explain import Explanation, LayerPlan
from snn_rhythm.compiler.runtime.loops import LoopPlan, LoopRequest
from snn_rhythm.frontends.sequential import Sequential
from snn_rhythm.gating.registry import is_neuron, named_neurons
from snn_rhythm.support import private


def compile(model: Callable[..., Any], engine: Engine = "auto") -> Any:
    """Return `model` with its loop over time fused. The call, results, parameters and state dict are the same.

    A module is not copied: the result shares all its attributes. `explain(*args)` on the result says what is fused.

    Args:
        model: A module or function whose call steps neurons, gated or bare, through a sequence.
        engine: "auto" fuses what it can and leaves the rest to PyTorch. "fused" raises `NotFusableError` unless
            every neuron's loop is fused. "reference" is the plain call.
    """
    checked_engine(engine)
    model = uncompiled(model)
    if type(model) is Sequential:
        return model if engine in ("auto", model.engine) else _with_engine(model, engine)
    if not callable(model):
        raise TypeError(f"expected a module or a function, got {type(model).__name__}")
    if not isinstance(model, nn.Module):
        return CompiledFunction(model, engine)
    bare: type = type(model)
    fast = _view(model, _compiled_class(bare))
    object.__setattr__(fast, "_caller", _Caller(model, engine))
    return fast


def uncompiled(model: Any) -> Any:
    """Return what `compile` was given, or else `model` itself."""
    return model._caller.model if isinstance(model, Compiled | CompiledFunction) else model


def _with_engine(net: Sequential, engine: Engine) -> Sequential:
    twin = net[:]
    twin.engine = engine
    return twin


def _view(module: nn.Module, cls: type) -> Any:
    """Return an object of another class that shares all of a module's attributes."""
    view: Any = object.__new__(cls)
    object.__setattr__(view, "__dict__", vars(module))
    return view


class _Caller:
    """Makes the calls of one compiled model."""

    def __init__(self, model: Any, engine: Engine) -> None:
        self.model, self.engine, self._driver = model, engine, Driver[LoopPlan]()
        self.children: dict[nn.Module, nn.Module] = {}
        """The compiled forms of the model's children."""
        owner = getattr(model, "__self__", model)
        self._module = owner if isinstance(owner, nn.Module) else nn.Module()
        chains = [part for part in self._module.modules() if type(part) is Sequential]
        inside = {part for chain in chains for part in chain.modules()}
        self._fuses_itself = bool(chains) and all(neuron in inside for _, neuron in named_neurons(self._module))

    @private.hidden_from_compiler
    def _outside_the_compiler(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self(args, kwargs)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if private.is_tracing_python():
            return self._outside_the_compiler(args, kwargs)
        if self._why_plain():
            if self.engine != "reference":
                self._driver.warn_of_global_hooks()
            return self._function(*args, **kwargs)
        return self._driver.call(LoopRequest(self.model, self._function, (args, kwargs)), self.engine == "fused")

    def _function(self, *args: Any, **kwargs: Any) -> Any:
        return (self.model.forward if isinstance(self.model, nn.Module) else self.model)(*args, **kwargs)

    def _why_plain(self) -> str:
        if self._fuses_itself and self.engine == "auto":
            return "its neurons are all in an snn_rhythm.Sequential, which fuses its own layers"
        return 'engine="reference"' if self.engine == "reference" else private.outside_interest()

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        request = LoopRequest(self.model, self._function, (args, kwargs))
        found = self._why_plain() or self._driver.find(request)
        if found is None:
            self._driver.keep(request, found := request.rehearse())
        if isinstance(found, str | Refusal) or found.refusal:
            reason = str(found.refusal if isinstance(found, LoopPlan) else found)
            name = getattr(self.model, "__name__", type(self.model).__name__)
            return Explanation([LayerPlan("(whole call)", name, "reference", reason)])
        parts = self._module.named_modules()
        explanation = Explanation()
        explanation.add_lines(
            {name for name, part in parts if name and (is_neuron(part) or not any(part.children()))}, found, found.steps
        )
        return explanation


class Compiled(nn.Module):
    """Mixed into the class of a compiled module."""

    is_view = True
    """It has no attributes of its own for a recording to guard."""
    _caller: _Caller

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._caller(args, kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Say, for each layer and line of a call with these arguments, whether it is fused, and if not, why."""
        return self._caller.explain(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_caller":  # It was made from its class, as a new model or as a replica.
            object.__setattr__(self, name, _Caller(_view(self, type(self).__bases__[1]), "auto"))
            return self._caller
        value = super().__getattr__(name)
        # A LightningModule's steps need not go through its own `forward`.
        if isinstance(value, nn.Module) and hasattr(type(self), "training_step") and _holds_neurons(value):
            children = self._caller.children
            return (
                children[value]
                if value in children
                else children.setdefault(value, compile(value, self._caller.engine))
            )
        return value

    def register_load_state_dict_pre_hook(self, hook: Any) -> Any:
        """Register it on the model, since a hook that referred to this view could not be copied with the model."""
        return self._caller.model.register_load_state_dict_pre_hook(hook)

    def _replicate_for_data_parallel(self) -> Any:
        # A replica lives for one call, which is too short for a recording to pay.
        return self._caller.model._replicate_for_data_parallel()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compile, (self._caller.model, self._caller.engine)


def _holds_neurons(module: nn.Module) -> bool:
    is_container = type(module).forward is nn.Module.forward
    return not (is_container or is_neuron(module) or isinstance(module, Compiled)) and any(named_neurons(module))


@functools.cache
def _compiled_class(bare: Any) -> type:
    @functools.wraps(bare.forward)  # Norse and Lightning read the signature.
    def forward(self: Compiled, *args: Any, **kwargs: Any) -> Any:
        return Compiled.forward(self, *args, **kwargs)

    members = {"__slots__": ("_caller",), "forward": forward, "__module__": __name__}
    return type(bare)(bare.__name__, (Compiled, bare), members)


class CompiledFunction:
    """A compiled function, or a method if it is used as a decorator."""

    def __init__(self, function: Callable[..., Any], engine: Engine) -> None:
        functools.update_wrapper(self, function)
        self._caller = _Caller(function, engine)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._caller(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Say, for each line of a call with these arguments, whether it is fused, and if not, why."""
        return self._caller.explain(args, kwargs)
