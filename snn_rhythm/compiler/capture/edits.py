"""Keeps account of the edits in place that a recorded call makes to tensors from outside it."""

from torch import Tensor

from snn_rhythm.compiler.capture.bindings import Binding
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.ir.nodes import Node
from snn_rhythm.compiler.ir.values import Env, Value


class SourceEdits:
    """An edit of a source that nothing has read yet, by numbers or by other sources, is *leading*.

    A plan makes it for real, before all else. Any other edit becomes a new value in the graph, which is written to the
    source when the call ends.
    """

    def __init__(self, sources: Sources) -> None:
        self.leading: list[Node] = []
        self.before_call: Env = {}
        """A copy of each source that was edited."""
        self._sources = sources
        self._as_first_read: Env = {}

    def begin(self, node: Node, tensor: Tensor, binding: Binding) -> bool:
        """Note that `node` is about to edit `tensor`, and return whether the edit is leading."""
        self._sources.has_layout = True
        if (source := binding.memory.source) is not None:
            original = self._sources.objects[source]
            if source not in self.before_call:
                self.before_call[source] = original.detach().clone()
            others = [value for value in node.inputs if value is not binding.value]
            is_given = all(value in self._sources.objects and value not in self.before_call for value in others)
            if is_given and not binding.memory.was_read:
                return True
            if tensor is not original:
                raise Refusal("it edits a tensor from outside through a view", "Assign the result instead.")
            if source not in self._as_first_read:
                self._as_first_read[source] = original.clone()
        if binding.value.requires_grad and not node.records_gradient:
            raise Refusal("it edits a tensor that has a gradient, under no_grad", "Do that before the call.")
        return False

    def starting_point(self) -> Env:
        """Return the sources as the graph's nodes first saw them."""
        return self._sources.objects | self._as_first_read

    def after_reading(self) -> dict[Value, Tensor]:
        """Return each source that was edited after it had been read."""
        return {value: self._sources.objects[value] for value in self._as_first_read}

    def undo(self) -> None:
        """Put back the values of all the sources, after a call that nobody asked for."""
        for value, before in self.before_call.items():
            self._sources.objects[value].data.copy_(before)
