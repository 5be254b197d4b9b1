"""Sensitivity of a solution to the caps that make its state space finite."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from costtogo.errors import ModelError, suggest_name
from costtogo.frontend.parameters import get_parameter_defaults, replace_parameters
from costtogo.model.problem import Problem
from costtogo.runtime.backends import get_backend
from costtogo.runtime.validation import is_number
from costtogo.solvers.api import solve
from costtogo.solvers.results.description import resolve_start_state
from costtogo.solvers.results.solution import Solution
from costtogo.solvers.results.values import START

_WIDENING_FACTOR = 1.5


class TruncationCheck(NamedTuple):
    """The result of `check_truncation`. It compares the states of both models at stage 0."""

    caps: dict[str, tuple[Any, Any]]  # {name: (original, widened)}
    narrow: Solution
    wide: Solution
    start: Any  # the state that `value_moved` is about
    values: dict[Any, tuple[float, float]]  # {state: (before, after)}, where the value moved
    actions: dict[Any, tuple[Any, Any]]  # the same, where the old action is no longer a best one
    value_moved: bool
    share: float  # occupancy of the states in `actions` under the original policy

    @property
    def policy_moved(self) -> bool:
        """Whether the original action is suboptimal in some state of the wider model."""
        return bool(self.actions)

    def __repr__(self) -> str:
        return get_backend("format_repr")(self)

    def _repr_html_(self) -> str:
        return get_backend("format_html")(self)


def check_truncation(problem: Problem, /, *caps: str, **widened: Any) -> TruncationCheck:
    """Solve `problem` again with wider caps, and compare the solutions.

    Each of `caps` names a parameter to multiply by 1.5. `widened` gives new values explicitly.
    """
    wider = widen_problem(problem, caps, widened)
    # The comparison lists the states, and needs their occupancy.
    narrow, wide = (solve(model, matrix_free=False) for model in (problem, wider[0]))
    return compare_solutions(narrow, wide, wider[1])


def widen_problem(
    problem: Problem, caps: tuple[str, ...], widened: dict[str, Any]
) -> tuple[Problem, dict[str, tuple[Any, Any]]]:
    """Return `problem` with `caps` and `widened` applied, and {name: (original, widened)}."""
    if not isinstance(problem, Problem):
        raise ModelError(
            "A truncation check needs the Problem itself, to build it with other caps; "
            f"got {type(problem).__name__}."
        )
    defaults = get_parameter_defaults(type(problem))
    if not (caps or widened):
        raise ModelError(f"Name the caps to widen. The parameters are {', '.join(defaults)}.")
    new_values = {}
    for name in (*caps, *widened):
        if name not in defaults:
            name, class_name = str(name), type(problem).__name__
            raise ModelError(
                f"{class_name} has no parameter {name!r}. {suggest_name(name, defaults)}"
            )
        new_values[name] = (
            widened[name] if name in widened else _widen_cap(name, getattr(problem, name, 1))
        )
    return replace_parameters(problem, new_values), {
        name: (getattr(problem, name), v) for name, v in new_values.items()
    }


def _widen_cap(name: str, cap: Any) -> Any:
    if isinstance(cap, tuple) and cap:
        return getattr(cap, "_make", tuple)([_widen_cap(name, component) for component in cap])
    if not (is_number(cap) and 0 < abs(float(cap)) < math.inf):
        raise ModelError(f"{name} is {cap!r}, so its wider value must be given: {name}=VALUE.")
    wider = _WIDENING_FACTOR * float(cap)
    return int(math.copysign(math.ceil(abs(wider)), wider)) if float(cap).is_integer() else wider


def compare_solutions(
    narrow: Solution, wide: Solution, caps: dict[str, tuple[Any, Any]], x: Any = START
) -> TruncationCheck:
    """Compare the `narrow` and `wide` solutions, ordering states by occupancy from `x`."""
    x, tolerance = resolve_start_state(narrow, x)[0], narrow.tolerance
    wide_index_by_state, states = dict(zip(wide.states, itertools.count())), list(narrow.states)
    wide_indices = np.fromiter(
        map(wide_index_by_state.get, states, itertools.repeat(-1)), int, len(states)
    )
    shared_indices = np.flatnonzero(wide_indices >= 0)

    def are_separated(first_interval: Any, second_interval: Any) -> Any:
        """Return whether the gap between the two intervals exceeds the relative tolerance."""
        with np.errstate(invalid="ignore"):
            gap = np.fmax(
                first_interval[0] - second_interval[1], second_interval[0] - first_interval[1]
            )
            return gap > tolerance * np.nan_to_num(
                np.minimum(np.abs(first_interval[0]), np.abs(second_interval[0]))
            )

    narrow_bounds = (narrow.lower, narrow.upper)
    wide_bounds = (wide.lower[wide_indices], wide.upper[wide_indices])
    value_changed = shared_indices[are_separated(narrow_bounds, wide_bounds)[shared_indices]]
    action_changed = _find_suboptimal_states(narrow, wide, states, shared_indices, wide_indices)
    occupancy = np.zeros(len(states))
    if value_changed.size or action_changed.size:
        distribution = narrow.occupancy(x)
        occupancy = (
            distribution.probabilities
            if distribution.states is narrow.states
            else np.array([*map(distribution.get, states)])
        )
    value_changed, action_changed = (
        n[np.argsort(-occupancy[n], kind="stable")] for n in (value_changed, action_changed)
    )
    value_pairs = zip(
        narrow.values[value_changed].tolist(), wide.values[wide_indices[value_changed]].tolist()
    )
    values = dict(zip(map(states.__getitem__, value_changed.tolist()), value_pairs))
    actions = {
        states[n]: (narrow.action(states[n]), wide.action(states[n])) for n in action_changed
    }
    value_moved = bool(are_separated(narrow.bounds(x), wide.bounds(x)))
    share = float(occupancy[action_changed].sum())
    return TruncationCheck(caps, narrow, wide, x, values, actions, value_moved, share)


def _find_suboptimal_states(
    narrow: Solution,
    wide: Solution,
    states: list[Any],
    shared_indices: np.ndarray,
    wide_indices: np.ndarray,
) -> np.ndarray:
    """Return those `shared_indices` whose action in `narrow` is not optimal in `wide`."""
    used_actions, inverse = np.unique(narrow.policy[shared_indices], return_inverse=True)
    wide_actions = [
        u if u < 0 else wide.model.actions.find_index(narrow.model.actions[u]) for u in used_actions
    ]
    # NaN where the wide model has no such action.
    taken_actions = np.array(wide_actions, float)[inverse]
    differing = shared_indices[taken_actions != wide.policy[wide_indices[shared_indices]]]
    is_suboptimal = [
        narrow.action(states[n]) not in wide.best_actions(states[n]) for n in differing
    ]
    return differing[np.array(is_suboptimal, bool)]
