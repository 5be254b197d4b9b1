"""Simulate a matrix-free solution on the problem's methods, with a compiled lookup of its actions.

A kernel holds the table of one stage, so with a horizon all episodes advance one stage at a time.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from costtogo.builder.implicit.key_spaces import BoxKeys
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.checked_arithmetic import InterpreterFallback
from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.frontend.jit.matrix_free.key_maps import WORD_SHIFT, get_index, get_key_bit
from costtogo.frontend.jit.state_index import IndexTable, find_dense_slot, find_slot
from costtogo.runtime.structs import generic_kernel
from costtogo.simulation.generative_model import WORK_SLOT, ReturnSpec, simulate_return
from costtogo.simulation.generative_runner import GenerativeModelRunner
from costtogo.simulation.generative_simulator import GenerativeSimulator
from costtogo.simulation.protocols import RandomSource
from costtogo.simulation.sampling import SplitMix64, make_generators
from costtogo.solvers.matrix_free.results import MatrixFreeSolution

_CACHED_ACTION_COUNT = 2**16  # for interpreted episodes
_SCRATCH_PADDING = 16  # words, to avoid false sharing between threads


class _StagePolicy(NamedTuple):
    """The states of one stage, as in a `SetView`, and the policy's entry for each."""

    key_columns: np.ndarray  # from the slowest to the fastest; -1 for padding
    key_codes: np.ndarray  # scratch space for a state's codes in that order
    low: np.ndarray
    extent: np.ndarray
    is_hashed: bool
    hash_table: IndexTable
    masks: np.ndarray
    offsets: np.ndarray
    is_full: bool
    policy_entries: np.ndarray
    entry_codes: np.ndarray  # the encoded action of each entry after TERMINAL

    def find_policy_entry(self, codes: np.ndarray, offset: int) -> int:
        """Return the entry of the state at `codes[offset]`, or TERMINAL if it is unknown."""
        key_codes, zero = self.key_codes, np.uint64(0)
        for position in range(len(key_codes)):
            column = self.key_columns[position]
            key_codes[position] = codes[offset + column] if column >= 0 else 0
        if self.is_hashed:
            slot = find_slot(self.hash_table, key_codes, zero, len(key_codes))
            key_number = np.uint64(self.hash_table.slots[slot])
        else:
            key_number = find_dense_slot(self.low, self.extent, key_codes, zero)
        key = key_number - np.uint64(1)  # the numbers start at 1, and 0 means no key
        if key_number == 0 or self.masks[key >> WORD_SHIFT] & get_key_bit(key) == 0:
            return TERMINAL
        return int(np.int64(self.policy_entries[get_index(self, key)]))  # type: ignore[arg-type]


class _ControlledModel(NamedTuple):
    """What `simulate_return` needs of a compiled generative model, with `stage_policy` acting."""

    plain_model: Any
    stage_policy: _StagePolicy

    def is_episode_over(self, slot: int, k: int) -> bool:
        return self.plain_model.is_episode_over(slot, k)

    def select_action(self, rng: RandomSource, slot: int, k: int) -> int:
        model, policy = self.plain_model, self.stage_policy
        entry = policy.find_policy_entry(model.codes, slot * model.width)
        if entry == TERMINAL:
            raise InterpreterFallback
        return model.find_action(model.list_actions(slot, k), policy.entry_codes, entry - 1)

    def sample_transition(
        self, rng: RandomSource, slot: int, action: int, k: int
    ) -> tuple[int, float, bool]:
        return self.plain_model.sample_transition(rng, slot, action, k)


class _Episodes(NamedTuple):
    """For each episode in progress: its encoded state, and the state of its generator."""

    state_codes: np.ndarray
    rng_states: np.ndarray


