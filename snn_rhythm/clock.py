"""The step travels with the state: a gated neuron's state variables are tensors that know their next step.

Whatever is computed from such a tensor knows it too. A state that owes nothing to an earlier one starts at step 0.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.support import private
from snn_rhythm.support.private import ignoring_subclasses

FIRST_STEP = torch.zeros((), dtype=torch.long, device="cpu")
_ONE = FIRST_STEP + 1
"""Adding a number would first make a tensor of it, at every step."""

# Their results take only a shape from the state, or belong to another layer.
_AFRESH = frozenset(
    [
        *(f"{kind}_like" for kind in ("zeros", "ones", "empty", "full", "rand", "randn", "randint")),
        *(f"new_{kind}" for kind in ("zeros", "ones", "empty", "full", "tensor")),
        *("zero_", "fill_", "uniform_", "normal_", "linear", "conv1d", "conv2d", "conv3d", "grad", "_grad"),
    ]
)
_PRODUCTS = frozenset(["mul", "mul_", "__mul__", "__rmul__", "__imul__"])
_SELECTIONS = frozenset(["__getitem__", "index_select"])
_SHAPED_LIKE_ANOTHER = frozenset(["to", "type_as", "view_as", "reshape_as", "expand_as"])


class Clocked(Tensor):
    """An ordinary tensor, but for its `next_step`."""

    next_step: Tensor
    """int64, 0-d, on the CPU: `torch.compile` would specialise on a number. A record of states has one per row."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            private.admit_thin_subclasses()
        return private.call_ignoring_subclasses(_handing_on, func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with ignoring_subclasses():
            return stamp(self.detach().clone().requires_grad_(self.requires_grad), self.next_step)

    def __repr__(self) -> str:  # type: ignore[override]
        with ignoring_subclasses():
            return repr(self.as_subclass(Tensor))


torch.serialization.add_safe_globals([Clocked])
private.THIN_SUBCLASSES.append(Clocked)


def _handing_on(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = func(*args, **kwargs)
    if isinstance(func, private.Operator):  # A compiled graph, which has already handed the step on.
        return result
    return hand_on(name_of(func), (*args, *kwargs.values()), result)


def name_of(func: Any) -> str:
    """Returns the name of a PyTorch function, or of the property whose getter it is."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def hand_on(name: str, arguments: tuple[Any, ...], result: Any) -> Any:
    """Give the `result` of the operation `name` the step of its `arguments`, unless it starts afresh."""
    if isinstance(result, tuple | list) and name != "tolist":
        for part in result:
            hand_on(name, arguments, part)
    elif name == "__setitem__":
        if _is_everything(arguments[1]):
            hand_on("copy_", (arguments[0], arguments[2]), arguments[0])
    elif isinstance(result, Tensor) and result.ndim and result.is_floating_point():
        step = _step_after(name, arguments)
        if step is not None:
            return stamp(result, step)
        if hasattr(result, "next_step") and not torch.compiler.is_compiling():
            result.next_step.was_overwritten = True  # Other tensors may share this one's memory.
        return unstamp(result)
    return result


def _step_after(name: str, arguments: tuple[Any, ...]) -> Any:
    if name in _AFRESH or (name in _PRODUCTS and any(isinstance(a, int | float) and a == 0 for a in arguments)):
        return None
    sources = arguments[1:2] if name == "copy_" else arguments[:1] if name in _SHAPED_LIKE_ANOTHER else arguments
    steps = _steps(part for source in sources for part in (source if isinstance(source, tuple | list) else [source]))
    if not steps:
        return None
    if steps[0].ndim:
        row = arguments[1] if name == "__getitem__" else slice(None)
        return steps[0][row[0] if isinstance(row, tuple) else row]
    if name in ("stack", "cat") and _latest(steps) is not _latest(steps, min):
        return None  # A record over time is no state.
    if name in _SELECTIONS and not torch.compiler.is_compiling() and hasattr(steps[0], "luggage"):
        return _for_selection(steps[0], name, arguments)
    return _latest(steps)


def _for_selection(step: Any, name: str, arguments: tuple[Any, ...]) -> Tensor:
    """Returns `step` with the same samples picked from its `luggage`, which is state that the caller never sees."""
    source, *index = arguments
    if any(value.shape != source.shape for value in step.luggage.values()):
        return step
    picked: Any = step.clone()
    picked.luggage = {key: getattr(value, name)(*index) for key, value in step.luggage.items()}
    return picked


def _steps(values: Iterable[Any]) -> list[Any]:
    return [value.next_step for value in values if isinstance(value, Tensor) and hasattr(value, "next_step")]


def _latest(steps: list[Any], pick: Any = max) -> Any:
    if len(steps) == 1 or torch.compiler.is_compiling() or steps[0].ndim:
        return steps[0]
    with private.ignoring_torch_functions():
        return pick(steps, key=int)


def _is_everything(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def step_of(state: Iterable[Tensor]) -> Any:
    """Returns the next step of a state's variables, or None if all are fresh."""
    found = None
    for value in state:
        step = getattr(value, "next_step", None) if isinstance(value, Tensor) else None
        if step is not None and step is not found:
            found = step if found is None else _latest([found, step])
    return found


def now(step: Tensor | None, override: int | Tensor | None) -> Tensor:
    """Returns the step of a call, from that of its state and the caller's own."""
    if override is not None:
        return FIRST_STEP + override
    return FIRST_STEP if step is None else step


def require_traceable(step: Tensor | None) -> None:
    """An exporter would take a step that it did not see being counted for a constant, and so stop the rhythm."""
    if step is None or not hasattr(step, "is_traced"):
        raise UnsupportedNeuronError(
            "this export would freeze the rhythm, since the state's step comes from outside it or was lost in an "
            "edit. Export one step with snn_rhythm.Step(net), or pass the step as a tensor: lif(x, state, t=t)."
        )


def after(step: Tensor | None, may_be_exported: bool = True) -> Tensor:
    """Returns the step that follows `step`, or the first if that is None."""
    following = FIRST_STEP + 0 if step is None else step + _ONE
    if may_be_exported and private.is_exporting():
        following.is_traced = True  # type: ignore[attr-defined]
    return following


def stamp(tensor: Tensor, step: Any) -> Tensor:
    """Makes `tensor` know `step`, and returns it."""
    if torch.compiler.is_dynamo_compiling():
        private.admit_thin_subclasses()
        tensor = tensor.as_subclass(Clocked)
    elif type(tensor) is Tensor:
        tensor.__class__ = Clocked  # `as_subclass` gives a view, which snnTorch could not detach in place.
    tensor.next_step = step  # type: ignore[attr-defined]
    return tensor


def unstamp(tensor: Tensor) -> Tensor:
    """Makes `tensor` forget its step, and returns it."""
    if not torch.compiler.is_dynamo_compiling():
        vars(tensor).pop("next_step", None)
        if type(tensor) is Clocked:
            tensor.__class__ = Tensor  # type: ignore[assignment]
    return tensor


def plain(tensor: Tensor) -> Tensor:
    """Returns the same values without a step. `tensor` keeps its own."""
    if not hasattr(tensor, "next_step"):
        return tensor
    with ignoring_subclasses():
        return unstamp(tensor.clone())
