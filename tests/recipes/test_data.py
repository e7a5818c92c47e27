import gzip
import json
import re
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import synthetic
import torch
from hypothesis import given
from hypothesis import strategies as st

import snn_rhythm_recipes as recipes
from snn_rhythm_recipes.data import events
from snn_rhythm_recipes.data.splits import Streamed, loader, warn_of_copies
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.training.evaluation import open_task


def contents(task, folder, **data):
    config = resolve(task, {"data_dir": None if task == "store-recall" else folder, "data": data, "batch_size": 64})
    return {name: list(loader(split, config)) for name, split in open_task(config)[1].items()}


OPTIONS = {"shd": {"steps": 20}, "dvs-gesture": {"steps": 20}, "ndns": {"seconds": 0.5}}


@pytest.mark.parametrize("task", sorted(synthetic.MAKERS.keys() - {"store-recall", "smnist", "folder"}))
def test_a_folder_as_people_keep_it_reads_the_same(task, dataset):
    folder = dataset(task)
    expected = contents(task, folder, **OPTIONS.get(task, {}))
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix in (".txt", ".csv"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
        if path.suffix == ".gz":
            path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
            path.unlink()
        else:
            path.rename(path.with_name(path.name.upper()))
        for litter in (f"._{path.name}", ".DS_Store", "Thumbs.db", "README.md"):
            (path.parent / litter).write_bytes(b"litter")
    Path("outer").mkdir()
    Path("outer/a/b").mkdir(parents=True)
    folder.rename("outer/a/b/unpacked")
    torch.testing.assert_close(contents(task, "outer", **OPTIONS.get(task, {})), expected)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("psmnist", "t10k-images-idx3-ubyte.gz"),
        ("shd", "shd_test.h5"),
        ("ecg", "QTDB_train.mat"),
        ("dvs-gesture", "user02_led.aedat"),
        ("gsc", "yes/s3_nohash_0.wav"),
        ("ndns", "test_set_1/clean/clean_fileid_1.wav"),
    ],
)
@pytest.mark.parametrize(
    "damage", [lambda content: content[: len(content) // 2 + 1], lambda _: b"<html>Not found</html>"]
)
def test_a_damaged_file_is_named(task, name, damage, dataset):
    path = dataset(task) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RecipeError, match=re.escape(str(path))):
        contents(task, "data", **OPTIONS.get(task, {}))


@given(st.lists(st.integers(0, 3000), max_size=30), st.integers(1, 9), st.booleans())
def test_binning_keeps_every_event(times, steps, by_count):
    t = np.array(times, dtype=np.int64)
    sample = events.Events(t, t % 2, t % 128, t % 127)
    frame = events.frames_by_count(t, steps) if by_count else events.frames_by_duration(t, steps, 1000)
    per_frame = events.pooled_frames(sample, frame, steps, 4, take_max=False).sum(axis=(1, 2, 3))
    assert (len(per_frame), per_frame.sum()) == (steps, len(times))
    assert (np.diff(frame[t.argsort(kind="stable")]) >= 0).all()
    assert not by_count or np.ptp(per_frame) <= 1


def test_binning_by_hand():
    sample = events.Events(*np.array([[700, 1, 5, 8], [710, 1, 5, 8], [720, 1, 6, 9]]).T)
    frame = events.frames_by_duration(sample.t, 10, 1000)
    for take_max, count in ((False, 3), (True, 2)):
        frames = events.pooled_frames(sample, frame, 10, 4, take_max)
        assert (np.argwhere(frames).tolist(), frames.max()) == ([[7, 1, 1, 2]], count)


def test_shd_keeps_silence_and_empty_samples(dataset):
    with h5py.File(dataset("shd") / "shd_test.h5", "r+") as file:
        for index, (times, units) in enumerate([([], []), ([0.75], [0])]):
            file["spikes/times"][index], file["spikes/units"][index] = np.float16(times), np.uint16(units)
    x = contents("shd", "data", steps=100, pool=1)["test"][0][0]
    assert x[:, :2].nonzero().tolist() == [[75, 1, 0]]


def test_shd_validates_on_other_speakers_and_varies_only_training_samples(dataset):
    with h5py.File(dataset("shd") / "shd_train.h5", "r+") as file:
        file["extra/speaker"][:] = file["labels"][:] = np.arange(40) % 10
        for index in range(40):
            file["spikes/times"][index], file["spikes/units"][index] = np.float16([0.5]), np.uint16([300])
    splits = open_task(resolve("shd", {"data_dir": "data", "data.pool": 1, "data.shift": 20, "data.stretch": 0.2}))[1]
    (train, speakers), (validation, others) = (
        splits[name].batch(np.arange(len(splits[name])), np.random.default_rng(0)) for name in ("train", "validation")
    )
    assert (len(speakers.unique()), len(others.unique()), len(torch.cat([speakers, others]).unique())) == (8, 2, 10)
    assert validation.sum(1).nonzero().tolist() == [[50, 300]]
    frames, units = train.sum(1).nonzero().T
    assert 40 <= frames.min() < 50 < frames.max() <= 60 and 280 <= units.min() < 300 < units.max() <= 320


def test_aedat_is_read_as_tonic_reads_it(dataset):
    tonic = pytest.importorskip("tonic")

    path = dataset("dvs-gesture") / "user01_led.aedat"
    version, start, *_ = tonic.io.read_aedat_header_from_file(str(path))
    theirs, ours = tonic.io.get_aer_events_from_file(str(path), version, start), events.read_aedat(path)
    assert np.array_equal(theirs["timeStamp"], ours.t)
    assert np.array_equal(theirs["address"], ours.x << 17 | ours.y << 2 | ours.polarity << 1 | 1)


@pytest.mark.parametrize("row", ["1;0;9", "12,0,9", "1,9,0", "1,0"])
def test_a_bad_gesture_label_is_quoted(row):
    Path("labels.csv").write_text(f"class,startTime_usec,endTime_usec\n{row}\n")
    with pytest.raises(RecipeError, match=f"labels.csv has the row '{row}'"):
        events.read_gesture_labels(Path("labels.csv"))


def test_the_frame_cache_follows_the_settings_and_the_files(dataset):
    def totals(logarithmic=False, **settings):
        x = contents("dvs-gesture", "data", logarithmic=logarithmic, **settings)["test"][0][0]
        return x.sum(dim=(2, 3, 4))[:, 0].tolist()

    folder = dataset("dvs-gesture")
    assert totals(steps=4, duration_ms=1000) == [250, 250, 0, 0]
    assert totals(steps=4, duration_ms=2000) == [500, 0, 0, 0]
    assert totals(steps=4, frames="count") == [125] * 4
    synthetic.aedat(folder / "user24_led.aedat", np.arange(400) * 10_000, *[np.zeros(400, int)] * 3)
    assert totals(steps=4, duration_ms=1000) == [25, 25, 0, 0]
    assert totals(steps=4, duration_ms=1000, logarithmic=True) == pytest.approx(np.log([26, 26, 1, 1]))


@pytest.mark.parametrize(
    ("task", "inner"),
    [
        ("voxceleb1", "wav"),
        ("gsc", "_background_noise_"),
        ("ndns", "training_set"),
        ("ndns", "validation_set/noisy"),
        ("shd", "shd_train.h5"),
    ],
)
def test_an_archive_may_be_unpacked_into_a_folder_of_its_name(task, inner, dataset):
    path = dataset(task) / inner
    expected = contents(task, "data", **OPTIONS.get(task, {}))
    moved = path.rename("aside")
    path.mkdir()
    moved.rename(path / path.name)
    torch.testing.assert_close(contents(task, "data", **OPTIONS.get(task, {})), expected)


@pytest.mark.parametrize("packing", ["gz", "zip"])
def test_shd_is_read_as_it_is_distributed(packing, dataset):
    expected = contents("shd", dataset("shd"), steps=9)
    for path in list(Path("data").iterdir()):
        if packing == "gz":
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
        else:
            shutil.make_archive(path, "zip", "data", path.name)
        path.unlink()
    torch.testing.assert_close(contents("shd", "data", steps=9), expected)


@pytest.mark.parametrize("prefix", ["./", "wav/", ".\\wav\\", "wav/../wav/./", "{}/wav/"])
def test_a_speaker_is_the_same_however_the_list_begins(prefix, dataset):
    listing = dataset("voxceleb1") / "iden_split.txt"
    expected = contents("voxceleb1", "data")
    listing.write_text(listing.read_text().replace(" ", " " + prefix.format(listing.parent)))
    torch.testing.assert_close(contents("voxceleb1", "data"), expected)
    assert open_task(resolve("voxceleb1", {"data_dir": "data"}))[0].labels == ["id0", "id1", "id2"]


@pytest.mark.parametrize(
    ("task", "listing", "line"),
    [
        ("voxceleb1", "iden_split.txt", "3 ./ID1/video/0.wav"),
        ("dvs-gesture", "trials_to_test.txt", "USER02_led.aedat"),
        ("gsc", "testing_list.txt", "./yes/s0_nohash_0.wav"),
    ],
)
def test_a_file_in_two_sets_is_refused(task, listing, line, dataset):
    with (dataset(task) / listing).open("a") as file:
        print(line, file=file)
    with pytest.raises(RecipeError, match="in both"):
        contents(task, "data", **OPTIONS.get(task, {}))


@pytest.mark.parametrize(
    ("task", "source", "target", "told"),
    [
        ("voxceleb1", "wav/id1/video/0.wav", "wav/id1/video/5.wav", r"1 of the 3 test .* such as .*id1/video/5\.wav"),
        ("gsc", "no/s3_nohash_0.wav", "no/s1_nohash_0.wav", r"1 of the 4 test .* such as .*no/s1_nohash_0\.wav"),
        ("ecg", "QTDB_train.mat", "QTDB_test.mat", "18 of the 20 test samples are also in the training set"),
    ],
)
def test_a_copy_of_a_training_sample_in_the_test_set_is_pointed_out(task, source, target, told, dataset, capsys):
    settings = {"data_dir": dataset(task), "model.widths": [6], "epochs": 1, "limit_batches": 1, "engine": "reference"}
    warn_of_copies(open_task(resolve(task, settings))[1])
    assert "warning" not in capsys.readouterr().err
    shutil.copy(Path("data", source), Path("data", target))
    recipes.train(task, settings)
    assert re.search(told, capsys.readouterr().err)


def test_one_speaker_is_no_task(dataset):
    listing = dataset("voxceleb1") / "iden_split.txt"
    listing.write_text("\n".join(line for line in listing.read_text().splitlines() if "id0" in line))
    with pytest.raises(RecipeError, match="only the class 'id0'"):
        contents("voxceleb1", "data")


@pytest.mark.parametrize("task", ["gsc", "folder"])
@pytest.mark.parametrize(("name", "is_changed"), [("yes copy", True), ("Yes - Copy (2)", True), ("spare", False)])
def test_a_copy_of_a_class_is_refused(task, name, is_changed, dataset):
    for path in Path(shutil.copytree(dataset(task) / "yes", f"data/{name}")).iterdir():
        if is_changed:
            synthetic.write_audio(path, synthetic.hiss(0.1))
    with pytest.raises(RecipeError, match="looks like a copy") as refusal:
        contents(task, "data")
    assert name in str(refusal.value)


def test_intels_test_set_may_be_elsewhere_or_absent(cli, dataset):
    expected = contents("ndns", dataset("ndns"), seconds=0.5)
    elsewhere = Path("data/test_set_1").rename("held_back").resolve()
    for stray in ("validation.log", "training_set.tar.gz", "test_set_1.zip"):
        Path("data", stray).touch()
    Path("data/training_logs").mkdir()
    torch.testing.assert_close(contents("ndns", "data", seconds=0.5, test=elsewhere), expected)
    with pytest.raises(RecipeError, match="both the test set and another"):
        contents("ndns", "data", test="validation_set")
    small = ["data.seconds=0.25", "model.widths=[6]", "batch_size=4", "--epochs", 1, "--out", "run"]
    assert "there is no test set" in cli("train", "ndns", "--data", "data", *small, "data.validation_clips=1")
    saved = json.loads(Path("run/result.json").read_text())
    assert (saved["test"], saved["samples"]) == (None, {"train": 8, "validation": 1})
    assert json.loads(cli("evaluate", "run"))["validation"] == saved["validation"]


def test_the_copy_of_the_gestures_is_recorded(cli, dataset):
    for part, user in (("Train", 1), ("Train", 21), ("Test", 24)):
        synthetic.write_events(Path(f"tonic/ibmGesture{part}/user{user:02}_led/3.npy"), synthetic.moving_dot(0, user))
    for folder, source in ((dataset("dvs-gesture"), "IBM's AEDAT files"), ("tonic", "tonic's copy")):
        run = recipes.train("dvs-gesture", {"data_dir": folder, "data.steps": 20, "model.widths": [6], "epochs": 1})
        assert json.loads((run / "result.json").read_text())["dataset"] == source
    assert recipes.predict(run, "tonic/ibmGestureTest/user24_led/3.npy")[0].label in map(str, range(11))


def test_labels_are_64_bit_whatever_the_platform():
    split = Streamed([0], lambda *_: (np.zeros((2, 1)), np.int32(1)))
    assert [part.dtype for part in split.batch([0], None)] == [torch.float32, torch.int64]


def test_store_recall_asks_for_the_bit_that_was_stored():
    x, targets = contents("store-recall", ".", sequences=1)["validation"][0]
    rates = x.view(12, 100, 64, 4, 25).mean(dim=(1, 4)).transpose(0, 1)
    assert rates[rates > 0].mean() == pytest.approx(0.05, abs=0.001)
    for active, wanted in zip(rates > 0, targets, strict=True):
        stores, recalls = active[:, 2].nonzero().flatten(), active[:, 3].nonzero().flatten()
        assert len(stores) == len(recalls) == (wanted >= 0).sum() > 0
        assert (recalls - stores > 1).all()
        assert torch.equal(wanted[recalls], active[stores, 1].long())
        assert not active[recalls, :2].any()


def test_ecg_reports_both_accuracies(dataset):
    task = open_task(resolve("ecg", {"data_dir": dataset("ecg")}))[0]
    logits = torch.eye(6)[[0, 0, 3, 2]][:, None]
    scores = task.score(lambda _: logits, (None, torch.tensor([[-1, -1, 3, 4]])))
    assert scores == {"accuracy": (1, 2), "authors_accuracy": (3, 4)}


def test_ptb_scores_every_word_once(dataset):
    (x, targets), *_ = contents("ptb", dataset("ptb"), steps=50)["test"]
    words = targets[targets >= 0]
    assert len(words) == 60 * 8 - 1
    assert torch.equal(x.T.flatten()[1 : len(words)], words[:-1])


def test_the_shd_recipe_learns_a_synthetic_set(dataset):
    settings = {"data_dir": dataset("shd"), "data.steps": 50, "epochs": 12, "batch_size": 6}
    run = recipes.train("shd", settings | {"model.widths": [32, 32], "data.shift": 5, "optim.lr": 0.02})
    assert json.loads((run / "result.json").read_text())["test"] > 0.9


def test_the_real_gestures_are_read_whole(shared):
    with tarfile.open(shared / "data/dvs_gesture/dvs_gesture_user02.tar.xz") as archive:
        archive.extractall("real", filter="data")
    splits = contents("dvs-gesture", "real", test=["*2_led"], validation=["*_lab"], logarithmic=False, augment=False)
    totals = sorted(total for ((x, _),) in splits.values() for total in x.sum(dim=(0, 2, 3, 4)).tolist())
    assert totals == sorted(len(np.load(path)) for path in Path("real").rglob("*.npy"))
    assert len(totals) == 19


def test_the_real_ecg_files_have_the_known_labels(shared):
    labels = torch.cat([labels for _, labels in contents("ecg", shared / "data/ecg")["test"]])
    assert (labels + 1).flatten().bincount().tolist() == [19_056, 24_153, 10_145, 9840, 9065, 55_885, 55_297]


@pytest.mark.parametrize("pool", [5, 9])
def test_pooled_shd_units_are_the_sums_of_their_neighbours(dataset, pool):
    folder = dataset("shd")
    single, pooled = (contents("shd", folder, pool=each)["test"][0][0] for each in (1, pool))
    assert torch.equal(pooled, torch.stack([part.sum(dim=-1) for part in single.split(pool, dim=-1)], dim=-1))
