"""The values and actions of one stage, with bounds that are computed for the states asked for."""

from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.runtime.arrays import EPSILON


class ErrorRadius(NamedTuple):
    """The error of a value v is at most `absolute` + `relative` * |v - `center`|."""

    absolute: float
    relative: float = 0.0
    center: float = 0.0


class CompactTable:
    """Like `ValueBounds`, but `policy` holds the entries of a `MatrixFreeOperator`'s policy.

    The values of terminal states, and infinite values, are exact.
    """

    def __init__(self, values: np.ndarray, policy: np.ndarray, radius: ErrorRadius) -> None:
        self.values, self.policy, self.radius = values, policy, radius

    @property
    def lower(self) -> Any:
        """A certified lower bound on each value. It is computed when it is indexed."""
        return _Bounds(self, -1)

    @property
    def upper(self) -> Any:
        """A certified upper bound on each value. It is computed when it is indexed."""
        return _Bounds(self, 1)


class _Bounds(NamedTuple):
    table: CompactTable
    side: int

    def __getitem__(self, index: Any) -> np.ndarray:  # type: ignore[override]
        values, (absolute, relative, center) = self.table.values[index], self.table.radius
        with np.errstate(invalid="ignore"):
            radius = absolute + relative * np.abs(values - center) + 2 * EPSILON * np.abs(values)
            is_exact = (self.table.policy[index] == TERMINAL) | np.isinf(values)
            return np.where(is_exact, values, values + self.side * radius)
