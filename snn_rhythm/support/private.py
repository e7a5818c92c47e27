"""The private names of PyTorch that the library uses, each declared for the feature that is lost without it.

Importing and plain gating work with any of them missing. Only a module's own tables of buffers, children and hooks are
taken for granted, since every pickled model holds them by those names.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from snn_rhythm.support import trees
from snn_rhythm.support.features import Feature, find

FUSING = Feature("snn_rhythm.compile and snn_rhythm.Sequential run the plain loop")
"""The compiler declares its own names with `FUSING.needs` and `FUSING.calls`, and asks `FUSING.is_available()`."""
_STEP = Feature("snn_rhythm.Step cannot be made")
_TORCH_COMPILE = Feature("gated neurons may fail under torch.compile")
_TORCH_FUNC = Feature("gated neurons may fail under torch.func")
_CHECKPOINTING = Feature("activation checkpointing of a gated neuron that is not given t= goes unnoticed")
_VERSIONS = Feature("gating is slower, and undeclared state that a neuron changes in place goes unnoticed")

# Each of these has a stand-in that gives the same results.
tree_leaves = find("torch.utils._pytree.tree_leaves", trees.tree_leaves)
tree_map = find("torch.utils._pytree.tree_map", trees.tree_map)
tree_map_only = find("torch.utils._pytree.tree_map_only", trees.tree_map_only)
hidden_from_compiler = find("torch._disable_dynamo", torch.compiler.disable)  # The public one imports the compiler.
copy_each = find("torch._foreach_copy_", lambda targets, sources: [*map(Tensor.copy_, targets, sources)])
_is_in_jit_trace = find("torch.jit.is_tracing", lambda: False)  # PyTorch is removing `torch.jit`.

FUSING.needs("torch.utils._pytree.tree_flatten")
FUSING.needs("torch.utils._pytree.tree_unflatten")
tree_flatten = _STEP.calls("torch.utils._pytree.tree_flatten")
tree_unflatten = _STEP.calls("torch.utils._pytree.tree_unflatten")

TorchDispatchMode: Any = FUSING.needs("torch.utils._python_dispatch.TorchDispatchMode", object)
reparametrized = FUSING.calls("torch.nn.utils.stateless._reparametrize_module")
Operator = _TORCH_COMPILE.needs("torch._ops.OperatorBase", ())

ignoring_subclasses = FUSING.needs("torch._C.DisableTorchFunctionSubclass", nullcontext)
"""A context in which operations treat every tensor as a plain one. Plain gating is only quicker for it."""
NO_TORCH_FUNCTION: Any = nn.Parameter.__torch_function__

CORE_LIBRARY = FUSING.needs("torch._C.__file__")

MODULE_INTERNALS = frozenset(vars(nn.Module()))
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Hooks that cannot be seen are taken to exist.
_GLOBAL_HOOKS = tuple(FUSING.needs(f"torch.nn.modules.module._global{name}", True) for name in MODULE_HOOKS)

_saved_tensor_hooks = FUSING.calls("torch._C._autograd._top_saved_tensors_default_hooks")
_count_dispatch_modes = FUSING.calls("torch._C._len_torch_dispatch_stack")
_count_function_modes = FUSING.calls("torch._C._len_torch_function_stack")
_function_modes = FUSING.calls("torch.overrides._get_current_function_mode_stack")
_are_modes_ignored = FUSING.calls("torch._C._is_torch_function_all_disabled")
heeding_torch_functions = FUSING.calls("torch._C._EnableTorchFunction")
_without_top_mode = FUSING.calls("torch.overrides._pop_mode_temporarily")
_DeviceContext = FUSING.needs("torch.utils._device.DeviceContext")
_is_forward_gradient_enabled = FUSING.calls("torch._C._is_fwd_grad_enabled")
FUSING.needs("torch.autograd.forward_ad._current_level")
FUSING.needs("torch.autograd.Function._backward_cls._forward_cls")
function_of = attrgetter("_forward_cls")
"""Returns the `autograd.Function` to which a context belongs."""
is_view = FUSING.calls("torch.Tensor._is_view")
FUSING.needs("torch.UntypedStorage._cdata")
FUSING.needs("torch.Tensor._version")
FUSING.needs("torch.Tensor._backward_hooks")
will_run = FUSING.calls("torch._C._will_engine_execute_node")
"""Tells whether the current backward pass goes through a node of the autograd graph."""
_is_legacy_batched = FUSING.calls("torch._C._functorch.is_legacy_batchedtensor")
FUSING.needs("torch._C._are_functorch_transforms_active")
_is_in_torch_func = _TORCH_FUNC.calls("torch._C._are_functorch_transforms_active", lambda: False)
_current_backward_pass = _CHECKPOINTING.calls("torch._C._current_graph_task_id", lambda: -1)
_VERSIONS.needs("torch.Tensor._version")

_ignoring_modes_too = FUSING.needs("torch._C.DisableTorchFunction")
ignoring_torch_functions = ignoring_subclasses if FUSING.missing else _ignoring_modes_too
"""A context in which no `TorchFunctionMode` sees operations either. That matters only while a call is recorded."""
_ARE_MODES_IGNORABLE = not FUSING.missing


def call_ignoring_subclasses(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` as under `ignoring_subclasses`, even where that is missing."""
    if ignoring_subclasses is nullcontext:
        return Tensor.__torch_function__(function, (), args)
    with ignoring_subclasses():
        return function(*args)


