"""`snn_rhythm.engines.chain.Backend` for the CPU: allocates for a chain's kernels, and shares its tiles out."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_rhythm.engines.chain import Link, LinkTensors
from snn_rhythm.engines.cpu import threads
from snn_rhythm.engines.cpu.link_source import LinkForm
from snn_rhythm.engines.cpu.memory import empty
from snn_rhythm.engines.cpu.simd import REGISTER, WIDEST
from snn_rhythm.engines.cpu.source import kernels

_ABSENT = np.empty((0, 0, 0), dtype=np.float32)


def takes_routes(branches: int) -> bool:
    # A routed synapse costs about as much as two masked ones.
    return 2 < branches <= 256


def prefers_blas(duty: float, batch: int) -> bool:
    # The sum over lanes in the weight gradient costs the same however few they are.
    return duty * (1 + WIDEST / _lanes_for(batch)) > 1


def forward(
    links: Sequence[Link], x: Tensor, keep_state: bool, keep_tape: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    launch = _Launch(links, x, _lanes_for(x.shape[1]))
    y, states, tape, arguments = empty(*x.shape[:2], links[-1].visits.size), [], [], []
    for link in links:
        pairs, tensors = link.visits.pairs, link.tensors
        taped = empty(launch.tiles * keep_tape, pairs * len(link.program.taped), launch.lanes)
        keep = empty(launch.tiles, pairs if link.dropout else 0, launch.lanes)
        if link.dropout:
            torch.ge(keep.uniform_(), link.dropout, out=keep).div_(1 - link.dropout or 1)
        last_state = empty(*tensors.state.shape).numpy() if keep_state else _ABSENT
        weights = tensors.weights.numpy(), tensors.feedback_weights.numpy(), tensors.biases.numpy()
        arguments += [*_link_arguments(link, taped, keep), *weights, last_state]
        states += [torch.from_numpy(last_state)] * keep_state
        tape += [taped, keep]
    launch.run("forward", y.numpy(), *arguments)
    return y, states, tape


def backward(
    links: Sequence[Link],
    x: Tensor,
    tape: Sequence[Tensor],
    grad_y: Tensor,
    grad_states: Sequence[Tensor | None],
    need_x: bool,
    need_state: bool,
) -> tuple[Tensor | None, list[LinkTensors]]:
    launch = _Launch(links, x, tape[0].shape[2])
    grad_x = empty(*x.shape) if need_x else None
    arguments, partials = [], []
    for index, (link, grad_last) in enumerate(zip(links, grad_states, strict=True)):
        tensors, size = link.tensors, link.visits.size
        grad_state = empty(*tensors.state.shape) if need_state else None
        grad_weights = launch.zeros_per_worker(*tensors.weights.shape)
        grad_feedback = launch.zeros_per_worker(*tensors.feedback_weights.shape)
        sums = launch.zeros_per_worker((len(tensors.biases) + len(link.program.learned)) * size, REGISTER)
        arguments += [
            *_link_arguments(link, *tape[2 * index : 2 * index + 2]),
            tensors.weights.mT.contiguous().numpy() if index or need_x else _ABSENT,
            tensors.feedback_weights.mT.contiguous().numpy(),
            *map(_optional, (grad_last, grad_state, grad_weights, grad_feedback)),
            sums.numpy(),
        ]
        partials.append((sums, grad_state, grad_weights, grad_feedback))
    launch.run("backward", grad_y.numpy(), _optional(grad_x), *arguments)

    grads = []
    for link, (sums, state, weights, feedback) in zip(links, partials, strict=True):
        per_neuron, biases = sums.sum(dim=(0, 2)).view(-1, link.visits.size), len(link.tensors.biases)
        state = link.tensors.state if state is None else state  # Not needed, and dropped by the caller.
        grads.append(LinkTensors(per_neuron[biases:], state, weights.sum(0), per_neuron[:biases], feedback.sum(0)))
    return grad_x, grads


class _Launch:
    """One run of a chain's kernel on `x`, in tiles of `lanes` samples."""

    def __init__(self, links: Sequence[Link], x: Tensor, lanes: int) -> None:
        self.links, self.x, self.lanes, self.tiles = links, x, lanes, -(-x.shape[1] // lanes)
        work = self.tiles * lanes * (len(x) * x.shape[2] + sum(link.visits.pairs for link in links))
        self.workers = threads.workers_for(self.tiles, work)

    def zeros_per_worker(self, *shape: int) -> Tensor:
        return empty(self.workers, *shape).zero_()

    def run(self, direction: str, *arguments: Any) -> None:
        forms = tuple(map(_form, self.links))
        sizes = [self.x.shape[2]] * 2
        sizes += [link.visits.size for link, form in zip(self.links, forms, strict=True) for _ in form.regions]
        # One spare row each, which `link_source` counts on, keeps wide regions out of the same cache sets.
        regions = np.array([0, *itertools.accumulate(size + 1 for size in sizes)])
        scratch = empty(self.workers, regions[-1], self.lanes)
        everyone, zeros = np.arange(max(sizes), dtype=np.uint32), np.zeros(max(sizes), dtype=np.float32)
        shared = scratch.numpy(), regions, everyone, zeros, self.x.numpy()
        threads.run(getattr(kernels(forms, self.lanes), direction), self.workers, self.tiles, *shared, *arguments)


def _form(link: Link) -> LinkForm:
    routed = link.route is not None, link.feedback_route is not None
    return LinkForm(
        link.program, len(link.tensors.weights), link.emits.pairs < link.visits.pairs, link.dropout > 0, *routed
    )


def _lanes_for(batch: int) -> int:
    """Wide tiles spread the cost of indexing over more samples, but each thread needs a tile of its own."""
    lanes = WIDEST
    while lanes > REGISTER and (lanes - REGISTER) * torch.get_num_threads() >= batch:
        lanes //= 2
    return lanes


def _link_arguments(link: Link, taped: Tensor, keep: Tensor) -> list[np.ndarray]:
    """A link's arguments up to its weights. Unsigned indices spare Numba its check for negative ones."""
    visits, emits = link.visits, link.emits
    return [
        *(visits.starts.numpy(), visits.neuron.numpy().view(np.uint32)),
        *(emits.starts.numpy(), emits.neuron.numpy().view(np.uint32)),
        visits.flags.numpy(),
        *map(_optional, (link.route, link.feedback_route)),
        np.array([node.label for node in link.program.constants], dtype=np.float32),
        *(link.tensors.params.numpy(), link.tensors.state.numpy(), taped.numpy(), keep.numpy()),
    ]


def _optional(tensor: Tensor | None) -> np.ndarray:
    return _ABSENT if tensor is None else tensor.numpy()
