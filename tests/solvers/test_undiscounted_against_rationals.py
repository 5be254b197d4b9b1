"""Total- and average-reward error bounds, against policy enumeration in rational arithmetic."""

import math
from fractions import Fraction
from random import Random
from unittest import mock

import pytest
import rational
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from rational import (
    compute_policy_gains,
    compute_policy_totals,
    compute_q_value,
    draw_graph_tables,
    enumerate_policies,
    make_rational_model,
)

import costtogo as ctg
from costtogo.builder.property_reduction import apply_property
from costtogo.model.properties import parse_property
from costtogo.solvers.api import make_solve_request
from costtogo.solvers.average_reward import component_gains
from costtogo.solvers.diagnostics import StrategyFailure, run_strategies
from costtogo.solvers.request import SolverResult
from costtogo.solvers.ssp import solver
from costtogo.solvers.topological.solver import solve_topologically
from costtogo.solvers.total_reward import ssp_reduction

SENSES = st.sampled_from(["max", "min"])
OPTIMIZERS = {"max": max, "min": min}


def assert_encloses(result, x, expected, gross):
    if math.isinf(expected):
        assert (result.value(x), *result.bounds(x)) == (expected,) * 3
        return
    lower, upper = map(Fraction, result.bounds(x))
    assert lower <= expected <= upper
    assert lower <= result.value(x) <= upper
    assert upper - lower <= Fraction(1e-6) * gross + Fraction(1e-250)


def assume_no_near_cancellation(model, policies):
    """Skip rewards that cancel up to rounding: the solver treats them as zero, unlike Fraction."""
    zero = dict.fromkeys(model, 0)
    for outcomes in (o for actions in model.values() for o in actions.values()):
        assume(
            not 0
            < abs(compute_q_value(outcomes, 1, zero))
            < 1e-12 * compute_q_value(outcomes, 1, zero, abs)
        )
    for policy in policies:
        gross = rational.compute_class_gains(model, policy, abs)
        for members, gain in rational.compute_class_gains(model, policy).items():
            assume(not 0 < abs(gain) < 1e-12 * gross[members])


def check_total(rows, sense, method=None):
    model = make_rational_model(rows)
    assume_no_near_cancellation(model, enumerate_policies(model))
    totals = [compute_policy_totals(model, policy) for policy in enumerate_policies(model)]
    may_oscillate = any(None in values.values() for values in totals)
    try:
        solution = ctg.solve(ctg.MDP.from_table(rows, sense), method=method)
    except ctg.ModelError as error:
        assert may_oscillate and "no limit" in str(error)
        return
    policy = {x: {solution.action(x): 1} for x in model}
    policy_values, gross = (compute_policy_totals(model, policy, f) for f in (Fraction, abs))
    expected = {
        x: OPTIMIZERS[sense](values[x] for values in totals if values[x] is not None) for x in model
    }
    # The rewards of a zero-gain end component also cancel.
    cancellation_scale = Fraction(max(abs(row[4]) for row in rows)) / 10**5 * may_oscillate
    for x in model:
        assert_encloses(solution, x, expected[x], gross[x] + cancellation_scale)
        assert_encloses(solution, x, policy_values[x], gross[x] + cancellation_scale)
        if not any(map(math.isinf, expected.values())):
            ties = {
                u for u, o in model[x].items() if compute_q_value(o, 1, expected) == expected[x]
            }
            assert ties | {solution.action(x)} <= set(solution.best_actions(x))


def check_average(rows, sense):
    model = make_rational_model(rows)
    solution = ctg.solve(ctg.MDP.from_table(rows, sense), criterion="average")
    gains = [
        [compute_policy_gains(model, p, f) for f in (Fraction, abs)]
        for p in enumerate_policies(model)
    ]
    policy = {x: {solution.action(x): 1} for x in model}
    policy_values = compute_policy_gains(model, policy)
    rewards = [row[4] for row in rows]
    # A zero gain is bounded only relative to the rounding of mixed-sign rewards elsewhere.
    rounding_scale = (
        Fraction(1e-13) * Fraction(max(map(abs, rewards))) * (min(rewards) < 0 < max(rewards))
    )
    for x in model:
        expected = OPTIMIZERS[sense](gain[x] for gain, _ in gains)
        # A policy that is optimal up to rounding contributes its own cancelling rewards.
        gross = max(size[x] for gain, size in gains if abs(gain[x] - expected) <= size[x] / 10**12)
        assert_encloses(solution, x, expected, gross + rounding_scale)
        assert_encloses(solution, x, policy_values[x], gross + rounding_scale)
    return model, solution


@settings(max_examples=250)
@given(draw_graph_tables(), SENSES)
def test_total_reward_bounds_enclose_exact_values(rows, sense):
    check_total(rows, sense)


