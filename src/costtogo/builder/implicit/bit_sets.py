"""Operations on a bit set of keys, stored as 64-bit words."""

import numpy as np

from costtogo.builder.implicit.key_spaces import BoxKeys
from costtogo.frontend.jit.matrix_free.cpu_primitives import atomic_or
from costtogo.frontend.jit.matrix_free.key_maps import WORD_SHIFT, get_key_bit, get_lowest_key
from costtogo.frontend.jit.pointers import get_data_pointer
from costtogo.runtime.compile_cache import jit_cached
from costtogo.runtime.kernels import register_inline_functions
from costtogo.runtime.threads import parallel_for

_ZERO, _ONE = np.uint64(0), np.uint64(1)
_WORK_PER_WORD = 200


def count_words(key_count: int) -> int:
    """Return the number of words with a bit for each of `key_count` keys; at least one."""
    return max(1, -(-key_count // 64))


def count_keys(masks: np.ndarray) -> int:
    """Return the number of set bits."""
    return int(np.bitwise_count(masks).sum())


def add_keys(masks: np.ndarray, keys: np.ndarray) -> None:
    """Set the bits of `keys`."""
    np.bitwise_or.at(masks, keys >> 6, _ONE << (keys & 63).astype(np.uint64))


def list_keys(masks: np.ndarray) -> np.ndarray:
    """Return the keys whose bits are set, in increasing order."""
    words = np.flatnonzero(masks)
    positions = np.flatnonzero(unpack_words(masks[words]))
    return words[positions >> 6] * 64 + (positions & 63)


def unpack_words(words: np.ndarray) -> np.ndarray:
    """Return the 64 bits of each of `words` as a row, lowest first."""
    word_bytes = words.astype("<u8").view(np.uint8)
    return np.unpackbits(word_bytes, bitorder="little").reshape(-1, 64)


def _split_box(box: BoxKeys) -> tuple[int, np.ndarray, np.ndarray]:
    """Return a divisor near sqrt(`box.size`), and the keys below it, and its multiples.

    The divisor is a stride, so a key's codes are those of its quotient and of its remainder.
    """
    divisor = min(box.stride, key=lambda stride: stride + box.size // stride)
    return divisor, np.arange(divisor), np.arange(0, box.size, divisor)


def convert_box(masks: np.ndarray, box: BoxKeys, new_box: BoxKeys) -> np.ndarray:
    """Return the bit set in `new_box` of the codes whose keys in `box` are set in `masks`."""
    divisor, remainders, multiples = _split_box(box)
    low_keys = (box.decode_keys(remainders) - box.low) @ new_box.stride
    high_keys = (box.decode_keys(multiples) - new_box.low) @ new_box.stride
    new_masks = np.zeros(count_words(new_box.size), np.uint64)
    _scan_words(_move_bits, masks, np.uint64(divisor), low_keys, high_keys, new_masks)
    return new_masks


def compute_bounds(masks: np.ndarray, box: BoxKeys) -> tuple[list[int], list[int]]:
    """Return the least and the greatest codes among the keys that are set in `masks`."""
    divisor, remainders, multiples = _split_box(box)
    has_remainder, has_multiple = np.zeros(remainders.size, bool), np.zeros(multiples.size, bool)
    _scan_words(_project_bits, masks, np.uint64(divisor), has_remainder, has_multiple)
    low_rows = box.decode_keys(remainders[has_remainder]) - box.low
    high_rows = box.decode_keys(multiples[has_multiple])
    low, high = (extreme(low_rows, 0) + extreme(high_rows, 0) for extreme in (np.min, np.max))
    return low.tolist(), high.tolist()


def _scan_words(kernel: object, masks: np.ndarray, *arguments: object) -> None:
    assert callable(kernel)
    register_inline_functions()
    parallel_for(kernel, range(masks.size), _WORK_PER_WORD * masks.size, masks, *arguments)


@jit_cached(nogil=True, error_model="numpy")
def _move_bits(
    begin: int,
    end: int,
    masks: np.ndarray,
    divisor: np.uint64,
    low_keys: np.ndarray,
    high_keys: np.ndarray,
    new_masks: np.ndarray,
) -> None:
    """Consecutive keys often move to one word, so their bits are written together."""
    new_word = new_bits = _ZERO
    new_words = get_data_pointer(new_masks)
    for word in range(begin, end):
        bits = masks[word]
        while bits:
            key = get_lowest_key(np.uint64(word), bits)
            new_key = np.uint64(high_keys[key // divisor] + low_keys[key % divisor])
            if new_key >> WORD_SHIFT != new_word:
                atomic_or(new_words, new_word, new_bits)
                new_word, new_bits = new_key >> WORD_SHIFT, _ZERO
            new_bits |= get_key_bit(new_key)
            bits &= bits - _ONE
    atomic_or(new_words, new_word, new_bits)


@jit_cached(nogil=True, error_model="numpy")
def _project_bits(
    begin: int,
    end: int,
    masks: np.ndarray,
    divisor: np.uint64,
    has_remainder: np.ndarray,
    has_multiple: np.ndarray,
) -> None:
    for word in range(begin, end):
        bits = masks[word]
        while bits:
            key = get_lowest_key(np.uint64(word), bits)
            if not (has_remainder[key % divisor] and has_multiple[key // divisor]):
                has_remainder[key % divisor] = has_multiple[key // divisor] = True
            bits &= bits - _ONE
