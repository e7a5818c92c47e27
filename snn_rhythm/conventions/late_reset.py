"""Lets a neuron such as `u = b * u * (1 - z) + x` pay its reset on waking, although the spike `z` is zero by then.

The gate keeps the last spike in the neuron's own time as one more held variable, the *owed* spike. A step can use `z`
in two ways. What reaches other neurons, or a variable that runs on, has already acted, and gets the emitted spike.
Every other use gets the owed one. One trial step, which follows where each use leads, tells them apart.
"""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snn_rhythm import clock
from snn_rhythm.adapter import Gated, Role, State, Stepper
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.phase import Phase
from snn_rhythm.support import private
from snn_rhythm.support.randomness import on_trial

_MIXING = re.compile(
    r"(bi|routed_)?linear|conv.*|r?matmul|(add|b|badd|sparse_)?b?m[mv]|einsum|tensordot|inner|(lstm|gru|rnn).*"
    r"|sum|mean|roll|flip|.*pool.*"
)
_RANDOM = re.compile(r".*dropout.*|bernoulli|poisson|normal")
_SHAPE_ONLY = re.compile(r".*_like|new_.*|.*_as")
_ASSIGNMENTS = ("__setitem__", "__set__")

Use = tuple[str, int]
"""A use is the name of an operation, and how many operations of that name read a spike before it."""
Trial = Callable[[State], tuple[Tensor, State]]
"""Makes a bare step from a state, and leaves the neuron as it is."""


class Uses(NamedTuple):
    """These are the operations of a step that read a spike."""

    every: frozenset[Use]
    own: frozenset[Use]
    """These act on the neuron itself, in its own time."""


def late_uses(neuron: Gated, state: State, spikes: Collection[str], trial: Trial) -> Uses:
    """Returns how the neuron's step uses its last `spikes`. It is found once for training and once for evaluation."""
    key = "uses", neuron.training
    if key not in neuron.phases.notes:
        with private.ignoring_torch_functions():  # The trial is no part of the call that a mode may be following.
            values = {name: value.detach().clone() for name, value in state.items()}
            flow = _Flow([(values[name], values[name]) for name in spikes])
            with on_trial(next(iter(values.values())).device), private.always_in(flow):
                output, new = trial(values)
        flow.kept(neuron, new)
        free = [value for name, value in new.items() if neuron.adapter.role(neuron, name) is Role.FREE]
        neuron.phases.notes[key] = flow.sorted_uses([output, *new.values()], free, neuron.bare_class.__name__)
    return neuron.phases.notes[key]


def paying(
    neuron: Gated,
    owed: Mapping[str, str],
    state: State,
    phase: Phase,
    trial: Trial,
    run: Callable[[State], tuple[Any, Tensor, State]],
) -> tuple[Any, Tensor, State]:
    """Returns `run(state)`, a bare step in which the neuron's own uses of a spike get the `owed` variable."""
    uses = late_uses(neuron, state, owed, trial)
    if not uses.own:
        return run(state)
    state = state | {spike: state[spike].clone() for spike in owed}  # One tensor of zeros may serve as every variable.
    # Where the neuron was on, the spike that is passed counts, since the caller may have edited it.
    pairs = [
        (state[spike], state[held] if phase.was_on is None else torch.where(phase.was_on, state[spike], state[held]))
        for spike, held in owed.items()
    ]
    with private.always_in(swap := _Swap(pairs, uses.own)):
        results = run(state)
    if kept := swap.kept(neuron, results[2]):
        results = private.tree_map(lambda leaf: kept.get(id(leaf), leaf), results)
    if swap.used != uses.every:
        raise UnsupportedNeuronError(
            f"{neuron.bare_class.__name__} does not use its last spike in the same way at every step, so the gate "
            f"cannot pay its reset on waking. {_REMEDY}"
        )
    return results


_REMEDY = 'Reset it from a clone of the spike that you declare as "held", or gate it with reset_on_wake=False.'


def send_along(owed: Mapping[str, str], state: State) -> None:
    """Puts the owed spikes of a new `state` with its step, so that they come back with it."""
    if not private.is_transforming() and all(map(private.is_ordinary, state.values())):
        with private.ignoring_torch_functions():
            clock.step_of(state.values()).luggage = {held: clock.plain(state[held]) for held in owed.values()}


def owed_at(neuron: Gated, owed: Mapping[str, str], old: State, step: Any, t: Any, is_recorded: bool = False) -> State:
    """Returns the owed spikes of the state `old`, which knows `step`, for a call that may give its own step `t`."""
    is_traced, found = is_recorded or private.is_transforming(), {}
    for spike, held in owed.items():
        luggage = None if is_traced else getattr(step, "luggage", {}).get(held)
        value = _on_the_module(neuron, held, step, t) if luggage is None else luggage
        if value is None or value.shape != old[spike].shape:
            if step is not None and _is_needed(neuron) and not neuron.rhythm.is_always_on:
                raise RuntimeError(
                    f"the reset that a paused {neuron.bare_class.__name__} owes was lost in an edit of its state. "
                    f"{_REMEDY}"
                )
            value = old[spike].clone()
        is_cut = not old[spike].requires_grad or (luggage is not None and old[spike].is_leaf)
        found[held] = value.detach() if is_cut and value.requires_grad else value
    return found


