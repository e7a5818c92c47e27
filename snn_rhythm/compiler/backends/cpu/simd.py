"""SIMD vectors of float32 and raw pointers for Numba. Every private name of Numba's that the library uses is here.

Explicit vectors compile faster, and more surely, than vectorised loops. A vector may span several registers; LLVM
splits it. Operations take any mix of vectors and scalars. Nothing is bounds-checked.
"""

import functools
import math
import operator
import platform
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

_HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features())
REGISTER = 16 if _HAS_AVX512 else 8
"""Floats per register."""
WIDEST = 64 if _HAS_AVX512 else 16
"""Floats in the widest vector: four such sums take half of the registers."""
BLOCK = 8
"""The side of the square that `transpose_block` copies."""


COMPILER = f"Numba {numba.__version__} for {cpu_target.target_context.codegen().magic_tuple()}"
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels allocate nothing, so need no reference counting.
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)

kernel = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""For helpers that take or return vectors, which then stay in registers."""

Pointer = Any
"""Indexed like an array."""


def entry_point(function: Callable[..., None], is_cached: bool) -> Any:
    """Compile a C function of two pointers to int64."""
    pointer = types.CPointer(types.int64)
    return numba.cfunc(types.void(pointer, pointer), cache=is_cached, **_OPTIONS)(function)


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


class _Rows(types.Type):
    """A pointer to vectors, aligned to a register."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"rows_of_{lanes}")


@register_model(_Rows)
class _RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, rows: _Rows) -> None:
        super().__init__(manager, rows, ir.VectorType(ir.FloatType(), rows.lanes).as_pointer())


def _row(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, int]:
    """The address and alignment of `rows[index]`."""
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.gep(args[0], [index]), 4 * min(signature.args[0].lanes, REGISTER)


