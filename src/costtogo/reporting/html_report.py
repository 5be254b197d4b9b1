"""`report`: a self-contained HTML page for a solve, a training run or a sweep."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from costtogo.control import Plant, Trajectory
from costtogo.errors import ConvergenceError, ModelError
from costtogo.experiments.agent_assessment import compute_assessment
from costtogo.experiments.curves import Curves
from costtogo.experiments.environments import get_problem
from costtogo.experiments.plant_assessment import PlantAssessment
from costtogo.frontend.parameters import get_parameter_defaults
from costtogo.io import files
from costtogo.model.problem import Problem
from costtogo.reporting.dispatch import summarize_result
from costtogo.reporting.html_page import HtmlPage
from costtogo.reporting.summaries.agents import summarize_training
from costtogo.reporting.summaries.estimates import summarize_curves
from costtogo.reporting.summaries.exact import summarize_values
from costtogo.reporting.summaries.frames import (
    get_varied_parameters,
    make_frame_table,
    summarize_sweep,
)
from costtogo.reporting.summaries.plants import summarize_plant_solution, summarize_trajectory
from costtogo.reporting.summaries.state_table import has_action_column, make_state_table
from costtogo.reporting.summary import Field
from costtogo.runtime.formatting import format_label
from costtogo.simulation.agent import Agent
from costtogo.simulation.training_log import Statistics
from costtogo.solvers.results.values import START, Values
from costtogo.visualization import figures
from costtogo.visualization.api import plot
from costtogo.visualization.columns import is_dataframe

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 2000
# The convergence plot re-runs the solver, and the occupancy measure needs another solve, so
# both are omitted for larger models.
_MAX_TRANSITIONS_FOR_DIAGNOSTICS = 3_000_000
_MAX_FIGURES = 8
_MAX_STATES_IN_GRAPH = 6  # the policy of so small a model is a graph, which shows the values too

Plotter = Callable[..., object]  # draws on the axes that it receives as `ax`


def check_destination(file: Path) -> None:
    """Raise ModelError unless `file` is an HTML path in an existing directory."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise ModelError(f"The report path must end in .html, got {file}.")
    files.check_output_path(file)


def report(
    result: object,
    path: str | os.PathLike[str],
    *,
    problem: object = None,
    start: Any = START,
    stats: Statistics | None = None,
    command: str | None = None,
) -> None:
    """Write a self-contained HTML page to `path`. Its size is bounded for any model size.

    `result` is a solution or an evaluation, reported from the state `start`; a plant's trajectory;
    a learner, with the `stats` of its run; learning curves; or a sweep's table. The page lists the
    parameters of `problem`, and shows `command` as the way to reproduce it.
    """
    check_destination(file := Path(path).expanduser())
    if isinstance(result, Values):
        page = _make_values_page(result.matrix_free_result or result, start)
    elif isinstance(result, PlantAssessment):
        page = _make_plant_page(result)
    elif isinstance(result, Trajectory):
        page = HtmlPage(summarize_trajectory(result))
        _add_trajectory(page, result)
    elif isinstance(result, Agent):
        page = _make_agent_page(result, stats)
        problem = get_problem(result.env) if problem is None else problem
    elif isinstance(result, Curves):
        page = _make_curves_page(result)
    elif is_dataframe(result):
        page = _make_sweep_page(result)
    else:
        raise ModelError(
            f"Cannot write a report for {type(result).__name__}. Solve or train it first."
        )
    if parameters := _get_parameters(problem):
        page.add_heading("Parameters")
        page.add_fields(Field(name, format_label(value)) for name, value in parameters.items())
    if command:
        page.add_heading(f"To reproduce it, with costtogo {metadata.version('costtogo')}")
        page.add_code(command)
    with files.add_error_context(file), files.write_atomically(file) as stream:
        stream.write(page.to_html().encode())


def _get_parameters(problem: object) -> Mapping[str, Any]:
    """Return the parameters of a problem, a plant or an environment. A dict is returned as is."""
    if isinstance(problem, dict):
        return problem
    problem = get_problem(problem) or problem
    if not isinstance(problem, Problem | Plant):
        return {}
    problem_type: Any = type(problem)
    names = get_parameter_defaults(problem_type)
    # A constructor need not store each of its parameters.
    return {name: getattr(problem, name) for name in names if hasattr(problem, name)}


