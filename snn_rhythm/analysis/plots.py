"""Plots of the analyses. Each draws on `ax`, or on pyplot's current axes, and returns it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from snn_rhythm.analysis.traces import Trace
from snn_rhythm.rhythms.rhythm import Rhythm

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OFF_COLOUR = "#dfe3ea"
_LEVEL_NAMES = {
    "gaussian": "Gaussian noise (deviation, 255ths)",
    "thermal": "thermal noise (relative deviation)",
    "silence": "silenced spikes (probability)",
    "quantisation": "weights (bits)",
    "fgsm": "FGSM (radius, 255ths)",
    "pgd": "PGD (radius, 255ths)",
}


def plot_rhythm(rhythm: Rhythm, steps: int = 200, ax: "Axes | None" = None) -> "Axes":
    """When each neuron is on (dark), the shortest periods at the bottom."""
    ax = _axes(ax)
    order = rhythm.period.flatten().argsort(stable=True)
    _shade(ax, rhythm.mask(steps).view(steps, -1)[:, order], "#24476f")
    ax.set(xlabel="step", ylabel="neuron, by period")
    return ax


def plot_raster(trace: Trace, sample: int = 0, ax: "Axes | None" = None) -> "Axes":
    """One sample's spikes, over shaded off-steps."""
    ax, steps = _axes(ax), len(trace.on)
    _shade(ax, trace.on.reshape(steps, -1), "white")
    t, neuron = trace.spikes[:, sample].reshape(steps, -1).nonzero().cpu().numpy().T
    ax.scatter(t, neuron, s=6, marker="s", color="black", linewidths=0)
    ax.set(xlabel="step (shaded: off)", ylabel="neuron")
    return ax


def plot_membrane(trace: Trace, neuron: int = 0, sample: int = 0, ax: "Axes | None" = None) -> "Axes":
    """One neuron's potential and spikes, over shaded off-steps."""
    ax = _axes(ax)
    membrane, spikes, on = (
        values.reshape(len(values), -1)[:, neuron].cpu().numpy()
        for values in (trace.membrane[:, sample], trace.spikes[:, sample], trace.on)
    )
    ax.broken_barh(
        [(t - 0.5, 1) for t in np.flatnonzero(~on)], (0, 1), transform=ax.get_xaxis_transform(), color=_OFF_COLOUR
    )
    ax.plot(membrane, drawstyle="steps-mid", linewidth=1.2)
    ax.plot(np.flatnonzero(spikes), membrane[spikes != 0], "k.", markersize=5)
    ax.set(xlabel="step (shaded: off; dots: spikes)", ylabel="membrane potential", xlim=(-0.5, len(on) - 0.5))
    return ax


def plot_gradient_flow(curves: Mapping[str, Tensor], ax: "Axes | None" = None) -> "Axes":
    """Named curves from `gradient_flow`, on a logarithmic scale."""
    ax = _axes(ax)
    for name, curve in curves.items():
        ax.semilogy(np.ma.masked_equal(curve.cpu().numpy(), 0), label=name, linewidth=1.2)
    ax.set(xlabel="step", ylabel="mean |dL/dU|")
    ax.legend(frameon=False)
    return ax


def plot_energy(
    points: Mapping[str, tuple[float, float]], metric: str = "accuracy", ax: "Axes | None" = None
) -> "Axes":
    """For each named model, its (joules per sample, score)."""
    ax = _axes(ax)
    for name, (joules, score) in points.items():
        ax.scatter(joules * 1e6, score, s=60, label=name)
    ax.set(xlabel="estimated energy per sample (µJ)", ylabel=metric)
    ax.margins(0.15)
    ax.set_xlim(left=0)
    ax.update_datalim([(0, 0)])  # An axis that began at the lowest score would exaggerate the gaps.
    ax.legend(frameon=False)
    return ax


def plot_robustness(
    results: Mapping[str, Mapping[str, Mapping[float, float]]],
    kind: str,
    metric: str = "accuracy",
    ax: "Axes | None" = None,
) -> "Axes":
    """One kind of perturbation, from each named result of `robustness` that has it. Severity grows to the right."""
    ax = _axes(ax)
    for name, result in results.items():
        if kind in result:
            ax.plot(list(result[kind]), list(result[kind].values()), marker="o", markersize=4, label=name)
            ax.set_xticks(list(result[kind]))
    ax.set(xlabel=_LEVEL_NAMES[kind], ylabel=metric)
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    ax.xaxis.set_inverted(kind == "quantisation")
    ax.legend(frameon=False, fontsize="small")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def _shade(ax: "Axes", on: Tensor, on_colour: str) -> None:
    from matplotlib.colors import ListedColormap

    colours = ListedColormap([_OFF_COLOUR, on_colour])
    ax.imshow(on.cpu().numpy().T, cmap=colours, vmin=0, vmax=1, aspect="auto", origin="lower", interpolation="nearest")
