"""Independent check of a solution's bounds against a model, by SciPy products without solving.

If T upper <= upper, no policy's value exceeds `upper`. If T_policy lower >= lower, the policy's
value is at least `lower`. Each inequality may fail by the rounding error of its own terms.
"""

__lazy_modules__ = ["costtogo.analysis.matrix_free_verification"]

import math
from typing import Any

import numpy as np

from costtogo.analysis.matrix_free_verification import verify_matrix_free
from costtogo.analysis.rounding import ROUNDING_FACTOR, UNDERFLOW_ERROR, UNDERFLOW_THRESHOLD
from costtogo.builder.api import build, get_objective
from costtogo.builder.property_reduction import apply_property
from costtogo.errors import ModelError, VerificationError
from costtogo.model.kinds.base import ModelKind
from costtogo.model.kinds.logit import LogitKind
from costtogo.model.labels import describe_state_action
from costtogo.model.mdp import MDP
from costtogo.model.objective import Objective, TotalReward
from costtogo.model.problem import Problem
from costtogo.model.properties import DEFAULT_TARGET_LABEL, parse_property
from costtogo.model.sparse_mdp import SparseMDP
from costtogo.solvers.bellman.soft_operator import compute_softmax
from costtogo.solvers.graph.end_components import find_end_components
from costtogo.solvers.graph.reachability import find_positive_min_reach
from costtogo.solvers.request import SolveRequest
from costtogo.solvers.results.solution import Solution
from costtogo.solvers.total_reward.ssp_reduction import SSPReduction, TerminalStates


def verify(solution: Solution, model: Problem | MDP) -> None:
    """Raise `VerificationError` unless the bounds and policy of `solution` hold for `model`."""
    if not isinstance(solution, Solution):
        raise ModelError(f"verify(solution, model) needs a Solution first, got {solution!r:.60}.")
    _check_objective(solution, model)
    if solution.matrix_free_result and not isinstance(model, MDP):
        verify_matrix_free(solution.matrix_free_result, model)
        return
    if solution.model.is_matrix_free:
        raise ModelError("A matrix-free solution is verified against its Problem, got an MDP.")
    mdp, tables = _rebuild_solved_model(model, solution), solution.solved.tables
    checker = _CHECKER_TYPES.get(type(mdp.kind), _CertificateChecker)(mdp, solution)
    with np.errstate(invalid="ignore", over="ignore"):
        for k, table in enumerate(tables):
            checker.check_table(table, solution.covered(k).start)
            if solution.solved.bias is not None:
                checker.check_gains(solution.solved.bias())
            elif solution.horizon is None:
                checker.check_backup(table, 0)
            elif k < solution.horizon:
                checker.check_backup(tables[k + 1], solution.covered(k + 1).start)
            else:
                checker.check_backup(None, 0)
        if solution.horizon is None:
            checker.check_infinite_horizon()


