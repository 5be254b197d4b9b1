"""The compiled view of a set of labels: a map from codes to keys, and a bit set of keys.

In a bounding box, a key is the mixed-radix number of the codes. Otherwise it is the row of the
codes in a hash table. A member's index is the number of members with a smaller key.
"""

from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.jit.matrix_free.cpu_primitives import count_bits
from costtogo.frontend.jit.state_index import IndexTable, find_slot
from costtogo.runtime.kernels import inline_function

MAX_KEY_COUNT = 2**50  # `decode_column` is exact below this
NO_KEY = np.uint64(2**64 - 1)
WORD_SHIFT, _BIT_MASK = np.uint64(6), np.uint64(63)
_ZERO, _ONE = np.uint64(0), np.uint64(1)


class Box(NamedTuple):
    """A bounding box. The tuples have an item for each column."""

    low: tuple
    extent: tuple
    stride: tuple
    inverse_stride: tuple
    inverse_period: tuple  # 1 / (stride * extent)
    origin: int  # the sum of low * stride, modulo 2**64


class KeyMap(NamedTuple):
    """A bounding box or, if `is_hashed`, a hash table. The 1-tuples are for `make_compact`."""

    box: tuple[Box]
    table: tuple[IndexTable]
    is_hashed: bool


class SetView(NamedTuple):
    """A set of labels. `masks` has a bit for each key."""

    keys: KeyMap
    masks: np.ndarray
    offsets: np.ndarray  # for each word, the number of members in earlier words
    last_key: np.uint64  # of a member
    is_full: bool  # every key up to `last_key` is a member's


@inline_function
def decode_column(keys: KeyMap, key: np.uint64, column: int, may_hash: bool) -> int:
    """Return the code in `column` of the label with `key`. Multiplying is faster than dividing."""
    box = keys.box[0]
    if may_hash and keys.is_hashed:
        return keys.table[0].codes[key * np.uint64(len(box.low)) + np.uint64(column)]
    number = np.float64(np.int64(key)) + 0.5
    quotient = np.int64(number * box.inverse_stride[column])
    cycle_count = np.int64(number * box.inverse_period[column])
    return box.low[column] + quotient - cycle_count * box.extent[column]


@inline_function
def compute_key(keys: KeyMap, code: Any, may_hash: bool) -> np.uint64:
    """Return the key of `code`. It is arbitrary if `keys` does not cover `code`."""
    if may_hash and keys.is_hashed:
        table = keys.table[0]
        return np.uint64(table.slots[find_slot(table, code, _ZERO, len(code))]) - _ONE
    box = keys.box[0]
    key = _ZERO - np.uint64(box.origin)
    for column in range(len(code)):
        key += np.uint64(code[column]) * np.uint64(box.stride[column])
    return key


@inline_function
def find_key(keys: KeyMap, code: tuple) -> np.uint64:
    """Return the key of `code`, or NO_KEY."""
    box, is_inside = keys.box[0], True
    for column in range(len(code)):
        offset = np.uint64(code[column]) - np.uint64(box.low[column])
        is_inside &= bool(offset < np.uint64(box.extent[column]))
    return compute_key(keys, code, True) if is_inside | keys.is_hashed else NO_KEY


@inline_function
def get_key_bit(key: np.uint64) -> np.uint64:
    """Return the bit of `key` within the word `key >> WORD_SHIFT`."""
    return _ONE << (key & _BIT_MASK)


@inline_function
def get_lowest_key(word: np.uint64, bits: np.uint64) -> np.uint64:
    """Return the key of the lowest of the nonzero `bits` of the word with index `word`."""
    return (word << WORD_SHIFT) + count_bits(~bits & (bits - _ONE))


@inline_function
def get_index(view: SetView, key: np.uint64) -> np.uint64:
    """Return the index of the member with `key`. Any key up to `last_key` gives a valid index."""
    if view.is_full:
        return key
    word = key >> WORD_SHIFT
    return view.offsets[word] + count_bits(view.masks[word] & (get_key_bit(key) - _ONE))
