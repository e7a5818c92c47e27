"""Runs Python code on symbols, which have a shape but no data, and lists the PyTorch calls that it makes.

The list has no side effects: an edit in place becomes a new value. Equal calls on equal values are listed once.
"""

import functools
import math
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snn_rhythm import clock
from snn_rhythm.adapter import bare_class_of
from snn_rhythm.compiler.capture import autograd_functions as functions
from snn_rhythm.compiler.capture.inference import Behaviour, infer
from snn_rhythm.compiler.capture.watch import Refusal, Watch, line_of
from snn_rhythm.compiler.ir.graph import Call, Env, Place, Value, needed_for
from snn_rhythm.compiler.ir.primitives import blank
from snn_rhythm.gating.traceless import keeping_randomness
from snn_rhythm.support import private

_METADATA = frozenset(
    [
        *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout"),
        *("requires_grad", "is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_floating_point"),
        *("is_complex", "get_device", "element_size", "is_inference", "_version", "__hash__", "_set_grad_enabled"),
    ]
)
_UNREPEATABLE = frozenset(
    [
        *("backward", "grad", "grad_fn", "is_leaf", "register_hook", "retain_grad", "detach_", "__set__", "set_"),
        *("data_ptr", "stride", "is_contiguous", "untyped_storage", "__deepcopy__", "resize_", "numpy", "__array__"),
        *("squeeze_", "unsqueeze_", "t_", "transpose_"),
    ]
)
_HAS_PURE_FORM = frozenset(["add_", "sub_", "mul_", "div_", "clamp_", "relu_", "sigmoid_", "tanh_", "masked_fill_"])
_TAKES_A_FORM = re.compile(r"\w+_like|new_\w+")
_MOST_VALUES_READ = 4096

_active = threading.local()


@dataclass(eq=False)
class _Memory:
    """Shared by a tensor and its views."""

    source: Value | None = None
    edits: int = 0
    was_read: bool = False
    is_edited_first: bool = False


@dataclass
class _Binding:
    value: Value
    memory: _Memory
    edits: int = 0


class Symbol(Tensor):
    binding: _Binding

    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Refusal(f"it runs {func} from TorchScript or C++, where it cannot be followed")


class Sources:
    """The real tensors and containers that a capture has used."""

    def __init__(self) -> None:
        self.objects: Env = {}
        self.read: dict[Value, Tensor] = {}
        """Those whose values Python code has seen."""
        self._values: dict[int, Value] = {}

    def value_of(self, source: Any) -> Value:
        if id(source) not in self._values:
            if isinstance(source, Tensor) and not private.is_ordinary(source):
                raise Refusal(f"it uses a {type(source).__name__} with the layout {source.layout}")
            value = self._values[id(source)] = Value.like(source) if isinstance(source, Tensor) else Value()
            self.objects[value] = source
        return self._values[id(source)]


@dataclass(frozen=True)
class OnCopies:
    """An operation in place, made on copies of the operands that it `edits`. It returns them before its results."""

    func: Any
    edits: tuple[int, ...]
    __name__ = "in place"

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        leaves, layout = private.tree_flatten((args, kwargs))
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for index in self.edits:
            leaves[places[index]] = leaves[places[index]].clone()
        args, kwargs = private.tree_unflatten(leaves, layout)
        returned = self.func(*args, **kwargs)
        parts = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        return *(leaves[places[index]] for index in self.edits), *parts


