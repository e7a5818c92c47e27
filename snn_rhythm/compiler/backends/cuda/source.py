"""Writes a `Program` out as two Triton kernels that take a layer through the whole sequence.

Without recurrence, a block of neurons and samples goes through its own visits, independently of all others, and keeps
its state in registers. With it, a block of samples goes through the steps, and takes the recurrent product between two
barriers.
"""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from textwrap import indent
from types import ModuleType

from snn_rhythm.compiler.backends import kernel_cache
from snn_rhythm.compiler.backends.cuda import products
from snn_rhythm.compiler.ir.circuit import Cell
from snn_rhythm.compiler.ir.program import Program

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

_HEADER = f"""\
import triton
import triton.language as tl

from {products.__name__} import block_product
"""

# Arrays with several parts are [parts, pairs, B] or [parts, size, B]. `order` is a visit table or, with recurrence,
# the numbers of all neurons. No argument may be called `params`, a name that Triton's launcher uses itself.
_KERNEL = """

@triton.jit
def {name}(
    starts, neuron, flags, order, constants, per_neuron_values, feedback_weights, state, drives, tape, {arrays},
    rounds, size, pairs, batch, ROWS: tl.constexpr, LANES: tl.constexpr, AHEAD: tl.constexpr, TAPE: tl.constexpr
):
    samples = tl.program_id(1) * LANES + tl.arange(0, LANES)
    per_pair, per_neuron = tl.cast(pairs, tl.int64) * batch, tl.cast(size, tl.int64) * batch
    zero = tl.zeros([ROWS, LANES], tl.float32)
{body}
"""

_PRESENT = "present = live[:, None] & (samples < batch)[None, :]"
_AT_PAIR = "at_pair = pair[:, None] * batch + samples[None, :]"
_AT_NEURON = "at_neuron = n[:, None] * batch + samples[None, :]"

_BOUNDS = """\
first, end = tl.load(starts + t), tl.load(starts + t + 1)
earlier = neuron if t > 0 else order
earlier_first = tl.where(t > 0, tl.load(starts + tl.maximum(t - 1, 0)), 0)
earlier_end = tl.where(t > 0, first, size)"""
_NOW, _EARLIER = ("neuron", "first", "end"), ("earlier", "earlier_first", "earlier_end")


def source_of(cell: Cell) -> str:
    """Write a module with the kernels `forward` and `backward`. In the latter, `state` and `drives` hold gradients."""
    source = _HEADER
    for name, arrays in {"forward": "outputs", "backward": "grad_outputs, grad_per_neuron"}.items():
        constants = [f"constant_{k} = tl.load(constants + {k})" for k in range(len(cell.program.constants))]
        body = (_step_by_step if cell.feedback else _visit_by_visit)(cell, is_backward=name == "backward")
        source += _KERNEL.format(name=name, arrays=arrays, body=_block(1, [*constants, *body]))
    return source


def kernels(source: str) -> ModuleType:
    return kernel_cache.compiled(source, (Path(products.__file__),), lambda module, _: module)


def _visit_by_visit(cell: Cell, is_backward: bool) -> list[str]:
    program, variables = cell.program, range(len(cell.program.new_state))
    own_neurons = ["live = n < size", _PRESENT]
    visit = [
        "pair = tl.load(order + t * size + n, n < size, other=-1).to(tl.int64)",
        *("live = pair >= 0", _PRESENT, _AT_PAIR, *_visit(program, is_backward)),
        *(f"held_{k} = tl.where(present, new_{k}, held_{k})" for k in variables),
    ]
    return [
        "n = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)",
        *(*own_neurons, _AT_NEURON, *_taken_up(cell, is_backward)),
        _rounds("tl.range(rounds, num_stages=AHEAD)", visit, is_backward),
        *(*own_neurons, *_put_down(cell, is_backward, "held")),
    ]


