"""The Python that people write around a loop, as parts that combine freely. Each part is made anew for each model."""

import argparse
import collections
import dataclasses
import enum
import functools
import operator
import sys
import types

import numpy as np
import snntorch as snn
import torch
from torch import nn

import snn_rhythm as sr

INPUTS, WIDTH, BATCH = 3, 5, 2


def _in(holder, name="gain"):
    return functools.partial(setattr, holder, name)


def _namespace_of(source, **names):
    exec(source, names)
    return names


def attribute(net):
    net.gain = 1.0
    return lambda: net.gain, _in(net)


def over_a_class_default(net):
    config = type("Config", (), {"gain": 1.0})()
    return lambda: config.gain, _in(config)


def class_attribute(net):
    base = type("Base", (), {"gain": 1.0})
    config = type("Config", (base,), {})()
    return lambda: config.gain, _in(base)


def absent_at_first(net):
    return lambda: getattr(net, "gain", 1.0), _in(net)


def by_a_computed_name(net):
    net.gain_0 = 1.0
    return lambda: getattr(net, f"gain_{len(net.head.bias) - 2}"), _in(net, "gain_0")


def by_attrgetter(net):
    net.options = argparse.Namespace(gain=1.0)
    return lambda: operator.attrgetter("options.gain")(net), _in(net.options)


def through_vars(net):
    config = types.SimpleNamespace(gain=1.0)
    return lambda: sum(vars(config).values()), _in(config)


def in_place_of_another(net):
    net.spare_setting = None
    return lambda: getattr(net, "gain", 1.0), lambda gain: (vars(net).pop("spare_setting", 0), _in(net)(gain))


def by_format(net):
    net.gain = 1.0
    return lambda: float("{0.gain}".format(net)), _in(net)  # noqa: UP030, UP032


def by_equality(net):
    config, default = types.SimpleNamespace(level=1.0), types.SimpleNamespace(level=1.0)
    return lambda: 1.0 if config == default else 2.0, _in(config, "level")


def slot(net):
    config = dataclasses.make_dataclass("Config", ["gain"], slots=True)(1.0)
    return lambda: dataclasses.astuple(config)[0], _in(config)


def through_a_property(net):
    config = type("Config", (), {"gain": property(lambda self: self._gain)})()
    config._gain = 1.0
    return lambda: config.gain, _in(config, "_gain")


def nested_containers(net):
    net.options = {"layers": [{"gain": 1.0}]}
    return lambda: net.options["layers"][-1]["gain"], lambda gain: net.options["layers"].append({"gain": gain})


def chain_map(net):
    config = collections.ChainMap({}, {"gain": 1.0})
    return lambda: config["gain"], functools.partial(config.__setitem__, "gain")


def global_variable(net):
    names = _namespace_of("GAIN = 1.0\ndef read(): return GAIN")
    return names["read"], functools.partial(names.__setitem__, "GAIN")


def shadowed_builtin(net):
    names = _namespace_of("def read(): return abs(-1.0)")
    return names["read"], lambda gain: names.update(abs=lambda _: gain)


def closure(net):
    gain = 1.0

    def change(new):
        nonlocal gain
        gain = new

    return lambda: gain, change


def default_argument(net):
    def read(gain=1.0):
        return gain

    return read, lambda gain: setattr(read, "__defaults__", (gain,))


def reloaded_function(net):
    read = _namespace_of("def read(): return 1.0")["read"]
    return read, lambda gain: setattr(read, "__code__", _namespace_of(f"def read(): return {gain}")["read"].__code__)


def function_attribute(net):
    def read():
        return read.gain

    read.gain = 1.0
    return read, _in(read)


def partial_keywords(net):
    read = functools.partial(lambda gain: gain, gain=1.0)
    return read, lambda gain: read.keywords.update(gain=gain)


def imported_inside(net):
    module = sys.modules.setdefault(name := f"habit_{net.side}", types.ModuleType(name))
    module.GAIN = 1.0
    return _namespace_of(f"def read():\n import {name}\n return {name}.GAIN")["read"], _in(module, "GAIN")


def enum_member(net):
    mode = enum.Enum("Mode", {str(gain): gain for gain in (1.0, 0.5, 2.0)})
    net.mode = mode(1.0)
    return lambda: net.mode.value, lambda gain: setattr(net, "mode", mode(gain))


def numpy_array(net):
    gains = np.ones(2)
    return lambda: float(gains.mean()), gains.fill


def value_of_a_buffer(net):
    net.register_buffer("gain", torch.tensor(1.0))
    return lambda: net.gain.item(), lambda gain: net.gain.data.fill_(gain)


