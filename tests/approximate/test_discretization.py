"""Multilinear interpolation and `solve_on_grid`."""

import sys
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator
from scipy.linalg import solve_discrete_are

import costtogo as ctg
from costtogo import problems
from costtogo.approximate import solve_on_grid
from costtogo.approximate.interpolation import Grid
from costtogo.control import Plant

AXES = st.lists(st.integers(-9, 9), min_size=2, max_size=4, unique=True).map(sorted)


@given(st.lists(AXES, min_size=1, max_size=3), st.integers(0, 99))
def test_weights_are_multilinear(axes, seed):
    grid, rng = Grid([np.array(axis, float) for axis in axes]), np.random.default_rng(seed)
    values, points = rng.normal(size=grid.shape), rng.uniform(-10, 10, (20, len(axes)))
    inside = points.clip(*np.array([[axis[0], axis[-1]] for axis in axes]).T)
    expected = RegularGridInterpolator(axes, values)(inside)
    assert grid.interpolate_values(values.ravel(), points) == pytest.approx(expected)
    assert grid.compute_weights(points)[1].min() >= 0


def test_growth_converges_to_its_closed_form():
    growth, errors = problems.Growth(), []
    result = solve_on_grid(growth, 26)
    for _ in range(3):
        errors.append(max(abs(result.value(y) - growth.exact_value(y)) for y in (0.3, 0.77, 1.5)))
        refinement = result.refine()
        assert abs(refinement.value_moved) <= refinement.most_moved
        result = refinement.fine
    assert errors[0] > 3 * errors[1] > 9 * errors[2]  # the error is of second order
    assert result.value() == pytest.approx(growth.exact_value(1), abs=1e-3)
    assert {result.action(y) for y in (0.3, 0.77, 1.5)} == {0.36}
    assert result.worth().lower < growth.exact_value(1) < result.worth().upper
    assert "approximate" in repr(result) and str(result.worth()) in str(result)
    assert f"{refinement.value_moved:.3g}" in repr(refinement)


@dataclass
class Mass(Plant):
    dt: float = 0.25
    discount: float = 0.9
    variance: float = 0.0

    def start(self):
        return [1.0, 0.0]

    def input_bounds(self):
        return -2, 2

    def noise(self):
        return np.diag([0, self.variance])

    def next_state(self, x, u):
        return [x[0] + self.dt * x[1] + self.dt**2 / 2 * u[0], x[1] + self.dt * u[0]]

    def cost(self, x, u):
        return x[0] ** 2 + x[1] ** 2 + u[0] ** 2


def solve_riccati(discount):
    A, B = np.array([[1, 0.25], [0, 1]]), np.array([[0.25**2 / 2], [0.25]])
    return solve_discrete_are(discount**0.5 * A, discount**0.5 * B, np.eye(2), np.eye(1))


@pytest.mark.slow
def test_a_double_integrator_converges_to_the_lqr_value():
    P, errors = solve_riccati(0.9), []
    for count in (31, 61, 121):
        result = solve_on_grid(Mass(), [np.linspace(-1.5, 1.5, count)] * 2, inputs=count)
        errors.append(result.value() - P[0, 0])
    assert errors[0] > 3 * errors[1] > 9 * errors[2] > 0
    assert errors[2] < 0.01 * P[0, 0]
    assert P[0, 0] < result.worth().mean < result.value()
    assert result.values.shape == (121, 121)
    stats, _ = ctg.train(ctg.make_env(Mass(), max_episode_steps=50), result)
    assert stats[0]["Length"] == 50


def test_noise_cost_and_fallback_without_casadi(monkeypatch):
    P, axes = solve_riccati(0.9), [np.linspace(-1.5, 1.5, 61)] * 2
    noiseless, noisy = (solve_on_grid(Mass(variance=v), axes, inputs=41).value() for v in (0, 0.02))
    assert noisy - noiseless == pytest.approx(0.9 / 0.1 * 0.02 * P[1, 1], rel=0.06)
    traced = solve_on_grid(Mass(), [axes[0][::6]] * 2, inputs=5).values
    monkeypatch.setitem(sys.modules, "costtogo.control.symbolic.batches", None)
    assert solve_on_grid(Mass(), [axes[0][::6]] * 2, inputs=5).values == pytest.approx(traced)


