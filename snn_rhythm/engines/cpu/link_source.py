"""The lines that one link adds to each part of a chain's kernels. Names that end in `_i` belong to link i.

A side of a product is written as a region of the scratch, its neurons' places in that region, and their numbers.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from snn_rhythm.engines.cpu.simd import REGISTER
from snn_rhythm.engines.tracing.program import PASS_THROUGH, Program

OPERATIONS = {
    **{op: op + "({})" for op in ("neg", "absolute", "exp", "log", "sqrt")},
    **{op: op + "({}, {})" for op in ("add", "sub", "mul", "div", "gt", "ge", "eq", "ne")},
    "where": "where({}, {}, {})",
}

# How far ahead of its use the backward pass asks for the tape.
_ROWS_AHEAD = 32


class LinkForm(NamedTuple):
    """What a link's source depends on."""

    program: Program
    matrices: int
    """How many weight matrices lead into it. With none, it takes the chain's input as its drive."""
    by_neuron: bool
    """It visits neurons that emit nothing, so its emitters' rows are found by their numbers."""
    dropout: bool
    routed_drives: bool
    routed_feedbacks: bool

    @property
    def regions(self) -> list[str]:
        """The parts of the scratch, a row per neuron each. Going backward, the numbered ones hold gradients."""
        program = self.program
        kinds = {"state": program.new_state, "drive": program.grad_drives}
        kinds |= dict.fromkeys(["feedback", "later"], program.grad_feedbacks)
        numbered = [f"{kind}{k}" for kind, nodes in kinds.items() for k in range(len(nodes))]
        return [*numbered, "spike", "output", "grad_output"]


class _Synapses(NamedTuple):
    """The products that give link `i` its currents of one `kind`, "drive" or "feedback"."""

    i: int
    kind: str
    currents: int
    routed: bool

    @property
    def weights(self) -> str:
        return f"{self.kind}_weights_{self.i}"

    @property
    def routing(self) -> tuple[str, str]:
        return f"{self.kind}_route_{self.i}", f"len(all_{self.i}) + 1"

    def forward(self, senders: str) -> Iterator[str]:
        i, kind, (route, spacing) = self.i, self.kind, self.routing
        if self.routed:
            yield _call(
                "routed_product", f"{kind}0_{i}, now_{i}", senders, f"{self.weights}[0]", route, self.currents, spacing
            )
            return
        for k in range(self.currents):
            bias = f"biases_{i}[{k}]" if kind == "drive" else "zeros"
            yield _call("product", f"{kind}{k}_{i}, everyone, now_{i}", senders, f"{self.weights}[{k}]", bias)

    def reply(self, senders: str, adding: bool) -> Iterator[str]:
        """Send the currents' gradients back to `senders`."""
        i, kind, (route, spacing) = self.i, self.kind, self.routing
        if self.routed:
            yield _call("routed_reply", f"{kind}0_{i}, now_{i}", senders, f"{self.weights}[0]", route, adding, spacing)
            return
        for k in range(self.currents):
            bias = "adding" if k or adding else "zeros"
            yield _call("product", senders, f"{kind}{k}_{i}, everyone, now_{i}", f"{self.weights}[{k}]", bias)

    def weight_gradient(self, region: str, receivers: str, senders: str) -> Iterator[str]:
        name, routing = ("routed_weight_gradient", self.routing) if self.routed else ("weight_gradient", ())
        for k in range(1 if self.routed else self.currents):
            yield _call(
                name, f"{region}{k}_{self.i}", receivers, senders, f"grad_{self.weights}[worker, {k}]", *routing
            )


def _call(kernel: str, *arguments: object) -> str:
    return f"{kernel}(rows, worker, {', '.join(map(str, arguments))})"


