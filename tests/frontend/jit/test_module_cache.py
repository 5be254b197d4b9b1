"""The compilation cache avoids recompiling, and never hides an edit."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import costtogo as ctg

MODEL = """
from dataclasses import dataclass
import costtogo as ctg
from pay import wage

BONUS = 100

@dataclass
class Job(ctg.Problem):
    tip: float = 1000
    discount: float = 0.0

    def start(self):
        return 0

    def dynamics(self, x):
        return (x + 1) % 15_000

    def reward(self, x):
        # No sample of states would notice an edit here.
        return 1 + wage(x) + BONUS + self.tip if x == 12_345 else 0
"""


@pytest.mark.slow
def test_edits_between_runs(tmp_path):
    def run_solver(*settings):
        command = [sys.executable, "-B", "-m", "costtogo", "solve", "job.py", "--start", "12345"]
        environment = os.environ | {"COSTTOGO_CACHE": str(tmp_path / "cache")}
        process = subprocess.run(
            [*command, "--json", *settings],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert "interpreted" not in process.stderr
        compiled_count = len(list((tmp_path / "cache").rglob("*.nbc")))
        return (
            round(json.loads(process.stdout)["value"], 6),
            compiled_count,
            "Compiling Job" in process.stderr,
        )

    def edit_file(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))

    (tmp_path / "job.py").write_text(MODEL)
    (tmp_path / "pay.py").write_text("def wage(x):\n    return 10\n")
    assert run_solver() == (1111, 1, True)
    assert run_solver("--set", "tip=2000.5")[:2] == (2111.5, 1)
    edit_file("job.py", "1 + wage", "2 + wage")
    assert run_solver() == (1112, 2, True)
    edit_file("pay.py", "10", "20")
    assert run_solver() == (1122, 3, True)
    edit_file("job.py", "BONUS = 100", "BONUS = 200")
    assert run_solver() == (1222, 4, True)
    for path in filter(Path.is_file, (tmp_path / "cache").rglob("*")):
        path.write_bytes(path.read_bytes()[:100])
    assert run_solver() == (1222, 4, True)
    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(b"")
    assert run_solver()[:2] == (1222, 4)
    assert any(path.stat().st_size for path in (tmp_path / "cache").rglob("*.nbc"))


RATE, COUNT, PRICES = 0.5, 2, np.array([1.0, 2.0])


def compute_fee(x):
    return 1


def compute_other_fee(x):
    return 3


@dataclass
class Sale(ctg.Problem):
    scale: float = 1
    discount: float = 0.0

    def start(self):
        return 0

    def dynamics(self, x):
        return (x + 1) % 15_000

    def reward(self, x):
        return self.scale * (RATE + COUNT * PRICES[1] + compute_fee(x)) if x == 12_345 else 0


def test_edits_within_one_process(monkeypatch):
    def solve_value(problem=None):
        return ctg.solve(problem or Sale()).value(12_345)

    assert solve_value() == pytest.approx(5.5)
    assert solve_value(Sale(scale=0.5)) == pytest.approx(2.75)
    monkeypatch.setitem(globals(), "RATE", 0.25)
    assert solve_value() == pytest.approx(5.25)
    monkeypatch.setitem(globals(), "PRICES", PRICES.copy())
    PRICES[1] = 10
    assert solve_value() == pytest.approx(21.25)
    monkeypatch.setitem(globals(), "COUNT", 3)
    assert solve_value() == pytest.approx(31.25)
    monkeypatch.setitem(globals(), "compute_fee", compute_other_fee)
    assert solve_value() == pytest.approx(33.25)
    monkeypatch.setattr(Sale, "reward", lambda self, x: 7 if x == 12_345 else 0)
    assert solve_value() == pytest.approx(7)


def test_loaded_code_is_used_after_its_file_changes(tmp_path):
    path = tmp_path / "job.py"
    path.write_text(MODEL.replace("from pay import wage", "wage = abs"))
    problem = ctg.load(path)
    path.write_text(path.read_text().replace("1 + wage", "2 + wage"))
    with pytest.warns(ctg.SlowModelWarning, match="has changed since it was loaded"):
        assert ctg.solve(problem).value(12_345) == pytest.approx(1 + 12_345 + 1100)