@contextmanager
def always_in(mode: TorchFunctionMode) -> Iterator[None]:
    """Enters `mode` even under `ignoring_torch_functions`, where other modes and subclasses stay ignored."""
    with ExitStack() as stack:
        if _ARE_MODES_IGNORABLE and _are_modes_ignored():
            for _ in range(_count_function_modes()):
                stack.enter_context(_without_top_mode())
            stack.enter_context(heeding_torch_functions())
            stack.enter_context(ignoring_subclasses())
        stack.enter_context(mode)
        yield


@contextmanager
def without_tensor_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keeps a backward pass of the library's own from these tensors' hooks and retained gradients."""
    tables: list[Any] = [tensor._backward_hooks for tensor in tensors if tensor._backward_hooks]
    hooks, retained = [*map(dict, tables)], [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)
        for tensor, grad in retained:
            tensor.grad = grad


def count_tensor_hooks(tensor: Tensor) -> int:
    """Returns how many hooks wait for the tensor's gradient."""
    return len(tensor._backward_hooks or ())


def is_batched(tensor: Tensor) -> bool:
    """Returns whether a gradient stands for several, as in a vectorised Jacobian."""
    return _is_in_torch_func() or _is_legacy_batched(tensor)


def has_own_hooks(module: nn.Module) -> bool:
    """Returns whether the module itself has a forward or a backward hook."""
    return any(map(vars(module).__getitem__, MODULE_HOOKS))


def has_backward_hooks(module: nn.Module) -> bool:
    """Returns whether the module itself has a backward hook."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Returns whether a hook is registered for all modules."""
    return any(_GLOBAL_HOOKS)


def has_saved_tensor_hooks() -> bool:
    """Returns whether saved tensors are being hooked, as under `torch.utils.checkpoint` and `save_on_cpu`."""
    return _saved_tensor_hooks(True) is not None


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own table of buffers, which is much quicker than attribute access."""
    return module._buffers


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Returns the dicts that hold the module's attributes."""
    return [vars(module), *(vars(module)[name] for name in MODULE_CONTENTS)]


