"""The report's pictures. Scores are drawn from zero, so that a small gap looks small."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

import snn_rhythm as sr
from snn_rhythm import analysis
from snn_rhythm.analysis import plots
from snn_rhythm.gating.registry import named_neurons
from snn_rhythm_recipes.report.sides import Contender, SpreadCurves
from snn_rhythm_recipes.report.subject import ADDED_TO_INPUT, PERCENT_PER_LEVEL
from snn_rhythm_recipes.task import Answers, Task

_SHOWN_STEPS, _SHOWN_NEURONS, _SHOWN_POINTS, _NAMED_CLASSES = 200, 64, 3000, 25
COLOURS = ("#1f66b3", "#d9730d")
_PERTURBATIONS = {
    "gaussian": ("Gaussian noise", "deviation"),
    "thermal": ("Thermal noise", "relative deviation"),
    "silence": ("Silenced spikes", "probability"),
    "quantisation": ("Rounded weights", "bits"),
    "fgsm": ("FGSM", "radius"),
    "pgd": ("PGD", "radius"),
}


class Level(NamedTuple):
    """A perturbation's level as the reader is told it."""

    name: str
    value: float
    unit: str

    @classmethod
    def of(cls, task: Task, kind: str, level: float) -> "Level":
        name, unit = _PERTURBATIONS[kind]
        if kind not in ADDED_TO_INPUT:
            return cls(name, level, unit)
        if task.has_pixels:
            return cls(name, level, f"{unit}, in 255ths")
        return cls(name, level * PERCENT_PER_LEVEL, f"{unit}, in % of the input's deviation")


def shown_layer(side: Contender) -> str:
    """The first that is ever off, or else the first."""
    layers = dict(named_neurons(side.seeds[0].model))
    gated = (name for name, layer in layers.items() if isinstance(layer, sr.Gated) and not layer.rhythm.is_always_on)
    return next(gated, next(iter(layers)))


def draw_layer(sides: Sequence[Contender]) -> Figure:
    """A row for each side: one layer's spikes on one sample, and its liveliest neuron's potential."""
    figure, name = Figure(figsize=(11, 2.7 * len(sides)), layout="constrained"), shown_layer(sides[0])
    for side, (raster, potential) in zip(sides, figure.subplots(len(sides), 2, squeeze=False), strict=True):
        traces = analysis.record(side.seeds[0].model, side.seeds[0].few[0][:, :1])
        whole = traces.get(name) or next(iter(traces.values()))
        parts = whole.on.flatten(1), whole.spikes.flatten(2), whole.membrane.flatten(2)
        neurons = torch.linspace(0, parts[0].shape[1] - 1, _SHOWN_NEURONS).long().unique()
        trace = analysis.Trace(*(part[:_SHOWN_STEPS, ..., neurons] for part in parts))
        liveliest = int(trace.spikes[:, 0].diff(dim=0).count_nonzero(dim=0).argmax())
        plots.plot_raster(trace, ax=raster).set_title(side.name, loc="left")
        plots.plot_membrane(trace, neuron=liveliest, ax=potential)
    return figure


def draw_claims(sides: Sequence[Contender]) -> Figure:
    """Learning, energy and the gradient over time, with a line for each seed."""
    figure, task = Figure(figsize=(11, 3.4), layout="constrained"), sides[0].task
    learning, energy, gradient = figure.subplots(1, 3, width_ratios=(2, 1, 2))
    for side, colour in zip(sides, COLOURS, strict=False):
        for each in side.seeds:
            style = {"color": colour, "linewidth": 1.2, "label": side.name if each is side.seeds[0] else None}
            curve = [row[f"validation_{task.metric}"] for row in each.folder.read_history()]
            learning.plot(range(1, len(curve) + 1), curve, marker=".", markersize=4, **style)
            gradient.semilogy(np.ma.masked_equal(each.gradient_flow.numpy(), 0), **style)
        joules = side.spread(lambda each: each.activity.energy() * 1e6)
        energy.bar(side.name, joules.mean, yerr=(joules.high - joules.mean) or None, color=colour)
    _score_axis(learning, task)
    learning.set(xlabel="epoch", ylabel=f"validation {task.metric.replace('_', ' ')}")
    learning.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    learning.legend(frameon=False)
    energy.set(ylabel="estimated energy per sample (µJ)")
    gradient.set(xlabel="step", ylabel="gradient at the first layer, mean |dL/dU|")
    return figure


