"""What a recording must not disturb, what it tells the user, and when it gives up."""

import copy
import random
import threading
import warnings

import pytest
import snntorch as snn
import torch
from pairs import INPUTS, WIDTH, Pair, inputs, recordings
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn_rhythm as sr
from snn_rhythm.compiler.backends.cpu import backend
from snn_rhythm.compiler.capture import activations
from snn_rhythm.errors import NotFusableError


class Net(nn.Module):
    def __init__(self, before=lambda net: None, after=lambda net, y: y):
        super().__init__()
        self.before, self.after, self.gain = before, after, 1.0
        self.fc, self.lif, self.head = nn.Linear(INPUTS, WIDTH), snn.Leaky(0.8, 0.4), nn.Linear(WIDTH, 2)

    def forward(self, x):
        self.before(self)
        mem, outputs, self.spikes = self.lif.reset_mem(), [], []
        for frame in x:
            spk, mem = self.lif(self.gain * self.fc(frame), mem)
            self.spikes.append(spk)
            outputs.append(self.head(spk))
        return self.after(self, torch.stack(outputs))


def ours(caught):
    return [each for each in caught if str(each.message).startswith("snn_rhythm")]


def with_noise_from_python(net, y):
    return y * random.Random(0).random()


def test_a_plain_call_warns_once_with_the_line_and_a_remedy():
    pair = Pair(lambda: Net(after=with_noise_from_python), "auto")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            pair.check(inputs())
    (warning,) = ours(caught)
    assert warning.category is UserWarning
    assert f"test_recording.py:{with_noise_from_python.__code__.co_firstlineno + 1}). " in str(warning.message)


def test_a_wrong_kernel_is_our_own_fault(monkeypatch):
    backward = backend._Circuit.backward
    doubled = lambda *args: tuple(None if each is None else 2 * each for each in backward(*args))  # noqa: E731
    monkeypatch.setattr(backend._Circuit, "backward", staticmethod(doubled))
    pair = Pair(Net, "auto")
    with warnings.catch_warnings(record=True, action="always") as caught:
        pair.check(inputs()), pair.check(inputs())
    assert [each.category for each in ours(caught)] == [RuntimeWarning]


def test_a_model_that_changes_at_every_call_is_soon_left_alone(monkeypatch):
    pair, made = Pair(Net, "auto"), recordings(monkeypatch)
    with pytest.warns(UserWarning, match="'gain' changes with every call"):
        for call in range(30):
            pair.change(lambda net, call=call: setattr(net, "gain", 1 + call / 30))
            pair.check(inputs(5))
    assert len(made) < 10


def test_an_error_of_the_users_is_raised_after_its_effects_happened_once():
    calls = []

    def fail(net, y):
        calls.append(y.sum() > -1e9)
        raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's"):
        sr.compile(Net(after=fail))(inputs())
    assert calls == [True]


def test_an_error_that_only_a_later_call_meets_is_the_users_to_catch():
    def picked(net, y):
        try:
            return y.index_select(0, net.index)
        except IndexError:
            return y[:1] * 0

    pair = Pair(lambda: Net(after=picked), "auto")
    pair.change(lambda net: setattr(net, "index", torch.tensor([2])))
    pair.check(inputs()), pair.check(inputs())
    pair.change(lambda net: net.index.fill_(99))
    with warnings.catch_warnings(action="ignore"):
        pair.check(inputs())


@pytest.mark.filterwarnings("ignore:snn_rhythm runs:UserWarning")
def test_a_branch_on_chance_stays_fair():
    net = sr.compile(Net(after=lambda net, y: bool(torch.rand(()) + 0 * y.sum() > 0.5)))
    assert 80 < sum(net(inputs(4)) for _ in range(200)) < 120


def test_another_threads_draws_and_writes_are_left_alone():
    began, done, shared = threading.Event(), threading.Event(), {"drawn": None}

    def draw():
        began.wait()
        shared["drawn"] = torch.rand(3)
        done.set()

    net = sr.compile(Net(before=lambda net: (began.set(), done.wait(), shared)))
    x, thread = inputs(), threading.Thread(target=draw)
    torch.manual_seed(5)
    expected = [torch.rand(3), torch.rand(3)]
    torch.manual_seed(5)
    thread.start()
    with warnings.catch_warnings(action="ignore"):
        net(x)
    thread.join()
    torch.testing.assert_close([shared["drawn"], torch.rand(3)], expected)


