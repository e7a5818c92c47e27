"""Runs the BatchNorms in training and the large convolutions that lie between kernels, on the CPU in float32.

A BatchNorm couples the samples of a batch, so no kernel can take it. But unless it feeds back, its input is known for
all steps before it runs, and only its running statistics pass from one step to the next.
"""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.nodes import Call, Edit, Node, is_call, substitute
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.values import Carried, Env, Operand, Value, is_varying
from snn_rhythm.compiler.planning.unfused import Folded, Stepwise, steps_of, whole

_FEWEST_ENTRIES = 1 << 16
"""PyTorch is as quick with fewer than this in one call."""
_RUNNING = ("running_mean", "running_var")


@dataclass(frozen=True)
class DenseLayer(Folded, abc.ABC):
    """One call for all steps, if the node is in a loop."""

    node: Call
    plain: Sequence[Node | Folded | Stepwise]
    """These tasks do the same, for the calls that would gain nothing."""

    @property
    def _source(self) -> Operand:
        return self.node.arguments["input"]

    def run(self, env: Env) -> None:
        """Add the results to `env`."""
        x = whole(self._source, env) if is_varying(self._source) else env[self._source].unsqueeze(0)  # type: ignore[index]
        # Outside a loop, the result is to have the layout that PyTorch would give it.
        if x.numel() and (self.node.steps is not None or x.is_contiguous()):
            with torch.set_grad_enabled(self.node.records_gradient and torch.is_grad_enabled()):
                if (out := self._compute(x, env)) is not None:
                    env[self.node.results[-1]] = out.squeeze(0) if self.node.steps is None else out
                    return
        for task in self.plain:
            task.run(env)

    @abc.abstractmethod
    def _compute(self, x: Tensor, env: Env) -> Tensor | None:
        """Return the result for `x`, [steps, batch, channels, ...], or None to decline."""


class _DenseConvolution(DenseLayer):
    def _compute(self, x: Tensor, env: Env) -> Tensor | None:
        from snn_rhythm.compiler.backends.cpu.dense import pieces

        (weight, bias), outputs = _parameters(self.node, env), math.prod(self.node.results[0].shape[1:])
        piece = pieces.samples_per_piece(len(x) * x.shape[1], outputs, weight.numel())
        if piece is None or not weight.is_contiguous():
            return None
        geometry = *_window(self.node), False, [0], self.node.arguments["groups"]
        return pieces.convolution(x.flatten(0, 1), weight, bias, geometry, piece).unflatten(0, x.shape[:2])


class _Norm(DenseLayer):
    def _compute(self, x: Tensor, env: Env) -> Tensor | None:
        if (normalised := self._normalised(x, env)) is None:
            return None
        (out, moments), given = normalised, self.node.arguments
        steps, kept = 1 if self.node.steps is None else steps_of(self.node, env), 1 - given["momentum"]
        # Each later step shrinks a step's share of the running statistics by the factor `kept`.
        shares = given["momentum"] * kept ** torch.arange(steps - 1, -1, -1, dtype=torch.float64, device=x.device)
        (mean, variance), count = (shares[:, None, None] * moments).sum(0), _per_channel(out)
        for name, gain in zip(_RUNNING, (mean, variance * (count / (count - 1))), strict=True):
            if (old := given[name]) is not None:
                new = (kept**steps * env[old.initial if isinstance(old, Carried) else old] + gain).float()
                env[_updated(self.node, old)] = new if self.node.steps is None else new[None]
        return out if len(out) == steps else out.expand(steps, *out.shape[1:]).contiguous()

    def _normalised(self, x: Tensor, env: Env) -> tuple[Tensor, Tensor] | None:
        from snn_rhythm.compiler.backends.cpu.dense import norm

        if _per_channel(x) == 1 or (self.node.steps is None and x.numel() < _FEWEST_ENTRIES):
            return None
        return norm.batch_norm(x, *_parameters(self.node, env), eps=self.node.arguments["eps"])


