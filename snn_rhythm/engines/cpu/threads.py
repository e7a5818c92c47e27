"""Runs a kernel on several threads.

PyTorch's OpenMP threads spin for milliseconds after each of its operations, so threads of our own would have to
fight them for the cores. Where that runtime can be reached, kernels run on those same threads. Numba's pools would
not do: each is unsafe either after a fork or when called from two threads.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# Below about this many register operations, waking a thread takes longer than the work.
_WORK_PER_THREAD = 100_000

_TASK = ctypes.CFUNCTYPE(None, ctypes.py_object)
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def workers_for(items: int, work: int) -> int:
    """How many threads should share `items` that take `work` register operations in all."""
    return max(1, min(torch.get_num_threads(), items, work // _WORK_PER_THREAD))


def run(kernel: Callable[..., None], workers: int, items: int, *args: Any) -> None:
    """Call `kernel(worker, first, end, *args)` on equal shares of `range(items)`, which keeps sums repeatable."""
    if workers == 1:
        kernel(0, 0, items, *args)
        return
    kernel(0, 0, 0, *args)  # Compiles on this thread, where it can be interrupted.
    shares, errors = iter(range(workers)), []

    def work() -> None:
        try:
            for worker in shares:
                kernel(worker, items * worker // workers, items * (worker + 1) // workers, *args)
        except BaseException as error:  # ctypes would print it and carry on.
            errors.append(error)

    if _openmp_parallel is not None:
        # A full team, as PyTorch uses: OpenMP would end the threads that a smaller one leaves out.
        _openmp_parallel(_call, ctypes.py_object(work), torch.get_num_threads(), 0)
    else:
        for future in [_pool().submit(work) for _ in range(workers)]:
            future.result()
    if errors:
        raise errors[0]


@_TASK
def _call(work: Callable[[], None]) -> None:
    work()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="snn_rhythm")


def _forget_threads() -> None:
    """A forked child inherits none, and OpenMP would wait for them for ever."""
    global _openmp_parallel
    _openmp_parallel = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
