"""What the planner asks of the kernels of one kind of device."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from snn_rhythm.compiler.ir.circuit import Circuit, Convolution, Product
from snn_rhythm.compiler.ir.schedule import Window
from snn_rhythm.errors import NotFusableError


class Kernel(Protocol):
    def run(
        self, tensors: Sequence[Tensor], window: Window, offset: int, steps: int, is_noisy: bool
    ) -> Sequence[Tensor]:
        """The circuit's `results` from its `tensors`, differentiably, for `steps` steps from `offset` in `window`.

        Tensors and results are float32. Sequences are [T, *shape]. Unless `is_noisy`, dropout keeps everything.
        """

    def sources(self) -> list[str]:
        """The code that was generated for it."""


class Backend(Protocol):
    HAS_DELAYS: bool
    """Whether circuits may feed back in any way. Without, only a cell's own `feedback` can."""
    NEEDS_EXACT_WINDOWS: bool

    def make_kernel(self, circuit: Circuit) -> Kernel:
        """Generate and compile the code that runs `circuit`."""

    def takes_routes(self, branches: int) -> bool:
        """Whether a `routed_linear` is to come as one matrix and its route, or as a masked matrix per branch."""

    def prefers_pytorch(self, node: Product | Convolution, senders: float, receivers: float, batch: int) -> bool:
        """Whether PyTorch's dense product is quicker, when these shares of the two sides are computed."""


def backend_for(device: torch.device) -> Backend:
    """The kernels for `device`, imported at first use."""
    if device.type not in ("cpu", "cuda"):
        raise NotFusableError(f"there are no kernels for {device.type} devices")
    if device.type == "cuda" and find_spec("triton") is None:
        raise NotFusableError("CUDA needs Triton, which this build of PyTorch did not bring")
    backend: Any = import_module(f"snn_rhythm.compiler.backends.{device.type}.backend")
    return backend
