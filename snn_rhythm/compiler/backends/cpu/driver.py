"""Every thread runs this loop over tiles, steps and operations."""

from snn_rhythm.compiler.backends.cpu.records import SCRATCH, STEPS, TILE, T
from snn_rhythm.compiler.backends.cpu.simd.pointers import (
    FLUSHING_DENORMALS,
    call,
    shifted,
    swap_float_mode,
    take_next,
    words_at,
)
from snn_rhythm.compiler.backends.cpu.simd.vectors import Pointer, inlined

NEXT_SHARE, WORKERS, TILES, LISTING, SCRATCH_START, SCRATCH_WORDS, FRAME_WORDS, FRAME = range(8)
"""A job consists of these numbers, and then the frame."""
IS_BACKWARD, ZEROS_FROM, ZEROS_TO, OPENING, STEP, CLOSING, END = range(7)
"""A listing starts with these numbers, of which the last four are places in it.

Each operation follows as the address of its function and the place of its record.
"""


@inlined
def _run(listing: Pointer, part: int, frame: Pointer) -> None:
    for at in range(listing[part], listing[part + 1], 2):
        call(listing[at], shifted(listing, listing[at + 1]), frame)


@inlined
def drive(job: Pointer) -> None:
    """Takes shares of the tiles until none is left. Each share has its own scratch, which keeps sums repeatable."""
    listing, mode = words_at(job[LISTING]), swap_float_mode(-1, FLUSHING_DENORMALS)
    share = take_next(job)
    while share < job[WORKERS]:
        scratch = job[SCRATCH_START] + 8 * share * job[SCRATCH_WORDS]
        frame = words_at(scratch)
        for at in range(job[FRAME_WORDS]):
            frame[at] = job[FRAME + at]
        for at in range(listing[ZEROS_FROM], listing[ZEROS_TO]):
            frame[at] = 0
        frame[SCRATCH], steps = scratch, frame[STEPS]
        for tile in range(job[TILES] * share // job[WORKERS], job[TILES] * (share + 1) // job[WORKERS]):
            frame[TILE], frame[T] = tile, 0
            _run(listing, OPENING, frame)
            for turn in range(steps):
                frame[T] = steps - 1 - turn if listing[IS_BACKWARD] else turn
                _run(listing, STEP, frame)
            frame[T] = 0
            _run(listing, CLOSING, frame)
        share = take_next(job)
    swap_float_mode(0, mode)
