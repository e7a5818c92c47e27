"""The operations of each kind of node, in the forward pass and in the backward pass."""

from collections.abc import Collection
from typing import Any, assert_never

from snn_rhythm.compiler.backends.cpu import convolution, layout, moves, products, routed
from snn_rhythm.compiler.backends.cpu.listing import Listing, everyone_in, saved_wires
from snn_rhythm.compiler.backends.cpu.records import NOTHING, Span
from snn_rhythm.compiler.ir.circuit import (
    Cell,
    Circuit,
    Convolution,
    Delay,
    Input,
    Node,
    Noise,
    Product,
    Select,
    outputs_of,
    size_of,
    taps_of,
    tensors_of,
)
from snn_rhythm.compiler.ir.graph import Value


def forward_listing(circuit: Circuit, lanes: int) -> Listing:
    listing = Listing(circuit, lanes)
    for node in circuit.nodes:
        _forward(listing, node)
    for wire in saved_wires(circuit):
        listing.add(listing.step, moves.save, listing.taping(wire))
    for sequence, wire in circuit.sequences.items():
        exchange = listing.exchange(listing.rows_of(wire), listing.span(wire), ("result", sequence), 1)
        listing.add(listing.step, layout.scatter, exchange)
    for node in circuit.nodes:
        if isinstance(node, Delay):
            record = moves.Copy(
                listing.rows_of(node.output), listing.rows_of(node.source), listing.span(node.source), False
            )
            listing.add(listing.step, moves.copy, record)
    listing.finish(is_backward=False)
    return listing


def _forward(listing: Listing, node: Node) -> None:
    add, step, rows_of, span = listing.add, listing.step, listing.rows_of, listing.span
    match node:
        case Input(wire):
            _read(listing, wire, 1)
        case Noise(wire):
            add(step, moves.restore, listing.taping(wire))
        case Delay(wire, _, initial):
            add(
                listing.opening,
                layout.gather,
                listing.exchange(rows_of(wire), everyone_in(wire), ("tensor", initial), 0),
            )
        case Product(route=Value()):
            add(step, routed.routed_product, listing.routed(node, False, rows_of(node.source)))
        case Product(outputs, source, weight, bias):
            (wire,) = outputs
            weights = listing.tensor(weight), listing.tensor(bias)
            add(
                step,
                products.product,
                products.Product(rows_of(wire), span(node), rows_of(source), span(source), *weights, False),
            )
        case Convolution():
            add(
                step,
                convolution.convolution,
                listing.convolution(node, convolution.FORWARD, listing.tensor(node.weight)),
            )
        case Cell():
            drives = {}
            for at, tap in enumerate(node.drives):
                drives["drive", at] = rows_of(tap.wire)
                if not listing.is_aligned(node, tap):
                    add(step, moves.pick, record := listing.pick(node, at, is_gradient=False))
                    drives["drive", at] = record.reader
            listing.add_cell(node, False, drives)
            for at, (first, last) in enumerate(zip(node.state, node.finals, strict=True)):
                rows = listing.state_rows(node, at)
                add(listing.opening, layout.gather, listing.exchange(rows, everyone_in(node), ("tensor", first), 0))
                if last is not None:
                    add(listing.closing, layout.scatter, listing.exchange(rows, everyone_in(node), ("result", last), 0))
        case Select():
            raise TypeError("a finished circuit has no Select")
        case _:
            assert_never(node)


def _read(listing: Listing, wire: Value, direction: int) -> None:
    exchange = listing.exchange(listing.rows_of(wire), listing.span(wire), ("tensor", wire), direction)
    listing.add(listing.step if wire.is_sequence else listing.opening, layout.gather, exchange)


