"""State and action labels, and their index maps."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from costtogo.runtime.memory import gather_elements


class StagedState(NamedTuple):
    """A state `x` at stage `k`, for a problem whose methods depend on the stage."""

    x: Any
    k: int


class PostDecisionState(NamedTuple):
    """A post-decision state `y` before the draw of noise part `part`. Internal to the builder."""

    y: Any
    part: int
    sentinel: Any = ...  # makes it unequal to every user state


class Labels(Sequence[Any]):
    """A sequence of distinct labels with constant-time lookup of a label's index."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self._labels = labels

    @classmethod
    def from_values(cls, labels: Iterable[Hashable]) -> "Labels":
        """Collect the distinct `labels` in order of appearance, or sorted if all are integers."""
        distinct: list[Any] = [to_builtin(label) for label in dict.fromkeys(labels)]
        distinct = list(dict.fromkeys(distinct))  # a NumPy date may have become a duplicate
        if all(type(label) is int for label in distinct):
            distinct.sort()
        return cls(distinct)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: Any) -> Any:
        return self._labels[index]

    def get_labels(self, indices: np.ndarray) -> list[Any]:
        """Return the labels at `indices`."""
        return [self._labels[index] for index in indices.tolist()]

    def select_decision_states(self, indices: np.ndarray) -> "Labels":
        """Return the labels at `indices`, none of which may be a `PostDecisionState`."""
        return Labels(self.get_labels(indices))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._labels)

    def __contains__(self, label: object) -> bool:
        return self.find_index(label) is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and (self is other or list(self) == list(other))

    def __repr__(self) -> str:
        prefix = ", ".join(map(repr, self[:6]))
        return f"[{prefix}]" if len(self) <= 6 else f"[{prefix}, ... {len(self):,} in all]"

    def index(self, label: Any, start: int = 0, stop: int | None = None) -> int:
        """Return the index of `label`. Raises ValueError if it is absent."""
        if (index := self.find_index(label)) is None:
            raise ValueError(f"{label!r} is not among the labels")
        return index

    def argsort_numeric(self, index_range: range) -> np.ndarray | None:
        """Argsort the labels in `index_range`, or return None if they are not all numeric."""
        labels = self[index_range.start : index_range.stop]
        if isinstance(labels, range):
            return np.arange(len(labels))
        try:
            if all(map(_is_numeric, labels)):
                return np.array(sorted(range(len(labels)), key=labels.__getitem__), int)
        except TypeError:  # a mix of numbers and tuples
            pass
        return None

    def get_indices(self, labels: Sequence[Any]) -> np.ndarray:
        """Return the indices of `labels`. Raises KeyError if one is missing."""
        return np.fromiter(map(self._index_map.__getitem__, labels), np.int64, len(labels))

    def find_index(self, label: Any) -> int | None:
        """Return the index of `label`, or None."""
        try:
            if isinstance(self._labels, range):
                integer = int(label)
                return self._labels.index(integer) if integer == label else None
            return self._index_map[label]
        except (KeyError, TypeError, ValueError, OverflowError):
            return None

    @cached_property
    def _index_map(self) -> dict[Any, int]:
        return _IndexMap((label, index) for index, label in enumerate(self))


class _IndexMap(dict[Any, int]):
    """Also finds NumPy's dates and durations, which do not all hash as Python's do."""

    def __missing__(self, label: Any) -> int:
        if (converted := to_builtin(label)) is label:
            raise KeyError(label)
        return self[converted]


def _is_numeric(label: Any) -> bool:
    return (
        all(map(_is_numeric, label)) if isinstance(label, tuple) else isinstance(label, int | float)
    )


def to_builtin(label: Any) -> Any:
    """Return `label` with NumPy scalars replaced by built-in ones, whose `repr` is a literal."""
    if isinstance(label, np.generic):
        return _convert_time(label) if label.dtype.kind in "mM" else label.item()
    if isinstance(label, tuple):
        parts = [to_builtin(part) for part in label]
        if not all(map(operator.is_, parts, label)):
            return getattr(type(label), "_make", tuple)(parts)
    return label


def _convert_time(label: Any) -> Any:
    """Convert a datetime64 or timedelta64 if Python has an equal value. `item` may give an int."""
    if np.datetime_data(label.dtype)[0] in ("ns", "ps", "fs", "as"):
        microseconds = label.astype(f"{label.dtype.kind}8[us]")
        return microseconds.item() if microseconds == label else label
    return label if isinstance(value := label.item(), int | None) else value


def find_case_variant(label: Any, labels: Iterable[Any]) -> str | None:
    """Return one of `labels` that differs from `label` only in letter case, or None."""
    if not isinstance(label, str):
        return None
    texts = (candidate for candidate in labels if isinstance(candidate, str) and candidate != label)
    return next((text for text in texts if text.casefold() == label.casefold()), None)


def index_actions(labels: Sequence[Any], action_indices: np.ndarray) -> tuple[Labels, np.ndarray]:
    """Return the action labels, and `action_indices` remapped to them in the smallest dtype.

    Non-negative int32 actions are their own indices, so that a policy array holds the actions.
    The index -1, of a terminal state, is preserved.
    """
    indices = list(range(len(labels)))
    if all(type(label) is int and 0 <= label < 2**31 - 1 for label in labels):
        indices, labels = list(labels), range(max(labels, default=-1) + 1)
    table = np.array([*indices, -1], np.min_scalar_type(-len(labels) - 1))
    return Labels(labels), gather_elements(table, action_indices)


def describe_state_action(state: Any, *action: Any) -> str:
    """Format `state` and an optional `action` for an error message."""
    if isinstance(state, StagedState):
        return f"stage {state.k}, {describe_state_action(state.x, *action)}"
    if isinstance(state, PostDecisionState):
        return f"post-decision {describe_state_action(state.y)}" + (
            f", part {state.part}" if state.part else ""
        )
    words = [f"state {to_builtin(state)!r}"]
    words += [
        f"action {to_builtin(action_label)!r}"
        for action_label in action
        if action_label is not None
    ]
    return ", ".join(words)


def strip_stage(label: Any) -> Any:
    """Return the state `label` without its stage index."""
    return label.x if isinstance(label, StagedState) else label
