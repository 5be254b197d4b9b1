"""What the matrix-free solver reports about invalid problems, and about those it does not cover."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from matrix_free.random_problems import make_table

import costtogo as ctg
from costtogo.errors import SizeLimitError
from costtogo.runtime import resources


def make_chain(state_count=300):
    """Return a `Table` that walks from state 0 to the last, which is terminal, at cost 1 a step."""
    problem = make_table(0, "total")
    indices, shape = np.arange(state_count), (state_count, *problem.costs.shape[1:])
    problem.successors = np.minimum(indices + 1, state_count - 1)[:, None, None] + np.zeros(
        shape, int
    )
    problem.probabilities, problem.costs = np.full(shape, 1 / 3), np.ones(shape)
    problem.costs[:, -1] = math.inf
    problem.action_counts, problem.is_terminal = np.full(state_count, 2), indices == state_count - 1
    problem.terminal_costs, problem.low, problem.spacing = np.zeros(state_count), 0, 1
    return problem


def test_a_long_path_is_not_taken_for_a_stall():
    lower, upper = ctg.solve(make_chain(), matrix_free=True).bounds()
    assert lower <= 299 <= upper and upper - lower <= 299e-6


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("probabilities", (200, 1, 0), 0.5, r"state \(66, 2\), action 1: the probabilities sum"),
        ("probabilities", (200, 1), [-0.5, 1, 0.5], r"\(66, 2\), action 1: a probability is neg"),
        ("probabilities", (200, 1, 0), math.nan, r"\(66, 2\), action 1: a probability is NaN"),
        ("costs", (200, 0, 2), math.nan, r"state \(66, 2\), action 0: the cost is NaN"),
        ("costs", (200, 0, 2), -math.inf, r"state \(66, 2\), action 0: the cost is -inf"),
        ("costs", 200, math.inf, r"state \(66, 2\): there is no action"),
        ("action_counts", 200, 5, r"(?s)state \(66, 2\), action 4.*IndexError"),
        ("terminal_costs", 299, math.nan, r"(?s)state \(99, 2\).*terminal_cost is NaN"),
    ],
)
def test_an_error_far_from_the_start_is_reported_as_by_a_build(field, index, value, message):
    problem = make_chain()
    getattr(problem, field)[index] = value
    with pytest.raises(ctg.ModelError, match=message) as raised:
        ctg.solve(problem, matrix_free=True)
    with pytest.raises(ctg.ModelError) as expected:
        ctg.build(problem)
    assert str(raised.value) == str(expected.value)


def test_total_cost_names_each_case_that_it_does_not_cover():
    free_step, trap, endless = make_chain(9), make_chain(9), make_chain(9)
    free_step.costs[3, 1] = 0
    trap.successors[2, 1, 0], trap.successors[4] = 5, 4
    endless.is_terminal[:] = False
    with pytest.raises(ctg.ModelError, match="unless every step has a positive expected cost"):
        ctg.solve(free_step, matrix_free=True)
    with pytest.raises(ctg.ConvergenceError, match="cannot reach a terminal state"):
        ctg.solve(trap, matrix_free=True)
    with pytest.raises(ctg.ModelError, match="without a terminal state"):
        ctg.solve(endless, matrix_free=True)


def test_a_cheap_cycle_is_left_however_much_that_costs():
    problem = make_chain(3)
    problem.successors[0, 0], problem.costs[0, 1] = 0, 1e6
    solution = ctg.solve(problem, matrix_free=True)
    assert solution.action() == 1 and solution.value() == pytest.approx(1e6 + 1, rel=1e-6)
    assert solution.iterations < 100


def test_two_gains_are_refused_with_valid_bounds():
    problem = make_chain(4)
    problem.is_terminal[:] = False
    problem.successors[0, 1], problem.successors[1], problem.costs[1, :-1] = 2, 1, 5
    with pytest.raises(ctg.ConvergenceError, match="gain differs between states") as raised:
        ctg.solve(problem, criterion="average", matrix_free=True)
    assert np.all(raised.value.lower <= 1) and np.all(raised.value.upper >= 5)


def test_a_periodic_chain_has_its_gain_and_bias():
    problem = make_chain(7)
    problem.is_terminal[:], problem.successors[6], problem.costs[0, :-1] = False, 0, 8
    solution = ctg.solve(problem, criterion="average", matrix_free=True)
    assert solution.value() == pytest.approx(2, rel=1e-6)
    bias = dict(zip(map(problem.get_index, solution.states), solution.bias))
    assert [bias[index] for index in range(7)] == pytest.approx([3, -3, -2, -1, 0, 1, 2], abs=1e-4)


def test_the_iteration_limit_raises_with_valid_bounds():
    with pytest.raises(ctg.ConvergenceError, match="after 2 iterations; raise max_it") as raised:
        ctg.solve(make_chain(), discount=0.99, matrix_free=True, max_iterations=2)
    assert raised.value.lower[0] <= (1 - 0.99**299) / 0.01 <= raised.value.upper[0]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            lambda x: 2 * (x == (1, 1)),
            r"at state \(1, 1\): it takes action 2, but may only take 0, 1",
        ),
        (lambda x: -1, "it takes action -1, but may only take 0, 1"),
        (lambda x: 0 // (x[0] - 2), r"(?s)In the policy, at state \(2, .*ZeroDivisionError"),
        (lambda x: {0: 0.5, 1: 0.5}, "does not support a randomized policy"),
        ({(0, 0): 1}, "it gives no action"),
        (None, "needs a policy"),
    ],
)
def test_an_invalid_policy_is_reported_with_its_state(policy, message):
    with pytest.raises(ctg.ModelError, match=message):
        ctg.evaluate(make_chain(9), policy, matrix_free=True)


def test_a_policy_array_is_refused_by_a_model_with_another_order():
    problem = make_chain(9)
    policy = ctg.solve(problem, matrix_free=True).policy
    problem.successors[0, 0, 0] = 5
    with pytest.raises(ctg.ModelError, match="Pass the solution itself"):
        ctg.evaluate(problem, policy)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"matrix_free": True, "criterion": "average"}, "average reward in a model with terminal"),
        ({"matrix_free": True, "reach": (2, 2)}, "does not support reach, until"),
        ({"matrix_free": True, "method": "lp"}, "only auto, value-iteration"),
        ({"matrix_free": "yes"}, "matrix_free must be True or False"),
        ({"matrix_free": False, "checkpoint": "x.ctg"}, "checkpoint needs the matrix-free solver"),
        ({"checkpoint": 3}, "checkpoint must be a path"),
        ({"device": "gpu"}, "device must be"),
        ({"communicator": 4}, "communicator must be an mpi4py communicator"),
    ],
)
def test_other_requests_are_refused(keywords, message):
    with pytest.raises(ctg.ModelError, match=message):
        ctg.solve(make_chain(9), **keywords)


class Words(ctg.Problem):
    discount, start = 0.5, "a"

    def dynamics(self, x):
        return "b"

    def cost(self):
        return 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Words(), "Words cannot be compiled: its states include"),
        (ctg.problems.BusEngine(), "does not support logit shocks"),
        (ctg.MDP.from_table([(0, 0, 0, 1, 1)], discount=0.5), "already stores its matrix"),
    ],
)
def test_other_models_are_refused(model, message):
    with pytest.raises(ctg.ModelError, match=message):
        ctg.solve(model, matrix_free=True)


@dataclass
class Backlog(ctg.Problem):
    """Poisson arrivals accumulate up to `cap`. A backlog of `alarm` or more costs `penalty`."""

    cap: int = 10**15
    alarm: int = 10**15
    penalty: float = 0.0
    limit: int = 10**15  # more arrivals raise an exception

    start, noise = 0, ctg.dist.poisson(5)

    def dynamics(self, x, u, count):
        return min(x + count + 0 // (count < self.limit), self.cap)

    def cost(self, x, u, count):
        return self.penalty * (x + count >= self.alarm) + 1


def test_an_unbounded_model_is_refused_when_the_memory_is_full(monkeypatch):
    monkeypatch.setattr(
        resources, "get_memory_status", lambda: resources.MemoryStatus(2**25, 2**24)
    )
    monkeypatch.setattr(resources, "poll_memory_status", lambda _: resources.get_memory_status())
    with pytest.raises(SizeLimitError, match=r"states so far, needs .* cap on the state missing"):
        ctg.solve(Backlog(), discount=0.5, matrix_free=True)


def test_a_large_cost_in_the_far_tail_counts():
    from scipy import stats

    solution = ctg.solve(Backlog(alarm=70, penalty=1e55), horizon=1, matrix_free=True)
    assert solution.value() == pytest.approx(1 + 1e55 * stats.poisson(5).sf(69), rel=1e-9)
    assert solution.value() > 10


def test_outcomes_are_impossible_from_where_the_methods_fail_in_the_far_tail():
    assert ctg.solve(
        Backlog(cap=500, limit=60), discount=0.5, matrix_free=True
    ).value() == pytest.approx(2)
    with pytest.raises(ctg.ModelError, match="ZeroDivisionError"):
        ctg.solve(Backlog(cap=500, limit=20), discount=0.5, matrix_free=True)


@dataclass
class Lottery(ctg.Problem):
    """The terms of the mean cost fall by exp(`growth`) * 0.9 for each further trial."""

    growth: float
    discount, start, noise = 0.5, 0, ctg.dist.geometric(0.1)

    def dynamics(self, x):
        return x

    def cost(self, x, u, trials):
        return SCALE * math.exp(self.growth * trials)


SCALE = 1.0


def test_a_tail_whose_costs_have_not_died_out_is_refused():
    lower, upper = ctg.solve(Lottery(0.05), matrix_free=True).bounds()
    assert lower <= 0.2 * math.exp(0.05) / (1 - 0.9 * math.exp(0.05)) <= upper
    with pytest.raises(ctg.ModelError, match="still matters at a tail probability"):
        ctg.solve(Lottery(0.1024), matrix_free=True)


def test_a_result_ignores_later_changes_to_fields_and_reports_those_to_globals(monkeypatch):
    problem = make_chain(9)
    evaluation = ctg.evaluate(problem, lambda x: 0, matrix_free=True)
    problem.successors[:], problem.costs[:] = 10**9, 7
    assert evaluation.loss() == 0 and evaluation.optimum.q() == pytest.approx({0: 8, 1: 8})
    solution = ctg.solve(Lottery(0.05), matrix_free=True)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    for query in (solution.q, solution.occupancy):
        with pytest.raises(ctg.ModelError, match="has changed since it was solved"):
            query()


def test_a_failure_beyond_the_horizon_is_ignored():
    problem = make_chain()
    problem.costs[20] = math.nan
    assert ctg.solve(problem, horizon=5, matrix_free=True).value() == pytest.approx(5)


@pytest.mark.parametrize("matrix_free", [None, True])
def test_continuous_states_are_refused_at_once(matrix_free):
    with pytest.raises(SizeLimitError, match="states are continuous"):
        ctg.solve(ctg.problems.Growth(), matrix_free=matrix_free)


@pytest.mark.parametrize("discount", [0.9, 0.999])
@pytest.mark.parametrize("period", [2, 3, 7])
def test_a_discounted_cycle_has_its_closed_form(discount, period):
    problem = make_chain(period)
    problem.is_terminal[:], problem.successors[-1], problem.costs[0, :-1] = False, 0, 8
    lower, upper = ctg.solve(
        problem, discount=discount, matrix_free=True, max_iterations=500
    ).bounds()
    assert lower <= 1 / (1 - discount) + 7 / (1 - discount**period) <= upper


@pytest.mark.parametrize("objective", [{"discount": 0.5}, {"horizon": 2}, {}])
def test_a_terminal_start_has_its_terminal_cost(objective):
    problem = make_chain(3)
    problem.is_terminal[0], problem.terminal_costs[0] = True, 4
    assert ctg.solve(problem, matrix_free=True, **objective).bounds() == (4, 4)
