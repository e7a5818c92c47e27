"""Writes a chain out as two Numba kernels, forward and backward.

A kernel takes one tile of samples through every step of every link. All that passes between links stays in a few
scratch rows, and so in the cache; only the tape goes to memory.
"""

import functools
from collections.abc import Callable, Iterable
from textwrap import indent
from types import ModuleType

import numba
from numba.core.registry import cpu_target

from snn_rhythm.engines import kernel_cache
from snn_rhythm.engines.cpu import layout, products, routed, simd
from snn_rhythm.engines.cpu.link_source import OPERATIONS, LinkForm, LinkWriter

_SHARED_ARGUMENTS = ("floats", "regions", "everyone", "zeros", "x")
_LINK_ARGUMENTS = (
    *("starts", "neuron", "emit_starts", "emit_neuron", "flags", "drive_route", "feedback_route"),
    *("constants", "params", "state", "tape_floats", "keep_floats", "drive_weights", "feedback_weights"),
)
_FORWARD_ARGUMENTS = ("biases", "last_state")
# The backward kernel takes weights transposed. `sum_floats` holds the gradients of the biases, then of the parameters.
_BACKWARD_ARGUMENTS = (
    *("grad_last_state", "grad_first_state"),
    *("grad_drive_weights", "grad_feedback_weights", "sum_floats"),
)

# Naming the compiler, the processor and the width gives each variant a file of its own, as `cached_kernel` needs.
_TEMPLATE = """\
# For Numba {numba} and {processor}.
from snn_rhythm.engines.cpu.layout import gather, prefetch_row, prefetch_step, scatter
from snn_rhythm.engines.cpu.products import bias_gradient, product, weight_gradient
from snn_rhythm.engines.cpu.routed import routed_product, routed_reply, routed_weight_gradient
from snn_rhythm.engines.cpu.simd import accumulate, as_vectors, cached_kernel, load, store, stream, {operations}

LANES = {lanes}


@cached_kernel
def forward(worker, first_tile, end_tile, {forward_arguments}):
{setup}
    for tile in range(first_tile, end_tile):
{forward_start}
        for t in range(len(x)):
{forward_step}
{forward_end}


@cached_kernel
def backward(worker, first_tile, end_tile, {backward_arguments}):
{setup}
{backward_setup}
    for tile in range(first_tile, end_tile):
{backward_start}
        for t in range(len(x) - 1, -1, -1):
{backward_step}
{backward_end}
"""


@functools.lru_cache(maxsize=256)
def kernels(forms: tuple[LinkForm, ...], lanes: int) -> ModuleType:
    """A module with `forward` and `backward`, for tiles of `lanes` samples."""
    links = [LinkWriter(form, index) for index, form in enumerate(forms)]
    first, last = links[0], links[-1]
    direct = not first.form.matrices
    inputs = "now_0" if direct else "everyone[: x.shape[2]]"
    source_rows, grad_rows = ("drive0_0", "drive0_0") if direct else ("output_x", "grad_output_x")
    regions = ["output_x", "grad_output_x", *(f"{name}_{link.i}" for link in links for name in link.form.regions)]
    read_input = f"gather(floats[worker, {source_rows}:], x[t], tile, {inputs}, False)"

    def arguments(ends: tuple[str, ...], own: tuple[str, ...]) -> str:
        per_link = [f"{name}_{link.i}" for link in links for name in (*_LINK_ARGUMENTS, *own)]
        return ", ".join([*_SHARED_ARGUMENTS, *ends, *per_link])

    def each(write: Callable[[LinkWriter], Iterable[str]], order: int = 1) -> list[str]:
        return [line for link in links[::order] for line in write(link)]

    source = _TEMPLATE.format(
        lanes=lanes,
        numba=numba.__version__,
        processor=cpu_target.target_context.codegen().magic_tuple(),
        operations=", ".join(OPERATIONS),
        forward_arguments=arguments(("y",), _FORWARD_ARGUMENTS),
        backward_arguments=arguments(("grad_y", "grad_x"), _BACKWARD_ARGUMENTS),
        setup=_block(1, [f"{name} = regions[{k}]" for k, name in enumerate(regions)], _SETUP, each(LinkWriter.setup)),
        backward_setup=_block(1, each(LinkWriter.backward_setup)),
        forward_start=_block(2, each(LinkWriter.forward_start)),
        forward_step=_block(
            3,
            each(LinkWriter.neurons_at_step),
            [f"prefetch_step({dense}, t + 1, tile, floats.shape[2])" for dense in ("x", "y")],
            [read_input],
            each(LinkWriter.forward_step),
            [f"scatter(floats[worker, output_{last.i}:], y[t], tile, now_{last.i})"],
        ),
        forward_end=_block(2, each(LinkWriter.forward_end)),
        backward_start=_block(2, each(LinkWriter.backward_start)),
        backward_step=_block(
            3,
            each(LinkWriter.neurons_at_step),
            [f"prefetch_step({dense}, t - 1, tile, floats.shape[2])" for dense in ("x", "grad_y")],
            [] if direct else [read_input],
            [f"gather(floats[worker, grad_output_{last.i}:], grad_y[t], tile, now_{last.i}, True)"],
            each(LinkWriter.backward_step, order=-1),
            each(LinkWriter.weight_gradients),
            ["if len(grad_x):", f"    scatter(floats[worker, {grad_rows}:], grad_x[t], tile, {inputs})"],
        ),
        backward_end=_block(2, each(LinkWriter.backward_end)),
    )
    return kernel_cache.load(source, (simd, products, routed, layout))


_SETUP = ["rows = as_vectors(floats, LANES)", "emitting_x = places_x = everyone[: x.shape[2]]", "adding = zeros[:0]"]


def _block(depth: int, *groups: Iterable[str]) -> str:
    return indent("\n".join(line for group in groups for line in group), "    " * depth)
