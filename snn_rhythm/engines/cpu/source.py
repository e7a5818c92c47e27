"""Writes a chain out as two Numba kernels, forward and backward.

A kernel takes one tile of samples through every step of every link. All that passes between links stays in a few
scratch rows, and so in the cache; only the tape goes to memory. Names that end in `_i` belong to link i.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from textwrap import indent
from types import ModuleType
from typing import NamedTuple

from snn_rhythm.engines import kernel_cache
from snn_rhythm.engines.cpu import layout, products, simd
from snn_rhythm.engines.tracing.program import PASS_THROUGH, Program

_OPERATIONS = {
    **{op: op + "({})" for op in ("neg", "absolute", "exp", "log", "sqrt")},
    **{op: op + "({}, {})" for op in ("add", "sub", "mul", "div", "gt", "ge", "eq", "ne")},
    "where": "where({}, {}, {})",
}

# How far ahead of its use the backward pass asks for the tape.
_ROWS_AHEAD = 32

SHARED_ARGUMENTS = ("rows", "floats", "regions", "everyone", "zeros", "x")
LINK_ARGUMENTS = ("starts", "neuron", "emit_starts", "emit_neuron", "flags", "constants", "params", "state", "tape")
FORWARD_ARGUMENTS = ("keep", "weights", "biases", "feedback_weights", "last_state")
BACKWARD_ARGUMENTS = (
    *("keep", "weights", "feedback_weights", "grad_last_state", "grad_first_state"),
    *("grad_weights", "grad_feedback_weights", "sums"),
)
"""The backward kernel takes weights transposed. `sums` holds the gradients of the biases, then of the parameters."""

_TEMPLATE = """\
from snn_rhythm.engines.cpu.layout import gather, prefetch_row, prefetch_step, scatter
from snn_rhythm.engines.cpu.products import bias_gradient, product, weight_gradient
from snn_rhythm.engines.cpu.simd import accumulate, kernel, load, store, stream, {operations}


@kernel
def forward(worker, first_tile, end_tile, {forward_arguments}):
{setup}
    for tile in range(first_tile, end_tile):
{forward_start}
        for t in range(len(x)):
{forward_step}
{forward_end}


@kernel
def backward(worker, first_tile, end_tile, {backward_arguments}):
{setup}
    for tile in range(first_tile, end_tile):
{backward_start}
        for t in range(len(x) - 1, -1, -1):
{backward_step}
{backward_end}
"""


class LinkForm(NamedTuple):
    """What a link's source depends on."""

    program: Program
    direct: bool
    """It takes the chain's input as its drive, through no weights."""
    by_neuron: bool
    """It visits neurons that emit nothing, so its emitters' rows are found by their numbers."""
    dropout: bool

    @property
    def regions(self) -> list[str]:
        """The parts of the scratch, a row per neuron each. Going backward, the first three kinds hold gradients."""
        program = self.program
        counts = {"state": program.new_state, "drive": program.grad_drives, "feedback": program.grad_feedbacks}
        numbered = [f"{kind}{k}" for kind, nodes in counts.items() for k in range(len(nodes))]
        return [*numbered, *(f"later{k}" for k in range(len(program.grad_feedbacks))), "spike", "output", "grad_output"]


@functools.lru_cache(maxsize=256)
def kernels(forms: tuple[LinkForm, ...]) -> ModuleType:
    """A module with `forward` and `backward`."""
    links = [_LinkWriter(form, index) for index, form in enumerate(forms)]
    first, last = links[0], links[-1]
    inputs = "now_0" if first.form.direct else "everyone[: x.shape[2]]"
    source_rows, grad_rows = ("drive0_0", "drive0_0") if first.form.direct else ("output_x", "grad_output_x")
    regions = ["output_x", "grad_output_x", *(f"{name}_{link.i}" for link in links for name in link.form.regions)]
    read_input = f"gather(floats[worker, {source_rows}:], x[t], tile, {inputs}, False)"

    def arguments(ends: tuple[str, ...], own: tuple[str, ...]) -> str:
        per_link = [f"{name}_{link.i}" for link in links for name in (*LINK_ARGUMENTS, *own)]
        return ", ".join([*SHARED_ARGUMENTS, *ends, *per_link])

    def each(write: Callable[["_LinkWriter"], Iterable[str]], order: int = 1) -> list[str]:
        return [line for link in links[::order] for line in write(link)]

    source = _TEMPLATE.format(
        operations=", ".join(_OPERATIONS),
        forward_arguments=arguments(("y",), FORWARD_ARGUMENTS),
        backward_arguments=arguments(("grad_y", "grad_x"), BACKWARD_ARGUMENTS),
        setup=_block(1, [f"{name} = regions[{k}]" for k, name in enumerate(regions)], _SETUP, each(_LinkWriter.setup)),
        forward_start=_block(2, each(_LinkWriter.forward_start)),
        forward_step=_block(
            3,
            each(_LinkWriter.neurons_at_step),
            [f"prefetch_step({dense}, t + 1, tile, floats.shape[2])" for dense in ("x", "y")],
            [read_input],
            each(_LinkWriter.forward_step),
            [f"scatter(floats[worker, output_{last.i}:], y[t], tile, now_{last.i})"],
        ),
        forward_end=_block(2, each(_LinkWriter.forward_end)),
        backward_start=_block(2, each(_LinkWriter.backward_start)),
        backward_step=_block(
            3,
            each(_LinkWriter.neurons_at_step),
            [f"prefetch_step({dense}, t - 1, tile, floats.shape[2])" for dense in ("x", "grad_y")],
            [] if first.form.direct else [read_input],
            [f"gather(floats[worker, grad_output_{last.i}:], grad_y[t], tile, now_{last.i}, True)"],
            each(_LinkWriter.backward_step, order=-1),
            each(_LinkWriter.weight_gradients),
            ["if len(grad_x):", f"    scatter(floats[worker, {grad_rows}:], grad_x[t], tile, {inputs})"],
        ),
        backward_end=_block(2, each(_LinkWriter.backward_end)),
    )
    return kernel_cache.load(source, (simd, products, layout))


