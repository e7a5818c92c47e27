"""Kernels that one process compiled, as other processes find them."""

import errno
import os
import subprocess
import sys

from snn_rhythm.compiler.backends import kernel_cache

SCRIPT = """
import sys, snntorch as snn, torch, snn_rhythm as sr
from snn_rhythm.testing import check_engines_agree
torch.manual_seed(0)
torch.set_num_threads(1)
neurons = sr.gate(snn.Leaky(0.9, threshold=0.3), sr.Rhythm(period=(2, 6), duty=0.5))
net = sr.Sequential(neurons)
for batch in sys.argv[1:]:
    check_engines_agree(net, torch.randn(20, int(batch), 4) + 0.5)
"""
# These take the narrowest tile and the widest.
BATCHES = (3, 64)


def compiles(cache, *batches):
    """Check the engines against each other in a new process, and tell whether it added to the cache."""
    environment = os.environ | {"SNN_RHYTHM_CACHE": str(cache), "NUMBA_DEBUG_CACHE": "1"}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-c", SCRIPT, *map(str, batches)]
    return (
        "data saved" in subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    )


def test_kernels_from_several_processes_are_reused_and_right_together(tmp_path):
    assert all(compiles(tmp_path, batch) for batch in BATCHES)
    assert not compiles(tmp_path, *BATCHES)
    # One variant to an index, or processes that start together could swap them.
    assert len(list(tmp_path.rglob("*.nbc"))) == len(list(tmp_path.rglob("*.nbi")))
    for path in tmp_path.rglob("*.nbc"):  # Damage that unpickling would not notice.
        content = path.read_bytes()
        path.write_bytes(content[:300] + bytes(500) + content[800:])
    next(tmp_path.rglob("kernel.py")).write_text("raise SystemExit(1)")
    assert compiles(tmp_path, BATCHES[0])
    assert not compiles(tmp_path, BATCHES[0])


def test_an_unwritable_cache_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    assert not compiles(tmp_path / "file" / "cache", 3)


def test_a_full_disk_is_bypassed(tmp_path, monkeypatch):
    def build(module, may_cache):
        if may_cache:
            raise OSError(errno.ENOSPC, "No space left on device")
        return module.answer

    monkeypatch.setenv("SNN_RHYTHM_CACHE", str(tmp_path))
    assert kernel_cache.compiled("answer = 41 + 1", (), build) == 42


def test_the_oldest_kernels_are_pruned_and_nothing_else(tmp_path, monkeypatch):
    for age, name in enumerate(["snn_rhythm_kernel_new", "snn_rhythm_kernel_old", "notes"], 1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(bytes(6000))
        os.utime(tmp_path / name, (0, 1e9 - age))
    monkeypatch.setenv("SNN_RHYTHM_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 10_000)
    kernel_cache.compiled("answer = 43", (), lambda module, _: module)
    assert sorted(path.parent.name for path in tmp_path.glob("*/file")) == ["notes", "snn_rhythm_kernel_new"]
