"""Measures one network. It is called in a process of its own, so that no contender inherits another's heap."""

import os
import random
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import psutil
import torch

import snn_rhythm as sr
from snn_rhythm_recipes.benchmark.cases import JAX, Case
from snn_rhythm_recipes.benchmark.workloads import Work, workload

_FEWEST_REPEATS, _MOST_REPEATS, _SECONDS = 5, 100, 2.0
_BATCHES_OF_VARYING_LENGTH = 100


def measure(case: Case, contender: str, device: str) -> dict[str, float]:
    """The median time and the extra memory of the case's work, and the time of the first call, which compiles."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache:
        if case.model:  # Its first call is reported, so it must start cold.
            os.environ.update(dict.fromkeys(["SNN_RHYTHM_CACHE", "TORCHINDUCTOR_CACHE_DIR"], cache))
        work = workload(case, contender, device)
        # A short call leaves no memory behind for the next to reuse, but some contenders compile for each length.
        first = _timed(lambda: work(case.steps if case.model or contender == JAX else 8), device)
        sr.release_memory()
        memory = _extra_memory(lambda: work(case.steps), device)
        seconds = (_mean_over_lengths if case.has_varying_lengths else _median_time)(work, case.steps, device)
    seconds /= case.steps if case.is_stream else 1
    return {"seconds": seconds, "extra_bytes": memory, "first_call_seconds": first}


def _median_time(work: Work, steps: int, device: str) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_REPEATS or (sum(times) < _SECONDS and len(times) < _MOST_REPEATS):
        times.append(_timed(lambda: work(steps), device))
    return statistics.median(times)


def _mean_over_lengths(work: Work, longest: int, device: str) -> float:
    """A median would hide the few calls that are recorded. Every contender gets the same lengths."""
    lengths = random.Random(0).choices(range(longest // 3, longest + 1), k=_BATCHES_OF_VARYING_LENGTH)
    return statistics.mean(_timed(partial(work, steps), device) for steps in lengths)


def matrix_product_rate(device: str) -> float:
    """Floating-point operations per second in PyTorch's product of two large matrices."""
    matrix = torch.rand(2048, 2048, device=device)
    return 2 * len(matrix) ** 3 / min(_timed(lambda: matrix @ matrix, device) for _ in range(10))


def useful_operations(case: Case) -> float:
    """Floating-point operations in a feed-forward step's products between senders and receivers that are on."""
    hidden = [case.rhythm(layer).mask(case.steps).sum(dim=1) for layer in range(len(case.widths) - 2)]
    active = [torch.tensor(case.widths[0]), *hidden, torch.tensor(case.widths[-1])]
    blocks = [float((senders * receivers).sum()) for senders, receivers in pairwise(active)]
    # Forward and two gradients, but the input needs none.
    return 2 * case.batch * (3 * sum(blocks) - blocks[0])


def _timed(work: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def _extra_memory(work: Callable[[], None], device: str) -> int:
    """The peak during `work`, less the level before it: allocated memory on a GPU, resident memory on a CPU."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    psutil.heap_trim()  # Or the work would reuse what earlier calls have freed, and seem to need none.
    process, done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            levels.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    work()
    done.set()
    watcher.join()
    return max(*levels, process.memory_info().rss) - levels[0]
