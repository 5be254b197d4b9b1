"""The optimal gain of each end component, which is constant within the component.

For the criterion, see Puterman and Chan, Markov Decision Processes and Reinforcement Learning,
chapter 7.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from costtogo.model.sparse_mdp import SparseMDP
from costtogo.solvers.average_reward.gain_bounds import iterate_gain_bounds
from costtogo.solvers.average_reward.policy_iteration import run_average_policy_iteration
from costtogo.solvers.bellman.error_bounds import (
    UNDERFLOW_ERROR,
    compute_advantage_upper_bounds,
    compute_min_abs,
)
from costtogo.solvers.bellman.sparse_operator import SparseBellmanOperator
from costtogo.solvers.diagnostics import Strategy, StrategyFailure, run_strategies
from costtogo.solvers.graph.end_components import EndComponents, find_end_components
from costtogo.solvers.graph.quotient import make_index_map, make_ssp_quotient, restrict_mdp
from costtogo.solvers.iterative.base import (
    make_convergence_error,
)
from costtogo.solvers.iterative.damped_policy_iteration import RelativePolicyIteration
from costtogo.solvers.iterative.decimal_policy_iteration import solve_gain_in_decimal
from costtogo.solvers.iterative.refined_policy_iteration import RefinedPolicyIteration
from costtogo.solvers.iterative.underflow import UNDERFLOW_THRESHOLD
from costtogo.solvers.options import SolverOptions
from costtogo.solvers.ssp.elimination_bounds import compute_elimination_bounds
from costtogo.solvers.stationary import compute_stationary_distributions

# Smaller components are solved together, by policy iteration.
_MIN_STATES_FOR_ITERATION = 1000
_MAX_REFINEMENTS = 24
_MAX_RELATIVE_WIDTH = 1e-2  # wider final bounds indicate a suboptimal policy
_NEAR_UNIT_DISCOUNTS = (1 - 1e-5, 1 - 1e-8, 1 - 1e-11)


class ComponentGains(NamedTuple):
    """Bounds for each component: lower <= gain of `policy` <= optimal gain <= upper."""

    lower: np.ndarray
    upper: np.ndarray
    scale: np.ndarray  # the tolerance is relative to this; it includes any rewards that cancel
    relative_values: np.ndarray  # h, for each state
    policy: np.ndarray


def compute_component_gains(
    mdp: SparseMDP, components: EndComponents, options: SolverOptions
) -> ComponentGains:
    """Bound the gains of `components` as close to the target tolerance as rounding allows.

    The caller must check the width of the bounds: even wide ones may suffice for its purpose.
    """
    solver = _GainSolver(mdp, components, options)
    strategies = [
        # Many times faster than refinement on a large component.
        Strategy("relative policy iteration", solver.iterate_large_components),
        # Solves many small components in one pass, and those that mix too slowly for iteration.
        Strategy("iterative refinement", solver.refine_together),
        # For a chain with deep wells: faster than `Decimal`, and not subject to its size limit.
        Strategy("renewal reward", lambda: solver.solve_separately(_solve_by_renewal_reward)),
        # Alone handles escape probabilities that underflow float64.
        Strategy("arbitrary precision", lambda: solver.solve_separately(_solve_in_decimal)),
    ]
    with contextlib.suppress(StrategyFailure), np.errstate(over="ignore", invalid="ignore"):
        run_strategies("component gains", strategies, options.diagnostics)
    return solver.gains


# Bounds the gains of components that cover an MDP, from an initial policy that it may modify.
_ComponentSolver = Callable[[SparseMDP, EndComponents, np.ndarray, SolverOptions], ComponentGains]


class _GainSolver:
    """The strategies for all components. Each updates `gains`, and fails if any is unresolved."""

    def __init__(self, mdp: SparseMDP, components: EndComponents, options: SolverOptions) -> None:
        self._mdp, self._components, self._options = mdp, components, options
        count = components.component_count
        self.gains = ComponentGains(
            lower=np.full(count, -np.inf),
            upper=np.full(count, np.inf),
            scale=np.zeros(count),
            relative_values=np.zeros(mdp.n_states),
            policy=components.make_internal_policy(mdp),
        )

    def iterate_large_components(self) -> ComponentGains:
        is_large: np.ndarray | bool = True
        if self._components.component_count != 1:
            n = self._mdp.n_states
            sizes = self._components.reduce_sum(np.ones(n))
            is_large = sizes >= max(_MIN_STATES_FOR_ITERATION, n / 50)
        gains = self.solve_separately(_solve_by_relative_iteration, is_large)
        if self._options.target_tolerance == 0:
            raise StrategyFailure("target_tolerance=0 needs iterative refinement")
        return gains

    def refine_together(self) -> ComponentGains:
        component_mask = self._find_unresolved() | (self._options.target_tolerance == 0)
        if component_mask.any():
            self._update_gains(_solve_by_refinement, component_mask)
        return self._check_resolved()

    def solve_separately(
        self, solve: _ComponentSolver, component_mask: np.ndarray | bool = True
    ) -> ComponentGains:
        """Apply `solve` to each unresolved component in `component_mask`, even if it fails."""
        indices, cause = np.arange(self._components.component_count), ""
        for index in indices[self._find_unresolved() & component_mask]:
            try:
                self._update_gains(solve, indices == index)
            except StrategyFailure as failure:
                cause = f": {failure}"
        return self._check_resolved(cause)

    def _update_gains(self, solve: _ComponentSolver, component_mask: np.ndarray) -> None:
        mdp, gains = self._mdp, self.gains
        selected = self._components.select_components(mdp, component_mask)
        options = self._options.enter_subproblem(f"component {component_mask.argmax()}")
        if selected.internal_pairs.all():
            result = solve(mdp, selected, gains.policy.copy(), options)
            gains.relative_values[:], gains.policy[:] = result.relative_values, result.policy
        else:
            submodel = restrict_mdp(mdp, selected.members, selected.internal_pairs)
            policy = submodel.project_policy(gains.policy)
            result = solve(submodel.mdp, selected.in_submodel, policy, options)
            gains.relative_values[selected.members] = result.relative_values
            gains.policy[selected.members] = submodel.original_pairs[result.policy]
        gains.lower[component_mask] = result.lower
        gains.upper[component_mask] = result.upper
        gains.scale[component_mask] = result.scale

    def _find_unresolved(self) -> np.ndarray:
        scale = np.fmax(self.gains.scale, 0.0) + UNDERFLOW_THRESHOLD
        return ~(self.gains.upper - self.gains.lower <= self._options.tolerance * scale)

    def _check_resolved(self, cause: str = "") -> ComponentGains:
        if count := np.count_nonzero(self._find_unresolved()):
            total_count = self._components.component_count
            raise StrategyFailure(f"{count:,} of {total_count:,} components are unresolved{cause}")
        return self.gains


def _solve_by_relative_iteration(
    mdp: SparseMDP, components: EndComponents, policy: np.ndarray, options: SolverOptions
) -> ComponentGains:
    bounds = iterate_gain_bounds(
        method := RelativePolicyIteration(SparseBellmanOperator(mdp, 1.0)), options
    )
    if method.iteration_count >= options.max_iterations and not bounds.is_within(options.tolerance):
        raise make_convergence_error(
            bounds.broadcast_to_states(method.policy), method.iteration_count
        )
    if mdp.n_pairs > mdp.n_states and bounds.upper - bounds.lower > _MAX_RELATIVE_WIDTH * abs(
        bounds.lower
    ):
        _improve_by_discounting(mdp, method.policy)
    lower, upper = np.array([bounds.lower]), np.array([bounds.upper])
    return ComponentGains(lower, upper, compute_min_abs(lower, upper), method.v, method.policy)


def _improve_by_discounting(mdp: SparseMDP, policy: np.ndarray) -> None:
    """Improve `policy` with discounts near 1, which bound the values of nearly closed subsets."""
    for discount in _NEAR_UNIT_DISCOUNTS:
        RefinedPolicyIteration(mdp, discount).compute_optimal_values(
            mdp, policy, np.zeros(mdp.n_states)
        )


def _solve_by_renewal_reward(
    mdp: SparseMDP, components: EndComponents, policy: np.ndarray, options: SolverOptions
) -> ComponentGains:
    """Bound the gain of a Markov chain as reward per regeneration cycle over the cycle's length."""
    if not 1 < mdp.n_states == mdp.n_pairs:
        raise StrategyFailure(
            f"it applies only to a Markov chain with several states, got {mdp.n_states:,} states "
            f"and {mdp.n_pairs:,} pairs"
        )
    distribution = compute_stationary_distributions(mdp, components, options.diagnostics)
    regeneration_state = components.find_argmax_states(distribution)[0]
    index_map = make_index_map(np.arange(distribution.size) != regeneration_state)
    cycle_bounds, totals = [], []
    for reward_model in (mdp, mdp.replace_rewards(np.ones(distribution.size))):
        ssp_mdp = make_ssp_quotient(reward_model, index_map).mdp
        chain_policy = ssp_mdp.pairs.state_indptr[:-1].copy()
        refiner = RefinedPolicyIteration(ssp_mdp, 1.0)
        return_bounds = compute_elimination_bounds(
            ssp_mdp, refiner, chain_policy, np.zeros(chain_policy.size)
        )
        # The regeneration state has value 0, so its advantage is the total over one cycle.
        cycle_lower = -compute_advantage_upper_bounds(
            reward_model.negate_rewards(), 1.0, -return_bounds.lower[index_map]
        )
        cycle_upper = compute_advantage_upper_bounds(
            reward_model, 1.0, return_bounds.upper[index_map]
        )
        cycle_bounds.append([cycle_lower[regeneration_state], cycle_upper[regeneration_state]])
        totals.append(return_bounds.values[index_map])
    ratios = np.divide.outer(*cycle_bounds)
    lower, upper = np.nextafter([[ratios.min()], [ratios.max()]], [[-np.inf], [np.inf]])
    scale = np.array([distribution @ mdp.compute_gross_rewards()])
    return ComponentGains(lower, upper, scale, totals[0] - ratios.mean() * totals[1], policy)


