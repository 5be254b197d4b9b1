"""Parse command-line arguments into problems, objectives, states and policies."""

import ast
import copy
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from costtogo.control import Plant
from costtogo.control.plants.members import METHODS as PLANT_METHODS
from costtogo.errors import ModelError, suggest_name
from costtogo.experiments.output_paths import check_distinct_files
from costtogo.frontend.member_validation import METHODS
from costtogo.frontend.parameters import get_parameter_defaults
from costtogo.io import get_saved_model, get_writer, load, python_loader
from costtogo.model.mdp import MDP
from costtogo.model.objective import parse_objective_settings
from costtogo.model.problem import Problem
from costtogo.problems import CATALOGUE
from costtogo.problems.plants import PLANTS
from costtogo.runtime.introspection import get_signature

_PLANT_ATTRIBUTES = "start", "input_bounds", "state_bounds", "target", "noise"
_KEYWORD_LITERALS = {
    "true": True,
    "false": False,
    "none": None,
    "inf": float("inf"),
    "-inf": -float("inf"),
}


def parse_literal(text: str) -> Any:
    """Parse `text` as a Python literal. Return the stripped text if it is not one."""
    if (word := text.strip().lower()) in _KEYWORD_LITERALS:
        return _KEYWORD_LITERALS[word]
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError):
        return text.strip()


def to_kebab_case(text: str) -> str:
    """Normalize `text` to the spelling of catalogue, learner and study names."""
    return text.lower().replace("_", "-")


def to_snake_case(text: str) -> str:
    """Normalize `text` to the spelling of a Python parameter name."""
    return text.strip().replace("-", "_")


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the `options` that are not None, so that library defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}


def reject_options(context: str, **options: Any) -> None:
    """Raise ModelError if any of `options` is set. `context` completes the message."""
    for name, value in options.items():
        if value:
            raise ModelError(f"--{name.replace('_', '-')} does not apply {context}.")


def find_problem_definition(model: str) -> Any:
    """Return the Problem or Plant (or its class) that `model` names, or None.

    `model` is a catalogue name or a reference to a Python file.
    """
    signature = (CATALOGUE | PLANTS).get(to_kebab_case(model))
    return signature or (
        python_loader.find_problem(model) if python_loader.is_python_reference(model) else None
    )


def make_unknown_model_error(model: str) -> ModelError:
    """Return the error for an unrecognized `model` argument, with the closest known names."""
    names = [*CATALOGUE, *PLANTS, *[f"{model}.py"] * Path(f"{model}.py").is_file()]
    hint = suggest_name(model, names)
    return ModelError(f"{model!r} is neither a file nor in the catalogue. {hint}")


def load_problem(
    model: str, settings: list[str], horizon: float | None, discount: float | None
) -> Any:
    """Return the Problem, Plant or MDP that `model` names, with the `--set` `settings` applied."""
    if (signature := find_problem_definition(model)) is None:
        if not Path(model).is_file():
            raise make_unknown_model_error(model)
        signature = load(model, **dict(parse_setting(text, {}) for text in settings))
        return get_saved_model(signature, model)
    problem_type = signature if isinstance(signature, type) else type(signature)
    defaults = get_parameter_defaults(problem_type)
    if issubclass(problem_type, Plant):  # its horizon is a time or a time interval
        values = dict(parse_setting(text, defaults | {"horizon": None}) for text in settings)
        return python_loader.instantiate_problem(signature, values)
    values = dict(parse_setting(text, defaults) for text in settings)
    # If horizon or discount is a parameter, the constructor may derive other values from it.
    objective = parse_objective_settings(horizon, discount, None)
    for name, override in (("horizon", objective.horizon), ("discount", discount)):
        if override is not None and name in defaults and not isinstance(signature, Problem):
            values[name] = override
    return python_loader.instantiate_problem(signature, values)


def parse_objective(
    horizon: float | None, discount: float | None, average: bool, total: bool
) -> dict[str, Any]:
    """Convert the objective options to the keywords `horizon`, `discount` and `criterion`."""
    if average and total:
        raise ModelError("Specify --average or --total, not both.")
    criterion = "average" if average else "total" if total else None
    return {"horizon": horizon, "discount": discount, "criterion": criterion}


def parse_sense(minimize: bool, maximize: bool) -> str | None:
    """Convert the flags `--min` and `--max` to "min", "max" or None."""
    if minimize and maximize:
        raise ModelError("Specify --min or --max, not both.")
    return "min" if minimize else "max" if maximize else None


def parse_property(
    model: MDP,
    reach: str | None,
    until: str | None,
    reward: str | None,
    minimize: bool,
    maximize: bool,
) -> dict[str, Any]:
    """Convert the property options to keywords of `solve`.

    The targets `reach` and `until` are state labels of `model`, or else single states.
    """
    keywords: dict[str, Any] = {"reward": reward, "sense": parse_sense(minimize, maximize)}
    for name, text in (("reach", reach), ("until", until)):
        is_label = (
            text is None
            or text in model.state_labels
            or (model.state_labels and isinstance(parse_literal(text), str))
        )
        keywords[name] = text if is_label else [parse_state(str(text), model)]
    return keywords


def check_destination(file: Path, source: str, is_solution: bool) -> None:
    """Check, before any computation, that `file` is a valid output path other than `source`."""
    get_writer(file, is_solution)
    check_distinct_files(file, source)


