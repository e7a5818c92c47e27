"""These intrinsics move a register to and from floats that need not be aligned, and add up its lanes."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from snn_rhythm.compiler.backends.cpu.simd.vectors import INT32, REGISTER, Vector, shuffle

_REGISTER = ir.VectorType(ir.FloatType(), REGISTER)


def _address(builder: Any, floats: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(floats, [index]), _REGISTER.as_pointer())


@intrinsic
def zeros(_: Any) -> Any:
    return Vector(REGISTER)(), lambda *_: _REGISTER([0.0] * REGISTER)


@intrinsic
def load(_: Any, floats: Any, index: Any) -> Any:
    """Return the floats from `floats[index]` on."""
    signature = Vector(REGISTER)(floats, types.intp)
    return signature, lambda _, builder, __, args: builder.load(_address(builder, *args), align=4)


@intrinsic
def store(_: Any, floats: Any, index: Any, vector: Any) -> Any:
    """Set the floats from `floats[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(builder, *args[:2]), align=4)

    return types.void(floats, types.intp, vector), generate


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (x,) = args
        while half := x.type.count // 2:
            x = builder.fadd(shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
        return builder.extract_element(x, INT32(0))

    return types.float32(vector), generate
