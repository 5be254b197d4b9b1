"""Eliminate post-decision states, so that each becomes one shared row of the transition matrix.

For post-decision states, see W. B. Powell, "Approximate dynamic programming",
http://www.castlelab.princeton.edu/Research/Research-DP%20approximations.html.
"""

import dataclasses
import functools

import numpy as np

from costtogo.builder.matrix_builder import GrowableArray, ParallelAppender
from costtogo.errors import SizeLimitError
from costtogo.frontend.limits import Limits
from costtogo.model.mdp import MDP, InitialDistribution
from costtogo.model.sparse_mdp import Outcomes, SparseMDP, StateActionIndex, TransitionMatrix
from costtogo.runtime.arrays import EMPTY_FLOATS, EPSILON
from costtogo.runtime.memory import compute_elementwise, gather_elements
from costtogo.runtime.threads import WORK_PER_THREAD, get_thread_count, map_slices, run_jobs

_BATCH_ENTRIES, _FIRST_CHUNK_ROWS = 2_000_000, 256
# The allocator retains SciPy's temporary arrays for each thread, so only these few threads call it.
_MAX_THREADS, _POOL_NAME = 4, "composition"


class PostDecisionComposition:
    """Composes the noise draws that follow each post-decision state.

    The nodes are the decision states and the post-decision states. In the MDP `nodes`, an action
    leads to a post-decision state, from which `parts` draws lead to a decision state.
    """

    def __init__(self, nodes: MDP, parts: int, limits: Limits) -> None:
        process, rows = nodes.process, nodes.process.rows

        def get_successors(pairs: np.ndarray) -> np.ndarray:
            return rows.indices.take(rows.indptr.take(process.pairs.get_row_indices(pairs)))

        self._first_pairs = first_pairs = process.pairs.state_indptr[:-1]
        self._pair_counts = np.diff(process.pairs.state_indptr)
        is_absorbing = nodes.terminal & (
            compute_elementwise(get_successors, np.uint32, first_pairs)
            == np.arange(first_pairs.size)
        )
        self._is_decision_state = is_decision_state = is_absorbing | ~nodes.terminal
        self._state_indices = np.append(0, np.cumsum(is_decision_state))
        self._pairs = np.flatnonzero(process.broadcast_to_pairs(is_decision_state))
        self._post_decision_nodes = compute_elementwise(get_successors, np.uint32, self._pairs)
        self.noise_parts = parts
        is_post_decision = np.zeros(first_pairs.size, bool)
        map_slices(lambda nodes: is_post_decision.put(nodes, True), self._post_decision_nodes)
        self._row_indices = gather_elements(
            np.cumsum(is_post_decision, dtype=np.uint32) - 1, self._post_decision_nodes
        )
        self._draw_matrix = rows.to_scipy(
            process.pairs.get_row_indices(first_pairs), first_pairs.size
        )
        self._rows = self._compose_draws(np.flatnonzero(is_post_decision), nodes.name, limits)
        self._states = nodes.states.select_decision_states(np.flatnonzero(is_decision_state))
        lengths = (
            np.diff(indptr).max(initial=0)
            for indptr in (self._rows.indptr, self._draw_matrix.indptr)
        )
        self._max_row_length = int(max(lengths)) * (parts > 1)

    def apply_to(self, nodes: MDP) -> MDP:
        """Return the MDP of the decision states. `nodes` may have new rewards, but not new rows."""
        process = nodes.process
        is_decision_state = self._is_decision_state
        state_indices = self._state_indices
        reward = self.sum_over_draws(process.pairs.reward)
        reward_cancellation = EMPTY_FLOATS
        if process.reward_cancellation.size or _has_both_signs(process.pairs.reward):
            reward_cancellation = compute_elementwise(
                lambda gross, net: (gross - np.abs(net)).clip(0.0),
                np.float64,
                self.sum_over_draws(process.compute_gross_rewards()),
                reward,
            )
            reward_cancellation = reward_cancellation if reward_cancellation.any() else EMPTY_FLOATS
        roundoff = self.noise_parts * (process.roundoff + (self._max_row_length + 2) * EPSILON)
        pair_counts = np.diff(process.pairs.state_indptr)[is_decision_state]
        pairs = StateActionIndex.from_arrays(
            np.append(0, np.cumsum(pair_counts)), reward, self._row_indices
        )
        outcomes = process.outcomes and _move_decision_states_first(
            process, process.outcomes, is_decision_state
        )
        return dataclasses.replace(
            nodes,
            states=self._states,
            process=SparseMDP(pairs, self._rows, roundoff, reward_cancellation, outcomes),
            action_of_pair=gather_elements(nodes.action_of_pair, self._pairs),
            start=nodes.start
            and InitialDistribution(state_indices[nodes.start.states], nodes.start.probabilities),
            terminal_reward=nodes.terminal_reward[is_decision_state]
            if nodes.terminal_reward.size
            else nodes.terminal_reward,
            stages=nodes.stages
            and tuple(range(*state_indices[[s.start, s.stop]]) for s in nodes.stages),
        )

    def index_states(self, nodes: np.ndarray) -> np.ndarray:
        """Map `nodes` to state indices. An out-of-range node maps to the state count."""
        return self._state_indices.take(nodes, mode="clip")

    def find_states_after(self, nodes: np.ndarray) -> np.ndarray:
        """Return the decision states that are in `nodes` or follow their remaining draws."""
        for _ in range(self.noise_parts):
            is_draw = self._is_decision_state[nodes] == 0
            nodes = np.union1d(nodes[~is_draw], self._draw_matrix[nodes[is_draw]].indices)
        return self._state_indices[nodes]

    def extend_values(self, values: np.ndarray) -> np.ndarray:
        """Compute each node's expectation of the state `values` over its remaining draws."""
        extended = np.zeros(self._is_decision_state.size)
        extended[self._is_decision_state] = values
        for _ in range(self.noise_parts):
            extended = np.where(self._is_decision_state, extended, self._draw_matrix @ extended)
        return extended

    def broadcast_to_node_pairs(self, node_values: np.ndarray) -> np.ndarray:
        """Repeat each element of `node_values` for the pairs of its node."""
        return np.repeat(node_values, self._pair_counts)

    def sum_over_draws(self, rewards: np.ndarray) -> np.ndarray:
        """Compute each action's entry of `rewards` plus the expected rewards of all its draws."""
        future_rewards = node_rewards = rewards[self._first_pairs]
        for _ in range(self.noise_parts - 1):
            future_rewards = node_rewards + self._draw_matrix @ future_rewards
        return compute_elementwise(
            lambda pairs, nodes: rewards.take(pairs) + future_rewards.take(nodes),
            np.float64,
            self._pairs,
            self._post_decision_nodes,
        )

    def _compose_draws(self, origins: np.ndarray, name: str, limits: Limits) -> TransitionMatrix:
        """Compute the successor distribution of each node in `origins` after all draws."""
        indptr = GrowableArray(np.uint32, 0)
        indices = GrowableArray(np.uint32)
        probability = GrowableArray(np.float64)
        appender, completed_count = ParallelAppender(), 0
        threads = min(get_thread_count(), _MAX_THREADS)
        while completed_count < origins.size:
            chunks = self._choose_chunks(origins, completed_count, indices.size, threads)
            completed_count += sum(map(len, chunks))
            jobs = [functools.partial(self._compose_rows, chunk) for chunk in chunks]
            writes = [
                appender.reserve_extensions(
                    [
                        (indptr, chunk_indptr[1:], indices.size),
                        (indices, chunk_indices, 0),
                        (probability, chunk_probability, 0),
                    ]
                )
                for chunk_indptr, chunk_indices, chunk_probability in run_jobs(
                    jobs, threads, _POOL_NAME
                )
            ]
            run_jobs(writes, threads)
            del writes  # and its chunks
            if limit := limits.find_exceeded_limit(0, indices.size, is_compiled=True):
                raise SizeLimitError(
                    f"The joint outcomes of {name}'s noise parts have grown past "
                    f"{limit}. Truncate the parts with high=, or raise the limit."
                )
        return TransitionMatrix.from_arrays(
            indptr.to_array(), indices.to_array(), probability.to_array()
        )

    def _choose_chunks(
        self, origins: np.ndarray, begin: int, entry_count: int, threads: int
    ) -> list[np.ndarray]:
        """Return each thread's next `origins`. The first `begin` gave `entry_count` entries."""
        if not begin:
            return [origins[:_FIRST_CHUNK_ROWS]]
        row_length = entry_count / begin
        # Each sparse product also initializes arrays with an entry for each node.
        min_entries = max(WORK_PER_THREAD, self._first_pairs.size // 2 * (self.noise_parts > 1))
        # A larger batch must use less memory than the remaining rows will, or the peak would rise.
        remaining_entries = row_length * (origins.size - begin)
        max_entries = max(_BATCH_ENTRIES, min(threads * min_entries, remaining_entries / 4))
        batch = origins[begin : begin + min(8 * begin, 1 + int(max_entries / row_length))]
        chunk_count = min(threads, batch.size, int(batch.size * row_length / min_entries))
        return np.array_split(batch, max(chunk_count, 1))

    def _compose_rows(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the CSR arrays of the states that follow all draws from the nodes `origins`."""
        distributions = self._draw_matrix[origins]
        for _ in range(self.noise_parts - 1):
            distributions = distributions @ self._draw_matrix
        successors = self._state_indices[distributions.indices].astype(np.uint32)
        return distributions.indptr, successors, distributions.data


def _has_both_signs(values: np.ndarray) -> bool:
    minima, maxima = zip(*map_slices(lambda part: (part.min(), part.max()), values))
    return bool(min(minima) < 0 < max(maxima))


def _move_decision_states_first(
    process: SparseMDP, outcomes: Outcomes, is_decision_state: np.ndarray
) -> Outcomes:
    """Reindex `outcomes` so that post-decision states and their outcomes come last."""
    state_indices = np.argsort(np.argsort(~is_decision_state, kind="stable"))
    indptr, indices, *outcome_arrays = outcomes.select_pairs(
        np.argsort(~process.broadcast_to_pairs(is_decision_state), kind="stable")
    )
    return Outcomes.from_arrays(indptr, state_indices[indices], *outcome_arrays)
