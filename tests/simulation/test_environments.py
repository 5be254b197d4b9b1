"""Gymnasium environments of models: spaces, rewards, termination and action masks."""

import itertools
import math
import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import styles
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from small_catalogue import SMALL_PARAMETERS, make_catalogue_problem

import costtogo as ctg
from costtogo import problems
from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.simulation.action_index import ActionIndex
from costtogo.simulation.bandit_environments import BANDIT_ENVIRONMENTS
from costtogo.simulation.sampling import make_cumulative_table


@dataclass
class Shop(ctg.Problem):
    horizon: int = 3
    discount: float = 1.0

    def start(self):
        return 0

    def actions(self, x):
        return range(3 - x)

    def noise(self):
        return {0: 0.1, 1: 0.7, 2: 0.2}

    def dynamics(self, x, u, w):
        return max(0, x + u - w)

    def cost(self, x, u, w):
        return u + (x + u - w) ** 2

    def terminal_cost(self, x):
        return 10 + x


@dataclass
class Queue(ctg.Problem):
    """It has no cap. Serving is forbidden at every seventh length."""

    discount: float = 0.9

    def start(self):
        return 0, 0

    def actions(self):
        return ["idle", "serve"]

    def noise(self):
        return ctg.dist.poisson(1.0)

    def dynamics(self, x, u, w):
        return max(0, x[0] + w - 2 * (u == "serve")), x[1] + w

    def cost(self, x, u, w):
        return math.inf if u == "serve" and x[0] % 7 == 3 else x[0] + w


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, problem_class in problems.CATALOGUE.items()
        if not hasattr(problem_class, "state_bounds")
    ],
)
def test_tabular_and_generative_catalogue_episodes_match(name):
    """Both pass Gymnasium's checks, and give the same episodes from the same seed."""
    problem, episodes = make_catalogue_problem(name), []
    actions = (tabular_env := ctg.make_env(problem)).actions
    for env in (tabular_env, ctg.make_env(problem, listed=False, actions=actions)):
        check_env(env)
        episodes.append(ctg.train(env, ctg.Agent(env), max_steps=60, seed=0)[1])
    # its rates differ
    for tabular, generative in zip(*episodes) if name != "queue-admission" else ():
        assert (tabular.state, tabular.action) == (generative.state, generative.action)
        assert tabular.reward == pytest.approx(generative.reward)


@pytest.mark.parametrize("name", problems.ENVIRONMENTS)
def test_registered_environments_take_any_action(name):
    env = gym.make(f"costtogo/{name}-v0", **SMALL_PARAMETERS.get(name, {}))
    if name not in problems.PLANTS:  # which Gymnasium advises to scale their inputs
        check_env(env.unwrapped)
    env.reset(seed=0)
    for _ in range(20):
        action = env.action_space.sample()
        is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        s, _, terminated, truncated, _ = env.step(
            int(env.action_space.n) - 1 if is_discrete else action
        )
        assert s in env.observation_space
        if terminated or truncated:
            env.reset()