class Recorder(TorchFunctionMode):
    def __init__(self, watch: Watch, sources: Sources) -> None:
        super().__init__()
        self.watch, self.sources = watch, sources
        self.calls: list[Call] = []
        self.first: list[Call] = []
        """Edits of sources that nothing had yet read, which can therefore be made for real, at the start."""
        self.sites: dict[Call, Any] = {}
        self.repeats: Counter[Call] = Counter()
        self.names: dict[torch.nn.Module, str] = {}
        self.place: Place | None = None
        """Of every call, if set."""
        self.settled: set[Value] = set()
        """Values that follow from sources alone, with no chance in it."""
        self._read_elsewhere: set[int] = set()
        self._bindings: dict[int, _Binding] = {}
        self._behaviours: dict[Any, Behaviour] = {}
        self.known: dict[Any, Call] = {}
        self._places: dict[Any, Place] = {}
        self.began_with_gradients, self._began_in_function = torch.is_grad_enabled(), private.in_function_forward()
        self._autocast = private.autocast_state()

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, self._root = current(), sys._getframe(2)
        _active.recorder = self
        try:
            with functions.intercepting(_apply_function), self:
                yield
        finally:
            _active.recorder, self._root = outer, None  # type: ignore[assignment]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work on real tensors."""
        outer, _active.recorder = current(), None
        try:
            with private.ignoring_torch_functions():
                yield
        finally:
            _active.recorder = outer

    def symbol(self, value: Value, memory: _Memory | None = None) -> Tensor:
        symbol = private.dataless(Symbol, value.shape, value.dtype, value.device, value.requires_grad)
        symbol.binding = _Binding(value, memory or _Memory(), memory.edits if memory else 0)
        return symbol

    def value_of(self, tensor: Tensor, reading: bool = True) -> Value:
        binding = self._binding(tensor)
        if binding.edits != binding.memory.edits:
            raise Refusal(f"it edits a tensor in place and then uses a view of it ({self.here().line})")
        binding.memory.was_read |= reading
        return binding.value

    def _binding(self, tensor: Tensor) -> _Binding:
        if type(tensor) is Symbol:
            return tensor.binding
        if id(tensor) not in self._bindings:
            value = self.sources.value_of(tensor)
            self._bindings[id(tensor)] = _Binding(value, _Memory(value))
            self.settled.add(value)
        return self._bindings[id(tensor)]

    def mark_as_read(self, tensors: list[Tensor]) -> None:
        """They are used where the recorder does not look: inside a neuron's step."""
        self._read_elsewhere.update(map(id, tensors))

    def edited_sources(self) -> list[tuple[Value, Value]]:
        """Each source that was edited in place after being read, with its last value."""
        return [(b.memory.source, b.value) for b in self._bindings.values() if b.memory.edits]  # type: ignore[misc]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.in_function_forward() > self._began_in_function and clock.name_of(func) not in _METADATA:
            raise Refusal(
                f"it uses checkpointing, inference mode or a function that it defines itself ({self.here().line})"
            )
        return self.record(func, args, kwargs)

    def record(self, func: Any, args: Any, kwargs: Any) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with private.ignoring_subclasses():
                return self._record(func, args, kwargs or {}, profile)
        finally:
            sys.setprofile(profile)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any], profile: Any) -> Any:
        name = clock.name_of(func)
        if name in _METADATA or (name == "type" and len(args) == 1 and not kwargs):
            for tensor in args:
                if isinstance(tensor, Tensor):
                    self._binding(tensor)
            return func(*args, **kwargs)
        wants_gradient = name == "requires_grad_" or (name == "__set__" and func.__self__.__name__ == "requires_grad")
        if wants_gradient and type(args[0]) is Symbol:
            args[0].binding = self._record(_as_leaf, args, kwargs, profile).binding
            return args[0]
        if wants_gradient and not self._binding(args[0]).memory.was_read:  # Norse marks its own parameters so.
            result = func(*args, **kwargs)
            self._binding(args[0]).value.requires_grad = args[0].requires_grad
            return result
        if wants_gradient and args[0].requires_grad == (*args[1:], *kwargs.values(), True)[0]:
            return args[0]
        if name == "detach_" and type(args[0]) is Symbol:
            args[0].binding = self._record(Tensor.detach, args, kwargs, profile).binding
            return args[0]
        if name == "detach_" and not self._binding(args[0]).memory.was_read:
            self.first.append(Call(func, (self.value_of(args[0], reading=False),), ()))
            return args[0]
        if name in ("__eq__", "__ne__") and args[1] is None:
            return NotImplemented
        if name in _UNREPEATABLE or wants_gradient or isinstance(kwargs.get("generator"), torch.Generator):
            raise Refusal(f"it uses {name} on a tensor ({self.here().line})")
        if private.autocast_state() != self._autocast:
            raise Refusal(f"it switches autocast ({self.here().line})")
        if name == "view" and not isinstance(args[-1], torch.dtype):
            func = Tensor.reshape  # A plan may lay a tensor out in another way.

        if args and isinstance(args[0], Tensor) and _TAKES_A_FORM.fullmatch(name) and name != "new_tensor":
            self._binding(args[0])
            args = (self._record(blank, (tuple(args[0].shape), args[0].dtype, args[0].device), {}, profile), *args[1:])

        tensors: list[Tensor] = []
        call = Call(func, self._template(args, tensors), (), {k: self._template(v, tensors) for k, v in kwargs.items()})
        call.records_gradient = torch.is_grad_enabled()
        behaviour = self._behaviour(call, profile)
        if behaviour.reads_values:
            result = self._evaluate(call)
            if not any(isinstance(leaf, Tensor) for leaf in private.tree_leaves(result)):
                return result
            if not isinstance(result, Tensor) or result.layout is not torch.strided:
                raise Refusal(f"the result of {name} is no dense tensor ({self.here().line})")
            behaviour = Behaviour(None, (Value.like(result),), (None,), (), (), behaviour.is_random, False)
        results = self._edit(call, tensors, behaviour) if behaviour.edits else self._compute(call, tensors, behaviour)
        returned = behaviour.container(results) if behaviour.container else results[0] if results else None
        if any(hasattr(tensor, "next_step") for tensor in tensors):
            clock.hand_on(name, (*args, *kwargs.values()), returned)
        return returned

    def _template(self, value: Any, tensors: list[Tensor]) -> Any:
        if isinstance(value, Tensor):
            if hasattr(value, "counted_from"):
                raise Refusal(f"it computes with a neuron's clock ({self.here().line})")
            tensors.append(value)
            return self.value_of(value, reading=False)
        if isinstance(value, tuple | list) and type(value) is not torch.Size:
            return (list if isinstance(value, list) else tuple)(self._template(item, tensors) for item in value)
        if isinstance(value, slice) and any(isinstance(end, Tensor) for end in (value.start, value.stop, value.step)):
            with self:
                return slice(*(end if end is None else int(end) for end in (value.start, value.stop, value.step)))
        return value

    def _behaviour(self, call: Call, profile: Any) -> Behaviour:
        key = key_of(call, lambda value: (value.shape, value.dtype, value.device, value.requires_grad))
        if key not in self._behaviours:
            with self.paused():
                sys.setprofile(profile)  # It may be the user's own autograd function.
                try:
                    self._behaviours[key] = infer(call)
                finally:
                    sys.setprofile(None)
        return self._behaviours[key]

    def _compute(self, call: Call, tensors: list[Tensor], behaviour: Behaviour) -> list[Tensor]:
        key, site = None if behaviour.is_random else key_of(call, id), self.site()
        if known := self.known.get(key):
            self.repeats[known] += self.sites[known] == site
            call = known
        else:
            call.results, call.is_random = tuple(map(Value.like, behaviour.results)), behaviour.is_random
            self.add(call, site)
            if key is not None:
                self.known[key] = call
        memories = [self._binding(tensor).memory for tensor in tensors]
        for index, memory in enumerate(memories):
            memory.was_read |= index not in behaviour.shares
        shared = [None if index is None else memories[index] for index in behaviour.shares]
        return [self.symbol(value, memory) for value, memory in zip(call.results, shared, strict=True)]

    def _edit(self, call: Call, tensors: list[Tensor], behaviour: Behaviour) -> list[Tensor]:
        bindings = [self._binding(tensors[index]) for index in behaviour.edits]
        is_settled = not behaviour.is_random and self.settled.issuperset(call.operands)
        memory = bindings[0].memory
        is_unread = not memory.was_read and id(self.sources.objects.get(memory.source)) not in self._read_elsewhere  # type: ignore[arg-type]
        if is_settled and memory.source and is_unread and len(tensors) == 1:
            self.first.append(call)
            memory.is_edited_first = True
            return [tensors[0]] if behaviour.results else []
        for index, binding in zip(behaviour.edits, bindings, strict=True):
            if binding.memory.source and type(tensors[index]) is Symbol:
                raise Refusal(f"it edits a tensor of the model's through a view ({self.here().line})")
            if binding.value.requires_grad and not call.records_gradient:
                raise Refusal(f"it edits a tensor that has a gradient, under no_grad ({self.here().line})")
        for tensor in tensors:
            self.value_of(tensor)
        edited = tuple(map(Value.like, behaviour.edited))
        call.is_random = behaviour.is_random
        if pure := _pure_form(call):
            self.add(replace(pure, results=edited), self.site())
            results = [tensors[0]]
        else:
            own = tuple(map(Value.like, behaviour.results))
            self.add(replace(call, func=OnCopies(call.func, behaviour.edits), results=edited + own), self.site())
            shares = zip(own, behaviour.shares, strict=True)
            results = [tensors[at] if at in behaviour.edits else self.symbol(value) for value, at in shares]  # type: ignore[index]
        for binding, value in zip(bindings, edited, strict=True):
            binding.memory.edits += 1
            binding.value, binding.edits = value, binding.memory.edits
        return results

    def add(self, call: Call, site: Any, is_settled: bool = True) -> None:
        key = site, *(value for value in call.operands if value in self.sources.objects)  # Weights tell layers apart.
        if self.place is None and key not in self._places:
            self._places[key] = self.here()
        call.place = self.place or self._places[key]
        self.calls.append(call)
        self.sites[call] = site
        if is_settled and not call.is_random and self.settled.issuperset(call.operands):
            self.settled.update(call.results)

    def _evaluate(self, call: Call) -> Any:
        """Python asks for a value. If it follows from small sources, they are guarded; nothing else is known yet."""
        needed = needed_for(call.inputs, self.calls)
        sources = [value for each in (*needed, call) for value in each.inputs if value in self.sources.objects]
        is_small = all(math.prod(value.shape) <= _MOST_VALUES_READ for value in sources)
        is_edited = any(self._binding(self.sources.objects[value]).memory.is_edited_first for value in sources)
        if is_edited or not is_small or not self.settled.issuperset(call.inputs):
            raise Refusal(f"Python reads the value of a tensor, through {call.name} ({self.here().line})")
        env = dict(self.sources.objects)
        self.sources.read |= {value: env[value] for value in sources}
        with self.paused(), keeping_randomness():
            for each in needed:
                each.run(env)
            filled = call.mapped(env.__getitem__)
            return call.func(*filled.args, **filled.kwargs)

    def site(self) -> tuple[Any, ...]:
        """The chain of calls that has led here, which is the same at every turn of a loop."""
        frame: Any = sys._getframe(1)
        site = []
        while frame is not None and frame is not self._root:
            if frame.f_code.co_filename != __file__:
                site.append((id(frame.f_code), frame.f_lasti))
            frame = frame.f_back
        return tuple(site)

    def here(self) -> Place:
        """The innermost module and the innermost line of the user's."""
        frame: Any = sys._getframe(1)
        module, line = None, ""
        while frame is not None and not line:
            if module is None and frame.f_code.co_name == "forward":
                module = frame.f_locals.get("self")
            line = line_of(frame) if self.watch.is_users(frame.f_code) else ""
            frame = frame.f_back
        if not isinstance(module, torch.nn.Module):
            return Place(line=line)
        return Place(self.names.get(module, ""), bare_class_of(module).__name__, line)


