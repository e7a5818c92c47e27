"""NIR has no node for a rhythm, and the hosts' exporters would write a gated neuron out as a plain one."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch import nn

from snn_rhythm import Gated, UnsupportedNeuronError
from snn_rhythm.support.features import Feature, find


@functools.cache
def guard_nir_export() -> None:
    """Makes nirtorch refuse a gated model where it takes the model's graph, which each of those exporters asks for."""
    if find_spec("nirtorch") is None:
        return
    guard = Feature("exporting a gated model to NIR is not refused, although NIR has no node for a rhythm")
    # nirtorch has an old exporter and a new one. A release that lacks one of them needs no guard for it.
    for exporter, takes_graph in [
        ("extract_nir_graph", "to_nir.extract_torch_graph"),
        ("torch_to_nir", "torch_tracer.NIRTorchTracer.trace"),
    ]:
        if find(f"nirtorch.{exporter}", None) is not None:
            guard.patch(f"nirtorch.{takes_graph}", _refusing_rhythms)


def _refusing_rhythms(take_graph: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        models = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        if gated := [name for model in models for name, part in model.named_modules() if isinstance(part, Gated)]:
            raise UnsupportedNeuronError(
                f"NIR has no node for a rhythm, so the layers {gated} would behave differently. Export "
                "snn_rhythm.Step(model) to ONNX, or remove the rhythms with snn_rhythm.ungate(model)."
            )
        return take_graph(*args, **kwargs)

    return checked
