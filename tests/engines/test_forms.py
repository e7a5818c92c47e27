"""Ordinary forms of research code, each of which is to be fused and right."""

import types

import lightning
import norse.torch as norse
import pytest
import snntorch as snn
import torch
from devices import on_the_cpu
from habits import surrogate
from pairs import INPUTS, WIDTH, Pair, inputs, recordings
from snntorch import utils
from torch import nn
from torch.nn import functional as F

import snn_rhythm as sr


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.fc, self.head = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, INPUTS)
        self.lif, self.out = snn.Leaky(0.8, 0.4, learn_beta=True), snn.Leaky(0.7, 0.1)

    def forward(self, x):
        return self.body(self, x)

    def spikes(self, frames):
        mem, spikes = self.lif.reset_mem(), []
        for frame in frames:
            spk, mem = self.lif(self.fc(frame), mem)
            spikes.append(spk)
        return spikes


def last_of_a_stack(net, x):
    mem, mems = net.lif.reset_mem(), []
    for frame in x:
        mem = net.lif(net.fc(frame), mem)[1]
        mems.append(mem)
    return net.head(torch.stack(mems)[-1])


def forecast(net, x):
    mem, y, outputs = net.lif.reset_mem(), None, []
    for t in range(len(x) + 5):
        spk, mem = net.lif(net.fc(x[t] if t < len(x) else y), mem)
        outputs.append(y := net.head(spk))
    return torch.stack(outputs[-5:])


def without_a_batch(net, x):
    return torch.stack([net.head(spk) for spk in net.spikes(x[:, 0])])


def checked_on_both_sides(net, x):
    if not torch.isfinite(x).all():
        raise ValueError("bad input")
    y = net.head(torch.stack(net.spikes(x)))
    assert not y.isnan().any()
    return y


def first_spike_times(net, x):
    spikes, times = net.spikes(x), x.new_full((x.shape[1], WIDTH), -1.0)
    for t, spk in enumerate(spikes):
        times = torch.where((spk > 0) & (times < 0), t, times)
    return times, net.head(torch.stack(spikes))


ENCODER = norse.ConstantCurrentLIFEncoder(9)


def two_encoders(net, x):
    signs = [ENCODER(gain * x[0]) for gain in (9, 5)]
    return net.head(torch.stack(net.spikes(signs[0] + signs[1])))


def by_index(net, x):
    mem, outputs = net.lif.reset_mem(), []
    for t in range(x.size(0)):
        spk, mem = net.lif(net.fc(x[t]), mem)
        outputs.append(net.head(spk))
    return torch.stack(outputs).mean(0)


def mean(net, x):
    return sum(net.head(z) for z in net.spikes(x)) / len(x)


@pytest.mark.parametrize("body", [last_of_a_stack, without_a_batch, checked_on_both_sides, first_spike_times])
def test_it_is_fused(device, body):
    pair = Pair(lambda: Net(body), device=device)
    for seed in range(2):
        pair.check(inputs(seed=seed))


@on_the_cpu
@pytest.mark.parametrize("body", [forecast, two_encoders])
def test_feedback_that_is_wired_by_hand(body):
    pair = Pair(lambda: Net(body))
    pair.check(inputs()), pair.check(inputs(seed=1))


@on_the_cpu
def test_a_recurrent_layer_of_pytorchs_after_the_loop():
    def make():
        net = Net(lambda net, x: net.gru(torch.stack(net.spikes(x)))[0])
        net.gru = nn.GRU(WIDTH, 2)
        return net

    pair = Pair(make)
    pair.check(inputs()), pair.check(inputs(seed=1))


def local_losses(net, x):
    first, second, records = net.lif.reset_mem(), net.out.reset_mem(), ([], [])
    for frame in x:
        z, first = net.lif(net.fc(frame), first)
        w, second = net.out(net.head(z.detach()), second)
        records[0].append(z), records[1].append(w)
    return [*map(torch.stack, records)]


def twins(net, x):
    mem, record = net.out.reset_mem(), []
    for frame in x:
        w, mem = net.out(frame * net.head.bias, mem)
        record.append(w)
    return torch.stack(net.spikes(x)), torch.stack(record)


@on_the_cpu
@pytest.mark.parametrize("body", [local_losses, twins])
def test_parts_that_have_backward_passes_of_their_own(body):
    pair = Pair(lambda: Net(body))
    for net in (pair.fast, pair.plain) * 2:
        for part in net(inputs()):
            part.sum().backward()
    torch.testing.assert_close(*([each.grad for each in net.parameters()] for net in (pair.model, pair.plain)))


@on_the_cpu
def test_results_and_settings_may_be_edited_before_the_backward_pass():
    pair, gradients = Pair(lambda: Net(lambda net, x: [net.head(z) for z in net.spikes(x)])), []
    for net in (pair.fast, pair.plain) * 2:
        steps = net(inputs())
        steps[2] *= 3
        steps[3].detach_()
        net.lif.threshold += 0.01
        gradients.append(torch.autograd.grad(sum(steps).sum(), net.fc.weight))
    torch.testing.assert_close(gradients[::2], gradients[1::2])


@on_the_cpu
def test_a_check_that_fails_raises_the_users_own_error():
    pair = Pair(lambda: Net(checked_on_both_sides), "auto")
    pair.check(inputs()), pair.check(inputs())
    with pytest.raises(ValueError, match="bad input"):
        pair.fast(inputs() * torch.nan)
    pair.check(inputs(seed=1))


