"""What only the CUDA back end can get wrong. `test_triton.py` also runs this on the pretend device."""

import pytest
import snntorch as snn
import torch

import snn_rhythm as sr
from snn_rhythm.compiler.backends import protocol
from snn_rhythm.errors import NotFusableError


@pytest.fixture(params=[False, True], ids=["with atomics", "deterministic"])
def either_algorithm(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_backward_pass_inside_autocast_is_still_in_float32(device, either_algorithm):
    lif = sr.gate(snn.RLeaky(0.9, linear_features=5, threshold=0.2), sr.Rhythm(period=(2, 4), duty=0.5))
    net, x = sr.Sequential(lif, engine="fused").to(device), torch.rand(7, 3, 5).to(device)

    def gradients(is_mixed):
        _, state = net.stream(x[:3])  # So that the starting state has spikes.
        loss = (net.stream(x[3:], state.detach())[0] * x[3:]).sum()
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            return [grad.cpu() for grad in torch.autograd.grad(loss, [*net.parameters()])]

    found = gradients(is_mixed=True)
    net.engine = "reference"
    torch.testing.assert_close(found, gradients(is_mixed=False))


def test_a_card_that_triton_does_not_support_is_refused_by_name(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 0)][device.index])
    with pytest.raises(NotFusableError, match=r"capability 8\.0 or more, and this one has 7\.5"):
        protocol.backend_for(torch.device("cuda", 0))
    assert protocol.backend_for(torch.device("cuda", 1)).NEEDS_EXACT_WINDOWS
