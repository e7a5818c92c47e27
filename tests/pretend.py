"""A second device with no hardware. It computes on the CPU, and objects to CPU tensors as a GPU does.

Triton's interpreter runs the CUDA kernels on it. PyTorch cannot forget a device, so it gets a process of its own.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from snn_rhythm.compiler.backends.cuda import backend, launching
from snn_rhythm.compiler.capture import objects
from snn_rhythm.compiler.planning import planner
from snn_rhythm.support import private

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)
missing_types = []
waits = []
"""The operations for which a host would have had to wait."""


def _unwatched(function):
    """A real device runs no Python for a capture to follow."""

    def run(*args, **kwargs):
        trace = sys.gettrace()
        sys.settrace(None)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(trace)

    return run


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        if inner.dtype in missing_types:
            raise TypeError(f"{DEVICE} has no {inner.dtype}")
        form = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = cls._make_wrapper_subclass(cls, inner.shape, device=DEVICE, **form)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"Elsewhere({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "inner"})
        return twin

    @classmethod
    @_unwatched
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        # As on a GPU, indices and 0-d tensors may be on the CPU.
        checked = (args[0], args[2:]) if name.strip("_") in ("index", "index_put", "index_put_impl") else args
        tensors = [each for each in tree_leaves((checked, kwargs)) if torch.is_tensor(each)]
        if name != "copy_" and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{func} got tensors on both {DEVICE} and the CPU")
        leaves = (kwargs.get("device") or DEVICE).type == "cpu" or (name == "copy_" and args[0].is_cpu)
        if leaves or name in ("_local_scalar_dense", "equal", "nonzero"):
            waits.append(func)
        inner_args, inner_kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs))
        result = func(*inner_args, **inner_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if leaves:
            return result.clone() if name == "_to_copy" else result
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def _made_here(func):
    return lambda *args, **kwargs: Elsewhere(func(*args, **kwargs | {"device": "cpu", "pin_memory": None}))


_library = torch.library.Library("aten", "IMPL")
_RANGES = aten.arange.default, aten.arange.start, aten.arange.start_step
for _func in (aten.empty.memory_format, aten.empty_strided.default, *_RANGES):
    _library.impl(_func, _made_here(_func), "PrivateUse1")
_library.impl(aten._efficientzerotensor.default, _made_here(torch.zeros), "PrivateUse1")
_library.impl(aten._copy_from.default, lambda source, target, _=False: target.copy_(source), "PrivateUse1")


def _product_in_half_precision(a, b):
    half = torch.get_autocast_dtype(DEVICE.type)
    with torch.autocast(DEVICE.type, enabled=False):
        return a.to(half) @ b.to(half)


# Autocast does to matrix products what it does on a GPU, and leaves the rest alone.
_fallbacks = torch.library.Library("_", "IMPL")
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _func in (aten.mm.default, aten.matmul.default):
    _library.impl(_func, _product_in_half_precision, "AutocastPrivateUse1")


def launch(kernel, grid, *args, real=launching.launch, **constants):
    """Also notes each launch, for `test_triton.py` to repeat with the compiler."""
    assert all(arg.device == args[0].device and arg.is_contiguous() for arg in args if torch.is_tensor(arg))
    if all(grid):
        plain = [str(arg.dtype).removeprefix("torch.") if torch.is_tensor(arg) else arg for arg in args]
        record = [kernel.fn.__code__.co_filename, kernel.fn.__name__, constants, grid, plain]
        with Path(os.environ["SNN_RHYTHM_LAUNCHES"]).open("a") as file:
            print(json.dumps(record), file=file)
    real(kernel, grid, *tree_map_only(Elsewhere, lambda tensor: tensor.inner, args), **constants)


private.THIN_SUBCLASSES.append(Elsewhere)
objects._TRUSTED += (f"{__name__}.", f"{_DummyBackendModule.__module__}.")
launching.launch = launch
planner.backend_for = lambda device, real=planner.backend_for: backend if device.type == DEVICE.type else real(device)
