"""The transition matrix P of a policy, with its rows contiguous in memory.

In the MDP the rows of a policy are scattered, and reading them is several times slower. Successive
policies differ in few states, so only the changed rows are copied again.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from costtogo.model.sparse_mdp import (
    SparseMDP,
    StateActionIndex,
    TransitionMatrix,
    compute_row_expectation,
    get_pair_span,
    get_successor,
    prefetch_entry,
    prefetch_row,
)
from costtogo.runtime import memory
from costtogo.runtime.arrays import (
    EMPTY_INDICES,
    FloatArray,
    FloatBuffer,
    Index,
    IndexArray,
    IndexBuffer,
    as_read_only,
    prefetch_element,
)
from costtogo.runtime.kernels import inline_function, kernel, on_demand_kernel
from costtogo.runtime.threads import BALANCED_WORK, parallel_for

_NO_PAIR = 2**32 - 1
_LONG_ROW_LENGTH, _CACHE_ENTRY_COUNT = 12, 100_000
_PREFETCH_DISTANCE, _BLOCK_SIZE = 8, 128
_CACHE_MISS_COST = 30  # latency of loading a scattered row, in matrix entries read


class CSRView(NamedTuple):
    """CSR with gaps: row i has the entries [begin[i], end[i]) of `rows`, and data offset i."""

    begin: IndexArray
    end: IndexArray
    rows: TransitionMatrix


class PolicyMatrix:
    """The matrix P and the rewards of a policy, for use with finite vectors only.

    A nonempty `order` permutes the states: state order[i] becomes row i, and `position` is the
    inverse permutation.
    """

    def __init__(
        self, process: SparseMDP, discount: float, order: np.ndarray = EMPTY_INDICES
    ) -> None:
        self._process, self.discount, self.order = process, discount, order
        n = process.n_states
        self.position = np.arange(n, dtype=np.uint32)
        if order.size:
            self.position[order] = self.position.copy()
        self._policy = memory.allocate_full(n, _NO_PAIR, np.uint32)
        self._begin, self._end = memory.allocate_full((2, n), 0, np.uint32)
        self._changed, self.reward = memory.allocate_empty(n, np.uint32), memory.allocate_empty(n)
        self.entry_count = 0  # used capacity, including gaps
        rows = process.rows
        self._reads_in_place = order.size == 0 and _can_read_in_place(process)
        self._data_offset = memory.allocate_empty(
            n if self._reads_in_place and rows.data_offset.size else 0, np.uint32
        )
        self._indices, self._data = np.empty(0, np.uint32), np.empty(0)
        self._update_view(
            TransitionMatrix(
                rows.indptr, rows.indices, rows.probability, as_read_only(self._data_offset)
            )
        )

    def _update_view(self, rows: TransitionMatrix) -> None:
        self.csr_view = CSRView(as_read_only(self._begin), as_read_only(self._end), rows)

    def set_policy(self, policy: np.ndarray) -> np.ndarray:
        """Update the matrix to `policy`, and return the states whose pair changed."""
        changed = self._changed[: _find_changed_states(policy, self._policy, self._changed)]
        if changed.size and self._reads_in_place:
            source, pointers = (self._process.pairs, self._process.rows), (self._begin, self._end)
            self.entry_count += _update_row_pointers(
                changed, policy, *source, *pointers, self._data_offset, self.reward
            )
        elif changed.size:
            self._gather_rows(changed)
        return changed

    def _gather_rows(self, changed: np.ndarray) -> None:
        n, pairs, rows = self.position.size, self._process.pairs, self._process.rows
        if 3 * changed.size < n:
            self.entry_count = self._allocate_rows(changed, self.entry_count)
        if 3 * changed.size >= n or self.entry_count > self._indices.size:
            changed, self._end[:] = np.arange(n, dtype=np.uint32), self._begin
            self.entry_count = self._allocate_rows(self.order if self.order.size else changed, 0)
            if self.entry_count > self._indices.size:
                capacity = self.entry_count + self.entry_count // 4
                self._indices = memory.allocate_empty(capacity, np.uint32)
                self._data = memory.allocate_empty(capacity)
                self._update_view(
                    TransitionMatrix.from_arrays(EMPTY_INDICES, self._indices, self._data)
                )
        source = changed, self.position, self._policy, pairs, rows
        destination = self._begin, self._end, self._indices, self._data, self.reward
        work = changed.size * (_CACHE_MISS_COST + 3 * self.entry_count // n)
        parallel_for(_copy_rows, range(changed.size), work, *source, *destination)

    def _allocate_rows(self, states: np.ndarray, used_count: int) -> int:
        source = self._process.pairs, self._process.rows
        # Padding short rows to one length makes the inner loop's exit branch predictable.
        mean_length = self._process.mean_row_length
        min_length = (
            math.ceil(mean_length)
            if math.ceil(mean_length) <= min(1.25 * mean_length, _LONG_ROW_LENGTH)
            else 0
        )
        return _allocate_rows(
            states,
            self.position,
            self._policy,
            *source,
            min_length,
            used_count,
            self._begin,
            self._end,
        )

    def apply_policy(
        self, v: np.ndarray, reward: np.ndarray | None = None
    ) -> tuple[np.ndarray, float]:
        """Return r + discount * P v and the span of its difference from `v`.

        r is `reward`, by default the policy's reward.
        """
        result = np.empty_like(v)
        reward = self.reward if reward is None else reward
        lows, highs = zip(*self._multiply_rows(reward, self.discount, v, result))
        return result, max(highs) - min(lows)

    def apply_system_matrix(self, x: np.ndarray, result: np.ndarray) -> None:
        """Write (I - discount * P) x to `result`."""
        self._multiply_rows(x, -self.discount, x, result)

    def _multiply_rows(
        self, offset: np.ndarray, factor: float, v: np.ndarray, result: np.ndarray
    ) -> list[tuple[float, float]]:
        """Write `offset` + `factor` * P v to `result`. Return each chunk's range of result - v."""
        work = self.csr_view.rows.estimate_work(self.entry_count)
        return parallel_for(
            _apply_policy,
            range(v.size),
            work,
            *(self.csr_view, offset, factor, v, result),
            cumulative_work=self._cumulative_lengths if work > BALANCED_WORK else None,
        )

    @cached_property
    def _cumulative_lengths(self) -> np.ndarray:
        """The entries before each row under one policy, as an estimate for all later ones."""
        return np.append(0, np.cumsum(self._end - self._begin, dtype=np.int64))

    def multiply_transposed(self, distribution: np.ndarray) -> np.ndarray:
        """Return the row vector discount * distribution @ P."""
        result = np.zeros_like(distribution)
        _multiply_transposed(self.csr_view, self.discount, distribution, result)
        return result


