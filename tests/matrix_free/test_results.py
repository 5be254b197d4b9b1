"""Matrix-free results, against the stored solver. In one file, the problems compile once."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_runner import make_cli_runner
from matplotlib.figure import Figure
from matrix_free import problems
from matrix_free.problems import CASES, Reservoir, Shop, Stock, solve_case

import costtogo as ctg
from costtogo.analysis import matrix_free_verification, streamed_backups
from costtogo.builder import api as builder_api
from costtogo.builder import compiled_explorer
from costtogo.builder.implicit import bit_sets, slices
from costtogo.builder.implicit.key_spaces import BoxKeys, HashKeys
from costtogo.builder.implicit.label_sets import LabelSet
from costtogo.cli import parse_model
from costtogo.frontend import limits
from costtogo.frontend.jit.state_encoding import StateEncoding
from costtogo.io import container
from costtogo.reporting.summaries import matrix_free as matrix_free_summaries
from costtogo.reporting.summaries.exact import summarize_values
from costtogo.runtime.jit_budget import JitBudget
from costtogo.solvers.matrix_free import excerpts
from costtogo.solvers.matrix_free.results import DeferredSolution, MatrixFreeSolution
from costtogo.visualization import matrix_free_slices

SHOP = f"{problems.__file__}:Shop"
DISCRETE_CASES = [name for name in CASES if not name.startswith("continuous")]
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture
def forbid_builds(monkeypatch):
    """Return a function after whose call any build fails the test."""
    return lambda: monkeypatch.setattr(
        builder_api, "_build_truncated", lambda *_: pytest.fail("the matrix was built")
    )


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    return make_cli_runner(tmp_path, monkeypatch, capsys)


def save_and_load(solution, directory):
    solution.save(directory / "solution.ctg")
    return ctg.load(directory / "solution.ctg")


def list_decisions(solution):
    """Return each (state, stage) in which `solution` has an action."""
    labels = solution.model.states[:]
    if solution.model.stages:
        return [label for label in labels if label.k < solution.horizon]
    return [(x, k) for x in labels for k in range(solution.horizon or 1)]


def order_one(x):
    return int(x.on_hand + x.next_day + x.later < 3)


# ---- Selection of states


@pytest.mark.parametrize("is_hashed", [False, True])
def test_selections_match_a_filter_of_all_members(is_hashed):
    box = BoxKeys((-3, 0, 2), (9, 6, 12), (1, 2, 0))
    rows = box.decode_keys(np.flatnonzero(np.random.default_rng(0).random(box.size) < 0.5))
    keys = HashKeys(rows) if is_hashed else box
    masks = np.zeros(bit_sets.count_words(keys.size), np.uint64)
    bit_sets.add_keys(masks, keys.find_keys(rows))
    layer, encoding = LabelSet(keys, masks), StateEncoding.from_values([(0, 0, 0)], "states")

    first = slices.select_first_members(layer, encoding, 30)
    assert layer.get_rows(first).tolist() == sorted(rows.tolist())[:30]
    expected = np.flatnonzero(np.isin(rows[:, 1], [2, 5])).tolist()
    selection = slices.select_slice(layer, {1: np.array([2, 5])}, 300)
    assert (selection.indices.tolist(), selection.is_complete) == (expected, True)
    sample = slices.select_slice(layer, {1: np.array([2, 5])}, 60)
    assert not sample.is_complete and 5 < sample.indices.size <= 60
    assert set(sample.indices.tolist()) < set(expected)


# ---- Printing


@pytest.mark.parametrize("name", [name for name in CASES if name != "stages"])
def test_the_table_has_the_rows_of_the_stored_solution(name, forbid_builds):
    stored = solve_case(name, matrix_free=False)
    expected = summarize_values(stored).table
    origin = stored.bias[stored.first_states()[0][0]] if stored.criterion == "average" else 0
    forbid_builds()
    summary = summarize_values(solve_case(name))
    assert [row[:-1] for row in summary.table.rows] == [row[:-1] for row in expected.rows]
    assert np.array([row[-1] for row in summary.table.rows]) + origin == pytest.approx(
        np.array([row[-1] for row in expected.rows]), abs=1e-3
    )
    assert summary.values["matrix_free"] and summary.values["pairs"] == stored.model.n_pairs


@each_case
def test_printing_neither_builds_nor_computes_the_bias(name, forbid_builds):
    original = solve_case(name)
    solved = original.solved._replace(bias=lambda: pytest.fail("the bias was computed"))
    solution = MatrixFreeSolution(original.task, solved, original.source)
    forbid_builds()
    for result in (solution, DeferredSolution(solution)):
        for text in (repr(result), str(result), result._repr_html_()):
            assert "solved matrix-free" in text
            assert ("relative value" in text) == ("average" in name)


def test_a_table_of_the_first_states_says_so(monkeypatch):
    monkeypatch.setattr(matrix_free_summaries, "_MAX_STATES", 3)
    monkeypatch.setattr(matrix_free_summaries, "_MIN_STAGE_STATES", 1)
    summary = summarize_values(solve_case("discounted"))
    assert [row[0][-11:] for row in summary.table.rows] == ["later=0..1)", "0, later=2)"]
    assert summary.table.is_truncated
    assert summary.notes == ["The table covers only the first 3 states."]


def test_an_evaluation_prints_and_plots_without_its_optimum(forbid_builds, tmp_path):
    expected = ctg.evaluate(Shop(), order_one, matrix_free=False)
    forbid_builds()
    evaluation = ctg.evaluate(Shop(), order_one, matrix_free=True)
    for x, value in summarize_values(evaluation).table.rows:
        assert value == pytest.approx(expected.value(x))
    assert get_pixels(evaluation, "policy") == get_pixels(expected, "policy")
    ctg.report(evaluation, tmp_path / "report.html")
    assert "optimum" not in vars(evaluation)


@each_case
def test_a_report_has_both_figures_and_every_state(name, forbid_builds, tmp_path):
    forbid_builds()
    ctg.report(solution := solve_case(name), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 2
    assert page.rpartition("<table")[2].count("<tr") == 1 + len(list_decisions(solution))


# ---- Plots


def draw_plot(result, *what, **options):
    return result.plot(*what, ax=Figure().subplots(), **options)


def get_pixels(result, *what, **options):
    """Return the rounded numbers of each panel's images and lines."""
    ax = draw_plot(result, *what, **options)
    arrays = [
        array
        for panel in (ax, *ax.child_axes)
        for array in (
            *(image.get_array().filled(np.nan) for image in panel.images),
            *(line.get_xydata() for line in panel.lines),
        )
    ]
    assert arrays
    return [np.nan_to_num(array, nan=-99).round(2).tolist() for array in arrays]


