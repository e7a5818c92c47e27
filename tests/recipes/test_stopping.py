"""Runs that are stopped, runs of earlier formats, the trial of rhythms, and clusters."""

import csv
import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import synthetic
import torch
from runs import assert_same_run, history, last_weights, result

import snn_rhythm as sr
import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.training import rhythm_trial
from snn_rhythm_recipes.training.loop import build_fabric

FORMAT_2 = Path(__file__).parent / "format_2"


class Killed(BaseException):
    pass


def rhythms_and_gains(state):
    return {key: value for key, value in state.items() if ".rhythm." in key or key.endswith("_gain")}


def assert_holds(model, stored):
    """It has these weights and waves, and no gain."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    shared = {key for key in own.keys() & stored.keys() if not key.endswith(".seed")}  # A seed is saved as bytes.
    assert {"net.4.rhythm.period", "net.4.rhythm.shift"} <= shared
    assert all(torch.equal(own[key], stored[key].to(own[key].dtype)) for key in shared)
    assert not any(key.endswith("_gain") for key in own)


@pytest.fixture
def settings():
    return {"data_dir": synthetic.arrays(Path("data")), "model.widths": [6, 6], "epochs": 2, "batch_size": 8}


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(rhythm_trial, "_SHARE", 2)
    monkeypatch.setattr(rhythm_trial, "_FEWEST_SAMPLES", 1)


def test_a_run_that_is_killed_at_random_moments_from_its_start_ends_as_an_unbroken_one(settings, monkeypatch):
    """A moment is just before or after any change to the folder, or any update. Each run dies twice."""
    settings |= {"rhythm.duty": 0.3, "rhythm.period": [2, 5], "engine": "reference"}
    monkeypatch.setattr("snn_rhythm_recipes.training.trainer.save_curves", lambda *_: None)

    def moments_passed(out, fatal):
        clock = itertools.count()

        def mortal(function):
            def call(*arguments, **options):
                if next(clock) == fatal:
                    raise Killed
                outcome = function(*arguments, **options)
                if next(clock) == fatal:
                    raise Killed
                return outcome

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", mortal(Path.replace))
            patch.setattr(torch.autograd, "backward", mortal(torch.autograd.backward))
            try:
                if not Path(out, "result.json").exists():
                    recipes.train("folder", settings, out=out)
            except Killed:
                return None
        return next(clock)

    count, rng = moments_passed("whole", None), random.Random(0)
    assert any(key.endswith("_gain") for key in last_weights("whole"))
    for first in [0, 1, 5, 7, rng.randrange(8, count)]:
        assert moments_passed(f"run{first}", first) is None
        moments_passed(f"run{first}", rng.randrange(count))
        moments_passed(f"run{first}", None)
        assert_same_run("whole", f"run{first}")


def test_the_trial_picks_the_rhythm_that_the_run_keeps(settings, short_trials, monkeypatch):
    trials, compare = [], sr.compare
    monkeypatch.setattr(sr, "compare", lambda *a, **k: trials.append(compare(*a, **k, tolerance=9)) or trials[-1])
    settings["engine"] = "reference"
    run = recipes.train("folder", settings)
    with (run / "rhythms.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["name"] == "ungated" and len({row["score"] for row in rows}) > 2
    assert [row["name"] for row in rows if row["chosen"] == "True"] == [trials[0].winner.name]
    kept, best = (rhythms_and_gains(net.state_dict()) for net in (recipes.load(run).net, trials[0].best))
    assert kept.keys() == best.keys() != set() and all(torch.equal(kept[key], best[key]) for key in best)

    recipes.resume(run, epochs=3)
    for given in ({"rhythm.duty": 0.5}, {"rhythm.compare": False}, {"control": True}, {"preset": "speech"}):
        assert not (recipes.train("folder", settings | given) / "rhythms.csv").exists()
    assert len(trials) == 1


def test_a_module_of_ones_own_goes_through_the_trial_and_is_reported(cli, settings, short_trials):
    code = (Path(__file__).parents[2] / "docs/own_data.md").read_text().split('title="net.py"')[1].split("```")[0]
    Path("net.py").write_text(code)
    del settings["model.widths"]
    run = recipes.train("folder", settings | {"engine": "reference", "model.arguments.width": 6}, model="net.py:Net")
    assert "ungated" in (run / "rhythms.csv").read_text()
    assert recipes.evaluate(run, code="net.py:Net")["measures"] == result(run)["measures"]
    cli("report", run, "--model", "net.py:Net", "--samples", 2)
    assert "Confusion" in (run / "report.html").read_text()


@pytest.mark.parametrize("given", [{"rhythm.gain": False}, {"rhythm.rule": "sample"}], ids=["auto", "sample"])
def test_a_rhythm_can_go_without_the_gain(settings, given):
    found = rhythms_and_gains(last_weights(recipes.train("folder", settings | given | {"rhythm.duty": 0.5})))
    assert found and not any(key.endswith("_gain") for key in found)


@pytest.mark.parametrize("way", ["resume", "the same command"])
def test_a_run_of_format_2_keeps_its_own_rhythm_and_has_no_gain(way, short_trials):
    """The run is on synthetic arrays, and stopped in its third and last epoch. The figures are its release's."""
    synthetic.arrays(Path("data"))
    run = shutil.copytree(FORMAT_2, Path("runs/folder-ffsnn-tuned-1"))
    stored = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    assert_holds(recipes.load(run), stored["best_weights"])
    assert recipes.evaluate(run)["measures"]["test"]["loss"] == pytest.approx(0.5927078, abs=1e-5)
    assert recipes.predict(run, "data/b/0.npy") == [("data/b/0.npy", "b", pytest.approx(0.5708588, abs=1e-5))]
    if way == "resume":
        recipes.resume(run)
    else:
        begun = {"data_dir": "data", "model.widths": [12, 12], "epochs": 3, "batch_size": 4, "optim.lr": 0.03}
        assert recipes.train("folder", begun) == run
    assert float(history(run)[2]["validation_loss"]) == pytest.approx(0.4167966, abs=1e-3)
    assert_holds(recipes.load(run), rhythms_and_gains(stored["best_weights"]))


@pytest.mark.parametrize(
    ("devices", "by_srun", "starts_its_own"), [(1, True, True), (4, False, True), (4, True, False)]
)
def test_slurms_tasks_are_ranks_only_if_srun_started_one_for_each(monkeypatch, devices, by_srun, starts_its_own):
    job = {"NTASKS": 4, "NTASKS_PER_NODE": 4, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in (job | {"STEP_NUM_TASKS": 4} if by_srun else job).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    fabric = build_fabric(resolve("store-recall", {"devices": devices}))
    cluster = getattr(fabric.strategy, "cluster_environment", None)
    assert (fabric.world_size, not (cluster and cluster.creates_processes_externally)) == (devices, starts_its_own)


def test_two_nodes_under_torchrun_train_as_one_does(cli, settings):
    """Batches of seven are shared unequally."""
    words = ["train", "folder", "--data", "data", "--epochs", "2", "model.widths=[6,6]", "model.dropout=0"]
    words += ["batch_size=7", "optim.optimizer=sgd", "rhythm.duty=0.5", "engine=reference", "--device", "cpu"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launch += ["--local-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "snn_rhythm_recipes", *words, "nodes=2", "--out", "two"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    nodes = [subprocess.Popen([*launch, f"--node-rank={rank}", *command], env=environment) for rank in range(2)]
    try:
        assert [node.wait(400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    cli(*words, "--out", "one")
    torch.testing.assert_close(last_weights("two"), last_weights("one"))
    assert result("two")["epochs"] == 2
