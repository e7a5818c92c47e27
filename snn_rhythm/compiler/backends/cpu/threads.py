"""Runs the driver on several threads.

PyTorch's OpenMP threads spin for milliseconds after each of its operations, so threads of our own would have to
fight them for the cores. Where that runtime can be reached, kernels run on those same threads. Numba's pools would
not do: each is unsafe either after a fork or when called from two threads.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from snn_rhythm.support import private

# Below about this many values, waking a thread takes longer than the work.
_WORK_PER_THREAD = 100_000

_DRIVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_openmp_parallel = getattr(ctypes.CDLL(private.CORE_LIBRARY), "GOMP_parallel", None)


def workers_for(tiles: int, work: float) -> int:
    """Tell how many threads should share `tiles` that compute `work` values in all."""
    return 1 if tiles == 1 else max(1, min(torch.get_num_threads(), tiles, int(work // _WORK_PER_THREAD)))


def run(driver: Any, job: int, workers: int) -> None:
    """Call the compiled `driver` with the address of a `job`, on at least `workers` threads, without the GIL."""
    if workers == 1:
        _callable(driver.address)(job, None)
    elif _openmp_parallel is not None:
        # A full team, as PyTorch uses: OpenMP would end the threads that a smaller one leaves out.
        _openmp_parallel(ctypes.c_void_p(driver.address), ctypes.c_void_p(job), torch.get_num_threads(), 0)
    else:
        futures = [_pool().submit(_callable(driver.address), job, None) for _ in range(workers)]
        try:
            wait(futures)
        finally:
            wait(futures)  # Even when interrupted: they write to memory that is about to be freed.


@functools.cache
def _callable(address: int) -> Any:
    return _DRIVER(address)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="snn_rhythm")


def _forget_threads() -> None:
    """A forked child inherits no threads, and OpenMP would wait for them for ever."""
    global _openmp_parallel
    _openmp_parallel = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
