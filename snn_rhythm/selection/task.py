"""What a model is asked for, as far as a rhythm is concerned: from an example target, or else from its result."""

import enum
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn_rhythm.support import private

_LAST_STEPS = 3
"""A result that sums more steps than this is not taken for a forecast, unless the target says so."""


class Task(enum.Enum):
    """From the one that bears a rhythm best. Each value is the phrase by which `summary` explains a choice."""

    WHOLE = "one answer for the whole sequence"
    STEP_LABELS = "a class at every step"
    STEP_VALUES = "a real value at every step"
    LAST_VALUE = "a real value from the last steps"

    @property
    def is_regression(self) -> bool:
        """Whether it needs every step of the input, which no rhythm that we know of provides."""
        return self in (Task.STEP_VALUES, Task.LAST_VALUE)


class Output(NamedTuple):
    """One tensor of a model's result, other than records of hidden layers."""

    shape: tuple[int, ...]
    is_spikes: bool
    reach: float
    """Roughly how many steps went into it."""


class Sizes(NamedTuple):
    steps: int
    batch: int
    inputs: float
    """Values for each step and sample."""


def task_of_target(target: Any, outputs: Sequence[Output], sizes: Sizes) -> Task:
    """Of several targets, the one that asks most of a rhythm counts."""
    leaves = [target] if _is_array(target) else private.tree_leaves(target)
    if not leaves or not all(map(_is_array, leaves)):
        raise TypeError(f"target must be a batch of labels or values, as a tensor or several, got {target!r:.80}")
    reads_the_end = bool(outputs) and all(output.reach < sizes.steps / 2 for output in outputs)
    tasks = [Task.WHOLE]
    for values in map(torch.as_tensor, leaves):
        if _has_time_axis(values.shape, sizes):
            tasks.append(Task.STEP_LABELS if _are_labels(values) else Task.STEP_VALUES)
        elif reads_the_end and not _are_labels(values):
            tasks.append(Task.LAST_VALUE)
    return _most_demanding(tasks)


def _is_array(value: Any) -> bool:
    is_numbers = isinstance(value, list) and bool(value) and all(isinstance(each, int | float) for each in value)
    return is_numbers or hasattr(value, "__array__")


def _are_labels(values: Tensor) -> bool:
    return not values.is_floating_point() or values.unique().tolist() == [0, 1]


def task_of_result(outputs: Sequence[Output], sizes: Sizes, is_one_step: bool) -> Task:
    """A guess. Real outputs that are no wider than the input are taken for a regression, and wider ones for logits.

    Logits for each step may be pooled by the caller or may each have a label, and the second asks more of a rhythm.
    """
    has_spikes = any(output.is_spikes for output in outputs)
    copies = Counter(output.shape for output in outputs)  # A list may hold a tensor for each step.
    tasks = [Task.WHOLE]
    for output in outputs:
        has_axis = not is_one_step and _has_time_axis(output.shape, sizes, least=sizes.steps - 2)
        width = torch.Size(output.shape).numel() / sizes.batch / (sizes.steps if has_axis else 1)
        is_like_the_input = round(width) in (1, round(sizes.inputs))
        if has_axis or is_one_step or copies[output.shape] >= sizes.steps - 2:
            is_narrow = is_like_the_input or (width < sizes.inputs and not has_spikes)
            tasks.append(Task.STEP_VALUES if is_narrow and not output.is_spikes else Task.STEP_LABELS)
        elif is_like_the_input and not output.is_spikes and output.reach <= _LAST_STEPS:
            tasks.append(Task.LAST_VALUE)
    return _most_demanding(tasks)


def _most_demanding(tasks: list[Task]) -> Task:
    return max(tasks, key=list(Task).index)


def _has_time_axis(shape: Sequence[int], sizes: Sizes, least: float | None = None) -> bool:
    """The first steps are often left out of a target, and a forecast is a step or two shorter than its series."""
    others = list(shape) if sizes.batch == 1 or len(shape) > 1 else []
    if sizes.batch in others:
        others.remove(sizes.batch)
    return any((sizes.steps / 2 if least is None else least) <= size <= sizes.steps + 2 for size in others)
