"""Multichain average reward, by decomposition into maximal end components.

Each component has one optimal gain. A state's gain is the best expected gain of the component in
which the process eventually stays: a stochastic shortest path problem with those gains as exit
rewards. For the criterion, see Puterman and Chan, Markov Decision Processes and Reinforcement
Learning, chapter 7.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costtogo.errors import ModelError
from costtogo.model.sparse_mdp import SparseMDP
from costtogo.runtime import memory
from costtogo.solvers.average_reward.bias import normalize_bias
from costtogo.solvers.average_reward.component_gains import (
    compute_component_gains,
)
from costtogo.solvers.average_reward.gain_bounds import iterate_gain_bounds
from costtogo.solvers.bellman.error_bounds import ValueBounds, compute_midpoint, compute_min_abs
from costtogo.solvers.bellman.sparse_operator import SparseBellmanOperator
from costtogo.solvers.diagnostics import Strategy, StrategyFailure, run_strategies
from costtogo.solvers.graph.end_components import EndComponents, find_end_components
from costtogo.solvers.graph.quotient import make_index_map, make_ssp_quotient
from costtogo.solvers.graph.reachability import compute_attractor_policy
from costtogo.solvers.iterative.base import IterativeMethod, make_convergence_error
from costtogo.solvers.iterative.statewise_bounds import is_tight
from costtogo.solvers.iterative.underflow import UNDERFLOW_THRESHOLD
from costtogo.solvers.options import SolverOptions
from costtogo.solvers.ssp.solver import approximate_ssp_optimum, solve_ssp_with_default_method

# Extra digits of a gain cost only a few more sweeps of the final policy.
_TOLERANCE_DIVISOR = 50


class GainAndBias(NamedTuple):
    """An average-reward solution: bounds on the gain, and a function that computes the bias."""

    gains: ValueBounds
    bias: Callable[[], np.ndarray]
    relative_values: np.ndarray  # the bias up to a constant per end component; needs no extra solve


def solve_average(
    mdp: SparseMDP, terminal_reward: np.ndarray, options: SolverOptions
) -> GainAndBias:
    """Bound the optimal gain of each state to the tolerance in `options`.

    `terminal_reward` is earned once in an absorbing state, so it affects only the bias.
    """
    inner_options = replace(
        options,
        tolerance=options.tolerance / 4,
        target_tolerance=options.target_tolerance / _TOLERANCE_DIVISOR,
    )
    solver = _MultichainSolver(mdp, inner_options)
    gains, components = solver.compute_gain_bounds(), solver.components
    if not solver.is_within_tolerance(gains, options.tolerance):
        raise make_convergence_error(gains)
    if components.component_count == 1 and components.members.all():
        h = solver.gains.relative_values + terminal_reward
        bias = functools.partial(normalize_bias, mdp, components, solver.gains.policy, h, [])
        return GainAndBias(gains, bias, h)
    h, policy = _optimize_bias(solver, gains, terminal_reward, options)
    strategies = [
        # Also maximizes the transient reward, so in a maze it takes the shortest path.
        Strategy(
            "bias improvement", lambda: solver.certify_policy(policy, gains, options.tolerance)
        ),
        # A pair that appears to preserve the gain may lose a little in each of very many steps.
        Strategy("gain-optimal policy", lambda: gains),
    ]
    return GainAndBias(
        run_strategies("multichain policy", strategies, options.diagnostics), h.copy, h
    )


def _make_bounds(lower: np.ndarray, upper: np.ndarray, policy: np.ndarray) -> ValueBounds:
    values = memory.compute_elementwise(compute_midpoint, np.float64, lower, upper)
    return ValueBounds(values, lower, upper, policy)


def solve_average_with_method(method: IterativeMethod, options: SolverOptions) -> GainAndBias:
    """Solve with a classical `method`, which can bound only a gain that is constant over states."""
    mdp = method.bellman.process
    if find_end_components(mdp).component_count > 1:
        gains = _MultichainSolver(mdp, options).compute_gain_bounds()
        if gains.lower.max() > gains.upper.min():
            raise ModelError(
                "The gain differs between states by at least "
                f"{gains.lower.max() - gains.upper.min():.3g}, but the classical methods require a "
                "constant gain. Omit the method argument."
            )
    gain_bounds = iterate_gain_bounds(method, options)
    bounds = gain_bounds.broadcast_to_states(method.policy)
    if not gain_bounds.is_within(options.tolerance):
        raise make_convergence_error(bounds, method.iteration_count)
    single_component = EndComponents(
        np.zeros(mdp.n_states, np.int64), np.ones(mdp.n_pairs, bool), 1
    )
    bias = functools.partial(normalize_bias, mdp, single_component, method.policy, method.v, [])
    return GainAndBias(bounds, bias, method.v)


class _MultichainSolver:
    """Solver for the choice of an end component to stay in, given each component's gain."""

    def __init__(self, mdp: SparseMDP, options: SolverOptions) -> None:
        self.mdp, self._options = mdp, options
        self.components = options.analyze_graph(find_end_components, mdp)
        self.gains = compute_component_gains(mdp, self.components, options)

    def _make_policy_solver(self, policy: np.ndarray) -> "_MultichainSolver":
        chain = self.mdp.induce_markov_chain(policy)
        return _MultichainSolver(chain, self._options.enter_subproblem("policy"))

    def compute_gain_bounds(self) -> ValueBounds:
        pessimistic = optimistic = self.maximize_expected_reward("lower", self.gains.lower)
        if not np.array_equal(self.gains.lower, self.gains.upper):
            optimistic = self.maximize_expected_reward("upper", self.gains.upper)
        return _make_bounds(pessimistic.lower, optimistic.upper, pessimistic.policy)

    def certify_policy(
        self, policy: np.ndarray, gains: ValueBounds, tolerance: float
    ) -> ValueBounds:
        """Return bounds like `gains` that `policy` attains, or raise StrategyFailure."""
        if self.components.component_count == 1 or np.array_equal(policy, gains.policy):
            return gains._replace(policy=policy)
        policy_solver = self._make_policy_solver(policy)
        lower = policy_solver.maximize_expected_reward("lower", policy_solver.gains.lower).lower
        bounds = _make_bounds(lower, gains.upper, policy)
        if not self.is_within_tolerance(bounds, tolerance, policy_solver):
            raise StrategyFailure(
                f"the policy's gain is not within tolerance={tolerance:g} of optimal"
            )
        return bounds

    def is_within_tolerance(
        self,
        bounds: ValueBounds,
        tolerance: float,
        policy_solver: "_MultichainSolver | None" = None,
    ) -> bool:
        """Return whether `bounds` meet `tolerance`, relative to the rewards that cancel.

        `policy_solver` is the solver for the chain induced by `bounds.policy`, if already built.
        """
        if is_tight(bounds, tolerance):
            return True
        if not np.isfinite(bounds.upper - bounds.lower).all():
            return False
        policy_solver = policy_solver or self._make_policy_solver(bounds.policy)
        # Where another component may be equally good, its rounding error counts too.
        lower, upper, scale = self.gains[:3]
        rounding = self.maximize_expected_reward(
            "rounding", np.where(compute_min_abs(lower, upper) < scale / 2, upper - lower, 0.0)
        ).upper
        max_width = tolerance * (
            policy_solver.maximize_expected_reward("scale", policy_solver.gains.scale).lower
            + UNDERFLOW_THRESHOLD
        )
        is_resolved = np.all(upper - lower <= tolerance * (scale + UNDERFLOW_THRESHOLD))
        return bool(np.all(bounds.upper - bounds.lower <= max_width + 2 * rounding * is_resolved))

    def maximize_expected_reward(self, name: str, component_rewards: np.ndarray) -> ValueBounds:
        """Bound the maximum expected `component_rewards` entry of the final component.

        `name` distinguishes the warm start from those for other `component_rewards`.
        """
        mdp, components, policy = self.mdp, self.components, self.gains.policy.copy()
        if not np.isfinite(component_rewards).all() or np.ptp(component_rewards) == 0:
            levels = component_rewards.mean(), component_rewards.min(), component_rewards.max()
            values, lower, upper = (memory.allocate_full(mdp.n_states, level) for level in levels)
            return ValueBounds(values, lower, upper, policy)
        zero_reward_mdp = mdp.replace_rewards(np.zeros(mdp.n_pairs))
        index_map = components.make_quotient_map(np.zeros(mdp.n_states, bool))
        merged = make_ssp_quotient(
            zero_reward_mdp,
            index_map,
            ~components.internal_pairs,
            components.broadcast_to_states(component_rewards, np.nan),
        )
        bounds = solve_ssp_with_default_method(merged.mdp, self._options.enter_subproblem(name))
        exits = merged.lift_policy(bounds.policy, mdp, policy)
        if np.any(exits & components.members):
            compute_attractor_policy(mdp, exits, policy, components.internal_pairs)
        values, lower, upper = (
            array[index_map].clip(component_rewards.min(), component_rewards.max())
            for array in bounds[:3]
        )
        return ValueBounds(values, lower, upper, policy)


