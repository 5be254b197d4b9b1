"""Concatenate the state blocks of an explorer into the arrays of a SparseMDP."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.signature import ProblemSignature
from costtogo.model import deduplication
from costtogo.model.outcomes import MergedOutcomes, describe_outcome_error, merge_outcomes
from costtogo.model.sparse_mdp import Outcomes, SparseMDP, StateActionIndex, TransitionMatrix
from costtogo.runtime.arrays import EMPTY_INDICES, FloatBuffer, IndexBuffer
from costtogo.runtime.kernels import kernel
from costtogo.runtime.memory import Allocator
from costtogo.runtime.threads import map_slices

# An array that exceeds _LARGE_BYTES is reallocated once more, with _RESERVED_BYTES of capacity.
_LARGE_BYTES, _RESERVED_BYTES = 2**24, 2**31


# In a list of probe outcomes, a larger probability belongs to a retained outcome.
_MAX_PROBE_PROBABILITY = 1e-10


class ProbeSignature(ProblemSignature):
    """Marks an exploration of omitted outcomes, whose probabilities do not sum to 1."""

    def __init__(self, signature: ProblemSignature) -> None:
        vars(self).update(vars(signature), keeps_outcomes=False)


class StateBlock(NamedTuple):
    """Consecutive expanded states. A terminal state has one pair: a zero-reward self-loop."""

    pair_counts: np.ndarray
    terminal_reward: np.ndarray
    action: np.ndarray  # per pair; -1 in terminal states
    merged: MergedOutcomes
    n_outcomes: int
    error_message: str | None  # describes the first invalid pair
    outcomes: Outcomes | None  # unmerged; set if the signature has `keeps_outcomes`

    @classmethod
    def from_outcomes(
        cls,
        pair_counts: np.ndarray,
        terminal_reward: np.ndarray,
        action: np.ndarray,
        outcomes: Outcomes,
        signature: ProblemSignature,
        allocate: Allocator = np.empty,
    ) -> "StateBlock":
        """Merge and validate the `outcomes` of states with `pair_counts` pairs each."""
        if isinstance(signature, ProbeSignature):
            merged = _merge_probe_outcomes(outcomes)
            return cls(
                pair_counts, terminal_reward, action, merged, int(outcomes.indptr[-1]), None, None
            )
        merged = merge_outcomes(outcomes, signature.is_continuous, allocate)
        error_message = (
            None
            if merged.invalid_pair is None
            else describe_outcome_error(
                outcomes, merged.invalid_pair, signature.sense, signature.is_continuous
            )
        )
        outcome_count, retained_outcomes = int(outcomes.indptr[-1]), None
        if signature.keeps_outcomes:
            retained_outcomes = Outcomes(
                outcomes.indptr.copy(), *(array[:outcome_count].copy() for array in outcomes[1:])
            )
        return cls(
            pair_counts,
            terminal_reward,
            action,
            merged,
            outcome_count,
            error_message,
            retained_outcomes,
        )

    def get_action_label(self, pair: int, actions: list[Any]) -> Any:
        """Return the element of `actions` that `pair` takes, or None if it takes no action."""
        return actions[self.action[pair]] if self.action[pair] >= 0 else None


# Takes each block in order, and returns a job that may finish with it concurrently.
type BlockConsumer = Callable[[StateBlock], Callable[[], None]]


def _merge_probe_outcomes(outcomes: Outcomes) -> MergedOutcomes:
    """Compute each pair's successor weights, and its sum of probability * |reward|."""
    outcome_count, pair_count = int(outcomes.indptr[-1]), outcomes.indptr.size - 1
    indptr, indices = np.zeros(pair_count + 1, np.uint32), np.empty(outcome_count, np.uint32)
    weights, reward_errors = np.empty(outcome_count), np.empty(pair_count)
    _merge_probes(outcomes, indptr, indices, weights, reward_errors)
    invalid_pair = (
        None if np.isfinite(reward_errors).all() else int(np.isfinite(reward_errors).argmin())
    )
    rows = TransitionMatrix.from_arrays(indptr, indices[: indptr[-1]], weights[: indptr[-1]])
    return MergedOutcomes(rows, reward_errors, reward_errors[:0], 0.0, invalid_pair)