class _CertificateChecker:
    """The checks of `verify`. Rewards are maximized, and `P` includes the discount factor."""

    def __init__(self, model: MDP, solution: Solution) -> None:
        self.model, self.tolerance = model, solution.tolerance
        self.request = request = SolveRequest(model, solution.objective, solution.task.options)
        is_finite = solution.horizon is not None
        process, discount = (
            (model.process, solution.discount) if is_finite else request.make_stationary_process()
        )
        rows = process.pairs.get_row_indices(np.arange(process.n_pairs))
        self.P = discount * process.rows.to_scipy(rows, process.n_states)
        self.P.eliminate_zeros()
        self.process, self.discount = process, discount
        self.gross_rewards, self.shock_size = process.compute_gross_rewards(), model.kind.shock_size
        self.rounding, self.absolute_error = ROUNDING_FACTOR * process.roundoff, UNDERFLOW_ERROR
        self.is_total = solution.criterion == "total" and not self.shock_size
        # The rewards in a zero-gain end component all cancel.
        if self.is_total and self.make_ssp_reduction(process).zero_gain_components.component_count:
            self.absolute_error += ROUNDING_FACTOR * self.rounding * self.gross_rewards.max()

    def require_all(self, condition: np.ndarray, message: str) -> None:
        """Raise `VerificationError` with `message` at the first state that fails `condition`."""
        if not condition.all():
            state = self.model.label_indices[self.states[condition.argmin()]]
            raise VerificationError(
                f"At {describe_state_action(self.model.states[state])}, {message}."
            )

    def check_table(self, table: Any, first_state: int) -> None:
        """Select the `table` of one stage, and check that its bounds meet the tolerance."""
        self.table, self.states = table, first_state + np.arange(table.values.size)
        values, lower, upper = table.values, table.lower, table.upper
        self.require_all((lower <= values) & (values <= upper), "the value is outside its bounds")
        sizes = np.nan_to_num(np.abs(values), posinf=0.0)
        policy_gross_rewards = self.gross_rewards[table.policy]
        rewards = np.append(self.process.pairs.reward[table.policy], self.request.terminal_reward)
        cancels = (
            np.nanmin(rewards) < 0 < np.nanmax(rewards) or self.process.reward_cancellation.size
        )
        if cancels or self.shock_size or self.request.objective.horizon is not None:
            sizes = np.maximum(sizes.max(initial=0.0), policy_gross_rewards.max(initial=0.0))
        sizes += self.shock_size * self.count_steps()  # the shocks cancel at every step
        max_width = (
            2 * self.tolerance * (sizes + UNDERFLOW_THRESHOLD)
            + ROUNDING_FACTOR * self.rounding * self.gross_rewards.max()
        )
        self.require_all(
            (lower == upper) | (upper - lower <= max_width),
            "the bounds are wider than the tolerance",
        )

    def count_steps(self) -> float:
        """Return the horizon, or the discounted number of steps; 1 if there is neither."""
        return self.request.objective.horizon or 1 / (1 - self.discount or 1)

    def compute_q_bounds(self, v: np.ndarray, includes_rewards: bool = True) -> np.ndarray:
        """Return r + P v minus (row 0) and plus (row 1) its rounding error."""
        q = includes_rewards * self.process.pairs.reward + self.P @ v
        size = includes_rewards * (self.gross_rewards + self.shock_size) + self.P @ np.abs(v)
        error = np.where(np.isfinite(size), self.rounding * size + self.absolute_error, 0.0)
        return np.array([q - error, q + error])

    def maximize_q(self, q: np.ndarray) -> np.ndarray:
        """Return each state's maximum of `q`."""
        return self.process.reduce_to_states(np.fmax, q)

    def select_policy_q(self, q: np.ndarray) -> np.ndarray:
        """Return `q` of the policy's pairs."""
        return q[self.table.policy]

    def check_backup(self, next_table: Any, first_state: int) -> None:
        """Check T upper <= upper and lower <= T_policy lower; no `next_table` at the horizon."""
        max_q = policy_q = terminal_reward = (
            self.model.terminal_reward[self.states] if self.model.terminal_reward.size else 0.0
        )
        if next_table is not None:
            padding = first_state, self.process.n_states - first_state - next_table.values.size
            max_q = self.maximize_q(self.compute_q_bounds(np.pad(next_table.upper, padding))[0])[
                self.states
            ]
            policy_q = self.select_policy_q(
                self.compute_q_bounds(np.pad(next_table.lower, padding))[1]
            )
        max_q, policy_q = (
            np.where(self.model.terminal[self.states], terminal_reward, q)
            for q in (max_q, policy_q)
        )
        self.require_all(max_q <= self.table.upper, "an action does better than the proven bound")
        self.require_all(policy_q >= self.table.lower, "the policy falls short of the proven bound")

    def check_gains(self, bias: np.ndarray) -> None:
        """Check that no action raises the gain, and that `bias` certifies it in end components."""
        process, (values, lower, upper, policy) = self.process, self.table
        next_gain = process.reduce_to_states(
            np.fmax, self.compute_q_bounds(upper, includes_rewards=False)[0]
        )
        self.require_all(next_gain <= upper, "an action leads to more gain")
        self.require_all(
            self.compute_q_bounds(lower, includes_rewards=False)[1][policy] >= lower,
            "the policy loses gain",
        )
        h, slack = bias * self.model.kind.step_rate, self.tolerance * np.abs(values)
        low, high = self.compute_q_bounds(h) - process.broadcast_to_pairs(h)
        components = find_end_components(process, process.broadcast_to_pairs(np.isfinite(values)))
        is_below = (
            self.maximize_q(np.where(components.internal_pairs, low, -np.inf)) <= upper + slack
        )
        self.require_all(
            is_below | ~components.members, "an end component gains more than the proven bound"
        )
        is_recurrent = find_end_components(
            process.induce_markov_chain(policy), np.isfinite(values)
        ).members
        self.require_all(
            (self.select_policy_q(high) >= lower - slack) | ~is_recurrent,
            "the policy gains less than proven",
        )

    def make_ssp_reduction(self, process: SparseMDP) -> SSPReduction:
        """Return the stochastic shortest path reduction of `process`."""
        terminals = TerminalStates.from_mdp(
            process,
            self.model.terminal,
            self.request.terminal_reward,
            self.model.nontermination_reward,
        )
        return SSPReduction(process, terminals, self.model.nontermination_reward)

    def check_infinite_horizon(self) -> None:
        """Check what one backup cannot certify: infinite values and nontermination."""
        process, (_, lower, upper, policy) = self.process, self.table
        chain, is_nonterminal = process.induce_markov_chain(policy), ~self.model.terminal
        for checked_process, bound in ((process, upper), (chain, lower)):
            has_infinite_cost = np.isinf(self.request.terminal_reward)
            expected = np.where(
                find_positive_min_reach(checked_process, has_infinite_cost)[0]
                if self.discount
                else has_infinite_cost,
                -np.inf,
                0,
            )
            expected = (
                self.make_ssp_reduction(checked_process).infinite_values
                if self.is_total
                else expected
            )
            self.require_all(
                np.where(np.isinf(bound), bound, 0) == expected,
                "the value is wrongly finite or infinite",
            )
        if self.is_total:
            has_zero_reward = np.abs(process.pairs.reward) <= self.rounding * self.gross_rewards
            may_stay = find_end_components(
                process, has_zero_reward & process.broadcast_to_pairs(is_nonterminal)
            ).members
            is_below = (upper >= 0) | ~may_stay | (self.model.nontermination_reward != 0)
            self.require_all(is_below, "nontermination does better than the proven bound")
            is_recurrent = find_end_components(chain, is_nonterminal).members & np.isfinite(lower)
            self.require_all(
                (lower <= 0) | ~is_recurrent, "the policy never terminates, and so falls short"
            )


