"""Parallel builds and solves give the same results, bit for bit, at every thread count."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse as sp
import styles

import costtogo as ctg
from costtogo.builder import compiled_explorer, post_decision
from costtogo.frontend.jit.state_index import StateIndexer, find_extreme_rows, find_known_prefix
from costtogo.model import deduplication
from costtogo.model.sparse_mdp import TransitionMatrix
from costtogo.runtime import memory, threads
from costtogo.solvers.bellman.residual import BellmanResidual


@pytest.fixture
def use_threads(monkeypatch):
    """Return a function that sets the thread count, with thresholds that split small inputs."""

    def set_thread_count(count):
        monkeypatch.setenv("COSTTOGO_THREADS", str(count))
        monkeypatch.setattr(threads, "WORK_PER_THREAD", 20)
        monkeypatch.setattr(threads, "_SLICE_LENGTH", 50)
        monkeypatch.setattr(memory, "_MIN_PARALLEL_BYTES", 8)
        monkeypatch.setattr(post_decision, "WORK_PER_THREAD", 20)
        monkeypatch.setattr(post_decision, "_FIRST_CHUNK_ROWS", 3)
        monkeypatch.setattr(compiled_explorer, "_MIN_BLOCK_OUTCOMES", 1)
        monkeypatch.setattr(compiled_explorer, "_BLOCK_OUTCOMES", 20)

    return set_thread_count


def list_arrays(model):
    process = model.process
    arrays = process.reward_cancellation, model.action_of_pair, model.terminal_reward
    return [*process.pairs, *process.rows, *(process.outcomes or ()), *arrays]


@dataclass
class Depot(ctg.PostDecision):
    """New actions and terminal states appear throughout the search, and some rewards cancel."""

    discount: float = 0.5

    noise_parts = 2

    def start(self):
        return 0, 0

    def terminal(self, x):
        return (x[0] + 3 * x[1]) % 11 == 10

    def actions(self, x):
        return range(x[0] + x[1], x[0] + x[1] + 3)

    def post_decision(self, x, u):
        return min(x[0] + u % 3, 19), min(x[1] + 2 - u % 3, 19)

    def cost(self, x, u):
        return 1.0 + u

    def noise(self):
        return ctg.dist.binomial(2, 0.4)

    def dynamics(self, y, w, part):
        return (max(y[0] - w, 0), y[1]) if part == 0 else (y[0], max(y[1] - w, 0))

    def noise_cost(self, y, w):
        return 1.0 - w if y[0] > 9 else 0.0


def test_build_equals_the_interpreted_build(use_threads):
    expected = ctg.build(Depot(), compiled=False)
    assert expected.terminal.any() and expected.process.reward_cancellation.size
    for count in (1, 2, 7):
        use_threads(count)
        model = ctg.build(Depot(), compiled=True)
        styles.assert_same_model(model, expected)
        np.testing.assert_equal(list_arrays(model), list_arrays(expected))


@pytest.mark.parametrize("settings", [{"discount": 0.9}, {"criterion": "average"}])
def test_solve_is_independent_of_the_slices(settings, use_threads):
    rng, n = np.random.default_rng(0), 1200
    successors = (rng.integers(n, size=(3 * n, 1)) + 37 * np.arange(8)) % n
    probabilities = rng.dirichlet(np.ones(8), 3 * n)
    matrix = sp.csr_array((probabilities.ravel(), successors.ravel(), 8 * np.arange(3 * n + 1)))
    model = ctg.MDP.from_pairs(matrix, 1 + rng.random(3 * n), *divmod(np.arange(3 * n), 3), 0.9)
    expected = ctg.solve(model, **settings)
    for count in (1, 5):
        use_threads(count)
        solution = ctg.solve(model, **settings)
        np.testing.assert_array_equal(solution.values, expected.values)
        np.testing.assert_array_equal(solution.policy, expected.policy)


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("distinct_begin", [0, 3000])
def test_only_distinct_leading_rows_end_deduplication(distinct_begin, count, use_threads):
    successors = np.arange(6400) % 20
    successors[distinct_begin : distinct_begin + 1000] = 20 + np.arange(1000)
    rows = TransitionMatrix.from_arrays(np.arange(6401), successors, np.ones(6400))
    use_threads(count)
    distinct, row_indices = deduplication.deduplicate_rows(rows)
    assert distinct.n_rows == (1020 if distinct_begin else 6400)
    np.testing.assert_array_equal(
        distinct.indices[row_indices] if distinct_begin else distinct.indices, successors
    )


def test_parallel_scans_of_codes_match_numpy(use_threads):
    use_threads(5)
    rows = np.random.default_rng(0).integers(-40, 40, (3000, 2))
    np.testing.assert_array_equal(find_extreme_rows(rows), (rows.argmin(0), rows.argmax(0)))
    rows, indexer = np.unique(rows, axis=0), StateIndexer(2, has_bounding_box=True)
    indexer.load_rows(rows[:-1])
    indices = np.empty(len(rows), np.uint32)
    snapshot = indexer.take_snapshot()
    indexer.index_rows(rows)
    assert find_known_prefix(snapshot, rows, indices) == len(rows) - 1
    np.testing.assert_array_equal(indices[:-1], np.arange(len(rows) - 1))


@pytest.mark.parametrize("position", [0, 500, 999])
def test_a_nonfinite_value_in_any_slice_makes_the_residual_nan(position, use_threads):
    use_threads(3)
    Tv = np.arange(1000.0)
    assert BellmanResidual.from_values(2 * Tv, Tv) == (-999, 0, 0, 999, 1998)
    Tv[position] = np.inf
    assert np.isnan(BellmanResidual.from_values(np.zeros(1000), Tv)).all()


@pytest.mark.parametrize("failing_task", [None, 0, 17])
def test_pipeline_runs_the_middle_of_each_task_in_order(failing_task):
    ordered, finished = [], []

    def run_task(index):
        time.sleep(0.001 * (-index % 3))
        yield
        if index == failing_task:
            raise KeyError(index)
        ordered.append(index)
        yield
        finished.append(index)

    with contextlib.nullcontext() if failing_task is None else pytest.raises(KeyError):
        threads.run_pipeline(map(run_task, range(30)), 4)
    assert ordered == sorted(finished) == list(range(30))[:failing_task]


def test_slices_inherit_the_numpy_error_state(use_threads):
    use_threads(4)
    with np.errstate(over="raise"):
        states = threads.map_slices(lambda _: time.sleep(0.001) or np.geterr()["over"], range(999))
    assert states == ["raise"] * 19
