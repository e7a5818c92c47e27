import copy
import math

import norse.torch as norse
import pytest
import snntorch as snn
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import snn_rhythm as sr
from snn_rhythm import analysis


def linear(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return layer


class Loop(nn.Module):
    """A user's own model, which runs its first weights on the whole sequence at once."""

    def __init__(self, first, cell):
        super().__init__()
        self.first, self.cell = first, cell

    def forward(self, x):
        state, spikes = None, []
        for current in self.first(x):
            z, state = self.cell(current, state)
            spikes.append(z)
        return torch.stack(spikes)


@pytest.mark.parametrize("engine", ["reference", "fused"])
def test_operations_by_hand(engine):
    net = sr.Sequential(
        *(linear([[9], [9]]), sr.gate(snn.Leaky(0.0), sr.Rhythm.from_steps([1, 2], 1))),
        *(
            linear([[9, 9], [9, 0], [9, 9]]),
            sr.gate(sr.neurons.ALIF(3, tau_mem=0.1), sr.Rhythm.from_steps([1, 2, 4], 1)),
        ),
        linear([[1, 1, 1]]),
        engine=engine,
    )
    found = analysis.activity(net, torch.full((4, 5, 1), 0.5))
    # Every neuron fires whenever it is on: 4 + 2 times in the first layer, 4 + 2 + 1 in the second.
    assert found.layers["1"] == analysis.LayerActivity(6 / 8, 6, 0)
    assert found.layers["3"] == analysis.LayerActivity(pytest.approx(7 / 12), 7, 12)
    assert found.synapses["0.weight"] == analysis.Operations(0, 6)
    # The first receiver hears 6 spikes; the second 2, having one weight at zero; the third 2, at step 0.
    assert found.synapses["2.weight"] == analysis.Operations(10, 0)
    assert found.synapses["4.weight"] == analysis.Operations(7, 0)
    assert found.energy(analysis.EnergyCosts(1, 10, 100, 1000)) == 17 + 60 + 1300 + 12_000


def test_operations_in_norse_and_in_convolutions():
    net = Loop(linear([[1, 1], [1, 1]]), sr.gate(norse.LIFCell(), sr.Rhythm.from_steps([1, 3], 1)))
    assert analysis.activity(net, torch.ones(6, 2, 2)).accumulates == 2 * (6 + 2)
    conv = sr.Sequential(nn.Conv2d(1, 2, 2), sr.gate(snn.Alpha(0.9, 0.8), sr.Rhythm.from_steps([[[1]], [[2]]], 1)))
    assert analysis.activity(conv, torch.full((6, 1, 1, 3, 3), 50.0)).multiply_accumulates == 4 * 4 * (6 + 3)


def test_dendrites_hear_their_input_while_off():
    net = sr.Sequential(sr.gate(sr.neurons.DHLIF(4, 3, branches=2), sr.Rhythm.from_steps(5, 1)))
    found = analysis.activity(net, torch.ones(10, 2, 4))
    assert found.synapses["0.weight"].accumulates == 10 * 3 * 4
    assert (found.layers["0"].neuron_updates, found.layers["0"].trace_updates) == (6, 60)


def test_an_open_gate_counts_as_neurobench_does():
    pytest.importorskip("neurobench")
    from neurobench.benchmarks import Benchmark
    from neurobench.metrics.workload import SynapticOperations
    from neurobench.models import SNNTorchModel

    bare = nn.Sequential(
        *(nn.Linear(6, 20), snn.RLeaky(0.9, linear_features=20, threshold=0.3, init_hidden=True)),
        *(nn.Linear(20, 4), snn.Leaky(0.9, threshold=0.3, init_hidden=True, output=True)),
    )
    bare[2].weight.data[:, ::3] = 0
    x = torch.rand(30, 8, 6) * (torch.rand(30, 8, 6) < 0.7)
    found = analysis.activity(sr.gate_model(sr.Sequential(*copy.deepcopy(bare)), period=1, duty=1), x)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x.transpose(0, 1), torch.zeros(8)), batch_size=8)
    expected = Benchmark(SNNTorchModel(bare), data, [], [], [[], [SynapticOperations]]).run(quiet=True)[
        "SynapticOperations"
    ]
    assert (found.accumulates, found.multiply_accumulates) == (expected["Effective_ACs"], expected["Effective_MACs"])
    assert found.accumulates > 1000


def test_a_silent_neurons_gradient_shrinks_only_on_its_on_steps():
    lif = snn.Leaky(0.8, spike_grad=sr.surrogates.Rectangular())
    net = sr.Sequential(sr.StateOf(sr.gate(lif, sr.Rhythm.from_steps(10, 3)), "mem"))
    flow = analysis.gradient_flow(net, torch.zeros(31, 1, 1), lambda y: y[-1].sum())["0.neuron"]
    assert (flow[:-10] / flow[10:]).tolist() == pytest.approx([0.8**3] * 21)
    ungated = analysis.gradient_flow(sr.ungate(net), torch.zeros(31, 1, 1), lambda y: y[-1].sum())["0.neuron"]
    assert (ungated[:-10] / ungated[10:]).tolist() == pytest.approx([0.8**10] * 21)


def test_recording_a_norse_loop():
    trace = analysis.record(
        Loop(nn.Identity(), sr.gate(norse.LIFBoxCell(), sr.Rhythm.from_steps(2, 1))), torch.full((4, 1, 1), 6.0)
    )["cell"]
    assert trace.on.flatten().tolist() == [True, False, True, False]
    assert trace.membrane.flatten().tolist() == pytest.approx([0.6, 0.6, 0, 0])
    assert trace.spikes.flatten().tolist() == [0, 0, 1, 0]


