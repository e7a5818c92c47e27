import json
import math
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import assert_same_run, history, last_weights, result, stop_in_epoch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import snn_rhythm as sr
import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.benchmark import cases, measure, runner
from snn_rhythm_recipes.data.splits import Arrays, loader
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.support.yaml_text import parse_overrides
from snn_rhythm_recipes.task import task_class, task_names
from snn_rhythm_recipes.tasks.ecg import Ecg
from snn_rhythm_recipes.training.evaluation import open_task
from snn_rhythm_recipes.training.run_folder import RunFolder

SMALL = ["model.widths=[6]", "batch_size=4", "limit_batches=2"]
TASK_OPTIONS = {
    "shd": ["data.steps=30"],
    "dvs-gesture": ["data.steps=20"],
    "ptb": ["data.embedding=5", "data.steps=40"],
    "ndns": ["data.seconds=0.25"],
    "store-recall": ["data.sequences=8"],
}


PAPER_TASKS = sorted(set(task_names()) - {"folder"})


@pytest.mark.parametrize("task", task_names())
def test_every_task_trains_resumes_and_evaluates(task, device, cli, dataset, monkeypatch):
    command = ["train", task, "--epochs", 3, "--device", device, *SMALL, *TASK_OPTIONS.get(task, [])]
    command += ["--data", dataset(task)] * (task != "store-recall")
    cli(*command, "--out", "whole")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*command, "--out", "broken")
    assert len(history("broken")) == 1
    cli("resume", "broken")
    assert_same_run("whole", "broken", device=device)

    saved, evaluated = result("broken"), json.loads(cli("evaluate", "broken"))
    assert (saved["format"], saved["task"], saved["epochs"]) == (3, task, 3)
    assert evaluated.items() <= saved.items()
    curve = [float(row[f"validation_{saved['metric']}"]) for row in history("broken")]
    assert saved["validation"] == (max if task_class(task).higher_is_better else min)(curve)
    assert Path("broken/curves.png").read_bytes().startswith(b"\x89PNG")
    assert list(Path("broken/tensorboard").glob("events.*"))


@pytest.mark.parametrize("task", PAPER_TASKS)
@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_a_gradient_reaches_the_first_layer_of_every_family(task, preset, dataset):
    settings = {"preset": preset, "engine": "reference", "batch_size": 2}
    settings |= {"data_dir": dataset(task)} if task != "store-recall" else {}
    settings |= parse_overrides(word for word in TASK_OPTIONS.get(task, []) if word.startswith("data."))
    for family in task_class(task).families:
        config = resolve(task, settings | {"model.family": family})
        recipe, splits = open_task(config)
        model, batch = recipe.build_model(), next(iter(loader(splits["train"], config)))
        if task in ("smnist", "psmnist", "store-recall"):  # A whole sequence would take too long by reference.
            model.order, batch = None, (batch[0][:100], batch[1][..., :1] * 0 if task == "store-recall" else batch[1])
        recipe.loss(model, batch).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters()), family
        first = next(weight for name, weight in model.named_parameters() if name.endswith("weight"))
        assert first.grad.any(), f"{family} is silent"


@pytest.mark.parametrize("task", PAPER_TASKS)
def test_the_control_differs_only_in_the_gate(task):
    models = []
    for control in (False, True):
        torch.manual_seed(0)
        models.append(task_class(task)(resolve(task, {"control": control, "model.outputs": 5})).build_model())
    duties = [[part.mean_duty for part in model.modules() if isinstance(part, sr.Rhythm)] for model in models]
    assert max(duties[0][task == "ptb" :]) < 0.95  # Its first layer is always on.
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


def test_the_best_psmnist_preset_has_at_most_160k_parameters():
    model = task_class("psmnist")(resolve("psmnist", {"preset": "best"})).build_model()
    assert 150_000 < sum(weight.numel() for weight in model.parameters()) <= 160_000


def test_the_gesture_network_starts_as_the_authors_does():
    def build(family):
        return task_class("dvs-gesture")(
            resolve("dvs-gesture", {"preset": "paper", "model.family": family})
        ).build_model()

    def is_uniform(weight, bound):
        return 0.99 * bound < weight.abs().max() <= bound

    adaptive, plain = build("asrnn"), build("srnn")
    first, second = (part for part in adaptive.modules() if isinstance(part, sr.Rhythm))
    assert torch.equal(second.period, torch.linspace(1, 50, 512, dtype=torch.float64).float().round().long())
    for name in ("period", "on", "shift"):
        assert torch.equal(getattr(first, name), getattr(second, name).repeat(2))
    assert (first.on == 0).sum() == 2 * 32
    for half in adaptive.net[1].layer.halves:
        assert is_uniform(half.weight, (6 / (1024 + 512)) ** 0.5)
        assert not half.bias.any()
    assert is_uniform(adaptive.net[-2].weight, (6 / (512 + 11)) ** 0.5)
    assert is_uniform(plain.net[-2].weight, 512**-0.5)
    assert is_uniform(plain.net[1].layer.halves[0].weight, 1024**-0.5)


