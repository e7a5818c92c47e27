"""Recorded calls give what the plain loop gives. On the pretend device, a "graph" does its work again."""

import copy
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import snntorch as snn
import torch
from devices import INTERPRETED, needs_gpu
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import snn_rhythm as sr
from snn_rhythm.compiler.backends import memory
from snn_rhythm.compiler.backends.cuda import replay

pytestmark = [] if INTERPRETED else needs_gpu
on_a_card = pytest.mark.skipif(INTERPRETED, reason="needs real graphs")
DEVICE = "pretend" if INTERPRETED else "cuda"


@pytest.fixture(autouse=True)
def recorded_at_the_second_call(monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 1)
    monkeypatch.setattr(replay, "_has_failed", threading.Event())
    sr.release_memory()
    if INTERPRETED:
        import pretend

        monkeypatch.setattr(pretend.planner, "verify", lambda *_, **__: None)
        monkeypatch.setattr(replay, "usable_stream", lambda _: 0)
        monkeypatch.setattr(replay, "total_memory", lambda _: 1 << 30)
        monkeypatch.setattr(replay, "recorded", lambda passes, _: passes)


def twins(*more):
    """A network that has run once, and its plain loop."""
    more = more or ([] if INTERPRETED else [recurrent()])
    net = sr.Sequential(nn.Linear(3, 4), snn.Leaky(0.9, 0.5, learn_beta=True), nn.Linear(4, 2), *more, engine="fused")
    net = sr.gate_model(net, period=(2, 4), duty=0.5).to(DEVICE)
    plain = copy.deepcopy(net)
    plain.engine = "reference"
    net(sample())
    return net, plain


def sample(steps=4):
    return (3 * torch.rand(steps, 2, 3)).to(DEVICE)


def recordings():
    return [recording for own in memory.recordings.values() for recording in own.values()]


def gradients(net, *outputs, **options):
    return torch.autograd.grad(sum((y - 0.3).square().sum() for y in outputs), [*net.parameters()], **options)


def assert_close(found, expected):
    torch.testing.assert_close(*([each.cpu() for each in side] for side in (found, expected)), rtol=1e-4, atol=1e-4)


def test_training_follows_new_inputs_and_weights_and_keeps_old_results():
    nets, inputs, seen = twins(), [sample() for _ in range(3)], ([], [])
    for net, own in zip(nets, seen, strict=True):
        for x in inputs:
            own += [y := net(x), *(grads := gradients(net, y))]
            with torch.no_grad():
                for weight, grad in zip(net.parameters(), grads, strict=True):
                    weight -= 0.01 * grad
    assert len(recordings()) == 1
    assert_close(*seen)


def test_two_calls_before_a_backward_pass_and_two_passes_after_a_call():
    a, b = sample(), sample()

    def passes(net):
        outputs = net(a), 2 * net(b)
        return *gradients(net, *outputs, retain_graph=True), *gradients(net, outputs[0])

    assert_close(*map(passes, twins()))
    assert len(recordings()) == 1


def test_a_call_that_is_taken_again_keeps_its_dropout():
    net, x = twins(nn.Dropout(0.5))[0], sample(8)
    net(x)
    y, other = net(x), net(x)
    assert recordings()
    assert not torch.equal(y == 0, other == 0)
    assert_close(torch.autograd.grad(y.sum(), net[2].bias), [2.0 * (y != 0).sum((0, 1))])


def test_evaluation_has_its_own_recording_in_either_mode():
    (net, plain), x = twins(), sample()
    first = torch.no_grad if INTERPRETED else torch.inference_mode  # Which the pretend device lacks.
    for mode in (first, first, torch.no_grad):
        with mode():
            assert_close([y := net(x)], [plain(x)])
        assert not y.requires_grad
    assert len(recordings()) == 1


def test_recordings_keep_to_their_share_and_go_with_their_network(monkeypatch):
    net, other = twins()[0], twins()[0]
    net(sample()), net(sample())  # Making a neuron of snnTorch's may have cost `net` its plan.
    (size,) = (each.size for each in memory.recordings)
    monkeypatch.setattr(replay, "total_memory", lambda _: 32 * 1.5 * size)
    other(sample())
    (first,) = map(weakref.ref, recordings())
    del net
    gc.collect(), gc.collect()  # A pretend graph is a cycle of its own.
    assert first() is None
    other(sample())
    assert len(recordings()) == 1
    sr.release_memory()
    assert not recordings()


def test_without_memory_for_a_graph_the_kernels_are_launched(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    (net, plain), x = twins(), sample()
    monkeypatch.setattr(replay, "recorded", exhausted)
    assert_close([net(x)], [plain(x)])


def test_a_recording_that_fails_warns_once_and_training_goes_on(monkeypatch):
    def broken(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    pairs, x = [twins(), twins()], sample()
    monkeypatch.setattr(replay, "recorded", broken)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for net, plain in pairs * 3:
            assert_close(gradients(net, net(x)), gradients(plain, plain(x)))
    assert ["not permitted" in str(each.message) for each in caught if "snn_rhythm" in str(each.message)] == [True]
    assert not recordings()


def recurrent():
    return snn.RLeaky(0.9, linear_features=2, threshold=0.2)


def test_no_graph_calls_cublas(monkeypatch):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    def noting(passes, device, record=replay.recorded):
        with Noting():
            for work in passes:
                work()
        return record(passes, device)

    net, names = twins(recurrent())[0], set()
    monkeypatch.setattr(replay, "recorded", noting)
    net(sample())
    assert "index_add_" in names  # The backward pass was seen.
    assert not names & {"mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv", "dot", "matmul", "linear"}


@on_a_card
def test_a_graph_outlives_another():
    (net, plain), other, x = twins(), twins()[0], sample()
    gradients(net, net(x)), gradients(other, other(x))
    del other
    gc.collect()
    torch.cuda.empty_cache()
    assert_close(gradients(net, net(x)), gradients(plain, plain(x)))


@on_a_card
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    inputs, seen = [sample().requires_grad_() for _ in range(4)], []
    for net in twins():
        for x in inputs:
            checkpoint(net, x, use_reentrant=reentrant).square().sum().backward()
        seen.append([weight.grad for weight in net.parameters()])
    assert_close(*seen)


@on_a_card
def test_second_derivatives_and_anomaly_detection():
    x = sample()

    def passes(net):
        second = gradients(net, *gradients(net, net(x), create_graph=True), materialize_grads=True)
        with torch.autograd.set_detect_anomaly(True):
            return *second, *gradients(net, net(x))

    assert_close(*map(passes, twins()))


@on_a_card
def test_threads_share_a_recording():
    (net, plain), inputs = twins(), [sample() for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda x: gradients(net, net(x))[0], inputs)]
    assert recordings()
    assert_close(found, [gradients(plain, plain(x))[0] for x in inputs])


@on_a_card
def test_a_replayed_step_never_waits_for_the_gpu():
    net, x = twins()[0], sample()
    gradients(net, net(x))
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients(net, net(x))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert recordings()


@on_a_card
def test_inside_the_users_own_graph():
    (net, plain), x, graph = twins(), sample(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            net(x)
        with torch.cuda.graph(graph):
            y = net(x)
        x.copy_(sample())
        graph.replay()
        assert_close([y], [plain(x)])
