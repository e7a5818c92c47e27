"""The `folder` task's files: finding, splitting and encoding them, and predicting."""

import csv
import io
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
import synthetic
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from runs import result

import snn_rhythm as sr
import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.data import events
from snn_rhythm_recipes.data.splits import loader
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data import layout
from snn_rhythm_recipes.own_data.holdout import divide
from snn_rhythm_recipes.own_data.samples import Inventory, Sample
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.task import task_class
from snn_rhythm_recipes.training.evaluation import open_task

SMALL = {"model.widths": [16, 16], "batch_size": 8, "epochs": 8, "optim.lr": 0.03}


def opened(place, **settings):
    return open_task(resolve("folder", {"data_dir": place, **settings}))


def listed(place):
    """For each split, its files' last two names and their labels."""
    splits = opened(place)[1]
    return {
        name: sorted(("/".join(each.source.parts[-2:]), each.label) for each in split.samples)
        for name, split in splits.items()
    }


def table(header="file,label,split,speaker"):
    splits = ["train"] * 6 + ["validation"] * 2 + ["test"] * 2
    rows = [f"{name}/{take}.npy,{name},{split},s{take // 2}" for name in "ab" for take, split in enumerate(splits)]
    return "\n".join([header, *rows]) + "\n"


@pytest.fixture
def arrays():
    return synthetic.arrays(Path("data"))


def test_audio_is_learned_and_a_moved_run_predicts_without_its_data(cli, dataset):
    printed = cli("train", "folder", "--data", dataset("folder"), "--out", "run")
    for told in ("3 (no, stop, yes)", "18 train, 3 validation, 3 test", "log-mel", "ffsnn", "mean_duty"):
        assert told in printed
    shutil.rmtree("data")
    shutil.rmtree("cache")
    Path("run").rename("moved")
    clips = {"yes": (305, 0.3, 44_100), "no": (610, 0.2, 16_000), "stop": (1205, 0.12, 22_050)}
    files = [
        synthetic.write_audio(Path(f"{n}.flac"), synthetic.tone(*clip), clip[2], subtype="PCM_16")
        for n, clip in clips.items()
    ]
    header, *rows = csv.reader(io.StringIO(cli("predict", "moved", *files)))
    assert header == ["file", "label", "probability"]
    assert [row[:2] for row in rows] == [[f"{name}.flac", name] for name in clips]
    model = recipes.load("moved")
    probabilities = model(torch.from_numpy(model.encode(files[0]))[:, None])[0].softmax(dim=0)
    assert float(rows[0][2]) == pytest.approx(probabilities[model.labels.index("yes")].item(), abs=1e-4)


def test_events_are_learned_by_convolutions():
    for label in range(2):
        for take in range(12):
            synthetic.write_events(Path(f"data/{label}/{take}.bin"), synthetic.moving_dot(label, take))
    run = recipes.train("folder", SMALL | {"data_dir": "data"})
    assert any(isinstance(part, torch.nn.Conv2d) for part in recipes.load(run).modules())
    files = [synthetic.write_events(Path(f"{label}.aedat"), synthetic.moving_dot(label, 99)) for label in range(2)]
    assert [each.label for each in recipes.predict(run, files)] == ["0", "1"]
    with pytest.raises(RecipeError, match="larger sensor than 20 × 20"):
        recipes.predict(run, synthetic.write_events(Path("large.npy"), synthetic.moving_dot(1, 0, side=60)))