def children_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own table of children. Unlike `named_children`, it keeps repeats."""
    return module._modules


def version(tensor: Tensor) -> int:
    """Returns a count that rises with each change in place. Inference tensors keep none."""
    return 0 if tensor.is_inference() or not _VERSIONS.is_available() else tensor._version


_version_of = attrgetter("_version")
_unknown_versions = itertools.count()


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Returns a list that stays equal only while none of the tensors is changed in place."""
    if _VERSIONS.missing and not _VERSIONS.is_available():
        return [next(_unknown_versions)]
    try:
        return [*map(_version_of, tensors)]
    except RuntimeError:
        return [*map(version, tensors)]


def memory_of(tensor: Tensor) -> int:
    """Returns a number that is equal for tensors that share their storage, while they live."""
    return tensor.untyped_storage()._cdata


def is_ordinary(tensor: Tensor) -> bool:
    """Returns whether the tensor is dense, has data, and does nothing special in operations."""
    is_plain_class = type(tensor) in (Tensor, nn.Parameter) or type(tensor) in THIN_SUBCLASSES
    return is_plain_class and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def autocast_state() -> Any:
    """Returns False if autocast is off, and otherwise a text that names the types in force."""
    if not any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)):
        return False
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in _AUTOCAST_DEVICES].__repr__()


def outside_interest() -> str:
    """Returns why every call must run the plain loop now, or an empty text. It warns once if a name is missing."""
    if FUSING.missing and not FUSING.is_available():
        return f"this PyTorch has no {FUSING.missing[0]}"
    if is_transforming() or torch.autograd.forward_ad._current_level >= 0:
        return "a PyTorch transform is following the call"
    if _count_dispatch_modes() or (_count_function_modes() and _has_foreign_function_mode()):
        return "a PyTorch mode is following the call"
    return "global hooks must see every step" if any(_GLOBAL_HOOKS) else ""


def has_no_modes() -> bool:
    """Returns whether it is certain that no mode follows the operations that run now. It never warns."""
    return not (FUSING.missing or _count_dispatch_modes() or _count_function_modes())


def _has_foreign_function_mode() -> bool:
    return not all(isinstance(mode, _DeviceContext) for mode in _function_modes())


def default_device() -> Any:
    """Returns the default device, or None unless one has been set. Asking PyTorch takes microseconds."""
    return torch.get_default_device() if _count_function_modes() else None


def in_function_forward() -> bool:
    """Returns whether an `autograd.Function` is running, or inference mode is on: both turn forward gradients off."""
    return not _is_forward_gradient_enabled()


def in_backward_pass() -> bool:
    """Returns whether autograd is computing gradients on this thread."""
    return not torch.compiler.is_compiling() and _current_backward_pass() != -1


def is_tracing_python() -> bool:
    """Returns whether `torch.compile` is reading this code, and could call it instead."""
    return torch.compiler.is_dynamo_compiling() and not _is_in_export()


def is_exporting() -> bool:
    """Returns whether `torch.export` or `torch.jit.trace` is recording operations for use without Python."""
    return _is_in_export() or _is_in_jit_trace()


def _is_in_export() -> bool:
    # In PyTorch 2.9 the function is true under `torch.compile` too. Releases without the flag do not need it.
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def is_transforming() -> bool:
    """Returns whether `torch.func`, `torch.compile` or an exporter is running, so that values must not be read."""
    return torch.compiler.is_compiling() or _is_in_jit_trace() or _is_in_torch_func()


THIN_SUBCLASSES: list[type] = []
"""Tensor classes that add only Python attributes and methods."""


def admit_thin_subclasses() -> bool:
    """Lists our classes with the mode in which PyTorch 2.14 checks a compiled graph's first run. It rejects others."""
    _TORCH_COMPILE.is_available()
    wrappers: Any = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    if hasattr(wrappers, "HANDLED_TYPES"):
        wrappers.HANDLED_TYPES = tuple({*wrappers.HANDLED_TYPES, *THIN_SUBCLASSES})
    return True


# The compiler then runs it while tracing. `assume_constant_result` would import the compiler for every user.
admit_thin_subclasses._dynamo_marked_constant = True  # type: ignore[attr-defined]