def current() -> Recorder | None:
    """The recorder of this thread, unless it is paused."""
    return getattr(_active, "recorder", None)


def _apply_function(function: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    recorder = current()
    if recorder is None:
        return forward(*args)
    has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
    # Gradients are off inside a forward. That they were off before it shows only in its having no edges.
    was_off = has_context and any(args[0].needs_input_grad) and not args[0].next_functions
    with private.ignoring_torch_functions(), torch.set_grad_enabled(recorder.began_with_gradients and not was_off):
        return recorder.record(_applier(function), args[has_context:], kwargs)


@functools.lru_cache(maxsize=256)
def _applier(function: Any) -> Any:
    return function.apply


def _as_leaf(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    return tensor.detach().requires_grad_(requires_grad)


def _pure_form(call: Call) -> Call | None:
    if call.kwargs.get("inplace"):
        return replace(call, kwargs=call.kwargs | {"inplace": False})
    target, *others = call.operands
    keeps_type = target.dtype.is_floating_point and all(each.dtype in (target.dtype, torch.bool) for each in others)  # type: ignore[union-attr]
    if call.name in _HAS_PURE_FORM and keeps_type:
        return replace(call, func=getattr(Tensor, call.name[:-1]))
    return None


def key_of(call: Call, of_value: Any) -> Any:
    def frozen(item: Any) -> Any:
        kind = type(item)
        if kind is Value:
            return of_value(item)
        if kind is tuple or kind is list:
            return kind, *map(frozen, item)
        if kind is slice:
            return kind, item.start, item.stop, item.step
        return kind, id(item) if kind.__hash__ is None else item

    return call.func, frozen(call.args), *call.kwargs, frozen([*call.kwargs.values()]), call.records_gradient
