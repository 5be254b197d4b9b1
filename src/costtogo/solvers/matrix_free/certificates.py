"""Each infinite-horizon criterion's error bounds from one matrix-free backup."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.runtime.arrays import EPSILON
from costtogo.solvers.bellman.error_bounds import compute_span_bounds
from costtogo.solvers.driver import Assessment
from costtogo.solvers.iterative.underflow import UNDERFLOW_THRESHOLD
from costtogo.solvers.matrix_free import UnsupportedError
from costtogo.solvers.matrix_free.method import SweepingPolicyIteration
from costtogo.solvers.matrix_free.tables import CompactTable, ErrorRadius

_BATCH_SIZE = 2**20


class Certificate(ABC):
    """A stopping rule for `method`, which also keeps the bounds of its latest iterate."""

    stall_causes: ClassVar[str]

    radius: ErrorRadius
    is_tight: bool  # the bounds meet the tolerance relative to each state's value
    is_acceptable: bool  # they meet it relative to the largest value, or to the rewards

    def __init__(self, method: SweepingPolicyIteration, tolerance: float) -> None:
        """Prepare for a new `method`, or raise UnsupportedError if the bounds do not apply."""
        self._method, self._bellman, self._tolerance = method, method.bellman, tolerance

    @abstractmethod
    def assess_iterate(self) -> Assessment:
        """Bound the values from the method's latest backup."""

    @abstractmethod
    def make_table(self, states: slice = slice(None)) -> CompactTable:
        """Return the bounds of `states`. For all states, this overwrites the method's vectors."""

    def _download_slice(self, array: object, states: slice) -> np.ndarray:
        contents = self._bellman.launcher.device.download_array(array[states])  # type: ignore[index]
        return contents if states == slice(None) else contents.copy()


class DiscountedCertificate(Certificate):
    """MacQueen's bounds, around T v plus a constant."""

    stall_causes = "the discount is too close to 1"

    def assess_iterate(self) -> Assessment:
        residual, tolerance = self._method.residual, self._tolerance
        span = compute_span_bounds(self._bellman, residual)
        self._shift, width = (span.lower_offset + span.upper_offset) / 2, span.width
        self.radius = ErrorRadius(width / 2 + 2 * EPSILON * abs(self._shift))
        low, high = residual.Tv_min + self._shift, residual.Tv_max + self._shift
        max_abs, min_abs = max(high, -low), max(low, -high)
        scale = max(max_abs, self._bellman.gross_size, UNDERFLOW_THRESHOLD)
        self.is_acceptable = width <= tolerance * scale
        if not min_abs > 0:
            min_abs = self._compute_min_abs() if self.is_acceptable else 0.0
        self.is_tight = width <= tolerance * (min_abs - width / 2)
        is_converged = self.is_tight or width <= 2 * span.rounding
        target_width = max(tolerance * min_abs, span.rounding)
        return Assessment(width, is_converged, (1 - self._bellman.discount) * target_width / 2)

    def _compute_min_abs(self) -> float:
        values, policy = self._bellman.to_arrays(self._method.Tv, self._method.policy)
        return min(
            np.abs(values[batch] + self._shift).min(where=policy[batch] != TERMINAL, initial=np.inf)
            for batch in iterate_batches(values.size)
        )

    def make_table(self, states: slice = slice(None)) -> CompactTable:
        values = self._download_slice(self._method.Tv.array, states)
        policy = self._download_slice(self._method.policy, states)
        for batch in iterate_batches(values.size):
            values[batch] += np.where(policy[batch] == TERMINAL, 0.0, self._shift)
        return CompactTable(values, policy, self.radius)


class TotalCertificate(Certificate):
    """Scaling bounds around v, which need every step to cost."""

    stall_causes = "a state cannot reach a terminal state, so that its value is infinite"

    def __init__(self, method: SweepingPolicyIteration, tolerance: float) -> None:
        super().__init__(method, tolerance)
        residual, maxima = method.residual, self._bellman.space.maxima[0]
        # T 0 holds each state's best one-step reward.
        self._min_cost = -residual.Tv_max - self._bellman.get_rounding_bound(residual)
        if not self._bellman.has_terminal_states:
            raise UnsupportedError("total reward in a model without a terminal state")
        if not self._bellman.space.sums[0, discovery_sink.PAIR_COUNT]:
            self._min_cost = 1.0  # every state is terminal
        if not self._min_cost > 0:
            raise UnsupportedError("total reward unless every step has a positive expected cost")
        self._center = float(maxima[discovery_sink.MAX_TERMINAL_REWARD])
        spread = min(abs(self._center), self._center + maxima[discovery_sink.MAX_TERMINAL_COST])
        self._target = tolerance / (2 + 2 * spread / self._min_cost) / (1 + tolerance)

    def assess_iterate(self) -> Assessment:
        residual = self._method.residual
        rounding = self._bellman.get_rounding_bound(residual)
        error = residual.sup_norm + rounding
        # At first, v lacks the terminal rewards.
        is_bounded = error < self._min_cost / 2 and self._method.iteration_count > 0
        relative = error / (self._min_cost - error) * (1 + 8 * EPSILON) if is_bounded else 0.0
        self.radius = ErrorRadius(0.0 if is_bounded else math.inf, relative, self._center)
        self.is_tight = is_bounded and relative <= self._target
        self.is_acceptable = self.is_tight or (
            is_bounded
            and 2 * relative * (abs(self._center) + residual.v_norm)
            <= self._tolerance * residual.v_norm
        )
        is_converged = self.is_tight or (self._method.iteration_count > 0 and error <= 2 * rounding)
        return Assessment(error, is_converged, max(self._target * self._min_cost, rounding) / 2)

    def make_table(self, states: slice = slice(None)) -> CompactTable:
        values = self._download_slice(self._method.v.array, states)
        return CompactTable(values, self._download_slice(self._method.policy, states), self.radius)


class GainCertificate(Certificate):
    """Odoni's bounds on a gain that all states share."""

    stall_causes = "the gain differs between states, or the model mixes too slowly"

    def __init__(self, method: SweepingPolicyIteration, tolerance: float) -> None:
        super().__init__(method, tolerance)
        if self._bellman.has_terminal_states:
            raise UnsupportedError("average reward in a model with terminal states")

    def assess_iterate(self) -> Assessment:
        residual, bellman, tolerance = self._method.residual, self._bellman, self._tolerance
        rounding = bellman.get_rounding_bound(residual) + 4 * EPSILON * residual.sup_norm
        gain, width = (residual.low + residual.high) / 2, residual.span + 2 * rounding
        self._gain = gain / bellman.duration
        self.radius = ErrorRadius(width / 2 / bellman.duration)
        self.is_tight = width <= tolerance * (abs(gain) - width / 2)
        self.is_acceptable = width <= tolerance * max(bellman.max_abs_reward, UNDERFLOW_THRESHOLD)
        is_converged = self.is_tight or width <= 4 * rounding
        return Assessment(width, is_converged, max(tolerance * abs(gain), rounding) / 2)

    def make_table(self, states: slice = slice(None)) -> CompactTable:
        policy = self._download_slice(self._method.policy, states)
        return CompactTable(np.broadcast_to(self._gain, policy.size), policy, self.radius)


CERTIFICATES: dict[str, type[Certificate]] = {
    "discounted": DiscountedCertificate,
    "total": TotalCertificate,
    "average": GainCertificate,
}


def iterate_batches(size: int) -> Iterator[slice]:
    """Cover `range(size)` with slices that keep NumPy's temporary arrays small."""
    return (slice(begin, begin + _BATCH_SIZE) for begin in range(0, size, _BATCH_SIZE))
