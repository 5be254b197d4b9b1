"""Temporary action elimination: cached Q-values let a backup skip pairs that cannot be greedy.

In each backup a Q-value increases by at most discount * max(v - previous v). The drift is the
running sum of these increases. A pair is tested again in every backup, unlike in the permanent
elimination of "A Test for Suboptimal Actions in Markovian Decision Problems" (abstract at
https://paperexplained.cn/articles/paper/detail/d61aee4528e48ce8fdbd1ec08a1a54138c4b1a1e).
"""

from typing import NamedTuple

import numpy as np

from costtogo.model.sparse_mdp import SparseMDP
from costtogo.runtime import memory
from costtogo.runtime.arrays import EPSILON, FloatBuffer, IndexBuffer
from costtogo.runtime.threads import map_slices
from costtogo.solvers.bellman.residual import BellmanResidual

GROUP_SIZE = 16  # pairs per cache entry in models with shared rows


class QUpperBounds(NamedTuple):
    """Upper bounds on Q-values that include rounding and need no access to transition rows."""

    cached_q: FloatBuffer  # last q of a pair (or maximum of a group) minus the drift at that time
    runner_up_q: FloatBuffer  # per state, the maximum of `cached_q` excluding `best_pair`
    best_pair: IndexBuffer
    drift: float
    cache_offset: float  # q <= cached_q + cache_offset
    reward_offset: float  # q <= reward + reward_offset


class ActionEliminationCache:
    """Q-values of earlier backups. The initial state is that after a backup of v = 0, so q = r."""

    def __init__(self, process: SparseMDP, discount: float, uses_groups: bool) -> None:
        self._process, self._discount, n = process, discount, process.n_states
        if uses_groups:
            cached_q = memory.allocate_full(process.n_pairs // GROUP_SIZE + n, np.inf)
        else:
            cached_q = memory.copy_array(process.pairs.reward)
        self._arrays = (
            cached_q,
            memory.allocate_full(n, np.inf),
            memory.allocate_full(n, 0, np.uint32),
        )
        self._previous_v, self._drift, self._max_norm = memory.allocate_full(n, 0.0), 0.0, 0.0
        self.read_count = process.n_pairs  # pairs read by the last backup

    def update_bounds(self, v: np.ndarray) -> QUpperBounds:
        """Advance the drift to `v`, and return the bounds for a backup of `v`."""
        _, max_increase, v_min, v_max, _ = BellmanResidual.from_values(self._previous_v, v)
        map_slices(np.copyto, self._previous_v, v)
        self._max_norm = max(self._max_norm, v_max, -v_min)
        scale = self._max_norm + abs(self._drift) + self._process.max_reward_cancellation
        self._drift += self._discount * max_increase + 8 * EPSILON * scale
        rounding = 16 * self._process.roundoff * scale
        offsets = self._drift + rounding, self._discount * v_max + rounding
        return QUpperBounds(*self._arrays, self._drift, *offsets)

    def record_backup(self, Tv_norm: float, read_count: int) -> None:
        """Record max |T v| and the number of pairs that the backup read."""
        self._max_norm, self.read_count = max(self._max_norm, Tv_norm), read_count
