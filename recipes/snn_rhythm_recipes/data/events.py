"""Binning events into frames, and reading event cameras' files."""

import csv
import math
import re
import struct
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from snn_rhythm_recipes.data.arrays import ARRAY_ENDINGS, read_array
from snn_rhythm_recipes.data.files import ContentError, lines, reading
from snn_rhythm_recipes.errors import RecipeError, naming_missing_extra

TimeUnit = Literal["s", "ms", "us"]

EVENT_ENDINGS = (".bin", ".aedat", ".aedat4", ".raw", ".dat")
GESTURE_SENSOR = (128, 128)
_FIELDS = (("t", "ts", "time", "times", "timestamp", "timestamps"), ("p", "on", "pol", "polarity"), ("y",), ("x",))
_TONIC_ORDER = (3, 2, 1, 0)
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0}
_SHORTEST_US = 10_000
"""A recording with fractional times that is shorter than this was timed in some other unit."""
_PACKET_HEADER = struct.Struct("<hhiiiiii")
_POLARITY_PACKET = 1
_OVERFLOW_ROW, _OVERFLOW_US = 240, 1 << 13


class Events(NamedTuple):
    """Integer arrays of one length. `t` is in microseconds from the start of the sample."""

    t: np.ndarray
    polarity: np.ndarray
    y: np.ndarray
    x: np.ndarray

    def between(self, start: int, end: int) -> "Events":
        inside = (self.t >= start) & (self.t < end)
        return Events(self.t[inside] - start, self.polarity[inside], self.y[inside], self.x[inside])

    def within(self, sensor: tuple[int, int]) -> np.ndarray:
        """Which events lie on a sensor of this height and width."""
        return (self.y < sensor[0]) & (self.x < sensor[1])


def frames_by_duration(t: np.ndarray, steps: int, duration: int) -> np.ndarray:
    """Each event's frame, for `steps` equal frames from time 0 to `duration`, or to the last event if that is later."""
    return t.astype(np.int64) * steps // max(duration, int(t.max(initial=0)) + 1)


def frames_by_count(t: np.ndarray, steps: int) -> np.ndarray:
    """Each event's frame, for `steps` frames whose numbers of events differ by at most one."""
    return t.argsort(kind="stable").argsort() * steps // max(len(t), 1)


