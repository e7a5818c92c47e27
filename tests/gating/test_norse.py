import copy
import pickle

import norse.torch as norse
import pytest
import torch
from norse.torch.functional.leaky_integrator import li_feed_forward_step
from norse.torch.functional.lif import LIFFeedForwardState
from norse.torch.module.snn import SNNCell
from torch import nn
from torch.utils._pytree import tree_map

import snn_rhythm as sr


def rhythm():
    return sr.Rhythm(period=(2, 5), duty=0.5)


def inputs(steps=13):
    return 8 * torch.rand(steps, 3, 4, generator=torch.Generator().manual_seed(1))


def loop(cell, x, state=None, between=lambda state: state):
    outputs = []
    for step in x:
        output, state = cell(step, state)
        state = between(state)
        outputs.append(output)
    return torch.stack(outputs), state


def test_a_cell_lives_in_its_own_time_and_none_resets_it():
    cell, x = sr.gate(norse.LIFCell(), sr.Rhythm.from_steps(3, 1)), inputs()
    expected, bare_state = loop(norse.LIFCell(), x[::3])
    for _ in range(2):
        spikes, state = loop(cell, x)
        assert torch.equal(spikes[::3], expected)
        assert spikes.sum() == expected.sum() > 0
        assert torch.equal(state.v, bare_state.v)
        assert state.t == 13


def test_containers_and_sequence_modules_agree_with_a_loop():
    expected = loop(sr.gate(norse.LIFCell(), rhythm()), inputs())[0]
    gated_later = norse.SequentialState(nn.Identity(), norse.LIFCell())
    sr.gate_model(gated_later, layers={"1": rhythm()})
    assert torch.equal(loop(gated_later, inputs())[0], expected)
    assert torch.equal(loop(norse.SequentialState(sr.gate(norse.LIFCell(), rhythm())), inputs())[0], expected)
    assert torch.equal(norse.Lift(sr.gate(norse.LIFCell(), rhythm()))(inputs())[0], expected)
    whole = norse.SequentialState(sr.gate(norse.LIF(), rhythm()))
    head, state = whole(inputs()[:5])
    assert torch.equal(torch.cat([head, whole(inputs()[5:], state)[0]]), expected)


@pytest.mark.parametrize(
    "detach",
    [
        lambda state: tree_map(torch.Tensor.detach, state),
        lambda state: type(state)(*(field.detach().clone() for field in state)),
        lambda state: state._replace(v=state.v.detach()),
        lambda state: LIFFeedForwardState(v=state.v.detach(), i=state.i.detach()),
        lambda state: pickle.loads(pickle.dumps(state)),
    ],
)
def test_truncated_bptt_keeps_the_phase(detach):
    cell = sr.gate(norse.LIFCell(), rhythm())
    assert torch.equal(loop(cell, inputs(), between=detach)[0], loop(cell, inputs())[0])


def test_a_state_of_the_users_own_starts_at_step_zero():
    cell = sr.gate(norse.LIFCell(), rhythm())
    loop(cell, inputs())
    assert cell(inputs()[0], LIFFeedForwardState(torch.rand(3, 4), torch.zeros(3, 4)))[1].t == 1


def test_recurrence_hears_only_emitted_spikes():
    cell = sr.gate(norse.LIFRefracRecurrentCell(4, 4, input_weights=9 * torch.eye(4)), sr.Rhythm.from_steps(2, 1))
    spikes, state = cell(inputs()[0] + 5)
    assert spikes.all()
    _, paused = cell(inputs()[1], state)
    assert not paused.lif.z.any()
    assert torch.equal(paused.rho, state.rho)


def test_an_integrator_outputs_its_held_voltage():
    voltages = loop(sr.gate(norse.LICell(), sr.Rhythm.from_steps(3, 1)), inputs(3))[0]
    torch.testing.assert_close(voltages, 0.1 * inputs(3)[:1].expand(3, 3, 4))


def test_recorded_states_have_one_time_axis():
    layer = sr.gate(norse.LIF(record_states=True), rhythm())
    spikes, states = layer(inputs())
    assert states.v.shape == spikes.shape
    assert torch.equal(sr.Sequential(layer, engine="reference")(inputs()), spikes)
    with pytest.raises(ValueError, match="time axis"):
        layer(inputs(), states)


def test_sparse_input_gives_sparse_spikes():
    cell = sr.gate(norse.LIFCell(), rhythm())
    spikes = cell((9 * inputs()[0]).to_sparse())[0]
    assert spikes.is_sparse
    assert torch.equal(spikes.to_dense(), cell(9 * inputs()[0])[0])


@pytest.mark.parametrize("engine", ["reference", "fused"])
def test_self_connections_stay_at_zero(engine):
    cell = sr.gate(norse.LIFRecurrentCell(4, 6), rhythm())
    sr.Sequential(cell, engine=engine)(inputs()).sum().backward()
    assert cell.recurrent_weights.grad.any()
    assert not cell.recurrent_weights.grad.diag().any()


def test_copies_after_use():
    cell = sr.gate(norse.LSNNCell(), rhythm())
    expected = loop(cell, inputs())[0]
    for twin in (copy.deepcopy(cell), pickle.loads(pickle.dumps(cell))):
        assert torch.equal(loop(twin, inputs())[0], expected)


def test_refusals():
    class OwnLoop(norse.LIF):
        def forward(self, x, state=None):
            return super().forward(2 * x, state)

    class Counting(norse.LIFCell):
        calls = 0

        def forward(self, x, state=None):
            self.calls += 1
            return super().forward(x * self.calls, state)

    with pytest.raises(sr.UnsupportedNeuronError, match="Lift"):
        sr.gate(OwnLoop(), rhythm())
    with pytest.raises(sr.UnsupportedNeuronError, match="calls"):
        sr.gate(Counting(), rhythm())(inputs()[0])
    with pytest.raises(sr.UnsupportedNeuronError, match="LIFRecurrentCell"):
        sr.gate(norse.LIFCorrelation(4, 4), rhythm())


@pytest.mark.parametrize("is_norses_own", [False, True])
@pytest.mark.parametrize("copied", [torch.clone, torch.Tensor.detach, lambda v: v + 0])
def test_an_integrator_that_keeps_a_copy_of_its_output_holds_it(copied, is_norses_own):
    def step(x, state, p, dt):
        v, new = li_feed_forward_step(x, state, p, dt)
        return v, new._replace(v=copied(v))

    cell = norse.LICell()
    cell.activation, step.__module__ = step, "norse.torch.functional" if is_norses_own else __name__
    expected = loop(cell, inputs(12)[::3])[0].repeat_interleave(3, 0)
    sr.gate(cell, sr.Rhythm.from_steps(3, 1))
    assert torch.equal(loop(cell, inputs(12))[0], expected)
    torch.testing.assert_close(sr.Sequential(cell, engine="fused")(inputs(12).requires_grad_()), expected)


def test_a_cell_that_is_reset_by_its_last_spike_is_refused():
    def step(x, state, p, dt):
        v = 0.9 * state.v * (1 - state.z) + x
        z = (v > 1).float()
        return z, norse.LIFState(z, v, state.i)

    def make():
        return SNNCell(step, lambda x: norse.LIFState(*torch.zeros(3, *x.shape)), None)

    with pytest.raises(sr.UnsupportedNeuronError, match="reset by its last spike, z"):
        loop(sr.gate(make(), rhythm()), inputs())
    assert loop(sr.gate(make(), rhythm(), reset_on_wake=False), inputs())[0].any()
