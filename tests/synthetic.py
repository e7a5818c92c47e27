"""Small synthetic datasets in the real ones' file formats."""

import gzip
import struct
from pathlib import Path

import h5py
import numpy as np
import soundfile
from scipy.io import savemat


def mnist(folder):
    rng = np.random.default_rng(0)
    for part, count in (("train", 48), ("t10k", 8)):
        pixels, labels = rng.integers(256, size=count * 784, dtype=np.uint8), np.arange(count, dtype=np.uint8) % 10
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 0x803, count, 28, 28) + pixels.tobytes())
        )
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, count) + labels.tobytes())
        )


def shd(folder, classes=4, count=40):
    """Each class fires in a band of units of its own."""
    rng = np.random.default_rng(0)
    for part in ("train", "test"):
        with h5py.File(folder / f"shd_{part}.h5", "w") as file:
            times = file.create_dataset("spikes/times", (count,), h5py.vlen_dtype(np.float16))
            units = file.create_dataset("spikes/units", (count,), h5py.vlen_dtype(np.uint16))
            file["labels"] = labels = (np.arange(count) % classes).astype(np.uint16)
            file["extra/keys"], file["extra/speaker"] = [b"digit"] * 20, np.zeros(count, np.uint16)
            for index, label in enumerate(labels):
                spikes = rng.integers(2000, 3000)
                times[index] = np.sort(rng.uniform(0.1, 0.9, spikes)).astype(np.float16)
                units[index] = (rng.integers(100, size=spikes) + 100 * label).astype(np.uint16)


def ecg(folder):
    rng = np.random.default_rng(0)
    for part in ("train", "test"):
        y = np.eye(7, 6, dtype=np.uint8)[rng.integers(7, size=(20, 50))]
        savemat(folder / f"QTDB_{part}.mat", {"x": rng.integers(2, size=(20, 50, 4), dtype=np.int16), "y": y})


def ptb(folder):
    for part in ("train", "valid", "test"):
        (folder / f"ptb.{part}.txt").write_text(" the cat sat \n on the mat \n" * 60)


def aedat(path, t, polarity, y, x):
    """AEDAT 3.1, in packets of 100 events."""
    words = np.stack([x << 17 | y << 2 | polarity << 1 | 1, t], axis=1).astype("<u4")
    packets = [words[first : first + 100] for first in range(0, len(words), 100)]
    body = b"".join(
        struct.pack("<hhiiiiii", 1, 1, 8, 4, 0, *[len(packet)] * 3) + packet.tobytes() for packet in packets
    )
    path.write_bytes(b"#!AER-DAT3.1\r\n#Format: RAW\r\n#!END-HEADER\r\n" + body)


def dvs_gesture(folder):
    rng = np.random.default_rng(0)
    for part, users in (("train", (1, 2, 21)), ("test", (24,))):
        (folder / f"trials_to_{part}.txt").write_text("".join(f"user{user:02}_led.aedat\n" for user in users))
        for user in users:
            aedat(
                folder / f"user{user:02}_led.aedat",
                np.arange(4000) * 1000,
                *(rng.integers(n, size=4000) for n in (2, 128, 128)),
            )
            rows = "".join(f"{k + 1},{k * 10**6},{k * 10**6 + 500_000}\n" for k in range(4))
            (folder / f"user{user:02}_led_labels.csv").write_text("class,startTime_usec,endTime_usec\n" + rows)


def tone(pitch, seconds=1.0, rate=16_000):
    t = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * pitch * t) * np.sin(np.pi * t / seconds) ** 2).astype(np.float32)


def write_audio(path, audio, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, **options)
    return path


def hiss(seconds=3):
    return np.random.default_rng(0).normal(0, 0.05, round(16_000 * seconds)).astype(np.float32)


def gsc(folder):
    words = ["yes", "no", "bed"]
    for index, word in enumerate(words):
        for speaker in range(5):
            write_audio(folder / word / f"s{speaker}_nohash_0.wav", tone(300 * (index + 1), 1 - speaker / 10))
    write_audio(folder / "_background_noise_/hiss.wav", hiss())
    for speaker, name in enumerate(["validation", "testing"]):
        (folder / f"{name}_list.txt").write_text("".join(f"{word}/s{speaker}_nohash_0.wav\n" for word in words))


def voxceleb1(folder):
    rows = [(split, f"id{speaker}/video/{take}.wav") for speaker in range(3) for take, split in enumerate("111123")]
    for index, (_, name) in enumerate(rows):
        write_audio(folder / "wav" / name, tone(200 + 300 * int(name[2]), 0.6 + index / 10))
    (folder / "iden_split.txt").write_text("".join(f"{split} {name}\n" for split, name in rows))


