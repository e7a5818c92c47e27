"""The gain. The oracle is a model that has the same rhythms, no gain, and its weights multiplied by hand."""

import copy
import inspect
import io
import pickle

import norse.torch as norse
import pytest
import snntorch as snn
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils
from torch.testing import assert_close

import snn_rhythm as sr

QUARTER = {"period": 4, "duty": 0.25}
X = 3 * torch.rand(16, 3, 5, generator=torch.Generator().manual_seed(0))


def leaky(threshold=0.2):
    return snn.Leaky(0.9, threshold=threshold, spike_grad=sr.surrogates.Rectangular())  # snnTorch's cannot be pickled.


class Net(nn.Module):
    """Two layers of 8 at a threshold that keeps them firing, and a `read` that is given both of their spikes."""

    def __init__(self, read, **parts):
        super().__init__()
        self.into, self.across = nn.Linear(5, 8), nn.Linear(8, 8)
        self.a, self.b = leaky(), leaky(0.1)
        self.read = read
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        u, v, outputs = self.a.init_leaky(), self.b.init_leaky(), []
        for frame in x:
            a, u = self.a(self.into(frame), u)
            b, v = self.b(self.across(a), v)
            outputs.append(self.read(self, frame, a, b, v))
        return torch.stack(outputs)


def by_head(net, frame, a, b, v):
    return net.head(b)


class Raw(nn.Module):
    def __init__(self, product, shape=(8, 6)):
        super().__init__()
        self.w, self.product = nn.Parameter(torch.randn(shape)), product

    def forward(self, spikes):
        self.last = self.product(spikes, self.w)
        return self.last


class WithRawHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.lif, self.w = nn.Linear(5, 8), leaky(), nn.Parameter(torch.randn(8, 6))

    def forward(self, x):
        mem, total = self.lif.init_leaky(), 0
        for frame in x:
            spikes, mem = self.lif(self.into(frame), mem)
            total = total + spikes @ self.w
        return total


class Cells(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = norse.SequentialState(*layers)

    def forward(self, x):
        state, outputs = None, []
        for frame in x:
            output, state = self.net(frame, state)
            outputs.append(output)
        return torch.stack(outputs)


class Whole(Cells):
    def forward(self, x):
        return self.net(x)[0]


def eager_norse():
    return norse.LIFParameters(v_th=torch.tensor(0.05))


def convolutional(**options):
    return sr.Sequential(
        *(nn.Linear(5, 64), nn.Unflatten(1, (4, 4, 4)), leaky(), nn.AvgPool2d(2)),
        *(nn.Conv2d(4, 6, 2, padding=1, **options), nn.Flatten()),
    )


def tied():
    net = Net(lambda net, frame, a, b, v: net.head(b) + net.other(v), head=nn.Linear(8, 6), other=nn.Linear(8, 6))
    net.other.weight = net.head.weight
    return net


def jelly():
    from spikingjelly.activation_based import layer, neuron

    return sr.Sequential(
        *(layer.Linear(5, 64), nn.Unflatten(1, (4, 4, 4)), neuron.IFNode(0.2), layer.Conv2d(4, 2, 3)),
        *(neuron.IFNode(0.1), nn.Flatten(), layer.Linear(8, 6)),
    )


ACROSS = {"across.weight": 4}
# For each model, the gain that is due to each weight where every hidden layer has a duty of a quarter.
MODELS = {
    "linear": (lambda: Net(by_head, head=nn.Linear(8, 6)), {**ACROSS, "head.weight": 4}),
    "dropout": (
        lambda: Net(by_head, head=nn.Sequential(nn.Dropout(), nn.Linear(8, 6), nn.Linear(6, 6))).eval(),
        {**ACROSS, "head.1.weight": 4},
    ),
    "sum of layers": (
        lambda: Net(lambda net, x, a, b, v: net.head(a + b), head=nn.Linear(8, 6)),
        {**ACROSS, "head.weight": 4},
    ),
    "concatenation": (
        lambda: Net(lambda net, x, a, b, v: net.head(torch.cat([x, b], 1)), head=nn.Linear(13, 6)),
        {**ACROSS, "head.weight": torch.tensor([1.0] * 5 + [4] * 8)},
    ),
    "potential": (lambda: Net(lambda net, x, a, b, v: net.head(v), head=nn.Linear(8, 6)), ACROSS),
    "normalised": (lambda: Net(by_head, head=nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 6))), ACROSS),
    "pooled convolution": (convolutional, {"4.weight": 4}),
    "circular convolution": (lambda: convolutional(padding_mode="circular"), {"4.weight": 4}),
    "after a Pool": (lambda: sr.Sequential(nn.Linear(5, 8), leaky(), sr.Pool(), nn.Linear(8, 6)), {"3.weight": 4}),
    "matmul": (lambda: Net(by_head, head=Raw(torch.matmul)), {**ACROSS, "head.w": 4}),
    "masked transpose": (
        lambda: Net(by_head, head=Raw(lambda spikes, w: F.linear(spikes, w.t() * torch.arange(8.0)))),
        {**ACROSS, "head.w": 4},
    ),
    "the model's own": (WithRawHead, {"w": 4}),
    "Norse cells": (
        lambda: Cells(
            *(nn.Linear(5, 8), norse.LIFCell(eager_norse()), norse.LIFRecurrentCell(8, 8, eager_norse())),
            norse.LILinearCell(8, 6),
        ),
        {"net.2.input_weights": 4, "net.3.input_weights": 4},
    ),
    "Norse sequences": (
        lambda: Whole(nn.Linear(5, 8), norse.LIF(eager_norse()), norse.LIFRecurrent(8, 6, eager_norse())),
        {"net.2.input_weights": 4},
    ),
    "RLeaky": (
        lambda: sr.Sequential(nn.Linear(5, 8), snn.RLeaky(0.9, linear_features=8, threshold=0.2), nn.Linear(8, 6)),
        {"2.weight": 4},
    ),
    "dendrites": (
        lambda: sr.Sequential(
            nn.Linear(5, 8), leaky(), sr.neurons.DHLIF(8, 8, branches=2, threshold=0.01), nn.Linear(8, 6)
        ),
        {"2.weight": 4, "3.weight": 4},
    ),
    "SpikingJelly": (jelly, {"3.weight": 4, "6.weight": 4}),
}


