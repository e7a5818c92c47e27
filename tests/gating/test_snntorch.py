import copy

import pytest
import snntorch as snn
import torch
from snntorch import functional as SF
from snntorch import utils
from snntorch.functional import probe, quant
from torch import nn

import snn_rhythm as sr

N = 5
CLASSES = {
    "Leaky": lambda **options: snn.Leaky(0.8, **options),
    "Lapicque": lambda **options: snn.Lapicque(0.8, threshold=0.1, **options),
    "Synaptic": lambda **options: snn.Synaptic(0.5, 0.8, **options),
    "Alpha": lambda **options: snn.Alpha(0.9, 0.8, **options),
    "RLeaky": lambda **options: snn.RLeaky(0.8, linear_features=N, **options),
    "RSynaptic": lambda **options: snn.RSynaptic(0.5, 0.8, all_to_all=False, V=0.3, **options),
    "SLSTM": lambda **options: snn.SLSTM(N, N, threshold=0.01, **options),
}
STYLES = {"explicit": {}, "hidden": {"init_hidden": True}, "output": {"init_hidden": True, "output": True}}
classes = pytest.mark.parametrize("name", CLASSES)


def rhythm():
    return sr.Rhythm(period=(2, 5), duty=0.5)


def inputs(steps=7, shape=(3, N)):
    return 2 * torch.rand(steps, *shape, generator=torch.Generator().manual_seed(1))


def loop(neuron, x):
    """A user's loop, in whichever style the neuron was built for."""
    state, results = neuron.reset_mem(), []
    state = state if isinstance(state, tuple) else (state,)
    for step in x:
        result = neuron(step) if neuron.init_hidden else neuron(step, *state)
        results.append(result if isinstance(result, tuple) else (result,))
        state = results[-1][-len(state) :]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def steps(net, x):
    return torch.stack([net(step) for step in x])


@classes
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("mechanism", ["subtract", "zero", "none"])
def test_every_call_style_and_reset_mechanism(name, style, mechanism):
    def make():
        torch.manual_seed(0)
        return CLASSES[name](reset_mechanism=mechanism, **STYLES[style])

    x = inputs(20).requires_grad_()
    bare = loop(make(), x)
    for wake in (True, False):
        opened = loop(sr.gate(make(), sr.Rhythm.always_on(), reset_on_wake=wake), x)
        torch.testing.assert_close(opened, bare, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(result[0].sum(), x) for result in (opened, bare)))

    gated = sr.gate(make(), rhythm())
    spikes, *states = loop(gated, x)
    off = ~gated.rhythm.mask(20)[:, None]
    assert spikes.any()
    assert not (spikes * off).any()
    assert len(states) == len(bare) - 1
    for state in states:
        assert not (state.diff(dim=0) * off[1:]).any()


@classes
@pytest.mark.parametrize("reset", [utils.reset, sr.reset])
@pytest.mark.parametrize("copied", [False, True])
def test_a_reset_rewinds_the_clock(name, reset, copied):
    net = nn.Sequential(sr.gate(CLASSES[name](init_hidden=True), rhythm()))
    net = copy.deepcopy(net) if copied else net
    first = steps(net, inputs())
    reset(net)
    assert net[0].clock == 0
    assert torch.equal(steps(net, inputs()), first)


def test_reset_reaches_any_depth_and_no_other_model():
    mine, other = (nn.Sequential(nn.Sequential(sr.gate(snn.Leaky(0.9, init_hidden=True), rhythm()))) for _ in "ab")
    steps(mine, inputs()), steps(other, inputs())
    sr.reset(mine)
    assert (mine[0][0].clock, mine[0][0].mem.any()) == (0, False)
    assert (other[0][0].clock, other[0][0].mem.any()) == (7, True)


def test_init_leaky_and_hand_made_zeros_rewind_the_clock():
    lif = sr.gate(snn.Leaky(0.9), rhythm())
    loop(lif, inputs())
    lif.init_leaky()
    assert lif.clock == 0
    loop(lif, inputs())
    lif(inputs()[0], torch.zeros(3, N))
    assert lif.clock == 1


def test_detaching_keeps_the_phase_even_in_a_silent_layer():
    lif = sr.gate(snn.Leaky(0.9), rhythm())
    _, mem = lif(torch.zeros(3, N, requires_grad=True), lif.init_leaky())
    snn.Leaky.detach_hidden()
    assert not lif.mem.requires_grad
    lif.mem = lif.mem.detach()
    lif(torch.zeros(3, N), mem.detach().clone())
    assert lif.clock == 2


def test_a_shorter_batch_starts_afresh():
    lif = sr.gate(snn.Leaky(0.9, init_hidden=True), rhythm())
    full = steps(lif, inputs())
    assert torch.equal(steps(lif, inputs()[:, :1]), full[:, :1])


def test_t_overrides_the_clock():
    lif = sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(10, 1, 7))
    assert [lif(torch.full((1, 1), 5.0), mem=torch.zeros(1, 1), t=t)[0].item() for t in (0, 7, 8, 17)] == [0, 1, 0, 1]


