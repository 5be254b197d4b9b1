"""`simulate` and `compare`: Monte Carlo policy evaluation."""

__lazy_modules__ = ["costtogo.simulation.matrix_free_policy"]

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from costtogo.errors import ConvergenceError, ModelError
from costtogo.model.mdp import MDP
from costtogo.model.objective import Objective, parse_objective_settings
from costtogo.model.problem import Problem
from costtogo.runtime import jit_budget, progress
from costtogo.runtime.validation import validate_integer
from costtogo.simulation.agent import Agent, DelegatingAgent, get_greedy_function, sample_action
from costtogo.simulation.bandit_environments import BanditEnv
from costtogo.simulation.environment import ModelEnv, get_model_env, get_model_time_limit
from costtogo.simulation.estimates import Comparison, Estimate, check_confidence
from costtogo.simulation.factory import choose_simulator_options, make_env, make_simulator
from costtogo.simulation.generative_model import ReturnSpec
from costtogo.simulation.generative_runner import GenerativeModelRunner
from costtogo.simulation.generative_simulator import GenerativeSimulator
from costtogo.simulation.matrix_free_policy import MatrixFreePolicyRunner
from costtogo.simulation.protocols import (
    BatchPolicy,
    Environment,
    Info,
    PlantEnvironment,
    Simulator,
    is_environment,
    is_environment_factory,
)
from costtogo.simulation.return_samplers import (
    ENVIRONMENT_BATCH_SIZE,
    ReturnSampler,
    make_environment_return_sampler,
    make_generative_return_sampler,
    make_tabular_return_sampler,
)
from costtogo.simulation.seeding import isolate_randomness
from costtogo.simulation.tabular_simulator import TabularSimulator
from costtogo.simulation.validation import spawn_seeds, validate_count
from costtogo.solvers.policy_adapter import to_policy_function
from costtogo.solvers.results.solution import Solution

MAX_EPISODES = 10**9
# A discounted episode is truncated when discount**k falls to this value.
_DISCOUNT_CUTOFF = 1e-9
_DEFAULT_EPISODES, _LOW_VARIANCE_EPISODES = 1000, 30
_MAX_TOTAL_REWARD_STEPS = 1_000_000
_AVERAGE_REWARD_STEPS = 100_000
_ENVIRONMENT_SLOWDOWN = 10  # divides the two step counts above if an environment is stepped
# Rough estimates of the time of an interpreted step, and of the length of a terminating episode.
_SECONDS_PER_STEP, _ASSUMED_EPISODE_LENGTH = 1e-5, 300


def simulate(
    model: Any, policy: Any = None, episodes: int | None = None, **options: Any
) -> Estimate:
    """Estimate the expected return of `policy`, with a confidence interval. See `compare`."""
    return compare(model, {"policy": policy}, episodes, **options)["policy"]


