"""Convert states or actions to numeric columns, one for each named component."""

import collections
import numbers
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.model.labels import Labels, strip_stage
from costtogo.runtime.formatting import format_label, format_number

if TYPE_CHECKING:
    import pandas as pd

STAGE = "stage"  # the name of the column that follows the components of a state


class Column(NamedTuple):
    """A named array with one number per point. With `labels`, the numbers index into them."""

    name: str
    values: np.ndarray
    labels: Sequence[str] | None = None

    @classmethod
    def from_items(cls, name: str, items: Sequence[Any]) -> "Column":
        """Make a column of `items`: numeric if all are real numbers, and otherwise categorical."""
        if all(isinstance(item, numbers.Real) and abs(item) < 2**53 for item in items):  # type: ignore[operator]
            are_booleans = all(type(item) is bool for item in items)
            return cls(name, np.array(items, float), ("False", "True") if are_booleans else None)
        label_indices: dict[Any, int] = {}
        values = np.array(
            [label_indices.setdefault(item, len(label_indices)) for item in items], float
        )
        return cls(name, values, [*map(format_label, label_indices)])

    def take(self, indices: Any) -> "Column":
        """Return the column restricted to `indices`, which may be a Boolean mask."""
        return self._replace(values=self.values[indices])

    def format_value(self, value: float) -> str:
        """Return the label or the formatted number that `value` stands for."""
        if self.labels is not None:
            return self.labels[int(value)]
        return str(int(value)) if float(value).is_integer() else format_number(value)

    @property
    def is_integer(self) -> bool:
        """Whether every finite value is an integer."""
        return bool(np.all(self.values == np.round(self.values), where=np.isfinite(self.values)))


def split_components(
    states: Labels, indices: np.ndarray, name_prefix: str, is_optional: np.ndarray | None = None
) -> tuple[np.ndarray, list[Column]]:
    """Split the `states` at `indices` into columns. Return the retained indices and the columns.

    A state whose tuple shape is not the most common one is dropped if the mask `is_optional` allows
    it; otherwise all states form a single column. `name_prefix` names anonymous components.
    """
    if isinstance(states, EncodedLabels):
        names = [name for name, _ in _iter_leaves(strip_stage(states[0]), name_prefix)]
        columns = []
        for name, codes, component_type in zip(
            names, states.codes.T, states.encoding.list_component_types()
        ):
            values = (
                codes[indices].view(float)
                if component_type is float
                else codes[indices].astype(float)
            )
            columns.append(
                Column(name, values, ("False", "True") if component_type is bool else None)
            )
        return indices, columns
    if isinstance(all_states := states[:], range):
        return indices, [
            Column(name_prefix, all_states.start + all_states.step * indices.astype(float))
        ]
    labels = [*map(strip_stage, states.get_labels(indices))]
    shapes = [*map(_get_tuple_shape, labels)]
    common_shape: Any = collections.Counter(shapes).most_common(1)[0][0] if shapes else 0
    has_common_shape = np.array([shape == common_shape for shape in shapes], bool)
    if not common_shape or not np.all(
        has_common_shape if is_optional is None else has_common_shape | is_optional[indices]
    ):
        return indices, [Column.from_items(name_prefix, labels)]
    labels = [label for label, is_kept in zip(labels, has_common_shape) if is_kept]
    names = [name for name, _ in _iter_leaves(labels[0], name_prefix)]
    is_flat = not any(common_shape[1:])
    rows = (
        labels if is_flat else ([part for _, part in _iter_leaves(x, name_prefix)] for x in labels)
    )
    return indices[has_common_shape], [
        Column.from_items(name, items) for name, items in zip(names, zip(*rows))
    ]


def _get_tuple_shape(label: Any) -> Any:
    return (len(label), *map(_get_tuple_shape, label)) if isinstance(label, tuple) and label else 0


def _iter_leaves(label: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not (isinstance(label, tuple) and label):
        yield name, label
        return
    names = getattr(label, "_fields", None) or [f"{name}[{n}]" for n in range(len(label))]
    for field_name, part in zip(names, label):
        yield from _iter_leaves(part, field_name)


def is_dataframe(value: object) -> "TypeGuard[pd.DataFrame]":
    """Return True if `value` is a pandas DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)
