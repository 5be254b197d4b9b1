"""Summary statistics of the Bellman residual T v - v, for error bounds and stopping rules."""

import math
from typing import NamedTuple

import numpy as np

from costtogo.runtime.arrays import FloatArray, Index
from costtogo.runtime.kernels import inline_function, kernel
from costtogo.runtime.threads import map_slices

_MAX_INT64 = 2**63 - 1


class BellmanResidual(NamedTuple):
    """Extremes of T v - v, T v and |v|. All fields are NaN if any value is not finite."""

    low: float  # min(T v - v); `high` is the maximum
    high: float
    Tv_min: float
    Tv_max: float
    v_norm: float  # max |v|

    @classmethod
    def from_values(cls, v: np.ndarray, Tv: np.ndarray) -> "BellmanResidual":
        """Summarize the residual `Tv` - `v`."""
        low, high, Tv_min, Tv_max, v_norm = zip(*map_slices(_compute_extremes, v, Tv))
        if any(map(math.isnan, low)):
            return cls(*[math.nan] * 5)
        return cls(*map(float, (min(low), max(high), min(Tv_min), max(Tv_max), max(v_norm))))

    @property
    def span(self) -> float:
        """max(T v - v) - min(T v - v)"""
        return self.high - self.low

    @property
    def sup_norm(self) -> float:
        """max |T v - v|"""
        return max(self.high, -self.low)

    @property
    def Tv_norm(self) -> float:
        """max |T v|"""
        return max(self.Tv_max, -self.Tv_min)

    @property
    def rounding_scale(self) -> float:
        """The scale of the rounding error in T v - v. No relevant reward exceeds |T v| + |v|."""
        return self.Tv_norm + 2 * self.v_norm


@kernel
def _compute_extremes(v: FloatArray, Tv: FloatArray) -> tuple:
    """Compare integer sort keys, because LLVM does not vectorize float min and max reductions."""
    low = Tv_min = _MAX_INT64
    high = Tv_max = v_norm = -_MAX_INT64
    for state in range(v.size):
        Tv_key, residual_key = _to_sort_key(Tv[state]), _to_sort_key(Tv[state] - v[state])
        low, high = min(low, residual_key), max(high, residual_key)
        Tv_min, Tv_max = min(Tv_min, Tv_key), max(Tv_max, Tv_key)
        v_norm = max(v_norm, _to_sort_key(abs(v[state])))
    zero_or_nan = 0 * _from_sort_key(low) + 0 * _from_sort_key(high)
    return (
        _from_sort_key(low) + zero_or_nan,
        _from_sort_key(high) + zero_or_nan,
        _from_sort_key(Tv_min) + zero_or_nan,
        _from_sort_key(Tv_max) + zero_or_nan,
        _from_sort_key(v_norm) + zero_or_nan,
    )


@inline_function
def _to_sort_key(x: float) -> Index:
    """Map `x` to an order-preserving integer. A NaN sorts beyond one of the infinities."""
    return _flip_negative_bits(np.float64(x).view(np.int64))


@inline_function
def _from_sort_key(key: Index) -> float:
    return np.int64(_flip_negative_bits(key)).view(np.float64)


@inline_function
def _flip_negative_bits(bits: Index) -> Index:
    return bits ^ (bits >> 63 & _MAX_INT64)
