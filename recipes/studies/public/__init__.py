"""Models with the shapes and the Python habits of public ones, written anew. Their inputs are synthetic."""

from studies.public import norse, snntorch, spikingjelly, tuned

SAMPLE = snntorch.CASES | norse.CASES | spikingjelly.CASES
"""Twenty models of all kinds, which were not chosen for their speed."""
TUNED = tuned.CASES
"""The models that the compiler was tuned on."""