def ndns(folder):
    for part in ("training_set", "validation_set", "test_set_1"):
        for number in range(8 if part == "training_set" else 2):
            speech = tone(300 + 50 * number, 0.5)
            write_audio(folder / part / f"clean/clean_fileid_{number}.wav", speech)
            write_audio(folder / part / f"noisy/book_{9 - number}_snr5_fileid_{number}.wav", speech + hiss(0.5))


def folder(place, takes=8):
    """Three classes of tones, each at its own pitch, in clips of unequal length."""
    for index, name in enumerate(["yes", "no", "stop"]):
        for take in range(takes):
            write_audio(place / name / f"take{take}.wav", tone(300 * 2**index + 3 * take, 0.15 + take / 100))


def moving_dot(label, seed, side=20, count=300):
    """Events as tonic gives them: a dot in the upper or the lower half, for 30 to 40 ms."""
    rng = np.random.default_rng([label, seed])
    events = np.zeros(count, [("x", np.int16), ("y", np.int16), ("p", bool), ("t", np.int64)])
    events["t"] = np.sort(rng.integers(rng.integers(30_000, 40_000), size=count))
    events["x"], events["p"] = np.arange(count) * side // count, rng.integers(2, size=count)
    events["y"] = rng.integers(side // 2, size=count) + label * (side // 2)
    return events


def write_events(path, events):
    """By the ending: N-MNIST's bytes, AEDAT, or tonic's rows in milliseconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    x, y, p, t = (events[name].astype(np.int64) for name in "xypt")
    if path.suffix == ".bin":
        np.stack([x, y, p << 7 | t >> 16, t >> 8 & 255, t & 255], axis=1).astype(np.uint8).tofile(path)
    elif path.suffix == ".aedat":
        aedat(path, t + 5_000_000, p, y, x)
    else:
        np.save(path, np.stack([x, y, p, t / 1000], axis=1))
    return path


def pulses(label, seed, features=3):
    """[6 to 15 steps, features] of noise, in which the feature `label` stands out."""
    rng = np.random.default_rng([label, seed])
    return rng.normal(size=(rng.integers(6, 16), features)) + 3 * np.eye(features)[label]


def arrays(place, takes=10):
    for label, name in enumerate(["a", "b"]):
        (place / name).mkdir(parents=True)
        for take in range(takes):
            np.save(place / name / f"{take}.npy", pulses(label, take))
    return place


def log(people=4, rows=40, activities=("rest", "walk")):
    """The lines of a sensor's log, at 2 Hz. Each person does each activity for so many `rows`; walking swings `x`."""
    rng, lines = np.random.default_rng(0), ["time,subject,x,y,activity"]
    for person in range(people):
        for activity in activities:
            for _ in range(rows):
                row, (x, y) = len(lines) - 1, rng.normal(0, 0.3, 2)
                x += 2 * np.sin(row) * (activity == "walk")
                lines.append(f"{row / 2},p{person},{x:.4f},{y:.4f},{activity}")
    return lines


def write_lines(path, lines):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def demand(rows=400):
    """The lines of an hourly log, in which `load` has a period of 12 hours."""
    hours, noise = np.arange(rows), np.random.default_rng(0).normal(0, 1, (2, rows))
    load, stamps = 500 + 40 * np.sin(hours * np.pi / 6) + noise[0], np.datetime64("2024-01-01T00:00") + 60 * hours
    return ["time,load,wind", *(f"{t},{a:.2f},{b:.2f}" for t, a, b in zip(stamps, load, noise[1], strict=True))]


def archive(place, name="Toy"):
    """The UCR archive's two files: a row for each sample, with its label first. The class 1 rises, and -1 falls."""
    rng = np.random.default_rng(0)
    for split in ("TRAIN", "TEST"):
        rows = [[label, *(label * np.arange(12) / 6 + rng.normal(0, 0.1, 12)).round(4)] for label in [1, -1] * 8]
        write_lines(place / f"{name}_{split}.tsv", ["\t".join(map(str, row)) for row in rows])
    return place


MAKERS = {
    **{maker.__name__.replace("_", "-"): maker for maker in (shd, ecg, ptb, dvs_gesture, gsc, voxceleb1, ndns, folder)},
    "smnist": mnist,
    "psmnist": mnist,
    "store-recall": lambda folder: None,
}
