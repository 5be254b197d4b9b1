"""The sink in which a compiled model stores its pairs and outcomes, state by state."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import register_jitable

from costtogo.frontend.jit.checked_arithmetic import InterpreterFallback
from costtogo.frontend.jit.pointers import get_data_pointer
from costtogo.frontend.jit.state_index import (
    IndexCapacityError,
    IndexTable,
    StateIndexer,
    are_rows_equal,
    find_dense_slot,
    find_or_insert_row,
    find_slot,
)
from costtogo.runtime import intrinsics
from costtogo.runtime.kernels import compile_dispatcher, compiler_lock, inline_function
from costtogo.runtime.memory import allocate_empty
from costtogo.runtime.source_digests import digest_modules

# The cursor's counters. `TransitionBuffer.committed` has the first three, as of the last state.
STATE_COUNT, PAIR_COUNT, OUTCOME_COUNT, IS_FORBIDDEN, FIRST_OUTCOME, PENDING_COUNT = range(6)
_MAX_INDEX = 2**32 - 1
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class TransitionBuffer(NamedTuple):
    """The transitions of a range of states, in CSR layout."""

    committed: np.ndarray
    pair_count: np.ndarray  # for each state; 0 if it is terminal
    terminal_reward: np.ndarray
    indptr: np.ndarray  # for each pair
    action_codes: np.ndarray
    target: np.ndarray  # for each outcome
    probability: np.ndarray
    reward: np.ndarray
    pending_outcomes: np.ndarray  # the current state's outcomes whose targets are not in the box
    next_codes: np.ndarray  # for each pending outcome


class StateLookup(NamedTuple):
    """A state has an index in `known`, or else is assigned one in `new`, counted from `offset`.

    Either `known` is a snapshot with `offset` rows, or it is `new` itself and `offset` is 0.
    """

    known: IndexTable
    new: IndexTable
    offset: int
    low: tuple  # the bounding box of `known`, as tuples that can stay in registers
    extent: tuple

    @classmethod
    def from_tables(cls, known: IndexTable, new: IndexTable, offset: int) -> "StateLookup":
        """Create the lookup for the index tables `known` and `new`."""
        return cls(known, new, offset, tuple(known.low.tolist()), tuple(known.extent.tolist()))


class BufferCursor(NamedTuple):
    """Raw pointers to all that each outcome needs: counters, the buffer's arrays, and the box."""

    counters: Any
    indptr: Any
    action_codes: Any
    target: Any
    probability: Any
    reward: Any
    pending_outcomes: Any
    next_codes: Any
    outcome_capacity: np.uint64
    slots: Any
    max_known_index: np.uint64
    low: tuple
    extent: tuple


class BufferCapacityError(Exception):
    """The buffer has no capacity for the outcomes of the current state."""


def allocate_buffer(
    state_count: int, outcome_count: int, state_width: int, action_width: int
) -> TransitionBuffer:
    """Allocate every array for the worst case, since pages that are never written cost nothing.

    The arrays come from the memory pool, so that the next exploration reuses their pages.
    """
    indptr = allocate_empty(outcome_count + 1, np.uint32)
    indptr[0] = 0
    return TransitionBuffer(
        np.zeros(3, np.uint64),
        np.empty(state_count, np.uint32),
        np.empty(state_count),
        indptr,
        allocate_empty(outcome_count * action_width, np.int64),
        allocate_empty(outcome_count, np.uint32),
        allocate_empty(outcome_count),
        allocate_empty(outcome_count),
        allocate_empty(outcome_count, np.uint32),
        allocate_empty(outcome_count * state_width, np.int64),
    )


def copy_committed(source: TransitionBuffer, target: TransitionBuffer, action_width: int) -> None:
    """Copy the committed states of `source`, and leave the other pages of `target` untouched."""
    state_count, pair_count, outcome_count = source.committed.tolist()
    sizes = 3, *[state_count] * 2, pair_count + 1, pair_count * action_width, *[outcome_count] * 3
    for source_array, target_array, size in zip(source, target, sizes):
        target_array[:size] = source_array[:size]


@inline_function
def open_cursor(buffer: TransitionBuffer, lookup: StateLookup, counters: Any) -> BufferCursor:
    """Return a cursor positioned after the last committed state of `buffer`."""
    counters[PAIR_COUNT] = buffer.committed[PAIR_COUNT]
    counters[OUTCOME_COUNT] = counters[FIRST_OUTCOME] = buffer.committed[OUTCOME_COUNT]
    return BufferCursor(
        counters,
        get_data_pointer(buffer.indptr),
        get_data_pointer(buffer.action_codes),
        get_data_pointer(buffer.target),
        get_data_pointer(buffer.probability),
        get_data_pointer(buffer.reward),
        get_data_pointer(buffer.pending_outcomes),
        get_data_pointer(buffer.next_codes),
        np.uint64(buffer.target.size),
        get_data_pointer(lookup.known.slots),
        np.uint64(lookup.offset - 1 if lookup.offset else _MAX_INDEX),
        lookup.low,
        lookup.extent,
    )


