"""benchmarks/features.py covers the public API and reports correctly. No timing is asserted."""

import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import typer

import costtogo as ctg
from costtogo import cli

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs wait4 and alarm")


@pytest.fixture
def module_loader(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return lambda name: importlib.import_module(f"feature_timing.{name}")


def test_every_function_learner_and_command_has_a_case(module_loader):
    cases = module_loader("cases").CASES
    names = [case.name for case in cases]
    assert len(set(names)) == len(names)
    source = "".join(
        inspect.getsource(module_loader(name)) for name in ("cases", "calls", "inputs")
    )
    functions = [
        f"{module.__name__.replace('costtogo', 'ctg')}.{name}"
        for module in (ctg, ctg.approximate, ctg.control)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    ]
    assert [name for name in functions if not re.search(rf"{name}\b", source)] == []
    assert set(ctg.agents.LEARNERS) <= {name.split()[-1] for name in names}
    timed_commands = {case.run.split()[0] for case in cases if isinstance(case.run, str)}
    assert timed_commands == set(typer.main.get_command(cli.app).commands)


def test_compare_answers_uses_relative_tolerance(module_loader):
    compare_answers = module_loader("cells").compare_answers
    assert compare_answers([100, 1], [100.0001, 1]) is True
    assert compare_answers([100, 1], [100, 1.1]) is False
    assert compare_answers([float("nan")], [1]) is False
    assert compare_answers(None, [1]) is False
    assert compare_answers([1], None) is None


def test_summary_lists_slow_and_superlinear_cases(module_loader):
    def make_result(name, costtogo_seconds, peer_seconds):
        costtogo_cells, peer_cells = (
            [{"again": t, "megabytes": 1} for t in seconds]
            for seconds in (costtogo_seconds, peer_seconds)
        )
        peers = {"rival": {"cells": peer_cells, "cause": ""}}
        return {"name": name, "cells": costtogo_cells, "cause": "", "peers": peers}

    results = [
        make_result("fine", [1, 2, 20], [2, 4, 40]),
        make_result("behind", [1, 2, 20], [2, 4, 10]),
        make_result("steep", [1, 2, 200], [2, 4, 400]),
    ]
    *_, slow_section, superlinear_section, _ = (
        module_loader("table").format_summary(results).split("\n\n")
    )
    assert slow_section.splitlines()[1:] == ["  behind: rival 2 2 0.5 (speed only)"]
    assert superlinear_section.splitlines()[1:] == ["  steep 100x"]


@pytest.mark.slow
def test_a_case_and_its_peer_are_timed_at_three_sizes(module_loader, tmp_path):
    (case,) = [
        case for case in module_loader("cases").CASES if case.name == "control.zero_order_hold"
    ]
    result = module_loader("cells").BenchmarkRunner(tmp_path, tmp_path, limit=60).measure_case(case)
    assert [sorted(cell) for cell in result["cells"]] == [
        *[["again", "cold", "fresh", "megabytes"]] * 2,
        ["again", "megabytes"],
    ]
    assert [cell["agrees"] for cell in result["peers"]["scipy_hold"]["cells"]] == [True] * 3
