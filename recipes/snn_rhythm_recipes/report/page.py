"""Writes the report, as one self-contained page."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from snn_rhythm import analysis
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.report import figures
from snn_rhythm_recipes.report.sides import Contender, confounds, open_sides
from snn_rhythm_recipes.report.spread import Spread
from snn_rhythm_recipes.report.subject import Subject
from snn_rhythm_recipes.training.run_folder import replacing


def write_report(run: Path, control: Path | None, out: Path | None, data: Path | None, samples: int, code: Any) -> None:
    """`run` and `control` are each a run's folder, or that of several seeds."""
    out = out or run / "report.html"
    if run.is_dir() and (out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir()):
        raise RecipeError(f"cannot write {out}: it needs an existing folder and the ending .html")
    sides = open_sides([path for path in (run, control) if path], data, samples, code)
    own = [side.robustness() for side in sides]
    transfer = [side.robustness(source) for side, source in zip(sides, sides[::-1], strict=True) if side is not source]
    drawn = {
        "layer": figures.draw_layer(sides),
        "claims": figures.draw_claims(sides),
        "robustness": figures.draw_robustness(sides, own, transfer),
    }
    if sides[0].seeds[0].answers:
        drawn["answers"] = figures.draw_answers(sides)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("page.html").render(
        sides=sides,
        task=sides[0].task,
        confounds=confounds(sides),
        layer=figures.shown_layer(sides[0]),
        work=_work(sides),
        energy=_each(sides, lambda run: run.activity.energy() * 1e6),
        reach=_each(sides, lambda run: run.gradient_reach),
        memory=analysis.mean_recurrent_length(sides[0].seeds[0].model),
        own=own,
        transfer=transfer,
        level_of=figures.Level.of,
        figures={name: _as_uri(figure) for name, figure in drawn.items()},
    )
    with replacing(out) as draft:
        draft.write_text(page, encoding="utf-8")
    print(f"Saved {out}")


def _work(sides: Sequence[Contender]) -> dict[str, tuple[list[Spread], float]]:
    """For each kind of operation, each side's count and the joules that one takes."""
    costs = analysis.EnergyCosts()
    return {
        "Accumulates": (_each(sides, lambda run: run.activity.accumulates), costs.accumulate),
        "Multiply-accumulates": (
            _each(sides, lambda run: run.activity.multiply_accumulates),
            costs.multiply_accumulate,
        ),
        "Neuron updates": (
            _each(sides, lambda run: sum(layer.neuron_updates for layer in run.activity.layers.values())),
            costs.neuron_update,
        ),
        "Updates of free-running traces": (
            _each(sides, lambda run: sum(layer.trace_updates for layer in run.activity.layers.values())),
            costs.trace_update,
        ),
    }


def _each(sides: Sequence[Contender], measure: Callable[[Subject], float]) -> list[Spread]:
    return [side.spread(measure) for side in sides]


def _as_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
