import functools
import gzip
import hashlib
import http.server
import json
import re
import shutil
import tarfile
import threading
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
from snn_rhythm_recipes.data.splits import loader
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.settings import resolve
from snn_rhythm_recipes.tasks import mnist
from snn_rhythm_recipes.training.evaluation import open_task


def contents(task, folder, download=False, **data):
    config = resolve(task, {"data_dir": folder, "data": data, "batch_size": 64})
    return {name: list(loader(split, config)) for name, split in open_task(config, download)[1].items()}


OPTIONS = {"shd": {"steps": 20}, "dvs-gesture": {"steps": 20}, "ndns": {"seconds": 0.5}}


@pytest.mark.parametrize("task", sorted(synthetic.MAKERS.keys() - {"store-recall", "smnist"}))
def test_a_folder_as_people_keep_it_reads_the_same(task, dataset):
    folder = dataset(task)
    expected = contents(task, folder, **OPTIONS.get(task, {}))
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix in (".txt", ".csv"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
        if path.suffix == ".gz":
            path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
            path.unlink()
        elif task != "voxceleb1" or path.suffix == ".txt":
            path.rename(path.with_name(path.name.upper()))
        for litter in (f"._{path.name}", ".DS_Store", "Thumbs.db", "README.md"):
            (path.parent / litter).write_bytes(b"litter")
    Path("outer").mkdir()
    folder.rename("outer/unpacked")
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


def test_downloads_are_checked(dataset, monkeypatch):
    source = dataset("psmnist")
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=source)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(mnist, "_MIRROR", f"http://127.0.0.1:{server.server_port}/")
    try:
        with pytest.raises(RecipeError, match=r"could not download .*does not match"):
            contents("psmnist", "fetched", download=True)
        assert not list(Path("fetched").iterdir())
        monkeypatch.setattr(
            mnist, "_MD5", {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in source.iterdir()}
        )
        torch.testing.assert_close(contents("psmnist", "fetched", download=True), contents("psmnist", source))
    finally:
        server.shutdown()
        server.server_close()


def test_shd_downloads_through_tonic(dataset, monkeypatch):
    import tonic

    source = dataset("shd")
    monkeypatch.setattr(
        tonic.datasets.SHD,
        "download",
        lambda self: shutil.copytree(source, self.location_on_system, dirs_exist_ok=True),
    )
    torch.testing.assert_close(contents("shd", "fetched", download=True, steps=9), contents("shd", source, steps=9))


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
    x = contents("shd", "data", steps=100)["test"][0][0]
    assert x[:, :2].nonzero().tolist() == [[75, 1, 0]]


def test_aedat_is_read_as_tonic_reads_it(dataset):
    import tonic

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
    def totals(**settings):
        return contents("dvs-gesture", "data", **settings)["test"][0][0].sum(dim=(2, 3, 4))[:, 0].tolist()

    folder = dataset("dvs-gesture")
    assert totals(steps=4, duration_ms=1000) == [250, 250, 0, 0]
    assert totals(steps=4, duration_ms=2000) == [500, 0, 0, 0]
    assert totals(steps=4, frames="count") == [125] * 4
    synthetic.aedat(folder / "user24_led.aedat", np.arange(400) * 10_000, *[np.zeros(400, int)] * 3)
    assert totals(steps=4, duration_ms=1000) == [25, 25, 0, 0]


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
    settings = {"data_dir": dataset("shd"), "data.steps": 50, "epochs": 12, "batch_size": 12}
    run = recipes.train("shd", settings | {"model.widths": [16], "model.dendritic.branches": 2})
    assert json.loads((run / "result.json").read_text())["test"] > 0.9


def test_the_real_gestures_are_read_whole(shared):
    with tarfile.open(shared / "data/dvs_gesture/dvs_gesture_user02.tar.xz") as archive:
        archive.extractall("real", filter="data")
    splits = contents("dvs-gesture", "real", test=["*2_led"], validation=["*_lab"])
    totals = sorted(total for ((x, _),) in splits.values() for total in x.sum(dim=(0, 2, 3, 4)).tolist())
    assert totals == sorted(len(np.load(path)) for path in Path("real").rglob("*.npy"))
    assert len(totals) == 19


def test_the_real_ecg_files_have_the_known_labels(shared):
    labels = torch.cat([labels for _, labels in contents("ecg", shared / "data/ecg")["test"]])
    assert (labels + 1).flatten().bincount().tolist() == [19_056, 24_153, 10_145, 9840, 9065, 55_885, 55_297]
