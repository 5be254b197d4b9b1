"""State labels that are decoded from their index on demand, and never listed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from costtogo.builder.implicit.label_sets import LabelSet
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.state_encoding import EncodedLabels, StateEncoding
from costtogo.model.labels import Labels, StagedState

_BATCH_SIZE = 65536


class ImplicitLabels(Labels):
    """The members of `layers`, one after another. With several layers, each is a stage.

    The codes of a layer may have padding after those of `encoding`.
    """

    def __init__(self, layers: Sequence[LabelSet], encoding: StateEncoding) -> None:
        self.layers, self.encoding = layers, encoding
        self._offsets = np.cumsum([0, *map(len, layers)])
        ranges = tuple(itertools.starmap(range, itertools.pairwise(self._offsets.tolist())))
        self.stages = ranges if len(layers) > 1 else None

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(selection := range(len(self))[index], range):
            return self.get_labels(np.arange(selection.start, selection.stop, selection.step))
        return self.get_labels(np.array([selection]))[0]

    def __iter__(self) -> Iterator[Any]:
        for begin in range(0, len(self), _BATCH_SIZE):
            yield from self[begin : begin + _BATCH_SIZE]

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Sequence)
            and len(self) == len(other)
            and all(label == other_label for label, other_label in zip(self, other))
        )

    def get_labels(self, indices: np.ndarray) -> list[Any]:
        labels: list[Any] = [None] * len(indices)
        stages = self._offsets.searchsorted(indices, "right") - 1
        for k in np.unique(stages).tolist():
            positions = np.flatnonzero(stages == k)
            rows = self.layers[k].get_rows(indices[positions] - self._offsets[k])
            for position, x in zip(positions.tolist(), self.encoding.decode(rows)):
                labels[position] = StagedState(x, k) if self.stages else x
        return labels

    def find_in_stage(self, states: Sequence[Any], k: int = 0) -> np.ndarray:
        """Return the index within stage `k` of each of `states`, or -1 if it is absent."""
        try:
            is_encoded = isinstance(states, EncodedLabels) and states.encoding == self.encoding
            rows = states.codes if is_encoded else self.encoding.encode(states)  # type: ignore[attr-defined]
        except UncompilableError:  # some have another shape
            if len(states) == 1:
                return np.array([-1])
            return np.concatenate([self.find_in_stage([x], k) for x in states])
        return self.find_rows(rows, k)

    def find_rows(self, rows: np.ndarray, k: int = 0) -> np.ndarray:
        """Like `find_in_stage`, for codes with any padding."""
        layer, width = self.layers[k if self.stages else 0], self.encoding.width
        if layer.keys.width != rows.shape[1]:
            rows = np.pad(rows[:, :width], ((0, 0), (0, layer.keys.width - width)))
        return layer.find_indices(rows)

    def find_index(self, label: Any) -> int | None:
        if self.stages and not (isinstance(label, tuple) and len(label) == 2):
            return None
        x, k = label if self.stages else (label, 0)
        if k not in range(len(self.layers)):
            return None
        index = int(self.find_in_stage([x], int(k))[0])
        return None if index < 0 else index + int(self._offsets[int(k)])

    def get_indices(self, labels: Sequence[Any]) -> np.ndarray:
        indices = (
            np.array([-1 if (i := self.find_index(label)) is None else i for label in labels], int)
            if self.stages
            else self.find_in_stage(labels)
        )
        for position in np.flatnonzero(indices < 0)[:1].tolist():
            raise KeyError(labels[position])
        return indices

    def argsort_numeric(self, index_range: range) -> np.ndarray | None:
        return Labels(self[index_range.start : index_range.stop]).argsort_numeric(
            range(len(index_range))
        )