def compare(
    model: Any,
    policies: Mapping[Any, Any],
    episodes: int | None = None,
    *,
    steps: int | None = None,
    seed: int | None = None,
    confidence: float = 0.95,
    verbose: bool = True,
    compiled: bool | None = None,
    **options: Any,
) -> Comparison:
    """Estimate the expected return of each named policy, with common random numbers.

    A policy is anything that `evaluate` accepts, or an `Agent`, which acts by `greedy` if it has
    that method and by `pi` otherwise. `model` may also be an environment. `episodes` defaults to
    1,000, or to 30 on a deterministic plant and under "average". Under "average" an episode has
    `steps` steps after a warm-up of a tenth as many. Under "total", an episode that can still earn
    a reward after `steps` steps is an error. `options` are passed to `make_env`.
    If the states are not enumerated, `compiled` says whether to compile the problem's methods and
    the policies. The default tries to for a long job or many short ones. The episodes are the same.
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ModelError(f"policies must be a nonempty dict by name, got {policies!r:.60}.")
    check_confidence(confidence)
    policies = {
        n: p.get_evaluation_policy() if isinstance(p, DelegatingAgent) else p
        for n, p in policies.items()
    }
    if is_environment(model):
        policies = {
            n: p._bind_environment(model) if isinstance(p, Agent) else p
            for n, p in policies.items()
        }
    if isinstance(model, Problem):
        options = choose_simulator_options(policies.values()) | options
    source = _EpisodeSource(model, options)
    is_average = source.objective.criterion == "average"
    episode_count = validate_integer(episodes, "episodes", 1) if episodes is not None else None
    episode_count = episode_count or (
        _LOW_VARIANCE_EPISODES if is_average or source.is_deterministic else _DEFAULT_EPISODES
    )
    if episode_count > MAX_EPISODES:
        raise ModelError(f"episodes={episode_count:,} is past the limit of {MAX_EPISODES:,}.")
    entropy: Any = np.random.SeedSequence(spawn_seeds(seed, 1)[0]).entropy
    steps = None if steps is None else validate_count(steps, "steps", 1)
    uses_simulator = source.simulator is not None and all(
        map(source.can_bypass_environment, policies.values())
    )
    return_spec = _make_return_spec(source.objective, source.discount, steps, uses_simulator)
    samplers = source.make_samplers(
        list(policies.values()), return_spec, episode_count, uses_simulator, compiled, entropy
    )
    estimates = {}
    for (name, policy), sample_returns in zip(policies.items(), samplers):
        batch_size = (
            ENVIRONMENT_BATCH_SIZE if not uses_simulator and isinstance(policy, BatchPolicy) else 2
        )
        title = "Simulating" + f" {name}" * (len(policies) > 1)
        with (
            isolate_randomness(source.env, policy, entropy)
            if not uses_simulator
            else nullcontext(),
            progress.report_progress(title, episode_count, quiet=not verbose) as task,
        ):
            samples = _collect_returns(
                sample_returns,
                episode_count,
                batch_size,
                np.random.default_rng(entropy),
                task,
                return_spec,
            )
        estimates[name] = Estimate.of(source.sign * samples + 0.0, confidence)
    return Comparison(estimates, source.sign)


def estimate_from_returns(
    sample_returns: Callable[[np.ndarray, ReturnSpec], np.ndarray],
    objective: Objective,
    sign: float,
    episode_count: int,
    steps: int | None,
) -> Estimate:
    """Estimate the expected return with a vectorized `sample_returns(seeds, return_spec)`."""
    return_spec = _make_return_spec(objective, objective.discount, steps, uses_simulator=False)
    with progress.report_progress("Simulating", episode_count) as task:
        rng = np.random.default_rng(0)

        def sample_batch(seeds: np.ndarray) -> np.ndarray:
            return sample_returns(seeds, return_spec)

        return Estimate.of(
            sign
            * _collect_returns(sample_batch, episode_count, episode_count, rng, task, return_spec),
            0.95,
        )


def _make_return_spec(
    objective: Objective, discount: float, steps: int | None, uses_simulator: bool
) -> ReturnSpec:
    slowdown = 1 if uses_simulator else _ENVIRONMENT_SLOWDOWN
    if objective.criterion == "average":
        steps = steps or _AVERAGE_REWARD_STEPS // slowdown
        return ReturnSpec(steps + steps // 10, 1.0, steps // 10, is_average=True)
    if objective.criterion == "total":
        return ReturnSpec(steps or _MAX_TOTAL_REWARD_STEPS // slowdown, must_terminate=True)
    if steps:
        raise ModelError(
            f"steps={steps} is invalid: the horizon or the discount sets the episode length. "
            "Omit `steps`."
        )
    if objective.horizon is not None:
        return ReturnSpec(max(1, objective.horizon), float(discount))
    return ReturnSpec(compute_effective_horizon(discount, _DISCOUNT_CUTOFF), discount)


def compute_effective_horizon(discount: float, cutoff: float = 0.01) -> int:
    """Return the least n >= 1 with `discount`**n <= `cutoff`. `discount` must be below 1."""
    return math.ceil(math.log(cutoff) / math.log(max(discount, cutoff)))


def _collect_returns(
    sample_returns: ReturnSampler,
    episode_count: int,
    batch_size: int,
    rng: np.random.Generator,
    task: progress.ProgressTask,
    return_spec: ReturnSpec,
) -> np.ndarray:
    """Sample `episode_count` returns, in batches that grow while a batch takes under 30 ms."""
    samples, done_count = np.empty(episode_count), 0
    while done_count < episode_count:
        batch_size, start_time = min(batch_size, episode_count - done_count), time.perf_counter()
        samples[done_count : done_count + batch_size] = sample_returns(
            rng.integers(2**63, size=(batch_size, 2), dtype=np.uint64)
        )
        if (
            return_spec.must_terminate
            and np.isnan(samples[done_count : done_count + batch_size]).any()
        ):
            raise ConvergenceError(
                f"An episode has not ended after {return_spec.steps:,} steps, so the policy may "
                "never terminate. Increase steps=, or pass a horizon or a discount."
            )
        task.update(done_count := done_count + batch_size)
        batch_size *= 4 if time.perf_counter() - start_time < 0.03 else 1
    return (
        samples / (return_spec.steps - return_spec.warm_up) if return_spec.is_average else samples
    )


class _EpisodeSource:
    """The source of episodes: a model's simulator, or else an arbitrary environment."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.env: Environment | None = None
        self.simulator: Simulator | None = None
        self.is_deterministic = False  # if true, only the policy can be random
        if is_environment_factory(model):
            env = make_env(model, **options)
            if env.discount < 1:  # by default, run until the discount cutoff
                options.setdefault("max_episode_steps", 10**9)
                env = make_env(model, **options)
            self._use_environment(env, {})
        elif isinstance(model, TabularSimulator | GenerativeSimulator):
            self._use_simulator(model)
        elif get_model_time_limit(model) and not isinstance(get_model_env(model), BanditEnv):
            base_env: ModelEnv = model.unwrapped
            if options:
                options = options if base_env.model else {"listed": False} | options
                source_model = base_env.model if base_env.problem is None else base_env.problem
                self._use_simulator(make_simulator(source_model, **options))
            else:
                self._use_simulator(base_env.simulator)
        elif is_environment(model):
            self._use_environment(model, options)
        else:
            self._use_simulator(make_simulator(model, **options))

    def _use_simulator(self, simulator: Simulator) -> None:
        self.simulator, self.objective = simulator, simulator.objective
        self.discount, self.sign = simulator.discount, simulator.sign

    def _use_environment(self, env: Environment, options: dict[str, Any]) -> None:
        if unknown_options := options.keys() - {"horizon", "discount", "criterion"}:
            raise ModelError(f"An environment takes no option {unknown_options.pop()!r}.")
        self.env, self.sign = env, 1.0
        if isinstance(env, PlantEnvironment):
            options = {"discount": env.discount} | options
            self.sign, self.is_deterministic = -1.0, env.is_certain
        self.objective = parse_objective_settings(
            *map(options.get, ("horizon", "discount", "criterion"))
        )
        self.discount = self.objective.discount

    def can_bypass_environment(self, policy: Any) -> bool:
        """Return True if the simulator can evaluate `policy` without an environment."""
        if not isinstance(policy, Agent):
            return True
        if self.simulator and self.simulator.model:
            return policy.has_fixed_policy()
        return policy.has_fixed_policy() and get_greedy_function(policy) is None

    def make_samplers(
        self,
        policies: list[Any],
        return_spec: ReturnSpec,
        episode_count: int,
        uses_simulator: bool,
        compiled: bool | None,
        seed: int,
    ) -> list[ReturnSampler]:
        """Return one sampler per policy, all of one type so that they share random numbers."""
        simulator = self.simulator
        if not uses_simulator:
            return [
                self._make_environment_sampler(policy, return_spec, seed) for policy in policies
            ]
        if isinstance(simulator, TabularSimulator):
            return [
                make_tabular_return_sampler(simulator, policy, return_spec) for policy in policies
            ]
        assert isinstance(simulator, GenerativeSimulator)
        if simulator.signature.actions and any(policy is None for policy in policies):
            raise ModelError("The model has a choice of actions, so it needs a policy.")
        policies = [None if isinstance(policy, Agent) else policy for policy in policies]
        length = (
            min(return_spec.steps, _ASSUMED_EPISODE_LENGTH)
            if return_spec.must_terminate
            else return_spec.steps
        )
        job_key = "rollouts", type(simulator.signature.problem)
        seconds = _SECONDS_PER_STEP * episode_count * length * len(policies)
        if compiled is None and jit_budget.SIMULATION_SECONDS.charge_cost(seconds, job_key):
            compiled = False
        runners = [
            MatrixFreePolicyRunner(simulator, policy.matrix_free_result, compiled)
            if isinstance(policy, Solution) and policy.matrix_free_result
            else GenerativeModelRunner(simulator, policy, compiled=compiled)
            for policy in policies
        ]
        return [make_generative_return_sampler(runner, return_spec) for runner in runners]

    def _make_environment_sampler(
        self, policy: Any, return_spec: ReturnSpec, seed: int
    ) -> ReturnSampler:
        simulator, env = self.simulator, self.env
        if not isinstance(policy, Agent):
            policy = PolicyAgent(
                policy, simulator.model if simulator else None, self.objective.horizon
            )
        if simulator is not None:
            agent_env = get_model_env(policy.env)
            if agent_env and isinstance(simulator, GenerativeSimulator):
                # Use the agent's action indices.
                simulator = GenerativeSimulator(
                    simulator.signature, agent_env.actions, simulator.uniformization_rate
                )
            env = ModelEnv(
                simulator, agent_env.observe if agent_env else "state", "error", math.inf
            )
        assert env is not None
        if get_greedy_function(policy) is None:
            policy.on_run(env, seed)
        return make_environment_return_sampler(env, policy, return_spec)


class PolicyAgent(Agent):
    """Adapts any policy that `evaluate` accepts to the Agent interface."""

    def __init__(self, policy: Any, model: MDP | None, horizon: int | None) -> None:
        self._policy_function = to_policy_function(policy, model, horizon)[0]

    def on_run(self, env: Environment, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)

    def pi(self, s: Any, k: int, info: Info = None) -> Any:
        return sample_action(self._policy_function(s, k), self._rng)
