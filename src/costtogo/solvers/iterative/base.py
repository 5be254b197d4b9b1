"""The interface of iterative methods and the solver errors."""

from typing import Any

import numpy as np

from costtogo.errors import ConvergenceError, ModelError
from costtogo.runtime import memory
from costtogo.solvers.bellman.error_bounds import ValueBounds
from costtogo.solvers.bellman.protocol import BellmanOperator
from costtogo.solvers.bellman.sparse_operator import SparseBellmanOperator
from costtogo.solvers.diagnostics import Attempt
from costtogo.solvers.options import SolverOptions


class UndefinedValueError(Exception):
    """A state's value is undefined. The arguments are the state index and the cause."""


def make_overflow_error() -> ModelError:
    """Return the error for values that exceed the float64 range."""
    return ModelError("The values overflow float64. Scale the rewards or costs down.")


def make_convergence_error(
    bounds: ValueBounds, iteration_count: int | None = None
) -> ConvergenceError:
    """Return the error for `bounds` that are too wide.

    `iteration_count` is given if `max_iterations` ended the solve, and None if rounding did.
    """
    reason = "; float64 rounding prevents tighter bounds. Raise the tolerance"
    if iteration_count is not None:
        reason = f" after {iteration_count:,} iterations. Raise max_iterations, or omit method"
    max_width = np.nan_to_num(bounds.upper - bounds.lower, nan=np.inf, posinf=np.inf).max()
    message = f"The tolerance was not reached: max(upper - lower) = {max_width:.3g}{reason}."
    return ConvergenceError(message, bounds.lower, bounds.upper)


class IterativeMethod[Operator: BellmanOperator]:
    """Base class of methods that improve `v` iteratively. The caller certifies the error bounds.

    Between iterations `Tv` is T v, `residual` summarizes T v - v, and `policy` is greedy for `v`.
    The vectors and the policy have the operator's own types.
    """

    def __init__(self, bellman: Operator) -> None:
        self.bellman = bellman
        self.policy = bellman.make_initial_policy()
        self.v = bellman.make_zero_vector()
        self.Tv = bellman.apply_backup(self.v, self.policy)
        self.residual = bellman.compute_residual(self.v, self.Tv)
        self.iteration_count = 0

    def run_iteration(self, residual_tolerance: float) -> None:
        """Run one iteration. The residual's span need not fall below `residual_tolerance`."""
        self.iteration_count += 1
        self.v = self.compute_next_values(residual_tolerance)
        self.Tv = self.apply_backup()
        self.residual = self.bellman.compute_residual(self.v, self.Tv)

    def compute_next_values(self, residual_tolerance: float) -> Any:
        """Return the next `v`, by the update rule of the method."""
        raise NotImplementedError

    def apply_backup(self) -> Any:
        """Return T v, and make `policy` greedy for `v`."""
        return self.bellman.apply_backup(self.v, self.policy)

    def load_warm_start(self, options: SolverOptions) -> None:
        """Take an initial iterate from `options.warm_start`. By default a method ignores it."""

    def save_warm_start(self, options: SolverOptions) -> None:
        """Store the current iterate in `options.warm_start`, if the method can start from one."""

    def list_attempts(self) -> list[Attempt]:
        """Return the strategies that the method has chosen between, for the diagnostics."""
        return []

    @property
    def mixes_fast(self) -> bool:
        """Whether policy sweeps are known to reduce the residual quickly."""
        return False

    @property
    def may_stop(self) -> bool:
        """False until the method's own stopping rule holds, however tight the bounds are."""
        return True

    @property
    def is_stalled(self) -> bool:
        """Whether further iterations would make no progress."""
        return False


class MatrixMethod(IterativeMethod[SparseBellmanOperator]):
    """Base class of methods that read the stored matrix, or treat vectors as NumPy arrays."""

    v: np.ndarray
    Tv: np.ndarray
    policy: np.ndarray

    def __init__(self, bellman: SparseBellmanOperator) -> None:
        if not bellman.supports_matrix_methods:
            raise ModelError(
                f"{type(self).__name__} needs an operator with supports_matrix_methods=True, got "
                f"{type(bellman).__name__}. Use value iteration or modified policy iteration."
            )
        super().__init__(bellman)
        self.changed_count = self.v.size  # states whose action changed in the last iteration

    def run_iteration(self, residual_tolerance: float) -> None:
        previous_policy = memory.copy_array(self.policy)
        super().run_iteration(residual_tolerance)
        self.changed_count = int(np.count_nonzero(self.policy != previous_policy))
