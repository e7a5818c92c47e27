"""The two ways of running a `Sequential`: a plain loop, and kernels that compute only the neurons that are on."""
