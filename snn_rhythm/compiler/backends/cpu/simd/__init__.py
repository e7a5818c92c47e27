"""Gives Numba SIMD vectors of float32 and raw pointers. Only this package uses private names of Numba's.

Explicit vectors compile faster, and more surely, than vectorised loops. A vector may span several registers, and LLVM
then splits it. Nothing is bounds-checked.
"""
