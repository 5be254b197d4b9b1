"""Conversion of every accepted policy form into a distribution over pairs for each state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from costtogo.errors import ModelError
from costtogo.model.distributions import as_distribution, is_distribution
from costtogo.model.labels import StagedState, describe_state_action, to_builtin
from costtogo.model.mdp import MDP
from costtogo.model.policy import MatrixPolicy, Policy
from costtogo.model.sparse_mdp import TransitionMatrix
from costtogo.runtime import progress
from costtogo.runtime.error_context import format_user_error
from costtogo.runtime.introspection import get_signature
from costtogo.solvers.policy_table import PolicyTable
from costtogo.solvers.request import SolveRequest

_BATCH_SIZE = 4096
_IMMUTABLE_LABEL_TYPES = {int, str, tuple}


@runtime_checkable
class SolvedPolicy(Policy, Protocol):
    """An optimal policy with the model that it was computed for. `Solution` implements it."""

    model: MDP
    task: SolveRequest

    def choices_in(self, model: MDP, k: int) -> TransitionMatrix | None:
        """Return the choices at stage `k`, or None unless `model` has the same indexing."""


class OrderedActions(np.ndarray):
    """A policy array that knows its `states`, since they are not in a built model's order."""

    states: Any = None

    @classmethod
    def from_array(cls, actions: np.ndarray, states: Any) -> "OrderedActions":
        """Return a view of `actions`, which has an entry for each of `states`."""
        view = actions.view(cls)
        view.states = states
        return view

    def __array_finalize__(self, original: Any) -> None:
        self.states = getattr(original, "states", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def make_choice_function(
    model: MDP, policy: Any, horizon: int | None
) -> Callable[[int], TransitionMatrix]:
    """Return a function from the stage to the choices of `policy`. An agent supplies its own."""
    if isinstance(policy, MatrixPolicy) and not isinstance(policy, SolvedPolicy | type):
        return policy.choices_in(model, horizon)
    return PolicyAdapter(model, policy, horizon).get_choices


class PolicyAdapter:
    """Adapter from a user's `policy` to its choices in `model`."""

    def __init__(self, model: MDP, policy: Any, horizon: int | None) -> None:
        self._model, self._policy = model, policy
        self._policy_function, self._is_staged = to_policy_function(policy, model, horizon)
        if self._is_staged and horizon is None:
            raise ModelError("policy depends on the stage k, so it needs a horizon.")
        self._has_staged_states = isinstance(model.states[0], StagedState)
        self._cached_choices: tuple[int, TransitionMatrix] | None = None

    def get_choices(self, k: int) -> TransitionMatrix:
        """Return the choices at stage `k`. If states include their stage, all stages share them."""
        k = k if self._is_staged and not self._has_staged_states else 0
        if self._cached_choices is None or self._cached_choices[0] != k:
            self._cached_choices = k, self._compute_choices(k)
        return self._cached_choices[1]

    def _compute_choices(self, k: int) -> TransitionMatrix:
        """Return each state's distribution over its pairs at stage `k`."""
        model, policy = self._model, self._policy
        n = model.process.n_states
        is_partial = model.stages is not None and self._is_staged and not self._has_staged_states
        state_count = len(model.stages[k]) if is_partial and model.stages else model.n_states
        if isinstance(policy, SolvedPolicy) and (choices := policy.choices_in(model, k)):
            return choices

        is_decision_state = ~model.terminal
        is_decision_state[state_count:] = False
        states = np.flatnonzero(is_decision_state)
        counts = np.ones(n, np.int64)
        counts[states], taken_actions, action_probabilities = self._query_policy(states, k)
        indptr, is_queried = np.append(0, np.cumsum(counts)), np.repeat(is_decision_state, counts)
        pairs = np.repeat(model.process.pairs.state_indptr[:-1], counts)
        probabilities = np.ones(indptr[-1])
        pairs[is_queried] = self._find_pairs(np.repeat(states, counts[states]), taken_actions, k)
        probabilities[is_queried] = action_probabilities
        return TransitionMatrix.from_arrays(indptr, pairs, probabilities)

    def _query_policy(self, states: np.ndarray, k: int) -> tuple[Any, list[Any], Any]:
        """Return the action count of each of `states`, the actions, and their probabilities."""
        policy_function, model = self._policy_function, self._model
        if isinstance(policy_function, _TabularPolicy):
            outputs = self._collect_outputs(
                states.tolist(), states, k, policy_function.entries.__getitem__
            )
        elif self._has_staged_states:
            outputs = self._collect_outputs(
                model.states.get_labels(states), states, k, lambda label: policy_function(*label)
            )
        else:
            outputs = self._collect_outputs(
                model.states.get_labels(states), states, k, lambda x: policy_function(x, k)
            )
        if _ActionDistribution not in set(map(type, outputs)):
            return 1, outputs, 1.0
        distributions = [
            output if type(output) is _ActionDistribution else [(output, 1.0)] for output in outputs
        ]
        probabilities = [p for distribution in distributions for _, p in distribution]
        return (
            list(map(len, distributions)),
            [u for distribution in distributions for u, _ in distribution],
            probabilities,
        )

    def _collect_outputs(
        self, items: list[Any], states: np.ndarray, k: int, f: Callable[[Any], Any]
    ) -> Any:
        """Apply `f` to each of `items`. Each result is an action or an `_ActionDistribution`."""
        results: list[Any] = []
        with progress.report_progress("Reading the policy", len(items)) as progress_task:
            try:
                for begin in range(0, len(items), _BATCH_SIZE):
                    for item in items[begin : begin + _BATCH_SIZE]:
                        if type(output := f(item)) not in _IMMUTABLE_LABEL_TYPES:
                            output = self._normalize_output(output, states[len(results)])
                        results.append(output)
                    progress_task.update(begin)
            except Exception as error:
                raise ModelError(
                    format_user_error(error, self._describe_location(states[len(results)], k))
                ) from error
        return results

    def _normalize_output(self, output: Any, state: int) -> Any:
        """Convert `output` to the model's labels, because the policy may later mutate it."""
        if is_distribution(output):
            return _ActionDistribution(as_distribution(output, "its answer").items())
        if (action_index := self._model.actions.find_index(output)) is None:
            raise ModelError(self._describe_infeasible_action(state, output))
        return self._model.actions[action_index]

    def _find_pairs(self, states: np.ndarray, taken_actions: list[Any], k: int) -> np.ndarray:
        """Return the pair index of each of `states` with its entry in `taken_actions`."""
        model, actions = self._model, self._model.actions
        try:
            action_indices = list(
                map({u: actions.find_index(u) for u in set(taken_actions)}.get, taken_actions)
            )
        except TypeError:  # an action is unhashable
            action_indices = list(map(actions.find_index, taken_actions))
        requested_actions = np.array(
            [-1 if action_index is None else action_index for action_index in action_indices],
            np.int64,
        )
        keys = model.process.broadcast_to_pairs(np.arange(model.process.n_states) << 32)
        keys += model.action_of_pair
        order, requested_keys = np.argsort(keys, kind="stable"), (states << 32) + requested_actions
        pairs = order.take(np.searchsorted(keys[order], requested_keys), mode="clip")
        for invalid_index in np.flatnonzero(keys[pairs] != requested_keys)[:1]:
            cause = self._describe_infeasible_action(
                states[invalid_index], taken_actions[invalid_index]
            )
            raise ModelError(f"{self._describe_location(states[invalid_index], k)}: {cause}")
        return pairs

    def _describe_infeasible_action(self, state: int, action: Any) -> str:
        feasible = self._model.get_pair_range(state)
        action_list = ", ".join(repr(self._model.get_action_label(pair)) for pair in feasible[:12])
        suffix = " and others" * (len(feasible) > 12)
        return f"it takes action {to_builtin(action)!r}, but may only take {action_list}{suffix}."

    def _describe_location(self, state: int, k: int) -> str:
        label = self._model.states[int(state)]
        x, k = label if isinstance(label, StagedState) else (label, k)
        location = StagedState(x, k) if self._is_staged else label
        return f"In the policy, at {describe_state_action(location)}"


class _ActionDistribution(tuple[tuple[Any, float], ...]):
    """A tuple of (action, probability) items."""


def to_policy_function(
    policy: Any, model: MDP | None, horizon: int | None
) -> tuple[Callable[[Any, int], Any], bool]:
    """Return `policy` as a function of (x, k), and whether it depends on the stage k."""
    if isinstance(policy, Policy) and not isinstance(policy, type):
        is_staged = policy.horizon is not None
        policy_function = policy.probabilities if policy.is_randomized else policy.action
        return (lambda x, k: policy_function(x, k if is_staged else 0)), is_staged
    if policy is None and model is not None:
        if model.has_choices:
            raise ModelError("The model has a choice of actions, so it needs a policy.")
        sole_actions = model.action_of_pair[model.process.pairs.state_indptr[:-1]]
        return _TabularPolicy(
            [model.actions[u] if u >= 0 else None for u in sole_actions.tolist()], model
        ), False
    if hasattr(policy, "columns"):  # a DataFrame
        table = PolicyTable(policy, model)
        return table, table.is_staged
    is_sequence = isinstance(policy, np.ndarray | list | tuple)
    if is_sequence and model is not None:
        return _parse_policy_sequence(policy, model), False
    if is_sequence or isinstance(policy, Mapping) or hasattr(policy, "loc"):  # a pandas Series

        def look_up_action(x: Any, k: int) -> Any:
            try:
                return policy[x]
            except LookupError:
                raise ModelError("it gives no action.") from None

        return look_up_action, False
    if not callable(policy):
        raise ModelError(
            "policy must be a solution, a mapping, a DataFrame, or a function of x or of (x, k), "
            f"got {policy!r:.60}."
        )
    try:
        second_parameter = list(get_signature(policy).parameters.values())[1]
    except (IndexError, ValueError):
        return (lambda x, k: policy(x)), False
    is_required = (
        second_parameter.kind <= second_parameter.POSITIONAL_OR_KEYWORD
        and second_parameter.default is second_parameter.empty
    )
    if is_required or (second_parameter.name == "k" and horizon is not None):
        return (policy if is_required else lambda x, k: policy(x, k=k)), True
    return (lambda x, k: policy(x)), False


@dataclass
class _TabularPolicy:
    """A policy with an entry for each state."""

    entries: list[Any]
    model: MDP

    def __call__(self, x: Any, k: int) -> Any:
        return self.entries[self.model.get_state_index(x, k)]


def _parse_policy_sequence(policy: Any, model: MDP) -> Callable[[Any, int], Any]:
    """Parse one entry per state: an action, or an action index as in `Solution.policy`."""
    if len(policy) != model.n_states or getattr(policy, "ndim", 1) != 1:
        raise ModelError(
            f"policy needs one action for each of the {model.n_states:,} states, "
            f"got shape {getattr(policy, 'shape', (len(policy),))}."
        )
    if isinstance(policy, OrderedActions) and policy.states not in (None, model.states):
        raise ModelError(
            "This policy array is from a matrix-free solution, whose states are in another order "
            "than this model's. Pass the solution itself."
        )
    entries = (
        policy.tolist()
        if isinstance(policy, np.ndarray) and policy.dtype.kind not in "mM"
        else policy
    )
    entries, actions = [u if type(u) is int else to_builtin(u) for u in entries], model.actions
    is_terminal = (
        [
            entry is None or (type(entry) is int and entry == -1 and -1 not in actions)
            for entry in entries
        ]
        if model.is_matrix_free
        else model.terminal.tolist()
    )
    nonterminal_entries = [entry for entry, is_end in zip(entries, is_terminal) if not is_end]
    if (
        set(map(type, nonterminal_entries)) == {int}
        and min(nonterminal_entries) >= 0
        and max(nonterminal_entries) < len(actions)
    ):
        action_by_index = {entry: actions[entry] for entry in set(nonterminal_entries)}
        if all(entry in actions for entry in action_by_index) and list(action_by_index) != [
            *action_by_index.values()
        ]:
            raise ModelError(
                f"The policy's entries could be actions, or their indices in {actions}. Specify a "
                "dict from states to actions, or the solution itself."
            )
        entries = [action_by_index.get(entry) for entry in entries]
    return _TabularPolicy(entries, model)
