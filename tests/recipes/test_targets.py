"""Values, labels for each step and forecasts, from training to predictions, exports and reports."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import snntorch as snn
import synthetic
import torch
from runs import result
from synthetic import write_lines
from torch import nn

import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data.differences import Differences
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.task import Supplied
from snn_rhythm_recipes.training.evaluation import open_task

SMALL = {
    "limit_batches": 16,
    "batch_size": 32,
    "model.widths": [24],
    "epochs": 3,
    "optim.lr": 0.03,
    "rhythm.period": 1,
    "rhythm.duty": 1,
}


def opened(datasets=None, **settings):
    return open_task(resolve("folder", settings), supplied=Supplied(datasets=datasets))


def printed_rows(cli, *words):
    cli("list")  # Takes away what training printed.
    return list(csv.DictReader(io.StringIO(cli("predict", *words))))


def exported(cli, run, x):
    """The file's metadata, and its outputs [T, outputs] for the steps `x`."""
    pytest.importorskip("onnxscript")
    import onnx

    from snn_rhythm_recipes.training.exporting import Runtime

    cli("export", run, "net.onnx")
    model = onnx.load("net.onnx")
    about = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    x = (x - about["encoding"]["mean"]) / about["encoding"]["deviation"]
    return about, np.concatenate(Runtime(model).run(x[:, None].astype(np.float32)))


def test_a_forecast_beats_the_last_value_and_is_predicted_exported_and_reported(cli):
    lines, settings = synthetic.demand(), {"data": {"target": "load", "horizon": 3, "window": 24}}
    run = recipes.train("folder", SMALL | settings | {"data_dir": write_lines("log.csv", lines)})
    table = np.array([line.split(",")[1:] for line in lines[1:]], float)
    # The test set is the last 60 rows, of which half a window warms up.
    changes = np.concatenate([table[352 + ahead :, 0] - table[352:-ahead, 0] for ahead in (1, 2, 3)])
    assert result(run)["baseline"]["test"] == pytest.approx(np.sqrt(np.square(changes).mean()))
    assert result(run)["test"] < result(run)["baseline"]["test"] / 3

    rows = printed_rows(cli, run, write_lines("past.csv", lines[:-3]))
    assert [(row["row"], row["ahead"]) for row in rows] == [("398", "1"), ("398", "2"), ("398", "3")]
    forecast = [float(row["load"]) for row in rows]
    assert forecast == pytest.approx(table[-3:, 0], abs=15)
    about, y = exported(cli, run, table[-27:-3])
    assert table[-4, 0] + y[-1] * about["target"]["deviation"] == pytest.approx(forecast, abs=0.01)
    cli("report", run, "--samples", 2)
    page = (run / "report.html").read_text()
    assert "Predictions against the truth" in page and "the last value" in page


@pytest.mark.parametrize("source", ["log", "dataset"])
def test_a_forecast_is_split_by_time_and_its_targets_stay_in_their_split(source):
    """The signal is the time itself."""
    lines = ["time,subject,x", *(f"{t},{name},{t}" for name in "ab" for t in range(200))]
    data = {"data_dir": write_lines("log.csv", lines), "data.target": "x"} if source == "log" else {}
    splits = opened(None if data else [np.arange(200.0)], **data, **{"data.horizon": 4, "data.window": 10})[1]
    spans, rng = [], np.random.default_rng(0)
    for split in splits.values():
        pairs = [
            split.read(sample, each) for sample in split.samples for each in (None, rng if split.augment else None)
        ]
        assert all(np.array_equal(np.nan_to_num(y - [1, 2, 3, 4]), 0 * np.nan_to_num(y)) for _, y in pairs)
        seen = np.concatenate([np.append(x, x + y) for x, y in pairs])
        spans.append((np.nanmin(seen), np.nanmax(seen)))
    assert spans == [(0, 139), (140, 169), (170, 199)]


def test_differences_look_only_back():
    x = torch.tensor([1.0, 3, 6, 10]).view(4, 1, 1)
    assert Differences([1, 3], [1.0, 2.0])(x)[:, 0].tolist() == [[1, 0, 0], [3, 2, 1], [6, 3, 2.5], [10, 4, 4.5]]


def test_labels_that_change_within_windows_are_learned_for_each_step(cli):
    rng = np.random.default_rng(0)
    is_high = np.repeat(rng.random(60) < 0.3, 8)
    labels = np.where(np.arange(480) % 50 == 9, "n/a", np.where(is_high, "high", "low"))
    lines = [f"{3 * high + rng.normal(0, 0.2):.3f},{label}" for high, label in zip(is_high, labels, strict=True)]
    run = recipes.train(
        "folder", SMALL | {"data_dir": write_lines("log.csv", ["x,label", *lines]), "data.window": 40, "epochs": 8}
    )
    tested = labels[400:][labels[400:] != "n/a"]
    assert result(run)["baseline"]["test"] == pytest.approx((tested == "low").mean())
    assert result(run)["test"] > 0.95
    rows = printed_rows(cli, run, write_lines("new.csv", ["x", *(line.split(",")[0] for line in lines[:90])]))
    assert [int(row["row"]) for row in rows] == list(range(2, 92))
    assert np.mean([row["label"] == "high" for row in rows] == is_high[:90]) > 0.9


