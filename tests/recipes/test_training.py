import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import snn_rhythm as sr
import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.benchmark import cases, measure, runner
from snn_rhythm_recipes.data.splits import loader
from snn_rhythm_recipes.settings import parse_overrides, resolve
from snn_rhythm_recipes.task import task_class, task_names
from snn_rhythm_recipes.tasks.ecg import Ecg
from snn_rhythm_recipes.training.evaluation import open_task
from snn_rhythm_recipes.training.module import TaskModule

SMALL = ["model.widths=[6]", "batch_size=4", "limit_batches=2"]
TASK_OPTIONS = {
    "shd": ["data.steps=30", "model.dendritic.branches=2"],
    "dvs-gesture": ["data.steps=20", "model.recurrent=[0]"],
    "ptb": ["data.embedding=5"],
    "ndns": ["data.seconds=0.25"],
    "store-recall": ["data.sequences=8"],
}


def history(run):
    with Path(run, "metrics.csv").open() as file:
        return [{key: value for key, value in row.items() if key != "seconds"} for row in csv.DictReader(file)]


def assert_same_run(run, other):
    assert history(run) == history(other)
    last = [torch.load(Path(each, "checkpoints/last.ckpt"), weights_only=True)["state_dict"] for each in (run, other)]
    torch.testing.assert_close(*last, rtol=0, atol=0)
    torch.testing.assert_close(recipes.load(run).state_dict(), recipes.load(other).state_dict(), rtol=0, atol=0)


def stop_in_epoch(patch, epoch):
    step = TaskModule.training_step

    def failing_step(module, batch, index):
        if (len(module.history), index) == (epoch, 1):
            raise MemoryError
        return step(module, batch, index)

    patch.setattr(TaskModule, "training_step", failing_step)


@pytest.mark.parametrize("task", task_names())
def test_every_task_trains_resumes_and_evaluates(task, cli, dataset, monkeypatch):
    command = ["train", task, "--data", dataset(task), "--epochs", 3, *SMALL, *TASK_OPTIONS.get(task, [])]
    cli(*command, "--out", "whole")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*command, "--out", "broken")
    assert len(history("broken")) == 1
    cli("resume", "broken")
    assert_same_run("whole", "broken")

    result, evaluated = json.loads(Path("broken/result.json").read_text()), json.loads(cli("evaluate", "broken"))
    assert (result["format"], result["task"], result["epochs"]) == (1, task, 3)
    assert evaluated.items() <= result.items()
    curve = [float(row[f"validation_{result['metric']}"]) for row in history("broken")]
    assert result["validation"] == (max if task_class(task).higher_is_better else min)(curve)
    assert Path("broken/curves.png").read_bytes().startswith(b"\x89PNG")
    assert list(Path("broken/tensorboard").glob("events.*"))


@pytest.mark.parametrize("task", task_names())
@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_a_gradient_reaches_the_first_layer_of_every_family(task, preset, dataset):

    settings = {"data_dir": dataset(task), "preset": preset, "engine": "reference", "batch_size": 2}
    for family in task_class(task).families:
        config = resolve(task, settings | parse_overrides(TASK_OPTIONS.get(task, [])) | {"model.family": family})
        recipe, splits = open_task(config)
        model, batch = recipe.build_model(), next(iter(loader(splits["train"], config)))
        if task in ("smnist", "psmnist", "store-recall"):  # A whole sequence would take too long by reference.
            model.order, batch = None, (batch[0][:100], batch[1][..., :1] * 0 if task == "store-recall" else batch[1])
        recipe.loss(model, batch).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters()), family
        first = next(weight for name, weight in model.named_parameters() if name.endswith("weight"))
        assert first.grad.any(), f"{family} is silent"


