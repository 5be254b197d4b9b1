"""Plot a solution, an evaluation or a distribution in a form that suits its state space."""

from __future__ import annotations

__lazy_modules__ = ["costtogo.visualization.matrix_free_slices"]

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from costtogo.errors import ModelError, suggest_name
from costtogo.model.mdp import MDP
from costtogo.model.properties import Reachability
from costtogo.runtime.formatting import format_label
from costtogo.solvers.results.description import format_title, should_show_bias
from costtogo.solvers.results.solution import Evaluation, Solution
from costtogo.solvers.results.state_distributions import Law
from costtogo.solvers.results.values import Values
from costtogo.visualization import convergence, state_space, transition_graph
from costtogo.visualization.columns import STAGE, Column, split_components
from costtogo.visualization.gridworld import detect_grid, get_terminal_mask
from costtogo.visualization.matrix_free_slices import select_plot_slice
from costtogo.visualization.style import (
    COLOURS,
    ensure_axes,
    escape_plot_text,
    hide_spines,
    set_title,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

QUANTITIES = ("policy", "value", "occupancy", "convergence", "gap")
PLOT_KINDS = ("graph", "arrows", "stages", "states")
_MAX_GRAPH_STATES, _MAX_BARS, _MAX_POINTS, _MAX_CURVE_POINTS = 6, 40, 4_000_000, 2000


def plot_values(
    result: Values,
    what: str | None = None,
    ax: Axes | None = None,
    *,
    kind: str | None = None,
    x: Any = None,
    y: Any = None,
    at: Mapping[Any, Any] | None = None,
    k: int | None = None,
    limits: tuple[float, float] | None = None,
) -> Any:
    """Plot the quantity `what` of `result` on `ax`, and return the axes.

    `kind` overrides the automatic choice of plot. `x` and `y` name the state components on the
    axes, `at` fixes others, `k` selects a stage, and `limits` is the colour range of a grid world.
    """
    model = result.model
    has_policy = isinstance(result, Evaluation) and result.horizon != 0
    if what is None:
        what = "policy" if isinstance(result, Solution) and has_policy else "value"
        what = what if model.has_choices else "value"
    for name, value, choices in (
        ("what", what, QUANTITIES),
        ("kind", kind or PLOT_KINDS[0], PLOT_KINDS),
    ):
        if not isinstance(value, str) or value not in choices:
            raise ModelError(
                f"{name} is invalid, got {value!r:.40}. {suggest_name(str(value), choices)}"
            )
    if what != "value" and not (has_policy and isinstance(result, Evaluation)):
        raise ModelError(
            f"what={what!r} requires a policy, but this result has only a value function."
        )
    if what == "occupancy" and isinstance(result, Evaluation):
        return plot_distribution(result.occupancy(), ax, x=x, y=y, at=at)
    if model.is_matrix_free and (what in ("convergence", "gap") or kind in ("graph", "arrows")):
        result = result.matrix_free_result.stored_result  # these need the transitions
    if what in ("convergence", "gap"):
        return convergence.plot_convergence(result, ax, what == "gap")
    is_slice = x is not None or y is not None or bool(at)
    kind = kind or _select_plot_kind(result, what, is_slice, k)
    result.covered(k or 0)  # validates k
    if k is not None and k == result.horizon and what == "policy":
        raise ModelError(f"No action is taken at the horizon. The last stage is k={k - 1}.")
    ax = ensure_axes(ax)
    set_title(ax, format_title(result) + (f", at stage {k}" if k is not None else ""))
    if kind == "graph":
        _draw_policy_graph(result, k or 0, ax)
    elif kind == "arrows":
        _draw_gridworld(result, what, k or 0, ax, limits)
    else:
        stages = _select_stages(result, kind, k)
        if model.is_matrix_free:
            result, at, is_complete = select_plot_slice(
                result.matrix_free_result, stages, x, y, at or {}
            )
            if not is_complete:
                ax.set_title(f"{ax.get_title()}\n(a sample of the states)", size="medium")
        columns, value_columns = make_plot_columns(result, what, stages)
        if kind == "stages" and x is None and STAGE not in (y, *(at or ())):
            x = len(columns) - 1
        elif len(stages) > 1 and len(columns) > 2 and STAGE not in (x, y, *(at or ())):
            at = {**(at or {}), len(columns) - 1: stages}
        is_curve = (
            len(columns) == 1 and columns[0].values.size <= _MAX_CURVE_POINTS and what == "policy"
        )
        if is_curve and model.kind.has_stochastic_optimum and isinstance(result, Solution):
            _draw_action_probabilities(result, columns[0], k or 0, ax)
        else:
            state_space.draw_state_function(columns, value_columns, ax, x, y, at or {})
    return ax


def plot_value_estimate(
    model: MDP, states: np.ndarray, values: np.ndarray, ax: Axes | None, x: Any, y: Any, at: Any
) -> Any:
    """Plot a learner's estimated `values` of the state indices `states`."""
    value_column = Column(
        "estimated " + ("cost to go" if model.sense == "min" else "value"), values
    )
    set_title(ax := ensure_axes(ax), f"{model.name}: the learner's own estimates")
    if x is y is None and not at and (grid := detect_grid(model)):
        all_values = np.where(model.terminal, 0.0, np.nan)
        all_values[states] = values
        grid.draw_values(value_column._replace(values=all_values[grid.states]), ax)
    else:
        columns = split_components(model.states, states, model.variable_names[0])[1]
        state_space.draw_state_function(columns, [value_column], ax, x, y, at or {})
    return ax


def _select_plot_kind(result: Values, what: str, is_slice: bool, k: int | None) -> str:
    model, example = result.model, result.model.get_state_and_stage(0)[0]
    has_matrix = not model.is_matrix_free
    if has_matrix and not is_slice and detect_grid(model):
        return "arrows"
    is_scalar_state = not isinstance(example, tuple) or len(example) == 1
    if (result.horizon or 0) > 1 and k is None and is_scalar_state:
        return "stages"
    max_states = (
        _MAX_GRAPH_STATES if isinstance(example, int | float | tuple) else 2 * _MAX_GRAPH_STATES
    )
    is_graphable = has_matrix and (what == "policy" or not model.has_choices)
    is_small = (
        model.n_states <= max_states and isinstance(result, Evaluation) and result.horizon != 0
    )
    return "graph" if is_small and is_graphable and not is_slice else "states"


def _select_stages(result: Values, kind: str, k: int | None) -> list[int]:
    if kind == "stages" and not result.horizon:
        raise ModelError(f"kind='stages' needs a horizon of at least 1, got {result.horizon}.")
    if k is not None or not result.horizon:
        return [k or 0]
    state_count = len(result.covered(result.horizon - 1)) or 1
    stage_count = (
        min(1000, max(2, _MAX_POINTS // state_count))
        if kind == "stages"
        else state_space.MAX_PANELS
    )
    return list(range(0, result.horizon, -(-result.horizon // stage_count)))


def get_selected_pairs(result: Any, k: int) -> np.ndarray:
    """Return the state-action pair that the policy selects in each state of stage `k`.

    For a randomized policy, it is the most probable pair.
    """
    state_range = result.covered(k)
    if isinstance(result, Solution):
        return result.solved.tables[0 if result.horizon is None else k].policy[: len(state_range)]
    rows = result.task.choices_at(k)
    entry_states = np.repeat(np.arange(rows.n_rows), np.diff(rows.indptr))
    order = np.lexsort((-rows.probability, entry_states))
    return rows.indices[order[rows.indptr[state_range.start : state_range.stop]]]


def make_value_column(result: Values, k: int) -> Column:
    """Return the values of `result` at stage `k`, or its bias if the gain is constant."""
    if should_show_bias(result):
        name = "relative value" if result.model.is_matrix_free else "bias (relative value)"
        return Column(name, result.bias)
    noun = "cost to go" if result.model.sense == "min" else "value"
    noun = "probability" if isinstance(result.model.applied_property, Reachability) else noun
    return Column("value" if result.about else noun, result.values_at(k))


def make_action_columns(model: MDP, action_indices: np.ndarray) -> list[Column]:
    """Convert `action_indices` to columns, with NaN in terminal states.

    There is one column, or one per component if the actions are tuples and outnumber the colours.
    """
    used_actions, inverse = np.unique(action_indices, return_inverse=True)
    terminal_entry = [np.nan] * int(used_actions[0] < 0)
    used_actions = used_actions[used_actions >= 0]
    columns = (
        split_components(model.actions, used_actions, model.variable_names[1])[1]
        if used_actions.size > len(COLOURS)
        else []
    )
    if not 0 < len(columns) <= state_space.MAX_PANELS:
        columns = [
            Column.from_items(model.variable_names[1], model.actions.get_labels(used_actions))
        ]
    return [
        column._replace(values=np.append(terminal_entry, column.values)[inverse])
        for column in columns
    ]


def make_plot_columns(
    result: Values, what: str, stages: list[int]
) -> tuple[list[Column], list[Column]]:
    """Return the coordinate columns of the states at `stages`, and the columns of `what`.

    The coordinates are the state components, followed by the stage if there are several. Terminal
    states are omitted unless all states are terminal.
    """
    model, state_ranges = result.model, [result.covered(k) for k in stages]
    states = np.concatenate(
        [np.arange(state_range.start, state_range.stop) for state_range in state_ranges]
    )
    if not states.size:
        raise ModelError(f"No state is reachable at the stages {stages}.")
    if what == "policy":
        pairs = np.concatenate([get_selected_pairs(result, k) for k in stages])
        value_columns = make_action_columns(model, model.action_of_pair[pairs].astype(np.int64))
    else:
        parts = [make_value_column(result, k) for k in stages]
        value_columns = [parts[0]._replace(values=np.concatenate([part.values for part in parts]))]
    is_included = ~model.terminal[states] | model.terminal[states].all()
    distinct_states, inverse = np.unique(states[is_included], return_inverse=True)
    columns = [
        column.take(inverse)
        for column in split_components(model.states, distinct_states, model.variable_names[0])[1]
    ]
    if len(stages) > 1:
        stage = np.repeat(
            np.array(stages, float), [len(state_range) for state_range in state_ranges]
        )
        columns.append(Column(STAGE, stage[is_included]))
    return columns, [column.take(is_included) for column in value_columns]


def _draw_gridworld(result: Values, what: str, k: int, ax: Axes, limits: Any) -> None:
    if (grid := detect_grid(model := result.model)) is None:
        raise ModelError(
            f"kind='arrows' requires a grid world, but the actions of {model.name} are not moves "
            "between cells."
        )

    def select_cell_values(values: np.ndarray, fill: float) -> np.ndarray:
        return np.append(values, np.full(model.n_states - values.size, fill))[grid.states]

    value_column = make_value_column(result, k)
    grid.draw_values(
        value_column._replace(values=select_cell_values(value_column.values, np.nan)), ax, limits
    )
    if what == "policy":
        actions = model.action_of_pair[get_selected_pairs(result, k)].astype(np.int64)
        actions[get_terminal_mask(model)[: actions.size]] = -1
        is_covered = grid.states < actions.size
        cells = grid._replace(x=grid.x.take(is_covered), y=grid.y.take(is_covered))
        cells.draw_arrows(actions[grid.states[is_covered]], ax)


def _draw_policy_graph(result: Values, k: int, ax: Axes) -> None:
    model, process = result.model, result.model.process
    if not isinstance(result, Evaluation) or model.n_states > transition_graph.MAX_NODES:
        raise ModelError(
            f"kind='graph' requires a policy on up to {transition_graph.MAX_NODES} states; the "
            f"model has {model.n_states:,}."
        )
    states, node_indices = model.get_unstaged_states()
    probabilities, value_labels = np.zeros((len(states),) * 2), [""] * len(states)
    actions: list[Any] = [None] * len(states)
    for state, pair, value in zip(
        result.covered(k), get_selected_pairs(result, k), make_value_column(result, k).values
    ):
        node, action = node_indices[state], model.get_action_label(pair)
        value_labels[node] = f"{value:.4g}"
        if model.is_nonterminal(state):
            actions[node] = format_label(action) if model.has_choices else ""
            targets, weights = process.rows.get_row(process.pairs.get_row_indices(pair))
            np.add.at(probabilities[node], node_indices[targets], weights)
    transition_graph.draw_graph(
        [*map(format_label, states)], value_labels, actions, probabilities, ax
    )
    parts = [*model.variable_names[: 1 + model.has_choices], make_value_column(result, k).name]
    legend = f"Circles: {', '.join(parts)}. Arrows: probabilities" + " per uniformized step" * bool(
        model.kind.is_continuous
    )
    ax.text(
        0.5,
        0,
        escape_plot_text(f"{legend}.", 120),
        ha="center",
        size="x-small",
        transform=ax.transAxes,
    )


def _draw_action_probabilities(solution: Solution, x: Column, k: int, ax: Axes) -> None:
    """Draw the logit choice probabilities at stage `k` as a stacked area plot over `x`."""
    model, order = solution.model, np.argsort(x.values)
    states = [
        model.get_state_and_stage(n)[0] for n in solution.covered(k) if model.is_nonterminal(n)
    ]
    distributions = [solution.probabilities(state, k) for state in states]
    actions = list(
        dict.fromkeys(action for distribution in distributions for action in distribution)
    )
    heights = [[distributions[index].get(action, 0.0) for index in order] for action in actions]
    bands = ax.stackplot(x.values[order], heights[::-1], colors=COLOURS, step="mid")
    ax.legend(
        bands[:12],
        [escape_plot_text(format_label(u)) for u in actions[::-1][:12]],
        loc="upper left",
    )
    state_space.label_axis(ax.xaxis, x)
    hide_spines(ax).set(ylabel="probability of each action", ylim=(0, 1), xmargin=0)


def plot_distribution(
    distribution: Law,
    ax: Axes | None = None,
    *,
    x: Any = None,
    y: Any = None,
    at: Mapping[Any, Any] | None = None,
) -> Any:
    """Plot `distribution`, marginalized over the components that are on no axis and not in `at`."""
    model = distribution.model
    value_column = Column("probability", distribution.probabilities)
    ax = ensure_axes(ax)
    set_title(ax, f"{model.name}: where the policy spends its time")
    if x is y is None and not at and (grid := detect_grid(model)):
        grid.draw_values(value_column.take(grid.states), ax)
        return ax
    is_optional = distribution.probabilities == 0
    kept_indices, columns = split_components(
        distribution.states, np.arange(len(distribution)), model.variable_names[0], is_optional
    )
    value_column = value_column.take(kept_indices)
    if len(columns) > 2:
        selected_names = [name for name in (x, y, *(at or ())) if name is not None]
        selected_indices = [state_space.find_column_index(columns, name) for name in selected_names]
        x, y = (
            n if n is None else columns[state_space.find_column_index(columns, n)].name
            for n in (x, y)
        )
        at = {
            columns[state_space.find_column_index(columns, n)].name: value
            for n, value in (at or {}).items()
        }
        other_indices = [index for index in range(len(columns)) if index not in selected_indices]
        other_indices.sort(key=lambda index: -np.unique(columns[index].values).size)
        columns = [
            columns[p] for p in sorted({*selected_indices, *other_indices[: [x, y].count(None)]})
        ]
        ranks = [np.unique(column.values, return_inverse=True)[1] for column in columns]
        keys = np.ravel_multi_index(ranks, [rank.max() + 1 for rank in ranks])
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        columns = [column.take(first) for column in columns]
        value_column = value_column._replace(values=np.bincount(group, value_column.values))
    if len(columns) == 1 and value_column.values.size <= _MAX_BARS and not at:
        ax.bar(
            columns[0].values,
            value_column.values,
            0.8 * _compute_min_spacing(columns[0]),
            color=COLOURS[0],
        )
        state_space.label_axis(ax.xaxis, columns[0])
        hide_spines(ax).set_ylabel(value_column.name)
    else:
        state_space.draw_state_function(columns, [value_column], ax, x, y, at or {})
    return ax


def _compute_min_spacing(column: Column) -> float:
    return float(np.diff(np.unique(column.values)).min(initial=np.ptp(column.values) or 1))
