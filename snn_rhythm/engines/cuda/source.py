"""Writes a `Program` out as two Triton kernels that take a layer through the whole sequence.

Without recurrence, a block of neurons and samples goes through its own visits, independently of all others. With
it, a block of samples goes through the steps, and takes the recurrent product between two barriers.
"""

import functools
from collections.abc import Callable, Iterable
from textwrap import indent
from types import ModuleType

from snn_rhythm.engines import kernel_cache
from snn_rhythm.engines.cuda import products
from snn_rhythm.engines.tracing.program import Program

_OPERATIONS = {
    **{op: f"{{}} {sign} {{}}" for op, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()},
    **{
        op: f"({{}} {sign} {{}}).to(tl.float32)" for op, sign in {"gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
    },
    **{op: f"tl.{op}({{}})" for op in ("exp", "log", "sqrt")},
    "neg": "-{}",
    "absolute": "tl.abs({})",
    "where": "tl.where({} != 0, {}, {})",
}

_HEADER = """\
import triton
import triton.language as tl

from snn_rhythm.engines.cuda.products import block_product
"""

# Arrays with several parts are [parts, pairs, B] or [parts, size, B]. `order` is a visit table or, with
# recurrence, the numbers of all neurons.
_KERNEL = """

@triton.jit
def {name}(
    starts, neuron, flags, order, constants, params, feedback_weights, state, drives, feedbacks, tape, {arrays},
    rounds, size, pairs, batch, ROWS: tl.constexpr, LANES: tl.constexpr, TAPE: tl.constexpr
):
    samples = tl.program_id(1) * LANES + tl.arange(0, LANES)
    per_pair, per_neuron = tl.cast(pairs, tl.int64) * batch, tl.cast(size, tl.int64) * batch
    zero = tl.zeros([ROWS, LANES], tl.float32)
    for round in range(rounds):
        t = {round}
{body}
"""

_LOCATE = """\
present = live[:, None] & (samples < batch)[None, :]
at_pair, at_neuron = pair[:, None] * batch + samples[None, :], n[:, None] * batch + samples[None, :]"""

_OWN_VISIT = f"""\
n = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
pair = tl.load(order + t * size + n, n < size, other=-1).to(tl.int64)
live = pair >= 0
{_LOCATE}
{{}}
tl.debug_barrier()"""

_BOUNDS = """\
first, end = tl.load(starts + t), tl.load(starts + t + 1)
earlier = neuron if t > 0 else order
earlier_first = tl.where(t > 0, tl.load(starts + tl.maximum(t - 1, 0)), 0)
earlier_end = tl.where(t > 0, first, size)"""


@functools.lru_cache(maxsize=256)
def kernels(program: Program) -> ModuleType:
    """A module with `forward` and `backward`. In the latter, `state`, `drives` and `feedbacks` hold gradients."""
    feedbacks = range(len(program.grad_feedbacks))
    spikes = f"state + {program.spike} * per_neuron"
    forward, backward = _forward_visit(program), _backward_visit(program)
    if feedbacks:
        hear = [
            _store("feedbacks", k).format(_product(k, spikes, "earlier, earlier_first, earlier_end", by_neuron=True))
            for k in feedbacks
        ]
        replies = [_product(k, f"feedbacks + {k} * per_pair", "neuron, first, end", by_neuron=False) for k in feedbacks]
        reply = _store("state", program.spike).format(" + ".join([_load("state", program.spike), *replies]))
        now, earlier = ("neuron", "first", "end"), ("earlier", "earlier_first", "earlier_end")
        bodies = (
            [_BOUNDS, _for_pairs(*now, hear), _for_pairs(*now, forward)],
            [
                _BOUNDS,
                _for_pairs(*now, backward),
                _for_pairs(*earlier, [reply]),
            ],
        )
    else:
        bodies = [_OWN_VISIT.format("\n".join(forward))], [_OWN_VISIT.format("\n".join(backward))]
    source = _HEADER
    source += _KERNEL.format(name="forward", arrays="output", round="round", body=_block(2, bodies[0]))
    source += _KERNEL.format(
        name="backward",
        arrays="grad_output, spikes, grad_params",
        round="rounds - 1 - round",
        body=_block(2, bodies[1]),
    )
    return kernel_cache.load(source, (products,))


def _forward_visit(program: Program) -> list[str]:
    stores = [(_store("state", k), node) for k, node in enumerate(program.new_state)]
    stores += [(_store("output", 0), program.output)]
    stores += [("if TAPE: " + _store("tape", k), node) for k, node in enumerate(program.taped)]
    currents = {kind: functools.partial(_load, f"{kind}s") for kind in ("drive", "feedback")}
    return program.statements(stores, _LOADS | currents | {"state": functools.partial(_load, "state")}, _OPERATIONS)


def _backward_visit(program: Program) -> list[str]:
    learned = len(program.learned)
    sums = [f"grad_params + (tl.program_id(1) * {learned} + {k}) * size + n" for k in range(learned)]
    targets = [
        *(_store("drives", k) for k in range(len(program.grad_drives))),
        *(_store("feedbacks", k) for k in range(len(program.grad_feedbacks))),
        *(_store("state", k) for k in range(len(program.new_state))),
        *(
            f"tl.store({at}, tl.load({at}, live, other=0.0) + tl.sum(tl.where(present, {{}}, 0.0), 1), live)"
            for at in sums
        ),
    ]
    stores = list(zip(targets, program.gradients, strict=True))
    if program.spike is not None:
        stores.append((_store("spikes", 0), program.new_state[program.spike]))
    arrays = {"tape": "tape", "grad_state": "state", "grad_output": "grad_output"}
    loads = _LOADS | {kind: functools.partial(_load, array) for kind, array in arrays.items()}
    return program.statements(stores, loads, _OPERATIONS)


_LOADS: dict[str, Callable[[int], str]] = {
    "literal": "zero + {}".format,
    "constant": "tl.load(constants + {})".format,
    "param": "tl.load(params + {} * size + n, live, other=0.0)[:, None]".format,
    "flag": "((tl.load(flags + pair, live, other=0) >> {}) & 1).to(tl.float32)[:, None]".format,
}


def _address(array: str, part: int | None) -> str:
    return (
        f"{array} + {part} * per_neuron + at_neuron" if array == "state" else f"{array} + {part} * per_pair + at_pair"
    )


def _load(array: str, part: int | None) -> str:
    return f"tl.load({_address(array, part)}, present, other=0.0)"


def _store(array: str, part: int | None) -> str:
    return f"tl.store({_address(array, part)}, {{}}, present)"


def _product(k: int, values: str, senders: str, by_neuron: bool) -> str:
    weight = f"feedback_weights + {k} * tl.cast(size, tl.int64) * size"
    return f"block_product({weight}, size, n, live, {values}, {senders}, samples, batch, {by_neuron}, ROWS, LANES)"


def _for_pairs(neurons: str, first: str, end: str, body: list[str]) -> str:
    head = [
        "pair = (start + tl.arange(0, ROWS)).to(tl.int64)",
        f"live = pair < {end}",
        f"n = tl.load({neurons} + pair, live, other=0).to(tl.int64)",
    ]
    return f"for start in range({first}, {end}, ROWS):\n{_block(1, [*head, _LOCATE, *body])}\ntl.debug_barrier()"


def _block(depth: int, lines: Iterable[str]) -> str:
    return indent("\n".join(lines), "    " * depth)
