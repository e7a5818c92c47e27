"""Kernels that one process compiled, as other processes find them."""

import os
import subprocess
import sys

SCRIPT = """
import sys, snntorch as snn, torch, snn_rhythm as sr
from snn_rhythm.testing import check_engines_agree
torch.manual_seed(0)
torch.set_num_threads(1)
neurons = sr.gate(snn.Leaky(0.9, threshold=0.3), sr.Rhythm(period=(2, 6), duty=0.5))
net = sr.Sequential(torch.nn.Linear(4, 9), neurons, torch.nn.Linear(9, 2))
for batch in sys.argv[1:]:
    check_engines_agree(net, torch.randn(20, int(batch), 4) + 0.5)
"""
# These take the narrowest tile and the widest.
BATCHES = (3, 64)


def compiles(cache, *batches):
    """Check the engines against each other in a new process, and tell whether it had to compile."""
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
    assert len(list(tmp_path.rglob("*.nbc"))) == len(list(tmp_path.rglob("*.nbi"))) == 4


def test_an_unwritable_cache_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache", 3)
