"""The commands on explicit models: solve, evaluate, convert, verify and list."""

__lazy_modules__ = [
    "costtogo.analysis.truncation",
    "costtogo.io.policy",
    "costtogo.reporting.summaries.analysis",
]

import dataclasses
import inspect
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import costtogo as ctg
from costtogo.analysis.truncation import compare_solutions, widen_problem
from costtogo.builder.property_reduction import apply_property
from costtogo.cli import output, parse_model, ranks, report_option
from costtogo.cli.commands import solve_grid
from costtogo.cli.options import (
    AsJson,
    Average,
    Checkpoint,
    Device,
    Discount,
    Horizon,
    MatrixFree,
    Maximize,
    MaxStates,
    MaxTransitions,
    Minimize,
    Model,
    Mpi,
    Out,
    Reach,
    Report,
    Reward,
    Rows,
    Settings,
    Start,
    Tolerance,
    Total,
    Until,
)
from costtogo.cli.solve_request import build_model, check_finite, make_request
from costtogo.control import Plant
from costtogo.frontend.parameters import get_parameter_defaults
from costtogo.io import files, python_loader
from costtogo.io.policy import read_table
from costtogo.model.properties import RewardSelection
from costtogo.problems import CATALOGUE
from costtogo.problems.plants import PLANTS
from costtogo.reporting.json_renderer import encode_json
from costtogo.reporting.summaries.analysis import summarize_truncation_check
from costtogo.reporting.summaries.exact import summarize_optimality_gap, summarize_values
from costtogo.reporting.summary import DEFAULT_ROW_COUNT
from costtogo.reporting.text_renderer import render_text
from costtogo.runtime.formatting import escape_unprintable
from costtogo.solvers.api import resolve_objective
from costtogo.solvers.matrix_free.placement import Placement


def run_solve(
    model: Model,
    settings: Settings = None,
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    total: Total = False,
    reach: Reach = None,
    until: Until = None,
    reward: Reward = None,
    minimize: Minimize = False,
    maximize: Maximize = False,
    start: Start = None,
    method: Annotated[
        str | None, Option(help="Such as value-iteration; for a plant, lqr, ilqr or collocation.")
    ] = None,
    widen: Annotated[
        list[str] | None,
        Option(
            metavar="CAP[=VALUE]",
            help="Re-solve with this truncation cap raised, and compare. Repeatable.",
        ),
    ] = None,
    grid: Annotated[
        str | None,
        Option(metavar="AXES", help="For continuous states: N, or N or LOW:HIGH:N for each axis."),
    ] = None,
    refine: Annotated[bool, Option("--refine", help="Solve on a finer grid too.")] = False,
    tolerance: Tolerance = None,
    max_states: MaxStates = None,
    max_transitions: MaxTransitions = None,
    matrix_free: MatrixFree = None,
    device: Device = "cpu",
    checkpoint: Checkpoint = None,
    mpi: Mpi = False,
    rows: Rows = DEFAULT_ROW_COUNT,
    as_json: AsJson = False,
    out: Out = None,
    report: Report = None,
) -> None:
    """Compute an optimal policy and the optimal value function."""
    placement = Placement(matrix_free, device, checkpoint, ranks.get_communicator(mpi))
    limits = {"max_states": max_states, "max_transitions": max_transitions}
    query: dict[str, Any] = {
        "reach": reach,
        "until": until,
        "reward": reward,
        "min": minimize,
        "max": maximize,
    }
    # These options apply only to a model with an explicit state space.
    explicit_model_options = query | {"widen": widen} | limits
    explicit_model_options |= {
        "matrix_free": matrix_free,
        "device": device != "cpu",
        "checkpoint": checkpoint,
        "mpi": mpi,
    }
    with ranks.join_ranks(placement.communicator) as group:
        with group.share_failures():
            if not group.rank:
                _check_outputs(model, out, report, checkpoint)
            with output.redirect_stdout_to_stderr():
                problem = parse_model.load_problem(model, settings or [], horizon, discount)
            if grid or solve_grid.needs_grid(problem):
                parse_model.reject_options(
                    "on a grid", **explicit_model_options, start=start, method=method
                )
                objective = parse_model.parse_objective(horizon, discount, average, total)
                objective |= parse_model.drop_unset(tolerance=tolerance)
                solve_grid.solve_continuous_model(
                    problem, grid, objective, refine, as_json, out, report
                )
                return
            if refine:
                raise ctg.ModelError("--refine requires --grid.")
            if isinstance(problem, Plant):
                from costtogo.cli.commands import solve_plant

                parse_model.reject_options(
                    "to a plant", average=average, total=total, **explicit_model_options
                )
                plant_options = {
                    "start": start and parse_model.parse_literal(start),
                    "horizon": horizon,
                    "discount": discount,
                }
                solve_plant.solve_plant(
                    problem, plant_options, method, tolerance, rows, as_json, out, report
                )
                return
            with output.redirect_stdout_to_stderr():
                objective = parse_model.parse_objective(horizon, discount, average, total)
                request = make_request(
                    problem, start, objective, limits, query, placement, "--widen" * bool(widen)
                )
            request.keywords |= parse_model.drop_unset(tolerance=tolerance)
        with output.redirect_stdout_to_stderr():
            solution, truncation_check = request.run_solver(ctg.solve, method=method), None
            if widen:
                relaxed_problem, caps = widen_problem(
                    problem, *parse_model.parse_caps(widen, problem)
                )
                widened_solution = ctg.solve(
                    build_model(relaxed_problem, start, objective, limits)[0], **request.keywords
                )
                truncation_check = compare_solutions(solution, widened_solution, caps, request.x)
        if group.rank:
            return
    if not (total or until) and _never_terminates(solution):
        output.print_note("Note: this process never terminates. Try --average, or a --discount.")
    if out is not None:
        solution.save(out)
    report_option.write_report(report, solution, problem=problem, start=request.x)
    summary = summarize_values(solution, request.x, output.get_row_limit(rows, as_json))
    if truncation_check:
        summary = summary.append_section(summarize_truncation_check(truncation_check))
    output.print_summary(summary, as_json)


