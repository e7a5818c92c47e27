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

from snn_rhythm.compiler.capture.refusal import Refusal
from snn_rhythm.compiler.capture.sources import Sources
from snn_rhythm.compiler.capture.trials import trial
from snn_rhythm.compiler.capture.watch import Watch
from snn_rhythm.compiler.ir.arithmetic import Expr
from snn_rhythm.compiler.ir.graph import inputs_of, needed_for
from snn_rhythm.compiler.ir.nodes import Call, Node, is_call
from snn_rhythm.compiler.ir.ops import Kind
from snn_rhythm.compiler.ir.program import Program
from snn_rhythm.compiler.ir.values import Env, Value
from snn_rhythm.compiler.lowering.lower import Lowering
from snn_rhythm.errors import NotFusableError


@dataclass(frozen=True)
class SplitStep:
    """The nodes of one step, sorted by where they run."""

    shape: tuple[int, ...]
    """Of everything that varies, batch first."""
    device: torch.device
    prelude: list[Node]
    products: list[Call]
    """Linear maps of what varies. Their results are drives."""
    calls: list[Node]
    """The rest, which is to be elementwise."""
    results: list[Value]
    varying: list[Value]
    """The arguments and the products' results that `calls` or `results` use."""
    invariants: list[Value]
    """The values that differ between samples, and not between steps."""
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
    ) -> SplitStep:
        """`function(*arguments)`, of which `varying` are the ones that change from step to step.

        In a call that `is_brief`, the kernel does simple arithmetic on parameters too, which spares PyTorch a call.
        """
        try:
            with recording_gradients():
                nodes, results = trial(self.watch, self.sources, lambda *tensors: [*function(*tensors)], arguments)
        except Refusal as refusal:
            if refusal.is_own_fault:
                raise
            raise NotFusableError(f"its step cannot be followed: {refusal}") from refusal
        if random := next((node for node in nodes if node.is_random), None):
            raise NotFusableError(f"its step draws random numbers ({random.name})")
        return _split(needed_for(results, nodes), results, varying, shape, is_brief)


@contextmanager
def plain_autograd(keeps_inference: bool = False) -> Iterator[None]:
    """Undo inference mode, anomaly detection and checkpointing's hooks, but not no_grad."""
    records_gradients = torch.is_grad_enabled()
    with (
        torch.inference_mode(keeps_inference and torch.is_inference_mode_enabled()),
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
    calls: list[Node], results: list[Value], arguments: list[Value], shape: tuple[int, ...], is_brief: bool
) -> SplitStep:
    varying, prelude = set(arguments), []
    products: list[Any] = []
    own: list[Node] = []
    for call in calls:
        is_filled = is_call(call, Kind.FILL) and call.results[0].shape == shape
        if varying.isdisjoint(call.inputs) and not (is_filled and len(shape) > 1):
            prelude.append(call)
            continue
        (products if is_call(call, Kind.LINEAR, Kind.ROUTED_LINEAR) else own).append(call)
        varying.update(call.results)
    if is_brief:
        elsewhere = set(inputs_of([*prelude, *products]))
        simple = [call for call in prelude if _is_simple(call) and elsewhere.isdisjoint(call.results)]
        simple = [call for call in simple if all(value.dtype is torch.float32 for value in call.inputs)]
        prelude, own = [call for call in prelude if call not in simple], simple + own
    made = {value for call in own for value in call.results}
    used = [value for value in dict.fromkeys([*inputs_of(own), *results]) if value not in made]
    for value in used:
        if value not in varying and not broadcasts(value.shape, shape):
            raise NotFusableError(f"its step mixes neurons, through a tensor of shape {value.shape}")
    invariants = [value for value in used if value not in varying and not broadcasts(value.shape, (1, *shape[1:]))]
    params = [value for value in used if value not in varying and value not in invariants]
    device = arguments[0].device
    return SplitStep(
        shape, device, prelude, products, own, results, [v for v in used if v in varying], invariants, params
    )


def _is_simple(node: Node) -> bool:
    return isinstance(node, Call) and is_call(node, Kind.POINTWISE) and node.op.keeps_type and not node.op.is_singular


def broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))


class Visit:
    """The inputs of one visit, as tensors whose arithmetic is being written into a graph."""

    def __init__(
        self, tracer: Tracer, step: SplitStep, drives: list[Value], state: list[Value], fixed: Sequence[Value] = ()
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
        return self.lowering.input(name, requires_grad=learned and value.is_float)

    def add_param(self, learned: bool) -> Tensor:
        self.params.append(self.lowering.input(f"param{len(self.params)}", requires_grad=learned))
        return self.params[-1]

    @contextmanager
    def lowering_arithmetic(self) -> Iterator[None]:
        try:
            with recording_gradients(), self.lowering:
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
            grads = torch.autograd.grad([y for y, _ in seeds], leaves, [dy for _, dy in seeds], allow_unused=True)
            found = {id(leaf): lowering.expr_of(grad) for leaf, grad in zip(leaves, grads, strict=True)}
        drives, state, params = ([found.get(id(leaf), lowering.builder.lift(0)) for leaf in group] for group in groups)
        settings = tuple(map(self.tracer.sources.value_of, lowering.settings))
        return Program(exprs[0], exprs[1], learned, drives, state, params, settings=settings, **options)
