"""A third party's neuron, which knows nothing of snn_rhythm."""

from torch import nn


class Perfect(nn.Module):
    def forward(self, x, charge):
        charge = charge + x
        spikes = (charge > 1).to(x.dtype)
        return spikes, charge - spikes
