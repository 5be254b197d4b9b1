"""Maxima that each lane keeps in registers, and merges into those of the launch when it ends."""

import math
from typing import Any

from costtogo.frontend.jit.matrix_free.cpu_primitives import Lanes, atomic_max
from costtogo.runtime.kernels import inline_function

MAXIMUM_COUNT = 10


@inline_function
def reset_maxima(maxima: Any) -> None:
    """Set each of a lane's `maxima` to -inf."""
    for index in range(MAXIMUM_COUNT):
        maxima[index] = -math.inf


@inline_function
def raise_maximum(maxima: Any, index: int, value: float) -> None:
    """Raise `maxima[index]` to `value`, unless that is NaN."""
    maxima[index] = value if value > maxima[index] else maxima[index]


@inline_function
def merge_maxima(maxima: Any, lanes: Lanes) -> None:
    """Raise the maxima of the launch to a lane's `maxima`."""
    for index in range(MAXIMUM_COUNT):
        if maxima[index] > lanes.maxima[index]:
            atomic_max(lanes.maxima, index, maxima[index])
