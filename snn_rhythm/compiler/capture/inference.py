"""What one PyTorch call returns and does, found by making it once on stand-in tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm import clock
from snn_rhythm.compiler.ir.graph import Call, Value
from snn_rhythm.support import private

# They give a view of some tensors and a copy of others.
_SOMETIMES_VIEWS = frozenset(["reshape", "reshape_as", "flatten", "unflatten", "contiguous", "ravel"])


class Behaviour(NamedTuple):
    container: Any
    """The type that holds the results, or None for a lone tensor or no result."""
    results: tuple[Value, ...]
    shares: tuple[int | None, ...]
    """For each result, the operand whose memory it may share."""
    edits: tuple[int, ...]
    """The operands that it changes in place."""
    edited: tuple[Value, ...]
    """What they are like afterwards."""
    is_random: bool
    reads_values: bool
    """Its result is no tensor, or has a shape that depends on the data."""


def infer(call: Call) -> Behaviour:
    """It draws no numbers from the generators."""
    with torch.random.fork_rng(list({value.device for value in call.inputs if value.device.type == "cuda"})):
        return _infer_either_way(call)


def _infer_either_way(call: Call) -> Behaviour:
    try:
        return _infer(call, roomy=call.name == "__setitem__" or call.name.endswith("_") != call.name.endswith("__"))
    except (RuntimeError, ValueError):  # It writes to an operand, or minds its layout.
        return _infer(call, roomy=True)


def stand_in(value: Value, roomy: bool = True) -> Tensor:
    """Zeros. Unless `roomy`, they take no memory and cannot be written to."""
    zeros = torch.zeros(value.shape if roomy else (), dtype=value.dtype, device=value.device)
    with torch.enable_grad():
        return zeros.requires_grad_(value.requires_grad).clone().expand(value.shape)


def _infer(call: Call, roomy: bool) -> Behaviour:
    with torch.inference_mode(False), torch.set_grad_enabled(call.records_gradient):
        operands = [stand_in(value, roomy) for value in call.operands]  # type: ignore[arg-type]
        versions, queue = [*map(private.version, operands)], iter(operands)
        filled = call.mapped(lambda _: next(queue))
        with _Tags() as tags:
            returned = call.func(*filled.args, **filled.kwargs)
    edits = [index for index, tensor in enumerate(operands) if private.version(tensor) != versions[index]]
    if call.name in ("batch_norm", "instance_norm") and call.kwargs.get("training", call.kwargs.get("use_input_stats")):
        statistics = [*call.args[1:3], call.kwargs.get("running_mean"), call.kwargs.get("running_var")]
        edits = [index for index, value in enumerate(call.operands) if any(value is each for each in statistics)]
    is_many = isinstance(returned, tuple | list)
    parts = list(returned) if is_many else [] if returned is None and edits else [returned]
    if not all(isinstance(part, Tensor) and part.layout is torch.strided for part in parts):
        return Behaviour(None, (), (), (), (), False, True)
    memory = [*map(private.memory_of, operands)]
    shares = [memory.index(own) if own in memory else None for own in map(private.memory_of, parts)]
    if clock.name_of(call.func) in _SOMETIMES_VIEWS:
        shares = [0]
    results = tuple(map(Value.like, parts))
    container = type(returned) if is_many else None
    edited = tuple(Value.like(operands[index]) for index in edits)
    # An autograd function is replayed whole, so it may read what it likes on the way to a result of its input's shape.
    is_sealed = call.name == "apply" and {each.shape for each in results} <= {tuple(each.shape) for each in operands}
    reads_values = tags.reads_values and not is_sealed
    return Behaviour(container, results, tuple(shares), tuple(edits), edited, tags.is_random, reads_values)


class _Tags(private.TorchDispatchMode):
    is_random = reads_values = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            is_plain_index = func.overloadpacket.__name__ == "index" and not any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            )
            self.reads_values |= not is_plain_index
        return func(*args, **(kwargs or {}))
