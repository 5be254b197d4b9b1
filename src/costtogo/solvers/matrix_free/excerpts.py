"""An excerpt of a matrix-free result: an ordinary result on a few of its states.

Summaries, plots and exports read an excerpt as they read a stored result.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from costtogo.builder.implicit.label_sets import LabelSet
from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.builder.implicit.slices import iterate_ranges
from costtogo.errors import SizeLimitError
from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.solvers.induced_chain import make_deterministic_choices
from costtogo.solvers.matrix_free.results import MatrixFreeEvaluation, MatrixFreeSolution
from costtogo.solvers.matrix_free.tables import CompactTable
from costtogo.solvers.request import SolverResult
from costtogo.solvers.results.solution import Evaluation, Solution

if TYPE_CHECKING:
    import pandas as pd

MAX_EXPORTED_ROWS = 20_000_000
_NO_INDICES = np.empty(0, np.int64)


def get_layer(result: MatrixFreeEvaluation, k: int) -> LabelSet:
    """Return the states of `result` at stage `k`."""
    return result.model.states.layers[k if result.model.stages else 0]


class _ExcerptMDP(ImplicitMDP):
    """Some states of `model`. Its pairs are the entries of a policy, whatever the state."""

    def __init__(self, model: ImplicitMDP, **fields: Any) -> None:
        vars(self).update(vars(model), start=None, **fields)

    @property
    def action_of_pair(self) -> np.ndarray:
        return self.action_indices


class _ExcerptTables(Sequence[CompactTable]):
    """The entries `indices[k]` of each of `tables`, which are copied on demand."""

    def __init__(self, tables: Sequence[CompactTable], indices: Sequence[np.ndarray]) -> None:
        self._tables, self._indices = tables, indices

    def __len__(self) -> int:
        return len(self._tables)

    def __getitem__(self, k: Any) -> Any:
        table, indices = self._tables[k], self._indices[k]
        return CompactTable(table.values[indices], table.policy[indices], table.radius)


def make_excerpt(result: MatrixFreeEvaluation, indices: Mapping[int, np.ndarray]) -> Evaluation:
    """Return `result` on the states `indices[k]` of each stage k.

    If all stages have the same states, the first entry of `indices` applies to all. The excerpt's
    bias holds the relative values, which are 0 in the most probable start state.
    """
    model, stage_count = result.model, len(result.solved.tables)
    encoding = model.states.encoding

    def get_rows(k: int, selected: np.ndarray) -> np.ndarray:
        return get_layer(result, k).get_rows(selected)[:, : encoding.width]

    if model.stages:
        stage_indices = [indices.get(k, _NO_INDICES) for k in range(stage_count)]
        selections = sorted(indices.items(), key=lambda item: item[0])
        codes = [np.column_stack([get_rows(k, i), np.full(i.size, k)]) for k, i in selections]
        states = EncodedLabels(np.concatenate(codes), encoding.append_stage())
        ends = np.cumsum([0, *map(len, stage_indices)]).tolist()
        stages = tuple(map(range, ends, ends[1:]))
    else:
        stage_indices = [next(iter(indices.values()))] * stage_count
        selections = [(0, stage_indices[0])]
        states, stages = EncodedLabels(get_rows(*selections[0]), encoding), None
    entries = np.concatenate([result.solved.tables[k].policy[i] for k, i in selections])
    excerpt_model = _ExcerptMDP(model, states=states, stages=stages, terminal=entries == TERMINAL)
    tables = _ExcerptTables(result.solved.tables, stage_indices)
    solved = SolverResult(tables, result.solved.iteration_count)
    if (h := result.solved.relative_values) is not None:
        origin = model.start.states[model.start.probabilities.argmax()] if model.start else 0
        solved = solved._replace(bias=functools.partial(np.subtract, h[indices[0]], h[origin]))
    request = dataclasses.replace(result.task, model=excerpt_model)
    if isinstance(result, Solution):
        return Solution(request, solved)

    def get_choices(k: int) -> Any:
        return make_deterministic_choices(entries if stages else tables[k].policy)

    return Evaluation(dataclasses.replace(request, choices_at=get_choices), solved=solved)


def iterate_frames(solution: MatrixFreeSolution) -> Iterator["pd.DataFrame"]:
    """Yield the rows of `to_frame` in batches, with the relative values in place of the bias."""
    stages = range(solution.horizon or 1)
    if (row_count := sum(len(solution.covered(k)) for k in stages)) > MAX_EXPORTED_ROWS:
        raise SizeLimitError(
            f"The policy has {row_count:,} rows, past the limit of {MAX_EXPORTED_ROWS:,} for a "
            "table or JSON. Save the solution as .ctg."
        )
    for k in stages:
        for indices in iterate_ranges(len(solution.covered(k))):
            frame = make_excerpt(solution, {k: indices}).make_stage_frame(k)
            yield frame.rename(columns={"bias": "relative_value"} if solution.solved.bias else {})
