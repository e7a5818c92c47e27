"""The fused engine's CUDA kernels, in Triton. Packed data is [pairs, B]: a row per pair of a `Schedule`."""
