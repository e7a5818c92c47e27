"""Runs the snippets of the README and the manual. The docs build runs the tutorials."""

import json
import math
import re
import runpy
import shlex
import sys
from pathlib import Path

import matplotlib
import pytest
import synthetic
import torch

from snn_rhythm_recipes.__main__ import main
from snn_rhythm_recipes.benchmark import cases, runner
from snn_rhythm_recipes.models.families import FAMILIES
from snn_rhythm_recipes.task import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Commands run as they are written, but on synthetic data and with very little work.
SHRUNK = ["--epochs", "1", "batch_size=4", "limit_batches=1"]


def snippets(page):
    return re.findall(
        r'^```(python|sh|yaml|output)(?: title="(.*)")?\n((?s:.*?))^```', page.read_text(encoding="utf-8"), re.MULTILINE
    )


def run_command(line, monkeypatch):
    words = shlex.split(line, comments=True)
    if words[:1] != ["snn-rhythm"]:
        return  # Installing and testing, which .ci/run does.
    if words[1] == "check":
        return  # It has a test of its own.
    if words[1] in ("train", "tune"):
        words += SHRUNK + ["--trials", "1"] * (words[1] == "tune")
        words += (
            []
            if any(".py:Net" in word for word in words)
            else ["model.widths=[6,6]" if "folder" in words else "model.widths=[6]"]
        )
        if "--data" in words and not words[words.index("--data") + 1].endswith(".csv"):
            folder = Path(words[words.index("--data") + 1])
            folder.mkdir(parents=True, exist_ok=True)
            synthetic.MAKERS[words[2]](folder)
    elif words[1] == "reproduce":
        folder = Path(words[words.index("--data") + 1], "ecg")
        folder.mkdir(parents=True, exist_ok=True)
        synthetic.ecg(folder)
        words += [*SHRUNK, "--seeds", "1", "engine=reference"]
    elif words[1] == "resume":
        words += ["--epochs", "2"]
    monkeypatch.setattr(sys, "argv", [word for word in words if word != "--download"])
    with pytest.raises(SystemExit) as stop:
        main()
    assert not stop.value.code, line


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_every_snippet_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(TASKS, "registered", {})
    monkeypatch.setattr(FAMILIES, "registered", dict(FAMILIES.registered))
    monkeypatch.setattr(
        runner, "SUITES", {name: [cases.Case(widths=(1, 4, 3), steps=9, batch=2, rivals=())] for name in runner.SUITES}
    )
    for name in ("noisy.wav", "clip.wav"):
        synthetic.write_audio(tmp_path / name, synthetic.hiss(1))
    synthetic.write_lines("wrist.csv", synthetic.log())
    synthetic.write_lines("demand.csv", synthetic.demand())
    namespace = {"__name__": "snippet"}
    for language, filename, code in snippets(page):
        if filename:
            Path(filename).write_text(code)
        elif language == "output":
            assert code in capsys.readouterr().out
        elif language == "python":
            exec(compile(code, "example.py", "exec"), namespace)
        else:
            assert language == "sh", "a YAML snippet needs a title, and a command that reads it"
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line, monkeypatch)


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run: python docs/generate.py"


def test_every_link_within_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_simulated_windows_follow_the_formulas():
    matplotlib.use("agg")
    cells, found = json.loads((ROOT / "docs/tutorials/1_hearing_time.ipynb").read_text())["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), found)

    def window(retention):
        return math.log(1.0 / 0.6 - 1) / math.log(retention)

    assert found["stateless"].nonzero().flatten().tolist() == [0]
    assert found["longest"] == [math.floor(window(retention)) for retention in found["retentions"]]
    assert torch.equal(found["responses"], torch.eye(11, dtype=torch.bool))
    on_steps = [t for t in range(100) if t % 10 < 2]
    assert found["gated"].nonzero().flatten().tolist() == on_steps[: math.floor(window(0.95)) + 1]
