"""What do the two lines do for the models in `shapes`? `python -m studies.speed [NAME...]`

They run on CUDA where there is a card.
"""

import copy
import statistics
import sys
import time
import warnings

import torch
from torch import Tensor, nn

import snn_rhythm as sr
from snn_rhythm.support.private import tree_leaves
from studies.shapes import SHAPES

_ROUNDS, _WARM_UP = 7, 10
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gradient(net: nn.Module, x: Tensor) -> Tensor:
    torch.manual_seed(0)
    loss = sum((y - 0.5).square().mean() for y in tree_leaves(net(x)))
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*net.parameters()], materialize_grads=True))


def medians(nets: list[nn.Module], x: Tensor) -> list[float]:
    """Of a forward and backward pass. The models take turns, so that they meet the same noise."""
    times: list[list[float]] = [[] for _ in nets]
    for _ in range(_WARM_UP + _ROUNDS):
        for net, own in zip(nets, times, strict=True):
            began = time.perf_counter()
            gradient(net, x)
            torch.get_device_module(_DEVICE).synchronize()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[_WARM_UP:]) for own in times]


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"{'':24} bare loop   times as fast: gated  compiled  both   gradient error")
    for name in sys.argv[1:] or SHAPES:
        torch.manual_seed(0)
        make, shape = SHAPES[name]
        bare, x = make().to(_DEVICE), torch.rand(shape).to(_DEVICE)
        gated = sr.gate_model(copy.deepcopy(bare), x)
        fast = sr.compile(gated)
        plain, *others = medians([bare, gated, sr.compile(bare), fast], x)
        gated.train(not any(isinstance(part, nn.Dropout) for part in gated.modules()))  # Fused, it draws other numbers.
        expected = gradient(gated, x)
        error = (gradient(fast, x) - expected).norm() / expected.norm()
        ratios = "".join(f"{plain / each:8.2f}" for each in others)
        print(f"{name:24}{plain * 1e3:7.0f} ms {'':13}{ratios}   {error:.0e}", flush=True)


if __name__ == "__main__":
    main()
