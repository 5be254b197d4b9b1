"""The host's side of a `KeyMap`: a bounding box or a hash table, which gives codes a key."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from costtogo.frontend.jit.matrix_free.key_maps import Box, KeyMap
from costtogo.frontend.jit.state_index import IndexTable, StateIndexer, find_slot
from costtogo.runtime.arrays import IntArray, IntBuffer, as_read_only
from costtogo.runtime.kernels import on_demand_kernel


class BoxKeys:
    """The codes from `low` to `high` inclusive. The column `order[0]` varies fastest."""

    is_hashed = False

    def __init__(self, low: Sequence[int], high: Sequence[int], order: Sequence[int]) -> None:
        self.low, self.high, self.order = tuple(low), tuple(high), tuple(order)
        self.extent = tuple(end - begin + 1 for begin, end in zip(low, high))
        self.stride = tuple(
            math.prod(self.extent[faster] for faster in self.order[: self.order.index(column)])
            for column in range(len(order))
        )
        self.width, self.size = len(order), math.prod(self.extent)

    def find_keys(self, rows: np.ndarray) -> np.ndarray:
        """Return the key of each of `rows`, or -1 outside the box."""
        is_inside = ((self.low <= rows) & (rows <= self.high)).all(axis=1)
        return np.where(is_inside, (rows - self.low) @ self.stride, -1)

    def decode_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the row of codes of each of `keys`."""
        columns = zip(self.low, self.extent, self.stride)
        return np.stack([low + keys // stride % extent for low, extent, stride in columns], axis=1)

    def to_key_map(self) -> KeyMap:
        """Return the form that kernels take."""
        origin = sum(low * stride for low, stride in zip(self.low, self.stride))
        box = Box(
            self.low,
            self.extent,
            self.stride,
            tuple(1 / stride for stride in self.stride),
            tuple(1 / (stride * extent) for stride, extent in zip(self.stride, self.extent)),
            (origin + 2**63) % 2**64 - 2**63,
        )
        return KeyMap((box,), (_get_empty_table(),), False)


@functools.cache
def _get_empty_table() -> IndexTable:
    unused = np.zeros(1, np.int64)
    return IndexTable(np.zeros(1, np.uint32), unused, unused, unused, unused, 0)


class HashKeys:
    """Any codes, numbered in order of insertion, starting with the distinct `rows`."""

    is_hashed = True

    def __init__(self, rows: np.ndarray) -> None:
        self.width, self._indexer = rows.shape[1], StateIndexer(rows.shape[1])
        self._indexer.load_rows(rows)

    @property
    def size(self) -> int:
        return len(self._indexer)

    def insert_rows(self, rows: np.ndarray) -> None:
        """Give a key to each of `rows` that has none."""
        self._indexer.index_rows(as_read_only(rows))

    def find_keys(self, rows: np.ndarray) -> np.ndarray:
        """Return the key of each of `rows`, or -1 if it has none."""
        keys = np.empty(len(rows), np.int64)
        _find_rows(self._indexer.table, as_read_only(rows).ravel(), self.width, keys)
        return keys

    def decode_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the row of codes of each of `keys`."""
        return self._indexer.rows[keys]

    def to_key_map(self) -> KeyMap:
        """Return the form that kernels take."""
        table = self._indexer.table._replace(codes=self._indexer.rows.ravel())
        integers, floats = (0,) * self.width, (0.0,) * self.width
        return KeyMap((Box(integers, integers, integers, floats, floats, 0),), (table,), True)


@on_demand_kernel
def _find_rows(table: IndexTable, codes: IntArray, width: int, keys: IntBuffer) -> None:
    for row in range(keys.size):
        keys[row] = int(table.slots[find_slot(table, codes, np.uint64(row * width), width)]) - 1


type KeySpace = BoxKeys | HashKeys