@pytest.mark.parametrize("method", ["vi", "q-iteration", "gauss-seidel", "pi", "mpi", "lp"])
@settings(max_examples=30)
@given(draw_graph_tables(4), SENSES)
def test_classical_methods_meet_tolerance(method, rows, sense):
    assume(min(row[3] for row in rows) > 0.01 and len({abs(row[4]) for row in rows} - {0}) < 3)
    assume(all(abs(row[4]) < 10 and row[4] % 1 == 0 for row in rows))
    check_total(rows, sense, method)


@settings(max_examples=200)
@given(draw_graph_tables(), SENSES)
def test_gain_bounds_enclose_exact_gains(rows, sense):
    check_average(rows, sense)


@settings(max_examples=150)
@given(draw_graph_tables(), SENSES)
def test_decimal_fallback_meets_tolerance(rows, sense):
    """Every float64 strategy is removed."""

    def run_last_strategy(subproblem, strategies, diagnostics):
        if subproblem in ("stochastic shortest path", "component gains"):
            strategies = [s for s in strategies if s.name == "arbitrary precision"]
        return run_strategies(subproblem, strategies, diagnostics)

    with mock.patch.object(solver, "run_strategies", run_last_strategy):
        check_total(rows, sense)
    with mock.patch.object(component_gains, "run_strategies", run_last_strategy):
        check_average(rows, sense)


@settings(max_examples=100)
@given(draw_graph_tables(), SENSES)
def test_the_bias_solves_the_optimality_equations(rows, sense):
    assume(min(row[3] for row in rows) > 0.01 and all(abs(row[4]) < 10 for row in rows))
    assume(all(row[4] == 0 or abs(row[4]) > 0.01 for row in rows))
    model, solution = check_average(rows, sense)
    gain, bias = (dict(zip(solution.states, a)) for a in (solution.values, solution.bias))
    for x, actions in model.items():
        gain_preserving_q = {
            u: compute_q_value(o, 1, bias) - gain[x]
            for u, o in actions.items()
            if abs(compute_q_value(o, 1, gain, lambda _: 0) - gain[x]) < 1e-9
        }
        assert OPTIMIZERS[sense](gain_preserving_q.values()) == pytest.approx(bias[x], abs=1e-7)
        assert gain_preserving_q[solution.action(x)] == pytest.approx(bias[x], abs=1e-7)
        assert {u: solution.q(x)[u] for u in gain_preserving_q} == pytest.approx(
            gain_preserving_q, abs=1e-7
        )
        assert all(math.isinf(solution.q(x)[u]) for u in actions.keys() - gain_preserving_q.keys())


@settings(max_examples=125)
@given(draw_graph_tables(), SENSES, st.randoms(use_true_random=False))
def test_stochastic_policy_evaluation_encloses_exact_values(rows, sense, rng):
    model, mdp, policy = make_rational_model(rows), ctg.MDP.from_table(rows, sense), {}
    for x, actions in model.items():
        weights = {u: rng.randint(1, 4) for u in actions if rng.random() < 0.7} or {0: 1}
        policy[x] = {u: Fraction(weight, sum(weights.values())) for u, weight in weights.items()}
    evaluation = ctg.evaluate(mdp, policy, criterion="average")
    expected, gross = (compute_policy_gains(model, policy, f) for f in (Fraction, abs))
    for x in model:
        assert_encloses(evaluation, x, expected[x], gross[x])

    assume_no_near_cancellation(model, [policy])
    expected, gross = (compute_policy_totals(model, policy, f) for f in (Fraction, abs))
    assume(None not in expected.values())
    evaluation = ctg.evaluate(mdp, policy, criterion="total")
    for x in model:
        assert_encloses(evaluation, x, expected[x], gross[x])


def try_topological_solver(mdp):
    """Return the topological solver's solution in a list, which is empty if the solver fails."""
    request = make_solve_request(mdp)
    rewards = request.terminal_reward, mdp.nontermination_reward
    try:
        bounds = solve_topologically(mdp.process, mdp.terminal, *rewards, request.options)
    except StrategyFailure:
        return []
    return [ctg.Solution(request, SolverResult([bounds]))]