class BackwardPass:
    """For the gradients of the circuit's tensors that are `wanted`. That of a sequence or a state at its n-th use
    has the key `("gradient", (value, n))`; the others are among the listing's `totals`."""

    def __init__(self, circuit: Circuit, lanes: int, wanted: Collection[Value]) -> None:
        self.listing = listing = Listing(circuit, lanes)
        self.wanted, self.gradients = wanted, []  # type: ignore[var-annotated]
        self._live = _live_wires(circuit, wanted)
        self._written: set[Value] = set()
        nodes = [
            node for node in circuit.nodes if self._live.intersection(outputs_of(node)) or self._has_live_state(node)
        ]
        for node in circuit.nodes:
            if isinstance(node, Product) and node.route is not None:
                listing.branch_rows(node, is_gradient=True)
            elif isinstance(node, Input) and not node.output.is_sequence:  # Its gradient adds up over the steps.
                self._clear(listing.opening, node.output, everyone_in(node.output))
                self._written.add(node.output)
        for sequence, wire in circuit.sequences.items():
            self._seed(sequence, wire)
        for node in nodes:
            if isinstance(node, Delay):
                self._clear(listing.opening, node.output, everyone_in(node.output))
                self._add_to(node.source, listing.rows_of(node.output, True))
        for node in reversed(nodes):
            self._backward(node)
        self._weight_gradients(circuit, nodes)
        listing.finish(is_backward=True)

    def _has_live_state(self, node: Node) -> bool:
        return isinstance(node, Cell) and bool(node.state) and _is_live(node, self._live, self.wanted)

    def _clear(self, part: list[Any], wire: Value, span: Span) -> None:
        self.listing.add(part, moves.restore, moves.Taping(self.listing.rows_of(wire, True), span, NOTHING))

    def _is_adding_to(self, wire: Value) -> bool:
        """The first to give a wire's gradient at a step overwrites it."""
        was_written = wire in self._written
        self._written.add(wire)
        return was_written

    def _ready_to_add_to(self, wire: Value) -> None:
        if not self._is_adding_to(wire):
            self._clear(self.listing.step, wire, self.listing.span(wire))

    def _add_to(self, wire: Value, rows: int) -> None:
        listing = self.listing
        listing.add(
            listing.step,
            moves.copy,
            moves.Copy(listing.rows_of(wire, True), rows, listing.span(wire), self._is_adding_to(wire)),
        )

    def _seed(self, sequence: Value, wire: Value) -> None:
        listing = self.listing
        rows = listing.rows(("seed", sequence), size_of(wire)) if wire in self._written else listing.rows_of(wire, True)
        listing.add(listing.step, layout.gather, listing.exchange(rows, listing.span(wire), ("grad", sequence), -1))
        self._add_to(wire, rows) if wire in self._written else self._written.add(wire)

    def _give(self, part: list[Any], rows: int, span: Span, tensor: Value) -> None:
        if tensor in self.wanted:
            self.gradients.append((tensor, len(self.gradients)))
            self.listing.add(
                part, layout.scatter, self.listing.exchange(rows, span, ("gradient", self.gradients[-1]), -1)
            )

    def _backward(self, node: Node) -> None:
        listing = self.listing
        add, step, rows_of, span = listing.add, listing.step, listing.rows_of, listing.span
        for wire in outputs_of(node):
            self._ready_to_add_to(wire)  # Nothing that reads it may have a gradient.
        match node:
            case Input(wire):
                self._give(step if wire.is_sequence else listing.closing, rows_of(wire, True), span(wire), wire)
            case Delay(wire, _, initial):
                self._give(listing.closing, rows_of(wire, True), everyone_in(wire), initial)
            case Product() | Convolution() if node.source not in self._live:
                pass
            case Product(route=Value()):
                self._ready_to_add_to(node.source)
                add(step, routed.routed_reply, listing.routed(node, True, rows_of(node.source, True)))
            case Product(outputs, source, weight):
                (wire,) = outputs
                sides = rows_of(source, True), span(source), rows_of(wire, True), span(node)
                transposed = listing.place("transposed", weight)
                add(step, products.product, products.Product(*sides, transposed, NOTHING, self._is_adding_to(source)))
            case Convolution():
                self._ready_to_add_to(node.source)
                add(
                    step,
                    convolution.convolution,
                    listing.convolution(node, convolution.REPLY, listing.place("transposed", node.weight)),
                )
            case Cell():
                self._cell(node)
            case Noise():
                pass
            case Select():
                raise TypeError("a finished circuit has no Select")
            case _:
                assert_never(node)

    def _cell(self, cell: Cell) -> None:
        listing, rows, picked = self.listing, {}, []
        for at, tap in enumerate(cell.drives):
            if listing.is_aligned(cell, tap) and tap.wire not in self._written:
                rows["grad_drive", at] = listing.rows_of(tap.wire, True)
                self._written.add(tap.wire)
            else:
                picked.append((tap.wire, listing.pick(cell, at, is_gradient=True)))
                rows["grad_drive", at] = picked[-1][1].reader
        listing.add_cell(cell, True, rows)
        for wire, record in picked:
            if wire in self._live:
                self._ready_to_add_to(wire)
                listing.add(listing.step, moves.add_back, record)
        for at, (first, last) in enumerate(zip(cell.state, cell.finals, strict=True)):
            state, everyone = listing.state_rows(cell, at), everyone_in(cell)
            if last is None:
                listing.add(listing.opening, moves.restore, moves.Taping(state, everyone, NOTHING))
            else:
                listing.add(listing.opening, layout.gather, listing.exchange(state, everyone, ("grad", last), 0))
            self._give(listing.closing, state, everyone, first)

    def _weight_gradients(self, circuit: Circuit, nodes: list[Node]) -> None:
        """They come last in a step, when the cells have computed their outputs again."""
        listing, fetched = self.listing, set()
        add, step, rows_of, span = listing.add, listing.step, listing.rows_of, listing.span
        inputs, saved = [node.output for node in circuit.nodes if isinstance(node, Input)], saved_wires(circuit)
        for node in nodes:
            if not isinstance(node, Product | Convolution):
                continue
            source, weight, grad = node.source, node.weight, rows_of(outputs_of(node)[0], True)
            if node.bias in self.wanted:
                sums = listing.sums(node.bias, span(node).size)  # type: ignore[arg-type]
                add(step, products.bias_gradient, products.BiasGradient(grad, span(node), sums))
            if weight not in self.wanted:
                continue
            if source not in fetched and source in inputs:
                _read(listing, source, -1)
            elif source not in fetched and source in saved:
                add(step, moves.restore, listing.taping(source))
            fetched.add(source)
            entries = weight.shape[0] * size_of(weight)
            if isinstance(node, Convolution):
                add(
                    step,
                    convolution.convolution,
                    listing.convolution(node, convolution.WEIGHT_GRADIENT, sums=listing.sums(weight, entries)),
                )
            elif node.route is not None:
                add(
                    step,
                    routed.routed_weight_gradient,
                    listing.routed(node, True, rows_of(source), listing.total(weight, entries, 1)),
                )
            else:
                sides = grad, span(node), rows_of(source), span(source)
                add(step, products.weight_gradient, products.WeightGradient(*sides, listing.total(weight, entries, 1)))


def _is_live(node: Node, live: Collection[Value], wanted: Collection[Value]) -> bool:
    return any(tap.wire in live for tap in taps_of(node)) or any(value in wanted for value in tensors_of(node))


def _live_wires(circuit: Circuit, wanted: Collection[Value]) -> set[Value]:
    """Those whose gradient matters. So does that of a cell which must compute its output again for a weight's."""
    live = {node.source for node in circuit.nodes if isinstance(node, Product | Convolution) and node.weight in wanted}
    live &= {node.outputs[at] for node in circuit.nodes if isinstance(node, Cell) for at in node.program.recomputed}
    while more := {wire for node in circuit.nodes if _is_live(node, live, wanted) for wire in outputs_of(node)} - live:
        live |= more
    return live
