"""A recorded step, split into what varies with the sample and what does not, and lowered to a `Program`.

Whatever depends only on parameters, such as `exp(-1 / tau)`, is left to PyTorch and its autograd, afresh on each
call. Where such a value meets the state, it becomes a parameter of the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from snn_rhythm.compiler.capture.recorder import Recorder, Sources
from snn_rhythm.compiler.capture.watch import Refusal, Watch
from snn_rhythm.compiler.ir.arithmetic import Expr
from snn_rhythm.compiler.ir.graph import Call, Env, Value, inputs_of, needed_for
from snn_rhythm.compiler.ir.primitives import blank
from snn_rhythm.compiler.ir.program import Program
from snn_rhythm.compiler.lowering.lower import Lowering
from snn_rhythm.compiler.lowering.operations import FILLED_WITH
from snn_rhythm.errors import NotFusableError
from snn_rhythm.functional import routed_linear

_SIMPLE = ("clamp", "mul", "add", "sub", "__rsub__", "neg")


@dataclass(frozen=True)
class Step:
    shape: tuple[int, ...]
    """Of everything that varies, batch first."""
    device: torch.device
    prelude: list[Call]
    products: list[Call]
    """Linear maps of what varies. Their results are drives."""
    calls: list[Call]
    """The rest, which is to be elementwise."""
    results: list[Value]
    varying: list[Value]
    """The arguments and the products' results that `calls` or `results` use."""
    stills: list[Value]
    """Shared values that differ between samples."""
    params: list[Value]

    def run(self, env: Env) -> list[Tensor]:
        env = dict(env)
        for call in self.calls:
            call.run(env)
        return [env[value] for value in self.results]


@dataclass(frozen=True)
class Tracer:
    """Records steps as part of one capture."""

    watch: Watch
    sources: Sources

    def trace(
        self,
        function: Callable[..., Sequence[Tensor]],
        arguments: list[Value],
        varying: list[Value],
        shape: tuple[int, ...],
        is_brief: bool = False,
    ) -> Step:
        """`function(*arguments)`, of which `varying` are the ones that change from step to step.

        In a call that `is_brief`, the kernel does simple arithmetic on parameters too, which spares PyTorch a call.
        """
        with self.following(), (recorder := Recorder(self.watch, self.sources)).recording():
            results = [*map(recorder.value_of, function(*map(recorder.symbol, arguments)))]
        if recorder.first or recorder.edited_sources():
            raise NotFusableError("its step changes a buffer, as a BatchNorm does in training")
        if random := next((call for call in recorder.calls if call.is_random), None):
            raise NotFusableError(f"its step draws random numbers ({random.name})")
        return _split(needed_for(results, recorder.calls), results, varying, shape, is_brief)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Plain float32 autograd, whatever the caller has in force, with the user's code watched."""
        try:
            try:
                with recording_gradients(), self.watch.following():
                    yield
            finally:
                had_effects = bool(self.watch.backup.changed())
                self.watch.undo()
        except Refusal as refusal:
            raise NotFusableError(f"its step cannot be followed: {refusal}") from None
        if had_effects:
            raise NotFusableError("its step changes something other than its state")


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Undoes inference mode, anomaly detection and checkpointing's hooks, but not no_grad."""
    records_gradients = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(records_gradients),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged),
    ):
        yield


@contextmanager
def recording_gradients() -> Iterator[None]:
    """In float32, whatever the caller has in force."""
    with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.data


