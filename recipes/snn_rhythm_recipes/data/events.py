"""Binning events into frames, and reading event cameras' files."""

import csv
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snn_rhythm_recipes.data.files import lines, reading
from snn_rhythm_recipes.errors import RecipeError

GESTURE_SENSOR = (128, 128)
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


def read_events(path: Path) -> Events:
    """By its ending: N-MNIST's .bin, tonic's .npy, or AEDAT 3."""
    if path.suffix.lower() == ".npy":
        with reading(path):
            return events_from(np.load(path, allow_pickle=False))
    if path.suffix.lower() not in (".bin", ".aedat"):
        raise RecipeError(f"{path} is no recording of events: expected .bin, .aedat or .npy")
    return read_bin(path) if path.suffix.lower() == ".bin" else read_aedat(path)


def events_from(table: np.ndarray) -> Events:
    """From tonic's forms: the fields t (microseconds), x and perhaps y and p; or rows of x, y, p and milliseconds."""
    if fields := table.dtype.names:
        if not {"t", "x"} <= set(fields):
            raise ValueError(f"expected events with the fields t and x, got {fields}")
        columns = [table[name].ravel() if name in fields else np.zeros(table.size) for name in "tpyx"]
    elif table.size and table.shape[1:] != (4,):
        raise ValueError(f"expected an array of [events, 4], got {table.shape}")
    else:
        columns = list((table.reshape(-1, 4) * [1.0, 1.0, 1.0, 1000.0]).T[::-1])
    if not all(np.isfinite(column).all() for column in columns):
        raise ValueError("it holds NaN")
    t, polarity, y, x = (np.rint(column.astype(np.float64)).astype(np.int64) for column in columns)
    return _checked(Events(t, np.where(polarity == -1, 0, polarity), y, x))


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
    """The polarity events of an AEDAT 3 recording. tonic's reader accepts a truncated file in silence."""
    with reading(path):
        content, packets = path.read_bytes(), [np.empty((0, 2), np.int64)]
        if not content.startswith(b"#!AER-DAT3"):
            raise ValueError("it is not AEDAT 3")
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
