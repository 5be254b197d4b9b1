"""Write a solution's policy and values as a table or as JSON, and read a policy table."""

__lazy_modules__ = ["costtogo.solvers.matrix_free.excerpts"]

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from costtogo.io import files
from costtogo.io.csv import cells, delimited
from costtogo.io.csv.number_parser import parse_columns, to_categorical
from costtogo.runtime.backends import get_backend
from costtogo.solvers.matrix_free.excerpts import iterate_frames
from costtogo.solvers.results.solution import PROBABILITY_PREFIX, Solution


def read_table(path: Path) -> Any:
    """Read the policy table at `path` (text or workbook) as a DataFrame that `evaluate` accepts."""
    import pandas as pd

    with files.add_error_context(path):
        table = delimited.read_table(
            files.read_file(path),
            path.name,
            lambda header_cells: {"state", "action"} <= set(map(str.lower, header_cells)),
            "a header must name the columns state and action",
        )
        names = {index: name for index, name in enumerate(table.header.cells) if name}
        numeric_indices = [
            index
            for index, name in names.items()
            if name.lower() == "probability" or name.startswith(PROBABILITY_PREFIX)
        ]
        with table.locate_rows():
            frame = table.read_cells()
            numeric_texts = [to_categorical(frame[index]) for index in numeric_indices]
            values = parse_columns(numeric_texts, table.header.separator)
    columns = {i: pd.Series([*map(cells.parse_label_text, frame[i])], dtype=object) for i in names}
    columns |= dict(zip(numeric_indices, values))
    return pd.DataFrame(columns).rename(columns=names).dropna(how="all")


def write_table(solution: Solution, stream: IO[bytes], separator: str = ",") -> None:
    """Write the policy and values of `solution` to `stream`, delimited by `separator`."""
    for index, frame in enumerate(_iterate_frames(solution)):
        has_header = index == 0
        cells.write_frame(frame, stream, separator, has_header)


def write_json(solution: Solution, stream: IO[bytes]) -> None:
    """Write the objective, policy and values of `solution` to `stream` as JSON."""
    for text in get_backend("iterate_policy_json")(solution, _iterate_frames(solution)):
        stream.write(text.encode())
    stream.write(b"\n")


def _iterate_frames(solution: Solution) -> Iterable[Any]:
    if solution.model.is_matrix_free:
        return iterate_frames(solution.matrix_free_result)
    return [solution.to_frame()]
