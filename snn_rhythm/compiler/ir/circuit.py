"""A *circuit* is what one kernel computes at each step: a graph of cells, products and convolutions.

They are joined by *wires*. A wire is a `Value` that holds [B, size] at each step. Only the part of it that its mask
names is ever computed, which is the part that may be other than zero and that something reads.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple, assert_never

import numpy as np

from snn_rhythm.compiler.ir import masks
from snn_rhythm.compiler.ir.masks import Everyone, Index, Mask
from snn_rhythm.compiler.ir.program import IDENTITY, Program, summing
from snn_rhythm.compiler.ir.schedule import Timing
from snn_rhythm.compiler.ir.values import Value


def size_of(wire: Value) -> int:
    return math.prod(wire.shape[1:])


class Tap(NamedTuple):
    """Reads a wire, with its neurons rearranged by `index`."""

    wire: Value
    index: Index | None = None  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Input:
    """Brings in a sequence from outside. A value that is no sequence is the same at every step."""

    output: Value


@dataclass(frozen=True, eq=False)
class Noise:
    """Gives dropout's factor, which is 0 with this `probability`, and otherwise what keeps the mean at 1."""

    output: Value
    probability: float


@dataclass(frozen=True, eq=False)
class Select:
    """Gives a tap the name of a wire. None is left in a finished circuit."""

    output: Value
    source: Value
    index: Index | None


@dataclass(frozen=True, eq=False)
class Delay:
    """Gives `source` as it was at the step before, and `initial` at the first step."""

    output: Value
    source: Value
    initial: Value


@dataclass(frozen=True, eq=False)
class Product:
    """Applies a linear map. With a `route`, which names each synapse's branch, there is an output per branch."""

    outputs: tuple[Value, ...]
    source: Value
    weight: Value
    bias: Value | None = None
    route: Value | None = None


@dataclass(frozen=True, eq=False)
class Convolution:
    output: Value
    source: Value
    weight: Value
    bias: Value | None
    groups: int
    taps: np.ndarray
    """This is int32 [output positions, kernel size]: the source's position under each tap, or -1 in the padding."""
    is_by_channel: bool = False
    """On both sides, all positions of a channel are computed at the same steps. `assemble` finds this out."""


@dataclass(frozen=True, eq=False)
class Filter:
    """Follows `state = decay * state + offset + source` at every step, and gives the state only where it is read."""

    output: Value
    source: Value
    decay: Value
    offset: Value
    """These two have an entry per neuron."""
    initial: Value
    final: Value | None
    """This is the last state, if it is wanted."""


class Feedback(NamedTuple):
    """Makes a drive a linear map of the cell's own last spikes. It serves back ends that have no delays."""

    drive: int
    variable: int
    output: int
    """These two are the spikes' places in the cell's state and among its outputs."""
    weight: Value
    bias: Value | None


@dataclass(frozen=True, eq=False)
class Cell:
    """Does elementwise arithmetic on its inputs, which are its *drives*, with or without state.

    Neurons are cells, and so are sums, pooling windows and reductions over time.
    """

    program: Program
    size: int
    drives: tuple[Tap, ...]
    outputs: tuple[Value, ...]
    params: tuple[Value, ...] = ()
    """Each has one entry, or `size`."""
    state: tuple[Value, ...] = ()
    finals: tuple[Value | None, ...] = ()
    """These are the last values of the state, where they are wanted."""
    timing: Timing | None = None
    is_silent: tuple[bool, ...] = ()
    """With a `timing`, this tells for each output whether it is zero while the neuron is off."""
    is_deaf: bool = False
    """With a `timing`, this tells whether drives that arrive while a neuron is off have no effect."""
    feedback: tuple[Feedback, ...] = ()


Node = Input | Noise | Select | Delay | Product | Convolution | Filter | Cell


def outputs_of(node: Node) -> tuple[Value, ...]:
    match node:
        case Product() | Cell():
            return node.outputs
        case Input() | Noise() | Select() | Delay() | Convolution() | Filter():
            return (node.output,)
        case _:
            assert_never(node)


