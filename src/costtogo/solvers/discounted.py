"""The discounted criterion: iterate a method until its error bounds meet the tolerance."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from costtogo.model.sparse_mdp import SparseMDP, StateActionIndex
from costtogo.runtime import progress
from costtogo.solvers.bellman.error_bounds import (
    SpanBounds,
    ValueBounds,
    compute_span_bounds,
    find_candidate_pairs,
)
from costtogo.solvers.bellman.protocol import SpanRuleOperator
from costtogo.solvers.bellman.sparse_operator import supports_matrix_methods
from costtogo.solvers.diagnostics import Attempt
from costtogo.solvers.driver import Assessment, Status, run_method
from costtogo.solvers.graph.reachability import find_positive_min_reach
from costtogo.solvers.iterative.base import (
    IterativeMethod,
    make_convergence_error,
)
from costtogo.solvers.iterative.refined_policy_iteration import RefinedPolicyIteration
from costtogo.solvers.iterative.statewise_bounds import (
    compute_statewise_bounds,
    refine_bounds,
    zero_insignificant_values,
)
from costtogo.solvers.options import SolverOptions


class AbsorbingReduction(NamedTuple):
    """An equivalent MDP with absorbing terminal states and finite values, and the map back."""

    process: SparseMDP
    original_pairs: np.ndarray | None  # model index of each pair, if some were removed
    fixed_mask: np.ndarray  # the states whose values are known exactly
    fixed_values: np.ndarray

    @classmethod
    def from_process(
        cls, process: SparseMDP, discount: float, terminal: np.ndarray, terminal_reward: np.ndarray
    ) -> "AbsorbingReduction":
        """Pay each `terminal_reward` as (1 - discount) times itself on the state's self-loop.

        Pairs that may reach an infinite terminal cost are removed where that is avoidable.
        """
        fixed_mask = terminal.copy()
        terminal_reward = (
            np.where(terminal, terminal_reward, 0.0)
            if terminal_reward.size
            else np.zeros(terminal.size)
        )
        if not terminal_reward.any():
            return cls(process, None, fixed_mask, terminal_reward[fixed_mask])
        reward, state_indptr = process.pairs.reward.copy(), process.pairs.state_indptr
        kept_pairs = None
        reward[state_indptr[:-1][terminal]] = (1 - discount) * np.nan_to_num(
            terminal_reward[terminal], neginf=0.0
        )
        row, cancellation = process.pairs.row, process.reward_cancellation
        if discount and np.isinf(terminal_reward).any():
            infeasible_states, infeasible_pairs = find_positive_min_reach(
                process, np.isinf(terminal_reward)
            )
            kept_pairs = np.flatnonzero(
                ~infeasible_pairs | infeasible_states[process.get_pair_states()]
            )
            fixed_mask |= infeasible_states
            terminal_reward[infeasible_states] = -np.inf
            state_indptr = np.searchsorted(kept_pairs, state_indptr)
            reward, row = reward[kept_pairs], process.pairs.get_row_indices(kept_pairs)
            cancellation = cancellation[kept_pairs] if cancellation.size else cancellation
        reduced_process = SparseMDP(
            StateActionIndex.from_arrays(state_indptr, reward, row),
            process.rows,
            process.roundoff,
            cancellation,
        )
        return cls(reduced_process, kept_pairs, fixed_mask, terminal_reward[fixed_mask])

    def tighten_bounds(self, discount: float, bounds: Any) -> ValueBounds:
        """Return bounds as tight as rounding allows, starting from the lifted `bounds`."""
        policy = (
            bounds.policy
            if self.original_pairs is None
            else np.searchsorted(self.original_pairs, bounds.policy)
        )
        with np.errstate(invalid="ignore"):
            initial_v = zero_insignificant_values(bounds.values, bounds.upper - bounds.lower)
        refined_solver = RefinedPolicyIteration(self.process, discount)
        policy = policy.astype(np.uint32)
        v = refined_solver.compute_optimal_values(self.process, policy, initial_v)
        return self.lift_solution(compute_statewise_bounds(refined_solver, self.process, v, policy))

    def lift_solution(self, bounds: ValueBounds) -> ValueBounds:
        """Map `bounds` to the original MDP, writing the fixed values in place."""
        for array in bounds[:3]:
            array[self.fixed_mask] = self.fixed_values
        return (
            bounds
            if self.original_pairs is None
            else bounds._replace(policy=self.original_pairs[bounds.policy])
        )


class SpanStoppingRule:
    """Stop when the span bounds meet the target tolerance in every state, or rounding dominates."""

    span: SpanBounds  # of the latest iterate
    is_certified: bool  # whether `span` meets the tolerance

    def __init__(self, method: IterativeMethod, options: SolverOptions) -> None:
        """Prepare for a new `method`, whose `v` is still zero."""
        self._options = options
        self._bellman: SpanRuleOperator = method.bellman
        self.absorbing_states = self._bellman.find_absorbing_states(method.Tv)
        policy = method.bellman.to_arrays(method.Tv, method.policy)[1]
        self._absorbing_pairs = policy[self.absorbing_states]

    def __call__(self, method: IterativeMethod) -> Assessment:
        self.span = span = compute_span_bounds(method.bellman, method.residual)
        width, options = span.width, self._options
        if not math.isfinite(width):
            return Assessment(width, False, 0.0)
        min_abs = self._compute_min_abs_value(method, (span.lower_offset + span.upper_offset) / 2)
        certified_min_abs = min_abs - width / 2
        self.is_certified = width <= options.tolerance * certified_min_abs
        is_below_rounding = options.tolerance * (min_abs + width) < span.rounding
        is_converged = (
            width <= options.target_tolerance * certified_min_abs
            or width <= (1e4 if is_below_rounding else 2) * span.rounding
        )
        target_width = max(options.target_tolerance * min_abs, span.rounding)
        return Assessment(width, is_converged, (1 - method.bellman.discount) * target_width / 2)

    def _compute_min_abs_value(self, method: IterativeMethod, shift: float) -> float:
        """Return min |T v + shift| over the states that are not absorbing."""
        distance_from_zero = max(method.residual.Tv_min + shift, -(method.residual.Tv_max + shift))
        if distance_from_zero > 0 and self.absorbing_states.size == 0:
            return distance_from_zero
        return self._bellman.compute_min_abs(method.Tv, shift, self.absorbing_states)

    def compute_bounds(self, method: IterativeMethod) -> ValueBounds:
        """Return the span bounds of the latest iterate."""
        return self.span.to_value_bounds(*method.bellman.to_arrays(method.Tv, method.policy))

    def fix_absorbing_states(self, bounds: ValueBounds) -> None:
        """Write the exact values and the actions of the absorbing states to `bounds`."""
        for array in bounds[:3]:
            array[self.absorbing_states] = 0.0
        bounds.policy[self.absorbing_states] = self._absorbing_pairs


def solve_discounted(
    method: IterativeMethod, options: SolverOptions, check_rows: Callable[..., None] | None = None
) -> ValueBounds:
    """Iterate a new `method` until the span bounds meet the tolerance, or else bound each state.

    The statewise bounds and `check_rows` need an operator that supports matrix methods.
    `check_rows`, if given, is called with the pairs whose rows the certificate depends on, or with
    None for all pairs.
    """
    bellman, rule = method.bellman, SpanStoppingRule(method, options)
    status = run_method(method, rule, options)
    bounds = rule.compute_bounds(method)
    if status is Status.ITERATION_LIMIT:
        raise make_convergence_error(bounds, method.iteration_count)
    rule.fix_absorbing_states(bounds)
    detail = f"{status.value} at iteration {method.iteration_count}, width {rule.span.width:.2g}"
    options.diagnostics.extend(method.list_attempts())
    options.diagnostics.append(Attempt("error bounds", "span bounds", rule.is_certified, detail))
    if check_rows is not None:
        check_rows(
            find_candidate_pairs(
                bellman.process, bellman.discount, method.v, method.Tv, method.policy
            )
            if rule.is_certified and not rule.absorbing_states.size
            else None
        )
    if rule.is_certified:
        return bounds
    if not supports_matrix_methods(bellman):
        raise make_convergence_error(bounds)
    with progress.report_progress("Solving") as progress_task:
        progress_task.update(method.iteration_count, note="bounding each state")
        bounds = bounds._replace(values=zero_insignificant_values(bounds.values, rule.span.width))
        refined_solver = RefinedPolicyIteration(bellman.process, bellman.discount)
        bounds = refine_bounds(refined_solver, bellman.process, bounds, options.tolerance)
    options.diagnostics.append(Attempt("error bounds", "statewise refinement", True))
    return bounds