@pytest.mark.parametrize("task", task_names())
def test_the_control_differs_only_in_the_gate(task):
    models = []
    for control in (False, True):
        torch.manual_seed(0)
        models.append(task_class(task)(resolve(task, {"control": control, "model.outputs": 5})).build_model())
    duties = [[part.mean_duty for part in model.modules() if isinstance(part, sr.Rhythm)] for model in models]
    assert max(duties[0]) < 0.95
    assert set(duties[1]) == {1}
    torch.testing.assert_close(*(sr.ungate(model).state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "settings", "duty"),
    [
        ("ptb", {}, 1),
        ("gsc", {}, 1),
        ("ecg", {"model.family": "dh-srnn"}, 1),
        ("smnist", {}, 0.34),
        ("shd", {}, 0.59),
        ("ndns", {}, 0.093),
    ],
)
def test_the_paper_presets_have_the_authors_duties(task, settings, duty):
    model = task_class(task)(resolve(task, {"preset": "paper", "model.outputs": 5, **settings})).build_model()
    duties = torch.cat([part.on / part.period for part in model.modules() if isinstance(part, sr.Rhythm)])
    assert duties.mean() == pytest.approx(duty, abs=0.006)


@pytest.mark.parametrize(("family", "count"), [("ffsnn", 85_130), ("asrnn", 156_254 - 20)])
@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_psmnist_has_the_authors_parameter_counts(family, count, preset):
    model = task_class("psmnist")(resolve("psmnist", {"preset": preset, "model.family": family})).build_model()
    assert sum(weight.numel() for weight in model.parameters()) == count


@pytest.fixture
def ecg(dataset):
    return ["train", "ecg", "--data", dataset("ecg"), *SMALL]


def test_a_killed_process_resumes_to_the_same_result(cli, ecg):
    command = [*ecg, "--epochs", 60, "optim.schedule=plateau", "optim.factor=0.9", "model.dropout=0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen(
        [sys.executable, "-m", "snn_rhythm_recipes", *map(str, command), "--out", "killed"], env=environment
    )
    while process.poll() is None and not (Path("killed/metrics.csv").exists() and len(history("killed")) > 5):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    cli(*command, "--out", "killed")
    cli(*command, "--out", "whole")
    assert_same_run("killed", "whole")


def test_two_processes_train_as_one_does(cli, ecg):
    command = [*ecg, "--epochs", 2, "data.unlabelled=class-0", "optim.optimizer=sgd", "--device", "cpu"]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run(
        [sys.executable, "-m", "snn_rhythm_recipes", *map(str, command), "devices=2"],
        check=True,
        env=environment,
        timeout=400,
    )
    cli(*command, "--out", "one")
    (run,) = Path("runs").iterdir()
    last = [torch.load(each / "checkpoints/last.ckpt", weights_only=True)["state_dict"] for each in (run, Path("one"))]
    torch.testing.assert_close(*last)
    assert (run / "result.json").exists()


