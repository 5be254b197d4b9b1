"""Sets of encoded labels, which number their members without listing them."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from costtogo.builder.implicit import bit_sets
from costtogo.builder.implicit.key_spaces import BoxKeys, HashKeys, KeySpace
from costtogo.frontend.jit.matrix_free.key_maps import MAX_KEY_COUNT, SetView
from costtogo.runtime.resources import check_memory

# A box costs two bits for each key. It may have this many keys in any case, or this many for each
# member. A growing set fills its box late, so it is allowed more, up to a limit.
_FREE_KEY_COUNT, _KEYS_PER_MEMBER = 2**22, 128
_GROWING_KEYS_PER_MEMBER, _MAX_GROWING_KEY_COUNT = 8192, 2**32
_EXACT_GROWTH_COUNT = 2  # a column that grows more often gets a margin
_MARGINS = (1 / 2, 1 / 8, 0)  # fractions of its extent, in order of preference


class LabelSet:
    """The labels whose `keys` are set in `masks`. They are indexed in the order of their keys."""

    def __init__(self, keys: KeySpace, masks: np.ndarray) -> None:
        self.keys, self.masks = keys, masks

    @cached_property
    def offsets(self) -> np.ndarray:
        """For each word and for the end, the number of members in earlier words."""
        offsets = np.zeros(self.masks.size + 1, np.int64)
        np.cumsum(np.bitwise_count(self.masks), out=offsets[1:])
        return offsets

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def find_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the index of each of `rows`, or -1 if it is not a member."""
        keys = self.keys.find_keys(rows)
        words, bits = np.maximum(keys, 0) >> 6, np.uint64(1) << (keys & 63).astype(np.uint64)
        masks = self.masks[words]
        indices = self.offsets[words] + np.bitwise_count(masks & (bits - np.uint64(1)))
        return np.where((keys >= 0) & (masks & bits != 0), indices, -1)

    def get_keys(self, indices: np.ndarray) -> np.ndarray:
        """Return the key of the member at each of `indices`."""
        words, positions = np.unique(
            self.offsets.searchsorted(indices, "right") - 1, return_inverse=True
        )
        first_ranks = np.append(0, np.cumsum(np.bitwise_count(self.masks[words]), dtype=np.int64))
        bits = np.flatnonzero(bit_sets.unpack_words(self.masks[words])) & 63
        words = words[positions]
        return 64 * words + bits[first_ranks[positions] + indices - self.offsets[words]]

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the codes of the member at each of `indices`."""
        return self.keys.decode_keys(self.get_keys(indices))

    def sample_indices(self, count: int) -> np.ndarray:
        """Return up to `count` indices, spread by the golden ratio to avoid any period of keys."""
        fractions = np.arange(count) * (math.sqrt(5) - 1) / 2 % 1
        return np.unique((fractions * len(self)).astype(np.int64))[: len(self)]

    def to_view(self) -> SetView:
        """Return the form that kernels take."""
        last_key = int(self.get_keys(np.array([len(self) - 1]))[0]) if len(self) else 0
        is_full = last_key + 1 == len(self)
        offsets = self.offsets.view(np.uint64)
        return SetView(self.keys.to_key_map(), self.masks, offsets, np.uint64(last_key), is_full)


class GrowingSet:
    """A set under discovery. Members whose outcomes have been visited are also in `expanded`."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.keys: KeySpace = BoxKeys((0,) * width, (0,) * width, range(width))
        self.masks, self.expanded = np.zeros(1, np.uint64), np.zeros(1, np.uint64)
        self._growth_counts = np.zeros(width, int)
        self._checked_count = 0  # the size at which a hashed set was last too sparse for a box

    def __len__(self) -> int:
        return bit_sets.count_keys(self.masks)

    def copy_members(self, expanded: np.ndarray | None = None) -> "GrowingSet":
        """Return a copy. `expanded`, if given, replaces the bit set of its expanded members."""
        result = copy.copy(self)
        result.masks = self.masks.copy()
        result.expanded = (self.expanded if expanded is None else expanded).copy()
        if isinstance(self.keys, HashKeys):  # the table is shared, and may have grown
            result._pad_masks()
        return result

    def _pad_masks(self) -> None:
        padding = 0, bit_sets.count_words(self.keys.size) - self.masks.size
        self.masks, self.expanded = np.pad(self.masks, padding), np.pad(self.expanded, padding)

    def get_members(self) -> LabelSet:
        """Return the current members. The result is invalid once the set changes."""
        return LabelSet(self.keys, self.masks)

    def has_pending(self) -> bool:
        """Return True if a member is not expanded."""
        return not np.array_equal(self.masks, self.expanded)

    def get_growing_extents(self) -> np.ndarray:
        """Return the extent of each column of the box that has kept growing, and 0 for others."""
        extents = self.keys.extent if isinstance(self.keys, BoxKeys) else 0
        return extents * (self._growth_counts > 2 * _EXACT_GROWTH_COUNT)

    def insert_rows(self, rows: np.ndarray) -> None:
        """Add the labels with the codes `rows`."""
        if not len(rows):
            return
        if (self.keys.find_keys(rows) < 0).any():
            self._replace_keys(self._choose_keys(rows))
        if isinstance(self.keys, HashKeys):
            self.keys.insert_rows(rows)
            self._pad_masks()
        bit_sets.add_keys(self.masks, self.keys.find_keys(rows))

    def _choose_keys(self, rows: np.ndarray) -> KeySpace:
        """Return a box that also covers `rows` or, if that would be too sparse, a hash table."""
        member_count = len(self)
        count = member_count + len(rows)
        if self.keys.is_hashed and count < 2 * self._checked_count:
            return self.keys
        low, high = rows.min(axis=0).astype(object), rows.max(axis=0).astype(object)
        falls = rises = np.zeros(self.width, bool)
        if member_count:
            old_low, old_high = self._get_bounds()
            falls, rises = low < old_low, high > old_high
            low, high = np.minimum(low, old_low), np.maximum(high, old_high)
            self._growth_counts = self._growth_counts + (falls | rises)
        growing_limit = min(_GROWING_KEYS_PER_MEMBER * count, _MAX_GROWING_KEY_COUNT)
        limit = min(max(_FREE_KEY_COUNT, _KEYS_PER_MEMBER * count, growing_limit), MAX_KEY_COUNT)
        for fraction in _MARGINS:
            margin = (high - low) * (self._growth_counts > _EXACT_GROWTH_COUNT) * fraction // 1
            margin = np.array(list(map(int, margin)), object)
            box = BoxKeys(low - margin * falls, high + margin * rises, range(self.width))
            if box.size <= limit and max(map(abs, box.low + box.high)) < 2**62:
                check_memory(box.size // 4, f"A bounding box of {box.size:,} states")
                return box
        self._checked_count = count
        return self.keys if self.keys.is_hashed else HashKeys(self._list_rows(self.masks))

    def _get_bounds(self) -> np.ndarray:
        if isinstance(self.keys, BoxKeys):
            return np.array([self.keys.low, self.keys.high], object)
        return np.array(self._compute_bounds(), object)

    def _compute_bounds(self) -> tuple[list[int], list[int]]:
        if isinstance(self.keys, BoxKeys):
            return bit_sets.compute_bounds(self.masks, self.keys)
        rows = self._list_rows(self.masks)
        return rows.min(axis=0).tolist(), rows.max(axis=0).tolist()

    def _list_rows(self, masks: np.ndarray) -> np.ndarray:
        return self.keys.decode_keys(bit_sets.list_keys(masks))

    def _replace_keys(self, keys: KeySpace) -> None:
        if keys is not self.keys:
            self.masks = self._convert_masks(self.masks, keys)
            self.expanded, self.keys = self._convert_masks(self.expanded, keys), keys

    def _convert_masks(self, masks: np.ndarray, keys: KeySpace) -> np.ndarray:
        if isinstance(self.keys, BoxKeys) and isinstance(keys, BoxKeys) and masks.any():
            return bit_sets.convert_box(masks, self.keys, keys)
        new_masks = np.zeros(bit_sets.count_words(keys.size), np.uint64)
        bit_sets.add_keys(new_masks, keys.find_keys(self._list_rows(masks)))
        return new_masks

    def freeze_members(self, order: Sequence[int]) -> LabelSet:
        """Return the members, sorted so that the column `order[0]` varies fastest.

        The result depends only on the members, and not on the order of their discovery.
        """
        if not (count := len(self)):
            return GrowingSet(self.width).get_members()
        keys: KeySpace = BoxKeys(*self._compute_bounds(), order)
        if keys.size > max(_FREE_KEY_COUNT, _KEYS_PER_MEMBER * count):
            rows = self._list_rows(self.masks)
            keys = HashKeys(rows[np.lexsort(rows.T[list(order)])])
        return LabelSet(keys, self._convert_masks(self.masks, keys))