class LinkWriter:
    def __init__(self, form: LinkForm, i: int) -> None:
        self.form, self.program, self.i = form, form.program, i
        self.variables = range(len(self.program.new_state))
        self.drives = _Synapses(i, "drive", len(self.program.grad_drives) if form.matrices else 0, form.routed_drives)
        self.feedbacks = _Synapses(i, "feedback", len(self.program.grad_feedbacks), form.routed_feedbacks)
        before = i - 1 if i else "x"
        self.senders = f"output_{before}, places_{before}, emitting_{before}"
        self.last_spikes = f"state{self.program.spike}_{i}, earlier_{i}, earlier_{i}"

    def setup(self) -> Iterator[str]:
        i = self.i
        yield f"all_{i} = everyone[: params_{i}.shape[1]]"
        yield f"tape_{i}, keep_{i} = as_vectors(tape_floats_{i}, LANES), as_vectors(keep_floats_{i}, LANES)"

    def backward_setup(self) -> Iterator[str]:
        yield f"sums_{self.i} = as_vectors(sum_floats_{self.i}, {REGISTER})"

    def neurons_at_step(self) -> Iterator[str]:
        i = self.i
        yield f"now_{i} = neuron_{i}[starts_{i}[t] : starts_{i}[t + 1]]"
        yield f"emitting_{i} = emit_neuron_{i}[emit_starts_{i}[t] : emit_starts_{i}[t + 1]]"
        yield f"places_{i} = " + (f"emitting_{i}" if self.form.by_neuron else "everyone")
        if self.feedbacks.currents:
            yield f"earlier_{i} = emit_neuron_{i}[emit_starts_{i}[t - 1] : emit_starts_{i}[t]] if t > 0 else all_{i}"

    def forward_start(self) -> Iterator[str]:
        i = self.i
        for k in self.variables:
            yield f"gather(floats[worker, state{k}_{i}:], state_{i}[{k}], tile, all_{i}, False)"

    def forward_step(self) -> Iterator[str]:
        i, program = self.i, self.program
        yield from self.drives.forward(self.senders)
        yield from self.feedbacks.forward(self.last_spikes)
        stores = [
            *((f"store({self._row('state', k)}, {{}})", node) for k, node in enumerate(program.new_state)),
            (self._store_output(), program.output),
            *((f"if len(tape_{i}): stream({self._tape_row(k)}, {{}})", node) for k, node in enumerate(program.taped)),
        ]
        yield from self._visits(f"len(now_{i})", program.statements(stores, self._loads(), OPERATIONS, f"v{i}_"))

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
        i = self.i
        for k in range(self.feedbacks.currents):  # Keep the next step's gradients, to meet this step's spikes.
            yield f"feedback{k}_{i}, later{k}_{i} = later{k}_{i}, feedback{k}_{i}"
        yield from self._visits(f"len(now_{i}) - 1, -1, -1", self._backward_visit())
        for line in self.drives.reply(f"grad_{self.senders}", adding=False):
            yield line if i else f"if len(grad_x): {line}"
        yield from self.feedbacks.reply(self.last_spikes, adding=True)

    def weight_gradients(self) -> Iterator[str]:
        i = self.i
        yield from self.drives.weight_gradient("drive", f"now_{i}", self.senders)
        for k in range(self.form.matrices):
            yield _call("bias_gradient", f"drive{k}_{i}, now_{i}, sums_{i}, {k} * len(all_{i})")
        later = f"neuron_{i}[starts_{i}[t + 1] : starts_{i}[min(t + 2, len(x))]]"
        yield from self.feedbacks.weight_gradient("later", later, f"spike_{i}, places_{i}, emitting_{i}")

    def backward_end(self) -> Iterator[str]:
        i = self.i
        if self.feedbacks.currents:  # The first step heard the spikes of the starting state.
            yield f"gather(floats[worker, spike_{i}:], state_{i}[{self.program.spike}], tile, all_{i}, False)"
            first = f"neuron_{i}[: starts_{i}[1]]"
            yield from self.feedbacks.weight_gradient("feedback", first, f"spike_{i}, everyone, all_{i}")
        yield from self._scatter_state("grad_first_state")

    def _backward_visit(self) -> list[str]:
        i, program, taped = self.i, self.program, len(self.program.taped)
        counts = {"drive": program.grad_drives, "feedback": program.grad_feedbacks, "state": program.grad_state}
        targets = [f"store({self._row(kind, k)}, {{}})" for kind, nodes in counts.items() for k in range(len(nodes))]
        targets += [
            f"accumulate(sums_{i}, worker, {self.form.matrices + k} * len(all_{i}) + n, {{}})"
            for k in range(len(program.learned))
        ]
        stores = list(zip(targets, program.gradients, strict=True))
        if program is not PASS_THROUGH:
            stores.append((self._store_output(), program.output))
        if program.spike is not None:
            stores.append((f"store(rows, worker, spike_{i} + place, {{}})", program.new_state[program.spike]))
        loads: dict[str, Callable[[int], str]] = {
            **self._loads(),
            "tape": lambda k: f"load({self._tape_row(k)})",
            "grad_state": functools.partial(self._load, "state"),
            "grad_output": lambda _: self._dropped(f"load(rows, worker, grad_output_{i} + place)"),
        }
        prefetches = [f"prefetch_row(tape_{i}, tile, pair * {taped} + {k - _ROWS_AHEAD})" for k in range(taped)]
        return prefetches + program.statements(stores, loads, OPERATIONS, f"v{i}_")

    def _scatter_state(self, array: str) -> Iterator[str]:
        i = self.i
        for k in self.variables:
            yield f"if len({array}_{i}): scatter(floats[worker, state{k}_{i}:], {array}_{i}[{k}], tile, all_{i})"

    def _visits(self, places: str, body: list[str]) -> Iterator[str]:
        yield f"for place in range({places}):"
        yield f"    n, pair = now_{self.i}[place], starts_{self.i}[t] + place"
        yield from (f"    {line}" for line in body)

    def _loads(self) -> dict[str, Callable[[int], str]]:
        return {
            "literal": str,
            "constant": f"constants_{self.i}[{{}}]".format,
            "param": f"params_{self.i}[{{}}, n]".format,
            "flag": f"(flags_{self.i}[pair] >> {{}}) & 1".format,
            **{kind: functools.partial(self._load, kind) for kind in ("drive", "feedback", "state")},
        }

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
