"""The CSR transition matrix and the numeric MDP that solver kernels read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from costtogo.errors import ModelError
from costtogo.runtime.arrays import (
    EMPTY_FLOATS,
    EMPTY_INDICES,
    FloatArray,
    FloatBuffer,
    Index,
    IndexArray,
    IndexBuffer,
    as_read_only,
    prefetch_element,
)
from costtogo.runtime.kernels import (
    inline_function,
    inline_with_fma,
    inline_with_reassociation,
    kernel,
)
from costtogo.runtime.threads import parallel_for

MAX_ENTRIES = 2**31 - 1
_ONE, _PREFETCH_ROWS = np.uint64(1), 16
_CACHE_LINE_ENTRIES, _PREFETCH_ENTRIES = np.uint64(8), np.uint64(1024)


class TransitionMatrix(NamedTuple):
    """A row-stochastic matrix in compressed sparse row (CSR) format. If dense, `indices` is empty.

    Rows with equal probabilities may share storage: entry e of row r has the probability
    `probability[e - data_offset[r]]`.
    """

    indptr: IndexArray
    indices: IndexArray
    probability: FloatArray
    data_offset: IndexArray  # empty if all are zero

    @classmethod
    def from_arrays(
        cls,
        indptr: np.ndarray,
        indices: np.ndarray,
        probability: np.ndarray,
        data_offset: np.ndarray = EMPTY_INDICES,
    ) -> "TransitionMatrix":
        """Create a matrix from CSR arrays, as read-only arrays of the fields' dtypes."""
        dtypes = np.uint32, np.uint32, np.float64, np.uint32
        return cls(*map(as_read_only, (indptr, indices, probability, data_offset), dtypes))

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def n_entries(self) -> int:
        return int(self.indptr[-1])

    def estimate_work(self, entry_count: float) -> int:
        """Estimate the cost of multiplying `entry_count` entries. Dense rows are vectorized."""
        return int(entry_count if self.indices.size else entry_count * 2 / 3)

    def copy(self) -> "TransitionMatrix":
        """Return a copy that shares no memory with this matrix."""
        return TransitionMatrix.from_arrays(*(array.copy() for array in self))

    def get_row(self, row: Index) -> tuple[np.ndarray, np.ndarray]:
        """Return the successors and probabilities of `row`."""
        begin, end, data_offset = get_row_span(self, row)
        successors = self.indices[begin:end] if self.indices.size else np.arange(end - begin)
        return successors, self.probability[begin - data_offset : end - data_offset]

    def select_rows(self, row_indices: np.ndarray) -> "TransitionMatrix":
        """Return a copy of the rows at `row_indices`, without shared probabilities."""
        row_indices = as_read_only(row_indices, np.uint32)
        indptr = np.append(
            0, np.cumsum(self.indptr[row_indices + 1] - self.indptr[row_indices], dtype=np.int64)
        )
        if indptr[-1] > MAX_ENTRIES:
            raise ModelError(
                f"The rows are past the limit of {MAX_ENTRIES:,} entries, got {indptr[-1]:,}."
            )
        indices = np.empty(indptr[-1] if self.indices.size else 0, np.uint32)
        probability = np.empty(indptr[-1])

        def gather_chunk(begin: int, end: int) -> None:
            entries = slice(indptr[begin], indptr[end])
            _gather_rows(self, row_indices[begin:end], indices[entries], probability[entries])

        parallel_for(
            gather_chunk, range(row_indices.size), probability.size, cumulative_work=indptr
        )
        return TransitionMatrix.from_arrays(indptr, indices, probability)

    def to_dense(self, row_indices: np.ndarray, n_states: int) -> np.ndarray:
        """Return the rows at `row_indices` as a dense array with `n_states` columns."""
        matrix = np.zeros((len(row_indices), n_states))
        _scatter_rows(self, as_read_only(row_indices, np.uint32), n_states, matrix.ravel())
        return matrix

    def to_scipy(self, row_indices: np.ndarray, n_states: int) -> Any:
        """Return the rows at `row_indices` as a `csr_array` with `n_states` columns."""
        from scipy.sparse import csr_array

        indptr, indices, probability, _ = self.select_rows(row_indices)
        if self.indices.size == 0:
            return csr_array(probability.reshape(-1, n_states))
        csr_arrays = probability, indices.view(np.int32), indptr.view(np.int32)
        return csr_array(csr_arrays, shape=(len(row_indices), n_states))


class StateActionIndex(NamedTuple):
    """The feasible state-action pairs, sorted by state. Rewards are finite and are maximized."""

    state_indptr: IndexArray  # state s has the pairs from state_indptr[s] to state_indptr[s + 1]
    reward: FloatArray
    row: IndexArray  # each pair's row index; empty if pair i has row i

    @classmethod
    def from_arrays(
        cls, state_indptr: np.ndarray, reward: np.ndarray, row: np.ndarray = EMPTY_INDICES
    ) -> "StateActionIndex":
        """Create the index from arrays, as read-only arrays of the fields' dtypes."""
        return cls(
            as_read_only(state_indptr, np.uint32),
            as_read_only(reward, np.float64),
            as_read_only(row, np.uint32),
        )

    def get_row_indices(self, pairs: Any) -> Any:
        """Return the transition matrix rows of the pair indices `pairs`."""
        return self.row[pairs] if self.row.size else pairs


