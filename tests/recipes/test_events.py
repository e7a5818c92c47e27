"""Recordings of events, in the forms that cameras and libraries give them."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import synthetic

from snn_rhythm_recipes.data import events
from snn_rhythm_recipes.errors import RecipeError
from snn_rhythm_recipes.own_data import encodings

DOT = synthetic.moving_dot(1, 0)
EXPECTED = [DOT[name] for name in "tpyx"]


def saved(array):
    np.save("a.npy", array)
    return Path("a.npy")


@pytest.mark.parametrize("names", ["x y on t", "X Y Polarity timestamp", "x y pol ts"])
def test_fields_are_known_by_their_usual_names(names):
    table = np.rec.fromarrays([DOT[name] for name in "xypt"], names=names.split())
    assert np.array_equal(events.read_events(saved(table)), EXPECTED)


def test_a_field_that_may_be_the_polarity_is_not_dropped():
    with pytest.raises(RecipeError, match="got x, y, sign, t"):
        events.read_events(saved(np.rec.fromarrays([DOT[name] for name in "xypt"], names="x,y,sign,t")))


def test_rows_are_read_in_any_order_that_has_x_before_y():
    for order in itertools.permutations("xypt"):
        if order.index("x") < order.index("y"):
            path = saved(np.stack([DOT[name] for name in order], axis=1))
            assert encodings.choose([path], None, None, 6000).kind == "events"
            assert np.array_equal(events.read_events(path, "us"), EXPECTED), order


@pytest.mark.parametrize(("unit", "microseconds"), [("s", 1e6), ("ms", 1e3)])
def test_fractional_times_need_their_unit(unit, microseconds):
    path = saved(np.rec.fromarrays([DOT["x"], DOT["y"], DOT["p"], DOT["t"] / microseconds], names="x,y,p,t"))
    with pytest.raises(RecipeError, match=r"a\.npy.*data\.time_unit"):
        events.read_events(path)
    assert np.array_equal(events.read_events(path, unit), EXPECTED)


def test_a_file_that_would_be_a_single_frame_is_not_labelled():
    encoding = encodings.EventEncoding(max_steps=99, sensor=(20, 20), pool=1, step_us=1000)
    with pytest.raises(RecipeError, match="another unit"):
        encoding(saved(np.stack([DOT["x"], DOT["y"], DOT["p"], DOT["t"] / 1e6], axis=1)))


def test_an_npz_file_holds_columns_or_one_array():
    np.savez("columns.npz", **{name: DOT[name] for name in "txyp"})
    np.savez_compressed("one.npz", events=DOT)
    np.savez("two.npz", frames=np.zeros((3, 2)), labels=np.zeros(3))
    assert all(np.array_equal(events.read_events(Path(name)), EXPECTED) for name in ("columns.npz", "one.npz"))
    with pytest.raises(RecipeError, match=r"two\.npz: expected one array.*frames"):
        events.read_events(Path("two.npz"))


@pytest.mark.parametrize(
    ("name", "version"), [("a.aedat4", None), ("a.raw", "evt2"), ("a.raw", "evt3"), ("a.dat", "dat2")]
)
def test_cameras_files_are_read_and_damaged_ones_named(name, version):
    faery, path = pytest.importorskip("faery"), Path(name)
    table = np.zeros(len(DOT), faery.EVENTS_DTYPE)
    for field in "txyp":
        table[field] = DOT[field]
    faery.events_stream_from_array(table, (20, 20)).to_file(path, version=version, zero_t0=False)
    assert np.array_equal(events.read_events(path), EXPECTED)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if version is None else bytes(range(200)))
    with pytest.raises(RecipeError, match=name):
        events.read_events(path)


@pytest.mark.parametrize("version", ["2.0", "3.0"])
def test_other_versions_of_aedat_are_named(version):
    path = synthetic.write_events(Path("a.aedat"), DOT)
    path.write_bytes(path.read_bytes().replace(b"3.1", version.encode(), 1))
    with pytest.raises(RecipeError, match=f"it is AEDAT {version}"):
        events.read_events(path)
