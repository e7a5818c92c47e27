"""What a GPU would object to, on a device that only pretends. `test_triton.py` runs this in the interpreter."""

import copy
import warnings

import norse.torch as norse
import numpy as np
import platformdirs
import pretend
import pytest
import snntorch as snn
import synthetic
import torch
from catalogue import ALL, N
from pretend import DEVICE
from torch import nn
from torch.utils._pytree import tree_map_only

import snn_rhythm as sr
from snn_rhythm import analysis
from snn_rhythm.compiler.backends.cuda import functions, launching
from snn_rhythm.compiler.planning import planner
from snn_rhythm_recipes.settings.resolution import resolve
from snn_rhythm_recipes.task import task_names
from snn_rhythm_recipes.training.evaluation import open_task

RHYTHM = {"period": (2, 4), "duty": 0.5}
X = 3 * torch.rand(6, 2, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(planner, "verify", lambda *_, **__: None)


def results(net, x, **options):
    y = net(x, **options)
    return y, torch.autograd.grad(y.square().sum(), [*net.parameters()], materialize_grads=True)


def assert_same_as_on_the_cpu(net, x, compiled=lambda net: net, **options):
    moved = compiled(copy.deepcopy(net).to(DEVICE))
    found = results(moved, x.to(DEVICE), **options)
    assert found[0].device == DEVICE
    net.engine = "reference"
    torch.testing.assert_close(tree_map_only(torch.Tensor, torch.Tensor.cpu, found), results(net, x, **options))
    return moved


def chain(*more):
    layers = nn.Linear(3, 4), snn.Leaky(0.9, 0.5, learn_beta=True), nn.Linear(4, 2)
    return sr.gate_model(sr.Sequential(*layers, *more), **RHYTHM)


def test_the_device_objects_to_a_tensor_on_the_cpu():
    with pytest.raises(RuntimeError, match="both"):
        X.to(DEVICE) + X


# Off the CPU, PyTorch's LSTM needs a real card, and Norse's bare IAFCell fails once one has run on the CPU.
@pytest.mark.parametrize("name", sorted(ALL.keys() - {"SLSTM", "IAFCell"}))
def test_the_gate_sizes_itself_on_the_device(name):
    case = ALL[name]
    net = sr.Sequential(sr.gate(case.make(), sr.Rhythm(**RHYTHM), reset_on_wake=False), engine="reference")
    x = case.scale * torch.rand(5, 2, *case.shape)
    torch.testing.assert_close(copy.deepcopy(net).to(DEVICE)(x.to(DEVICE)).cpu(), net(x))


@pytest.mark.parametrize("name", ["Leaky", "LIFCell", "LICell"])
@pytest.mark.parametrize("whole_model", [False, True])
def test_a_model_is_gated_after_it_has_moved(name, whole_model):
    def gated(device):
        torch.manual_seed(0)
        net = sr.Sequential(nn.Linear(3, N), ALL[name].make(), nn.Linear(N, 2), engine="reference").to(device)
        if whole_model:
            assert {tensor.device for tensor in sr.gate_model(net, **RHYTHM).buffers()} == {net[0].weight.device}
        else:
            sr.gate(net[1], sr.Rhythm(**RHYTHM), reset_on_wake=False)
        return net(9 * X.to(device)).cpu()

    torch.testing.assert_close(gated(DEVICE), gated("cpu"))


def test_gate_model_and_a_stream():
    net = sr.Sequential(nn.Linear(3, 4), snn.Leaky(0.9), nn.Linear(4, 2), engine="reference")
    moved = sr.gate_model(copy.deepcopy(net).to(DEVICE), X.to(DEVICE), duty=0.5)
    first, state = moved.stream(X[:2].to(DEVICE))
    y = torch.cat([first, moved.stream(X[2:].to(DEVICE), state)[0]])
    torch.testing.assert_close(y.cpu(), sr.gate_model(net, X, duty=0.5)(X))
    net.load_state_dict(moved.state_dict()), moved.load_state_dict(net.state_dict())
    assert {tensor.device for tensor in moved.buffers()} == {DEVICE}


@pytest.mark.parametrize(("steps", "is_launched"), [(7, False), (8, True)])
def test_auto_streams_brief_chunks_by_the_plain_loop(unverified, monkeypatch, steps, is_launched):
    launched = []
    monkeypatch.setattr(launching, "launch", lambda *args, **_: launched.append(args))
    chain().to(DEVICE).stream(torch.rand(steps, 2, 3).to(DEVICE))
    assert bool(launched) == is_launched


def test_auto_takes_the_verified_kernels_and_never_waits():
    net, x, lengths = chain(sr.Pool()), X.to(DEVICE), torch.tensor([6, 3])
    moved = assert_same_as_on_the_cpu(net, X, lengths=lengths)
    assert {row.engine for row in moved.explain(x, lengths)} == {"fused"}
    results(moved, x, lengths=lengths)
    pretend.waits.clear()
    results(moved, x, lengths=lengths.to(DEVICE))
    assert not pretend.waits


@pytest.mark.parametrize(
    ("launch", "reason"), [(lambda *_, **__: None, "results differ"), (lambda *_, **__: 1 / 0, "ZeroDivisionError")]
)
def test_a_kernel_that_fails_is_dropped_with_one_warning(monkeypatch, launch, reason):
    monkeypatch.setattr(launching, "launch", launch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results(assert_same_as_on_the_cpu(chain(), X), X.to(DEVICE))
    assert [reason in str(each.message) for each in caught if each.category is RuntimeWarning] == [True]


@pytest.mark.parametrize("kind", ["sum", "max", "last"])
def test_pooling(unverified, kind):
    assert_same_as_on_the_cpu(chain(sr.Pool(kind)), X)


def test_several_blocks_of_samples(unverified, monkeypatch):
    assert_same_as_on_the_cpu(chain(), torch.rand(3, 67, 3))
    monkeypatch.setattr(functions, "_MULTIPROCESSORS", 2)
    net = sr.Sequential(sr.gate(snn.RLeaky(0.9, linear_features=3), sr.Rhythm(**RHYTHM)))
    assert_same_as_on_the_cpu(net, 3 * torch.rand(4, 7, 3))


def test_deterministic_algorithms_use_no_atomics(unverified, monkeypatch):
    launched, launch = set(), launching.launch
    monkeypatch.setattr(launching, "launch", lambda *a, **k: (launched.add(a[0].fn.__name__), launch(*a, **k)))
    torch.use_deterministic_algorithms(True)
    try:
        assert_same_as_on_the_cpu(chain(snn.RLeaky(0.9, linear_features=2, threshold=0.1), nn.Linear(2, 2)), X)
    finally:
        torch.use_deterministic_algorithms(False)
    assert launched == {"move", "product", "forward", "backward"}


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.one = nn.Conv1d(1, 2, 2), snn.Leaky(0.9, 0.3)
        self.two, self.head = norse.LIFRecurrentCell(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        mem, state, total = self.one.init_leaky(), None, 0
        for frame in x:
            z, mem = self.one(self.conv(frame[:, None]), mem)
            w, state = self.two(20 * z.flatten(1), state)
            total = total + self.head(w + z.flatten(1))
        return total


def test_a_compiled_loop_leaves_its_convolution_to_pytorch():
    fast = assert_same_as_on_the_cpu(sr.gate_model(Loop(), **RHYTHM), X, lambda net: sr.compile(net, "fused"))
    rows = {row.name: row for row in fast.explain(X.to(DEVICE))}
    assert "all steps at once" in rows["conv"].reason
    assert rows["one"].engine == rows["two"].engine == "fused"


def test_the_analysis_needs_no_float64(monkeypatch):
    monkeypatch.setattr(pretend, "missing_types", [torch.float64])  # As on Apple's MPS.
    net, labels = chain(sr.Pool()), torch.tensor([0, 1])
    net.engine = "reference"

    def measures(net, x, labels):
        flow = analysis.gradient_flow(net, x, lambda y: y.square().sum())
        scores = analysis.robustness(
            net, x / 3, labels, levels={kind: each[:1] for kind, each in analysis.LEVELS.items()}
        )
        bounds = analysis.lipschitz_bounds(net[0].weight, decay=0.9, threshold=0.5, steps=6)
        return analysis.activity(net, x).accumulates, [each.cpu() for each in flow.values()], scores, tuple(bounds)

    found = measures(copy.deepcopy(net).to(DEVICE), X.to(DEVICE), labels.to(DEVICE))
    torch.testing.assert_close(found, measures(net, X, labels))


@pytest.mark.parametrize("task", task_names())
def test_every_recipe(task, tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    settings = {"engine": "reference", "batch_size": 2}
    if task != "store-recall":
        (tmp_path / "data").mkdir()
        synthetic.MAKERS[task](tmp_path / "data")
        settings["data_dir"] = tmp_path / "data"
    recipe, splits = open_task(resolve(task, settings | SMALL.get(task, {})))
    model, batch = recipe.build_model().to(DEVICE), splits["train"].batch(np.arange(2), np.random.default_rng(0))
    # The layers make only a few steps, which then stand for all.
    run = sr.Sequential._run
    monkeypatch.setattr(sr.Sequential, "_run", lambda net, x, *rest: _spread(net, *run(net, x[:3], *rest), len(x)))
    batch = tuple(part.to(DEVICE) for part in batch)
    recipe.loss(model, batch).backward()
    assert {weight.grad.device for weight in model.parameters()} == {DEVICE}
    assert all(np.isfinite(torch.as_tensor(total).item()) for total, _ in recipe.score(model, batch).values())


SMALL = {"ndns": {"data.seconds": 0.25}, "store-recall": {"data.sequences": 8}, "dvs-gesture": {"data.steps": 20}}


def _spread(net, y, states, steps):
    is_pooled = any(isinstance(stage.layer, sr.Pool) for stage in net.stages())
    return y if is_pooled else y[torch.arange(steps) % len(y)], states
