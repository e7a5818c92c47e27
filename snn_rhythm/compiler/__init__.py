"""Turns a model's loop over time into kernels that compute only the neurons that are on."""