@infer_global(operator.getitem)
class _GetRow(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        return _Vector(args[0].lanes)(*args) if isinstance(args[0], _Rows) else None


@infer_global(operator.setitem)
class _SetRow(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        return types.void(*args) if isinstance(args[0], _Rows) else None


@lower_builtin(operator.getitem, _Rows, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, alignment = _row(context, builder, signature, args)
    return builder.load(address, align=alignment)


@lower_builtin(operator.setitem, _Rows, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = _widen(context, builder, args[2], signature.args[2], signature.args[0].lanes)
    return builder.store(vector, *_row(context, builder, signature, args))


def _like(x: Any, value: float) -> ir.Constant:
    return ir.Constant(x.type, [value] * x.type.count)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes)))


def _widen(context: Any, builder: Any, value: Any, value_type: Any, lanes: int) -> Any:
    """A number or a narrower vector, repeated to fill `lanes`."""
    if not isinstance(value_type, _Vector):
        number = context.cast(builder, value, value_type, types.float32)
        value = builder.insert_element(ir.VectorType(ir.FloatType(), 1)([0.0]), number, ir.IntType(32)(0))
    if value.type.count == lanes:
        return value
    return _shuffle(builder, value, value, [lane % value.type.count for lane in range(lanes)])


def _llvm(builder: Any, name: str, *args: Any) -> Any:
    vector = args[0].type
    signature = ir.FunctionType(vector, [vector] * len(args))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{vector.count}f32")
    return builder.call(function, args)


def type_of(element: str, lanes: int) -> Any:
    """A pointer to "vector"s of `lanes`, to "register"s, or to one of NumPy's types; or, for "", an integer."""
    if element in ("vector", "register"):
        return _Rows(lanes if element == "vector" else min(lanes, REGISTER))
    return types.CPointer(getattr(types, element)) if element else types.int64


def reader(fields: Callable[[Any], Any], cls: Any, lanes: int) -> Any:
    """An intrinsic that makes a named tuple `cls` from `(record, frame)`.

    `fields(cls)` lists for each field a nested class, or its element and a function from the record's word and the
    frame to its value. Both take an `ir.IRBuilder` first.
    """

    def typed(cls: Any) -> Any:
        members = [type_of(kind[0], lanes) if isinstance(kind, tuple) else typed(kind) for kind in fields(cls)]
        return types.BaseTuple.from_types(members, cls)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = (builder.load(builder.gep(args[0], [_INT64(index)])) for index in range(1 << 20))

        def in_frame(index: Any) -> Any:
            return builder.load(builder.gep(args[1], [_INT64(index) if isinstance(index, int) else index]))

        def build(kind: Any) -> Any:
            if not isinstance(kind, tuple):
                return context.make_tuple(builder, typed(kind), [build(member) for member in fields(kind)])
            value = kind[1](builder, next(words), in_frame)
            return builder.inttoptr(value, context.get_value_type(type_of(kind[0], lanes))) if kind[0] else value

        return build(cls)

    return intrinsic(lambda _, record, frame: (typed(cls)(record, frame), generate))


def _cast(target: Callable[[Any], Any], convert: Callable[[Any], Any]) -> Any:
    def typed(_: Any, value: Any) -> Any:
        result = target(value)
        return result(value), lambda context, builder, _, args: convert(builder)(
            args[0], context.get_value_type(result)
        )

    return intrinsic(typed)


as_floats = _cast(lambda _: types.CPointer(types.float32), lambda builder: builder.bitcast)
words_at = _cast(lambda _: types.CPointer(types.int64), lambda builder: builder.inttoptr)
indices_at = _cast(lambda _: types.CPointer(types.int32), lambda builder: builder.inttoptr)
address_of = _cast(lambda _: types.int64, lambda builder: builder.ptrtoint)


@intrinsic
def lanes_of(_: Any, rows: Any) -> Any:
    return types.int64(rows), lambda *_: _INT64(rows.lanes)


@intrinsic
def shifted(_: Any, pointer: Any, count: Any) -> Any:
    """`pointer`, `count` elements on."""
    return pointer(pointer, types.intp), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def call(_: Any, address: Any, record: Any, frame: Any) -> Any:
    """An `entry_point`, by its address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type]).as_pointer()
        builder.call(builder.inttoptr(args[0], function), args[1:])

    return types.void(types.int64, record, frame), generate


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return what it was."""
    return types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw("add", args[0], _INT64(1), "seq_cst")


FLUSHING_DENORMALS = 0x8040
"""Bits of x86's floating-point mode. There, a denormal takes a hundred times as long; elsewhere they do nothing."""


@intrinsic
def swap_float_mode(_: Any, kept: Any, added: Any) -> Any:
    """Set this thread's mode to `mode & kept | added`, and return the old one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return _INT32(0)
        mode, kind = cgutils.alloca_once(builder, _INT32), ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        read, write = (
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{verb}mxcsr") for verb in ("st", "ld")
        )
        builder.call(read, [builder.bitcast(mode, cgutils.voidptr_t)])
        old = builder.load(mode)
        builder.store(builder.or_(builder.and_(old, args[0]), args[1]), mode)
        builder.call(write, [builder.bitcast(mode, cgutils.voidptr_t)])
        builder.fence("seq_cst")  # Streamed stores must be visible to the other threads too.
        return old

    return types.int32(types.int32, types.int32), generate


@intrinsic
def splat(_: Any, rows: Any, number: Any) -> Any:
    """`number` as a vector like those of `rows`."""
    return _Vector(rows.lanes)(rows, number), lambda context, builder, _, args: _widen(
        context, builder, args[1], number, rows.lanes
    )


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, index), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def stream(_: Any, rows: Any, index: Any, value: Any) -> Any:
    """`rows[index] = value`, past the cache, for data that will not be read soon."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        instruction = _store(context, builder, signature, args)
        if rows.lanes >= 16:  # Less than a cache line would have to be merged with memory.
            instruction.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(rows, index, value), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Ask for the cache lines of `pointer[index]`. Any index is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep, data_cache = _INT32(0), _INT32(2), _INT32(1)
        for offset in range(0, 4 * getattr(pointer, "lanes", 1), 64):
            builder.call(function, [builder.gep(data, [_INT64(offset)]), read, keep, data_cache])

    return types.void(pointer, types.intp), generate


@intrinsic
def transpose_block(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """`target[c * target_stride + r] = source[r * source_stride + c]`, over a square of `BLOCK`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def addresses(floats: Any, stride: Any) -> list[Any]:
            pointers = (builder.gep(floats, [builder.mul(stride, _INT64(k))]) for k in range(BLOCK))
            return [builder.bitcast(pointer, ir.VectorType(ir.FloatType(), BLOCK).as_pointer()) for pointer in pointers]

        vectors = [builder.load(address, align=4) for address in addresses(args[2], args[3])]
        half = BLOCK // 2
        zips = [[first + k + side for k in range(half) for side in (0, BLOCK)] for first in (0, half)]
        for _ in range(half.bit_length()):  # A perfect shuffle, log2(BLOCK) times over, is a transposition.
            vectors = [_shuffle(builder, vectors[k], vectors[k + half], order) for k in range(half) for order in zips]
        for vector, address in zip(vectors, addresses(args[0], args[1]), strict=True):
            builder.store(vector, address, align=4)

    return types.void(target, types.intp, source, types.intp), generate


def _registers(builder: Any, vector: Any) -> list[Any]:
    width = min(vector.type.count, REGISTER)
    return [
        _shuffle(builder, vector, vector, range(first, first + width)) for first in range(0, vector.type.count, width)
    ]


@intrinsic
def accumulate(_: Any, sums: Any, index: Any, value: Any) -> Any:
    """Add all registers of `value` to `sums[index]`, whose lanes are to be summed later."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        parts = _registers(
            builder, _widen(context, builder, args[2], value, max(getattr(value, "lanes", 1), sums.lanes))
        )
        total = functools.reduce(builder.fadd, [*parts, _load(context, builder, signature, args)])
        builder.store(total, *_row(context, builder, signature, args))

    return types.void(sums, index, value), generate


def _dot(builder: Any, a: Any, b: Any) -> Any:
    first, *rest = zip(_registers(builder, a), _registers(builder, b), strict=True)
    return functools.reduce(lambda total, pair: _llvm(builder, "fmuladd", *pair, total), rest, builder.fmul(*first))


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """A register whose lanes add up to the dot product."""
    return _Vector(min(a.lanes, REGISTER))(a, b), lambda _, builder, __, args: _dot(builder, *args)


@intrinsic
def dots(_: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Four registers, whose lanes add up to the dot products of `x` with `a`, `b`, `c` and `d`."""
    width = min(x.lanes, REGISTER)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        p, q, r, s = (_dot(builder, args[0], other) for other in args[1:])
        low, high = _shuffle(builder, p, q, range(2 * width)), _shuffle(builder, r, s, range(2 * width))
        return _shuffle(builder, low, high, range(4 * width))

    return _Vector(4 * width)(x, a, b, c, d), generate


@intrinsic
def register_sums(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Sixteen floats: the sum of each register of `a`, then of `b`, `c` and `d`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(x: Any, y: Any, lanes: int) -> Any:
            even, odd = (_shuffle(builder, x, y, range(first, 2 * lanes, 2)) for first in (0, 1))
            return builder.fadd(even, odd)

        sums = fold(fold(args[0], args[1], a.lanes), fold(args[2], args[3], a.lanes), a.lanes)
        while sums.type.count > 16:
            sums = fold(sums, sums, sums.type.count // 2)
        return sums

    return _Vector(16)(a, b, c, d), generate


def _lanewise(arity: int, emit: Callable[..., Any]) -> Any:
    """An intrinsic as wide as its widest argument. `emit` takes the IR builder and the widened arguments."""

    def typed(*arguments: Any) -> Any:
        lanes = max(getattr(argument, "lanes", 1) for argument in arguments)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(
                builder, *(_widen(context, builder, *pair, lanes) for pair in zip(args, arguments, strict=True))
            )

        return _Vector(lanes)(*arguments), generate

    by_arity = [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)]
    return intrinsic(by_arity[arity - 1])


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return builder.select(compare(symbol, a, b), _like(a, 1), _like(a, 0))

    return _lanewise(2, emit)


def _exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2**n exp(r) with |r| <= ln(2) / 2, by Taylor's series. LLVM's own would call libm once per lane."""
    number, integers = functools.partial(_like, x), ir.VectorType(ir.IntType(32), x.type.count)
    lowest, highest = number(-87.3), number(89.0)
    underflows = builder.fcmp_ordered("<", x, lowest)
    bounded = builder.select(builder.fcmp_ordered(">", x, highest), highest, builder.select(underflows, lowest, x))
    n = _llvm(builder, "rint", builder.fmul(bounded, number(1 / math.log(2))))
    coarse_ln2 = 355 / 512  # Its multiples are exact in float32.
    r = _llvm(builder, "fmuladd", n, number(-coarse_ln2), bounded)
    r = _llvm(builder, "fmuladd", n, number(coarse_ln2 - math.log(2)), r)
    series = number(1 / math.factorial(7))
    for order in range(6, -1, -1):
        series = _llvm(builder, "fmuladd", series, r, number(1 / math.factorial(order)))
    # 2**128 is no float32, so the top exponent is applied in two steps. The comparison also keeps NaN from fptosi.
    in_range = builder.fcmp_ordered("<", n, number(128))
    exponent = builder.fptosi(builder.select(in_range, n, number(127)), integers)
    bits = builder.shl(builder.add(exponent, _like(exponent, 127)), _like(exponent, 23))
    result = builder.fmul(builder.select(in_range, series, builder.fadd(series, series)), builder.bitcast(bits, x.type))
    return builder.select(underflows, number(0), result)


add = _lanewise(2, ir.IRBuilder.fadd)
sub = _lanewise(2, ir.IRBuilder.fsub)
mul = _lanewise(2, ir.IRBuilder.fmul)
div = _lanewise(2, ir.IRBuilder.fdiv)
neg = _lanewise(1, ir.IRBuilder.fneg)
exp = _lanewise(1, _exp)
absolute = _lanewise(1, lambda builder, x: _llvm(builder, "fabs", x))
log = _lanewise(1, lambda builder, x: _llvm(builder, "log", x))
sqrt = _lanewise(1, lambda builder, x: _llvm(builder, "sqrt", x))
fma = _lanewise(3, lambda builder, a, b, c: _llvm(builder, "fmuladd", a, b, c))
where = _lanewise(3, lambda builder, mask, a, b: builder.select(builder.fcmp_unordered("!=", mask, _like(a, 0)), a, b))
gt, ge, eq, ne = map(_comparison, (">", ">=", "==", "!="))
