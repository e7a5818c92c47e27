"""`compile` against the plain call of the same model."""

import copy
import dataclasses
import io
import pickle
import random
import types

import norse.torch as norse
import numpy as np
import pytest
import snntorch as snn
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pairs import INPUTS, RHYTHM, WIDTH, Pair, inputs, recordings
from snntorch import utils
from torch import nn
from torch.nn import functional as F

import snn_rhythm as sr


class Generated(nn.Module):
    """A loop in any mix of the forms that people write."""

    def __init__(self, host, source, link, gathering, reduction, records_potentials):
        super().__init__()
        vars(self).update(host=host, source=source, link=link, gathering=gathering, reduction=reduction)
        self.records_potentials = records_potentials
        make = {
            "explicit": lambda: snn.Leaky(0.8, threshold=0.4, learn_beta=True),
            "hidden": lambda: snn.Leaky(0.8, threshold=0.4, learn_beta=True, init_hidden=True),
            "norse": lambda: norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.05))),
        }[host]
        self.a, self.one = nn.Linear(INPUTS, WIDTH), make()
        self.b, self.two = nn.Linear(WIDTH + INPUTS * (link == "concatenation"), WIDTH), make()
        self.back, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def step(self, neuron, x, state):
        if self.host == "hidden":
            return neuron(x), neuron.mem
        return neuron(x, state)

    def forward(self, x):
        steps, batch = x.shape[:2]
        if self.host == "hidden":
            utils.reset(self)
        first, second = (neuron.init_leaky() if self.host == "explicit" else None for neuron in (self.one, self.two))
        frames, w, potentials = x.transpose(0, 1).contiguous(), torch.zeros(batch, WIDTH), []
        gathered = {"list": [], "rows": torch.zeros(batch, steps, 2)}.get(self.gathering, 0)
        for t in range(steps):
            frame = frames[:, t, :] if self.source == "batch first" else x[0 if self.source == "still" else t]
            current = self.a(frame)
            if self.link in ("feedback", "learned feedback"):
                current = current - (0.5 * w if self.link == "feedback" else self.back(w))
            z, first = self.step(self.one, current, first)
            w, second = self.step(
                self.two, self.b(torch.cat([z, frame], 1) if self.link == "concatenation" else z), second
            )
            y = self.head(z + w if self.link == "skip" else w)
            if self.records_potentials:
                potentials.append(second.v if self.host == "norse" else second)
            if self.gathering == "list":
                gathered.append(y)
            elif self.gathering == "rows":
                gathered[:, t] = y
            elif self.gathering == "sum":
                gathered += y
            else:
                gathered = y
        if self.gathering in ("list", "rows"):
            gathered = torch.stack(gathered, dim=1) if self.gathering == "list" else gathered
            gathered = REDUCTIONS[self.reduction](gathered)
        return gathered, torch.stack(potentials) if potentials else None


REDUCTIONS = {
    "none": lambda y: y,
    "sum": lambda y: y.sum(1),
    "mean": lambda y: torch.mean(y, dim=1),
    "max": lambda y: y.max(1).values,
    "last": lambda y: y[:, -1],
    "tail": lambda y: y[:, -2:].softmax(-1),
}


@settings(max_examples=60)
@given(
    form=st.tuples(
        st.sampled_from(["explicit", "hidden", "norse"]),
        st.sampled_from(["time first", "batch first", "still"]),
        st.sampled_from(["chain", "skip", "concatenation", "feedback", "learned feedback"]),
        st.sampled_from(["list", "rows", "sum", "last"]),
        st.sampled_from(list(REDUCTIONS)),
        st.booleans(),
    ),
    gated=st.booleans(),
    steps=st.integers(2, 11),
    batch=st.integers(1, 5),
)
def test_generated_loops_are_fused_and_right(form, gated, steps, batch):
    pair = Pair(lambda: Generated(*form), gated=gated, layers=["one", "two"])
    for seed in range(3):
        pair.check(inputs(steps, batch, seed))
    rows = {row.name: row.engine for row in pair.fast.explain(inputs(steps, batch))}
    assert (rows["one"], rows["b"], rows["two"]) == ("fused",) * 3


