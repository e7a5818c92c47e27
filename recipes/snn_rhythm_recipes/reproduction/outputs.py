"""A reproduction's table, as Markdown and CSV, and its figure."""

import itertools
import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from snn_rhythm_recipes.report.figures import COLOURS
from snn_rhythm_recipes.reproduction.rows import Row, Side
from snn_rhythm_recipes.training.run_folder import replacing, write_bytes, write_rows

_SIDES = ("rhythm", "control")
_HEADINGS = ("Task", "Family", "Epochs", "Seeds", "Rhythm", "Control", "Published: rhythm", "control", "Note")


def write_outputs(rows: Sequence[Row], out: Path) -> None:
    write_bytes(out / "table.md", markdown(rows).encode())
    write_rows(out / "table.csv", [_record(row) for row in rows])
    with replacing(out / "table.png") as draft:
        figure(rows).savefig(draft, dpi=120)


def markdown(rows: Sequence[Row]) -> str:
    """The table, and below it the sources of the published scores."""
    sources = dict.fromkeys(row.published.source for row in rows if row.published.source)
    marks = dict(zip(sources, string.ascii_lowercase, strict=False))
    lines, first_rows = [_HEADINGS, ("---", "---", *["--:"] * 6, "---")], {row.task: row for row in reversed(rows)}
    for row in rows:
        seeds = " / ".join(dict.fromkeys(str(side.seeds) for side in (row.rhythm, row.control) if side))
        published = (
            "" if value is None else f"{_number(row, value)} ({marks[row.published.source]})"
            for value in row.published[:2]
        )
        title = _title(row) * (row is first_rows[row.task])
        scores = _score(row, row.rhythm), _score(row, row.control)
        lines.append((title, row.family, str(row.epochs), seeds, *scores, *published, row.note))
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return table + "".join(f"\n({mark}) {source}\n" for source, mark in marks.items())


def figure(rows: Sequence[Row]) -> Figure:
    """A panel for each task. Scores are drawn from zero, so that a small gap looks small."""
    tasks = [list(own) for _, own in itertools.groupby(rows, lambda row: row.task)]
    drawing = Figure(figsize=(8, 0.5 + 0.7 * len(tasks) + 0.3 * len(rows)), layout="constrained")
    panels = drawing.subplots(len(tasks), squeeze=False, height_ratios=[len(own) for own in tasks])[:, 0]
    for ax, own in zip(panels, tasks, strict=True):
        _draw(ax, own)
    handles, labels = panels[0].get_legend_handles_labels()
    drawing.legend(handles, labels, loc="outside upper right", ncols=3, frameon=False)
    return drawing


def _draw(ax: Axes, rows: list[Row]) -> None:
    for name, offset, colour in zip(_SIDES, (-0.2, 0.2), COLOURS, strict=True):
        places, sides = [place + offset for place in range(len(rows))], [getattr(row, name) for row in rows]
        means = [side.mean if side else math.nan for side in sides]
        deviations = [(side and side.deviation) or 0 for side in sides]
        ax.barh(places, means, 0.4, xerr=deviations, color=colour, label=name)
        published = [getattr(row.published, name) or math.nan for row in rows]
        ax.plot(published, places, "D", color="black", markerfacecolor="white", label="published" * (offset > 0))
    ax.set_yticks(range(len(rows)), [f"{row.family}, {row.epochs} epoch{'s' * (row.epochs > 1)}" for row in rows])
    ax.set_title(_title(rows[0]).removesuffix(" (%)"), loc="left", fontsize="medium")
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.spines[["top", "right"]].set_visible(False)
    if rows[0].is_share:
        ax.set_xlim(left=0)
        ax.xaxis.set_major_formatter(PercentFormatter(1))


def _title(row: Row) -> str:
    measure = row.measure.replace("authors_", "the authors' ").replace("si_snr", "SI-SNR in dB").replace("_", " ")
    return f"{row.task}: {measure}" + " (%)" * row.is_share


def _number(row: Row, value: float) -> str:
    return f"{value * (100 if row.is_share else 1):.2f}"


def _score(row: Row, side: Side | None) -> str:
    if side is None:
        return ""
    return " ± ".join(_number(row, value) for value in (side.mean, side.deviation) if value is not None)


def _record(row: Row) -> dict[str, Any]:
    record: dict[str, Any] = {"task": row.task, "family": row.family, "measure": row.measure, "epochs": row.epochs}
    for name in _SIDES:
        record |= {f"{name}_{field}": getattr(getattr(row, name), field, None) for field in Side._fields}
    return record | {f"published_{key}": value for key, value in row.published._asdict().items()} | {"note": row.note}