def _can_read_in_place(process: SparseMDP) -> bool:
    """Return True for dense rows, long rows with shared data, and few rows with good locality."""
    rows, has_few_rows = process.rows, process.rows.n_rows <= 2 * process.n_states
    has_locality = process.pairs.row.size == 0 or rows.n_entries <= _CACHE_ENTRY_COUNT
    shares_long_rows = rows.data_offset.size > 0 and process.mean_row_length >= _LONG_ROW_LENGTH
    return rows.indices.size == 0 or shares_long_rows or (has_few_rows and has_locality)


@kernel
def _find_changed_states(
    policy: IndexArray, cached_policy: IndexBuffer, changed: IndexBuffer
) -> int:
    """Update `cached_policy`, write the states that differed to `changed`, and count them."""
    count = np.uint64(0)
    for block in range(0, policy.size, _BLOCK_SIZE):
        states = range(np.uint32(block), np.uint32(min(block + _BLOCK_SIZE, policy.size)))
        differences = 0
        for state in states:
            differences |= policy[state] != cached_policy[state]
        if differences:
            for state in states:
                changed[count] = state
                count += np.uint64(policy[state] != cached_policy[state])
                cached_policy[state] = policy[state]
    return int(count)


@kernel
def _update_row_pointers(
    changed: IndexArray,
    policy: IndexArray,
    pairs: StateActionIndex,
    rows: TransitionMatrix,
    begin: IndexBuffer,
    end: IndexBuffer,
    data_offset: IndexBuffer,
    reward: FloatBuffer,
) -> int:
    """Point the `changed` states at their rows in the MDP. Return the change in the entry count."""
    added_count = np.int64(0)
    for state in changed:
        added_count -= np.int64(end[state] - begin[state])
        begin[state], end[state], row_offset = get_pair_span(pairs, rows, policy[state])
        added_count += np.int64(end[state] - begin[state])
        reward[state] = pairs.reward[policy[state]]
        if data_offset.size:
            data_offset[state] = row_offset
    return int(added_count)


