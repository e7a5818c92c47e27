"""The step travels with the state."""

import copy
import io

import pytest
import snntorch as snn
import torch
from catalogue import needs_norse, norse
from hypothesis import given, settings
from hypothesis import strategies as st
from snntorch import utils
from torch import nn

import snn_rhythm as sr

PERIOD = 3


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def zeroed_in_place(v):
    v[v > 0] = 0
    return v


def overwritten(v):
    v[:] = 0
    return v


KEEPING = {
    "mask": lambda v: v * torch.zeros(v.shape),
    "copy": lambda v: v.detach().clone(),
    "data": lambda v: v.data,
    "deepcopy": lambda v: copy.deepcopy(v.detach()),
    "where": lambda v: torch.where(v > 0, 0, v),
    "keyword": lambda v: torch.clamp(input=v, max=0.5),
    "reorder": lambda v: v[torch.arange(len(v)).flip(0)],
    "split": lambda v: torch.cat(v.split(1)),
    "pack": lambda v: torch.stack([v, -v])[0],
    "buffer": lambda v: torch.empty(v.shape).copy_(v),
    "precision": lambda v: v.double().float(),
    "in place": lambda v: zeroed_in_place(v.clone()),
    "file": lambda v: saved_and_loaded(v.detach()),
}
UNSEEN = {
    "constructor": lambda v: torch.tensor(v),
    "variable": lambda v: torch.autograd.Variable(v.data),
    "numpy": lambda v: torch.from_numpy(v.detach().numpy().astype("float64")).float(),
    "shared with numpy": lambda v: torch.from_numpy(v.detach().numpy()),
    "list": lambda v: torch.Tensor(v.tolist()),
}
REWINDING = {
    "zeros": torch.zeros_like,
    "noise": lambda v: 0.1 * torch.rand_like(v),
    "constant": lambda v: torch.full(v.shape, 0.2),
    "new": lambda v: v.new_zeros(v.shape),
    "converted": lambda v: torch.ones(v.shape).to(v),
    "times zero": lambda v: v * 0,
    "cleared": lambda v: v.detach().zero_(),
    "overwritten": lambda v: overwritten(v.clone()),
}


def stepper(style):
    """A function that edits the state, makes a step, and returns spikes that show which neurons were on."""
    rhythm, x = sr.Rhythm.from_steps(PERIOD, 1, list(range(PERIOD))), torch.full((2, PERIOD), 99.0)
    make = norse.LIFCell if style == "norse" else lambda: snn.Synaptic(0.5, 0.5, init_hidden=style == "hidden")
    neuron, state = sr.gate(make(), rhythm), []

    def step(edit):
        if style == "hidden":
            neuron.syn, neuron.mem = map(edit, (neuron.syn, neuron.mem)) if edit else (neuron.syn, neuron.mem)
            return neuron(x)
        edited = [edit(value) for value in state]
        if style == "norse":
            spikes, state[:] = neuron(x, norse.LIFFeedForwardState(*edited) if edited else None)
        else:
            spikes, *state[:] = neuron(x, *edited)
        return spikes

    return step


@pytest.mark.parametrize("style", ["explicit", "hidden", pytest.param("norse", marks=needs_norse)])
@given(edits=st.lists(st.sampled_from([*KEEPING, *KEEPING, *REWINDING]), min_size=1, max_size=8))
def test_edits_keep_the_step_and_fresh_states_rewind_it(style, edits):
    step, t = stepper(style), 0
    step(None)
    for name in edits:
        t = t + 1 if name in KEEPING else 0
        spikes = step((KEEPING | REWINDING)[name])
        assert type(spikes) is torch.Tensor
        assert spikes.tolist() == [torch.eye(PERIOD)[t % PERIOD].tolist()] * 2


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("style", ["explicit", "hidden", pytest.param("norse", marks=needs_norse)])
@given(edits=st.lists(st.sampled_from([*UNSEEN, *UNSEEN, "copy", "zeros", "noise", "cleared"]), min_size=1, max_size=8))
@settings(max_examples=30)
def test_a_copy_that_no_tensor_notices_keeps_the_step(style, edits):
    step, t = stepper(style), 0
    step(None)
    for name in edits:
        t = 0 if name in REWINDING else t + 1
        assert step((KEEPING | UNSEEN | REWINDING)[name])[0].argmax() == t % PERIOD


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_blank_state_goes_on_by_its_memory_or_asks_for_the_step():
    lif, x = sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(3, 1, 2)), torch.ones(2, 3)
    mem = lif(x, lif.init_leaky())[1]
    lif(x, UNSEEN["variable"](mem))
    assert lif.clock == 2
    mem = lif(x, lif.init_leaky())[1]
    with pytest.raises(RuntimeError, match="t=step"):
        lif(x, torch.tensor(mem))
    for _ in range(2):  # A silent layer whose sequences start from zeros of the caller's own.
        lif(0 * x, lif(0 * x, lif.init_leaky())[1])
        lif(0 * x, lif(0 * x, torch.zeros(2, 3))[1])
        assert lif.clock == 2