def test_monitors_and_losses_see_the_masked_spikes():
    net = nn.Sequential(sr.gate(snn.Leaky(0.9, init_hidden=True), rhythm()))
    monitor = probe.OutputMonitor(net, instance=snn.Leaky)
    spikes = steps(net, inputs().requires_grad_())
    assert torch.equal(torch.stack(monitor.records), spikes)
    targets = torch.tensor([0, 1, 2])
    expected = nn.functional.cross_entropy(spikes.sum(0), targets)
    torch.testing.assert_close(SF.ce_count_loss()(spikes, targets), expected)


def test_a_discarded_infinity_leaves_no_trace():
    lif = sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(2, 1))
    spikes, mem = loop(lif, torch.tensor([0.5, torch.inf]).view(2, 1, 1))
    assert (spikes.flatten().tolist(), mem.flatten().tolist()) == ([0, 0], [0.5, 0.5])


def test_quantised_and_graded_neurons_live_in_their_own_time():
    def make():
        return snn.Leaky(0.9, state_quant=quant.state_quant(num_bits=4), graded_spikes_factor=2.5)

    gated = loop(sr.gate(make(), sr.Rhythm.from_steps(3, 1)), inputs(21))
    torch.testing.assert_close([part[::3] for part in gated], loop(make(), inputs(21)[::3]))


@pytest.mark.parametrize(("size", "waves"), [(None, (2, 4, 6)), (2, (2,)), ((2, 1, 1), (2, 1, 1))])
def test_convolutional_shapes(size, waves):
    lif = sr.gate(snn.RLeaky(0.9, conv2d_channels=2, kernel_size=3), sr.Rhythm(size, period=(2, 5), duty=0.5))
    spikes = loop(lif, 9 + inputs(shape=(3, 2, 4, 6)))[0]
    assert lif.rhythm.size == waves
    assert torch.equal(spikes.bool(), lif.rhythm.mask(7).view(7, 1, *waves, *[1] * (3 - len(waves))).expand_as(spikes))


def test_a_pooling_convolutional_lstm_gets_a_wave_per_channel():
    lstm = sr.gate(snn.SConv2dLSTM(2, 3, 3, max_pool=2, threshold=-9), rhythm())
    spikes = loop(lstm, inputs(shape=(1, 2, 4, 4)))[0]
    assert torch.equal(spikes.bool(), lstm.rhythm.mask(7)[:, None].expand(7, 1, 3, 2, 2))
    with pytest.raises(ValueError, match=r"size \(3, 1, 1\)"):
        loop(sr.gate(snn.SConv2dLSTM(2, 3, 3, max_pool=2), sr.Rhythm((3, 4, 4))), inputs(shape=(1, 2, 4, 4)))


def test_an_lstm_that_changes_width_keeps_its_clock():
    lstm = sr.gate(snn.SLSTM(N, 4, threshold=-9), rhythm())
    assert torch.equal(loop(lstm, inputs())[0][:, 0].bool(), lstm.rhythm.mask(7))


@pytest.mark.skipif(not hasattr(snn, "DeltaLeaky"), reason="this snnTorch has no DeltaLeaky")
def test_delta_leaky_takes_and_returns_its_pair():
    delta = sr.gate(snn.DeltaLeaky(beta=0.5), sr.Rhythm.from_steps(2, 1))
    for _ in range(2):
        state, seen = delta.reset_mem(), []
        for _ in range(3):
            spike, state = delta(torch.full((1, 1), 1.5), state)
            seen.append([spike.item(), *map(float, state)])
        assert seen == [[1, 1.5, 0], [0, 1.5, 0], [0, 2.25, 1.5]]
    net = nn.Sequential(delta)
    sr.reset(net)
    utils.reset(net)
    assert delta.clock == 0


@pytest.mark.filterwarnings("ignore:Inhibition")
def test_what_cannot_be_gated_is_refused_with_an_alternative():
    refused = [snn.LeakyParallel(N, N)]
    if hasattr(snn, "StateLeaky"):
        refused += [snn.StateLeaky(0.9, N), snn.LinearLeaky(0.9, N, N)]
    for neuron in refused:
        with pytest.raises(sr.UnsupportedNeuronError, match=r"snn\.Leaky"):
            sr.gate(neuron, rhythm())
        with pytest.raises(sr.UnsupportedNeuronError, match=r"snn\.Leaky"):
            sr.Sequential(neuron)(inputs())
    with pytest.raises(sr.UnsupportedNeuronError, match="inhibition=False"):
        sr.gate(snn.Leaky(0.9, inhibition=True), rhythm())
    with pytest.raises(sr.UnsupportedNeuronError, match="gate_model"):
        sr.gate(nn.Linear(2, 2), rhythm())
    with pytest.raises(ValueError, match="already gated"):
        sr.gate(sr.gate(snn.Leaky(0.9), rhythm()), rhythm())
