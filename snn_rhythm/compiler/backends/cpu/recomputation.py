"""Decides which wires the backward pass computes again, and which the forward pass must save."""

from dataclasses import replace

from snn_rhythm.compiler.ir.circuit import Cell, Circuit, Convolution, Delay, Input, Noise, Product, Tap
from snn_rhythm.compiler.ir.program import Program
from snn_rhythm.compiler.ir.values import Value


def with_known_noise(circuit: Circuit) -> dict[Cell, Program]:
    """Give each cell its program, in which the backward pass takes dropout's factors from a second draw."""
    noise = {node.output for node in circuit.nodes if isinstance(node, Noise)}
    programs = {}
    for cell in (node for node in circuit.nodes if isinstance(node, Cell)):
        known = tuple(at for at, tap in enumerate(cell.drives) if tap.wire in noise and is_aligned(circuit, cell, tap))
        programs[cell] = replace(cell.program, known_drives=known) if known else cell.program
    return programs


def is_aligned(circuit: Circuit, cell: Cell, tap: Tap) -> bool:
    """Tell whether the cell can use the wire's own rows."""
    is_late = any(isinstance(node, Delay) and node.output is tap.wire for node in circuit.nodes)
    return tap.index is None and not is_late and circuit.masks[tap.wire] == circuit.masks[cell]


def repeatable_cells(circuit: Circuit) -> dict[Value, Cell]:
    """Find the wires that the backward pass can compute again by running a cell forward, as after dropout."""
    at_hand = recomputed_wires(circuit) | {node.output for node in circuit.nodes if isinstance(node, Noise)}
    found: dict[Value, Cell] = {}
    for cell in (node for node in circuit.nodes if isinstance(node, Cell) and not node.state and not node.timing):
        if all(is_aligned(circuit, cell, tap) and (tap.wire in at_hand or tap.wire in found) for tap in cell.drives):
            found |= dict.fromkeys(cell.outputs, cell)
    return found


def recomputed_wires(circuit: Circuit) -> set[Value]:
    """Find the wires that a cell's backward pass computes again from its tape."""
    return {node.outputs[at] for node in circuit.nodes if isinstance(node, Cell) for at in node.program.recomputed}


def saved_wires(circuit: Circuit) -> list[Value]:
    """List the wires that weights read, and that the backward pass can neither read again nor compute again."""
    at_hand = {node.output for node in circuit.nodes if isinstance(node, Input)}
    at_hand |= recomputed_wires(circuit) | repeatable_cells(circuit).keys()
    read = [
        node.source for node in circuit.nodes if isinstance(node, Product | Convolution) and node.weight.requires_grad
    ]
    return [wire for wire in dict.fromkeys(read) if wire not in at_hand]