def test_a_clock_that_stays_at_its_first_step_is_reported():
    lif, mem = sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(3, 1)), torch.zeros(2, 3)
    with pytest.warns(UserWarning, match="stayed at step 0"):
        for _ in range(20):
            mem = torch.from_numpy(0.5 * lif(torch.rand(2, 3), mem)[1].numpy())


def test_one_neuron_serves_two_sequences_in_turn():
    lif, x = sr.gate(snn.Leaky(0.0), sr.Rhythm.from_steps(4, 1)), torch.full((1, 1), 9.0)
    mems, spikes = [torch.zeros(1, 1), torch.zeros(1, 1)], [[], []]
    for turn in [0, 0, 1, 0, 1, 1, 0, 1, 1, 0]:
        spk, mems[turn] = lif(x, mems[turn])
        spikes[turn].append(spk.item())
    assert spikes == [[1, 0, 0, 0, 1]] * 2


def test_records_and_losses_are_plain_tensors():
    lif = sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(2, 1))
    mems = [lif(torch.rand(2, 3))[1] for _ in range(3)]
    for value in (torch.stack(mems), mems[0].sum(), nn.Linear(3, 3)(mems[0]), mems[0].argmax(1)):
        assert type(value) is torch.Tensor
    assert repr(mems[0]).startswith("tensor(")


@needs_norse
def test_a_recorded_norse_state_goes_on_from_its_own_row():
    layer, x = sr.gate(norse.LIF(record_states=True), sr.Rhythm(period=(2, 5), duty=0.5)), 9 * torch.rand(9, 2, 4)
    spikes, states = layer(x)
    assert torch.equal(layer(x[5:], type(states)(*(field[4] for field in states)))[0], spikes[5:])


def test_a_subclass_that_passes_its_arguments_on_keeps_the_clock():
    class Doubling(snn.Leaky):
        def forward(self, x, *args, **kwargs):
            return super().forward(2 * x, *args, **kwargs)

    lif = sr.gate(Doubling(0.5), sr.Rhythm.from_steps(2, 1))
    mem = lif(torch.full((1, 1), 0.1), torch.full((1, 1), 0.4))[1]
    assert lif(torch.ones(1, 1), mem + 0.1)[1].item() == pytest.approx(0.5)
    assert lif(torch.full((1, 1), 0.1), torch.zeros(1, 1))[1].item() == pytest.approx(0.2)


@pytest.mark.parametrize(("default", "second"), [(torch.zeros_like, 0.25), (lambda _: None, 0.375)])
def test_omitted_state_means_what_it_means_to_the_subclass(default, second):
    class Own(snn.Leaky):
        def forward(self, x, mem=None):
            return super().forward(x, default(x) if mem is None else mem)

    lif = sr.gate(Own(0.5), sr.Rhythm.from_steps(3, 2))
    assert [lif(torch.full((1, 1), 0.25))[1].item() for _ in range(2)] == [0.25, second]
    assert lif.clock == (1 if second == 0.25 else 2)


def test_other_calling_conventions_are_refused():
    class Swapped(snn.Leaky):
        def forward(self, x, mem):
            return super().forward(x, mem)[::-1]

    class Renamed(snn.Leaky):
        def forward(self, x, v):
            return super().forward(x, v)

    for cls, message in [(Swapped, "does not return mem where"), (Renamed, "Name the argument 'mem'")]:
        with pytest.raises(sr.UnsupportedNeuronError, match=message):
            sr.gate(cls(0.9), sr.Rhythm())(torch.ones(1, 2), torch.ones(1, 2))
        with pytest.raises(sr.UnsupportedNeuronError, match=message):
            sr.Sequential(cls(0.9))(torch.ones(3, 1, 2))


@pytest.mark.parametrize("gated", [False, True])
def test_snntorchs_reset_reaches_the_papers_neurons_at_any_depth(gated):
    neuron = sr.neurons.PLIF(3, init_hidden=True, output=True)
    net = nn.Sequential(nn.Sequential(sr.gate(neuron, sr.Rhythm.from_steps(4, 2)) if gated else neuron))
    for _ in range(2):
        utils.reset(net)
        assert [net(torch.ones(1, 3))[1][0, 0].item() for _ in range(2)] == [0.5, 0.75]


@pytest.mark.parametrize("breaks", [False, True])
def test_the_clock_survives_edits_inside_a_compiled_loop(breaks):
    lif = sr.gate(snn.Leaky(0.9), sr.Rhythm.from_steps(3, 1))

    def loop(x):
        mem, spikes = lif.init_leaky(), []
        for step in x:
            spk, mem = lif(step, mem)
            if breaks:
                torch._dynamo.graph_break()
            mem = mem * (1 - spk)
            spikes.append(spk)
        return torch.cat(spikes).flatten()

    torch.compiler.reset()
    compiled = torch.compile(loop, backend="aot_eager")
    for _ in range(2):
        assert compiled(torch.full((4, 1, 1), 2.0)).tolist() == [1, 0, 0, 1]
