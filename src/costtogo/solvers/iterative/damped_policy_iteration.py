"""Inexact policy iteration without discounting, where a policy's linear system may be singular.

Each correction is solved with a discount of 1 - damping. The final residuals are undiscounted, so
the solution is too.
"""

import numpy as np

from costtogo.model.sparse_mdp import SparseMDP
from costtogo.runtime.threads import map_slices
from costtogo.solvers.bellman.sparse_operator import SparseBellmanOperator
from costtogo.solvers.graph.quotient import make_sink_mask
from costtogo.solvers.graph.reachability import compute_attractor_policy
from costtogo.solvers.iterative.inexact_policy_iteration import InexactPolicyIteration
from costtogo.solvers.linear.policy_evaluation import PolicySystemSolver
from costtogo.solvers.linear.policy_matrix import PolicyMatrix

_DAMPINGS = (1e-5, 1e-7, 1e-9, 1e-11)
_MIN_SOLVER_DAMPING = 1e-9
# Each discount is kept while more than the given fraction of the states change their action.
_INITIAL_DISCOUNTS, _POLICY_CHANGE_FRACTION = (0.99, 0.999), 0.1
# A policy whose linear solve needs more iterations than this is assumed to terminate very slowly.
_SLOW_SOLVE_ITERATIONS = 12
# Errors accumulate over many steps, so even an intermediate policy is evaluated to this accuracy.
_MAX_RESIDUAL_REDUCTION = 3e-3
# Sweeps that reduce the residual's 1-norm below this ratio are used for a few more policies.
_SWEEP_RESIDUAL_RATIO, _MAX_SOLVER_DEFERRALS = 0.85, 4


def add_step_cost(mdp: SparseMDP, v: np.ndarray, cost_fraction: float) -> SparseMDP:
    """Return `mdp` with `cost_fraction` * |v(x)| subtracted from each reward of state x."""
    return mdp.replace_rewards(mdp.pairs.reward - mdp.broadcast_to_pairs(cost_fraction * np.abs(v)))


class _DampedPolicyIteration(InexactPolicyIteration):
    """Base class that decreases the damping whenever it limits convergence."""

    def __init__(self, bellman: SparseBellmanOperator) -> None:
        super().__init__(bellman)
        self._dampings, self._solver_discount = list(_DAMPINGS), 1 - _DAMPINGS[0]
        self._spans, self._is_done = [np.inf], False

    @property
    def is_stalled(self) -> bool:
        return self._is_done or super().is_stalled

    def _evaluate_by_solver(
        self, solver: PolicySystemSolver, residual: np.ndarray, reduction: float
    ) -> np.ndarray:
        spans = self._spans = [*self._spans[-5:], self.residual.span]
        is_slow = spans[-1] > (spans[0] / 3 if self.changed_count else spans[-2] / 2)
        is_near = spans[-1] < 3 * self._dampings[0] * self.residual.Tv_norm
        if len(self._dampings) == 1:
            self._is_done = is_slow
        elif is_near or (is_slow and self._is_policy_nearly_stable):
            self._dampings.pop(0)
            self._solver_discount = 1 - max(self._dampings[0], _MIN_SOLVER_DAMPING)
            solver.set_discount(self._solver_discount)
        return super()._evaluate_by_solver(solver, residual, reduction)


class SSPPolicyIteration(_DampedPolicyIteration):
    """The default method for stochastic shortest path problems.

    If sweeps converge slowly, it restarts from a proper policy. If some actions have zero reward
    and policies terminate slowly, each step gets a relative cost equal to the damping: see
    `add_step_cost`.
    """

    def __init__(self, bellman: SparseBellmanOperator) -> None:
        super().__init__(bellman)
        self._original_mdp = mdp = bellman.process
        self._has_zero_reward_actions = (
            self._mean_action_count > 1 and not mdp.pairs.reward[:-1].all()
        )
        self._has_step_cost, self._deferral_count = False, 0

    def _should_defer_solver(self, v: np.ndarray) -> bool:
        """Return whether sweeps are slow only under an early policy, and only in some states."""
        if (
            self._mean_action_count == 1
            or self._deferral_count == _MAX_SOLVER_DEFERRALS
            or self._is_policy_nearly_stable
        ):
            return False
        assert isinstance(self._evaluator, PolicyMatrix)
        residual_norm = np.abs(self._evaluator.apply_policy(v)[0] - v).sum()
        return bool(residual_norm < _SWEEP_RESIDUAL_RATIO * np.abs(self.Tv - self.v).sum())

    def _switch_to_solver(self, v: np.ndarray) -> np.ndarray:
        if self._should_defer_solver(v):
            self._deferral_count += 1
            return v
        mdp, self.Tv = self.bellman.process, v
        if self._mean_action_count == 1 or self.iteration_count > 1 + self._deferral_count:
            return super()._switch_to_solver(v)
        compute_attractor_policy(mdp, make_sink_mask(mdp), self.policy)
        self._evaluator = solver = PolicySystemSolver(mdp, self._solver_discount, self._order)
        solver.set_policy(self.policy, v)
        self._min_span = np.inf
        return solver.solve(mdp.pairs.reward[self.policy], _MAX_RESIDUAL_REDUCTION)

    def _evaluate_by_solver(
        self, solver: PolicySystemSolver, residual: np.ndarray, reduction: float
    ) -> np.ndarray:
        return super()._evaluate_by_solver(
            solver, residual, min(reduction, _MAX_RESIDUAL_REDUCTION)
        )

    def _postprocess_values(self, v: np.ndarray) -> np.ndarray:
        if isinstance(self._evaluator, PolicySystemSolver) and self._mean_action_count > 1:
            self._has_step_cost |= (
                self._has_zero_reward_actions
                and self._evaluator.iteration_count > _SLOW_SOLVE_ITERATIONS
            )
            if self._has_step_cost:
                self.bellman = SparseBellmanOperator(
                    add_step_cost(self._original_mdp, v, self._dampings[0]), 1.0
                )
            self.bellman.apply_gauss_seidel(v, self.policy, self._order)
            return v
        return super()._postprocess_values(v)


class RelativePolicyIteration(_DampedPolicyIteration):
    """The default method for the average reward, where values matter only up to a constant.

    An early policy may have nearly closed subsets, whose large relative values would mislead policy
    improvement. If sweeps converge slowly, the first policies therefore solve discounted problems.
    """

    def __init__(self, bellman: SparseBellmanOperator) -> None:
        super().__init__(bellman)
        self._discounts: list[float] | None = None

    def _evaluate_by_solver(
        self, solver: PolicySystemSolver, residual: np.ndarray, reduction: float
    ) -> np.ndarray:
        previous_discounts = self._discounts
        if previous_discounts is None:
            self._discounts = [] if self._is_policy_nearly_stable else list(_INITIAL_DISCOUNTS)
        elif self.changed_count < _POLICY_CHANGE_FRACTION * self.v.size:
            self._discounts = previous_discounts[1:]
        if self._discounts != previous_discounts:
            solver.set_discount((self._discounts or [self._solver_discount])[0])
            self._min_span = np.inf
        if not self._discounts:
            return super()._evaluate_by_solver(solver, residual - np.median(residual), reduction)
        residual = self._discounts[0] * self.Tv - self.v
        return InexactPolicyIteration._evaluate_by_solver(
            self, solver, residual - np.median(residual), reduction
        )

    def _postprocess_values(self, v: np.ndarray) -> np.ndarray:
        v_max = np.max(map_slices(np.max, v))
        shifted_v = np.empty_like(v)
        map_slices(lambda part, result: np.subtract(part, v_max, result), v, shifted_v)
        return shifted_v