@settings(max_examples=350)
@given(draw_graph_tables(), SENSES, st.sampled_from([None, "until"]))
def test_topological_solver_encloses_exact_values(rows, sense, until):
    """Checked if it succeeds. With `until`, a policy that may miss state 0 totals infinity."""
    rows = [(*row[:4], abs(row[4])) for row in rows] if until else rows
    model, mdp = make_rational_model(rows), ctg.MDP.from_table(rows, sense)
    assume_no_near_cancellation(model, enumerate_policies(model))
    if until:
        model[0], mdp = {0: [(1, 0, 0)]}, apply_property(mdp, parse_property(until=[0]))

    def compute_objective_values(policy):
        totals = compute_policy_totals(model, policy)
        for x in model if until else ():
            if any(
                0 not in rational.find_reachable_states(model, policy, y)
                for y in rational.find_reachable_states(model, policy, x)
            ):
                totals[x] = math.inf
        return totals

    totals = [compute_objective_values(policy) for policy in enumerate_policies(model)]
    for solution in try_topological_solver(mdp) + ([ctg.solve(mdp)] if until else []):
        policy_values = compute_objective_values({x: {solution.action(x) or 0: 1} for x in model})
        for x in model:
            expected = OPTIMIZERS[sense](values[x] for values in totals if values[x] is not None)
            assert_encloses(solution, x, expected, abs(expected))
            assert_encloses(solution, x, policy_values[x], abs(expected))


@settings(max_examples=200)
@given(draw_graph_tables(), SENSES)
def test_reachability_with_precomputation_and_topological_solver(rows, sense):
    """Qualitative precomputation is forced on for these small models."""
    model = make_rational_model(rows)
    mdp = apply_property(ctg.MDP.from_table(rows, sense), parse_property([0], sense=sense))
    with mock.patch.object(ssp_reduction, "_MIN_STATES_FOR_PRECOMPUTATION", 0):
        solutions = [ctg.solve(mdp), *try_topological_solver(mdp)]
    # The reach probability equals the gain if state 0 is absorbing and has the only reward, 1.
    model = {x: {u: [(p, y, 0) for p, y, _ in o] for u, o in model[x].items()} for x in model}
    model[0] = {0: [(1, 0, 1)]}
    probabilities = [compute_policy_gains(model, policy) for policy in enumerate_policies(model)]
    for solution in solutions:
        policy_values = compute_policy_gains(
            model, {x: {solution.action(x) or 0: 1} for x in model}
        )
        for x in model:
            expected = OPTIMIZERS[sense](values[x] for values in probabilities)
            assert_encloses(solution, x, expected, expected)
            assert_encloses(solution, x, policy_values[x], expected)


def make_protocol_rows(seed, n=14):
    """Generate linked SCCs with deterministic and random steps. States 0 and 1 are absorbing."""
    rng, rows = Random(seed), [(0, 0, 0, 1, 0), (1, 0, 1, 1, 0)]
    for x in range(2, n):
        for u in range(rng.randint(1, 3)):
            targets = [rng.randrange(max(0, x - 4), min(n, x + 3)) for _ in range(3)]
            if u == 0:  # a transition to a lower state
                targets[0] = rng.randrange(max(0, x - 3), x)
            weights = [rng.choice([1, 1, 2, 50]) for _ in range(rng.randint(1, 3))]
            cost = rng.choice([0, 0, 1, 2.5])
            rows += [(x, u, y, w / sum(weights), cost) for y, w in zip(targets, weights)]
    return rows


@pytest.mark.parametrize("property_name", ["max reach", "min reach", "min until"])
def test_topological_solver_succeeds_on_protocol_models(property_name):
    """Includes zero-reward cycles. A policy is optimal if no action improves its exact values."""
    (sense, objective), solved_count = property_name.split(), 0
    for rows in map(make_protocol_rows, range(60)):
        targets = {objective: [0] if objective == "reach" else [0, 1]}
        is_reach = objective == "reach"
        model, mdp = make_rational_model(rows), ctg.MDP.from_table(rows, sense)
        for solution in try_topological_solver(
            apply_property(mdp, parse_property(sense=sense, **targets))
        ):
            policy = {x: {solution.action(x) or 0: 1} for x in model}
            solved_count += 1
            map_reward = (lambda _: 0) if is_reach else Fraction
            trapped_states = [
                x for x in model if not {0, 1} & rational.find_reachable_states(model, policy, x)
            ]
            assert is_reach or not trapped_states
            exit_rewards = dict.fromkeys([1, *trapped_states], 0) | {0: int(is_reach)}
            policy_values = rational.compute_reward_until(model, policy, exit_rewards, map_reward)
            for x in range(2, len(model)):
                q_values = [
                    compute_q_value(outcomes, 1, policy_values, map_reward)
                    for outcomes in model[x].values()
                ]
                assert OPTIMIZERS[sense](q_values) == pytest.approx(
                    policy_values[x], rel=1e-9, abs=0
                )
                assert_encloses(solution, x, policy_values[x], policy_values[x])
                assert_encloses(solution, x, OPTIMIZERS[sense](q_values), policy_values[x])
    assert solved_count >= 55