def taps_of(node: Node) -> tuple[Tap, ...]:
    """List the wires that `node` reads."""
    match node:
        case Input() | Noise():
            return ()
        case Select():
            return (Tap(node.source, node.index),)
        case Delay() | Product() | Convolution() | Filter():
            return (Tap(node.source),)
        case Cell():
            fed_back = {each.drive for each in node.feedback}
            return tuple(tap for drive, tap in enumerate(node.drives) if drive not in fed_back)
        case _:
            assert_never(node)


def tensors_of(node: Node) -> list[Value]:
    """List what `node` reads from outside the circuit."""
    match node:
        case Input():
            return [node.output]
        case Delay():
            return [node.initial]
        case Product():
            return [value for value in (node.weight, node.bias, node.route) if value is not None]
        case Convolution():
            return [value for value in (node.weight, node.bias) if value is not None]
        case Filter():
            return [node.decay, node.offset, node.initial]
        case Cell():
            weights = [value for each in node.feedback for value in (each.weight, each.bias) if value is not None]
            return [*node.params, *node.program.settings, *node.state, *weights]
        case Noise() | Select():
            return []
        case _:
            assert_never(node)


def finals_of(node: Node) -> list[Value]:
    """List the last states of `node` that are wanted."""
    finals = node.finals if isinstance(node, Cell) else [node.final] if isinstance(node, Filter) else []
    return [final for final in finals if final is not None]


def sum_of(wires: list[Value], output: Value) -> Cell:
    return Cell(summing(len(wires)), size_of(output), tuple(map(Tap, wires)), (output,))


def copy_of(tap: Tap, output: Value) -> Cell:
    return Cell(IDENTITY, size_of(output), (tap,), (output,))


@dataclass(frozen=True, eq=False)
class Circuit:
    batch: int
    nodes: tuple[Node, ...]
    """They are in the order of one step."""
    sequences: dict[Value, Value]
    """This maps each sequence that leaves the circuit to its wire."""
    masks: dict[Value | Node, Mask]
    """Each node and each wire has a mask. A delay has its source's, a step late."""
    tensors: tuple[Value, ...]
    """The circuit reads these from outside."""
    results: tuple[Value, ...]
    """These are the sequences, and then the last states."""

    @property
    def timings(self) -> list[Timing]:
        return [node.timing for node in self.nodes if isinstance(node, Cell) and node.timing]


def assemble(nodes: list[Node], sequences: list[Value], batch: int) -> Circuit:
    """Make a circuit from `nodes`, which are in the order of one step. Wires that none of them gives are inputs."""
    nodes, wires = _wired(nodes, sequences)
    nodes = _used(nodes, list(wires.values()))
    finals = [final for node in nodes for final in finals_of(node)]
    tensors = tuple(dict.fromkeys(value for node in nodes for value in tensors_of(node)))
    found = _masks(nodes, list(wires.values()))
    for at, node in enumerate(nodes):
        if isinstance(node, Convolution) and _is_by_channel(node, found):
            nodes[at] = replace(node, is_by_channel=True)
            found[nodes[at]] = found.pop(node)
    return Circuit(batch, tuple(nodes), wires, found, tensors, (*wires, *finals))


def _is_by_channel(node: Convolution, found: dict[Value | Node, Mask]) -> bool:
    sides = (node.output, node.weight.shape[0]), (node.source, node.weight.shape[1] * node.groups)
    return all(masks.by_channel(found[wire], channels) is found[wire] for wire, channels in sides)