@pytest.mark.parametrize("ending", ["bin", "aedat", "npy", "fields"])
def test_every_format_of_events_gives_the_same_frames(ending):
    for label in range(2):
        for take in range(3):
            dot, path = synthetic.moving_dot(label, take), Path(f"data/{label}/{take}.{ending}")
            synthetic.write_events(path.with_suffix(".npy") if ending == "fields" else path, dot)
            if ending == "fields":
                np.save(path.with_suffix(".npy"), dot)
    frames = opened("data", **{"data.step_ms": 2})[0].encode(max(Path("data/1").iterdir()))
    counts = np.zeros_like(frames)
    np.add.at(counts, ((dot["t"] - dot["t"][0]) // 2000, dot["p"].astype(int), dot["y"], dot["x"]), 1)
    assert frames.shape[1:] == (2, 20, 20)
    np.testing.assert_allclose(frames, np.log1p(counts))


def test_bin_files_are_read_as_tonic_reads_them(shared):
    tonic = pytest.importorskip("tonic")
    with tarfile.open(shared / "data/nmnist/nmnist_subset.tar.xz") as archive:
        content = archive.extractfile(next(member for member in archive if member.name.endswith(".bin"))).read()
    Path("a.bin").write_bytes(content[:500] + bytes([0, 240, 0, 0, 0]) + content[500:])  # With an overflow of time.
    theirs = tonic.io.read_mnist_file("a.bin", tonic.datasets.NMNIST.dtype)
    assert np.array_equal(events.read_bin(Path("a.bin")), [theirs[name] for name in "tpyx"])


def test_four_features_are_not_taken_for_events_and_spikes_are_left_unscaled():
    rng = np.random.default_rng(0)
    for index in range(8):
        Path(f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"data/{index % 2}/{index}.npy", spikes := rng.random((20, 4)) < 0.2)
    assert np.array_equal(opened("data")[0].encode(Path("data/1/7.npy")), spikes)


def test_arrays_are_standardised_by_the_training_set_alone(arrays):
    for path in arrays.rglob("*.npy"):
        np.save(path, np.load(path) * [1e-3, 1, 0] + [0, 1e4, 5])
    task, splits = opened("data")
    steps = np.concatenate([task.encode(sample.source) for sample in splits["train"].samples])
    np.testing.assert_allclose([steps.mean(axis=0), steps.std(axis=0)], [[0, 0, 0], [1, 1, 0]], atol=2e-3)


@pytest.mark.parametrize("pooling", ["mean", "last", "softmax-sum"])
def test_padding_never_reaches_a_loss_or_a_gradient(arrays, pooling):
    task, splits = opened("data", **{"model.pooling": pooling, "model.dropout": 0, "model.widths": [16, 16]})
    model, (x, labels, lengths) = task.build_model(), next(iter(loader(splits["train"], task.config)))
    assert len(set(lengths.tolist())) > 3
    alone = [(x[:n, i : i + 1], labels[i : i + 1], lengths[i : i + 1]) for i, n in enumerate(lengths)]
    littered = torch.where(torch.arange(len(x))[:, None, None] < lengths[:, None], x, 9)
    losses = task.loss(model, (littered, labels, lengths)), sum(task.loss(model, each) for each in alone) / len(alone)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses))


def test_padding_never_reaches_a_batch_norm(arrays):
    task, splits = opened("data", **{"model.batch_norm": True, "model.dropout": 0, "model.widths": [16, 16]})
    model, (x, _, lengths) = task.build_model(), next(iter(loader(splits["train"], task.config)))
    torch.testing.assert_close(model(torch.cat([x, 9 + x]), lengths), model(x, lengths))


