"""The two ways in which a neuron can be turned down."""


class UnsupportedNeuronError(TypeError):
    """The module cannot be gated or stepped through time. The message names an alternative."""


class NotFusableError(RuntimeError):
    """The fused engine cannot run this neuron. The reference engine can."""