@dataclass(frozen=True)
class _NormOfConvolution(_Norm):
    convolution: Call

    @property
    def _source(self) -> Operand:
        return self.convolution.arguments["input"]

    def _normalised(self, x: Tensor, env: Env) -> tuple[Tensor, Tensor] | None:
        from snn_rhythm.compiler.backends.cpu.dense import patches

        filters, positions = _parameters(self.convolution, env), math.prod(self.node.results[-1].shape[2:])
        is_large = len(x) * x.shape[1] * len(filters[0]) * positions >= _FEWEST_ENTRIES
        is_plain = filters[0].is_contiguous() and not (x.requires_grad and torch.is_grad_enabled())
        if not (is_large and is_plain and patches.is_worthwhile(filters[0].shape, positions)):
            return None
        affine, eps = _parameters(self.node, env), self.node.arguments["eps"]
        return patches.normalised_convolution(x, filters, _window(self.convolution), affine, eps)


def _parameters(layer: Call, env: Env) -> tuple[Any, Any]:
    return substitute((layer.arguments["weight"], layer.arguments["bias"]), env.__getitem__)


def _window(convolution: Call) -> list[list[int]]:
    """Return the stride, the padding and the dilation, with an entry for each axis."""
    given = (convolution.arguments[name] for name in ("stride", "padding", "dilation"))
    lists = ([*each] if isinstance(each, Sequence) else [each] for each in given)
    return [each * (convolution.op.rank // len(each)) for each in lists]


def _per_channel(x: Tensor) -> int:
    return x.numel() // (len(x) * x.shape[2])


def dense_layer(group: list[Node], plain: Node | Folded | Stepwise) -> DenseLayer | None:
    """Return a quicker task than `plain` for a group of nodes that no kernel takes, if there is one."""
    node, *others = group
    if others or not isinstance(node, Call) or node.op.kind not in (Kind.BATCH_NORM, Kind.CONVOLUTION):
        return None
    tensors, given = [value for value in (*node.inputs, *node.results) if value is not node.steps], node.arguments
    if any(value.dtype is not torch.float32 or value.device.type != "cpu" for value in tensors):
        return None
    if is_varying(given["weight"]) or is_varying(given["bias"]):
        return None
    if is_call(node, Kind.CONVOLUTION):
        is_usual = len(node.results[0].shape) == node.op.rank + 2 and not isinstance(given["padding"], str)
        return _DenseConvolution(node, [plain]) if is_usual and not isinstance(plain, Stepwise) else None
    return _Norm(node, [plain]) if node.op.kind is Kind.BATCH_NORM and _is_separable(node, plain) else None


def _is_separable(norm: Call, plain: Node | Folded | Stepwise) -> bool:
    """Return whether a BatchNorm is in training, and its running statistics are read only by itself and at the end."""
    given = norm.arguments
    running = [given[name] for name in _RUNNING if given[name] is not None]
    if not given["training"] or not all(isinstance(given[name], int | float) for name in ("momentum", "eps")):
        return False
    if (len(running), len({*running}), len(norm.results)) not in ((0, 0, 1), (2, 2, 3)):
        return False
    if norm.steps is None:
        return True
    x, wanted = given["input"], plain.sequences if isinstance(plain, Stepwise) else ()
    return not (isinstance(x, Carried) and x.sequence in norm.results) and all(
        isinstance(old, Carried) and old.sequence is _updated(norm, old) and old.sequence not in wanted
        for old in running
    )


def _updated(norm: Call, statistic: Operand) -> Value:
    """Return the result that holds the new value of one of a BatchNorm's running statistics."""
    assert isinstance(norm, Edit)
    return norm.results[norm.edits.index(norm.operands.index(statistic))]


def with_norms_in_convolutions(tasks: list[Any], readers: Mapping[Value, Sequence[Node | None]]) -> list[Any]:
    """Return `tasks`, with one task for each convolution of data and the BatchNorm that alone reads it."""
    convolutions = {task.node.results[0]: task for task in tasks if type(task) is _DenseConvolution}
    changed: dict[int, DenseLayer | None] = {}
    for task in tasks:
        if type(task) is not _Norm or (before := convolutions.get(task.node.arguments["input"])) is None:
            continue
        norm, convolution = task.node, before.node
        is_pair = readers[convolution.results[0]] == [norm] and norm.records_gradient == convolution.records_gradient
        if is_pair and convolution.arguments["groups"] == 1:
            changed |= {id(before): None, id(task): _NormOfConvolution(norm, [before, task], convolution)}
    return [new for task in tasks if (new := changed.get(id(task), task)) is not None]
