"""Backward induction on any operator: v_k = T_k v_(k+1), from the horizon back to stage 0.

Reference: `backward_induction` in QuantEcon.py, quantecon/markov/ddp.py.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from costtogo.runtime import memory, progress
from costtogo.runtime.arrays import EPSILON
from costtogo.solvers.bellman.protocol import BellmanOperator, StageOperator
from costtogo.solvers.iterative.base import make_overflow_error


class StageError(NamedTuple):
    """Each value's error is at most `relative` * |value| + `absolute`, or 0 where `is_exact`."""

    relative: float
    absolute: np.ndarray | float
    is_exact: np.ndarray | bool = False


class StageValues:
    """The values and policy of one stage, with bounds that are computed on first access."""

    def __init__(self, values: np.ndarray, policy: np.ndarray, error: StageError) -> None:
        self.values, self.policy, self._error = values, policy, error

    @cached_property
    def _radius(self) -> np.ndarray:
        relative, absolute, is_exact = self._error
        return np.where(is_exact, 0.0, relative * compute_finite_abs(self.values) + absolute)

    @cached_property
    def lower(self) -> np.ndarray:
        """A certified lower bound on each value."""
        return self.values - self._radius

    @cached_property
    def upper(self) -> np.ndarray:
        """A certified upper bound on each value."""
        return self.values + self._radius


class UniformErrorBound:
    """The rounding error of successive stages in the sup norm, for any `BellmanOperator`."""

    def __init__(self, initial_error: float = 0.0) -> None:
        self._error = initial_error

    def __call__(self, bellman: BellmanOperator, v: Any, Tv: Any) -> StageError:
        """Return the error of `Tv`: that of `v` times the discount, plus that of one backup."""
        rounding = bellman.get_rounding_bound(bellman.compute_residual(v, Tv))
        if not math.isfinite(rounding):
            raise make_overflow_error()
        self._error = (bellman.discount * self._error + rounding) * (1 + 4 * EPSILON)
        return StageError(2 * EPSILON, self._error)  # the first term covers value +- error


def run_backward_induction[Operator: StageOperator](
    get_operator: Callable[[int], Operator],
    terminal_values: Any,
    stage_sizes: Sequence[int],
    bound_error: Callable[[Operator, Any, Any], StageError],
) -> list[StageValues]:
    """Return the stages 0 to `len(stage_sizes)` - 1, given the vector of the stage after them.

    `get_operator(k)` is T_k, whose `to_arrays` gives `stage_sizes[k]` entries. `bound_error` is
    called with T_k, v_(k+1) and v_k after each backup; `UniformErrorBound` suits any operator.
    """
    offsets = [0, *itertools.accumulate(stage_sizes)]
    all_values = memory.allocate_empty(offsets[-1])
    all_policies = memory.allocate_empty(offsets[-1], np.uint32)
    v, stages = terminal_values, []
    operator: Operator | None = None
    with (
        progress.report_progress("Solving", len(stage_sizes)) as progress_task,
        np.errstate(invalid="ignore", over="ignore"),
    ):
        for k in reversed(range(len(stage_sizes))):
            previous_operator, operator = operator, get_operator(k)
            if operator is not previous_operator:
                policy = operator.make_initial_policy()
            next_v, v = v, operator.apply_backup(v, policy)
            rows = slice(offsets[k], offsets[k + 1])
            all_values[rows], all_policies[rows] = operator.to_arrays(v, policy)
            error = bound_error(operator, next_v, v)
            stages.append(StageValues(all_values[rows], all_policies[rows], error))
            progress_task.advance()
    return stages[::-1]


def compute_finite_abs(values: np.ndarray) -> np.ndarray:
    """Return |values|, with zero for infinite values, which are exact."""
    return np.where(np.isinf(values), 0.0, np.abs(values))