@pytest.mark.parametrize("family", [name for name in task_class("folder").families if name != "module"])
def test_every_family_builds_and_its_control_differs_only_in_the_gate(arrays, family):
    models = []
    for control in (False, True):
        task = opened("data", control=control, engine="reference", **{"model.family": family, "rhythm.duty": 0.5})[0]
        torch.manual_seed(0)
        models.append(task.build_model())
    duties = [{part.mean_duty for part in model.modules() if isinstance(part, sr.Rhythm)} for model in models]
    assert min(duties[0]) < 0.6
    assert duties[1] == {1}
    torch.testing.assert_close(*(sr.ungate(model).state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize(
    "names", [("train", "validation", "test"), ("TRAIN", "Val", "Testing"), ("training_set", "dev", "Test")]
)
def test_split_folders_stand_whatever_their_names_and_the_litter(arrays, names):
    Path("data/list.csv").write_text(table())
    expected = listed("data")
    for name, files in zip(names, expected.values(), strict=True):
        for file, _ in files:
            target = Path("outer/archive", name, file.upper() if name == "Test" else file)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(arrays / file, target)
            for litter in (f"._{target.name}", "Thumbs.db", "notes.txt"):
                target.with_name(litter).write_text("litter")
    Path("outer/archive/predictions.csv").write_text("file,label,probability\nx.npy,a,0.5\n")
    Path("outer/archive/empty").mkdir()
    assert {
        name: [(file.lower(), label) for file, label in files] for name, files in listed("outer").items()
    } == expected


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: "My recordings, spring\n,,,\n\n" + text.replace("\n", "\n,,,\n"),
        lambda text: "sep=;\n" + text.replace(",", " ; ").replace("/", "\\"),
        lambda text: text.replace(",", "\t").replace("\n", "\t\t\r"),
        lambda text: "".join(
            ",".join(f'"{cell}"' for cell in ["x", *line.split(",")[::-1]]) + "\n" for line in text.split()
        ),
        lambda text: (
            text.replace("file,label,split,speaker", "File Name,CLASS,Split,Group")
            .replace("train", "Train")
            .replace(".npy", ".NPY")
        ),
        lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]).replace("a/", "./a/") + "\n" + text,
    ],
    ids=["excel", "title", "windows", "tabs", "quoted", "case", "twice"],
)
def test_a_manifest_as_spreadsheets_save_it_reads_the_same(arrays, saved):
    Path("data/list.csv").write_text(table())
    expected = listed("data/list.csv")
    assert expected["test"] == [("a/8.npy", "a"), ("a/9.npy", "a"), ("b/8.npy", "b"), ("b/9.npy", "b")]
    Path("data/list.csv").write_bytes(saved(table()).encode())
    assert listed("data") == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a/3.npy", "a/33.npy", "line 5, names a/33.npy, which is not in"),
        ("a/3.npy,a", "a/3.npy,", "line 5, has no label"),
        ("a/3.npy,a,train", "a/3.npy,a,trian", "has the split 'trian'"),
        ("a/3.npy,a,", "a/3.npy,a,b,", "more cells than the header"),
        ("a/9.npy,a,test,s4", "a/9.npy,a,test,S0", "the group 's0' is in both the train set"),
        ("a/9.npy", "a/0.npy", "listed twice, with both the split train and the split test"),
        ("a/9.npy,a", "a/9.npy,c", "the class 'c' has no training sample"),
        ("file,", "clip,", "no header with the columns file and label"),
        ("split,", "Label,", "two columns named 'label'"),
        (",a,", ",ä,", "not UTF-8"),
    ],
)
def test_a_fault_in_a_manifest_is_named(arrays, old, new, message):
    Path("data/list.csv").write_text(table().replace(old, new), encoding="cp1252")
    with pytest.raises(RecipeError, match=message):
        opened("data/list.csv")


def test_tables_for_each_split_may_list_bare_names():
    for split, takes in (("Train", range(4)), ("test", [4])):
        names = {f"{name}{take}.npy": name for name in "ab" for take in takes}
        Path("data/clips").mkdir(parents=True, exist_ok=True)
        for file in names:
            np.save(f"data/clips/{file}", synthetic.pulses(0, int(file[:2], 16)))
        Path(f"data/{split}.csv").write_text(
            "path,class\n" + "".join(f"{file},{name}\n" for file, name in names.items())
        )
    assert listed("data")["test"] == [("clips/a4.npy", "a"), ("clips/b4.npy", "b")]


def test_a_network_without_any_rhythm_is_pointed_out(cli, arrays, recwarn):
    for path in arrays.rglob("*.npy"):
        np.save(path, np.load(path)[:3])
    words = ["train", "folder", "--data", arrays, "--epochs", 1, "model.widths=[6]", "engine=reference"]
    assert "no layer has a rhythm" in cli(*words)
    assert "no layer has a rhythm" not in cli(*words, "rhythm.duty=0.5")
    assert not [each for each in recwarn if "always on" in str(each.message)]


def test_a_class_may_be_called_train(arrays):
    Path("data/a").rename("data/train")
    assert opened("data")[0].labels == ["b", "train"]


