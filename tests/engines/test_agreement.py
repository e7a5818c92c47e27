"""Which differences between a plan and the plain call are put down to rounding."""

import pytest
import torch

from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.compiler.planning.comparison import disagreement


@pytest.mark.parametrize(("residue", "problem"), [(3e-7, ""), (1e-4, "its results differ")])
def test_exact_zeros_against_what_rounding_leaves(residue, problem):
    expected = [residue * torch.randn(1000)]
    assert disagreement(lambda _: [torch.zeros(1000)], {Value(): torch.ones(1)}, expected, []) == problem


def test_results_that_change_from_run_to_run_are_no_rounding():
    assert disagreement(lambda _: [torch.randn(1000)], {Value(): torch.ones(1)}, [torch.randn(1000)], [])
