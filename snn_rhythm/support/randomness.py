"""Lets a trial step draw random numbers without moving PyTorch's generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_trial(device: torch.device) -> Iterator[None]:
    """Turns gradients off, and afterwards puts back the generators of the CPU and of `device`.

    Unlike `torch.random.fork_rng`, it calls nothing that would end a recording of the compiler's.
    """
    cards = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *cards)]
    try:
        with torch.no_grad():
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)