def test_labels_in_another_case_are_one_class_unless_told_otherwise(arrays):
    Path("data/list.csv").write_text(table().replace("0.npy,a", "0.npy,A"))
    assert opened("data")[0].labels == ["a", "b"]
    assert opened("data", **{"data.match_case": True})[0].labels == ["A", "a", "b"]


def test_a_copy_of_a_training_file_in_the_test_set_is_refused(arrays):
    Path("data/list.csv").write_text(table())
    shutil.copy("data/a/0.npy", "data/a/9.npy")
    with pytest.raises(RecipeError, match=r"same recording is in both the train set \(.*0\.npy\) and the test set"):
        opened("data")
    assert len(opened("data", **{"data.allow_copies": True})[1]["test"]) == 4


def test_a_class_of_one_repeated_file_is_pointed_out(cli, arrays):
    for take in range(1, 10):
        shutil.copy("data/a/0.npy", f"data/a/{take}.npy")
    assert "all files of the class 'a' are the same" in cli("train", "folder", "--data", "data", "--epochs", 1)


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(0, 12) | st.none(), st.integers(0, 40)), min_size=6, max_size=60
    )
)
def test_no_group_and_no_copy_is_ever_split(rows):
    samples = [
        Sample(Path(str(i)), label, None, group and str(group), f"{label}{content}")
        for i, (label, group, content) in enumerate(rows)
    ]
    assume(all(len({each.digest for each in samples if each.label == label}) != 1 for label in "abc"))
    try:
        parts = divide(Inventory(samples), 0.15, 0.15)
    except RecipeError as error:
        assert "too little" in str(error)
        return
    assert sorted(id(each) for part in parts.values() for each in part) == sorted(map(id, samples))
    assert {each.label for each in parts["train"]} == {each.label for each in samples}
    for tie in ("group", "digest"):
        ties = [{getattr(each, tie) for each in part} - {None, 0} for part in parts.values()]
        assert sum(map(len, ties)) == len(set.union(*ties))


def test_each_class_gives_its_share():
    samples = [Sample(Path(f"{i}"), "ab"[i < 40], digest=str(i)) for i in range(240)]
    parts = divide(Inventory(samples), 0.1, 0.25)
    assert [[sum(each.label == c for each in part) for c in "ab"] for part in parts.values()] == [
        [130, 26],
        [20, 4],
        [50, 10],
    ]


def test_speech_commands_names_keep_a_speaker_together():
    for index in range(40):
        path = Path(f"data/{'ab'[index % 2]}/s{index // 4}_nohash_{index}.npy")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, synthetic.pulses(0, index))
    speakers = [{file[2:4] for file, _ in files} for files in listed("data").values()]
    assert sum(map(len, speakers)) == len(set.union(*speakers)) == 10


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: np.save(path, np.full((5, 3), np.nan)), "NaN"),
        (lambda path: np.save(path, np.zeros((3, 5))), "time first"),
        (lambda path: np.save(path, np.zeros((0, 3))), "real numbers"),
        (lambda path: np.save(path, np.array([Path()])), "pickle"),
        (lambda path: np.save(path, np.zeros((6001, 3))), "data.max_steps"),
        (lambda path: synthetic.write_audio(path.with_suffix(".wav"), synthetic.hiss(1)), "different kinds"),
    ],
    ids=range(7),
)
def test_a_bad_file_in_any_split_is_named_before_training(cli, arrays, damage, cause):
    name = listed("data")["test"][-1][0]
    damage(arrays / name)
    with pytest.raises(SystemExit, match=cause) as refusal:
        cli("train", "folder", "--data", "data")
    assert name.removesuffix("npy") in str(refusal.value)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "content", [bytes(range(255)) * 4 + b"!", np.random.default_rng(0).bytes(5000), b""], ids=range(3)
)
def test_a_bin_file_of_other_bytes_is_named(content):
    for label in range(2):
        for take in range(2):
            synthetic.write_events(Path(f"data/{label}/{take}.bin"), synthetic.moving_dot(label, take))
    Path("data/1/bad.bin").write_bytes(content)
    with pytest.raises(RecipeError, match=r"bad\.bin"):
        opened("data")