@pytest.mark.filterwarnings("ignore:snn_rhythm runs:UserWarning")
@pytest.mark.parametrize("after", [lambda net, y: y, with_noise_from_python], ids=["fused", "refused at its end"])
def test_a_long_recording_drops_its_activations(monkeypatch, after):
    monkeypatch.setattr(activations, "BUDGET", 200_000)
    kept, close = [], activations.Activations.close
    monkeypatch.setattr(activations.Activations, "close", lambda own: (kept.append(own.are_complete), close(own)))
    pair = Pair(lambda: Net(after=after), "auto" if after is with_noise_from_python else "fused")
    pair.check(inputs(30))
    assert False in kept


def test_a_layer_that_begins_after_the_dropping_has(monkeypatch):
    def second_layer(net, y):
        mem = net.later.reset_mem()
        return with_noise_from_python(net, torch.stack([mem := net.later(each, mem)[1] for each in y]))

    def make():
        net = Net(after=second_layer)
        net.later = snn.Leaky(0.8, 0.4)
        return net

    monkeypatch.setattr(activations, "BUDGET", 200_000)
    with pytest.warns(UserWarning, match="random"):
        Pair(make, "auto").check(inputs(30))


@pytest.mark.parametrize("is_chain", [False, True])
@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: checkpoint(net, x, use_reentrant=False)])
def test_a_seed_gives_the_first_call_the_dropout_of_later_ones(is_chain, wrap):
    model = Net(after=lambda net, y: y + torch.rand(2))
    model.head = nn.Sequential(nn.Dropout(0.3), model.head)
    net, seen = sr.Sequential(model.fc, model.lif, *model.head) if is_chain else sr.compile(model, "fused"), []
    for _ in range(2):
        torch.manual_seed(1)
        y = wrap(net)(inputs())
        seen.append((y, torch.autograd.grad(y.sum(), model.fc.weight), torch.rand(())))
    torch.testing.assert_close(*seen)


def test_a_wrapper_can_be_copied_after_its_state_dict_was_loaded():
    wrapper = nn.Sequential(sr.compile(sr.gate_model(Net(), period=3, duty=0.5)))
    copied = copy.deepcopy(sr.load_state_dict(wrapper, wrapper.state_dict()))
    torch.testing.assert_close(copied(inputs()), wrapper(inputs()))


def test_under_checkpointing():
    pair = Pair(Net)
    fast = pair.fast
    pair.fast = lambda x: checkpoint(fast, x, use_reentrant=False)
    pair.check(inputs()), pair.check(inputs(seed=1))


def test_explain_leaves_nothing_behind():
    def count(net):
        net.calls += 1
        net.seen.add_(1)

    model = Net(before=count)
    model.calls, model.seen = 0, torch.zeros(())
    state = torch.get_rng_state()
    assert "fused" in {row.engine for row in sr.compile(model).explain(inputs())}
    assert (model.calls, model.seen, hasattr(model, "spikes")) == (0, 0, False)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("ask", ["grad", "retain_grad"])
def test_a_gradient_that_flows_inside_a_kernel_is_never_given_in_part(ask):
    model = Net()
    net = sr.compile(model, "fused")
    for _ in range(2):
        loss = net(inputs()).sum() + model.spikes[3].sum()
        model.spikes[3].retain_grad() if ask == "retain_grad" else None
        with pytest.raises(NotFusableError, match="single step"):
            torch.autograd.grad(loss, model.spikes[3]) if ask == "grad" else loss.backward()


def test_per_sample_gradients_through_a_gated_neuron():
    model = sr.gate_model(Net(), period=(2, 4), duty=0.5)
    model.lif.spike_grad = lambda excess: (excess > 0).float() + excess.tanh() - excess.tanh().detach()
    x, weights = inputs(), {"fc.weight": model.fc.weight.detach()}
    expected = [torch.autograd.grad(model(sample[:, None]).sum(), model.fc.weight)[0] for sample in x.unbind(1)]

    def loss(weights, sample):
        return torch.func.functional_call(net, weights, sample[:, None]).sum()

    sr.reset(model)
    model.spikes = None
    net = sr.compile(copy.deepcopy(model))
    found = torch.func.vmap(torch.func.grad(loss), (None, 1))(weights, x)["fc.weight"]
    assert found.abs().sum() > 0
    torch.testing.assert_close(found, torch.stack(expected))
