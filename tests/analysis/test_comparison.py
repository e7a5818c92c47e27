"""`sr.compare`. The scores are made up, so that the winner is known."""

import copy
import math
import random

import pytest
import snntorch as snn
import torch
from snntorch import utils
from torch import nn
from torch.testing import assert_close

import snn_rhythm as sr
from snn_rhythm import analysis

X = 3 * torch.rand(64, 2, 3, generator=torch.Generator().manual_seed(0))
NAMES = ["ungated", "gate_model", "gentle", "moderate", "sparse", "paper"]


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 32), snn.Leaky(0.9, init_hidden=True), nn.Linear(32, 5))

    def forward(self, x):
        utils.reset(self.net)
        self.record = [self.net(step) for step in x]
        return torch.stack(self.record).mean(0)


def scoring(*scores):
    remaining = iter(scores)

    def score(model):
        value = next(remaining)
        if isinstance(value, Exception):
            raise value
        return value

    return score


def test_candidates_start_alike_and_the_model_is_untouched():
    net, starts = Hidden(), []
    net(X)  # It now holds parts of a graph.
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()

    def score(model):
        assert hasattr(model, "explain")
        starts.append((model.net[0].weight.clone(), torch.rand(1), random.random()))
        nn.init.normal_(model.net[0].weight)
        return torch.tensor(1.0, requires_grad=True)

    trial = sr.compare(net, X, score, progress=False)
    assert [each.name for each in trial.candidates] == NAMES
    assert_close(starts, [(before["net.0.weight"], *starts[0][1:])] * 6, rtol=0, atol=0)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(trial.best.net[0].weight, before["net.0.weight"])
    assert trial.best.net[1].rhythm.mean_duty == pytest.approx(trial.winner.duty)
    assert trial.winner.name == "paper"


@pytest.mark.parametrize(
    ("scores", "tolerance", "winner"),
    [
        ((90, 80, 89.2, 89, 10, 10), 0.01, "gentle"),
        ((90, 80, 89.2, 89, 10, 10), 0.02, "moderate"),
        ((-1, -2, -1.005, -2, -2, -2), 0.01, "gentle"),
        ((-1, -2, -1.005, -2, -2, -2), 0, "ungated"),
    ],
)
def test_the_cheapest_within_the_tolerance_wins(scores, tolerance, winner):
    trial = sr.compare(Hidden(), X, scoring(*scores), tolerance=tolerance, progress=False)
    assert trial.winner.name == winner
    assert f"within {100 * tolerance:g}%" in str(trial)
    assert isinstance(trial.best.net[1], sr.Gated) == (winner != "ungated")
    assert_close(trial.best(X), trial.best(X))  # snnTorch's reset reaches the copy.


def test_an_ungated_candidate_is_reset_by_its_host():
    def score(model):
        model = model.net
        results = [(utils.reset(model), [model(step) for step in X[:5]])[1] for _ in range(2)]
        assert_close(*results)
        return 1

    net = Hidden()
    assert not any(each.failure for each in sr.compare(net, X, score, progress=False).candidates)
    assert len(snn.SpikingNeuron.instances) == 2  # The model's and the winner's.


def test_operations_are_counted_for_one_sample():
    net = Hidden()
    nn.init.constant_(net.net[0].bias, -100)
    ungated = sr.compare(net, X, lambda model: 1, progress=False).candidates[0]
    assert ungated.operations == 64 * 32 * (3 + 1)  # No neuron fires, so the readout does nothing.


def test_a_gain_adds_no_operation_and_leaves_spikes_as_accumulates():
    net = Hidden()
    work = [analysis.activity(sr.gate_model(copy.deepcopy(net), X, gain=gain), X) for gain in (True, False)]
    assert work[0] == work[1]
    assert work[0].synapses["net.2.weight"].accumulates > 0


def test_the_duty_decides_where_operations_cannot_be_counted():
    net = Hidden()
    net.spare = snn.LeakyParallel(2, 2)
    with pytest.warns(UserWarning, match="could not be counted"):
        trial = sr.compare(net, X, scoring(1, 0, 1, 1, 0, 0), exclude="spare", progress=False)
    assert trial.winner.name == "moderate"


def test_failures_are_reported_and_cannot_win(capsys):
    trial = sr.compare(Hidden(), X, scoring(1, 2, 0, math.inf, MemoryError("too much\nmore"), math.nan))
    assert "compare" in capsys.readouterr().err
    assert trial.winner.name == "gate_model"
    rows = dict(line.split(maxsplit=1) for line in str(trial).splitlines())
    assert rows["sparse"].endswith("raised MemoryError: too much")
    assert rows["paper"].endswith("scored nan")
    assert rows["gate_model"].endswith("best")


def test_bad_arguments():
    with pytest.raises(RuntimeError, match="ungated: raised ZeroDivisionError") as caught:
        sr.compare(Hidden(), X, lambda model: 1 / 0, progress=False)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(TypeError, match="must return a number, got None"):
        sr.compare(Hidden(), X, lambda model: None, progress=False)
    with pytest.raises(ValueError, match="tolerance"):
        sr.compare(Hidden(), X, lambda model: 1, tolerance=-1)
    with pytest.raises(TypeError, match="duty"):
        sr.compare(Hidden(), X, lambda model: 1, duty=0.3)


def test_a_regression_is_tried_with_rhythms_too():
    net = sr.gate_model(sr.Sequential(nn.Linear(3, 32), snn.Leaky(0.9), nn.Linear(32, 1)), X, duty=0.5)
    trial = sr.compare(net, X, lambda model: 1, target=torch.rand(64, 2, 1), progress=False)
    assert [each.name for each in trial.candidates] == [name for name in NAMES if name != "gate_model"]
    assert trial.candidates[0].duty == 1