def _step_by_step(cell: Cell, is_backward: bool) -> list[str]:
    program, spike = cell.program, cell.feedback[0].variable
    visit = [*_taken_up(cell, is_backward), *_visit(program, is_backward), *_put_down(cell, is_backward, "new")]
    hear, replies = [], [_load("state", spike)]
    for k, (drive, *_) in enumerate(cell.feedback):
        heard = _product(k, f"state + {spike} * per_neuron", _EARLIER, by_neuron=True)
        hear.append(_store("drives", drive).format(f"{_load('drives', drive)} + {heard}"))
        replies.append(_product(k, f"drives + {drive} * per_pair", _NOW, by_neuron=False))
    reply = _store("state", spike).format(" + ".join(replies))
    phases = [(_NOW, visit), (_EARLIER, [reply])] if is_backward else [(_NOW, hear), (_NOW, visit)]
    return [_rounds("range(rounds)", [_BOUNDS, *(_for_pairs(*pairs, body) for pairs, body in phases)], is_backward)]


def _rounds(loop: str, body: list[str], is_backward: bool) -> str:
    return f"for round in {loop}:\n" + _block(1, [f"t = {'rounds - 1 - ' * is_backward}round", *body])


def _taken_up(cell: Cell, is_backward: bool) -> list[str]:
    """Load the parameters and the state of the neurons `n` into registers."""
    program, param = cell.program, "{} = tl.load(per_neuron_values + {} * size + n, live, other=0.0)[:, None]"
    names = [*map("param_{}".format, range(len(cell.params))), *map("setting_{}".format, range(len(program.settings)))]
    return [
        *(param.format(name, k) for k, name in enumerate(names)),
        *(f"held_{k} = {_load('state', k)}" for k in range(len(program.new_state))),
        *(f"total_{k} = zero" for k in range(len(program.learned) * is_backward)),
    ]


def _visit(program: Program, is_backward: bool) -> list[str]:
    """Compute `new_k` from `held_k`. Going backward, the parameters' gradients are added to `total_k`."""
    state = [f"new_{k} = {{}}" for k in range(len(program.new_state))]
    if not is_backward:
        stores = [*zip(state, program.new_state, strict=True)]
        stores += [(_store("outputs", k), node) for k, node in enumerate(program.outputs)]
        stores += [("if TAPE: " + _store("tape", k), node) for k, node in enumerate(program.taped)]
        return program.statements(stores, _LOADS | {"drive": functools.partial(_load, "drives")}, _OPERATIONS)
    totals = [f"total_{k} += tl.where(present, {{}}, 0.0)" for k in range(len(program.learned))]
    targets = [*(_store("drives", k) for k in range(len(program.grad_drives))), *state, *totals]
    loads = {"tape": functools.partial(_load, "tape"), "grad_output": functools.partial(_load, "grad_outputs")}
    return program.statements(zip(targets, program.gradients, strict=True), _LOADS | loads, _OPERATIONS)


def _put_down(cell: Cell, is_backward: bool, state: str) -> list[str]:
    """Store the state that is in the registers named `state`, and add up the parameters' gradients."""
    program = cell.program
    lines = [_store("state", k).format(f"{state}_{k}") for k in range(len(program.new_state))]
    for k, param in enumerate(program.learned * is_backward):
        at = f"grad_per_neuron + (tl.program_id(1) * {len(cell.params) + len(program.settings)} + {param}) * size + n"
        lines.append(f"tl.store({at}, tl.load({at}, live, other=0.0) + tl.sum(total_{k}, 1), live)")
    return lines


_LOADS: dict[str, Callable[[int], str]] = {
    "literal": "zero + {}".format,
    "constant": "constant_{}".format,
    "param": "param_{}".format,
    "setting": "setting_{}".format,
    "state": "held_{}".format,
    "grad_state": "held_{}".format,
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


def _product(k: int, values: str, senders: tuple[str, ...], by_neuron: bool) -> str:
    weight, pairs = f"feedback_weights + {k} * tl.cast(size, tl.int64) * size", ", ".join(senders)
    return f"block_product({weight}, size, n, live, {values}, {pairs}, samples, batch, {by_neuron}, ROWS, LANES)"


def _for_pairs(neurons: str, first: str, end: str, body: list[str]) -> str:
    head = [
        "pair = (start + tl.arange(0, ROWS)).to(tl.int64)",
        f"live = pair < {end}",
        f"n = tl.load({neurons} + pair, live, other=0).to(tl.int64)",
    ]
    lines = _block(1, [*head, _PRESENT, _AT_PAIR, _AT_NEURON, *body])
    return f"for start in range({first}, {end}, ROWS):\n{lines}\ntl.debug_barrier()"


def _block(depth: int, lines: Iterable[str]) -> str:
    return indent("\n".join(lines), "    " * depth)