@generic_kernel
def _continue_episodes(
    controlled: _ControlledModel,
    return_spec: ReturnSpec,
    k: int,
    rng: SplitMix64,
    before: _Episodes,
    after: _Episodes,
    returns: np.ndarray,
    has_ended: np.ndarray,
) -> None:
    model = controlled.plain_model
    for episode in range(len(returns)):
        rng.set_seed(before.rng_states[episode])
        if k == 0:
            model.sample_initial_state(rng)
        else:
            model.load_state(before.state_codes[episode], 0, WORK_SLOT)
        returns[episode] = simulate_return(controlled, rng, rng, k, return_spec)  # type: ignore[arg-type]
        has_ended[episode] = return_spec.steps > 1 or model.is_episode_over(WORK_SLOT, k + 1)
        model.copy_encoded_state(WORK_SLOT, after.state_codes[episode])
        after.rng_states[episode] = rng.state[0]


class MatrixFreePolicyRunner(GenerativeModelRunner):
    """Runs the policy of `solution`. The compiled methods are those of a run without a policy."""

    def __init__(
        self, simulator: GenerativeSimulator, solution: MatrixFreeSolution, compiled: bool | None
    ) -> None:
        super().__init__(simulator, compiled=compiled)
        self._solution = solution
        self._set_policy_function(solution)
        assert self._policy_function is not None
        get_action = functools.lru_cache(_CACHED_ACTION_COUNT)(self._policy_function)
        is_staged = solution.horizon is not None
        self._policy_function = lambda x, k: get_action(x, k * is_staged)
        self._interpreted = self._make_interpreted_model()
        if self._bound and not self._encode_actions():
            self._bound = None

    def _encode_actions(self) -> bool:
        """Return False unless the compiled methods and the solution have compatible codes."""
        assert self._bound is not None
        model = self._solution.model
        actions = list(map(model.get_entry_action, range(1, model.action_indices.size)))
        try:
            self._entry_codes = self._bound.action_encoding.encode(actions).ravel()
        except UncompilableError:
            return False
        own_types, solved_types = (
            [component_type is float for component_type in encoding.list_component_types()]
            for encoding in (self.encoding, model.states.encoding)
        )
        return own_types == solved_types

    def simulate_returns(self, return_spec: ReturnSpec, seeds: np.ndarray) -> np.ndarray:
        if not self.is_compiled:
            return super().simulate_returns(return_spec, seeds)
        is_staged, width = self._solution.horizon is not None, self.generative_model.width
        stage_spec = ReturnSpec(1) if is_staged else return_spec
        totals, active, weight = np.zeros(len(seeds)), np.arange(len(seeds)), 1.0
        before = _Episodes(np.zeros((len(seeds), width), np.int64), seeds[:, 0].copy())
        for k in range(return_spec.steps if is_staged else 1):
            after = _Episodes(*map(np.empty_like, before))
            returns, has_ended = np.empty(active.size), np.empty(active.size, bool)
            arguments = stage_spec, k, *make_generators(1), before, after, returns, has_ended
            self.run_kernel(_run_stage, self._make_stage_policy(k), *arguments)
            totals[active] += weight * returns
            before = _Episodes(*(array[~has_ended] for array in after))
            active, weight = active[~has_ended], weight * return_spec.discount
            if not active.size:
                break
        return totals

    def _make_stage_policy(self, k: int) -> _StagePolicy:
        model, table = self._solution.model, self._solution._get_table(k)
        layer = model.states.layers[k if model.stages else 0]
        keys, width = layer.keys, layer.keys.width
        if isinstance(keys, BoxKeys):
            columns = np.array(keys.order[::-1])
            low, extent = np.array([keys.low, keys.extent], np.int64).take(columns, axis=1)
        else:
            columns, (low, extent) = np.arange(width), np.zeros((2, width), np.int64)
        return _StagePolicy(
            np.where(columns < model.states.encoding.width, columns, -1),
            np.zeros(width + 2 * _SCRATCH_PADDING, np.int64)[_SCRATCH_PADDING:][:width],
            low,
            extent,
            keys.is_hashed,
            keys.to_key_map().table[0],
            layer.masks,
            layer.offsets.view(np.uint64),
            False,
            np.ascontiguousarray(table.policy),
            self._entry_codes,
        )


def _run_stage(pinned_model: Any, stage_policy: _StagePolicy, *arguments: Any) -> None:
    _continue_episodes(_ControlledModel(pinned_model, stage_policy), *arguments)
