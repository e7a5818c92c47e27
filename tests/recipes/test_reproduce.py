import csv
import json
import math
import re
import statistics
from pathlib import Path

import pytest
import synthetic
import torch
from runs import assert_same_run, result, snapshot, stop_in_epoch

from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.reproduction import runs, workers
from snn_rhythm_recipes.reproduction.paper import EXPERIMENTS
from snn_rhythm_recipes.reproduction.rows import finished_rows
from snn_rhythm_recipes.support.yaml_text import as_yaml
from snn_rhythm_recipes.task import task_names
from snn_rhythm_recipes.training.loop import Training


@pytest.fixture
def command(dataset):
    return ["reproduce", "ecg", "--data", dataset("ecg"), "--out", "out", "--model", "ffsnn", "--epochs", 2]


def table():
    with Path("out/table.csv").open(encoding="utf-8") as file:
        return {(row["family"], int(row["epochs"])): row for row in csv.DictReader(file)}


def test_the_table_gives_the_mean_of_each_side_and_a_short_control_meets_a_gated_run_as_short(cli, command):
    printed = cli(*command, "--model", "dh-srnn", "--seeds", 2, "--control-epochs", 1)
    assert printed.index("these 8 runs would take about") < printed.index("1 of 8")
    rows = table()
    assert list(rows) == [("ffsnn", 2), ("ffsnn", 1), ("dh-srnn", 2)]
    for side in ("rhythm", "control"):
        results = [result(f"out/ecg/ffsnn/{side}-1-epochs/seed-{seed}") for seed in (0, 1)]
        assert [(each["control"], each["seed"]) for each in results] == [(side == "control", seed) for seed in (0, 1)]
        scores = [each["measures"]["test"]["authors_accuracy"] for each in results]
        assert float(rows["ffsnn", 1][f"{side}_mean"]) == pytest.approx(statistics.mean(scores))
        assert f"{100 * statistics.mean(scores):.2f} ± {100 * statistics.stdev(scores):.2f}" in printed
    assert rows["ffsnn", 2]["control_mean"] == rows["dh-srnn", 2]["control_mean"] == ""
    assert ["always on" in row["note"] for row in rows.values()] == [False, False, True]
    assert Path("out/table.md").read_text(encoding="utf-8") in printed
    assert Path("out/table.png").read_bytes().startswith(b"\x89PNG")


def test_it_carries_on_where_it_stopped_and_trains_as_train_does(cli, command, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*command, "--seeds", 1)
    cli(*command, "--seeds", 1)
    before = snapshot("out/ecg")
    assert "these 2 runs" in cli(*command, "--seeds", 2)
    assert before.items() <= snapshot("out/ecg").items()
    assert "Every run is finished" in cli(*command, "--seeds", 2)
    for side, words in (("rhythm", []), ("control", ["--control"])):
        cli("train", *command[1:], "--preset", "paper", "--out", side, *words)
        assert_same_run(side, f"out/ecg/ffsnn/{side}-2-epochs/seed-0")


def test_runs_side_by_side_give_the_same_results(cli, command):
    cli(*command, "--seeds", 1, "optim.lr=1e-5", "--jobs", 2)
    cli(*command, "--seeds", 1, "optim.lr=1e-5", "--out", "alone")
    for side in ("rhythm", "control"):
        assert_same_run(*(f"{out}/ecg/ffsnn/{side}-2-epochs/seed-0" for out in ("out", "alone")), device="any")


def test_each_gpu_that_the_job_was_given_gets_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")

    def cards(device, jobs, count):
        found = workers.worker_environments(torch.device(device), jobs, count)
        return [each.get("CUDA_VISIBLE_DEVICES") for each in found]

    assert (cards("cuda", None, 9), cards("cuda", 3, 9), cards("cuda", None, 1)) == (["5", "7"], ["5", "7", "5"], ["5"])
    assert cards("cpu", None, 9) == [None]


def test_a_run_that_fails_leaves_the_others_in_the_table(cli, command, monkeypatch):
    def fit(config, out, real=workers.fit):
        if config.control:
            raise RecipeError("the disk is full")
        real(config, out)

    monkeypatch.setattr(workers, "fit", fit)
    with pytest.raises(SystemExit, match=r"control-2-epochs.seed-0: the disk is full"):
        cli(*command, "--seeds", 1)
    assert (table()["ffsnn", 2]["rhythm_seeds"], table()["ffsnn", 2]["control_seeds"]) == ("1", "")


