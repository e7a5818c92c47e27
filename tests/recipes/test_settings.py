import itertools
import re
from pathlib import Path

import pytest
import torch

import snn_rhythm as sr
import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.settings.schemas import leaves
from snn_rhythm_recipes.support.yaml_text import parse_overrides
from snn_rhythm_recipes.task import task_class, task_names
from snn_rhythm_recipes.tasks.ecg import Ecg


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
        (["store-recall", "--download"], "needs no files"),
        (["ecg", "rhythm.period=10:50"], "rhythm.period: expected a number or [low, high], got '10:50'"),
        (["ecg", "epochs=1:30"], "epochs: Input should be a valid integer"),
        (["ecg", "epochs=true"], "epochs: it is no switch"),
        (["ecg", "epochs=3", "--epochs", "4"], "epochs is given twice"),
        (["ecg", "rhythm.rule=auto"], "ecg takes sample, ramp or pulse"),
        (["ecg", "--seed", str(2**31 - 1), "--seeds", "2"], "seed: Input should be less than"),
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
        ("optim: {lr: 1}\noptim: {every: 2}", 'given twice.*"optim"'),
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


def test_numbers_are_read_as_people_write_them():
    words = ["rhythm.duty=5e-2", "optim.lr=1E-3", "batch_size=010", "model.adaptive.tau_mem=[2e1,0]"]
    config = resolve("store-recall", parse_overrides(words))
    assert (config.rhythm.duty, config.optim.lr, config.batch_size) == ((0.05, 0.05), 0.001, 10)
    assert config.model.adaptive.tau_mem == (20, 0)


@pytest.mark.parametrize(
    "line",
    [
        "ecg optim.factor=0.5",
        "ecg optim.every=3",
        "shd --preset paper optim.factor=1 optim.every=3",
        "ecg model.outputs=3",
        "psmnist optim.time_constant_lr=2",
        "ecg preset=paper rhythm.duty=0.5",
        "ecg preset=paper rhythm.layer_periods={0:[1,4]} rhythm.period=5",
        "ecg rhythm.layer_periods.2=4",
        "ecg --model dh-srnn data.output=membrane",
        "store-recall model.adaptive.layer_tau_adapt.3=[5,1]",
        "store-recall model.adaptive.gains=[1,1,1,1]",
        "store-recall optim.label_smoothing=0.1",
        "store-recall data_dir=.",
        "dvs-gesture data.frames=count data.duration_ms=5",
        "dvs-gesture preset=paper data.convolutional=true model.recurrent=[0]",
        "dvs-gesture model.widths=[8,8]",
        "ndns model.widths=[8,8,8]",
        "ndns rhythm.reset_on_wake=true",
        "ndns data.mixtures=9",
        "folder data.step_ms=5",
    ],
)
def test_a_setting_that_would_do_nothing_here_is_refused(cli, dataset, line):
    task, *words = line.replace(":[", ":\t[").split(" ")
    data = ["--data", dataset(task)] * (task != "store-recall")
    with pytest.raises(SystemExit, match=re.escape(words[-1].partition("=")[0]) + " would have no effect"):
        cli("train", task, *data, *(word.replace("\t", " ") for word in words))
    assert not Path("runs").exists()


CHANGES = {
    "model.dropout": 0.3,
    "model.pooling": "softmax-sum",
    "model.recurrent": [1],
    "model.batch_norm": True,
    "model.surrogate.height": 0.7,
    "model.leaky.beta": 0.7,
    "model.leaky.layer_beta": {1: 0.4},
    "model.leaky.threshold": 0.7,
    "model.leaky.reset": "subtract",
    "model.adaptive.threshold": 0.7,
    "model.adaptive.tau_mem": [7, 0],
    "model.adaptive.tau_adapt": [7, 0],
    "model.adaptive.layer_tau_adapt": {1: [9, 0]},
    "model.adaptive.gains": [0.7],
    "model.dendritic.branches": 3,
    "model.dendritic.soma_logit": [1, 3],
    "rhythm.period": [3, 7],
    "rhythm.duty": 0.7,
    "rhythm.phase": 0.25,
    "rhythm.rounding": "round",
    "rhythm.spacing": "log",
    "rhythm.hidden_gain": 7,
    "rhythm.readout_gain": 7,
}


