"""The one table of what each PyTorch function is. Every stage of the compiler asks it, and none keeps names of its own.

A function that is not listed is `Kind.OTHER`: it is recorded and replayed as it stands, and never moved or rewritten.
"""

import enum
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.nn import functional as F

from snn_rhythm import clock


class Kind(enum.Enum):
    """What a function does, as far as the compiler cares."""

    QUERY = "gives a fact about a tensor other than its values"
    REWIRING = "changes in place whether a tensor needs a gradient"
    UNREPEATABLE = "exposes memory or the autograd graph, so that no plan can stand in for it"
    FILL = "makes a tensor with equal entries"
    POINTWISE = "computes each entry from the same entry of its operands"
    DROPOUT = "zeroes entries at random"
    RESHAPE = "keeps the entries in their order"
    PERMUTE = "reorders the axes"
    REPEAT = "repeats entries"
    SELECT = "picks or moves entries"
    JOIN = "joins tensors"
    LINEAR = "maps the last axis linearly"
    MATRIX_PRODUCT = "multiplies two matrices, or two stacks of them"
    ROUTED_LINEAR = "maps the last axis linearly onto several branches"
    EMBEDDING = "looks rows up by their numbers"
    CONVOLUTION = "convolves each sample"
    MAX_POOL = "takes the maximum of each window"
    AVERAGE_POOL = "takes the mean of each window"
    ADAPTIVE_POOL = "pools each sample to a given size"
    BATCH_NORM = "normalises each channel over the batch"
    INSTANCE_NORM = "normalises each channel of each sample"
    REDUCTION = "reduces an axis"
    AUTOGRAD_FUNCTION = "has a forward and a backward of its own"
    OTHER = "is not known to the compiler"


class Template(enum.Enum):
    """How much a function takes from its first operand, where that is not its values."""

    FORM = "the shape, type and device"
    TYPE = "the type and device"
    LAYOUT = "the strides too"