class Outcomes(NamedTuple):
    """Outcomes in CSR layout: pair i has indptr[i] to indptr[i + 1]. Successors may repeat.

    With multi-part noise, further outcome lists follow those of the pairs, and the successor index
    n_states + j means that the next draw is from the j-th of them.
    """

    indptr: IndexArray
    indices: IndexArray
    probability: FloatArray
    reward: FloatArray

    @classmethod
    def from_arrays(cls, *arrays: np.ndarray) -> "Outcomes":
        """Create outcomes from the four `arrays`, as read-only arrays of the fields' dtypes."""
        return cls(*map(as_read_only, arrays, (np.uint32, np.uint32, np.float64, np.float64)))

    def select_pairs(self, pairs: np.ndarray) -> "Outcomes":
        """Return a copy of the outcomes of `pairs`."""
        begins = self.indptr[pairs].astype(np.int64)
        counts = self.indptr[pairs + 1] - begins
        indptr = np.append(0, np.cumsum(counts))
        entries = np.arange(indptr[-1]) + np.repeat(begins - indptr[:-1], counts)
        return Outcomes.from_arrays(indptr, *(array[entries] for array in self[1:]))

    def has_varying_rewards(self) -> bool:
        """Return True if some pair's reward depends on its outcome."""
        differs = np.append(self.reward[1:] != self.reward[:-1], [False, False])
        differs[self.indptr[1:].astype(np.int64) - 1] = False
        return bool(differs.any())


@dataclass(frozen=True, eq=False)
class SparseMDP:
    """An MDP without labels, with bounds on its rounding error.

    The exact model has rows that sum to 1. Each stored probability has a relative error of at most
    `roundoff`, and each reward an error of at most `roundoff * (|reward| + reward_cancellation)`.
    """

    pairs: StateActionIndex
    rows: TransitionMatrix
    roundoff: float
    reward_cancellation: np.ndarray  # per pair, E|r| - |E r|; empty if all are zero
    # For simulation: each outcome with its reward. If None, a pair yields its expected reward.
    outcomes: Outcomes | None = None

    @property
    def n_states(self) -> int:
        return len(self.pairs.state_indptr) - 1

    @property
    def n_pairs(self) -> int:
        return len(self.pairs.reward)

    @property
    def mean_row_length(self) -> float:
        return self.rows.n_entries / self.rows.n_rows

    @cached_property
    def max_reward_cancellation(self) -> float:
        return float(self.reward_cancellation.max(initial=0.0))

    @cached_property
    def _action_counts(self) -> np.ndarray:
        return np.diff(self.pairs.state_indptr).astype(np.intp)

    @cached_property
    def max_action_count(self) -> int:
        return int(self._action_counts.max())

    def get_pair_states(self) -> np.ndarray:
        """Return the state index of each pair."""
        return self.broadcast_to_pairs(np.arange(self.n_states, dtype=np.uint32))

    def broadcast_to_pairs(self, state_values: np.ndarray) -> np.ndarray:
        """Repeat each element of `state_values` for the pairs of its state."""
        return np.repeat(state_values, self._action_counts)

    def reduce_to_states(self, reduce: np.ufunc, pair_values: np.ndarray) -> np.ndarray:
        """Reduce `pair_values` over each state's pairs with the ufunc `reduce`."""
        return reduce.reduceat(pair_values, self.pairs.state_indptr[:-1])

    def compute_gross_rewards(self) -> np.ndarray:
        """Compute each pair's expected absolute reward."""
        return np.abs(self.pairs.reward) + (
            self.reward_cancellation if self.reward_cancellation.size else 0.0
        )

    def replace_rewards(
        self, reward: np.ndarray, reward_cancellation: np.ndarray = EMPTY_FLOATS
    ) -> "SparseMDP":
        """Return an MDP with the same transitions and the per-pair `reward`."""
        pairs = StateActionIndex.from_arrays(self.pairs.state_indptr, reward, self.pairs.row)
        return SparseMDP(pairs, self.rows, self.roundoff, reward_cancellation)

    def negate_rewards(self) -> "SparseMDP":
        """Return an MDP with the same transitions and negated rewards."""
        return self.replace_rewards(-self.pairs.reward, self.reward_cancellation)

    def induce_markov_chain(self, policy: np.ndarray) -> "SparseMDP":
        """Return the Markov reward process in which state s takes the pair `policy[s]`."""
        state_indptr = np.arange(self.n_states + 1, dtype=np.uint32)
        pairs = StateActionIndex.from_arrays(
            state_indptr, self.pairs.reward[policy], self.pairs.get_row_indices(policy)
        )
        reward_cancellation = (
            self.reward_cancellation[policy]
            if self.reward_cancellation.size
            else self.reward_cancellation
        )
        return SparseMDP(pairs, self.rows, self.roundoff, reward_cancellation)