class Net(nn.Module):
    """Two layers. Each test gives it a loop."""

    def __init__(self, loop):
        super().__init__()
        self.a, self.one = nn.Linear(INPUTS, WIDTH), snn.Leaky(0.8, threshold=0.4, learn_beta=True)
        self.b, self.two = nn.Linear(WIDTH, WIDTH), snn.Leaky(0.9, threshold=0.3)
        self.norm, self.head, self.gain, self.loop = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2), 1.0, loop

    def forward(self, x, *args):
        return self.loop(self, x, *args)

    def run(self, x, before=lambda t, x: x, between=lambda t, z: z, edit=lambda spk, mem: mem):
        first, second = self.one.init_leaky(), self.two.init_leaky()
        for t, frame in enumerate(x):
            z, first = self.one(self.a(before(t, frame)), first)
            first = edit(z, first)
            w, second = self.two(self.b(between(t, z)), second)
            yield self.head(w)


def stacked(**options):
    return lambda net, x: torch.stack([*net.run(x, **options)])


def with_a_mask_drawn_before(net, x):
    mask = torch.rand(x.shape[1], WIDTH) < 0.7
    return torch.stack([*net.run(x, between=lambda _, z: z * mask)])


def with_another_first_step(net, x):
    first, w, total = net.one.init_leaky(), None, None
    for frame in x:
        z, first = net.one(net.a(frame) if w is None else net.a(frame) - w, first)
        w = net.two(net.b(z), None if total is not None else net.two.init_leaky())[0]
        total = net.head(w) if total is None else total + net.head(w)
    return total


def with_a_clamped_parameter(net, x):
    net.one.beta.data.clamp_(0.1, 0.7)
    return sum(net.run(x))


def in_two_loops(net, x):
    first, second = net.one.init_leaky(), net.two.init_leaky()
    for frame in x:
        _, first = net.one(net.a(frame), first)
    return [net.two(net.b(first), second if t == 0 else None)[0] for t in range(5)]


def through(neuron, currents):
    mem = neuron.init_leaky()
    for current in currents:
        spk, mem = neuron(current, mem)
        yield spk


def in_layers(net, x):
    z = torch.stack([*through(net.one, net.a(x.transpose(0, 1)).unbind(1))], dim=-1)
    currents = net.b(2 * z.permute(2, 0, 1)) + net.a(x)
    return net.head(torch.stack([*through(net.two, currents)])).mean(0), z


def with_time_folded(net, x):
    z = torch.stack([*through(net.one, net.a(x.flatten(0, 1)).view(len(x), -1, WIDTH))], dim=1)
    currents = net.b(z.reshape(-1, WIDTH))
    return torch.stack([*through(net.two, currents.view(-1, len(x), WIDTH).transpose(0, 1))]), currents


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: dict


FUSED = {
    "the step's number between layers": stacked(between=lambda t, z: z * (t % 3)),
    "the step's number before them": stacked(before=lambda t, x: x * (t < 4)),
    "a warm-up": lambda net, x: sum(t * y for t, y in enumerate(net.run(x)) if t > 3),
    "a window of the input": lambda net, x: sum(net.run([x[t : t + 2].mean(0) for t in range(len(x) - 1)])),
    "reversed time": lambda net, x: sum(net.run([x[-1 - t] for t in range(len(x))])),
    "a BatchNorm in training": lambda net, x: stacked(between=lambda _, z: net.norm(z))(net, x),
    "a softmax": stacked(between=lambda _, z: z.softmax(1)),
    "random encoding": stacked(before=lambda _, x: torch.bernoulli(x / 3)),
    "a mask drawn before the loop": with_a_mask_drawn_before,
    "an edited state": stacked(edit=lambda spk, mem: mem * (1 - spk)),
    "a detached state": stacked(edit=lambda _, mem: mem.detach()),
    "an edit in place": stacked(between=lambda _, z: F.relu((z - 0.5).mul_(3), inplace=True)),
    "a slice of the spikes": stacked(between=lambda _, z: torch.cat([z[:, 2:], 1 - z[:, :2]], 1)),
    "another first step": with_another_first_step,
    "a parameter clamped in place": with_a_clamped_parameter,
    "an encoder and a decoder": in_two_loops,
    "rows joined by cat": lambda net, x: torch.cat([y.unsqueeze(0) for y in net.run(x)]),
    "weights applied to all steps at once": in_layers,
    "time folded into the batch": with_time_folded,
    "a repeated input": lambda net, x: sum(through(net.one, net.a(x[0].repeat(len(x), 1, 1)))),
    "a dataclass": lambda net, x: vars(Result(sum(steps := [*net.run(x)]), {"steps": steps})),
}


