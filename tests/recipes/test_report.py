import re
import statistics
from pathlib import Path

import pytest
import synthetic
import torch
from runs import result

import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.report import figures
from snn_rhythm_recipes.report.sides import open_sides
from snn_rhythm_recipes.report.spread import Spread
from snn_rhythm_recipes.report.subject import Subject


@pytest.fixture
def arrays():
    """The words of a run on samples of 6 to 15 steps."""
    return ["train", "folder", "--data", synthetic.arrays(Path("data")), "--epochs", 1, "model.widths=[16,16]"]


def text_of(run):
    return " ".join(re.sub("<[^>]*>", " ", Path(run, "report.html").read_text()).split())


def test_a_page_is_self_contained_keeps_names_as_text_and_puts_the_control_second(cli, arrays):
    name = "<img src=x>"
    cli(*arrays, "--out", "run")
    cli(*arrays, "--out", name, "--control", "optim.lr=0.01")
    cli("report", name, "run")
    page = Path(name, "report.html").read_text()
    assert page.count("<img") == page.count('src="data:image/png;base64,') == 4
    assert "rhythm control Folder run &lt;img src=x&gt;" in text_of(name)
    assert "differ in more than the gate: optim.lr (0.005 and 0.01)." in text_of(name)
    assert "PGD by transfer: 20 (radius, in % of the input&#39;s deviation)" in text_of(name)
    assert "255" not in text_of(name)
    assert "recurrent length" not in text_of(name)  # The rhythm's cycle outlasts every sample.
    assert "within each other's spread" in text_of(name)  # Nothing can be told from four samples.


def test_seeds_give_the_spread_and_a_short_cycle_its_recurrent_length(cli, ecg):
    cli(*ecg, "--epochs", 1, "--seeds", 2, "--out", "seeds", "rhythm.period=4")
    cli("report", "seeds")
    scores = [result(f"seeds/seed-{seed}")["test"] for seed in range(2)]
    mean, deviation = statistics.mean(scores), statistics.stdev(scores)
    assert f"Test accuracy {mean:.1%} ({mean - deviation:.1%} to {mean + deviation:.1%})" in text_of("seeds")
    # Spans of 1 to 4 steps take 1, 2, 3 and 1 hops, or 1, 2, 3 and 4; each of the two layers adds one.
    assert "cycle of 4 steps, the mean recurrent length is 3.8, and 4.5 without" in text_of("seeds")


def test_runs_on_other_data_are_not_compared(cli, arrays):
    cli(*arrays, "--out", "run")
    cli(*arrays, "--out", "control", "--control", "data.validation=0.3")
    with pytest.raises(SystemExit, match="same validation data"):
        cli("report", "run", "control")


def test_one_seeds_interval_is_wilsons():
    assert Spread.of([0.5], 100) == pytest.approx((0.5, 0.4038, 0.5962), abs=1e-4)
    assert Spread.of([1.0], 10) == pytest.approx((1, 0.7225, 1), abs=1e-4)


def test_scores_are_drawn_from_zero_to_one(cli, arrays):
    cli(*arrays, "--out", "run")
    sides = open_sides([Path("run")], None, 4, None)
    close = {kind: {2: Spread(0.91, 0.9, 0.92)} for kind in ("silence", "fgsm", "pgd")}
    for ax in (figures.draw_claims(sides).axes[0], *figures.draw_robustness(sides, [close], []).axes):
        assert ax.get_ylim() == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize("has_pixels", [False, True])
def test_an_attack_has_the_size_that_the_page_gives(dataset, monkeypatch, has_pixels):
    """ECG's spikes lie between 0 and 1, but are no image."""
    run = recipes.train("ecg", {"data_dir": dataset("ecg"), "model.widths": [6], "epochs": 1, "limit_batches": 1})
    subject, seen = Subject.open(run, None, 4, None), []
    x, subject.task.has_pixels = subject.batch[0], has_pixels
    monkeypatch.setattr(subject, "_score", lambda _, attacked: seen.append((attacked - x).abs().max()) or 0)
    subject.robustness(source=subject)
    radii = torch.tensor([2, 4, 6, 8]) / 255 if has_pixels else torch.tensor([0.05, 0.1, 0.15, 0.2]) * x.std()
    torch.testing.assert_close(torch.stack(seen), radii.repeat(2))
    assert figures.Level.of(subject.task, "pgd", 8).value == (8 if has_pixels else 20)
