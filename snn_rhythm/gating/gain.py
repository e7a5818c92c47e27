"""The gain: a fixed factor on a weight that reads gated spikes.

A layer at duty d sends d times as many spikes, so its readers would start too quiet and learn too slowly. A reader
keeps its `weight`, and computes with `weight * weight_gain`, where the gain is a buffer. That is plain arithmetic on
parameters, which the compiler does once for a call and an exporter folds away.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.overrides import has_torch_function

from snn_rhythm.adapter import Adapter, Gated
from snn_rhythm.conventions import AttributeAdapter, TupleAdapter
from snn_rhythm.gating.registry import is_neuron
from snn_rhythm.support import private

SUFFIX = "_gain"

_NAMES, _HOOK = "amplified_weights", "gain_loader"
_CONVOLUTIONS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_SAFE_METHODS = ("forward", "__init__", "reset_parameters", "extra_repr", "__repr__")


def amplify(module: nn.Module, name: str, gain: Tensor) -> None:
    """Let `module` compute with `gain` times its weight `name`. The gain broadcasts against the weight."""
    names = vars(module).get(_NAMES, ())
    if isinstance(module, Gated):
        module.adapter = _with_class(module.adapter, _mixed(_AmplifyingAdapter, _plain_class(module.adapter)))
    elif not isinstance(module, Amplified):
        _change_class(module, functools.partial(_mixed, _mixin_for(module)))
    like = next(module.parameters())
    with torch.inference_mode(False):
        module.register_buffer(name + SUFFIX, gain.to(like.device, like.dtype, copy=True))
    setattr(module, _NAMES, names if name in names else (*names, name))


def can_amplify(module: nn.Module, name: str) -> bool:
    """Whether every use that `module` makes of its weight `name` would get the gain."""
    if _is_taken(module, name):
        return False
    if is_neuron(module):
        return isinstance(module, Gated) and isinstance(module.adapter, AttributeAdapter | TupleAdapter)
    # Only `forward` gets the gain, and another method that reads the weight may be called from outside.
    classes = [cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.")]
    methods = [method for cls in classes for key, method in vars(cls).items() if key not in _SAFE_METHODS]
    return "forward" not in vars(module) and not any(_mentions(method, name) for method in methods)


def _is_taken(module: nn.Module, name: str) -> bool:
    """Whether the module has something of its own where the gain of its weight `name` would go."""
    return hasattr(module, name + SUFFIX) and name not in vars(module).get(_NAMES, ())


def _mentions(method: Any, name: str) -> bool:
    def in_code(code: Any) -> bool:
        return name in getattr(code, "co_names", ()) or any(map(in_code, getattr(code, "co_consts", ())))

    return in_code(getattr(method, "__code__", None))


def gains_of(model: nn.Module) -> dict[str, Tensor]:
    """Every gain in `model`, by the name of its weight."""
    return {
        f"{prefix}.{name}".lstrip("."): getattr(module, name + SUFFIX)
        for prefix, module in model.named_modules()
        for name in vars(module).get(_NAMES, ())
    }


def remove_gains(model: nn.Module) -> None:
    """Undo `amplify` and `follow_state_dicts` for every module in `model`."""
    for module in model.modules():
        _remove_own_gains(module)
        if _HOOK in vars(module):
            vars(module).pop(_HOOK).remove()


def _remove_own_gains(module: nn.Module) -> None:
    for name in vars(module).pop(_NAMES, ()):
        delattr(module, name + SUFFIX)
    if isinstance(module, Gated) and isinstance(module.adapter, _AmplifyingAdapter):
        module.adapter = _with_class(module.adapter, _plain_class(module.adapter))
    # A compiled module only derives from the class that was mixed. With no gains left, that class does nothing.
    elif "plain_class" in vars(parametrize.type_before_parametrizations(module)):
        _change_class(module, lambda cls: cls.plain_class)


def follow_state_dicts(model: nn.Module) -> None:
    """From now on a gated state dict brings its gains to `model`, and takes away those that it does not have."""
    for module in model.modules():
        has_gate_inside = any(isinstance(part, Gated) for part in module.modules())
        if has_gate_inside and not isinstance(module, Gated) and _HOOK not in vars(module):
            setattr(module, _HOOK, module.register_load_state_dict_pre_hook(_adopt_gains))


def _adopt_gains(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    modules = dict(model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False))
    is_gated = any(f"{name}.rhythm.period" in state for name in modules)
    for path, module in modules.items():
        start = f"{path}." if path else ""
        stored = dict(_stored_gains(module, state, start))
        has_others = not stored.keys() >= set(vars(module).get(_NAMES, ()))
        if is_gated and has_others and any(key.startswith(start) for key in state):
            _remove_own_gains(module)
        for name, gain in stored.items():
            if getattr(getattr(module, name + SUFFIX, None), "shape", None) != gain.shape:
                amplify(module, name, gain)
        for name in vars(module).get(_NAMES, ()):  # Weights of the ungated model leave the gains as they are.
            cast(dict[str, Any], state).setdefault(start + name + SUFFIX, getattr(module, name + SUFFIX))


def _stored_gains(module: nn.Module, state: Mapping[str, Any], start: str) -> Iterator[tuple[str, Tensor]]:
    for name in dict.fromkeys(["weight", *(name for name, _ in module.named_parameters(recurse=False))]):
        if (key := start + name + SUFFIX) in state and not _is_taken(module, name) and hasattr(module, name):
            yield name, state[key]


class _Mixin:
    """Goes ahead of `plain_class` in a generated class, which has no importable name."""

    plain_class: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        mixin = next(cls for cls in type(self).__mro__ if "plain_class" in vars(cls)).__bases__[0]
        return _blank, (mixin, self.plain_class), self.__getstate__()


class Amplified(_Mixin, nn.Module):
    """Any module with a gain: its own `forward` runs on a view of it, whose weights are the products."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _with_gains(self, self.plain_class.forward, args, kwargs)  # type: ignore[attr-defined]


