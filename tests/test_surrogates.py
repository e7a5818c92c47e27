import pickle

import pytest
import torch
from scipy.stats import laplace, norm

from snn_rhythm.surrogates import Exponential, MultiGaussian, Rectangular, Triangular

X = [-1.5, -0.31, -0.29, 0.0, 0.29, 0.31, 0.5]


@pytest.mark.parametrize(
    ("surrogate", "expected"),
    [
        (Rectangular(), [0, 0, 1, 1, 1, 0, 0]),
        (Triangular(), [0, 0.69, 0.71, 1, 0.71, 0.69, 0.5]),
        (Exponential(), 0.2 * laplace.pdf(X, scale=0.2)),
        (
            MultiGaussian(),
            0.5 * (1.15 * norm.pdf(X, 0, 0.5) - 0.15 * norm.pdf(X, 0.5, 3) - 0.15 * norm.pdf(X, -0.5, 3)),
        ),
    ],
)
def test_values_and_gradients_survive_pickling(surrogate, expected):
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    spikes = pickle.loads(pickle.dumps(surrogate))(x)
    spikes.sum().backward()
    assert spikes.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert x.grad.tolist() == pytest.approx(expected)


def test_a_width_must_be_positive():
    with pytest.raises(ValueError, match=r"width .* 0"):
        Rectangular(0)
