"""What do `gate_model` and `compile` do for the models in `studies.public`? `python -m studies.speed [NAME...]`

A training step is timed on CUDA where there is a card, and otherwise as the CPU time of one thread.
"""

import argparse
import statistics
import textwrap
import time
import warnings
from typing import NamedTuple

import snntorch as snn
import torch
from spikingjelly.activation_based import layer
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.support.private import tree_leaves
from studies.public import SAMPLE, TUNED
from studies.public.case import Case

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_clock = time.perf_counter if _DEVICE == "cuda" else time.process_time
_WARM_UP = 10 if _DEVICE == "cuda" else 2
_FEWEST_ROUNDS = 3


class Result(NamedTuple):
    """The bare loop's seconds, how many times as fast the two lines make it, and their gradient's relative error."""

    plain: float
    speed: float
    error: float


def gradient(case: Case, net: nn.Module, x: Tensor) -> list[Tensor]:
    """Make a forward and a backward pass, and reset the model as its own training loop would."""
    loss = sum((y - 0.5).square().mean() for y in tree_leaves(net(x)))
    gradients = torch.autograd.grad(loss, [*net.parameters()], materialize_grads=True)
    case.reset(net)
    return list(gradients)


def medians(case: Case, nets: list[nn.Module], x: Tensor, seconds: float) -> list[float]:
    """Time each model's step for about `seconds` in all. The models take turns, so that they meet the same noise."""

    def timed(net: nn.Module) -> float:
        began = _clock()
        gradient(case, net, x)
        torch.get_device_module(_DEVICE).synchronize()
        return _clock() - began

    for net in nets * _WARM_UP:
        timed(net)
    rounds, end = [], _clock() + seconds
    while len(rounds) < _FEWEST_ROUNDS or _clock() < end:
        rounds.append([timed(net) for net in nets])
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def gradient_error(case: Case, gated: nn.Module, fast: nn.Module, x: Tensor) -> float:
    """Compare the compiled gradient with the plain one. Dropout is switched off, since fused it draws other numbers."""
    for part in gated.modules():
        if isinstance(part, nn.Dropout | layer.Dropout):
            part.eval()

    def seeded(net: nn.Module) -> Tensor:
        torch.manual_seed(0)
        return torch.cat([each.flatten() for each in gradient(case, net, x)]).double()

    expected = seeded(gated)
    # A first call in this mode may be recorded, and so take another path than the second.
    return float(torch.stack([seeded(fast) - expected for _ in range(2)]).norm(dim=1).max() / expected.norm())


def build(case: Case) -> tuple[nn.Module, Tensor]:
    """Make the model and its input, which are the same each time."""
    torch.manual_seed(0)
    return case.make().to(_DEVICE), case.draw(case.shape).to(_DEVICE)


def measure(case: Case, seconds: float) -> Result:
    """Take a model through the two lines, and compare it with the bare one."""
    snn.SpikingNeuron.init()  # Or `utils.reset` would also spend time on the neurons of all earlier models.
    bare, x = build(case)
    gated = sr.gate_model(*build(case))
    fast = sr.compile(gated)
    plain, fused = medians(case, [bare, fast], x, seconds)
    return Result(plain, plain / fused, gradient_error(case, gated, fast, x))


def print_table(title: str, cases: dict[str, Case], seconds: float) -> None:
    """Print a row for each model with its warnings below it, and then the median and the minimum."""
    print(f"{title:24} bare loop  times as fast  gradient error")
    speeds = []
    for name, case in cases.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            plain, speed, error = measure(case, seconds)
        print(f"{name:24}{plain * 1e3:7.1f} ms{speed:15.2f}{error:16.0e}", flush=True)
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            print(f"    {textwrap.shorten(message, 220)}")
        speeds.append(speed)
    print(f"median of {len(speeds)}: {statistics.median(speeds):.2f}, minimum: {min(speeds):.2f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the models to time (default: all)")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each model (default: 2)")
    arguments = parser.parse_args()
    known = [*SAMPLE, *TUNED]
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no model {unknown[0]!r}; the models are {known}")
    torch.set_num_threads(1)
    for title, cases in ("The sample", SAMPLE), ("Tuned on", TUNED):
        if chosen := {name: case for name, case in cases.items() if name in (arguments.names or known)}:
            print_table(title, chosen, arguments.seconds)


if __name__ == "__main__":
    main()
