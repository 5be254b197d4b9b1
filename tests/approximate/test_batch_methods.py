"""Transition datasets, fitted Q-iteration, LSTD and LSPI."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import costtogo as ctg
from costtogo import problems
from costtogo.agents import Aggregation, Fourier, Tiles
from costtogo.approximate import Experience, collect, fitted_q, lspi, lstd, solve_on_grid

# From 0, waiting costs 1 and going on costs 0 or 4. From 1, the end costs 3.
ROWS = [
    (0, "wait", 1, 0, 0),
    (0, "go", 0, 1, 0),
    (0, "go", 4, 0, 0),
    (1, "go", 3, 2, 1),
    (1, "wait", 2, 1, 0),
]
LOG = pd.DataFrame(ROWS, columns=["x", "action", "cost", "next_x", "done"])
# With the discount 1/2: v(1) = 3, and v(0) = 2 by waiting.
Q = {0: {"wait": 2, "go": 2 + (3 + 2) / 4}, 1: {"wait": 2 + 3 / 2, "go": 3}}


@pytest.mark.parametrize(
    "fit_policy",
    [
        lambda log: fitted_q(log, DecisionTreeRegressor(), discount=0.5, iterations=40),
        lambda log: fitted_q(log, LinearRegression(), discount=0.5, iterations=40),
        lambda log: lspi(log, Aggregation(3), discount=0.5),
        lambda log: lspi(log, lambda x: [1, x], discount=0.5),
        lambda log: lstd(log, {0: "wait", 1: "go"}, Fourier(1), discount=0.5),
    ],
)
def test_q_values_match_closed_form(fit_policy):
    result = fit_policy(LOG)
    for x, expected in Q.items():
        assert result.q(x) == pytest.approx(expected, abs=1e-3)
    assert [result.action(x) for x in (0, 1)] == ["wait", "go"]
    assert "approximate" in repr(result) and "no model to simulate" in str(result)


@pytest.mark.parametrize(
    "text",
    [
        LOG.to_csv(index=False),
        "\ufeffA log\n\nX; Action; Cost; Next X; Done\r\n0;wait;1,0;0;FALSE\r\n;;;;\r\n"
        "0;go;0;1;false\r\n0;go;4;0;no\r\n1;go;3;;TRUE\r\n1;wait;2;1;0\r\n\r\n",
        LOG.assign(note="a")[["note", "done", "next_x", "cost", "action", "x"]]
        .rename(columns={"next_x": "x_next"})
        .to_csv(sep="\t"),
    ],
)
def test_csv_dialects(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, newline="")
    assert lspi(tmp_path / "log.csv", lambda x: [1, x], discount=0.5).q(0) == pytest.approx(
        Q[0], abs=1e-3
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,action,cost\n0,a,1\n", "line 1: a header must name"),
        ("x,action,cost,next_x\n0,a,1,0\n0,a,,1\n", "line 3: a cell is empty"),
        ("x,action,cost,next_x\n0,a,1,zero\n", "line 2: 'zero' is not a number"),
        ("x,action,cost,next_x\n0,a,1,5,0\n", "line 2: the row has more cells"),
        ("x,action,cost,next_x,done\n0,a,1,0,2\n", "done must be true or false"),
        ("x,action,cost,next_x\n", "no transitions"),
    ],
)
def test_malformed_logs_are_rejected(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(ctg.ModelError, match=message):
        Experience.from_table(tmp_path / "log.csv")


@pytest.mark.parametrize("problem", [problems.Inventory(horizon=3), problems.Gambler(goal=8)])
def test_finite_horizon_and_action_masks(problem):
    data, optimum = collect(problem, 20_000, seed=0), ctg.solve(problem)
    for result in (
        fitted_q(data, DecisionTreeRegressor(), iterations=30),
        lspi(data, Aggregation(9)),
    ):
        assert result.q(2) == pytest.approx(optimum.q(2), rel=0.03, abs=0.05)
        assert ctg.evaluate(problem, result).loss() < 0.01
        assert abs(result.worth().mean - optimum.value()) < 2 * result.worth().margin


def test_model_supplies_masks_and_simulation():
    rows = [
        (x, u, float(x + u == 4), x + u, x + u == 4)
        for x in (1, 2, 3)
        for u in (1, 2)
        if u <= min(x, 4 - x)
    ]
    log = pd.DataFrame(rows, columns=["state", "action", "reward", "next_state", "terminal"])
    result = lspi(log, Aggregation(5), discount=0.5, model=problems.Gambler(goal=4))
    assert result.q(2) == pytest.approx({1: 0.5, 2: 1}, abs=1e-4)
    assert result.worth().mean == pytest.approx(0.4, abs=0.15)


@pytest.mark.slow
def test_lspi_matches_grid_on_mountain_car():
    car = problems.MountainCar()
    result = lspi(car, Tiles(), discount=0.99, samples=30_000, seed=0)
    grid = solve_on_grid(car, 101, discount=0.99)
    for x in [(-0.5, 0.0), (-0.9, 0.0), (0.0, 0.04)]:
        assert result.value(x) == pytest.approx(grid.value(x), abs=6)


def test_fitted_q_in_gymnasium_environment():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    result = fitted_q(env, DecisionTreeRegressor(), discount=0.9, seed=0)
    assert result.value(0) == pytest.approx(0.9**5)
    assert result.worth().mean == 1


def test_invalid_arguments_are_rejected():
    class DivergentRegressor:
        def fit(self, X, y):
            self.level = 10 * np.mean(y)

        def predict(self, X):
            return np.full(len(X), self.level)

    with pytest.raises(ctg.ConvergenceError, match="diverged"):
        fitted_q(LOG, DivergentRegressor(), discount=0.9)
    with pytest.raises(ctg.ModelError, match="object with fit and predict"):
        fitted_q(LOG, LinearRegression, discount=0.9)
    with pytest.raises(ctg.ModelError, match="discount is required"):
        lspi(LOG)


@pytest.mark.slow
def test_lspi_defaults_beat_heuristic_on_mountain_car():
    """The heuristic accelerates in the direction of the velocity."""
    car = problems.MountainCar()
    heuristic = ctg.simulate(car, lambda x: 2 * (x.velocity >= 0), 20, seed=0)
    assert lspi(car, seed=1).worth(episodes=20, steps=300).mean < heuristic.mean


def test_value_advantage_fit_on_deterministic_model():
    class Halving(ctg.Problem):
        """Halving costs x / 4 more than keeping. So v(x) = 5/4 x / (1 - 1/4)."""

        discount, start, actions = 0.5, 0.7, (1.0, 0.5)

        def state_bounds(self):
            return 0.0, 1.0

        def dynamics(self, x, u):
            return u * x

        def cost(self, x, u):
            return x * (1.5 - u / 2)

    data = collect(ctg.make_env(Halving(), listed=False), 41, seed=0)
    result = fitted_q(data, LinearRegression(), iterations=40)
    assert data.is_exhaustive
    assert result.q(0.6) == pytest.approx({0.5: 1.0, 1.0: 0.6 + 0.5}, rel=1e-5)


def test_fractional_value_of_integer_component_is_rejected():
    log = pd.DataFrame([(1.4, 1, 0, 2)], columns=["x", "action", "reward", "next_x"])
    with pytest.raises(ctg.ModelError, match=r"state \[1.4\] has a fractional value"):
        Experience.from_table(log, problems.Gambler(goal=4))


class Stock(NamedTuple):
    on_hand: int
    due: int


def test_columns_match_components_by_name_or_index():
    rows = [(Stock(a, b), 0, Stock(b, a), 1.0, 0.0) for a in range(3) for b in range(3)]
    model = ctg.MDP.from_table(rows, discount=0.9, start=Stock(0, 0))
    columns = ["Due", "On hand", "action", "reward", "next_on_hand", "next_due"]
    data = Experience.from_table(pd.DataFrame([(1, 2, 0, 0, 0, 1)], columns=columns), model)
    assert (data.states, data.next_states) == ([Stock(2, 1)], [Stock(0, 1)])
    columns = ["x2", "x1", "action", "reward", "next_x1", "next_x2"]
    data = Experience.from_table(pd.DataFrame([(1, 2, 0, 0, 0, 1)], columns=columns))
    assert data.states == [(2, 1)]
    columns = ["due", "stock", "action", "reward", "next_due", "next_stock"]
    with pytest.raises(ctg.ModelError, match="has the components"):
        Experience.from_table(pd.DataFrame([(1, 2, 0, 0, 0, 1)], columns=columns), model)
