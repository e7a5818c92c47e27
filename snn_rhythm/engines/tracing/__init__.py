"""From a neuron's own Python step to the arithmetic of a kernel.

`probe` runs on every call, to collect the neuron's current parameters and notice any change in what it computes.
`trace` runs only after a change, and records the step and its gradient as a `graph` of elementwise operations.
"""
