"""Look up the states of a matrix-free result that a plot draws, and no others."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from costtogo.builder.implicit.slices import select_slice
from costtogo.errors import ModelError
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.state_encoding import EncodedLabels, StateEncoding
from costtogo.solvers.matrix_free.excerpts import get_layer, make_excerpt
from costtogo.solvers.matrix_free.results import MatrixFreeEvaluation
from costtogo.solvers.results.solution import Evaluation
from costtogo.visualization import state_space
from costtogo.visualization.columns import STAGE, Column, split_components

MAX_POINTS = 2**19
_MIN_STAGE_POINTS, _SAMPLE_SIZE = 1000, 2**16


class PlotSlice(NamedTuple):
    """An excerpt to draw, and the `at` that describes it. It may be a sample of that slice."""

    excerpt: Evaluation
    at: dict[Any, Any]
    is_complete: bool


def select_plot_slice(
    result: MatrixFreeEvaluation, stages: Sequence[int], x: Any, y: Any, at: Mapping[Any, Any]
) -> PlotSlice:
    """Return the slice `at` of `result`. While it is too large, fix another component.

    That is the one least suited to an axis, and it is fixed at its most frequent value in a sample.
    """
    encoding = result.model.states.encoding
    component_types = encoding.list_component_types()
    layers = {k: get_layer(result, k) for k in (stages if result.model.stages else stages[:1])}
    largest_layer = max(layers.values(), key=len)
    count = max(MAX_POINTS // len(stages), _MIN_STAGE_POINTS)

    def make_columns(indices: np.ndarray) -> list[Column]:
        labels = EncodedLabels(largest_layer.get_rows(indices)[:, : encoding.width], encoding)
        return split_components(labels, np.arange(indices.size), result.model.variable_names[0])[1]

    if not len(largest_layer):
        raise ModelError(f"No state is reachable at the stages {list(stages)}.")
    columns = make_columns(largest_layer.sample_indices(_SAMPLE_SIZE))
    named_columns = columns + [Column(STAGE, np.empty(0))] * (len(stages) > 1)
    fixed_codes = {
        index: _encode_values(columns[index], component_types[index], requested)
        for name, requested in at.items()
        if (index := state_space.find_column_index(named_columns, name)) < len(columns)
    }
    axes = {state_space.find_column_index(named_columns, n) for n in (x, y) if n is not None}
    levels = [np.unique(column.values) for column in columns]
    free_indices = state_space.rank_axis_candidates(columns, {*fixed_codes, *axes}, levels)
    has_panels = len(stages) > 1 or any(codes.size > 1 for codes in fixed_codes.values())
    kept_count = 2 - len(axes - {len(columns)}) + (not has_panels)
    full_at = dict(at)
    while len(free_indices) > kept_count:
        indices, is_complete = select_slice(largest_layer, fixed_codes, count)
        if is_complete:
            break
        index = free_indices.pop()
        sample = make_columns(indices[:: 1 + indices.size // _SAMPLE_SIZE | 1])[index]
        values, counts = np.unique(sample.values, return_counts=True)
        full_at[index] = value = component_types[index](values[counts.argmax()])
        fixed_codes[index] = _encode_values(sample, component_types[index], value)
    selections = {k: select_slice(layer, fixed_codes, count) for k, layer in layers.items()}
    if not any(selection.indices.size for selection in selections.values()):
        raise ModelError(f"No state has {dict(at)}.")
    excerpt = make_excerpt(result, {k: selection.indices for k, selection in selections.items()})
    return PlotSlice(excerpt, full_at, all(s.is_complete for s in selections.values()))


def _encode_values(column: Column, component_type: type, requested: Any) -> np.ndarray:
    values = [
        column.labels.index(str(value)) if str(value) in (column.labels or ()) else value  # type: ignore[union-attr]
        for value in (requested if isinstance(requested, list | range) else [requested])
    ]
    try:
        if values:
            return StateEncoding(component_type).encode(values)[:, 0]
    except UncompilableError:
        pass
    raise ModelError(f"No state has {column.name} = {requested!r}.")
