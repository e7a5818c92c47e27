"""Finds the adapter of a neuron, and puts a gate on it or takes one off."""