def test_mixed_precision_and_loader_workers(cli, ecg):
    cli(*ecg, "--epochs", 2, "--out", "plain")
    cli(*ecg, "--epochs", 2, "--out", "mixed", "precision=bf16-mixed", "workers=1")
    losses = [[float(row["train_loss"]) for row in history(run)] for run in ("plain", "mixed")]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_nothing_is_overwritten(cli, ecg):
    for _ in range(2):
        cli(*ecg, "--epochs", 1)
    first, second = sorted(Path("runs").iterdir())
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    for extra, message in [
        ([1, "--out", first], "finished run"),
        ([2, "--out", first], "differs in epochs"),
        ([1, "--out", "data"], "not a run"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli(*ecg, "--epochs", *extra)
    assert all(path.read_bytes() == content for path, content in before.items())
    (second / "result.json").unlink()
    with FileLock(second / ".lock"), pytest.raises(SystemExit, match="another process"):
        cli("resume", second)
    cli("resume", second)
    assert_same_run(first, second)


def test_a_nan_loss_stops_the_run_and_keeps_the_last_checkpoint(cli, ecg, monkeypatch):
    calls, loss = iter(range(99)), Ecg.loss
    monkeypatch.setattr(Ecg, "loss", lambda *args: loss(*args) * (1 if next(calls) < 5 else torch.nan))
    with pytest.raises(SystemExit, match=r"loss became nan in epoch 3.*last\.ckpt"):
        cli(*ecg, "--epochs", 5, "--out", "run")
    assert len(torch.load("run/checkpoints/last.ckpt", weights_only=True)["history"]) == 2
    assert all(weight.isfinite().all() for weight in recipes.load("run").parameters())


def test_several_seeds(cli, ecg):
    printed = cli(*ecg, "--epochs", 1, "--seed", 4, "--seeds", 2, "--out", "seeds")
    a, b = (json.loads(Path(f"seeds/seed-{seed}/result.json").read_text())["test"] for seed in (4, 5))
    summary = json.loads(Path("seeds/summary.json").read_text())["test"]
    assert a != b
    assert (summary["mean"], summary["std"]) == pytest.approx(((a + b) / 2, abs(a - b) / 2**0.5))
    assert "over 2 seeds" in printed
    assert "over 3 seeds" in cli(*ecg, "--epochs", 1, "--seed", 4, "--seeds", 3, "--out", "seeds")


def test_a_run_is_refused_if_it_is_newer_or_holds_code(cli, ecg):
    cli(*ecg, "--epochs", 1, "--out", "run")
    torch.save({"weight": Path("not a tensor")}, "run/checkpoints/best.pt")
    with pytest.raises(SystemExit, match=r"best\.pt is damaged, or holds more than tensors"):
        cli("evaluate", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("format: 1", "format: 2"))
    with pytest.raises(SystemExit, match="has format 2"):
        cli("evaluate", "run")


def test_tuning_resumes_and_never_scores_the_test_set(cli, ecg, monkeypatch):
    command = ["tune", *ecg[1:], "--epochs", 2, "--out", "search"]
    cli(*command, "--trials", 1)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*command, "--trials", 3)
    printed = cli(*command, "--trials", 3)
    results = [json.loads((trial / "result.json").read_text()) for trial in Path("search").glob("trial-*")]
    assert [result["test"] for result in results] == [None] * 3
    assert f"{max(result['validation'] for result in results):.4f}" in printed.partition("for their cost")[2]
    assert Path("search/tuning.png").exists()
    with pytest.raises(SystemExit, match="other settings"):
        cli(*command, "batch_size=5")


def test_a_trials_printed_settings_repeat_it(cli, ecg):
    options = [*ecg[1:], "--preset", "paper", "--epochs", 1]
    printed = cli("tune", *options, "--trials", 1, "--out", "search")
    settings = shlex.split(printed.partition("operations; ")[2].splitlines()[0])
    cli("train", *options, *settings, "test=false", "--out", "again")
    (trial,) = Path("search").glob("trial-*")
    assert (trial / "config.yaml").read_text() == Path("again/config.yaml").read_text()


def test_the_report_is_self_contained_and_keeps_names_as_text(cli, ecg):
    name = "<img src=x>"
    cli(*ecg, "--epochs", 1, "--out", name)
    cli(*ecg, "--epochs", 2, "--out", "control", "--control")
    cli("report", name, "control")
    page = Path(name, "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert page.count("<img") == page.count('src="data:image/png;base64,') == 3
    assert "differ in more than the gate: epochs" in page
    assert "by transfer" in page


def test_the_benchmark_writes_its_results(cli, monkeypatch):

    monkeypatch.setitem(runner.SUITES, "headline", [cases.Case(widths=(1, 4, 3))])
    printed = cli("bench", "--steps", 9, "--batch", 2, "--out", "bench")
    (row,) = json.loads(Path("bench/bench.json").read_text())["rows"]
    assert row["results"].keys() == {"plain loop", "snn_rhythm"}
    assert f"{row['results']['plain loop']['seconds'] / row['results']['snn_rhythm']['seconds']:.1f} times" in printed
    assert Path("bench/bench.png").exists()


def test_useful_operations_by_hand():

    assert measure.useful_operations(cases.Case(duty=1.0, widths=(2, 3, 5), steps=7, batch=11)) == 2 * 77 * (
        2 * 6 + 3 * 15
    )


def test_a_run_of_format_1_opens_whole(cli, dataset):
    """The folder holds a synthetic ECG run of format 1, stopped after the first of its two epochs."""
    shutil.copytree(Path(__file__).parent / "format_1", "run")
    stored = torch.load("run/checkpoints/last.ckpt", weights_only=True)["best_weights"]
    torch.testing.assert_close(recipes.load("run").state_dict(), stored, rtol=0, atol=0)
    first = history("run")[0]
    evaluated = json.loads(cli("evaluate", "run", "--data", dataset("ecg")))
    assert evaluated["validation"] == pytest.approx(float(first["validation_accuracy"]))
    cli("resume", "run", "--data", "data")
    assert [history("run")[0], len(history("run"))] == [first, 2]
