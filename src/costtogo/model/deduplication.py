"""Deduplicate the rows of a transition matrix, or else their probability vectors.

A Bellman backup then multiplies each distinct row once. In many models, families of pairs have the
same distribution, such as all orders up to the same inventory level. In many more, every state has
the same noise probabilities.
"""

import functools

import numpy as np

from costtogo.model.sparse_mdp import TransitionMatrix, prefetch_ahead
from costtogo.runtime import memory
from costtogo.runtime.arrays import EMPTY_INDICES, Index, IndexArray, IndexBuffer, UInt64Array
from costtogo.runtime.kernels import inline_function, kernel
from costtogo.runtime.threads import get_thread_count, parallel_for, run_jobs

# The search is cost-effective for groups of at least this many equal rows. Its result is used if at
# most this fraction of the rows is distinct.
_MIN_GROUP_SIZE = 12
_MAX_DISTINCT_FRACTION = 1 / 4
# The search is skipped if more than the second fraction of this prefix of the rows is distinct.
_PREFIX_FRACTION, _MAX_DISTINCT_PREFIX_FRACTION = 1 / 48, 3 / 4
_MIN_ROW_COUNT = 5000
_SAMPLE_FACTOR = 3
_MIN_ROW_LENGTH = 8
_MAX_RUN_LENGTH = 64  # rows
_ONE = np.uint64(1)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD = np.uint64(32)


def deduplicate_rows(rows: TransitionMatrix) -> tuple[TransitionMatrix, np.ndarray]:
    """Return a smaller equivalent of `rows`, and each row's index in it (empty if unchanged)."""
    sample = sample_rows(rows)
    if deduplicated := find_distinct_rows(rows, sample):
        return deduplicated
    if deduplicated := find_distinct_probabilities(rows, sample):
        return share_probabilities(rows, *deduplicated), EMPTY_INDICES
    return rows, EMPTY_INDICES


def sample_rows(rows: TransitionMatrix) -> TransitionMatrix | None:
    """Return a random sample of `rows` for estimating duplication, or None if dense or small."""
    if rows.indices.size == 0 or (row_count := rows.n_rows) < _MIN_ROW_COUNT:
        return None
    size = int(_SAMPLE_FACTOR * row_count**0.5)
    row_indices = np.cumsum(np.random.default_rng(0).geometric(size / row_count, size)) - 1
    return rows.select_rows(row_indices[row_indices < row_count])


def find_distinct_rows(
    rows: TransitionMatrix, sample: TransitionMatrix | None
) -> tuple[TransitionMatrix, np.ndarray] | None:
    """Return a copy of the distinct `rows` and each row's index in it; None if few are equal."""
    return _find_distinct(rows) if sample and _has_many_duplicates(sample) else None


def find_distinct_probabilities(
    rows: TransitionMatrix, sample: TransitionMatrix | None
) -> tuple[TransitionMatrix, np.ndarray] | None:
    """Apply `find_distinct_rows` to the probability vectors alone, ignoring column indices."""
    is_cost_effective = (
        sample
        and rows.n_entries >= _MIN_ROW_LENGTH * rows.n_rows
        and _has_many_duplicates(_drop_indices(sample))
    )
    return _find_distinct(_drop_indices(rows)) if is_cost_effective else None


def _drop_indices(rows: TransitionMatrix) -> TransitionMatrix:
    return TransitionMatrix.from_arrays(rows.indptr, EMPTY_INDICES, rows.probability)


def share_probabilities(
    rows: TransitionMatrix, distinct: TransitionMatrix, distinct_indices: np.ndarray
) -> TransitionMatrix:
    """Return `rows`, with row r sharing the probabilities of `distinct[distinct_indices[r]]`."""
    data_offset = memory.compute_elementwise(
        lambda begin, index: begin - distinct.indptr.take(index),
        np.uint32,
        rows.indptr[:-1],
        distinct_indices,
    )
    return TransitionMatrix.from_arrays(
        rows.indptr, rows.indices, distinct.probability, data_offset
    )


def _has_many_duplicates(sample: TransitionMatrix) -> bool:
    """Return True if `sample` indicates groups of at least _MIN_GROUP_SIZE equal rows.

    In a sample of c sqrt(n) of n rows, groups of size m give about c^2 (m - 1) / 2 duplicates.
    """
    first_rows, groups = _group_equal_rows(sample)
    if (duplicate_count := groups.size - first_rows.size) < _SAMPLE_FACTOR**2 * (
        _MIN_GROUP_SIZE - 1
    ) / 2:
        return False
    return duplicate_count > 0.7 * groups.size or int((np.bincount(groups) > 1).sum()) >= 12


def _find_distinct(rows: TransitionMatrix) -> tuple[TransitionMatrix, np.ndarray] | None:
    """Group chunks of `rows`, then merge the groups. The result is independent of the chunks."""
    row_count, bits = rows.n_rows, rows.probability.view(np.uint64)
    distinct_indices = memory.allocate_empty(row_count, np.uint32)
    prefix_length = int(_PREFIX_FRACTION * row_count)
    max_groups = int(_MAX_DISTINCT_PREFIX_FRACTION * prefix_length)
    chunks = [_assign_groups(0, prefix_length, rows, bits, max_groups, distinct_indices)]
    if chunks[0][2].size == 0:
        return None
    max_groups = int(_MAX_DISTINCT_FRACTION * row_count)
    chunks += parallel_for(
        _assign_groups,
        range(prefix_length, row_count),
        bits.size,
        *(rows, bits, max_groups, distinct_indices),
        cumulative_work=rows.indptr,
    )
    if any(chunk[2].size == 0 for chunk in chunks):
        return None
    first_rows = rows.select_rows(np.concatenate([chunk[2] for chunk in chunks]))
    distinct, merged = _group_equal_rows(first_rows)
    if distinct.size > max_groups:
        return None
    index_maps = np.split(merged, np.cumsum([chunk_groups.size for _, _, chunk_groups in chunks]))
    later_chunks = zip(chunks[1:], index_maps[1:])  # the first chunk keeps its indices
    jobs = [
        functools.partial(_remap_indices, distinct_indices[a:b], chunk_groups)
        for (a, b, _), chunk_groups in later_chunks
    ]
    run_jobs(jobs, get_thread_count())
    return first_rows.select_rows(distinct), distinct_indices


