"""These intrinsics work on blocks of vectors, and across the lanes of one."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from snn_rhythm.compiler.backends.cpu.simd.vectors import (
    INT32,
    INT64,
    PERMUTATION,
    REGISTER,
    Vector,
    call_llvm,
    constant_like,
    load_row,
    row_address,
    shuffle,
    widen,
)


@intrinsic
def each(typing: Any, function: Any, *arguments: Any) -> Any:
    """Call `function` on the members of the plain tuples among `arguments`, in step, and return a tuple of results.

    This is a loop that is sure to be unrolled, so that a block of sums stays in registers.
    """
    packed = types.StarArgTuple(arguments)
    (count,) = {len(kind) for kind in packed if isinstance(kind, types.UniTuple)}
    kinds = [kind.dtype if isinstance(kind, types.UniTuple) else kind for kind in packed]
    inner = typing.resolve_function_type(function, tuple(map(types.unliteral, kinds)), {})

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, results = cgutils.unpack_tuple(builder, args[1]), []
        for at in range(count):
            members = [
                builder.extract_value(value, at) if isinstance(kind, types.UniTuple) else value
                for value, kind in zip(values, packed, strict=True)
            ]
            members = [context.cast(builder, *cast) for cast in zip(members, kinds, inner.args, strict=True)]
            results.append(context.get_function(function, inner)(builder, members))
        if inner.return_type == types.void:
            results = [context.get_dummy_value()] * count
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(inner.return_type, count)(function, packed), generate


def counter(length: Callable[[int], int]) -> Any:
    """Make the intrinsic `count(rows, first, last)`, which gives the tuple `first`, `first + 1` and so on.

    Its `length` is a function of the lanes of `rows`. Where it would pass `last`, it repeats that.
    """

    def typed(_: Any, rows: Any, first: Any, last: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            numbers = [builder.add(args[1], INT64(at)) for at in range(length(rows.lanes))]
            bounded = [builder.select(builder.icmp_signed("<", n, args[2]), n, args[2]) for n in numbers]
            return context.make_tuple(builder, signature.return_type, bounded)

        return types.UniTuple(types.int64, length(rows.lanes))(rows, types.int64, types.int64), generate

    return intrinsic(typed)


@intrinsic
def any_of(_: Any, integers: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.is_not_null(builder, functools.reduce(builder.or_, cgutils.unpack_tuple(builder, args[0])))

    return types.boolean(integers), generate


@intrinsic
def joined(_: Any, vectors: Any) -> Any:
    """Join a tuple of vectors, whose length is a power of two, end to end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = cgutils.unpack_tuple(builder, args[0])
        while len(parts) > 1:
            parts = [
                shuffle(builder, parts[at], parts[at + 1], range(2 * parts[0].type.count))
                for at in range(0, len(parts), 2)
            ]
        return parts[0]

    return Vector(len(vectors) * vectors.dtype.lanes)(vectors), generate


@intrinsic
def split(_: Any, vector: Any, rows: Any) -> Any:
    """Undo `joined`, into vectors like those of `rows`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, _pieces(builder, args[0], rows.lanes))

    return types.UniTuple(Vector(rows.lanes), vector.lanes // rows.lanes)(vector, rows), generate


@intrinsic
def zero_like(_: Any, vector: Any, ignored: Any) -> Any:
    """Return zeros as wide as `vector`. The second argument lets `each` make a tuple of them."""
    return Vector(vector.lanes)(vector, ignored), lambda context, builder, _, __: widen(
        context, builder, INT64(0), types.int64, vector.lanes
    )


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, index), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def permuted(_: Any, register: Any, indices: Any) -> Any:
    """Lane i of the result is lane `indices[i]` of `register`, or zero if that index is negative."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, integers = args[0], ir.VectorType(INT32, REGISTER)
        chosen = builder.load(builder.bitcast(args[1], integers.as_pointer()), align=4)
        if PERMUTATION:
            kind = ir.FunctionType(values.type, [values.type, integers])
            result = builder.call(cgutils.get_or_insert_function(builder.module, kind, PERMUTATION), [values, chosen])
        else:
            result = values
            for at in map(INT32, range(REGISTER)):
                index = builder.and_(builder.extract_element(chosen, at), INT32(REGISTER - 1))
                result = builder.insert_element(result, builder.extract_element(values, index), at)
        return builder.select(
            builder.icmp_signed("<", chosen, constant_like(chosen, 0)), constant_like(values, 0), result
        )

    return register(register, indices), generate


def _pieces(builder: Any, vector: Any, width: int) -> list[Any]:
    firsts = range(0, vector.type.count, width)
    return [shuffle(builder, vector, vector, range(first, first + width)) for first in firsts]


def _registers(builder: Any, vector: Any) -> list[Any]:
    return _pieces(builder, vector, min(vector.type.count, REGISTER))


@intrinsic
def accumulate(_: Any, sums: Any, index: Any, value: Any) -> Any:
    """Add all registers of `value` to `sums[index]`, whose lanes are to be summed later."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        parts = _registers(
            builder, widen(context, builder, args[2], value, max(getattr(value, "lanes", 1), sums.lanes))
        )
        total = functools.reduce(builder.fadd, [*parts, load_row(context, builder, signature, args)])
        builder.store(total, *row_address(context, builder, signature, args))

    return types.void(sums, index, value), generate


def _dot(builder: Any, a: Any, b: Any) -> Any:
    first, *rest = zip(_registers(builder, a), _registers(builder, b), strict=True)
    return functools.reduce(lambda total, pair: call_llvm(builder, "fmuladd", *pair, total), rest, builder.fmul(*first))


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """Return a register whose lanes add up to the dot product."""
    return Vector(min(a.lanes, REGISTER))(a, b), lambda _, builder, __, args: _dot(builder, *args)


@intrinsic
def dots(_: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return four registers, whose lanes add up to the dot products of `x` with `a`, `b`, `c` and `d`."""
    width = min(x.lanes, REGISTER)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        p, q, r, s = (_dot(builder, args[0], other) for other in args[1:])
        low, high = shuffle(builder, p, q, range(2 * width)), shuffle(builder, r, s, range(2 * width))
        return shuffle(builder, low, high, range(4 * width))

    return Vector(4 * width)(x, a, b, c, d), generate


@intrinsic
def register_sums(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return sixteen floats: the sum of each register of `a`, then of `b`, `c` and `d`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(x: Any, y: Any, lanes: int) -> Any:
            even, odd = (shuffle(builder, x, y, range(first, 2 * lanes, 2)) for first in (0, 1))
            return builder.fadd(even, odd)

        sums = fold(fold(args[0], args[1], a.lanes), fold(args[2], args[3], a.lanes), a.lanes)
        while sums.type.count > 16:
            sums = fold(sums, sums, sums.type.count // 2)
        return sums

    return Vector(16)(a, b, c, d), generate
