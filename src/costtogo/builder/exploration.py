"""Breadth-first exploration of a Problem's reachable states, by stage if it has a horizon.

Storm builds explicit models in the same way: see src/storm/builder/ExplicitModelBuilder.cpp in
https://github.com/moves-rwth/storm.
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from costtogo.builder.matrix_builder import BlockConsumer, SparseMatrixBuilder, StateBlock
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.limits import LargeModelError, Limits, diagnose_growth, make_size_error
from costtogo.model.kinds.logit import make_logit_kind
from costtogo.model.labels import Labels, describe_state_action, index_actions
from costtogo.model.mdp import MDP, InitialDistribution
from costtogo.model.validation import to_sentence
from costtogo.runtime import progress
from costtogo.runtime.randomness import monitor_draws

if TYPE_CHECKING:
    from costtogo.frontend.jit.codegen import Program

# Exploration beyond the horizon stops at these sizes, or at this multiple of the current size.
_EXTRA_STATES, _EXTRA_OUTCOMES, _EXTRA_FACTOR = 5000, 100_000, 4

_PROGRESS_SECONDS = 0.05
_REPEATED_STATE_COUNT = 6  # states that are expanded twice, to detect nondeterminism


class ExploredModel(NamedTuple):
    """The MDP of the reachable states, including post-decision states."""

    model: MDP
    # Set if the model's labels are encoded. It is compiled for the problem, whose guards hold.
    program: "Program | None" = None


class Explorer(Protocol):
    """Indexes states in order of discovery, and expands them in the same order."""

    is_compiled: bool
    expanded_count: int

    @property
    def discovered_count(self) -> int: ...
    def add_states(self, states: Sequence[Any], k: int) -> np.ndarray:
        """Return the indices of `states` at stage `k`, and index those that are new."""

    def expand_batch(
        self, end: int, k: int, is_last: bool, consume: BlockConsumer | None = None
    ) -> list[StateBlock]:
        """Expand a batch of states with indices below `end`. `is_last` marks the horizon.

        Returns the blocks that were not passed to `consume`. They are valid until the next call.
        """

    def roll_back(self, expanded_count: int, discovered_count: int) -> None:
        """Restore earlier counts of expanded and discovered states."""

    def get_states(self) -> Labels:
        """Return the labels of the discovered states."""

    def get_actions(self) -> list[Any]:
        """Return the labels of the discovered actions."""


class Exploration:
    """One exploration of a Problem. `callback` runs after each batch, and may raise to stop it."""

    def __init__(
        self,
        interpreter: Interpreter,
        explorer: Explorer,
        limits: Limits,
        callback: Callable[["Exploration"], None] | None = None,
    ) -> None:
        self.interpreter, self.explorer = interpreter, explorer
        self._limits, self._callback = limits, callback
        self._signature = interpreter.signature
        self.matrix_builder = SparseMatrixBuilder()
        self._next_update_time = 0.0

    def build_model(self) -> MDP:
        """Explore the reachable states and return their MDP."""
        interpreter, explorer, signature = self.interpreter, self.explorer, self._signature
        with progress.report_progress(f"Building {signature.name}") as self._task:
            self._check_limits(len(interpreter.declared_states), interpreter.declared_states)
            explorer.add_states(interpreter.declared_states, 0)
            start = None
            if (distribution := interpreter.start) is not None:
                start = InitialDistribution(
                    explorer.add_states(list(distribution), 0),
                    np.array(list(distribution.values())),
                )
            stages, horizon = None, signature.objective.horizon
            if horizon is None:
                self._expand_states(sys.maxsize)
            else:
                stages = (
                    self._explore_by_stage if signature.is_staged else self._explore_to_horizon
                )(horizon)
            # The rows of post-decision states are replaced by their composition.
            process, action_of_pair, terminal_reward = self.matrix_builder.finalize_arrays(
                deduplicates=not signature.noise_parts
            )
        actions, action_of_pair = index_actions(explorer.get_actions(), action_of_pair)
        return MDP(
            states=explorer.get_states(),
            actions=actions,
            sense=signature.sense,
            objective=signature.objective,
            process=process,
            action_of_pair=action_of_pair,
            start=start,
            terminal_reward=terminal_reward
            if signature.terminal_payoff
            else terminal_reward[:0].copy(),
            stages=stages,
            name=signature.name,
            variable_names=signature.variable_names,
            kind=make_logit_kind(signature.shock_scale),
        )

    def _explore_by_stage(self, horizon: int) -> tuple[range, ...]:
        """Explore a stage-dependent problem, in which each stage has separate states."""
        stages = []
        for k in range(horizon + 1):
            if k:
                self.explorer.add_states(self.interpreter.declared_states, k)
            stages.append(range(self.explorer.expanded_count, self.explorer.discovered_count))
            self._expand_stage(k, is_last=k == horizon)
        return tuple(stages)

    def _explore_to_horizon(self, horizon: int) -> tuple[range, ...] | None:
        """Return the states reachable by each stage, or None if every stage covers all states."""
        explorer = self.explorer
        stages = [range(explorer.discovered_count)]
        while len(stages) <= horizon and explorer.expanded_count < explorer.discovered_count:
            self._expand_stage()
            stages.append(range(explorer.discovered_count))
        if self._try_exhausting_states():
            return None
        self._expand_states(explorer.discovered_count, horizon, is_last=True)
        return tuple(stages)

    def _try_exhausting_states(self) -> bool:
        """Explore beyond the horizon. Return True if all reachable states were expanded.

        Otherwise roll back. The problem's methods may fail beyond the horizon.
        """
        explorer, matrix_builder = self.explorer, self.matrix_builder
        expanded_count = explorer.expanded_count
        discovered_count = explorer.discovered_count
        checkpoint = matrix_builder.get_checkpoint()
        max_states = max(_EXTRA_STATES, _EXTRA_FACTOR * discovered_count)
        max_outcomes = max(_EXTRA_OUTCOMES, _EXTRA_FACTOR * matrix_builder.n_outcomes)
        try:
            while (
                explorer.discovered_count <= max_states
                and matrix_builder.n_outcomes <= max_outcomes
            ):
                if explorer.expanded_count == explorer.discovered_count:
                    return True
                self._expand_batch(max_states, 0, False)
        except ModelError:
            pass
        explorer.roll_back(expanded_count, discovered_count)
        matrix_builder.restore_checkpoint(checkpoint)
        return False

    def _expand_stage(self, k: int = 0, is_last: bool = False) -> None:
        """Expand the discovered states, then the post-decision states before the next stage."""
        for _ in range(1 + self._signature.noise_parts):
            self._expand_states(self.explorer.discovered_count, k, is_last)

    def _expand_states(self, end: int, k: int = 0, is_last: bool = False) -> None:
        while self.explorer.expanded_count < min(end, self.explorer.discovered_count):
            self._expand_batch(end, k, is_last)
            if self._callback:
                self._callback(self)

    def _expand_batch(self, end: int, k: int, is_last: bool) -> None:
        for block in self.explorer.expand_batch(end, k, is_last, self._reserve_block):
            self._reserve_block(block)()
        if (now := time.monotonic()) >= self._next_update_time:
            self._next_update_time = now + _PROGRESS_SECONDS
            self._update_progress()

    def _reserve_block(self, block: StateBlock) -> Callable[[], None]:
        """Check the next `block` and the limits, and return a job that stores the block."""
        explorer, state = self.explorer, self.matrix_builder.n_states
        if (pair := block.merged.invalid_pair) is not None:
            state += int(np.searchsorted(np.cumsum(block.pair_counts), pair, "right"))
            location = describe_state_action(
                explorer.get_states()[state], block.get_action_label(pair, explorer.get_actions())
            )
            raise ModelError(to_sentence(f"At {location}: {block.error_message}"))
        write_block = self.matrix_builder.reserve_block(block)
        self._check_limits(explorer.discovered_count, None)
        return write_block

    def _update_progress(self) -> None:
        """Report the latest state, which reveals an unbounded component before a limit does."""
        explorer = self.explorer
        latest = (
            f", now at {describe_state_action(explorer.get_states()[-1]):.50}"
            if explorer.is_compiled
            else ""
        )
        self._task.update(
            explorer.expanded_count,
            explorer.discovered_count,
            f"{explorer.discovered_count:,} states{latest}",
        )

    def _check_limits(self, state_count: int, states: Any) -> None:
        transition_count = self.matrix_builder.n_transitions
        if limit := self._limits.find_exceeded_limit(
            state_count, transition_count, self.explorer.is_compiled
        ):
            raise make_size_error(self._signature.name, limit, states or self.explorer.get_states())
        explorer = self.explorer
        is_large = self._limits.is_large(explorer.expanded_count, state_count, transition_count)
        if is_large and explorer.is_compiled:
            if not diagnose_growth(explorer.get_states())[1]:
                raise LargeModelError(f"{self._signature.name} is too large to store.")
            self._limits = self._limits._replace(early_stop_factor=0)


def explore_interpreted(
    interpreter: Interpreter,
    explorer: Explorer,
    limits: Limits,
    callback: Callable[[Exploration], None] | None = None,
) -> ExploredModel:
    """Explore with an interpreted `explorer`. Raises ModelError if a method is nondeterministic."""
    with monitor_draws():
        model = Exploration(interpreter, explorer, limits, callback).build_model()
    for state in filter(model.is_nonterminal, model.sample_states(_REPEATED_STATE_COUNT)):
        interpreter.check_repeatable(*model.get_state_and_stage(state))
    return ExploredModel(model)
