"""These intrinsics compute lane by lane, on any mix of vectors and numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from snn_rhythm.compiler.backends.cpu.simd.vectors import (
    INT32,
    INT64,
    Vector,
    call_llvm,
    constant_like,
    shuffle,
    widen,
)


@intrinsic
def splat(_: Any, rows: Any, number: Any) -> Any:
    """Return `number` as a vector like those of `rows`."""
    return Vector(rows.lanes)(rows, number), lambda context, builder, _, args: widen(
        context, builder, args[1], number, rows.lanes
    )


@intrinsic
def uniform(_: Any, rows: Any, counter: Any) -> Any:
    """Hash `counter` to a vector like those of `rows`, whose lanes are independent multiples of 2**-24 below 1."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def mixed(x: Any, constant: Callable[[int], Any], rounds: list[tuple[int, int]]) -> Any:
            for shift, factor in rounds:
                x = builder.mul(builder.xor(x, builder.lshr(x, constant(shift))), constant(factor))
            return x

        # These are the finalisers of SplitMix64 and MurmurHash3. Only the upper bits of each are used.
        key = builder.mul(args[1], INT64(0x9E3779B97F4A7C15))
        key = mixed(key, INT64, [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)])
        key = builder.trunc(builder.lshr(key, INT64(32)), INT32)
        offsets = ir.VectorType(INT32, rows.lanes)([lane * 0x9E3779B9 % 2**32 for lane in range(rows.lanes)])
        keys = builder.insert_element(offsets, key, INT32(0))
        keys = builder.add(shuffle(builder, keys, keys, [0] * rows.lanes), offsets)
        bits = mixed(keys, functools.partial(constant_like, keys), [(16, 0x85EBCA6B), (13, 0xC2B2AE35)])
        whole = builder.sitofp(builder.lshr(bits, constant_like(bits, 8)), ir.VectorType(ir.FloatType(), rows.lanes))
        return builder.fmul(whole, constant_like(whole, 2.0**-24))

    return Vector(rows.lanes)(rows, types.int64), generate


def _lanewise(arity: int, emit: Callable[..., Any]) -> Any:
    """Make an intrinsic as wide as its widest argument. `emit` takes the IR builder and the widened arguments."""

    def typed(*arguments: Any) -> Any:
        lanes = max(getattr(argument, "lanes", 1) for argument in arguments)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *(widen(context, builder, *pair, lanes) for pair in zip(args, arguments, strict=True)))

        return Vector(lanes)(*arguments), generate

    by_arity = [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)]
    return intrinsic(by_arity[arity - 1])


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return builder.select(compare(symbol, a, b), constant_like(a, 1), constant_like(a, 0))

    return _lanewise(2, emit)


def _exp(builder: Any, x: Any) -> Any:
    """Compute 2**n exp(r), where |r| <= ln(2) / 2, by Taylor's series. LLVM's exp would call libm once per lane."""
    number, integers = functools.partial(constant_like, x), ir.VectorType(ir.IntType(32), x.type.count)
    lowest, highest = number(-87.3), number(89.0)
    underflows = builder.fcmp_ordered("<", x, lowest)
    bounded = builder.select(builder.fcmp_ordered(">", x, highest), highest, builder.select(underflows, lowest, x))
    n = call_llvm(builder, "rint", builder.fmul(bounded, number(1 / math.log(2))))
    coarse_ln2 = 355 / 512  # Its multiples are exact in float32.
    r = call_llvm(builder, "fmuladd", n, number(-coarse_ln2), bounded)
    r = call_llvm(builder, "fmuladd", n, number(coarse_ln2 - math.log(2)), r)
    series = number(1 / math.factorial(7))
    for order in range(6, -1, -1):
        series = call_llvm(builder, "fmuladd", series, r, number(1 / math.factorial(order)))
    # 2**128 is no float32, so the top exponent is applied in two steps. The comparison also keeps NaN from fptosi.
    in_range = builder.fcmp_ordered("<", n, number(128))
    exponent = builder.fptosi(builder.select(in_range, n, number(127)), integers)
    bits = builder.shl(builder.add(exponent, constant_like(exponent, 127)), constant_like(exponent, 23))
    result = builder.fmul(builder.select(in_range, series, builder.fadd(series, series)), builder.bitcast(bits, x.type))
    return builder.select(underflows, number(0), result)


add = _lanewise(2, ir.IRBuilder.fadd)
sub = _lanewise(2, ir.IRBuilder.fsub)
mul = _lanewise(2, ir.IRBuilder.fmul)
div = _lanewise(2, ir.IRBuilder.fdiv)
neg = _lanewise(1, ir.IRBuilder.fneg)
exp = _lanewise(1, _exp)
absolute = _lanewise(1, lambda builder, x: call_llvm(builder, "fabs", x))
log = _lanewise(1, lambda builder, x: call_llvm(builder, "log", x))
sqrt = _lanewise(1, lambda builder, x: call_llvm(builder, "sqrt", x))
fma = _lanewise(3, lambda builder, a, b, c: call_llvm(builder, "fmuladd", a, b, c))
where = _lanewise(
    3, lambda builder, mask, a, b: builder.select(builder.fcmp_unordered("!=", mask, constant_like(a, 0)), a, b)
)
gt, ge, eq, ne = map(_comparison, (">", ">=", "==", "!="))
