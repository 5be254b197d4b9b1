"""Maximal end component (MEC) decomposition.

An end component is a set of states, with a subset of their actions, that is closed and strongly
connected. The MECs of a Markov chain are its recurrent classes. See "End components" in
https://github.com/nathanael-fijalkow/games_book (5_MDP/end_components.md).
"""

from typing import NamedTuple

import numpy as np

from costtogo.model.sparse_mdp import (
    SparseMDP,
    StateActionIndex,
    TransitionMatrix,
    get_pair_span,
    get_successor,
)
from costtogo.runtime.arrays import (
    EMPTY_INDICES,
    BoolArray,
    BoolBuffer,
    Index,
    IndexBuffer,
    as_read_only,
)
from costtogo.runtime.kernels import inline_function, on_demand_kernel
from costtogo.solvers.graph.connectivity import certify_strong_connectivity
from costtogo.solvers.graph.predecessors import (
    PredecessorGraph,
    list_new_predecessor_pairs,
    make_visited_row_mask,
)
from costtogo.solvers.graph.scc_search import (
    DONE,
    NO_SUCCESSOR,
    ONE,
    UNVISITED,
    ZERO,
    EdgeScan,
    SCCSearch,
    finish_next_vertex,
    is_component_root,
    pop_component,
    push_root,
)

# The certificate reads every entry, while the search skips many if a state has more than this.
_MIN_CERTIFIED_STATES, _MAX_CERTIFIED_ENTRIES_PER_STATE = 50_000, 250
_MaskedGraph = tuple[StateActionIndex, TransitionMatrix, BoolArray]
_EMPTY_GRAPH = PredecessorGraph(*[as_read_only(EMPTY_INDICES)] * 5)