def made(name):
    if name == "SpikingJelly":
        pytest.importorskip("spikingjelly")
    torch.manual_seed(0)
    return MODELS[name][0]()


def gated(name, **options):
    return sr.gate_model(made(name), X, **QUARTER, **options)


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_those_of_multiplied_weights(name):
    net, oracle, gains = gated(name), gated(name, gain=False), MODELS[name][1]
    assert_close(dict(net.named_parameters()), dict(made(name).named_parameters()), rtol=0, atol=0)
    assert {key for key in net.state_dict() if key.endswith("_gain")} == {f"{key}_gain" for key in gains}
    assert not torch.equal(net(X), oracle(X))
    with torch.no_grad():
        for key, gain in gains.items():
            oracle.get_parameter(key).mul_(gain)
    results = [model(X) for model in (net, oracle)]
    assert_close(*results)
    for result in results:
        result.square().mean().backward()
    for key, weight in net.named_parameters():
        if weight.grad is not None or key in gains:
            assert_close(weight.grad, oracle.get_parameter(key).grad * gains.get(key, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_saved_and_comes_off(name):
    net, bare = gated(name), made(name)
    with torch.no_grad():
        expected = net(X)
        assert_close(sr.load_state_dict(made(name), net.state_dict())(X), expected)
        assert_close(copy.deepcopy(net)(X), expected)
        sr.ungate(net)
        assert_close(net(X), bare(X))
    assert [type(part) for part in net.modules()] == [type(part) for part in bare.modules()]
    assert net.state_dict().keys() == bare.state_dict().keys()
    assert vars(net).keys() == vars(bare).keys()


@pytest.mark.parametrize("name", ["concatenation", "the model's own", "Norse cells"])
def test_it_fuses(name):
    net = gated(name)
    fast = sr.compile(net, engine="fused")
    assert_close(fast(X), net(X), rtol=1e-4, atol=1e-4)
    assert fast.explain(X).kernels == sr.compile(gated(name, gain=False)).explain(X).kernels != ""


def test_a_plain_loop_keeps_no_copy_of_a_weight_for_each_step():
    net, saved = gated("linear"), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.add(tensor) or tensor, lambda tensor: tensor):
        net(X)
    assert len({tensor.data_ptr() for tensor in saved if tensor.shape == (8, 8)}) == 1


def test_each_use_of_a_tied_weight_has_its_own_gain():
    torch.manual_seed(0)
    net, spikes = sr.gate_model(tied(), X, **QUARTER), torch.eye(8)
    assert net.other.weight is net.head.weight
    assert_close(net.head(spikes) - net.head.bias, 4 * (net.other(spikes) - net.other.bias))


def test_layers_of_different_duties_that_are_added_count_by_their_mean():
    own = {"a": {"duty": 0.25}, "b": {"duty": 0.75}}
    net = sr.gate_model(made("sum of layers"), X, layers=own, period=4)
    assert sr.summary(net).splitlines()[-3:] == ["weight         gain", "across.weight  4", "head.weight    2"]


@pytest.mark.parametrize(
    "derive", [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_computed_weight(derive):
    net = Net(by_head, head=derive(nn.Linear(8, 6, bias=False)))
    expected = 4 * net.head(torch.eye(8))
    assert_close(sr.gate_model(net, X, **QUARTER).head(torch.eye(8)), expected)
    if parametrize.is_parametrized(net.head):
        parametrize.remove_parametrizations(net.head, "weight")
        assert_close(net.head(torch.eye(8)), expected)
    assert type(sr.ungate(net).head) is nn.Linear


class TwoWays(Raw):
    def stream(self, spikes):
        return spikes @ self.w


def clamping(spikes, w):
    w.data.clamp_(min=0)
    return spikes @ w


@pytest.mark.parametrize(
    "net",
    [
        lambda: Net(by_head, head=Raw(lambda spikes, w: spikes @ w.sign())),
        lambda: Net(by_head, head=Raw(clamping)),
        lambda: Net(by_head, head=TwoWays(torch.matmul)),
        lambda: Net(lambda net, x, a, b, v: F.linear(b, net.head.weight), head=nn.Linear(8, 6)),
    ],
)
def test_a_layer_whose_reader_cannot_take_a_gain_is_left_open(net):
    net = sr.gate_model(net(), X.repeat(3, 1, 1))
    assert not net.a.rhythm.is_always_on
    assert net.b.rhythm.is_always_on
    assert "cannot be given a gain" in sr.summary(net)
    assert [key for key in net.state_dict() if key.endswith("_gain")] == ["across.weight_gain"]


def test_a_module_with_a_gain_keeps_its_attributes_and_its_signature():
    net = gated("matmul")
    result = net(X)
    assert torch.equal(net.head.last, result[-1])
    assert isinstance(net.head.w, nn.Parameter)
    assert list(inspect.signature(net.head.forward).parameters) == ["spikes"]


def test_an_excluded_neuron_that_owns_the_reading_weights():
    net = gated("Norse cells", exclude="net.3")
    assert_close(net(X), gated("Norse cells")(X))


@pytest.mark.parametrize("name", ["linear", "the model's own", "dendrites"])
def test_pickles(name):
    net = gated(name)
    twin = pickle.loads(pickle.dumps(net))
    assert_close(twin(X), net(X))
    twin.load_state_dict(gated(name, gain=False).state_dict())
    assert_close(twin(X), gated(name, gain=False)(X))
    assert_close(net(X), gated(name)(X))


def test_a_model_that_is_already_compiled():
    fast = sr.compile(made("the model's own"))
    assert sr.gate_model(fast, X, **QUARTER) is fast
    assert_close(fast(X), gated("the model's own")(X))
    assert_close(sr.ungate(sr.compile(gated("the model's own")))(X), made("the model's own")(X))


def test_torch_compile_takes_it_in_one_graph():
    spikes, head, cell = torch.eye(8), gated("matmul").head, gated("Norse cells").net[3]
    assert_close(torch.compile(head, backend="eager", fullgraph=True)(spikes), 4 * head.w)
    assert_close(torch.compile(cell, backend="eager", fullgraph=True)(spikes)[1].i, cell(spikes)[1].i)
    assert isinstance(head.w, nn.Parameter)
    compiled = sr.gate_model(torch.compile(made("linear"), backend="eager"), X, **QUARTER)
    assert compiled.head.weight_gain == 4


def test_a_state_dict_decides_the_gains_unless_it_is_that_of_the_bare_model():
    with_gain, without = (gated("concatenation", gain=gain) for gain in (True, False))
    for saved, expected in [(with_gain, with_gain), (without, without), (made("concatenation"), None)]:
        for gain in (True, False):
            net, state = gated("concatenation", gain=gain), saved.state_dict()
            net.load_state_dict(state)
            assert_close(net(X), (expected or (with_gain if gain else without))(X))
            assert state.keys() == saved.state_dict().keys()


def test_a_part_of_a_model_loads_a_state_dict_without_gains():
    net, old = gated("Norse cells"), gated("Norse cells", gain=False)
    net.net.load_state_dict(old.net.state_dict())
    assert_close(net(X), old(X))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_survives_casts_and_averages(dtype):
    net = sr.gate_model(made("linear"), X, period=(3, 7), duty=0.1)
    gain = net.head.weight_gain.clone()
    assert gain == pytest.approx(net.b.rhythm.period.double().mean(), rel=2**-8)
    file = io.BytesIO()
    torch.save({key: value.to(dtype) for key, value in net.state_dict().items()}, file)
    loaded = sr.load_state_dict(made("linear"), torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(loaded.head.weight_gain, gain)
    average = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(20):
        average.update_parameters(net)
    assert_close(average(X), net(X))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="exporting a step needs PyTorch 2.14")
def test_onnx_has_it(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net = gated("concatenation").eval()
    step = sr.Step(net)
    state = step.initial_state(X[0])
    torch.onnx.export(step, (X[0], *state), tmp_path / "step.onnx", verbose=False)
    session, state = runtime.InferenceSession(tmp_path / "step.onnx"), [value.numpy() for value in state]
    for frame, expected in zip(X.numpy(), net(X), strict=True):
        output, *state = session.run(
            None, dict(zip([each.name for each in session.get_inputs()], [frame, *state], strict=True))
        )
        assert_close(torch.tensor(output), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "the model's own", "Norse cells"])
def test_a_single_step_has_it(name):
    net = gated(name)
    step = sr.Step(net)
    state = step.initial_state(X[0])
    for frame in X:
        output, *state = step(frame, *state)
    assert_close(output, net(X) if name == "the model's own" else net(X)[-1])
