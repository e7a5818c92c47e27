"""From a model to a graph.

`recorder` runs Python code on tensors that have no data, and lists the calls made on them, while `watch` notes all
that the code reads and writes besides. It serves a hand-written loop (`loop`), the layers of a `Sequential` (`chain`)
and the inside of a neuron's step alike.
"""
