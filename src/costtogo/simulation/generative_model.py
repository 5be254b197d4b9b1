"""Generative models: the interface through which planners and learners step a Problem.

States are stored in numbered slots, and a transition writes its next state to WORK_SLOT. An
`action` argument is a position in the list that `list_feasible_actions` last produced. The
compiled and the interpreted model have the same methods, and the latter accepts any problem.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from costtogo.errors import ModelError
from costtogo.frontend.jit import step_sink as sink
from costtogo.frontend.jit.checked_arithmetic import InterpreterFallback
from costtogo.frontend.jit.step_sink import StepRegisters
from costtogo.model.distributions import as_distribution, is_distribution
from costtogo.runtime.error_context import format_user_error
from costtogo.runtime.kernels import inline_function
from costtogo.runtime.structs import generic_kernel
from costtogo.simulation.generative_simulator import GenerativeSimulator
from costtogo.simulation.protocols import GenerativeModel, RandomSource, SeedableRandomSource
from costtogo.simulation.sampling import CumulativeTable
from costtogo.simulation.state_vectors import to_vector

WORK_SLOT, ROOT_SLOT = 0, 1


class CompiledGenerativeModel(NamedTuple):
    """A generative model that calls a Problem's compiled methods on encoded states."""

    entry_point: Any  # a C function, which reads the model's data from `address`
    address: int
    registers: StepRegisters
    codes: np.ndarray  # the encoded state in each slot
    width: int
    is_real: np.ndarray  # for each state component
    action_width: int
    environment_action_codes: np.ndarray
    skips_unknown_actions: bool  # the user fixed the action space, so other actions are omitted
    saved_action_codes: np.ndarray
    initial_table: CumulativeTable
    initial_codes: np.ndarray
    discount: float
    horizon: int
    noise_part_count: int
    check_mode: int  # the mode that detects a forbidden action; negative if there can be none
    has_policy: bool

    def call_method(self, query: int, slot: int, action: int, k: int) -> float:
        """Evaluate `query` for the state in `slot`. Raise InterpreterFallback on NaN or +inf."""
        if query != sink.NOISE_OUTCOMES:
            self.registers.counters[sink.SLOT], self.registers.counters[sink.STAGE] = slot, k
        result = self.entry_point(self.address, query, slot * self.width, action, k)
        if not result < math.inf:
            raise InterpreterFallback
        return result

    def load_state(self, source: np.ndarray, row: int, slot: int) -> None:
        """Copy the encoded state in `row` of `source` to `slot`."""
        for column in range(self.width):
            self.codes[slot * self.width + column] = source[row * self.width + column]

    def sample_initial_state(self, rng: RandomSource) -> int:
        """Sample an initial state into WORK_SLOT, and return that slot."""
        self.load_state(
            self.initial_codes, self.initial_table.find_entry(0, rng.random()), WORK_SLOT
        )
        return WORK_SLOT

    def copy_state(self, source: int, slot: int) -> None:
        """Copy the state in slot `source` to `slot`."""
        self.load_state(self.codes, source, slot)

    def are_states_equal(self, first: int, second: int) -> bool:
        """Return True if the slots `first` and `second` hold the same state."""
        return _are_rows_equal(self.codes, first, self.codes, second, self.width)

    def copy_state_vector(self, slot: int, vector: np.ndarray) -> None:
        """Write the components of the state in `slot` to `vector`, as floats."""
        for column in range(len(self.is_real)):
            code = self.codes[slot * self.width + column]
            vector[column] = np.int64(code).view(np.float64) if self.is_real[column] else code

    def set_state(self, slot: int, vector: np.ndarray) -> None:
        """Store the state whose components are `vector` in `slot`."""
        for column in range(len(self.is_real)):
            value = np.float64(vector[column] + 0.0)
            self.codes[slot * self.width + column] = (
                value.view(np.int64) if self.is_real[column] else int(value)
            )

    def copy_encoded_state(self, slot: int, output: np.ndarray) -> None:
        """Write the encoded state in `slot` to `output`."""
        for column in range(len(output)):
            output[column] = self.codes[slot * self.width + column]

    def is_episode_over(self, slot: int, k: int) -> bool:
        """Return True if the state in `slot` is terminal, or stage `k` has reached the horizon."""
        return k >= self.horizon or self.call_method(sink.IS_TERMINAL, slot, 0, k) != 0

    def compute_terminal_reward(self, slot: int, k: int) -> float:
        """Return the terminal reward of the state in `slot`."""
        return self.call_method(sink.TERMINAL_REWARD, slot, 0, k)

    def list_actions(self, slot: int, k: int) -> int:
        """List all actions of the state in `slot`, forbidden or not, and return their count."""
        self.registers.counters[sink.ACTION_COUNT] = 0
        self.call_method(sink.ACTIONS, slot, 0, k)
        return self.registers.counters[sink.ACTION_COUNT]

    def list_feasible_actions(self, slot: int, k: int) -> int:
        """List the actions of the state in `slot` that are not forbidden; return their count."""
        codes, width, count = self.registers.action_codes, self.action_width, 0
        action_count = self.list_actions(slot, k)
        if action_count > 0 and self.check_mode < 0:
            return action_count
        for action in range(action_count):
            self.evaluate_outcomes(slot, action, k, self.check_mode, 0.0)
            if not self.registers.counters[sink.IS_FORBIDDEN]:
                for column in range(width):
                    codes[count * width + column] = codes[action * width + column]
                count += 1
        if count == 0:
            raise InterpreterFallback
        return count

    def select_action(self, rng: RandomSource, slot: int, k: int) -> int:
        """Return the policy's action, or a uniformly random one if there is no policy."""
        if not self.has_policy:
            return int(rng.random() * self.list_feasible_actions(slot, k))
        count = self.list_actions(slot, k)
        self.call_method(sink.POLICY, slot, 0, k)
        return self.find_action(count, self.registers.action_codes, count)

    def find_action(self, count: int, codes: np.ndarray, row: int) -> int:
        """Return the position of the action in `row` of `codes` among the `count` listed ones."""
        for action in range(count):
            if _are_rows_equal(self.registers.action_codes, action, codes, row, self.action_width):
                return action
        raise InterpreterFallback

    def get_action_index(self, slot: int, action: int) -> int:
        """Return the index of `action` in the environment's action space, or -1 if omitted."""
        codes, width = self.registers.action_codes, self.action_width
        environment_codes = self.environment_action_codes
        if (action + 1) * width <= len(environment_codes) and _are_rows_equal(
            codes, action, environment_codes, action, width
        ):
            return action
        for index in range(len(environment_codes) // width):
            if _are_rows_equal(codes, action, environment_codes, index, width):
                return index
        if self.skips_unknown_actions:
            return -1
        raise InterpreterFallback

    def get_action_probability(self, slot: int, action: int, k: int) -> float:
        """Return the unnormalized probability of `action`, which is the same for all actions."""
        return 1.0

    def save_action(self, action: int, row: int) -> None:
        """Copy `action` to `row` of the saved actions."""
        for column in range(self.action_width):
            code = self.registers.action_codes[action * self.action_width + column]
            self.saved_action_codes[row * self.action_width + column] = code

    def load_action(self, row: int) -> None:
        """Make the saved action in `row` the action at position 0."""
        for column in range(self.action_width):
            self.registers.action_codes[column] = self.saved_action_codes[
                row * self.action_width + column
            ]

    def evaluate_outcomes(self, slot: int, action: int, k: int, mode: int, uniform: float) -> None:
        """Evaluate the outcomes of `action` in `mode`. In SAMPLE mode, `uniform` selects one."""
        counters, sums = self.registers.counters, self.registers.sums
        counters[sink.MODE], counters[sink.OUTCOME_COUNT], counters[sink.IS_FORBIDDEN] = mode, 0, 0
        sums[sink.PROBABILITY_SUM], sums[sink.UNIFORM] = 0, uniform
        sums[sink.PATH_PROBABILITY], sums[sink.PATH_REWARD] = 1, 0
        self.call_method(sink.PAIR_OUTCOMES, slot, action * self.action_width, k)

    def evaluate_noise(self, outcome: int, part: int, k: int, uniform: float) -> None:
        """Evaluate noise `part` from the recorded `outcome`, which is a post-decision state."""
        registers, sums = self.registers, self.registers.sums
        sums[sink.PROBABILITY_SUM], sums[sink.UNIFORM] = 0, uniform
        sums[sink.PATH_PROBABILITY] = registers.outcome_probabilities[outcome]
        sums[sink.PATH_REWARD] = registers.outcome_rewards[outcome]
        self.call_method(sink.NOISE_OUTCOMES, outcome, part, k)

    def check_total_probability(self) -> float:
        """Return the probability sum. Raise InterpreterFallback if forbidden or far from 1."""
        total = self.registers.sums[sink.PROBABILITY_SUM]
        if self.registers.counters[sink.IS_FORBIDDEN] or not abs(total - 1) < 1e-5:
            raise InterpreterFallback
        return total

    def sample_transition(
        self, rng: RandomSource, slot: int, action: int, k: int
    ) -> tuple[int, float, bool]:
        """Sample a transition from the state in `slot`; return (WORK_SLOT, reward, terminated)."""
        if k == 0 and self.is_episode_over(slot, k):
            self.copy_state(slot, WORK_SLOT)
            return WORK_SLOT, self.compute_terminal_reward(slot, k), True
        counters = self.registers.counters
        for part in range(-1, self.noise_part_count):
            uniform = rng.random()
            for attempt in range(2):  # rescale and retry if the probabilities do not sum to 1
                counters[sink.OUTCOME_COUNT] = part + 1
                if part < 0:
                    self.evaluate_outcomes(slot, action, k, sink.SAMPLE, uniform)
                else:
                    self.evaluate_noise(part, part, k, uniform)
                total = self.check_total_probability()
                if counters[sink.OUTCOME_COUNT] == part + 2 and (attempt or abs(total - 1) < 1e-12):
                    break
                uniform *= total
        _, reward, terminated = self.load_outcome(self.noise_part_count, k)
        return WORK_SLOT, reward, terminated

    def enumerate_outcomes(self, slot: int, action: int, k: int) -> tuple[int, int]:
        """Record all outcomes of `action`, and return the range (begin, end) of their indices."""
        self.evaluate_outcomes(slot, action, k, sink.ENUMERATE, 0.0)
        self.check_total_probability()
        begin, end = 0, self.registers.counters[sink.OUTCOME_COUNT]
        for part in range(self.noise_part_count):
            for outcome in range(begin, end):
                self.evaluate_noise(outcome, part, k, 0.0)
                self.check_total_probability()
            begin, end = end, self.registers.counters[sink.OUTCOME_COUNT]
        return begin, end

    def load_outcome(self, outcome: int, k: int) -> tuple[float, float, bool]:
        """Load the next state of `outcome` into WORK_SLOT.

        Returns (probability, reward including any terminal reward, terminated).
        """
        self.load_state(self.registers.outcome_codes, outcome, WORK_SLOT)
        reward = self.registers.outcome_rewards[outcome]
        terminated = self.is_episode_over(WORK_SLOT, k + 1)
        if terminated and self.discount:
            reward += self.discount * self.compute_terminal_reward(WORK_SLOT, k + 1)
        return self.registers.outcome_probabilities[outcome], reward, terminated


@inline_function
def _are_rows_equal(
    first: np.ndarray, first_row: int, second: np.ndarray, second_row: int, width: int
) -> bool:
    for column in range(width):
        if first[first_row * width + column] != second[second_row * width + column]:
            return False
    return True


class InterpretedGenerativeModel:
    """The methods of `CompiledGenerativeModel`, on state and action labels.

    `policy(x, k)` returns an action or a distribution. `from_vector` converts a vector to a state.
    """

    def __init__(self, simulator: GenerativeSimulator, policy: Any, from_vector: Any) -> None:
        self._simulator, self._policy, self._from_vector = simulator, policy, from_vector
        self.discount = simulator.discount
        self.slots: dict[int, Any] = {}
        self.current_actions: list[Any] = []
        self.saved_actions: dict[int, Any] = {}
        self._outcomes: list[tuple[float, Any, float]] = []
        self._shock = 0.0  # the mean logit shock of the last selected action

    def sample_initial_state(self, rng: RandomSource) -> int:
        self.slots[WORK_SLOT] = self._simulator.sample_initial_state(rng)
        return WORK_SLOT

    def copy_state(self, source: int, slot: int) -> None:
        self.slots[slot] = self.slots[source]

    def are_states_equal(self, first: int, second: int) -> bool:
        return self.slots[first] == self.slots[second]

    def copy_state_vector(self, slot: int, vector: np.ndarray) -> None:
        vector[:] = to_vector(self.slots[slot])

    def set_state(self, slot: int, vector: np.ndarray) -> None:
        self.slots[slot] = self._from_vector(vector)

    def is_episode_over(self, slot: int, k: int) -> bool:
        return self._simulator.is_episode_over(self.slots[slot], k)

    def compute_terminal_reward(self, slot: int, k: int) -> float:
        return self._simulator.compute_terminal_reward(self.slots[slot], k)

    def list_feasible_actions(self, slot: int, k: int) -> int:
        self.current_actions = self._simulator.list_feasible_actions(self.slots[slot], k)
        return len(self.current_actions)

    def select_action(self, rng: RandomSource, slot: int, k: int) -> int:
        simulator, x = self._simulator, self.slots[slot]
        if self._policy is None:
            self._shock = simulator.signature.shock_scale * math.log(
                count := self.list_feasible_actions(slot, k)
            )
            return int(rng.random() * count)
        try:
            u = self._policy(x, k)
            if is_distribution(u):
                u = simulator.sample_distribution(
                    distribution := as_distribution(u, "its answer"), rng
                )
                self._shock = -simulator.signature.shock_scale * math.log(distribution[u])
        except Exception as error:
            raise ModelError(
                format_user_error(error, f"In the policy, at {simulator.describe_state(x, k)}")
            ) from error
        simulator.check_feasible(x, k, u)
        self.current_actions = [u]
        return 0

    def save_action(self, action: int, row: int) -> None:
        self.saved_actions[row] = self.current_actions[action]

    def load_action(self, row: int) -> None:
        self.current_actions = [self.saved_actions[row]]

    def sample_transition(
        self, rng: RandomSource, slot: int, action: int, k: int
    ) -> tuple[int, float, bool]:
        u = self.current_actions[action] if self.current_actions else None
        shock, self._shock = self._shock, 0.0
        self.slots[WORK_SLOT], reward, terminated = self._simulator.sample_transition(
            rng, self.slots[slot], u, k
        )
        return WORK_SLOT, reward + shock, terminated

    def enumerate_outcomes(self, slot: int, action: int, k: int) -> tuple[int, int]:
        self._outcomes = self._simulator.list_outcomes(
            self.slots[slot], k, self.current_actions[action]
        )
        return 0, len(self._outcomes)

    def load_outcome(self, outcome: int, k: int) -> tuple[float, float, bool]:
        probability, self.slots[WORK_SLOT], reward = self._outcomes[outcome]
        reward, terminated = self._simulator.add_terminal_reward(
            self.slots[WORK_SLOT], reward, k + 1
        )
        return probability, reward, terminated


class ReturnSpec(NamedTuple):
    """The definition of an episode's return: its length, discount factor and warm-up steps."""

    steps: int
    discount: float = 1.0
    warm_up: int = 0
    must_terminate: bool = False  # if true, the return of a truncated episode is NaN
    is_average: bool = False  # the caller divides by the number of steps after the warm-up


@inline_function
def simulate_return(
    generative_model: GenerativeModel,
    environment_rng: RandomSource,
    policy_rng: RandomSource,
    first_stage: int,
    return_spec: ReturnSpec,
) -> float:
    """Return one rollout's return, from the state in WORK_SLOT at stage `first_stage`."""
    total, weight = 0.0, 1.0
    for step in range(return_spec.steps):
        k = first_stage + step
        action = (
            0
            if k == 0 and generative_model.is_episode_over(WORK_SLOT, k)
            else generative_model.select_action(policy_rng, WORK_SLOT, k)
        )
        _, reward, terminated = generative_model.sample_transition(
            environment_rng, WORK_SLOT, action, k
        )
        total += weight * reward if step >= return_spec.warm_up else 0.0
        weight *= return_spec.discount
        if terminated:
            return total
    return math.nan if return_spec.must_terminate else total


@generic_kernel
def simulate_episodes(
    generative_model: GenerativeModel,
    return_spec: ReturnSpec,
    environment_rng: SeedableRandomSource,
    policy_rng: SeedableRandomSource,
    seeds: np.ndarray,
    returns: np.ndarray,
) -> None:
    """Write the return of the episode with each pair of `seeds` to `returns`."""
    for episode in range(len(seeds)):
        environment_rng.set_seed(seeds[episode, 0])
        policy_rng.set_seed(seeds[episode, 1])
        generative_model.sample_initial_state(environment_rng)
        returns[episode] = simulate_return(
            generative_model, environment_rng, policy_rng, 0, return_spec
        )


class TransitionBatch(NamedTuple):
    """The transitions of a batch of states, in arrays by state, by pair and by outcome."""

    pair_counts: np.ndarray  # 0 for a terminal state
    terminal_rewards: np.ndarray
    outcome_counts: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    vectors: np.ndarray

    @classmethod
    def allocate_arrays(cls, state_count: int, outcome_count: int, width: int) -> "TransitionBatch":
        """Allocate an uninitialized batch, for state vectors of length `width`."""
        state_arrays = np.empty(state_count, np.int64), np.empty(state_count)
        outcome_arrays = (
            np.empty(outcome_count),
            np.empty(outcome_count),
            np.empty(outcome_count, bool),
        )
        return cls(
            *state_arrays,
            np.empty(outcome_count, np.int64),
            *outcome_arrays,
            np.empty((outcome_count, width)),
        )


@generic_kernel
def list_outcomes(
    generative_model: GenerativeModel,
    points: np.ndarray,
    k: int,
    needs_terminal_rewards: bool,
    batch: TransitionBatch,
) -> tuple[int, int, int]:
    """Fill `batch` for as many `points` as fit. Return the state, pair and outcome counts."""
    pair_count = outcome_count = 0
    for point in range(len(points)):
        generative_model.set_state(ROOT_SLOT, points[point])
        is_terminal = generative_model.is_episode_over(ROOT_SLOT, k)
        completed_counts = point, pair_count, outcome_count
        batch.terminal_rewards[point] = (
            generative_model.compute_terminal_reward(ROOT_SLOT, k)
            if is_terminal or needs_terminal_rewards
            else 0.0
        )
        batch.pair_counts[point] = (
            0 if is_terminal else generative_model.list_feasible_actions(ROOT_SLOT, k)
        )
        for action in range(batch.pair_counts[point]):
            begin, end = generative_model.enumerate_outcomes(ROOT_SLOT, action, k)
            if outcome_count + end - begin > len(batch.probabilities):
                return completed_counts
            generative_model.save_action(action, pair_count)
            batch.outcome_counts[pair_count], pair_count = end - begin, pair_count + 1
            for outcome in range(begin, end):
                probability, reward, terminated = generative_model.load_outcome(outcome, k)
                batch.probabilities[outcome_count] = probability
                batch.rewards[outcome_count] = reward
                batch.terminated[outcome_count] = terminated
                generative_model.copy_state_vector(WORK_SLOT, batch.vectors[outcome_count])
                outcome_count += 1
    return len(points), pair_count, outcome_count
