"""Records a call of an `autograd.Function` as one node. Recording the inside of its `forward` would lose its gradient.

`apply` is written in C, so the call is seen when the watch sees its `forward` begin and return.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.ir.nodes import Node, parts_of
from snn_rhythm.support import private

if TYPE_CHECKING:
    from snn_rhythm.compiler.capture.recorder import Operation, Recorder


class FunctionCalls:
    """The autograd functions of one recording."""

    def __init__(self, recorder: "Recorder") -> None:
        self.examples: dict[Any, Node] = {}
        """One call of each function."""
        self.unfinished: tuple[Operation, Any] | None = None
        """A call whose `forward` has returned, but to whose results autograd has yet to attach its node."""
        self._recorder, self._inside = recorder, ExitStack()
        self._differentiable: list[list[Tensor]] = []

    def begin(self, classes: list[type], arguments: list[Any]) -> Callable[[Any], None] | None:
        """Begin the call of one of these `classes`, and return what to call with the result of its `forward`."""
        recorder = self._recorder
        if recorder.paused or not private.in_function_forward():
            return None
        self.finish()
        if arguments and isinstance(context := arguments[0], torch.autograd.function.FunctionCtx):
            classes = [cls for cls in classes if cls is private.function_of(context)]
            arguments = arguments[1 : 1 + len(context.needs_input_grad)]  # type: ignore[attr-defined]
        if len(classes) != 1:
            raise Refusal("it uses autograd functions that share one forward", "Give each a forward of its own.")
        operation = recorder.begin_call(_applier(classes[0]), arguments, {})
        self._inside.enter_context(recorder.pausing(mutes=not recorder.is_trial))
        self._inside.enter_context(operation.observer or ExitStack())

        def on_return(returned: Any) -> None:
            self.close()
            self.unfinished = operation, returned

        return on_return

    def close(self) -> None:
        """Leave a `forward`. An error in a trace function ends the tracing, so that nothing may see it return."""
        self._inside.close()

    def finish(self) -> None:
        """List the last call, if that is still to be done."""
        if self.unfinished is None:
            return
        (operation, returned), self.unfinished = self.unfinished, None
        parts, given = parts_of(returned), {*map(id, operation.tensors)}
        if not parts or not all(isinstance(part, Tensor) and id(part) not in given for part in parts):
            raise Refusal("an autograd function returns its input, or no tensor", "Let it return a clone.")
        has_gradient = any(part.requires_grad for part in parts)
        operation.is_sealed = {part.shape for part in parts} <= {each.shape for each in operation.tensors}
        operation.node.records_gradient = has_gradient or not any(each.requires_grad for each in operation.node.inputs)
        self._recorder.end(operation, returned)
        self.examples.setdefault(operation.signature, operation.node)
        if has_gradient and self._recorder.is_trial:
            self._differentiable.append(parts)

    def run_backward(self) -> None:
        """Follow the `backward` of each function of a trial, which may read settings too."""
        self._recorder.attempt(self.finish)
        with self._recorder.pausing(mutes=False), torch.no_grad():
            for parts in self._differentiable:
                context: Any = next(part.grad_fn for part in parts if part.requires_grad)
                context.apply(*map(torch.zeros_like, parts))


@functools.lru_cache(maxsize=256)
def _applier(function: Any) -> Any:
    return function.apply
