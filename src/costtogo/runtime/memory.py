"""A memory pool for work arrays.

Page faults on fresh memory can cost more than the computation, and the system allocator returns
arrays of a few megabytes to the operating system as soon as they are freed.
"""

import contextlib
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from costtogo.runtime.resources import check_memory
from costtogo.runtime.threads import map_slices

_MIN_BYTES, _MAX_BYTES, _MAX_IDLE_BYTES = 64 << 10, 32 << 20, 128 << 20  # bytes
_MIN_PARALLEL_BYTES = 4 << 20

_idle: list["_Block"] = []

# Returns an uninitialized array with the given size and dtype, like `np.empty`.
type Allocator = Callable[[int, Any], np.ndarray]


def allocate_empty(shape: int | tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """Return an uninitialized array, from the pool if its size is in the pooled range."""
    dimensions = tuple(map(int, shape)) if isinstance(shape, tuple) else (int(shape),)
    size = math.prod(dimensions) * (item_type := np.dtype(dtype)).itemsize
    if not _MIN_BYTES <= size <= _MAX_BYTES:
        return np.empty(dimensions, item_type)
    try:
        return np.asarray(_Lease(_acquire_block(size), dimensions, item_type))
    except OSError:  # mmap failed: NumPy allocates, or raises MemoryError
        _idle.clear()
        return np.empty(dimensions, item_type)


def allocate_full(shape: int | tuple[int, ...], value: Any, dtype: Any = np.float64) -> np.ndarray:
    """Return an array of `shape` filled with `value`, from the pool where possible."""
    array = allocate_empty(shape, dtype)
    if array.nbytes > _MAX_BYTES:  # its pages are not resident yet
        check_memory(array.nbytes, "A working array")
    if array.nbytes < _MIN_PARALLEL_BYTES:
        array[...] = value
    else:
        map_slices(np.copyto, array, np.broadcast_to(np.asarray(value, dtype), array.shape))
    return array


def copy_array(array: np.ndarray) -> np.ndarray:
    """Return a writable copy of `array`, from the pool where possible."""
    return allocate_full(array.shape, array, array.dtype)


def compute_elementwise(function: Callable[..., Any], dtype: Any, *arrays: Any) -> np.ndarray:
    """Return `function(*arrays)` as `dtype`, computed in parallel on slices of `arrays`."""

    def write_slice(result: np.ndarray, *slices: Any) -> None:
        result[:] = function(*slices)

    result = np.empty(len(arrays[0]), dtype)
    map_slices(write_slice, result, *arrays)
    return result


def gather_elements(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `table[indices]`, computed in parallel."""
    return compute_elementwise(table.take, table.dtype, indices)


class Arena:
    """Allocates a repeating sequence of arrays, each in the memory of its predecessor."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._used_count = 0

    def release_arrays(self) -> None:
        """Start the sequence again. This invalidates the arrays allocated so far."""
        self._used_count = 0

    def allocate_array(self, size: int, dtype: Any) -> np.ndarray:
        """Return the next uninitialized array."""
        index, arrays = self._used_count, self._arrays
        if index == len(arrays) or arrays[index].size < size or arrays[index].dtype != dtype:
            # Spare capacity uses no memory until it is written.
            arrays[index : index + 1] = [allocate_empty(2 << size.bit_length(), dtype)]
        self._used_count += 1
        return arrays[index][:size]


class _Block:
    """Mapped memory. NumPy's allocator uses huge pages, which are costly when sparsely written."""

    instance_count = 0

    def __init__(self, size: int) -> None:
        # Stagger the offsets, since page-aligned arrays would compete for the same cache sets.
        _Block.instance_count += 1
        self.size, self._pages = size, mmap.mmap(-1, size + 4096, access=mmap.ACCESS_COPY)
        self.address = (
            np.frombuffer(self._pages, np.uint8).ctypes.data + _Block.instance_count * 320 % 4096
        )


def _acquire_block(size: int) -> _Block:
    """Return the most recently released block of this size class, or a new one. Thread-safe."""
    step = 1 << (size.bit_length() - 3)
    size += -size % step
    for block in _idle[::-1]:
        if block.size == size:
            with contextlib.suppress(ValueError):
                _idle.remove(block)
                return block
    return _Block(size)


class _Lease:
    """The base of an array and its views. It returns the block to the pool when it is collected."""

    def __init__(self, block: _Block, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._block, data = block, (block.address, False)
        self.__array_interface__ = {
            "shape": shape,
            "typestr": dtype.str,
            "data": data,
            "version": 3,
        }

    def __del__(self, idle: list[_Block] = _idle, max_idle_bytes: int = _MAX_IDLE_BYTES) -> None:
        """Release the block without reading globals, which may be cleared at shutdown."""
        idle.append(self._block)
        while sum([block.size for block in idle[:]]) > max_idle_bytes:
            del idle[:1]