class EndComponents(NamedTuple):
    """The maximal end components of an MDP."""

    labels: np.ndarray  # component index of each state, or -1
    internal_pairs: np.ndarray  # mask of the state-action pairs that belong to a component
    component_count: int

    @property
    def members(self) -> np.ndarray:
        """Mask of the states that belong to a component."""
        return self.labels >= 0

    @property
    def in_submodel(self) -> "EndComponents":
        """The same components, indexed as in the MDP that is restricted to them."""
        return EndComponents(
            self.labels[self.members],
            self.internal_pairs[self.internal_pairs],
            self.component_count,
        )

    def make_internal_policy(self, mdp: SparseMDP) -> np.ndarray:
        """Return an arbitrary policy that never leaves a component."""
        policy = mdp.pairs.state_indptr[:-1].copy()
        if self.component_count and not self.internal_pairs[policy].all():
            inside = np.flatnonzero(self.internal_pairs)
            policy[mdp.get_pair_states()[inside]] = inside
        return policy

    def has_any_pair(self, mdp: SparseMDP, pair_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the components in which some state has a pair in `pair_mask`."""
        if not self.component_count:
            return np.zeros(0, bool)
        return self.reduce_sum(mdp.reduce_to_states(np.logical_or, pair_mask)) > 0

    def reduce_max(self, state_values: np.ndarray) -> np.ndarray:
        """Return the maximum of `state_values` over each component."""
        result = np.full(self.component_count + 1, -np.inf)
        np.maximum.at(result, self.labels, state_values)
        return result[:-1]

    def reduce_sum(self, state_values: np.ndarray) -> np.ndarray:
        """Return the sum of `state_values` over each component."""
        return np.bincount(self.labels + 1, state_values, self.component_count + 1)[1:]

    def find_argmax_states(self, state_values: np.ndarray) -> np.ndarray:
        """Return a state that maximizes `state_values` in each component."""
        states = np.flatnonzero(
            state_values == self.broadcast_to_states(self.reduce_max(state_values), np.nan)
        )
        result = np.empty(self.component_count, np.int64)
        result[self.labels[states]] = states
        return result

    def broadcast_to_states(self, component_values: np.ndarray, fill_value: float) -> np.ndarray:
        """Return each state's entry of `component_values`, or `fill_value` if it has none."""
        return np.append(component_values, fill_value)[self.labels]

    def select_components(self, mdp: SparseMDP, component_mask: np.ndarray) -> "EndComponents":
        """Return the components in `component_mask`, relabeled consecutively."""
        if component_mask.all():
            return self
        labels = self.broadcast_to_states(
            np.where(component_mask, np.cumsum(component_mask) - 1, -1), -1
        )
        return EndComponents(
            labels,
            self.internal_pairs & mdp.broadcast_to_pairs(labels >= 0),
            int(component_mask.sum()),
        )

    def make_quotient_map(self, dropped: np.ndarray) -> np.ndarray:
        """Return a state index map that collapses each component and maps `dropped` to -1."""
        if not self.component_count:
            return np.where(dropped, -1, np.cumsum(~dropped) - 1)
        n = self.labels.size
        representative = self.broadcast_to_states(
            self.find_argmax_states(-np.arange(n, dtype=float)), 0
        )
        representative = np.where(self.members, representative, np.arange(n))
        return np.where(
            dropped, -1, np.cumsum((representative == np.arange(n)) & ~dropped)[representative] - 1
        )


def find_end_components(mdp: SparseMDP, allowed: np.ndarray | None = None) -> EndComponents:
    """Find the MECs formed by the pairs in the mask `allowed` (default: all pairs)."""
    n, pairs, rows = mdp.n_states, mdp.pairs, mdp.rows
    inside = np.ones(mdp.n_pairs, bool) if allowed is None else allowed.copy()
    if not inside.any():
        return EndComponents(np.full(n, -1), inside, 0)
    if (
        allowed is None
        and n >= _MIN_CERTIFIED_STATES
        and mdp.n_pairs * mdp.mean_row_length <= _MAX_CERTIFIED_ENTRIES_PER_STATE * n
        and certify_strong_connectivity(mdp)
    ):
        return EndComponents(np.zeros(n, np.int64), inside, 1)
    representative = np.zeros(n, np.uint32)
    buffers = inside, representative, SCCSearch.allocate_buffers(np.zeros(n, np.uint32))
    if allowed is None and _decompose_graph(pairs, rows, _EMPTY_GRAPH, *buffers):
        return EndComponents(np.zeros(n, np.int64), inside, 1)
    _decompose_graph(pairs, rows, PredecessorGraph.from_mdp(mdp, inside), *buffers)
    members = mdp.reduce_to_states(np.logical_or, inside)
    is_representative = members & (representative == np.arange(n))
    return EndComponents(
        np.where(members, np.cumsum(is_representative)[representative] - 1, -1),
        inside,
        int(is_representative.sum()),
    )


@on_demand_kernel
def _decompose_graph(
    pairs: StateActionIndex,
    rows: TransitionMatrix,
    graph: PredecessorGraph,
    inside: BoolBuffer,
    representative: IndexBuffer,
    search: SCCSearch,
) -> bool:
    """Repeatedly remove a bottom SCC, and clear from `inside` the pairs that can enter it.

    Each search starts at the state that most recently lost a pair, so a long chain of small SCCs
    takes linear time. With an empty `graph`, only return whether all states form one component.
    """
    n, is_connectivity_test = representative.size, graph.pair_state.size == 0
    leaving_pair_count = np.zeros(n, np.int64)  # remaining pairs that can leave each state
    absorbing_stack = np.empty(n, np.uint32)
    root_stack = np.empty(n + graph.pair_state.size, np.uint32)
    absorbing_count, root_count, remaining_count = 0, n, n
    for state in range(n):
        root_stack[state] = n - 1 - state
        for pair in range(pairs.state_indptr[state], pairs.state_indptr[state + 1]):
            if inside[pair] and not (is_connectivity_test and leaving_pair_count[state]):
                leaving_pair_count[state] += _can_leave_state(pairs, rows, pair, state)
        if leaving_pair_count[state] == 0:
            absorbing_stack[absorbing_count] = state
            absorbing_count += 1

    is_done, is_visited = np.zeros(n, np.bool_), make_visited_row_mask(graph)
    predecessor_pairs = np.empty(graph.pair_state.size + 1, np.uint32)
    while remaining_count:
        if absorbing_count:
            absorbing_count -= 1
            members = search.vertex[:1]  # slot 0 is free
            members[0] = absorbing_stack[absorbing_count]
        else:
            root = root_stack[root_count - 1]
            if is_done[root]:
                root_count -= 1
                continue
            members = _find_bottom_scc((pairs, rows, inside), search, root, remaining_count)
        if is_connectivity_test:
            return members.size == n
        remaining_count -= members.size
        for member in members:
            is_done[member], representative[member] = True, members[0]
        for member in members:
            for i in range(
                list_new_predecessor_pairs(graph, member, is_visited, predecessor_pairs)
            ):
                source = graph.pair_state[predecessor_pairs[i]]
                if is_done[source]:
                    continue
                inside[predecessor_pairs[i]] = False
                leaving_pair_count[source] -= 1
                if leaving_pair_count[source]:
                    root_stack[root_count] = source
                    root_count += 1
                else:
                    absorbing_stack[absorbing_count] = source
                    absorbing_count += 1
    return True


@inline_function
def _can_leave_state(
    pairs: StateActionIndex, rows: TransitionMatrix, pair: Index, state: Index
) -> int:
    begin, end, data_offset = get_pair_span(pairs, rows, pair)
    for entry in range(begin, end):
        if get_successor(rows, begin, entry) != state and rows.probability[entry - data_offset] > 0:
            return 1
    return 0


@inline_function
def _find_bottom_scc(
    graph: _MaskedGraph, search: SCCSearch, root: Index, remaining_count: int
) -> IndexBuffer:
    """Return the first SCC that a search from `root` completes, which no edge leaves.

    The search ends early once all `remaining_count` states are in one SCC.
    """
    cursor, is_complete = push_root(search, np.uint64(root)), False
    while not is_complete:
        state, cursor = finish_next_vertex(_scan_allowed_edges, graph, search, cursor)
        is_complete = is_component_root(search, cursor, search.slot[state]) or (
            cursor.top == np.uint64(remaining_count) and cursor.root_count == ONE
        )
    for visited_state in search.vertex[ONE : cursor.top + ONE]:
        search.slot[visited_state] = UNVISITED
    return pop_component(search, cursor)[0]


@inline_function
def _scan_allowed_edges(
    graph: _MaskedGraph, slot: IndexBuffer, state: Index, action: Index, offset: Index
) -> EdgeScan:
    pairs, rows, allowed = graph
    first_pair, min_slot = np.uint64(pairs.state_indptr[state]), DONE
    pair = first_pair + action
    while pair < pairs.state_indptr[state + ONE]:
        begin, end, data_offset = get_pair_span(pairs, rows, pair)
        entry = np.uint64(begin) + offset if allowed[pair] else np.uint64(end)
        while entry < end:
            if rows.probability[entry - data_offset] > 0:
                target = np.uint64(get_successor(rows, begin, entry))
                if slot[target] == UNVISITED:
                    return target, pair - first_pair, entry + ONE - begin, min_slot
                min_slot = min(min_slot, slot[target])
            entry += ONE
        pair, offset = pair + ONE, ZERO
    return NO_SUCCESSOR, ZERO, ZERO, min_slot
