"""How a neuron's `forward` takes its state: a variable in each argument, or all of them in one tuple."""

import functools
import inspect
import re
from collections import namedtuple
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from snn_rhythm.adapter import State, bare_class_of

_NAMES_OF_A_STATE = re.compile(r".*(state|hidden|carry|memory).*|s|st|h|hx|prev")


def signatures(neuron: nn.Module) -> list[tuple[str, ...]]:
    """Returns the names after the input of each `forward` among the bases, but for those that only pass `*args` on."""
    bare: type = bare_class_of(neuron)
    return _signatures(bare)


def takes_packed_state(neuron: nn.Module, variables: Collection[str]) -> bool:
    """Returns whether the argument after the input is the whole state, as far as the signature shows."""
    bare: type = bare_class_of(neuron)
    return _takes_packed_state(bare, tuple(variables))


def packed(state: State) -> tuple[Tensor, ...]:
    """Returns the variables as a tuple that can be read by position or by name."""
    return _tuple_type(tuple(state))(*state.values())


def unpacked(arguments: Mapping[str, Any], variables: Collection[str]) -> State:
    """Returns the variables from the argument that holds one tensor for each, or nothing if there is none."""
    for value in arguments.values():
        if names := _names_in(value, variables):
            return {name: item for name, item in zip(names, value, strict=True) if isinstance(item, Tensor)}
    return {}


def with_state(
    names: Sequence[str], args: tuple[Any, ...], kwargs: Mapping[str, Any], state: State, variables: Collection[str]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of a call, whose parameters have `names`, with the tensors of `state` for its own."""

    def replaced(name: str | None, value: Any) -> Any:
        if name in variables and isinstance(value, Tensor):
            return state[name]  # type: ignore[index]
        inner = _names_in(value, variables)
        return rebuilt(value, [*map(replaced, inner, value)]) if inner else value

    positional = (replaced(names[at] if at < len(names) else None, value) for at, value in enumerate(args))
    return tuple(positional), {name: replaced(name, value) for name, value in kwargs.items()}


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """Returns `items` in a list, a tuple or a named tuple, whichever `sequence` is."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _names_in(value: Any, variables: Collection[str]) -> Collection[str]:
    if not isinstance(value, tuple | list) or len(value) != len(variables):
        return ()
    fields = getattr(value, "_fields", ())
    return fields if set(fields) == set(variables) else variables


def _parameters(neuron_class: type) -> list[list[inspect.Parameter]]:
    forwards = [vars(base)["forward"] for base in neuron_class.__mro__ if "forward" in vars(base)]
    parameters = [list(inspect.signature(forward).parameters.values())[1:] for forward in forwards]
    named = [each[1:] for each in parameters if not any(one.kind is one.VAR_POSITIONAL for one in each[:2])]
    return [[one for one in each if one.kind is not one.VAR_KEYWORD] for each in named] or [[]]


@functools.cache
def _signatures(neuron_class: type) -> list[tuple[str, ...]]:
    return [tuple(one.name for one in each) for each in _parameters(neuron_class)]


@functools.cache
def _takes_packed_state(neuron_class: type, variables: tuple[str, ...]) -> bool:
    own = _parameters(neuron_class)[0]
    if not own or any(one.name in variables for one in own):
        return False
    return own[0].default is inspect.Parameter.empty or bool(_NAMES_OF_A_STATE.fullmatch(own[0].name))


@functools.cache
def _tuple_type(variables: tuple[str, ...]) -> Any:
    return namedtuple("State", variables, rename=True)
