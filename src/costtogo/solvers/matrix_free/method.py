"""Modified policy iteration in two vectors, with as many policy sweeps as are worth their cost."""

import math
from typing import Any

import numpy as np

from costtogo.solvers.iterative.base import IterativeMethod
from costtogo.solvers.matrix_free.operator import MatrixFreeOperator, Vector

# Policy sweeps end once they reduce the span of the residual by this factor, or once they have cost
# this many backups.
_REDUCTION, _BACKUP_COSTS = 0.1, 4
_MIN_SWEEP_LIMIT, _MAX_SWEEP_LIMIT = 8, 200
# Once a sweep reduces the span by less than this factor, the chain may be periodic. Mixing in the
# previous values makes it aperiodic.
_SLOW_RATE, _DAMPING = 0.995, 0.2
# A flat residual, which changes only by the discount, makes the values drift until another action
# is better, or forever. The method then jumps ahead by ever more sweeps, and stalls after the last.
_FLAT_SPAN, _FLAT_MEAN, _MIN_SIGNAL = 1e-6, 1e-10, 1000
_JUMP_FACTOR, _MAX_JUMP = 8.0, 2.0**30


class SweepingPolicyIteration(IterativeMethod[MatrixFreeOperator]):
    """v <- T v, then up to `sweep_limit` sweeps of the greedy policy. None selects the limit."""

    v: Vector
    Tv: Vector

    def __init__(self, bellman: MatrixFreeOperator, sweep_limit: int | None) -> None:
        super().__init__(bellman)
        space = bellman.space
        backup_cost, sweep_cost = map(space.estimate_step_outcomes, (True, False))
        cost_limit = _BACKUP_COSTS * backup_cost / max(sweep_cost, 1.0)
        cost_limit = min(max(cost_limit, _MIN_SWEEP_LIMIT), _MAX_SWEEP_LIMIT)
        self._reduction = _REDUCTION if sweep_limit is None else 0.0
        self._sweep_limit = int(cost_limit) if sweep_limit is None else sweep_limit
        self._is_relative = space.signature.objective.criterion == "average"
        self.damping, self.sweep_count = 0.0, 0
        self._mean_residual, self._is_flat, self._jump = math.nan, False, _JUMP_FACTOR

    def run_iteration(self, residual_tolerance: float) -> None:
        previous_span, previous_count = self.residual.span, self.sweep_count
        super().run_iteration(residual_tolerance)
        span, step_count = self.residual.span, self.sweep_count - previous_count + 1
        is_slow = previous_span * _SLOW_RATE**step_count < span <= previous_span * (1 + _FLAT_SPAN)
        discount, noise = self.bellman.discount, self.bellman.get_rounding_bound(self.residual)
        decay = discount**step_count
        if self.damping:
            decay = (discount + self.damping * (1 - discount)) ** (step_count - 1)
        is_continuous = self.bellman.space.signature.is_continuous
        # The span of a periodic residual is flat too, and a jump would amplify it.
        self._is_flat = (
            bool(self.damping or is_continuous)
            and (self._jump < _MAX_JUMP or 1 - discount < 1 / _MAX_JUMP)
            and span > _MIN_SIGNAL * noise
            and abs(span - decay * previous_span) <= _FLAT_SPAN * span + noise
            and self._update_mean_residual(decay) <= _FLAT_MEAN * span + noise
        )
        if is_slow and not is_continuous:
            self.damping = _DAMPING

    def compute_next_values(self, residual_tolerance: float) -> Vector:
        residual = self.residual
        v, spare = (self.v, self.Tv) if self.damping or self._is_flat else (self.Tv, self.v)
        if self._is_flat:
            max_jump = 1 / max(1 - self.bellman.discount, 1 / _MAX_JUMP)
            self._jump, self._mean_residual = _JUMP_FACTOR * self._jump, math.nan
            jump = min(self._jump, max_jump)
            drift = jump * (residual.low + residual.high) / 2 * self._is_relative
            v, spare = self.bellman.sweep_policy(v, self.policy, spare, 1 - jump, drift), v
        shift = (residual.Tv_min + residual.Tv_max) / 2 * self._is_relative
        target_span = max(
            self._reduction * residual.span, residual_tolerance * bool(self._reduction)
        )
        for _ in range(max(self._sweep_limit, bool(self.damping))):
            v, spare = self.bellman.sweep_policy(v, self.policy, spare, self.damping, shift), v
            self.sweep_count, shift = self.sweep_count + 1, 0.0
            if v.residual.span <= target_span:
                break
        self._spare = spare
        return v

    def apply_backup(self) -> Vector:
        return self.bellman.apply_backup(self.v, self.policy, self._spare)

    def _update_mean_residual(self, decay: float) -> float:
        """Return its change. The extremes alone also stay put while values spread along a path."""
        Tv_mean, v_mean = (np.mean(self.bellman.download_values(v)) for v in (self.Tv, self.v))
        previous_mean, self._mean_residual = self._mean_residual, float(Tv_mean - v_mean)
        return abs(self._mean_residual - decay * previous_mean)

    @property
    def is_stalled(self) -> bool:
        return self._is_flat and self._jump >= _MAX_JUMP

    def get_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what `set_state` needs to continue from this iterate: scalars, and arrays."""
        scalars = {"iterations": self.iteration_count, "sweeps": self.sweep_count}
        settings = {"damping": self.damping, "jump": self._jump}
        return scalars | settings, {"values": self.bellman.download_values(self.v)}

    def set_state(self, scalars: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Continue from a result of `get_state`."""
        self.iteration_count, self.sweep_count = scalars["iterations"], scalars["sweeps"]
        self.damping, self._jump, self._spare = scalars["damping"], scalars["jump"], self.Tv
        self.bellman.launcher.device.write_array(self.v.array, arrays["values"])
        self.Tv = self.apply_backup()
        self.residual = self.bellman.compute_residual(self.v, self.Tv)
