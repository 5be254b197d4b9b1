"""Explore the exterior: the states reached only through omitted outcomes, to bound their values."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from costtogo.builder.exploration import Explorer
from costtogo.builder.interpreted_explorer import InterpretedExplorer
from costtogo.builder.matrix_builder import SparseMatrixBuilder
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.frontend.signature import ProblemSignature
from costtogo.model.labels import Labels, PostDecisionState, StagedState
from costtogo.model.mdp import MDP
from costtogo.model.sparse_mdp import SparseMDP
from costtogo.runtime.arrays import EMPTY_INDICES

if TYPE_CHECKING:
    from costtogo.frontend.jit.codegen import Program

# The exterior may have this many outcomes, plus this multiple of the model's.
_OUTCOME_BUDGET, _OUTCOME_FACTOR = 200_000, 10
_MAX_EXIT_STEPS = 200


class Layer(NamedTuple):
    """Consecutive states that were expanded at the same stage and noise part."""

    states: range
    k: int
    is_last: bool


class Exterior(NamedTuple):
    """The states that follow an omitted outcome, until the horizon or re-entry into the model."""

    states: Labels
    pair_counts: np.ndarray
    actions: list[Any]
    action_of_pair: np.ndarray  # -1 in terminal and post-decision states
    # The defaults are for an exterior that is too large to explore completely.
    is_complete: bool = False
    reentry_states: np.ndarray = EMPTY_INDICES  # successors that are states of the model
    exit_steps: float = math.inf  # bounds the expected exit time under any policy
    has_terminal: bool = True
    max_reward: float = math.inf  # of one step, in absolute value
    # Includes the minimum and maximum terminal reward. Empty if no terminal reward applies.
    terminal_rewards: Sequence[float] = (-math.inf, math.inf)

    def list_states(self) -> Iterator[Any]:
        """Iterate over the labels of the decision states, without their stages."""
        labels = (x.x if isinstance(x, StagedState) else x for x in self.states)
        return (x for x in labels if type(x) is not PostDecisionState)

    def list_pairs(self) -> Iterator[tuple[Any, Any]]:
        """Iterate over the (state, action) labels of the pairs that take an action."""
        states = np.repeat(np.arange(self.pair_counts.size), self.pair_counts)
        has_action = self.action_of_pair >= 0
        actions = map(self.actions.__getitem__, self.action_of_pair[has_action].tolist())
        return zip(self.states.get_labels(states[has_action]), actions)


def list_layers(model: MDP, signature: ProblemSignature) -> list[Layer]:
    """Partition the states of `model` in exploration order. Each layer leads to the next."""
    process, layers, end = model.process, [], 0
    if model.stages is None:
        return [Layer(range(model.n_states), 0, False)]
    for k, stage in enumerate(model.stages):
        is_last = k == len(model.stages) - 1
        layers.append(Layer(range(end, end := stage.stop), k, is_last))
        for _ in range(0 if is_last else signature.noise_parts):
            states = layers[-1].states
            pairs = np.arange(*process.pairs.state_indptr[[states.start, states.stop]])
            targets = process.rows.select_rows(process.pairs.get_row_indices(pairs)).indices
            stop = max(end, int(targets.max()) + 1) if targets.size else end
            layers.append(Layer(range(end, end := stop), k, False))
    return layers


def make_explorer(
    interpreter: Interpreter, states: Labels | None, program: "Program | None"
) -> Explorer:
    """Return an explorer that has indexed `states`. If `program` is set, it has encoded them."""
    if program:
        from costtogo.builder.compiled_explorer import CompiledExplorer

        compiled = CompiledExplorer(interpreter, program)
        if states is not None:
            assert isinstance(states, EncodedLabels)
            compiled.load_codes(states.codes)
        return compiled
    explorer = InterpretedExplorer(interpreter)
    _add_labels(explorer, list(states or ()))
    return explorer


def _add_labels(explorer: Explorer, labels: list[Any]) -> None:
    if labels and isinstance(labels[0], StagedState):
        for x, k in labels:
            explorer.add_states([x], k)
    elif labels:
        explorer.add_states(labels, 0)


def explore_exterior(
    model: MDP,
    interpreter: Interpreter,
    labels: Labels,
    layers: list[Layer],
    targets: list[np.ndarray],
    model_outcome_count: float,
    program: "Program | None",
) -> Exterior | None:
    """Explore from the omitted outcomes, with the model's truncated noise.

    `targets` holds indices into `labels`: those of the initial distribution, then those of each
    layer's outcomes. If stages cover different states, a state of `model` lacks a value at some
    stages, so it is explored again. Returns None if no omitted outcome leaves `model`.
    """
    if model.stages is None:
        exterior_targets = [
            np.unique(layer_targets[layer_targets >= model.n_states]) for layer_targets in targets
        ]
        seeds = [np.union1d(*exterior_targets).astype(np.int64)]
    else:
        seeds = [
            np.unique(layer_targets[layer_targets >= layer.states.stop])
            for layer_targets, layer in zip(targets, layers)
        ]
    if not any(layer_targets.size for layer_targets in seeds):
        return None
    known_count = model.n_states if model.stages is None else 0
    explorer = make_explorer(interpreter, model.states if known_count else None, program)
    explorer.expanded_count, matrix_builder = known_count, SparseMatrixBuilder()
    budget = _OUTCOME_BUDGET + _OUTCOME_FACTOR * model_outcome_count
    for indices, (_, k, is_last) in zip(seeds, layers):
        _add_labels(explorer, labels.get_labels(indices))
        end = explorer.discovered_count if model.stages else sys.maxsize
        while (
            explorer.expanded_count < min(end, explorer.discovered_count)
            and matrix_builder.n_outcomes <= budget
        ):
            for block in explorer.expand_batch(end, k, is_last):
                if block.merged.invalid_pair is not None:
                    raise ModelError(block.error_message)
                matrix_builder.add_block(block)
    process, action_of_pair, terminal_reward = matrix_builder.finalize_arrays()
    states = Labels(explorer.get_states()[known_count : explorer.expanded_count])
    pair_counts = np.diff(process.pairs.state_indptr)
    unbounded = Exterior(states, pair_counts, explorer.get_actions(), action_of_pair)
    if explorer.expanded_count < explorer.discovered_count:
        return unbounded
    is_terminal = (action_of_pair[process.pairs.state_indptr[:-1]] < 0) & ~np.isnan(terminal_reward)
    defined_rewards = terminal_reward[~np.isnan(terminal_reward)]
    return unbounded._replace(
        is_complete=True,
        reentry_states=np.unique(process.rows.indices[process.rows.indices < known_count]),
        exit_steps=_bound_exit_steps(process, known_count, is_terminal)
        if known_count
        else math.inf,
        has_terminal=bool(is_terminal.any()),
        max_reward=(1 + interpreter.signature.noise_parts)
        * float(process.compute_gross_rewards().max()),
        terminal_rewards=[float(defined_rewards.min()), float(defined_rewards.max())]
        if defined_rewards.size
        else [],
    )


def _bound_exit_steps(process: SparseMDP, offset: int, is_terminal: np.ndarray) -> float:
    """Bound the expected exit time from the states of `process`, under any policy.

    If no policy stays for m steps with probability above q, the bound is m / (1 - q). State i of
    `process` has the column index `offset + i` in its transition matrix.
    """
    rows = process.rows.select_rows(np.arange(process.rows.n_rows))
    starts, targets = rows.indptr[:-1].astype(np.intp), rows.indices.astype(np.intp)
    row_sums = np.add.reduceat(rows.probability, starts)  # in continuous time, rows hold rates
    survival, bound = np.append(np.zeros(offset), ~is_terminal), math.inf
    for step_count in range(1, _MAX_EXIT_STEPS + 1):
        means = np.add.reduceat(rows.probability * survival[targets], starts) / row_sums
        pair_means = means[process.pairs.get_row_indices(np.arange(process.n_pairs))]
        survival[offset:] = process.reduce_to_states(np.maximum, pair_means)
        if (max_survival := float(survival.max())) < 0.999:
            bound = step_count / (1 - max_survival)
        if max_survival <= 0.5:
            break
    return bound