def attribute_of_a_parameter(net):
    return lambda: getattr(net.head.weight, "gain", 1.0), _in(net.head.weight)


def learning_rate(net):
    net.optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    return lambda: net.optimizer.param_groups[0]["lr"], lambda gain: net.optimizer.param_groups[0].update(lr=gain)


def layer_setting(net):
    net.drop = nn.LeakyReLU(1.0)
    return lambda: net.drop.negative_slope, _in(net.drop, "negative_slope")


def behind_a_cache(net):
    config = functools.lru_cache(lambda: {"gain": 1.0})
    return lambda: config()["gain"], lambda gain: config().update(gain=gain)


def from_an_iterator(net):
    gains = [1.0] * 9
    stream = iter(gains)
    return lambda: next(stream, 1.0), lambda gain: gains.__setitem__(slice(None), [gain] * 9)


SETTINGS = [
    *(attribute, over_a_class_default, class_attribute, absent_at_first, by_a_computed_name, by_attrgetter),
    *(through_vars, slot, through_a_property, nested_containers, chain_map, global_variable, shadowed_builtin),
    *(closure, default_argument, reloaded_function, function_attribute, partial_keywords, imported_inside),
    *(enum_member, numpy_array, value_of_a_buffer, attribute_of_a_parameter, learning_rate, layer_setting),
    *(in_place_of_another, by_format, by_equality, behind_a_cache, from_an_iterator),
]
USES = ["on the input", "in the loop", "in a branch", "in a surrogate"]


def transposed_copy(x):
    x = x.transpose(0, 1).contiguous()
    x /= 2
    return x.transpose(0, 1)


def edited_view(x):
    x[0] *= 2
    return x


def clamped(x):
    return x.clamp_(0.5, 2.5)


def edited_after_reading(x):
    y = x + 1
    x.mul_(0.5)
    return y - x


def masked_copy(x):
    x = x.clone()
    x[x < 1] = 0
    return x


def reshaped_then_edited(x):
    x.reshape(len(x), -1).sub_(0.25)
    return x


def wrapped(x):
    return torch.autograd.Variable(x * 1) + torch.Tensor([0.1, 0.2, 0.3])


def checked(x):
    assert not torch.isnan(x).any()
    return x if x.mean() > 1.5 else x + 0.5


def encoded(x):
    return 3 * torch.bernoulli(x / 3)


INPUT_HABITS = [
    *(lambda x: x, transposed_copy, edited_view, clamped, edited_after_reading, masked_copy, reshaped_then_edited),
    *(wrapped, checked, encoded),
]


def no_record(net):
    return lambda y: None, lambda: None


def counter(net):
    net.calls = 0

    def keep(y):
        net.calls += len(y)

    return keep, lambda: net.calls


def counter_that_is_read(net):
    net.calls = 0

    def keep(y):
        net.calls += 1
        net.is_late = net.calls > 2

    return keep, lambda: (net.calls, net.is_late)


def counter_that_starts_anew(net):
    net.rows = 0

    def keep(y):
        net.rows = 0
        net.rows += len(y)

    return keep, lambda: net.rows


def total_of_numbers(net):
    net.total = 0

    def keep(y):
        net.total += y.abs().sum().item()

    return keep, lambda: net.total


def history(net):
    net.history = []
    return lambda y: net.history.append(y.detach().mean()), lambda: list(net.history)


def history_of_numbers(net):
    net.history = []
    return lambda y: net.history.append(y.mean().item()), lambda: list(net.history)


def history_that_the_caller_clears(net):
    seen = {"y": collections.deque(maxlen=3)}
    return lambda y: seen["y"].append(y), lambda: (list(seen["y"]), seen["y"].clear())


def newest(net):
    def keep(y):
        net.newest, net.is_fresh = y, True

    return keep, lambda: (net.newest, net.is_fresh, setattr(net, "is_fresh", False))


def running_buffer(net):
    net.register_buffer("running", torch.zeros(()))
    return lambda y: net.running.mul_(0.5).add_(y.detach().mean()), lambda: net.running.clone()


def on_a_class(net):
    monitor = type("Monitor", (), {})
    return lambda y: setattr(monitor, "newest", y.detach()), lambda: monitor.newest


def in_a_global(net):
    names = _namespace_of("def keep(y):\n global NEWEST\n NEWEST = y")
    return names["keep"], lambda: names["NEWEST"]


def in_an_array(net):
    counts = np.zeros(2)
    return lambda y: np.add(counts, 1, out=counts), lambda: counts.tolist()


def two_new_tensors(net):
    def keep(y):
        net.pair = [torch.zeros(2) for _ in range(2)]

    return keep, lambda: (net.pair[0].add_(1).clone(), net.pair[1].clone())