def with_an_early_exit(net, x):
    total = 0
    for y in net.run(x):
        total = total + y
        if total.abs().max() > 1:
            break
    return total


def with_a_counter(net, x):
    net.gain += 0.1
    return sum(net.run(net.gain * x))


def with_a_view_edited(net, x):
    total = torch.zeros(x.shape[1], 2)
    column = total[:, 0]
    for y in net.run(x):
        column += y[:, 1]
    return total


def with_numpy_noise(net, x):
    return sum(net.run(x, before=lambda _, x: x + torch.from_numpy(np.random.rand(INPUTS)).float()))


PLAIN = {
    "Python reads the value": with_an_early_exit,
    "uses a view of it": with_a_view_edited,
    "random numbers from NumPy": with_numpy_noise,
    "it calls random": lambda net, x: sum(net.run(x * random.random())),
    "it calls print": lambda net, x: print("step") or sum(net.run(x)),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_cannot_be_fused_costs_only_its_own_part(name):
    pair = Pair(lambda: Net(FUSED[name]), layers=["one", "two"])
    for x in (inputs(), inputs(seed=1), inputs(12, 2), inputs()):
        pair.check(x)
    pair.change(nn.Module.eval)
    with torch.no_grad():
        pair.check(inputs())


@pytest.mark.parametrize("loop", [in_layers, with_time_folded])
@pytest.mark.parametrize("batch", [1, 3])
def test_weights_outside_the_loop_are_fused_too(loop, batch):
    pair = Pair(lambda: Net(loop), layers=["one", "two"])
    pair.check(inputs(batch=batch))
    assert {row.engine for row in pair.fast.explain(inputs(batch=batch)) if row.name in ("a", "b")} == {"fused"}


ON_WHOLE_SEQUENCES = {
    "batch first and back": lambda net, z: net.b(z.transpose(0, 1)).permute(1, 0, 2),
    "time last and back": lambda net, z: (2 * z.movedim(0, -1)).movedim(-1, 0),
    "folded": lambda net, z: net.b(z.flatten(0, 1)).unflatten(0, z.shape[:2]),
    "folded, and unfolded another way": lambda net, z: net.b(z.transpose(0, 1).reshape(-1, WIDTH)).view(z.shape),
    "transposed, and viewed as before": lambda net, z: z.transpose(0, 2).reshape(z.shape),
    "a norm over all steps": lambda net, z: net.norm(z.flatten(0, 1)).view_as(z),
    "a norm that keeps nothing": lambda net, z: F.batch_norm(z.flatten(0, 1), None, None, training=True).view_as(z),
    "a norm with time as its length": lambda net, z: net.norm(z.permute(1, 2, 0)).permute(2, 0, 1),
    "pooled over time": lambda net, z: F.avg_pool1d(z.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1),
    "a ramp": lambda net, z: z * torch.arange(len(z))[:, None, None],
    "a gain per sample": lambda net, z: z * torch.arange(z.shape[1])[:, None],
    "less its mean": lambda net, z: z - z.mean(0),
    "its mean, repeated": lambda net, z: z.mean(0).expand_as(z) + z[-1:].repeat(len(z), 1, 1),
    "reversed": lambda net, z: z + z.flip(0),
    "used twice": lambda net, z: z + net.b(z).relu(),
}


@settings(max_examples=40)
@example(names=["a ramp", "a norm that keeps nothing", "folded"], shape=(4, 2), training=True)
@given(
    names=st.lists(st.sampled_from(list(ON_WHOLE_SEQUENCES)), min_size=3, max_size=3),
    shape=st.sampled_from([(WIDTH, WIDTH), (WIDTH, 1), (4, 2), (3, WIDTH)]),
    training=st.booleans(),
)
def test_generated_calls_on_whole_sequences(names, shape, training):
    """Time, batch and width may be equal, so that only their places tell them apart."""
    before, between, after = map(ON_WHOLE_SEQUENCES.get, names)

    def loop(net, x):
        z = torch.stack([*through(net.one, before(net, net.a(x)))])
        y = after(net, torch.stack([*through(net.two, between(net, z))]))
        return y.sum(0), y.mean(1), y.max(2).values

    pair = Pair(lambda: Net(loop).train(training), layers=["one", "two"])
    pair.change(lambda net: net.a.bias.requires_grad_(False))  # A norm leaves it only rounding errors.
    pair.check(inputs(*shape))


@pytest.mark.parametrize("reason", PLAIN)
def test_what_cannot_be_recorded_runs_plainly_and_says_why(reason, capsys):
    pair = Pair(lambda: Net(PLAIN[reason]), "auto")
    for seed in range(3):
        results = []
        for net in (pair.fast, pair.plain):
            random.seed(seed), np.random.seed(seed)
            results.append((net(inputs(seed=seed)), capsys.readouterr().out))
        assert torch.equal(results[0][0], results[1][0])
        assert results[0][1] == results[1][1]
    assert reason in pair.fast.explain(inputs())[0].reason
    with pytest.raises(sr.NotFusableError, match=reason):
        sr.compile(pair.model, "fused")(inputs())


def test_explain_gives_the_users_line():
    fast = Pair(lambda: Net(FUSED["a softmax"])).fast
    (row,) = [row for row in fast.explain(inputs()) if row.layer == "softmax"]
    assert (row.engine, row.name) == (
        "reference",
        f"test_compile.py:{FUSED['a softmax'].__closure__[0].cell_contents['between'].__code__.co_firstlineno}",
    )
    assert "state_mem" in fast.explain(inputs()).kernels


def test_a_model_that_changes_itself_at_every_call_stays_right():
    pair = Pair(lambda: Net(with_a_counter), "auto")
    for _ in range(12):
        pair.check(inputs())
    assert pair.model.gain == pair.plain.gain
    assert "changes with every call" in pair.fast.explain(inputs())[0].reason


SCALE = 1.0
CONFIG = types.SimpleNamespace(steps=7, gains={"input": [1.0]}, table=np.ones(INPUTS, dtype=np.float32))
SHIFT = torch.zeros(INPUTS)


class Settings:
    skip = 0


def configured(net, x, gain=1.0):
    x = SCALE * gain * net.gain * CONFIG.gains["input"][0] * x * torch.tensor(CONFIG.table) + SHIFT
    return sum(net.run(x[Settings.skip : CONFIG.steps])) * (2 if net.one.threshold > 0.5 else 1)


def test_whatever_the_call_reads_may_change(monkeypatch):
    pair, table, shift = Pair(lambda: Net(configured)), CONFIG.table.copy(), torch.ones(INPUTS)
    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.5),
        lambda: monkeypatch.setitem(globals(), "SHIFT", shift),
        lambda: shift.mul_(2),
        lambda: monkeypatch.setattr(CONFIG, "steps", 5),
        lambda: monkeypatch.setitem(CONFIG.gains, "input", [2.0]),
        lambda: CONFIG.gains["input"].insert(0, 3.0),
        lambda: monkeypatch.setattr(CONFIG, "table", table),
        lambda: table.fill(0.3),
        lambda: monkeypatch.setattr(Settings, "skip", 2),
        lambda: pair.change(lambda net: setattr(net, "gain", 1.7)),
        lambda: pair.change(lambda net: net.one.threshold.data.fill_(0.6)),
        lambda: pair.change(lambda net: setattr(net, "loop", FUSED["a softmax"])),
        lambda: pair.change(lambda net: net.b.register_forward_hook(lambda _, __, y: -y)),
        lambda: pair.change(lambda net: net.a.requires_grad_(False)),
        lambda: pair.change(sr.ungate),
    ]
    pair.check(inputs(), 0.7)
    for change in changes:
        pair.check(inputs()), pair.check(inputs())
        change()
    pair.check(inputs())


