"""Replays a circuit's launches as two CUDA graphs. For most networks, launching takes longer than computing.

A graph must never call cuBLAS. PyTorch keeps one cuBLAS workspace per stream, and frees it when any graph that was
captured on that stream is destroyed, while the others still point to it (its issue 193402).
"""

import contextlib
import functools
import gc
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.backends import memory
from snn_rhythm.support import private

Compute = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Maps float32 tensors to others. It draws no random numbers and has no side effects."""

CALLS_BEFORE_RECORDING = 8
"""Recording costs about as much as this many calls, and sequences of ever new lengths would never repay it."""
_CALLS_BEFORE_RETRYING = 1000
_MOST_BYTES = 320 << 20
"""A circuit whose values take more is not recorded, since the card then takes longer than the host anyway."""
_SHARE_OF_THE_CARD = 1 / 32
"""The values of all recordings may take this share. With tapes and gradients, they hold about three times that."""

_lock = threading.RLock()
_has_failed = threading.Event()
"""Once a recording has failed for any reason but lack of memory, the process makes no more."""


class Replays:
    """Keeps the recordings of one computation, whose values take `size` bytes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._calls: Counter[Any] = Counter()

    def run(self, compute: Compute, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return `compute(tensors)`, differentiably."""
        device = tensors[0].device
        if self.size > _MOST_BYTES or (stream := usable_stream(device)) is None:
            return compute(tensors)
        is_learning = torch.is_grad_enabled()
        form = stream, *((tensor.shape, is_learning and tensor.requires_grad) for tensor in tensors)
        recording = memory.recordings.get(self, {}).get(form)
        if recording is None:
            self._calls[form] += 1
            if self._calls[form] <= CALLS_BEFORE_RECORDING or _has_failed.is_set() or not self._has_room(device):
                return compute(tensors)
            self._calls[form] = 0
            try:
                with _lock:
                    recording = memory.recordings.setdefault(self, {})[form] = Recording(compute, tensors)
            except torch.OutOfMemoryError:  # A graph cannot use the memory that PyTorch has cached.
                self._calls[form] = -_CALLS_BEFORE_RETRYING
            except Exception as error:
                _has_failed.set()
                message = f"snn_rhythm goes on without CUDA graphs, since recording one failed with {error!r}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return compute(tensors) if recording is None else _Replayed.apply(recording, *tensors)

    def _has_room(self, device: torch.device) -> bool:
        with _lock:
            taken = sum(each.size * len(own) for each, own in memory.recordings.items())
        return taken + self.size <= _SHARE_OF_THE_CARD * total_memory(device)


class Recording:
    """Holds a forward and a backward graph. They use fixed addresses, so they have the tape of one call only."""

    def __init__(self, compute: Compute, tensors: Sequence[Tensor]) -> None:
        self._compute, is_learning = compute, torch.is_grad_enabled()
        self.taped_call: object = None
        with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
            self._inputs = _copies([tensor.detach() for tensor in tensors])
            self._are_learned = [is_learning and tensor.requires_grad for tensor in tensors]
            self._forward()
            self.is_differentiable = [result.requires_grad for result in self._results]
            self._seeds = [torch.zeros_like(result) for result in self._results if result.requires_grad]
            self._replays = recorded([self._forward, self._backward][: 1 + bool(self._seeds)], tensors[0].device)

    def forward(self, tensors: Sequence[Tensor], call: object) -> list[Tensor]:
        _copy(self._inputs, tensors)
        self._replays[0]()
        self.taped_call = call
        return _copies(self._results)

    def backward(self, seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradients of the `taped_call`'s tensors. This uses the tape up."""
        _copy(self._seeds, [seed for seed, is_used in zip(seeds, self.is_differentiable, strict=True) if is_used])
        self._replays[1]()
        self.taped_call = None
        copies = iter(_copies([grad for grad in self._grads if grad is not None]))
        return [None if grad is None else next(copies) for grad in self._grads]

    def _forward(self) -> None:
        # New leaves, since autograd ties each to the stream on which it was first used.
        self._leaves = [
            own.detach().requires_grad_(flag) for own, flag in zip(self._inputs, self._are_learned, strict=True)
        ]
        with torch.enable_grad():
            self._results = [result.contiguous() for result in self._compute(self._leaves)]

    def _backward(self) -> None:
        results, leaves = ([each for each in side if each.requires_grad] for side in (self._results, self._leaves))
        grads = iter(torch.autograd.grad(results, leaves, self._seeds, allow_unused=True))
        found = [next(grads) if leaf.requires_grad else None for leaf in self._leaves]
        self._grads = [None if grad is None else grad.contiguous() for grad in found]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recording, ctx.call = recording, object()
        ctx.save_for_backward(*tensors)
        with _lock:
            results = recording.forward(tensors, ctx.call)
        ctx.mark_non_differentiable(
            *(result for result, is_used in zip(results, recording.is_differentiable, strict=True) if not is_used)
        )
        return tuple(results)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        with _lock:
            if ctx.recording.taped_call is not ctx.call:  # Another call came between, or this is a second pass.
                ctx.recording.forward(ctx.saved_tensors, ctx.call)
            return None, *ctx.recording.backward(seeds)


def _copy(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy all in one launch, which needs both sides to be laid out alike."""
    if targets:
        private.copy_each(targets, [source.contiguous() for source in sources])


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors]
    _copy(copies, tensors)
    return copies


def usable_stream(device: torch.device) -> object:
    """Return the current stream, or None if something must see each launch or each saved tensor."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing() or private.has_saved_tensor_hooks():
        return None
    if torch.is_anomaly_enabled() or torch.are_deterministic_algorithms_enabled():
        return None
    return torch.cuda.current_stream(device).cuda_stream


def total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def recorded(passes: list[Callable[[], None]], device: torch.device) -> list[Callable[[], None]]:
    """Return a function for each pass that repeats its launches. They share memory, so they must keep their order."""
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    pool, was_collecting = torch.cuda.graph_pool_handle(), gc.isenabled()
    side.wait_stream(own)
    gc.disable()  # It might destroy an older graph, which CUDA forbids during a capture.
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            for work in passes:  # Triton cannot compile or load a kernel during a capture.
                work()
            try:
                return [_captured(work, pool).replay for work in passes]
            except Exception:
                # Older releases of PyTorch refuse to draw random numbers until some capture has ended well.
                with contextlib.suppress(Exception):
                    _captured(lambda: torch.zeros(1, device=device), torch.cuda.graph_pool_handle())
                raise
    finally:
        own.wait_stream(side)
        if was_collecting:
            gc.enable()


def _captured(work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