@pytest.mark.parametrize(
    ("name", "what", "options"),
    [
        ("discounted", "policy", {}),
        ("discounted", "value", {"x": "later", "y": 0, "at": {"next_day": [0, 2]}}),
        ("total", "value", {"at": {"later": 1, "next_day": 0}}),
        ("finite", "value", {}),
        ("finite", "value", {"k": 2, "at": {"later": 0}}),
        ("stages", "policy", {"k": 3}),
        ("stages", "value", {"k": 3, "at": {0: 1.5}}),
        ("continuous-discounted", "policy", {}),
    ],
)
def test_a_plot_equals_that_of_the_stored_solution(name, what, options, forbid_builds):
    expected = get_pixels(solve_case(name, matrix_free=False), what, **options)
    forbid_builds()
    assert get_pixels(solve_case(name), what, **options) == expected


def test_a_large_plot_fixes_components_and_then_samples(monkeypatch):
    solution, stored = solve_case("discounted"), solve_case("discounted", matrix_free=False)
    monkeypatch.setattr(matrix_free_slices, "_MIN_STAGE_POINTS", 1)
    monkeypatch.setattr(matrix_free_slices, "MAX_POINTS", 20)
    options = {"x": "on_hand", "at": {"later": [0, 1]}}
    assert "sample" in draw_plot(solution, "value", **options).get_title()
    options = {"x": "on_hand", "at": {"later": 1}}
    assert "sample" not in draw_plot(solution, "value", **options).get_title()
    assert get_pixels(solution, "value", **options) == get_pixels(stored, "value", **options)
    monkeypatch.setattr(matrix_free_slices, "MAX_POINTS", 72)  # 24 of the 37 states of a stage
    solution, stored = solve_case("finite"), solve_case("finite", matrix_free=False)
    options = {"kind": "stages", "y": "on_hand"}
    assert draw_plot(solution, "value", **options).get_title().endswith("0.9\nat later = 0")
    assert get_pixels(solution, "value", **options) == get_pixels(stored, "value", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {"later": 7}}, "No state has"),
        ({"at": {"later": "many"}}, "No state has later = 'many'"),
        ({"at": {"on_hand": 5, "later": 2}}, "No state has"),
        ({"x": "latter"}, "no component 'latter'"),
        ({"k": -1}, "The stage k"),
    ],
)
def test_a_plot_rejects_an_invalid_slice(options, message):
    with pytest.raises(ctg.ModelError, match=message):
        draw_plot(solve_case("discounted"), **options)


