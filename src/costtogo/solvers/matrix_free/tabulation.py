"""Tabulate a user's policy for a matrix-free evaluation: compiled if possible, else in Python."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.errors import ModelError
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.label_inference import make_example_label
from costtogo.frontend.jit.matrix_free.device import DeviceArray
from costtogo.frontend.jit.matrix_free.programs import SelectionProgram
from costtogo.frontend.jit.matrix_free.selection_sink import SelectionData
from costtogo.model.distributions import as_distribution, is_distribution, truncate_tails
from costtogo.model.labels import StagedState, describe_state_action, to_builtin
from costtogo.runtime import progress
from costtogo.runtime.error_context import format_user_error
from costtogo.solvers.matrix_free import UnsupportedError
from costtogo.solvers.matrix_free.certificates import iterate_batches
from costtogo.solvers.matrix_free.operator import MatrixFreeOperator
from costtogo.solvers.policy_adapter import to_policy_function

_MAX_INTERPRETED_STATES = 20_000  # Python tabulates this many faster than a policy compiles
_LISTED_ACTIONS = 12


@runtime_checkable
class TabulatedPolicy(Protocol):
    """A policy that looks up many states at once. A matrix-free `Solution` implements it."""

    model: ImplicitMDP

    def find_action_indices(self, rows: np.ndarray, k: int) -> np.ndarray:
        """Return the index in `model.actions` of the action in each encoded state, or -1."""


class PolicyTabulator:
    """Returns the table of `policy` in `model`, for the stage of the operator that it is given."""

    def __init__(self, model: ImplicitMDP, policy: Any) -> None:
        self._model, self._policy = model, policy
        is_sequence = isinstance(policy, np.ndarray | list | tuple) and model.stages is None
        self._function, self._is_staged = to_policy_function(
            policy, model if is_sequence else None, model.horizon
        )
        if self._is_staged and model.horizon is None:
            raise ModelError("policy depends on the stage k, so it needs a horizon.")
        actions = map(model.get_entry_action, range(1, model.action_indices.size))
        self._entries = {action: entry for entry, action in enumerate(actions, 1)}
        self._programs: dict[bool, tuple[SelectionProgram, tuple]] = {}
        self._may_compile = inspect.isfunction(policy) or inspect.ismethod(policy)
        self._may_compile &= model.n_states > _MAX_INTERPRETED_STATES
        self._table: DeviceArray = None

    def __call__(self, bellman: MatrixFreeOperator) -> DeviceArray:
        if self._table is None or self._is_staged or bellman.space.has_stages:
            with truncate_tails(bellman.space.tail):
                self._table = self._tabulate_stage(bellman)
        return self._table

    def _tabulate_stage(self, bellman: MatrixFreeOperator) -> DeviceArray:
        layer, device = bellman.space.get_layer(bellman.stage), bellman.launcher.device
        if self._may_compile:
            table = device.allocate_zeros(len(layer), bellman.policy_type)
            with contextlib.suppress(UncompilableError):
                if (x := self._run_kernel(bellman, table, is_compiled=True)) is None:
                    return table
                self._check_state(bellman, *x)
            self._may_compile = False
        table = np.zeros(len(layer), bellman.policy_type)
        is_quiet = bellman.launcher.group.rank > 0
        with progress.report_progress("Reading the policy", table.size, quiet=is_quiet) as task:
            for batch in iterate_batches(table.size):
                rows = layer.get_rows(np.arange(*batch.indices(table.size)))
                table[batch] = self._find_entries(rows, bellman.stage)
                task.update(batch.stop)
        table = device.upload_arrays(table)
        if (x := self._run_kernel(bellman, table, is_compiled=False)) is not None:
            self._check_state(bellman, *x)
            raise ModelError(f"{self._describe_location(*x, bellman.stage)}: it is not repeatable.")
        return table

    def _find_entries(self, rows: np.ndarray, k: int) -> Any:
        """Return each state's entry, or 0 where the policy fails, as it may in a terminal state."""
        policy, states = self._policy, self._model.states
        # A loaded solution has its own named tuple classes.
        if isinstance(policy, TabulatedPolicy) and (
            make_example_label(policy.model.states.encoding) == make_example_label(states.encoding)
            and policy.model.states.encoding.list_component_types()
            == states.encoding.list_component_types()
        ):
            entries = [*(self._entries.get(u, 0) for u in policy.model.actions), 0]
            return np.take(entries, policy.find_action_indices(rows, k * self._is_staged))
        return [self._find_entry(x, k) for x in states.encoding.decode(rows)]

    def _find_entry(self, x: Any, k: int) -> int:
        try:
            return self._entries[_get_action(self._function, x, k)]
        except Exception:
            return 0

    def _run_kernel(
        self, bellman: MatrixFreeOperator, table: DeviceArray, is_compiled: bool
    ) -> tuple[Any] | None:
        """Fill or check `table`. Return a state in which that fails, or None."""
        space, launcher, k = bellman.space, bellman.launcher, bellman.stage
        layer, stage = space.get_layer(k), k * space.has_stages
        if is_compiled not in self._programs:
            self._programs[is_compiled] = self._compile_program(bellman, is_compiled)
        program, fields = self._programs[is_compiled]
        tables = program.make_tables(bellman.interpreter, k * space.signature.is_staged)
        data = SelectionData(bellman.get_view(stage, 0), *bellman.actions, table)
        arguments = fields, launcher.device.upload_arrays(tables), data, -1, k, False
        partition = launcher.partition_words(layer.offsets, space.estimate_outcomes(k, 0, False))
        if (key := launcher.run_kernel(program, arguments, partition).failed_key) >= 0:
            return (space.codec.decode_nodes(layer.keys.decode_keys(np.array([key])))[0],)
        launcher.share_results(table, layer.offsets[partition])
        return None

    def _compile_program(
        self, bellman: MatrixFreeOperator, is_compiled: bool
    ) -> tuple[SelectionProgram, tuple]:
        space, device = bellman.space, bellman.launcher.device
        policy, settings = (
            self._policy if is_compiled else None,
            (space.codec.encodings, space.is_exact),
        )
        try:
            program = SelectionProgram(policy, self._is_staged, device, space.signature, *settings)
        except (UncompilableError, ModelError):
            raise
        except Exception as error:  # unsupported code or data
            raise UncompilableError(repr(error)) from error
        fields = program.captured_values.read_fields(space.signature.problem, space.tail)
        views = space.get_layer(0).to_view(), space.actions.to_view()
        data = SelectionData(*views, np.empty(0, np.int64), np.empty(0, bellman.policy_type))
        program.compile_for(
            (fields, program.make_tables(bellman.interpreter, 0), data, -1, 0, False)
        )
        return program, device.upload_arrays(fields)

    def _check_state(self, bellman: MatrixFreeOperator, x: Any) -> None:
        """Raise the error of the policy in state `x`, if it has one in Python."""
        location = self._describe_location(x, bellman.stage)
        try:
            action = _get_action(self._function, x, bellman.stage)
        except UnsupportedError:
            raise
        except Exception as error:
            raise ModelError(format_user_error(error, location)) from error
        feasible = [u for u, _ in bellman.interpreter.expand_state(x, bellman.stage, False).choices]
        if not any(np.array_equal(action, u) for u in feasible):
            listed = ", ".join(map(repr, feasible[:_LISTED_ACTIONS]))
            suffix = " and others" * (len(feasible) > _LISTED_ACTIONS)
            raise ModelError(
                f"{location}: it takes action {to_builtin(action)!r}, but may only take "
                f"{listed}{suffix}."
            )

    def _describe_location(self, x: Any, k: int) -> str:
        label = StagedState(x, k) if self._is_staged else x
        return f"In the policy, at {describe_state_action(label)}"


def _get_action(function: Callable[[Any, int], Any], x: Any, k: int) -> Any:
    if not is_distribution(output := function(x, k)):
        return output
    action, *others = as_distribution(output, "its answer")
    if others:
        raise UnsupportedError("a randomized policy")
    return action
