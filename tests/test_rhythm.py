import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from snn_rhythm import Rhythm


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(-20, 20)), min_size=1), st.integers(0, 10**12)
)
def test_the_mask_is_equation_7(neurons, start):
    neurons = [(period, min(on, period), shift) for period, on, shift in neurons]
    mask = Rhythm.from_steps(*zip(*neurons, strict=True)).mask(12, start)
    assert mask.tolist() == [[(t - s) % c < k for c, k, s in neurons] for t in range(start, start + 12)]


def test_sampling_is_uniform_and_independent():
    rhythm = Rhythm(40_000, period=(97, 100), duty=(0.2, 0.6), phase=(0.5, 1))
    duty, phase = rhythm.on / rhythm.period, rhythm.shift / rhythm.period
    assert rhythm.period.bincount()[97:].tolist() == pytest.approx([10_000] * 4, rel=0.04)
    # The floor takes half a step off on average.
    assert duty.mean() == pytest.approx(0.4 - 0.5 / 98.5, abs=0.002)
    assert phase.mean() == pytest.approx(0.75 - 0.5 / 98.5, abs=0.002)
    assert (torch.stack([rhythm.period, duty, phase]).corrcoef() - torch.eye(3)).abs().max() < 0.02


def test_numbers_are_constants_and_the_floor_is_exact():
    rhythm = Rhythm(2, period=100, duty=0.29, phase=0.57)
    assert (rhythm.period.tolist(), rhythm.on.tolist(), rhythm.shift.tolist()) == ([100] * 2, [29] * 2, [57] * 2)


def test_no_neuron_is_dead_unless_asked():
    ranges = {"period": (10, 100), "duty": (0.01, 0.1)}
    assert Rhythm(20_000, **ranges).on.min() == 1
    assert (Rhythm(20_000, min_on=0, **ranges).on == 0).float().mean() == pytest.approx(0.18, abs=0.015)


def test_the_seed_alone_decides():
    before = torch.get_rng_state()
    first = Rhythm(50, seed=3).mask(60)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(99)
    lazy = Rhythm(seed=3)
    lazy.fit((50,))
    assert torch.equal(lazy.mask(60), first)
    assert not torch.equal(Rhythm(50, seed=4).mask(60), first)


def test_the_ramp_has_the_dead_neurons_of_the_authors_default():
    layers = [
        Rhythm.ramp(n, period=(c, 100), duty=(0.01, 0.1), rounding="round") for n, c in [(64, 10), (256, 20), (256, 30)]
    ]
    assert [int((layer.on == 0).sum()) for layer in layers] == [9, 24, 14]


@pytest.mark.parametrize(("model", "period"), [("ffsnn", (10, 50)), ("asrnn", (10, 100))])
def test_the_ramp_gives_the_integers_of_the_authors_networks(shared, model, period):
    saved = np.load(shared / f"reference/psmnist_rhythm_{model}.npz")
    for layer, size in enumerate([64, 256, 256], 1):
        rhythm = Rhythm.ramp(size, period=period, duty=0.1, rounding="round")
        for name in ("period", "on", "shift"):
            assert getattr(rhythm, name).tolist() == saved[f"layer{layer}_{name}"].tolist()


def test_the_pulse_is_a_rotated_mask():
    rotated = [np.roll(np.arange(1301) % (1 + j % 3) == 0, j // 3) for j in range(36)]
    assert np.array_equal(Rhythm.pulse(36, period=(1, 3), length=1301).mask(1301).T, rotated)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("period", value) for value in (0, (0, 5), (9, 3), 2.5, math.nan, math.inf, "10")),
        *(("duty", value) for value in (0, 1.5, (0.5, 0.1), (0.1, math.nan), (0.1, 0.2, 0.3))),
        *(("phase", value) for value in (-0.1, (0, 2), math.nan)),
        *(("size", value) for value in (0, -3, 2.5)),
        ("seed", -1),
    ],
)
def test_a_bad_argument_is_named_with_its_value(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} .*{re.escape(repr(value))}"):
        Rhythm(**{"size": 4, name: value})


@pytest.mark.parametrize(
    ("steps", "message"),
    [((0, 0), "period .* 0"), ((3, 4), "on .* 4"), ((3, 1, 0.5), "shift .* 0.5"), (([2, 3], [1, 1, 1]), "one shape")],
)
def test_bad_integers_are_named(steps, message):
    with pytest.raises(ValueError, match=message):
        Rhythm.from_steps(*steps)


def test_fitting_a_layer():
    assert Rhythm(3).fit((3, 5, 6)) == (3, 1, 1)
    assert Rhythm(6).fit((3, 5, 6)) == (1, 1, 6)
    assert Rhythm(per_channel=True).fit((3, 5, 6)) == (3, 1, 1)
    assert Rhythm().fit((3, 5, 6)) == (3, 5, 6)
    with pytest.raises(ValueError, match="ambiguous"):
        Rhythm(3).fit((3, 3, 3))
    with pytest.raises(ValueError, match=r"size \(4,\) does not fit a layer of shape \(5,\)"):
        Rhythm(4).fit((5,))
    with pytest.raises(ValueError, match="no size yet"):
        Rhythm().mask(3)


def test_it_stays_integer_under_half():
    rhythm = Rhythm(4, period=5001).half()
    assert rhythm.period.dtype == torch.long
    assert rhythm.period.tolist() == [5001] * 4


@pytest.mark.parametrize("seed", range(3))
def test_logarithmic_spacing_gives_each_octave_as_many_neurons(seed):
    periods = Rhythm((8, 50), period=(64, 1024), spacing="log", seed=seed).period.flatten()
    assert torch.bincount(periods.log2().long() - 6).tolist() == pytest.approx([100] * 4, abs=1)
    assert periods[:50].log2().long().unique().tolist() == [6, 7, 8, 9]  # They are not in order.
    with pytest.raises(ValueError, match="spacing must be"):
        Rhythm(spacing="geometric")
