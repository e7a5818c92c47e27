"""Writes the operations that PyTorch executes, forward and backward, as expressions of the scalar IR."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.arithmetic import Expr, ExprBuilder, ancestors
from snn_rhythm.compiler.lowering.operations import ELEMENTWISE, FILLED_WITH
from snn_rhythm.errors import NotFusableError
from snn_rhythm.support.private import TorchDispatchMode, memory_of, tree_leaves, tree_map

_SETTING_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


class Lowering(TorchDispatchMode):
    """Follows tensors of one `shape`. They are known by their storage, so aliases see each other's updates.

    The code may also read a *setting*: a tensor of one entry from elsewhere, such as a surrogate's slope. It becomes an
    input of the kernel, which so follows every edit of it.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__()
        self.builder, self.shape, self.device = ExprBuilder(), shape, device
        self.settings: list[Tensor] = []
        """These tensors stand for the inputs `setting0`, `setting1` and so on."""
        self.constants: list[Tensor] = []
        """The values of these tensors from elsewhere are fixed in the expressions, so the caller must guard them."""
        self._exprs: dict[int, Expr] = {}
        self._scalars: dict[tuple[int, int], Expr] = {}
        """These are the settings and what was computed from them alone, by storage and offset."""
        self._made: set[int] = set()
        self._alive: list[Tensor] = []

    def input(self, name: str, dtype: torch.dtype = torch.float32, requires_grad: bool = False) -> Tensor:
        """Make a tensor that stands for the kernel's input `name`."""
        tensor = torch.ones(self.shape, dtype=dtype, device=self.device, requires_grad=requires_grad)
        self._bind(tensor, self.builder.input(name))
        return tensor

    def expr_of(self, value: Any) -> Expr:
        """Return the expression for a tensor or a number. None, which autograd gives for no gradient, is zero."""
        if not isinstance(value, Tensor):
            return self.builder.lift(value or 0)
        if memory_of(value) in self._exprs:
            return self._exprs[memory_of(value)]
        if not self._is_scalar(value):
            raise NotFusableError("its step reads a tensor that is neither its state nor a parameter per neuron")
        return self._scalar(value)

    def _scalar(self, tensor: Tensor) -> Expr:
        if _address(tensor) in self._scalars:
            return self._scalars[_address(tensor)]
        if memory_of(tensor) in self._made or tensor.device != self.device or tensor.dtype not in _SETTING_TYPES:
            return self.builder.lift(self._value_of(tensor))
        self.settings.append(tensor)
        return self._scalars.setdefault(_address(tensor), self.builder.input(f"setting{len(self.settings) - 1}"))

    def _is_scalar(self, value: Any) -> bool:
        is_shared = isinstance(value, Tensor) and memory_of(value) not in self._exprs
        return is_shared and value.numel() == 1 and not value.requires_grad

    def _value_of(self, tensor: Tensor) -> float:
        self._fix([tensor])
        return tensor.item()

    def _fix(self, tensors: list[Tensor]) -> None:
        """Note that the values of `tensors` have gone into the expressions."""
        for tensor in tensors:
            if _address(tensor) in self._scalars:
                inputs = ancestors([self._scalars[_address(tensor)]])
                self.constants += [self.settings[expr.position] for expr in inputs if expr.kind == "setting"]
            if memory_of(tensor) not in self._made:
                self.constants.append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotFusableError(f"its step draws random numbers ({name})")
        tensors = _tensors_in((args, kwargs))
        if name in FILLED_WITH:
            result = func(*args, **kwargs)
            if result.shape == self.shape:
                self._bind(result, self.expr_of(FILLED_WITH[name](*args)))
        elif name == "lift_fresh":
            result, tensors = func(*args, **kwargs), []
        elif any(memory_of(tensor) in self._exprs for tensor in tensors):
            result = self._on_state(func, name, tensors, args, kwargs)
        else:
            result = self._on_settings(func, name, tensors, args, kwargs)
        self._made |= {*map(memory_of, _tensors_in(result))} - {*map(memory_of, tensors)}
        self._alive += tensors + _tensors_in(result)  # A freed storage's address could be reused.
        return result

    def _on_state(self, func: Any, name: str, tensors: list[Tensor], args: Any, kwargs: Any) -> Tensor:
        """Run and lower an operation that reads something which differs from neuron to neuron."""
        expr = self._lower(name, args, kwargs)
        result = func(*args, **kwargs)
        # A boolean index yields a flat selection, which stands for its elements in place.
        if result.shape != self.shape and name != "index" and result.shape != tensors[0].shape:
            raise NotFusableError(f"its step reshapes its state ({name})")
        from_bool = all(tensor.dtype == torch.bool for tensor in tensors)
        if result.dtype not in (torch.float32, torch.bool) and (result.is_floating_point() or not from_bool):
            raise NotFusableError(f"the kernels compute in float32, and its step uses {result.dtype}")
        self._bind(result, _as_type_of(result, name, expr))
        return result

    def _on_settings(self, func: Any, name: str, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Run any other operation. If the kernel cannot do it too, its result is fixed as it is now."""
        expr = None
        if func.overloadpacket.__name__.endswith("_") or "out" in kwargs:  # It may edit a scalar through any alias.
            self.constants += self.settings
            self._scalars.clear()
        elif any(_address(each) in self._scalars or memory_of(each) not in self._made for each in tensors):
            with contextlib.suppress(NotFusableError):
                expr = self._lower(name, args, kwargs)
        result = func(*args, **kwargs)
        if expr is not None and result.numel() == 1 and result.dtype in (torch.float32, torch.bool):
            self._scalars[_address(result)] = _as_type_of(result, name, expr)
        elif expr is None or result.numel() > 1 or _address(result) != _address(tensors[0]):
            self._fix(tensors)
        return result

    def _lower(self, name: str, args: Any, kwargs: Any) -> Expr:
        if name in ("index", "index_put") and self._is_mask(args[1]) and not any(args[3:]):
            values = self.expr_of(args[0])
            return values if name == "index" else self.expr_of(args[1][0]).where(self.expr_of(args[2]), values)
        if name == "_local_scalar_dense":
            raise NotFusableError("its step branches in Python on a value of its state")
        if name not in ELEMENTWISE:
            raise NotFusableError(f"its step uses {name}, which is not an elementwise operation that the kernels know")
        if name == "pow":  # How a power is computed depends on the value of its base or exponent.
            args = [self._value_of(arg) if self._is_scalar(arg) else arg for arg in args]
        args, kwargs = tree_map(
            lambda leaf: self.expr_of(leaf) if isinstance(leaf, Tensor | int | float) else leaf, (args, kwargs)
        )
        try:
            return ELEMENTWISE[name](*args, **kwargs)
        except TypeError as error:
            raise NotFusableError(f"its step calls {name} in a form that the kernels do not know") from error

    def _is_mask(self, indices: list[Any]) -> bool:
        return len(indices) == 1 and indices[0].dtype == torch.bool and indices[0].shape == self.shape

    def _bind(self, tensor: Tensor, expr: Expr) -> None:
        self._exprs[memory_of(tensor)] = expr
        self._made.add(memory_of(tensor))
        self._alive.append(tensor)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> tuple[int, int]:
    return memory_of(tensor), int(tensor.storage_offset())


def _as_type_of(result: Tensor, name: str, expr: Expr) -> Expr:
    return expr.call("ne", 0) if result.dtype == torch.bool and name in ("add", "to", "_to_copy", "copy") else expr