RECORDS = [
    *(no_record, counter, counter_that_is_read, total_of_numbers, history, history_of_numbers),
    *(
        counter_that_starts_anew,
        history_that_the_caller_clears,
        newest,
        running_buffer,
        on_a_class,
        in_a_global,
        in_an_array,
        two_new_tensors,
    ),
]
PLACES = ["after the loop", "in the loop", "in a hook"]

RESULTS = {
    "stack": lambda net, zs: torch.stack([net.head(z) for z in zs]),
    "sum": lambda net, zs: sum(net.head(z) for z in zs) / len(zs),
    "list": lambda net, zs: [net.head(z) for z in zs],
    "last": lambda net, zs: [
        net.head(z) / z.sum(1, keepdim=True).clamp(min=t // (len(zs) - 1)) for t, z in enumerate(zs)
    ][-1],
    "two heads": lambda net, zs: [torch.stack([head(z) for z in zs]) for head in (net.head, net.spare)],
    "detached too": lambda net, zs: {
        "y": net.head(torch.stack(zs)).mean(0),
        "z": torch.stack([z.detach() for z in zs]),
    },
    "hidden too": lambda net, zs: (net.head(hidden := torch.stack(zs, 1)).amax(1), hidden),
}
NEURONS = ["explicit", "hidden", "carried", "norse", "inline"]


@dataclasses.dataclass(frozen=True)
class Form:
    setting: object = attribute
    use: str = "on the input"
    input_habit: object = INPUT_HABITS[0]
    record: object = no_record
    place: str = "after the loop"
    result: str = "stack"
    neurons: str = "explicit"
    is_gated: bool = True


class Model(nn.Module):
    def __init__(self, form, side):
        super().__init__()
        self.form, self.side = form, side
        self.into, self.head, self.spare = nn.Linear(INPUTS, WIDTH), nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 2)
        self.read, self.change = form.setting(self)
        self.keep, self.kept = form.record(self)
        self.fire = surrogate(self.read if form.use == "in a surrogate" else lambda: 1.0)
        if form.neurons == "norse":
            import norse.torch as norse

            self.lif = norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.03)))
        elif form.neurons != "inline":
            self.lif = snn.Leaky(0.8, 0.4, self.fire, init_hidden=form.neurons != "explicit", learn_beta=True)
        if form.is_gated and form.neurons != "inline":
            sr.gate(self.lif, sr.Rhythm(WIDTH, period=(2, 4), duty=0.5))
        if form.place == "in a hook":
            self.into.register_forward_hook(lambda _, __, y: (self.keep(y), None)[1])

    def forward(self, x):
        form, state, zs = self.form, None, []
        x = form.input_habit(x)
        if form.use == "on the input":
            x = x * self.read()
        elif form.use == "in a branch" and self.read() > 1:
            x = x.flip(0)
        if form.neurons == "explicit":
            state = self.lif.reset_mem()
        elif form.neurons == "hidden":
            sr.reset(self)
        elif form.neurons == "carried":
            self.lif.mem = self.lif.mem.detach()
        for frame in x:
            z, state = self.step(self.into(frame) * (self.read() if form.use == "in the loop" else 1), state)
            zs.append(z)
            if form.place == "in the loop":
                self.keep(z)
        if form.place == "after the loop":
            self.keep(zs[-1])
        return RESULTS[form.result](self, zs)

    def step(self, current, state):
        if self.form.neurons == "inline":
            potential = current if state is None else 0.8 * state + current
            spikes = self.fire(potential - 0.4)
            return spikes, potential * (1 - spikes)
        return (self.lif(current), None) if self.form.neurons in ("hidden", "carried") else self.lif(current, state)


def surrogate(slope):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, grad):
            return grad / (1 + slope() * ctx.saved_tensors[0].abs()) ** 2

    return Spike.apply


def five_calls(form, is_compiled, changes, lengths, seed):
    """Everything that a caller can see of five calls. `changes` says before which of them the setting changes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = Model(form, is_compiled)
        net, seen = sr.compile(model) if is_compiled else model, []
        for number, steps in enumerate(lengths):
            if number in changes:
                model.change(changes[number])
            x = 3 * torch.rand(steps, BATCH, INPUTS)
            leaves = torch.utils._pytree.tree_leaves(net(x))
            model.zero_grad()
            leaves[0 if form.result != "list" else -1].square().sum().backward()
            gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
            state = [model.lif.mem + 0] if hasattr(getattr(model, "lif", None), "mem") else []
            flags = [leaf.requires_grad for leaf in leaves]
            seen.append((leaves, flags, gradients, x, model.kept(), state, torch.rand(())))
    return seen, net