def test_plots_of_the_chain_need_a_model_that_fits(monkeypatch):
    original = solve_case("discounted")
    expected = get_pixels(solve_case("discounted", matrix_free=False), "occupancy")
    assert get_pixels(original, "occupancy") == expected
    assert draw_plot(original, "gap").lines
    monkeypatch.setattr(limits, "MAX_STATES", 10)
    solution = MatrixFreeSolution(original.task, original.solved, original.source)
    for options in ({"what": "occupancy"}, {"what": "convergence"}, {"kind": "graph"}):
        with pytest.raises(ctg.ModelError, match="too large to build"):
            draw_plot(solution, **options)


# ---- Simulation


@pytest.mark.parametrize("name", DISCRETE_CASES)
def test_the_compiled_lookup_gives_the_episodes_of_action(name, forbid_builds, tmp_path):
    (problem, objective), solution = CASES[name], solve_case(name)
    forbid_builds()
    options = objective | {"episodes": 12, "seed": 0} | ({"steps": 50} if name == "average" else {})
    policy = (lambda x, k: solution.action(x, k)) if solution.horizon else solution.action
    expected = ctg.simulate(problem, policy, compiled=False, listed=False, **options)
    for result in (solution, save_and_load(solution, tmp_path), DeferredSolution(solution)):
        actual = ctg.simulate(problem, result, compiled=True, **options)
        assert actual.samples == pytest.approx(expected.samples, rel=1e-12)


@each_case
def test_a_simulation_agrees_with_the_value(name):
    (problem, objective), solution = CASES[name], solve_case(name)
    options = objective | ({"episodes": 30, "steps": 2000} if "average" in name else {})
    compiled = name in DISCRETE_CASES or None
    estimate = ctg.simulate(
        problem, solution, seed=0, confidence=0.999, compiled=compiled, **options
    )
    assert estimate.lower < solution.value() < estimate.upper


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("problem", "message"),
    [(Shop(can_close=False, capacity=1), "not feasible"), (Shop(), "has no state")],
)
def test_a_simulation_of_another_problem_names_the_state(problem, message, compiled):
    solution = solve_case("discounted")
    if message == "has no state":
        solution = ctg.solve(Shop(capacity=1), matrix_free=True)
        problem = type("Shop", (Shop,), {"start": lambda self: Stock(1, 1, 1)})()
    with pytest.raises(ctg.ModelError, match=rf"state Stock.*{message}"):
        ctg.simulate(problem, solution, 20, seed=0, compiled=compiled)


def test_a_solution_acts_in_a_generative_environment(forbid_builds):
    solution = solve_case("finite")
    forbid_builds()
    env = ctg.make_env(Shop(can_close=True), horizon=3, listed=False)
    comparison = ctg.compare(env, {"optimal": solution, "one": order_one}, 400, seed=0)
    assert comparison["optimal"].lower < solution.value() < comparison["optimal"].upper
    assert comparison["optimal"].mean < comparison["one"].mean


# ---- Files


