"""The products of `products` for `routed_linear`. Branch b's rows lie `b * spacing` after those of branch 0."""

from numpy import ndarray as Array

from snn_rhythm.engines.cpu.products import add_block
from snn_rhythm.engines.cpu.simd import dots, fma, inlined, kernel, load, register_sums, splat, store

# So many receivers share each load of a sender; their branches' rows stay in the first-level cache.
_BLOCK = 8


@kernel
def routed_product(
    rows: Array,
    worker: int,
    out: int,
    receivers: Array,
    first: int,
    places: Array,
    senders: Array,
    weight: Array,
    route: Array,
    branches: int,
    spacing: int,
) -> None:
    """Each branch's rows become the sum over its own synapses."""
    for block in range(0, len(receivers), _BLOCK):
        neurons = receivers[block : block + _BLOCK]
        for branch in range(branches):
            for r in range(len(neurons)):
                store(rows, worker, out + branch * spacing + block + r, 0)
        for k in range(len(senders)):
            j, x = senders[k], load(rows, worker, first + places[k])
            for r in range(len(neurons)):
                row = out + route[neurons[r], j] * spacing + block + r
                store(rows, worker, row, fma(weight[neurons[r], j], x, load(rows, worker, row)))


@kernel
def routed_reply(
    rows: Array,
    worker: int,
    grad: int,
    receivers: Array,
    first: int,
    places: Array,
    senders: Array,
    transposed: Array,
    route: Array,
    adding: bool,
    spacing: int,
) -> None:
    """The senders' rows become, or gain, the gradient that comes back from the branches."""
    for block in range(0, len(receivers), _BLOCK):
        neurons = receivers[block : block + _BLOCK]
        for k in range(len(senders)):
            j = senders[k]
            total = load(rows, worker, first + places[k]) if adding or block else splat(rows, 0)
            for r in range(len(neurons)):
                g = load(rows, worker, grad + route[neurons[r], j] * spacing + block + r)
                total = fma(transposed[j, neurons[r]], g, total)
            store(rows, worker, first + places[k], total)
    if len(receivers) == 0 and not adding:
        for k in range(len(senders)):
            store(rows, worker, first + places[k], 0)


@kernel
def routed_weight_gradient(
    rows: Array,
    worker: int,
    grad: int,
    receivers: Array,
    first: int,
    places: Array,
    senders: Array,
    total: Array,
    route: Array,
    spacing: int,
) -> None:
    """As `products.weight_gradient`, each synapse taking the gradient of its own branch."""
    last_row, last_column = len(receivers) - 1, len(senders) - 1
    for r0 in range(0, len(receivers), 4):
        r1, r2, r3 = min(r0 + 1, last_row), min(r0 + 2, last_row), min(r0 + 3, last_row)
        i0, i1, i2, i3 = receivers[r0], receivers[r1], receivers[r2], receivers[r3]
        for c0 in range(0, len(senders), 4):
            c1, c2, c3 = min(c0 + 1, last_column), min(c0 + 2, last_column), min(c0 + 3, last_column)
            block = route, (i0, i1, i2, i3), (grad + r0, grad + r1, grad + r2, grad + r3), spacing
            sums = register_sums(
                _column(rows, worker, first + places[c0], senders[c0], *block),
                _column(rows, worker, first + places[c1], senders[c1], *block),
                _column(rows, worker, first + places[c2], senders[c2], *block),
                _column(rows, worker, first + places[c3], senders[c3], *block),
            )
            add_block(total, receivers[r0:], senders[c0:], sums)


@inlined
def _column(
    rows: Array, worker: int, row: int, j: int, route: Array, i: tuple[int, ...], grad: tuple[int, ...], spacing: int
) -> object:
    return dots(
        load(rows, worker, row),
        load(rows, worker, grad[0] + route[i[0], j] * spacing),
        load(rows, worker, grad[1] + route[i[1], j] * spacing),
        load(rows, worker, grad[2] + route[i[2], j] * spacing),
        load(rows, worker, grad[3] + route[i[3], j] * spacing),
    )
