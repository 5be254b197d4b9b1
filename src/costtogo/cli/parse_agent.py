"""Parse the arguments of `simulate` and `train` into environments, agents and policies."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import gymnasium as gym

from costtogo import control, io
from costtogo.agents import (
    LEARNERS,
    Aggregation,
    Fourier,
    Radial,
    Tiles,
    exponential,
    harmonic,
    linear,
)
from costtogo.builder.converters.gymnasium_table import has_exact_table
from costtogo.cli import parse_model
from costtogo.errors import ModelError, suggest_name
from costtogo.experiments.curves import Curves
from costtogo.experiments.environments import get_problem
from costtogo.experiments.learner_names import resolve_learner_name
from costtogo.experiments.output_paths import check_distinct_files
from costtogo.io import files
from costtogo.io.csv import cells
from costtogo.problems import CATALOGUE
from costtogo.runtime.introspection import get_signature
from costtogo.simulation.agent import Agent
from costtogo.simulation.bandit_environments import BANDIT_ENVIRONMENTS, BanditEnv
from costtogo.simulation.factory import make_env
from costtogo.simulation.protocols import Simulator
from costtogo.solvers.api import make_solve_request
from costtogo.solvers.results.solution import Solution
from costtogo.visualization import figures

# The schedules and feature encoders that a `--with` value may call.
_FACTORIES: dict[str, Any] = {
    factory.__name__.lower(): factory
    for factory in (linear, exponential, harmonic, Tiles, Fourier, Radial, Aggregation)
}


def _parse_assignments(texts: list[str], option: str) -> dict[str, Any]:
    for text in texts:
        if "=" not in text:
            raise ModelError(f"{option} must have the form NAME=VALUE, got {text!r}.")
    assignments = (text.partition("=") for text in texts)
    return {
        parse_model.to_snake_case(name): parse_setting_value(value)
        for name, _, value in assignments
    }


def parse_setting_value(text: str) -> Any:
    """Parse `text` as a literal, or as a call that constructs a schedule or a feature encoder."""
    if not (call := re.fullmatch(r"\s*([a-zA-Z]+)\((.*)\)\s*", text)):
        return parse_model.parse_literal(text)
    if (factory := _FACTORIES.get(call[1].lower())) is None:
        raise ModelError(
            f"There is no schedule or features {call[1]!r}. {suggest_name(call[1], _FACTORIES)}"
        )
    parts = [part for part in re.split(r",(?![^()\[\]]*[)\]])", call[2]) if part.strip()]
    positional = [parse_model.parse_literal(part) for part in parts if "=" not in part]
    return _call_checked(
        factory, *positional, **_parse_assignments([part for part in parts if "=" in part], call[1])
    )


def _call_checked(factory: Any, /, *positional: Any, **keywords: Any) -> Any:
    signature = get_signature(factory)
    for name in keywords.keys() - signature.parameters.keys():
        valid_names = [parameter for parameter in signature.parameters if parameter != "env"]
        raise ModelError(
            f"{factory.__name__} has no setting {name!r}. {suggest_name(name, valid_names)}"
        )
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise ModelError(
            f"In {factory.__name__}({', '.join(signature.parameters)}): {error}."
        ) from None
    return factory(*positional, **keywords)


def load_model(
    model: str, settings: list[str], horizon: float | None, discount: float | None
) -> Any:
    """Return the Problem, MDP or Gymnasium environment that `model` names."""
    is_catalogue_or_file = parse_model.to_kebab_case(model) in CATALOGUE or Path(model).exists()
    if is_catalogue_or_file or not (model in gym.registry or re.fullmatch(r"[\w/-]+-v\d+", model)):
        return parse_model.load_problem(model, settings, horizon, discount)
    try:
        return gym.make(model, **_parse_assignments(settings, "--set"))
    except (gym.error.Error, TypeError, ImportError) as error:
        raise ModelError(f"Gymnasium cannot make {model}: {error}") from None


def make_environment(
    model: str, settings: list[str], horizon: float | None, discount: float | None, seed: int | None
) -> Any:
    """Return an environment for `model`, which may also name a bandit testbed."""
    objective = parse_model.drop_unset(horizon=horizon, discount=discount)
    if testbed_type := BANDIT_ENVIRONMENTS.get(parse_model.to_kebab_case(model)):
        return _call_checked(
            testbed_type, **{"seed": seed} | objective | _parse_assignments(settings, "--set")
        )
    loaded_model = load_model(model, settings, horizon, discount)
    if isinstance(loaded_model, gym.Env) and not has_exact_table(loaded_model):
        if objective:
            raise ModelError(
                f"{model} has no explicit model, so --discount and --horizon do not apply. Use "
                "--with gamma=G or horizon=N."
            )
        return loaded_model
    return make_env(loaded_model, **objective)


def make_agents(names: list[str], setting_texts: list[str], resume: Path | None, env: Any) -> dict:
    """Construct the learners in `names` for `env`, or load the checkpoint `resume`.

    Each learner receives those of `setting_texts` that are among its hyperparameters.
    """
    settings = _parse_assignments(setting_texts, "--with")
    if isinstance(name := settings.get("features"), str):  # an encoder or a problem method
        problem = get_problem(env)
        settings["features"] = getattr(problem, name, None) or parse_setting_value(f"{name}()")
    if resume is not None:
        if names:
            raise ModelError(
                f"Specify --agent or --resume, not both. Got --agent {', '.join(names):.60} and "
                f"--resume {resume}."
            )
        return {str(resume): io.load(resume, env=env, **settings)}
    default = "epsilon-greedy" if isinstance(env, BanditEnv) else "q-learning"
    learner_types = {key: LEARNERS[key] for key in map(resolve_learner_name, names or [default])}
    accepted_names = {
        key: {f.name for f in dataclasses.fields(learner_type)[1:]}
        for key, learner_type in learner_types.items()
    }
    valid_names = set().union(*accepted_names.values())
    for name in settings.keys() - valid_names:
        raise ModelError(
            f"No selected learner has a setting {name!r}. {suggest_name(name, sorted(valid_names))}"
        )
    return {
        key: learner_type(
            env, **{name: settings[name] for name in accepted_names[key] & settings.keys()}
        )
        for key, learner_type in learner_types.items()
    }


def load_policy(name: str, problem: Any, simulator: Simulator | None) -> Any:
    """Return the policy `name`. `simulator` is None for a non-tabular Gymnasium environment."""
    if name == "random":
        return Agent()
    if name == "optimal":
        if simulator is None:
            raise ModelError(
                f"{problem.spec.id} has no exact table of transitions, so its optimal policy is "
                "unknown. Specify --policy: random, file.py:function or a saved learner."
            )
        if simulator.model is None:
            raise ModelError(
                f"{simulator.name} has too many states to enumerate, so its optimal policy is "
                "unknown. Specify --policy, such as a file from `costtogo solve --out FILE.ctg`."
            )
        return Solution(
            dataclasses.replace(make_solve_request(simulator.model), objective=simulator.objective)
        )
    model = simulator and simulator.model
    return load_saved_policy(name) or parse_model.load_policy(name, problem, model, ("optimal",))


def load_saved_policy(name: str) -> Solution | Agent | None:
    """Return the solution or the learner in the file `name`, or None if `name` is no such path."""
    is_file = name not in ("optimal", "random") and Path(name).is_file()
    if not is_file or io.python_loader.is_python_reference(name):
        return None
    if not isinstance(saved := io.load(name), Solution | Agent):
        raise ModelError(f"{name} holds neither a solution nor a learner.")
    return saved


def make_controllers(
    names: list[str],
    plant: control.Plant,
    horizon: float | None,
    discount: float | None,
    criterion: str | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the policies in `names` for `plant`, and the options to simulate them with.

    An optimal trajectory overrides `horizon` with its own, since its final time may be free.
    """
    parse_model.reject_options(
        "to a plant", average=criterion == "average", total=criterion == "total"
    )
    task: dict[str, Any] = {"horizon": horizon, "discount": discount}
    policies: dict[str, Any] = {}
    for name in names:
        if name == "optimal":
            policies[name] = solution = control.solve(plant, **task)
            task |= (
                {"horizon": solution.horizon} if isinstance(solution, control.Trajectory) else {}
            )
        elif name == "random":
            policies[name] = Agent()
        else:
            policies[name] = parse_model.load_policy(name, plant, None, ("optimal",))
    return policies, parse_model.drop_unset(**task)


def is_curves_file(file: Path) -> bool:
    """Return True if the suffix of `file` is a format for learning curves."""
    return files.get_format_suffix(file) in (".csv", *figures.FIGURE_SUFFIXES)


def check_destination(file: Path, source: str, is_multi_run: bool) -> None:
    """Check that `file` can hold learning curves (if `is_multi_run`) or else a checkpoint."""
    if is_multi_run and not is_curves_file(file):
        raise ModelError(
            f"--out for learning curves must end in .csv, {', '.join(figures.FIGURE_SUFFIXES)}; "
            f"got {file}."
        )
    files.check_output_path(file) if is_multi_run else io.get_checkpoint_writer(file)
    check_distinct_files(file, source)


def save_curves(curves: Curves, file: Path) -> None:
    """Write `curves` to `file`, as a CSV table or a figure according to its suffix."""
    if files.get_format_suffix(file) != ".csv":
        figure = figures.create_figure()
        curves.plot(ax=figure.subplots())
        figures.save_figure(figure, file)
        return
    with files.add_error_context(file), files.write_atomically(file) as stream:
        cells.write_frame(curves.to_frame(), stream, ",")