_SETUP = ["emitting_x = places_x = everyone[: x.shape[2]]", "adding = zeros[:0]"]


def _block(depth: int, *groups: Iterable[str]) -> str:
    return indent("\n".join(line for group in groups for line in group), "    " * depth)


def _product(receivers: str, senders: str, weight: str, bias: str) -> str:
    """Each side is a region, its neurons' places in it, and their numbers."""
    return f"product(rows, worker, {receivers}, {senders}, {weight}, {bias})"


class _LinkWriter:
    """Yields the lines that one link adds to each part of the kernels."""

    def __init__(self, form: LinkForm, index: int) -> None:
        self.form, self.program, self.i = form, form.program, index
        self.before = "x" if index == 0 else str(index - 1)
        self.variables, self.feedbacks = range(len(self.program.new_state)), range(len(self.program.grad_feedbacks))
        self.products = range(0 if form.direct else len(self.program.grad_drives))
        self.last_spikes = f"state{self.program.spike}_{index}, earlier_{index}, earlier_{index}"

    def setup(self) -> Iterator[str]:
        yield f"all_{self.i} = everyone[: params_{self.i}.shape[1]]"

    def neurons_at_step(self) -> Iterator[str]:
        i = self.i
        yield f"now_{i} = neuron_{i}[starts_{i}[t] : starts_{i}[t + 1]]"
        yield f"emitting_{i} = emit_neuron_{i}[emit_starts_{i}[t] : emit_starts_{i}[t + 1]]"
        yield f"places_{i} = " + (f"emitting_{i}" if self.form.by_neuron else "everyone")
        if self.feedbacks:
            yield f"earlier_{i} = emit_neuron_{i}[emit_starts_{i}[t - 1] : emit_starts_{i}[t]] if t > 0 else all_{i}"

    def forward_start(self) -> Iterator[str]:
        i = self.i
        for k in self.variables:
            yield f"gather(floats[worker, state{k}_{i}:], state_{i}[{k}], tile, all_{i}, False)"

    def forward_step(self) -> Iterator[str]:
        i, senders = self.i, f"output_{self.before}, places_{self.before}, emitting_{self.before}"
        for k in self.products:
            yield _product(self._currents("drive", k), senders, f"weights_{i}[{k}]", f"biases_{i}[{k}]")
        for k in self.feedbacks:
            yield _product(self._currents("feedback", k), self.last_spikes, f"feedback_weights_{i}[{k}]", "zeros")
        stores = [(f"store({self._row('state', k)}, {{}})", node) for k, node in enumerate(self.program.new_state)]
        stores.append((self._store_output(), self.program.output))
        stores += [
            (f"if len(tape_{i}): stream({self._tape_row(k)}, {{}})", node) for k, node in enumerate(self.program.taped)
        ]
        yield from self._visits(
            f"range(len(now_{i}))", self.program.statements(stores, self._loads(), _OPERATIONS, f"v{i}_")
        )

    def forward_end(self) -> Iterator[str]:
        yield from self._scatter_state("last_state")

    def backward_start(self) -> Iterator[str]:
        i = self.i
        for k in self.variables:
            yield f"if len(grad_last_state_{i}):"
            yield f"    gather(floats[worker, state{k}_{i}:], grad_last_state_{i}[{k}], tile, all_{i}, True)"
            yield "else:"
            yield f"    for n in all_{i}: store({self._row('state', k)}, 0)"

    def backward_step(self) -> Iterator[str]:
        i, program = self.i, self.program
        for k in self.feedbacks:  # Keep the next step's gradients, which meet this step's spikes below.
            yield f"feedback{k}_{i}, later{k}_{i} = later{k}_{i}, feedback{k}_{i}"
        targets = [
            *(f"store({self._row('drive', k)}, {{}})" for k in range(len(program.grad_drives))),
            *(f"store({self._row('feedback', k)}, {{}})" for k in self.feedbacks),
            *(f"store({self._row('state', k)}, {{}})" for k in self.variables),
            *(
                f"accumulate(sums_{i}, worker, {len(self.products) + k} * len(all_{i}) + n, {{}})"
                for k in range(len(program.learned))
            ),
        ]
        stores = list(zip(targets, program.gradients, strict=True))
        if program is not PASS_THROUGH:
            stores.append((self._store_output(), program.output))
        if program.spike is not None:
            stores.append((f"store(rows, worker, spike_{i} + place, {{}})", program.new_state[program.spike]))
        loads = self._loads() | {
            "tape": lambda k: f"load({self._tape_row(k)})",
            "grad_state": lambda k: f"load({self._row('state', k)})",
            "grad_output": lambda _: self._dropped(f"load(rows, worker, grad_output_{i} + place)"),
        }
        taped = len(program.taped)
        body = [f"prefetch_row(tape_{i}, tile, pair * {taped} + {k - _ROWS_AHEAD})" for k in range(taped)]
        body += program.statements(stores, loads, _OPERATIONS, f"v{i}_")
        yield from self._visits(f"range(len(now_{i}) - 1, -1, -1)", body)

        senders = f"grad_output_{self.before}, places_{self.before}, emitting_{self.before}"
        for k in self.products:
            condition, bias = "if len(grad_x): " * (i == 0), "adding" if k else "zeros"
            yield condition + _product(senders, self._currents("drive", k), f"weights_{i}[{k}]", bias)
        for k in self.feedbacks:
            yield _product(self.last_spikes, self._currents("feedback", k), f"feedback_weights_{i}[{k}]", "adding")

    def weight_gradients(self) -> Iterator[str]:
        i, senders = self.i, f"output_{self.before}, places_{self.before}, emitting_{self.before}"
        for k in self.products:
            yield f"weight_gradient(rows, worker, drive{k}_{i}, now_{i}, {senders}, grad_weights_{i}[worker, {k}])"
            yield f"bias_gradient(rows, worker, drive{k}_{i}, now_{i}, sums_{i}, {k} * len(all_{i}))"
        for k in self.feedbacks:
            receivers = f"later{k}_{i}, neuron_{i}[starts_{i}[t + 1] : starts_{i}[min(t + 2, len(x))]]"
            spikes = f"spike_{i}, places_{i}, emitting_{i}"
            yield f"weight_gradient(rows, worker, {receivers}, {spikes}, grad_feedback_weights_{i}[worker, {k}])"

    def backward_end(self) -> Iterator[str]:
        i = self.i
        if self.feedbacks:  # The first step heard the spikes of the starting state.
            yield f"gather(floats[worker, spike_{i}:], state_{i}[{self.program.spike}], tile, all_{i}, False)"
        for k in self.feedbacks:
            receivers, spikes = f"feedback{k}_{i}, neuron_{i}[: starts_{i}[1]]", f"spike_{i}, everyone, all_{i}"
            yield f"weight_gradient(rows, worker, {receivers}, {spikes}, grad_feedback_weights_{i}[worker, {k}])"
        yield from self._scatter_state("grad_first_state")

    def _scatter_state(self, array: str) -> Iterator[str]:
        i = self.i
        for k in self.variables:
            yield f"if len({array}_{i}): scatter(floats[worker, state{k}_{i}:], {array}_{i}[{k}], tile, all_{i})"

    def _visits(self, places: str, body: list[str]) -> Iterator[str]:
        yield f"for place in {places}:"
        yield f"    n, pair = now_{self.i}[place], starts_{self.i}[t] + place"
        yield _block(1, body)

    def _loads(self) -> dict[str, Callable[[int], str]]:
        return {
            "literal": str,
            "constant": f"constants_{self.i}[{{}}]".format,
            "param": f"params_{self.i}[{{}}, n]".format,
            "flag": f"(flags_{self.i}[pair] >> {{}}) & 1".format,
            **{kind: functools.partial(self._load, kind) for kind in ("drive", "feedback", "state")},
        }

    def _currents(self, kind: str, k: int) -> str:
        return f"{kind}{k}_{self.i}, everyone, now_{self.i}"

    def _load(self, kind: str, k: int) -> str:
        return f"load({self._row(kind, k)})"

    def _row(self, kind: str, k: int) -> str:
        return f"rows, worker, {kind}{k}_{self.i} + {'n' if kind == 'state' else 'place'}"

    def _tape_row(self, k: int) -> str:
        return f"tape_{self.i}, tile, pair * {len(self.program.taped)} + {k}"

    def _store_output(self) -> str:
        return f"store(rows, worker, output_{self.i} + place, {self._dropped('{}')})"

    def _dropped(self, value: str) -> str:
        return f"mul({value}, load(keep_{self.i}, tile, pair))" if self.form.dropout else value
