"""Lists the operations that run a circuit, forward or backward, and lays out their scratch and frame."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snn_rhythm.compiler.backends.cpu import convolution, driver, layout, moves, routed, source
from snn_rhythm.compiler.backends.cpu.records import HEAD, NOTHING, Span, words
from snn_rhythm.compiler.backends.cpu.simd import REGISTER
from snn_rhythm.compiler.ir.circuit import (
    Cell,
    Circuit,
    Convolution,
    Delay,
    Input,
    Node,
    Product,
    Tap,
    size_of,
    taps_of,
    tensors_of,
)
from snn_rhythm.compiler.ir.graph import Value
from snn_rhythm.compiler.ir.masks import Everyone, Mask

_CACHE_LINE = 16
"""Floats."""


class Total(NamedTuple):
    """Where each worker adds up the gradient of a tensor."""

    tensor: Value
    start: int
    shape: tuple[int, ...]
    """[entries, terms]: the terms of an entry are still to be summed."""


class Taped(NamedTuple):
    """A tape has `width` rows for each pair of its mask."""

    mask: Mask
    width: int
    is_late: bool = False


class Listing:
    """The frame's places are named by keys, such as `("tensor", value)`, which `backend` fills in for each call."""

    def __init__(self, circuit: Circuit, lanes: int) -> None:
        self.circuit, self.lanes = circuit, lanes
        self.places: dict[Hashable, int] = {}
        self.arrays: list[np.ndarray] = []
        """Those that never change. Each has the key `("array", index)`."""
        self.totals: list[Total] = []
        self.tapes: dict[Node | Value, Taped] = {}
        self.sources: list[str] = []
        self.opening: list[Any] = []
        self.step: list[Any] = []
        self.closing: list[Any] = []
        self._delays = {node.output for node in circuit.nodes if isinstance(node, Delay)}
        self._regions: dict[Hashable, int] = {}
        self.widest = max(mask.size for mask in circuit.masks.values())
        # The frame comes first in the scratch, and what must start as zeros comes last.
        self._floats = self._frame_floats = 2 * (
            HEAD + 24 * sum(1 + len(tensors_of(node)) + len(taps_of(node)) for node in circuit.nodes)
        )
        self._zeros: dict[Hashable, int] = {}
        self._zero_floats = 0

    def finish(self, is_backward: bool) -> None:
        """Sets `words`, the listing as the driver reads it, and `floats`, the size of a worker's scratch."""
        assert HEAD + len(self.places) <= self._frame_floats // 2
        zeros_from = _aligned(self._floats)
        self.floats = zeros_from + _aligned(self._zero_floats)
        self.totals = [total._replace(start=zeros_from + total.start.offset) for total in self.totals]  # type: ignore[attr-defined]
        parts = self.opening, self.step, self.closing
        bounds = np.cumsum([driver.END + 1, *(2 * len(part) for part in parts)]).tolist()
        head = [is_backward, zeros_from // 2, self.floats // 2, *bounds]
        records: list[int] = []
        for function, record in (operation for part in parts for operation in part):
            head += function, bounds[-1] + len(records)
            records += [zeros_from + word.offset if isinstance(word, _InZeros) else word for word in words(record)]
        self.words = np.array(head + records, dtype=np.int64)

    def add(self, part: list[Any], function: Any, record: Any) -> None:
        part.append((source.operation(function, self.lanes), record))

    def place(self, *key: Hashable) -> int:
        return self.places.setdefault(key, HEAD + len(self.places))

    def array(self, values: np.ndarray) -> int:
        self.arrays.append(np.ascontiguousarray(values))
        return self.place("array", len(self.arrays) - 1)

    def tensor(self, value: Value | None) -> int:
        return NOTHING if value is None else self.place("tensor", value)

    def floats_for(self, key: Hashable, count: int) -> int:
        if key not in self._regions:
            self._regions[key] = _aligned(self._floats)
            self._floats = self._regions[key] + count
        return self._regions[key]

    def rows(self, key: Hashable, size: int) -> int:
        # The spare row keeps wide regions out of the same cache sets.
        return self.floats_for(key, (size + 1) * self.lanes)

    def rows_of(self, wire: Value, is_gradient: bool = False) -> int:
        return self.rows((wire, is_gradient), size_of(wire))

    def zeros(self, key: Hashable, count: int) -> Any:
        """Zeros at the start of a call, with one more before them."""
        if key not in self._zeros:
            self._zeros[key] = _aligned(self._zero_floats + 1)
            self._zero_floats = self._zeros[key] + count
        return _InZeros(self._zeros[key])

    def total(self, tensor: Value, entries: int, terms: int) -> Any:
        self.totals.append(Total(tensor, self.zeros(len(self.totals), entries * terms), (entries, terms)))
        return self.totals[-1].start

    def sums(self, tensor: Value, rows: int) -> Any:
        """`rows` registers, spread evenly over the tensor's entries."""
        entries = math.prod(tensor.shape)
        return self.total(tensor, entries, rows // entries * min(self.lanes, REGISTER))

    def span(self, of: Node | Value) -> Span:
        mask = self.circuit.masks[of]
        if isinstance(mask, Everyone):
            return Span(NOTHING, NOTHING, mask.size, of in self._delays)
        return Span(self.place("starts", mask), self.place("neurons", mask), mask.size, of in self._delays)

    def exchange(self, rows: int, span: Span, key: tuple[str, Value], direction: int) -> layout.Exchange:
        strides = self.place("step stride", *key), self.place("sample stride", *key)
        return layout.Exchange(rows, span, self.place(*key), *strides, direction, key[0].startswith("grad"))

    def taping(self, wire: Value) -> moves.Taping:
        self.tapes[wire] = Taped(self.circuit.masks[wire], 1, wire in self._delays)
        return moves.Taping(self.rows_of(wire), self.span(wire), self.place("tape", wire))

    def is_aligned(self, cell: Cell, tap: Tap) -> bool:
        """Whether the cell can use the wire's own rows."""
        return (
            tap.index is None
            and tap.wire not in self._delays
            and self.circuit.masks[tap.wire] == self.circuit.masks[cell]
        )

    def pick(self, cell: Cell, drive: int, is_gradient: bool) -> moves.Pick:
        wire, index = cell.drives[drive]
        own, places = self.rows((cell, "drive", drive), cell.size), self.zeros("places", self.widest)
        index_array = NOTHING if index is None else self.array(index.sources)
        return moves.Pick(own, self.span(cell), self.rows_of(wire, is_gradient), self.span(wire), index_array, places)

    def add_cell(self, cell: Cell, is_backward: bool, rows: dict[tuple[str, int], int]) -> None:
        """`rows` has those fields of its record that depend on its neighbours."""
        program, params = cell.program, cell.params
        if program.taped:
            self.tapes[cell] = Taped(self.circuit.masks[cell], len(program.taped))

        def field(kind: str, index: int) -> Any:
            if kind in ("param", "stride"):
                return self.tensor(params[index]) if kind == "param" else math.prod(params[index].shape) > 1
            if kind == "setting":
                return self.tensor(program.settings[index])
            if kind in ("output", "grad_output"):
                return self.rows_of(cell.outputs[index], kind == "grad_output")
            if kind == "grad_param":
                return self.sums(params[index], cell.size)
            return self.state_rows(cell, index) if kind.endswith("state") else rows[kind, index]

        flags = self.place("flags", cell.timing) if cell.timing and cell.timing.flags else NOTHING
        constants = self.array(np.array([expr.label for expr in program.constants], dtype=np.float32))
        tape = self.place("tape", cell) if program.taped else NOTHING
        fields = [field(kind, index) for kind, index, _ in source.cell_fields(program, len(params), is_backward)]
        self.sources.append(source.cell_source(program, len(params), self.lanes, is_backward))
        self.step.append((source.cell_operation(self.sources[-1]), (self.span(cell), flags, constants, tape, *fields)))

    def state_rows(self, cell: Cell, variable: int) -> int:
        return self.rows((cell, "state", variable), cell.size)

    def routed(self, node: Product, is_gradient: bool, source_rows: int, total: Any = 0) -> routed.Routed:
        size, branches = size_of(node.outputs[0]), len(node.outputs)
        first = self.branch_rows(node, is_gradient)
        weights = self.tensor(node.weight), self.tensor(node.route)
        return routed.Routed(
            first, self.span(node), source_rows, self.span(node.source), *weights, branches, size + 1, total
        )

    def branch_rows(self, node: Product, is_gradient: bool) -> int:
        """Those of all outputs, side by side. To be asked for before any one of them is."""
        spacing = (size_of(node.outputs[0]) + 1) * self.lanes
        first = self.floats_for((node, is_gradient), len(node.outputs) * spacing)
        self._regions |= {(wire, is_gradient): first + at * spacing for at, wire in enumerate(node.outputs)}
        return first

    def convolution(
        self, node: Convolution, task: int, weight: int = NOTHING, sums: Any = 0
    ) -> convolution.Convolution:
        def layer(side: str, wire: Value, channels: int, is_gradient: bool, listed: int) -> convolution.Layer:
            rows = self.rows_of(wire, is_gradient)
            lists = (self.floats_for((node, side, name), listed + 1) for name in ("channels", "places", "neurons"))
            places = self.zeros(("places", side), self.widest)
            return convolution.Layer(
                rows, self.span(wire), size_of(wire) // channels, channels // node.groups, places, *lists
            )

        kernel_size = node.taps.shape[1]
        out = layer("out", node.output, node.weight.shape[0], task != convolution.FORWARD, node.weight.shape[0])
        into = layer(
            "into",
            node.source,
            node.weight.shape[1] * node.groups,
            task == convolution.REPLY,
            node.weight.shape[1] * kernel_size,
        )
        bias = self.tensor(node.bias) if task == convolution.FORWARD else NOTHING
        return convolution.Convolution(
            task, out, into, node.groups, self.array(node.taps), kernel_size, weight, bias, sums
        )


@dataclass(frozen=True)
class _InZeros:
    offset: int


def _aligned(floats: int) -> int:
    return -(-floats // _CACHE_LINE) * _CACHE_LINE


def everyone_in(wire: Value | Cell) -> Span:
    return Span(NOTHING, NOTHING, wire.size if isinstance(wire, Cell) else size_of(wire), 0)


def saved_wires(circuit: Circuit) -> list[Value]:
    """Those that weights read, and that the backward pass can neither read again nor compute again."""
    at_hand = {node.output for node in circuit.nodes if isinstance(node, Input)}
    at_hand |= {node.outputs[at] for node in circuit.nodes if isinstance(node, Cell) for at in node.program.recomputed}
    read = [
        node.source for node in circuit.nodes if isinstance(node, Product | Convolution) and node.weight.requires_grad
    ]
    return [wire for wire in dict.fromkeys(read) if wire not in at_hand]
