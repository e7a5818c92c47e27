"""Runs a piece of the user's code on zeros, to learn what it does. Nothing that it does is left behind."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor

from snn_rhythm.compiler.capture.recorder import Recorder
from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.nodes import Node
from snn_rhythm.compiler.ir.values import Value
from snn_rhythm.support import private


def trial(
    watch: Watch,
    sources: Sources,
    function: Callable[..., Any],
    arguments: Sequence[Value],
    around: Callable[[Recorder], AbstractContextManager[Any]] | None = None,
    outer: Recorder | None = None,
) -> tuple[list[Node], Any]:
    """Record `function` on zeros that stand for `arguments`. Return its nodes, and its result with values for tensors.

    It raises `Refusal` if the function has any side effect, or reads a tensor that the `outer` recording computed.
    """
    recorder = Recorder(watch, sources, is_trial=True, outer=outer)
    with ExitStack() as stack:
        if outer is not None:
            stack.enter_context(outer.pausing())
            stack.enter_context(outer.activations.suspended())
        stack.enter_context(private.heeding_torch_functions())
        changes = stack.enter_context(watch.reach.undoing())
        stack.callback(recorder.edits.undo)
        tensors = [recorder.bind(value.zeros(), value) for value in arguments]
        try:
            with around(recorder) if around else ExitStack(), recorder.recording():
                returned = function(*tensors)
                recorder.functions.run_backward()
        except Exception as error:
            raise recorder.refusal or Refusal(f"it raises {error!r}") from error
        results = private.tree_map_only(Tensor, recorder.value_of, returned)
    if changes or recorder.edits.before_call:
        raise Refusal(f"it changes {changes[0] if changes else 'a buffer, as a BatchNorm does in training'}", line="")
    return recorder.nodes, results
