"""The user's own modules, datasets and tasks."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import snntorch as snn
import synthetic
import torch
from runs import assert_same_run, result, stop_in_epoch
from torch import nn

import snn_rhythm as sr
import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.data.splits import loader
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.task import TASKS, Supplied
from snn_rhythm_recipes.training.evaluation import open_task

pytestmark = pytest.mark.filterwarnings("ignore:every layer was left always on")

QUICK = {"batch_size": 8, "epochs": 6, "optim.lr": 0.05}
MODEL = """
from pathlib import Path

import snntorch as snn
import torch
from torch import nn

Path("executed").touch()


class Net(nn.Module):
    def __init__(self, inputs, classes, width=8):
        super().__init__()
        self.first, self.lif, self.last = nn.Linear(inputs, width), snn.Leaky(0.8), nn.Linear(width, classes)

    def forward(self, x):
        mem, outputs = self.lif.reset_mem(), []
        for step in x:
            spk, mem = self.lif(self.first(step), mem)
            outputs.append(self.last(spk))
        return torch.stack(outputs)


class Wide(Net):
    def __init__(self):
        super().__init__(3, 10)


class Narrow(Net):
    def __init__(self):
        super().__init__(5, 2)


class Plain(nn.Linear):
    pass


class Needy(Net):
    def __init__(self, width):
        super().__init__(3, 2, width)