@each_case
def test_a_saved_solution_has_the_same_values_and_actions(name, forbid_builds, tmp_path):
    solution = solve_case(name)
    forbid_builds()
    loaded = save_and_load(solution, tmp_path)
    assert str(loaded) == str(solution)
    for x, k in list_decisions(solution):
        assert loaded.bounds(x, k) == solution.bounds(x, k)
        assert loaded.action(x, k) == solution.action(x, k)
    assert str(save_and_load(loaded, tmp_path)) == str(solution)
    ctg.verify(loaded, CASES[name][0])


def test_a_saved_solution_says_what_needs_the_problem(tmp_path):
    loaded = save_and_load(solve_case("average"), tmp_path)
    assert ctg.evaluate(Shop(), loaded, criterion="average").value() == pytest.approx(
        loaded.value()
    )
    for query in (loaded.q, loaded.stationary, loaded.to_frame, lambda: loaded.bias):
        with pytest.raises(ctg.ModelError, match="needs the problem Shop"):
            query()


def rewrite_archive(path, key, change):
    with container.read_archive(path) as (header, arrays):
        entries = header if key in header else arrays
        entries[key] = change(entries[key])
    with path.open("wb") as stream:
        container.write_archive(header, arrays, stream)


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("discounted", "values_0", lambda values: values[1:]),
        ("discounted", "values_0", lambda values: values * np.nan),
        ("discounted", "policy_0", lambda policy: policy + 9),
        ("discounted", "policy_0", lambda policy: policy.astype(np.int16)),
        ("discounted", "members_0", lambda masks: masks | np.uint64(2**63)),
        ("discounted", "action_indices", lambda indices: indices + 1),
        ("discounted", "radii", lambda radii: -radii),
        ("discounted", "start_states", lambda states: states + 99),
        ("discounted", "boxes", lambda boxes: [boxes[0] | {"order": [0, 0, 1]}]),
        ("discounted", "boxes", lambda boxes: [boxes[0] | {"high": [10**9] * 3}]),
        ("discounted", "layout", lambda _: ["int"] * 4),
        ("average", "relative_values", lambda values: values[1:]),
        ("stages", "codes_2", lambda rows: rows[[0, *range(len(rows) - 1)]]),
        ("stages", "boxes", lambda boxes: boxes[:2]),
    ],
)
def test_a_corrupt_archive_is_rejected(name, key, change, tmp_path):
    solve_case(name).save(path := tmp_path / "solution.ctg")
    rewrite_archive(path, key, change)
    with pytest.raises(ctg.ModelError, match=r"solution\.ctg: .*corrupt.*check failed"):
        ctg.load(path)


def test_an_archive_has_version_2_and_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_CHUNK_BYTES", 7)
    solution = solve_case("discounted")
    assert np.array_equal(save_and_load(solution, tmp_path).values, solution.values)
    with zipfile.ZipFile(path := tmp_path / "solution.ctg") as archive:
        assert json.loads(archive.read("header.json"))["version"] == 2
    data = solution.solved.tables[0].values.tobytes()
    path.write_bytes(path.read_bytes().replace(data, data[::-1]))
    with pytest.raises(ctg.ModelError, match="CRC"):
        ctg.load(path)


@each_case
def test_a_policy_is_exported_in_batches(name, forbid_builds, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpts, "iterate_ranges", lambda size: slices.iterate_ranges(size, 5))
    forbid_builds()
    for suffix in ("tsv", "json"):
        (solution := solve_case(name)).save(tmp_path / f"policy.{suffix}")
    frame = pd.read_csv(tmp_path / "policy.tsv", sep="\t")
    records = json.loads((tmp_path / "policy.json").read_text())["policy"]
    assert frame["value"].tolist() == pytest.approx([row["value"] for row in records], rel=1e-14)
    assert len(records) == len(list_decisions(solution))
    for record in records:
        x = tuple(x) if isinstance(x := record["state"], list) else x
        k = record.get("stage", 0)
        assert (record["action"], record["value"]) == (solution.action(x, k), solution.value(x, k))


def test_an_export_past_the_limit_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_EXPORTED_ROWS", 35)
    with pytest.raises(ctg.ModelError, match="36 rows, past the limit of 35"):
        solve_case("discounted").save(tmp_path / "policy.json")
    assert not list(tmp_path.iterdir())


