import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import snntorch as snn
import torch
from snntorch import utils
from torch import nn

import snn_rhythm as sr
from snn_rhythm.testing import check_conformance

spike = sr.surrogates.Triangular()


class Tiring(snn.Leaky):
    """Keeps adaptation in a plain attribute."""

    fatigue = 0.0

    def forward(self, input_, mem=None):
        spikes, mem = super().forward(input_ - self.fatigue, mem)
        self.fatigue = 0.8 * self.fatigue + spikes
        return spikes, mem


def test_undeclared_state_is_refused_and_declared_state_is_gated():
    with pytest.raises(sr.UnsupportedNeuronError, match=r"changes \['fatigue'\].*register"):
        sr.gate(Tiring(0.9), sr.Rhythm())(torch.ones(2, 3))

    @sr.register(state={"fatigue": "held"})
    class Declared(Tiring):
        pass

    check_conformance(lambda: Declared(0.9), (5,), fused=True)
    net = nn.Sequential(sr.gate(Declared(0.9), sr.Rhythm.always_on()))
    net(torch.full((2, 3), 5.0))
    utils.reset(net)
    assert (net[0].clock, net[0].fatigue.any()) == (0, False)


def test_state_passed_around_the_gate_is_refused():
    class Extra(snn.Leaky):
        def forward(self, input_, mem=None, trace=0):
            spikes, mem = super().forward(input_, mem)
            return spikes, mem, trace + spikes

    class Unknown(snn.LIF):
        pass

    with pytest.raises(sr.UnsupportedNeuronError, match="Declare any further state"):
        sr.gate(Extra(0.9), sr.Rhythm())(torch.ones(2, 3))
    with pytest.raises(sr.UnsupportedNeuronError, match="state of Unknown is not known"):
        sr.gate(Unknown(0.9), sr.Rhythm())


def test_a_neuron_that_only_passes_its_state():
    @sr.register(state={"v": "held", "u": "free"}, initial={"u": 0.2})
    class Quadratic(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.tensor(0.3))

        def forward(self, x, v, u):
            u = 0.9 * u + 0.1 * torch.tanh(v)
            v = v + self.gain * torch.sigmoid(v) ** 2 - u + x
            spikes = spike(v - 1)
            return spikes, v * (1 - spikes), u

    check_conformance(Quadratic, (5,), fused=True)


def test_a_neuron_that_updates_its_state_in_place():
    @sr.register(state={"v": "held"})
    class InPlace(nn.Module):
        def forward(self, x):
            self.v *= 0.9
            self.v += x
            spikes = spike(self.v - 1)
            self.v[spikes > 0] = 0.0
            return spikes

    check_conformance(InPlace, (5,), fused=True)


def test_registering_twice_or_with_a_bad_role_is_an_error():
    cls = sr.register(state={"v": "held"})(type("Once", (nn.Module,), {}))
    with pytest.raises(ValueError, match="already registered"):
        sr.register(state={"v": "held"})(cls)
    with pytest.raises(ValueError, match="frozen"):
        sr.register(state={"v": "frozen"})(type("Bad", (nn.Module,), {}))


def test_an_installed_plugin_is_found_lazily_and_a_broken_one_is_named(tmp_path):
    plugin = Path(__file__).parent / "plugin"
    install = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path]
    subprocess.run([sys.executable, "-m", *install, plugin], check=True)
    script = """
import sys
sys.modules["norse"] = None  # As if it were not installed.
import snn_rhythm, toy_neurons
from snn_rhythm.testing import check_conformance
assert "toy_neurons.rhythm" not in sys.modules
check_conformance(toy_neurons.Perfect, (4,))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "plugin 'broken' (toy_neurons.missing) failed to load" in result.stderr
    assert "'norse'" not in result.stderr


State = namedtuple("State", "tired v")


@pytest.mark.parametrize("form", ["tuple", "list", "optional", "named"])
def test_a_neuron_that_takes_its_state_as_one_tuple(form):
    @sr.register(state={"v": "held", "tired": "free"})
    class Packed(nn.Module):
        def forward(self, x, state=None):
            state = (torch.zeros_like(x), torch.zeros_like(x)) if state is None else state
            v, tired = (state.v, state.tired) if form == "named" else state
            v = 0.5 * v + x - tired
            spikes = spike(v - 1)
            v, tired = v - spikes, 0.5 * tired + 0.125
            return spikes, {"list": [v, tired], "named": State(tired, v)}.get(form, (v, tired))

    def run(x):
        zeros, outputs = torch.zeros(x.shape[1:]), []
        state = {"optional": None, "list": [zeros, zeros], "named": State(zeros, zeros)}.get(form, (zeros, zeros))
        for step in x:
            output, state = cell(step, state)
            outputs.append(output)
        return torch.stack(outputs), state

    cell, x = sr.gate(Packed(), sr.Rhythm.from_steps(2, 1)), torch.full((4, 1, 1), 1.5)
    for call in (run, run, sr.compile(run, "fused")):
        spikes, state = call(x)
        # The potential is 1.5 and then 0.5 * 0.5 + 1.5 - 0.1875, less 1 for each spike. The fatigue moves four times.
        expected = {"list": [0.5625, 0.234375], "named": State(0.234375, 0.5625)}.get(form, (0.5625, 0.234375))
        assert (spikes.flatten().tolist(), type(state), [*map(float, state)]) == (
            [1, 0, 1, 0],
            type(expected),
            [*expected],
        )
    check_conformance(Packed, (5,), fused=form == "tuple")


def test_an_output_that_is_a_copy_of_a_variable_is_held_and_a_held_copy_of_the_spikes_is_not():
    @sr.register(state={"v": "held"})
    class Leak(nn.Module):
        def forward(self, x, v):
            v = 0.5 * v + x
            return v.clone(), v

    @sr.register(state={"v": "held", "last": "held"})
    class Spiking(nn.Module):
        def forward(self, x, v, last):
            v = 0.5 * v * (1 - last) + x
            spikes = spike(v - 1)
            return spikes, v, spikes.clone()

    x = torch.tensor([0.0, 9, 2, 9, 2, 9]).view(6, 1, 1)
    for engine in ("reference", "fused"):
        leak, spiking = (
            sr.Sequential(sr.gate(cls(), sr.Rhythm.from_steps(2, 1)), engine=engine) for cls in (Leak, Spiking)
        )
        assert leak(x).flatten().tolist() == [0, 0, 2, 2, 3, 3]
        assert spiking(x).flatten().tolist() == [0, 0, 1, 0, 1, 0]
    check_conformance(Leak, (5,), fused=True)


def test_state_in_a_helper_object_is_refused():
    class Helped(snn.Leaky):
        def forward(self, x, mem=None):
            self.helper.total = self.helper.total + x
            return super().forward(self.helper.total, mem)

    lif = Helped(0.9)
    lif.helper = SimpleNamespace(total=0)
    with pytest.raises(sr.UnsupportedNeuronError, match=r"changes \['helper'\]"):
        sr.gate(lif, sr.Rhythm())(torch.ones(2, 3))
