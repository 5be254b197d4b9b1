"""Estimates against exact values. A margin at this confidence is 4.4 standard errors."""

import math

import gymnasium as gym
import numpy as np
import pytest
import styles
from small_catalogue import make_catalogue_problem

import costtogo as ctg
from costtogo import problems

HIGH_CONFIDENCE = {"seed": 0, "confidence": 0.99999}


def assert_agrees(estimate, exact, relative_margin):
    assert estimate.lower - 1e-7 <= exact <= estimate.upper + 1e-7
    assert estimate.margin <= relative_margin * max(1, abs(exact))


@pytest.mark.parametrize(
    "name",
    [name for name in problems.CATALOGUE if name not in ("bus-engine", "mountain-car", "growth")],
)
def test_the_catalogue_under_its_optimal_policy(name):
    problem = make_catalogue_problem(name)
    solution = ctg.solve(problem)
    is_average = solution.criterion == "average"
    estimate = ctg.simulate(
        problem,
        solution,
        episodes=20 if is_average else 300_000 if solution.model.terminal.any() else 20_000,
        **HIGH_CONFIDENCE,
    )
    assert_agrees(estimate, solution.value(), 0.04)


def test_generative_average_reward_in_continuous_time():
    queue, options = problems.QueueAdmission(), {"episodes": 20, "steps": 2500, "listed": False}
    assert_agrees(
        ctg.simulate(queue, ctg.solve(queue), **options, **HIGH_CONFIDENCE), 7.015696, 0.1
    )


@pytest.mark.parametrize(
    ("problem", "objective"),
    [
        (styles.Seasons(), {}),
        (problems.Gridworld(), {"horizon": 3, "discount": 0.5}),
        (problems.BusEngine(), {"discount": 0.8}),
        (problems.QueueAdmission(), {"discount": 0.5}),
        (problems.CarRental(), {"horizon": 2}),
    ],
)
@pytest.mark.parametrize("listed", [True, False])
def test_random_policies(problem, objective, listed):
    model = ctg.build(problem, **objective)

    def policy(x, k=0):
        return ctg.dist.uniform(
            list(map(model.get_action_label, model.get_pair_range(model.get_state_index(x, k))))
        )

    episodes = 200_000 if listed else 700
    estimate = ctg.simulate(
        problem,
        policy,
        episodes=episodes,
        listed=listed,
        compiled=False,
        **objective,
        **HIGH_CONFIDENCE,
    )
    assert_agrees(estimate, ctg.evaluate(model, policy).value(), 0.03 if listed else 0.5)


def test_confidence_intervals_have_nominal_coverage():
    env = ctg.make_env(problems.Inventory())
    estimates = [
        ctg.simulate(env, ctg.Agent(), episodes=200, seed=n, confidence=0.8) for n in range(400)
    ]
    assert np.mean([e.lower < 4.266667 < e.upper for e in estimates]) == pytest.approx(
        0.8, abs=0.06
    )


@pytest.mark.parametrize("listed", [True, False])
def test_common_random_numbers(listed):
    shop = problems.Savings()
    policies = {cap: (lambda x, cap=cap: min(x // 3, cap)) for cap in (5, 3)}
    result = ctg.compare(
        shop, policies | {"again": policies[5]}, episodes=60, listed=listed, **HIGH_CONFIDENCE
    )
    exact = {name: ctg.evaluate(shop, policy).value() for name, policy in policies.items()}
    difference = result.difference(3, 5)
    assert_agrees(difference, exact[3] - exact[5], 0.1)
    assert difference.margin < result[5].margin / 10
    assert result.difference("again", 5).margin == 0
    assert result.best == max(exact, key=exact.get)
    assert result.to_frame()["difference"].tolist() == [0, difference.mean, 0]


def test_samples_are_independent_of_the_thread_count(monkeypatch):
    samples = []
    for threads in "13":
        monkeypatch.setenv("COSTTOGO_THREADS", threads)
        samples.append(ctg.simulate(problems.Blackjack(), ctg.Agent(), seed=5).samples)
    assert np.array_equal(*samples)


def test_agents_and_environments():
    class GlobalRandomAgent(ctg.Agent):
        def pi(self, s, k, info=None):
            return np.random.randint(3)  # noqa: NPY002

    result = ctg.compare(
        problems.Inventory(),
        {"random": GlobalRandomAgent(), "best": lambda x: int(x == 0)},
        **HIGH_CONFIDENCE,
    )
    assert_agrees(result["random"], 4.266667, 0.15)
    assert_agrees(result["best"], 2.5, 0.1)
    lake = gym.make("FrozenLake-v1")  # its time limit counts
    solution = ctg.solve(ctg.MDP.from_gymnasium(lake), horizon=100)
    assert_agrees(ctg.simulate(lake, solution, episodes=400, **HIGH_CONFIDENCE), 0.744190, 0.11)
    env = ctg.make_env(problems.CliffWalking(), observe="number")
    ctg.train(env, learner := ctg.agents.QLearning(env, alpha=0.9), 300, seed=0)
    assert str(ctg.simulate(env, learner)) == "-13 ± 0"


def test_improper_policies():
    lake = ctg.MDP.from_gymnasium(gym.make("FrozenLake-v1"))
    assert ctg.simulate(lake, lambda x: 3).mean == 0  # it stays in the top row, and earns nothing
    with pytest.raises(ctg.ConvergenceError, match="has not ended after 1,000,000 steps"):
        ctg.simulate(problems.CliffWalking(), lambda x: "north")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"confidence": 95}, r"confidence must be in \(0, 1\), got 95"),
        ({"episodes": 0}, "episodes must be an integer >= 1, got 0"),
        ({"episodes": math.inf}, "episodes must be an integer >= 1, got inf"),
        ({"episodes": 10**10}, "past the limit"),
        ({"steps": 10}, "Omit `steps`"),
        ({"policy": lambda x: 9}, "At stage 0, state 0.* action 9|at state 0: it takes action 9"),
        (
            {"policy": lambda x: 9, "listed": False},
            "At state 0, action 9: the action is not feasible",
        ),
        ({"policy": None}, "needs a policy"),
    ],
)
def test_invalid_arguments(keywords, message):
    with pytest.raises(ctg.ModelError, match=message):
        ctg.simulate(problems.Inventory(), **{"policy": ctg.Agent()} | keywords)
