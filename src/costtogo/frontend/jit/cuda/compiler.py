"""Compile a matrix-free kernel with numba-cuda-mlir, for one argument layout. It needs no GPU."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba_cuda_mlir import compiler, cuda
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.np.numpy_support import from_dtype

from costtogo.frontend.jit.cuda import arithmetic, intrinsics, primitives
from costtogo.frontend.jit.cuda.arguments import Layout
from costtogo.frontend.jit.cuda.conversion import FunctionConverter

# A converted function returns its result as the first item of a tuple.
_KERNEL = """
def kernel({parameters}):
    lanes = open_lanes({grid})[0]
    run_kernel(({arguments}lanes))
    close_lane(lanes)
"""


class Kernel(NamedTuple):
    """A Python function of 64-bit words that numba-cuda-mlir can compile, and their types."""

    function: Any
    parameter_types: tuple


def compile_cubin(kernel: Kernel, capability: tuple[int, int]) -> tuple[str, bytes]:
    """Return the symbol and the machine code of `kernel`, for the compute `capability`."""
    result = compile_kernel(kernel, capability)
    return result.func_name, bytes(result.cubin)


def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> Any:
    """Return numba-cuda-mlir's result. Link-time optimization drops the callees once inlined."""
    dispatcher = cuda.jit(cc=capability, lto=True)(kernel.function)
    return compiler.compile_result(dispatcher, kernel.parameter_types)


@functools.cache
def _get_converter() -> FunctionConverter:
    """Return the converter, which all models share so that they share the sinks' functions."""
    return FunctionConverter(arithmetic.SUBSTITUTES | primitives.SUBSTITUTES)


def make_kernel(run_kernel: Any, layout: Layout) -> Kernel:
    """Return a kernel that rebuilds the argument of `run_kernel`, whose last item is a `Grid`."""
    convert = _get_converter().convert_global
    scope = {
        "__name__": __name__,
        "run_kernel": convert(run_kernel),
        "open_lanes": convert(primitives.open_lanes),
        "close_lane": convert(primitives.close_lane),
        "build_array": intrinsics.build_array,
        "build_named_tuple": intrinsics.build_named_tuple,
    }
    parameters: dict[str, Any] = {}

    def add_parameter(type_: Any) -> str:
        parameters[name := f"word_{len(parameters)}"] = type_
        return name

    def add_global(value: Any) -> str:
        scope[name := f"global_{len(scope)}"] = value
        return name

    def format_items(count: int) -> str:
        return "".join(f"{format_node(*next(nodes))}, " for _ in range(count))

    def format_node(kind: Any, size: int) -> str:
        if isinstance(kind, np.dtype):
            pointer = add_parameter(types.CPointer(from_dtype(kind)))
            shape = "".join(f"{add_parameter(types.int64)}, " for _ in range(size))
            return f"build_array({pointer}, ({shape}))"
        if kind is tuple:
            return f"({format_items(size)})"
        if issubclass(kind, tuple):
            return f"build_named_tuple({add_global(kind)}, ({format_items(size)}))"
        word = add_parameter(types.float64 if issubclass(kind, float) else types.int64)
        return f"{add_global(np.dtype(kind).type)}({word})"

    nodes = iter(layout)
    _, item_count = next(nodes)
    arguments, grid = format_items(item_count - 1), format_node(*next(nodes))
    exec(_KERNEL.format(parameters=", ".join(parameters), arguments=arguments, grid=grid), scope)
    return Kernel(scope["kernel"], tuple(parameters.values()))