def draw_answers(sides: Sequence[Contender]) -> Figure:
    """A column for each side: its confusion matrix, or its values against the truth and, for steps, over time."""
    found, labels = [side.seeds[0].answers or Answers(np.empty(0), np.empty(0)) for side in sides], sides[0].task.labels
    rows = 1 + found[0].are_steps
    figure = Figure(figsize=(11, (5.5 if labels else 4) + 2.5 * (rows - 1)), layout="constrained")
    columns = figure.subplots(rows, len(sides), squeeze=False, height_ratios=[4, 2.5][:rows]).T
    for side, answers, colour, (ax, *below) in zip(sides, found, COLOURS, columns, strict=False):
        ax.set_title(side.name, loc="left")
        if answers.name is None:
            _draw_confusion(ax, answers, labels)
            continue
        shown = slice(None, None, -(-len(answers.truth) // _SHOWN_POINTS))
        ax.scatter(answers.truth[shown], answers.given[shown], s=6, alpha=0.5, color=colour)
        ax.axline((np.nanmean(answers.truth),) * 2, slope=1, color="black", linewidth=0.6)
        ax.set_xlabel(f"true {answers.name}", parse_math=False)
        ax.set(ylabel="predicted")
        for trace in below:
            trace.plot(answers.truth[: 2 * _SHOWN_STEPS], color="black", linewidth=0.8, label="true")
            trace.plot(answers.given[: 2 * _SHOWN_STEPS], color=colour, linewidth=1.2, label="predicted")
            trace.set(xlabel="step")
            trace.legend(frameon=False)
    return figure


def _draw_confusion(ax: Axes, answers: Answers, labels: list[str]) -> None:
    """Each row is shaded by its own shares, so that a rare class shows too."""
    counts = np.zeros((len(labels), len(labels)), int)
    np.add.at(counts, (answers.truth, answers.given), 1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="predicted class", ylabel="true class")
    if len(labels) <= _NAMED_CLASSES:
        names, size = [label[:20] for label in labels], min(10, 130 / len(labels))
        ax.set_xticks(range(len(labels)), names, rotation=90, fontsize=size, parse_math=False)
        ax.set_yticks(range(len(labels)), names, fontsize=size, parse_math=False)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            ax.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=size, color=colour)


def draw_robustness(
    sides: Sequence[Contender], own: Sequence[SpreadCurves], transfer: Sequence[SpreadCurves]
) -> Figure:
    """A panel for each perturbation, from none to the most severe. Bands are the spread."""
    rows, task = -(-len(own[0]) // 3), sides[0].task
    figure = Figure(figsize=(11, 0.4 + 2.8 * rows), layout="constrained")
    axes = dict(zip(own[0], figure.subplots(rows, 3, sharey=True, gridspec_kw={"hspace": 0.1}).flat, strict=True))
    for results, line, suffix in ((own, "-", ""), (transfer, "--", ", attacked by transfer")):
        for side, curves, colour in zip(sides, results, COLOURS, strict=False):
            for kind, curve in curves.items():
                mean, low, high = zip(side.clean_score(), *curve.values(), strict=True)
                axes[kind].plot(mean, line, marker="o", markersize=4, color=colour, label=side.name + suffix)
                if not suffix:
                    axes[kind].fill_between(range(len(mean)), low, high, color=colour, alpha=0.15, linewidth=0)
    for kind, ax in axes.items():
        levels = [Level.of(task, kind, level) for level in own[0][kind]]
        ax.set_xticks(range(len(levels) + 1), ["none", *(f"{level.value:g}" for level in levels)])
        ax.set(title=levels[0].name, xlabel=levels[0].unit)
        _score_axis(ax, task)
    figure.supylabel(task.metric.replace("_", " "), fontsize="medium")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _score_axis(ax: Axes, task: Task) -> None:
    ax.grid(axis="y", alpha=0.3)
    if task.is_share:
        ax.set_ylim(0, 1.02)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        ax.axhline(0, color="black", linewidth=0.6)  # Brings zero into view, above or below the scores.
