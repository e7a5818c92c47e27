"""The CPU kernels' copies between dense steps and tiles, against NumPy's indexing."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snn_rhythm.engines.cpu.layout import gather, scatter


@settings(max_examples=300)
@example(batch=70, size=1, lanes=32, duty=1.0, is_gradient=False)
@given(
    batch=st.integers(1, 70),
    size=st.integers(1, 26),
    lanes=st.sampled_from([8, 16, 32, 64]),
    duty=st.sampled_from([1.0, 0.5, 0.0]),
    is_gradient=st.booleans(),
)
def test_tiles_hold_the_chosen_columns_and_nothing_else_is_touched(batch, size, lanes, duty, is_gradient):
    random = np.random.default_rng(batch * size)
    dense = random.standard_normal((batch, size), dtype=np.float32)
    is_on = random.random(size) < duty
    neurons = np.flatnonzero(is_on).astype(np.uint32)
    padded = np.pad(dense, [(0, -batch % lanes), (0, 0)], "constant" if is_gradient else "edge")
    back = np.full((batch + 2, size), np.nan, np.float32)
    for tile, samples in enumerate(padded.reshape(-1, lanes, size)):
        rows = np.full((len(neurons) + 2, lanes), np.nan, np.float32)
        gather(rows[1:], dense, tile, neurons, is_gradient)
        np.testing.assert_array_equal(rows, between_nans(samples.T[neurons]))
        scatter(rows[1:], back[1:-1], tile, neurons)
    np.testing.assert_array_equal(back, between_nans(dense * is_on))


def between_nans(rows):
    return np.pad(rows, [(1, 1), (0, 0)], constant_values=np.nan)
