"""The sink that validates outcomes, and adds their successors and actions to sets.

A later outcome may forbid an action. So a first pass over a pair's outcomes only validates them,
and a second pass adds the successors if any is new.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.jit import native
from costtogo.frontend.jit.checked_arithmetic import require
from costtogo.frontend.jit.matrix_free.cpu_primitives import Lanes, atomic_add, atomic_or
from costtogo.frontend.jit.matrix_free.key_maps import (
    NO_KEY,
    WORD_SHIFT,
    KeyMap,
    SetView,
    find_key,
    get_key_bit,
)
from costtogo.frontend.jit.matrix_free.reductions import raise_maximum
from costtogo.frontend.limits import MAX_OUTCOMES_PER_STATE
from costtogo.model.validation import get_row_sum_tolerance
from costtogo.runtime.kernels import inline_function

# A backup may skip outcomes up to this probability, and allow for them in its error bound.
RARE_PROBABILITY = 2.0**-56
# The lanes' maxima, over pairs and then over terminal states.
(
    MAX_GAIN,  # the expected positive part of the reward
    MAX_LOSS,  # the expected negative part
    MAX_TOTAL,  # the sum of the probabilities or rates
    MAX_OUTCOMES,
    MAX_RARE_MASS,
    MAX_RARE_REWARD,  # the sum of p * |reward| over rare outcomes
    MAX_EDGE_REWARD,  # the same over the outcomes at the edge of a truncated tail
    HAS_FORBIDDEN,
    MAX_TERMINAL_REWARD,
    MAX_TERMINAL_COST,
) = range(10)
# The lanes' sums, and then the other integer registers.
# CHOICE_COUNT is the number of states with several actions.
PAIR_COUNT, OUTCOME_COUNT, TERMINAL_COUNT, CHOICE_COUNT = range(SUM_COUNT := 4)
_STATE_PAIRS, _STATE_OUTCOMES, _PAIR_OUTCOMES = range(4, 7)
_IS_FORBIDDEN, _HAS_NEW, _IS_ADDING, _IS_OVERFLOWING = range(7, 11)
# The float registers, for the current pair.
_TOTAL, _NET_REWARD, _GROSS_REWARD, _RARE_MASS, _RARE_REWARD, _EDGE_REWARD = range(6)
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class GrowingView(NamedTuple):
    """A set that accepts new members. The codes of those without a key are listed in `overflow`."""

    keys: KeyMap
    masks: np.ndarray
    overflow: np.ndarray
    overflow_size: int  # of that array
    overflow_count: np.ndarray  # one element: the number of rows, which may exceed the capacity


class DiscoveryData(NamedTuple):
    """The arguments of a launch, which expands the members of `source` that are not `expanded`."""

    source: SetView
    expanded: np.ndarray
    target: GrowingView  # may share its masks with `source`
    actions: GrowingView
    edge_probability: float  # outcomes up to this probability are the last that a tail retains


class Cursor(NamedTuple):
    """One lane's registers."""

    data: DiscoveryData
    floats: Any
    integers: Any
    maxima: Any
    is_continuous: bool
    has_actions: bool  # False in post-decision states


@inline_function
def is_outcome_needed(cursor: Any, p: float) -> bool:
    """Return False if `p` is zero or the current pair is forbidden."""
    if p == 0 or cursor.integers[_IS_FORBIDDEN] != 0:
        return False
    cursor.integers[_PAIR_OUTCOMES] += 1
    cursor.floats[_TOTAL] += p if p > 0 else math.nan
    return True


@inline_function
def forbid_action(cursor: Any, p: float) -> None:
    """Mark the current pair as forbidden by an outcome of probability `p`."""
    require(cursor.has_actions)
    cursor.integers[_IS_FORBIDDEN], cursor.maxima[HAS_FORBIDDEN] = 1, 1.0
    if p <= RARE_PROBABILITY:
        cursor.maxima[MAX_RARE_REWARD] = math.inf


@inline_function
def add_reward(cursor: Any, reward: float) -> None:
    """Add `reward`, which is already weighted, to the current pair."""
    cursor.floats[_NET_REWARD] += reward
    cursor.floats[_GROSS_REWARD] += abs(reward)


@inline_function
def add_outcome(cursor: Any, p: float, code: tuple, reward: float) -> None:
    """Record an outcome of the current pair, or in the second pass add its successor."""
    add_reward(cursor, p * reward)
    if p <= RARE_PROBABILITY:
        cursor.floats[_RARE_MASS] += p
        cursor.floats[_RARE_REWARD] += p * abs(reward)
        cursor.floats[_EDGE_REWARD] += p * abs(reward) if p <= cursor.data.edge_probability else 0.0
    target = cursor.data.target
    key = find_key(target.keys, code)
    if native.is_unlikely(not _is_member(target, key)):
        cursor.integers[_HAS_NEW] = 1
        if cursor.integers[_IS_ADDING]:
            _add_member(cursor, target, key, code)