def _solve_in_decimal(
    mdp: SparseMDP, components: EndComponents, policy: np.ndarray, options: SolverOptions
) -> ComponentGains:
    result = solve_gain_in_decimal(mdp, policy)
    scale = compute_min_abs(result.lower, result.upper)
    if result.upper - result.lower > options.tolerance * (scale + UNDERFLOW_THRESHOLD):
        # Rewards cancel, so the scale is the gain of their absolute values.
        chain = mdp.induce_markov_chain(result.policy)
        gross_chain = chain.replace_rewards(chain.compute_gross_rewards())
        with contextlib.suppress(StrategyFailure):
            scale = solve_gain_in_decimal(gross_chain, chain.pairs.state_indptr[:-1]).lower
    return ComponentGains(result.lower, result.upper, scale, result.bias, result.policy)


def _solve_by_refinement(
    mdp: SparseMDP, components: EndComponents, policy: np.ndarray, options: SolverOptions
) -> ComponentGains:
    """Refine upper bounds on the gains, and lower bounds from the negated chain of the policy."""
    upper, scale, relative_values = _refine_upper_bounds(mdp, components, policy, options)
    chain = mdp.induce_markov_chain(policy).negate_rewards()
    classes = find_end_components(chain)
    submodel = restrict_mdp(chain, classes.members, classes.internal_pairs).mdp
    chain_policy = submodel.pairs.state_indptr[:-1].copy()
    negated_upper = _refine_upper_bounds(submodel, classes.in_submodel, chain_policy, options)[0]
    lower = -components.reduce_max(classes.broadcast_to_states(negated_upper, -np.inf))
    return ComponentGains(lower, upper, scale, relative_values, policy)


