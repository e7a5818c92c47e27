"""Writes the operations that PyTorch executes, forward and backward, into a graph."""

from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.arithmetic import Expr, ExprBuilder
from snn_rhythm.compiler.lowering.operations import ELEMENTWISE, FILLED_WITH
from snn_rhythm.errors import NotFusableError
from snn_rhythm.support.private import TorchDispatchMode, memory_of, tree_leaves, tree_map


class Lowering(TorchDispatchMode):
    """Follows tensors of one `shape`. They are known by their storage, so aliases see each other's updates."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__()
        self.builder, self.shape, self.device = ExprBuilder(), shape, device
        self._exprs: dict[int, Expr] = {}
        self._alive: list[Tensor] = []
        self._made: set[int] = set()
        self.constants: list[Tensor] = []
        """Tensors from elsewhere, such as a surrogate's slope, whose values have gone into the graph."""

    def input(self, name: str, dtype: torch.dtype = torch.float32, requires_grad: bool = False) -> Tensor:
        """A tensor that stands for the kernel's input `name`."""
        tensor = torch.ones(self.shape, dtype=dtype, device=self.device, requires_grad=requires_grad)
        self._bind(tensor, self.builder.input(name))
        return tensor

    def expr_of(self, value: Any) -> Expr:
        """The expression for a tensor or a number. None, which autograd gives for no gradient, is zero."""
        if not isinstance(value, Tensor):
            return self.builder.lift(value or 0)
        if memory_of(value) in self._exprs:
            return self._exprs[memory_of(value)]
        if value.numel() > 1 or value.requires_grad:
            raise NotFusableError("its step reads a tensor that is neither its state nor a parameter per neuron")
        return self.builder.lift(value.item())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name != "lift_fresh" and name not in FILLED_WITH:
            self.constants += [each for each in tensors if memory_of(each) not in self._made and each.numel() == 1]
        result = self._dispatch(func, name, tensors, args, kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._made.update(map(memory_of, made))
        self._alive += made  # A freed storage's address could be reused.
        return result

    def _dispatch(self, func: Any, name: str, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        if name in FILLED_WITH:
            result = func(*args, **kwargs)
            if result.shape == self.shape:
                self._bind(result, self.expr_of(FILLED_WITH[name](*args)))
            return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotFusableError(f"its step draws random numbers ({name})")
        if not any(memory_of(tensor) in self._exprs for tensor in tensors):
            return func(*args, **kwargs)

        expr = self._lower(name, args, kwargs)
        result = func(*args, **kwargs)
        # A boolean index yields a flat selection, which stands for its elements in place.
        if result.shape != self.shape and name != "index" and result.shape != tensors[0].shape:
            raise NotFusableError(f"its step reshapes its state ({name})")
        from_bool = all(tensor.dtype == torch.bool for tensor in tensors)
        if result.dtype not in (torch.float32, torch.bool) and (result.is_floating_point() or not from_bool):
            raise NotFusableError(f"the kernels compute in float32, and its step uses {result.dtype}")
        if result.dtype == torch.bool and name in ("add", "to", "_to_copy", "copy"):
            expr = expr.call("ne", 0)
        self._bind(result, expr)
        return result

    def _lower(self, name: str, args: Any, kwargs: Any) -> Expr:
        if name in ("index", "index_put") and self._is_mask(args[1]) and not any(args[3:]):
            values = self.expr_of(args[0])
            return values if name == "index" else self.expr_of(args[1][0]).where(self.expr_of(args[2]), values)
        if name == "_local_scalar_dense":
            raise NotFusableError("its step branches in Python on a value of its state")
        if name not in ELEMENTWISE:
            raise NotFusableError(f"its step uses {name}, which is not an elementwise operation that the kernels know")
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
