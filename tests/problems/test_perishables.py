"""`perishable` and `substitution`, against mdpax's figures and against unit-by-unit models."""

import itertools
import re
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import costtogo as ctg
from costtogo.frontend.jit import program_cache
from costtogo.problems import Perishable, Substitution


def issue_units(stock, demand, issuing):
    """Return the stock that remains after `demand`, which is served one unit at a time."""
    units = [age for age, count in enumerate(stock) for _ in range(count)]
    for _ in range(min(demand, len(units))):
        units.pop(0 if issuing == "fifo" else -1)
    return tuple(units.count(age) for age in range(len(stock)))


def get_transitions(problem, x, u):
    transitions = Counter()
    for w, probability in problem.noise(x).items():
        transitions[problem.dynamics(x, u, w)] += probability
    return transitions


@pytest.mark.parametrize(("issuing", "expected"), [("lifo", 1603.5974), ("fifo", 1510.4701)])
def test_perishable_has_the_published_cost(issuing, expected):
    solution = ctg.solve(Perishable(issuing=issuing))
    assert solution.value() == pytest.approx(expected, abs=6e-5)
    assert len(solution.states) == 121


@pytest.mark.slow
def test_substitution_has_the_published_gain():
    solution = ctg.solve(Substitution())
    assert solution.value() == pytest.approx(4.5032, abs=2e-4)
    assert len(solution.states) == 14_641
    assert solution.action((0, 0, 0, 0)) == (8, 7)


@pytest.mark.parametrize("issuing", ["fifo", "lifo"])
@pytest.mark.parametrize(("life", "lead_time"), [(1, 1), (1, 3), (3, 2), (4, 1)])
def test_perishable_matches_a_unit_by_unit_model(life, lead_time, issuing):
    problem, order = Perishable(life, lead_time, issuing, max_order=2, max_demand=9), 1
    cdf = stats.gamma(4).cdf(np.arange(9) + 0.5)  # mean 4, coefficient of variation 0.5
    for x in itertools.product(range(3), repeat=life + lead_time - 1):
        expected, expected_cost = Counter(), 3 * order
        for demand, probability in enumerate(np.diff([0, *cdf, 1])):
            expired, *held = issue_units(x[:life], demand, issuing)
            expected[(*held, *x[life:], order)] += probability
            shortage = max(demand - sum(x[:life]), 0)
            expected_cost += probability * (5 * shortage + 7 * expired + sum(held))
        assert get_transitions(problem, x, order) == pytest.approx(expected, abs=1e-14)
        assert problem.cost(x, order) == pytest.approx(expected_cost, rel=1e-13)


@pytest.mark.parametrize(("life", "share"), [(1, 0.5), (2, 0), (2, 1), (3, 0.3)])
def test_substitution_matches_a_unit_by_unit_model(life, share):
    problem = Substitution(life, 1.5, 0.8, 2, 1, share, 3, 2, 0.7, 0.4)
    draws = np.array([d for d in np.ndindex(20, 16, 16) if d[2] <= d[1]]).T
    demand_a, demand_b, switches = draws
    demand_probabilities = stats.poisson.pmf(demand_a, 1.5) * stats.poisson.pmf(demand_b, 0.8)
    for x in itertools.product(*[range(3)] * life, *[range(2)] * life):
        stock_a, stock_b = sum(x[:life]), sum(x[life:])
        excess = np.maximum(demand_b - stock_b, 0)
        sales = np.zeros((stock_a + 1, stock_b + 1))
        np.add.at(
            sales,
            (np.minimum(demand_a + switches, stock_a), demand_b - excess),
            demand_probabilities * stats.binom.pmf(switches, excess, share),
        )
        expected, expected_reward = Counter(), -0.7 * 2 - 0.4 * 1
        for (a, b), probability in np.ndenumerate(sales):
            held_a, held_b = issue_units(x[:life], a, "fifo"), issue_units(x[life:], b, "fifo")
            expected[(*held_a[1:], 2, *held_b[1:], 1)] += probability
            expected_reward += probability * (3 * a + 2 * b)
        assert get_transitions(problem, x, (2, 1)) == pytest.approx(expected, abs=1e-12)
        assert problem.reward(x, (2, 1)) == pytest.approx(expected_reward, abs=1e-11)


@pytest.mark.parametrize(
    "problem",
    [Perishable(4, 2, "lifo", max_order=1), Substitution(max_order_a=2, max_order_b=1)],
    ids=["perishable", "substitution"],
)
def test_compiled_methods_do_not_allocate(problem, monkeypatch):
    monkeypatch.setattr(program_cache, "_programs", type(program_cache._programs)())
    compiled = ctg.solve(ctg.build(problem, compiled=True))
    assert compiled.value() == ctg.solve(ctg.build(problem, compiled=False)).value()
    [[[program]]] = [list(programs.values()) for programs in program_cache._programs.values()]
    assert "def _noise" in program._source
    assert not re.findall(r"make_list|make_dict|_np\.empty|_masses\.", program._source)


@pytest.mark.parametrize(
    ("problem_class", "name", "value"),
    [
        (Perishable, "life", 0),
        (Perishable, "lead_time", 1.5),
        (Perishable, "issuing", "random"),
        (Perishable, "demand_variation", 0),
        (Substitution, "max_order_b", 0),
        (Substitution, "substitution_probability", 1.5),
    ],
)
def test_invalid_parameter_is_named(problem_class, name, value):
    with pytest.raises(ctg.ModelError, match=f"{name} must be"):
        problem_class(**{name: value})