def _split(
    calls: list[Call], results: list[Value], arguments: list[Value], shape: tuple[int, ...], is_brief: bool
) -> Step:
    varying, prelude = set(arguments), []
    products: list[Call] = []
    own: list[Call] = []
    for call in calls:
        is_filled = (call.name in FILLED_WITH or call.func is blank) and call.results[0].shape == shape
        if varying.isdisjoint(call.inputs) and not (is_filled and len(shape) > 1):
            prelude.append(call)
            continue
        (products if call.func in (F.linear, routed_linear) else own).append(call)
        varying.update(call.results)
    if is_brief:
        elsewhere = set(inputs_of([*prelude, *products]))
        simple = [call for call in prelude if call.name in _SIMPLE and elsewhere.isdisjoint(call.results)]
        simple = [call for call in simple if all(value.dtype is torch.float32 for value in call.inputs)]
        prelude, own = [call for call in prelude if call not in simple], simple + own
    made = {value for call in own for value in call.results}
    used = [value for value in dict.fromkeys([*inputs_of(own), *results]) if value not in made]
    for value in used:
        if value not in varying and not broadcasts(value.shape, shape):
            raise NotFusableError(f"its step mixes neurons, through a tensor of shape {value.shape}")
    stills = [value for value in used if value not in varying and not broadcasts(value.shape, (1, *shape[1:]))]
    params = [value for value in used if value not in varying and value not in stills]
    device = arguments[0].device
    return Step(shape, device, prelude, products, own, results, [v for v in used if v in varying], stills, params)


def broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))


class Visit:
    """The inputs of one visit, as tensors whose arithmetic is being written into a graph."""

    def __init__(
        self, tracer: Tracer, step: Step, drives: list[Value], state: list[Value], fixed: Sequence[Value] = ()
    ) -> None:
        """`fixed` are the drives that need no gradient."""
        self.tracer, self.lowering = tracer, Lowering(step.shape, step.device)
        self.drives = [self._input(f"drive{at}", value, value not in fixed) for at, value in enumerate(drives)]
        self.state = [self._input(f"state{at}", value, True) for at, value in enumerate(state)]
        self.params = [self._input(f"param{at}", value, value.requires_grad) for at, value in enumerate(step.params)]
        self.env: Env = dict(
            zip([*drives, *state, *step.params], [*self.drives, *self.state, *self.params], strict=True)
        )

    def _input(self, name: str, value: Value, learned: bool) -> Tensor:
        if value.dtype is torch.bool:
            return self.lowering.input(name, torch.bool)
        return self.lowering.input(name, requires_grad=learned and value.dtype.is_floating_point)  # type: ignore[union-attr]

    def add_param(self, learned: bool) -> Tensor:
        self.params.append(self.lowering.input(f"param{len(self.params)}", requires_grad=learned))
        return self.params[-1]

    @contextmanager
    def lowering_arithmetic(self) -> Iterator[None]:
        try:
            with self.tracer.following(), self.lowering:
                yield
        except NotFusableError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise NotFusableError(f"its step is not elementwise: {error}") from error
        for tensor in self.lowering.constants:
            self.tracer.sources.read[self.tracer.sources.value_of(tensor)] = tensor

    def program(self, outputs: list[Tensor], new_state: list[Tensor], **options: Any) -> Program:
        """Differentiates them. To be called while lowering."""
        lowering = self.lowering
        exprs = [[*map(lowering.expr_of, tensors)] for tensors in (outputs, new_state)]
        seeds = [
            (result, lowering.input(f"{kind}{at}"))
            for kind, tensors in (("grad_output", outputs), ("grad_state", new_state))
            for at, result in enumerate(tensors)
            if result.requires_grad
        ]
        learned = [at for at, param in enumerate(self.params) if param.requires_grad]
        groups = [self.drives, self.state, [self.params[at] for at in learned]]
        leaves = [leaf for group in groups for leaf in group if leaf.requires_grad]
        found: dict[int, Expr] = {}
        if seeds:
            # A GPU's backward pass would run on a thread of its own, where what the surrogate reads is not watched.
            with torch.autograd.set_multithreading_enabled(False):
                grads = torch.autograd.grad([y for y, _ in seeds], leaves, [dy for _, dy in seeds], allow_unused=True)
            found = {id(leaf): lowering.expr_of(grad) for leaf, grad in zip(leaves, grads, strict=True)}
        drives, state, params = ([found.get(id(leaf), lowering.builder.lift(0)) for leaf in group] for group in groups)
        settings = tuple(map(self.tracer.sources.value_of, lowering.settings))
        return Program(exprs[0], exprs[1], learned, drives, state, params, settings=settings, **options)
