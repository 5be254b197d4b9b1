"""The `BellmanOperator` of an MDP whose transition matrix is stored.

A vector is a float64 array, and a policy is a uint32 array with one state-action pair per state.
"""

from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from costtogo.model.sparse_mdp import SparseMDP
from costtogo.runtime import memory
from costtogo.runtime.arrays import EMPTY_FLOATS, compute_sup_norm
from costtogo.runtime.threads import map_slices, parallel_for
from costtogo.solvers.bellman import kernels
from costtogo.solvers.bellman.action_elimination import GROUP_SIZE, ActionEliminationCache
from costtogo.solvers.bellman.error_bounds import UNDERFLOW_ERROR
from costtogo.solvers.bellman.protocol import BellmanOperator
from costtogo.solvers.bellman.residual import BellmanResidual
from costtogo.solvers.graph.ordering import find_zero_reward_absorbing_states
from costtogo.solvers.linear.policy_matrix import PolicyMatrix

_SHORT_ROW_LENGTH = 5
_STATE_OVERHEAD = 80  # fixed cost of one state, in matrix entries read


class _KernelCall(NamedTuple):
    kernel: Any
    arguments: tuple  # those specific to this kernel
    work: int  # estimated cost of a backup of all states


class SparseBellmanOperator:
    """The operator T of one MDP and discount factor. Action elimination keeps backups exact."""

    supports_matrix_methods = True

    def __init__(self, process: SparseMDP, discount: float) -> None:
        self.process, self.discount = process, discount
        n, n_pairs = process.n_states, process.n_pairs
        # Skipping a single pair saves nothing if its row is shared or very short.
        self._has_shared_rows = 2 * process.rows.n_rows <= n_pairs
        is_short = process.mean_row_length <= _SHORT_ROW_LENGTH and process.rows.n_rows <= n_pairs
        self.skips_pairs = not (self._has_shared_rows or is_short)
        self._skips_groups = self._has_shared_rows and n_pairs >= 3 * GROUP_SIZE * n

    def make_zero_vector(self) -> np.ndarray:
        """Return a zero for each state."""
        return np.zeros(self.process.n_states)

    def make_initial_policy(self) -> np.ndarray:
        """Return the policy that takes the first pair of every state."""
        return self.process.pairs.state_indptr[:-1].copy()

    def apply_backup(
        self,
        v: np.ndarray,
        policy: np.ndarray,
        states: range | None = None,
        incumbent_q: np.ndarray = EMPTY_FLOATS,
    ) -> np.ndarray:
        """Return T v on `states` (default: all), and make `policy` greedy there, in place.

        A tie keeps the incumbent pair. `incumbent_q` optionally gives the Q-values of `policy`.
        """
        n = self.process.n_states
        if not (states := range(n) if states is None else states):
            return np.empty(0)
        covers_all_states = len(states) == n
        pairs, Tv = self.process.pairs, memory.allocate_empty(n)
        discount = self.discount if not covers_all_states or v[-1] or v.any() else 0.0
        if not discount or (covers_all_states and self._has_shared_rows):
            call = self._select_expectation_kernel(
                v, self._compute_expectations(v) if discount else EMPTY_FLOATS, covers_all_states
            )
        else:
            call = self._select_row_kernel(v, incumbent_q, covers_all_states)
        arguments = pairs, discount, *call.arguments, policy, Tv
        work = int(call.work * len(states) / n)
        read_count = parallel_for(
            call.kernel, states, work, *arguments, cumulative_work=pairs.state_indptr
        )
        if call.kernel is not kernels.backup_all_pairs:
            Tv_norm = max(map_slices(compute_sup_norm, Tv))
            self._elimination_cache.record_backup(Tv_norm, sum(read_count))
        return Tv if covers_all_states else Tv[states.start : states.stop].copy()

    def apply_policy(self, v: np.ndarray, policy: np.ndarray, sweep_count: int = 1) -> np.ndarray:
        """Apply v <- r + discount * P v under `policy` `sweep_count` times. `v` must be finite."""
        self._policy_matrix.set_policy(policy)
        for _ in range(sweep_count):
            v, _ = self._policy_matrix.apply_policy(v)
        return v

    def compute_residual(self, v: np.ndarray, Tv: np.ndarray) -> BellmanResidual:
        """Summarize `Tv` - `v` in one pass."""
        return BellmanResidual.from_values(v, Tv)

    def get_rounding_bound(self, residual: BellmanResidual) -> float:
        """Return a bound on the rounding error of each entry of T v - v."""
        scale = residual.rounding_scale + self.process.max_reward_cancellation
        return 3 * self.process.roundoff * scale + UNDERFLOW_ERROR

    def find_absorbing_states(self, max_rewards: np.ndarray) -> np.ndarray:
        """Return the absorbing states with reward 0, given each state's largest reward."""
        return find_zero_reward_absorbing_states(self.process, np.flatnonzero(max_rewards == 0))

    def compute_min_abs(self, v: np.ndarray, shift: float, excluded_states: np.ndarray) -> float:
        """Return min |`v` + `shift`| over the states other than `excluded_states`."""
        shifted_v = v + shift
        shifted_v[excluded_states] = np.inf
        return float(np.abs(shifted_v, out=shifted_v).min())

    def to_arrays(self, v: np.ndarray, policy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `v` and `policy` themselves."""
        return v, policy

    def replace_process(self, process: SparseMDP) -> "SparseBellmanOperator":
        """Return an operator of the same kind and discount for `process`."""
        return SparseBellmanOperator(process, self.discount)

    def add_rounding_to_rewards(self, roundoff: float) -> "SparseBellmanOperator":
        """Return the operator whose rewards are higher by `roundoff` times their rounding scale."""
        reward = self.process.pairs.reward + roundoff * self._compute_reward_scales()
        return self.replace_process(self.process.replace_rewards(reward))

    def _compute_reward_scales(self) -> np.ndarray:
        return self.process.compute_gross_rewards()

    def may_cancel(self, v: np.ndarray) -> bool:
        """Return whether backups from `v` may add terms of opposite signs. NaN is ignored."""
        reward = self.process.pairs.reward
        has_positive = max(reward.max(), np.nanmax(v)) > 0
        has_negative = min(reward.min(), np.nanmin(v)) < 0
        return (has_positive and has_negative) or self.process.reward_cancellation.size > 0

    @cached_property
    def _policy_matrix(self) -> PolicyMatrix:
        return PolicyMatrix(self.process, self.discount)

    def _select_expectation_kernel(
        self, v: np.ndarray, expectations: np.ndarray, covers_all_states: bool
    ) -> _KernelCall:
        process = self.process
        if not (covers_all_states and self._skips_groups):
            return _KernelCall(
                kernels.backup_all_pairs,
                (process.rows, EMPTY_FLOATS, expectations),
                process.n_pairs,
            )
        work = self._elimination_cache.read_count + _STATE_OVERHEAD * v.size
        return _KernelCall(
            kernels.backup_candidate_groups,
            (expectations, self._elimination_cache.update_bounds(v)),
            work,
        )

    def _select_row_kernel(
        self, v: np.ndarray, incumbent_q: np.ndarray, covers_all_states: bool
    ) -> _KernelCall:
        process, rows, n_pairs = self.process, self.process.rows, self.process.n_pairs
        if not (covers_all_states and self.skips_pairs and n_pairs > v.size):
            work = n_pairs + rows.estimate_work(n_pairs * process.mean_row_length)
            return _KernelCall(kernels.backup_all_pairs, (rows, v, EMPTY_FLOATS), work)
        arguments = (
            rows,
            v,
            incumbent_q,
            self._elimination_cache.update_bounds(v),
            process.max_action_count,
        )
        work = n_pairs + rows.estimate_work(
            self._elimination_cache.read_count * process.mean_row_length
        )
        return _KernelCall(kernels.backup_candidate_pairs, arguments, work)

    @cached_property
    def _elimination_cache(self) -> ActionEliminationCache:
        return ActionEliminationCache(self.process, self.discount, self._skips_groups)

    def _compute_expectations(self, v: np.ndarray, row_range: range | None = None) -> np.ndarray:
        rows, expectations = self.process.rows, self._expectation_buffer
        row_range = range(rows.n_rows) if row_range is None else row_range
        work = int(len(row_range) * self.process.mean_row_length)
        parallel_for(kernels.compute_row_expectations, row_range, work, rows, v, expectations)
        return expectations

    @cached_property
    def _expectation_buffer(self) -> np.ndarray:
        return memory.allocate_empty(self.process.rows.n_rows)

    def compute_q(self, v: np.ndarray, pair_range: range | None = None) -> np.ndarray:
        """Return the Q-values under `v` of the pairs in `pair_range` (default: all)."""
        pair_range = range(self.process.n_pairs) if pair_range is None else pair_range
        pairs, pair_slice = self.process.pairs, slice(pair_range.start, pair_range.stop)
        if not self.discount:
            return pairs.reward[pair_slice].copy()
        if pairs.row.size == 0:
            return (
                pairs.reward[pair_slice]
                + self.discount * self._compute_expectations(v, pair_range)[pair_slice]
            )
        rows = pairs.row[pair_slice]
        expectations = self._compute_expectations(v, range(int(rows.min()), int(rows.max()) + 1))
        return pairs.reward[pair_slice] + self.discount * expectations[rows]

    def apply_gauss_seidel(
        self,
        v: np.ndarray,
        policy: np.ndarray,
        order: np.ndarray,
        eliminate_self_loops: bool = True,
    ) -> None:
        """Back up the states in `order`, updating `v` and `policy` in place (Gauss-Seidel).

        With `eliminate_self_loops`, a pair is valued as if repeated until the state changes. A
        transition to a state whose `v` is -inf, meaning unknown, counts as a self-loop.
        """
        model = self.process.pairs, self.process.rows, self.discount
        kernels.apply_gauss_seidel(order, *model, eliminate_self_loops, v, policy)


def supports_matrix_methods(bellman: BellmanOperator) -> TypeGuard[SparseBellmanOperator]:
    """Return whether `bellman` declares the capability that the stored-matrix algorithms need."""
    return bellman.supports_matrix_methods
