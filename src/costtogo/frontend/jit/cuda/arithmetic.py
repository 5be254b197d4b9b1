"""The CUDA versions of the scalar functions that translated code calls."""

import math
from typing import Any

import numpy as np
from numba_cuda_mlir.cuda import libdevice

from costtogo.frontend.jit import native
from costtogo.frontend.jit.cuda import intrinsics


def add_with_overflow(a: int, b: int) -> tuple[int, bool]:
    """Return the wrapped sum, and whether it overflowed."""
    result = a + b
    return result, ((a ^ result) & (b ^ result)) < 0


def subtract_with_overflow(a: int, b: int) -> tuple[int, bool]:
    """Return the wrapped difference, and whether it overflowed."""
    result = a - b
    return result, ((a ^ b) & (a ^ result)) < 0


def multiply_with_overflow(a: int, b: int) -> tuple[int, bool]:
    """Return the wrapped product, and whether it overflowed."""
    result = a * b
    return result, libdevice.mul64hi(a, b) != result >> 63


def is_unlikely(condition: bool) -> bool:
    """Return `condition`. A GPU does not predict branches."""
    return condition


def compute_sign(number: Any) -> Any:
    """Return `np.sign(number)`, in the type of `number`."""
    return 1 if number > 0 else -1 if number < 0 else abs(number)


def compute_gcd(a: int, b: int) -> int:
    """Return `math.gcd(a, b)` for non-negative `a` and `b`."""
    while b:
        a, b = b, a % b
    return a


SUBSTITUTES: dict[Any, Any] = {
    native.add_with_overflow: add_with_overflow,
    native.subtract_with_overflow: subtract_with_overflow,
    native.multiply_with_overflow: multiply_with_overflow,
    native.is_unlikely: is_unlikely,
    native.fma: libdevice.fma,
    native.pow: libdevice.pow,
    math.gcd: compute_gcd,
    np.sign: compute_sign,
    np.ceil: intrinsics.ceil,
    np.fabs: math.fabs,
    np.floor: intrinsics.floor,
    np.rint: libdevice.rint,
    np.sqrt: math.sqrt,
    np.trunc: intrinsics.trunc,
    np.isfinite: math.isfinite,
    np.isinf: math.isinf,
    np.isnan: math.isnan,
}
