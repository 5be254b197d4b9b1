"""Named tuples as single values.

numba-cuda-mlir passes a tuple as one parameter for each leaf. A kernel's data has about a hundred
leaves and reaches every function, which would dominate the compile time.
"""

import hashlib
from typing import Any

from numba_cuda_mlir import extending, models
from numba_cuda_mlir._mlir.dialects import builtin, llvm
from numba_cuda_mlir.lowering_utilities import memref_descriptor_type
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.typing.templates import AttributeTemplate


class CompactTuple(types.Type):
    """The named tuple `source` as an LLVM struct. Only its attributes can be read."""

    def __init__(self, source: Any) -> None:
        self.source = source
        super().__init__(f"Compact{hashlib.sha256(source.name.encode()).hexdigest()[:12]}")

    @property
    def key(self) -> Any:
        return self.source


def _get_compact_type(type_: Any) -> Any:
    if isinstance(type_, types.BaseNamedTuple):
        return CompactTuple(type_)
    if isinstance(type_, types.BaseTuple):
        return types.BaseTuple.from_types([*map(_get_compact_type, type_)])
    return type_


def _get_field_type(type_: Any) -> Any:
    """Return the LLVM type that stores `type_` inside a struct."""
    if isinstance(type_, types.BaseTuple):
        return llvm.StructType.get_literal([*map(_get_field_type, type_)])
    if isinstance(type_, types.Array):
        return memref_descriptor_type(type_.ndim)
    return models.mlir_data_manager.lookup(type_).get_value_type()


def _pack_value(type_: Any, value: Any) -> Any:
    if isinstance(type_, types.Array):
        return builtin.unrealized_conversion_cast([_get_field_type(type_)], [value])
    if not isinstance(type_, types.BaseTuple):
        return value
    struct = llvm.UndefOp(_get_field_type(type_)).result
    for index, item in enumerate(map(_pack_value, type_, value)):
        struct = llvm.insertvalue(struct, item, [index])
    return struct


def _read_field(builder: Any, struct_type: Any, struct: Any, index: int) -> Any:
    type_ = struct_type[index]
    field = llvm.extractvalue(_get_field_type(type_), struct, [index])
    if isinstance(type_, types.Array):
        return builtin.unrealized_conversion_cast([builder.get_value_type(type_)], [field])
    if isinstance(type_, types.BaseTuple) and not isinstance(type_, types.BaseNamedTuple):
        return tuple(_read_field(builder, type_, field, item) for item in range(len(type_)))
    return field


@extending.register_model(CompactTuple)
class _CompactTupleModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: CompactTuple) -> None:
        super().__init__(manager, type_, _get_field_type(type_.source))


@extending.typing_registry.register_attr
class _CompactTupleAttributes(AttributeTemplate):
    key = CompactTuple

    def generic_resolve(self, type_: CompactTuple, name: str) -> Any:
        return _get_compact_type(type_.source[type_.source.fields.index(name)])


@extending.lowering_registry.lower_getattr_generic(CompactTuple)
def _lower_attribute(context: Any, builder: Any, target: Any, owner: Any, name: str) -> None:
    source = builder.get_numba_type(owner).source
    field = _read_field(builder, source, builder.load_var(owner), source.fields.index(name))
    builder.store_var(target, field)


@extending.intrinsic
def make_compact(typing_context: Any, named_tuple: Any) -> Any:
    """Return `named_tuple` as a `CompactTuple`."""

    def generate_code(builder: Any, target: Any, arguments: list, keywords: list) -> None:
        builder.store_var(target, _pack_value(named_tuple, builder.load_var(arguments[0])))

    return CompactTuple(named_tuple)(named_tuple), generate_code


extending.refresh_registries(include_uninitialized_cuda=False)
