"""Tables of signals: reading them, the roles of their columns, and the windows that are cut from them."""

import pickle
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import write_lines

from snn_rhythm_recipes.data import tables
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data import series
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.training.evaluation import open_task

LOG = synthetic.log()
TEXT = "\n".join(LOG) + "\n"


def opened(place, **options):
    return open_task(resolve("folder", {"data_dir": place, "data": options}))


def contents(place, **options):
    """For each split, its samples' inputs as they are in the file, and their labels."""
    return {
        name: [(split.read(sample)[0].tolist(), sample.label) for sample in split.samples]
        for name, split in opened(place, **options)[1].items()
    }


def with_commas(text):
    return re.sub(r"(\d)\.(\d)", r"\1,\2", text)


def test_a_log_is_cut_into_windows_of_its_features_and_people_are_held_out(cli):
    found = contents(write_lines("log.csv", LOG), window=20)
    rows = [line.split(",") for line in LOG[1:]]
    windows = [
        ([[float(row[2]), float(row[3])] for row in rows[at : at + 20]], rows[at][4]) for at in range(0, 320, 20)
    ]
    assert sorted(each for part in found.values() for each in part) == sorted(windows)
    assert [len({windows.index(each) // 4 for each in part}) for part in found.values()] == [2, 1, 1]
    printed = cli("train", "folder", "--data", "log.csv", "data.window=20", "--epochs", 1, "limit_batches=1")
    assert "features: 'x', 'y'; target: 'activity'; time: 'time'; group: 'subject'" in printed


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + with_commas(text.replace(",", ";")).replace("\n", "\r\n"),
        lambda text: with_commas(text.replace(",", "\t")).replace("\n", "\t\r"),
        lambda text: "".join(",".join(f'"{with_commas(c)}"' for c in line.split(",")) + "\n" for line in text.split()),
        lambda text: "Wrist sensor, spring\nrate,2\n\n" + text.replace("\n", "\n,,,,\n\n"),
        lambda text: "sep=;\n" + text.replace(",", " ; ").replace("-", "−"),
        lambda text: "# A comment\n# " + text.replace(",", "  ") + "# The end\n",
        lambda text: text.replace(LOG[0], "Time (s),Subject ID,x,y,Activity\ns,,g,g,").replace("rest\n", "REST\n", 9),
        lambda text: text.replace("\n80.0,", f"\n{LOG[0]}\n80.0,"),
        lambda text: "\n".join([LOG[0], *LOG[:0:-1]]),
        lambda text: pd.read_csv("log.csv").assign(note="fine", label_id=7).to_csv(),
    ],
    ids=["excel", "tabs", "quoted", "title", "spaced", "comments", "units", "joined", "newest first", "pandas"],
)
def test_a_log_reads_the_same_however_it_was_saved(saved, monkeypatch):
    expected = sorted(each for part in contents(write_lines("log.csv", LOG), window=20).values() for each in part)
    Path("log.csv").write_bytes(saved(TEXT).encode())
    monkeypatch.setattr(tables, "_CHUNK_CELLS", 500)
    assert sorted(each for part in contents("log.csv", window=20).values() for each in part) == expected


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %H:%M:%S", "%H:%M:%S", "two"])
def test_a_gap_is_found_in_any_form_of_time_and_midnight_is_none(form):
    seconds = np.arange(100) + 600 * (np.arange(100) >= 55)
    times = pd.Timestamp("2024-03-04 23:59:45") + pd.to_timedelta(seconds, "s")
    stamps = {"day": times.strftime("%d/%m/%Y"), "at": times.strftime("%H:%M:%S")} if form == "two" else {}
    table = pd.DataFrame(
        (stamps or {"when": times.strftime(form)}) | {"x": np.arange(100), "level": np.arange(100) / 3}
    )
    table.rename(columns={"day": "date"}).to_csv("log.csv", index=False)
    found = contents("log.csv", window=10, target="level", features="x")
    starts = [x[0][0] for part in found.values() for x, _ in part]
    assert sorted(starts) == [0, 10, 20, 30, 40, 45, 55, 65, 75, 85, 90]


def test_an_index_a_time_and_a_copy_of_the_label_are_known_without_their_headings():
    rng = np.random.default_rng(0)
    columns = {"n": np.arange(600), "Zeit": 7 + np.arange(600) / 50, "slow": np.sin(np.arange(600) / 400).round(6)}
    columns |= {"machine_temp": rng.normal(size=600), "was": ["on"] * 300 + ["off"] * 300}
    columns |= {"y": [7] * 300 + [3] * 300, "T": np.arange(600) // 70 + 0.5}
    pd.DataFrame(columns).to_csv("log.csv", index=False)
    found = opened("log.csv", window=10)[0].encoding.columns
    assert (found.features, found.time, found.targets) == (("slow", "machine_temp", "T"), ("Zeit",), ("was",))


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.integers(2, 9), st.booleans())
def test_no_window_straddles_a_person_a_label_or_a_gap(tmp_path_factory, seed, window, is_interleaved):
    """The features give away the truth: each is the person, the label or the time."""
    rng, parts = np.random.default_rng(seed), []
    for person in range(5):
        time = np.cumsum(np.where(rng.random(120) < 0.03, 50, 1))
        label = np.arange(120) // rng.integers(30, 50) % 2
        parts.append(pd.DataFrame({"time": time, "user": person, "label": label, "a": person, "b": label, "c": time}))
    table, path = pd.concat(parts), tmp_path_factory.mktemp("log") / "log.csv"
    (table.sort_values("time", kind="stable") if is_interleaved else table).to_csv(path, index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_CHUNK_CELLS", 1000)
        patch.setattr(series, "_BLOCK_CELLS", 200)
        splits, people = opened(path, window=window, features=["a", "b", "c"])[1], []
    for split in splits.values():
        windows = [(split.read(sample, rng)[0], sample.label) for sample in split.samples]
        for x, label in windows:
            assert len(x) == window and not np.ptp(x[:, 0]) and set(x[:, 1]) == {int(label)}
            assert set(np.diff(x[:, 2])) == {1}
        people += {x[0, 0] for x, _ in windows}
    assert sorted(people) == [0, 1, 2, 3, 4]


def test_without_people_the_later_windows_of_each_class_are_held_out():
    write_lines("log.csv", ["x,label", *(f"{row},{'ab'[row // 100]}" for row in range(200))])
    splits, rng = opened("log.csv", window=10, features="x")[1], np.random.default_rng(0)
    rows = {
        name: {
            row % 100 for each in split.samples * 9 for row in split.read(each, rng if split.augment else None)[0].flat
        }
        for name, split in splits.items()
    }
    assert rows == {"train": set(range(60)), "validation": set(range(60, 80)), "test": set(range(80, 100))}


def test_a_missing_value_takes_the_one_before_and_an_unlabelled_row_is_left_out():
    lines = [line.split(",") for line in LOG]
    lines[3][2], lines[4][2], lines[25][4] = "", "NaN", "n/a"
    task, splits = opened(write_lines("log.csv", map(",".join, lines)), window=20)
    assert task.labels == ["rest", "walk"]
    assert sum(map(len, splits.values())) == 15
    notes = task.describe(task.build_model(), splits)
    assert "'x' is missing in 2 rows, first in line 4" in notes and "'activity' is missing in 1 rows" in notes
    x = task.encode(write_lines("one.csv", map(",".join, lines[:9])))
    assert x[1, 0] == x[2, 0] == x[3, 0] != x[4, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("9.0,p0,ERR,0.1,rest", "line 20, has 'ERR' under 'x'"),
        ("9.0,p0,inf,0.1,rest", "line 20, has 'inf' under 'x'"),
        ("9.0,p0,0,5,0.1,rest", "line 20, has more cells"),
        ("9.0,,0.5,0.1,rest", "line 20, has an empty cell under 'subject'"),
        (",p0,0.5,0.1,rest", "line 20, has an empty cell under 'time'"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(line, message):
    with pytest.raises(RecipeError, match=message):
        opened(write_lines("log.csv", [*LOG[:18], "", line, *LOG[20:]]), window=10)


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (LOG, {}, r"one long log.*data\.window"),
        (LOG, {"window": 999}, r"smaller data\.window"),
        (LOG, {"window": 9, "target": "activty"}, "did you mean 'activity'"),
        (LOG, {"window": 9, "target": "x", "features": ["x", "y"]}, "both a feature and the target"),
        ([LOG[0], *np.random.default_rng(0).permutation(LOG[1:])], {"window": 2}, "not in order of time"),
        (synthetic.demand(), {"window": 9}, r"data\.target=COLUMN"),
        (["x\tlabel", *["1,250\ta", "2,500\tb"] * 9], {"window": 2}, r"such as 1,250.*data\.decimal"),
    ],
    ids=range(7),
)
def test_a_log_that_cannot_be_used_says_why(lines, options, message):
    with pytest.raises(RecipeError, match=message):
        opened(write_lines("log.csv", lines), **options)


@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_a_small_signal_on_a_large_offset_survives(kind):
    signal = np.random.default_rng(0).normal(size=(8, 30, 1)).round(3)
    for take, x in enumerate(signal + 1e9):
        path = write_lines(f"data/{take % 2}/{take}.csv", ["level", *map(str, x.flat)])
        if kind == "arrays":
            np.save(path := path.with_suffix(".npy"), x)
    assert np.corrcoef(opened("data")[0].encode(path).ravel(), signal[-1].ravel())[0, 1] > 0.9999


@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_table_for_each_recording_is_matched_by_its_headings(has_manifest):
    expected = []
    for take in range(12):
        x, label = synthetic.pulses(take % 2, take, 2).round(4), "ab"[take % 2]
        table = pd.DataFrame({"t": np.arange(len(x)) / 10, "u": x[:, 0], "v": x[:, 1], "label": take % 2})
        write_lines(f"data/{label}/{take}.csv", [table.iloc[:, :: 1 if take < 9 else -1].to_csv(index=False)])
        expected.append((x.tolist(), label))
    if has_manifest:
        write_lines(
            "data/list.csv", ["file,label", *(f"{each[1]}/{at}.csv,{each[1]}" for at, each in enumerate(expected))]
        )
    assert sorted(each for part in contents("data").values() for each in part) == sorted(expected)


@pytest.mark.parametrize(("target", "described"), [("label", "a class for each sample"), ("y", "(y) for each step")])
def test_a_column_can_name_the_recordings(target, described):
    rng = np.random.default_rng(0)
    rows = [f"{trial},{rng.normal()},{rng.normal()},{'ab'[trial % 2]}" for trial in range(12) for _ in range(5 + trial)]
    task, splits = opened(write_lines("log.csv", ["trial,x,y,label", *rows]), target=target)
    assert str(task.target).endswith(described)
    assert sorted(len(each.source) for split in splits.values() for each in split.samples) == list(range(5, 17))
    twin = pickle.loads(pickle.dumps(splits["test"]))  # As a process that loads data gets it.
    assert np.array_equal(twin.read(twin.samples[0])[0], splits["test"].read(splits["test"].samples[0])[0])


def test_a_table_with_its_label_last_is_not_taken_for_the_archives():
    with pytest.raises(RecipeError, match=r"line 1, begins with 0\.25"):
        opened(write_lines("beats_train.csv", ["0.25,0.5,0.75,1", "0.5,0.5,0.5,0"] * 4))


def test_an_unlabelled_row_of_a_manifest_is_named():
    synthetic.arrays(Path("data"))
    write_lines("data/list.csv", ["file,label", "a/0.npy,a", "b/0.npy,N/A"])
    with pytest.raises(RecipeError, match="line 3, has the label 'N/A'"):
        opened("data")


def test_the_archives_files_keep_their_split_and_lose_their_padding():
    write_lines("a/Toy_TRAIN.tsv", [f"{1 + at % 2}.0\t{at}\t0.5\t{'NaN' if at else 3}" for at in range(8)])
    write_lines("a/Toy_TEST.tsv", ["2.0\t9\t8\tNaN"])
    header = ["# Synthetic.", "@problemName Toy", "@timeStamps false", "@classLabel true 1 2", "@data"]
    write_lines("b/Toy_TRAIN.ts", [*header, *(f"{at},0.5{'' if at else ',3'}:{1 + at % 2}" for at in range(8))])
    write_lines("b/Toy_TEST.ts", [*header, "9,8:2"])
    found = contents("a")
    assert found == contents("b") == contents("a/Toy_TRAIN.tsv")
    assert found["test"] == [([[9], [8]], "2")]
    assert min(found["train"] + found["validation"]) == ([[0], [0.5], [3]], "1")


def test_a_ts_file_has_channels_and_may_have_values():
    rows = [f"{at},?,2:4,5,6:{at}" for at in range(8)]
    task, splits = opened(write_lines("Toy.ts", ["@targetLabel true", "@data", *rows]))
    x, y = splits["test"].read(splits["test"].samples[0])
    np.testing.assert_equal(x, [[y[0], 4], [np.nan, 5], [2, 6]])
    assert task.metric == "rmse"
    with pytest.raises(RecipeError, match=r"Toy\.ts, line 4"):
        opened(write_lines("Toy.ts", ["@classLabel true a", "@data", "1,2:a", "1,x:a"]))


@pytest.mark.parametrize("shape", [lambda take: (3, 50), lambda take: (6, 9 + take), lambda take: (8, 64)])
def test_arrays_of_channels_and_steps_are_noticed(shape):
    for take in range(8):
        Path(f"data/{take % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"data/{take % 2}/{take}.npy", x := np.random.default_rng(take).normal(size=shape(take)))
    if x.shape == (8, 64):
        with pytest.raises(RecipeError, match=r"data\.time_axis=1"):
            opened("data")
    task = opened("data", standardize=False, **{"time_axis": 1} if x.shape == (8, 64) else {})[0]
    np.testing.assert_allclose(task.encode(Path("data/1/7.npy")), x.T, rtol=1e-6)


def test_files_that_are_not_read_are_named_by_their_ending():
    write_lines("data/a/0.edf", ["?"])
    with pytest.raises(RecipeError, match=r"its \.edf files are not read"):
        opened("data")


def test_a_table_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(tables, "LARGEST_TABLE", 1000)
    monkeypatch.delattr(pd, "read_csv")
    with pytest.raises(RecipeError, match="larger than a table can be"):
        opened(write_lines("log.csv", LOG), window=10)


def test_memory_does_not_hold_the_rows(monkeypatch):
    for module, name in ((tables, "_CHUNK_CELLS"), (series, "_BLOCK_CELLS"), (tables, "HEAD_CHARACTERS")):
        monkeypatch.setattr(module, name, 40_000)
    peaks = []
    for repeats in (20, 200):
        rows = [f"{row % 7}.5,{row % 11},{row % 13}" for row in range(500)]
        write_lines("log.csv", ["x,y,z,label", *(f"{row},{label}" for label in "ab" for row in rows * repeats)])
        tracemalloc.start()
        opened("log.csv", window=1000, lags=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 180_000 * 3 * 8  # Less than the further rows' features alone would take.