def owed_in_recording(
    neuron: Gated, owed: Mapping[str, str], old: State, step: Any, t: Any, stepper: Stepper, is_passed: bool
) -> State:
    """Does as `owed_at` does for a call that will be replayed, and that can therefore read only the module."""
    notes, last = neuron.phases.notes, [vars(neuron).get(held) for held in owed.values()]
    is_last = "recording" in notes and notes["recording"]() is stepper and clock.step_of(last) is step  # type: ignore[arg-type]
    notes["recording"] = weakref.ref(stepper)
    if is_passed and step is not None and not is_last and _is_needed(neuron):
        raise UnsupportedNeuronError(
            f"a {neuron.bare_class.__name__} that may owe a reset is passed a state other than its last of this call. "
            f"{_REMEDY}"
        )
    return owed_at(neuron, owed, old, step, t, is_recorded=True)


def _on_the_module(neuron: Gated, held: str, step: Any, t: Any) -> Tensor | None:
    value = vars(neuron).get(held)
    if value is None or (step is None and t is None):
        return None
    own = clock.step_of([value])
    if own is None or own is step or private.is_transforming():
        return value
    with private.ignoring_torch_functions():
        return value if int(own) == int(t if step is None else step) else None


def _is_needed(neuron: Gated) -> bool:
    found = [neuron.phases.notes.get(("uses", training)) for training in (True, False)]
    return any(uses is not None and uses.own for uses in found)


class _Swap(TorchFunctionMode):
    """Gives the `own` uses of a spike its counterpart. What is computed from spikes alone gets a counterpart too."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], own: Collection[Use] = ()) -> None:
        super().__init__()
        self.used: set[Use] = set()
        self._pairs, self._own = {id(pair[0]): pair for pair in pairs}, own
        self._counts: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})[0]

    def call(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Use | None]:
        """Returns the operation's result, and the use that it is, if it is one."""
        name, tensors = clock.name_of(func), _tensors_in((args, kwargs))
        is_spike = [id(tensor) in self._pairs for tensor in tensors]
        if not any(is_spike) or _SHAPE_ONLY.fullmatch(name):
            return func(*args, **kwargs), None
        if _is_in_place(name) and is_spike[0]:  # The step is writing its new spike.
            del self._pairs[id(tensors[0])]
            return func(*args, **kwargs), None
        if all(is_spike) and not _MIXING.fullmatch(name.strip("_")) and not _RANDOM.fullmatch(name):
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and id(result) not in self._pairs:
                self._pairs[id(result)] = result, self._with_counterparts(func, args, kwargs)
            return result, None
        use = self._count(name)
        result = self._with_counterparts(func, args, kwargs) if use in self._own else func(*args, **kwargs)
        # Dropout may return the spike itself, and this use must not be taken for the others.
        is_unchanged = not _is_in_place(name) and id(result) in self._pairs
        return result.clone() if is_unchanged else result, use

    def kept(self, neuron: Gated, new: State) -> dict[int, Tensor]:
        """Returns, by their ids, the replacements for held variables that only keep the last spike, as a delay does."""
        pairs = [self._pairs.get(id(new[name])) for name in new if neuron.adapter.role(neuron, name) is Role.HELD]
        return {id(emitted): owed for emitted, owed in filter(None, pairs) if self._count("kept")}

    def _count(self, name: str) -> Use:
        use = name, self._counts[name]
        self._counts[name] += 1
        self.used.add(use)
        return use

    def _with_counterparts(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = private.tree_map(lambda leaf: self._pairs.get(id(leaf), (None, leaf))[1], (args, kwargs))
        return func(*args, **kwargs)


@dataclass(eq=False)
class _Node:
    """It stands for the operation that last wrote a tensor."""

    parents: list["_Node"] = field(default_factory=list)
    use: Use | None = None


class _Flow(_Swap):
    """Notes which operations each tensor of a step comes from."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__(pairs)
        self._nodes: dict[int, tuple[Tensor, _Node]] = {}
        self._mixing: list[_Node] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, parents = clock.name_of(func), self._nodes_of((args, kwargs))
        result, use = self.call(func, args, kwargs or {})
        node = _Node([] if _SHAPE_ONLY.fullmatch(name) and not name.endswith("_as") else parents, use)
        if _MIXING.fullmatch(name.strip("_")):
            self._mixing.append(node)
        for tensor in _tensors_in(args[0] if name in _ASSIGNMENTS else result):
            self._nodes[id(tensor)] = tensor, node
        return result

    def sorted_uses(self, results: list[Tensor], free: list[Tensor], label: str) -> Uses:
        """Returns the uses, given all `results` of the step and those among them that run on."""
        ends, elsewhere = self._nodes_of(results), [*self._nodes_of(free), *self._mixing]
        direct = _uses_behind(ends, stops=elsewhere)
        if direct & _uses_behind(self._mixing, stops=[end for end in ends if end not in self._mixing]):
            raise UnsupportedNeuronError(
                f"{label} makes one value of its last spike that both resets it and feeds back, and after a pause "
                f"those two must differ. {_REMEDY}"
            )
        return Uses(frozenset(self.used), frozenset(self.used - (_uses_behind(elsewhere, stops=[]) - direct)))

    def _nodes_of(self, values: Any) -> list[_Node]:
        return [self._nodes[id(tensor)][1] for tensor in _tensors_in(values) if id(tensor) in self._nodes]


def _uses_behind(nodes: list[_Node], stops: list[_Node]) -> set[Use]:
    seen, waiting, uses = set(stops), list(nodes), set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.parents
            uses |= {node.use} if node.use else set()
    return uses


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in private.tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_in_place(name: str) -> bool:
    is_augmented = re.fullmatch(r"__i(add|sub|mul|truediv|and|or)__", name) is not None
    return name in _ASSIGNMENTS or is_augmented or (name.endswith("_") and not name.endswith("__"))
