"""The interface between solution methods and the Bellman optimality operator T.

    q(s, a) = r(s, a) + discount * E v(s')        (T v)(s) = max over a of q(s, a)

Rewards are maximized throughout. As with `scipy.sparse.linalg.LinearOperator`, a method asks only
for the operator's action, so an implementation need not store a transition matrix.
"""

from typing import Protocol

import numpy as np

from costtogo.solvers.bellman.residual import BellmanResidual


class StageOperator[Vector, Policy](Protocol):
    """The part of `BellmanOperator` that one stage of backward induction needs."""

    def make_initial_policy(self) -> Policy:
        """Return a new policy that takes any feasible action in each state."""

    def apply_backup(self, v: Vector, policy: Policy) -> Vector:
        """Return T v, and make `policy` greedy for `v` in place. `v` may be overwritten."""

    def to_arrays(self, v: Vector, policy: Policy) -> tuple[np.ndarray, np.ndarray]:
        """Return `v` as float64 (n,) and `policy` as unsigned integers (n,), in host memory.

        Each integer identifies a state's action. The arrays may share memory with the arguments.
        """


class BellmanOperator[Vector, Policy](StageOperator[Vector, Policy], Protocol):
    """The operator T of one MDP with n states. An implementation provides every member below.

    A `Vector` holds n values and a `Policy` n actions, in any representation: host arrays, device
    buffers or one block per process. Callers only pass them back to the operator, and read them
    through `to_arrays`. Returned scalars are reductions over all n states, so every process of a
    distributed implementation must receive the same ones.

    T must be monotone, with T(v + c) = T v + discount * c for a constant c.
    """

    discount: float
    # True only for a `SparseBellmanOperator` with a hard maximum. ILU, Gauss-Seidel, action
    # elimination, statewise refinement and graph analysis read its stored matrix.
    supports_matrix_methods: bool

    def make_zero_vector(self) -> Vector:
        """Return a new vector of n zeros."""

    def apply_backup(self, v: Vector, policy: Policy) -> Vector:
        """Return T v as a new vector, and make `policy` greedy for `v` in place."""

    def apply_policy(self, v: Vector, policy: Policy, sweep_count: int = 1) -> Vector:
        """Apply v <- r + discount * P v under `policy` `sweep_count` times, to a new vector.

        `policy` is that of the latest backup, and `v` is finite.
        """

    def compute_residual(self, v: Vector, Tv: Vector) -> BellmanResidual:
        """Return the extremes of `Tv` - `v`, of `Tv` and of |`v`|."""

    def get_rounding_bound(self, residual: BellmanResidual) -> float:
        """Return a bound on the error of each entry of the T v - v that `residual` summarizes.

        It covers the arithmetic, and the rounding of the model's rewards and probabilities.
        """


class SpanRuleOperator[Vector, Policy](BellmanOperator[Vector, Policy], Protocol):
    """A `BellmanOperator` with the queries that `SpanStoppingRule` makes."""

    def find_absorbing_states(self, max_rewards: Vector) -> np.ndarray:
        """Return indices of states that loop forever with reward 0, given T 0 as `max_rewards`.

        Their value is exactly 0, which span bounds cannot certify to a relative tolerance. The
        greedy policy of v = 0 must be optimal in them. Any subset is valid.
        """

    def compute_min_abs(self, v: Vector, shift: float, excluded_states: np.ndarray) -> float:
        """Return min |`v` + `shift`| outside `excluded_states`, or inf if that leaves no state."""
