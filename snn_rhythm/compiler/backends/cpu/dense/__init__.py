"""Layers that run between two kernels, on all steps at once and in float32.

PyTorch gives each large result new memory, and faulting that in takes longer than computing it. These reuse theirs.
"""