def _make_values_page(result: Values, start: Any) -> HtmlPage:
    page, model = HtmlPage(summarize_values(result, start, row_limit=0)), result.model
    quantities = ["policy"] if model.has_choices else []
    if model.n_states > _MAX_STATES_IN_GRAPH or model.is_matrix_free or not model.has_choices:
        quantities.append("value")
    transition_count = math.inf if model.is_matrix_free else model.n_transitions
    if transition_count * (result.horizon or 1) <= _MAX_TRANSITIONS_FOR_DIAGNOSTICS:
        quantities += ["occupancy", "convergence"]
    _add_figures(page, _make_plotters(result, quantities))
    _add_state_table(page, result)
    return page


def _make_plant_page(assessment: PlantAssessment) -> HtmlPage:
    page = HtmlPage(summarize_plant_solution(assessment))
    try:
        trajectory = assessment.trajectory
    except ModelError:  # the plant has no dt to simulate with
        return page
    _add_trajectory(page, trajectory)
    return page


def _make_agent_page(agent: Agent, stats: Statistics | None) -> HtmlPage:
    assessment = compute_assessment(agent, score_prediction=True, allow_simulation=False)
    scores = assessment.scores
    # An exact value supersedes a simulated one.
    agent_summary = summarize_result(agent, allow_computation=scores is None)
    page = HtmlPage(summarize_training(agent_summary, stats, assessment))
    plotters: dict[str, Plotter] = {} if stats is None else {"reward": stats.plot}
    if scores is None:
        _add_figures(page, plotters | _make_plotters(agent, ["policy", "value"]))
        return page
    plotters["learned policy"] = functools.partial(scores.evaluation.plot, "policy")
    plotters["optimal policy"] = functools.partial(scores.optimum.plot, "policy")
    _add_figures(page, plotters)
    _add_state_table(page, scores.evaluation)
    return page


def _make_curves_page(curves: Curves) -> HtmlPage:
    page = HtmlPage(summarize_curves(curves))
    _add_figures(page, _make_plotters(curves, curves.measures))
    groups = curves.to_frame().drop(columns="run").groupby(["learner", curves.unit], sort=False)
    _add_dataframe(page, "Means over the runs", groups.mean().reset_index())
    return page


def _make_sweep_page(frame: "pd.DataFrame") -> HtmlPage:
    page = HtmlPage(summarize_sweep(frame, row_limit=0))
    excluded = {*get_varied_parameters(frame), "lower", "upper", "optimum", "steps", "error"}
    _add_figures(page, _make_plotters(frame, [name for name in frame if name not in excluded]))
    _add_dataframe(page, "Cells", frame)
    return page


def _make_plotters(result: object, quantities: Iterable[str]) -> dict[str, Plotter]:
    return {quantity: functools.partial(plot, result, quantity) for quantity in quantities}


def _add_figures(page: HtmlPage, plotters: Mapping[str, Plotter]) -> None:
    """Add a figure for each of `plotters`, by alt text. Skip those that do not apply."""
    page.add_heading("Figures")
    for alt_text, draw_plot in list(plotters.items())[:_MAX_FIGURES]:
        figure = figures.create_figure()
        try:
            draw_plot(ax=figure.subplots())
        except (ModelError, ConvergenceError):
            continue
        figures.freeze_layout(figure)
        page.add_image(figures.encode_palette_png(figure), alt_text)


def _add_trajectory(page: HtmlPage, trajectory: Trajectory) -> None:
    _add_figures(page, {"trajectory": trajectory.plot})
    _add_dataframe(page, "Trajectory", trajectory.to_frame())


def _add_state_table(page: HtmlPage, result: Values) -> None:
    table = make_state_table(result, MAX_ROWS)
    total = sum(len(result.covered(k)) for k in range(result.horizon or 1))
    suffix = ".ctg" if result.model.is_matrix_free else ".csv"
    note = (
        f"These are {len(table.rows):,} of {total:,}. Save the policy as {suffix} to have them all."
    )
    page.add_heading("Policy" if has_action_column(result) else "Values")
    page.add_table(table, note if len(table.rows) < total else "")


def _add_dataframe(page: HtmlPage, heading: str, frame: "pd.DataFrame") -> None:
    sample = frame[:: math.ceil(len(frame) / MAX_ROWS) or 1]
    note = f"These are {len(sample):,} of {len(frame):,}." if len(sample) < len(frame) else ""
    page.add_heading(heading)
    page.add_table(make_frame_table(sample), note)