def _check_outputs(
    model: str, out: Path | None, report: Path | None, checkpoint: Path | None
) -> None:
    report_option.check_report_path(report)
    if out is not None:
        parse_model.check_destination(out, model, is_solution=True)
        if checkpoint is not None and checkpoint.resolve() == out.resolve():
            raise ctg.ModelError(f"--out and --checkpoint must be different files, got {out}.")


def _never_terminates(solution: ctg.Solution) -> bool:
    if solution.criterion != "total" or solution.matrix_free_result:
        return False
    return not solution.model.terminal.any() and abs(solution.values).min() == math.inf


def run_evaluate(
    model: Model,
    policy: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="random, a method or function in the model's file, file.py:function, a saved "
            "solution, or a table of states and actions. "
            "Arguments may follow, as in base_stock(28).",
        ),
    ] = None,
    always: Annotated[str | None, Option(metavar="ACTION", help="Always take this action.")] = None,
    optimum: Annotated[
        bool | None,
        Option(
            "--optimum/--no-optimum",
            help="Compare with the optimal value. By default, unless it is matrix-free.",
        ),
    ] = None,
    settings: Settings = None,
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    total: Total = False,
    reach: Reach = None,
    until: Until = None,
    reward: Reward = None,
    minimize: Minimize = False,
    maximize: Maximize = False,
    start: Start = None,
    tolerance: Tolerance = None,
    max_states: MaxStates = None,
    max_transitions: MaxTransitions = None,
    matrix_free: MatrixFree = None,
    device: Device = "cpu",
    checkpoint: Checkpoint = None,
    mpi: Mpi = False,
    rows: Rows = DEFAULT_ROW_COUNT,
    as_json: AsJson = False,
) -> None:
    """Evaluate a policy exactly, and compare its value with the optimal value."""
    placement = Placement(matrix_free, device, checkpoint, ranks.get_communicator(mpi))
    limits = {"max_states": max_states, "max_transitions": max_transitions}
    query = {"reach": reach, "until": until, "reward": reward, "min": minimize, "max": maximize}
    with ranks.join_ranks(placement.communicator) as group, output.redirect_stdout_to_stderr():
        with group.share_failures():
            if policy is not None and always is not None:
                raise ctg.ModelError(
                    f"Specify --policy or --always, not both. Got --policy {policy!r:.60} and "
                    f"--always {always!r:.60}."
                )
            problem = parse_model.load_problem(model, settings or [], horizon, discount)
            objective = parse_model.parse_objective(horizon, discount, average, total)
            matrix_option = "--policy random" * (policy == "random")
            request = make_request(
                problem,
                start,
                objective,
                limits,
                query,
                placement,
                matrix_option,
                prefers_matrix=True,
            )
            request.keywords |= parse_model.drop_unset(tolerance=tolerance)
            mdp = request.mdp
            policy_function = (
                None if policy is None else _load_policy_or_table(policy, problem, mdp)
            )
            if always is not None:
                action = (
                    always if mdp and always in mdp.actions else parse_model.parse_literal(always)
                )
                policy_function = lambda x: action  # noqa: E731
            elif policy_function is None and mdp and mdp.has_choices:
                raise ctg.ModelError(
                    "A policy is required. Specify --policy NAME or --always ACTION."
                )
        evaluation = request.run_solver(ctg.evaluate, policy_function)
        if group.rank:
            return
        is_slow = evaluation.model.is_matrix_free
        if optimum is None and is_slow:
            output.print_note("Note: --optimum compares with the optimum, by another solve.")
        shows_gap = not is_slow if optimum is None else optimum
        summarize = summarize_optimality_gap if shows_gap else summarize_values
        summary = summarize(evaluation, request.x, output.get_row_limit(rows, as_json))
    output.print_summary(summary, as_json)


