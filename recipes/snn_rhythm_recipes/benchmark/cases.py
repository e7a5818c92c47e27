"""What is measured."""

from dataclasses import dataclass, replace

import snn_rhythm as sr

OURS = "snn_rhythm"
PLAIN = "plain loop"
"""The host library's own loop over the same neurons, ungated: snnTorch's, unless the neuron is Norse's."""
PEERS = ("Norse", "Norse compiled", "SpikingJelly", "SpikingJelly multi-step")


@dataclass(frozen=True)
class Case:
    """A training step on random input: forward, cross-entropy of the time-averaged output, backward and Adam."""

    neuron: str = "Leaky"
    duty: float | None = 0.1
    """None is the authors' default rhythm for PS-MNIST."""
    widths: tuple[int, ...] = (1, 64, 256, 256, 10)
    steps: int = 784
    batch: int = 256
    rivals: tuple[str, ...] = (PLAIN,)

    def rhythm(self, layer: int) -> sr.Rhythm:
        size = self.widths[layer + 1]
        if self.duty is None:
            return sr.Rhythm.ramp(size, period=(10 * (layer + 1), 100), duty=(0.01, 0.1), rounding="round")
        shortest = max(10, round(1 / self.duty))
        sampled = sr.Rhythm(size, period=(shortest, max(50, shortest)), seed=layer)
        # Rounded, since equation 7's floor would give a lower duty than the one named.
        return sr.Rhythm.from_steps(sampled.period, (sampled.period * self.duty).round(), sampled.shift)

    @property
    def without_rhythm(self) -> "Case":
        """All that a rival's time depends on."""
        return replace(self, duty=1.0, rivals=())


SUITES = {
    "headline": [Case(duty=None, rivals=(PLAIN, *PEERS)), Case()],
    "neurons": [Case(neuron) for neuron in ("RLeaky", "Synaptic", "LIFRecurrentCell", "LSNNRecurrentCell", "ASRNN")],
    "duty": [Case(duty=duty, rivals=(PLAIN, *PEERS)) for duty in (0.02, 0.05, 0.1, 0.3, 0.5, 1.0)],
    "scaling": [
        # The plain loop would need over 20 GB at the longest.
        *(Case(steps=784 * factor, rivals=(PLAIN,) * (factor <= 2)) for factor in (1, 2, 5, 10)),
        *(Case(widths=(1, 64, width, width, 10)) for width in (64, 512)),
        *(Case(batch=batch) for batch in (16, 64, 512)),
    ],
    "dvs": [Case(duty=0.3, widths=(2048, 512, 512, 11), steps=500, batch=64)],
}