@on_the_cpu
@pytest.mark.parametrize("body", [mean, by_index])
def test_a_few_lengths_make_a_plan_for_all(monkeypatch, body):
    pair, made = Pair(lambda: Net(body)), recordings(monkeypatch)
    for steps in (9, 12, 5, 31, 17, 9, 64):
        pair.check(inputs(steps))
    assert len(made) == 3  # The first call also sizes the state.


def on_a_record(net, x):
    batch = types.SimpleNamespace(steps=len(x))
    y = mean(net, x)
    return -y if batch.steps == 10 else y


GAINS = [1.0] * 10 + [2.0] + [1.0] * 20
LENGTH_DEPENDENT = {
    "parity": lambda net, x: mean(net, x) * (2 if len(x) % 2 else 1),
    "threshold": lambda net, x: mean(net, x.flip(0) if x.shape[0] > 20 else x),
    "cut": lambda net, x: mean(net, x[:15]),
    "cap": lambda net, x: mean(net, x) * min(len(x), 15),
    "half": lambda net, x: sum(map(net.head, net.spikes(x)[len(x) // 2 :])),
    "square": lambda net, x: mean(net, x) / len(x) ** 0.5,
    "late step": lambda net, x: sum(net.head(z) * (2 if t == 14 else 1) for t, z in enumerate(net.spikes(x))),
    "tail": lambda net, x: torch.stack(net.spikes(x)[-13:]).sum(0),
    "zip": lambda net, x: net.head(torch.stack(net.spikes([frame for frame, _ in zip(x, range(13), strict=False)]))),
    "strided": lambda net, x: mean(net, x) + mean(net, F.max_pool1d(x.permute(1, 2, 0), 2, 7).permute(2, 0, 1)),
    "late range": lambda net, x: mean(net, x) + sum(1.0 for _ in range(13, len(x))),
    "padding": lambda net, x: mean(net, x) + len([0] * (8 - len(x))),
    "table": lambda net, x: mean(net, x) * GAINS[len(x)],
    "on a record": on_a_record,
    "chunks": lambda net, x: torch.stack([part.mean(0) for part in torch.stack(net.spikes(x)).split(13)]),
}


@on_the_cpu
@pytest.mark.filterwarnings("ignore:snn_rhythm runs:UserWarning")
@pytest.mark.parametrize("name", LENGTH_DEPENDENT)
def test_code_that_two_lengths_do_not_give_away(name):
    pair = Pair(lambda: Net(LENGTH_DEPENDENT[name]), "auto")
    for steps in (9, 12, 10, 27, 5, 14, 20):
        pair.check(inputs(steps))


spike = surrogate(lambda: 1.0)


class Inline(nn.Module):
    """Adaptive neurons with no class of their own."""

    def __init__(self, is_recurrent):
        super().__init__()
        self.fc, self.norm = nn.Linear(INPUTS, WIDTH), nn.BatchNorm1d(WIDTH)
        self.back = nn.Linear(WIDTH, WIDTH, bias=False) if is_recurrent else None
        self.decay, self.coupling = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        currents = self.norm(self.fc(x).flatten(0, 1)).unflatten(0, x.shape[:2])
        potential, adaptation, spikes = (torch.rand(x.shape[1], WIDTH, device="cpu").to(x.device) for _ in range(3))
        decay, record = self.decay.clamp(0.5, 0.9), []
        for t in range(len(x)):
            adaptation = 0.9 * adaptation + self.coupling * potential + 0.5 * spikes
            current = currents[t] if self.back is None else currents[t] + self.back(spikes)
            potential = decay * (potential - spikes) + (1 - decay) * (current - adaptation)
            record.append(spikes := spike(potential - 0.1))
        return torch.stack(record)


@on_the_cpu
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_dynamics_written_in_the_loop(is_recurrent):
    pair = Pair(lambda: Inline(is_recurrent), gated=False)
    pair.check(inputs(12)), pair.check(inputs(12, seed=1))
    in_the_loop = [row for row in pair.fast.explain(inputs(12)) if row.layer in ("mul", "sub", "add")]
    assert len(in_the_loop) > 3
    assert {row.engine for row in in_the_loop} == {"fused"}


@on_the_cpu
def test_a_lightning_module_whose_step_calls_its_inner_model(monkeypatch):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = sr.gate_model(Net(mean), period=(2, 4), duty=0.5)

        def training_step(self, x):
            return self.net(x).square().sum()

    task, made = Task(), recordings(monkeypatch)
    expected = task.training_step(inputs())
    compiled = sr.compile(task)
    torch.testing.assert_close([compiled.training_step(inputs()) for _ in range(2)], [expected] * 2)
    assert len(made) == 1
    assert compiled.state_dict().keys() == task.state_dict().keys()


@on_the_cpu
def test_compile_takes_a_model_that_holds_a_sequential():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = sr.Sequential(nn.Linear(INPUTS, WIDTH), snn.Leaky(0.8, 0.4), nn.Linear(WIDTH, 2))

        def forward(self, x):
            return self.net(2 * x).softmax(-1).mean(0)

    pair = Pair(Wrapper)
    pair.check(inputs()), pair.check(inputs(seed=1))


@on_the_cpu
def test_sequential_fuses_a_block_with_neurons_inside():
    block = nn.Sequential(nn.Linear(INPUTS, WIDTH), snn.Leaky(0.8, 0.4, init_hidden=True))
    net = sr.gate_model(sr.Sequential(block, nn.Linear(WIDTH, 2), engine="fused"), period=(2, 4), duty=0.5)
    found = net(inputs())
    utils.reset(block)
    torch.testing.assert_close(found, torch.stack([net[1](block(frame)) for frame in inputs()]))
