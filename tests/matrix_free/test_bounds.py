"""The matrix-free bounds against exact arithmetic and the stored solver, on random problems."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matrix_free.random_problems import (
    END,
    compute_stage_values,
    make_table,
    make_tandem,
    make_workshop,
)

import costtogo as ctg
import rational

SEEDS = st.integers(0, 10**6)
TOLERANCE = 1e-6


def assert_encloses(result, expected_values, k=0):
    """Check each state's bounds, and that they are within the tolerance of the largest value."""
    states = [x.x if result.model.stages else x for x in result.model.states[_to_slice(result, k)]]
    scale = max(abs(expected_values[x]) for x in states) if states else 0
    for x in states:
        lower, upper = result.bounds(x, k)
        assert Fraction(lower) <= expected_values[x] <= Fraction(upper)
        assert lower <= result.value(x, k) <= upper
    return scale, max((np.ptp(result.bounds(x, k)) for x in states), default=0)


def _to_slice(result, k):
    return slice(result.covered(k).start, result.covered(k).stop)


def get_choices(solution, model):
    """Return the policy in the form of `rational`. An unreachable state takes its first action."""
    return {
        x: {solution.action(x) if x in solution.states else next(iter(actions)): 1}
        for x, actions in model.items()
    }


def assert_states_are_reachable(solution, model, start):
    every_action = {x: dict.fromkeys(actions, 1) for x, actions in model.items()}
    assert set(solution.states) == rational.find_reachable_states(model, every_action, start) - {
        END
    }


@settings(max_examples=60)
@given(SEEDS, st.sampled_from([0.0, 0.5, 0.9, 0.99]))
def test_discounted_bounds_contain_the_optimum_and_the_value_of_the_policy(seed, discount):
    problem = make_table(seed, "discounted")
    solution, model = (
        ctg.solve(problem, discount=discount, matrix_free=True),
        problem.make_rational_model(),
    )
    assert_states_are_reachable(solution, model, problem.start())
    optimum = rational.compute_optimal_values(model, discount, min)
    scale, width = assert_encloses(solution, optimum)
    assert width <= TOLERANCE * scale + 1e-250
    assert_encloses(
        solution, rational.compute_policy_values(model, get_choices(solution, model), discount)
    )
    for x in solution.states:
        expected = {u: rational.compute_q_value(o, discount, optimum) for u, o in model[x].items()}
        expected.pop(None, None)
        assert solution.q(x) == pytest.approx(expected, rel=1e-9, abs=width)
        assert {u for u, q in expected.items() if q == optimum[x]} <= set(solution.best_actions(x))


@settings(max_examples=40)
@given(SEEDS)
def test_total_cost_bounds_contain_the_optimum_and_the_value_of_the_policy(seed):
    problem = make_table(seed, "total", max_states=5)
    solution, model = ctg.solve(problem, matrix_free=True), problem.make_rational_model()
    totals = [rational.compute_policy_totals(model, p) for p in rational.enumerate_policies(model)]
    assert_encloses(solution, {x: min(total[x] for total in totals) for x in model})
    assert_encloses(solution, rational.compute_policy_totals(model, get_choices(solution, model)))
    assert np.all(solution.upper - solution.lower <= TOLERANCE * problem.costs[:, :-1].max() * 100)


@settings(max_examples=40)
@given(SEEDS, st.sampled_from([None, None, "value-iteration"]))
def test_gain_bounds_contain_the_optimum_and_the_gain_of_the_policy(seed, method):
    problem = make_table(seed, "average", max_states=5)
    solution = ctg.solve(problem, criterion="average", method=method, matrix_free=True)
    model = problem.make_rational_model()
    gains = [rational.compute_policy_gains(model, p) for p in rational.enumerate_policies(model)]
    _, width = assert_encloses(solution, {x: min(gain[x] for gain in gains) for x in model})
    assert width <= TOLERANCE * np.abs(problem.costs[:, :-1]).max() + 1e-250
    assert_encloses(solution, rational.compute_policy_gains(model, get_choices(solution, model)))


