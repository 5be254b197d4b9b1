"""Samplers of a policy's episode returns, for tabular models, generative models and environments.

Episode i depends only on the i-th pair of seeds. So policies that are given the same seeds use
common random numbers, and the result is independent of the thread count.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from costtogo.model.mdp import MDP
from costtogo.model.sparse_mdp import TransitionMatrix
from costtogo.runtime.structs import generic_kernel
from costtogo.runtime.threads import get_thread_count, run_jobs
from costtogo.simulation.agent import Agent, make_actor
from costtogo.simulation.copying import copy_observation
from costtogo.simulation.environment import get_model_time_limit
from costtogo.simulation.generative_model import ReturnSpec
from costtogo.simulation.generative_runner import GenerativeModelRunner
from costtogo.simulation.protocols import (
    BatchPolicy,
    Environment,
)
from costtogo.simulation.sampling import (
    CumulativeTable,
    SplitMix64,
    make_cumulative_table,
    make_generators,
)
from costtogo.simulation.seeding import copy_environment, seed_global_generators
from costtogo.simulation.tabular_simulator import TabularSimulator, TransitionSampler
from costtogo.simulation.training import reset_environment
from costtogo.simulation.validation import convert_reward
from costtogo.solvers.induced_chain import induce_reward_process
from costtogo.solvers.policy_adapter import make_choice_function

ENVIRONMENT_BATCH_SIZE = 50
_STEPS_FOR_THREADS = 100_000
# Maps an (episodes, 2) array of seeds to returns, with NaN where a required termination is missing.
ReturnSampler = Callable[[np.ndarray], np.ndarray]


class PolicyTable(NamedTuple):
    """For each stage and state, a distribution over pairs. Its rewards are mean logit shocks."""

    pair_table: CumulativeTable
    stage_count: int
    is_random: bool
    zero_return_mask: np.ndarray  # the states from which no nonzero reward is reachable


@generic_kernel
def _simulate_tabular_episodes(
    sampler: TransitionSampler,
    policy_table: PolicyTable,
    return_spec: ReturnSpec,
    environment_rng: SplitMix64,
    policy_rng: SplitMix64,
    seeds: np.ndarray,
    returns: np.ndarray,
) -> None:
    for episode in range(len(seeds)):
        environment_rng.set_seed(seeds[episode, 0])
        policy_rng.set_seed(seeds[episode, 1])
        s = sampler.sample_initial_state(environment_rng)
        total, weight, k, terminated = 0.0, 1.0, 0, False
        while k < return_spec.steps and not terminated:
            row = min(k, policy_table.stage_count - 1) * len(sampler.terminal_mask) + s
            entry = (
                policy_table.pair_table.find_entry(row, policy_rng.random())
                if policy_table.is_random
                else row
            )
            s, r, terminated = sampler.sample_transition(
                environment_rng, s, policy_table.pair_table.target[entry] + 0, k
            )
            total += (
                weight * (r + policy_table.pair_table.reward[entry])
                if k >= return_spec.warm_up
                else 0.0
            )
            weight *= return_spec.discount
            k += 1
            terminated = terminated or policy_table.zero_return_mask[s]
        returns[episode] = math.nan if return_spec.must_terminate and not terminated else total


def make_tabular_return_sampler(
    simulator: TabularSimulator, policy: Any, return_spec: ReturnSpec
) -> ReturnSampler:
    """Return a compiled, parallel sampler of the returns of `policy` in an explicit model."""
    model, horizon = simulator.model, simulator.objective.horizon
    policy_at = make_choice_function(model, policy, horizon)
    stage_matrices = (
        [policy_at(k) for k in range(horizon or 1)]
        if horizon != 0
        else [_make_uniform_policy(model)]
    )
    stage_matrices = (
        stage_matrices[:1]
        if all(matrix is stage_matrices[0] for matrix in stage_matrices)
        else stage_matrices
    )
    pair_counts = np.concatenate([np.diff(matrix.indptr) for matrix in stage_matrices])
    pairs, probabilities = (
        np.concatenate([matrix[part] for matrix in stage_matrices]) for part in (1, 2)
    )
    shocks = model.kind.compute_mean_shocks(probabilities)
    pair_table = make_cumulative_table(
        np.append(0, pair_counts.cumsum()), pairs, probabilities, shocks
    )
    zero_return_mask = np.zeros(model.process.n_states, bool)
    zero_return_mask = (
        _find_zero_return_states(model, stage_matrices[0])
        if return_spec.must_terminate
        else zero_return_mask
    )
    policy_table = PolicyTable(
        pair_table, len(stage_matrices), bool(pair_counts.max() > 1), zero_return_mask
    )

    def sample_chunk(_: int, seeds: np.ndarray) -> np.ndarray:
        environment_rng, policy_rng = make_generators(2)
        _simulate_tabular_episodes(
            simulator.sampler,
            policy_table,
            return_spec,
            environment_rng,
            policy_rng,
            seeds,
            returns := np.empty(len(seeds)),
        )
        return returns

    return functools.partial(_sample_in_parallel, sample_chunk, worker_count=get_thread_count())


def _make_uniform_policy(model: MDP) -> TransitionMatrix:
    return Agent().choices_in(model, None)(0)


def _find_zero_return_states(model: MDP, policy_matrix: TransitionMatrix) -> np.ndarray:
    """Mark the states that cannot reach a nonzero reward. An episode may stop in them."""
    from scipy.sparse.csgraph import dijkstra

    chain = induce_reward_process(model.process, policy_matrix, model.kind)
    has_reward = (chain.compute_gross_rewards() > 0) & ~model.terminal
    has_reward |= model.terminal & (
        model.terminal_reward != 0 if model.terminal_reward.size else False
    )
    if has_reward[~model.terminal].all() or not has_reward.any():
        return ~has_reward
    adjacency = chain.rows.to_scipy(
        chain.pairs.get_row_indices(np.arange(chain.n_states)), chain.n_states
    )
    sources = np.flatnonzero(has_reward)
    return np.isinf(dijkstra(adjacency.T, indices=sources, unweighted=True, min_only=True))


def make_generative_return_sampler(
    runner: GenerativeModelRunner, return_spec: ReturnSpec
) -> ReturnSampler:
    """Return a sampler of the returns of the policy of `runner`, parallel if it is compiled."""
    runners = [runner]  # one per thread

    def sample_chunk(thread_index: int, seeds: np.ndarray) -> np.ndarray:
        return runners[thread_index].simulate_returns(return_spec, seeds)

    def sample_returns(seeds: np.ndarray) -> np.ndarray:
        is_parallel = runner.is_compiled and len(seeds) * return_spec.steps >= _STEPS_FOR_THREADS
        worker_count = min(get_thread_count(), len(seeds)) if is_parallel else 1
        runners.extend(runner.copy_for_thread() for _ in range(worker_count - len(runners)))
        return _sample_in_parallel(sample_chunk, seeds, worker_count)

    return sample_returns


def _sample_in_parallel(
    sample_chunk: Callable[..., np.ndarray], seeds: np.ndarray, worker_count: int
) -> np.ndarray:
    chunks = enumerate(np.array_split(seeds, min(worker_count, len(seeds))))
    return np.concatenate(
        run_jobs([functools.partial(sample_chunk, *chunk) for chunk in chunks], worker_count)
    )


def make_environment_return_sampler(
    env: Environment, agent: Agent, return_spec: ReturnSpec
) -> ReturnSampler:
    """Return a sampler of the returns of `agent` in `env`. Truncation also ends an episode.

    An agent with `greedy_many` acts in a batch of copies of `env`.
    """
    greedy_many = agent.greedy_many if isinstance(agent, BatchPolicy) else None
    is_batched, envs = greedy_many is not None, [env]
    # Copies of an environment may share one observation buffer.
    retain = copy_observation if is_batched and not get_model_time_limit(env) else lambda pair: pair

    def simulate_batch(seeds: np.ndarray) -> np.ndarray:
        environment_seeds = seeds[:, 0].tolist()
        select_action = make_actor(agent, env, np.random.default_rng(seeds[0]))
        select_actions = greedy_many or (lambda s, k, infos: [select_action(s[0], k, infos[0])])
        envs.extend(copy_environment(env, seed) for seed in environment_seeds[len(envs) :])
        active = {
            env_index: retain(reset_environment(envs[env_index], seed))
            for env_index, seed in enumerate(environment_seeds)
        }
        totals, weight = np.zeros(len(environment_seeds)), 1.0
        for k in itertools.takewhile(lambda _: active, range(return_spec.steps)):
            states, infos = zip(*active.values())
            for env_index, action in zip(list(active), select_actions(states, k, infos)):
                s, r, terminated, truncated, info = envs[env_index].step(action)
                totals[env_index] += weight * convert_reward(r) if k >= return_spec.warm_up else 0.0
                active[env_index] = retain((s, info))
                if terminated or truncated:
                    del active[env_index]
            weight *= return_spec.discount
        totals[list(active) if return_spec.must_terminate else []] = math.nan
        return totals

    def sample_returns(seeds: np.ndarray) -> np.ndarray:
        totals, size = [], ENVIRONMENT_BATCH_SIZE if is_batched else 1
        for begin in range(0, len(seeds), size):
            # Seeded per episode, because the number of episodes in a call depends on timing.
            with seed_global_generators(int(seeds[begin, 1])):
                totals.append(simulate_batch(seeds[begin : begin + size]))
        return np.concatenate(totals)

    return sample_returns