@inline_function
def forbid_action(cursor: Any) -> None:
    """Mark the current pair as forbidden, so that `end_pair` discards it."""
    cursor.counters[IS_FORBIDDEN] = 1


@inline_function
def is_outcome_needed(cursor: Any, p: float) -> bool:
    """Return False if `p` is zero or the current pair is forbidden."""
    return p != 0 and cursor.counters[IS_FORBIDDEN] == 0


@inline_function
def add_outcome(cursor: BufferCursor, p: float, code: tuple, reward: float) -> None:
    """Append an outcome. A new state stays pending, since a later outcome may forbid the action."""
    counters, outcome = cursor.counters, cursor.counters[OUTCOME_COUNT]
    if outcome == cursor.outcome_capacity:
        raise BufferCapacityError
    # An empty slot wraps around to 2**64 - 1.
    index = cursor.slots[find_dense_slot(cursor.low, cursor.extent, code, _ZERO)] - _ONE
    cursor.target[outcome] = index
    cursor.probability[outcome], cursor.reward[outcome] = p, reward
    if index > cursor.max_known_index:
        _write_row(cursor.next_codes, counters[PENDING_COUNT], code)
        cursor.pending_outcomes[counters[PENDING_COUNT]] = outcome
        counters[PENDING_COUNT] += _ONE
    counters[OUTCOME_COUNT] = outcome + _ONE


@inline_function
def end_pair(cursor: BufferCursor, code: tuple) -> None:
    """Finish the pair with action `code`, or roll its outcomes back if it is forbidden."""
    counters = cursor.counters
    if counters[IS_FORBIDDEN]:
        counters[OUTCOME_COUNT], counters[IS_FORBIDDEN] = counters[FIRST_OUTCOME], 0
        while (
            counters[PENDING_COUNT]
            and cursor.pending_outcomes[counters[PENDING_COUNT] - _ONE] >= counters[OUTCOME_COUNT]
        ):
            counters[PENDING_COUNT] -= _ONE
    elif counters[OUTCOME_COUNT] == counters[FIRST_OUTCOME]:
        raise InterpreterFallback
    else:
        _write_row(cursor.action_codes, counters[PAIR_COUNT], code)
        counters[PAIR_COUNT] += _ONE
        cursor.indptr[counters[PAIR_COUNT]] = counters[FIRST_OUTCOME] = counters[OUTCOME_COUNT]


@inline_function
def _write_row(rows: Any, row: np.uint64, code: tuple) -> None:
    for column in range(len(code)):
        rows[row * np.uint64(len(code)) + np.uint64(column)] = code[column]


@functools.cache
def compile_end_state(width: int) -> Any:
    """Compile `_end_state` for `width` codes. It is cached separately, so models compile faster."""
    table = StateIndexer(width).table
    argument_type = numba.typeof(
        (allocate_buffer(0, 0, 0, 0), StateLookup.from_tables(table, table, 0))
    )
    read_arguments = intrinsics.make_value_reader(argument_type)

    @register_jitable(forceinline=True)
    def unpack_arguments(arguments: tuple) -> tuple:
        return intrinsics.borrow_arrays(read_arguments(arguments[0])) + arguments[1:]

    digest = f"{digest_modules(__name__, intrinsics.__name__)}_{width}"
    with compiler_lock:
        return compile_dispatcher(
            _end_state, digest, unpack_arguments, (0, _ZERO, _ZERO, _ZERO, False, 0.0)
        )


def _end_state(
    buffer: TransitionBuffer,
    lookup: StateLookup,
    pair_count: np.uint64,
    outcome_count: np.uint64,
    pending_count: np.uint64,
    is_terminal: bool,
    terminal_reward: float,
) -> None:
    """Commit the current state's pairs, and assign indices to the pending next states."""
    committed, codes, width, index = buffer.committed, buffer.next_codes, len(lookup.low), 0
    if pair_count == committed[PAIR_COUNT]:
        raise InterpreterFallback
    for position in range(pending_count):
        offset = position * np.uint64(width)
        if position == 0 or not are_rows_equal(
            codes, offset, codes, offset - np.uint64(width), width
        ):
            index = _find_or_insert_state(lookup, codes, offset, width)
        buffer.target[buffer.pending_outcomes[position]] = index
    state = committed[STATE_COUNT]
    buffer.pair_count[state] = 0 if is_terminal else pair_count - committed[PAIR_COUNT]
    buffer.terminal_reward[state] = terminal_reward
    committed[STATE_COUNT] = state + _ONE
    committed[PAIR_COUNT], committed[OUTCOME_COUNT] = pair_count, outcome_count


@inline_function
def _find_or_insert_state(
    lookup: StateLookup, codes: np.ndarray, offset: np.uint64, width: int
) -> int:
    known = lookup.known
    slot_value = known.slots[find_slot(known, codes, offset, width) if lookup.offset else _ZERO]
    if 0 < slot_value <= lookup.offset:
        return int(slot_value) - 1
    index = find_or_insert_row(lookup.new, codes, offset, width)
    if index < 0:
        raise IndexCapacityError
    return index + lookup.offset
