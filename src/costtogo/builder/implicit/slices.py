"""Select a bounded number of the members of a `LabelSet`, without decoding them all at once."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from costtogo.builder.implicit.key_spaces import BoxKeys
from costtogo.builder.implicit.label_sets import LabelSet
from costtogo.frontend.jit.state_encoding import EncodedLabels, StateEncoding

_BATCH_SIZE = 2**16


class Selection(NamedTuple):
    """The indices of some members. Unless `is_complete`, they are a sample of those asked for."""

    indices: np.ndarray
    is_complete: bool


def iterate_ranges(size: int, batch_size: int = _BATCH_SIZE) -> Iterator[np.ndarray]:
    """Cover `range(size)` with arrays of up to `batch_size` consecutive integers."""
    return (np.arange(begin, min(begin + batch_size, size)) for begin in range(0, size, batch_size))


def select_first_members(layer: LabelSet, encoding: StateEncoding, count: int) -> np.ndarray:
    """Return the indices of the `count` members whose labels sort first."""
    indices = np.empty(0, np.int64)
    if len(layer) <= count:
        return np.arange(len(layer))
    if isinstance(layer.keys, BoxKeys) and float not in encoding.list_component_types():
        sorted_box = BoxKeys(layer.keys.low, layer.keys.high, range(layer.keys.width)[::-1])
        for keys in iterate_ranges(sorted_box.size, min(8 * count, _BATCH_SIZE)):
            found = layer.find_indices(sorted_box.decode_keys(keys))
            if (indices := np.append(indices, found[found >= 0])).size >= count:
                break
        return indices[:count]
    for batch in iterate_ranges(len(layer), max(4 * count, _BATCH_SIZE)):
        indices = np.append(indices, batch)
        labels = EncodedLabels(layer.get_rows(indices), encoding)
        indices = indices[labels.argsort_numeric(range(indices.size))[:count]]
    return indices


def select_slice(layer: LabelSet, fixed_codes: Mapping[int, np.ndarray], count: int) -> Selection:
    """Select at most about `count` of the members whose columns have one of their `fixed_codes`."""
    if isinstance(layer.keys, BoxKeys) and len(layer) > count:
        selection = _select_lattice(layer, layer.keys, fixed_codes, count)
        if selection.is_complete or selection.indices.size:
            return selection
    indices, stride, match_count = np.empty(0, np.int64), 1, 0
    for batch in iterate_ranges(len(layer)):
        if fixed_codes:
            rows = layer.get_rows(batch)
            matches = [np.isin(rows[:, column], codes) for column, codes in fixed_codes.items()]
            batch = batch[np.all(matches, axis=0)]
        indices = np.append(indices, batch[-match_count % stride :: stride])
        match_count += batch.size
        while indices.size > count:
            indices, stride = indices[::2], 2 * stride
    return Selection(indices, stride == 1)


def _select_lattice(
    layer: LabelSet, box: BoxKeys, fixed_codes: Mapping[int, np.ndarray], count: int
) -> Selection:
    """Look up the slice of `box`. While it is too large, skip every other code of a column."""
    free_codes = {
        column: range(low, high + 1)
        for column, (low, high) in enumerate(zip(box.low, box.high))
        if column not in fixed_codes
    }
    limit, is_complete = max(1, count // math.prod(map(len, fixed_codes.values()))), True
    while math.prod(map(len, free_codes.values())) > limit:
        longest = max(free_codes, key=lambda column: len(free_codes[column]))
        free_codes[longest], is_complete = free_codes[longest][::2], False
    codes = [np.asarray({**free_codes, **fixed_codes}[column]) for column in range(box.width)]
    positions = BoxKeys([0] * box.width, [c.size - 1 for c in codes], box.order)
    parts = []
    for keys in iterate_ranges(positions.size):
        columns = map(np.take, codes, positions.decode_keys(keys).T)
        parts.append((found := layer.find_indices(np.column_stack([*columns])))[found >= 0])
    return Selection(np.unique(np.concatenate(parts)), is_complete)
