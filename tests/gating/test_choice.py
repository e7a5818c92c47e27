"""`gate_model` with an example, or with a number of steps."""

import copy
import random
import textwrap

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


def periods(neuron):
    return int(neuron.rhythm.period.min()), int(neuron.rhythm.period.max())


class Answering(nn.Module):
    """Two hidden layers, and whatever `answer` makes of the readout's outputs, [T, B, outputs]."""

    def __init__(self, inputs, outputs, answer):
        super().__init__()
        self.first, self.second, self.answer = snn.Leaky(0.9), snn.Leaky(0.9), answer
        self.a, self.b, self.c = nn.Linear(inputs, 300), nn.Linear(300, 300), nn.Linear(300, outputs)

    def forward(self, x):
        sr.reset(self)
        return self.answer(torch.stack([self.c(self.second(self.b(self.first(self.a(step))[0]))[0]) for step in x]))


def pooled(y):
    return y.mean(0)


@pytest.mark.parametrize(
    ("steps", "first", "second"),
    [(16, (1, 2), (1, 3)), (30, (1, 5), (1, 10)), (110, (1, 25), (1, 50)), (500, (1, 64), (2, 127))],
)
def test_the_rule(steps, first, second):
    net = sr.gate_model(Answering(3, 5, pooled), torch.rand(steps, 2, 3))
    assert (periods(net.first), periods(net.second)) == (first, second)
    assert torch.equal(net.second.rhythm.on, (net.second.rhythm.period // 10).clamp(min=1))
    assert net.second.rhythm.mask(steps // 2).any(0).all()


def test_the_duty_falls_with_the_length_and_has_no_cliff():
    def duties_at(steps):
        net = sr.gate_model(Answering(3, 5, pooled), steps=steps)
        for neuron in (net.first, net.second):
            neuron.rhythm.fit([32])
        return net.first.rhythm.mean_duty, net.second.rhythm.mean_duty

    lengths = [*range(10, 40), *range(40, 800, 10)]
    with pytest.warns(UserWarning, match="too few for a rhythm"):
        found = torch.tensor([duties_at(steps) for steps in lengths])
    assert (found[: lengths.index(16)] == 1).all()
    assert (found[lengths.index(100) :] <= 0.35).all()
    assert found.mean(1).diff().min() > -0.3
    assert found[lengths.index(16) :].mean(1).diff().min() > -0.1
    assert found.diff(dim=0).max() < 0.005


def test_layers_are_found_by_running_them():
    net = sr.gate_model(Shuffled(), torch.rand(50, 2, 40))
    assert [periods(layer) for layer in (net.first, net.second, net.out, net.unused)] == [
        (1, 10),
        (1, 19),
        *[(1, 1)] * 2,
    ]
    assert net.second.rhythm.size == (48,)
    assert all(reason in sr.summary(net) for reason in ("50 steps", "the output layer", "did not run"))


OPEN, PROMPT, WHOLE = 1, 22, 28
"""The longest period of a first layer at 122 steps: for a regression, a label at every step, and one for them all."""


@pytest.mark.filterwarnings("ignore:every layer was left")
@pytest.mark.parametrize(
    ("outputs", "answer", "target", "longest"),
    [
        (1, lambda y: y, None, OPEN),
        (1, lambda y: y.squeeze(2).T, None, OPEN),
        (2, lambda y: {"forecast": list(y)}, None, OPEN),
        (3, lambda y: y[1:].transpose(0, 1), None, OPEN),
        (3, lambda y: y[-1], None, OPEN),
        (3, lambda y: y[-20:].sum(0), None, WHOLE),
        (1, pooled, None, WHOLE),
        (3, lambda y: y.max(0).values, None, WHOLE),
        (5, lambda y: y[-1], None, WHOLE),
        (5, lambda y: y, None, PROMPT),
        (5, lambda y: y, torch.rand(122, 4, 5), OPEN),
        (5, lambda y: y, torch.zeros(4, 100, 5), OPEN),
        (5, lambda y: y[-1], np.random.default_rng(0).random((4, 5)), OPEN),
        (5, pooled, torch.rand(4, 5), WHOLE),
        (2, lambda y: y, torch.tensor([0, 1, 1, 0]), WHOLE),
        (2, lambda y: y, [0, 1, 1, 0], WHOLE),
        (2, lambda y: y, torch.ones(122, 4).long(), PROMPT),
        (2, lambda y: y, (torch.ones(4).long(), torch.rand(122, 4)), OPEN),
        (1, lambda y: y[-1], torch.tensor([0.0, 1, 1, 0]), WHOLE),
    ],
)
def test_the_task_comes_from_the_target_or_else_the_result(outputs, answer, target, longest):
    net = sr.gate_model(Answering(3, outputs, answer), torch.rand(122, 4, 3), target=target)
    assert periods(net.first)[1] == longest


def test_a_guess_that_leaves_a_model_open_says_how_to_overrule_it():
    with pytest.warns(UserWarning, match="seems to give a real value at every step.*target="):
        net = sr.gate_model(Answering(40, 10, lambda y: y), torch.rand(30, 2, 40))
    assert not any(key.endswith("_gain") for key in net.state_dict())
    still = sr.gate_model(Answering(40, 10, lambda y: y), torch.rand(2, 40).expand(30, 2, 40))
    assert periods(still.first) == (1, 5)
    with pytest.raises(TypeError, match="target must be"):
        sr.gate_model(Shuffled(), torch.rand(30, 2, 40), target="regression")
    with pytest.raises(ValueError, match="target=y"):
        sr.gate_model(Shuffled(), steps=30, target=torch.rand(2))


class Turned(nn.Module):
    """Its neurons see [B, 6, 6] in the order `axes`, or flattened and transposed, [36, B]."""

    def __init__(self, axes):
        super().__init__()
        self.into, self.lif, self.out, self.axes = nn.Linear(3, 36), snn.Leaky(0.9), nn.Linear(36, 5), axes

    def forward(self, x):
        mem, total = self.lif.init_leaky(), 0
        for frame in x:
            current = self.into(frame).view(len(frame), *([36] if len(self.axes) == 2 else [6, 6]))
            spikes, mem = self.lif(current.permute(self.axes), mem)
            total = total + self.out(spikes.permute(np.argsort(self.axes).tolist()).flatten(1))
        return total


@pytest.mark.filterwarnings("ignore:every layer was left")
@pytest.mark.parametrize("batch", [1, 4, 6, 36])
@pytest.mark.parametrize(
    ("axes", "size"), [((0, 1), (36,)), ((1, 0), ()), ((0, 1, 2), (6, 6)), ((1, 0, 2), (1, 6)), ((1, 2, 0), (6, 1))]
)
def test_the_rhythm_never_lands_on_the_batch(axes, size, batch):
    net, x = Turned(axes), 3 * torch.rand(36, batch, 3)
    sr.gate_model(net, x, period=(2, 5), duty=0.3)
    assert net.lif.rhythm.size == size
    y = net(x[:, :1].expand(-1, 7, -1))
    torch.testing.assert_close(y, y[:1].expand_as(y))


def test_a_layer_of_one_axis_is_gated_only_if_that_is_not_the_batch():
    class Single(Turned):
        def forward(self, x):
            sr.reset(self)
            return sum(self.out(self.lif(self.into(frame)[:, 0])[0][:, None].expand(-1, 36)) for frame in x)

    with pytest.warns(UserWarning, match="samples lie along its last axis"):
        sr.gate_model(Single(()), torch.rand(30, 4, 3))
    assert sr.gate_model(Answering(3, 5, pooled), torch.rand(300, 3)).first.rhythm.size == (300,)


def test_inline_dynamics_are_shown_how_to_become_a_neuron():
    with pytest.raises(ValueError, match="no known neuron") as caught:
        sr.gate_model(nn.Linear(3, 3), torch.rand(9, 2, 3))
    names = {"snn_rhythm": sr, "nn": nn, "spike_function": sr.surrogates.Triangular()}
    exec(textwrap.dedent("\n".join(line for line in str(caught.value).splitlines() if line.startswith("    "))), names)
    net = sr.gate_model(sr.Sequential(nn.Linear(3, 8), names["LIF"](), nn.Linear(8, 5)), torch.rand(30, 2, 3))
    assert net[1].rhythm.mean_duty < 1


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
