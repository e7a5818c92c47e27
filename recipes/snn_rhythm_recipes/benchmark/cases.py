"""What is measured."""

from dataclasses import dataclass, replace
from typing import Any

import snn_rhythm as sr

OURS = "snn_rhythm"
"""`sr.Sequential` for a chain, and `sr.compile` for a hand-written model or for SpikingJelly's layers."""
PLAIN = "plain loop"
"""The host library's own loop over the same neurons, ungated. SpikingJelly's is its multi-step mode."""
AS_A_LOOP, OWN_LOOP, ONNX = "snn_rhythm, as a loop", "gated, not compiled", "snn_rhythm in ONNX"
GATED = (OURS, AS_A_LOOP, OWN_LOOP, ONNX)
TORCH_COMPILE, JAX = "torch.compile", "JAX scan"
FUSED_PEER = "SpikingJelly multi-step"
PEERS = ("Norse", "Norse compiled", "SpikingJelly", FUSED_PEER, JAX)


@dataclass(frozen=True)
class Case:
    """A training step on random input: forward, cross-entropy of the time-averaged output, backward and Adam."""

    neuron: str = "Leaky"
    duty: float | None = 0.1
    """None is the authors' default rhythm for PS-MNIST or, for a `model`, the choice of `gate_model`."""
    widths: tuple[int, ...] = (1, 64, 256, 256, 10)
    steps: int = 784
    batch: int = 256
    rivals: tuple[str, ...] = (PLAIN,)
    model: str = ""
    """One of `loops.LOOPS`, in place of the chain of `neuron`s."""
    per_channel: bool | None = None
    is_stream: bool = False
    """In place of training: one call for each step, with no gradient."""
    has_rhythm: bool = True
    """If not, a `model` is only compiled."""
    has_varying_lengths: bool = False
    """Each batch then has from a third of `steps` to all of them, and the time is a mean that includes recordings."""

    def rhythm(self, layer: int) -> sr.Rhythm:
        size = self.widths[layer + 1]
        if self.duty is None:
            return sr.Rhythm.ramp(size, period=(10 * (layer + 1), 100), duty=(0.01, 0.1), rounding="round")
        return self.at_its_duty(sr.Rhythm(size, seed=layer, **self.settings()))

    def settings(self) -> dict[str, Any]:
        """For `Rhythm` and `gate_model`."""
        if self.duty is None:
            return {}
        shortest = max(10, round(1 / self.duty))
        spread = {} if self.per_channel is None else {"per_channel": self.per_channel}
        return {"period": (shortest, max(50, shortest)), "duty": self.duty, **spread}

    def at_its_duty(self, rhythm: sr.Rhythm) -> sr.Rhythm:
        """In place. The on-steps are rounded, since equation 7's floor would give a lower duty than the one named."""
        if self.duty is not None and not rhythm.is_always_on:
            rhythm.on.copy_((rhythm.period * self.duty).round().long())
        return rhythm

    def contenders(self, device: str) -> list[str]:
        """On a GPU, the peer with fused kernels is the one to beat, wherever it has the network."""
        has_peer = device == "cuda" and self.neuron == "Leaky" and not (self.model or self.is_stream)
        return [*dict.fromkeys([*self.rivals, *[FUSED_PEER] * has_peer, OURS])]

    def seen_by(self, contender: str) -> "Case":
        """All that the contender's time depends on."""
        return replace(self, rivals=()) if contender in GATED else replace(self, duty=1.0, per_channel=None, rivals=())


_BESIDE_A_LOOP = PLAIN, OWN_LOOP, TORCH_COMPILE
SUITES = {
    "headline": [Case(duty=None, rivals=(PLAIN, *PEERS, AS_A_LOOP)), Case(rivals=(PLAIN, *PEERS, AS_A_LOOP, OWN_LOOP))],
    "loops": [
        Case(model="still image", duty=None, steps=25, batch=128, rivals=_BESIDE_A_LOOP),
        *(Case(model=name, steps=500, batch=128, rivals=_BESIDE_A_LOOP) for name in ("skips", "Norse recurrent")),
        *(
            Case(model="convolutions", steps=100, batch=32, per_channel=each, rivals=_BESIDE_A_LOOP)
            for each in (True, False)
        ),
    ],
    "research": [
        *(
            Case(model=name, has_rhythm=False, steps=100, batch=64)
            for name in ("inline adaptive", "inline adaptive, recurrent")
        ),
        *(Case(model=f"BatchNorm {span}", duty=None, steps=16, batch=16) for span in ("per step", "over all steps")),
        Case(model="checks and a counter", duty=None, steps=300, batch=64),
        Case(model="speech", duty=None, steps=600, batch=32, has_varying_lengths=True),
        Case("DHLIF"),
        Case(duty=0.12, widths=(40, 192, 160, 160, 12), batch=1, is_stream=True),
    ],
    "stream": [Case(batch=1, is_stream=True, rivals=(PLAIN, ONNX))],
    "neurons": [
        Case(neuron) for neuron in ("RLeaky", "Synaptic", "LIFRecurrentCell", "LSNNRecurrentCell", "ASRNN", "LIFNode")
    ],
    "duty": [Case(duty=duty) for duty in (0.02, 0.05, 0.1, 0.3, 0.5, 1.0)],
    "scaling": [
        # The plain loop would need over 20 GB at the longest.
        *(Case(steps=steps, rivals=(PLAIN,) * (steps < 2000)) for steps in (25, 784, 1568, 7840)),
        *(Case(widths=(1, 64, width, width, 10)) for width in (64, 512)),
        *(Case(batch=batch) for batch in (1, 16, 64)),
    ],
    "dvs": [Case(duty=0.3, widths=(2048, 512, 512, 11), steps=500, batch=64)],
    "dense": [
        *(Case(duty=duty, widths=(700, 256, 256, 20), steps=100, batch=128) for duty in (0.1, 0.5, 1.0)),
        *(Case(duty=0.5, widths=(700, 256, 256, 20), steps=25, batch=batch) for batch in (1, 1024)),
    ],
}