def run_convert(
    model: Model,
    destination: Annotated[
        Path,
        Argument(
            metavar="FILE", help="A .ctg, .csv, .tsv or .drn file; .gz, .xz or .bz2 may follow."
        ),
    ],
    settings: Settings = None,
    discount: Discount = None,
    horizon: Horizon = None,
    reward: Reward = None,
    max_states: MaxStates = None,
    max_transitions: MaxTransitions = None,
) -> None:
    """Write a model in another format."""
    parse_model.check_destination(destination, model, is_solution=False)
    with output.redirect_stdout_to_stderr():
        problem = parse_model.load_problem(model, settings or [], horizon, discount)
        limits = {"max_states": max_states, "max_transitions": max_transitions}
        mdp = build_model(
            problem, None, {"horizon": horizon, "discount": discount, "criterion": None}, limits
        )[0]
    mdp = dataclasses.replace(mdp, objective=resolve_objective(mdp, horizon, discount, None))
    (mdp if reward is None else apply_property(mdp, RewardSelection(reward))).save(destination)
    size = f"{mdp.n_states:,} states, {mdp.n_transitions:,} transitions"
    print(escape_unprintable(f"Wrote {destination}: {size}. {mdp.note}".strip()))


def run_verify(
    solution: Annotated[Path, Argument(metavar="SOLUTION", help="A file from `solve --out`.")],
    model: Model,
    settings: Settings = None,
) -> None:
    """Check a saved solution's error bounds against a model, without re-solving."""
    saved_solution = _load_solution(solution)
    with output.redirect_stdout_to_stderr():
        horizon, discount, _ = saved_solution.task.overrides.values()
        problem = parse_model.load_problem(model, settings or [], horizon, discount)
        check_finite(problem)
        ctg.verify(saved_solution, problem)
    summary = summarize_values(saved_solution, row_limit=0)
    print(render_text(dataclasses.replace(summary, title=f"Verified {summary.title}")))


def run_list(as_json: AsJson = False) -> None:
    """List the catalogue's problems and plants, with their parameters."""
    entries: dict[str, Any] = {
        name: {
            "about": str(inspect.getdoc(cls)).splitlines()[0],
            "parameters": {
                k: v for k, v in get_parameter_defaults(cls).items() if not k.endswith("_names")
            },
        }
        for name, cls in (CATALOGUE | PLANTS).items()
    }
    if as_json:
        print(encode_json(entries))
        return
    for name, entry in entries.items():
        defaults = (
            f"{key}={value!r}".replace(" ", "") for key, value in entry["parameters"].items()
        )
        print(f"{name}\n    {entry['about']}\n    {'  '.join(defaults)}")


def _load_solution(path: Path) -> ctg.Solution:
    if not isinstance(solution := ctg.load(path), ctg.Solution):
        raise ctg.ModelError(f"{path} holds no solution. Make one with `solve --out FILE.ctg`.")
    return solution


def _load_policy_or_table(name: str, problem: Any, mdp: ctg.MDP | None) -> Any:
    path = Path(name)
    if files.get_format_suffix(path) == ".ctg" and path.is_file():
        return _load_solution(path)
    if path.suffix and path.is_file() and not python_loader.is_python_reference(name):
        return read_table(path)
    return parse_model.load_policy(name, problem, mdp)
