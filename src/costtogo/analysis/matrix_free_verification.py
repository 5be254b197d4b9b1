"""`verify` for a matrix-free solution: the inequalities of its bounds, block by block.

Each inequality may fail by the rounding error of its own terms.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from costtogo.analysis import streamed_backups
from costtogo.analysis.rounding import ROUNDING_FACTOR, UNDERFLOW_ERROR, UNDERFLOW_THRESHOLD
from costtogo.analysis.streamed_backups import BlockTransitions, ExplorerLoader
from costtogo.builder.api import make_signature
from costtogo.builder.compiled_explorer import CompiledExplorer
from costtogo.builder.implicit import sampling
from costtogo.builder.implicit.labels import ImplicitLabels
from costtogo.errors import VerificationError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.label_inference import LabelSample, make_example_label
from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.frontend.jit.pipeline import Sink, compile_problem
from costtogo.frontend.jit.state_encoding import StateEncoding
from costtogo.model.distributions import truncate_tails
from costtogo.model.labels import PostDecisionState, StagedState, describe_state_action
from costtogo.model.problem import Problem
from costtogo.runtime import progress
from costtogo.runtime.jit_budget import BUILD_STATES
from costtogo.solvers.matrix_free.results import MatrixFreeSolution


def verify_matrix_free(solution: MatrixFreeSolution, problem: Problem) -> None:
    """Raise `VerificationError` unless the bounds and policy of `solution` hold for `problem`."""
    signature = make_signature(problem, *solution.task.overrides.values())
    if signature.objective.criterion == "total" != solution.criterion:  # it states no objective
        horizon = math.inf if solution.horizon is None else solution.horizon
        signature = make_signature(problem, horizon, solution.discount, solution.criterion)
    with truncate_tails(solution.model.tail):
        sink = _VerificationSink(solution, Interpreter(signature, solution.model.tail))
        if BUILD_STATES.is_exhausted(solution.model.n_pairs):
            compile_problem(signature, sink)
        else:
            sink.run_interpreter()


def _reject_model(difference: str) -> NoReturn:
    raise VerificationError(f"The solution is of another model: {difference}.")


def _adopt_classes(encoding: StateEncoding, example: StateEncoding) -> StateEncoding:
    """Return `encoding` with the tuple classes of `example`, which a saved solution lacks."""
    if len(encoding.parts) != len(example.parts):
        _reject_model("the states have another shape")
    parts = tuple(map(_adopt_classes, encoding.parts, example.parts))
    return StateEncoding(example.value_type, parts) if parts else encoding


class _VerificationSink(Sink[None]):
    """Checks every state of `solution` against the problem of `interpreter`."""

    def __init__(self, solution: MatrixFreeSolution, interpreter: Interpreter) -> None:
        self._solution, self.interpreter = solution, interpreter
        model, signature = solution.model, interpreter.signature
        own_kind = signature.sense, signature.is_continuous, signature.shock_scale
        if own_kind != (model.sense, model.kind.is_continuous, 0):
            _reject_model("the sense or the kind of model differs")
        self._sample = sampling.sample_labels(interpreter)
        states = [x for x in self._sample.states if type(x) is not PostDecisionState]
        try:
            example = StateEncoding.from_values(states, "states")
        except UncompilableError:
            _reject_model("the states have another shape")
        encoding = _adopt_classes(model.states.encoding, example)
        self._states = ImplicitLabels(model.states.layers, encoding)
        start = dict(interpreter.start or {})
        indices = self._states.find_in_stage([*start]).tolist()
        if dict(zip(indices, start.values())) != dict(zip(*model.start or ((), ()))):
            _reject_model("the start differs")
        if np.any(self._states.find_in_stage(interpreter.declared_states) < 0):
            _reject_model("it lacks a state that states() lists")

    def sample_labels(self) -> LabelSample:
        return self._sample.merge_sample(LabelSample([make_example_label(self._states.encoding)]))

    def bind_program(self, program: Program) -> tuple:
        self._explorer = CompiledExplorer(self.interpreter, program)
        return self._explorer.make_example_arguments()

    def run_program(self) -> None:
        load = functools.partial(streamed_backups.load_compiled, self.interpreter, self._explorer)
        self._check_stages(load)

    def run_interpreter(self) -> None:
        self._check_stages(functools.partial(streamed_backups.load_interpreted, self.interpreter))

    def _check_stages(self, load_explorer: ExplorerLoader) -> None:
        solution, horizon = self._solution, self._solution.horizon
        # The stages of a group have the same states and transitions.
        groups: list[Sequence[int]] = [[k] for k in range((horizon or 0) + 1)]
        if horizon and not (solution.model.stages or self.interpreter.signature.is_staged):
            groups = [range(horizon), [horizon]]
        checker = _BlockChecker(solution, self._states)
        total = sum(len(solution.covered(stages[0])) for stages in groups)
        with progress.report_progress("Verifying", total) as task, np.errstate(invalid="ignore"):
            for stages in groups:
                for block in streamed_backups.iterate_blocks(
                    self.interpreter, load_explorer, self._states, stages[0]
                ):
                    checker.check_block(block, stages)
                    task.update(task.done + block.indices.size)
        checker.check_width()


class _BlockChecker:
    """The checks of one solution. Rewards are maximized."""

    def __init__(self, solution: MatrixFreeSolution, states: ImplicitLabels) -> None:
        self._solution, self._states, model = solution, states, solution.model
        actions = map(model.get_entry_action, range(1, model.action_indices.size))
        self._entries = {action: entry for entry, action in enumerate(actions, 1)}
        self._max_width = self._max_value = self._max_reward = 0.0

    def _require_all(self, condition: np.ndarray, message: str) -> None:
        if not condition.all():
            index = self._solution.covered(self._k).start + self._block.indices[condition.argmin()]
            label = self._states[int(index)]
            if self._solution.horizon is not None and not isinstance(label, StagedState):
                label = StagedState(label, self._k)
            raise VerificationError(f"At {describe_state_action(label)}, {message}.")

    def _require_pairs(self, condition: np.ndarray, message: str) -> None:
        """Require `condition` of every pair of the nonterminal states."""
        block = self._block
        holds = np.logical_and.reduceat(condition, block.first_pairs)
        self._require_all(holds | block.is_terminal, message)

    def check_block(self, block: BlockTransitions, stages: Sequence[int]) -> None:
        """Check the states of `block` at each of `stages`."""
        solution, self._block, self._k = self._solution, block, stages[0]
        self._max_reward = max(self._max_reward, block.gross_rewards.max())
        if not block.is_terminal.all():
            next_stage = stages[0] + (solution.horizon is not None)
            self._next_indices = block.find_next_states(self._states, next_stage)
            if (is_missing := self._next_indices < 0).any():
                is_inside = block.compute_expectation(is_missing) == 0
                self._require_pairs(is_inside, "an action leads outside the solution's states")
        if solution.criterion == "total":
            self._require_pairs(block.rewards < 0, "a step costs nothing, so no bound is proven")
        if solution.criterion == "average":
            self._require_all(~block.is_terminal, "the process ends, so it has no common gain")
            gains = solution.solved.tables[0].values
            self._require_all(gains[block.indices] == gains[0], "the gain differs from the others")
        for self._k in stages:
            self._check_stage()

    def _check_stage(self) -> None:
        block, table = self._block, self._solution.solved.tables[self._k]
        values, lower, upper, entries = (
            array[block.indices] for array in (table.values, table.lower, table.upper, table.policy)
        )
        self._require_all((lower <= values) & (values <= upper), "the value is outside its bounds")
        self._require_all(
            np.isfinite(values) | ((values < 0) & (self._solution.horizon is not None)),
            "the value is wrongly infinite",
        )
        is_finite = np.isfinite(values)
        self._max_value = np.abs(values).max(where=is_finite, initial=self._max_value)
        self._max_width = (upper - lower).max(where=is_finite, initial=self._max_width)
        self._require_all(
            block.is_terminal == (entries == TERMINAL),
            "the solution and the model disagree on whether the state is terminal",
        )
        # Compiled and interpreted code may round a terminal reward differently.
        is_equal = np.isclose(values, block.terminal_rewards, ROUNDING_FACTOR * block.roundoff, 0)
        self._require_all(is_equal | ~block.is_terminal, "the value is not the terminal reward")
        if block.is_terminal.all():
            return
        action_entries = np.array([*(self._entries.get(u, -1) for u in block.actions), TERMINAL])
        is_taken = action_entries[block.pair_actions] == np.repeat(entries, block.pair_counts)
        self._require_all(
            np.logical_or.reduceat(is_taken, block.first_pairs), "the policy's action is infeasible"
        )
        q, target, error = self._compute_backup("upper")
        self._require_pairs(q - error <= target, "an action does better than the proven bound")
        q, target, error = self._compute_backup("lower")
        self._require_pairs(
            (q + error >= target) | ~is_taken, "the policy falls short of the proven bound"
        )

    def _compute_backup(self, side: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each pair's r + discount * P v, what that is compared with, and their error.

        v is the bound `side`. Under "average" it is the relative values, and the bound is the gain.
        In continuous time, P holds rates, and the sides are rates of change.
        """
        solution, block, tables = self._solution, self._block, self._solution.solved.tables
        bound: Any = getattr(tables[self._k], side)
        if (h := solution.solved.relative_values) is None:
            next_bound = getattr(tables[self._k + (solution.horizon is not None)], side)
            v, next_v, gain = bound[block.indices], next_bound[self._next_indices], 0.0
        else:
            v, next_v, gain = h[block.indices], h[self._next_indices], bound[0]
        target, discount = np.repeat(v, block.pair_counts), solution.discount
        if solution.model.kind.is_continuous:
            total_rates = block.compute_expectation(np.ones(next_v.size))
            target, discount = (total_rates + solution.objective.rate) * target, 1.0
        q, size = block.rewards, block.gross_rewards + np.abs(target) + abs(gain)
        if discount:
            q = q + discount * block.compute_expectation(next_v)
            size += discount * block.compute_expectation(np.abs(next_v))
        error = ROUNDING_FACTOR * block.roundoff * size + UNDERFLOW_ERROR
        return q, target + gain, np.where(np.isfinite(error), error, 0.0)

    def check_width(self) -> None:
        """Check that the bounds of all blocks meet the tolerance, relative to the largest value."""
        solution, scale = self._solution, self._max_value + UNDERFLOW_THRESHOLD
        if solution.criterion in ("finite", "average"):
            scale = max(scale, self._max_reward)
        if not self._max_width <= 2 * solution.tolerance * scale:
            raise VerificationError(
                f"The bounds are wider than the tolerance: up to {self._max_width:.3g}, with "
                f"tolerance={solution.tolerance:g} and values up to {self._max_value:.3g}."
            )