def _refine_upper_bounds(
    mdp: SparseMDP, components: EndComponents, policy: np.ndarray, options: SolverOptions
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return upper bounds on the gains, their scales, and h. Improve `policy` in place.

    This is iterative refinement. Replacing the rewards by their advantages preserves the gain and
    makes them nearly equal to it. Each round thus leaves a smaller h to find, even where h is too
    large for float64 to resolve its differences.
    """

    def compute_component_max(pair_values: np.ndarray) -> np.ndarray:
        return components.reduce_max(mdp.reduce_to_states(np.maximum, pair_values))

    reward, gross = mdp.pairs.reward, mdp.compute_gross_rewards()
    upper = compute_component_max(reward + 2 * mdp.roundoff * gross)
    # A zero-reward cycle is optimal only if no other cycle has a positive net reward.
    noise = mdp.roundoff * np.minimum(
        compute_component_max(reward), compute_component_max(-reward)
    ).clip(0.0)
    shaped_mdp, relative_values, gaps = mdp, np.zeros(mdp.n_states), [np.inf, np.inf]
    for _ in range(_MAX_REFINEMENTS):
        h, distribution = run_average_policy_iteration(
            shaped_mdp, components, policy, options.diagnostics
        )
        shaped_mdp = mdp.replace_rewards(compute_advantage_upper_bounds(shaped_mdp, 1.0, h))
        relative_values = relative_values + h
        upper = np.fmin(upper, max_advantage := compute_component_max(shaped_mdp.pairs.reward))
        gain, scale = (
            components.reduce_sum(distribution * r[policy])
            for r in (shaped_mdp.pairs.reward, gross)
        )
        scale = np.where(scale > 0, scale, noise)
        gaps.append(max_advantage - gain)
        is_tight = upper - gain <= np.maximum(
            options.target_tolerance / 4 * np.abs(gain), 8 * mdp.roundoff * scale
        )
        if np.all(is_tight | ~(gaps[-1] < gaps[-3] / 2) | (gaps[-1] < 10 * UNDERFLOW_ERROR)):
            break
    return upper, scale, relative_values