def pooled_frames(
    events: Events, frame: np.ndarray, steps: int, pool: int, take_max: bool, sensor: tuple[int, int] = GESTURE_SENSOR
) -> np.ndarray:
    """float32 [steps, 2, height, width]: the sum or the largest of the pixel counts in each `pool` × `pool` block.

    Full-size frames are never made.
    """
    shape = (steps, 2, -(-sensor[0] // pool), -(-sensor[1] // pool))
    block = np.ravel_multi_index((frame, events.polarity, events.y // pool, events.x // pool), shape)
    frames = np.zeros(math.prod(shape), dtype=np.float32)
    if take_max:
        pixels, counts = np.unique((block * pool + events.y % pool) * pool + events.x % pool, return_counts=True)
        np.maximum.at(frames, pixels // pool**2, counts.astype(np.float32))
    else:
        np.add.at(frames, block, np.float32(1))
    return frames.reshape(shape)


def shifted(frames: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[..., height, width], all moved alike by up to a sixteenth of each side."""
    moved, (height, width) = np.zeros_like(frames), frames.shape[-2:]
    down, right = (int(rng.integers(-(side // 16), side // 16 + 1)) for side in (height, width))
    moved[..., max(down, 0) : height + down, max(right, 0) : width + right] = frames[
        ..., max(-down, 0) : height - down, max(-right, 0) : width - right
    ]
    return moved


def read_events(path: Path, unit: TimeUnit | None = None) -> Events:
    """A recording in the format that its ending names. `unit` is as for `events_from`."""
    ending = path.suffix.lower()
    if ending in ARRAY_ENDINGS:
        with reading(path):
            return events_from(read_array(path), unit)
    if ending not in EVENT_ENDINGS:
        raise RecipeError(f"{path} is no recording of events: expected {' '.join(EVENT_ENDINGS + ARRAY_ENDINGS)}")
    return {".bin": read_bin, ".aedat": read_aedat, ".aedat4": read_aedat}.get(ending, read_prophesee)(path)


def events_from(table: np.ndarray, unit: TimeUnit | None = None) -> Events:
    """From an array with the fields t, x and perhaps y and a polarity, or from rows of those four.

    Without a `unit`, times are in tonic's: milliseconds in rows of x, y, p, t, and otherwise microseconds.
    """
    if table.dtype.names:
        columns, usual = _named_columns(table), "us"
    elif table.size and table.shape[1:] != (4,):
        raise ValueError(f"expected an array of [events, 4], got {table.shape}")
    else:
        order = column_order(table) or _TONIC_ORDER
        columns, usual = [table.reshape(-1, 4)[:, at] for at in order], "ms" if order == _TONIC_ORDER else "us"
    t, *others = (column.astype(np.float64) for column in columns)
    if not all(np.isfinite(column).all() for column in (t, *others)):
        raise ValueError("it holds NaN")
    t = t * _MICROSECONDS[unit or usual]
    if unit is None and usual == "us" and (t != np.rint(t)).any() and np.ptp(t) < _SHORTEST_US:
        raise ContentError(
            f"its times have fractions and span only {np.ptp(t):g}, so they are no microseconds. "
            "Convert them, or train with data.time_unit=s or ms"
        )
    t, polarity, y, x = (np.rint(column).astype(np.int64) for column in (t, *others))
    return _checked(Events(t, np.where(polarity == -1, 0, polarity), y, x))


def column_order(rows: np.ndarray) -> tuple[int, ...] | None:
    """The places of t, polarity, y and x, if these are rows of events. Of the two coordinates, x comes first."""
    if rows.shape[1:] != (4,) or len(rows) < 2 or rows.dtype.kind not in "iuf":
        return None
    columns = rows.T.astype(np.float64)
    rises = (np.diff(columns) >= 0).all(axis=1) & (columns[:, -1] > columns[:, 0])
    is_polarity = [np.isin(column, (-1, 0, 1)).all() for column in columns]
    is_place = ((columns >= 0) & (columns == np.rint(columns))).all(axis=1)
    fitting = [
        (t, p, y, x)
        for t, p, y, x in permutations(range(4))
        if x < y and rises[t] and is_polarity[p] and is_place[[x, y]].all() and columns[[x, y]].max() > 1
    ]
    if _TONIC_ORDER in fitting:
        return _TONIC_ORDER
    # A coordinate may rise too, but takes fewer values than the time.
    return max(fitting, key=lambda order: (np.count_nonzero(np.diff(columns[order[0]])), order[1]), default=None)


def _named_columns(table: np.ndarray) -> list[np.ndarray]:
    """t, polarity, y and x. A sensor may lack y and polarity, but then no other field may be left over."""
    names = {name.lower(): name for name in table.dtype.names or ()}
    t, polarity, y, x = found = [next((names[each] for each in own if each in names), None) for own in _FIELDS]
    if not (t and x) or (not (polarity and y) and set(names.values()) - set(found)):
        raise ContentError(f"expected events with the fields t, x, y and p, got {', '.join(names.values())}")
    return [table[name].ravel() if name else np.zeros(table.size) for name in found]


def read_bin(path: Path) -> Events:
    """N-MNIST's five bytes an event: x, y, and then a bit of polarity and 23 of time."""
    with reading(path):
        content = np.fromfile(path, np.uint8).astype(np.int64)
        if len(content) % 5:
            raise ValueError("it ends within an event")
        x, y, high, middle, low = content.reshape(-1, 5).T
        is_event = y != _OVERFLOW_ROW
        t = ((high & 127) << 16 | middle << 8 | low) + _OVERFLOW_US * np.cumsum(~is_event)
        # The format has no header, so only this tells it from other bytes.
        if np.count_nonzero(np.diff(t[is_event]) < 0) > len(t) // 10:
            raise ValueError("its times do not rise")
        return Events(t[is_event], high[is_event] >> 7, y[is_event], x[is_event])


def read_aedat(path: Path) -> Events:
    """The polarity events of an AEDAT 3.1 or 4 recording. tonic's reader accepts a truncated file in silence."""
    with reading(path):
        content, packets = path.read_bytes(), [np.empty((0, 2), np.int64)]
        if not (version := re.match(rb"#!AER-DAT(\d\.\d)", content)):
            raise ValueError("it does not begin as AEDAT 3.1 or 4 does")
        if version[1].startswith(b"4"):
            return _decoded(path, "aedat")
        if version[1] != b"3.1":
            raise ContentError(f"it is AEDAT {version[1].decode()}, and only versions 3.1 and 4 are read")
        position = content.index(b"\n", content.index(b"#!END-HEADER")) + 1
        while position < len(content):
            kind, _, size, _, overflows, capacity, number, _ = _PACKET_HEADER.unpack_from(content, position)
            first, position = position + _PACKET_HEADER.size, position + _PACKET_HEADER.size + capacity * size
            if not first <= position <= len(content):
                raise ValueError("it ends within a packet")
            if kind == _POLARITY_PACKET:
                packets.append(
                    np.frombuffer(content, "<u4", 2 * number, first).reshape(-1, 2) + np.array([0, overflows << 31])
                )
        words = np.concatenate(packets)
        address, t = words[words[:, 0] & 1 == 1].T  # The lowest bit marks a valid event.
        return _checked(Events(t, address >> 1 & 1, address >> 2 & 0x7FFF, address >> 17))


def read_prophesee(path: Path) -> Events:
    """A .raw file of EVT 2 or 3, or a .dat file."""
    with reading(path):
        with path.open("rb") as file:
            if file.read(1) != b"%":  # Any bytes at all decode as events.
                raise ValueError("it lacks the header of Prophesee's files")
        return _decoded(path, "evt" if path.suffix.lower() == ".raw" else "dat")


def _decoded(path: Path, file_type: Any) -> Events:
    with naming_missing_extra("events", f" to read {path}"):
        import faery

    packets = faery.events_stream_from_file(path, file_type=file_type)
    return events_from(np.concatenate([np.zeros(0, faery.EVENTS_DTYPE), *packets]))


def read_gesture_labels(path: Path) -> list[tuple[int, int, int]]:
    """The class (from 0), start and end in microseconds of each gesture in a recording."""
    gestures, text = [], lines(path)
    for line, row in zip(text, csv.reader(text), strict=False):
        cells = [cell.strip() for cell in row[:3]]
        if not any(cells) or cells[0].lower() == "class":
            continue
        label, start, end = map(int, cells) if len(cells) == 3 and all(map(str.isdecimal, cells)) else (0, 0, 0)
        if not (1 <= label <= 11 and start < end):
            raise RecipeError(
                f"{path} has the row {line!r}; expected a class from 1 to 11, a start and a later end, "
                "as whole numbers between commas"
            )
        gestures.append((label - 1, start, end))
    if not gestures:
        raise RecipeError(f"{path} lists no gesture")
    return gestures


def _checked(events: Events) -> Events:
    limits = {"t": np.inf, "polarity": 2, "y": 1 << 15, "x": 1 << 15}
    for (name, limit), values in zip(limits.items(), events, strict=True):
        if ((values < 0) | (values >= limit)).any():
            raise ValueError(f"{name} must lie in [0, {limit})")
    return events