@inline_function
def get_row_span(rows: TransitionMatrix, row: Index) -> tuple[Index, Index, Index]:
    """Return the begin and end entry of `row`, and its data offset."""
    data_offset = rows.data_offset[row] if rows.data_offset.size else np.uint32(0)
    return rows.indptr[row], rows.indptr[row + np.uint32(1)], data_offset


@kernel
def _gather_rows(
    rows: TransitionMatrix, row_indices: IndexArray, indices: IndexBuffer, probability: FloatBuffer
) -> None:
    entry_count = 0
    for position, row in enumerate(row_indices):
        _prefetch_span(
            rows,
            get_row_span(rows, row_indices[min(position + _PREFETCH_ROWS, row_indices.size - 1)]),
        )
        begin, end, data_offset = get_row_span(rows, row)
        for entry in range(begin, end):
            probability[entry_count] = rows.probability[entry - data_offset]
            if indices.size:
                indices[entry_count] = rows.indices[entry]
            entry_count += 1


@kernel
def _scatter_rows(
    rows: TransitionMatrix, row_indices: IndexArray, width: int, matrix: FloatBuffer
) -> None:
    for position, row in enumerate(row_indices):
        begin, end, data_offset = get_row_span(rows, row)
        for entry in range(begin, end):
            matrix[position * width + get_successor(rows, begin, entry)] += rows.probability[
                entry - data_offset
            ]


@inline_function
def get_pair_row(pairs: StateActionIndex, pair: Index) -> Index:
    """Return the row index of `pair`."""
    return pairs.row[pair] if pairs.row.size else np.uint32(pair)


@inline_function
def get_pair_span(
    pairs: StateActionIndex, rows: TransitionMatrix, pair: Index
) -> tuple[Index, Index, Index]:
    """Return the begin and end entry of the row of `pair`, and its data offset."""
    return get_row_span(rows, get_pair_row(pairs, pair))


@inline_function
def prefetch_row(pairs: StateActionIndex, rows: TransitionMatrix, pair: Index) -> None:
    """Prefetch both ends of the row of `pair`."""
    _prefetch_span(rows, get_pair_span(pairs, rows, pair))


@inline_function
def _prefetch_span(rows: TransitionMatrix, span: tuple[Index, Index, Index]) -> None:
    begin, end, data_offset = span
    prefetch_element(rows.probability, begin - data_offset)
    prefetch_element(rows.probability, end - data_offset)
    prefetch_element(rows.indices, begin)
    prefetch_element(rows.indices, end)


@inline_function
def prefetch_ahead(rows: TransitionMatrix, begin: Index, end: Index) -> None:
    """In a sequential scan, prefetch `end - begin` entries at a fixed distance after `begin`."""
    entry = np.uint64(begin)
    while entry < end:
        prefetch_entry(rows, entry)
        entry += _CACHE_LINE_ENTRIES


@inline_function
def prefetch_entry(rows: TransitionMatrix, entry: Index) -> None:
    """Prefetch the entry at a fixed distance after `entry`."""
    prefetch_element(rows.probability, entry + _PREFETCH_ENTRIES)
    if rows.indices.size:
        prefetch_element(rows.indices, entry + _PREFETCH_ENTRIES)


@inline_function
def get_successor(rows: TransitionMatrix, begin: Index, entry: Index) -> Index:
    """Return the successor state of `entry`, in the row that starts at `begin`."""
    return rows.indices[entry] if rows.indices.size else np.uint32(entry - begin)


@inline_function
def compute_row_expectation(
    rows: TransitionMatrix, span: tuple[Index, Index, Index], values: FloatArray
) -> float:
    """Compute the expectation of `values` under the row with `span`."""
    if rows.indices.size == 0:
        return _compute_dense_dot(rows.probability, span[0], values)
    return _compute_sparse_dot(rows, span, values)


@inline_with_fma
def _compute_sparse_dot(
    rows: TransitionMatrix, span: tuple[Index, Index, Index], values: FloatArray
) -> float:
    """Use a `while` loop, since the compiler unrolls a `for` loop, which slows short rows."""
    entry, end, data_offset, total = np.uint64(span[0]), span[1], span[2], 0.0
    while entry < end:
        total += rows.probability[entry - data_offset] * values[rows.indices[entry]]
        entry += _ONE
    return total


@inline_with_reassociation
def _compute_dense_dot(probability: FloatArray, begin: Index, values: FloatArray) -> float:
    total = 0.0
    for state in range(values.size):
        total += probability[begin + state] * values[state]
    return total
