"""`Step` against the network's own call, in PyTorch and exported."""

import copy

import norse.torch as norse
import numpy as np
import pytest
import snntorch as snn
import torch
from catalogue import ALL
from snntorch import utils
from torch import nn

import snn_rhythm as sr

RHYTHM = {"period": (2, 7), "duty": 0.5}
pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning"),
    pytest.mark.skipif(torch.__version__ < "2.14", reason="exporting needs PyTorch 2.14"),
]


def inputs(steps=12, batch=4, *features):
    return 3 * torch.rand(steps, batch, *features or (4,), generator=torch.Generator().manual_seed(steps))


def looped(step, x, state):
    outputs = []
    for frame in x:
        y, *state = step(frame, *state)
        outputs.append(y)
    return outputs


def free_batch(state):
    batch = torch.export.Dim("batch")
    return {0: batch}, (None, *({0: batch} for _ in state[1:]))


def exported(step, frame):
    state = step.initial_state(frame)
    return torch.export.export(step, (frame, *state), dynamic_shapes=free_batch(state)).module()


def in_onnx_runtime(step, frame):
    runtime = pytest.importorskip("onnxruntime")
    state = step.initial_state(frame)
    program = torch.onnx.export(step.eval(), (frame, *state), dynamic_shapes=free_batch(state), verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *args: map(torch.as_tensor, session.run(None, dict(zip(names, map(np.asarray, args), strict=True))))


def two_hosts(*more):
    layers = nn.Linear(4, 9), snn.RLeaky(0.9, linear_features=9, threshold=0.5), norse.LIFRecurrentCell(9, 8)
    return sr.gate_model(sr.Sequential(*layers, norse.LILinearCell(8, 3), *more), **RHYTHM).eval()


def test_two_hosts_agree_in_onnx_runtime_for_300_steps_and_for_years():
    net, x = two_hosts(), inputs(300, 7)
    step = sr.Step(net)
    run, (_, *variables) = in_onnx_runtime(step, x[0, :2]), step.initial_state(x[0])
    for start in (0, 2**53 + 1):  # No floating-point type holds the second.
        expected = net.stream(x, sr.StreamState(start, {}))[0]
        y = torch.stack(looped(run, x, (torch.tensor(start), *variables)))
        torch.testing.assert_close(y, expected, rtol=0, atol=1e-4)
        assert expected.std() > 0.01


@pytest.mark.parametrize("name", ALL)
def test_every_class_exports(name):
    case = ALL[name]
    neuron = sr.gate(case.make(), sr.Rhythm(**RHYTHM), reset_on_wake=False).eval()
    step, x = sr.Step(neuron), case.scale * (inputs(16, 3, *case.shape) - 0.5)
    y = torch.stack(looped(exported(step, x[0, :2]), x, step.initial_state(x[0])))
    torch.testing.assert_close(y, sr.Sequential(neuron, engine="reference")(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.lif = snn.Leaky(0.9, threshold=0.01, init_hidden=True)

    def forward(self, x):
        return x + self.lif(x)


@pytest.mark.parametrize("kind", ["mean", "sum", "max", "last"])
def test_a_pool_gives_the_result_so_far(kind):
    net, x = two_hosts(Block(), sr.FoldTime(nn.LayerNorm(3)), sr.Pool(kind), nn.Linear(3, 2)), inputs()
    net.engine, step = "reference", sr.Step(net)
    expected = [net(x[:steps]) for steps in range(1, len(x) + 1)]
    for run in (step, exported(step, x[0, :2])):
        torch.testing.assert_close(looped(run, x, step.initial_state(x[0])), expected)


class Net(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.a, self.one, self.loop = nn.Linear(4, 6), snn.Leaky(0.8, threshold=0.5), loop
        self.two, self.head = norse.LIFRecurrentCell(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.loop(self, x)

    def run(self, frames):
        mem, state, w = self.one.init_leaky(), None, torch.zeros(len(frames[0]), 6)
        for frame in frames:
            z, mem = self.one(self.a(frame.reshape(len(frame), -1)) - w, mem)
            w, state = self.two(9 * z, state)
            yield self.head(z + w)


LOOPS = {
    "time first": (lambda net, x: torch.stack([*net.run(x)]), lambda x: x, lambda y: y[-1]),
    "batch first": (lambda net, x: torch.stack([*net.run(x.unbind(1))], 1).mean(1), lambda x: x.transpose(0, 1), None),
    "time last": (lambda net, x: sum(net.run(x.permute(2, 0, 1))).log_softmax(1), lambda x: x.permute(1, 2, 0), None),
    "two results": (lambda net, x: [(y := torch.stack([*net.run(x)])).max(0).values, y[-1]], lambda x: x, None),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_hand_written_loop_gives_the_result_so_far(name):
    loop, arranged, newest = LOOPS[name]
    net, x = sr.gate_model(Net(loop), **RHYTHM, layers=["one", "two"]), inputs()
    step = sr.Step(sr.compile(net))
    expected = [(newest or (lambda y: y))(net(arranged(x[:steps]))) for steps in range(1, len(x) + 1)]
    for run in (step, copy.deepcopy(step), exported(step, x[0, :2])):
        torch.testing.assert_close(looped(run, x, step.initial_state(x[0])), expected)


@pytest.mark.parametrize("is_still", [False, True])
@pytest.mark.parametrize("steps", [6, 25])
def test_a_fixed_number_of_steps(is_still, steps):
    net = sr.gate_model(Net(lambda net, x: sum(net.run([x if is_still else x[t] for t in range(steps)]))), **RHYTHM)
    x, step = inputs(1).expand(steps, -1, -1), sr.Step(net)
    y = looped(exported(step, x[0, :2]), x, step.initial_state(x[0]))[-1]
    torch.testing.assert_close(y, net(x[0] if is_still else x))


def test_a_convolutional_model_that_makes_one_step_per_call():
    layers = nn.Conv2d(1, 2, 3), snn.Leaky(0.8, 0.3, init_hidden=True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2)
    net, x = sr.gate_model(nn.Sequential(*layers), **RHYTHM), inputs(9, 3, 1, 6, 6)
    step = sr.Step(net)
    outputs = looped(in_onnx_runtime(step, x[0, :2]), x, step.initial_state(x[0]))
    utils.reset(net)
    torch.testing.assert_close(outputs, [net(frame) for frame in x])


def test_norse_cells_that_make_one_step_per_call():
    layers = nn.Linear(4, 6), norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.1))), norse.LILinearCell(6, 2)
    net, x = sr.gate_model(norse.SequentialState(*layers), **RHYTHM), inputs()
    step = sr.Step(net)
    y = torch.stack(looped(exported(step, x[0, :2]), x, step.initial_state(x[0])))
    torch.testing.assert_close(y, sr.Sequential(*layers, engine="reference")(x))
    assert y.any()


def test_it_follows_the_weights_and_changes_nothing():
    net, x = sr.gate_model(Net(LOOPS["time first"][0]), **RHYTHM), inputs()
    net(x[:5])
    step = sr.Step(net)
    state = step.initial_state(x[0])
    net.head.bias.data += 1
    y = torch.stack(looped(step, x, state))
    assert net.one.clock == 5
    torch.testing.assert_close(y, net(x))
    with pytest.raises(ValueError, match="all of the state"):
        step(x[0], *state[1:])


@pytest.mark.parametrize(
    ("loop", "problem"),
    [
        (lambda net, x: sum(net.run(x - x.mean(0))), "one step at a time"),
        (lambda net, x: torch.stack([*net.run(x)]).std(0), "needs later steps"),
        (lambda net, x: sum(y / len(x) for y in net.run(x)), "depends on the length"),
        (lambda net, x: sum(t * y for t, y in enumerate(net.run(x))), "not the same at every step"),
        (lambda net, x: sum(y for y in net.run(x) if y.sum() > 0), "Python reads the value"),
    ],
)
def test_what_has_no_step_is_refused(loop, problem):
    with pytest.raises(sr.NotFusableError, match=problem):
        sr.Step(sr.gate_model(Net(loop), **RHYTHM)).initial_state(inputs()[0])


EXPORTERS = {
    "export": lambda module, args: torch.export.export(module, args),
    "strict export": lambda module, args: torch.export.export(module, args, strict=True),
    "trace": lambda module, args: torch.jit.trace(module, args),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("form", ["explicit", "hidden", "norse", "spikingjelly"])
def test_other_exports_of_one_step_point_to_step(exporter, form):
    x = inputs()[0]
    if form == "spikingjelly":
        pytest.importorskip("spikingjelly")
    make, args = {
        "explicit": (lambda: snn.Leaky(0.9), (x, x.clone())),
        "hidden": (lambda: snn.Leaky(0.9, init_hidden=True), (x,)),
        "norse": (norse.LIFCell, (x, norse.LIFFeedForwardState(x.clone(), x.clone()))),
        "spikingjelly": (lambda: ALL["IFNode"].make(), (x,)),
    }[form]
    with pytest.raises(Exception, match=r"snn_rhythm\.Step"):
        EXPORTERS[exporter](sr.gate(make(), sr.Rhythm(4, **RHYTHM)), args)
