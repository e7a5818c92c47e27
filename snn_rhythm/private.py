"""Every private name of PyTorch that the library uses, so that a new release can break only this file."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OperatorBase as Operator
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.utils.stateless import _reparametrize_module as reparametrized
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["NormBase", "Operator", "TorchDispatchMode", "reparametrized", "tree_leaves", "tree_map", "tree_map_only"]

ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
"""A context in which operations treat every tensor as a plain one."""
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
hidden_from_compiler: Callable[..., Any] = torch._disable_dynamo

MODULE_INTERNALS = frozenset(vars(nn.Module()))
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(_module, f"_global{name}") for name in MODULE_HOOKS)


def has_own_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).__getitem__, MODULE_HOOKS))


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, which is much quicker than attribute access."""
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with repeats."""
    return module._modules


def version(tensor: Tensor) -> int:
    """Rises with each change in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_exporting() -> bool:
    """Whether operations are being recorded for use without Python, by `torch.export` or `torch.jit.trace`."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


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
