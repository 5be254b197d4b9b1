"""Error bounds relative to each state's own value, for when a uniform width is too wide.

Potential-based reward shaping adds discount * E v(s') - v(s) to each reward, which lowers the value
of every policy by exactly v. If v is nearly optimal, the shaped MDP has small values d, which can
be bounded with an error that is small relative to d. Then v + d bounds the original MDP.

With discount 1, the MDP must be a stochastic shortest path (SSP) problem.

For the derivation, see "Statewise bounds" in docs/accuracy.md.
"""

import numpy as np

from costtogo.model.sparse_mdp import SparseMDP
from costtogo.runtime.arrays import compute_sup_norm
from costtogo.runtime.threads import map_slices
from costtogo.solvers.bellman.error_bounds import (
    ValueBounds,
    add_rounding_up,
    compute_advantage_upper_bounds,
    compute_min_abs,
)
from costtogo.solvers.iterative.base import make_convergence_error
from costtogo.solvers.iterative.refined_policy_iteration import RefinedPolicyIteration
from costtogo.solvers.iterative.underflow import (
    UNDERFLOW_THRESHOLD,
    has_near_underflow,
    select_underflow_actions,
)

_MIN_SLACK = 1e-300


def refine_bounds(
    refined_solver: RefinedPolicyIteration,
    process: SparseMDP,
    coarse_bounds: ValueBounds,
    tolerance: float,
) -> ValueBounds:
    """Return bounds that meet `tolerance`, from the values and policy of `coarse_bounds`."""
    bounds = coarse_bounds
    for _ in range(3):
        policy = bounds.policy.copy()
        bounds = compute_statewise_bounds(
            refined_solver,
            process,
            refined_solver.compute_optimal_values(process, policy, bounds.values),
            policy,
        )
        if is_tolerance_met(process, refined_solver.discount, bounds, tolerance):
            return bounds
    lower = np.fmax(bounds.lower, coarse_bounds.lower)
    upper = np.fmin(bounds.upper, coarse_bounds.upper)
    raise make_convergence_error(bounds._replace(lower=lower, upper=upper))


def is_tight(bounds: ValueBounds, tolerance: float) -> bool:
    """Return True if each state's bounds are within `tolerance`, relative to its own value."""

    def is_slice_tight(lower: np.ndarray, upper: np.ndarray) -> bool:
        width = upper - lower - UNDERFLOW_THRESHOLD * tolerance
        return bool(np.all(width <= tolerance * compute_min_abs(lower, upper)))

    return all(map_slices(is_slice_tight, bounds.lower, bounds.upper))


def is_tolerance_met(
    process: SparseMDP, discount: float, bounds: ValueBounds, tolerance: float
) -> bool:
    """Return True if `bounds` meet `tolerance` relative to |v| or to the value of |reward|."""
    width = bounds.upper - bounds.lower - UNDERFLOW_THRESHOLD * tolerance
    if is_tight(bounds, tolerance) or not np.isfinite(width).all():
        return bool(np.isfinite(width).all())
    chain = process.induce_markov_chain(bounds.policy)
    chain = chain.replace_rewards(chain.compute_gross_rewards())
    chain_policy = chain.pairs.state_indptr[:-1].copy()
    gross_values = RefinedPolicyIteration(chain, discount).evaluate_policy(
        chain, chain_policy, np.zeros(chain_policy.size)
    )
    return bool(np.all(width <= tolerance * gross_values / 2))


def zero_insignificant_values(values: np.ndarray, width: np.ndarray | float) -> np.ndarray:
    """Return `values`, with zero for those that do not exceed 100 times their error `width`."""
    return np.where(np.abs(values) > 100 * width, values, 0.0)


def compute_statewise_bounds(
    refined_solver: RefinedPolicyIteration, process: SparseMDP, v: np.ndarray, policy: np.ndarray
) -> ValueBounds:
    """Return bounds around the nearly optimal `v` and `policy`, about as tight as float64 allows.

    They are infinite where certification fails.
    """
    upper_policy = policy.copy()
    upper = compute_supersolution(refined_solver, process, v, upper_policy)
    # Among tied actions, `upper_policy` selects the slowest to terminate. Use it only in states
    # where `upper` significantly exceeds `v`.
    return add_lower_bound(
        refined_solver,
        process,
        v,
        np.where(upper - v > 1e-13 * np.abs(v), upper_policy, policy),
        upper,
    )


def add_lower_bound(
    refined_solver: RefinedPolicyIteration,
    process: SparseMDP,
    v: np.ndarray,
    policy: np.ndarray,
    upper: np.ndarray,
    relative_slack: float = 0.0,
) -> ValueBounds:
    """Combine `upper` with a certified lower bound on the value of `policy`."""
    select_underflow_actions(process, refined_solver.discount, v, policy)
    refined_solver.make_policy_proper(policy)
    negated_chain = process.induce_markov_chain(policy).negate_rewards()
    chain_policy = negated_chain.pairs.state_indptr[:-1].copy()
    lower = -compute_supersolution(
        refined_solver.clone_for_process(negated_chain),
        negated_chain,
        -v,
        chain_policy,
        relative_slack,
    )
    is_outside = ((v < lower) | (v > upper)) & np.isfinite(upper - lower)
    v = v.copy()
    v[is_outside] = lower[is_outside] / 2 + upper[is_outside] / 2
    return ValueBounds(v, lower, upper, policy)


def compute_supersolution(
    refined_solver: RefinedPolicyIteration,
    process: SparseMDP,
    v: np.ndarray,
    policy: np.ndarray,
    relative_slack: float = 0.0,
) -> np.ndarray:
    """Return u near `v` with T u <= u certified, or infinities on failure.

    It solves for the correction d with a slack that absorbs the error of that solve. The slack is
    as small as possible, but at least `relative_slack` * |v|.
    """
    discount = refined_solver.discount
    shaped_process = process.replace_rewards(compute_advantage_upper_bounds(process, discount, v))
    slack = max(relative_slack, process.roundoff * (1 - discount)) * np.abs(v)
    if has_near_underflow(v):
        slack += _MIN_SLACK
    d, previous_norm = np.zeros_like(v), np.inf
    for attempt in range(3 if relative_slack else 6):
        slack[-1] *= discount < 1  # the sink's value is exactly zero
        padded_process = process.replace_rewards(
            shaped_process.pairs.reward + process.broadcast_to_pairs(slack)
        )
        d = refined_solver.compute_optimal_values(padded_process, policy, d, slack / 4)
        excess = process.reduce_to_states(
            np.maximum, compute_advantage_upper_bounds(shaped_process, discount, d)
        )
        if np.all(excess <= 0) and (discount < 1 or v[-1] == d[-1] == 0):
            return add_rounding_up(v, d)
        if (
            discount == 1 and not compute_sup_norm(d) <= 1e4 * previous_norm
        ):  # the slack is diverging
            break
        previous_norm = compute_sup_norm(d) + process.roundoff * compute_sup_norm(v)
        rounding = process.roundoff * refined_solver.compute_rounding_scale(
            padded_process, policy, d
        )
        slack += 8 ** (attempt + 1) * rounding + 2 * np.maximum(excess, 0)
        slack += _MIN_SLACK if attempt else 0.0
    return np.full_like(v, np.inf)
