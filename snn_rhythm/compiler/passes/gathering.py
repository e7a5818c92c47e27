"""Recognises the ways in which a loop gathers its results: running sums, rows written in turn, and stacks."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from snn_rhythm.compiler.capture.recorder import OnCopies
from snn_rhythm.compiler.ir.graph import Call, Graph, Value, inputs_of
from snn_rhythm.sequence.reduction import over_time


def stacked(values: list[Tensor], axis: int = 0) -> Tensor:
    return torch.stack(values, axis)


def reduced(values: list[Tensor], kind: str) -> Tensor:
    return over_time(torch.stack(values), kind)


def with_gathering_named(graph: Graph, sites: dict[Call, Any], lengths: set[int]) -> list[Call]:
    """The graph's calls, with `stacked` and `reduced` wherever a loop of one of these `lengths` amounts to them."""
    calls, uses = graph.calls, Counter(inputs_of([*graph.calls, *graph.last]))
    for links, rewrite in ((_is_addition, _running_sum), (_is_row_write, _written_rows)):
        replaced: dict[Call, list[Call]] = {}
        for chain in _chains([call for call in calls if links(call)], sites, uses):
            if len(chain) + 1 >= min(lengths) > 2 and (new := rewrite(chain, lengths)):
                replaced |= {link: [] for link in chain} | {chain[-1]: new}
        calls = [new for call in calls for new in replaced.get(call, [call])]
    return [_as_stacked(call) for call in calls]


def _chains(calls: list[Call], sites: dict[Call, Any], uses: Counter[Value]) -> list[list[Call]]:
    """Runs of calls from one site, each of which is the only use of the one before."""
    chains: dict[Value, list[Call]] = {}
    for call in calls:
        ends = (value for value in call.inputs if value in chains and uses[value] == 1)
        previous = next((value for value in ends if sites[chains[value][0]] == sites[call]), None)
        chain = [] if previous is None else chains.pop(previous)
        chain.append(call)
        chains[call.results[0]] = chain
    return list(chains.values())


def _is_addition(call: Call) -> bool:
    return call.name in ("add", "__radd__") and len(call.args) == 2 and not call.kwargs and call.records_gradient


def _running_sum(chain: list[Call], lengths: set[int]) -> list[Call]:
    total, terms = chain[-1].results[0], []
    for before, link in pairwise(chain):
        terms.append(link.args[link.args[0] is before.results[0]])
    start, first = chain[0].args
    if not isinstance(first, Value) or (len(chain) > 1 and chain[1].args[0] is not chain[0].results[0]):
        start, first = first, start
    terms.insert(0, first)
    if len(terms) not in lengths:
        terms, start = [start, *terms], 0
    if len(terms) not in lengths or not all(isinstance(term, Value) and term.form == total.form for term in terms):
        return []
    place = chain[0].place
    if not isinstance(start, Value) and start == 0:
        return [Call(reduced, (terms, "sum"), (total,), place=place)]
    partial = Value.like(total)
    return [
        Call(reduced, (terms, "sum"), (partial,), place=place),
        Call(torch.add, (partial, start), (total,), place=place),
    ]


def _is_row_write(call: Call) -> bool:
    return isinstance(call.func, OnCopies) and call.func.func is Tensor.__setitem__ and call.records_gradient


def _written_rows(chain: list[Call], lengths: set[int]) -> list[Call]:
    whole, rows = chain[-1].results[0], [link.args[2] for link in chain]
    axis, first, rest = moving_axis([link.args[1] for link in chain], len(whole.shape)) or (0, None, ())
    if first != 0 or len(rows) != whole.shape[axis] or any(item not in (slice(None), ...) for item in rest):
        return []
    form = (*whole.shape[:axis], *whole.shape[axis + 1 :]), whole.dtype, whole.device
    if not all(isinstance(row, Value) and row.form == form for row in rows):
        return []
    return [Call(stacked, (rows, axis), (whole,), place=chain[0].place)]


def moving_axis(indices: list[Any], rank: int) -> tuple[int, int, tuple[Any, ...]] | None:
    """The axis along which these indices count up by one, where they start, and the rest, which is always equal."""
    rows = [index if isinstance(index, tuple) else (index,) for index in indices]
    is_basic = all(type(item) in (int, slice) or item is ... for item in rows[0])
    moving = [place for place, items in enumerate(zip(*rows, strict=False)) if items[0] != items[-1]]
    if not is_basic or len(moving) != 1 or type(start := rows[0][moving[0]]) is not int or start < 0:
        return None
    place, head, tail = moving[0], rows[0][: moving[0]], rows[0][moving[0] + 1 :]
    if any(row != (*head, start + step, *tail) for step, row in enumerate(rows)):
        return None
    return rank - len(tail) - 1 if ... in head else place, start, (*head, *tail)


def _as_stacked(call: Call) -> Call:
    if call.func is not torch.stack or not call.args or not call.records_gradient:
        return call
    axis = axis_of(call)
    is_uniform = all(value.dtype == call.results[0].dtype for value in call.args[0])
    if not isinstance(axis, int | None) or not is_uniform:
        return call
    return Call(stacked, (list(call.args[0]), (axis or 0) % len(call.results[0].shape)), call.results, place=call.place)


def axis_of(call: Call) -> Any:
    """None if the call names no axis, and a string if it has other options."""
    options = [*call.args[1:], *call.kwargs.values()]
    is_plain = len(options) <= 1 and call.kwargs.keys() <= {"dim", "axis"}
    return (options[0] if options else None) if is_plain else "other options"
