"""The operations that differ between devices, for the CPU, where a lane is a thread."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic, register_jitable

from costtogo.frontend.jit import checked_arithmetic
from costtogo.frontend.jit.pointers import allocate_zeros as allocate_zeros
from costtogo.frontend.jit.pointers import make_compact as make_compact
from costtogo.runtime.intrinsics import INLINE_OPTIONS
from costtogo.runtime.kernels import inline_function

REGISTER_COUNT = 16  # the length of the result of `allocate_zeros`
_ZERO, _ONE, _ALL_BITS = np.uint64(0), np.uint64(1), np.uint64(2**64 - 1)


class Lanes(NamedTuple):
    """The words of a bit set that one launch covers, and the totals of its concurrent lanes."""

    begin: np.uint64
    end: np.uint64
    block_size: np.uint64  # a thread claims this many words at a time; a power of two
    claims: np.ndarray  # the number of lanes, and of words, that were claimed
    cursors: np.ndarray  # per lane: 1 + the key that it is visiting, or 0 once it has finished
    maxima: np.ndarray
    sums: np.ndarray


CURSOR_SPACING = np.uint64(16)  # keeps the cursors of two threads in separate cache lines


def _define_atomic(operation: str) -> Any:
    @intrinsic
    def update_atomically(typing_context: Any, pointer: Any, index: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            element = builder.gep(arguments[0], [arguments[1]])
            return builder.atomic_rmw(operation, element, arguments[2], "monotonic")

        return pointer.dtype(pointer, numba.uint64, pointer.dtype), generate_code

    return update_atomically


# Each updates an element of an array from `make_compact`, and returns the former element.
atomic_add, atomic_or, atomic_max = map(_define_atomic, ("add", "or", "fmax"))


@intrinsic
def count_bits(typing_context: Any, word: Any) -> Any:
    """Return the number of set bits of `word`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return numba.uint64(numba.uint64), generate_code


@inline_function
def start_lane(lanes: Lanes) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Return this lane's index in `cursors`, its first word, and its bits of each word."""
    return atomic_add(lanes.claims, 0, _ONE) * CURSOR_SPACING, _claim_block(lanes), _ALL_BITS


@inline_function
def get_next_word(lanes: Lanes, word: np.uint64) -> np.uint64:
    """Return this lane's word after `word`, which is `lanes.end` or more if there is none."""
    is_block_end = ((word + _ONE - lanes.begin) & (lanes.block_size - _ONE)) == _ZERO
    return _claim_block(lanes) if is_block_end else word + _ONE


@inline_function
def _claim_block(lanes: Lanes) -> np.uint64:
    return lanes.begin + atomic_add(lanes.claims, 1, lanes.block_size)


inline_unchecked = register_jitable(**INLINE_OPTIONS)


@inline_unchecked
def _ignore_condition(condition: Any) -> None:
    """Stands for `require`."""


@functools.cache
def remove_checks(module: types.ModuleType) -> types.ModuleType:
    """Return a copy of `module` whose functions skip `checked_arithmetic.require`."""
    copy = types.ModuleType(module.__name__)
    for name, value in vars(module).items():
        if value is checked_arithmetic.require:
            value = _ignore_condition
        elif isinstance(value, types.FunctionType) and value.__module__ == module.__name__:
            value = _rebind_function(value, vars(copy))
        elif getattr(value, "__module__", None) == checked_arithmetic.__name__ != module.__name__:
            value = getattr(remove_checks(checked_arithmetic), value.__name__)
        setattr(copy, name, value)
    return copy


def _rebind_function(function: Callable[..., Any], scope: dict[str, Any]) -> Any:
    copy = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    copy.__module__ = function.__module__
    copy.__qualname__ += "_unchecked"  # the linker merges functions that have one name
    return inline_unchecked(copy)
