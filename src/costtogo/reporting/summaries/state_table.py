"""The table of an HTML report, with a row for each state and stage."""

__lazy_modules__ = ["costtogo.solvers.matrix_free.excerpts"]

import math
from typing import Any

import numpy as np

from costtogo.model.labels import Labels
from costtogo.reporting.summaries.policy_table import NO_ACTION_TEXT
from costtogo.reporting.summaries.state_groups import get_sort_order
from costtogo.reporting.summary import Table, TableColumn
from costtogo.runtime.formatting import format_interval, format_label, format_number
from costtogo.solvers.matrix_free.excerpts import make_excerpt
from costtogo.solvers.results.solution import Evaluation
from costtogo.solvers.results.values import Values
from costtogo.visualization.columns import split_components
from costtogo.visualization.solution_plots import get_selected_pairs, make_value_column

_MAX_SAMPLED_STAGES = 20


def has_action_column(result: Values) -> bool:
    """Return True if `result` has a policy that chooses between actions."""
    return isinstance(result, Evaluation) and result.horizon != 0 and result.model.has_choices


def make_state_table(result: Values, row_limit: int) -> Table:
    """Return the states of `result` with their actions, values and bounds.

    Beyond `row_limit` rows, the table holds a sample of the stages and states.
    """
    horizon, has_actions = result.horizon or 1, has_action_column(result)
    is_sampled = horizon * result.model.n_states > row_limit
    stages = range(0, horizon, math.ceil(horizon / _MAX_SAMPLED_STAGES) if is_sampled else 1)
    if result.model.is_matrix_free:
        count = row_limit // len(stages)
        offsets = {k: _sample_offsets(len(result.covered(k)), count) for k in stages}
        result = make_excerpt(result.matrix_free_result, offsets)
    model = result.model
    row_stages: list[int] = []
    actions: list[Any] = []
    values: list[float] = []
    bounds: list[tuple[float, float]] = []
    state_indices = []
    for k in stages:
        state_range = result.covered(k)
        indices = _sample_states(model.states, state_range, row_limit // len(stages))
        value_column = make_value_column(result, k)
        _, lower, upper = result.arrays(k)
        row_stages += [k] * indices.size
        state_indices.append(indices + state_range.start)
        if has_actions:
            actions += map(model.get_action_label, get_selected_pairs(result, k)[indices])
        values += value_column.values[indices].tolist()
        bounds += zip(lower[indices].tolist(), upper[indices].tolist())

    state_name, action_name = model.variable_names
    components = split_components(model.states, np.concatenate(state_indices), state_name)[1]
    columns: list[tuple[TableColumn, Any]] = []
    if result.horizon:
        columns.append((TableColumn("stage"), row_stages))
    columns += [(TableColumn(c.name, c.format_value), c.values) for c in components]
    if has_actions:
        columns.append((TableColumn(action_name, _format_action), actions))
    bounds_name = "gain, proven within" if result.criterion == "average" else "proven within"
    columns.append((TableColumn(value_column.name, format_number), values))
    columns.append((TableColumn(bounds_name, lambda limits: format_interval(*limits)), bounds))
    return Table([column for column, _ in columns], list(zip(*(cells for _, cells in columns))))


def _sample_states(states: Labels, state_range: range, count: int) -> np.ndarray:
    """Return at most `count` offsets into `state_range`, sorted by label."""
    indices = _sample_offsets(len(state_range), count)
    labels = Labels(states.get_labels(indices + state_range.start))
    return indices[get_sort_order(labels, range(indices.size))[0]]


def _sample_offsets(size: int, count: int) -> np.ndarray:
    """Return `range(size)` or, if it exceeds `count`, its start and evenly spaced later offsets."""
    if size <= count:
        return np.arange(size)
    spaced = np.linspace(count // 2, size - 1, count - count // 2).astype(int)
    return np.union1d(np.arange(count // 2), spaced)


def _format_action(action: Any) -> str:
    return NO_ACTION_TEXT if action is None else format_label(action)
