"""Records each step of a neuron as one node, by standing in for its `forward` while a call is recorded."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snn_rhythm import clock
from snn_rhythm.adapter import Gated, Role, State, bare_class_of
from snn_rhythm.compiler.capture.reach import declared_attributes
from snn_rhythm.compiler.capture.recorder import Operation, Recorder, current
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.trials import trial
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.graph import inputs_of
from snn_rhythm.compiler.ir.nodes import Call, Check, Dynamics, NeuronStep, Node, advance
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.conventions import copies
from snn_rhythm.conventions.gated_step import clocked, gated_step
from snn_rhythm.errors import UnsupportedNeuronError
from snn_rhythm.gating.registry import adapter_for
from snn_rhythm.phase import Phase
from snn_rhythm.support import private

StepNumber = tuple[Value | int, int]
"""The step of a state from before the call, or 0, and a number of steps since."""


class _Abandoned(Exception):
    """The recording has ended before a neuron's call made any step, so that the plain call can take its place."""


class Interceptor:
    """Serves all the neurons of one recording."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, recorder.interceptor = recorder, self
        self.steppers: dict[nn.Module, NeuronRecorder] = {}
        self.read_by_steps: set[Value] = set()
        """The sources that steps read for themselves, where no node names them."""
        self._patched: list[nn.Module] = []
        self._numbers: dict[int, tuple[Tensor, StepNumber]] = {}

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Intercept each neuron that the reach knows, or comes to know in this context."""
        reach = self.recorder.watch.reach
        reach.on_neuron = self._patch
        try:
            for neuron in reach.neurons:
                self._patch(neuron)
            yield
        finally:
            reach.on_neuron = None
            for neuron in self._patched:
                del vars(neuron)["forward"]
                reach.table(vars(neuron)).ignored.discard("forward")

    def _patch(self, neuron: nn.Module) -> None:
        if "forward" not in vars(neuron):
            self.recorder.watch.reach.table(vars(neuron)).ignored.add("forward")
            vars(neuron)["forward"] = functools.partial(self._call, neuron)
            self._patched.append(neuron)

    def _call(self, neuron: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if current() is recorder and not recorder.paused and (stepper := recorder.attempt(self.stepper_of, neuron)):
            stepper.has_stepped, recorder.is_adapting = False, True
            intercept = functools.partial(stepper.adapter.intercept, neuron, stepper, *args, **kwargs)
            try:
                # A host's own code reads only the neuron, all of which is guarded.
                return recorder.watch.unseen(intercept) if stepper.is_vetted else intercept()
            except (_Abandoned, UnsupportedNeuronError) as error:
                if stepper.has_stepped:
                    raise
                recorder.stop(Refusal(str(error)))
            finally:
                recorder.is_adapting = False
        return type(neuron).forward(neuron, *args, **kwargs)

    def stepper_of(self, neuron: nn.Module) -> "NeuronRecorder":
        """Return the neuron's `Stepper`, and guard all that the neuron holds."""
        if neuron not in self.steppers:
            if vars(neuron).get("observers"):
                raise Refusal(f"a {bare_class_of(neuron).__name__} is observed, so that it must make every step")
            self.recorder.watch.reach.add_whole(neuron)
            self.steppers[neuron] = NeuronRecorder(neuron, self)
        return self.steppers[neuron]

    def number_of(self, step: int | Tensor | None) -> StepNumber:
        """Return how a plan finds the step that a state's clock, or the caller, has given."""
        if not isinstance(step, Tensor):
            return 0, step or 0
        if id(step) not in self._numbers:
            known = self.recorder.watch.reach.objects.values()
            owners = [each for each in known if isinstance(each, Tensor) and clock.step_of([each]) is step]
            if not owners or step.ndim:
                raise Refusal("it gives a neuron its step as a tensor", "Give it a number.")
            owner = self.recorder.sources.value_of(owners[0])
            self.note(step, (self.recorder.add(Call((Value(),), _step_of, (owner,))), 0))
        return self._numbers[id(step)][1]

    def note(self, step: Tensor, number: StepNumber) -> None:
        """Remember what a clock stands for."""
        self._numbers[id(step)] = step, number
        self.recorder.watch.reach.forbid([step])

    def check(self) -> None:
        """Refuse a call that changes a neuron between its steps, since a plan steps it as it is before the call."""
        reach = self.recorder.watch.reach
        if not self.read_by_steps.isdisjoint(self.recorder.edits.after_reading()):
            raise Refusal("it edits a tensor of a neuron between steps", "Do that before the loop.", "")
        for neuron, stepper in self.steppers.items():
            own = {*stepper.variables, *declared_attributes(neuron)[0]}
            for table in (reach.table(each) for part in neuron.modules() for each in private.tables_of(part)):
                if changed := sorted(reach.stored.intersection(reach.written(table)) - own):
                    name = bare_class_of(neuron).__name__
                    raise Refusal(f"it sets {changed} of a {name} during the call", "Do that before the call.", "")


class NeuronRecorder:
    """The `Stepper` of one neuron. It makes each step for real."""

    def __init__(self, neuron: nn.Module, interceptor: Interceptor) -> None:
        self.neuron, self.adapter = neuron, adapter_for(neuron)
        self.variables: tuple[str, ...] = ()
        self.has_stepped, self.is_vetted = False, self.adapter.is_vetted(neuron)
        self.last_step: Tensor | None = None
        """The clock of the newest state."""
        self.scratch = declared_attributes(neuron)[1]
        self._interceptor, self._recorder = interceptor, interceptor.recorder
        self._dynamics: Dynamics | None = None
        self._tried: set[Any] = set()
        self._rehearsed: dict[Any, Any] = {}
        # Stepping the neuron itself, and no twin of it, leaves its scratch attributes as the plain call would.
        self._in_place = copy.copy(self.adapter)
        vars(self._in_place).update(twin=lambda neuron: neuron)

    def rehearse(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, which is called once for each form of the arguments, and leaves no trace."""
        return self._unless_abandoned(self._recorder.attempt(self._rehearse, function, arguments))[0]

    def _rehearse(self, function: Callable[..., Any], arguments: Any) -> tuple[Any]:
        if (key := _form_of(arguments)) not in self._rehearsed:

            def on_zeros(*zeros: Tensor) -> None:
                queue = iter(zeros)
                with current().pausing(mutes=False), torch.no_grad():  # type: ignore[union-attr]
                    self._rehearsed[key] = function(*private.tree_map_only(Tensor, lambda _: next(queue), arguments))

            values = [Value.like(leaf) for leaf in private.tree_leaves(arguments) if isinstance(leaf, Tensor)]
            _try(self._recorder.watch, self._recorder.sources, self.neuron, on_zeros, values, self._recorder)
        return (self._rehearsed[key],)

    def _unless_abandoned(self, result: Any) -> Any:
        if result is None and not self.has_stepped:
            raise _Abandoned
        return result

    def advance(self, x: Tensor, state: State, t: int | Tensor | None = None) -> tuple[Tensor, State]:
        """Make and record one step. The new state knows the next one."""
        with private.ignoring_torch_functions():
            return self._recorder.watch.unseen(self._advance, x, state, t)

    def _advance(self, x: Tensor, state: State, t: int | Tensor | None) -> tuple[Tensor, State]:
        t = clock.step_of(state.values()) if t is None else t
        operation = self._unless_abandoned(self._recorder.attempt(self._begin, x, state, t))
        self.has_stepped = True
        output, new = self._make(operation, self._in_place, x, state, t)
        self._recorder.watch.reach.forbid(map(vars(self.neuron).get, self.scratch))
        return output, self._stamped(operation, output, new, t) if isinstance(self.neuron, Gated) else new

    def call(self, neuron: nn.Module, x: Tensor, state: State, t: int | Tensor) -> tuple[Tensor, State]:
        """Stand in for `Adapter.call`, as a `Sequential` uses it."""
        with private.ignoring_torch_functions():
            operation = self._recorder.attempt(self._begin, x, state, t)
            return self._recorder.watch.unseen(self._make, operation, self.adapter, x, state, t)

    def _stamped(self, operation: Operation | None, output: Tensor, new: State, t: int | Tensor | None) -> State:
        self.last_step = clock.after(t if isinstance(t, Tensor) else clock.now(None, t))
        spikes = [name for name in new if self.adapter.role(self.neuron, name) is Role.SPIKE]
        stamped = clocked(new, spikes, self.last_step, [output])
        if operation is not None and self._recorder.refusal is None:
            node: Any = operation.node
            self._interceptor.note(self.last_step, (node.start, node.offset + 1))
            for name, value in zip(self.variables, node.new_state, strict=True):
                if stamped[name] is not new[name]:
                    self._recorder.bind(stamped[name], value)
        return stamped

    def _make(self, operation: Operation | None, adapter: Any, x: Tensor, old: State, t: Any) -> tuple[Tensor, State]:
        names = self._dynamics.results if self._dynamics else (None, *old)
        results = self._recorder.perform(operation, self._step, adapter, x, old, 0 if t is None else t, names)
        named = dict(zip(names, results, strict=True))
        return named[self._dynamics.output_variable if self._dynamics else None], {name: named[name] for name in old}

    def _step(self, adapter: Any, x: Tensor, old: State, t: Any, names: tuple[str | None, ...]) -> list[Tensor]:
        output, new = advance(self.neuron, adapter, x, old, t)
        results, taken = [], {id(x), *map(id, old.values())}
        for each in (output if name is None else new[name] for name in names):
            results.append(each.clone() if id(each) in taken else each)  # Each result needs a tensor of its own.
            taken.add(id(each))
        return results

    def _begin(self, x: Tensor, state: State, t: int | Tensor | None) -> Operation:
        recorder = self._recorder
        self.variables = self.variables or tuple(state)
        tensors = [x, *(state[name] for name in self.variables)]
        given = [recorder.value_of(x), *map(self._state_value, tensors[1:])]
        if (forms := tuple(value.form for value in given)) not in self._tried:
            self._tried.add(forms)
            self._learn(x, given)
        start, offset = self._interceptor.number_of(t) if isinstance(self.neuron, Gated) else (0, 0)
        assert self._dynamics is not None
        is_given = [value in recorder.sources.objects for value in given[1:]]
        if isinstance(self.neuron, Gated) and any(is_given) and clock.step_of(tensors[1:]) is None:
            outside = itertools.compress(given[1:], is_given)
            recorder.add(Check((), _is_no_copy, (self.neuron, *outside), expected=True))
        node = NeuronStep((), self._dynamics, given[0], tuple(given[1:]), start, offset)
        operation = recorder.begin(node, tensors)
        operation.is_sealed = True
        return operation

    def _state_value(self, tensor: Tensor) -> Value:
        """Zeros in the form of an earlier state become plain zeros, so that the earlier state's shape is free."""
        value = self._recorder.value_of(tensor, form_matters=False)
        if value not in self._recorder.sources.zeros:
            return self._recorder.value_of(tensor)
        options = {"dtype": value.dtype, "device": value.device}
        return self._recorder.add(Call((Value(*value.form),), torch.zeros, (value.shape,), options))

    def _learn(self, x: Tensor, given: list[Value]) -> None:
        recorder = self._recorder
        dynamics, _, read = dynamics_of(recorder.watch, recorder.sources, self.neuron, self.variables, given, recorder)
        self._dynamics = self._dynamics or dynamics
        self._interceptor.read_by_steps |= read
        for source in map(recorder.sources.objects.__getitem__, read):
            if id(source) in recorder.watch.reach.objects:
                recorder.value_of(source)
        if any(bool(value.any()) for value in self.adapter.initial_state(self.neuron, x).values()):
            recorder.sources.has_loose_forms = False  # A state of another shape would not start from zero.


def dynamics_of(
    watch: Watch,
    sources: Sources,
    neuron: nn.Module,
    variables: tuple[str, ...],
    given: list[Value],
    outer: Recorder | None = None,
) -> tuple[Dynamics, tuple[Value, ...], set[Value]]:
    """Try out a step from an input and a state like those `given`, to guard what it reads and see that it is pure.

    Returns:
        The neuron's dynamics, values like the results of its step, and the sources that the step reads.
    """
    adapter, found = adapter_for(neuron), []

    def step(x: Tensor, *values: Tensor) -> None:
        old = dict(zip(variables, values, strict=True))
        phase = Phase(torch.ones((), dtype=torch.bool, device=x.device), None) if isinstance(neuron, Gated) else None
        output, new = adapter.step(neuron, x, old, phase)
        with current().pausing(), private.ignoring_torch_functions():  # type: ignore[union-attr]
            if isinstance(neuron, Gated):
                output, new = gated_step(neuron, x, old, 0, neuron.phase_at(0, new), output, new)
            dynamics = Dynamics(
                neuron, adapter, variables, next((key for key in variables if new[key] is output), None)
            )
            found.append((dynamics, tuple(Value.like(output if key is None else new[key]) for key in dynamics.results)))

    is_learning = torch.is_grad_enabled()
    stand_ins = [Value.like(value, requires_grad=is_learning and value.is_float, is_sequence=False) for value in given]
    nodes = _try(watch, sources, neuron, step, stand_ins, outer)
    return *found[0], {*inputs_of(nodes)} & sources.objects.keys()


def _try(
    watch: Watch, sources: Sources, neuron: nn.Module, function: Any, arguments: list[Value], outer: Recorder | None
) -> list[Node]:
    try:
        return trial(watch, sources, function, arguments, outer=outer)[0]
    except Refusal as refusal:
        raise refusal.within(f"the step of a {bare_class_of(neuron).__name__}") from refusal


def _form_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, dict):
        return *value, *map(_form_of, value.values())
    return tuple(map(_form_of, value)) if isinstance(value, tuple | list) else value


def _is_no_copy(neuron: Gated, *state: Tensor) -> bool:
    """Return whether a state that knows no step starts a sequence, and is no copy of the neuron's last one."""
    return copies.step_of_copy(neuron, [each.detach() for each in state]) is None


def _step_of(tensor: Tensor) -> int:
    return int(clock.step_of([tensor]))
