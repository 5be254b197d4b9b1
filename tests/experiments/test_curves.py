"""Learning curves, bandit curves and the reproductions of published figures."""

import math

import gymnasium as gym
import numpy as np
import pytest
import styles
from matplotlib.figure import Figure
from scipy import integrate, stats

import costtogo as ctg
from costtogo import agents, problems
from costtogo.experiments.curves import Curves
from costtogo.reporting.reproductions import cliff, random_walk, ten_armed, windy_target
from costtogo.runtime import jit_budget
from costtogo.visualization.figures import create_figure


def test_scores_are_exact():
    """At first it never orders, which costs 1.5 a stage, and its table is all zeros."""
    problem = problems.Inventory(horizon=3)
    env, solution = ctg.make_env(problem), ctg.solve(problem)
    agent = agents.QLearning(env, alpha=agents.harmonic(power=0.8), epsilon=0.5)
    curves = ctg.learning_curves(env, agent, 1_000_000, runs=4, checkpoints=[0, 10], seed=0)
    assert curves.checkpoints.tolist() == [0, 10, 1_000_000]
    assert curves.best == pytest.approx({"value": 3.7, "gap": 0})
    assert curves.band("value").mean[[0, 2]] == pytest.approx([4.5, 3.7])
    assert curves.band("gap").upper[[0, 2]] == pytest.approx([0.8, 0])
    reached = [(0, 0), *((x, k) for x in range(3) for k in (1, 2))]
    expected_error = math.sqrt(
        np.mean([q**2 for x, k in reached for q in solution.q(x, k).values()])
    )
    assert curves.band("error").mean[0] == pytest.approx(expected_error)
    assert curves.band("error").upper[2] < 0.1
    assert agent.steps == 0
    assert curves.to_frame().shape == (12, 7)
    assert len(set(curves.runs("error")[:, 1])) == 4


def test_the_error_excludes_unreachable_entries():
    for env in (ctg.make_env(gym.make("Taxi-v4"), discount=0.9), ctg.make_env(styles.Seasons())):
        agent = agents.QLearning(env, alpha=agents.harmonic(scale=9, power=0.8), epsilon=1)
        error = ctg.learning_curves(env, agent, max_steps=4_000_000, runs=1, checkpoints=1, seed=0)
        first, last = error.runs("error")[0]
        assert last < first / 30


def test_neither_threads_nor_checkpoints_change_a_run(monkeypatch):
    env, final_values = ctg.make_env(problems.MachineReplacement()), []
    for threads, checkpoints in (("1", 1), ("3", 3)):
        monkeypatch.setenv("COSTTOGO_THREADS", threads)
        learners = [agents.SarsaLambda(env), agents.TD0(env)]
        options = {"max_steps": 100_001, "runs": 5, "checkpoints": checkpoints, "seed": 0}
        curves = ctg.learning_curves(env, learners, **options)
        testbed = agents.GaussianBandit()
        regret = ctg.bandit_curves(
            testbed, agents.UCB(testbed), runs=350, checkpoints=checkpoints, seed=0
        )
        final_values.append([curves.runs("error", name)[:, -1].tolist() for name in curves.samples])
        final_values[-1].append(regret.runs("regret")[:, -1].tolist())
    assert final_values[0] == final_values[1]


def test_gymnasiums_environment_is_scored_by_its_table():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    agent = agents.QLearning(env, gamma=0.9, alpha=1)
    curves = ctg.learning_curves(env, agent, 400, runs=2, checkpoints=1, seed=0, discount=0.9)
    assert curves.runs("value").tolist() == [[0, pytest.approx(0.9**5)]] * 2
    with pytest.raises(ctg.ModelError, match="Pass it as model="):
        ctg.learning_curves(env := gym.make("Blackjack-v1"), agents.Sarsa(env), 10)
    with pytest.raises(ctg.ModelError, match="Did you mean 'value'"):
        curves.band("values")


def test_bandit_curves_of_any_agent():
    testbed = agents.BernoulliBandit([0.1, 0.7])
    named_agents = {"random": ctg.Agent(testbed), "compiled": agents.EpsilonGreedy(testbed, 1.0)}
    curves = ctg.bandit_curves(testbed, named_agents, 100, runs=60, checkpoints=2, seed=0)
    for name in named_agents:
        means = [curves.band(measure, name).mean for measure in ("reward", "optimal", "regret")]
        assert np.ravel(means) == pytest.approx([0.4, 0.4, 0.5, 0.5, 15, 30], rel=0.07)


def test_a_fixed_step_size_tracks_a_drift():
    testbed = agents.DriftingBandit()
    named_agents = {
        "mean": agents.EpsilonGreedy(testbed),
        "fixed": agents.EpsilonGreedy(testbed, alpha=0.1),
    }
    curves = ctg.bandit_curves(testbed, named_agents, 10_000, runs=200, checkpoints=10, seed=0)
    assert (
        curves.band("optimal", "fixed").lower[-1] > curves.band("optimal", "mean").upper[-1] + 0.1
    )


