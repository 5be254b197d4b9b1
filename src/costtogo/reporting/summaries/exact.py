"""Summaries of exact results: solutions, evaluations and state distributions."""

__lazy_modules__ = ["costtogo.reporting.summaries.matrix_free"]

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from costtogo.model.mdp import MDP
from costtogo.reporting.summaries.matrix_free import add_policy_table
from costtogo.reporting.summaries.policy_table import make_policy_table
from costtogo.reporting.summary import DEFAULT_ROW_COUNT, Field, Summary, Table, TableColumn
from costtogo.runtime.formatting import format_interval, format_label, format_number
from costtogo.solvers.diagnostics import Attempt
from costtogo.solvers.results.description import format_title, resolve_start_state, should_show_bias
from costtogo.solvers.results.solution import Evaluation, Solution
from costtogo.solvers.results.state_distributions import Law
from costtogo.solvers.results.values import START, Values

_MAX_LISTED_STATES = 8


def summarize_values(
    result: Values,
    x: Any = START,
    row_limit: int | None = DEFAULT_ROW_COUNT,
    allow_solve: bool = True,
) -> Summary:
    """Summarize `result` from state `x`, with `row_limit` table rows: all if None, no table if 0.

    The bias of an average-reward result costs a linear solve, so it requires `allow_solve`. A
    matrix-free result shows its relative values instead.
    """
    result = result.matrix_free_result or result
    model = result.model
    x, start_name = resolve_start_state(result, x)
    value = result.value(x)
    lower, upper = result.bounds(x)
    fields = [
        Field("Value", f"{format_number(value)} from {start_name}", {"value": value}),
        Field("Proven within", format_interval(lower, upper), {"lower": lower, "upper": upper}),
        Field(values={"criterion": result.criterion}),
        _make_size_field(model),
        Field(values=get_objective_values(result) | {"start": None if x is START else x}),
    ]
    if model.note:
        fields.append(Field("Note", model.note, {"note": model.note}))
    fields.append(Field("Tolerance", f"{result.tolerance:g}", is_verbose=True))
    if isinstance(result, Solution):
        action = None if x is START or result.horizon == 0 else result.action(x)
        fields.append(Field(values={"action": action}))
        fields.append(Field("Method", result.method, {"method": result.method}, is_verbose=True))
        if allow_solve and model.kind.has_stochastic_optimum and action is not None:
            fields.append(Field(values={"probabilities": list(result.probabilities(x).items())}))
    fields += make_diagnostics_fields(result.diagnostics)
    if row_limit == 0:
        return Summary(format_title(result), fields)
    if result.matrix_free_result:
        summary = Summary(format_title(result), fields)
        return add_policy_table(summary, result.matrix_free_result, row_limit)
    shows_bias = allow_solve and should_show_bias(result)
    return Summary(format_title(result), fields, make_policy_table(result, shows_bias, row_limit))


def _make_size_field(model: MDP) -> Field:
    if model.is_matrix_free:
        text = f"{model.n_pairs:,} state-action pairs; solved matrix-free"
        values = {"transitions": None, "pairs": model.n_pairs, "matrix_free": True}
    else:
        text, values = f"{model.n_transitions:,} transitions", {"transitions": model.n_transitions}
    return Field("Size", f"{model.n_states:,} states, {text}", {"states": model.n_states} | values)


def get_objective_values(result: Values) -> dict[str, Any]:
    """Return the objective of `result` by JSON key."""
    return {
        "criterion": result.criterion,
        "sense": result.model.sense,
        "horizon": result.horizon,
        "discount": result.discount,
    }


def make_diagnostics_fields(attempts: Iterable[Attempt]) -> list[Field]:
    """Return the JSON field "diagnostics" and a verbose field per record; none without `attempts`.

    Attempts with the same subproblem, strategy and outcome form one record, which has their total
    `run_count` and the detail of the first.
    """
    groups = collections.defaultdict(list)
    for attempt in attempts:
        groups[attempt.subproblem, attempt.strategy, attempt.succeeded].append(attempt)
    records, fields = [], []
    for group in groups.values():
        first, run_count = group[0], sum(attempt.run_count for attempt in group)
        records.append(first._replace(run_count=run_count)._asdict())
        text = f"{first.subproblem}: {first.strategy} "
        text += "succeeded" if first.succeeded else "failed"
        text += f" {run_count:,} times" if run_count > 1 else ""
        text += f" ({first.detail})" if first.detail else ""
        fields.append(Field("Strategy", text, is_verbose=True))
    return [Field(values={"diagnostics": records}), *fields] if records else []


def summarize_optimality_gap(evaluation: Evaluation, x: Any, row_limit: int | None) -> Summary:
    """Summarize `evaluation` as `summarize_values` does, and solve its model for the optimum."""
    x = resolve_start_state(evaluation, x)[0]
    optimum, loss = evaluation.optimum.value(x), evaluation.loss(x)
    summary = summarize_values(evaluation, x, row_limit)
    value_field, bounds_field, *other_fields = summary.fields
    gap_fields = [
        Field("Optimum", format_number(optimum), {"optimum": optimum}),
        Field("Loss", format_number(loss), {"loss": loss}),
    ]
    return dataclasses.replace(
        summary, fields=[value_field, bounds_field, *gap_fields, *other_fields]
    )


def summarize_distribution(distribution: Law) -> Summary:
    """Summarize `distribution` by its most probable states, in the order of their indices."""
    probabilities = distribution.probabilities
    support = np.flatnonzero(probabilities)
    ranking = np.argsort(-probabilities[support], kind="stable")
    indices = np.sort(support[ranking[:_MAX_LISTED_STATES]])
    rows = list(zip(distribution.states.get_labels(indices), probabilities[indices].tolist()))
    is_truncated = support.size > len(rows)
    entries = [f"{x!r}: {probability:.4g}" for x, probability in rows]
    if is_truncated:
        entries.append(f"... {support.size:,} in all")
    columns = [TableColumn("state", format_label), TableColumn("probability")]
    return Summary(
        f"{distribution.model.name}: a distribution over {support.size:,} states",
        table=Table(columns, rows, is_truncated),
        one_line=f"Law({{{', '.join(entries)}}})",
    )
