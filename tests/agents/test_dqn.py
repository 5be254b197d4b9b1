"""DQN: targets, the replay buffer, convergence, checkpoints and GPU lowering."""

import importlib.util

import gymnasium as gym
import numpy as np
import pytest

import costtogo as ctg
from costtogo import problems
from costtogo.agents import DQN, exponential
from costtogo.agents.deep.network import Normalization
from costtogo.agents.deep.replay_buffer import Batch

FAST_HYPERPARAMETERS = {
    "warm_up": 100,
    "train_every": 20,
    "updates": 20,
    "batch_size": 32,
    "target_every": 20,
}


class FrameMemoryEnv(gym.Env):
    """The reward is 1 for selecting the half of the image that was bright in the previous frame."""

    observation_space = gym.spaces.Box(0, 255, (6, 6), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.halves = []
        return self.render_frame(), {}

    def render_frame(self):
        self.halves.append(half := self.np_random.integers(2))
        image = self.np_random.integers(30, size=(6, 6), dtype=np.uint8)
        image[3 * half : 3 * half + 3] += 200
        return image

    def step(self, action):
        reward = float(action == self.halves[-2:][0])
        return self.render_frame(), reward, False, len(self.halves) > 50, {}


def test_targets_use_masks_and_double_selection():
    from costtogo.agents.deep.updates import compute_targets

    masks = np.array([[1, 1, 0], [1, 1, 1]])
    G = np.array([2.0, 4.0])
    discount = np.array([0.5, 0.0])
    batch = Batch(None, None, None, G, discount, None, None, masks)
    target_q, online_q = np.array([[1.0, 3, 9]] * 2), np.array([[7.0, 5, 9]] * 2)
    assert compute_targets(batch, Normalization(0, 1, 2), target_q, target_q).tolist() == [
        1 + 3 / 2,
        2,
    ]
    assert compute_targets(batch, Normalization(0, 1, 2), target_q, online_q).tolist() == [
        1 + 1 / 2,
        2,
    ]


@pytest.mark.parametrize(("done", "discounts"), [(True, [0.25, 0, 0]), (False, [0.25, 0.25, 0.5])])
def test_n_step_returns_at_termination_and_truncation(done, discounts):
    agent = DQN(gym.make("MountainCar-v0"), gamma=0.5, n=2)
    for t, r in enumerate([1, 2, 4]):
        agent.train(np.full(2, t), t, r, np.full(2, t + 1), done and t == 2)
    agent.on_time_limit()
    arrays = agent.replay.get_arrays()
    assert (arrays["G"].tolist(), arrays["discount"].tolist()) == ([2, 4, 4], discounts)
    assert agent.replay.get_observation(arrays["frame"])[:, 0, 0].tolist() == [0, 1, 2]
    assert done or agent.replay.get_observation(arrays["next_frame"])[:, 0, 0].tolist() == [2, 3, 3]


def test_converges_to_optimal_q_with_masks_and_truncation():
    rows = [
        (0, 0, 0, 1, 1),
        (0, 1, 1, 1, 0),
        (1, 0, 0, 0.5, 8),
        (1, 0, 1, 0.5, 8),
        (1, 2, 0, 1, -4),
    ]
    model = ctg.MDP.from_table(rows, discount=0.6)
    env, solution = ctg.make_env(model, max_episode_steps=2), ctg.solve(model)
    agent = DQN(
        env, alpha=exponential(3e-3, 1e-4, 500, "step"), epsilon=1, n=1, **FAST_HYPERPARAMETERS
    )
    ctg.train(env, agent, max_steps=4000, seed=0)
    for s in (0, 1):
        assert agent.q(s) == pytest.approx(solution.q(s), abs=0.2)
    assert ctg.evaluate(model, agent).losses.max() == 0


def test_values_depend_on_stage():
    env = ctg.make_env(problems.Inventory(horizon=3))
    agent = DQN(env, epsilon=0.5, n=1, double=False, dueling=False, **FAST_HYPERPARAMETERS)
    ctg.train(env, agent, max_steps=4000, seed=0)
    assert [agent.value(0, k) for k in range(3)] == pytest.approx([-3.7, -2.5, -1.3], abs=0.2)


@pytest.mark.slow
def test_defaults_solve_cart_pole():
    agent = DQN(env := gym.make("CartPole-v1"))
    ctg.train(env, agent, max_steps=50_000, seed=0)
    assert agent.worth(episodes=20).mean >= 475


def test_image_frames_are_deduplicated_and_learned():
    env = gym.wrappers.FrameStackObservation(FrameMemoryEnv(), 2)
    agent = DQN(
        env, gamma=0, alpha=2e-3, epsilon=1, n=1, hidden=(16,), capacity=400, **FAST_HYPERPARAMETERS
    )
    _, episodes = ctg.train(env, agent, max_steps=1000, seed=0)
    replay = agent.replay
    assert (replay.frames.dtype, replay.frames_added) == (np.uint8, 1000 + 2 * 20)
    steps = {s.tobytes(): (a, r) for e in episodes for s, a, r in zip(e.state, e.action, e.reward)}
    batch = replay.sample(np.random.default_rng(0), (2000,))
    assert all(steps[s.tobytes()] == (a, r) for s, a, r in zip(batch.frames, batch.action, batch.G))
    assert np.array_equal(batch.frames[:, 1], batch.next_frames[:, 0])
    assert agent.worth(episodes=2).mean == 50
    assert agent.losses[-1] < agent.losses[0] / 10


def test_checkpoint_resumes_exactly(tmp_path):
    def train_in_segments(*segments):
        agent = DQN(env := ctg.make_env(problems.Inventory(horizon=3)), **FAST_HYPERPARAMETERS)
        for index, steps in enumerate(segments):
            ctg.train(env, agent, max_steps=steps, seed=None if index else 0)
            agent.save(tmp_path / "dqn.ctg")
            agent = ctg.load(tmp_path / "dqn.ctg")
            env = ctg.make_env(problems.Inventory(horizon=3))
        return agent

    uninterrupted, resumed = train_in_segments(400), train_in_segments(50, 203, 147)
    assert np.array_equal(uninterrupted.train_state.parameters, resumed.train_state.parameters)
    assert (uninterrupted.losses, uninterrupted.q(1, 1)) == (resumed.losses, resumed.q(1, 1))


def test_invalid_arguments_are_rejected(monkeypatch):
    env = gym.make("CartPole-v1")
    for invalid_call, message in [
        (lambda: DQN(gym.make("Pendulum-v1")), "needs a Discrete action space"),
        (lambda: DQN(env, hidden=64), "hidden must be a tuple"),
        (lambda: DQN(env, batch_size=0), "batch_size"),
        (lambda: DQN(ctg.make_env(problems.RecyclingRobot())), "not made of numbers"),
        (lambda: DQN(env).train(np.zeros(4), 0, np.nan, np.zeros(4)), "not finite"),
        (
            lambda: DQN(env).train(np.zeros(3), 0, 0, np.zeros(3)),
            r"observation must have shape \(1, 4\)",
        ),
        (
            lambda: ctg.train(gym.make("MountainCar-v0"), DQN(env)),
            "observations and actions must match",
        ),
    ]:
        with pytest.raises(ctg.ModelError, match=message):
            invalid_call()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ctg.ModelError, match=r"costtogo\[deep\]"):
        DQN(env)


@pytest.mark.parametrize("is_image", [False, True])
def test_updates_lower_to_cuda_in_float32(is_image):
    import jax
    from jax import export

    from costtogo.agents.deep.updates import apply_updates, compute_q_values

    env = FrameMemoryEnv() if is_image else gym.make("CartPole-v1")
    ctg.train(env, agent := DQN(env, hidden=(4,), warm_up=20, train_every=20), max_steps=20, seed=0)
    assert isinstance(agent.target, jax.Array)  # or it would be sent to the device at each update
    network = agent.network
    normalization = agent.normalization
    batches = agent.replay.sample(agent.rng, (2, 4))
    for function, arguments in (
        (
            apply_updates,
            (network, True, agent.train_state, agent.target, normalization, batches, 1e-3, 0.01),
        ),
        (
            compute_q_values,
            (network, agent.target, normalization, batches.frames[0], batches.stage[0]),
        ),
    ):
        program = export.export(function, platforms=["cuda"])(*arguments).mlir_module()
        assert "xf32>" in program and "f64>" not in program
