"""How large each gain is: one over the mean duty of what its weight reads."""

import statistics
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated
from snn_rhythm.frontends.compiling import uncompiled
from snn_rhythm.gating.gain import amplify
from snn_rhythm.gating.gates import gate
from snn_rhythm.gating.registry import is_neuron
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.selection.flow import Reader, Senders


def add_gains(model: nn.Module, readers: Mapping[tuple[str, str], Reader], duties: Mapping[str, float]) -> None:
    """Amplify the `readers` of the layers that have these `duties`."""
    for (path, name), reader in readers.items():
        module = uncompiled(model.get_submodule(path))
        gain = _gain_of(reader, getattr(module, name), duties)
        if (gain != 1).any():
            if is_neuron(module) and not isinstance(module, Gated):
                gate(module, Rhythm.always_on()).rhythm.reason = "its weights have a gain"  # type: ignore[union-attr]
            amplify(module, name, gain)


def _gain_of(reader: Reader, weight: Tensor, duties: Mapping[str, float]) -> Tensor:
    """A number or, where the weight reads a concatenation, one for each of its inputs."""

    def gain_for(senders: Senders) -> float:
        return 1 / (statistics.fmean(duties.get(name or "", 1) for name in senders) or 1)

    gain = torch.tensor(gain_for(reader.senders), device="cpu")
    columns = next(iter(reader.columns)) if len(reader.columns) == 1 else ()
    gains = [gain_for(senders) for width, senders in columns for _ in range(width)]
    if len(set(gains)) > 1 and weight.shape[1] % len(gains) == 0:  # Channels may have been flattened since.
        gain = torch.tensor(gains, device="cpu").repeat_interleave(weight.shape[1] // len(gains))
        gain = gain.view(-1, *[1] * (weight.ndim - 2))
    return gain.bfloat16().float()  # No cast of the model or of its state dict then changes it.