def test_values_of_a_manifest_come_back_in_their_own_units(cli):
    rng, lines = np.random.default_rng(0), ["file;age;weight"]
    for take, level in enumerate(levels := rng.uniform(-1, 1, 60).round(2)):
        np.save(f"{take}.npy", level + rng.normal(0, 0.05, (12, 1)))
        lines.append(f"{take}.npy;{50 + 20 * level:.1f};{1e9 - level:.2f}".replace(".", ",").replace(",npy", ".npy"))
    settings = {"data_dir": write_lines("list.csv", lines), "data.target": ["age", "weight"], "epochs": 25}
    run = recipes.train("folder", SMALL | settings)
    assert result(run)["test"] < result(run)["baseline"]["test"] / 3
    (row,) = printed_rows(cli, run, "0.npy")
    assert list(row) == ["file", "age", "weight"]
    assert float(row["age"]) == pytest.approx(50 + 20 * levels[0], abs=4)
    assert float(row["weight"]) - 1e9 == pytest.approx(-levels[0], abs=0.2)


def test_an_archive_and_a_log_are_predicted_sample_by_sample(cli):
    run = recipes.train("folder", SMALL | {"data_dir": synthetic.archive(Path("toy"))})
    rows = printed_rows(cli, run, "toy/Toy_TEST.tsv")
    assert [(row["row"], row["label"]) for row in rows] == [(str(at + 1), "-1" if at % 2 else "1") for at in range(16)]
    run = recipes.train("folder", SMALL | {"data_dir": write_lines("log.csv", synthetic.log()), "data.window": 20})
    found = recipes.predict(run, write_lines("new.csv", [line.rpartition(",")[0] for line in synthetic.log(1)]))
    assert [(each.row, each.label) for each in found] == [(21, "rest"), (41, "rest"), (61, "walk"), (81, "walk")]


@pytest.mark.parametrize(
    ("target", "described"),
    [
        (lambda x, at: float(at % 2), "a class for each sample"),
        (lambda x, at: str(at % 2), "a class for each sample"),
        (lambda x, at: at / 7, "values (value) for each sample"),
        (lambda x, at: x[0, :2], "values (value_0, value_1) for each sample"),
        (lambda x, at: np.where(x[:, 0] > 1, -100, x[:, 0] > 0), "a class for each step"),
        (lambda x, at: x[:, 0], "values (value) for each step"),
    ],
    ids=range(6),
)
def test_a_datasets_target_is_known_by_its_shape_and_padding_never_counts(target, described):
    pairs = [(x := synthetic.pulses(2, at), target(x, at)) for at in range(16)]
    task, splits = opened(pairs, engine="reference", **{"model.widths": [8], "model.dropout": 0})
    assert str(task.target) == described
    assert task.labels == ["0", "1"] * ("class" in described)
    model, train, rng = task.build_model(), splits["train"], np.random.default_rng(0)
    together = task.score(model, train.batch(np.arange(4), rng))["loss"]
    alone = [task.score(model, train.batch([at], rng))["loss"] for at in range(4)]
    assert [float(each.detach()) for each in map(torch.as_tensor, together)] == pytest.approx(
        torch.tensor(alone).sum(dim=0).tolist(), rel=1e-4
    )


class Centred(nn.Module):
    """Takes off the mean over all steps, later ones too."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.lif, self.last = (
            nn.Linear(inputs, 8),
            snn.Leaky(0.8, 0.1, init_hidden=True),
            nn.Linear(8, outputs),
        )

    def forward(self, x):
        return torch.stack([self.last(self.lif(self.first(step))) for step in x - x.mean(dim=0)])


def test_a_module_that_looks_ahead_may_label_steps_but_not_forecast():
    pairs = [(x := synthetic.pulses(0, at), (x[:, 1] > 0).astype(int)) for at in range(12)]
    run = recipes.train(pairs, {"epochs": 1, "engine": "reference"}, model=Centred)
    assert recipes.load(run, code=Centred)(torch.zeros(9, 3, 3), torch.tensor([9, 4, 9])).shape == (9, 3, 2)
    with pytest.raises(RecipeError, match="Centred cannot forecast"):
        recipes.train(pairs, {"data.horizon": 1}, model=Centred)
