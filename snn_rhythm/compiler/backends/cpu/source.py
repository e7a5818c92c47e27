"""Compiles operations for a tile width, and writes a cell's `Program` out as two of them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

from snn_rhythm.compiler.backends import kernel_cache
from snn_rhythm.compiler.backends.cpu.moves import TAPE_ROWS_AHEAD
from snn_rhythm.compiler.backends.cpu.simd import vectors
from snn_rhythm.compiler.ir.arithmetic import Expr
from snn_rhythm.compiler.ir.program import Program
from snn_rhythm.compiler.ir.schedule import Flag

SHARED_SUMS = 64
"""The gradient of a parameter that all neurons share is added up in this many registers, which stay in the cache."""

_OPERATIONS = {
    **{op: op + "({})" for op in ("neg", "absolute", "exp", "log", "sqrt")},
    **{op: op + "({}, {})" for op in ("add", "sub", "mul", "div", "gt", "ge", "eq", "ne")},
    "where": "where({}, {}, {})",
}
_PACKAGE = __package__
_HOST_ONLY = ("backend", "folding", "listing", "passes", "recomputation", "source", "threads", "weight_gradients")
_HELPERS = tuple(sorted(path for path in Path(__file__).parent.rglob("*.py") if path.stem not in _HOST_ONLY))
"""A change to any of these files, which kernels are compiled from, makes new kernels."""

_FIXED = """\
from {module} import {name}, {record}
from {package}.records import reader

read = reader({record}, lanes={lanes})


def entry(record, frame):
    {name}(read(record, frame), frame)
"""

_CELL = '''\
"""The {direction} pass of one cell, over the neurons that it visits at one step."""
from typing import NamedTuple

from {package}.records import T, Bytes, Floats, Number, Rows, Span, Sums, Tape, active, reader
from {package}.simd.arithmetic import {operations}
from {package}.simd.blocks import accumulate
from {package}.simd.pointers import address_of, prefetch, stream


class CellRecord(NamedTuple):
    visits: Span
    flags: Bytes
    constants: Floats
    tape: Tape
{fields}


read = reader(CellRecord, lanes={lanes})


def entry(record, frame):
    cell = read(record, frame)
    on = active(cell.visits, frame)
{constants}
    for k in range({order}):
        n, pair = on.neurons[k], on.taped + k
{body}
'''


def _compiled(source: str) -> Any:
    # Naming the compiler and the processor gives each variant a file of its own.
    return kernel_cache.compiled(
        f"# {vectors.COMPILER}\n{source}",
        _HELPERS,
        lambda module, is_cached: vectors.entry_point(module.entry, is_cached),
    )


@functools.cache
def operation(function: Any, lanes: int) -> int:
    """Return the address of `function(record, frame)`, compiled for tiles of `lanes` samples."""
    record = next(iter(inspect.get_annotations(function.py_func).values()))
    names = {"module": function.__module__, "name": function.__name__, "record": record.__name__}
    return _compiled(_FIXED.format(**names, package=_PACKAGE, lanes=lanes)).address


@functools.cache
def driver() -> Any:
    return _compiled(f"from {_PACKAGE}.driver import drive\n\n\ndef entry(job, _):\n    drive(job)\n")


def cell_fields(program: Program, params: Sequence[str], is_backward: bool) -> list[tuple[str, int, str]]:
    """List the kind, index and annotation of each field of a cell's record, after the four that all have.

    `params` has the annotation of each parameter, which is "Rows" if it differs between the lanes, or else "Floats".
    """
    counts = {"drive": len(program.grad_drives), "state": len(program.new_state), "output": len(program.outputs)}
    rows = [(kind, index) for kind, count in counts.items() for index in range(count)]
    fields = [(f"grad_{kind}" if is_backward else kind, index, "Rows") for kind, index in rows]
    for index, type_ in enumerate(params):
        fields += [("param", index, type_), ("stride", index, "Number")]
    fields += [("setting", index, "Floats") for index in range(len(program.settings))]
    if is_backward:
        fields += [("drive", index, "Rows") for index in program.known_drives]
        fields += [("output", index, "Rows") for index in program.recomputed]
        fields += [("grad_param", index, "Sums") for index in program.learned]
        fields += [("sum_mask", index, "Number") for index in program.learned]
    return fields


def cell_source(program: Program, params: Sequence[str], lanes: int, is_backward: bool) -> str:
    """Write one pass of a cell. State has a row per neuron `n`, and drives and outputs have one per visit `k`."""
    taped = len(program.taped)
    loads: dict[str, Callable[[int], str]] = {
        "literal": str,
        "constant": "constant_{}".format,
        "param": "cell.param{0}[n * cell.stride{0}]".format,
        "setting": "cell.setting{}[0]".format,
        "flag": _flag,
        "drive": "cell.drive{}[k]".format,
        "state": "cell.state{}[n]".format,
    }
    if is_backward:
        loads |= {"grad_output": "cell.grad_output{}[k]".format, "grad_state": "cell.grad_state{}[n]".format}
        loads["tape"] = f"cell.tape[pair * {taped} + {{}}]".format
        stores = [
            *_stores("cell.grad_drive{}[k] = {{}}", enumerate(program.grad_drives)),
            *_stores("cell.grad_state{}[n] = {{}}", _changed("grad_state", program.grad_state)),
            *_stores(
                "accumulate(cell.grad_param{0}, n & cell.sum_mask{0}, {{}})",
                zip(program.learned, program.grad_params, strict=True),
            ),
            *_stores("cell.output{}[k] = {{}}", ((index, program.outputs[index]) for index in program.recomputed)),
        ]
        body = [f"prefetch(cell.tape, pair * {taped} + {index - TAPE_ROWS_AHEAD})" for index in range(taped)]
    else:
        stores = [
            *_stores("cell.state{}[n] = {{}}", _changed("state", program.new_state)),
            *_stores("cell.output{}[k] = {{}}", enumerate(program.outputs)),
            *_stores(
                f"if address_of(cell.tape): stream(cell.tape, pair * {taped} + {{}}, {{{{}}}})",
                enumerate(program.taped),
            ),
        ]
        body = []
    return _CELL.format(
        direction="backward" if is_backward else "forward",
        package=_PACKAGE,
        operations=", ".join(_OPERATIONS),
        fields=_block(
            1, (f"{kind}{index}: {type_}" for kind, index, type_ in cell_fields(program, params, is_backward))
        ),
        lanes=lanes,
        constants=_block(1, (f"constant_{index} = cell.constants[{index}]" for index in range(len(program.constants)))),
        order="on.count - 1, -1, -1" if is_backward else "on.count",
        body=_block(2, body + program.statements(stores, loads, _OPERATIONS)),
    )


def cell_operation(source: str) -> int:
    return _compiled(source).address


def _flag(bit: int) -> str:
    # The state that a call starts from has already caught up on any pause.
    is_after_start = " & (frame[T] > 0)" * (bit == Flag.AFTER_PAUSE)
    return f"(cell.flags[on.pair + k] >> {bit}) & 1{is_after_start}  # {Flag(bit).name}"


def _changed(kind: str, exprs: list[Expr]) -> list[tuple[int, Expr]]:
    return [(index, expr) for index, expr in enumerate(exprs) if expr.kind != kind or expr.position != index]


def _stores(template: str, exprs: Iterable[tuple[int, Expr]]) -> list[tuple[str, Expr]]:
    return [(template.format(index), expr) for index, expr in exprs]


def _block(depth: int, lines: Iterable[str]) -> str:
    return indent("\n".join(lines), "    " * depth)
