"""A rhythm's whole numbers meet floating point."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snn_rhythm as sr

CASTS = [torch.Tensor.bfloat16, torch.Tensor.half, torch.Tensor.float, lambda values: values.bfloat16().float()]


def loaded(state, cast):
    rhythm = sr.Rhythm(period=3, seed=9)
    rhythm.load_state_dict({key: cast(value) for key, value in state.items()})
    rhythm.fit((16,))
    return rhythm


@settings(max_examples=40)
@given(
    cast=st.sampled_from(CASTS),
    longest=st.integers(2, 30000),
    duty=st.floats(0.05, 1),
    size=st.sampled_from([16, None]),
)
def test_a_state_dict_that_was_cast_loads_as_the_same_rhythm(cast, longest, duty, size):
    rhythm = sr.Rhythm(size, period=(longest // 2, longest), duty=duty, seed=2**31 + 5)
    twin = loaded(rhythm.state_dict(), cast)
    rhythm.fit((16,))
    assert [getattr(twin, name).tolist() for name in twin.WAVES] == [
        getattr(rhythm, name).tolist() for name in twin.WAVES
    ]


def test_a_mask_keeps_its_length():
    assert loaded(sr.Rhythm.pulse(16, period=(2, 9), length=1301).state_dict(), torch.Tensor.bfloat16).wrap == 1301


@pytest.mark.parametrize(("period", "has_spare_bytes"), [(301, False), (99_999, True)])
def test_a_rhythm_that_a_cast_has_spoiled_is_refused(period, has_spare_bytes):
    state = sr.Rhythm(16, period=period).state_dict()
    state = {key: value for key, value in state.items() if has_spare_bytes or "byte" not in key}
    assert loaded(state, torch.Tensor.double).period.unique() == period
    with pytest.raises(ValueError, match=r"period was cast to torch\.bfloat16"):
        loaded(state, torch.Tensor.bfloat16)


def test_an_edit_of_the_state_dict_counts():
    state = sr.Rhythm(16, period=1001).state_dict()
    state["period"].fill_(1000)
    assert loaded(state, torch.Tensor.double).period.unique() == 1000


@pytest.mark.parametrize("write", [lambda on, new: on.copy_(new), lambda on, new: setattr(on, "data", new)])
def test_floats_are_copied_if_they_are_whole_and_else_refused(write):
    rhythm = sr.Rhythm(4, period=10, duty=0.2)
    write(rhythm.on, torch.tensor([1.0, 2.9999, 5.0001, 7.0]))
    assert rhythm.mask(10).sum(0).tolist() == [1, 3, 5, 7]
    with pytest.raises(ValueError, match="round them first"):
        write(rhythm.on, 0.25 * rhythm.period)


def test_an_average_leaves_a_large_seed_alone():
    rhythm = sr.Rhythm(seed=2**31 + 12345)
    rhythm.seed.copy_(0.9 * rhythm.seed + 0.1 * rhythm.seed)
    assert rhythm.seed == 2**31 + 12345
