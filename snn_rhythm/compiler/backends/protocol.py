"""States what the planner asks of the kernels of one kind of device."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.circuit import Circuit, Convolution, Product
from snn_rhythm.compiler.ir.schedule import Window
from snn_rhythm.errors import NotFusableError

OLDEST_CARD = (8, 0)
"""Triton supports NVIDIA's cards from this compute capability, which is Ampere's."""


class Kernel(Protocol):
    def run(
        self, tensors: Sequence[Tensor], window: Window, offset: int, steps: int, is_noisy: bool
    ) -> Sequence[Tensor]:
        """Compute the circuit's `results` from its `tensors`, differentiably, for `steps` from `offset` in `window`.

        Tensors and results are float32. Sequences are [T, *shape]. Unless `is_noisy`, dropout keeps everything.
        """

    def sources(self) -> list[str]:
        """Return the code that was generated for it."""


class Backend(Protocol):
    HAS_DELAYS: bool
    """If true, a circuit may feed back in any way. Otherwise only a cell's own `feedback` can."""
    HAS_FILTERS: bool
    """If true, a circuit may have `Filter`s."""
    NEEDS_EXACT_WINDOWS: bool
    """If true, a call uses the whole of its window, and never a part."""

    def make_kernel(self, circuit: Circuit) -> Kernel:
        """Generate and compile the code that runs `circuit`."""

    def takes_routes(self, branches: int) -> bool:
        """Tell whether a `routed_linear` is to come as one matrix and its route, or as a masked matrix per branch."""

    def prefers_pytorch(self, node: Product | Convolution, senders: float, receivers: float, batch: int) -> bool:
        """Tell whether PyTorch's dense product is quicker, when these shares of the two sides are computed."""


def backend_for(device: torch.device) -> Backend:
    """Return the back end for `device`, which is imported at first use, or raise `NotFusableError`."""
    if device.type not in ("cpu", "cuda"):
        raise NotFusableError(f"there are no kernels for {device.type} devices")
    if device.type == "cuda" and find_spec("triton") is None:
        raise NotFusableError("CUDA needs Triton, which this build of PyTorch did not bring")
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < OLDEST_CARD:
        needed, found = (".".join(map(str, each)) for each in (OLDEST_CARD, capability))
        raise NotFusableError(f"Triton needs a GPU of compute capability {needed} or more, and this one has {found}")
    backend: Any = import_module(f"snn_rhythm.compiler.backends.{device.type}.backend")
    return backend