def _wired(nodes: list[Node], sequences: list[Value]) -> tuple[list[Node], dict[Value, Value]]:
    """Remove the selections. Cells then tap wires, and whatever else reads a rearranged wire reads a copy."""
    selections = {node.output: node for node in nodes if isinstance(node, Select)}
    given = {wire for node in nodes for wire in outputs_of(node)}
    inputs: dict[Value, Input] = {}
    copies: dict[Value, Cell] = {}
    wired: list[Node] = []

    def resolved(tap: Tap) -> Tap:
        wire, index = tap
        while wire in selections:
            inner = selections[wire].index
            if inner is not None and index is not None:
                inner = Index(np.where(index.sources < 0, -1, inner.sources[index.sources]).astype(np.int32))
            wire, index = selections[wire].source, inner or index
        if wire not in given:
            inputs.setdefault(wire, Input(wire))
        return Tap(wire, index)

    def whole(wire: Value) -> Value:
        tap = resolved(Tap(wire))
        if tap.index is None and tap.wire.is_sequence and not isinstance(delays.get(tap.wire), Delay):
            return tap.wire
        if wire not in copies:
            wired.append(copies.setdefault(wire, copy_of(tap, Value.like(wire, is_sequence=True))))
        return copies[wire].outputs[0]

    delays = {node.output: node for node in nodes if isinstance(node, Delay)}
    for node in nodes:
        match node:
            case Cell():
                drives = tuple(resolved(tap) if tap in taps_of(node) else tap for tap in node.drives)
                wired.append(replace(node, drives=drives))
            case Product() | Convolution():
                wired.append(replace(node, source=node.source if node.source in delays else whole(node.source)))
            case Filter():
                wired.append(replace(node, source=whole(node.source)))
            case Input() | Noise():
                wired.append(node)
            case Select() | Delay():  # The first kind is resolved away, and the second is wired below.
                pass
            case _:
                assert_never(node)
    late = [replace(delay, source=whole(delay.source)) for delay in delays.values()]
    wires = {sequence: whole(sequence) for sequence in sequences}
    return [*inputs.values(), *late, *wired], wires


def _used(nodes: list[Node], outputs: list[Value]) -> list[Node]:
    producers = {wire: node for node in nodes for wire in outputs_of(node)}
    pending = [*map(producers.get, outputs), *filter(finals_of, nodes)]
    used = set()
    while pending:
        if (node := pending.pop()) not in used:
            used.add(node)
            pending += [producers[tap.wire] for tap in taps_of(node)]  # type: ignore[arg-type]
    return [node for node in nodes if node in used]


def _masks(nodes: list[Node], outputs: list[Value]) -> dict[Value | Node, Mask]:
    support = _supports(nodes)
    readers: dict[Value, list[Mask]] = defaultdict(list)
    for wire in (*outputs, *(tap.wire for node in nodes if not isinstance(node, Cell) for tap in taps_of(node))):
        readers[wire].append(Everyone(size_of(wire)))
    found: dict[Value | Node, Mask] = {}
    for node in reversed(nodes):
        wanted = [mask for wire in outputs_of(node) for mask in readers[wire]]
        match node:
            case Cell():
                mask = _visits(node, support, wanted)
                heard = node.timing.on if node.timing and node.is_deaf else mask
                for tap in taps_of(node):
                    readers[tap.wire].append(masks.scattered(heard, tap.index, size_of(tap.wire)))
            case Input() if not node.output.is_sequence:
                mask = Everyone(size_of(node.output))
            case Filter():
                mask = masks.either(wanted or [Everyone(size_of(node.output))])
            case Convolution():
                mask = masks.either(wanted)
                mask = masks.by_channel(mask, node.weight.shape[0]) or mask
            case Input() | Noise() | Select() | Delay() | Product():
                mask = masks.either(wanted)
            case _:
                assert_never(node)
        found |= dict.fromkeys([node, *outputs_of(node)], mask)
    for node in nodes:
        if isinstance(node, Delay):
            found[node] = found[node.output] = found[node.source]
    return found


def _supports(nodes: list[Node]) -> dict[Value | Node, Mask]:
    """Find where each wire may be other than zero, and where each cell may have an effect."""
    support: dict[Value | Node, Mask] = {}
    for node in nodes:
        if not isinstance(node, Cell):
            support |= {wire: Everyone(size_of(wire)) for wire in outputs_of(node)}
            continue
        support[node] = Everyone(node.size)
        drives = [masks.gathered(support[tap.wire], tap.index) for tap in taps_of(node)]
        if node.timing is None and not node.feedback:
            alone = [mask for at, mask in enumerate(drives) if node.program.rests_without({at})]
            if alone or node.program.rests_without(set(range(len(drives)))):
                support[node] = next((mask for mask in alone if not isinstance(mask, Everyone)), masks.either(drives))
        for at, wire in enumerate(node.outputs):
            support[wire] = node.timing.on if node.timing and node.is_silent[at] else support[node]
    return support


def _visits(cell: Cell, support: dict[Value | Node, Mask], wanted: list[Mask]) -> Mask:
    if cell.timing is not None:
        return cell.timing.on if cell.timing.skips_off_steps else Everyone(cell.size)
    return support[cell] if cell.state else masks.both(support[cell], masks.either(wanted))