@settings(max_examples=30)
@given(SEEDS, st.integers(0, 5), st.sampled_from([0.7, 1.0]))
def test_finite_horizon_bounds_contain_the_values_of_every_stage(seed, horizon, discount):
    problem = make_table(seed, "finite")
    model = problem.make_rational_model()
    terminal_costs = dict(zip(map(problem.get_label, range(len(model))), problem.terminal_costs))
    objective = {"horizon": horizon, "discount": discount, "matrix_free": True}

    def take_alternating_action(x, k):
        return None if x == END else k % problem.action_counts[problem.get_index(x)]

    for policy in (None, take_alternating_action):
        result = (
            ctg.evaluate(problem, policy, **objective)
            if policy
            else ctg.solve(problem, **objective)
        )
        stages = compute_stage_values(model, terminal_costs, discount, horizon, policy)
        for k, expected in enumerate(stages):
            assert_encloses(result, expected, k)


@settings(max_examples=20)
@given(SEEDS)
def test_each_form_of_policy_is_evaluated_within_its_bounds(seed):
    problem, rng = make_table(seed, "discounted"), np.random.default_rng(seed)
    model, objective = problem.make_rational_model(), {"discount": 0.9, "matrix_free": True}
    policy = {x: list(actions)[rng.integers(len(actions))] for x, actions in model.items()}
    expected = rational.compute_policy_values(model, {x: {u: 1} for x, u in policy.items()}, 0.9)
    optimum = rational.compute_optimal_values(model, 0.9, min)
    evaluation, start = ctg.evaluate(problem, policy, **objective), problem.start()
    scale, _ = assert_encloses(evaluation, expected)
    assert_encloses(ctg.evaluate(problem, lambda x: {policy[x]: 1.0}, **objective), expected)
    scale = max(scale, *map(abs, optimum.values()))
    loss = expected[start] - optimum[start]
    assert evaluation.loss() == pytest.approx(loss, abs=3 * TOLERANCE * scale)
    solution = evaluation.optimum
    exact_values = rational.compute_policy_values(model, get_choices(solution, model), 0.9)
    for optimal_policy in (solution, solution.policy, pickle.loads(pickle.dumps(solution))):
        assert_encloses(ctg.evaluate(problem, optimal_policy, **objective), exact_values)


def assert_agrees_with_stored(problem, **objective):
    solution = ctg.solve(problem, matrix_free=True, **objective)
    stored = ctg.solve(problem, matrix_free=False, **objective)
    assert set(solution.states) == set(stored.states)
    assert solution.model.n_pairs == stored.model.n_pairs
    policy_values = ctg.evaluate(problem, solution, matrix_free=False, **objective)
    scale = np.abs(stored.bias if stored.criterion == "average" else stored.values).max()
    for x in stored.states:
        lower, upper = solution.bounds(x)
        assert upper - lower <= TOLERANCE * np.abs(stored.values).max()
        for reference_lower, reference_upper in (stored.bounds(x), policy_values.bounds(x)):
            assert lower <= reference_upper and reference_lower <= upper
        assert solution.q(x) == pytest.approx(stored.q(x), abs=1e-4 * scale)


@settings(max_examples=15)
@given(SEEDS, st.sampled_from([{"discount": 0.9}, {"criterion": "average"}, {"horizon": 4}]))
def test_post_decision_states_give_the_stored_solution(seed, objective):
    assert_agrees_with_stored(make_workshop(seed), **objective)


@settings(max_examples=15)
@given(SEEDS, st.sampled_from(["discounted", "average", "total"]))
def test_continuous_time_gives_the_stored_solution(seed, criterion):
    rate = 0.3 if criterion == "discounted" else None
    problem = make_tandem(seed, drains=criterion == "total", discount_rate=rate)
    assert_agrees_with_stored(problem, criterion=criterion)


def test_an_infinite_terminal_cost_is_avoided_or_gives_an_infinite_value():
    problem = make_table(11, "finite")
    problem.terminal_costs[:] = np.where(np.arange(problem.is_terminal.size) % 3, 1.0, math.inf)
    solution, stored = (ctg.solve(problem, horizon=3, matrix_free=flag) for flag in (True, False))
    values = [(solution.value(x, k), stored.value(x, k)) for x in stored.states for k in range(4)]
    assert {math.isinf(value) for value, _ in values} == {False, True}
    for value, expected in values:
        assert value == pytest.approx(expected, rel=1e-12)
