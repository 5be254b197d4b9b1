"""The explicit MDP that every solver takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any, ClassVar, NamedTuple

import numpy as np

from costtogo.errors import ModelError
from costtogo.model.distributions import as_distribution, is_distribution
from costtogo.model.kinds.base import ModelKind
from costtogo.model.labels import Labels, StagedState, describe_state_action
from costtogo.model.objective import Objective, get_sense_sign, parse_objective_settings
from costtogo.model.properties import Property
from costtogo.model.sparse_mdp import SparseMDP
from costtogo.model.validation import Checksum
from costtogo.runtime.arrays import as_read_only
from costtogo.runtime.backends import get_backend


class InitialDistribution(NamedTuple):
    """The initial state distribution, as state indices and their probabilities."""

    states: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """An immutable Markov decision process, stored as arrays and validated on construction.

    Create one with `costtogo.build` or a `from_...` method.
    """

    is_matrix_free: ClassVar[bool] = False  # True in the model of a matrix-free result

    states: Labels
    actions: Labels
    sense: str
    objective: Objective
    # A terminal state has one pair: a zero-reward self-loop. `process` may have more states than
    # `states`: the terminal copies that end Gymnasium episodes, labelled by `terminal_copy_labels`.
    process: SparseMDP
    action_of_pair: np.ndarray  # -1 in terminal states
    start: InitialDistribution | None = None
    # Each state's reward on termination; empty if all are zero.
    terminal_reward: np.ndarray = field(default_factory=lambda: np.empty(0))
    # The states that stage k covers, for k up to the horizon; None if every stage covers them all.
    stages: tuple[range, ...] | None = None
    name: str = "MDP"
    # Set if the transition matrix shares memory with the caller's array.
    borrowed_checksum: Checksum | None = None
    terminal_copy_labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    kind: ModelKind = ModelKind()  # noqa: RUF009 (immutable)
    # From a model checker's file: the states with each label, and each named reward vector.
    state_labels: Mapping[str, np.ndarray] = field(default_factory=dict)
    reward_models: Mapping[str, np.ndarray] | None = None
    # Set if this model is the reduction of a property, whose targets are then a state label.
    applied_property: Property | None = None
    nontermination_reward: float = 0.0  # the reward for never terminating: 0 or infinite
    note: str = ""  # a remark on the source file, reported with the results
    variable_names: tuple[str, str] = ("state", "action")  # as the user's methods name them
    truncation: Any = None  # the builder's `Truncation`, if it truncated an infinite support

    def __post_init__(self) -> None:
        for name in ("action_of_pair", "terminal_reward", "terminal_copy_labels"):
            object.__setattr__(self, name, as_read_only(getattr(self, name)))
        if self.start is not None:
            object.__setattr__(self, "start", InitialDistribution(*map(as_read_only, self.start)))

    @staticmethod
    def from_pairs(
        transitions: Any,
        rewards: Any,
        state_index: Any,
        action_index: Any,
        discount: float | None = None,
        *,
        horizon: int | None = None,
        sense: str = "max",
        start: Any = None,
    ) -> "MDP":
        """Create an MDP from one row per feasible (state, action) pair, in any order.

        `transitions` is sparse or dense, of shape (pairs, states). `rewards`, `state_index` and
        `action_index` have one entry per pair.
        """
        objective = parse_objective_settings(horizon, discount, None)
        arrays = transitions, rewards, state_index, action_index
        return get_backend("from_pairs")(*arrays, objective, sense, start)

    @staticmethod
    def from_arrays(
        transitions: Any,
        rewards: Any,
        layout: str | None = None,
        discount: float | None = None,
        *,
        horizon: int | None = None,
        sense: str = "max",
        start: Any = None,
    ) -> "MDP":
        """Create an MDP from P[s, a, s'] ("state-first") or P[a][s, s'] ("action-first").

        Action-first `transitions` may be sparse. `rewards` is R[s, a], R[s], or one reward per
        transition in the shape of P. `layout` may be omitted if the shapes determine it.
        """
        objective = parse_objective_settings(horizon, discount, None)
        return get_backend("from_arrays")(transitions, rewards, layout, objective, sense, start)

    @staticmethod
    def from_table(
        rows: Iterable[Any],
        sense: str | None = None,
        discount: float | None = None,
        terminal: Any = (),
        *,
        horizon: int | None = None,
        start: Any = None,
    ) -> "MDP":
        """Create an MDP from tuples or a DataFrame of (state, action, next state, p, reward).

        The probabilities of repeated `rows` are summed. `terminal` lists the terminal states, or
        maps each to its terminal reward or cost. `sense` defaults to "max", or to "min" for a
        DataFrame with a "cost" column.
        """
        objective = parse_objective_settings(horizon, discount, None)
        return get_backend("from_table")(rows, objective, sense, terminal, start)

    @staticmethod
    def from_gymnasium(
        env: Any, discount: float | None = None, *, horizon: int | None = None
    ) -> "MDP":
        """Create an MDP from the table `P` and initial distribution of the toy-text `env`.

        The time limit of `env` is ignored.
        """
        return get_backend("from_gymnasium")(env, parse_objective_settings(horizon, discount, None))

    @property
    def n_states(self) -> int:
        """The number of labelled states, terminal ones included."""
        return len(self.states)

    @property
    def n_pairs(self) -> int:
        """The number of feasible (state, action) pairs."""
        return int(np.count_nonzero(self.action_of_pair >= 0))

    @property
    def n_transitions(self) -> int:
        """The number of stored (state, action, next state) entries, shared rows counted in full."""
        lengths = np.diff(self.process.rows.indptr)
        if self.process.pairs.row.size:
            lengths = lengths[self.process.pairs.row]
        return int(lengths.sum(where=self.action_of_pair >= 0, dtype=np.int64))

    @property
    def discount(self) -> float:
        """The discount factor, which `solve` may override; 1 if the model is undiscounted."""
        return self.objective.discount

    @property
    def horizon(self) -> int | None:
        """The number of stages, or None."""
        return self.objective.horizon

    @property
    def criterion(self) -> str:
        """One of "finite", "discounted", "total" and "average"."""
        return self.objective.criterion

    @cached_property
    def sign(self) -> float:
        return get_sense_sign(self.sense)

    @cached_property
    def terminal(self) -> np.ndarray:
        """The Boolean mask of the terminal states."""
        return as_read_only(self.action_of_pair.take(self.process.pairs.state_indptr[:-1]) < 0)

    @property
    def stops_at_targets(self) -> bool:
        """Whether a property made target states terminal. Their rows are then not self-loops."""
        return self.applied_property is not None and self.applied_property.stops_at_targets

    @property
    def has_choices(self) -> bool:
        return self.process.n_pairs > self.process.n_states

    @property
    def label_indices(self) -> np.ndarray:
        """For each state of `process`, the index of its label."""
        return np.append(np.arange(self.n_states), self.terminal_copy_labels)

    def get_unstaged_states(self) -> tuple[Labels, np.ndarray]:
        """Return the labels without stages, and the index into them of each state of `process`."""
        if not isinstance(self.states[0], StagedState):
            return self.states, self.label_indices
        states = Labels.from_values(labels := [label.x for label in self.states])
        return states, states.get_indices(labels)

    def get_stage_states(self, k: int) -> range:
        """Return the indices of the states that stage `k` covers."""
        return self.stages[k] if self.stages else range(self.n_states)

    def get_pair_range(self, state: int) -> range:
        """Return the pair indices of the state with index `state`."""
        return range(*self.process.pairs.state_indptr[state : state + 2])

    def is_nonterminal(self, state: int) -> bool:
        """Return True if the state with index `state` takes an action."""
        return bool(self.action_of_pair[self.process.pairs.state_indptr[state]] >= 0)

    def get_state_and_stage(self, state: int) -> tuple[Any, int]:
        """Return the label of `state` and its stage, which is 0 for a stationary problem."""
        label = self.states[state]
        return label if isinstance(label, StagedState) else (label, 0)

    def sample_states(self, count: int) -> list[int]:
        """Return up to `count` evenly spaced state indices."""
        return sorted(set(np.linspace(0, self.n_states - 1, count).astype(int).tolist()))

    def get_action_label(self, pair: int) -> Any:
        """Return the action label of `pair`, or None in a terminal state."""
        index = self.action_of_pair[pair]
        return None if index < 0 else self.actions[index]

    def get_state_label(self, pair: int) -> Any:
        """Return the state label of `pair`."""
        return self.states[int(np.searchsorted(self.process.pairs.state_indptr, pair, "right")) - 1]

    def get_state_index(self, x: Any, k: int = 0) -> int:
        """Return the index of state `x` at stage `k`. Raises ModelError if it is not covered."""
        is_staged = self.stages is not None and isinstance(self.states[0], StagedState)
        index = self.states.find_index(StagedState(x, k) if is_staged else x)
        if index is not None and (self.stages is None or index in self.stages[k]):
            return index
        if self.stages is None:
            raise ModelError(
                f"The model has no {describe_state_action(x)}. Its states are {self.states}."
            )
        raise ModelError(
            f"The model does not reach {describe_state_action(x)} at stage {k}. states() can add "
            "it."
        )

    def check_unchanged(self, pairs: np.ndarray | None = None) -> None:
        """Raise ModelError if the caller modified the shared rows of `pairs` (default: all)."""
        row_indices = None if pairs is None else self.process.pairs.get_row_indices(pairs)
        if self.borrowed_checksum is not None and not self.borrowed_checksum.matches_rows(
            self.process.rows, row_indices
        ):
            raise ModelError(
                "The transition array has changed since this MDP was made from it. Large arrays "
                "are shared, not copied: make the MDP again, or give it a copy."
            )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to `path`: .ctg, which is lossless, or .csv, .tsv or .drn."""
        get_backend("save")(self, path)

    def to_quantecon(self) -> tuple[np.ndarray, Any, float, np.ndarray, np.ndarray]:
        """Return the arguments of QuantEcon's `DiscreteDP`: R, Q, beta, s_indices and a_indices."""
        return get_backend("to_quantecon")(self)

    def to_pymdptoolbox(self) -> tuple[list[Any], np.ndarray]:
        """Return a sparse transition matrix for each action, and R[s, a]."""
        return get_backend("to_pymdptoolbox")(self)

    def __repr__(self) -> str:
        return (
            f"<MDP: {self.n_states:,} states, {self.n_pairs:,} state-action pairs, "
            f"{self.n_transitions:,} transitions; {self.sense}, {self.criterion}>"
        )


def parse_initial_distribution(start: Any, states: Labels) -> InitialDistribution | None:
    """Convert `start`, which is a state or a mapping or list of probabilities over `states`."""
    if start is None:
        return None
    if isinstance(start, list | np.ndarray):
        if len(start) != len(states):
            raise ModelError(
                f"start as a list needs a probability for each of {len(states)} states, "
                f"got {start}."
            )
        start = dict(zip(states, start))
    distribution = as_distribution(start if is_distribution(start) else {start: 1.0}, "the start")
    for state in distribution:
        if state not in states:
            raise ModelError(f"The start state {state!r} is not a state of the model.")
    return InitialDistribution(
        np.array([states.index(x) for x in distribution]), np.array(list(distribution.values()))
    )
