"""Choosing a rhythm by trying several on the user's own training."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

from snn_rhythm.analysis.activity import activity_of
from snn_rhythm.analysis.instrument import copy_of
from snn_rhythm.frontends.compiling import compile
from snn_rhythm.gating.gates import device_of, ungate
from snn_rhythm.gating.traceless import keeping_randomness
from snn_rhythm.selection.choice import ladder
from snn_rhythm.selection.model_gating import NoRhythmWarning, gate_model, known_neurons, survey
from snn_rhythm.selection.survey import Survey, inputs_of
from snn_rhythm.support import private
from snn_rhythm.support.text import table

UNGATED, RULE = "ungated", "gate_model"


class Candidate(NamedTuple):
    """One row of a `Comparison`."""

    name: str
    """One of "ungated", "gate_model" (the rule's own choice), "gentle", "moderate", "sparse" and "paper"."""
    duty: float
    """The mean over the hidden neurons."""
    score: float
    """NaN if it failed."""
    operations: float
    """Synaptic operations and neuron updates for one sample of the example, after training. NaN if it failed."""
    seconds: float
    """Spent in `score`, compilation included."""
    failure: str = ""
    """What it raised, or that its score was not finite."""


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for a table."""

    candidates: list[Candidate]
    winner: Candidate
    tolerance: float
    best: nn.Module = field(repr=False)
    """A copy of the model, with the weights that it was given, and gated like the winner."""

    def __str__(self) -> str:
        rows = [("rhythm", "duty", "score", "operations", "seconds", "")]
        for each in self.candidates:
            figures = ("-", "-") if each.failure else (f"{each.score:.4g}", f"{each.operations:,.0f}")
            note = "best" if each is self.winner else each.failure
            rows.append((each.name, f"{each.duty:.2f}", *figures, f"{each.seconds:.1f}", note))
        return f"{table(rows)}\nThe best has the fewest operations within {100 * self.tolerance:g}% of the top score."


def compare(
    model: nn.Module,
    example: Any,
    score: Callable[[Any], Any],
    *,
    tolerance: float = 0.01,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Try `model` ungated and with several rhythms, from gentle to the paper's. `model` itself is not changed.

    Each candidate is a compiled copy, and starts from the same weights and the same state of the random generators.
    One that raises, or whose score is not finite, is reported as such and cannot win.

    Args:
        model: A module that is not yet trained. Any rhythms that it has are left out of the copies.
        example: An input for `model`, as in `gate_model`.
        score: Trains the model that it is given for a short while, and returns a validation score. Higher is better.
        tolerance: Of the candidates whose score is within this share of the top score, the one with the fewest
            operations wins.
        progress: Whether to show a progress bar.
        **options: `target`, `gain`, `steps`, `exclude`, `seed` and `reset_on_wake`, for `gate_model`.
    """
    if not callable(score):
        raise TypeError(f"score must be a function that trains a model and returns a number, got {score!r}")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a share of the top score, such as 0.01, got {tolerance!r}")
    if unknown := sorted(options.keys() - {"target", "gain", "steps", "exclude", "seed", "reset_on_wake"}):
        raise TypeError(f"compare chooses the rhythms itself, and takes no {unknown}")
    bare = ungate(copy_of(model))
    neurons = set(known_neurons(bare))
    found = survey(bare, example, options.get("steps"), options.get("target"), False, ungated=neurons)
    models = _distinct({UNGATED: bare, **_gated_copies(bare, example, found, options)})

    candidates, errors = [], []
    with tqdm(models.items(), desc="compare", unit="rhythm", leave=False, disable=not progress) as bar:
        for name, untrained in bar:
            bar.set_postfix_str(name)
            candidate, error = _tried(name, copy_of(untrained), example, score, found)
            candidates.append(candidate)
            errors += [error] if error else []
    scored = [each for each in candidates if not each.failure]
    if not scored:
        failures = "".join(f"\n  {each.name}: {each.failure}" for each in candidates)
        raise RuntimeError(f"no candidate has a score:{failures}") from next(iter(errors), None)
    top = max(each.score for each in scored)
    close = [each for each in scored if each.score >= top - tolerance * abs(top)]
    are_counted = not any(math.isnan(each.operations) for each in close)
    winner = min(close, key=lambda each: each.operations if are_counted else each.duty)
    _enlist(models[winner.name])
    return Comparison(candidates, winner, tolerance, models[winner.name])


def _gated_copies(bare: nn.Module, example: Any, found: Survey, options: dict[str, Any]) -> dict[str, nn.Module]:
    hidden = {name: layer for name, layer in found.layers.items() if not layer.is_output}
    plans: dict[str, Any] = {RULE: {}}
    for name, layer in hidden.items():
        for rung, settings in ladder(layer).items():
            plans.setdefault(rung, {})[name] = settings
    with warnings.catch_warnings(action="ignore", category=NoRhythmWarning):
        return {
            name: gate_model(copy_of(bare), example, layers={"*": {}, **plan}, **options)
            for name, plan in plans.items()
        }


def _distinct(models: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Without repeats, as where the sequence is short or the rule leaves every layer open."""
    first: dict[Any, str] = {}
    for name, model in models.items():
        rhythms = [getattr(neuron, "rhythm", None) for neuron in known_neurons(model).values()]
        waves = [None if each is None or each.is_always_on else (each.ranges, each.size) for each in rhythms]
        first.setdefault(tuple(waves), name)
    return {name: models[name] for name in first.values()}


def _tried(
    name: str, twin: nn.Module, example: Any, score: Callable[[Any], Any], found: Survey
) -> tuple[Candidate, Exception | None]:
    duty, start = found.hidden_duty(twin), time.perf_counter()
    with keeping_randomness(*filter(None, [device_of(twin)])), _enlisted(twin):
        try:
            result = score(compile(twin))
        except Exception as error:
            failure = f"raised {type(error).__name__}: {error}".splitlines()[0]
            return Candidate(name, duty, math.nan, math.nan, time.perf_counter() - start, failure), error
        seconds = time.perf_counter() - start
        if not hasattr(result, "__float__"):
            raise TypeError(f"score must return a number, got {result!r:.80}")
        value = float(result.detach() if hasattr(result, "detach") else result)
        if not math.isfinite(value):
            return Candidate(name, duty, math.nan, math.nan, seconds, f"scored {value}"), None
        return Candidate(name, duty, value, _operations(twin, example, found.batch), seconds), None


def _operations(model: nn.Module, example: Any, samples: int) -> float:
    device = device_of(model)  # Training may have moved it.
    inputs = private.tree_map_only(Tensor, lambda x: x.to(device, copy=True), inputs_of(example))
    try:
        work = activity_of(model, inputs, samples)
    except Exception as error:  # The training has been paid for, and the duty can rank the candidates too.
        warnings.warn(f"operations could not be counted, so the lowest duty is the cheapest: {error}", stacklevel=4)
        return math.nan
    return work.synaptic_operations + sum(layer.neuron_updates for layer in work.layers.values())


def _enlist(twin: nn.Module) -> list[tuple[list[Any], nn.Module]]:
    """snnTorch resets and detaches the neurons in its list of `instances`, which a copy does not join by itself."""
    entries = [
        (listed, neuron)
        for neuron in known_neurons(twin).values()
        if isinstance(listed := getattr(type(neuron), "instances", None), list) and neuron not in listed
    ]
    for listed, neuron in entries:
        listed.append(neuron)
    return entries


@contextmanager
def _enlisted(twin: nn.Module) -> Iterator[None]:
    entries = _enlist(twin)
    try:
        yield
    finally:
        for listed, neuron in entries:
            if neuron in listed:
                listed.remove(neuron)