class _AmplifiedLinear(Amplified):
    def forward(self: Any, input: Tensor) -> Tensor:
        weight, gain = self.weight, self.weight_gain
        # A plain loop would make, and keep for the backward pass, a copy of the weight at every step. Whatever
        # follows the call, as the compiler does, makes it once.
        if not (has_torch_function((input,)) or private.is_transforming()) and input.numel() < weight.numel():
            return F.linear(input * gain, weight, self.bias)
        return F.linear(input, weight * gain, self.bias)


class _AmplifiedConvolution(Amplified):
    def forward(self: Any, input: Tensor) -> Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(self.kernel_size) - 1]
        weight = self.weight * self.weight_gain
        return convolve(input, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class _AmplifyingAdapter(_Mixin):
    """For a neuron that owns weights. The engines step a neuron through its adapter, and not through `forward`."""

    def bare_step(self, neuron: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _with_gains(neuron, super().bare_step, args, kwargs)  # type: ignore[misc]

    def run_bare(self, neuron: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _with_gains(neuron, super().run_bare, args, kwargs)  # type: ignore[misc]


def _mixin_for(module: nn.Module) -> type:
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return _AmplifiedLinear
    return _AmplifiedConvolution if forward in _CONVOLUTIONS and module.padding_mode == "zeros" else Amplified


@functools.cache
def _mixed(mixin: Any, plain: Any) -> type:
    members: dict[str, Any] = {"plain_class": plain, "__module__": __name__}
    if mixin is Amplified:

        @functools.wraps(plain.forward)  # Norse and Lightning read the signature.
        def forward(self: Amplified, *args: Any, **kwargs: Any) -> Any:
            return Amplified.forward(self, *args, **kwargs)

        members["forward"] = forward
    return type(plain)(plain.__name__, (mixin, plain), members)


def _blank(mixin: type, plain: type) -> Any:
    return object.__new__(_mixed(mixin, plain))


def _plain_class(adapter: Adapter) -> type:
    return getattr(adapter, "plain_class", type(adapter))


def _with_class(adapter: Adapter, cls: type) -> Adapter:
    """A copy, since the registry's own adapter serves other neurons too."""
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(adapter))
    return twin


def _change_class(module: nn.Module, change: Any) -> None:
    cls = type(module)
    if parametrize.is_parametrized(module):  # PyTorch expects its own generated class to stay outermost.
        module.__class__ = type(cls.__name__, (change(cls.__bases__[0]),), dict(vars(cls)))
        return
    module.__class__ = change(cls)
    if final := getattr(cls, "cls_to_become", None):  # A lazy layer takes this class at its first call.
        vars(module)["cls_to_become"] = change(final) if isinstance(module, Amplified) else final


def _with_gains(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns `function(module, *args, **kwargs)`, to which the module's amplified weights are the products."""
    names, table = getattr(module, _NAMES, ()), private.tables_of(module)[1]
    if not (torch.compiler.is_dynamo_compiling() and all(name in table for name in names)):
        return function(_view(module), *args, **kwargs)
    # `torch.compile` cannot follow the making of a view. It only reads this code, so no other thread sees the swap.
    weights = {name: table[name] for name in names}
    table.update({name: weight * getattr(module, name + SUFFIX) for name, weight in weights.items()})
    try:
        return function(module, *args, **kwargs)
    finally:
        table.update(weights)


def _view(module: nn.Module) -> Any:
    """The module itself, with every attribute shared, but for its amplified weights."""
    cls: Any = type(module)
    if hasattr(cls, "_viewed"):
        return module
    view: Any = object.__new__(_view_class(cls, vars(module).get(_NAMES, ())))
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_viewed", module)
    return view


@functools.cache
def _view_class(cls: Any, names: tuple[str, ...]) -> type:
    def product(name: str) -> property:
        return property(lambda view: getattr(view._viewed, name) * getattr(view._viewed, name + SUFFIX))

    members = {name: product(name) for name in names}
    return type(cls)(cls.__name__, (cls,), {"__slots__": ("_viewed",), "__module__": cls.__module__, **members})
