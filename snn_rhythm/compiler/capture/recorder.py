"""Lists the PyTorch calls that Python code makes, as it really runs on real tensors.

The list has no side effects: an edit in place becomes a new value. A line that repeats a call on the same values adds
no second node. When the code does something that cannot be listed, the recording stops and the code goes on.
"""

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snn_rhythm.compiler.capture.activations import Activations
from snn_rhythm.compiler.capture.bindings import Binding, Bindings
from snn_rhythm.compiler.capture.bytecode import Use, lines_of
from snn_rhythm.compiler.capture.edits import SourceEdits
from snn_rhythm.compiler.capture.functions import FunctionCalls
from snn_rhythm.compiler.capture.observer import Observer, edited_operands
from snn_rhythm.compiler.capture.places import Places
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.graph import needed_for
from snn_rhythm.compiler.ir.nodes import Call, Check, Edit, NeuronStep, Node, parts_of, signature_of
from snn_rhythm.compiler.ir.ops import GET_ITEM, Kind, Op, Template, op_of
from snn_rhythm.compiler.ir.values import Value, blank
from snn_rhythm.support import private

_MOST_VALUES_READ = 4096
_KEEPING_THE_FORM = frozenset([torch.zeros_like, Tensor.clone, Tensor.detach])
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_CONVERSIONS = (Tensor.item, Tensor.__float__, Tensor.__int__)
_ATOMS = frozenset([int, float, bool, type(None), Value])

_active = threading.local()


@dataclass(slots=True)
class Operation:
    """A call that is under way. Its node has no results yet."""

    node: Node
    tensors: list[Tensor]
    site: int
    signature: Any
    versions: list[int]
    observer: Observer | None
    edits: tuple[int, ...] = ()
    is_leading: bool = False
    is_sealed: bool = False
    """A plan runs it whole, so it may read what it likes on the way to its results."""


class KeptNumber(NamedTuple):
    """A number that the call read from a tensor only to keep it, as in `self.losses.append(loss.item())`."""

    use: Use | None
    attribute: str
    number: float
    conversion: Callable[[Tensor], float]
    value: Value
    tensor: Tensor


