"""Generates and launches the kernels of each kind of device."""
