"""The JSON export of a policy, in pieces, so that a large one is never in memory at once."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from costtogo.reporting.json_renderer import encode_json, to_json_value
from costtogo.reporting.summaries.exact import get_objective_values
from costtogo.solvers.results.solution import Solution

if TYPE_CHECKING:
    import pandas as pd


def iterate_policy_json(solution: Solution, frames: Iterable["pd.DataFrame"]) -> Iterator[str]:
    """Yield a JSON object with the objective of `solution`, and a record per row of `frames`."""
    values = get_objective_values(solution)
    if applied := solution.model.applied_property:
        values["question"] = applied.to_keywords()
    yield encode_json(values | {"policy": []}).removesuffix("]}")
    for index, frame in enumerate(frames):
        # Converting only the columns that need it keeps `encode_json` on its fast path.
        columns = [
            to_json_value(column.tolist())
            if column.dtype.kind == "f" and not np.isfinite(column).all()
            else column.tolist()
            for _, column in frame.items()
        ]
        names = list(frame.columns)
        records = [dict(zip(names, row)) for row in zip(*columns)]
        yield ", " * bool(index) + encode_json(records)[1:-1]
    yield "]}"
