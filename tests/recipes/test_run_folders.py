"""A run is never overwritten, shared, or carried on as another."""

import shutil
from pathlib import Path

import optuna
import pytest
from filelock import FileLock
from runs import assert_same_run, history, result, snapshot, stop_in_epoch
from scipy.io import loadmat, savemat

import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.data.splits import fingerprints
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.support.yaml_text import read_yaml
from snn_rhythm_recipes.training.evaluation import open_task
from snn_rhythm_recipes.training.loop import Training


@pytest.fixture
def unfinished(cli, ecg, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 1)
        cli(*ecg, "--epochs", 2)
    return next(Path("runs").iterdir())


def change_a_spike(path):
    content = loadmat(path, variable_names=["x", "y"])
    content["x"][3, 7, 1] ^= 1
    savemat(path, {name: content[name] for name in "xy"})


def test_nothing_is_overwritten(cli, ecg):
    for _ in range(2):
        cli(*ecg, "--epochs", 1)
    first, second = sorted(Path("runs").iterdir())
    before = snapshot(first)
    for words, message in [
        ([*ecg, "--epochs", 1, "--out", first], "finished run"),
        ([*ecg, "--epochs", 2, "--out", first], "differs in epochs"),
        ([*ecg, "--epochs", 1, "optim.lr=1", "--out", first], r"differs in optim\.lr"),
        ([*ecg, "--out", "data"], "not a run"),
        ([*ecg, "--seeds", 2, "--out", first], "holds a run"),
        (["tune", *ecg[1:], "--out", first], "holds a run"),
        (["tune", *ecg[1:], "--out", first / "search"], "holds a run"),
        (["tune", *ecg[1:], "--out", "data"], "not a search"),
        (["resume", first], "finished run"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli(*words)
    assert snapshot(first) == before
    (second / "result.json").unlink()
    with FileLock(second / ".lock"), pytest.raises(SystemExit, match="another process"):
        cli("resume", second)
    cli("resume", second)
    assert_same_run(first, second)


@pytest.mark.parametrize("moment", ["__init__", "run"])
@pytest.mark.parametrize("seed", [0, 1])
def test_runs_that_start_together_get_a_folder_each(dataset, monkeypatch, moment, seed):
    """A second run starts and ends while the first builds its network, or trains."""
    settings = {"data_dir": dataset("ecg"), "model.widths": [6], "epochs": 1, "limit_batches": 1}
    method, runs = getattr(Training, moment), []

    def overtaken(*arguments):
        monkeypatch.setattr(Training, moment, method)
        runs.append(recipes.train("ecg", settings | {"seed": seed}))
        return method(*arguments)

    monkeypatch.setattr(Training, moment, overtaken)
    runs.append(recipes.train("ecg", settings))
    assert runs[0] != runs[1]
    assert [result(run)["seed"] for run in runs] == [seed, 0]


def test_an_edited_config_is_noticed(cli, unfinished):
    config, before = unfinished / "config.yaml", snapshot(unfinished)
    config.write_bytes(before[config].replace(b"lr: 0.04", b"lr: 0.5"))
    for command in ("resume", "evaluate"):
        with pytest.raises(SystemExit, match=r"was edited .* optim\.lr was 0\.04 and is now 0\.5"):
            cli(command, unfinished)
    config.write_bytes(
        b"# Mine.\r\n" + before[config].replace(b"epochs: 2", b"epochs: 3").replace(b"device: auto", b"device: cpu")
    )
    assert "from 2 to 3 epochs" in cli("resume", unfinished)
    assert len(history(unfinished)) == 3


def test_other_data_is_noticed_and_moved_data_is_not(cli, ecg, unfinished, capsys):
    shutil.copytree("data", "moved")
    change_a_spike("data/QTDB_train.mat")
    before = snapshot(unfinished)
    for words in (["resume", unfinished], [*ecg, "--epochs", 2, "--out", unfinished]):
        with pytest.raises(SystemExit, match=r"the data differs .* in: (train|validation)\."):
            cli(*words)
    recipes.evaluate(unfinished)
    assert "warning: the data differs" in capsys.readouterr().err
    cli(*ecg, "--epochs", 2)
    assert snapshot(unfinished) == before
    cli("resume", unfinished, "--data", "moved")
    assert result(unfinished)["epochs"] == 2


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("gsc", "yes/s3_nohash_0.wav"),
        ("voxceleb1", "wav/id1/video/2.wav"),
        ("ndns", "training_set/clean/clean_fileid_1.wav"),
        ("folder", "no/take1.wav"),
    ],
)
def test_a_fingerprint_follows_the_contents_of_files(task, name, dataset):
    def taken(folder):
        return fingerprints(open_task(resolve(task, {"data_dir": folder}))[1])

    before, path = taken(dataset(task)), Path("data").rename("moved") / name
    assert taken("moved") == before
    path.write_bytes(path.read_bytes()[:-2] + b"\x01\x01")
    assert taken("moved") != before


