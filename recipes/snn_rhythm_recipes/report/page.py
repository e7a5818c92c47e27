"""Draws the findings, and writes them as one self-contained page."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import torch
from matplotlib.figure import Figure

from snn_rhythm import analysis
from snn_rhythm.analysis import plots
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.report.findings import Subject
from snn_rhythm_recipes.training.run_folder import differences, replacing

_SHOWN_STEPS, _SHOWN_NEURONS = 200, 64


def write_report(run: Path, control: Path | None, out: Path | None, data: Path | None, samples: int, code: Any) -> None:
    out = out or run / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or not out.parent.is_dir():
        raise RecipeError(f"cannot write {out}: it needs an existing folder and the ending .html")
    subjects = [
        Subject.open(name, path, data, samples, code) for name, path in (("run", run), ("control", control)) if path
    ]
    main, other = subjects[0], subjects[-1]
    if (main.task.config.task, main.task.config.data) != (other.task.config.task, other.task.config.data):
        raise RecipeError(f"{run} and {control} differ in their task or its data settings")
    main.name = "control" if main.task.config.control and control is None else "rhythm"

    activities = {each.name: analysis.activity(each.model, each.few[0]) for each in subjects}
    robustness = {each.name: each.robustness() for each in subjects}
    if control:
        robustness |= {f"{a.name}, by transfer": a.robustness(source=b) for a, b in ((main, other), (other, main))}
    with torch.no_grad():
        clean = {each.name: each.score(each.model, each.batch[0]) for each in subjects}

    template = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True).get_template(
        "page.html"
    )
    page = template.render(
        subjects=subjects,
        metric=main.task.metric.replace("_", " "),
        confounds=[key for key in differences(main.task.config, other.task.config) if key not in ("control", "test")],
        activities=activities,
        costs=analysis.EnergyCosts(),
        memory=analysis.mean_recurrent_length(main.model),
        robustness=robustness,
        clean=clean,
        figures={name: _as_uri(figure) for name, figure in _figures(subjects, activities, robustness).items()},
    )
    with replacing(out) as draft:
        draft.write_text(page, encoding="utf-8")
    print(f"Saved {out}")


def _figures(subjects: list[Subject], activities: dict[str, Any], robustness: dict[str, Any]) -> dict[str, Figure]:
    main, metric = subjects[0], subjects[0].task.metric.replace("_", " ")
    sizes = {"rhythm": (11, 3.2), "claims": (11, 3.4), "robustness": (11, 5.6)}
    figures = {name: Figure(figsize=size, layout="constrained") for name, size in sizes.items()}

    whole = next(iter(analysis.record(main.model, main.few[0][:, :1]).values()))
    on, spikes, membrane = whole.on.flatten(1), whole.spikes.flatten(2), whole.membrane.flatten(2)
    trace = analysis.Trace(*(part[:_SHOWN_STEPS, ..., :_SHOWN_NEURONS] for part in (on, spikes, membrane)))
    liveliest = int((trace.membrane[:, 0].std(dim=0) * trace.spikes[:, 0].any(dim=0)).argmax())
    axes = figures["rhythm"].subplots(1, 3)
    plots.plot_rhythm(main.first_rhythm(), len(trace.on), ax=axes[0])
    plots.plot_raster(trace, ax=axes[1])
    plots.plot_membrane(trace, neuron=liveliest, ax=axes[2])

    energy, gradient = figures["claims"].subplots(1, 2)
    plots.plot_energy(
        {each.name: (activities[each.name].energy(), each.result["validation"]) for each in subjects}, metric, energy
    )
    plots.plot_gradient_flow({each.name: each.gradient_flow() for each in subjects}, gradient)

    for place, kind in enumerate(robustness[main.name], 1):
        plots.plot_robustness(robustness, kind, metric, figures["robustness"].add_subplot(2, 3, place))
    return figures


def _as_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
