"""The short lists of what a recording understands. Reaching anything else ends it.

Python code is followed line by line, whoever wrote it, and Python objects are guarded by their attributes. What is
written in C can hide both state and side effects, so it is refused unless it is listed here.
"""

import collections
import functools
import operator
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.support import private

BY_VALUE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice),
    *(torch.Size, torch.device, torch.dtype, np.generic, np.dtype),
)
"""Equal ones can stand in for each other."""
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)

_TRUSTED = (
    *("snn_rhythm.", "snn_rhythm_adapters.", "einops.", "typing.", "typing_extensions.", "abc."),
    *("torch._", "torch.utils._", "torch.overrides.", "torch.functional.", "torch.nn.functional.", "torch.amp."),
    *("torch.autograd.grad_mode.", "torch.autograd.function.", "torch.autograd.forward_ad.", "torch.compiler.is_"),
    *("torch.fx._symbolic_trace.", "torch.jit._trace.", "torch.cuda.is_available.", "torch.nn.modules.utils."),
    *(f"torch.nn.modules.module.Module.{name}." for name in ("_call_impl", "_wrapped_call_impl")),
    *(f"torch.nn.modules.module.Module.__{name}attr__." for name in ("get", "set", "del")),
)
"""This Python code is not followed. It reads only its arguments, and modes that are part of every plan's key."""
_FOLLOWED = (
    "snn_rhythm.surrogates.",
    "torch._dynamo.",
    "torch._inductor.",
    "torch._functorch.apis.",
    "torch._higher_order",
)

_PURE_MODULES = frozenset(
    ["builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "types", "weakref", "re", "abc"]
)
_IMPURE_BUILTINS = frozenset(["print", "input", "open", "exec", "eval", "breakpoint", "globals", "__import__"])
_IMPURE_IN_NUMPY = re.compile(r"numpy\.random.*|.*\.(fromfile|memmap)")
_PURE_IN_TORCH = re.compile(
    r"torch\._C\._(nn|linalg|fft|special|sparse)\.\w+|torch(\._C)?\.(_?(is|has)_\w+|get_default_dtype|get_autocast\w*"
    r"|_get_tracing_state|_log_api_usage_once|_disabled_torch_function_impl|\w*Tensor|_TensorMeta|tensortype|TensorBase|_FunctionBase|_LegacyVariableBase|Size|device|dtype"
    r"|finfo|iinfo)"
)
_TORCH_OPERATORS = private.FUSING.needs("torch._C._VariableFunctions")

_CACHED: Any = type(functools.cache(abs))
_STATELESS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias, types.EllipsisType, types.CodeType),
    *(types.NotImplementedType, re.Pattern, operator.itemgetter, operator.attrgetter, np.ufunc, type(np.sum)),
    *(
        torch.layout,
        torch.memory_format,
        torch.finfo,
        torch.iinfo,
        type(vars(collections.namedtuple("Pair", "a"))["a"]),
    ),
)
_TRANSPARENT = (
    *(object, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict, *CONTAINERS, *BY_VALUE),
    *(torch.autograd.Function.__mro__),
)
"""All that an instance of one of these holds can be seen, so a Python class may extend them."""
_WRAPPERS = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}


def is_trusted(module: Any, name: str = "") -> bool:
    """Return whether the code of a module, or of one function in it, is left unfollowed."""
    dotted = f"{module}.{name}."
    return dotted.startswith(_TRUSTED) and not dotted.startswith(_FOLLOWED)


def wrapped_by(value: Any) -> tuple[Any, ...] | None:
    """Return what a method, a property or the like holds, or None for any other object."""
    if type(value) is weakref.ref:
        return (value(),)
    names = _WRAPPERS.get(type(value))
    return None if names is None else tuple(getattr(value, name) for name in names)


def is_stateless(value: Any) -> bool:
    """Return whether an object never changes, and only computes from its arguments."""
    if isinstance(value, _STATELESS):
        return not _IMPURE_IN_NUMPY.fullmatch(_dotted(value))
    return isinstance(value, _CACHED) and is_trusted(value.__module__)


def is_unseen_constructor(value: Any) -> bool:
    """Return whether calling `value` makes a tensor without any `TorchFunctionMode` seeing it."""
    is_legacy = type(value) is type(torch.FloatTensor) or value is torch.autograd.Variable
    return is_legacy or value is torch.from_numpy or value is torch.Tensor or value is torch.nn.Parameter


def is_native(cls: type) -> bool:
    """Return whether a class is written in C."""
    members = vars(cls)
    has_slots = any(getattr(each, "__objclass__", None) is cls for each in members.values() if callable(each))
    return has_slots or isinstance(members.get("__new__"), types.BuiltinFunctionType) or not cls.__flags__ & (1 << 9)


def require_pure(function: Any) -> None:
    """Refuse a function or class written in C, unless it is known to depend on nothing but its arguments."""
    name, package = function.__name__, str(function.__module__).partition(".")[0].lstrip("_")
    is_listed = package in _PURE_MODULES and not (package == "builtins" and name in _IMPURE_BUILTINS)
    is_numpy = package == "numpy" and not _IMPURE_IN_NUMPY.fullmatch(_dotted(function))
    is_torch = _PURE_IN_TORCH.fullmatch(_dotted(function)) or getattr(_TORCH_OPERATORS, name, None) is function
    if not (is_listed or is_numpy or is_torch):
        raise opaque(_dotted(function))


def require_transparent(value: Any) -> None:
    """Refuse an object that keeps part of its state in C."""
    if any(is_native(cls) and cls not in _TRANSPARENT for cls in type(value).__mro__):
        is_function = callable(value) and not isinstance(value, torch.nn.Module | _CACHED)
        raise opaque(
            "a function with a cache" if isinstance(value, _CACHED) else _dotted(value if is_function else type(value))
        )


def opaque(name: str) -> Refusal:
    """Return the refusal of an object that cannot be guarded."""
    name = name.removeprefix("builtins.").lstrip("_")
    if name.startswith("numpy.random"):
        return Refusal("it draws random numbers from NumPy", "Draw them with torch.")
    if name.startswith("random.") or name == "torch.Generator":
        return Refusal(f"it calls {name}, which must run every time", "Draw from PyTorch's global generator.")
    return Refusal(f"it calls {name}, which cannot be guarded and so must run every time", "Move that out of the call.")


def _dotted(value: Any) -> str:
    named = value if hasattr(value, "__name__") else type(value)
    return f"{getattr(named, '__module__', None) or type(value).__module__}.{named.__name__}"