class Recorder(TorchFunctionMode):
    """Records one call.

    Args:
        is_trial: Whether the call is the compiler's own, on zeros.
        outer: The recording for which the trial is made, if any.
    """

    def __init__(self, watch: Watch, sources: Sources, is_trial: bool = False, outer: "Recorder | None" = None) -> None:
        super().__init__()
        self.watch, self.sources, self.is_trial, self._outer = watch, sources, is_trial, outer
        self.stops_the_code = is_trial
        """Whether a refusal is raised through the code, which is right only where nobody asked for the call."""
        self.refusal: Refusal | None = None
        self.paused = 0
        self.nodes: list[Node] = []
        self.sites: dict[Node, int] = {}
        self.repeats: Counter[Node] = Counter()
        self.places, self.edits, self.functions = Places(watch), SourceEdits(sources), FunctionCalls(self)
        self.activations = Activations(self.edits.starting_point)
        self.kept_numbers: list[KeptNumber] = []
        self.interceptor: Any = None
        """What records the steps of neurons, if anything does."""
        self.is_adapting = False
        """Whether an adapter is running, which takes zeros of any shape for a fresh state."""
        self._bindings = Bindings()
        self._origins: dict[Value, frozenset[Value]] = {}
        """For each value that follows from sources alone, with no chance in it, those sources."""
        self._known: dict[Any, Node] = {}
        self._uneventful: set[Any] = set()
        """The signatures of calls that are known to draw nothing and to read no value."""
        self._modes = private.in_function_forward(), private.autocast_state()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what runs in this context."""
        previous, self.places.root, _active.recorder = current(), sys._getframe(2), self
        try:
            with self, self.watch.following(self.stop, self.functions.begin):
                yield
                self.attempt(self.functions.finish)
        finally:
            _active.recorder, self.places.root = previous, None
            self.functions.close()
            self.activations.close()
        if self.refusal is not None and self.stops_the_code:  # The code has caught it.
            raise self.refusal

    @contextmanager
    def pausing(self, mutes: bool = True) -> Iterator[None]:
        """Record nothing in this context and, if it `mutes`, follow nothing."""
        self.paused, self.watch.muted = self.paused + 1, self.watch.muted + mutes
        try:
            yield
        finally:
            self.paused, self.watch.muted = self.paused - 1, self.watch.muted - mutes

    def stop(self, error: Exception) -> None:
        """End the recording. A real call goes on as a plain one."""
        if self.refusal is None:
            self.refusal, self.paused = Refusal.of(error), self.paused + 1
            self.watch.muted += 1
            self.activations.close()
            if not self.stops_the_code:
                self.activations.restore()
        if self.stops_the_code:
            raise self.refusal

    def attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Do the recorder's own work, unseen. If it fails, or the recording has ended, return None."""
        if self.refusal is not None:
            return None
        try:
            with private.ignoring_torch_functions():
                return action(*args) if self.watch.muted else self.watch.unseen(action, *args)
        except Exception as error:
            return self.stop(error)

    def holds(self, value: Any) -> bool:
        """Return whether `value` is a tensor that the recording knows."""
        return self._bindings.find(value) is not None

    def value_of(self, tensor: Tensor, form_matters: bool = True) -> Value:
        """Return the value that a tensor holds."""
        self.functions.finish()
        binding = self._binding(tensor)
        if form_matters:
            binding.memory.was_read = True
            self.sources.inspect(binding.value)
        return binding.current()

    def bind(self, tensor: Tensor, value: Value) -> Tensor:
        """Let `tensor` stand for `value`, and return it."""
        self._bindings.bind(tensor, value)
        return tensor

    def _binding(self, tensor: Tensor) -> Binding:
        if (binding := self._bindings.find(tensor)) is not None:
            return binding
        if id(tensor) not in self.watch.reach.objects:
            return self._bindings.bind(tensor, self._made_unseen(tensor))
        value = self.sources.value_of(tensor, is_loose=True)
        binding, self._origins[value] = self._bindings.bind(tensor, value), frozenset([value])
        binding.memory.source, binding.edits = binding.memory.source or value, 0
        return binding

    def _made_unseen(self, tensor: Tensor) -> Value:
        """Account for a tensor from a constructor that no mode sees, such as `Variable` or `torch.from_numpy`."""
        if not private.is_ordinary(tensor):
            raise Refusal(f"it makes a {type(tensor).__name__} with the layout {tensor.layout}", "Use a dense tensor.")
        reach, wrapped = self.watch.reach, self._bindings.memory_of(tensor).newest
        is_new = reach.has_constructors and tensor.grad_fn is None and (wrapped or not tensor.requires_grad)
        if not is_new or id(tensor) in reach.unrecorded or (self._outer is not None and self._outer.holds(tensor)):
            raise Refusal("it uses a neuron's clock or scratch value, or a tensor that cannot be traced to its inputs")
        if wrapped is None:
            frozen = self.sources.value_of(tensor.detach().clone())
            self._origins[frozen] = frozenset([frozen])
            return self.add(Call((Value.like(tensor),), Tensor.clone, (frozen,)))
        if wrapped.value.form != Value.like(tensor).form or not tensor.is_contiguous():
            raise Refusal("it wraps a view of a tensor in a Variable or a Parameter", "Use detach().")
        wrapped.memory.was_read = True
        self.sources.inspect(wrapped.value)
        return self.add(Call((Value.like(tensor),), _as_leaf, (wrapped.current(), tensor.requires_grad)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **(kwargs or {}))
        return self.watch.unseen(self._record, func, args, kwargs or {})

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operation = self.attempt(self._prepare, func, args, kwargs)
        returned = self.perform(operation, func, *args, **kwargs)
        if operation is None and not self.is_adapting:
            self.watch.decisions.receive(self.places.caller(), returned)
        return returned

    def perform(self, operation: Operation | None, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call, and record it as `operation`."""
        try:
            if operation is None or operation.observer is None:
                returned = func(*args, **kwargs)
            else:
                with operation.observer:
                    returned = func(*args, **kwargs)
        except Exception as error:
            if not self.stops_the_code:  # The code may catch it, and no plan would.
                self.stop(Refusal(f"it raises {error!r}"))
            raise
        if operation is not None:
            self.attempt(self.end, operation, returned)
        return returned

    def _prepare(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Operation | None:
        """Return the operation that a call is to be recorded as, if it computes anything."""
        self.functions.finish()
        op = op_of(func)
        if op.kind is Kind.QUERY or (op.name == "type" and len(args) + len(kwargs) == 1):
            self._note_query(op, args)
            return None
        if op.name in ("__eq__", "__ne__") and args[1] is None:
            return None
        if (private.in_function_forward(), private.autocast_state()) != self._modes:
            reason = "it switches autocast or inference mode, or defines an autograd function"
            raise Refusal(reason, "Do that outside the compiled call.")
        if op.kind is Kind.REWIRING or func == _SET_REQUIRES_GRAD:
            self._rewire(func, args, kwargs, func != Tensor.detach_ and (*args[1:], *kwargs.values(), True)[0])
            return None
        if op.kind is Kind.UNREPEATABLE:
            raise Refusal(f"it uses {op.name} on a tensor", "Move that out of the compiled call.")
        if func is Tensor.view and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape  # A plan may lay a tensor out in another way.
        if op.template is not None and args:
            args = self._without_values(func, op.template, args[0]), *args[1:]
        return self.begin_call(func, args, kwargs)

    def _note_query(self, op: Op, args: Any) -> None:
        self.sources.has_layout |= op.template is Template.LAYOUT
        tensor = args[0] if args else None
        if self.holds(tensor) or (isinstance(tensor, Tensor) and id(tensor) in self.watch.reach.objects):
            value = self._binding(tensor).value  # type: ignore[arg-type]
            if op.template is not Template.TYPE and not (self.is_adapting and value in self.sources.zeros):
                self.sources.inspect(value)

    def _without_values(self, func: Any, template: Template, tensor: Tensor) -> Tensor | Value:
        """Return a stand-in for an operand whose values do not matter, so that nothing need compute them."""
        value = self._binding(tensor).value
        if func in _KEEPING_THE_FORM and self.sources.is_loose(value):
            return tensor
        if template is Template.FORM:
            self.sources.inspect(value)
        form = value.shape if template is Template.FORM else (), value.dtype, value.device
        return self.add(Call((Value(*form),), blank, form))

    def _rewire(self, func: Any, args: Any, kwargs: dict[str, Any], needs_gradient: bool) -> None:
        binding = self._binding(args[0])
        value = binding.current()
        if needs_gradient and value.requires_grad:
            self.sources.inspect(value)
        elif value not in self.sources.objects:
            leaf = Value.like(value, requires_grad=needs_gradient)
            binding.value = self.add(Call((leaf,), _as_leaf, (value, needs_gradient)))
            self.sources.pass_form(value, binding.value)
        elif not binding.memory.was_read:
            self.edits.leading.append(Call((), func, (value, *args[1:]), kwargs))
            self.sources.rewired.add(value)
            value.requires_grad = needs_gradient
        elif value.requires_grad != needs_gradient:
            raise Refusal("it changes whether a tensor needs a gradient after using it", "Do that before the call.")

    def begin_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Operation:
        """Prepare to record a call that is about to be made."""
        tensors: list[Tensor] = []
        call = Call((), func, self._template(tuple(args), tensors), kwargs and self._template(kwargs, tensors))
        if func not in _KEEPING_THE_FORM:
            for value in call.inputs:
                self.sources.inspect(value)
        operation = self.begin(call, tensors, is_uneventful=call.op is GET_ITEM and len(tensors) == 1)
        operation.edits = edited_operands(call)
        for at in operation.edits:
            operation.is_leading = self.edits.begin(call, tensors[at], self._binding(tensors[at]))
        return operation

    def begin(self, node: Node, tensors: list[Tensor], is_uneventful: bool = False) -> Operation:
        """Prepare to record a node that is about to run. `tensors` are those that it is given."""
        node.records_gradient = torch.is_grad_enabled()
        signature = signature_of(node)
        is_known = is_uneventful or signature in self._uneventful
        observer = None if is_known else Observer(self.watch, self.stops_the_code)
        return Operation(node, tensors, self.places.site(), signature, private.versions(tensors), observer)

    def _template(self, value: Any, tensors: list[Tensor]) -> Any:
        """Return an argument with a value in place of each tensor, which is appended to `tensors`."""
        if type(value) in _ATOMS:
            return value
        if isinstance(value, Tensor):
            tensors.append(value)
            return self._binding(value).current()
        if isinstance(value, tuple | list) and type(value) is not torch.Size:
            items = [self._template(item, tensors) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if type(value) is dict:
            return {key: self._template(item, tensors) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(self._number(value.start), self._number(value.stop), self._number(value.step))
        if isinstance(value, torch.Generator):
            raise Refusal("it draws from a generator of its own", "Draw from PyTorch's global generator.")
        return value.copy() if isinstance(value, np.ndarray) else value

    def _number(self, end: Any) -> Any:
        if isinstance(end, Tensor):
            self.end(self.begin_call(Tensor.__index__, (end,), {}), end := int(end))
        return end

    def end(self, operation: Operation, returned: Any) -> None:
        """Record a call that has just `returned`."""
        node, observer, parts = operation.node, operation.observer, parts_of(returned)
        if private.versions(operation.tensors) != operation.versions and not operation.edits:
            raise Refusal(f"its {node.name} edits an operand in place", "Let it return a new tensor.")
        if observer is not None and observer.drawn:
            node.draws = [observer.drawn]
        if operation.is_leading:
            if node.is_random:
                raise Refusal("it fills a tensor from outside with random numbers", "Draw a new tensor instead.")
            self.edits.leading += [*needed_for(node.inputs, self.nodes), node]
            return
        has_tensors = all([isinstance(part, Tensor) and private.is_ordinary(part) for part in parts])  # noqa: C419
        has_tensors = has_tensors and bool(parts or operation.edits)
        reads_values = observer is not None and observer.reads_values and not operation.is_sealed
        if reads_values or not has_tensors:
            self._guard_reading(operation, returned, has_tensors)
        elif observer is not None and not node.is_random:
            self._uneventful.add(operation.signature)
        if operation.edits:
            self._list_edit(operation, parts)
        elif has_tensors and id(returned) not in map(id, operation.tensors):  # `float()` of a float changes nothing.
            self._list_results(operation, parts)

    def _guard_reading(self, operation: Operation, returned: Any, has_tensors: bool) -> None:
        """Python has read a tensor's value, or has been given a shape that depends on one."""
        call: Any = operation.node
        if not call.inputs and not isinstance(returned, Tensor):
            return
        origins: list[Any] = [self._origins.get(value) for value in call.inputs]
        sources = frozenset().union(*filter(None, origins))
        is_small = all(math.prod(each.shape) <= _MOST_VALUES_READ for each in sources)
        is_fixed = None not in origins and is_small and sources.isdisjoint(self.edits.before_call)
        is_plain = has_tensors or all(type(leaf) in (bool, int, float) for leaf in private.tree_leaves([returned]))
        sink = (
            self._sink() if type(returned) in (int, float) and call.func in _CONVERSIONS and not self.is_trial else None
        )
        if sink and (sink[0] is Use.COUNT or type(returned) is float):  # Equal small whole numbers are one object.
            value = self.add(Call((Value.like(call.inputs[0], requires_grad=False),), Tensor.detach, call.args))
            self.kept_numbers.append(
                KeptNumber(*sink, returned, call.func, value, operation.tensors[0].detach().clone())
            )
            self.value_of(operation.tensors[0])
        elif is_fixed and is_plain and (self.is_trial or type(returned) is not bool):
            self.sources.read |= {value: self.sources.objects[value] for value in sources}
        elif not self.is_trial and type(returned) in (bool, int):
            for tensor in operation.tensors:
                self.value_of(tensor)
            self._listed(Check((), call.func, call.args, call.kwargs, expected=returned), operation.site)
        else:
            remedy = "Keep it as a tensor, use torch.where, or read it after the compiled call."
            raise Refusal(f"Python reads the value of a tensor, through {call.name}", remedy)

    def _sink(self) -> tuple[Use | None, str] | None:
        """Return where the result of the call that is being made goes, if it is only kept."""
        frame: Any = self.places.caller()
        if frame is None:
            return None
        code = frame.f_code
        place = [*code.co_positions()][frame.f_lasti // 2]
        return lines_of(code, code.co_firstlineno)[frame.f_lineno].sinks.get(place)

    def _list_results(self, operation: Operation, parts: list[Tensor]) -> None:
        operation.node.results = tuple(map(Value.like, parts))
        node = self._listed(operation.node, operation.site, operation.signature)
        shared = [binding.memory for binding in map(self._bindings.bind, parts, node.results)]
        func = getattr(node, "func", None)
        if func in _KEEPING_THE_FORM:
            self.sources.pass_form(node.inputs[0], node.results[0], makes_zeros=func is torch.zeros_like)
        if func is not torch.zeros_like:
            for binding in map(self._binding, operation.tensors):
                binding.memory.was_read |= binding.memory not in shared

    def _list_edit(self, operation: Operation, parts: list[Tensor]) -> None:
        call: Any = operation.node
        edited = [operation.tensors[at] for at in operation.edits]
        tensors = [*edited, *(part for part in parts if id(part) not in map(id, edited))]
        options = {"edits": operation.edits, "records_gradient": call.records_gradient, "draws": call.draws}
        edit = Edit(tuple(map(Value.like, tensors)), call.func, call.args, call.kwargs, **options)
        for tensor in operation.tensors:
            self._binding(tensor).memory.was_read = True
        for tensor in edited:
            self._binding(tensor).memory.edits += 1
        for tensor, value in zip(tensors, self._listed(edit, operation.site).results, strict=True):
            self._bindings.bind(tensor, value)

    def add(self, node: Node) -> Any:
        """List a node that the code did not run as such, and return its result if it has one."""
        return next(iter(self._listed(node, self.places.site()).results), None)

    def _listed(self, node: Node, site: int, signature: Any = None) -> Node:
        """Return the node that stands for `node` in the list."""
        is_repeatable = node.draws is None and type(node) is not NeuronStep
        known = node
        if is_repeatable and type(node) is not Edit:
            known = self._known.setdefault((site, signature or signature_of(node), *node.inputs), node)
        if known is not node:
            self.repeats[known] += 1
        else:
            node.place = self.places.place(site, node.dynamics.neuron if isinstance(node, NeuronStep) else None)
            self.nodes.append(node)
            self.sites[node] = site
            if is_repeatable and None not in (origins := [*map(self._origins.get, node.inputs)]):
                self._origins |= dict.fromkeys(node.results, frozenset().union(*origins))  # type: ignore[arg-type]
        if not self.is_trial:
            self.activations.add(known)
        return known


def current() -> Recorder | None:
    """Return the recorder that is active on this thread, even if it is paused."""
    return getattr(_active, "recorder", None)


def _as_leaf(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)
