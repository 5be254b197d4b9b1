"""The default choice between a stored and a matrix-free solve, at limits made small."""

import pickle

import numpy as np
import pytest
from matrix_free.random_problems import make_table

import costtogo as ctg
from costtogo.builder import api
from costtogo.errors import SizeLimitError
from costtogo.frontend import limits
from costtogo.runtime import jit_budget
from costtogo.solvers.matrix_free import results, selection

PROBLEM = make_table(2, "average", max_states=900)


@pytest.fixture(autouse=True)
def make_every_model_large(monkeypatch):
    monkeypatch.setattr(jit_budget.BUILD_STATES, "limit", 10)
    monkeypatch.setattr(limits, "_LARGE_TRANSITIONS", 10)


@pytest.fixture
def make_nothing_fit(monkeypatch):
    for module in (limits, selection):
        monkeypatch.setattr(module, "MAX_STATES", 200)


def is_matrix_free(result):
    return any(attempt.strategy == "matrix-free" for attempt in result.diagnostics)


@pytest.mark.parametrize("objective", [{"discount": 0.5}, {"criterion": "average"}])
def test_a_large_model_that_fits_acts_as_a_stored_one(objective, monkeypatch):
    monkeypatch.setattr(selection, "_SOLVE_COST", 1000)
    stored = ctg.solve(PROBLEM, matrix_free=False, **objective)
    with monkeypatch.context() as patch:
        patch.setattr(results, "build_from_signature", None)
        solution = ctg.solve(PROBLEM, **objective)
        assert is_matrix_free(solution) and "matrix-free" in str(solution).lower()
        assert solution.value() == pytest.approx(stored.value(), rel=1e-6)
        assert solution.action() in stored.best_actions()
    assert solution.states == stored.states == api.build(PROBLEM, **objective).states
    assert np.all(solution.lower <= stored.upper) and np.all(stored.lower <= solution.upper)
    assert ctg.evaluate(PROBLEM, solution.policy, **objective).loss() == 0
    assert solution.q() == pytest.approx(
        stored.q(), rel=1e-4, abs=1e-4 * np.abs(stored.values).max()
    )
    assert sum(solution.occupancy().values()) == pytest.approx(1)
    assert pickle.loads(pickle.dumps(solution)).bounds() == solution.bounds()
    ctg.verify(solution, solution.model)


def test_a_large_model_that_fits_is_stored_if_sweeps_would_be_slower(monkeypatch):
    monkeypatch.setattr(selection, "_MIN_BACKUPS", 0)
    monkeypatch.setattr(selection, "_SOLVE_COST", 0)
    monkeypatch.setattr(selection, "_BUILD_COST", 2)
    assert not is_matrix_free(ctg.solve(PROBLEM, discount=0.99))


@pytest.mark.parametrize("keywords", [{}, {"horizon": 3}, {"discount": 0.5, "method": "vi"}])
def test_a_large_model_that_fits_is_stored_for_other_requests(keywords):
    assert not is_matrix_free(ctg.solve(PROBLEM, **keywords or {"discount": 0.0, "method": "pi"}))


@pytest.mark.parametrize("objective", [{"discount": 0.9}, {"horizon": 30}])
def test_a_model_past_the_limits_is_solved_matrix_free(objective, request):
    stored = ctg.solve(PROBLEM, matrix_free=False, **objective)
    request.getfixturevalue("make_nothing_fit")
    solution = ctg.solve(PROBLEM, **objective)
    for result in (solution, ctg.evaluate(PROBLEM, solution, **objective)):
        assert is_matrix_free(result) and result.value() == pytest.approx(stored.value(), rel=1e-6)
    with pytest.raises(SizeLimitError, match=r"needs the transition matrix.* 200 states"):
        solution.occupancy()
    with pytest.raises(SizeLimitError, match="limit of 200 states"):
        ctg.solve(PROBLEM, matrix_free=False, **objective)


def test_a_request_that_neither_solver_covers_gives_both_reasons(make_nothing_fit):
    with pytest.raises(SizeLimitError, match=r"past the limit of.* does not support total reward"):
        ctg.solve(PROBLEM, criterion="total")