@pytest.mark.parametrize("stored", [False, True])
def test_gestures_get_convolutions_by_default_and_a_run_of_format_1_stays_dense(dataset, stored):
    Path("config.yaml").write_text(
        "format: 1\ntask: dvs-gesture\npreset: tuned\nepochs: 30\nbatch_size: 16\n"
        "data: {steps: 500, frames: duration, duration_ms: 7500, pool: sum, convolutional: false}\n"
        "model: {family: srnn, widths: [1024, 512], recurrent: [1]}\nrhythm: {rule: sample}\n"
    )
    again = resolve("dvs-gesture", {}, Path("config.yaml") if stored else None)
    for config in [again, RunFolder(Path()).read_config()] if stored else [again]:
        config.data_dir = dataset("dvs-gesture")
        task, splits = open_task(config)
        assert sum(isinstance(part, torch.nn.Conv2d) for part in task.build_model().modules()) == (0 if stored else 2)
        plain = splits["validation"].batch([0], np.random.default_rng(0))[0]
        assert (plain if stored else plain.expm1()).sum().round() == 500  # The events of a synthetic gesture.
        draws = [splits["train"].batch([0], np.random.default_rng(seed))[0] for seed in range(2)]
        assert torch.equal(*draws) == stored


def test_a_tied_language_model_decodes_with_its_embedding():
    settings = {
        "model.outputs": 7,
        "model.widths": [6],
        "model.batch_norm": False,
        "data.embedding": 5,
        "engine": "reference",
    }
    model = task_class("ptb")(resolve("ptb", settings)).build_model()
    words = torch.arange(7).view(7, 1)
    assert model[-1].weight is model[0].weight
    torch.testing.assert_close(model[0](words), 10 * model[-1].weight[words])
    assert sum(weight.numel() for weight in model.parameters()) == 7 * 5 + 5 * 6 + 6 + (6 + 1) * 5 + 7


def test_the_shd_readout_starts_as_the_authors_does():
    readout = task_class("shd")(resolve("shd", {"preset": "paper"})).build_model().net[-2]
    deviation = (2 / (64 + 20)) ** 0.5
    assert readout.weight.std().item() == pytest.approx(deviation, rel=0.08)
    assert readout.weight.abs().max() > 2 * deviation  # A uniform draw ends at 1.73.
    assert not readout.bias.any()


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


WITNESS = """
import os
from pathlib import Path
from snn_rhythm_recipes.tasks.ecg import Ecg

loss = Ecg.loss

def witnessed(task, model, batch):
    with Path(f"batches-{os.getpid()}").open("a") as file:
        print(len(batch[1]), file=file)
    return loss(task, model, batch)

Ecg.loss = witnessed
"""


def test_two_processes_share_each_batch_and_train_as_one_does(cli, ecg):
    command = [*ecg, "--epochs", 2, "data.unlabelled=class-0", "optim.optimizer=sgd", "--device", "cpu"]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    Path("witness.py").write_text(WITNESS)
    subprocess.run(
        [sys.executable, "-m", "snn_rhythm_recipes", *map(str, command), "devices=2", "--code", "witness.py"],
        check=True,
        env=environment,
        timeout=400,
    )
    assert [path.read_text().split() for path in Path().glob("batches-*")] == [["2"] * 4] * 2
    cli(*command, "--out", "one")
    (run,) = Path("runs").iterdir()
    torch.testing.assert_close(last_weights(run), last_weights("one"))
    assert result(run)["epochs"] == 2


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
def test_mixed_precision_is_used_and_resumes(device, cli, ecg, monkeypatch, precision, dtype):
    seen, loss = set(), Ecg.loss

    def witnessed(task, model, batch):
        seen.add((batch[0].dtype, (batch[0] @ batch[0].mT).dtype))
        return loss(task, model, batch)

    command = [*ecg, "--epochs", 2, "--device", device, "engine=reference"]
    cli(*command, "--out", "plain")
    monkeypatch.setattr(Ecg, "loss", witnessed)
    cli(*command, "--out", "mixed", f"precision={precision}")
    assert seen == {(torch.float32, dtype)}
    losses = [[float(row["train_loss"]) for row in history(run)] for run in ("plain", "mixed")]
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*command, "--out", "broken", f"precision={precision}")
    cli("resume", "broken")
    assert_same_run("mixed", "broken", device=device)


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="the workers must inherit a patch")
def test_workers_make_the_batches_and_change_nothing(cli, ecg, monkeypatch):
    cli(*ecg, "--epochs", 1, "--out", "plain")
    batch = Arrays.batch
    monkeypatch.setattr(Arrays, "batch", lambda *args: Path(f"by-{os.getpid()}").touch() or batch(*args))
    cli(*ecg, "--epochs", 1, "--out", "workers", "workers=1")
    assert list(Path().glob("by-*"))
    assert not Path(f"by-{os.getpid()}").exists()
    assert_same_run("plain", "workers")


