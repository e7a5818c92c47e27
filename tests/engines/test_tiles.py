"""Every way in which a batch and a layer can fill the CPU kernels' tiles."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
from snn_rhythm.compiler.backends.cpu import backend
from snn_rhythm.compiler.backends.cpu.simd import vectors


@sr.register(state={"total": "held"})
class Counter(nn.Module):
    def forward(self, x, total):
        return 2 * x, total + x


@settings(max_examples=60)
@example(batch=70, size=1, lanes=vectors.WIDEST, duty=1.0, layout="contiguous")
@given(
    batch=st.integers(1, 70),
    size=st.integers(1, 26),
    lanes=st.sampled_from([8, vectors.WIDEST]),
    duty=st.sampled_from([1.0, 0.5, 0.0]),
    layout=st.sampled_from(["contiguous", "batch first", "one sample", "transposed"]),
)
def test_tiles_hold_the_right_samples_and_neurons(batch, size, lanes, duty, layout):
    generator = torch.Generator().manual_seed(batch * size)
    is_on = torch.rand(size, generator=generator) < duty
    x, weights = torch.randn(2, 3, batch, size, generator=generator)
    x = {
        "batch first": x.transpose(0, 1).contiguous().transpose(0, 1),
        "one sample": x[:, :1].expand(x.shape),
        "transposed": x.mT.contiguous().mT,
    }.get(layout, x).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_lanes_for", lambda _: lanes)
        y, state = sr.Sequential(sr.gate(Counter(), sr.Rhythm.from_steps(1, is_on)), engine="fused").stream(x)
    total = state.layers["0"]["total"]
    torch.testing.assert_close((y, total), (2 * x * is_on, x.sum(0) * is_on))
    (grad,) = torch.autograd.grad((y * weights).sum() + total.sum(), x)
    torch.testing.assert_close(grad, (2 * weights + 1) * is_on)


def test_a_small_batch_has_a_tile_for_each_thread(two_threads):
    assert [-(-batch // backend._lanes_for(batch)) for batch in (1, 16, 32)] == [1, 2, 2]


NARROW_SCRIPT = """
import snntorch as snn, torch, snn_rhythm as sr
from snn_rhythm.compiler.backends.cpu.simd import vectors
from snn_rhythm.testing import check_engines_agree
assert (vectors.REGISTER, vectors.WIDEST) == (8, 16)
torch.manual_seed(0)
lif = sr.gate(snn.RLeaky(0.9, linear_features=19, threshold=0.3, learn_beta=True), sr.Rhythm(period=(2, 6), duty=0.5))
check_engines_agree(sr.Sequential(torch.nn.Linear(11, 19), lif, torch.nn.Linear(19, 2)), torch.randn(20, 37, 11) + 0.5)
"""


@pytest.mark.skipif("+avx2" not in vectors.COMPILER, reason="needs an x86 processor with AVX2")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_the_kernels_for_older_processors(name, features):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", NARROW_SCRIPT], env=environment, check=True)