def test_a_plan_is_made_once(monkeypatch):
    fast = Pair(lambda: Net(stacked())).fast
    fast(inputs()), fast(inputs())
    made = recordings(monkeypatch)
    optimizer = torch.optim.SGD(fast.parameters(), 0.1)
    for seed in range(3):
        fast(inputs(seed=seed)).sum().backward()
        optimizer.step()
        fast.load_state_dict(fast.state_dict())
    assert not made


def test_records_on_the_model_are_kept():
    def recording(net, x):
        net.rates = []
        net.last = sum(net.run(x, between=lambda _, z: net.rates.append(z.mean()) or z))
        return net.last

    pair = Pair(lambda: Net(recording))
    for seed in range(3):
        pair.check(inputs(seed=seed), also=lambda net: (net.rates, net.last, net.one.mem, net.one.clock))
    assert pair.fast.rates is pair.model.rates


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.lif = nn.Linear(INPUTS, WIDTH), snn.RLeaky(0.8, linear_features=WIDTH, init_hidden=True)
        self.cells = norse.SequentialState(nn.Linear(WIDTH, WIDTH), norse.LIF(), norse.LILinearCell(WIDTH, 2))

    def forward(self, x, state=None):
        snn.RLeaky.detach_hidden()
        spikes, states = self.cells[1](9 * self.cells[0](torch.stack([self.lif(self.a(frame)) for frame in x])), state)
        return spikes, states


