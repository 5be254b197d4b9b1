"""The sink that tabulates a given policy, and checks that each of its actions is feasible."""

from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.jit.checked_arithmetic import require
from costtogo.frontend.jit.matrix_free.key_maps import NO_KEY, SetView, find_key, get_index
from costtogo.runtime.kernels import inline_function

_SELECTED_KEY, _IS_FORBIDDEN, _IS_FEASIBLE = range(3)  # the registers
_ONE = np.uint64(1)


class SelectionData(NamedTuple):
    """The arguments of a launch, which writes an entry of `policy` for each member of `source`."""

    source: SetView
    actions: SetView
    action_codes: np.ndarray  # by index
    policy: np.ndarray  # holds the actions to check, unless the policy is compiled


class Cursor(NamedTuple):
    """One lane's registers."""

    data: SelectionData
    registers: Any


@inline_function
def select_action(cursor: Any, code: tuple) -> None:
    """Take the action `code` in the current state."""
    key = find_key(cursor.data.actions.keys, code)
    require(key != NO_KEY)
    cursor.registers[_SELECTED_KEY], cursor.registers[_IS_FEASIBLE] = np.int64(key), 0


@inline_function
def is_selected(cursor: Any, code: tuple) -> bool:
    """Return True if the current state takes the action `code`."""
    return bool(find_key(cursor.data.actions.keys, code) == _get_selected_key(cursor))


@inline_function
def _get_selected_key(cursor: Any) -> np.uint64:
    return np.uint64(cursor.registers[_SELECTED_KEY])


@inline_function
def is_outcome_needed(cursor: Any, p: float) -> bool:
    """Return False if `p` is zero or the current pair is forbidden."""
    return p != 0 and cursor.registers[_IS_FORBIDDEN] == 0


@inline_function
def forbid_action(cursor: Any, p: float) -> None:
    """Mark the current pair as forbidden."""
    cursor.registers[_IS_FORBIDDEN] = 1


@inline_function
def add_reward(cursor: Any, reward: float) -> None:
    """Ignore a finite reward."""


@inline_function
def add_outcome(cursor: Any, p: float, code: tuple, reward: float) -> None:
    """Ignore an outcome with a finite reward."""


@inline_function
def end_pair(cursor: Any, code: tuple) -> None:
    """Accept the selected action, which must not be forbidden."""
    require(cursor.registers[_IS_FORBIDDEN] == 0)
    cursor.registers[_IS_FEASIBLE] = 1


@inline_function
def end_state(cursor: Any, index: np.uint64) -> None:
    """Store the action of the state with `index`, which must be among its actions."""
    require(cursor.registers[_IS_FEASIBLE] != 0)
    data = cursor.data
    data.policy[index] = get_index(data.actions, _get_selected_key(cursor)) + _ONE