def test_continuous_time_plant_matches_ilqr():
    pendulum = problems.plants.Pendulum(dt=0.1)
    result = solve_on_grid(pendulum, [np.linspace(-3, 4.5, 121), np.linspace(-8, 8, 81)], inputs=11)
    optimum = ctg.control.ilqr(pendulum).cost
    assert optimum * 0.999 < result.worth().mean < 1.1 * optimum


@dataclass
class Seasonal(problems.Inventory):
    def cost(self, stock, order, demand, k):
        return (1 + k) * order + (stock + order - demand) ** 2

    def terminal_cost(self, stock):
        return -stock


class Restock(ctg.PostDecision):
    discount, noise_parts = 0.8, 2

    def start(self):
        return 0

    def actions(self, x):
        return range(4 - x)

    def post_decision(self, x, u):
        return x + u

    def cost(self, x, u):
        return u + (u > 0)

    def noise(self, y, part):
        return {0: 0.5, part + 1: 0.5}

    def dynamics(self, y, w):
        return max(0, y - w)

    def noise_cost(self, y, w):
        return 4 * max(0, w - y)


class MassWithTarget(Mass):
    target = (0, 0)


@pytest.mark.parametrize(
    ("problem", "objective", "axes"),
    [
        (problems.Inventory(horizon=3), {}, [range(3)]),
        (problems.Inventory(horizon=1), {}, [range(3)]),
        (problems.Inventory(), {"criterion": "average"}, [range(3)]),
        (Seasonal(horizon=4), {}, [range(3)]),
        (problems.Gambler(goal=10), {}, [range(11)]),
        (Restock(), {}, [range(4)]),
    ],
)
def test_grid_of_all_states_is_exact(problem, objective, axes):
    result, optimum = solve_on_grid(problem, axes, **objective), ctg.solve(problem, **objective)
    assert result.value() == pytest.approx(optimum.value())
    assert ctg.evaluate(problem, result, **objective).losses.max() == 0
    assert abs(result.worth().mean - optimum.value()) < 2 * result.worth().margin


def test_mountain_car_value_matches_simulation():
    result = solve_on_grid(problems.MountainCar())
    assert 95 < result.worth().mean < 100
    assert result.value() == pytest.approx(result.worth().mean, rel=0.1)
    assert result.action((0.55, 0.0)) is None
    with pytest.raises(ctg.ModelError, match="solve_on_grid"):
        ctg.solve(problems.MountainCar())


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (problems.MountainCar(), {"grid": [10]}, "must have 2 axes"),
        (problems.Growth(), {"grid": [[2, 1]]}, "strictly increasing"),
        (problems.MountainCar(), {"grid": 10**5}, "A grid may have"),
        (problems.RecyclingRobot(), {}, "states that are numbers"),
        (Mass(), {}, "Axis 0 of the grid has no bounds"),
        (Mass(), {"grid": [[0, 1]] * 2, "inputs": [[-5, 5]]}, "outside Mass.input_bounds"),
        (MassWithTarget(), {}, "cannot enforce"),
    ],
)
def test_invalid_arguments_are_rejected(model, keywords, message):
    with pytest.raises(ctg.ModelError, match=message):
        solve_on_grid(model, **keywords)


@pytest.mark.parametrize(("problem", "k"), [(Seasonal(), 3), (problems.Inventory(), -1)])
def test_out_of_range_stage_is_rejected(problem, k):
    with pytest.raises(ctg.ModelError, match=r"The stage k must be in \[0, "):
        solve_on_grid(problem, [[0, 1, 2]], horizon=3).value(0, k)
