"""Convert between labels and table cells, preserving spelling, and write delimited text."""

import codecs
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from costtogo.builder.converters.tables import find_identity_labels
from costtogo.errors import ModelError
from costtogo.model.labels import Labels

if TYPE_CHECKING:
    import pandas as pd

_CHUNK_ROW_COUNT = 30_000
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Without a leading apostrophe, a spreadsheet reads these as a formula, a number or a date.
_NEEDS_ESCAPE = re.compile(r"""[=+\-@'\s\d.]|(?i:true|false)$|$""")


class EncodedColumn(NamedTuple):
    """A dictionary-encoded column: row i holds `cells[codes[i]]`, or is empty for the code -1."""

    codes: np.ndarray
    cells: Iterable[str]  # formatted already


# An array holds floats, with NaN for an empty cell. A list holds labels, with None.
type Column = EncodedColumn | np.ndarray | list[Any]
OUTPUT_SEPARATORS = {".csv": ",", ".tsv": "\t"}  # by file suffix


def parse_label_text(text: str) -> Any:
    """Return `text` as an int if it is a canonical integer, None if it is empty, else a string."""
    if (text := text.strip()).startswith("'") and _NEEDS_ESCAPE.match(text, 1):
        return text[1:]
    return int(text) if _INTEGER.fullmatch(text) else text or None


def format_cell(label: Any) -> str:
    """Format `label` as a cell, escaped with an apostrophe if a spreadsheet would convert it."""
    text = str(label)
    return f"'{text}" if not isinstance(label, int | float) and _NEEDS_ESCAPE.match(text) else text


def format_labels(labels: Iterable[Any]) -> np.ndarray:
    """Format `labels` as cells, and check that the cells are distinct."""
    texts = list(map(format_cell, labels))
    if len({text.strip() for text in texts}) < len(texts) or _find_unicode_duplicates(texts):
        raise ModelError(
            "Two distinct labels have the same text, so a table cannot distinguish them."
        )
    return np.array(texts, object)


def format_floats(values: np.ndarray) -> np.ndarray:
    """Format `values` as shortest round-trip strings, each distinct value once. NaN becomes ""."""
    distinct, inverse = np.unique(values, return_inverse=True)
    texts = np.array(list(map(repr, distinct.tolist())), object)
    texts[np.isnan(distinct)] = ""
    return texts[inverse]


def write_columns(
    stream: IO[bytes],
    names: Iterable[str] | None,
    columns: Sequence[Column],
    separator: str,
    byte_order_mark: bool = True,
) -> None:
    """Write a table as UTF-8, quoted as in RFC 4180. `names` are cells, and are not escaped.

    If `names` is None, the rows continue a table. Spreadsheets detect UTF-8 from the byte order
    mark. Formatting each distinct label and float once takes a third of the time of
    `DataFrame.to_csv`.
    """
    needs_quotes = re.compile(f'["\r\n{separator}]').search

    def quote_cells(texts: Iterable[str]) -> list[str]:
        return ['"' + t.replace('"', '""') + '"' if needs_quotes(t) else t for t in texts]

    def iterate_chunks(column: Column) -> Iterator[list[str]]:
        values = column.codes if isinstance(column, EncodedColumn) else column
        chunks = (values[i : i + _CHUNK_ROW_COUNT] for i in range(0, len(values), _CHUNK_ROW_COUNT))
        if isinstance(column, EncodedColumn):
            label_cells = np.array([*quote_cells(column.cells), ""], object)
            return (label_cells[codes].tolist() for codes in chunks)
        if isinstance(column, np.ndarray):
            return (format_floats(np.asarray(chunk)).tolist() for chunk in chunks)
        return (quote_cells("" if x is None else format_cell(x) for x in chunk) for chunk in chunks)

    def write_lines(rows: Iterable[Iterable[str]]) -> None:
        stream.write(
            "\r\n".join([*map(separator.join, rows), ""]).encode(errors="backslashreplace")
        )

    if names is not None:
        stream.write(codecs.BOM_UTF8 * byte_order_mark)
        write_lines([quote_cells(names)])
    for chunks in zip(*map(iterate_chunks, columns)):
        write_lines(zip(*chunks))


def write_frame(
    frame: "pd.DataFrame", stream: IO[bytes], separator: str, has_header: bool = True
) -> None:
    """Write `frame`, without its index, by `write_columns`."""

    def convert_column(column: "pd.Series") -> Column:
        if column.dtype == np.float64:
            return column.to_numpy()
        return column.to_numpy(object, copy=True, na_value=None).tolist()

    columns = [convert_column(column) for _, column in frame.items()]
    write_columns(stream, map(str, frame.columns) if has_header else None, columns, separator)


def factorize_labels(*columns: Any) -> tuple[Labels, list[np.ndarray]]:
    """Return the distinct labels of `columns`, and each cell's index among them (-1 if empty)."""
    if all(isinstance(column, np.ndarray) for column in columns):
        if distinct_labels := find_identity_labels(columns):
            return distinct_labels, list(columns)
    import pandas as pd

    codes, labels_by_column = [], []
    parse_label = functools.cache(parse_label_text)  # the columns share most of their texts
    for column in columns:
        is_text = not isinstance(column, np.ndarray)
        column_codes, distinct = pd.factorize(column.array if is_text else column)
        codes.append(column_codes)
        labels_by_column.append(
            [*map(parse_label, distinct.tolist())] if is_text else distinct.tolist()
        )
    labels = dict.fromkeys(
        label for part in labels_by_column for label in part if label is not None
    )
    duplicates = _find_unicode_duplicates(labels)
    originals = [label for label in labels if label not in duplicates]
    is_integer = all(type(label) is int for label in originals)
    distinct_labels = Labels(sorted(originals) if is_integer else originals)
    index_by_label = dict(zip(distinct_labels, range(len(distinct_labels)))) | {None: -1}
    index_by_label |= {
        duplicate: index_by_label[original] for duplicate, original in duplicates.items()
    }
    return distinct_labels, [
        np.array([index_by_label[x] for x in column_labels], np.int32)[column_codes]
        for column_labels, column_codes in zip(labels_by_column, codes)
    ]


def _find_unicode_duplicates(labels: Iterable[Any]) -> dict[str, str]:
    """Map each string in `labels` to the earlier one that has the same NFC normal form, if any."""
    first_by_normal_form: dict[str, str] = {}
    texts = (label for label in labels if type(label) is str and not label.isascii())
    pairs = (
        (text, first_by_normal_form.setdefault(unicodedata.normalize("NFC", text), text))
        for text in texts
    )
    return {text: first_text for text, first_text in pairs if text != first_text}
