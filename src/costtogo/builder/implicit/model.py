"""The `MDP` of a matrix-free result: labels and counts, without a transition matrix."""

from typing import Any

import numpy as np

from costtogo.builder.implicit.labels import ImplicitLabels
from costtogo.builder.implicit.state_space import StateSpace
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.model.distributions import truncate_tails
from costtogo.model.kinds.base import ModelKind
from costtogo.model.kinds.continuous_time import ContinuousTimeKind
from costtogo.model.labels import index_actions
from costtogo.model.mdp import MDP, InitialDistribution


class ImplicitMDP(MDP):
    """An MDP whose transitions are computed on demand. Its matrix fields raise ModelError."""

    is_matrix_free = True

    states: ImplicitLabels
    action_indices: np.ndarray  # for each policy entry, the index in `actions`; -1 if terminal
    tail: float  # the mass at which infinite distributions were truncated
    _pair_count: int

    def __init__(self, pair_count: int, action_indices: np.ndarray, **fields: Any) -> None:
        """`fields` are those of `MDP`, apart from the matrix."""
        defaults = {"terminal_copy_labels": np.empty(0, np.int64), "state_labels": {}}
        vars(self).update(defaults | fields, stages=fields["states"].stages)
        vars(self).update(_pair_count=pair_count, action_indices=action_indices)

    @classmethod
    def from_space(cls, space: StateSpace) -> "ImplicitMDP":
        """Create the model of the discovered `space`."""
        signature, encodings = space.signature, space.codec.encodings
        states = ImplicitLabels([stage[0] for stage in space.layers], space.codec.get_encoding(0))
        labels = encodings.action.decode(space.actions.get_rows(np.arange(len(space.actions))))
        actions, action_indices = index_actions(labels, np.arange(-1, len(labels)))
        with truncate_tails(space.tail):
            start = dict(Interpreter(signature, space.tail).start or {})
        initial_states = states.find_in_stage([*start])
        max_rate = max(space.maxima[0, discovery_sink.MAX_TOTAL], 0.0)
        return cls(
            int(space.sums[0, discovery_sink.PAIR_COUNT]),
            action_indices,
            states=states,
            actions=actions,
            sense=signature.sense,
            objective=signature.objective,
            start=InitialDistribution(initial_states, np.array([*start.values()]))
            if start
            else None,
            name=signature.name,
            kind=ContinuousTimeKind.from_exit_rate(max_rate)
            if signature.is_continuous
            else ModelKind(),
            variable_names=signature.variable_names,
            tail=space.tail,
        )

    def _reject_matrix_access(self) -> Any:
        raise ModelError(
            f"This model of {self.name} is from a matrix-free solve, so it has no transition "
            "matrix. Pass the problem itself, or build it."
        )

    process = action_of_pair = terminal_reward = property(_reject_matrix_access)

    @property
    def n_pairs(self) -> int:
        """The number of feasible (state, action) pairs."""
        return self._pair_count

    @property
    def has_choices(self) -> bool:
        """Whether the model has more than one action."""
        return self.action_indices.size > 2

    def get_entry_action(self, entry: int) -> Any:
        """Return the action that a policy's `entry` stands for, or None in a terminal state."""
        index = self.action_indices[entry]
        return None if index < 0 else self.actions[index]

    def __repr__(self) -> str:
        return (
            f"<MDP: {self.n_states:,} states, {self.n_pairs:,} state-action pairs, matrix-free; "
            f"{self.sense}, {self.criterion}>"
        )
