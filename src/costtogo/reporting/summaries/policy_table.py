"""The compact table of a policy or a value function."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from costtogo.model.labels import StagedState
from costtogo.reporting.summaries.state_groups import get_sort_order, group_states
from costtogo.reporting.summary import Table, TableColumn
from costtogo.runtime.formatting import format_label, format_number
from costtogo.solvers.results.description import get_bias_name
from costtogo.solvers.results.solution import Solution
from costtogo.solvers.results.values import Values

NO_ACTION_TEXT = "(ends)"


def make_policy_table(result: Values, shows_bias: bool, row_limit: int | None) -> Table:
    """Return the first `row_limit` rows (all if None) of the table of `result`.

    A solution has a row for each group of states with one action, and other results have a row for
    each state. The last column holds the bias if `shows_bias`, and else the value.
    """
    quantity = get_bias_name(result) if shows_bias else "value"
    if isinstance(result, Solution) and result.horizon != 0:
        action = "most probable action" if result.model.kind.has_stochastic_optimum else "action"
        columns = [TableColumn("state"), TableColumn(action, format_label)]
        if result.horizon is not None:
            columns.insert(0, TableColumn("stage", _format_stages))
            quantity = "value at the first of these stages"
        columns.append(TableColumn(quantity, _format_value_range))
        rows = _iterate_policy_rows(result, shows_bias)
    else:
        columns = [TableColumn("state", format_label), TableColumn(quantity, format_number)]
        rows = _iterate_value_rows(result, shows_bias)
    visible_rows = list(itertools.islice(rows, row_limit))
    return Table(columns, visible_rows, is_truncated=next(rows, None) is not None)


def _format_stages(stages: range) -> str:
    return f"{stages[0]}..{stages[-1]}" if len(stages) > 1 else "".join(map(str, stages))


def _format_value_range(limits: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(map(format_number, limits)))


def _iterate_value_rows(result: Values, shows_bias: bool) -> Iterator[Sequence[Any]]:
    values = result.bias if shows_bias else result.values_at(0)
    for index in get_sort_order(result.model.states, result.covered())[0]:
        yield result.states[index], values[index]


def _iterate_policy_rows(solution: Solution, shows_bias: bool) -> Iterator[Sequence[Any]]:
    model = solution.model
    for stages in _group_equal_stages(solution):
        k = stages[0]
        policy = solution.policy_at(k)
        values = solution.bias if shows_bias else solution.values_at(k)
        for index, group in enumerate(group_states(model.states, solution.covered(k), policy)):
            action, group_values = policy[group.members[0]], values[group.members]
            row = (
                group.states,
                NO_ACTION_TEXT if action < 0 else model.actions[action],
                (group_values.min(), group_values.max()),
            )
            # Only the first row of a range of stages names the range.
            yield row if solution.horizon is None else (range(0) if index else stages, *row)


def _group_equal_stages(solution: Solution) -> Iterator[range]:
    """Yield the maximal ranges of stages that have the same states and policy."""
    labels, first_stage = solution.model.states, 0

    def get_stage_states(k: int) -> Any:
        state_range = solution.covered(k)
        if not isinstance(labels[0], StagedState):
            return state_range
        return [label.x for label in labels[state_range.start : state_range.stop]]

    for k in range(1, (solution.horizon or 1) + 1):
        is_last = k >= (solution.horizon or 1)
        if is_last or not (
            np.array_equal(solution.policy_at(k), solution.policy_at(first_stage))
            and get_stage_states(k) == get_stage_states(first_stage)
        ):
            yield range(first_stage, k)
            first_stage = k
