"""These intrinsics read records, and move data through raw pointers."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from snn_rhythm.compiler.backends.cpu.simd.vectors import (
    BLOCK,
    INT32,
    INT64,
    REGISTER,
    RowPointer,
    row_address,
    shuffle,
    store_row,
)


def type_of(element: str, lanes: int) -> Any:
    """Return the type of a pointer to `element`s or, for "", of an integer.

    An element is one of NumPy's types, a "vector" of `lanes`, a "register", or the "part" of a vector that fits one.
    """
    widths = {"vector": lanes, "part": min(lanes, REGISTER), "register": REGISTER}
    if element in widths:
        return RowPointer(widths[element])
    return types.CPointer(getattr(types, element)) if element else types.int64


def reader(fields: Callable[[Any], Any], cls: Any, lanes: int) -> Any:
    """Return an intrinsic that makes a named tuple `cls` from `(record, frame)`.

    `fields(cls)` lists for each field a nested class, or its element and a function from the record's word and the
    frame to its value. Both take an `ir.IRBuilder` first.
    """

    def typed(cls: Any) -> Any:
        members = [type_of(kind[0], lanes) if isinstance(kind, tuple) else typed(kind) for kind in fields(cls)]
        return types.BaseTuple.from_types(members, cls)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = (builder.load(builder.gep(args[0], [INT64(index)])) for index in range(1 << 20))

        def in_frame(index: Any) -> Any:
            return builder.load(builder.gep(args[1], [INT64(index) if isinstance(index, int) else index]))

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
doubles_at = _cast(lambda _: types.CPointer(types.float64), lambda builder: builder.inttoptr)
words_at = _cast(lambda _: types.CPointer(types.int64), lambda builder: builder.inttoptr)
indices_at = _cast(lambda _: types.CPointer(types.int32), lambda builder: builder.inttoptr)
address_of = _cast(lambda _: types.int64, lambda builder: builder.ptrtoint)


@intrinsic
def lanes_of(_: Any, rows: Any) -> Any:
    return types.int64(rows), lambda *_: INT64(rows.lanes)


@intrinsic
def shifted(_: Any, pointer: Any, count: Any) -> Any:
    """Return `pointer`, moved on by `count` elements."""
    return pointer(pointer, types.intp), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def call(_: Any, address: Any, record: Any, frame: Any) -> Any:
    """Call an `entry_point` by its address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type]).as_pointer()
        builder.call(builder.inttoptr(args[0], function), args[1:])

    return types.void(types.int64, record, frame), generate


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Atomically add 1 to `counter[0]`, and return what it was."""
    return types.int64(counter), lambda _, builder, __, args: builder.atomic_rmw("add", args[0], INT64(1), "seq_cst")


FLUSHING_DENORMALS = 0x8040
"""These bits of x86's floating-point mode flush denormals, which would take a hundred times as long there."""


@intrinsic
def swap_float_mode(_: Any, kept: Any, added: Any) -> Any:
    """Set this thread's mode to `mode & kept | added`, and return the old one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return INT32(0)
        mode, kind = cgutils.alloca_once(builder, INT32), ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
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
def stream(_: Any, rows: Any, index: Any, value: Any) -> Any:
    """Set `rows[index] = value` past the cache, for data that will not be read soon."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        instruction = store_row(context, builder, signature, args)
        if rows.lanes >= 16:  # Less than a cache line would have to be merged with memory.
            instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return types.void(rows, index, value), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Ask for the cache lines of `pointer[index]`. Any index is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep, data_cache = INT32(0), INT32(2), INT32(1)
        for offset in range(0, 4 * getattr(pointer, "lanes", 1), 64):
            builder.call(function, [builder.gep(data, [INT64(offset)]), read, keep, data_cache])

    return types.void(pointer, types.intp), generate


@intrinsic
def transpose_block(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Set `target[c * target_stride + r] = source[r * source_stride + c]`, over a square of `BLOCK`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def addresses(floats: Any, stride: Any) -> list[Any]:
            pointers = (builder.gep(floats, [builder.mul(stride, INT64(k))]) for k in range(BLOCK))
            return [builder.bitcast(pointer, ir.VectorType(ir.FloatType(), BLOCK).as_pointer()) for pointer in pointers]

        vectors = [builder.load(address, align=4) for address in addresses(args[2], args[3])]
        half = BLOCK // 2
        zips = [[first + k + side for k in range(half) for side in (0, BLOCK)] for first in (0, half)]
        for _ in range(half.bit_length()):  # A perfect shuffle, log2(BLOCK) times over, is a transposition.
            vectors = [shuffle(builder, vectors[k], vectors[k + half], order) for k in range(half) for order in zips]
        for vector, address in zip(vectors, addresses(args[0], args[1]), strict=True):
            builder.store(vector, address, align=4)

    return types.void(target, types.intp, source, types.intp), generate


@intrinsic
def copy_register(_: Any, rows: Any, index: Any, floats: Any) -> Any:
    """Set `rows[index]` to the floats from `floats` on, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(
            builder.load(builder.bitcast(args[2], args[0].type), align=4),
            *row_address(context, builder, signature, args),
        )

    return types.void(rows, index, floats), generate
