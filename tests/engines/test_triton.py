"""The CUDA kernels without a GPU. The interpreter and the compiler each accept code that the other rejects."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from catalogue import ALL
from torch import nn

import snn_rhythm as sr
from snn_rhythm.engines import fused

triton = pytest.importorskip("triton")


def test_the_parity_suite_passes_in_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_parity.py"),
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(monkeypatch, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from snn_rhythm.engines.cuda import backend

    types, compiled = {torch.float32: "*fp32", torch.int32: "*i32", torch.uint8: "*u8"}, set()

    def compile_only(kernel, grid, *args, **constants):
        given = dict(zip(kernel.arg_names, args, strict=False))
        # A launch turns an integer that equals 1 into a constant, as a batch of one will here.
        constants |= {name: 1 for name, arg in given.items() if isinstance(arg, int) and arg == 1}
        signature = {name: types[arg.dtype] if torch.is_tensor(arg) else "i32" for name, arg in given.items()}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), {"enable_fp_fusion": False})
        assert binary.asm["cubin"]
        assert f"sm_{capability}" in binary.asm["ptx"]
        compiled.add(kernel.__name__)

    monkeypatch.setattr(backend, "launch", compile_only)
    monkeypatch.setattr(fused, "backend_for", lambda *_: backend)
    for name, batch in [("Leaky", 3), ("DEXAT", 3), ("ALIF", 3), ("RLeaky", 1)]:
        neuron = sr.gate(ALL[name].make(), sr.Rhythm(period=(2, 4), duty=0.5))
        sr.Sequential(nn.Linear(3, 7), neuron, engine="fused")(torch.ones(6, batch, 3)).sum().backward()
    assert compiled == {"product", "weight_gradient", "forward", "backward"}
