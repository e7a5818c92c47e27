"""A chain is a run of fused layers. It is one operation to autograd, dense at both ends and packed within."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snn_rhythm.engines.schedule import Schedule
from snn_rhythm.engines.tracing.program import Program
from snn_rhythm.errors import NotFusableError


class LinkTensors(NamedTuple):
    """A link's differentiable inputs, or their gradients. All are float32; a first axis may be empty."""

    params: Tensor
    """[parameters, size]."""
    state: Tensor
    """[variables, B, size]."""
    weights: Tensor
    """[drives, size, senders]. Empty where a chain's first link takes its input directly."""
    biases: Tensor
    """[drives, size]."""
    feedback_weights: Tensor
    """[feedbacks, size, size]."""


class Link(NamedTuple):
    """A layer of neurons with the weights that lead into it, or a linear map alone."""

    program: Program
    visits: Schedule
    """The pairs that are computed."""
    emits: Schedule
    """The pairs whose output may be non-zero: `visits`, or some of them if `visits` is dense."""
    tensors: LinkTensors
    dropout: float = 0.0
    route: Tensor | None = None
    """uint8 [size, senders]. With it there is one weight matrix, and this names the drive of each synapse."""
    feedback_route: Tensor | None = None


class Backend(Protocol):
    """The kernels of one kind of device. Tensors arrive contiguous and detached."""

    def forward(
        self, links: Sequence[Link], x: Tensor, keep_state: bool, keep_tape: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """[T, B, in] to [T, B, out]; each link's last state if `keep_state`; and what `backward` needs."""

    def backward(
        self,
        links: Sequence[Link],
        x: Tensor,
        tape: Sequence[Tensor],
        grad_y: Tensor,
        grad_states: Sequence[Tensor | None],
        need_x: bool,
        need_state: bool,
    ) -> tuple[Tensor | None, list[LinkTensors]]:
        """The gradients of the input and of each link's tensors. Those of `params` cover the learned rows only."""

    def takes_routes(self, branches: int) -> bool:
        """Whether a `routed_linear` is to come as one matrix and its route, or as a masked matrix per branch."""

    def prefers_blas(self, duty: float, batch: int) -> bool:
        """Whether a large product with one dense side, the other being on at `duty`, is better left to PyTorch."""


def backend_for(device: torch.device, unverified: bool) -> Backend:
    """The kernels for `device`, imported at first use. `unverified` admits those not yet run on their device."""
    if device.type not in ("cpu", "cuda"):
        raise NotFusableError(f"there are no kernels for {device.type} devices")
    if device.type == "cuda" and not unverified:
        raise NotFusableError('the Triton kernels have not yet been verified on a GPU; engine="fused" opts in')
    if device.type == "cuda" and find_spec("triton") is None:
        raise NotFusableError("CUDA needs Triton, which this build of PyTorch did not bring")
    backend: Any = import_module(f"snn_rhythm.engines.{device.type}.backend")
    return backend


def run_chain(backend: Backend, links: Sequence[Link], x: Tensor, keep_state: bool) -> tuple[Tensor, list[Tensor]]:
    """[T, B, in] to [T, B, out] and, if `keep_state`, each link's last state."""
    tensors = [x, *(tensor for link in links for tensor in link.tensors)]
    keep_tape = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    layout = [link._replace(tensors=None) for link in links]  # type: ignore[arg-type]
    with torch.autocast(x.device.type, enabled=False):
        y, *states = _Chain.apply(backend, layout, keep_state, keep_tape, *(t.float().contiguous() for t in tensors))
    return y, states


_FIELDS = len(LinkTensors._fields)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, layout: list[Link], keep_state: bool, keep_tape: bool, x: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        y, states, tape = backend.forward(_filled(layout, tensors), x.detach(), keep_state, keep_tape)
        ctx.save_for_backward(x, *tensors, *tape)
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.layout, ctx.y_shape = backend, layout, y.shape
        return y, *states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor | None, *grad_states: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        links, needs = _filled(ctx.layout, saved), ctx.needs_input_grad[4:]
        need_state = any(needs[1 + LinkTensors._fields.index("state") :: _FIELDS])
        grad_x, link_grads = ctx.backend.backward(
            links,
            x.detach(),
            saved[len(links) * _FIELDS :],
            x.new_zeros(ctx.y_shape) if grad_y is None else grad_y.detach().contiguous(),
            [None if grad is None else grad.detach().contiguous() for grad in grad_states or [None] * len(links)],
            needs[0],
            need_state,
        )
        grads = [grad_x]
        for link, grad in zip(links, link_grads, strict=True):
            params = torch.zeros_like(link.tensors.params)
            for row, index in enumerate(link.program.learned):
                params[index] = grad.params[row]
            grads += grad._replace(params=params)
        return None, None, None, None, *(grad if need else None for grad, need in zip(grads, needs, strict=True))


def _filled(layout: Sequence[Link], tensors: Sequence[Tensor]) -> list[Link]:
    rest = (tensor.detach() for tensor in tensors)
    return [link._replace(tensors=LinkTensors(*(next(rest) for _ in range(_FIELDS)))) for link in layout]