def test_ten_armed_testbed_matches_the_published_results():
    curves = ten_armed.reproduce_figure(create_figure())
    density = lambda x: x * 10 * stats.norm.pdf(x) * stats.norm.cdf(x) ** 9  # noqa: E731
    assert curves.best["reward"] == pytest.approx(integrate.quad(density, -9, 9)[0], abs=0.04)
    last = [curves.band("optimal", name).mean[-100:].mean() for name in curves.samples]
    assert last == pytest.approx([0.8, 0.58, 1 / 3], abs=0.05)


def test_td_beats_monte_carlo_on_the_random_walk():
    curves = random_walk.reproduce_figure(create_figure(), runs=20)
    errors = {name: curves.band("error", name).mean for name in curves.samples}
    assert {round(error[0], 9) for error in errors.values()} == {round(math.sqrt(1 / 18), 9)}
    td, monte_carlo = ([e[-1] for n, e in errors.items() if n[0] == first] for first in "TM")
    assert min(td) < 0.05 < min(monte_carlo)


def test_sarsa_is_safer_on_the_cliff_and_q_learning_optimal():
    curves = cliff.reproduce_figure(create_figure(), runs=6)
    sarsa, q = (curves.band("reward", name).mean[-10:].mean() for name in ("SARSA", "Q-learning"))
    assert -35 < sarsa < -20 and -60 < q < -40
    assert curves.runs("value", "Q-learning")[:, -1].tolist() == [-13] * 6
    assert curves.runs("value", "SARSA")[:, -1].max() < -13


@pytest.mark.slow
def test_windy_target_values_and_success_rates():
    no_drift_solution, drift_solution = (
        ctg.solve(problems.WindyTarget(drift=drift)) for drift in (0, 2)
    )
    for x, y in np.ndindex(38, 38):
        steps = 38 - y + max(17 - x, x - 20, 0)
        assert no_drift_solution.value((x + 1, y + 1)) == pytest.approx(
            110 * 0.9 ** (steps - 1) - 10, abs=1e-4
        )
    values = [drift_solution.value(point) for point in ((1, 1), (19, 1), (37, 15), (38, 20))]
    assert values == pytest.approx([-7.769688, -9.665242, -91, -100])

    rows = windy_target.reproduce_figure(create_figure(), runs=2).splitlines()[1:]
    single_run_rates, optimal_rates = (
        [float(row.split()[column]) for row in rows] for column in (-3, -1)
    )
    assert optimal_rates[:4] == pytest.approx([1, *[1384 / 1444] * 3], abs=1e-4)
    assert single_run_rates[2] + 0.1 < single_run_rates[3] < optimal_rates[3]


def test_learners_of_one_class_are_named_by_differing_settings():
    env = ctg.make_env(problems.Inventory())
    learners = [*(agents.Sarsa(env, alpha=a, epsilon=0.3) for a in (0.1, 0.5)), agents.DynaQ(env)]
    curves = ctg.learning_curves(env, learners, 3, runs=2, seed=0)
    assert list(curves.samples) == ["Sarsa(alpha=0.1)", "Sarsa(alpha=0.5)", "DynaQ"]
    with pytest.raises(ctg.ModelError, match=r"Make one: Sarsa\(env\)"):
        ctg.learning_curves(env, [agents.Sarsa, agents.DynaQ], 3)


def test_an_infinite_run_is_plotted_by_the_median():
    runs = np.array([[np.inf, 5.0], [np.inf, 7.0], [9.0, np.inf]])
    curves = Curves({"Q": {"value": runs}}, np.array([0, 10]), "episodes", {"value": 4.0})
    line, infinity_markers, _ = curves.plot(ax=Figure().subplots()).lines
    assert (line.get_ydata()[1], list(infinity_markers.get_xdata())) == (7, [0])
    assert "inf in 1 of 3 runs" in repr(curves)


def test_the_confidence_band_is_clipped_at_the_optimum():
    runs = np.array([[4.0, 4.0], [4.0, 4.0], [9.0, 7.0]])
    curves = Curves({"Q": {"value": runs}}, np.array([0, 10]), "episodes", {"value": 4.0})
    band = curves.plot(ax=Figure().subplots()).collections[0].get_paths()[0]
    assert curves.band("value").lower.max() < band.vertices[:, 1].min() == 4


def test_interpreted_and_compiled_bandit_curves_are_equal(monkeypatch):
    testbed, frames = agents.BernoulliBandit(4), []
    for is_allowed in (True, False):
        monkeypatch.setattr(
            jit_budget.SIMULATION_SECONDS,
            "charge_cost",
            lambda *_, is_allowed=is_allowed: is_allowed,
        )
        frames.append(
            ctg.bandit_curves(testbed, agents.UCB(testbed), 50, runs=5, seed=0).to_frame()
        )
    assert frames[0].equals(frames[1])


def test_the_estimate_plot_uses_the_sign_of_the_model():
    env = ctg.make_env(problems.Inventory(horizon=1), observe="number")
    ax = ctg.plot(agents.TD0(env, initial=-7), "estimate", Figure().subplots())
    assert (set(ax.lines[0].get_ydata()), ax.get_ylabel()) == ({7}, "estimated cost to go")
