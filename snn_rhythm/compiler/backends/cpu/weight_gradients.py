"""Lists the operations that add up the gradients of weights and biases, and picks the quickest for each."""

from collections.abc import Collection
from typing import Any

from snn_rhythm.compiler.backends.cpu import channels, convolution, moves, outer, products, routed
from snn_rhythm.compiler.backends.cpu.listing import FAR_MORE, Listing
from snn_rhythm.compiler.backends.cpu.recomputation import repeatable_cells, saved_wires
from snn_rhythm.compiler.backends.cpu.records import NOTHING
from snn_rhythm.compiler.backends.cpu.simd.vectors import REGISTER
from snn_rhythm.compiler.ir.circuit import Cell, Convolution, Input, Noise, Product, Tap, outputs_of, size_of
from snn_rhythm.compiler.ir.values import Value

_PACKED_PER_LANE = 0.6
"""Outer products are the quicker if the packed side has more neurons on than this many per sample of a tile."""
_NO_LOOKAHEAD = moves.Lookahead(NOTHING, 0)


class WeightGradients:
    """Adds them to the step of a backward `listing`, for the tensors that are `wanted`."""

    def __init__(self, listing: Listing, wanted: Collection[Value]) -> None:
        self.listing, self.wanted = listing, wanted
        self._producers = {wire: node for node in listing.circuit.nodes for wire in outputs_of(node)}
        self._fetched: set[Value] = set()
        self._packed: dict[tuple[Value, bool], outer.Packed] = {}

    def fetch(self, wire: Value) -> None:
        """Bring back the rows that a wire had at this step of the forward pass."""
        listing, circuit = self.listing, self.listing.circuit
        if wire in self._fetched:
            return
        self._fetched.add(wire)
        if isinstance(node := self._producers[wire], Noise):
            self._add(moves.draw, listing.drawing(node))
        elif isinstance(node, Input):
            listing.read(wire, direction=-1)
        elif cell := repeatable_cells(circuit).get(wire):
            for tap in cell.drives:
                self.fetch(tap.wire)
            drives = {("drive", at): listing.rows_of(tap.wire) for at, tap in enumerate(cell.drives)}
            listing.add_cell(cell, False, drives, is_taped=False)
        elif wire in saved_wires(circuit):
            self._add(moves.restore, listing.taping(wire))

    def add(self, node: Product | Convolution) -> None:
        listing, receivers = self.listing, self.listing.span(node)
        if node.bias is not None and node.bias in self.wanted:
            run = len(node.taps) if isinstance(node, Convolution) and node.is_by_channel else 1
            grad, sums = listing.rows_of(outputs_of(node)[0], True), listing.sums(node.bias, receivers.size // run)
            self._add(products.bias_gradient, products.BiasGradient(grad, receivers, sums, run))
        if node.weight in self.wanted:
            self._convolution(node) if isinstance(node, Convolution) else self._product(node)

    def _add(self, function: Any, record: Any) -> None:
        self.listing.add(self.listing.step, function, record)

    def _convolution(self, node: Convolution) -> None:
        listing, weight = self.listing, node.weight
        self.fetch(node.source)
        if node.is_by_channel:
            layers = listing.channel_layer(node, node.output, True), listing.channel_layer(node, node.source, False)
            columns = listing.floats_for((node, "columns"), size_of(weight) * node.groups)
            record = channels.KernelGradient(*layers, listing.taps(node), columns, listing.total(weight))
            self._add(channels.kernel_gradient, record)
        else:
            sums = listing.sums(weight, weight.shape[0] * size_of(weight))
            self._add(convolution.convolution, listing.convolution(node, convolution.WEIGHT_GRADIENT, sums))

    def _product(self, node: Product) -> None:
        listing, source, wire = self.listing, node.source, node.outputs[0]
        if node.route is not None:
            self.fetch(source)
            record = listing.routed(node, True, listing.rows_of(source), listing.total(node.weight))
            self._add(routed.routed_weight_gradient, record)
        elif self._is_wide(wire) and listing.share(wire) > FAR_MORE * listing.share(source):
            self._outer_products(node, is_transposed=True)
        elif self._is_wide(source):
            self._outer_products(node, is_transposed=False)
        else:
            self.fetch(source)
            sides = listing.rows_of(wire, True), listing.span(wire), listing.rows_of(source), listing.span(source)
            total = listing.total(node.weight)
            self._add(products.weight_gradient, products.WeightGradient(*sides, total, self._lookahead(wire)))

    def _is_wide(self, wire: Value) -> bool:
        return self.listing.share(wire) * size_of(wire) > _PACKED_PER_LANE * self.listing.lanes

    def _outer_products(self, node: Product, is_transposed: bool) -> None:
        """The senders get the lanes or, if it `is_transposed`, the receivers do."""
        listing, source, wire = self.listing, node.source, node.outputs[0]
        across, down = (wire, source) if is_transposed else (source, wire)
        if is_transposed:
            self.fetch(source)
        row = -(-size_of(across) // REGISTER) | 1  # An odd length spreads the rows over the cache's sets.
        record = outer.OuterProducts(
            packed=self._pack(across, is_gradient=is_transposed),
            factors=listing.rows_of(down, is_gradient=not is_transposed),
            span=listing.span(down),
            total=listing.total(node.weight, size_of(down), row=row * REGISTER, is_transposed=is_transposed),
            row=row,
            lookahead=_NO_LOOKAHEAD if is_transposed else self._lookahead(wire),
        )
        self._add(outer.outer_products, record)

    def _pack(self, wire: Value, is_gradient: bool) -> outer.Packed:
        listing, key, groups = self.listing, (wire, is_gradient), -(-size_of(wire) // REGISTER)
        if key in self._packed:
            return self._packed[key]
        packed = self._packed[key] = outer.Packed(
            span=listing.span(wire),
            values=listing.floats_for((key, "values"), groups * listing.lanes * REGISTER),
            first_pieces=listing.floats_for((key, "first pieces"), groups + 1),
            targets=listing.floats_for((key, "targets"), 2 * groups),
            lanes=listing.floats_for((key, "lanes"), (2 * groups + 1) * REGISTER),
        )
        if isinstance(self._producers[wire], Input):
            exchange = listing.dense(0, listing.span(wire), ("tensor", wire), -1)
            self._add(outer.pack_input, outer.InputPacking(packed, exchange))
            return packed
        if not is_gradient:
            self.fetch(wire)
        self._add(outer.pack_rows, outer.RowPacking(packed, listing.rows_of(wire, is_gradient)))
        return packed

    def _lookahead(self, wire: Value) -> moves.Lookahead:
        listing = self.listing
        for cell, taped in listing.tapes.items():
            if isinstance(cell, Cell) and Tap(wire) in cell.drives[:1] and taped.mask == listing.circuit.masks[wire]:
                return moves.Lookahead(listing.place("tape", cell), taped.width)
        return _NO_LOOKAHEAD
