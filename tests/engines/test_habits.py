"""`compile` against the plain call, for the Python that people write around a loop.

`SNN_RHYTHM_EXAMPLES=5000 pytest -k generated_python` runs that many examples, and with a new seed each time.
"""

import os

import habits
import pytest
import torch
from habits import Form, five_calls
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:snn_rhythm runs:UserWarning")]

UNGUARDABLE = (habits.behind_a_cache, habits.from_an_iterator, habits.in_an_array)


def compared(form, changes, lengths=(6,) * 5, seed=0):
    (fused, net), (plain, _) = (five_calls(form, is_compiled, changes, lengths, seed) for is_compiled in (True, False))
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-4)
    return net


def is_fused(net):
    rows = net.explain(torch.full((6, habits.BATCH, habits.INPUTS), 2.0))
    return [row.engine for row in rows if row.name == "lif"] == ["fused"]


@settings(
    max_examples=int(os.environ.get("SNN_RHYTHM_EXAMPLES", 40)), derandomize="SNN_RHYTHM_EXAMPLES" not in os.environ
)
@example(
    form=Form(habits.by_attrgetter, "in a surrogate", record=habits.history_of_numbers, place="in a hook"),
    changes={1: 2.0},
    lengths=(6,) * 5,
    seed=1,
)
@given(
    form=st.builds(
        Form,
        *map(st.sampled_from, (habits.SETTINGS, habits.USES, habits.INPUT_HABITS, habits.RECORDS, habits.PLACES)),
        *map(st.sampled_from, (list(habits.RESULTS), habits.NEURONS, [True, False])),
    ),
    changes=st.dictionaries(st.integers(1, 4), st.sampled_from([0.5, 2.0]), min_size=1, max_size=1),
    lengths=st.sampled_from([(6,) * 5, (6,) * 5, (5, 7, 5, 6, 9)]),
    seed=st.integers(0, 999),
)
def test_generated_python_around_a_loop(form, changes, lengths, seed):
    compared(form, changes, lengths, seed)


@pytest.mark.parametrize("setting", habits.SETTINGS)
def test_a_setting_that_changes_after_three_calls(setting):
    assert is_fused(compared(Form(setting), {3: 2.0})) == (setting not in UNGUARDABLE)


@pytest.mark.parametrize("record", habits.RECORDS)
def test_a_record_is_made_once_for_each_call(record):
    assert is_fused(compared(Form(record=record, place="in the loop"), {})) == (record not in UNGUARDABLE)


@pytest.mark.parametrize("habit", habits.INPUT_HABITS[1:])
def test_what_is_done_to_the_input(habit):
    assert is_fused(compared(Form(input_habit=habit), {}))


@pytest.mark.parametrize("result", habits.RESULTS)
def test_each_kind_of_result(result):
    assert is_fused(compared(Form(result=result), {}))
