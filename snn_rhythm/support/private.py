"""Every private name of PyTorch that the library uses, so that a new release can break only this file."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OperatorBase as Operator
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.utils.stateless import _reparametrize_module as reparametrized
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "NormBase",
    "Operator",
    "TorchDispatchMode",
    "reparametrized",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
"""A context in which operations treat every tensor as a plain one."""
ignoring_torch_functions = torch._C.DisableTorchFunction
"""The same, and no `TorchFunctionMode` sees them."""
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
hidden_from_compiler: Callable[..., Any] = torch._disable_dynamo
copy_each: Callable[[list[Tensor], list[Tensor]], None] = torch._foreach_copy_

CORE_LIBRARY = torch._C.__file__

MODULE_INTERNALS = frozenset(vars(nn.Module()))
CALL_OF_A_MODULE = nn.Module.__call__.__code__
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(_module, f"_global{name}") for name in MODULE_HOOKS)


def has_own_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).__getitem__, MODULE_HOOKS))


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def has_saved_tensor_hooks() -> bool:
    """As under `torch.utils.checkpoint` and `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, which is much quicker than attribute access."""
    return module._buffers


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Those that hold the module's attributes."""
    return [vars(module), *(vars(module)[name] for name in MODULE_CONTENTS)]


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with repeats."""
    return module._modules


def version(tensor: Tensor) -> int:
    """Rises with each change in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


_version_of = attrgetter("_version")


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [*map(_version_of, tensors)]
    except RuntimeError:
        return [*map(version, tensors)]


def mark_of(value: Any) -> Any:
    """Compares equal for as long as `value` is neither replaced nor changed in place."""
    if isinstance(value, Tensor):
        return id(value), version(value)
    if isinstance(value, list | tuple):
        return [mark_of(item) for item in value]
    if isinstance(value, dict):
        return [mark_of(item) for item in value.values()]
    return repr(value) if isinstance(value, int | float) else id(value)


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their storage, while they live."""
    return tensor.untyped_storage()._cdata


def dataless(cls: Any, shape: tuple[int, ...], dtype: Any, device: torch.device, requires_grad: bool) -> Any:
    """A tensor of a class with a `__torch_dispatch__`, and with no storage."""
    with ignoring_torch_functions():
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, requires_grad=requires_grad)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense, has data, and does nothing special in operations."""
    is_plain_class = type(tensor) in (Tensor, nn.Parameter) or type(tensor) in THIN_SUBCLASSES
    return is_plain_class and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def autocast_state() -> Any:
    """False, or the types in force on the CPU and on CUDA."""
    if not torch._C._is_any_autocast_enabled():
        return False
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")].__repr__()


def outside_interest() -> str:
    """What, if anything, is watching every call and so must see the plain loop."""
    if is_transforming() or torch.autograd.forward_ad._current_level >= 0:
        return "a PyTorch transform is following the call"
    if torch._C._len_torch_dispatch_stack() or (torch._C._len_torch_function_stack() and _has_foreign_function_mode()):
        return "a PyTorch mode is following the call"
    return "global hooks must see every step" if any(_GLOBAL_HOOKS) else ""


def _has_foreign_function_mode() -> bool:
    from torch.utils._device import DeviceContext

    return not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


def default_device() -> Any:
    """None unless one has been set. Asking takes microseconds."""
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


def in_function_forward() -> bool:
    """Whether an `autograd.Function` is running, or inference mode is on: both turn forward gradients off."""
    return not torch._C._is_fwd_grad_enabled()


def in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_tracing_python() -> bool:
    """Whether `torch.compile` is reading this code, and could call it instead."""
    return torch.compiler.is_dynamo_compiling() and not _is_in_export()


def is_exporting() -> bool:
    """Whether operations are being recorded for use without Python, by `torch.export` or `torch.jit.trace`."""
    return _is_in_export() or torch.jit.is_tracing()


def _is_in_export() -> bool:
    return torch.compiler._is_exporting_flag  # In PyTorch 2.9, `is_exporting` is true under `torch.compile` too.


def is_transforming() -> bool:
    """Whether `torch.func`, `torch.compile` or an exporter is running, so that tensors' values must not be read."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


THIN_SUBCLASSES: list[type] = []
"""Tensor classes that add only Python attributes and methods."""


def admit_thin_subclasses() -> bool:
    """PyTorch 2.14 checks a compiled graph's first run with a mode that raises for any class that it does not list."""
    wrappers: Any = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    if hasattr(wrappers, "HANDLED_TYPES"):
        wrappers.HANDLED_TYPES = tuple({*wrappers.HANDLED_TYPES, *THIN_SUBCLASSES})
    return True


# The compiler then runs it while tracing. `assume_constant_result` would import the compiler for every user.
admit_thin_subclasses._dynamo_marked_constant = True  # type: ignore[attr-defined]
