"""The authors' trained PS-MNIST networks, in our neurons."""

import numpy as np
import pytest
import snntorch as snn
import torch
from torch import nn

import snn_rhythm as sr
from snn_rhythm_recipes.tasks.mnist import read_mnist


def linear(saved, prefix, layer=None):
    weights = {name: torch.from_numpy(saved[f"{prefix}_{name}"]) for name in ("weight", "bias")}
    layer = layer or nn.Linear(*weights["weight"].shape[::-1])
    layer.load_state_dict(weights)
    return layer


def network(saved):
    layers = []
    for k, size in enumerate([64, 256, 256], 1):
        if f"layer{k}_tau_mem" in saved:
            taus = {name: torch.from_numpy(saved[f"layer{k}_{name}"]) for name in ("tau_mem", "tau_adapt")}
            neuron = sr.neurons.ALIF(size, recurrent=k < 3, **taus)
            if k < 3:
                linear(saved, f"layer{k}_recurrent", neuron.recurrent)
        else:
            neuron = snn.Leaky(0.9, threshold=0.3, reset_mechanism="zero")
        rhythm = sr.Rhythm.from_steps(*(saved[f"layer{k}_{name}"] for name in ("period", "on", "shift")))
        layers += [linear(saved, f"layer{k}"), sr.gate(neuron, rhythm, reset_on_wake=False)]
    return sr.Sequential(*layers, linear(saved, "readout"), engine="fused")


@pytest.mark.parametrize(("name", "accuracy", "margin"), [("ffsnn", 0.9612, 0.001), ("asrnn", 0.9736, 0.0015)])
@torch.no_grad()
def test_the_recorded_accuracy(shared, name, accuracy, margin):
    saved = np.load(shared / f"reference/psmnist_rhythm_{name}.npz")
    images, labels = read_mnist(shared / "data/mnist", "t10k")
    x, net = torch.from_numpy(images[:, saved["permutation"]]).transpose(0, 1) / 255, network(saved)

    predictions = torch.cat([net(batch).mean(dim=0).argmax(dim=1) for batch in x.split(1000, dim=1)]).numpy()
    assert (predictions == labels).mean() == pytest.approx(accuracy, abs=margin)
    assert (predictions == saved["predictions"]).mean() > 0.995

    # A spike on its threshold can fall either way, so most rows agree closely and not all.
    logits = [net(x[:, :256]).mean(dim=0) for net.engine in ("fused", "reference")]
    for other in (logits[1], torch.from_numpy(saved["logits_first_256"])):
        assert ((logits[0] - other).abs().amax(dim=1) < 1e-3).float().mean() > 0.8
        assert (logits[0].argmax(dim=1) == other.argmax(dim=1)).float().mean() > 0.99
