"""One solve over threads, over MPI ranks on loopback, and over runs that share a checkpoint."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from matrix_free import run_ranks

import costtogo as ctg
from costtogo.runtime import progress
from costtogo.solvers.matrix_free import checkpoint
from costtogo.solvers.matrix_free.operator import MatrixFreeOperator

RANK_COUNT = 3
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1]), "COSTTOGO_THREADS": "1"}


@pytest.fixture(scope="module")
def expected_cases():
    return run_ranks.summarize_cases()


@pytest.mark.parametrize("thread_count", [1, 7])
def test_the_results_do_not_depend_on_the_thread_count(expected_cases, thread_count, monkeypatch):
    monkeypatch.setenv("COSTTOGO_THREADS", str(thread_count))
    assert all(len(expected_cases[name][1]) > 128 for name in run_ranks.CASES)
    assert run_ranks.summarize_cases() == expected_cases


@pytest.fixture(scope="module")
def ranks(expected_cases, tmp_path_factory):
    """Return each rank's results. A hang ends at the timeout."""
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if launcher is None:
        pytest.skip("there is no mpiexec")
    directory = tmp_path_factory.mktemp("ranks")
    command = [launcher, "-n", str(RANK_COUNT), sys.executable, "-m", "mpi4py"]
    environment = os.environ | ENVIRONMENT | {"MPIEXEC_TIMEOUT": "240"}
    subprocess.run([*command, run_ranks.__file__, directory], env=environment, check=True)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(RANK_COUNT)]


def test_every_rank_gets_the_results_of_one_process(ranks, expected_cases):
    assert [results["cases"] for results in ranks] == [expected_cases] * RANK_COUNT


def test_all_ranks_resume_from_the_checkpoint_of_rank_0(ranks, expected_cases):
    for detail, values in (results["resumed"] for results in ranks):
        assert "resumed at iteration" in detail and f"in each of {RANK_COUNT} ranks" in detail
        assert values == expected_cases["discounted"][1]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("invalid", "action 0: the probabilities sum to 0.3"),
        ("mismatch", "Rank 1 has another problem than rank 0"),
        ("unwritable", "cannot write it"),
        ("failure", "out of memory in rank 1"),
    ],
)
def test_a_failure_in_one_rank_stops_all_with_its_message(ranks, case, message):
    for results in ranks:
        assert message in results[case]


KILLED_SOLVE = """
import os, signal, sys
from matrix_free.run_ranks import CASES, ctg
from costtogo.solvers.matrix_free import checkpoint

save_state = checkpoint.Checkpointer.save_state

def save_and_die(*arguments):
    save_state(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

checkpoint.Checkpointer.save_state = save_and_die
ctg.solve(CASES["average"][0], criterion="average", checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_a_killed_solve_resumes_in_another_process(expected_cases, tmp_path):
    path = tmp_path / "state.ctg"
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_SOLVE, path], env=os.environ | ENVIRONMENT
    )
    assert killed.returncode == -9
    solution = ctg.solve(run_ranks.CASES["average"][0], criterion="average", checkpoint=path)
    assert "resumed at iteration 1," in solution.diagnostics[0].detail
    assert solution.lower.tolist() == expected_cases["average"][2]


@pytest.mark.parametrize("name", ["discounted", "total", "finite", "post-decision"])
def test_an_interrupted_solve_resumes_to_the_same_result(
    name, expected_cases, tmp_path, monkeypatch
):
    (problem, objective), path = run_ranks.CASES[name], tmp_path / "state.ctg"
    apply_backup, backups = MatrixFreeOperator.apply_backup, []

    def interrupt_fourth_backup(*arguments):
        backups.append(None)
        if len(backups) == 4:
            raise KeyboardInterrupt
        return apply_backup(*arguments)

    monkeypatch.setattr(MatrixFreeOperator, "apply_backup", interrupt_fourth_backup)
    monkeypatch.setattr(checkpoint, "_MIN_INTERVAL_SECONDS", 0.0)
    monkeypatch.setattr(checkpoint, "_INTERVAL_FACTOR", 0)
    with pytest.raises(KeyboardInterrupt):
        ctg.solve(problem, checkpoint=path, **objective)
    solution = ctg.solve(problem, checkpoint=path, **objective)
    assert "resumed at" in solution.diagnostics[0].detail
    assert [array.tolist() for array in solution.arrays(0)] == expected_cases[name][1:4]
    assert [entry.name for entry in tmp_path.iterdir()] == ["state.ctg"]


def test_the_checkpoint_of_another_model_is_refused_and_kept(tmp_path):
    problem, path = run_ranks.CASES["discounted"][0], tmp_path / "state.ctg"
    ctg.solve(problem, discount=0.9, checkpoint=path)
    contents = path.read_bytes()
    changed = problem.__replace__(costs=np.nextafter(problem.costs, np.inf))

    @dataclass
    class OtherCode(type(problem)):
        def cost(self, x, u, w):
            return 2 * self.costs[self.get_index(x), u, w]

    for solve_other in (
        lambda: ctg.solve(changed, discount=0.9, checkpoint=path),
        lambda: ctg.solve(OtherCode(**vars(problem)), discount=0.9, checkpoint=path),
        lambda: ctg.solve(problem, discount=0.8, checkpoint=path),
        lambda: ctg.evaluate(problem, lambda x: 0, discount=0.9, checkpoint=path),
    ):
        with pytest.raises(ctg.ModelError, match=r"state\.ctg: it belongs to another model"):
            solve_other()
    assert path.read_bytes() == contents


@pytest.mark.parametrize("is_model", [False, True])
def test_another_file_is_not_overwritten(tmp_path, is_model):
    path = tmp_path / "notes.ctg"
    path.write_text("notes")
    if is_model:
        ctg.MDP.from_table([(0, 0, 0, 1, 1)], discount=0.5).save(path)
    contents = path.read_bytes()
    with pytest.raises(ctg.ModelError, match=r"not the checkpoint of a solve|not a \.ctg archive"):
        ctg.solve(run_ranks.CASES["discounted"][0], discount=0.9, checkpoint=path)
    assert path.read_bytes() == contents


@dataclass
class Shelf(ctg.Problem):
    """Its distribution caches a table for each tail mass, which must not change its fingerprint."""

    discount, start, demand = 0.9, 0, ctg.dist.poisson(2)

    def noise(self):
        return self.demand

    def dynamics(self, x, u, sold):
        return max(x - sold, 0) or 9

    def cost(self, x):
        return x


def test_a_checkpoint_still_matches_after_the_problem_has_been_used(tmp_path):
    problem, path = Shelf(), tmp_path / "state.ctg"
    first, second = (ctg.solve(problem, checkpoint=path) for _ in range(2))
    assert "resumed" in second.diagnostics[0].detail and first.value() == second.value()


def test_a_long_solve_logs_bounds_that_hold(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0.0)
    value = ctg.solve(run_ranks.CASES["discounted"][0], discount=0.9, matrix_free=True).value()
    lines = [line for line in capsys.readouterr().err.splitlines() if "bounds [" in line]
    intervals = [json.loads(line.partition("bounds ")[2]) for line in lines]
    assert len(intervals) > 2 and all(lower <= value <= upper for lower, upper in intervals)