def test_seeds_and_searches_notice_other_data(cli, ecg):
    commands = [[*ecg, "--epochs", 1, "--seeds", 2], ["tune", *ecg[1:], "--epochs", 1, "--trials", 1]]
    for words in commands:
        cli(*words)
    change_a_spike("data/QTDB_train.mat")
    for words in commands:
        with pytest.raises(SystemExit, match="the data"):
            cli(*words)


def test_more_epochs_extend_a_finished_run(cli, ecg):
    steady = [*ecg, "optim.schedule=step", "optim.every=1"]
    cli(*steady, "--epochs", 3, "--out", "whole")
    cli(*steady, "--epochs", 1, "--out", "extended")
    assert "from 1 to 3 epochs" in cli("resume", "extended", "--epochs", 3)
    assert_same_run("whole", "extended")
    assert result("extended")["epochs"] == read_yaml(Path("extended/config.yaml"))["epochs"] == 3
    with pytest.raises(SystemExit, match="cannot be cut to 2"):
        cli("resume", "extended", "--epochs", 2)

    cli(*ecg, "--epochs", 10, "--out", "cycle")
    cli("resume", "cycle", "--epochs", 12)
    assert len(history("cycle")) == 12
    cli(*ecg, "--epochs", 2, "stop_at=0", "--out", "stopped")
    with pytest.raises(SystemExit, match="has met its stop_at"):
        cli("resume", "stopped", "--epochs", 3)


def test_a_search_survives_a_full_disk_and_a_large_seed_and_needs_no_links(cli, ecg, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.delattr("os.symlink")
    command = ["tune", *ecg[1:], "--epochs", 1, f"seed={2**31 - 1}", "--out", "search", "--trials"]
    cli(*command, 1)
    journal, limits = Path("search/study.log"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (10, 5000):  # The journal is cut within a line, and then the checkpoint does not fit.
        with pytest.raises(SystemExit, match="File too large"):
            try:
                resource.setrlimit(resource.RLIMIT_FSIZE, (journal.stat().st_size + room, limits[1]))
                cli(*command, 2)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    cli(*command, 2)
    assert [result(trial)["epochs"] for trial in Path("search").glob("trial-*")] == [1, 1]


def test_a_search_of_format_1_carries_on(cli, dataset):
    """Its journal kept the settings of every family, under another name."""
    file = Path(__file__).parent / "format_1/config.yaml"
    settings = read_yaml(file) | {"test": False}
    for key in ("format", "data_dir", "device", "workers"):
        del settings[key]
    Path("search").mkdir()
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("search/study.log"))
    optuna.create_study(storage=storage, study_name="rhythm", directions=["maximize", "minimize"]).set_user_attr(
        "settings", settings
    )
    command = ["tune", "ecg", "--config", file, "--data", dataset("ecg"), "--out", "search", "--trials", 1]
    with pytest.raises(SystemExit, match="other settings: seed"):
        cli(*command, "seed=1")
    assert "trial 0" in cli(*command)


def test_a_search_refuses_the_settings_that_it_chooses(cli, ecg):
    with pytest.raises(SystemExit, match=r"rhythm\.duty would have no effect"):
        cli("tune", *ecg[1:], "rhythm.duty=0.5")
