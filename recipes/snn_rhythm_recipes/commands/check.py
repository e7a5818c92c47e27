"""`snn-rhythm check`: does each engine give the plain loop's results on this machine, and how fast?"""

import copy
import platform
import timeit
from collections.abc import Callable
from typing import Any

import snntorch as snn
import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.support.text import table
from snn_rhythm_recipes.benchmark.loops import EventFrames, Skips
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.support.machine import device_name, versions

_STEPS, _BATCH = 40, 8
_TOLERANCE = 1e-3


def _chain(neuron: nn.Module) -> nn.Module:
    return sr.Sequential(nn.Linear(16, 32), neuron, nn.Linear(32, 10), sr.Pool("mean"))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "Sequential, Leaky": (lambda: _chain(snn.Leaky(0.9, 0.3, learn_beta=True)), (16,)),
    "Sequential, recurrent ALIF": (lambda: _chain(sr.neurons.ALIF(32, tau_mem=3.0, recurrent=True)), (16,)),
    "compile, skips": (lambda: Skips(_STEPS), (16,)),
    "compile, convolutions": (lambda: EventFrames(_STEPS), (2, 34, 34)),
}


def run_checks() -> None:
    """Prints a report, and raises if an engine fails or differs."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    print("```text")
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"{platform.system()} {platform.release()}, {torch.get_num_threads()} threads")
    print(*(f"{device}: {device_name(device)}" for device in devices), sep="\n", end="\n\n", flush=True)
    rows = [(device, name, *_compared(*MODELS[name], device)) for device in devices for name in MODELS]
    print(table([("device", "model", "plain loop", "fused", "result"), *rows]), "```", sep="\n")
    if failed := sum(row[-1] != "agrees" for row in rows):
        raise RecipeError(f"{failed} of {len(rows)} checks failed; please put the report above in a bug report")


def _compared(make: Callable[[], nn.Module], shape: tuple[int, ...], device: str) -> tuple[str, str, str]:
    """The times of a forward and backward pass, and the verdict."""
    torch.manual_seed(0)
    x = torch.rand(_STEPS, _BATCH, *shape)
    net, x = sr.gate_model(make(), x, period=(5, 10), duty=0.2).to(device), x.to(device)
    try:
        # TF32 convolutions round differently for another batch size, which moves spikes.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            engines = [sr.compile(copy.deepcopy(net), engine) for engine in ("reference", "fused")]
            expected, found = (_results(engine, x) for engine in engines)
            plain, fused = (_time(engine, x) for engine in engines)
    except Exception as error:
        return "", "", f"FAILS: {error!r}"
    errors = torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in zip(found, expected, strict=True)])
    verdict = "agrees" if errors.max() <= _TOLERANCE else f"DIFFERS by {float(errors.max()):.1e}"
    return f"{plain * 1e3:.1f} ms", f"{fused * 1e3:.1f} ms, {plain / fused:.0f} times as fast", verdict


def _results(net: Any, x: Tensor) -> list[Tensor]:
    """On the CPU, which also waits for them."""
    y = net(x)
    grads = torch.autograd.grad((y - 1).square().sum(), [*net.parameters()], materialize_grads=True)
    return [each.detach().cpu() for each in (y, *grads)]


def _time(net: Any, x: Tensor) -> float:
    return min(timeit.repeat(lambda: _results(net, x), number=1, repeat=3))
