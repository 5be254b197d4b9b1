"""SCCs, end components and reachability, against SciPy and naive fixed-point computations."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rational import draw_graph_tables
from scipy.sparse.csgraph import breadth_first_order, connected_components

import costtogo as ctg
from costtogo.model.sparse_mdp import SparseMDP, StateActionIndex, TransitionMatrix
from costtogo.solvers.graph import reachability, scc_search
from costtogo.solvers.graph.connectivity import certify_strong_connectivity
from costtogo.solvers.graph.end_components import find_end_components
from costtogo.solvers.graph.reachability import can_reach, find_max_reach_below_one


def make_graph(rows):
    mdp = ctg.MDP.from_table(rows).process
    pairs = np.arange(mdp.n_pairs)
    has_edge = mdp.rows.to_scipy(mdp.pairs.get_row_indices(pairs), mdp.n_states).toarray() > 0
    return mdp, mdp.get_pair_states(), has_edge


def scan_adjacency_lists(successors, slot, vertex, row, offset):
    min_slot = scc_search.DONE
    for index in range(offset, len(successors[vertex])):
        target = successors[vertex][index]
        if slot[target] == scc_search.UNVISITED:
            return target, row, index + 1, min_slot
        min_slot = min(min_slot, slot[target])
    return scc_search.NO_SUCCESSOR, row, 0, min_slot


@pytest.mark.parametrize("mean_degree", [0.5, 1.2, 2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_scc_search_yields_scipy_components_in_reverse_topological_order(mean_degree, seed):
    n = 60
    has_edge = np.random.default_rng(seed).random((n, n)) < mean_degree / n
    successors = [np.flatnonzero(row) for row in has_edge]
    search = scc_search.SCCSearch.allocate_buffers(np.zeros(n, np.uint32))
    labels = np.full(n, -1)
    for root in range(n):
        if labels[root] >= 0:
            continue
        cursor = scc_search.push_root(search, root)
        while cursor.depth:
            vertex, cursor = scc_search.finish_next_vertex(
                scan_adjacency_lists, successors, search, cursor
            )
            if scc_search.is_component_root(search, cursor, search.slot[vertex]):
                members, cursor = scc_search.pop_component(search, cursor)
                search.slot[members], labels[members] = scc_search.DONE, labels.max() + 1
    expected = connected_components(has_edge, connection="strong")[1]
    assert np.array_equal(labels[:, None] == labels, expected[:, None] == expected)
    sources, targets = np.nonzero(has_edge)
    assert np.all(labels[targets] <= labels[sources])


@settings(max_examples=200)
@given(draw_graph_tables(14), st.randoms(use_true_random=False))
def test_end_components_match_scc_fixed_point(rows, rng):
    mdp, pair_state, has_edge = make_graph(rows)
    allowed = np.array([rng.random() < 0.85 for _ in pair_state])
    inside = allowed.copy()
    for _ in pair_state:
        edges = [has_edge[inside & (pair_state == x)].any(axis=0) for x in range(mdp.n_states)]
        label = connected_components(np.array(edges), connection="strong")[1]
        inside &= ~(has_edge & (label != label[pair_state, None])).any(axis=1)
    components = find_end_components(mdp, None if allowed.all() else allowed)
    assert list(components.internal_pairs) == list(inside)
    members = np.unique(pair_state[inside])
    assert list(np.flatnonzero(components.members)) == list(members)
    assert len(set(zip(components.labels[members], label[members]))) == components.component_count
    assert len(set(label[members])) == components.component_count


@settings(max_examples=200)
@given(draw_graph_tables(14), st.integers(0, 3))
def test_almost_sure_reachability_matches_fixed_point(rows, searches_before_collapsing):
    mdp, pair_state, has_edge = make_graph(rows)
    target_mask, almost_sure = np.arange(mdp.n_states) == 0, np.ones(mdp.n_states, bool)
    for _ in almost_sure:
        safe, reaching = ~(has_edge & ~almost_sure).any(axis=1), target_mask.copy()
        for _ in almost_sure:
            reaching[pair_state[safe & (has_edge & reaching).any(axis=1)]] = True
        almost_sure = reaching
    policy = mdp.pairs.state_indptr[:-1].copy()
    with mock.patch.object(reachability, "_SEARCHES_BEFORE_COLLAPSING", searches_before_collapsing):
        for output_policy in (None, policy):
            assert list(find_max_reach_below_one(mdp, target_mask, output_policy)[0]) == list(
                ~almost_sure
            )
    reaches_under_policy = target_mask.copy()
    for _ in almost_sure:
        reaches_under_policy |= (has_edge[policy] & reaches_under_policy).any(axis=1)
    assert (
        reaches_under_policy[almost_sure].all()
        and not (has_edge[policy] & ~almost_sure)[almost_sure & ~target_mask].any()
    )
    assert list(can_reach(mdp.induce_markov_chain(policy), target_mask)) == list(
        reaches_under_policy
    )


@pytest.mark.parametrize("threads", ["1", "3"])
def test_connectivity_certificate_agrees_with_scipy(threads, monkeypatch):
    monkeypatch.setenv("COSTTOGO_THREADS", threads)
    monkeypatch.setattr("costtogo.runtime.threads.WORK_PER_THREAD", 5)
    monkeypatch.setattr("costtogo.solvers.graph.connectivity._WALK_ENTRIES_PER_STATE", 500)
    rng, n, outcomes = np.random.default_rng(0), 14, set()
    for _ in range(150):
        successors = rng.integers(n, size=(2 * n, 2))
        probabilities = np.where(rng.random((2 * n, 1)) < 0.3, [1.0, 0.0], 0.5)
        graph = np.zeros((n, n))
        np.add.at(graph, (np.arange(2 * n)[:, None] // 2, successors), probabilities)
        is_connected = connected_components(graph, connection="strong")[0] == 1
        # Number the states breadth first, as the builder does. Unreachable ones come last.
        reachable = breadth_first_order(graph, 0, return_predecessors=False)
        order = np.append(reachable, np.setdiff1d(np.arange(n), reachable))
        pair_order = (2 * order[:, None] + [0, 1]).ravel()
        rows = TransitionMatrix.from_arrays(
            2 * np.arange(2 * n + 1),
            np.argsort(order)[successors[pair_order]].ravel(),
            probabilities[pair_order].ravel(),
        )
        pairs = StateActionIndex.from_arrays(2 * np.arange(n + 1), np.zeros(2 * n))
        assert certify_strong_connectivity(SparseMDP(pairs, rows, 0.0, np.empty(0))) == is_connected
        outcomes.add((is_connected, reachable.size == n))
    assert outcomes == {(True, True), (False, True), (False, False)}
