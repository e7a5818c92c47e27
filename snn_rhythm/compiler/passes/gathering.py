"""Recognises the ways in which a loop gathers its results. Running sums and rows written in turn become stacks."""

from collections import Counter
from itertools import pairwise
from typing import Any

import torch

from snn_rhythm.compiler.capture.loop import CallTrace
from snn_rhythm.compiler.ir.nodes import Call, Edit, Node, is_call
from snn_rhythm.compiler.ir.ops import ADDITIONS, SET_ITEM
from snn_rhythm.compiler.ir.values import Value


def with_stacks(trace: CallTrace, lengths: set[int]) -> list[Node]:
    """Return the trace's nodes, with a stack wherever a loop of one of these `lengths` amounts to one."""
    nodes, uses = trace.graph.nodes, trace.graph.uses()
    for is_link, rewrite in ((_is_addition, _running_sum), (_is_row_write, _written_rows)):
        replaced: dict[Node, list[Node]] = {}
        for chain in _chains([node for node in nodes if isinstance(node, Call) and is_link(node)], trace.sites, uses):
            if len(chain) + 1 >= min(lengths) > 2 and (new := rewrite(chain, lengths)):
                replaced |= {link: [] for link in chain} | {chain[-1]: new}
        nodes = [new for node in nodes for new in replaced.get(node, [node])] if replaced else nodes
    return nodes


def _chains(calls: list[Call], sites: dict[Node, Any], uses: Counter[Value]) -> list[list[Call]]:
    """Return the runs of calls from one site, each of which is the only use of the one before."""
    chains: dict[Value, list[Call]] = {}
    for call in calls:
        ends = (value for value in call.inputs if value in chains and uses[value] == 1)
        previous = next((value for value in ends if sites[chains[value][0]] == sites[call]), None)
        chain = [] if previous is None else chains.pop(previous)
        chain.append(call)
        chains[call.results[0]] = chain
    return list(chains.values())


def _is_addition(call: Call) -> bool:
    return is_call(call, *ADDITIONS) and len(call.args) == 2 and not call.kwargs and call.records_gradient


def _running_sum(chain: list[Call], lengths: set[int]) -> list[Node]:
    total, terms = chain[-1].results[0], []
    for before, link in pairwise(chain):
        left, right = link.args
        terms.append(right if left is before.results[0] else left)
    start, first = chain[0].args
    if not isinstance(first, Value) or (len(chain) > 1 and chain[1].arguments["input"] is not chain[0].results[0]):
        start, first = first, start
    terms.insert(0, first)
    if len(terms) not in lengths:
        terms, start = [start, *terms], 0
    is_uniform = all(isinstance(term, Value) and term.form == total.form for term in terms)
    if len(terms) not in lengths or not is_uniform or not total.is_float:
        return []
    place, stack = chain[0].place, Value.like(total, shape=(len(terms), *total.shape))
    partial = total if not isinstance(start, Value) and start == 0 else Value.like(total)
    nodes = [Call((stack,), torch.stack, (terms,), place=place), Call((partial,), torch.sum, (stack, 0), place=place)]
    return [*nodes, *[Call((total,), torch.add, (partial, start), place=place)] * (partial is not total)]


def _is_row_write(call: Call) -> bool:
    return isinstance(call, Edit) and call.op is SET_ITEM and call.records_gradient


def _written_rows(chain: list[Call], lengths: set[int]) -> list[Node]:
    whole, writes = chain[-1].results[0], [link.arguments for link in chain]
    axis, first, rest = moving_axis([write["index"] for write in writes], len(whole.shape)) or (0, None, ())
    if first != 0 or len(writes) != whole.shape[axis] or not takes_all(rest):
        return []
    form = (*whole.shape[:axis], *whole.shape[axis + 1 :]), whole.dtype, whole.device
    rows = [write["value"] for write in writes]
    if not all(isinstance(row, Value) and row.form == form for row in rows):
        return []
    return [Call((whole,), torch.stack, (rows, axis), place=chain[0].place)]


def takes_all(index: tuple[Any, ...]) -> bool:
    """Return whether an index leaves nothing out."""
    return all(item is ... or (isinstance(item, slice) and item == slice(None)) for item in index)


def moving_axis(indices: list[Any], rank: int) -> tuple[int, int, tuple[Any, ...]] | None:
    """Return the axis along which these indices count up by one, their start, and the rest, which is always equal."""
    rows = [index if isinstance(index, tuple) else (index,) for index in indices]
    if not all(type(item) in (int, slice) or item is ... for row in rows for item in row):
        return None
    moving = [place for place, items in enumerate(zip(*rows, strict=False)) if items[0] != items[-1]]
    if len(moving) != 1 or type(start := rows[0][moving[0]]) is not int or start < 0:
        return None
    place, head, tail = moving[0], rows[0][: moving[0]], rows[0][moving[0] + 1 :]
    if any(row != (*head, start + step, *tail) for step, row in enumerate(rows)):
        return None
    return rank - len(tail) - 1 if ... in head else place, start, (*head, *tail)
