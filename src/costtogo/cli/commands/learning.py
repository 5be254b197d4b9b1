"""The commands simulate, train and reproduce. Each imports its dependencies when it runs."""

import secrets
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import costtogo as ctg
from costtogo.cli import output, parse_model, report_option
from costtogo.cli.options import (
    DEFAULT_EPISODES,
    AsJson,
    Average,
    Discount,
    Episodes,
    Horizon,
    LearnerSettings,
    Model,
    Report,
    Seed,
    Settings,
    Steps,
    Total,
)
from costtogo.control import Plant
from costtogo.errors import suggest_name


def run_simulate(
    model: Model,
    policy: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="optimal (the default), random, a method or function in the model's file, "
            "file.py:function, or a saved solution or learner. Repeat it to compare.",
        ),
    ] = None,
    episodes: Annotated[int | None, Option(min=1, metavar="N", help="1,000 by default.")] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Truncate a non-terminating episode here.")
    ] = None,
    seed: Seed = None,
    confidence: Annotated[float, Option(help="The confidence level of the intervals.")] = 0.95,
    settings: Settings = None,
    discount: Discount = None,
    horizon: Horizon = None,
    average: Average = False,
    total: Total = False,
    as_json: AsJson = False,
) -> None:
    """Estimate policy values by Monte Carlo simulation, with common random numbers."""
    from costtogo.builder.converters.gymnasium_table import has_exact_table
    from costtogo.cli import parse_agent
    from costtogo.reporting.summaries.estimates import summarize_comparison
    from costtogo.simulation.factory import choose_simulator_options, make_simulator
    from costtogo.simulation.protocols import is_environment

    with output.redirect_stdout_to_stderr():
        problem = parse_agent.load_model(model, settings or [], horizon, discount)
        if is_environment(problem) and has_exact_table(problem):
            problem = ctg.MDP.from_gymnasium(problem)
        objective = parse_model.parse_objective(horizon, discount, average, total)
        names = policy or ["optimal"]
        source: Any
        if isinstance(problem, Plant):
            source, title = problem, type(problem).__name__
            policies, options = parse_agent.make_controllers(names, problem, **objective)
        elif is_environment(problem):
            source, title, options = problem, model, parse_model.drop_unset(**objective)
            policies = {name: parse_agent.load_policy(name, problem, None) for name in names}
        else:
            saved = {n: parse_agent.load_saved_policy(n) for n in names}
            if isinstance(problem, ctg.Problem) and "optimal" not in names:
                objective |= choose_simulator_options(saved.values())
            source, options = make_simulator(problem, **objective), {}
            title = source.name
            policies = {n: saved[n] or parse_agent.load_policy(n, problem, source) for n in names}
        options |= {"episodes": episodes, "steps": steps, "seed": seed}
        result = ctg.compare(source, policies, confidence=confidence, **options)
    output.print_summary(summarize_comparison(result, title), as_json)


def run_train(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="As for solve; or a test bed, or the id of a Gymnasium environment.",
        ),
    ],
    agent: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="q-learning by default. Repeat it to compare."),
    ] = None,
    agent_settings: LearnerSettings = None,
    episodes: Episodes = None,
    steps: Steps = None,
    runs: Annotated[
        int | None, Option(min=1, metavar="N", help="Average learning curves over N runs.")
    ] = None,
    seed: Seed = None,
    resume: Annotated[
        Path | None, Option(metavar="FILE", help="Resume training from a saved learner.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the learner as .ctg, or the curves as .csv or .png."),
    ] = None,
    settings: Settings = None,
    discount: Discount = None,
    horizon: Horizon = None,
    as_json: AsJson = False,
    report: Report = None,
) -> None:
    """Train learners, and compare their greedy policies with the exact optimum."""
    from costtogo.cli import parse_agent
    from costtogo.experiments.agent_assessment import compute_assessment
    from costtogo.reporting.summaries.agents import summarize_agent, summarize_training
    from costtogo.reporting.summaries.estimates import summarize_curves
    from costtogo.simulation.bandit_environments import BanditEnv

    report_option.check_report_path(report)
    seed_arguments: list[str] = []
    if report and seed is resume is None:  # so that the report's command is reproducible
        seed_arguments = ["--seed", str(seed := secrets.randbelow(10**6))]
    with output.redirect_stdout_to_stderr():
        env = parse_agent.make_environment(model, settings or [], horizon, discount, seed)
        agents = parse_agent.make_agents(agent or [], agent_settings or [], resume, env)
        is_testbed = isinstance(env, BanditEnv)
        is_multi_run = bool(runs or len(agents) > 1 or (out and parse_agent.is_curves_file(out)))
        if out is not None:
            parse_agent.check_destination(out, model, is_multi_run)
        if is_testbed and not steps:
            steps, episodes = (episodes or 1) * env.max_episode_steps, None
        run_length = episodes or (None if steps else DEFAULT_EPISODES), steps
        if not is_multi_run:
            ((name, learner),) = agents.items()
            stats, _ = ctg.train(env, learner, *run_length, seed=seed, return_trajectory=False)
            if out is not None:
                learner.save(out)
            assessment = compute_assessment(learner, score_prediction=False, allow_simulation=True)
            summary = summarize_training(summarize_agent(learner), stats, assessment, name)
            report_option.write_report(report, learner, *seed_arguments, stats=stats)
        else:
            compute_curves: Any = ctg.bandit_curves if is_testbed else ctg.learning_curves
            options = {"seed": seed} | parse_model.drop_unset(runs=runs)
            curves = compute_curves(env, agents, *run_length[is_testbed:], **options)
            if out is not None:
                parse_agent.save_curves(curves, out)
            report_option.write_report(report, curves, *seed_arguments, problem=env)
            summary = summarize_curves(curves)
    output.print_summary(summary, as_json)


def run_reproduce(
    study: Annotated[str, Argument(help="windy-target, ten-armed, random-walk or cliff.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The figure: .png, .svg or .pdf. STUDY.png by default."),
    ] = None,
    runs: Annotated[int | None, Option(min=1, metavar="N", help="Override the run count.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Reproduce a textbook figure, and print its numerical results."""
    from costtogo.reporting.reproductions import REPRODUCTIONS
    from costtogo.visualization import figures

    if (name := parse_model.to_kebab_case(study)) not in REPRODUCTIONS:
        raise ctg.ModelError(f"There is no study {study!r}. {suggest_name(study, REPRODUCTIONS)}")
    figures.check_figure_path(out := out or Path(f"{name}.png"))
    figure = figures.create_figure()
    results = REPRODUCTIONS[name](figure, seed, *[runs] * bool(runs))
    figures.save_figure(figure, out)
    print(results)
    output.print_note(f"Wrote {out}.")
