"""The updates of a short list of numbers, as functions from its old items to its new items.

Each raises the result of `require_heap` for an update that it cannot express.
"""

import operator

from costtogo.frontend.jit.translator import scalars, sequences
from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.types import (
    CAPTURED,
    Scalar,
    Tuple,
    Type,
    get_item_type,
    make_mutable,
)
from costtogo.frontend.jit.translator.values import NONE_VALUE, Value, get_items, make_constant

type Items = list[Value]


def is_short_sequence(type_: Type) -> bool:
    """Return True for a tuple or a list of a known, small length."""
    return (
        isinstance(type_, Tuple)
        and type_.cls is not str
        and len(type_.items) <= sequences.MAX_SHORT_LENGTH
    )


def is_value_list(type_: Type) -> bool:
    """Return True for a short list of numbers that translated code created, stored as a tuple."""
    return (
        isinstance(type_, Tuple)
        and type_.cls is list
        and is_short_sequence(type_)
        and all(isinstance(item, Scalar) for item in type_.items)
        and bool(type_.sites)
        and not type_.sites >= CAPTURED
    )


def require_heap(sequence: Value) -> Exception:
    """Return the exception that restarts translation with `sequence` as a Numba list."""
    return make_mutable(sequence.type.sites, get_item_type(sequence.type))


def replace_item(builder: Builder, sequence: Value, index: Value, item: Value) -> Items:
    """Return the items after `sequence[index] = item`."""
    if not isinstance(item.type, Scalar):
        raise require_heap(sequence)
    items = get_items(sequence)
    index = sequences.resolve_index(builder, index, make_constant(len(items)))

    def select_item(position: int, old_item: Value) -> Value:
        is_target = scalars.compare_numbers(builder, operator.eq, index, make_constant(position))
        return scalars.select_number(builder, is_target, item, old_item)

    return [select_item(position, old_item) for position, old_item in enumerate(items)]


def call_method(
    builder: Builder, sequence: Value, name: str, arguments: list[Value]
) -> tuple[Items, Value]:
    """Return the items after a call of the method `name`, and the result of the call."""
    items = list(get_items(sequence))

    def get_constant(index: Value) -> int:
        if (constant := scalars.check_integer(builder, index, name).constant) is None:
            raise require_heap(sequence)
        return constant

    match name, arguments:
        case "append", [item]:
            items.append(item)
        case "extend", [other] if is_short_sequence(other.type):
            items.extend(get_items(other))
        case "insert", [index, item]:
            items.insert(get_constant(index), item)
        case "reverse", []:
            items.reverse()
        case "pop", [] | [_]:
            position = get_constant(arguments[0]) if arguments else -1
            if -len(items) <= position < len(items):
                return items, items.pop(position)
            raise builder.fall_back()
        case _:
            raise require_heap(sequence)
    return items, NONE_VALUE
