"""The summary and the report table of a matrix-free result, from excerpts of bounded size."""

import dataclasses
from typing import Any

from costtogo.builder.implicit.slices import select_first_members
from costtogo.reporting.summaries.policy_table import make_policy_table
from costtogo.reporting.summary import Summary
from costtogo.solvers.matrix_free.excerpts import get_layer, make_excerpt
from costtogo.solvers.matrix_free.results import MatrixFreeEvaluation

# The states that a table may group, over all stages: for each row asked for, and in total.
_STATES_PER_ROW, _MAX_STATES, _MIN_STAGE_STATES = 5000, 10_000_000, 100


def add_policy_table(
    summary: Summary, result: MatrixFreeEvaluation, row_limit: int | None
) -> Summary:
    """Return `summary` with the first `row_limit` rows of the table of `result`; all if None."""
    stages = range(max(len(result.model.states.layers) - 1, 1))
    count = min(_STATES_PER_ROW * (row_limit or _MAX_STATES), _MAX_STATES)
    count = max(count // len(stages), _MIN_STAGE_STATES)
    encoding = result.model.states.encoding
    indices = {k: select_first_members(get_layer(result, k), encoding, count) for k in stages}
    table = make_policy_table(
        make_excerpt(result, indices), result.criterion == "average", row_limit
    )
    notes: list[Any] = []
    is_partial = any(len(result.covered(k)) > count for k in stages)
    if is_partial and (result.horizon or not table.is_truncated):
        suffix = " of each stage" if result.horizon else ""
        notes.append(f"The table covers only the first {count:,} states{suffix}.")
    table = table._replace(is_truncated=table.is_truncated or is_partial)
    return dataclasses.replace(summary, table=table, notes=notes)
