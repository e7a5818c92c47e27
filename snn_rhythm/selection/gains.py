"""How large each gain is. `studies.learning` measures it."""

import functools
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from snn_rhythm.adapter import Gated
from snn_rhythm.frontends.compiling import uncompiled
from snn_rhythm.gating.gain import amplify
from snn_rhythm.gating.gates import gate
from snn_rhythm.gating.registry import is_neuron
from snn_rhythm.rhythms.rhythm import Rhythm
from snn_rhythm.selection.flow import Reader, Senders
from snn_rhythm.selection.survey import Survey


def add_gains(model: nn.Module, found: Survey, rhythms: Mapping[str, Rhythm]) -> None:
    """Amplify the weights that read the layers to which these `rhythms` have been given."""
    duties: dict[str | None, Tensor] = {
        name: (rhythm.on / rhythm.period).cpu() for name, rhythm in rhythms.items() if rhythm.on.any()
    }
    for (path, name), reader in found.readers.items():
        module = uncompiled(model.get_submodule(path))
        gain_for = functools.partial(_gain_for, reader, found, duties)
        gain = _by_columns(reader, getattr(module, name), gain_for)
        if (gain != 1).any():
            if is_neuron(module) and not isinstance(module, Gated):
                gate(module, Rhythm.always_on()).rhythm.reason = "its weights have a gain"  # type: ignore[union-attr]
            amplify(module, name, gain)


def _gain_for(reader: Reader, found: Survey, duties: Mapping[str | None, Tensor], senders: Senders) -> float:
    """Where all neurons of the `senders` have the duty d, it is 1 / d."""
    if senders <= reader.receivers:
        return 1  # Feedback that is amplified grows from step to step, and so does its gradient.
    layers = [duties.get(name, torch.ones(1)) for name in senders]
    if all(found.layers[name].is_integrator for name in reader.receivers):
        # A readout has no threshold to overdrive, and learns best where the slow neurons count in full.
        layers = [1 / (1 / each[each > 0]).mean() for each in layers]
    return 1 / statistics.fmean(each.mean().item() for each in layers)


def _by_columns(reader: Reader, weight: Tensor, gain_for: Callable[[Senders], float]) -> Tensor:
    """A number or, where the weight reads a concatenation, one for each of its inputs."""
    gain = torch.tensor(gain_for(reader.senders), device="cpu")
    columns = next(iter(reader.columns)) if len(reader.columns) == 1 else ()
    gains = [each for width, senders in columns for each in [gain_for(senders)] * width]
    if len(set(gains)) > 1 and weight.shape[1] % len(gains) == 0:  # Channels may have been flattened since.
        gain = torch.tensor(gains, device="cpu").repeat_interleave(weight.shape[1] // len(gains))
        gain = gain.view(-1, *[1] * (weight.ndim - 2))
    return gain.bfloat16().float()  # No cast of the model or of its state dict then changes it.
