"""SIMD vectors of float32 for Numba. Explicit vectors compile faster, and more surely, than vectorised loops.

A vector may span several registers; LLVM splits it. Its width is part of the dtype of the array that it is loaded
from (`as_vectors`), so Numba specialises each kernel on it. Operations take any mix of vectors and scalars.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

_HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features())
REGISTER = 16 if _HAS_AVX512 else 8
"""Floats per register."""
WIDEST = 64 if _HAS_AVX512 else 16
"""Floats in the widest vector: four such sums take half of the registers."""
BLOCK = 8
"""The side of the square that `transpose_block` copies."""


kernel = numba.njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)
"""Compiles without the GIL, and without reference counting, since kernels allocate nothing."""

inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)
"""For helpers that take or return vectors, which then stay in registers."""


def cached_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that is kept on disk, along with all that it calls. It must have one variant only.

    Numba numbers a function's variants without a lock, so processes that compile at once could swap them.
    """
    compiled = kernel(function)
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it can write to.
        compiled.enable_caching()
    return compiled


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


def _element(array: Any) -> _Vector:
    return _Vector(array.dtype.count // 4)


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


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of `array[tile, row]`, in a C-contiguous array of vectors. Unchecked."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    tile, row = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    index = builder.add(builder.mul(tile, builder.extract_value(array.shape, 1)), row)
    vector = context.get_value_type(_element(signature.args[0]))
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [index])


@intrinsic(prefer_literal=True)
def as_vectors(_: Any, floats: Any, lanes: Any) -> Any:
    """A view of C-contiguous floats, [a, b, lanes], as vectors, [a, b]. `lanes` is a literal."""
    # Raw bytes, whose length Numba spells out in a kernel's symbol. It only numbers a structured dtype, anew in each
    # process, so that cached kernels of different widths could be linked in place of each other.
    vectors = types.Array(types.CharSeq(4 * lanes.literal_value), 2, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(floats)(context, builder, args[0])
        view = context.make_array(vectors)(context, builder)
        shape, strides = (cgutils.unpack_tuple(builder, axes)[:2] for axes in (source.shape, source.strides))
        populate_array(view, builder.bitcast(source.data, view.data.type), shape, strides, vectors.dtype.count, None)
        return view._getvalue()

    return vectors(floats, lanes), generate


@intrinsic
def load(_: Any, array: Any, tile: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return _element(array)(array, tile, row), generate


@intrinsic
def store(_: Any, array: Any, tile: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _widen(context, builder, args[3], value, _element(array).lanes)
        builder.store(vector, _address(context, builder, signature, args), align=4)

    return types.void(array, tile, row, value), generate


@intrinsic
def splat(_: Any, array: Any, number: Any) -> Any:
    """`number` as a vector like those of `array`."""
    vector = _element(array)
    return vector(array, number), lambda context, builder, _, args: _widen(
        context, builder, args[1], number, vector.lanes
    )


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, index), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def stream(_: Any, array: Any, tile: Any, row: Any, value: Any) -> Any:
    """`store` past the cache, for data that will not be read soon. `array` must be aligned to a register."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _widen(context, builder, args[3], value, _element(array).lanes)
        instruction = builder.store(vector, _address(context, builder, signature, args), align=4 * REGISTER)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(array, tile, row, value), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for the cache line `offset` bytes into `array`. An offset outside it is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = builder.bitcast(context.make_array(array)(context, builder, args[0]).data, cgutils.voidptr_t)
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        read, keep, data_cache = int32(0), int32(2), int32(1)
        builder.call(function, [builder.gep(data, [args[1]]), read, keep, data_cache])

    return types.void(array, types.intp), generate


@intrinsic
def transpose_block(_: Any, target: Any, source: Any, row: Any, column: Any) -> Any:
    """`target[c, r] = source[r, c]` over the square that starts at `row`, `column`. Rows are contiguous. Unchecked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def addresses(array_type: Any, value: Any, first_row: Any, first_column: Any) -> list[Any]:
            array = context.make_array(array_type)(context, builder, value)
            vector = ir.VectorType(ir.FloatType(), BLOCK)
            starts = [[builder.add(first_row, first_row.type(k)), first_column] for k in range(BLOCK)]
            pointers = (cgutils.get_item_pointer(context, builder, array_type, array, start) for start in starts)
            return [builder.bitcast(pointer, vector.as_pointer()) for pointer in pointers]

        vectors = [builder.load(address, align=4) for address in addresses(source, args[1], args[2], args[3])]
        half = BLOCK // 2
        zips = [[first + k + side for k in range(half) for side in (0, BLOCK)] for first in (0, half)]
        for _ in range(half.bit_length()):  # A perfect shuffle, log2(BLOCK) times over, is a transposition.
            vectors = [_shuffle(builder, vectors[k], vectors[k + half], order) for k in range(half) for order in zips]
        for vector, address in zip(vectors, addresses(target, args[0], args[3], args[2]), strict=True):
            builder.store(vector, address, align=4)

    return types.void(target, source, types.intp, types.intp), generate


def _registers(builder: Any, vector: Any) -> list[Any]:
    firsts = range(0, vector.type.count, REGISTER)
    return [_shuffle(builder, vector, vector, range(first, first + REGISTER)) for first in firsts]


@intrinsic
def accumulate(_: Any, array: Any, tile: Any, row: Any, value: Any) -> Any:
    """Add all registers of `value` to one of `array`, whose lanes are to be summed later."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        vector = _widen(context, builder, args[3], value, max(getattr(value, "lanes", 1), REGISTER))
        total = functools.reduce(builder.fadd, [*_registers(builder, vector), builder.load(address, align=4)])
        builder.store(total, address, align=4)

    return types.void(array, tile, row, value), generate


@intrinsic
def dots(_: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Four registers, whose lanes add up to the dot products of `x` with `a`, `b`, `c` and `d`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def dot(other: Any) -> Any:
            first, *rest = zip(_registers(builder, args[0]), _registers(builder, other), strict=True)
            return functools.reduce(lambda s, pair: _llvm(builder, "fmuladd", *pair, s), rest, builder.fmul(*first))

        low, high = (_shuffle(builder, dot(p), dot(q), range(2 * REGISTER)) for p, q in (args[1:3], args[3:5]))
        return _shuffle(builder, low, high, range(4 * REGISTER))

    return _Vector(4 * REGISTER)(x, a, b, c, d), generate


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
