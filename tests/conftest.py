import os
from pathlib import Path

import pytest
import snntorch as snn
import torch
from devices import INTERPRETED, needs_gpu
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick",
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_globals():
    torch.manual_seed(0)
    # snnTorch resets every neuron ever made, and one left by another test can break that.
    snn.SpikingNeuron.init()


@pytest.fixture(params=["pretend"] if INTERPRETED else ["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if INTERPRETED:
        import pretend

        # It is slow there, and the tests do as much.
        monkeypatch.setattr(pretend.planner, "verify", lambda *_, **__: None)
        monkeypatch.setattr("snn_rhythm.compiler.runtime.chains.ChainRequest._verify", lambda *_: None)
    return request.param


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared():
    """The folder with `data/` and `reference/`."""
    if "SNN_RHYTHM_SHARED" not in os.environ:
        pytest.skip("set SNN_RHYTHM_SHARED to a folder with the real datasets and the authors' networks")
    return Path(os.environ["SNN_RHYTHM_SHARED"])
