"""These are the CPU's kernels, in Numba.

A circuit runs as a list of operations, each a compiled function and a record of its arguments. `driver` takes one
tile of samples at a time through that list at every step. A value is a row per neuron that is computed, with a SIMD
lane per sample, so all that passes between layers stays in the cache. Only a cell's arithmetic is generated.
Where a batch is too small to fill the lanes, `folding` makes samples out of strips of each layer.
"""
