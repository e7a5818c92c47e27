"""Lists the operations of each kind of node, in the forward pass and in the backward pass."""

from collections.abc import Collection
from typing import Any, assert_never

from snn_rhythm.compiler.backends.cpu import channels, convolution, filters, moves, products, routed
from snn_rhythm.compiler.backends.cpu.listing import Listing, everyone_in
from snn_rhythm.compiler.backends.cpu.recomputation import is_aligned, recomputed_wires, repeatable_cells, saved_wires
from snn_rhythm.compiler.backends.cpu.records import NOTHING, Span
from snn_rhythm.compiler.backends.cpu.weight_gradients import WeightGradients
from snn_rhythm.compiler.ir.circuit import (
    Cell,
    Circuit,
    Convolution,
    Delay,
    Filter,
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
from snn_rhythm.compiler.ir.values import Value


def forward_listing(circuit: Circuit, lanes: int) -> Listing:
    listing = Listing(circuit, lanes)
    for node in circuit.nodes:
        _forward(listing, node)
    for wire in saved_wires(circuit):
        listing.add(listing.step, moves.save, listing.taping(wire))
    for sequence, wire in circuit.sequences.items():
        listing.exchange(listing.step, listing.rows_of(wire), listing.span(wire), ("result", sequence), 1)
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
            listing.read(wire, direction=1)
        case Noise(wire):
            add(step, moves.draw, listing.drawing(node))
        case Delay(wire, _, initial):
            listing.exchange(listing.opening, rows_of(wire), everyone_in(wire), ("tensor", initial), 0)
        case Product(route=Value()):
            add(step, routed.routed_product, listing.routed(node, False, rows_of(node.source)))
        case Product():
            add(step, products.product, listing.product(node, is_backward=False))
        case Convolution(wire, source, weight, bias, is_by_channel=True):
            sides = (
                listing.channel_layer(node, wire, False),
                listing.channel_layer(node, source, False),
                listing.taps(node),
            )
            add(
                step,
                channels.correlate,
                channels.Correlation(*sides, listing.tensor(weight), listing.tensor(bias), False),
            )
        case Convolution():
            add(step, convolution.convolution, listing.convolution(node, convolution.FORWARD))
        case Cell():
            drives = {}
            for at, tap in enumerate(node.drives):
                drives["drive", at] = rows_of(tap.wire)
                if not is_aligned(listing.circuit, node, tap):
                    add(step, moves.pick, record := listing.pick(node, at, is_gradient=False))
                    drives["drive", at] = record.reader
            listing.add_cell(node, False, drives)
            for at, (first, last) in enumerate(zip(node.state, node.finals, strict=True)):
                _carry(listing, listing.state_rows(node, at), everyone_in(node), first, last)
        case Filter(wire, source, decay, offset, first, last):
            state, slope = (listing.rows((node, name), size_of(wire)) for name in ("state", "slope"))
            _carry(listing, state, everyone_in(wire), first, last)
            add(listing.opening, moves.restore, moves.Taping(slope, everyone_in(wire), NOTHING))
            tensors = listing.tensor(decay), listing.tensor(offset), *listing.slope_tapes(node)
            add(
                step,
                filters.advance,
                filters.Filtering(rows_of(wire), span(node), rows_of(source), state, slope, *tensors),
            )
        case Select():
            raise TypeError("a finished circuit has no Select")
        case _:
            assert_never(node)


def _carry(listing: Listing, rows: int, everyone: Span, first: Value, last: Value | None) -> None:
    """Start a state from its `first` value, and end by giving its `last`."""
    listing.exchange(listing.opening, rows, everyone, ("tensor", first), 0)
    if last is not None:
        listing.exchange(listing.closing, rows, everyone, ("result", last), 0)


class BackwardPass:
    """Lists the backward pass for the gradients of the circuit's tensors that are `wanted`.

    The gradient of a sequence or a state at its n-th use has the key `("gradient", (value, n))`. The others are among
    the listing's `totals`.
    """

    def __init__(self, circuit: Circuit, lanes: int, wanted: Collection[Value]) -> None:
        self.listing = listing = Listing(circuit, lanes)
        self.wanted, self.gradients = wanted, []  # type: ignore[var-annotated]
        self._live = _live_wires(circuit, wanted)
        self._weights = WeightGradients(listing, wanted)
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
        for node in nodes:  # These come last in a step, when the cells have computed their outputs again.
            if isinstance(node, Product | Convolution):
                self._weights.add(node)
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
        listing.exchange(listing.step, rows, listing.span(wire), ("grad", sequence), -1)
        self._add_to(wire, rows) if wire in self._written else self._written.add(wire)

    def _give(self, part: list[Any], rows: int, span: Span, tensor: Value) -> None:
        if tensor in self.wanted:
            self.gradients.append((tensor, len(self.gradients)))
            self.listing.exchange(part, rows, span, ("gradient", self.gradients[-1]), -1)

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
                add(step, routed.routed_source_gradient, listing.routed(node, True, rows_of(node.source, True)))
            case Product():
                add(step, products.product, listing.product(node, True, self._is_adding_to(node.source)))
            case Convolution(wire, source, weight, is_by_channel=True):
                record = channels.Correlation(
                    target=listing.channel_layer(node, source, True),
                    source=listing.channel_layer(node, wire, True),
                    taps=listing.taps(node, is_inverted=True),
                    weight=listing.tensor(weight),
                    bias=NOTHING,
                    is_adding=self._is_adding_to(source),
                )
                add(step, channels.correlate, record)
            case Convolution():
                self._ready_to_add_to(node.source)
                add(step, convolution.convolution, listing.convolution(node, convolution.SOURCE_GRADIENT))
            case Cell():
                self._cell(node)
            case Filter():
                self._filter(node)
            case Noise():
                pass
            case Select():
                raise TypeError("a finished circuit has no Select")
            case _:
                assert_never(node)

    def _cell(self, cell: Cell) -> None:
        listing, rows, picked = self.listing, {}, []
        for at, tap in enumerate(cell.drives):
            if is_aligned(listing.circuit, cell, tap) and tap.wire not in self._written:
                rows["grad_drive", at] = listing.rows_of(tap.wire, True)
                self._written.add(tap.wire)
            else:
                picked.append((tap.wire, listing.pick(cell, at, is_gradient=True)))
                rows["grad_drive", at] = picked[-1][1].reader
        for at in listing.programs[cell].known_drives:
            self._weights.fetch(cell.drives[at].wire)
            rows["drive", at] = listing.rows_of(cell.drives[at].wire)
        listing.add_cell(cell, True, rows)
        for wire, record in picked:
            if wire in self._live:
                self._ready_to_add_to(wire)
                listing.add(listing.step, moves.add_back, record)
        for at, (first, last) in enumerate(zip(cell.state, cell.finals, strict=True)):
            self._carry(listing.state_rows(cell, at), everyone_in(cell), first, last)
        for at in listing.params_in_rows(cell):
            if at in cell.program.learned:
                self._carry(listing.rows((cell, "grad_param", at), cell.size), everyone_in(cell), cell.params[at], None)

    def _carry(self, rows: int, everyone: Span, first: Value, last: Value | None) -> None:
        """Start the gradient of a state from that of its `last` value, and end by giving it to the `first`."""
        listing = self.listing
        if last is None:
            listing.add(listing.opening, moves.restore, moves.Taping(rows, everyone, NOTHING))
        else:
            listing.exchange(listing.opening, rows, everyone, ("grad", last), 0)
        self._give(listing.closing, rows, everyone, first)

    def _filter(self, node: Filter) -> None:
        listing, wire, size = self.listing, node.output, size_of(node.output)
        readers = [each for each in listing.circuit.nodes for tap in taps_of(each) if tap.wire is node.source]
        if readers == [node] and node.source not in self._written:  # The source's gradient then needs no copy.
            state = listing.rows_of(node.source, True)
        else:
            state = listing.rows((node, "state"), size)
        sums = listing.sums(node.decay, size), listing.sums(node.offset, size)
        fields = listing.rows_of(wire, True), listing.span(node), state, listing.tensor(node.decay), *sums
        for part in (listing.step, listing.closing):
            record = filters.FilterGradient(*fields, *listing.slope_tapes(node), part is listing.closing)
            listing.add(part, filters.retreat, record)
        self._carry(state, everyone_in(wire), node.initial, node.final)
        if state == listing.rows_of(node.source, True):
            self._written.add(node.source)
        else:
            self._add_to(node.source, state)


def _is_live(node: Node, live: Collection[Value], wanted: Collection[Value]) -> bool:
    return any(tap.wire in live for tap in taps_of(node)) or any(value in wanted for value in tensors_of(node))


def _live_wires(circuit: Circuit, wanted: Collection[Value]) -> set[Value]:
    """Find the wires whose gradient matters, and those that their cell must compute again for a weight's gradient."""
    live = {node.source for node in circuit.nodes if isinstance(node, Product | Convolution) and node.weight in wanted}
    repeatable = repeatable_cells(circuit)
    for wire in reversed(repeatable):
        live |= {tap.wire for tap in repeatable[wire].drives if wire in live}
    live &= recomputed_wires(circuit)
    while more := {wire for node in circuit.nodes if _is_live(node, live, wanted) for wire in outputs_of(node)} - live:
        live |= more
    return live