# ---- Verification


@pytest.fixture(params=["interpreted", "compiled"])
def each_explorer(request, monkeypatch):
    """Verify with each explorer, in blocks of a few states."""
    limit = 0 if request.param == "compiled" else np.inf
    monkeypatch.setattr(matrix_free_verification, "BUILD_STATES", JitBudget(limit))
    monkeypatch.setattr(streamed_backups, "_FIRST_BLOCK_STATES", 2)
    monkeypatch.setattr(compiled_explorer, "_BLOCK_OUTCOMES", 20)  # several batches in a block


def copy_solution(solution):
    """Return a copy of `solution` whose arrays may be modified."""
    tables = [
        type(table)(table.values.copy(), table.policy.copy(), table.radius)
        for table in solution.solved.tables
    ]
    h = solution.solved.relative_values
    solved = solution.solved._replace(
        tables=tables, relative_values=None if h is None else h.copy()
    )
    return MatrixFreeSolution(solution.task, solved, solution.source)


@each_case
@pytest.mark.usefixtures("each_explorer")
def test_verify_rejects_any_changed_value(name, forbid_builds):
    forbid_builds()
    ctg.verify(solve_case(name), problem := CASES[name][0])
    for k, table in enumerate(solve_case(name).solved.tables):
        for index, change in ((0, 1e-3), (table.values.size // 2, -1e-3), (-1, 1e-3)):
            solution = copy_solution(solve_case(name))
            h = solution.solved.relative_values
            (solution.solved.tables[k].values if h is None else h)[index] += change
            with pytest.raises(ctg.VerificationError, match=r"^At .*(proven bound|terminal rew)"):
                ctg.verify(solution, problem)


@each_case
@pytest.mark.parametrize("change", [-1e-3, 1e-3])
def test_verify_rejects_a_shift_of_all_values(name, change):
    solution = copy_solution(solve_case(name))
    for table in solution.solved.tables:
        table.values += change
    with pytest.raises(ctg.VerificationError, match=r"^At "):
        ctg.verify(solution, CASES[name][0])


@each_case
@pytest.mark.usefixtures("each_explorer")
def test_verify_rejects_every_other_action(name):
    original = solve_case(name)
    for index in (1, len(original.covered(0)) - 1):
        for entry in range(original.model.action_indices.size):
            if entry != original.solved.tables[0].policy[index]:
                solution = copy_solution(original)
                solution.solved.tables[0].policy[index] = entry
                with pytest.raises(ctg.VerificationError, match=r"falls short|infeasible|terminal"):
                    ctg.verify(solution, CASES[name][0])


@each_case
def test_verify_rejects_wide_bounds(name):
    solution = copy_solution(solve_case(name))
    table = solution.solved.tables[0]
    field = "relative" if name == "total" else "absolute"
    table.radius = table.radius._replace(**{field: 0.1})
    with pytest.raises(ctg.VerificationError, match="wider than the tolerance"):
        ctg.verify(solution, CASES[name][0])


@pytest.mark.parametrize(
    ("name", "problem", "message"),
    [
        ("discounted", Shop(penalty=4.01), "falls short"),
        ("discounted", Shop(penalty=3.99), "does better"),
        ("discounted", Shop(discount=0.8), "is for discount 0.9"),
        ("discounted", Shop(can_close=True), "leads outside"),
        ("average", Shop(can_close=True), "leads outside"),
        ("finite", Shop(), "proven bound"),
        ("stages", Reservoir(price=1.01), "does better"),
        ("stages", Reservoir(horizon=5), "is for horizon 4"),
        ("discounted", ctg.problems.LostSales(3, criterion=None), "the start differs"),
        ("discounted", ctg.problems.LostSales(2, criterion=None), "another shape"),
        ("continuous-average", ctg.problems.QueueAdmission(capacity=9), "leads outside"),
        ("continuous-average", ctg.problems.LostSales(1), "the sense or the kind"),
    ],
)
@pytest.mark.usefixtures("each_explorer")
def test_verify_rejects_another_problem(name, problem, message):
    with pytest.raises(ctg.VerificationError, match=message):
        ctg.verify(solve_case(name), problem)


@pytest.mark.usefixtures("each_explorer")
def test_verify_covers_growing_stages_and_infinite_values(tmp_path):
    problem = Shop(capacity=30_000, final_stockout_cost=np.inf)
    solution = save_and_load(ctg.solve(problem, horizon=4, matrix_free=True), tmp_path)
    assert solution.model.stages and solution.value((0, 0, 0), 3) == np.inf > solution.value()
    ctg.verify(solution, problem)
    for old, new in ((np.isinf, -50.0), (np.isfinite, -np.inf)):
        values = (changed := copy_solution(solution)).solved.tables[3].values
        values[old(values).argmax()] = new
        with pytest.raises(ctg.VerificationError, match="proven bound"):
            ctg.verify(changed, problem)


def test_only_a_deferred_solution_is_verified_against_an_mdp():
    solution, mdp = solve_case("discounted"), ctg.build(Shop())
    ctg.verify(DeferredSolution(solution), mdp)
    with pytest.raises(ctg.ModelError, match="against its Problem"):
        ctg.verify(solution, mdp)


# ---- The command line


def test_a_saved_solution_serves_the_other_commands(run_command, forbid_builds, tmp_path):
    stored = solve_case("discounted", matrix_free=False)
    forbid_builds()
    status, text = run_command(
        f"solve {SHOP} --checkpoint state.ctg --start 2,1,0 --json --out s.ctg --report r.html"
    )
    values = json.loads(text)
    assert not status and values["matrix_free"] and (tmp_path / "r.html").exists()
    assert values["lower"] <= stored.value((2, 1, 0)) <= values["upper"]
    assert run_command(f"verify s.ctg {SHOP}")[1].startswith("Verified Shop")
    assert "falls short" in run_command(f"verify s.ctg {SHOP} --set penalty=5")[0]
    assert "is for discount 0.9" in run_command(f"verify s.ctg {SHOP} --set discount=0.5")[0]
    expected = ctg.simulate(Shop(), solve_case("discounted"), 50, seed=0)
    assert str(expected) in run_command(f"simulate {SHOP} --policy s.ctg --seed 0 --episodes 50")[1]
    values = json.loads(run_command(f"evaluate {SHOP} --policy s.ctg --matrix-free --json")[1])
    assert values["value"] == pytest.approx(stored.value()) and "optimum" not in values
    command = f"evaluate {SHOP} --always 0 --matrix-free --optimum --json"
    assert json.loads(run_command(command)[1])["optimum"] == pytest.approx(stored.value())
    for command in ("solve s.ctg", "convert s.ctg s.drn", "simulate s.ctg", "train s.ctg"):
        assert "but not its model" in run_command(command)[0]
    assert "checkpoint of a solve" in run_command(f"verify state.ctg {SHOP}")[0]


def test_a_policy_with_arguments_compiles():
    policy = parse_model.load_policy(f"{problems.__file__}:order_up_to(level=4)", Shop(), None)
    options = {"episodes": 5, "seed": 0, "listed": False}
    expected = ctg.simulate(Shop(), lambda x: problems.order_up_to(x, 4), compiled=False, **options)
    assert ctg.simulate(Shop(), policy, compiled=True, **options).mean == pytest.approx(
        expected.mean
    )


def test_a_start_that_is_not_reachable_is_solved_too(run_command):
    expected = json.loads(run_command(f"solve {SHOP} --start 7,-2,0 --json")[1])
    values = json.loads(run_command(f"solve {SHOP} --start 7,-2,0 --json --matrix-free")[1])
    assert values["lower"] <= expected["value"] <= values["upper"]


def test_the_commands_leave_the_choice_of_solver_to_the_library(run_command, monkeypatch):
    expected = solve_case("discounted", matrix_free=False).value()
    monkeypatch.setattr(limits, "MAX_STATES", 10)
    assert json.loads(run_command(f"solve {SHOP} --json")[1])["value"] == pytest.approx(expected)
    assert "solved matrix-free" in run_command(f"solve {SHOP} --start 0,0,0")[1]
    assert "solved matrix-free" in run_command(f"evaluate {SHOP} --always 0")[1]
    assert "grown past" in run_command(f"solve {SHOP} --no-matrix-free")[0]


def test_printing_a_deferred_solution_builds_nothing(run_command, forbid_builds, monkeypatch):
    deferred = DeferredSolution(solve_case("total"))
    monkeypatch.setattr(ctg, "solve", lambda *_, **__: deferred)
    forbid_builds()
    assert run_command(f"solve {SHOP}") == (0, f"{deferred}\n")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve forest --matrix-free --reach 0", "--reach does not apply to a matrix-free"),
        ("solve forest --matrix-free --max-states 9", "--max-states does not apply"),
        ("solve forest --checkpoint c.ctg --widen size", "--widen does not apply"),
        ("solve forest --checkpoint c.ctg --out c.ctg", "must be different files"),
        ("solve forest --checkpoint c.ctg --no-matrix-free", "checkpoint needs the matrix-free"),
        ("solve forest --device tpu", "device"),
        ("solve pendulum --matrix-free", "--matrix-free does not apply to a plant"),
        ("solve mountain-car --device cuda", "--device does not apply on a grid"),
        ("evaluate forest --matrix-free --policy random", "--policy random does not apply"),
    ],
)
def test_conflicting_options_are_rejected(run_command, command, message):
    assert message in run_command(command)[0]


