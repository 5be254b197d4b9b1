"""The sink that computes a Bellman backup from each state's outcomes.

With r the part of the reward, or reward rate, that does not depend on the outcome:

    in discrete time    q = r + sum of p (reward + discount v(y)) / sum of p
    in continuous time  q = discount v(x) + duration (r + sum of p (reward + v(y) - v(x)))
"""

import math
from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.jit.matrix_free.key_maps import SetView, compute_key, get_index
from costtogo.frontend.jit.matrix_free.reductions import raise_maximum
from costtogo.runtime.kernels import inline_function, inline_with_fma

# The lanes' maxima. A minimum is the maximum of the negation. They omit infinite values, and those
# of the value itself omit terminal states.
MAX_RISE, MAX_FALL, MAX_VALUE, MAX_NEGATED_VALUE, MAX_ABS_PREVIOUS, HAS_INFINITE = range(6)
TERMINAL = 0  # in a policy. Any other entry is 1 + the index of an action.
_REWARD, _SUM, _TOTAL, _BEST_Q, _PREVIOUS = range(5)  # the float registers
_IS_FORBIDDEN, _BEST_ACTION = range(2)  # the integer registers; the second is 1 + a key
_ONE = np.uint64(1)


class BackupData(NamedTuple):
    """The arguments of a launch, which writes a value to `result` for each member of `source`."""

    source: SetView
    target: SetView
    actions: SetView
    action_codes: np.ndarray  # by index
    policy: np.ndarray
    next_values: np.ndarray  # of `target`
    result: np.ndarray
    previous_values: np.ndarray  # of `source`
    has_previous_values: bool
    discount: float
    duration: float
    min_probability: float  # outcomes up to this probability are skipped
    damping: float  # the weight of the previous value in the result
    shift: float  # is subtracted from the result


class Cursor(NamedTuple):
    """One lane's registers. The flags are compile-time constants."""

    data: BackupData
    floats: Any
    integers: Any
    maxima: Any
    is_continuous: bool
    may_forbid: bool
    may_hash: bool
    is_greedy: bool


@inline_function
def begin_state(cursor: Any, index: np.uint64) -> None:
    """Start the backup of the state with `index`."""
    data = cursor.data
    cursor.floats[_PREVIOUS] = data.previous_values[index] if data.has_previous_values else 0.0
    cursor.floats[_REWARD] = cursor.floats[_SUM] = cursor.floats[_TOTAL] = 0.0
    cursor.floats[_BEST_Q], cursor.integers[_BEST_ACTION] = -math.inf, 0


@inline_function
def is_outcome_needed(cursor: Any, p: float) -> bool:
    """Return False if `p` is negligible or the current pair is forbidden."""
    is_forbidden = cursor.may_forbid and cursor.integers[_IS_FORBIDDEN] != 0
    return p > cursor.data.min_probability and not is_forbidden


@inline_function
def forbid_action(cursor: Any, p: float) -> None:
    """Mark the current pair as forbidden."""
    cursor.integers[_IS_FORBIDDEN] = 1


@inline_function
def add_reward(cursor: Any, reward: float) -> None:
    """Set the current pair's r."""
    cursor.floats[_REWARD] = reward


@inline_with_fma
def add_outcome(cursor: Any, p: float, code: tuple, reward: float) -> None:
    """Add an outcome to the current pair."""
    data = cursor.data
    key = compute_key(data.target.keys, code, cursor.may_hash)
    if cursor.may_forbid and key > data.target.last_key:  # a later outcome forbids the pair
        key = data.target.last_key
    value = data.next_values[get_index(data.target, key)]
    weight = 1.0 if cursor.is_continuous else data.discount
    cursor.floats[_SUM] += p * (reward + weight * value)
    cursor.floats[_TOTAL] += p


@inline_function
def end_pair(cursor: Any, code: tuple) -> None:
    """Finish the pair with action `code`. Among equal Q-values, the first is the best."""
    data, floats, integers = cursor.data, cursor.floats, cursor.integers
    if cursor.is_continuous:
        drift = floats[_REWARD] + floats[_SUM] - floats[_TOTAL] * floats[_PREVIOUS]
        q = data.discount * floats[_PREVIOUS] + data.duration * drift
    else:
        q = floats[_REWARD] + floats[_SUM] / floats[_TOTAL]
    floats[_SUM] = floats[_TOTAL] = 0.0
    if not cursor.is_greedy:
        floats[_BEST_Q] = q
    elif cursor.may_forbid and integers[_IS_FORBIDDEN] != 0:
        integers[_IS_FORBIDDEN] = 0
    elif (q > floats[_BEST_Q]) | (integers[_BEST_ACTION] == 0):
        floats[_BEST_Q] = q
        integers[_BEST_ACTION] = np.int64(compute_key(data.actions.keys, code, cursor.may_hash)) + 1


@inline_function
def end_state(cursor: Any, index: np.uint64) -> None:
    """Store the value of the nonterminal state with `index` and, if greedy, its action."""
    data, value = cursor.data, cursor.floats[_BEST_Q]
    if cursor.is_greedy:
        key = np.uint64(cursor.integers[_BEST_ACTION] - 1)
        data.policy[index] = get_index(data.actions, key) + _ONE
    if _record_change(cursor, value):
        raise_maximum(cursor.maxima, MAX_VALUE, value)
        raise_maximum(cursor.maxima, MAX_NEGATED_VALUE, -value)
        value += data.damping * (cursor.floats[_PREVIOUS] - value)
    data.result[index] = value - data.shift


@inline_function
def end_terminal_state(cursor: Any, index: np.uint64, reward: float) -> None:
    """Store `reward` as the value of the terminal state with `index`."""
    if cursor.is_greedy:
        cursor.data.policy[index] = TERMINAL
    _record_change(cursor, reward)
    cursor.data.result[index] = reward


@inline_function
def _record_change(cursor: Any, value: float) -> bool:
    maxima, previous_value = cursor.maxima, cursor.floats[_PREVIOUS]
    if not value > -math.inf:
        maxima[HAS_INFINITE] = 1.0
        return False
    raise_maximum(maxima, MAX_RISE, value - previous_value)
    raise_maximum(maxima, MAX_FALL, previous_value - value)
    raise_maximum(maxima, MAX_ABS_PREVIOUS, abs(previous_value))
    return True
