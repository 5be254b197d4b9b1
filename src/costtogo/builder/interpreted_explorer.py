"""An explorer that runs the interpreter, and so accepts any hashable states and actions."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from costtogo.builder.matrix_builder import BlockConsumer, StateBlock
from costtogo.errors import ModelError, SizeLimitError
from costtogo.frontend.interpreter import Interpreter, validate_label
from costtogo.frontend.limits import LabelBudget
from costtogo.model.labels import Labels, PostDecisionState, StagedState
from costtogo.model.sparse_mdp import Outcomes

# Outcomes per batch. A small batch is merged without loading Numba, which saves time only if the
# model is also small enough to be solved without Numba.
_SMALL_BATCH, _LARGE_BATCH = 1000, 20_000


class InterpretedExplorer:
    """Implements `Explorer` with Python dicts as index maps."""

    is_compiled = False

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter, self._is_staged = interpreter, interpreter.signature.is_staged
        self._states: list[Any] = []
        self._state_indices: dict[Any, int] = {}
        self._action_indices: dict[Any, int] = {}
        self._batch_size, self._transition_count = 200, 0
        self._add_label = LabelBudget().add_label
        self.expanded_count = 0

    @property
    def discovered_count(self) -> int:
        return len(self._states)

    def get_states(self) -> Labels:
        return Labels(self._states)

    def get_actions(self) -> list[Any]:
        return list(self._action_indices)

    def roll_back(self, expanded_count: int, discovered_count: int) -> None:
        self.expanded_count = expanded_count
        del self._states[discovered_count:]

    def add_states(self, states: Sequence[Any], k: int) -> np.ndarray:
        try:
            return np.array([self._index_state(x, k) for x in states], np.int64)
        except ModelError as error:
            raise type(error)(f"In {self._interpreter.signature.name}.states: {error}") from None

    def _index_state(self, x: Any, k: int) -> int:
        try:
            return self._state_indices[(x, k) if self._is_staged else x]
        except (KeyError, TypeError):
            x = validate_label(x, "state")
        self._add_label(x, "the state")
        label = StagedState(x, k) if self._is_staged else x
        self._state_indices[label] = len(self._states)
        self._states.append(label)
        return len(self._states) - 1

    def _index_action(self, u: Any) -> int:
        try:
            return self._action_indices[u]
        except (KeyError, TypeError):
            u = validate_label(u, "action")
        self._add_label(u, "the action")
        return self._action_indices.setdefault(u, len(self._action_indices))

    def expand_batch(
        self, end: int, k: int, is_last: bool, consume: BlockConsumer | None = None
    ) -> list[StateBlock]:
        """Expand a batch of states with indices below `end`. `is_last` marks the horizon."""
        pair_counts, terminal_rewards, actions, indptr = [], [], [], [0]
        indices, probability, reward = array("I"), array("d"), array("d")
        while (
            self.expanded_count < min(end, self.discovered_count)
            and len(indices) < self._batch_size
        ):
            x = (
                self._states[self.expanded_count].x
                if self._is_staged
                else self._states[self.expanded_count]
            )
            choices, terminal_reward = self._interpreter.expand_state(x, k, is_last)
            next_stage = self._interpreter.get_next_stage(x, k)
            for u, outcomes in choices:
                try:
                    actions.append(-1 if type(x) is PostDecisionState else self._index_action(u))
                    for p, y, outcome_reward in outcomes:
                        indices.append(self._index_state(y, next_stage))
                        probability.append(p)
                        reward.append(outcome_reward)
                except SizeLimitError:
                    raise  # the location would print the label
                except ModelError as error:
                    raise ModelError(
                        f"At {self._interpreter.describe_location(x, k, u)}: {error}"
                    ) from None
                indptr.append(len(indices))
            if not choices:
                actions.append(-1)
                indices.append(self.expanded_count)
                probability.append(1.0)
                reward.append(0.0)
                indptr.append(len(indices))
            pair_counts.append(len(choices) or 1)
            terminal_rewards.append(terminal_reward)
            self.expanded_count += 1
        raw = Outcomes.from_arrays(*map(np.asarray, (indptr, indices, probability, reward)))
        signature = self._interpreter.signature
        block = StateBlock.from_outcomes(
            np.array(pair_counts), np.array(terminal_rewards), np.array(actions), raw, signature
        )
        self._transition_count += block.merged.rows.n_entries
        max_batch_size = _SMALL_BATCH if self._transition_count < _LARGE_BATCH else _LARGE_BATCH
        self._batch_size = min(2 * self._batch_size, max_batch_size)
        return [block]
