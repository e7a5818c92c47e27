"""Products over the block of a weight matrix that joins the senders that are on to the receivers that are on.

`rows` is a worker's scratch, [workers, rows] of vectors. A layer's values at one step lie at `first + places[k]`
for the neuron `neurons[k]`. Neurons are taken four at a time; past the end the last is computed again and dropped.
"""

from numpy import ndarray as Array

from snn_rhythm.engines.cpu.simd import accumulate, dots, fma, inlined, kernel, lane, load, register_sums, splat, store


@kernel
def product(
    rows: Array,
    worker: int,
    out: int,
    out_places: Array,
    receivers: Array,
    first: int,
    places: Array,
    senders: Array,
    weight: Array,
    bias: Array,
) -> None:
    """The receivers' rows become `weight @ senders' rows + bias`; with an empty `bias` the product is added to them."""
    last = len(receivers) - 1
    for r0 in range(0, len(receivers), 4):
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        i0, i1, i2, i3 = receivers[r0], receivers[r1], receivers[r2], receivers[r3]
        o0, o1, o2, o3 = out + out_places[r0], out + out_places[r1], out + out_places[r2], out + out_places[r3]
        if len(bias):
            s0, s1, s2, s3 = splat(rows, bias[i0]), splat(rows, bias[i1]), splat(rows, bias[i2]), splat(rows, bias[i3])
        else:
            s0, s1 = load(rows, worker, o0), load(rows, worker, o1)
            s2, s3 = load(rows, worker, o2), load(rows, worker, o3)
        for k in range(len(senders)):
            j, x = senders[k], load(rows, worker, first + places[k])
            s0, s1 = fma(weight[i0, j], x, s0), fma(weight[i1, j], x, s1)
            s2, s3 = fma(weight[i2, j], x, s2), fma(weight[i3, j], x, s3)
        store(rows, worker, o0, s0)
        store(rows, worker, o1, s1)
        store(rows, worker, o2, s2)
        store(rows, worker, o3, s3)


@kernel
def weight_gradient(
    rows: Array, worker: int, grad: int, receivers: Array, first: int, places: Array, senders: Array, total: Array
) -> None:
    """Adds to `total`, [out, in], the sum over samples of each receiver's gradient times each sender's value."""
    last_row, last_column = len(receivers) - 1, len(senders) - 1
    for r0 in range(0, len(receivers), 4):
        r1, r2, r3 = min(r0 + 1, last_row), min(r0 + 2, last_row), min(r0 + 3, last_row)
        g0, g1 = load(rows, worker, grad + r0), load(rows, worker, grad + r1)
        g2, g3 = load(rows, worker, grad + r2), load(rows, worker, grad + r3)
        for c0 in range(0, len(senders), 4):
            c1, c2, c3 = min(c0 + 1, last_column), min(c0 + 2, last_column), min(c0 + 3, last_column)
            x0, x1 = load(rows, worker, first + places[c0]), load(rows, worker, first + places[c1])
            x2, x3 = load(rows, worker, first + places[c2]), load(rows, worker, first + places[c3])
            sums = register_sums(
                dots(x0, g0, g1, g2, g3), dots(x1, g0, g1, g2, g3), dots(x2, g0, g1, g2, g3), dots(x3, g0, g1, g2, g3)
            )
            add_block(total, receivers[r0:], senders[c0:], sums)


@inlined
def add_block(total: Array, receivers: Array, senders: Array, sums: object) -> None:
    """Adds sixteen sums, sender by sender, to the entries of the first four receivers and senders that there are."""
    if len(receivers) >= 4 and len(senders) >= 4:
        i, j = (
            (receivers[0], receivers[1], receivers[2], receivers[3]),
            (senders[0], senders[1], senders[2], senders[3]),
        )
        for c in range(4):
            for r in range(4):
                total[i[r], j[c]] += lane(sums, 4 * c + r)
        return
    for c in range(min(4, len(senders))):
        for r in range(min(4, len(receivers))):
            total[receivers[r], senders[c]] += lane(sums, 4 * c + r)


@kernel
def bias_gradient(rows: Array, worker: int, grad: int, receivers: Array, totals: Array, first: int) -> None:
    """Adds each receiver's gradient to its row of `totals`, counted from `first`."""
    for k in range(len(receivers)):
        accumulate(totals, worker, first + receivers[k], load(rows, worker, grad + k))
