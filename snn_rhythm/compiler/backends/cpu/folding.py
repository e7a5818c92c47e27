"""Fills the lanes that a small batch leaves empty, by cutting each sample of a wide, elementwise circuit into *strips*.

A layer is seen as [outer, strips, run], so a strip takes `run` neighbouring neurons from each outer part, such as a few
rows of pixels from each channel. Strips can stand in for samples if all of them have the same rhythm and the
same wiring, and none reads another. A parameter with an entry per neuron then has a lane per strip, as a state has.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from snn_rhythm.compiler.backends.cpu.simd.vectors import BLOCK, REGISTER
from snn_rhythm.compiler.ir.circuit import Cell, Circuit, Input, Node, Tap, assemble, finals_of, size_of
from snn_rhythm.compiler.ir.masks import Index, Labels
from snn_rhythm.compiler.ir.values import Value

_FEWEST_NEURONS = 512
"""In a narrower circuit, the empty lanes cost less than the call itself."""
_LONG_RUN = 128
"""Many strips keep a tile in the cache, but the processor reads ahead only in runs of about this many floats."""


@dataclass(frozen=True, eq=False)
class FoldedCircuit(Circuit):
    """Its samples are the strips of another circuit's. The tensors that it reads and writes are laid out as before."""

    strips: int
    runs: dict[Value, int]
    unfolded: dict[Value, Value]
    """This is the other circuit's value for each wire and each state. For each of `params` it is [B, size]."""
    params: frozenset[Value]
    """These parameters have an entry per neuron. The kernel must be given them repeated for each sample."""


class _Link(NamedTuple):
    """Says that the strips of `reader` must read those of `source`."""

    reader: Value | Cell
    source: Value
    index: Index | None = None  # type: ignore[assignment]


_Runs = dict[Value | Cell, int]


def folded(circuit: Circuit) -> Circuit:
    """Return `circuit` as a `FoldedCircuit` if that is possible and pays, and otherwise as it is."""
    if circuit.batch >= BLOCK or not all(isinstance(node, Input | Cell) for node in circuit.nodes):
        return circuit
    cells = [node for node in circuit.nodes if isinstance(node, Cell)]
    params = {
        param: Value.like(param, shape=(circuit.batch, cell.size))
        for cell in cells
        for param in cell.params
        if math.prod(param.shape) > 1
    }
    links = [_Link(sequence, wire) for sequence, wire in circuit.sequences.items()]
    links += [link for cell in cells for link in _links(cell, params)]
    sizes = [_size(end) for link in links for end in link[:2]]
    # A tensor that serves both as a parameter and as an input or a state would be needed in two shapes.
    if max(sizes) < _FEWEST_NEURONS or any(link.source in params for link in links):
        return circuit
    labels = Labels()
    waves = {cell: labels(cell.timing.on) for cell in cells if cell.timing}
    best: tuple[int, _Runs] | None = None
    counts = [count for count in _divisors(math.gcd(*sizes)) if count % BLOCK == 0]
    for strips in [count for count in counts if count % REGISTER == 0] + counts[:1]:
        if best is not None and (strips <= best[0] or max(sizes) // strips < _LONG_RUN):
            break
        if (runs := _runs(links, waves, strips)) and (best is None or max(runs.values()) >= _LONG_RUN):
            best = strips, runs
    return circuit if best is None else _fold(circuit, params, *best)


def first_strip(size: int, strips: int, run: int) -> np.ndarray:
    """Return int32 [size / strips], the neurons of a layer's first strip. Each later strip lies `run` further on."""
    return np.arange(size, dtype=np.int32).reshape(-1, strips, run)[:, 0].flatten()


def _size(layer: Value | Cell) -> int:
    return layer.size if isinstance(layer, Cell) else size_of(layer)


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _links(cell: Cell, params: dict[Value, Value]) -> list[_Link]:
    own = *cell.outputs, *cell.state, *finals_of(cell), *(params[param] for param in cell.params if param in params)
    return [*(_Link(cell, *tap) for tap in cell.drives), *(_Link(cell, value) for value in own)]


def _runs(links: list[_Link], waves: dict[Cell, np.ndarray], strips: int) -> _Runs | None:
    """Find the longest run for each layer with which all its strips are alike, or None if there is none."""
    choices = {end: _divisors(_size(end) // strips) for link in links for end in link[:2]}
    for cell, labels in waves.items():
        choices[cell] = [run for run in choices[cell] if not np.diff(labels.reshape(-1, strips, run), axis=1).any()]
    while all(choices.values()):
        for link in links:
            run, given = choices[link.reader][-1], choices[link.source][-1]
            if (needed := _source_run(link, strips, run)) != given:
                # The end that offers the longer run has to give way.
                choices[link.source if needed is not None and needed < given else link.reader].pop()
                break
        else:
            return {layer: runs[-1] for layer, runs in choices.items()}
    return None


def _source_run(link: _Link, strips: int, run: int) -> int | None:
    """Return the source's run with which each of the reader's strips reads only its own, and all in the same way."""
    if link.index is None:
        return run
    sources = link.index.sources.reshape(-1, strips, run)
    found = int(sources[0, 1, 0] - sources[0, 0, 0])
    if found <= 0 or sources.min() < 0 or (np.diff(sources, axis=1) != found).any():
        return None
    return None if (sources[:, 0] // found % strips).any() else found


def _fold(circuit: Circuit, params: dict[Value, Value], strips: int, runs: _Runs) -> FoldedCircuit:
    batch = circuit.batch * strips
    new = {old: Value.like(old, shape=(batch, size_of(old) // strips)) for old in runs if isinstance(old, Value)}
    given = new | {param: new[repeated] for param, repeated in params.items()}

    def fold_tap(tap: Tap, kept: np.ndarray) -> Tap:
        if tap.index is None:
            return Tap(new[tap.wire])
        sources = first_strip(size_of(tap.wire), strips, runs[tap.wire])
        return Tap(new[tap.wire], Index(np.searchsorted(sources, tap.index.sources[kept]).astype(np.int32)))

    def fold_cell(cell: Cell) -> Cell:
        kept, timing = first_strip(cell.size, strips, runs[cell]), cell.timing
        if timing is not None:
            spread = kept if timing.on.spread is None else timing.on.spread[kept]
            timing = replace(timing, on=replace(timing.on, spread=spread, size=len(kept)))
        return replace(
            cell,
            size=len(kept),
            drives=tuple(fold_tap(tap, kept) for tap in cell.drives),
            outputs=tuple(new[value] for value in cell.outputs),
            params=tuple(given.get(value, value) for value in cell.params),
            state=tuple(new[value] for value in cell.state),
            finals=tuple(value and new[value] for value in cell.finals),
            timing=timing,
        )

    cells: list[Node] = [fold_cell(node) for node in circuit.nodes if isinstance(node, Cell)]
    sequences = {new[sequence]: new[wire] for sequence, wire in circuit.sequences.items()}
    made = assemble(cells, [*sequences.values()], batch)
    return FoldedCircuit(
        batch=batch,
        nodes=made.nodes,
        sequences=sequences,
        masks=made.masks,
        tensors=tuple(given.get(value, value) for value in circuit.tensors),
        results=tuple(new[value] for value in circuit.results),
        strips=strips,
        runs={value: runs[old] for old, value in new.items()},
        unfolded={value: old for old, value in new.items()},
        params=frozenset(given[param] for param in params),
    )