@kernel
def _merge_probes(
    outcomes: Outcomes,
    indptr: IndexBuffer,
    indices: IndexBuffer,
    weights: FloatBuffer,
    reward_errors: FloatBuffer,
) -> None:
    """Merge consecutive probes with the same successor, as occur beyond a state bound."""
    entry_count = 0
    for pair in range(reward_errors.size):
        total, previous_successor = 0.0, -1
        for entry in range(outcomes.indptr[pair], outcomes.indptr[pair + 1]):
            weight = outcomes.probability[entry] * (
                outcomes.probability[entry] <= _MAX_PROBE_PROBABILITY
            )
            if outcomes.indices[entry] != previous_successor:
                previous_successor = indices[entry_count] = int(outcomes.indices[entry])
                weights[entry_count] = 0.0
                entry_count += 1
            weights[entry_count - 1] += weight
            total += weight * abs(outcomes.reward[entry])
        indptr[pair + 1], reward_errors[pair] = entry_count, total


class GrowableArray:
    """A dynamic array that is resized in place, so that memory never holds the model twice."""

    def __init__(self, dtype: type, *initial_values: int) -> None:
        self._array: np.ndarray = np.array(initial_values, dtype)
        self.size = len(initial_values)

    def extend(self, values: np.ndarray) -> None:
        """Append `values`."""
        begin = self.append_uninitialized(values.size)
        self.write_values(begin, values)

    def has_capacity(self, count: int) -> bool:
        """Return whether `count` more elements fit without reallocation."""
        return self.size + count <= self._array.size

    def append_uninitialized(self, count: int) -> int:
        """Append `count` elements for `write_values` to set, and return the index of the first."""
        if not self.has_capacity(count):
            self._grow_capacity(self.size + count)
        self.size += count
        return self.size - count

    def write_values(self, begin: int, values: np.ndarray, offset: int = 0) -> None:
        """Write `values` + `offset` from index `begin`. Threads may write disjoint ranges."""
        destination = self._array[begin : begin + values.size]
        if offset:
            np.add(values, offset, destination, casting="unsafe")
        else:
            destination[:] = values

    def _grow_capacity(self, min_capacity: int) -> None:
        """Reserve at least `min_capacity` elements.

        Over-allocates, since untouched pages use no memory and copying a large array is expensive.
        """
        if self._array.nbytes < _RESERVED_BYTES:
            is_large = min_capacity * self._array.itemsize > _LARGE_BYTES
            capacity = max(8 * min_capacity, is_large * _RESERVED_BYTES // self._array.itemsize)
            with contextlib.suppress(MemoryError):
                old_array, self._array = self._array, np.empty(capacity, self._array.dtype)
                map_slices(np.copyto, self._array[: self.size], old_array[: self.size])
                return
        self._array.resize(min_capacity + min_capacity // 16, refcheck=False)

    def to_array(self) -> np.ndarray:
        """Release the unused capacity and return the array."""
        self._array.resize(self.size, refcheck=False)
        return self._array


class ParallelAppender:
    """Extends `GrowableArray`s in order, and lets other threads write the new elements later."""

    def __init__(self) -> None:
        self._condition, self._writer_count = threading.Condition(threading.Lock()), 0

    def reserve_extensions(
        self, extensions: Sequence[tuple[GrowableArray, np.ndarray, int]]
    ) -> Callable[[], None]:
        """Extend each (array, values, offset), and return a job that writes values + offset."""

        def write_extensions() -> None:
            self._add_writers(1)
            try:
                for begin, (array, values, offset) in zip(begins, extensions):
                    array.write_values(begin, values, offset)
            finally:
                self._add_writers(-1)

        begins = []
        with self._condition:
            for array, values, _ in extensions:
                while self._writer_count and not array.has_capacity(values.size):
                    self._condition.wait()  # reallocation would lose the writes in progress
                begins.append(array.append_uninitialized(values.size))
        return write_extensions

    def _add_writers(self, count: int) -> None:
        with self._condition:
            self._writer_count += count
            self._condition.notify()


class SparseMatrixBuilder:
    """Accumulates state blocks, in the order of their indices, into CSR arrays."""

    def __init__(self) -> None:
        self._state_indptr, self._indptr = GrowableArray(np.uint32, 0), GrowableArray(np.uint32, 0)
        self._indices, self._probability = GrowableArray(np.uint32), GrowableArray(np.float64)
        self._reward = GrowableArray(np.float64)
        self._reward_cancellation = GrowableArray(np.float64)
        self._action, self._terminal_reward = GrowableArray(np.int32), GrowableArray(np.float64)
        self._outcome_indptr = GrowableArray(np.uint32, 0)
        self._outcome_indices = GrowableArray(np.uint32)
        self._outcome_probability = GrowableArray(np.float64)
        self._outcome_reward = GrowableArray(np.float64)
        self._appender, self._roundoff = ParallelAppender(), 0.0
        self.n_outcomes = 0

    @property
    def n_states(self) -> int:
        return self._terminal_reward.size

    @property
    def n_transitions(self) -> int:
        return max(self._indices.size, self._outcome_indices.size)

    def add_block(self, block: StateBlock) -> None:
        """Append the states of `block`."""
        self.reserve_block(block)()

    def reserve_block(self, block: StateBlock) -> Callable[[], None]:
        """Extend the arrays by the size of `block`, and return a job that writes its contents."""
        rows, reward, reward_cancellation, roundoff, _ = block.merged
        # Each array, its new values, and the offset to add to them.
        extensions = [
            (self._state_indptr, np.cumsum(block.pair_counts, dtype=np.uint32), self._reward.size),
            (self._indptr, rows.indptr[1:], self._indices.size),
            (self._indices, rows.indices, 0),
            (self._probability, rows.probability, 0),
            (self._reward, reward, 0),
            (self._action, block.action, 0),
            (self._terminal_reward, block.terminal_reward, 0),
        ]
        if reward_cancellation.size:
            extensions.append((self._reward_cancellation, self._make_cancellation_padding(), 0))
            extensions.append((self._reward_cancellation, reward_cancellation, 0))
        if (outcomes := block.outcomes) is not None:
            offsets = self._outcome_indices.size, 0, 0, 0
            extensions += zip(self._outcome_arrays, (outcomes.indptr[1:], *outcomes[1:]), offsets)
        self._roundoff = max(self._roundoff, roundoff)
        self.n_outcomes += block.n_outcomes
        return self._appender.reserve_extensions(extensions)

    def _make_cancellation_padding(self) -> np.ndarray:
        """Return a zero for each pair since the last block in which rewards cancel."""
        return np.zeros(self._reward.size - self._reward_cancellation.size)

    @property
    def _outcome_arrays(self) -> tuple[GrowableArray, ...]:
        return (
            self._outcome_indptr,
            self._outcome_indices,
            self._outcome_probability,
            self._outcome_reward,
        )

    def get_checkpoint(self) -> dict[str, int]:
        """Return the current array sizes, for `restore_checkpoint`."""
        return {
            name: array.size
            for name, array in vars(self).items()
            if isinstance(array, GrowableArray)
        }

    def restore_checkpoint(self, checkpoint: dict[str, int]) -> None:
        """Discard the blocks added since `checkpoint`."""
        for name, size in checkpoint.items():
            getattr(self, name).size = size

    def finalize_arrays(
        self, deduplicates: bool = True
    ) -> tuple[SparseMDP, np.ndarray, np.ndarray]:
        """Return the SparseMDP, each pair's action index and each state's terminal reward."""
        if self._reward_cancellation.size:
            self._reward_cancellation.extend(self._make_cancellation_padding())
        rows = TransitionMatrix.from_arrays(
            *(array.to_array() for array in (self._indptr, self._indices, self._probability))
        )
        row_indices = EMPTY_INDICES
        if deduplicates:
            rows, row_indices = deduplication.deduplicate_rows(rows)
        pairs = StateActionIndex.from_arrays(
            self._state_indptr.to_array(), self._reward.to_array(), row_indices
        )
        outcomes = Outcomes.from_arrays(
            *(outcome_array.to_array() for outcome_array in self._outcome_arrays)
        )
        retained_outcomes = outcomes if outcomes.indices.size else None
        process = SparseMDP(
            pairs,
            rows,
            self._roundoff,
            self._reward_cancellation.to_array(),
            retained_outcomes,
        )
        return process, self._action.to_array(), self._terminal_reward.to_array()
