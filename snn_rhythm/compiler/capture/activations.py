"""Keeps a recorded call from needing the plain loop's memory.

Past a budget, the tensors that autograd saves are dropped, since a plan is about to compute the results anew. If the
call turns out to run plainly after all, they are computed again from the recorded operations, as in checkpointing.
"""

import ctypes
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.ir import draws
from snn_rhythm.compiler.ir.nodes import NeuronStep, Node
from snn_rhythm.compiler.ir.values import Env
from snn_rhythm.support import private

BUDGET = 1 << 28
"""The most bytes of activations that a recording or a verification keeps."""
_BYTES_OF_A_NODE = 1 << 14
"""Autograd's own bookkeeping is counted too, and so is its time."""
_BYTES_BETWEEN_TRIMS = 1 << 26
_trim_heap = getattr(ctypes.CDLL(private.CORE_LIBRARY), "malloc_trim", int)
"""The graph's small objects settle in the gaps that dropped tensors leave, so glibc would keep all of that memory."""


def saved_bytes(node: Node) -> int:
    """Estimate what one run of a node keeps for the backward pass."""
    sizes = [math.prod(value.shape) * value.dtype.itemsize for value in node.results if value.requires_grad]  # type: ignore[union-attr]
    return (sum(sizes) + _BYTES_OF_A_NODE * bool(sizes)) * (2 if isinstance(node, NeuronStep) else 1)


def _itself(tensor: Tensor) -> Tensor:
    return tensor


class Activations:
    """The operations of one call in their order, and what autograd saved for them.

    Args:
        starting_point: Returns the sources as they were before the call.
    """

    def __init__(self, starting_point: Callable[[], Env]) -> None:
        self.tape: list[Node] = []
        self._starting_point = starting_point
        self._bytes, self._hooks = 0, ExitStack()
        self._first_dropped: int | None = None
        self._slots: list[list[Tensor | None]] = []
        self._dropped = 0

    @property
    def are_complete(self) -> bool:
        """Whether the call's own results can be differentiated at no further cost."""
        return not self._dropped

    def add(self, node: Node) -> None:
        """Note that `node` has just run."""
        self.tape.append(node)
        if self._first_dropped is not None:
            for slot in self._slots[self._dropped :]:
                slot[0] = None
            self._dropped, self._bytes = len(self._slots), self._bytes + saved_bytes(node)
            if self._bytes > _BYTES_BETWEEN_TRIMS:
                self._bytes = 0
                _trim_heap(0)
        elif (total := self._bytes + saved_bytes(node)) <= BUDGET:
            self._bytes = total
        else:
            self._first_dropped = len(self.tape)
            self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))

    def close(self) -> None:
        """Drop no more."""
        self._hooks.close()

    def suspended(self) -> AbstractContextManager[Any]:
        """Return a context for the compiler's own runs, whose tensors are neither counted nor dropped."""
        is_dropping = self._first_dropped is not None
        return torch.autograd.graph.saved_tensors_hooks(_itself, _itself) if is_dropping else nullcontext()

    def as_recorded(self) -> AbstractContextManager[Any]:
        """Return a context in which running the tape again keeps its activations only if the recording could."""
        return nullcontext() if self.are_complete else torch.autograd.graph.saved_tensors_hooks(id, torch.as_tensor)

    def restore(self) -> None:
        """Compute all that was dropped."""
        if not self._dropped:
            return
        env, saved = self._starting_point(), []
        with private.ignoring_torch_functions(), torch.enable_grad(), draws.repeating(without_dropout=False):
            for node in self.tape[: self._first_dropped]:
                node.run(env)
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), Tensor.detach):
                for node in self.tape[self._first_dropped :]:
                    node.run(env)
        for slot, tensor in zip(self._slots[: self._dropped], saved, strict=True):
            slot[0] = tensor
        self._slots, self._dropped = [], 0

    def _pack(self, tensor: Tensor) -> list[Tensor | None]:
        with private.ignoring_torch_functions():
            self._slots.append([tensor.detach()])
        return self._slots[-1]

    def _unpack(self, slot: list[Tensor]) -> Tensor:
        if slot[0] is None:
            self.restore()
        return slot[0]
