import sys

import platformdirs
import pytest
import synthetic
import torch

from snn_rhythm_recipes.__main__ import main
from snn_rhythm_recipes.models.families import FAMILIES
from snn_rhythm_recipes.task import TASKS


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(TASKS, "registered", {})
    monkeypatch.setattr(FAMILIES, "registered", dict(FAMILIES.registered))


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Unless a test takes the `device`. Only there does a run repeat bit for bit."""
    if "device" not in request.fixturenames:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and returns what it printed. A failure raises SystemExit with its message."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["snn-rhythm", *map(str, words)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run


@pytest.fixture
def ecg(dataset):
    """The words of a very small run."""
    return ["train", "ecg", "--data", dataset("ecg"), "model.widths=[6]", "batch_size=4", "limit_batches=2"]


@pytest.fixture
def dataset(tmp_path):
    def make(task):
        folder = tmp_path / "data"
        folder.mkdir(exist_ok=True)
        synthetic.MAKERS[task](folder)
        return folder

    return make
