"""NIR has no node for a rhythm, and the hosts' exporters would write a gated neuron out as a plain one."""

import functools
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from snn_rhythm import Gated, UnsupportedNeuronError


@functools.cache
def guard_nir_export() -> None:
    """Have nirtorch refuse a gated model where it takes the model's graph, which each of those exporters asks for."""
    if find_spec("nirtorch") is None:
        return
    exporter: Any = import_module("nirtorch.to_nir")
    extract = exporter.extract_torch_graph

    @functools.wraps(extract)
    def refusing_rhythms(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if gated := [name for name, part in model.named_modules() if isinstance(part, Gated)]:
            raise UnsupportedNeuronError(
                f"NIR has no node for a rhythm, so the layers {gated} would behave differently. Export "
                "snn_rhythm.Step(model) to ONNX, or remove the rhythms with snn_rhythm.ungate(model)."
            )
        return extract(model, *args, **kwargs)

    exporter.extract_torch_graph = refusing_rhythms
