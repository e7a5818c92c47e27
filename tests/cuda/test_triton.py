"""The CUDA kernels without a GPU. The interpreter and the compiler each accept code that the other rejects."""

import json
import os
import re
import subprocess
import sys
import types
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

HERE = Path(__file__).parent
SUITES = [
    *("engines/test_parity.py", "engines/test_operations.py", "engines/test_pooling.py", "engines/test_forms.py"),
    *("cuda/on_the_pretend_device.py", "cuda/test_devices.py", "cuda/test_replay.py"),
]
"""These run on the pretend device."""


class StandInDriver:
    """Takes a launch through Triton's binder and compiler, up to the card."""

    def __init__(self, capability, scratch):
        from triton.backends.compiler import GPUTarget

        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device, self.get_current_stream = lambda: capability, lambda _: 0
        self.launcher_cls = lambda *_: lambda *_: self.launched.append(True)
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 48 << 10},
            load_binary=self.load_binary,
            unload_module=lambda _: None,
        )
        self.launched, self.spills, self._binary = [], [], scratch / "kernel.cubin"

    def load_binary(self, name, binary, *_):
        self._binary.write_bytes(binary)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", self._binary], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        self.spills += [f"{name}: {stack} bytes"] * (stack > 0)
        return object(), None, registers, stack, 1024


def distinct_launches(log):
    """One of each kernel. Triton makes a constant of a number that is 1, so the products get both forms."""
    found = {}
    for file, name, constants, grid, args in map(json.loads, log.read_text().splitlines()):
        is_lone_sample = args[-1] == 1 and Path(file).name == "products.py"
        found.setdefault((file, name, repr(constants), is_lone_sample), (file, name, constants, grid, args))
    return list(found.values())


def test_the_kernels_are_right_and_launch_without_spills(tmp_path):
    from snn_rhythm.compiler.backends.cuda.launching import launch

    log, suites = tmp_path / "launches", [HERE.parent / name for name in SUITES]
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "SNN_RHYTHM_LAUNCHES": str(log)}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *suites]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

    launches, modules = distinct_launches(log), {}
    for file in {file for file, *_ in launches}:
        spec = spec_from_file_location("kernels", file)
        spec.loader.exec_module(modules.setdefault(file, module_from_spec(spec)))
    assert {name for _, name, *_ in launches} == {"move", "product", "weight_gradient", "forward", "backward"}
    for capability in (80, 90):
        driver = StandInDriver(capability, tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(triton.runtime.driver, "_active", driver)
            for file, name, constants, grid, args in launches:
                args = [torch.empty(16, dtype=getattr(torch, arg)) if isinstance(arg, str) else arg for arg in args]
                launch(getattr(modules[file], name), grid, *args, **constants)
            for file, name, *_ in launches:  # They are unloaded through the driver.
                getattr(modules[file], name).device_caches.clear()
        assert len(driver.launched) == len(launches)
        assert not driver.spills