def test_state_and_its_clock_are_carried_from_call_to_call():
    pair, states = Pair(Carrying, layers=["lif", "cells.1"]), [None, None]
    for steps in (7, 7, 7, 4, 7):
        results = [
            net(inputs(steps, seed=steps), state) for net, state in zip((pair.fast, pair.plain), states, strict=True)
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        states = [type(state)(*(field.detach() for field in state)) for _, state in results]
    assert pair.model.lif.clock == states[0].t == 32
    assert results[0][0].any()


def test_dropout_in_the_loop_keeps_its_distribution():
    def dropped(net, x):
        spikes = [net.one(frame[:, :1].expand(-1, WIDTH) + 9)[0] for frame in x]
        return torch.stack([F.dropout(z, 0.25, net.training) for z in spikes])

    fast = Pair(lambda: Net(dropped), gated=False).fast
    first, second = fast(inputs(50, 20)), fast(inputs(50, 20))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first > 0).float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert (first != second).float().mean().item() == pytest.approx(0.375, abs=0.03)
    assert fast.eval()(inputs(50, 20)).all()


def test_a_neuron_written_by_hand_is_fused():
    spike = sr.surrogates.Triangular()

    def loop(net, x):
        v, spikes = torch.zeros(x.shape[1], WIDTH), []
        for y in net.run(x):
            v = 0.9 * v + y[:, :1]
            spikes.append(spike(v - 0.2))
            v = v * (1 - spikes[-1])
        return torch.stack(spikes)

    pair = Pair(lambda: Net(loop))
    pair.check(inputs())
    assert {row.engine for row in pair.fast.explain(inputs())} == {"fused"}


def test_a_function_and_a_method():
    net = sr.gate_model(Net(stacked()), **RHYTHM)
    expected = net(inputs())
    for fast in (sr.compile(lambda x: net(x), "fused"), sr.compile(net.forward, "fused")):
        torch.testing.assert_close(fast(inputs()), expected)
        assert "fused" in str(fast.explain(inputs()))
    with pytest.raises(TypeError, match="a module or a function"):
        sr.compile(3)
    with pytest.raises(sr.NotFusableError, match="loop over time"):
        sr.compile(net.one, "fused")(inputs()[0, :, :1].expand(3, WIDTH))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        sr.compile(net, "fused")(inputs()[..., :3])


def summed(net, x):
    return sum(net.run(x))


def test_it_is_the_same_module_to_pytorch():
    net = sr.gate_model(Net(summed), **RHYTHM)
    net.one.spike_grad = net.two.spike_grad = sr.surrogates.Triangular()
    fast, seen = sr.compile(net), []
    with torch.no_grad():
        expected = fast(inputs())
    assert isinstance(fast, Net)
    assert [*map(id, fast.parameters())] == [*map(id, net.parameters())]
    file = io.BytesIO()
    torch.save(fast, file)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert twin.a.weight is not net.a.weight
        assert "fused" in str(twin.explain(inputs()))
        torch.testing.assert_close(twin(inputs()), expected)
    fast.register_forward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close(torch.compile(fast, backend="eager")(inputs()), expected)
    assert seen == [1]
    assert not fast.eval().training and not net.training