def parse_caps(texts: list[str], problem: Problem) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Parse `--widen` `texts` into the cap names without a value, and a dict of those with one."""
    names = tuple(to_snake_case(text) for text in texts if "=" not in text)
    return names, dict(
        parse_setting(text, get_parameter_defaults(type(problem))) for text in texts if "=" in text
    )


def parse_setting(text: str, defaults: dict[str, Any]) -> tuple[str, Any]:
    """Parse `text` as NAME=VALUE, converting the value to the type of `defaults[NAME]`."""
    name, separator, value_text = text.partition("=")
    if not separator:
        raise ModelError(f"--set must have the form NAME=VALUE, got {text!r}.")
    name = to_snake_case(name)
    value, default = parse_literal(value_text), defaults.get(name)
    if name not in defaults and isinstance(value, str) and "," in value:
        return name, [parse_literal(part) for part in value.split(",")]
    if isinstance(default, str) and not isinstance(value, str):
        return name, value_text.strip()
    if isinstance(default, bool) and value not in (True, False):
        raise ModelError(f"{name} must be true or false, got {value_text!r}.")
    if isinstance(default, int | float) and not isinstance(value, int | float | None):
        raise ModelError(f"{name} must be a number, such as {default}, got {value_text!r}.")
    if isinstance(default, tuple | list | np.ndarray):
        if not isinstance(value, tuple | list | int | float):
            raise ModelError(f"{name} must be comma-separated values, got {value_text!r}.")
        items = value if isinstance(value, tuple | list) else [value]
        container_type: Any = np.array if isinstance(default, np.ndarray) else type(default)
        return name, getattr(default, "_make", container_type)(items)
    is_integer = type(default) is int and isinstance(value, float) and value.is_integer()
    return name, int(value) if is_integer else value


def parse_state(text: str, model: MDP) -> Any:
    """Parse `text` as a state of the same type as the states of `model`."""
    example, state = model.get_state_and_stage(0)[0], parse_literal(text)
    if text.strip() in model.states:
        return text.strip()
    if isinstance(example, str) and not isinstance(state, str) and not has_state(model, state):
        return text
    return parse_state_like(text, example)


def parse_state_like(text: str, example: Any) -> Any:
    """Parse `text` as a literal, and as a tuple of the class of `example` if that is one."""
    state = parse_literal(text)
    if isinstance(example, tuple):
        if not isinstance(state, tuple | list) or len(state) != len(example):
            raise ModelError(f"--start must be a state such as {tuple(example)!r}, got {text!r}.")
        return getattr(example, "_make", tuple)(state)
    return state


def has_state(model: MDP, state: Any) -> bool:
    """Return True if `state` is in the state space of `model`."""
    try:
        model.get_state_index(state)
    except ModelError:
        return False
    return True


def copy_with_start_state(problem: Problem, state: Any) -> Problem:
    """Return a shallow copy of `problem` whose initial state is `state`."""
    problem_copy = copy.copy(problem)
    object.__setattr__(problem_copy, "start", lambda: state)
    return problem_copy


def load_policy(
    name: str, problem: Any, model: Any, other_names: tuple[str, ...] = ()
) -> Callable[..., Any]:
    """Return the policy function that `name` refers to.

    `name` is `file.py:function`, a method of `problem`, a function in its module, or `random`.
    Arguments that follow the state may be appended, as in `base_stock(28)`. The error for an
    unknown name also lists `other_names`, which the caller handles.
    """
    if call := re.fullmatch(r"(.*\w)(\(.*\))", name.strip()):
        return _bind_policy_arguments(
            load_policy(call[1], problem, model, other_names), call[1], call[2]
        )
    if python_loader.is_python_reference(name):
        path, function = python_loader.split_reference(name)
        return python_loader.get_member(python_loader.run_file(path), function or "policy")
    module = sys.modules[type(problem).__module__]
    members = {
        n: v for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__
    }
    members |= {n: getattr(problem, n) for n in dir(type(problem)) if not n.startswith("_")}
    members = members if isinstance(problem, Problem | Plant) else {}
    policies = {n: v for n, v in members.items() if callable(v) and not isinstance(v, type)}
    reserved = (
        (*PLANT_METHODS, *_PLANT_ATTRIBUTES, *dir(Plant)) if isinstance(problem, Plant) else METHODS
    )
    policies = {n: v for n, v in policies.items() if n not in (*reserved, "draw")}
    policies = {"random": _make_uniform_policy(model)} | policies
    if name not in policies:
        # A function that the model's own methods call is a helper, so it is not suggested.
        code_objects = (getattr(members.get(method), "__code__", None) for method in reserved)
        helper_names = {
            called_name for code in code_objects if code for called_name in code.co_names
        } - {"random"}
        names = [
            *other_names,
            *(candidate for candidate in policies if candidate not in helper_names),
        ]
        raise ModelError(f"There is no policy {name!r}. {suggest_name(name, names)}")
    return policies[name]


def _bind_policy_arguments(
    policy_function: Callable[..., Any], name: str, text: str
) -> Callable[..., Any]:
    try:
        call: Any = ast.parse(f"f{text}", mode="eval").body
        values = [ast.literal_eval(node) for node in call.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        bound = get_signature(policy_function).bind_partial(None, *values, **keywords)
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        raise ModelError(
            f"The policy {name}{get_signature(policy_function)} cannot take {text} "
            "after the state. Pass Python literals, by position or by keyword."
        ) from error
    arguments, function = bound.args[1:], policy_function
    if bound.kwargs:  # a call with positional arguments alone can be compiled
        function = functools.partial(policy_function, **bound.kwargs)
    if "k" in get_signature(policy_function).parameters.keys() - bound.arguments.keys():
        return lambda x, k: function(x, *arguments, k=k)
    return lambda x: function(x, *arguments)


def _make_uniform_policy(model: MDP) -> Callable[..., Any]:
    def get_action_probabilities(x: Any, k: int = 0) -> dict[Any, float]:
        actions = dict.fromkeys(
            map(model.get_action_label, model.get_pair_range(model.get_state_index(x, k)))
        )
        return dict.fromkeys(actions, 1 / len(actions))

    return get_action_probabilities