@pytest.mark.parametrize("task", sorted(set(task_names()) - {"folder", "smnist"}))
def test_every_setting_of_a_network_changes_it_or_is_refused(task):
    def built(settings):
        dense = {"data.convolutional": False} if task == "dvs-gesture" else {}  # Only that has two hidden layers.
        config = resolve(task, {"model.widths": [6, 6], "model.outputs": 3, **dense, **settings})
        torch.manual_seed(0)
        model = task_class(task)(config).build_model()
        plain = (int, float, str, tuple, sr.surrogates.Surrogate)
        traits = [
            {key: repr(value) for key, value in vars(part).items() if isinstance(value, plain)}
            for part in model.modules()
        ]
        return leaves(config.model_dump(mode="json")), (
            traits,
            [value.sum().item() for value in model.state_dict().values()],
        )

    for family, rule in zip(task_class(task).families, itertools.cycle(["sample", "ramp", "pulse"])):
        base = {"model.family": family, "rhythm.rule": rule, "rhythm.period": [20, 41]}
        base |= {"rhythm.layer_periods": None} if task in ("gsc", "shd") else {}  # Their presets' cover both layers.
        usual, network = built(base)
        for key, value in CHANGES.items():
            try:
                settings, changed = built(base | {key: value})
            except RecipeError as error:
                assert re.match(rf"{key}\S* would have no effect", str(error))
            else:
                assert settings == usual or changed != network, f"{key} is ignored by {family} and {rule}"


def test_a_runs_config_serves_as_a_config_file_and_edits_to_it_are_checked(cli, ecg):
    cli(*ecg, "--epochs", 1, "--out", "run")
    text = Path("run/config.yaml").read_text()
    assert resolve("ecg", {}, Path("run/config.yaml")).model.widths == [6]
    assert resolve("ecg", {"model.family": "ffsnn", "rhythm.rule": "pulse"}, Path("run/config.yaml")).model.widths == [
        6
    ]
    Path("mine.yaml").write_text(text.replace("factor: 0.75", "factor: 0.5"))
    with pytest.raises(RecipeError, match=r"optim\.factor would have no effect"):
        resolve("ecg", {}, Path("mine.yaml"))


def test_a_preset_says_what_it_extends(monkeypatch):
    full = "batch_size: 2, model: {widths: [3]}"
    Path("presets.yaml").write_text(
        f"first: {{epochs: 1, seed: 7, {full}}}\nsecond: {{epochs: 2}}\nthird: {{extends: second, batch_size: 9}}\n"
        f"alone: {{extends: null, epochs: 4, {full}}}\nloop: {{extends: loop}}\ntypo: {{model: {{widht: 3}}}}"
    )
    monkeypatch.setattr(Ecg, "presets_file", lambda _: Path("presets.yaml"))
    found = [resolve("ecg", {"preset": name}) for name in ("second", "third", "alone")]
    assert [(each.epochs, each.seed, each.batch_size) for each in found] == [(2, 7, 2), (2, 7, 9), (4, 0, 2)]
    for name, message in (("loop", "extends itself"), ("typo", "did you mean 'model.widths'")):
        with pytest.raises(RecipeError, match=message):
            resolve("ecg", {"preset": name})


def test_a_registered_family_has_its_own_settings(cli, ecg):
    class Slow(recipes.ModelConfig):
        beta: float = 0.9

        def neuron(self, index, inputs, size):
            return sr.neurons.PLIF(size, beta=self.beta, learn_beta=False)

    recipes.register_family("slow", Slow)
    cli(*ecg, "--model", "slow", "model.beta=0.25", "--epochs", 1, "--out", "run", "engine=reference")
    assert recipes.load("run")[1].beta_logit.sigmoid().tolist() == pytest.approx([0.25] * 6)
    with pytest.raises(SystemExit, match=r"model\.leaky\.beta would have no effect with the family slow"):
        cli(*ecg, "--model", "slow", "model.leaky.beta=0.5")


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