"""


class Net(nn.Module):
    """[B, T, 3] or [T, B, 3] to what `style` says."""

    def __init__(self, style="steps", batch_first=False):
        super().__init__()
        self.style, self.time = style, int(batch_first)
        self.first, self.lif, self.last = nn.Linear(3, 8), snn.Leaky(0.8, 0.3, init_hidden=True), nn.Linear(8, 2)

    def forward(self, x):
        x = x - x.mean(self.time, keepdim=True) / 2 if self.style == "looks ahead" else x
        y = torch.stack([self.last(self.lif(self.first(step))) for step in x.unbind(self.time)], self.time)
        return y.mean(self.time) if self.style == "logits" else (y, x)


class WithLengths(Net):
    def forward(self, x, lengths):
        return super().forward(x)[0][lengths - 1, torch.arange(len(lengths))]


@pytest.fixture
def words():
    Path("mine.py").write_text(MODEL)
    return [
        "train",
        "folder",
        "--data",
        synthetic.arrays(Path("data")),
        *(f"{key}={value}" for key, value in QUICK.items()),
    ]


def pairs(count, first=0):
    return [(torch.from_numpy(synthetic.pulses(index % 2, index)), index % 2) for index in range(first, first + count)]


def test_a_module_is_gated_compiled_and_reopened_only_when_named(cli, words, monkeypatch):
    compiled, compile_model = [], sr.compile
    monkeypatch.setattr(
        sr, "compile", lambda model, **options: compiled.append(model) or compile_model(model, **options)
    )
    cli(
        *words,
        "--model",
        "mine.py:Net",
        "model.arguments.width=12",
        "rhythm.duty=0.5",
        "rhythm.period=4",
        "--out",
        "run",
    )
    assert compiled[0].lif.rhythm.mean_duty == 0.5
    assert (result("run")["test"], result("run")["parameters"]) == (1, 4 * 12 + 13 * 2)
    np.save("new.npy", synthetic.pulses(1, 99))
    Path("run").rename("moved")
    for path in ("executed", "mine.py"):
        Path(path).unlink()
    for command in (
        ["predict", "moved", "new.npy"],
        ["evaluate", "moved"],
        ["resume", "moved", "--epochs", 7],
        ["train", "folder", "--config", "moved/config.yaml"],
    ):
        with pytest.raises(SystemExit, match=r"--model FILE\.py:Net"):
            cli(*command)
    assert not Path("executed").exists()
    assert "new.npy,b," in cli("predict", "moved", "new.npy", "--model", "moved/model.py:Net")
    assert copy.deepcopy(recipes.load("moved", code="moved/model.py:Net")).module.lif.rhythm.mean_duty == 0.5


def test_a_module_resumes_unless_its_code_has_changed(cli, words, monkeypatch):
    command = [*words, "--model", "mine.py:Net", "--out"]
    cli(*command, "whole")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        stop_in_epoch(patch, 2)
        cli(*command, "broken")
    Path("mine.py").write_text(MODEL.replace("outputs.append(", "outputs.append(2 * "))
    with pytest.raises(SystemExit, match="differs from the code"):
        cli(*command, "broken")
    cli("resume", "broken", "--model", "broken/model.py:Net")
    assert_same_run("whole", "broken", code="whole/model.py:Net")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["mine.py:Nett"], "did you mean 'Net'"),
        (["absent.py:Net"], "there is no file absent.py"),
        (["mine.py"], "takes FILE.py:CLASS"),
        (["mine.py:Wide"], r"must give \[batch, 2 classes\]"),
        (["mine.py:Narrow"], r"failed on an input of \[steps, batch, \.\.\.\].*mine\.py, line 19"),
        (["mine.py:Needy"], r"model\.arguments\.width"),
        (["mine.py:Plain"], "no known neuron"),
        (["mine.py:Net", "model.widths=[4]"], r"model\.widths would have no effect"),
        (["mine.py:Net", "model.arguments.depth=4"], "unexpected keyword argument 'depth'"),
    ],
)
def test_a_module_that_does_not_fit_is_told_why(cli, words, extra, message):
    with pytest.raises(SystemExit, match=message):
        cli(*words, "--model", *extra)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("module", "batch_first", "is_padded"),
    [
        (lambda: Net("steps"), False, True),
        (lambda: Net("steps", True), True, True),
        (lambda: Net("logits"), False, False),
        (lambda: Net("looks ahead", True), True, False),
        (WithLengths, False, False),
    ],
    ids=["steps", "batch first", "logits", "looks ahead", "lengths"],
)
def test_padding_never_reaches_a_modules_result(module, batch_first, is_padded):
    config = resolve("folder", {"model.family": "module", "model.batch_first": batch_first, "engine": "reference"})
    task, splits = open_task(config, supplied=Supplied(module, datasets=pairs(20)))
    model, (x, _, lengths) = task.build_model(), next(iter(loader(splits["train"], config)))
    alone = torch.cat([model(x[:length, index : index + 1]) for index, length in enumerate(lengths)])
    littered = torch.where(torch.arange(len(x))[:, None, None] < lengths[:, None], x, 9)
    torch.testing.assert_close(model(littered, lengths), alone)
    assert alone.std(dim=0).min() > 0
    assert model.is_causal == is_padded


def test_datasets_train_a_copy_of_a_module_and_resume():
    data, module = {"train": pairs(24), "test": pairs(8, 100)}, Net()
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    run = recipes.train(data, QUICK, model=module)
    torch.testing.assert_close(module.state_dict(), before)
    assert result(run)["samples"] == {"train": 20, "validation": 4, "test": 8}
    assert recipes.evaluate(run, data=data, code=Net)["test"] == result(run)["test"] == 1
    with pytest.raises(RecipeError, match="the data differs"):
        recipes.resume(run, epochs=7, data=data | {"train": pairs(26)}, code=Net)
    assert result(recipes.resume(run, epochs=7, data=data, code=Net))["epochs"] == 7


def test_a_datasets_own_transform_runs_in_every_epoch_and_follows_the_seed():
    class Noisy(torch.utils.data.Dataset):
        classes, draws = ("left", "right"), []

        def __len__(self):
            return 12

        def __getitem__(self, index):
            self.draws.append(np.random.rand() if index == 0 else None)
            return synthetic.pulses(index % 2, index) + np.random.rand(), np.int32(index % 2)

    runs = [recipes.train({"train": Noisy(), "val": pairs(4)}, QUICK | {"model.widths": [16]}) for _ in range(2)]
    assert recipes.load(runs[0]).labels == ["left", "right"]
    assert len(set(Noisy.draws)) > QUICK["epochs"]
    assert_same_run(*runs)


@pytest.mark.parametrize("as_frames", [False, True])
def test_a_tonic_dataset_is_taken_as_events_or_as_frames(as_frames):
    tonic = pytest.importorskip("tonic")

    class Dots(tonic.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            events = synthetic.moving_dot(index % 2, index)
            return self.transform(events) if self.transform else events, index % 2

    to_frames = tonic.transforms.ToFrame((20, 20, 2), time_window=2000) if as_frames else None
    task, splits = open_task(
        resolve("folder", {"engine": "reference"}), supplied=Supplied(datasets=Dots(".", to_frames))
    )
    x, _, lengths = next(iter(loader(splits["train"], task.config)))
    assert x.shape[2:] == (2, 20, 20)
    assert task.build_model()(x, lengths).shape == (len(lengths), 2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([np.zeros((5, 2))] * 4, "item 0 of the train dataset must be a pair"),
        ([(np.zeros((5, 2)), np.zeros(2 + n)) for n in range(2)], "targets of different shapes"),
        ([(np.zeros((1, 28, 28)), index % 2) for index in range(8)], "first axis must be time"),
        (iter([]), "a Dataset with a length"),
        ({"holdout": []}, "named train, validation and test"),
    ],
    ids=range(5),
)
def test_a_dataset_that_does_not_fit_is_told_why(data, message):
    with pytest.raises(RecipeError, match=message):
        recipes.train(data)


def test_a_run_of_ones_own_task_reopens_when_its_code_is_named(cli, dataset):
    source = Path(recipes.__file__).parent / "tasks"
    shutil.copy(source / "ecg.yaml", "beats.yaml")
    Path("beats.py").write_text((source / "ecg.py").read_text() + "\nPath('executed').touch()\n")
    code = ["--code", "beats.py:Ecg"]
    cli("train", "beats", *code, "--data", dataset("ecg"), "model.widths=[6]", "--epochs", 1, "--out", "run")
    Path("executed").unlink()
    for name in ("beats.py", "beats.yaml"):
        shutil.copy(name, "run")
    TASKS.registered.clear()
    with pytest.raises(SystemExit, match="--code"):
        cli("evaluate", "run")
    assert not Path("executed").exists()
    cli("resume", "run", "--epochs", 2, *code)
    TASKS.registered.clear()
    assert recipes.evaluate("run", code="run/beats.py:Ecg")["test"] == result("run")["test"]
