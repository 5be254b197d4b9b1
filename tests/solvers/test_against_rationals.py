"""The bounds contain the exact optimum and the policy's exact value, and meet the tolerance."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rational import (
    compute_optimal_values,
    compute_policy_values,
    compute_q_value,
    draw_tables,
    make_rational_model,
)

import costtogo as ctg
from costtogo.solvers.iterative import inexact_policy_iteration

SENSES = st.sampled_from(["max", "min"])
DISCOUNTS = st.sampled_from([0.0, 0.3, 0.9, 0.999, 1 - 1e-6, 1 - 1e-10])
OPTIMIZERS = {"max": max, "min": min}
CLASSICAL_METHODS = ["vi", "q-iteration", "gauss-seidel", "pi", "mpi", "lp"]


def assert_encloses(result, x, expected, gross_value, k=0):
    lower, upper = map(Fraction, result.bounds(x, k))
    assert lower <= expected <= upper
    assert lower <= result.value(x, k) <= upper
    assert upper - lower <= Fraction(1e-6) * gross_value + Fraction(1e-250)


def check_discounted(rows, sense, discount, method=None):
    solution = ctg.solve(ctg.MDP.from_table(rows, sense), discount=discount, method=method)
    model = make_rational_model(rows)
    policy = {x: {solution.action(x): 1} for x in model}
    expected = compute_optimal_values(model, discount, OPTIMIZERS[sense])
    policy_value, gross_value = (
        compute_policy_values(model, policy, discount, f) for f in (Fraction, abs)
    )
    for x in model:
        assert_encloses(solution, x, expected[x], gross_value[x])
        assert_encloses(solution, x, policy_value[x], gross_value[x])
        ties = {
            u for u, o in model[x].items() if compute_q_value(o, discount, expected) == expected[x]
        }
        assert ties | {solution.action(x)} <= set(solution.best_actions(x))


@pytest.mark.parametrize(
    "max_dense_states", [inexact_policy_iteration._MAX_DENSE_STATES, 0], ids=["dense", "iterative"]
)
@settings(max_examples=200)
@given(draw_tables(), SENSES, DISCOUNTS)
def test_discounted(max_dense_states, rows, sense, discount):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inexact_policy_iteration, "_MAX_DENSE_STATES", max_dense_states)
        check_discounted(rows, sense, discount)


@pytest.mark.parametrize("method", CLASSICAL_METHODS)
@settings(max_examples=50)
@given(draw_tables(), SENSES, st.sampled_from([0.0, 0.5, 0.9]))
def test_classical_methods_meet_the_tolerance(method, rows, sense, discount):
    check_discounted(rows, sense, discount, method)


@settings(max_examples=150)
@given(draw_tables(), SENSES, st.sampled_from([0.0, 0.5, 1.0]), st.integers(0, 7))
def test_finite_horizon(rows, sense, discount, horizon):
    solution = ctg.solve(ctg.MDP.from_table(rows, sense), discount=discount, horizon=horizon)
    model = make_rational_model(rows)
    expected = policy_value = gross_value = dict.fromkeys(model, Fraction(0))
    for k in reversed(range(horizon)):
        taken_outcomes = {x: model[x][solution.action(x, k)] for x in model}
        policy_value = {
            x: compute_q_value(taken_outcomes[x], discount, policy_value) for x in model
        }
        # The error also scales with the cancelling rewards of actions tied within rounding.
        tied_outcomes = {x: [model[x][u] for u in solution.best_actions(x, k)] for x in model}
        gross_value = {
            x: max(compute_q_value(o, discount, gross_value, abs) for o in tied_outcomes[x])
            for x in model
        }
        expected = {
            x: OPTIMIZERS[sense](compute_q_value(o, discount, expected) for o in model[x].values())
            for x in model
        }
        for x in model:
            assert_encloses(solution, x, expected[x], gross_value[x], k)
            assert_encloses(solution, x, policy_value[x], gross_value[x], k)


@settings(max_examples=100)
@given(draw_tables(), SENSES, DISCOUNTS, st.randoms(use_true_random=False))
def test_randomised_policies(rows, sense, discount, random):
    model, policy = make_rational_model(rows), {}
    for x, actions in model.items():
        weights = {u: random.randint(1, 4) for u in actions}
        policy[x] = {u: Fraction(weight, sum(weights.values())) for u, weight in weights.items()}
    evaluation = ctg.evaluate(ctg.MDP.from_table(rows, sense), policy, discount=discount)
    expected, gross_value = (
        compute_policy_values(model, policy, discount, f) for f in (Fraction, abs)
    )
    for x in model:
        assert_encloses(evaluation, x, expected[x], gross_value[x])
