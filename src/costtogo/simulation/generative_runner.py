"""Create a Problem's generative model, compiled if possible, and run kernels on it."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.frontend.jit import FALLBACK_CAUSES, UncompilableError, step_sink
from costtogo.frontend.jit.pipeline import compile_problem
from costtogo.frontend.jit.state_encoding import StateEncoding
from costtogo.frontend.limits import MAX_OUTCOMES_PER_STATE
from costtogo.model.policy import InterpretedPolicy
from costtogo.simulation.generative_model import (
    ROOT_SLOT,
    InterpretedGenerativeModel,
    ReturnSpec,
    TransitionBatch,
    list_outcomes,
    simulate_episodes,
)
from costtogo.simulation.generative_simulator import GenerativeSimulator
from costtogo.simulation.generative_sink import (
    GROWTH_FACTOR,
    MIN_ACTION_CAPACITY,
    MIN_OUTCOME_CAPACITY,
    BoundProgram,
    GenerativeSink,
)
from costtogo.simulation.sampling import InterpretedSplitMix64, make_generators
from costtogo.solvers.policy_adapter import to_policy_function

_BATCH_STATES = 2**14


class GenerativeModelRunner:
    """Owns a generative model, and converts between labels and its encoded states and actions.

    `compiled=None` compiles if possible and otherwise warns with the reason; `True` raises instead.
    `policy` is used by `select_action`. `is_real` marks state components that must hold floats.
    If it is given, a mismatch with the interpreter does not widen the other components.
    """

    def __init__(
        self,
        simulator: GenerativeSimulator,
        policy: Any = None,
        slot_count: int = 2,
        compiled: bool | None = None,
        is_real: Sequence[bool] = (),
    ) -> None:
        self.simulator, self._is_real = simulator, is_real
        self._policy_function: Callable[[Any, int], Any] | None = None
        is_staged = policy is not None and self._set_policy_function(policy)
        self._interpreted = self._make_interpreted_model()
        self._bound: BoundProgram | None = None
        self._batch: TransitionBatch | None = None
        if compiled is not False and not isinstance(policy, InterpretedPolicy):
            sink = GenerativeSink(
                simulator,
                self._make_interpreted_model(),
                policy,
                is_staged,
                slot_count,
                get_encoding=lambda: self.encoding,
                can_widen_states=not len(is_real),
            )
            self._bound = compile_problem(
                simulator.signature, sink, on_failure="raise" if compiled else "warn"
            )
        if self._bound:
            self.encoding = self._bound.encoding

    def _set_policy_function(self, policy: Any) -> bool:
        """Adopt `policy` for interpreted steps. Return True if it depends on the stage."""
        horizon = self.simulator.objective.horizon
        self._policy_function, is_staged = to_policy_function(policy, None, horizon)
        if is_staged and horizon is None:
            raise ModelError("The policy depends on the stage k, so it needs a horizon.")
        return is_staged

    def _make_interpreted_model(self) -> InterpretedGenerativeModel:
        return InterpretedGenerativeModel(
            self.simulator, self._policy_function, self.convert_vector_to_state
        )

    @property
    def is_compiled(self) -> bool:
        return self._bound is not None

    @property
    def generative_model(self) -> Any:
        """The compiled or the interpreted model. `run_kernel` may replace a compiled one."""
        return self._bound.generative_model if self._bound else self._interpreted

    def copy_for_thread(self) -> "GenerativeModelRunner":
        """Return a runner that shares the compiled code, but has its own registers and slots."""
        assert self._bound is not None
        clone = copy.copy(self)
        clone._bound = self._bound.copy_for_thread()
        return clone

    # ---- Encoding and decoding of states and actions

    @functools.cached_property
    def encoding(self) -> StateEncoding:
        """The state encoding. Raises UncompilableError unless states are numbers or like tuples."""
        encoding = StateEncoding.from_values([x for x, _ in self.simulator.examples], "states")
        return _widen_to_float(encoding, itertools.chain(self._is_real, itertools.repeat(False)))

    def convert_vector_to_state(self, vector: np.ndarray) -> Any:
        """Return the state label whose components are `vector`."""
        return self.encoding.from_vectors(vector[None])[0]

    def get_max_action_count(self, k: int) -> int:
        """Return an upper bound on the number of actions of the state in ROOT_SLOT at stage `k`."""
        if not self._bound:
            return self._interpreted.list_feasible_actions(ROOT_SLOT, k)
        action_count = self.run_kernel(lambda pinned: pinned.struct.list_actions(ROOT_SLOT, k))
        return max(int(action_count), MIN_ACTION_CAPACITY)

    def write_state(self, slot: int, x: Any) -> None:
        """Store the state label `x` in `slot`."""
        if not self.is_compiled:
            self.generative_model.slots[slot] = x
            return
        try:
            code = self.encoding.encode([x])[0]
        except UncompilableError:
            example = self.simulator.examples[0][0]
            raise ModelError(f"{x!r:.60} is not a state like {example!r}.") from None
        self.generative_model.codes[slot * self.generative_model.width :][: code.size] = code

    def read_state(self, slot: int) -> Any:
        """Return the label of the state in `slot`."""
        if not self.is_compiled:
            return self.generative_model.slots[slot]
        return self.encoding.decode(
            self.generative_model.codes[None, slot * self.generative_model.width :]
        )[0]

    def decode_saved_actions(self, count: int) -> tuple[list[Any], np.ndarray]:
        """Return the distinct labels of the first `count` saved actions, and each one's index."""
        if self._bound:
            return self._bound.decode_saved_actions(count)
        indices: dict[Any, int] = {}
        saved = (self._interpreted.saved_actions[row] for row in range(count))
        inverse = np.array([indices.setdefault(u, len(indices)) for u in saved], np.int64)
        return list(indices), inverse

    # ---- Running

    def run_kernel(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Call a generic `kernel` with the generative model and `arguments`.

        It is called again if a state overflows the registers, so it must seed its generators and
        initialize its outputs.
        """
        if not self._bound:
            return inspect.unwrap(kernel)(self._interpreted, *arguments)
        return self.call_with_diagnostics(self._bound.run_kernel, kernel, *arguments)

    def simulate_returns(self, return_spec: ReturnSpec, seeds: np.ndarray) -> np.ndarray:
        """Return the policy's return in the episode of each pair of `seeds`."""
        returns, generators = np.empty(len(seeds)), make_generators(2, self.is_compiled)
        self.run_kernel(simulate_episodes, return_spec, *generators, seeds, returns)
        return returns

    def call_with_diagnostics(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Call `kernel`. If compiled code fails, replay that state in Python to raise its error."""
        counters = self.generative_model.registers.counters
        counters[step_sink.SLOT] = -1
        try:
            return kernel(*arguments)
        except Exception as error:
            if counters[step_sink.SLOT] < 0:  # no compiled method was called
                raise
            x, k = self.read_state(counters[step_sink.SLOT]), int(counters[step_sink.STAGE])
            self._replay_in_interpreter(x, k)
            raise ModelError(
                f"At {self.simulator.describe_state(x, k)}, compiled code cannot follow Python. "
                f"{FALLBACK_CAUSES} Pass compiled=False."
            ) from error

    def _replay_in_interpreter(self, x: Any, k: int) -> None:
        simulator, generative_model = self.simulator, self._make_interpreted_model()
        if simulator.is_episode_over(x, k):
            simulator.compute_terminal_reward(x, k)
            return
        generative_model.slots[ROOT_SLOT] = x
        generative_model.sample_transition(
            InterpretedSplitMix64(0),
            ROOT_SLOT,
            generative_model.select_action(InterpretedSplitMix64(0), ROOT_SLOT, k),
            k,
        )
        for u in simulator.list_feasible_actions(x, k):
            simulator.list_outcomes(x, k, u)
        if self.generative_model.environment_action_codes.size:
            simulator.get_feasible_indices(x, k)

    def iterate_transition_batches(
        self, points: np.ndarray, k: int, needs_terminal_rewards: bool = False
    ) -> Iterator[tuple]:
        """Yield the transitions of the state vectors `points` at stage `k`, in batches.

        Each item is (batch, distinct actions, action index of each pair).
        """
        while len(points):
            batch = self._batch or self._allocate_batch(MIN_OUTCOME_CAPACITY, points.shape[1])
            batch_points = np.ascontiguousarray(points[:_BATCH_STATES], float)
            state_count, pair_count, outcome_count = self.run_kernel(
                list_outcomes, batch_points, k, needs_terminal_rewards, batch
            )
            if not state_count:
                if (capacity := batch.probabilities.size) >= MAX_OUTCOMES_PER_STATE:
                    x = self.convert_vector_to_state(batch_points[0])
                    raise ModelError(
                        f"At {self.simulator.describe_state(x, k)}: it has over "
                        f"{MAX_OUTCOMES_PER_STATE:,} outcomes, the limit."
                    )
                capacity = min(GROWTH_FACTOR * capacity, MAX_OUTCOMES_PER_STATE)
                self._allocate_batch(capacity, points.shape[1])
                if self._bound:  # an action is saved for each pair of the batch
                    self._bound.reserve_registers(0, capacity)
                continue
            sizes = state_count, state_count, pair_count, *[outcome_count] * 4
            yield (
                TransitionBatch(*(array[:size].copy() for array, size in zip(batch, sizes))),
                *self.decode_saved_actions(pair_count),
            )
            points = points[state_count:]

    def _allocate_batch(self, outcome_capacity: int, width: int) -> TransitionBatch:
        self._batch = TransitionBatch.allocate_arrays(_BATCH_STATES, outcome_capacity, width)
        return self._batch


def _widen_to_float(encoding: StateEncoding, is_real: Iterator[bool]) -> StateEncoding:
    """Return `encoding` with a float for each component that `is_real` marks."""
    if encoding.parts:
        return StateEncoding(
            encoding.value_type, tuple(_widen_to_float(part, is_real) for part in encoding.parts)
        )
    return StateEncoding(float) if next(is_real) else encoding
