"""The bias of a matrix-free average-reward result, from its relative values."""

import numpy as np

from costtogo.errors import ConvergenceError
from costtogo.runtime import progress
from costtogo.solvers.matrix_free.operator import MatrixFreeOperator, Vector

# The factor on the values at which the rewards are negligible, relative to the largest reward.
_SCALE = 2.0**60
_DAMPING, _MAX_SWEEPS = 0.1, 1_000_000


def compute_bias(
    bellman: MatrixFreeOperator, h: np.ndarray, policy: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return `h` minus its stationary mean under `policy`, which is the limit of P^n h.

    The operator applies P to a multiple of `h` that is so large that the rewards vanish beside it.
    """
    if not (spread := float(np.ptp(h))):
        return np.zeros(h.size)
    factor = _SCALE * max(bellman.max_abs_reward, spread) / spread
    v, table = bellman.launcher.device.upload_arrays((factor * h, policy))
    v, spare = Vector(v), bellman.make_zero_vector()
    with progress.report_progress("Computing the bias") as task:
        for sweep in range(_MAX_SWEEPS):
            v, spare = bellman.sweep_policy(v, table, spare, _DAMPING), v
            low, high = v.residual.Tv_min / factor, v.residual.Tv_max / factor
            if high - low <= tolerance * spread / 100:
                return h - (low + high) / 2
            if v.residual.sup_norm <= 1e-13 * factor * spread:  # each recurrent class has a mean
                return h - bellman.download_values(v) / factor
            task.update(sweep)
    raise ConvergenceError(f"The bias did not converge in {_MAX_SWEEPS:,} sweeps.")