@pytest.mark.parametrize(
    ("words", "rates"),
    [
        (["optim.schedule=step", "optim.factor=0.5", "optim.every=2"], [1, 1, 1, 1, 0.5, 0.5]),
        (["optim.schedule=cosine"], [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]),
        (["optim.schedule=plateau", "optim.factor=0.5", "optim.every=1"], [1, 1, 1, 1, 0.5, 0.5]),
    ],
    ids=["step", "cosine", "plateau"],
)
def test_the_rate_follows_its_schedule(cli, ecg, words, rates):
    seen = []
    hook = register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer.param_groups[0]["lr"]))
    with hook:  # The rate is too low to move the validation metric, which makes a plateau.
        cli(*ecg, "--epochs", 3, "optim.lr=1e-12", *words)
    assert [rate * 1e12 for rate in seen] == pytest.approx(rates)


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
    config.write_text(config.read_text().replace("format: 3", "format: 4"))
    with pytest.raises(SystemExit, match="has format 4"):
        cli("evaluate", "run")


def test_tuning_resumes_and_never_scores_the_test_set(cli, ecg, monkeypatch):
    command = ["tune", *ecg[1:], "--epochs", 2, "--out", "search"]
    cli(*command, "--trials", 1)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*command, "--trials", 3)
    printed = cli(*command, "--trials", 3)
    results = list(map(result, Path("search").glob("trial-*")))
    assert [each["test"] for each in results] == [None] * 3
    assert f"{max(each['validation'] for each in results):.4f}" in printed.partition("for their cost")[2]
    assert Path("search/tuning.png").exists()
    with pytest.raises(SystemExit, match="other settings"):
        cli(*command, "batch_size=5")


@pytest.mark.parametrize("own", [["--preset", "paper"], ["rhythm.readout_gain=3", "rhythm.spacing=log"]])
def test_a_trials_printed_settings_repeat_it(cli, ecg, own):
    options = [*ecg[1:], *own, "--epochs", 1]
    printed = cli("tune", *options, "--trials", 1, "--out", "search")
    settings = shlex.split(printed.partition("operations; ")[2].splitlines()[0])
    cli("train", *options, *settings, "test=false", "--out", "again")
    (trial,) = Path("search").glob("trial-*")
    assert (trial / "config.yaml").read_text() == Path("again/config.yaml").read_text()


def test_the_benchmark_writes_its_results(cli, monkeypatch):

    monkeypatch.setitem(runner.SUITES, "headline", [cases.Case(widths=(1, 4, 3))])
    printed = cli("bench", "--steps", 9, "--batch", 2, "--out", "bench")
    (row,) = json.loads(Path("bench/bench.json").read_text())["rows"]
    assert row["results"].keys() == {"plain loop", "snn_rhythm"}
    assert f"{row['results']['plain loop']['seconds'] / row['results']['snn_rhythm']['seconds']:.1f} times" in printed
    assert Path("bench/bench.png").exists()


def test_on_a_gpu_the_benchmark_takes_the_fused_peer_wherever_it_has_the_network():
    assert cases.Case().contenders("cuda") == ["plain loop", "SpikingJelly multi-step", "snn_rhythm"]
    assert cases.Case("RLeaky").contenders("cuda") == cases.Case().contenders("cpu") == ["plain loop", "snn_rhythm"]


def test_useful_operations_by_hand():
    assert measure.useful_operations(cases.Case(duty=1.0, widths=(2, 3, 5), steps=7, batch=11)) == 2 * 77 * (
        2 * 6 + 3 * 15
    )


def test_a_run_of_format_1_opens_whole(cli, dataset):
    """The folder holds a synthetic ECG run of format 1, stopped after the first of its two epochs."""
    shutil.copytree(Path(__file__).parent / "format_1", "run")
    stored = torch.load("run/checkpoints/last.ckpt", weights_only=True)["best_weights"]
    model = recipes.load("run")
    loaded = dict(model.named_parameters()) | dict(model.named_buffers())
    torch.testing.assert_close({key: loaded[key] for key in stored}, stored, rtol=0, atol=0)
    first = history("run")[0]
    evaluated = json.loads(cli("evaluate", "run", "--data", dataset("ecg")))
    assert evaluated["validation"] == pytest.approx(float(first["validation_accuracy"]))
    cli("resume", "run", "--data", "data")
    assert [history("run")[0], len(history("run"))] == [first, 2]
    cli("train", "ecg", "--config", Path(__file__).parent / "format_1/config.yaml", "--out", "again")
    assert Path("again/config.yaml").read_text() == Path("run/config.yaml").read_text()