@dataclass(frozen=True)
class Op:
    """The facts about one function."""

    name: str
    kind: Kind = Kind.OTHER
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Its parameters in their order, with their defaults, for the functions whose arguments a pass reads."""
    rank: int = 0
    """The number of spatial axes of a convolution or a pooling."""
    template: Template | None = None
    keeps_type: bool = True
    is_in_place: bool = False
    is_singular: bool = False
    """Whether it can turn finite numbers, or a zero gradient, into infinity or NaN."""


_TABLE: dict[str, Op] = {}
_ONLY_IN_FUNCTIONAL = set[str]()
"""The `torch` namespace has functions of these names too, with other parameters."""


def _add(kind: Kind, names: str, parameters: Mapping[str, Any] | None = None, **facts: Any) -> None:
    _TABLE.update({name: Op(name, kind, parameters or {}, **facts) for name in names.split()})


def _add_functional(kind: Kind, name: str, **parameters: Any) -> None:
    rank = int(name[-2]) if name[-2].isdigit() else 0
    _add(kind, name, {"input": None} | parameters, rank=rank)
    _ONLY_IN_FUNCTIONAL.add(name)


_add(
    Kind.QUERY,
    "shape size dim ndim ndimension numel nelement __len__ layout requires_grad is_cuda is_cpu is_meta "
    "is_sparse is_nested is_floating_point is_complex get_device element_size is_inference __hash__ _version "
    "_set_grad_enabled",
)
_add(Kind.QUERY, "dtype device", template=Template.TYPE)
_add(Kind.QUERY, "stride is_contiguous", template=Template.LAYOUT)
_add(Kind.REWIRING, "requires_grad_ detach_")
_add(
    Kind.UNREPEATABLE,
    "backward grad grad_fn is_leaf register_hook retain_grad __set__ set_ data_ptr untyped_storage storage_offset "
    "__deepcopy__ __reduce_ex__ __repr__ resize_ numpy __array__ __dlpack__ as_strided as_strided_ squeeze_ unsqueeze_ "
    "t_ transpose_ apply_",
)
_add(Kind.FILL, "zeros ones full blank")
_add(Kind.FILL, "zeros_like ones_like full_like empty_like", template=Template.FORM)
_add(Kind.FILL, "new_zeros new_ones new_full new_empty", template=Template.TYPE)
_add(Kind.OTHER, "rand_like randn_like randint_like", template=Template.FORM, is_singular=True)
_add(Kind.POINTWISE, "add __radd__", {"input": None, "other": None, "alpha": 1})
_add(
    Kind.POINTWISE,
    "sub __rsub__ mul __rmul__ neg abs sign relu sigmoid tanh softplus hardtanh clamp clamp_min clamp_max maximum "
    "minimum where masked_fill lerp addcmul",
)
_add(Kind.POINTWISE, "gt ge lt le eq ne float", keeps_type=False)
_add(Kind.POINTWISE, "div __truediv__ __rdiv__ __rtruediv__ reciprocal pow exp log sqrt rsqrt", is_singular=True)
_add(Kind.RESHAPE, "reshape flatten unflatten squeeze unsqueeze contiguous clone")
_add(Kind.PERMUTE, "permute transpose swapaxes movedim moveaxis")
_add(Kind.REPEAT, "repeat expand", {"input": None})
_add(Kind.SELECT, "chunk split narrow select flip roll")
_add(Kind.SELECT, "__getitem__", {"input": None, "index": None})
_add(Kind.SELECT, "unbind", {"input": None, "dim": 0})
_add(Kind.OTHER, "__setitem__", {"input": None, "index": None, "value": None}, is_in_place=True, is_singular=True)
_add(Kind.OTHER, "detach", is_singular=True)
_add(Kind.AUTOGRAD_FUNCTION, "apply", is_singular=True)
_add(Kind.JOIN, "cat concat stack", {"tensors": None, "dim": 0})
_add(Kind.REDUCTION, "sum mean max", {"input": None, "dim": None, "keepdim": False})
_add(Kind.MATRIX_PRODUCT, "matmul", {"input": None, "other": None})
_add(Kind.MATRIX_PRODUCT, "mm", {"input": None, "mat2": None})
_add(Kind.ROUTED_LINEAR, "routed_linear", dict.fromkeys(["input", "weight", "route", "branches"]))
_add_functional(Kind.LINEAR, "linear", weight=None, bias=None)
_add_functional(Kind.EMBEDDING, "embedding")
_add_functional(Kind.DROPOUT, "dropout", p=0.5, training=True, inplace=False)
_STATISTICS = dict.fromkeys(["running_mean", "running_var", "weight", "bias"])
_add_functional(Kind.BATCH_NORM, "batch_norm", **_STATISTICS, training=False, momentum=0.1, eps=1e-5)
_add_functional(Kind.INSTANCE_NORM, "instance_norm", **_STATISTICS, use_input_stats=True)
for _rank in (1, 2):
    _WINDOW = {"kernel_size": None, "stride": None, "padding": 0}
    _add_functional(
        Kind.CONVOLUTION, f"conv{_rank}d", weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1
    )
    _add_functional(Kind.MAX_POOL, f"max_pool{_rank}d", **_WINDOW, dilation=1, ceil_mode=False)
    _add_functional(
        Kind.AVERAGE_POOL,
        f"avg_pool{_rank}d",
        **_WINDOW,
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    )
    _add_functional(Kind.ADAPTIVE_POOL, f"adaptive_avg_pool{_rank}d")

ADDITIONS = _TABLE["add"], _TABLE["__radd__"]
DIVISIONS = _TABLE["div"], _TABLE["__truediv__"]
GET_ITEM, SET_ITEM, STACK, UNBIND = (_TABLE[name] for name in ("__getitem__", "__setitem__", "stack", "unbind"))
MEAN, MAX, DETACH = _TABLE["mean"], _TABLE["max"], _TABLE["detach"]
REARRANGEMENTS = frozenset([Kind.RESHAPE, Kind.PERMUTE, Kind.REPEAT, Kind.SELECT])
PER_SAMPLE = frozenset([Kind.CONVOLUTION, Kind.MAX_POOL, Kind.AVERAGE_POOL, Kind.ADAPTIVE_POOL, Kind.BATCH_NORM])


def names_of(kind: Kind) -> list[str]:
    """Return the names of the functions of one kind."""
    return [name for name, op in _TABLE.items() if op.kind is kind]


@functools.lru_cache(maxsize=4096)
def op_of(func: Any) -> Op:
    """Return the table's entry for a function."""
    name = clock.name_of(func)
    is_listed = name in _TABLE and (name not in _ONLY_IN_FUNCTIONAL or func is getattr(F, name))
    is_in_place = bool(re.fullmatch(r"\w*[^_]_|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|.shift)__", name))
    return _TABLE[name] if is_listed else Op(name, is_in_place=is_in_place, is_singular=True)
