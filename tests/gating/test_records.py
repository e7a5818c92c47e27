"""What a trial call must leave as it was, and what a `Sequential` makes of a layer that keeps things."""

import array
import collections
import dataclasses
import io
import itertools
import pickle
import queue
import random
import types

import numpy as np
import pytest
import snntorch as snn
import torch
from snntorch.functional import probe
from torch import nn

import snn_rhythm as sr
from snn_rhythm.gating.traceless import leaving_no_trace

X = 2 * torch.rand(12, 5, 4, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(slots=True)
class Meter:
    count: int = 0


def bump(owner):
    owner.count += 1


RECORDS = {
    "counter": (lambda: collections.Counter(a=1), lambda kept: kept.update("ab")),
    "ordered": (lambda: collections.OrderedDict(a=1, b=2), lambda kept: kept.move_to_end("a")),
    "nested": (lambda: collections.defaultdict(list, a=[1]), lambda kept: (kept["a"].append(2), kept["b"])),
    "ring": (lambda: collections.deque([1, 2], maxlen=2), lambda kept: kept.append(3)),
    "namespace": (lambda: types.SimpleNamespace(count=0), bump),
    "slots": (lambda: [Meter()], lambda kept: bump(kept[0])),
    "numpy": (lambda: np.zeros(3), lambda kept: kept.__iadd__(1)),
    "array": (lambda: array.array("f"), lambda kept: kept.append(1)),
    "text": (io.StringIO, lambda kept: kept.write("step")),
    "tensor": (lambda: types.SimpleNamespace(total=torch.zeros(3)), lambda kept: kept.total[1:].add_(1)),
    "python's generator": (lambda: random.Random(0), lambda kept: kept.random()),
    "numpy's generator": (lambda: np.random.default_rng(0), lambda kept: kept.random()),
}


def described(kept):
    return repr(kept) if isinstance(kept, types.SimpleNamespace | list) else pickle.dumps(kept)


class Net(nn.Module):
    def __init__(self, note=lambda net: None):
        super().__init__()
        self.fc, self.lif, self.head, self.note = nn.Linear(4, 8), snn.Leaky(0.9), nn.Linear(8, 2), note

    def forward(self, x):
        self.note(self)
        self.lif.init_leaky()
        return sum(self.head(self.lif(self.fc(step))[0]) for step in x)


@pytest.mark.parametrize("kind", RECORDS)
def test_the_example_call_leaves_a_record_as_it_was(kind):
    make, write = RECORDS[kind]
    net = Net(lambda net: write(net.kept))
    kept = net.kept = make()
    sr.gate_model(net, X, duty=0.5)
    assert net.kept is kept
    assert described(kept) == described(make())
    net(X)
    assert described(kept) != described(make())


def test_the_example_call_reaches_no_monitor_closure_or_class():
    class Counting(Net):
        calls, lengths = 0, []

    def note(net):
        Counting.calls += 1
        net.lengths.append(1)

    net, seen = Counting(note), []
    monitor = probe.OutputMonitor(net, instance=snn.Leaky)
    net.fc.register_forward_hook(lambda *_: seen.append(1))
    sr.gate_model(net, X, duty=0.5)
    assert (monitor.records, seen, Counting.calls, Counting.lengths) == ([], [], 0, [])
    net(X)
    assert len(monitor.records) == len(seen) == len(X)


def test_a_lazy_batch_norm_keeps_no_statistics_of_the_example():
    net = Net()
    net.fc = nn.Sequential(net.fc, nn.LazyBatchNorm1d())
    sr.gate_model(net, X, duty=0.5)
    assert (net.fc[1].num_batches_tracked, net.fc[1].running_mean.tolist()) == (0, [0] * 8)


def test_views_of_a_restored_tensor_are_restored_too():
    net = Net()
    net.register_buffer("counts", torch.zeros(4))
    view = net.counts[:2]
    with leaving_no_trace(net):
        net.counts += 1
    net.counts[0] = 5
    assert view.tolist() == [5, 0]


@pytest.mark.parametrize(("threads", "left"), [(1, "first"), (2, "second")])
def test_a_queue_is_a_record_unless_other_threads_may_be_using_it(monkeypatch, threads, left):
    monkeypatch.setattr("threading.active_count", lambda: threads)
    net = Net()
    net.work = queue.Queue()
    net.work.put("first")
    with leaving_no_trace(net):
        net.work.get()
        net.work.put("second")
    assert net.work.get() == left


class Keeping(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.items, self.helper = step, collections.deque(maxlen=20), types.SimpleNamespace(last=0)
        self.register_buffer("line", torch.zeros(0))
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, x):
        return self.step(self, x)


def line_in_a_buffer(self, x):
    self.line = torch.cat([self.line[1:] if len(self.line) else x.new_zeros(99, *x.shape), x[None]])
    return self.line[0]


def line_in_a_deque(self, x):
    self.items.append(x)
    return self.items[0] if len(self.items) == 20 else 0 * x


def last_in_a_helper(self, x):
    y, self.helper.last = x + self.helper.last, x
    return y


def last_as_flags(self, x):
    y, self.helper.last = x + self.helper.last, x > 0
    return y


def record(self, x):
    self.items.append(x.detach())
    return x


def cache(self, x):
    self.line = self.line if len(self.line) else torch.arange(5.0)
    return x + self.line


def statistic(self, x):
    self.mean.lerp_(x.detach().mean(0), 0.1)
    return x - self.mean


def chain(step, engine):
    return sr.Sequential(nn.Linear(4, 5), snn.Leaky(0.9), Keeping(step), nn.Linear(5, 2), engine=engine)


@pytest.mark.parametrize("x", [X, -9 * X.sign()], ids=["spiking", "blank"])
@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("step", [line_in_a_buffer, line_in_a_deque, last_in_a_helper, last_as_flags])
def test_a_layer_with_a_memory_is_refused_at_every_call(step, engine, x):
    net = chain(step, engine)
    nn.init.ones_(net[0].weight)
    for _ in range(2):
        with pytest.raises(sr.UnsupportedNeuronError, match=r"layer 2 \(Keeping\) keeps"):
            net(x)


@pytest.mark.parametrize("step", [record, cache, statistic])
def test_records_caches_and_statistics_are_no_memory(step):
    net, own = chain(step, "reference"), Keeping(step)
    for x in itertools.repeat(X[:7], 2):
        expected = net[3](torch.stack([*map(own, net[:2](x))]))
        torch.testing.assert_close(net(x), expected)
    torch.testing.assert_close([[*net[2].items], net[2].mean], [[*own.items], own.mean])
