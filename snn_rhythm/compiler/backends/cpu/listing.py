"""Lists the operations that run a circuit, forward or backward, and lays out their scratch and frame."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snn_rhythm.compiler.backends.cpu import (
    channels,
    convolution,
    driver,
    layout,
    moves,
    outer,
    products,
    routed,
    source,
    strips,
)
from snn_rhythm.compiler.backends.cpu.folding import FoldedCircuit, first_strip
from snn_rhythm.compiler.backends.cpu.recomputation import with_known_noise
from snn_rhythm.compiler.backends.cpu.records import HEAD, NOTHING, Span, words
from snn_rhythm.compiler.backends.cpu.simd.vectors import REGISTER
from snn_rhythm.compiler.ir.circuit import (
    Cell,
    Circuit,
    Convolution,
    Delay,
    Filter,
    Node,
    Noise,
    Product,
    size_of,
    taps_of,
    tensors_of,
)
from snn_rhythm.compiler.ir.masks import Everyone, Mask, Stretch
from snn_rhythm.compiler.ir.values import Value

FAR_MORE = 1.5
"""One side of a product has far more neurons on than the other if its share of them is this many times as large."""
_TYPICAL_STEPS = 64
_CACHE_LINE = 16
"""A cache line holds this many floats."""


class Total(NamedTuple):
    """Each worker adds up the gradient of a `tensor` in its scratch, from `start`."""

    tensor: Value
    start: int
    shape: tuple[int, int, int]
    """This is [rows, columns, terms]. The terms of an entry are still to be summed."""
    row: int
    """A row starts this many floats after the one before."""
    is_transposed: bool


class Taped(NamedTuple):
    """A tape has `width` rows for each pair of its mask."""

    mask: Mask
    width: int
    is_late: bool = False
    is_once: bool = False
    """If set, it has a row per neuron for the whole call."""


class Listing:
    """The frame's places are named by keys, such as `("tensor", value)`, which `backend` fills in for each call."""

    def __init__(self, circuit: Circuit, lanes: int) -> None:
        self.circuit, self.lanes = circuit, lanes
        self.places: dict[Hashable, int] = {}
        self.arrays: list[np.ndarray] = []
        """These never change. Each has the key `("array", index)`."""
        self.totals: list[Total] = []
        self.tapes: dict[Node | Value, Taped] = {}
        self.sources: list[str] = []
        self.opening: list[Any] = []
        self.step: list[Any] = []
        self.closing: list[Any] = []
        self._delays = {node.output for node in circuit.nodes if isinstance(node, Delay)}
        self.programs = with_known_noise(circuit)
        self._typical = Stretch(0, _TYPICAL_STEPS)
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
        zeros_from = _aligned(self._floats + outer.BLOCK_ROWS * self.lanes)  # A block may read past the last row.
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
        """Make room for floats that are zero at the start of a call, with one more zero before them."""
        if key not in self._zeros:
            self._zeros[key] = _aligned(self._zero_floats + 1)
            self._zero_floats = self._zeros[key] + count
        return _InZeros(self._zeros[key])

    def total(self, tensor: Value, rows: int = 1, terms: int = 1, row: int = 0, is_transposed: bool = False) -> Any:
        """Make room for a tensor's gradient. If the floats in a `row` are given, a spare row follows the others."""
        columns = math.prod(tensor.shape) // rows
        start = self.zeros(len(self.totals), (rows + 1) * row or rows * columns * terms)
        self.totals.append(Total(tensor, start, (rows, columns, terms), row or columns * terms, is_transposed))
        return start

    def sums(self, tensor: Value, count: int) -> Any:
        """Make room for `count` `Sums`, which are spread evenly over the tensor's entries."""
        return self.total(tensor, terms=count // math.prod(tensor.shape) * min(self.lanes, REGISTER))

    def slope_tapes(self, node: Filter) -> tuple[int, int]:
        self.tapes[node] = Taped(self.circuit.masks[node], 1)
        if node.final is not None:
            self.tapes[node.final] = Taped(self.circuit.masks[node], 1, is_once=True)
        return self.place("tape", node), NOTHING if node.final is None else self.place("tape", node.final)

    def share(self, wire: Value) -> float:
        """Return the share of a wire's neurons that are computed at a typical step."""
        return float(self._typical(self.circuit.masks[wire]).mean())

    def product(self, node: Product, is_backward: bool, is_adding: bool = False) -> products.ProductRecord:
        """The weights are laid out along the side that has far more neurons on, so that fewer cache lines are read."""
        (wire,), source = node.outputs, node.source
        target, given = (source, wire) if is_backward else (wire, source)
        is_by_column = is_backward != (self.share(target) > FAR_MORE * self.share(given))
        key = node.weight, is_by_column
        strides = [self.place(name, key) for name in ("row stride", "column stride")][:: -1 if is_backward else 1]
        return products.ProductRecord(
            target=self.rows_of(target, is_backward),
            receivers=self.span(target),
            source=self.rows_of(given, is_backward),
            senders=self.span(given),
            weight=self.place("matrix", key),
            receiver_stride=strides[0],
            sender_stride=strides[1],
            bias=NOTHING if is_backward else self.tensor(node.bias),
            is_adding=is_adding,
        )

    def drawing(self, node: Noise) -> moves.Drawing:
        return moves.Drawing(
            self.rows_of(node.output), self.span(node), self.place("seed", node), self.place("odds", node)
        )

    def span(self, of: Node | Value) -> Span:
        mask = self.circuit.masks[of]
        if isinstance(mask, Everyone):
            return Span(NOTHING, NOTHING, mask.size, of in self._delays)
        return Span(self.place("starts", mask), self.place("neurons", mask), mask.size, of in self._delays)

    def dense(self, rows: int, span: Span, key: tuple[str, Any], direction: int) -> layout.Exchange:
        strides = self.place("step stride", *key), self.place("sample stride", *key)
        return layout.Exchange(rows, span, self.place(*key), *strides, direction, key[0].startswith("grad"))

    def exchange(self, part: list[Any], rows: int, span: Span, key: tuple[str, Any], direction: int) -> None:
        """Add the operation that fills `rows` from the dense array `key` or, if the kernel gives that, the reverse."""
        (kind, value), circuit, dense = key, self.circuit, self.dense(rows, span, key, direction)
        is_outward = kind in ("result", "gradient")
        if not isinstance(circuit, FoldedCircuit):
            self.add(part, layout.scatter if is_outward else layout.gather, dense)
            return
        run = circuit.runs[value[0] if kind == "gradient" else value]
        columns = self.array(first_strip(span.size * circuit.strips, circuit.strips, run))
        array = dense.dense, dense.step_stride, dense.sample_stride
        record = strips.StripExchange(rows, span, *array, circuit.strips, run, columns)
        self.add(part, strips.scatter if is_outward else strips.gather, record)

    def read(self, wire: Value, direction: int) -> None:
        """Add the operation that fills an input's rows."""
        part = self.step if wire.is_sequence else self.opening
        self.exchange(part, self.rows_of(wire), self.span(wire), ("tensor", wire), direction)

    def taping(self, wire: Value) -> moves.Taping:
        self.tapes[wire] = Taped(self.circuit.masks[wire], 1, wire in self._delays)
        return moves.Taping(self.rows_of(wire), self.span(wire), self.place("tape", wire))

    def pick(self, cell: Cell, drive: int, is_gradient: bool) -> moves.Pick:
        wire, index = cell.drives[drive]
        own, places = self.rows((cell, "drive", drive), cell.size), self.zeros("places", self.widest)
        index_array = NOTHING if index is None else self.array(index.sources)
        is_first, is_last = (
            index is None or not any(tap.wire is wire and tap.index is not None for tap in neighbour)
            for neighbour in (cell.drives[:drive][-1:], cell.drives[drive + 1 :][:1])
        )
        sources = self.rows_of(wire, is_gradient), self.span(wire)
        return moves.Pick(own, self.span(cell), *sources, index_array, places, is_first, is_last)

    def add_cell(self, cell: Cell, is_backward: bool, rows: dict[tuple[str, int], int], is_taped: bool = True) -> None:
        """Add one pass of a cell to the step. `rows` has the fields of its record that depend on its neighbours."""
        program, params = self.programs[cell], cell.params
        if program.taped:
            self.tapes[cell] = Taped(self.circuit.masks[cell], len(program.taped))
        in_rows = self.params_in_rows(cell)
        for index in in_rows:
            self.exchange(
                self.opening,
                self.rows((cell, "param", index), cell.size),
                everyone_in(cell),
                ("tensor", params[index]),
                0,
            )

        def field(kind: str, index: int) -> Any:
            if kind in ("param", "grad_param") and index in in_rows:
                return self.rows((cell, kind, index), cell.size)
            if kind == "sum_mask":
                return -1 if math.prod(params[index].shape) > 1 else source.SHARED_SUMS - 1
            if kind in ("param", "stride"):
                return self.tensor(params[index]) if kind == "param" else math.prod(params[index].shape) > 1
            if kind == "setting":
                return self.tensor(program.settings[index])
            if kind in ("output", "grad_output"):
                return self.rows_of(cell.outputs[index], kind == "grad_output")
            if kind == "grad_param":
                return self.sums(params[index], cell.size if math.prod(params[index].shape) > 1 else source.SHARED_SUMS)
            return self.state_rows(cell, index) if kind.endswith("state") else rows[kind, index]

        flags = self.place("flags", cell.timing) if cell.timing and cell.timing.flags else NOTHING
        constants = self.array(np.array([expr.label for expr in program.constants], dtype=np.float32))
        tape = self.place("tape", cell) if program.taped and is_taped else NOTHING
        types = ["Rows" if index in in_rows else "Floats" for index in range(len(params))]
        fields = [field(kind, index) for kind, index, _ in source.cell_fields(program, types, is_backward)]
        self.sources.append(source.cell_source(program, types, self.lanes, is_backward))
        self.step.append((source.cell_operation(self.sources[-1]), (self.span(cell), flags, constants, tape, *fields)))

    def params_in_rows(self, cell: Cell) -> list[int]:
        """List the parameters that differ between the lanes, so that they and their gradients have rows."""
        varying = self.circuit.params if isinstance(self.circuit, FoldedCircuit) else frozenset()
        return [index for index, param in enumerate(cell.params) if param in varying]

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
        """Place the rows of all outputs side by side. This must be called before any of them is asked for."""
        spacing = (size_of(node.outputs[0]) + 1) * self.lanes
        first = self.floats_for((node, is_gradient), len(node.outputs) * spacing)
        self._regions |= {(wire, is_gradient): first + at * spacing for at, wire in enumerate(node.outputs)}
        return first

    def channel_layer(self, node: Convolution, wire: Value, is_gradient: bool) -> channels.Channels:
        outputs, group_inputs, taps = *node.weight.shape[:2], node.taps.shape[1]
        if wire is node.output:
            offsets = np.arange(outputs) * group_inputs * taps
        else:
            offsets = np.arange(group_inputs * node.groups) % group_inputs * taps
        count, positions = len(offsets), size_of(wire) // len(offsets)
        listed, bounds = (self.floats_for((node, wire, name), count + 1) for name in ("listed", "bounds"))
        stage = self.rows((node, wire, "stage"), (positions + 2) * (count + 1))
        layer = self.rows_of(wire, is_gradient), self.span(wire), positions, count // node.groups
        return channels.Channels(*layer, self.array(offsets.astype(np.int32)), listed, bounds, stage, stage)

    def taps(self, node: Convolution, is_inverted: bool = False) -> channels.Taps:
        """Make the table of taps. If they are inverted, they lead from the source's positions to the output's."""
        outputs, count = node.taps.shape
        positions = size_of(node.source) // (node.weight.shape[1] * node.groups) if is_inverted else outputs
        places = np.zeros((count, positions + positions % 2), dtype=np.int32)
        output, tap = np.nonzero(node.taps >= 0)
        source = node.taps[output, tap]
        places[tap, source if is_inverted else output] = 1 + (output if is_inverted else source)
        return channels.Taps(self.array(places), count, places.shape[1], node.groups)

    def convolution(self, node: Convolution, task: int, sums: Any = 0) -> convolution.ConvolutionRecord:
        def layer(side: str, wire: Value, count: int, is_gradient: bool, listed: int) -> convolution.FeatureMap:
            rows = self.rows_of(wire, is_gradient)
            lists = (self.floats_for((node, side, name), listed + 1) for name in ("channels", "places", "neurons"))
            places = self.zeros(("places", side), self.widest)
            return convolution.FeatureMap(
                rows, self.span(wire), size_of(wire) // count, count // node.groups, places, *lists
            )

        kernel_size = node.taps.shape[1]
        out = layer("out", node.output, node.weight.shape[0], task != convolution.FORWARD, node.weight.shape[0])
        into = layer(
            "into",
            node.source,
            node.weight.shape[1] * node.groups,
            task == convolution.SOURCE_GRADIENT,
            node.weight.shape[1] * kernel_size,
        )
        bias = self.tensor(node.bias) if task == convolution.FORWARD else NOTHING
        return convolution.ConvolutionRecord(
            task, out, into, node.groups, self.array(node.taps), kernel_size, self.tensor(node.weight), bias, sums
        )


@dataclass(frozen=True)
class _InZeros:
    offset: int


def _aligned(floats: int) -> int:
    return -(-floats // _CACHE_LINE) * _CACHE_LINE


def everyone_in(wire: Value | Cell) -> Span:
    return Span(NOTHING, NOTHING, wire.size if isinstance(wire, Cell) else size_of(wire), 0)