@kernel
def _allocate_rows(
    states: IndexArray,
    position: IndexArray,
    policy: IndexArray,
    pairs: StateActionIndex,
    rows: TransitionMatrix,
    min_length: int,
    used_count: int,
    begin: IndexBuffer,
    end: IndexBuffer,
) -> int:
    """Reuse each row's slot if the new row fits, or else append one. Return the used capacity."""
    for state in states:
        source_begin, source_end, _ = get_pair_span(pairs, rows, policy[state])
        row = position[state]
        length = max(np.int64(source_end - source_begin), np.int64(min_length))
        if length > end[row] - begin[row]:
            begin[row] = used_count
            used_count += int(length)
        end[row] = begin[row] + length
    return used_count


@kernel
def _copy_rows(
    first_index: int,
    end_index: int,
    changed: IndexArray,
    position: IndexArray,
    policy: IndexArray,
    pairs: StateActionIndex,
    rows: TransitionMatrix,
    begin: IndexArray,
    end: IndexArray,
    indices: IndexBuffer,
    data: FloatBuffer,
    reward: FloatBuffer,
) -> None:
    for index in range(first_index, end_index):
        prefetch_row(pairs, rows, policy[changed[min(index + _PREFETCH_DISTANCE, end_index - 1)]])
        pair, row = policy[changed[index]], position[changed[index]]
        reward[row] = pairs.reward[pair]
        source_begin, source_end, data_offset = get_pair_span(pairs, rows, pair)
        entry, output_entry = np.uint64(source_begin), np.uint64(begin[row])
        while entry < source_end:
            indices[output_entry] = position[get_successor(rows, source_begin, entry)]
            data[output_entry] = rows.probability[entry - data_offset]
            entry += np.uint64(1)
            output_entry += np.uint64(1)
        while output_entry < end[row]:
            indices[output_entry], data[output_entry] = row, 0.0
            output_entry += np.uint64(1)


@kernel
def _apply_policy(
    first_state: int,
    end_state: int,
    matrix: CSRView,
    reward: FloatArray,
    discount: float,
    v: FloatArray,
    result: FloatBuffer,
) -> tuple[float, float]:
    states = np.uint32(first_state), np.uint32(end_state)
    if matrix.rows.data_offset.size:  # the duplicate call specializes the loop for each case
        return _apply_policy_to_states(states, matrix, reward, discount, v, result)
    return _apply_policy_to_states(states, matrix, reward, discount, v, result)


@inline_function
def _apply_policy_to_states(
    states: tuple,
    matrix: CSRView,
    reward: FloatArray,
    discount: float,
    v: FloatArray,
    result: FloatBuffer,
) -> tuple[float, float]:
    low, high = np.inf, -np.inf
    for state in range(*states):
        if matrix.rows.data_offset.size:
            prefetched_state = min(
                np.uint64(state) + np.uint64(_PREFETCH_DISTANCE), np.uint64(v.size - 1)
            )
            prefetch_element(matrix.rows.indices, matrix.begin[prefetched_state])
            prefetch_element(matrix.rows.indices, matrix.end[prefetched_state])
        else:
            prefetch_entry(matrix.rows, matrix.begin[state])
        expectation = compute_row_expectation(matrix.rows, _get_row_span(matrix, state), v)
        result[state] = reward[state] + discount * expectation
        difference = result[state] - v[state]
        low, high = min(low, difference), max(high, difference)
    return low, high


@on_demand_kernel
def _multiply_transposed(
    matrix: CSRView, discount: float, distribution: FloatArray, result: FloatBuffer
) -> None:
    for state in range(np.uint32(distribution.size)):
        begin, end, data_offset = _get_row_span(matrix, state)
        mass = discount * distribution[state]
        for entry in range(begin, end if mass else begin):
            p = matrix.rows.probability[entry - data_offset]
            result[get_successor(matrix.rows, begin, entry)] += p * mass


@inline_function
def _get_row_span(matrix: CSRView, state: Index) -> tuple[Index, Index, Index]:
    data_offset = matrix.rows.data_offset[state] if matrix.rows.data_offset.size else np.uint32(0)
    return matrix.begin[state], matrix.end[state], data_offset
