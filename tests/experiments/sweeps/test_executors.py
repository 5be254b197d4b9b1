"""Real processes, on loopback: this machine's own, and a Dask scheduler with two workers."""

import contextlib
import json
import os
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest

import costtogo as ctg
from costtogo.problems import LostSales
from costtogo.runtime.threads import get_thread_count

# Each configuration records its process ID, then blocks while its `hold` file exists.
MODEL = """
import collections, functools, os, pathlib, time
from dataclasses import dataclass
import costtogo as ctg
from costtogo.runtime.threads import get_thread_count as thread_count
from neighbour import double

HERE = pathlib.Path(__file__).parent

Terms = collections.namedtuple("Terms", "rent due")

@functools.cache
def triangle(n):
    return n and n + triangle(n - 1)

@dataclass
class Held(ctg.Problem):
    rent: int = 1
    discount: float = 0.5

    def __post_init__(self):
        self.terms = Terms(self.rent, lambda: triangle(self.rent))

    def start(self):
        (HERE / f"began-{self.rent}-{os.getpid()}-{time.time_ns()}").touch()
        print("not a result")
        while (HERE / f"hold-{self.rent}").exists():
            time.sleep(0.02)
        if self.rent == 99:
            os._exit(9)
        return 0

    def dynamics(self, x):
        return 0

    @functools.cached_property
    def paid(self):
        return double(self.terms.due())

    def cost(self):
        return self.paid
"""


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def start_module(*arguments, **options):
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class SweepWorkspace:
    def __init__(self, directory):
        self.directory = directory
        (directory / "held.py").write_text(MODEL)
        (directory / "neighbour.py").write_text("def double(n):\n    return 2 * n\n")

    def start_sweep(self, values, *options):
        arguments = "costtogo", "sweep", "held.py", "--vary", f"rent={values}", "--out", "t.csv"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return start_module(*arguments, *options, cwd=self.directory, **pipes)

    def list_process_ids(self, rent):
        return [int(file.name.split("-")[2]) for file in self.directory.glob(f"began-{rent}-*")]

    def read_table(self):
        return pd.read_csv(file) if (file := self.directory / "t.csv").exists() else ()


def compute_expected_values(rents):
    return pytest.approx([2 * n * (n + 1) for n in rents])


@pytest.fixture
def workspace(tmp_path):
    return SweepWorkspace(tmp_path)


def test_local_workers_survive_a_crash_and_exit_with_the_parent(workspace):
    (block_file := workspace.directory / "hold-2").touch()
    with workspace.start_sweep("1..4", "--workers", 2) as command:
        wait_until(lambda: len(workspace.read_table()) == 3 and workspace.list_process_ids(2))
        children = psutil.Process(command.pid).children()
        assert workspace.list_process_ids(2)[0] in [child.pid for child in children]
    wait_until(lambda: not any(map(is_alive, children)), 20)
    block_file.unlink()
    stored_rents = list(workspace.read_table()["rent"])
    with workspace.start_sweep("1..4,99", "--workers", 2) as command:
        output, error_output = command.communicate(timeout=90)
    assert (
        command.returncode == 1
        and "1 of 5 cells failed" in error_output
        and "worker died" in error_output
    )
    assert "not a result" not in output and "Traceback" not in error_output
    assert list(workspace.read_table()["value"][:4]) == compute_expected_values([1, 2, 3, 4])
    assert [len(workspace.list_process_ids(rent)) for rent in stored_rents] == [1] * len(
        stored_rents
    )


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_a_dask_sweep_survives_killed_client_and_worker(workspace, tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    cluster_directory = tmp_path_factory.mktemp("cluster")
    common_options = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"
    common_options += "--scheduler-file", (file := cluster_directory / "scheduler.json")
    popen_options = {
        "cwd": cluster_directory,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    popen_options["env"] = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(cluster_directory)}
    worker = "dask", "worker", *common_options, "--no-nanny", "--nthreads", 1
    with (
        start_module("dask", "scheduler", *common_options, "--port", 0, **popen_options),
        start_module(*worker, **popen_options) as first,
        start_module(*worker, **popen_options) as second,
    ):
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=90)
            vary = {"penalty": [4, 9], "lead_time": [1, 2]}
            tables = ctg.sweep(LostSales, vary, scheduler=client), ctg.sweep(LostSales, vary)
            pd.testing.assert_frame_equal(*tables, rtol=1e-11, atol=0)
            assert client.status == "running"

        # Kill the command while one configuration is running and the others are stored.
        (block_file := workspace.directory / "hold-2").touch()
        with workspace.start_sweep("1..6", "--scheduler", address):
            wait_until(lambda: len(workspace.read_table()) == 5 and workspace.list_process_ids(2))
        block_file.unlink()
        assert {*workspace.list_process_ids(1), *workspace.list_process_ids(6)} == {
            first.pid,
            second.pid,
        }

        # Run it again, and kill a worker while it runs a configuration.
        (block_file := workspace.directory / "hold-7").touch()
        with workspace.start_sweep("1..8", "--scheduler", address) as command:
            (busy_pid,) = wait_until(lambda: workspace.list_process_ids(7))
            {first.pid: first, second.pid: second}[busy_pid].kill()
            block_file.unlink()
            error_output = command.communicate(timeout=90)[1]
    assert command.returncode == 0 and "5 of 8 cells were already done" in error_output, (
        error_output
    )
    assert list(workspace.read_table()["value"]) == compute_expected_values(range(1, 9))
    assert [len(workspace.list_process_ids(rent)) for rent in (1, 3, 4, 5, 6, 7)] == [
        1,
        1,
        1,
        1,
        1,
        2,
    ]


def test_a_serialized_model_keeps_its_source_after_the_file_is_deleted(tmp_path):
    from costtogo.experiments.sweeps.serialization import serialize_payload

    (file := tmp_path / "gone.py").write_text(MODEL.replace("from neighbour import double", ""))
    payload = serialize_payload(ctg.load(file))
    file.unlink()
    code = (
        "import sys; from costtogo.experiments.sweeps.serialization import deserialize_payload;"
        "from costtogo.frontend.jit.source_inspection import get_syntax_tree as get_syntax_tree;"
        "print(get_syntax_tree(type(deserialize_payload(sys.stdin.buffer.read())).dynamics).name)"
    )
    completed = subprocess.run([sys.executable, "-c", code], input=payload, capture_output=True)
    assert completed.stdout.split() == [b"dynamics"], completed.stderr


def test_a_worker_with_its_own_process_uses_only_its_threads(monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    monkeypatch.delenv("COSTTOGO_THREADS", raising=False)
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=7, **cluster_options) as cluster:
        threads = {"threads": lambda solution: get_thread_count()}
        table = ctg.sweep(LostSales, {"lead_time": [1]}, measures=threads, scheduler=cluster)
    assert table["threads"].tolist() == [7]
