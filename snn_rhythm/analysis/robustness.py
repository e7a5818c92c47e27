"""The paper's noises and attacks."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from snn_rhythm.analysis.instrument import instrumented, working_copy
from snn_rhythm.conventions.gated_step import Observation
from snn_rhythm.gating.gates import reset

Measure = Callable[[nn.Module, Tensor], Tensor | float]
Bounds = tuple[float, float] | None

LEVELS: dict[str, tuple[float, ...]] = {
    "gaussian": (2, 4, 6, 8),
    "thermal": (0.05, 0.1, 0.15, 0.2),
    "silence": (0.05, 0.1, 0.15, 0.2),
    "quantisation": (8, 6, 4, 2),
    "fgsm": (2, 4, 6, 8),
    "pgd": (2, 4, 6, 8),
}
"""Gaussian deviations and attack radii are in 255ths; then a relative deviation, a probability and a number of bits."""

_PGD_STEPS, _PGD_STEP_SIZE = 7, 0.01


def robustness(
    model: nn.Module,
    x: Tensor,
    labels: Tensor | None = None,
    *,
    levels: Mapping[str, Iterable[float]] = LEVELS,
    source: nn.Module | None = None,
    score: Measure | None = None,
    loss: Measure | None = None,
    bounds: Bounds = (0.0, 1.0),
    seed: int = 0,
) -> dict[str, dict[float, float]]:
    """The model's score under each kind and level of perturbation.

    Args:
        model: Gives logits [B, classes], or [T, B, classes], which are averaged over time.
        x: Its input.
        labels: [B]. They define the default `score` and `loss`: accuracy and cross-entropy.
        levels: The kinds to try, and their levels.
        source: The model on which attacks are computed. None is `model` itself: a white-box attack.
        score: From a model and an input to a number, for tasks other than classification.
        loss: The same, for attacks to raise.
        bounds: The range to which perturbed inputs are clipped, or None.
        seed: For the noise.
    """
    if labels is not None:
        score = score or (lambda net, x: (_logits(net, x).argmax(dim=1) == labels).float().mean())
        loss = loss or (lambda net, x: F.cross_entropy(_logits(net, x), labels))
    if score is None or loss is None:
        raise ValueError("give labels, or both score and loss")

    def measure(kind: str, level: float) -> float:
        if kind in ("fgsm", "pgd"):
            net, noisy = working_copy(model), attack(source or model, x, loss, kind, level, bounds=bounds, seed=seed)
        else:
            net, noisy = perturbed(model, x, kind, level, bounds=bounds, seed=seed)
        with torch.no_grad():
            return float(score(net, noisy))

    return {kind: {level: measure(kind, level) for level in chosen} for kind, chosen in levels.items()}


def perturbed(
    model: nn.Module, x: Tensor, kind: str, level: float, *, bounds: Bounds = (0.0, 1.0), seed: int = 0
) -> tuple[nn.Module, Tensor]:
    """A copy of the model and of the input under one noise, at a level as in `LEVELS`.

    "gaussian" is added to the input. "thermal" multiplies the input and every spike by `1 + level * normal`.
    "silence" drops each spike, before recurrence and adaptation see it. "quantisation" rounds each weight matrix.
    """
    generator = torch.Generator().manual_seed(seed)  # On the CPU, so that every device gets the same noise.

    def normal(like: Tensor) -> Tensor:
        return _on_cpu(like).normal_(generator=generator).to(like.device)

    def silenced(spikes: Tensor) -> Tensor:
        return spikes * _on_cpu(spikes).bernoulli_(1 - level, generator=generator).to(spikes.device)

    if kind == "gaussian":
        return working_copy(model), _clipped(x + level / 255 * normal(x), x, bounds)
    if kind == "thermal":
        noisy = _clipped(x * (1 + level * normal(x)), x, bounds) if x.is_floating_point() else x
        return _with_spikes_changed(model, lambda spikes: spikes * (1 + level * normal(spikes))), noisy
    if kind == "silence":
        return _with_spikes_changed(model, silenced), x
    if kind == "quantisation":
        return _quantised(model, level), x
    raise ValueError(f"kind must be one of {list(LEVELS)}, got {kind!r}")


@torch.enable_grad()
def attack(
    model: nn.Module, x: Tensor, loss: Measure, kind: str, level: float, *, bounds: Bounds = (0.0, 1.0), seed: int = 0
) -> Tensor:
    """An input within `level / 255` of `x` that raises `loss(model, input)`: by "fgsm", or by seven steps of "pgd"."""
    if kind not in ("fgsm", "pgd"):
        raise ValueError(f"kind must be 'fgsm' or 'pgd', got {kind!r}")
    twin, radius, x = working_copy(model).requires_grad_(False), level / 255, x.detach()
    steps, size, moved = 1, radius, x
    if kind == "pgd":
        start = _on_cpu(x).uniform_(-radius, radius, generator=torch.Generator().manual_seed(seed)).to(x.device)
        # Larger radii than the paper's need larger steps, to be crossed at all.
        steps, size, moved = _PGD_STEPS, max(_PGD_STEP_SIZE, 2 * radius / _PGD_STEPS), _clipped(x + start, x, bounds)
    for _ in range(steps):
        reset(twin)
        moved = moved.clone().requires_grad_()
        (grad,) = torch.autograd.grad(torch.as_tensor(loss(twin, moved)), moved)
        moved = _clipped((moved.detach() + size * grad.sign()).clamp(x - radius, x + radius), x, bounds)
    return moved


def _on_cpu(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu")


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    result = model(x)
    result = result[0] if isinstance(result, tuple) else result
    return result.mean(dim=0) if result.ndim == 3 else result


def _clipped(noisy: Tensor, x: Tensor, bounds: Bounds) -> Tensor:
    if bounds is None:
        return noisy
    if x.min() < bounds[0] or x.max() > bounds[1]:
        raise ValueError(
            f"the input spans {x.min():.3g} to {x.max():.3g}, outside bounds={bounds}; pass its range, or None"
        )
    return noisy.clamp(*bounds)


def _with_spikes_changed(model: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    def on_step(name: str, step: Observation) -> Observation:
        return step.mapped(lambda value: change(value) if value is step.output and step.spikes else value)

    return instrumented(model, on_step)


@torch.no_grad()
def _quantised(model: nn.Module, bits: float) -> nn.Module:
    if bits < 1:
        raise ValueError(f"quantisation needs at least 1 bit, got {bits}")
    twin = working_copy(model)
    for name, weight in twin.named_parameters():
        spacing = (weight.max() - weight.min()) / (2**bits - 1)
        if weight.ndim > 1 and "weight" in name.rpartition(".")[2] and spacing > 0:
            weight.copy_((weight / spacing).round() * spacing)
    return twin
