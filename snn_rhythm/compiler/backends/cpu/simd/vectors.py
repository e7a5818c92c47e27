"""Teaches Numba the types of a vector and of a pointer to vectors, and finds out how wide a register is."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

_TARGET = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _TARGET[-1]
_HAS_AVX512 = "+avx512f" in _FEATURES
PERMUTATION = "llvm.x86.avx512.permvar.sf.512" if _HAS_AVX512 else "llvm.x86.avx2.permps" * ("+avx2" in _FEATURES)
"""This instruction permutes a register by indices in another. Some processors have none."""
REGISTER = 16 if _HAS_AVX512 else 8
"""A register holds this many floats."""
WIDEST = 64 if _HAS_AVX512 else 16
"""The widest vector holds this many floats. Four such sums take half of the registers."""
BLOCK = 8
"""This is the side of the square that `transpose_block` copies."""


COMPILER = f"Numba {numba.__version__} for {_TARGET}"
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels allocate nothing, so need no reference counting.
INT32, INT64 = ir.IntType(32), ir.IntType(64)

inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""Compiles a helper that is inlined, so that the vectors which it takes or returns stay in registers."""

Pointer = Any
"""A pointer is indexed like an array."""


def entry_point(function: Callable[..., None], is_cached: bool) -> Any:
    """Compile a C function of two pointers to int64."""
    pointer = types.CPointer(types.int64)
    return numba.cfunc(types.void(pointer, pointer), cache=is_cached, **_OPTIONS)(function)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


class RowPointer(types.Type):
    """This is the type of a pointer to vectors, which are aligned to a register."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"rows_of_{lanes}")


@register_model(RowPointer)
class _RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, rows: RowPointer) -> None:
        super().__init__(manager, rows, ir.VectorType(ir.FloatType(), rows.lanes).as_pointer())


def row_address(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, int]:
    """Return the address and alignment of `rows[index]`."""
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.gep(args[0], [index]), 4 * min(signature.args[0].lanes, REGISTER)


@infer_global(operator.getitem)
class _GetRow(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        return Vector(args[0].lanes)(*args) if isinstance(args[0], RowPointer) else None


@infer_global(operator.setitem)
class _SetRow(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        return types.void(*args) if isinstance(args[0], RowPointer) else None


@lower_builtin(operator.getitem, RowPointer, types.Integer)
def load_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, alignment = row_address(context, builder, signature, args)
    return builder.load(address, align=alignment)


@lower_builtin(operator.setitem, RowPointer, types.Integer, types.Any)
def store_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = widen(context, builder, args[2], signature.args[2], signature.args[0].lanes)
    return builder.store(vector, *row_address(context, builder, signature, args))


def constant_like(x: Any, value: float) -> ir.Constant:
    return ir.Constant(x.type, [value] * x.type.count)


def shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes)))


def widen(context: Any, builder: Any, value: Any, value_type: Any, lanes: int) -> Any:
    """Repeat a number or a narrower vector to fill `lanes`."""
    if not isinstance(value_type, Vector):
        number = context.cast(builder, value, value_type, types.float32)
        value = builder.insert_element(ir.VectorType(ir.FloatType(), 1)([0.0]), number, ir.IntType(32)(0))
    if value.type.count == lanes:
        return value
    return shuffle(builder, value, value, [lane % value.type.count for lane in range(lanes)])


def call_llvm(builder: Any, name: str, *args: Any) -> Any:
    vector = args[0].type
    signature = ir.FunctionType(vector, [vector] * len(args))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{vector.count}f32")
    return builder.call(function, args)