def _optimize_bias(
    solver: _MultichainSolver,
    gain: ValueBounds,
    terminal_reward: np.ndarray,
    options: SolverOptions,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bias, and the gain-optimal policy with the greatest transient reward."""
    mdp, components, policy = solver.mdp, solver.components, solver.gains.policy.copy()
    is_preserving = find_gain_preserving_pairs(mdp, gain) | components.internal_pairs
    may_stay = components.broadcast_to_states(solver.gains.upper, -np.inf) >= gain.lower
    h = terminal_reward + normalize_bias(
        mdp,
        components.select_components(mdp, components.reduce_sum(may_stay) > 0),
        policy,
        solver.gains.relative_values,
        options.diagnostics,
    )
    is_known = may_stay & ~components.broadcast_to_states(
        components.has_any_pair(mdp, is_preserving & ~components.internal_pairs), False
    )
    if is_known.all():
        return h, policy
    # The bias of a state in `is_known` is earned on entering that state.
    known_bias = np.where(is_known, h, 0.0)
    reward = SparseBellmanOperator(mdp, 1.0).compute_q(known_bias) - mdp.broadcast_to_pairs(
        gain.upper
    )
    stop_rewards = np.where(may_stay, h, np.nan)
    ssp = make_ssp_quotient(
        mdp.replace_rewards(reward), make_index_map(~is_known), is_preserving, stop_rewards
    )
    v, ssp_policy = approximate_ssp_optimum(ssp.mdp, options.enter_subproblem("bias"))
    ssp.lift_policy(ssp_policy, mdp, policy)
    return v[ssp.index_map] + known_bias, policy


def find_gain_preserving_pairs(mdp: SparseMDP, gain: ValueBounds) -> np.ndarray:
    """Return a mask of the pairs that are not proven to decrease the expected `gain`."""
    zero_reward_mdp = mdp.replace_rewards(np.zeros(mdp.n_pairs))
    next_gain = SparseBellmanOperator(zero_reward_mdp, 1.0).compute_q(
        gain.upper + 2 * mdp.roundoff * np.abs(gain.upper)
    )
    is_preserving = next_gain >= mdp.broadcast_to_pairs(gain.lower)
    is_preserving[gain.policy] = True
    return is_preserving
