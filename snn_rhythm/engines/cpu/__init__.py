"""The fused engine's CPU kernels, in Numba. A tile is one SIMD vector of samples."""