DATA_OF_FORMAT_1 = {
    "dvs-gesture": "steps frames duration_ms pool convolutional validation test",
    "ecg": "unlabelled output",
    "gsc": "compression shift_ms",
    "ndns": "seconds clean noise mixtures si_snr_weight dnsmos",
    "psmnist": "shifted",
    "ptb": "steps embedding dropout",
    "shd": "steps",
    "smnist": "shifted",
    "store-recall": "command_probability sequences",
    "voxceleb1": "",
}


@pytest.mark.parametrize(("task", "known"), DATA_OF_FORMAT_1.items())
def test_a_config_of_format_1_gets_none_of_the_later_data_settings(task, known):
    Path("config.yaml").write_text(f"format: 1\ntask: {task}\npreset: tuned\n")
    data = resolve(task, {}, Path("config.yaml")).data
    later = {key: value for key, value in data.items() if value and key not in known.split()}
    assert later == ({"pool": 1} if task == "shd" else {})


@pytest.mark.parametrize("task", ["shd", "gsc", "ecg"])
def test_a_config_of_format_2_gets_no_gain_and_no_spacing_from_todays_preset(task):
    Path("config.yaml").write_text(f"format: 2\ntask: {task}\npreset: tuned\nrhythm: {{rule: sample}}\n")
    config = resolve(task, {}, Path("config.yaml"))
    rhythm = config.rhythm
    assert (rhythm.spacing, rhythm.hidden_gain, rhythm.readout_gain, config.data.get("pool", 1)) == ("linear", 1, 1, 1)


def test_a_config_of_format_2_keeps_one_decay_for_all_layers():
    Path("config.yaml").write_text("format: 2\ntask: psmnist\npreset: best\nmodel: {leaky: {beta: 0.8}}\n")
    assert resolve("psmnist", {}, Path("config.yaml")).model.leaky.beta_of(0) == 0.8


def test_a_control_takes_the_presets_own_settings_for_it_and_the_users_over_those(monkeypatch):
    Path("presets.yaml").write_text(
        "tuned: {epochs: 1, batch_size: 2, model: {widths: [3]}, optim: {lr: 1}, as_control: {optim: {lr: 2}},\n"
        "        families: {srnn: {optim: {lr: 3}}, lsnn: {as_control: {optim: {lr: 4}}}}}"
    )
    monkeypatch.setattr(Ecg, "presets_file", lambda _: Path("presets.yaml"))
    given = [{"control": False}, {}, {"optim.lr": 5}, {"model.family": "srnn"}, {"model.family": "lsnn"}]
    assert [resolve("ecg", {"control": True} | each).optim.lr for each in given] == [1, 2, 5, 2, 4]


def test_gains_multiply_the_weights_between_hidden_layers_and_the_readouts():
    def network(hidden, readout):
        settings = {"rhythm.hidden_gain": hidden, "rhythm.readout_gain": readout, "engine": "reference"}
        torch.manual_seed(0)
        return task_class("shd")(resolve("shd", settings | {"model.widths": [16, 16]})).build_model().eval()

    plain, x = network(1, 1), 4 * torch.rand(30, 2, 140)
    linear = [layer for layer in plain.modules() if isinstance(layer, torch.nn.Linear)]
    before = plain(x)
    for layer, gain in zip(linear, (1, 4, 8), strict=True):
        layer.weight.data *= gain
    torch.testing.assert_close(network(4, 8)(x), plain(x))
    assert not torch.allclose(before, plain(x))


def test_a_stored_config_can_be_overridden_and_keeps_its_own_table_of_layers():
    Path("config.yaml").write_text("format: 1\ntask: shd\nrhythm: {layer_periods: {2: [3, 4]}}\n")
    config = resolve("shd", {"data.shift": 5}, Path("config.yaml"))
    assert (config.data["shift"], config.rhythm.layer_periods) == (5, {2: (3, 4)})