class _LogitCertificateChecker(_CertificateChecker):
    """Under logit shocks, the optimum and the policy both take the log-sum-exp of the Q-values."""

    def maximize_q(self, q: np.ndarray) -> np.ndarray:
        return compute_softmax(q, self.process.pairs.state_indptr, self.shock_size)[0]

    def select_policy_q(self, q: np.ndarray) -> np.ndarray:
        return self.maximize_q(q)[self.states]


_CHECKER_TYPES: dict[type[ModelKind], type[_CertificateChecker]] = {
    LogitKind: _LogitCertificateChecker
}


def _check_objective(solution: Solution, model: Problem | MDP) -> None:
    """Check that `solution` has the objective of `model`, if any, apart from its overrides."""
    model_objective = model.objective if isinstance(model, MDP) else get_objective(model)
    if model_objective == TotalReward():
        return
    actual_description = _describe_objective(solution.objective)
    try:
        expected_description = _describe_objective(
            model_objective.apply_overrides(**solution.task.overrides)
        )
    except ModelError:
        expected_description = _describe_objective(model_objective)
    if expected_description != actual_description:
        raise VerificationError(
            f"The solution is for {actual_description}, but the model has {expected_description}."
        )


def _describe_objective(objective: Objective) -> str:
    words = [f"horizon {objective.horizon}"] * (objective.horizon is not None)
    words += [f"discount {objective.discount!r}"] * (objective.discount != 1)
    return " and ".join(words) or f"the criterion {objective.criterion!r}"


def _widen_to_match(model: MDP, solved_model: MDP) -> MDP:
    """Widen the tails of `model` to those of `solved_model` (if saved, as `roundoff` shows)."""
    while truncation := model.truncation:
        if solved_model.truncation:
            is_narrower = truncation.tail > solved_model.truncation.tail
        else:
            is_narrower = model.process.roundoff < solved_model.process.roundoff
        if not is_narrower or (wider := truncation.widen_support()) is None:
            break
        model = wider
    return model


def _rebuild_solved_model(model: Problem | MDP, solution: Solution) -> MDP:
    """Return `model` with the objective and query of `solution`, if states and actions match."""
    objective, solved_model = solution.objective, solution.model
    if not isinstance(model, MDP):
        overrides = {
            "horizon": math.inf if objective.horizon is None else objective.horizon,
            "discount": objective.discount,
        }
        model = build(model, **({} if get_objective(model) == objective else overrides))  # type: ignore[arg-type]
    model = _widen_to_match(model, solved_model)
    if not (
        np.array_equal(model.process.pairs.state_indptr, solved_model.process.pairs.state_indptr)
        and (model.states, model.actions, model.stages)
        == (solved_model.states, solved_model.actions, solved_model.stages)
    ):
        raise VerificationError(
            "The solution is of another model: the states or actions differ. The solution has "
            f"{solved_model.n_states:,} states, {len(solved_model.actions):,} actions and "
            f"{solved_model.action_of_pair.size:,} state-action pairs; `model` has "
            f"{model.n_states:,}, {len(model.actions):,} and {model.action_of_pair.size:,}."
        )
    if model.applied_property != (applied := solved_model.applied_property) and applied:
        keywords = applied.to_keywords()
        for name in ("reach", "until"):
            if keywords.get(name) == DEFAULT_TARGET_LABEL:
                indices = solved_model.label_indices[
                    solved_model.state_labels[DEFAULT_TARGET_LABEL]
                ]
                keywords[name] = solved_model.states.get_labels(np.unique(indices))
        model = apply_property(model, parse_property(**keywords))
    if model.sense != solved_model.sense or not np.array_equal(
        model.action_of_pair, solved_model.action_of_pair
    ):
        raise VerificationError(
            "The solution is of another model: the actions or the sense differ. The solution has "
            f"sense={solved_model.sense!r} and {solved_model.action_of_pair.size:,} state-action "
            f"pairs; `model` has sense={model.sense!r} and {model.action_of_pair.size:,}."
        )
    model.check_unchanged()
    return model
