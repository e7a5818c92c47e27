"""Writes a `Program` out as two Triton kernels that take a layer through the whole sequence.

Without recurrence, a block of neurons and samples goes through its own visits, independently of all others. With
it, a block of samples goes through the steps, and takes the recurrent product between two barriers.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from textwrap import indent
from types import ModuleType

from snn_rhythm.engines import kernel_cache
from snn_rhythm.engines.circuit import Cell
from snn_rhythm.engines.cuda import products
from snn_rhythm.engines.lowering.program import Program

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

# Arrays with several parts are [parts, pairs, B] or [parts, size, B]. `order` is a visit table or, with recurrence,
# the numbers of all neurons. No argument may be called `params`, a name that Triton's launcher uses itself.
_KERNEL = """

@triton.jit
def {name}(
    starts, neuron, flags, order, constants, per_neuron_values, feedback_weights, state, drives, tape, {arrays},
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


def source_of(cell: Cell) -> str:
    """Of a module with `forward` and `backward`. In the latter, `state` and `drives` hold gradients."""
    forward, backward = _forward_visit(cell.program), _backward_visit(cell.program)
    if cell.feedback:
        spike, now, earlier = (
            cell.feedback[0].variable,
            ("neuron", "first", "end"),
            ("earlier", "earlier_first", "earlier_end"),
        )
        hear, replies = [], [_load("state", spike)]
        for k, (drive, *_) in enumerate(cell.feedback):
            heard = _product(k, f"state + {spike} * per_neuron", ", ".join(earlier), by_neuron=True)
            hear.append(_store("drives", drive).format(f"{_load('drives', drive)} + {heard}"))
            replies.append(_product(k, f"drives + {drive} * per_pair", ", ".join(now), by_neuron=False))
        reply = _store("state", spike).format(" + ".join(replies))
        bodies = (
            [_BOUNDS, _for_pairs(*now, hear), _for_pairs(*now, forward)],
            [_BOUNDS, _for_pairs(*now, backward), _for_pairs(*earlier, [reply])],
        )
    else:
        bodies = [_OWN_VISIT.format("\n".join(forward))], [_OWN_VISIT.format("\n".join(backward))]
    source = _HEADER + _KERNEL.format(name="forward", arrays="outputs", round="round", body=_block(2, bodies[0]))
    arrays = "grad_outputs, grad_per_neuron"
    return source + _KERNEL.format(
        name="backward", arrays=arrays, round="rounds - 1 - round", body=_block(2, bodies[1])
    )


def kernels(source: str) -> ModuleType:
    return kernel_cache.compiled(source, (Path(products.__file__),), lambda module, _: module)


def _forward_visit(program: Program) -> list[str]:
    stores = [(_store("state", k), node) for k, node in enumerate(program.new_state)]
    stores += [(_store("outputs", k), node) for k, node in enumerate(program.outputs)]
    stores += [("if TAPE: " + _store("tape", k), node) for k, node in enumerate(program.taped)]
    loads = _LOADS | {"drive": functools.partial(_load, "drives"), "state": functools.partial(_load, "state")}
    return program.statements(stores, loads, _OPERATIONS)


def _backward_visit(program: Program) -> list[str]:
    learned = len(program.learned)
    sums = [f"grad_per_neuron + (tl.program_id(1) * {learned} + {k}) * size + n" for k in range(learned)]
    targets = [
        *(_store("drives", k) for k in range(len(program.grad_drives))),
        *(_store("state", k) for k in range(len(program.new_state))),
        *(
            f"tl.store({at}, tl.load({at}, live, other=0.0) + tl.sum(tl.where(present, {{}}, 0.0), 1), live)"
            for at in sums
        ),
    ]
    arrays = {"tape": "tape", "grad_state": "state", "grad_output": "grad_outputs"}
    loads = _LOADS | {kind: functools.partial(_load, array) for kind, array in arrays.items()}
    return program.statements(zip(targets, program.gradients, strict=True), loads, _OPERATIONS)


_LOADS: dict[str, Callable[[int], str]] = {
    "literal": "zero + {}".format,
    "constant": "tl.load(constants + {})".format,
    "param": "tl.load(per_neuron_values + {} * size + n, live, other=0.0)[:, None]".format,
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