def test_a_step_of_meta_learning():
    def outer_gradient(net, model):
        weights = dict(model.named_parameters())
        inner = torch.autograd.grad(
            net(inputs()).square().mean(), [*weights.values()], create_graph=True, materialize_grads=True
        )
        adapted = {name: weight - 0.1 * grad for (name, weight), grad in zip(weights.items(), inner, strict=True)}
        loss = torch.func.functional_call(net, adapted, inputs(seed=1)).square().mean()
        return torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)

    pair = Pair(lambda: Net(summed))
    torch.testing.assert_close(
        outer_gradient(pair.fast, pair.model), outer_gradient(pair.plain, pair.plain), rtol=1e-4, atol=1e-5
    )


def test_weights_shared_among_positions(monkeypatch):
    from snn_rhythm.compiler.backends.cpu import backend

    monkeypatch.setattr(backend, "prefers_pytorch", lambda *_: False)
    pair, x = Pair(lambda: Net(stacked()), layers=["one", "two"]), inputs(9, 30).view(9, 3, 2, 5, INPUTS)
    pair.check(x)
    assert {row.engine for row in pair.fast.explain(x)} == {"fused"}


class Convolutional(nn.Module):
    def __init__(self, rank, options, pooling, pools_first, has_norm):
        super().__init__()
        conv, norm = (nn.Conv1d, nn.BatchNorm1d) if rank == 1 else (nn.Conv2d, nn.BatchNorm2d)
        pool = getattr(nn, f"{pooling}Pool{rank}d")(2)
        block = [pool, snn.Leaky(0.8, threshold=0.2, init_hidden=True)][:: 1 if pools_first else -1]
        self.net = nn.Sequential(
            *(conv(2, 4, 3, padding=1), *[norm(4)] * has_norm, *block),
            *(conv(4, 6, **options), snn.Leaky(0.8, threshold=0.1, init_hidden=True), nn.Flatten(), nn.LazyLinear(2)),
        )
        self.net(torch.ones(2, 2, *[12] * rank))

    def forward(self, x):
        utils.reset(self.net)
        return torch.stack([self.net(frame) for frame in x])


@settings(max_examples=30)
@given(
    form=st.tuples(
        st.integers(1, 2),
        st.one_of(
            st.fixed_dictionaries(
                {"kernel_size": st.integers(1, 3)},
                optional=dict.fromkeys(["stride", "padding", "dilation", "groups"], st.integers(1, 2)),
            ),
            st.just({"kernel_size": 2, "padding": "same"}),
        ),
        st.sampled_from(["Max", "Avg"]),
        st.booleans(),
        st.booleans(),
    ),
    per_channel=st.booleans(),
    training=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_generated_convolutions(form, per_channel, training):
    from snn_rhythm.compiler.backends.cpu import backend

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "prefers_pytorch", lambda *_: False)  # At this size it would take them all.
        pair = Pair(lambda: Convolutional(*form).train(training), per_channel=per_channel)
        pair.change(lambda net: net.net[0].bias.requires_grad_(False))  # A BatchNorm leaves it only rounding errors.
        x = torch.randn(6, 3, 2, *[12] * form[0], generator=torch.Generator().manual_seed(0))
        pair.check(x)
        assert [row.engine for row in pair.fast.explain(x) if "Conv" in row.layer][-1] == "fused"
        for model in (pair.plain, pair.model):
            model.net.eval()
        torch.testing.assert_close(
            sr.Sequential(*pair.model.net, engine="fused")(x), pair.plain(x), rtol=1e-4, atol=1e-4
        )


def test_a_starting_state_that_is_also_returned_is_the_callers_own():
    lif = sr.gate(snn.Leaky(0.9), sr.Rhythm(**RHYTHM))

    def loop(x):
        start = mem = torch.zeros(3, INPUTS)
        for step in x:
            _, mem = lif(step, mem)
        return start, mem

    fast, x = sr.compile(loop, "fused"), inputs()
    fast(x)[0].add_(5)
    torch.testing.assert_close(fast(x), loop(x))
