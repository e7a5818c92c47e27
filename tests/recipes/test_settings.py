import re
from pathlib import Path

import pytest

from snn_rhythm_recipes.settings import resolve


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["psmnst"], "did you mean 'psmnist'"),
        (["ecg", "optim.lrr=1"], "did you mean 'optim.lr'"),
        (["ecg", "lr=1"], "did you mean 'optim.lr'"),
        (["ecg", "data.unlabeled=ignore"], "did you mean 'data.unlabelled'"),
        (["ecg", "--preset", "papr"], "did you mean 'paper'"),
        (["ecg", "--model", "gsn"], "family for ecg 'gsn'"),
        (["ecg", "--epochs", "0"], "epochs: Input should be greater than 0, got 0"),
        (["ecg", "optim.lr=.nan"], "optim.lr: Input should be a finite number"),
        (["ecg", "rhythm.duty=[0.5,2]"], "duty must lie in (0, 1], got (0.5, 2.0)"),
        (["ecg", "model=3"], "model: Input should be"),
        (["ecg", "epochs"], "key=value"),
        (["ecg", "--config", "absent.yaml"], "cannot read absent.yaml"),
        (["ecg"], "needs --data DIR"),
        (["psmnist", "--data", "."], "snn-rhythm train psmnist --data DIR --download"),
        (["ecg", "--data", ".", "--download"], "cannot be downloaded"),
    ],
)
def test_a_mistake_is_named_before_any_work(cli, words, message):
    with pytest.raises(SystemExit, match=re.escape(message)):
        cli("train", *words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_beat_the_file_which_beats_the_preset(encoding):
    Path("mine.yaml").write_bytes(
        "preset: paper\r\n\r\nepochs: 7\r\noptim:\r\n  lr: 1e-4\r\n  every: 3\r\n".encode(encoding)
    )
    config = resolve("psmnist", {"optim.every": 5, "model.family": "lsnn"}, Path("mine.yaml"))
    assert (config.epochs, config.optim.lr, config.optim.every, config.optim.factor) == (7, 1e-4, 5, 0.8)
    assert config.rhythm.rounding == "ceil"


def test_a_file_may_use_dotted_keys_and_a_number_is_a_constant_range():
    Path("mine.yaml").write_text("optim.lr: 0.5\nrhythm: {period: 12, duty: 0.25}\n")
    config = resolve("psmnist", {}, Path("mine.yaml"))
    assert (config.optim.lr, config.rhythm.period, config.rhythm.duty) == (0.5, (12, 12), (0.25, 0.25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {lr: 1}\noptim: {every: 2}", "'optim' is given twice"),
        ("epochs: !!python/name:os.getcwd", "not valid YAML"),
        ("- epochs", "key: value"),
        ("task: shd", "for the task 'shd'"),
        ("#" * (1 << 21), "larger than"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named(cli, text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        cli("train", "ecg", "--config", "mine.yaml")


def test_the_list_has_the_ten_tasks(cli):
    names = {line.split()[0] for line in cli("list").splitlines()[1:]}
    assert names >= {
        "smnist",
        "psmnist",
        "shd",
        "ecg",
        "gsc",
        "voxceleb1",
        "ptb",
        "dvs-gesture",
        "store-recall",
        "ndns",
    }
