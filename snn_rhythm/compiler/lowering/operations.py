"""Lowers PyTorch's elementwise operations to the scalar IR. An entry here makes an operation fusable on all devices."""

from collections.abc import Callable
from typing import Any

from snn_rhythm.compiler.ir.arithmetic import Expr
from snn_rhythm.errors import NotFusableError


def _same(x: Expr, *_: Any, **__: Any) -> Expr:
    return x


def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    # The comparisons are false for NaN, which so passes through, as in PyTorch.
    x = x if min is None else (x < min).where(min, x)
    return x if max is None else (x > max).where(max, x)


def _sigmoid(x: Expr) -> Expr:
    return 1 / ((-x).call("exp") + 1)


def _power(x: Expr, exponent: Expr) -> Expr:
    if x.op == "const" and x.label > 0:
        return (x.call("log") * exponent).call("exp")
    if exponent.op != "const":
        raise NotFusableError("its step raises a value to a power that is a tensor")
    power = exponent.label
    if power < 0:
        return 1 / _power(x, x.builder.lift(-power))
    if not (2 * power).is_integer():
        return (x.call("log") * power).call("exp")
    # By squaring, which unlike a logarithm is right for a negative base.
    result, square, whole = x.builder.lift(1) if power.is_integer() else x.call("sqrt"), x, int(power)
    while whole:
        result, square, whole = result * square if whole % 2 else result, square * square, whole // 2
    return result


def _divide(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is not None:
        raise NotFusableError("its step uses a rounding division")
    return x / y


def _softplus(x: Expr, beta: Any = 1.0, threshold: Any = 20.0) -> Expr:
    return (x * beta > threshold).where(x, ((x * beta).call("exp") + 1).call("log") / beta)


def _either(x: Expr, y: Expr) -> Expr:
    return x.where(1, y.call("ne", 0))


def _both(x: Expr, y: Expr) -> Expr:
    return x.where(y.call("ne", 0), 0)


def _primitive(op: str) -> Callable[..., Expr]:
    return lambda x, *others: x.call(op, *others)


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(["alias", "clone", "detach", "expand", "view", "_unsafe_view", "to", "_to_copy"], _same),
    **{op: _primitive(op) for op in ["mul", "neg", "exp", "log", "sqrt", "gt", "ge", "eq", "ne", "where"]},
    **dict.fromkeys(["sgn", "sign"], lambda x: (x > 0) - (x < 0)),
    **dict.fromkeys(["logical_and", "bitwise_and"], _both),
    **dict.fromkeys(["logical_or", "bitwise_or"], _either),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda x: x.call("eq", 0)),
    **dict.fromkeys(["clamp", "clamp_min"], _clamp),
    "abs": _primitive("absolute"),
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": _power,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "isnan": lambda x: x.call("ne", x),
    "copy": lambda _, source, *__: source,
    "fill": lambda _, value: value,
    "zero": lambda x: x.builder.lift(0),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "maximum": lambda x, y: x.call("ne", x).where(x, (x > y).where(x, y)),
    "minimum": lambda x, y: x.call("ne", x).where(x, (x < y).where(x, y)),
    "relu": lambda x: _clamp(x, x.builder.lift(0)),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).where(0, grad),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "hardtanh_backward": lambda grad, x, low, high: _either(x <= low, x >= high).where(0, grad),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh": lambda x: 1 - 2 / ((x * 2).call("exp") + 1),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, threshold: (x * beta > threshold).where(grad, grad * _sigmoid(x * beta)),
}

FILLED_WITH: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"], lambda *_: 0),
    "_efficientzerotensor": lambda *_: 0,
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_: 1),
    **dict.fromkeys(["full", "full_like", "new_full"], lambda *args: args[-1]),
}
"""These operations make a constant tensor. Each entry finds its value from the arguments."""
