import re
from pathlib import Path

import pytest
import snntorch as snn
import torch
from catalogue import ALL, N

import snn_rhythm as sr
from snn_rhythm import testing
from snn_rhythm.conventions import AttributeAdapter
from snn_rhythm.testing import check_conformance


@pytest.mark.parametrize("name", ALL)
def test_every_supported_class_conforms(name):
    case = ALL[name]
    check_conformance(case.make, case.shape, scale=case.scale, fused=case.fused)
    net = sr.Sequential(sr.gate(case.make(), sr.Rhythm(period=4, duty=0.5)))
    if not case.fused:
        assert net.explain(torch.ones(4, 3, *case.shape))[0].engine == "reference"


def test_the_support_table_lists_what_the_suite_covers():
    rows = re.findall(r"^\| (`.*?) \| (yes|no)\b", (Path(__file__).parents[2] / "docs/neurons.md").read_text(), re.M)
    table = {name: fused == "yes" for names, fused in rows for name in re.findall(r"`(\w+)`", names)}
    pytest.importorskip("spikingjelly")
    pytest.importorskip("norse")
    assert table == {name: case.fused for name, case in ALL.items()}


def test_the_checks_catch_an_adapter_that_does_not_hold():
    class Forgetful(AttributeAdapter):
        def hold(self, neuron, on, old, output, new):
            return torch.where(on, output, 0), new

    class Neuron(snn.Leaky):
        pass

    sr.register_adapter(Neuron, Forgetful({"mem": "held"}, scratch=["reset"]))
    with pytest.raises(AssertionError, match="mem is wrong in an off neuron"):
        check_conformance(lambda: Neuron(0.9), (N,))


def test_the_checks_refuse_to_pass_on_a_silent_neuron():
    with pytest.raises(AssertionError, match="never responded"):
        check_conformance(lambda: snn.Leaky(0.9, threshold=1e6), (N,))


def replaced_role(broken, by):
    def hold(self, neuron, on, old, output, new):
        gated_output, state = HOLD(self, neuron, on, old, output, new)
        wrong = {name: by(on, old[name], new[name]) for name in new if self.role(neuron, name) is broken}
        return gated_output, state | wrong

    return hold


HOLD = sr.Adapter.hold
BROKEN_RULES = {
    "held variables run on": replaced_role(sr.Role.HELD, lambda on, old, new: new),
    "free variables are held": replaced_role(sr.Role.FREE, lambda on, old, new: torch.where(on, new, old)),
    "the last spike is held": replaced_role(sr.Role.SPIKE, lambda on, old, new: torch.where(on, new, old)),
}


@pytest.mark.parametrize("check", [testing.check_silence_and_holding, testing.check_own_time])
@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_each_check_catches_each_broken_rule(monkeypatch, check, rule):
    x = torch.randn(24, 3, N) + 0.5
    check(ALL["ALIF"].make, x)
    monkeypatch.setattr(sr.Adapter, "hold", BROKEN_RULES[rule])
    with pytest.raises(AssertionError):
        check(ALL["ALIF"].make, x)


@pytest.mark.parametrize("name", ALL)
def test_own_time_checks_every_class(monkeypatch, name):
    monkeypatch.setattr(sr.Adapter, "hold", lambda self, neuron, on, old, output, new: (output, new))
    case = ALL[name]
    with pytest.raises(AssertionError):
        testing.check_own_time(case.make, case.scale * (torch.randn(24, 3, *case.shape) + 0.5))