RANK_MODEL = """
import os
from mpi4py import MPI
from matrix_free.problems import Shop as Base

print("loading")
if MPI.COMM_WORLD.rank == 1:
    {failure}

class Shop(Base):
    pass
"""


def run_ranks(directory, command, failure="pass", last_rank_options=()):
    """Run `command` in two ranks, on a model file that executes `failure` in rank 1."""
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    shutil.copytree(Path(problems.__file__).parent, directory / "matrix_free", dirs_exist_ok=True)
    (directory / "model.py").write_text(RANK_MODEL.format(failure=failure))
    rank = ["-n", "1", sys.executable, "-m", "costtogo", *command.split(), "--mpi"]
    return subprocess.run(
        [launcher, *rank, ":", *rank, *last_rank_options],
        cwd=directory,
        env=os.environ | {"MPIEXEC_TIMEOUT": "300"},  # the launcher then kills the ranks
        capture_output=True,
        text=True,
        timeout=330,
    )


def test_only_rank_0_prints_and_writes(tmp_path):
    solution = solve_case("discounted")
    result = run_ranks(
        tmp_path, "solve model.py:Shop --json --out s.ctg", "os.chdir('matrix_free')"
    )
    assert result.returncode == 0, result.stderr
    assert "2 ranks" in json.loads(result.stdout)["diagnostics"][0]["detail"]
    assert result.stderr.count("loading") == 1
    assert list(tmp_path.rglob("*.ctg")) == [tmp_path / "s.ctg"]
    assert np.array_equal(ctg.load(tmp_path / "s.ctg").values, solution.values)


@pytest.mark.parametrize(
    ("command", "failure", "message"),
    [
        ("solve model.py:Shop", "open('absent.csv')", "Error: Rank 1 failed:"),
        ("evaluate model.py:Shop --always 0", "open('absent.csv')", "absent.csv"),
        ("solve model.py:Shop --out absent/s.ctg", "pass", "no such directory"),
        ("solve model.py:Shop", "Base.cost = lambda self, x: 1 / 0", "another problem"),
    ],
)
def test_a_failing_rank_stops_the_job_with_its_message(tmp_path, command, failure, message):
    result = run_ranks(tmp_path, command, failure)
    assert result.returncode != 0 and not result.stdout
    assert (
        len(re.findall("^Error: ", result.stderr, re.MULTILINE)) == 1 and message in result.stderr
    )
    assert "Traceback" not in result.stderr


def test_a_usage_error_in_one_rank_stops_the_job(tmp_path):
    result = run_ranks(tmp_path, "solve model.py:Shop", last_rank_options=["--unknown"])
    assert result.returncode == 2 and "No such option" in result.stderr