def with_periods(periods):
    return sr.Sequential(sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(periods, 1)), snn.Leaky(0.9))


def test_mean_recurrent_length_by_hand():
    # Spans 1 to 12 take 1, 2, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3 hops of 1, 3 or 4; greed would take 3 for a span of 6.
    assert analysis.mean_recurrent_length(with_periods([3, 4])) == (pytest.approx(25 / 12 + 2), 6.5 + 2, 12, True)


@given(st.sets(st.integers(2, 9), min_size=1, max_size=3))
def test_mean_recurrent_length_solves_the_change_making_problem(periods):
    fewest = [0]
    for span in range(1, math.lcm(*periods) + 1):
        fewest.append(1 + min(fewest[span - hop] for hop in {1, *periods} if hop <= span))
    assert analysis.mean_recurrent_length(with_periods(list(periods))).gated == pytest.approx(sum(fewest) / span + 2)


def test_a_huge_cycle_gets_the_papers_formula():
    cycle = math.lcm(*range(10, 51))
    found = analysis.mean_recurrent_length(with_periods(range(10, 51)))
    assert found == (pytest.approx((cycle + 1) / 100), pytest.approx(cycle / 2), cycle, False)
    assert analysis.mean_recurrent_length(with_periods(range(2, 5000))).gated == math.inf


def test_distance_and_bounds_by_hand():
    spikes, other = torch.zeros(3, 2, 2), torch.zeros(3, 2, 2)
    other[:, 0, 0] = other[0, 0, 1] = 1
    assert analysis.spike_distance(spikes, other).tolist() == [2, 0]
    assert analysis.spike_distance(spikes, other, p=1).tolist() == [4, 0]
    # Column norms are 5 and √5; the largest current is -6, so γ = 12 and γ / θ = 6.
    bounds = analysis.lipschitz_bounds(torch.tensor([[3.0, 1], [-4, -2]]), decay=0.5, threshold=2, steps=3)
    assert bounds == pytest.approx((5, 2 * 3 * 4 / 0.5 * (6 + 36), 2.5))


def always_firing():
    return sr.Sequential(snn.Leaky(0.0, threshold=-1))


def test_the_noises_have_their_stated_sizes_and_follow_the_seed():
    x = torch.full((20, 50, 40), 0.5)
    assert analysis.perturbed(always_firing(), x, "gaussian", 8)[1].std() == pytest.approx(8 / 255, rel=0.02)
    assert analysis.perturbed(always_firing(), x * 2, "gaussian", 8)[1].max() == 1
    net, noisy = analysis.perturbed(always_firing(), x, "thermal", 0.1)
    assert (noisy.std(), net(noisy).std()) == pytest.approx((0.05, 0.1), rel=0.02)
    silenced = [analysis.perturbed(always_firing(), x, "silence", 0.2, seed=seed)[0](x) for seed in (0, 0, 1)]
    assert silenced[0].mean() == pytest.approx(0.8, abs=0.01)
    assert [torch.equal(silenced[0], other) for other in silenced[1:]] == [True, False]
    with pytest.raises(ValueError, match="outside bounds"):
        analysis.perturbed(always_firing(), 9 * x, "gaussian", 8)


def test_quantisation_by_hand():
    net = sr.Sequential(nn.Linear(4, 1), snn.Leaky(0.9))
    net[0].weight.data = torch.tensor([[-1, 0.4, 0.6, 2]])
    quantised = analysis.perturbed(net, torch.ones(1), "quantisation", 2)[0]
    assert quantised[0].weight.tolist() == [[-1, 0, 1, 2]]
    assert torch.equal(quantised[0].bias, net[0].bias)


@pytest.mark.parametrize("kind", ["fgsm", "pgd"])
def test_attacks_on_a_linear_model_go_to_the_corner(kind):
    x = torch.tensor([[[0.5, 0.5, 1.0]]])
    moved = analysis.attack(linear([[2, -3, 1]]), x, lambda net, x: net(x).sum(), kind, 8)
    assert moved.flatten().tolist() == pytest.approx([0.5 + 8 / 255, 0.5 - 8 / 255, 1])


def test_white_box_and_transfer():
    x, labels, levels = torch.tensor([[[0.51, 0.49]]]), torch.tensor([0]), {"fgsm": [2, 8]}
    model, opposite = linear([[1, 0], [0, 1]]), linear([[0, 1], [1, 0]])
    assert analysis.robustness(model, x, labels, levels=levels) == {"fgsm": {2: 1, 8: 0}}
    assert analysis.robustness(model, x, labels, levels=levels, source=opposite) == {"fgsm": {2: 1, 8: 1}}


def test_measuring_changes_nothing():
    net = sr.Sequential(
        nn.Linear(3, 4),
        nn.BatchNorm1d(4),
        sr.gate(snn.Leaky(0.9), sr.Rhythm(4, period=3)),
        snn.Leaky(0.9),
        engine="fused",
    )
    x = torch.rand(6, 5, 3)
    mem = net[2](net[0](x[0]))[1]
    before = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    analysis.activity(net, x), analysis.record(net, x), analysis.gradient_flow(net, x, torch.sum)
    analysis.robustness(
        net, x, torch.zeros(5, dtype=torch.long), levels={kind: levels[:1] for kind, levels in analysis.LEVELS.items()}
    )
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (net.training, net.engine, type(net[3]), net[2].clock, net[0].weight.grad) == (
        True,
        "fused",
        snn.Leaky,
        1,
        None,
    )
    assert net[2].mem is mem
