"""An index that numbers rows of codes in order of first insertion.

Most models' states nearly fill an integer bounding box. A row inside the box is directly addressed,
near its neighbours. Rows outside it are in a hash table with open addressing and linear probing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from costtogo.runtime.arrays import IndexBuffer, IntArray, IntBuffer
from costtogo.runtime.kernels import inline_function, kernel
from costtogo.runtime.threads import map_slices, parallel_for

ROW_COUNT, HASHED_COUNT = range(2)  # the entries of `IndexTable.size`
_BASE_DENSE_SLOTS, _DENSE_SLOTS_PER_ROW = 2**20, 16
_MIN_ROW_CAPACITY, _MIN_HASHED_CAPACITY = 1024, 16
_MAX_HASHED_FRACTION = 1 / 32  # the fraction of rows outside the box at which it is recomputed
_CACHE_MISS_COST = 8  # in array entries read
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD, _ZERO, _ONE = np.uint64(32), np.uint64(0), np.uint64(1)


class IndexTable(NamedTuple):
    """The arrays of a `StateIndexer`, for compiled code."""

    # A row's index plus one, or 0 if empty: a sentinel slot, then the box, then the hash table.
    slots: IndexBuffer
    codes: IntBuffer  # the rows, concatenated
    size: IntBuffer
    low: IntBuffer  # the lower corner of the bounding box
    extent: IntBuffer
    hashed_slots: int  # a power of two


class IndexCapacityError(Exception):
    """The index is full. The rows inserted so far remain valid."""


class StateIndexer:
    """A growable `IndexTable`. One that is cleared often is faster without a bounding box."""

    table: IndexTable

    def __init__(self, width: int, has_bounding_box: bool = False) -> None:
        self.width, self._has_bounding_box = width, has_bounding_box
        self._rebuild_table(np.empty(_MIN_ROW_CAPACITY * width, np.int64), 0, _MIN_HASHED_CAPACITY)

    def __len__(self) -> int:
        return int(self.table.size[ROW_COUNT])

    @property
    def rows(self) -> np.ndarray:
        return self.table.codes[: len(self) * self.width].reshape(-1, self.width)

    def reserve_rows(self, extra_count: int) -> None:
        """Ensure capacity for `extra_count` more rows, inside or outside the box."""
        count, (_, codes, size, *_, hashed_slots) = len(self), self.table
        if (count + extra_count) * self.width > codes.size:
            codes = np.empty(self.width << (count + extra_count).bit_length() + 1, np.int64)
            map_slices(np.copyto, codes[: count * self.width], self.rows.ravel())
            # A snapshot's slots must not refer to rows beyond its own `codes`.
            self.table = self.table._replace(codes=codes, slots=self.table.slots.copy())
        if 4 * (size[HASHED_COUNT] + extra_count) > hashed_slots:
            self._rebuild_table(codes, count, extra_count)

    def index_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of each of `rows`, inserting those that are new."""
        codes, indices = rows.ravel(), np.empty(len(rows), np.uint32)
        done_count = 0
        while (
            done_count := _index_rows(self.table, codes, self.width, done_count, True, indices)
        ) < len(rows):
            self.reserve_rows(1)
        return indices

    def take_snapshot(self) -> IndexTable:
        """Return a table of the current rows, which threads may read while one inserts more.

        Its slots may gain values above its row count, which a reader must treat as empty.
        """
        return self.table._replace(size=self.table.size.copy())

    def load_rows(self, rows: np.ndarray) -> None:
        """Replace the contents by `rows`, which must be distinct."""
        codes = np.empty(self.width * (2 * len(rows) + _MIN_ROW_CAPACITY), np.int64)
        codes[: rows.size] = rows.ravel()
        self._rebuild_table(codes, len(rows), 0)

    def truncate_rows(self, count: int) -> None:
        """Remove all but the first `count` rows."""
        if count < len(self):
            self.table.slots[:] = 0
            self._assign_slots(count, is_dense=False)

    def _rebuild_table(self, codes: np.ndarray, count: int, extra_count: int) -> None:
        low, extent = np.zeros((2, self.width), np.int64)
        hashed_count = count + max(extra_count, count // 2)
        if (
            self._has_bounding_box
            and count
            and (box := _compute_bounding_box(codes[: count * self.width], count))
        ):
            low, extent = np.array(box, np.int64)
            hashed_count = max(extra_count, _MIN_HASHED_CAPACITY, int(_MAX_HASHED_FRACTION * count))
        hashed_slots = 4 << (hashed_count - 1).bit_length()
        slots = np.zeros(1 + math.prod(extent.tolist()) + hashed_slots, np.uint32)
        self.table = IndexTable(slots, codes, np.zeros(2, np.int64), low, extent, hashed_slots)
        self._assign_slots(count, is_dense=bool(extent.any()))

    def _assign_slots(self, count: int, is_dense: bool) -> None:
        """Index the first `count` rows in empty slots; in parallel if all are in the box."""
        work = is_dense * count * (self.width + _CACHE_MISS_COST)
        hashed_counts = parallel_for(_fill_slots, range(count), work, self.table, self.width)
        self.table.size[:] = count, sum(hashed_counts)


def find_known_prefix(snapshot: IndexTable, rows: np.ndarray, indices: np.ndarray) -> int:
    """Write the `indices` of `rows` up to the first that `snapshot` lacks, and count them."""
    return _index_rows(snapshot, rows.ravel(), rows.shape[1], 0, False, indices)


def find_extreme_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows.argmin(0)` and `rows.argmax(0)`, from one parallel pass."""

    def scan_chunk(begin: int, end: int) -> np.ndarray:
        extreme_rows = np.full(2 * width, begin)
        _find_extreme_rows(begin, end, codes, np.tile(rows[begin], 2), extreme_rows)
        return extreme_rows.reshape(2, width)

    codes, width = rows.ravel(), rows.shape[1]
    min_rows, max_rows = np.stack(parallel_for(scan_chunk, range(len(rows)), rows.size), axis=1)
    columns = np.arange(width)
    return (
        min_rows[rows[min_rows, columns].argmin(0), columns],
        max_rows[rows[max_rows, columns].argmax(0), columns],
    )


@kernel
def _find_extreme_rows(
    begin: int, end: int, codes: IntArray, extremes: IntBuffer, extreme_rows: IntBuffer
) -> None:
    """Update `extremes` and their rows: the minimum of each column, then the maximum of each."""
    width = np.uint64(extremes.size // 2)
    for row in range(begin, end):
        for column in range(width):
            code = codes[np.uint64(row) * width + np.uint64(column)]
            if code < extremes[column]:
                extremes[column], extreme_rows[column] = code, row
            if code > extremes[width + np.uint64(column)]:
                extremes[width + np.uint64(column)] = code
                extreme_rows[width + np.uint64(column)] = row


def _compute_bounding_box(codes: np.ndarray, count: int) -> tuple[list[int], list[int]] | None:
    """Return (low, extent), with a margin for growth, or None if the box would be too sparse."""
    low, extent, rows = [], [], codes.reshape(count, -1)
    minima, maxima = (
        rows[indices, np.arange(indices.size)].tolist() for indices in find_extreme_rows(rows)
    )
    for minimum, maximum in zip(minima, maxima):
        margin = (maximum - minimum) // 4 + 1
        low.append(minimum - margin * (minimum < 0))
        extent.append(maximum + margin - low[-1] + 1)
    is_dense = math.prod(extent) <= _BASE_DENSE_SLOTS + _DENSE_SLOTS_PER_ROW * count
    return (low, extent) if is_dense and max(map(abs, low)) < 2**62 else None


@inline_function
def find_dense_slot(low: Any, extent: Any, codes: Any, offset: np.uint64) -> np.uint64:
    """Return the slot of the row at `codes[offset]`, or 0 outside the box. Tuples are accepted."""
    dense_index, is_inside = _ZERO, True
    for column in range(np.uint64(len(extent))):
        coordinate = np.uint64(codes[offset + column]) - np.uint64(low[column])
        is_inside &= bool(coordinate < np.uint64(extent[column]))
        dense_index = dense_index * np.uint64(extent[column]) + coordinate
    return dense_index + _ONE if is_inside else _ZERO


@inline_function
def find_slot(table: IndexTable, codes: IntArray, offset: np.uint64, width: int) -> np.uint64:
    """Return the slot of the row at `codes[offset]`, or the empty slot where it belongs."""
    slot = find_dense_slot(table.low, table.extent, codes, offset) if table.extent[0] else _ZERO
    if slot:
        return slot
    row_hash, factor, size = _ZERO, _ONE, np.uint64(width)
    for column in range(size):
        code, factor = np.uint64(codes[offset + column]), factor * _HASH_MULTIPLIER
        row_hash += (code ^ code >> _HALF_WORD) * factor
    first_slot, mask = _get_first_hash_slot(table), np.uint64(table.hashed_slots - 1)
    probe = ((row_hash ^ row_hash >> _HALF_WORD) * _HASH_MULTIPLIER >> _HALF_WORD) & mask
    while table.slots[first_slot + probe]:
        if are_rows_equal(
            table.codes, (table.slots[first_slot + probe] - _ONE) * size, codes, offset, width
        ):
            break
        probe = (probe + _ONE) & mask
    return first_slot + probe


@inline_function
def _get_first_hash_slot(table: IndexTable) -> np.uint64:
    return np.uint64(table.slots.size - table.hashed_slots)


@inline_function
def are_rows_equal(
    codes: IntArray, offset: np.uint64, other_codes: IntArray, other_offset: np.uint64, width: int
) -> bool:
    """Return True if the `width` codes at `offset` equal the `other_codes` at `other_offset`."""
    difference = 0
    for column in range(np.uint64(width)):
        difference |= codes[offset + column] ^ other_codes[other_offset + column]
    return difference == 0


@inline_function
def find_or_insert_row(table: IndexTable, codes: IntArray, offset: np.uint64, width: int) -> int:
    """Return the index of the row at `codes[offset]`, inserted if new, or -1 if `table` is full."""
    slot = find_slot(table, codes, offset, width)
    if table.slots[slot] == 0:
        end, is_hashed = (
            np.uint64(table.size[ROW_COUNT] * width),
            slot >= _get_first_hash_slot(table),
        )
        if end == np.uint64(table.codes.size):
            return -1
        if is_hashed and 4 * table.size[HASHED_COUNT] == table.hashed_slots:
            return -1
        for column in range(np.uint64(width)):
            table.codes[end + column] = codes[offset + column]
        table.size[ROW_COUNT] += 1
        table.size[HASHED_COUNT] += is_hashed
        table.slots[slot] = table.size[ROW_COUNT]
    return int(table.slots[slot]) - 1


@kernel
def _index_rows(
    table: IndexTable,
    codes: IntArray,
    width: int,
    done_count: int,
    may_insert: bool,
    indices: IndexBuffer,
) -> int:
    for row in range(done_count, indices.size):
        offset = np.uint64(row * width)
        if may_insert:
            index = find_or_insert_row(table, codes, offset, width)
        else:
            index = int(table.slots[find_slot(table, codes, offset, width)]) - 1
        if not 0 <= index < table.size[ROW_COUNT]:
            return row
        indices[row] = index
    return indices.size


@kernel
def _fill_slots(begin: int, end: int, table: IndexTable, width: int) -> int:
    """Assign slots to the rows of `table.codes` in [begin, end). Return how many are hashed."""
    hashed_count = 0
    for row in range(begin, end):
        slot = find_slot(table, table.codes, np.uint64(row * width), width)
        table.slots[slot] = row + 1
        hashed_count += int(slot >= _get_first_hash_slot(table))
    return hashed_count


@kernel
def remap_new_indices(targets: IndexBuffer, first_new_index: int, indices: IndexBuffer) -> None:
    """Replace each target t >= `first_new_index` by `indices[t - first_new_index]`."""
    for entry in range(targets.size):
        if targets[entry] >= first_new_index:
            targets[entry] = indices[np.uint64(targets[entry] - first_new_index)]
