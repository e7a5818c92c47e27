"""What a measurement or a bug report needs to say about where it ran."""

import platform
from importlib import metadata

import torch
from llvmlite.binding import get_host_cpu_name

_LIBRARIES = ("snn-rhythm", "torch", "numba", "triton", "numpy", "snntorch", "norse", "spikingjelly", "jax")


def versions() -> dict[str, str]:
    """Of Python, and of the libraries that bear on results and speed, where they are installed."""
    installed = {
        (package.name or "").lower().replace("_", "-"): package.version for package in metadata.distributions()
    }
    return {"python": platform.python_version(), **{name: installed[name] for name in _LIBRARIES if name in installed}}


def device_name(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    kind = f"{platform.machine()} {get_host_cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    return kind if device == "cpu" else device