def _group_equal_rows(rows: TransitionMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each group of equal `rows`, and each row's group index."""
    groups, bits = np.empty(row_count := rows.n_rows, np.uint32), rows.probability.view(np.uint64)
    return _assign_groups(0, row_count, rows, bits, row_count, groups)[2], groups


@kernel
def _remap_indices(indices: IndexBuffer, index_map: IndexArray) -> None:
    for position in range(np.uint32(indices.size)):
        indices[position] = index_map[indices[position]]


@kernel
def _assign_groups(
    begin: int,
    end: int,
    rows: TransitionMatrix,
    bits: UInt64Array,
    max_groups: int,
    groups: IndexBuffer,
) -> tuple:
    """Write the group index of each row from `begin` to `end` into `groups`, by hashing.

    Returns `begin`, `end` and the first row of each group. That array is empty if the search
    stopped because there are more than `max_groups` groups.
    """
    first_rows = latest_rows = np.empty(0, np.uint32)  # each group's first and most recent row
    position, group_count, table_size = begin, 0, 1 << 11
    candidate, run_length = 0, 1  # the rows from `candidate` may equal the next `run_length` rows
    while position < end:
        table_size *= 4
        first_rows = _grow_array(first_rows, table_size // 4)
        latest_rows = _grow_array(latest_rows, table_size // 4)
        hash_table = np.zeros(table_size, np.uint32)  # holds group indices plus 1
        for existing_group in range(group_count):
            hash_table[
                _find_slot(hash_table, first_rows, rows, bits, first_rows[existing_group])
            ] = existing_group + 1
        while position < end and 4 * group_count < table_size:
            row, run_length = np.uint32(position), min(run_length, end - position)
            if group_count and _are_rows_equal(rows, bits, row, np.uint32(candidate), run_length):
                prefetch_ahead(rows, rows.indptr[row], rows.indptr[row + np.uint32(run_length)])
                latest_rows[groups[candidate]] = position
                for step in range(np.uint32(run_length)):
                    groups[row + step] = groups[np.uint32(candidate) + step]
                position = position + run_length
                candidate = candidate + run_length
                run_length = min(2 * run_length, _MAX_RUN_LENGTH)
            elif run_length > 1:
                run_length = (run_length + 3) // 4
            else:
                slot = _find_slot(hash_table, first_rows, rows, bits, row)
                if hash_table[slot] == 0:
                    if group_count == max_groups:
                        return begin, end, first_rows[:0]
                    first_rows[group_count], latest_rows[group_count] = row, position
                    group_count += 1
                    hash_table[slot] = group_count
                group = np.uint32(hash_table[slot] - 1)
                candidate = min(int(latest_rows[group]) + 1, position)
                groups[position], latest_rows[group] = group, position
                position += 1
    return begin, end, first_rows[:group_count]


@inline_function
def _grow_array(array: IndexBuffer, size: int) -> IndexBuffer:
    grown = np.empty(size, np.uint32)
    for position in range(array.size):
        grown[position] = array[position]
    return grown


@inline_function
def _find_slot(
    hash_table: IndexArray,
    first_rows: IndexArray,
    rows: TransitionMatrix,
    bits: UInt64Array,
    row: Index,
) -> np.uint64:
    """Find the slot of a row equal to `row` by linear probing, or else the first empty slot."""
    hash_value = np.uint64(0)
    for entry in range(rows.indptr[row], rows.indptr[row + _ONE]):
        successor = rows.indices[entry] if rows.indices.size else np.uint32(0)
        hash_value = (
            (hash_value >> _HALF_WORD) + hash_value + bits[entry] + successor
        ) * _HASH_MULTIPLIER
    mask = np.uint64(hash_table.size - 1)
    slot = ((hash_value >> _HALF_WORD ^ hash_value) * _HASH_MULTIPLIER >> _HALF_WORD) & mask
    while hash_table[slot] and not _are_rows_equal(
        rows, bits, row, first_rows[hash_table[slot] - _ONE], 1
    ):
        slot = (slot + _ONE) & mask
    return slot


@inline_function
def _are_rows_equal(
    rows: TransitionMatrix, bits: UInt64Array, row: Index, other_row: Index, row_count: int
) -> bool:
    """Return True if the `row_count` rows from `row` equal those from `other_row`."""
    indptr = rows.indptr
    begin = np.uint64(indptr[row])
    other_begin = np.uint64(indptr[other_row])
    difference = np.uint64(0)
    for step in range(np.uint32(1), np.uint32(row_count + 1)):
        difference |= (indptr[row + step] - begin) ^ (indptr[other_row + step] - other_begin)
    if difference:
        return False
    length = indptr[row + np.uint32(row_count)] - begin
    for entry in range(length):
        difference |= bits[begin + entry] ^ bits[other_begin + entry]
    for entry in range(length if rows.indices.size else np.uint64(0)):
        difference |= np.uint64(rows.indices[begin + entry] ^ rows.indices[other_begin + entry])
    return difference == 0
