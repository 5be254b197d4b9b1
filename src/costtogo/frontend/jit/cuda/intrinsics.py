"""The operations that numba-cuda-mlir lacks, lowered to MLIR."""

import operator
from collections.abc import Callable
from typing import Any

from numba_cuda_mlir._mlir import ir
from numba_cuda_mlir._mlir.dialects import arith, builtin, func, llvm, math, memref, nvvm
from numba_cuda_mlir.extending import intrinsic
from numba_cuda_mlir.lowering_utilities import (
    constant,
    get_or_insert_function,
    index_of,
    memref_descriptor_type,
)
from numba_cuda_mlir.numba_cuda import types

from costtogo.frontend.jit.matrix_free.cpu_primitives import REGISTER_COUNT


def _lower_with(generate_value: Callable[..., Any]) -> Callable[..., None]:
    """Return a code generator that stores `generate_value(result_type, *operands)`."""

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        result_type = builder.get_value_type(builder.get_numba_type(target.name))
        builder.store_var(target, generate_value(result_type, *builder.load_vars(arguments)))

    return generate_code


def _load_as(builder: Any, variable: Any, type_: Any) -> Any:
    return builder.lower_cast(builder.get_numba_type(variable), type_, builder.load_var(variable))


@intrinsic
def exit_thread(typing_context: Any) -> Any:
    """End the calling thread. `raise` would only return from the innermost device function."""

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        nvvm.inline_ptx([], [], [], "exit;")
        builder.store_var(target, None)

    return types.none(), generate_code


@intrinsic
def get_value(typing_context: Any, value: Any) -> Any:
    """Return `value`."""

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        builder.store_var(target, builder.load_var(arguments[0]))

    return value(value), generate_code


@intrinsic
def reinterpret_bits(typing_context: Any, number: Any, number_class: Any) -> Any:
    """Return `number.view(number_class)` for a scalar."""
    signature = number_class.dtype(number, number_class)
    return signature, _lower_with(lambda result_type, value, _: arith.bitcast(result_type, value))


@intrinsic
def build_named_tuple(typing_context: Any, cls: Any, items: Any) -> Any:
    """Return `cls(*items)`. A named tuple has the representation of its `items`."""

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        builder.store_var(target, builder.load_var(arguments[1]))

    result_type = types.BaseTuple.from_types([*map(types.unliteral, items)], cls.instance_class)
    return result_type(cls, items), generate_code


@intrinsic
def build_array(typing_context: Any, pointer: Any, shape: Any) -> Any:
    """Return the C-contiguous array at `pointer`, whose last stride is a constant."""

    def generate_value(result_type: Any, address: Any, lengths: tuple) -> Any:
        word = ir.IntegerType.get_signless(64)
        fields: dict[tuple, Any] = {(0,): address, (1,): address, (2,): arith.constant(word, 0)}
        stride = arith.constant(word, 1)
        for axis, length in reversed(list(enumerate(lengths))):
            fields |= {(3, axis): length, (4, axis): stride}
            stride = arith.muli(stride, length)
        descriptor = llvm.UndefOp(memref_descriptor_type(len(lengths))).result
        for position, value in fields.items():
            descriptor = llvm.insertvalue(descriptor, value, list(position))
        return builtin.unrealized_conversion_cast([result_type], [descriptor])

    return types.Array(pointer.dtype, len(shape), "C")(pointer, shape), _lower_with(generate_value)


@intrinsic
def multiply_unfused(typing_context: Any, a: Any, b: Any) -> Any:
    """Return `a * b`. A float64 product is rounded, even if a sum follows it."""
    signature = typing_context.resolve_function_type(operator.mul, (a, b), {})

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        if signature.return_type != types.float64:
            builder.lower_binop_expr_assign(target, operator.mul, *arguments)
            return
        factors = [_load_as(builder, factor, types.float64) for factor in arguments]
        double = ir.F64Type.get()
        function_type = ir.FunctionType.get([double] * 2, [double])
        get_or_insert_function("__nv_dmul_rn", function_type, builder.mlir_gpu_module)
        builder.store_var(target, func.call([double], "__nv_dmul_rn", factors))

    return signature.return_type(a, b), generate_code


@intrinsic
def unify_range(typing_context: Any, start: Any, stop: Any) -> Any:
    """Return (start, stop, 1) in the 64-bit type of the items of `range(start, stop)`."""
    is_signed = typing_context.resolve_function_type(range, (start, stop), {}).args[0].signed
    item_type = types.int64 if is_signed else types.uint64

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        bounds = [_load_as(builder, bound, item_type) for bound in arguments]
        builder.store_var(target, (*bounds, arith.constant(builder.get_value_type(item_type), 1)))

    return types.UniTuple(item_type, 3)(start, stop), generate_code


@intrinsic
def load_item(typing_context: Any, container: Any, index: Any) -> Any:
    """Return `container[index]`, where no index is negative."""
    item_type = typing_context.resolve_function_type(
        operator.getitem, (container, index), {}
    ).return_type

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        if not isinstance(container, types.Array) or isinstance(item_type, types.Array):
            builder.lower_getitem_expr_assign(target, *arguments)
            return
        if isinstance(index, types.BaseTuple):
            indices = builder.load_var(arguments[1])
        else:
            indices = [_load_as(builder, arguments[1], types.int64)]
        item = memref.load(builder.load_var(arguments[0]), [*map(index_of, indices)])
        builder.store_var(target, builder.from_storage(item_type, item))

    return item_type(container, index), generate_code


@intrinsic
def allocate_zeros(typing_context: Any, example: Any) -> Any:
    """Return `REGISTER_COUNT` zeros of the type of `example`, in the caller's frame."""
    item_type = types.unliteral(example)

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        word = builder.get_storage_type(item_type)
        with builder.alloca_insertion_point():
            words = memref.alloca(ir.MemRefType.get([REGISTER_COUNT], word), [], [])
        for index in range(REGISTER_COUNT):
            memref.store(constant(0, word), words, [index_of(index)])
        array_type = builder.get_value_type(builder.get_numba_type(target))
        builder.store_var(target, memref.cast(array_type, words))

    return types.Array(item_type, 1, "C")(example), generate_code


def _define_rounding(operation: Callable[[Any], Any]) -> Any:
    @intrinsic
    def round_number(typing_context: Any, number: Any) -> Any:
        return types.float64(number), _lower_with(lambda _, value: operation(value))

    return round_number


# Those of `libdevice` clash with the declarations that a floor division of floats adds.
ceil, floor, trunc = map(_define_rounding, (math.ceil, math.floor, math.trunc))
