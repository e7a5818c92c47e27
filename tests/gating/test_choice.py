"""`gate_model` with an example, or with a number of steps."""

import copy
import random

import norse.torch as norse
import numpy as np
import pytest
import snntorch as snn
import torch
from snntorch import utils
from torch import nn

import snn_rhythm as sr


class Shuffled(nn.Module):
    """Declares its layers in another order than it runs them, and returns its hidden spikes too."""

    def __init__(self, inputs=40):
        super().__init__()
        self.out, self.unused, self.second, self.first = (snn.Leaky(0.9) for _ in range(4))
        self.c, self.b, self.a = nn.Linear(48, 5), nn.Linear(64, 48), nn.Linear(inputs, 64)

    def forward(self, x):
        sr.reset(self)
        hidden = [self.second(self.b(self.first(self.a(step))[0]))[0] for step in x]
        return torch.stack([self.out(self.c(spikes))[0] for spikes in hidden]), hidden


def duties(net):
    return {name: round(part.rhythm.mean_duty, 1) for name, part in net.named_modules() if isinstance(part, sr.Gated)}


def hidden_state_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), snn.Leaky(0.9, init_hidden=True), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(48, 3), snn.Leaky(0.9, init_hidden=True)),
    )


def test_settings_names_and_exclusions_win():
    x = torch.rand(100, 2, 40)
    assert duties(sr.gate_model(Shuffled(), x, period=10, duty=0.2, exclude="un*")) == {
        "out": 1,
        "second": 0.2,
        "first": 0.2,
    }
    assert duties(sr.gate_model(Shuffled(), x, period=10, duty=0.2, layers="out")) == {"out": 0.2}
    assert sr.gate_model(Shuffled(), x, period=7).first.rhythm.period.unique().tolist() == [7]
    with pytest.raises(ValueError, match="no neuron matches 'lif'"):
        sr.gate_model(Shuffled(), x, exclude="lif")


@pytest.mark.parametrize("example", [None, torch.rand(20, 2, 4)])
@pytest.mark.parametrize(
    ("tail", "last_is_open"),
    [
        (lambda: [nn.Linear(8, 3)], False),
        (lambda: [nn.Linear(8, 3), norse.LICell()], True),
        (lambda: [norse.LILinearCell(8, 3)], True),
        (lambda: [nn.Linear(8, 8), snn.RLeaky(0.9, linear_features=8), nn.Dropout()], True),
    ],
)
def test_the_output_layer_is_the_one_that_no_weights_read(example, tail, last_is_open):
    net = sr.gate_model(sr.Sequential(nn.Linear(4, 8), snn.Leaky(0.9), *tail()), example, period=4, duty=0.5)
    is_open = [part.rhythm.is_always_on for part in net if isinstance(part, sr.Gated)]
    assert is_open == [False, True][: 1 + last_is_open]


def test_an_output_that_feeds_back_is_still_the_output():
    class TopDown(Shuffled):
        def forward(self, x):
            y = torch.zeros(x.shape[1], 5)
            for step in x:
                y = self.out(self.c(self.second(self.b(self.a(step)) + y @ self.c.weight)[0]))[0]
            return y

    net = sr.gate_model(TopDown(), torch.rand(9, 2, 40), period=2, duty=0.5)
    assert (duties(net)["second"], duties(net)["out"]) == (0.5, 1)


def test_the_example_call_leaves_no_trace():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.log = hidden_state_net(), []

        def forward(self, x):
            utils.reset(self.net)
            self.log.append(random.random() + np.random.rand())
            self.last = [self.net(x.mul_(0.9)) for _ in range(16)]
            return self.last

    net, other, x = Noisy(), snn.Leaky(0.9), torch.rand(2, 1, 20, 20)
    other(torch.ones(1, 1))

    def everything():
        generators = torch.get_rng_state(), np.random.get_state()[2], hash(random.getstate())
        return copy.deepcopy([generators, net.net[1].state_dict(), net.net[2].mem, other.mem, x, net.log])

    before = everything()
    sr.gate_model(net, x)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert not hasattr(net, "last")
    assert other in snn.SpikingNeuron.instances


def test_one_step_and_a_length():
    net = sr.gate_model(hidden_state_net(), torch.rand(2, 1, 20, 20), steps=24)
    assert net[2].rhythm.size == (12, 1, 1)
    assert net[2].rhythm.period.max() <= 12
    assert net(torch.rand(2, 1, 9, 9)).shape == (2, 3)


def test_what_is_missing_is_named_with_its_fix():
    with pytest.raises(ValueError, match=r"gate_model\(net, x\)"):
        sr.gate_model(Shuffled())
    with pytest.raises(ValueError, match=r"(?s)single step.*steps=25"):
        sr.gate_model(hidden_state_net(), torch.rand(2, 1, 6, 6))
    with pytest.raises(ValueError, match="steps must be"):
        sr.gate_model(Shuffled(), steps=0)
    with pytest.warns(UserWarning, match="every layer was left always on"):
        sr.gate_model(sr.Sequential(nn.Linear(40, 8), snn.Leaky(0.9), nn.Linear(8, 2)), torch.rand(4, 2, 40))


def test_neurons_that_are_never_on_are_counted():
    with pytest.warns(UserWarning, match="never on within 12 steps") as caught:
        net = sr.gate_model(Shuffled(), torch.rand(12, 2, 40), layers="first", period=(30, 50), duty=0.1)
    assert f"layer 'first': {int((~net.first.rhythm.mask(12).any(0)).sum())} neurons" in str(caught[0].message)


def test_other_shapes_get_advice():
    lif = snn.Leaky(0.9)
    net = sr.Sequential(nn.Linear(4, 8), lif, nn.Linear(8, 6), lif, nn.Linear(6, 2))
    with pytest.raises(ValueError, match=r"shapes \(8,\) and \(6,\).*object of its own"):
        sr.gate_model(net, torch.rand(9, 2, 4))
    assert type(lif) is snn.Leaky
    with pytest.raises(ValueError, match="object of its own"):
        sr.gate_model(net, period=4, duty=0.5)(torch.rand(9, 2, 4))
    images = sr.gate_model(hidden_state_net(), torch.rand(2, 1, 20, 20), steps=24, per_channel=False)
    with pytest.raises(ValueError, match="per_channel=True"):
        images(torch.rand(2, 1, 9, 9))
