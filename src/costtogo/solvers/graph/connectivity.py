"""A parallel certificate of strong connectivity, which spares a large model the serial search.

If every state but 0 has a predecessor with a lower index, then by induction state 0 reaches them
all. That holds for states numbered by a search from state 0. If every state but 0 also reaches a
lower index, they all reach state 0.
"""

import numpy as np

from costtogo.model.sparse_mdp import (
    SparseMDP,
    StateActionIndex,
    TransitionMatrix,
    get_pair_span,
    get_successor,
)
from costtogo.runtime.arrays import BoolBuffer, Index
from costtogo.runtime.kernels import inline_function, on_demand_kernel
from costtogo.runtime.threads import parallel_for

_GREEDY_STEPS = 32  # steps to the lowest successor, before a walk turns pseudorandom
_HASH_MULTIPLIER, _ONE = np.uint64(0x9E3779B97F4A7C15), np.uint64(1)
_MAX_KEY = np.uint64(2**64 - 1)
_WALK_ENTRIES_PER_STATE = 64  # the walks of a chunk may read this many entries per state of the MDP


def certify_strong_connectivity(mdp: SparseMDP) -> bool:
    """Return True if every state provably reaches every other. False is inconclusive."""
    n, pairs, rows = mdp.n_states, mdp.pairs, mdp.rows
    has_lower_predecessor = np.zeros(n, bool)
    has_lower_predecessor[0] = True
    work = int(mdp.n_pairs * mdp.mean_row_length)
    arguments = pairs, rows, _WALK_ENTRIES_PER_STATE * n, has_lower_predecessor
    results = parallel_for(
        _certify_states, range(n), work, *arguments, cumulative_work=pairs.state_indptr
    )
    return all(results) and bool(has_lower_predecessor.all())


@on_demand_kernel
def _certify_states(
    begin: int,
    end: int,
    pairs: StateActionIndex,
    rows: TransitionMatrix,
    walk_budget: int,
    has_lower_predecessor: BoolBuffer,
) -> bool:
    """Mark the higher successors of the states in [begin, end), and walk from each to a lower one.

    Returns False if a walk enters an absorbing state, or all read more than `walk_budget` entries.
    """
    for origin in range(begin, end):
        state, step = np.uint64(origin), 0
        while step == 0 or state >= np.uint64(origin) > 0:
            # The successor with the least key is next, unless one is lower than the origin.
            multiplier = _ONE if step < _GREEDY_STEPS else np.uint64(step) * _HASH_MULTIPLIER | _ONE
            next_state, entry_count = _scan_successors(
                pairs, rows, state, np.uint64(origin), multiplier, has_lower_predecessor
            )
            walk_budget -= entry_count if step else 0
            if next_state == state or walk_budget < 0:
                return False
            state, step = next_state, step + 1
    return True


@inline_function
def _scan_successors(
    pairs: StateActionIndex,
    rows: TransitionMatrix,
    state: Index,
    origin: Index,
    multiplier: Index,
    has_lower_predecessor: BoolBuffer,
) -> tuple[Index, int]:
    """Mark the successors above `state`. Return the walk's next state, and the entries read."""
    next_state, min_key, entry_count = state, _MAX_KEY, 0
    for pair in range(pairs.state_indptr[state], pairs.state_indptr[state + _ONE]):
        begin, end, data_offset = get_pair_span(pairs, rows, pair)
        entry_count += int(end - begin)
        entry = np.uint64(begin)
        while entry < end:
            successor = np.uint64(get_successor(rows, begin, entry))
            if rows.probability[entry - data_offset] > 0 and successor != state:
                # Test first, since a write would evict the cache line from the other cores.
                if not has_lower_predecessor[successor] and successor > state:
                    has_lower_predecessor[successor] = True
                key = successor * multiplier if successor >= origin else np.uint64(0)
                next_state, min_key = successor if key < min_key else next_state, min(key, min_key)
            entry += _ONE
    return next_state, entry_count
