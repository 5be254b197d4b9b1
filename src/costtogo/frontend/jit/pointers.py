"""Raw pointers for generated code.

Numba passes an array as seven words and a pointer as one. So functions that take pointers compile
faster, and LLVM can promote the stack memory that they point to into registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from costtogo.runtime.intrinsics import (
    INLINE_OPTIONS,
    build_aggregate,
    cast_data_pointer,
    emit_call,
)


def _store_on_stack(context: Any, builder: Any, value: Any, pointer: Any) -> Any:
    """Store `value` in the frame of the function that this is inlined into; return a `pointer`."""
    with builder.goto_entry_block():
        storage = builder.alloca(value.type)
    builder.store(value, storage)
    return builder.bitcast(storage, context.get_value_type(pointer))


@intrinsic
def allocate_zeros(typing_context: Any, example: Any) -> Any:
    """Return a pointer to 16 zeros on the stack, of the 64-bit type of `example`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = ir.ArrayType(ir.IntType(64), 16)(None)
        return _store_on_stack(context, builder, words, signature.return_type)

    return types.CPointer(example)(example), generate_code


@register_jitable(inline="always")
def get_data_pointer(array: Any) -> Any:
    """Return a typed pointer to the first element of `array`."""
    return cast_data_pointer(array, array.ctypes.data)


@register_jitable(**INLINE_OPTIONS)
def _get_pointer(array: Any) -> Any:
    """`emit_call` needs a function that is compiled on its own."""
    return get_data_pointer(array)


def _is_reference(value_type: Any) -> bool:
    is_singleton = isinstance(value_type, types.BaseAnonymousTuple) and len(value_type) == 1
    return is_singleton and isinstance(value_type[0], types.BaseNamedTuple)


def _get_compact_type(value_type: Any) -> Any:
    if _is_reference(value_type):
        return types.CPointer(value_type[0])
    if isinstance(value_type, types.BaseNamedTuple):
        item_types = list(map(_get_compact_type, value_type))
        return types.BaseTuple.from_types(item_types, value_type.instance_class)
    return types.CPointer(value_type.dtype) if isinstance(value_type, types.Array) else value_type


def _emit_compact(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    compact_type = _get_compact_type(value_type)
    if _is_reference(value_type):
        return _store_on_stack(context, builder, builder.extract_value(value, 0), compact_type)
    if isinstance(value_type, types.BaseNamedTuple):
        items = [
            _emit_compact(context, builder, item_type, builder.extract_value(value, index))
            for index, item_type in enumerate(value_type)
        ]
        return build_aggregate(context, builder, compact_type, items)
    if isinstance(value_type, types.Array):
        return emit_call(context, builder, _get_pointer, (value_type,), [value])
    return value


@intrinsic
def make_compact(typing_context: Any, value: Any) -> Any:
    """Return the borrowed named tuple `value` with pointers in place of its large items.

    An array becomes a pointer to its data. A 1-tuple of a named tuple, which must have no Boolean,
    becomes a pointer to a copy on the stack. Both are then indexed as before.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_compact(context, builder, value, arguments[0])

    return _get_compact_type(value)(value), generate_code


@intrinsic
def get_stack_address(typing_context: Any, value: Any) -> Any:
    """Copy the borrowed `value` to the stack, and return the address for a reader of its type."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _store_on_stack(context, builder, arguments[0], types.voidptr)
        return builder.ptrtoint(pointer, context.get_value_type(types.intp))

    return types.intp(value), generate_code