def test_gymnasium_registration():
    assert set(BANDIT_ENVIRONMENTS) < set(problems.ENVIRONMENTS)
    env = gym.make("costtogo/inventory-v0", shelf=4, observe="state", max_episode_steps=1)
    assert env.action_space.n == 5
    stats, _ = ctg.train(env, ctg.agents.QLearning(env), 3, compiled=True)
    assert stats["Length"].tolist() == [1, 1, 1]
    code = (
        "import sys, costtogo; assert 'gymnasium' not in sys.modules;"
        "import gymnasium; gymnasium.make('costtogo/gambler-v0')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    vector = gym.make_vec("costtogo/cliff-walking-v0", 2)
    assert vector.reset(seed=0)[1]["action_mask"].shape == (2, 4)


@pytest.mark.parametrize("problem", [styles.NamedStates(), styles.Seasons(), styles.Ward()])
@pytest.mark.parametrize("observe", ["state", "number", "vector"])
def test_observation_modes_pass_checks_and_pickle(problem, observe):
    check_env(env := ctg.make_env(problem, observe=observe))
    clone = pickle.loads(pickle.dumps(env))
    assert np.array_equal(clone.reset(seed=1)[0], env.reset(seed=1)[0])


def sample_outcome_frequencies(env, action, count=4000):
    """Return the frequency of each (observation, reward, terminated) after the initial state."""
    env.reset(seed=0)
    steps = [(env.reset(), env.step(action))[1] for _ in range(count)]
    return {
        step: occurrences / count for step, occurrences in Counter(s[:3] for s in steps).items()
    }


@pytest.mark.parametrize("listed", [True, False])
def test_rewards_depend_on_the_sampled_outcome(listed):
    expected = {(1, -2, False): 0.1, (0, -1, False): 0.7, (0, -2, False): 0.2}
    assert sample_outcome_frequencies(ctg.make_env(Shop(), listed=listed), 1) == pytest.approx(
        expected, abs=0.02
    )
    # The last reward includes the terminal cost, discounted by one step.
    last = {(1, -2 - 11 / 2, True): 0.1, (0, -1 - 5, True): 0.7, (0, -2 - 5, True): 0.2}
    env = ctg.make_env(Shop(1, 0.5), listed=listed)
    assert sample_outcome_frequencies(env, 1) == pytest.approx(last, abs=0.02)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    assert sample_outcome_frequencies(ctg.make_env(Shop(0), listed=listed), 0, 5) == {
        (0, -10, True): 1
    }


def test_imported_models_keep_per_outcome_rewards(tmp_path):
    table = ctg.MDP.from_table([(0, 0, 0, 0.25, 4), (0, 0, 1, 0.75, 0), (1, 0, 1, 1, 0)], start=0)
    table.save(tmp_path / "table.ctg")
    P, R = [[[0.25, 0.75], [0, 1]]], [[[4, 0], [0, 0]]]
    for model in (table, ctg.load(tmp_path / "table.ctg"), ctg.MDP.from_arrays(P, R, start=0)):
        expected = {(0, 4, False): 0.25, (1, 0, False): 0.75}
        assert sample_outcome_frequencies(ctg.make_env(model), 0) == pytest.approx(
            expected, abs=0.02
        )
    lake = ctg.make_env(gym.make("FrozenLake-v1", desc=["SG"]))
    assert sample_outcome_frequencies(lake, 2) == pytest.approx(
        {(0, 0, False): 2 / 3, (1, 1, True): 1 / 3}, abs=0.02
    )


def test_compiled_models_keep_the_same_outcomes():
    from costtogo.builder.api import build_from_signature, make_signature
    from costtogo.frontend.limits import Limits

    signature = make_signature(styles.LostSales(), None, None, None)
    signature.keeps_outcomes = True
    actual, expected = (
        build_from_signature(signature, Limits(), compiled).process.outcomes
        for compiled in (True, False)
    )
    assert all(
        np.allclose(actual_array, expected_array, 1e-12, 0)
        for actual_array, expected_array in zip(actual, expected, strict=True)
    )


def test_termination_differs_from_truncation():
    env = ctg.make_env(problems.CliffWalking(columns=2), max_episode_steps=2)
    env.reset()
    assert [env.step("north")[2:4] for _ in range(2)] == [(False, False), (False, True)]
    env.reset(options={"start": (2, 0)})
    assert [env.step(move)[2:4] for move in ("east", "south")] == [(False, False), (True, False)]
    stats, _ = ctg.train(env := ctg.make_env(problems.Savings()), ctg.Agent(env), seed=0)
    assert (stats[0]["Length"], stats[0]["Terminated"]) == (1000, False)


def test_infeasible_actions():
    env = ctg.make_env(Shop())
    s, info = env.reset(options={"start": 1})
    assert (s, info["stage"], info["action_mask"].tolist()) == (1, 0, [1, 1, 0])
    assert {env.action_space.sample() for _ in range(50)} == {0, 1}
    for action in (2, np.int64(2), 9, "order", [1]):
        with pytest.raises(ctg.ModelError, match=r"At stage 0, state 1: action .* are 0, 1, as"):
            env.step(action)
    lenient = ctg.make_env(problems.CarRental(), infeasible="nearest")
    results = []
    for action in (-5, -2):
        lenient.reset(seed=0, options={"start": (0, 2)})
        results.append(lenient.step(action)[:2])
    assert results[0] == results[1]


LABELS = st.integers(-3, 6) | st.sampled_from([0.5, 2.0, "a", (1, 2), None, True, 10**12])


@given(st.lists(LABELS, min_size=1, unique=True))
def test_action_labels_and_indices_are_unambiguous(labels):
    actions = ActionIndex.from_labels(labels)
    assert len(actions) <= max(7, len(labels))
    for label in labels:
        assert actions[index := actions.resolve_index(label)] == label
        assert actions.resolve_index(index) == actions.resolve_index(np.array(index)) == index


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=30).filter(any), min_size=1))
def test_cumulative_table_inverts_the_cdf(rows):
    start = np.cumsum([0, *map(len, rows)])
    weights = np.array([*itertools.chain(*rows)], float)
    table = make_cumulative_table(start, np.arange(start[-1]), weights)
    for row, row_weights in enumerate(rows):
        sampled_entries = [
            table.find_entry(row, (n + 0.5) / sum(row_weights)) - start[row]
            for n in range(sum(row_weights))
        ]
        assert sampled_entries == np.repeat(range(len(row_weights)), row_weights).tolist()
        assert weights[table.find_entry(row, 0.0)] and weights[table.find_entry(row, 1 - 2**-53)]