def test_a_run_that_diverges_counts_with_its_best_epoch(cli, command, monkeypatch):
    def update(training, *arguments, real=Training._update):
        return math.nan if training.history and training.config.control else real(training, *arguments)

    monkeypatch.setattr(Training, "_update", update)
    cli(*command, "--seeds", 1)
    cli("train", *command[1:-1], 1, "--preset", "paper", "--control", "--out", "short")
    row = table()["ffsnn", 2]
    assert float(row["control_mean"]) == result("short")["measures"]["test"]["authors_accuracy"]
    assert row["note"].endswith("seeds that diverged: 1 control")


def test_a_dry_run_names_the_tasks_that_lack_data_and_writes_nothing(cli, dataset):
    (dataset("ecg") / "ptb").mkdir()
    synthetic.ptb(Path("data/ptb"))
    printed = cli(
        "reproduce",
        "--data",
        "data",
        "--model",
        "ffsnn,gsn,dh-sfnn,lif",
        "--dry-run",
        "engine=reference",
        "model.widths=[4,4]",
        "batch_size=2",
    )
    assert set(re.findall(r"Skipping (\S+):", printed)) == {"smnist", "psmnist", "shd", "gsc", "voxceleb1", "ndns"}
    planned = re.findall(r"^(\S+) +ffsnn +(\w+) +(\d+) +3 ", printed, re.MULTILINE)
    assert planned[:3] == [("ecg", "control", "250"), ("ecg", "rhythm", "250"), ("ptb", "rhythm", "100")]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["psmnst"], "did you mean 'psmnist'"),
        (["folder"], "unknown task of the paper"),
        (["ecg", "--model", "gsn"], "the paper has no gsn on ecg"),
        (["ecg", "dvs-gesture"], "there is no data for ecg, dvs-gesture"),
        (["dvs-gesture", "--data", "."], "there is no data for dvs-gesture"),
        (["ecg", "--data", "absent"], "absent is no folder"),
        (["store-recall", "seed=4"], "seed would have no effect"),
        (["store-recall", "--out", "."], "is not a reproduction"),
    ],
)
def test_a_mistake_is_named_before_any_work(cli, words, message):
    Path("table.md").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        cli("reproduce", *words)
    assert snapshot(".") == {Path("table.md"): b"mine"}


def test_other_settings_or_other_data_never_join_a_table(cli, command):
    cli(*command, "--seeds", 1)
    with pytest.raises(SystemExit, match=r"differs in optim\.lr"):
        cli(*command, "optim.lr=0.5")
    Path("data/QTDB_test.mat").write_bytes(Path("data/QTDB_train.mat").read_bytes())
    with pytest.raises(SystemExit, match="the data differs"):
        cli(*command)


@pytest.mark.parametrize(
    ("changes", "samples", "published", "note"),
    [
        ({}, 70_000, (0.9501, 0.4296), ""),
        ({}, 69_999, (None, None), "not the whole dataset"),
        ({"epochs": 149}, 70_000, (None, None), ""),
        ({"limit_batches": 5}, 70_000, (None, None), "other settings: limit_batches"),
    ],
)
def test_only_the_papers_own_experiment_stands_beside_its_score(changes, samples, published, note):
    (folder := Path("psmnist/ffsnn/rhythm/seed-0")).mkdir(parents=True)
    settings = runs.paper_config("psmnist", "ffsnn").model_dump(mode="json") | changes
    (folder / "config.yaml").write_text(as_yaml({"format": 3} | settings))
    scores = {"metric": "accuracy", "measures": {"test": {"accuracy": 0.5}}, "samples": {"all": samples}}
    (folder / "result.json").write_text(json.dumps(scores | {"control": False, "seconds": 1, "epochs": 1}))
    (row,) = finished_rows(Path())
    assert (row.rhythm.mean, row.published[:2], row.note) == (0.5, published, note)


def test_every_task_of_the_paper_is_there_and_three_have_masks_that_are_always_on():
    assert set(EXPERIMENTS) == set(task_names()) - {"folder"}
    pairs = [(task, family) for task, experiment in EXPERIMENTS.items() for family in experiment.families]
    always_on = {pair for pair in pairs if runs.is_always_on(runs.paper_config(*pair))}
    assert always_on == {("ecg", "dh-srnn"), *(pair for pair in pairs if pair[0] in ("gsc", "ptb"))}
