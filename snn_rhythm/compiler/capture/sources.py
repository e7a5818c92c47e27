"""The real tensors and containers that a graph starts from, and what matters about each."""

from typing import Any

from torch import Tensor

from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.support import private

_TRAITS = ("dtype", "device", "layout", "shape", "requires_grad", "__class__")
_TYPE_TRAITS = _TRAITS[:3]


class Sources:
    """Shared by a recording and the trials that are made for it.

    A source is *loose* for as long as its shape has not mattered. A state that is about to be reset is such a one, and
    its shape often changes between the first call and the second.
    """

    def __init__(self) -> None:
        self.objects: Env = {}
        self.read: dict[Value, Tensor] = {}
        """The tensors whose values Python code has seen."""
        self.zeros: set[Value] = set()
        """The zeros that were made in the form of a loose source."""
        self.has_loose_forms = True
        """Whether every neuron starts from zeros, and so starts alike from zeros of any shape."""
        self.timed: set[int] = set()
        """The ids of the arguments whose length is free, and is checked apart."""
        self.rewired: set[Value] = set()
        """The tensors of which the call first sets whether they need a gradient."""
        self.has_layout = False
        """Whether the strides matter, as they do for whether an edit in place reaches another tensor."""
        self._loose: set[Value] = set()
        self._forms: dict[Value, Value] = {}
        """For each source, and each value that takes no more than its form from one, that source."""
        self._values: dict[int, Value] = {}
        self._traits: dict[Value, dict[str, Any]] = {}

    def value_of(self, source: Any, is_loose: bool = False) -> Value:
        """Return the value that stands for `source`."""
        if id(source) not in self._values:
            is_tensor = isinstance(source, Tensor)
            if is_tensor and not private.is_ordinary(source):
                raise Refusal(
                    f"it uses a {type(source).__name__} with the layout {source.layout}", "Use a dense tensor."
                )
            value = self._values[id(source)] = Value.like(source) if is_tensor else Value()
            self.objects[value] = source
            self._loose.add(self._forms.setdefault(value, value))
            if is_tensor:
                self._traits[value] = {name: getattr(source, name) for name in _TRAITS} | {"stride": source.stride()}
        if not is_loose:
            self._loose.discard(self._values[id(source)])
        return self._values[id(source)]

    def is_loose(self, value: Value) -> bool:
        """Return whether `value` has the form of a source whose shape has not mattered."""
        return self._forms.get(value) in self._loose

    def inspect(self, value: Value) -> None:
        """Note that the shape of `value` matters."""
        self._loose.discard(self._forms.get(value))  # type: ignore[arg-type]

    def pass_form(self, value: Value, result: Value, makes_zeros: bool = False) -> None:
        """Note that `result` is a copy of `value`, or zeros in its form, whatever that form is."""
        if value in self._forms:
            self._forms[result] = self._forms[value]
            self.zeros.update([result] * (makes_zeros or value in self.zeros))

    def traits(self) -> dict[int, dict[str, Any]]:
        """Return, by the id of each tensor, the properties that it had at first and that a plan relies on."""

        def matters(value: Value, name: str) -> bool:
            if value in self._loose and self.has_loose_forms:
                return name in _TYPE_TRAITS
            if id(self.objects[value]) in self.timed and name in ("shape", "stride"):
                return False
            return {"stride": self.has_layout, "requires_grad": value not in self.rewired}.get(name, True)

        return {
            id(self.objects[value]): {name: trait for name, trait in traits.items() if matters(value, name)}
            for value, traits in self._traits.items()
        }