def test_large_problem_uses_the_generative_simulator():
    env = ctg.make_env(Queue(), max_states=2000)
    assert env.model is None
    check_env(env := pickle.loads(pickle.dumps(env)))
    assert env.reset(options={"start": (10**9 + 4, 5)})[1]["action_mask"].tolist() == [1, 0]
    with pytest.raises(ctg.ModelError, match="action 'serve' is not feasible"):
        env.step("serve")
    s, r, *_ = env.step("idle")
    assert s in env.observation_space
    assert (r, s[0] - s[1]) == (-s[0], 10**9 - 1)
    with pytest.raises(ctg.ModelError, match="grown past the limit"):
        ctg.make_env(Queue(), max_states=2000, listed=True)
    with pytest.raises(ctg.ModelError, match="too many states to number"):
        ctg.make_env(Queue(), listed=False, observe="number")


def test_generative_simulator_errors():
    class Widening(Queue):
        def actions(self, x):
            return ["idle", "flee"] if x[0] > 1000 else ["idle"]

        def noise(self, x):
            return {1: 0.5 if x[0] < 0 else 1}

    env = ctg.make_env(Widening(), listed=False)
    with pytest.raises(
        ctg.ModelError, match=r"action 'flee': this action is not among .* actions="
    ):
        env.reset(options={"start": (2000, 0)})
    env = ctg.make_env(Widening(), listed=False, actions=["idle", "flee"])
    assert env.reset(options={"start": (2000, 0)})[1]["action_mask"].all()
    env.reset(options={"start": (-5, 0)})
    with pytest.raises(ctg.ModelError, match=r"At state \(-5, 0\), action 'idle': .* sum to 0.5"):
        env.step(0)
    with pytest.raises(ctg.ModelError, match="exceeds the uniformization rate"):
        ctg.simulate(problems.QueueAdmission(), ctg.Agent(), 2, steps=9, listed=False, clock=0.5)


def test_cumulative_table_across_chunks():
    lengths = np.random.default_rng(0).choice([1, 2, 8, 9, 50], 6000)
    lengths[3000] = 100_000
    start = np.append(0, lengths.cumsum())
    table = make_cumulative_table(start, np.arange(start[-1]), np.ones(start[-1]))
    assert np.array_equal(
        table.cumulative, np.concatenate([np.arange(1, n + 1) / n for n in lengths])
    )


@dataclass
class Drift(ctg.Problem):
    horizon: int = 400

    def start(self):
        return 0, 0.5

    def noise(self):
        return {-1: 0.5, 2: 0.5}

    def dynamics(self, x, u, w):
        return x[0] + w, (x[1] + 1) % 3

    def reward(self, x, u, w, k):
        return k


def test_the_space_of_a_large_model_spans_its_states():
    env = ctg.make_env(Drift(), listed=True)
    assert isinstance(env.model.states, EncodedLabels)
    position, phase = env.observation_space
    assert position == gym.spaces.Discrete(1201, start=-400) and phase.values == [0.5, 1.5, 2.5]
    box = ctg.make_env(env.model, observe="vector").observation_space
    assert (box.low.tolist(), box.high.tolist()) == ([-400, 0.5], [800, 2.5])