@inline_function
def _is_member(view: GrowingView, key: np.uint64) -> bool:
    return bool(key != NO_KEY and (view.masks[key >> WORD_SHIFT] & get_key_bit(key)) != _ZERO)


@inline_function
def _add_member(cursor: Any, view: GrowingView, key: np.uint64, code: tuple) -> None:
    if key != NO_KEY:
        atomic_or(view.masks, key >> WORD_SHIFT, get_key_bit(key))
        return
    offset = atomic_add(view.overflow_count, 0, _ONE) * np.uint64(len(code))
    if offset >= np.uint64(view.overflow_size):
        cursor.integers[_IS_OVERFLOWING] = 1
        return
    for column in range(len(code)):
        view.overflow[offset + np.uint64(column)] = code[column]


@inline_function
def end_pass(cursor: Any) -> bool:
    """Finish a pass over the current pair's outcomes. Return True if it needs a second one."""
    integers, floats = cursor.integers, cursor.floats
    is_valid_first_pass = integers[_IS_FORBIDDEN] == 0 and integers[_IS_ADDING] == 0
    if is_valid_first_pass:
        _record_pair(cursor)
    integers[_IS_ADDING] = integers[_HAS_NEW] if is_valid_first_pass else 0
    integers[_HAS_NEW] = integers[_PAIR_OUTCOMES] = 0
    floats[_TOTAL] = floats[_NET_REWARD] = floats[_GROSS_REWARD] = 0.0
    floats[_RARE_MASS] = floats[_RARE_REWARD] = floats[_EDGE_REWARD] = 0.0
    return integers[_IS_ADDING] != 0


@inline_function
def _record_pair(cursor: Any) -> None:
    integers, floats, maxima = cursor.integers, cursor.floats, cursor.maxima
    count, total, gross_reward = integers[_PAIR_OUTCOMES], floats[_TOTAL], floats[_GROSS_REWARD]
    is_distribution = abs(total - 1) <= get_row_sum_tolerance(count)
    require(total < math.inf if cursor.is_continuous else is_distribution)
    integers[_STATE_PAIRS] += 1
    integers[_STATE_OUTCOMES] += count
    require(gross_reward < math.inf and integers[_STATE_OUTCOMES] <= MAX_OUTCOMES_PER_STATE)
    raise_maximum(maxima, MAX_GAIN, (gross_reward + floats[_NET_REWARD]) / 2)
    raise_maximum(maxima, MAX_LOSS, (gross_reward - floats[_NET_REWARD]) / 2)
    raise_maximum(maxima, MAX_TOTAL, total)
    raise_maximum(maxima, MAX_OUTCOMES, np.float64(count))
    raise_maximum(maxima, MAX_RARE_MASS, floats[_RARE_MASS])
    raise_maximum(maxima, MAX_RARE_REWARD, floats[_RARE_REWARD])
    raise_maximum(maxima, MAX_EDGE_REWARD, floats[_EDGE_REWARD])


@inline_function
def end_pair(cursor: Any, code: tuple) -> None:
    """Add the action `code` of the current pair, unless it is forbidden."""
    if cursor.has_actions and cursor.integers[_IS_FORBIDDEN] == 0:
        actions = cursor.data.actions
        key = find_key(actions.keys, code)
        if native.is_unlikely(not _is_member(actions, key)):
            _add_member(cursor, actions, key, code)
    cursor.integers[_IS_FORBIDDEN] = 0


@inline_function
def add_terminal_state(cursor: Any, reward: float) -> None:
    """Record a state that ends with `reward`."""
    require(reward < math.inf)
    cursor.integers[TERMINAL_COUNT] += 1
    raise_maximum(cursor.maxima, MAX_TERMINAL_REWARD, reward)
    raise_maximum(cursor.maxima, MAX_TERMINAL_COST, -reward)


@inline_function
def end_state(cursor: Any, key: np.uint64, is_terminal: bool) -> bool:
    """Mark the state `key` as expanded. Return False instead if an overflow list is full."""
    integers = cursor.integers
    if integers[_IS_OVERFLOWING]:
        return False
    require(is_terminal or integers[_STATE_PAIRS] > 0)
    integers[CHOICE_COUNT] += 1 if integers[_STATE_PAIRS] > 1 else 0
    integers[PAIR_COUNT] += integers[_STATE_PAIRS]
    integers[OUTCOME_COUNT] += integers[_STATE_OUTCOMES]
    integers[_STATE_PAIRS] = integers[_STATE_OUTCOMES] = 0
    atomic_or(cursor.data.expanded, key >> WORD_SHIFT, get_key_bit(key))
    return True


@inline_function
def add_sums(cursor: Any, lanes: Lanes) -> None:
    """Add this lane's counts to those of the launch."""
    for index in range(SUM_COUNT):
        if cursor.integers[index]:
            atomic_add(lanes.sums, index, cursor.integers[index])