def test_what_is_too_large_is_refused_unread(dataset, monkeypatch):
    synthetic.write_audio(dataset("folder") / "no/long.wav", np.zeros(61 * 8000), 8000)
    with pytest.raises(RecipeError, match=r"long\.wav makes 6101 steps"):
        opened("data")
    monkeypatch.setattr(layout, "LARGEST_RECORDING", 100_000)
    with pytest.raises(RecipeError, match=r"long\.wav is larger than"):
        opened("data")


def test_a_file_is_decoded_once_and_a_changed_one_again(dataset, monkeypatch):
    opened(dataset("folder"))
    synthetic.write_audio(Path("data/no/take0.wav"), synthetic.hiss(0.2))
    decoded, begin = set(), soundfile.SoundFile.__init__
    monkeypatch.setattr(soundfile.SoundFile, "__init__", lambda file, path: decoded.add(path) or begin(file, path))
    task, splits = opened("data")
    assert sum(len(batch[1]) for split in splits.values() for batch in loader(split, task.config, 0)) == 24
    assert decoded == {Path("data/no/take0.wav").resolve()}


def test_memory_does_not_hold_the_samples():
    rng, peaks = np.random.default_rng(0), []
    for count in (20, 200):
        for index in range(count):
            Path(f"{count}/{index % 2}").mkdir(parents=True, exist_ok=True)
            np.save(f"{count}/{index % 2}/{index}.npy", rng.random((500, 100), np.float32))
        tracemalloc.start()
        task, splits = opened(str(count), batch_size=4)
        assert all(len(batch[1]) for batch in loader(splits["train"], task.config, 0))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.05 * 180 * 500 * 100 * 4


def test_predictions_stay_text_and_a_bad_file_costs_only_its_row(cli, arrays, capsys):
    Path("data/a").rename("data/=1+1")
    Path("data/b").rename('data/b, or "c"')
    run = recipes.train("folder", SMALL | {"data_dir": "data"})
    assert result(run)["validation"] == 1
    np.save("@home.npy", synthetic.pulses(0, 99))
    np.save("other.npy", synthetic.pulses(1, 99))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1 of 3 files"):
        cli("predict", run, "@home.npy", "absent.npy", "other.npy")
    printed = capsys.readouterr()
    assert [row[:2] for row in csv.reader(io.StringIO(printed.out))][1:] == [
        ["'@home.npy", "'=1+1"],
        ["other.npy", 'b, or "c"'],
    ]
    assert "absent.npy: No such file" in printed.err


@pytest.mark.parametrize(("task", "file"), [("gsc", "no/s1_nohash_0.wav"), ("voxceleb1", "wav/id2/video/5.wav")])
def test_the_papers_audio_tasks_predict_as_they_test(task, file, dataset):
    settings = {"data_dir": dataset(task), "model.widths": [6], "epochs": 1, "engine": "reference"}
    recipe, splits = open_task(resolve(task, settings))
    run, x = (
        recipes.train(task, settings),
        splits["test"].batch([1 if task == "gsc" else 2], np.random.default_rng(0))[0],
    )
    probability, label = recipes.load(run)(x)[0].softmax(dim=0).max(dim=0)
    (found,) = recipes.predict(run, Path("data", file))
    assert (found.label, found.probability) == (
        (recipe.labels or recipe.classes)[label],
        pytest.approx(probability.item()),
    )


def test_a_task_without_single_files_says_so(cli, ecg):
    cli(*ecg, "--epochs", 1, "--out", "run")
    with pytest.raises(SystemExit, match="ecg does not label single files"):
        cli("predict", "run", "data/QTDB_test.mat")


def test_a_run_on_own_data_can_be_reported_and_tuned(cli, arrays):
    words = ["folder", "--data", "data", "--epochs", 1, "model.widths=[16,16]"]
    cli("train", *words, "--out", "run")
    cli("report", "run")
    assert Path("run/report.html").exists()
    assert "trial 0" in cli("tune", *words, "--trials", 1)
