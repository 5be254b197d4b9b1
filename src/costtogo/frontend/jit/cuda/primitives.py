"""The CUDA versions of `cpu_primitives`. A lane is a thread, which visits one bit of each word."""

from typing import Any

import numpy as np
from numba_cuda_mlir import cuda

from costtogo.frontend.jit.cuda import compact_tuples, intrinsics
from costtogo.frontend.jit.cuda.grid import TOTAL_ROW_COUNT, Grid
from costtogo.frontend.jit.matrix_free import cpu_primitives
from costtogo.frontend.jit.matrix_free.cpu_primitives import REGISTER_COUNT, Lanes
from costtogo.frontend.jit.matrix_free.key_maps import WORD_SHIFT, get_key_bit
from costtogo.runtime.arrays import Index
from costtogo.runtime.intrinsics import borrow_arrays


def open_lanes(grid: Grid) -> Lanes:
    """Return the `Lanes` of this thread's block. Their `block_size` is the stride between words."""
    start = cuda.blockIdx.x % TOTAL_ROW_COUNT * REGISTER_COUNT
    stop = start + REGISTER_COUNT
    return Lanes(
        grid.begin,
        grid.end,
        np.uint64(cuda.gridsize(1)) >> WORD_SHIFT,
        grid.finished_counts[start:stop],
        grid.cursors,
        grid.maxima[start:stop],
        grid.sums[start:stop],
    )


def close_lane(lanes: Lanes) -> None:
    """Count this thread as finished. One that failed has exited before."""
    cuda.atomic.add(lanes.claims, 0, 1)


def start_lane(lanes: Lanes) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Return this thread's index, its first word, and its bit."""
    thread = np.uint64(cuda.grid(1))
    return thread, lanes.begin + (thread >> WORD_SHIFT), get_key_bit(thread)


def get_next_word(lanes: Lanes, word: np.uint64) -> np.uint64:
    """Return this thread's word after `word`."""
    return word + lanes.block_size


def atomic_add(array: np.ndarray, index: Index, value: Index) -> Index:
    """Add `value` to `array[index]`, and return the former element."""
    return cuda.atomic.add(array, index, value)


def atomic_or(array: np.ndarray, index: Index, bits: np.uint64) -> None:
    """Set `bits` in `array[index]`."""
    cuda.atomic.or_(array, index, bits)


def atomic_max(array: np.ndarray, index: Index, value: float) -> None:
    """Raise `array[index]` to `value`."""
    cuda.atomic.max(array, index, value)


def count_bits(word: np.uint64) -> np.uint64:
    """Return the number of set bits of `word`."""
    return np.uint64(cuda.popc(word))


SUBSTITUTES: dict[Any, Any] = {
    borrow_arrays: intrinsics.get_value,  # device arrays have no reference counts
    cpu_primitives.allocate_zeros: intrinsics.allocate_zeros,
    cpu_primitives.atomic_add: atomic_add,
    cpu_primitives.atomic_max: atomic_max,
    cpu_primitives.atomic_or: atomic_or,
    cpu_primitives.count_bits: count_bits,
    cpu_primitives.get_next_word: get_next_word,
    cpu_primitives.make_compact: compact_tuples.make_compact,
    cpu_primitives.start_lane: start_lane,
}
