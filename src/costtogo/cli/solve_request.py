"""The request of `solve` or `evaluate`: on a built model, or on the problem itself."""

import dataclasses
from typing import Any

import costtogo as ctg
from costtogo.builder.api import EarlyStopStrategy, build_from_signature, make_signature
from costtogo.cli import parse_model
from costtogo.control import Plant
from costtogo.errors import SizeLimitError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.limits import Limits, UnboundedModelError
from costtogo.model.distributions import DEFAULT_TAIL_MASS
from costtogo.solvers.api import resolve_objective
from costtogo.solvers.matrix_free.placement import Placement
from costtogo.solvers.results.values import START


@dataclasses.dataclass
class Request:
    """A `model` with the `keywords` to solve it, and the state `x` whose value is reported."""

    model: ctg.Problem | ctg.MDP
    x: Any
    keywords: dict[str, Any]

    @property
    def mdp(self) -> ctg.MDP | None:
        """The model, if it is built."""
        return self.model if isinstance(self.model, ctg.MDP) else None

    def run_solver(self, solve: Any, *policy: Any, **keywords: Any) -> Any:
        """Return `solve(model, *policy, **keywords)`, from `x` if the start does not reach it."""
        result = solve(self.model, *policy, **keywords, **self.keywords)
        solved_model = (result.matrix_free_result or result).model
        if self.x is START or self.mdp or parse_model.has_state(solved_model, self.x):
            return result
        if self.keywords["checkpoint"] is not None:
            raise ctg.ModelError(
                f"The problem's start does not reach --start {self.x!r}, and the checkpoint "
                "covers only the states that it reaches. Add the state to states()."
            )
        del result, solved_model
        problem = parse_model.copy_with_start_state(self.model, self.x)  # type: ignore[arg-type]
        return solve(problem, *policy, **keywords, **self.keywords)


def check_finite(problem: Any) -> None:
    """Raise ModelError if `problem` is a plant."""
    if isinstance(problem, Plant):
        name = type(problem).__name__
        raise ctg.ModelError(f"{name} is a plant, but this command requires a finite state space.")


def build_model(
    problem: ctg.Problem | ctg.MDP,
    start: str | None,
    objective: dict[str, Any],
    limits: dict[str, Any],
    strategy: EarlyStopStrategy | None = None,
) -> tuple[ctg.MDP, Any]:
    """Return the explicit MDP of `problem`, and the state whose value is reported."""

    def build_problem(source: Any) -> ctg.MDP:
        signature = make_signature(source, **objective)
        return build_from_signature(signature, Limits(**limits), strategy=strategy)

    check_finite(problem)
    resolve_objective(problem, *objective.values())
    mdp = problem if isinstance(problem, ctg.MDP) else build_problem(problem)
    if start is None:
        return mdp, START
    x = parse_model.parse_state(start, mdp)
    if not (isinstance(problem, ctg.MDP) or parse_model.has_state(mdp, x)):
        mdp = build_problem(parse_model.copy_with_start_state(problem, x))
    return mdp, x


def make_request(
    problem: ctg.Problem | ctg.MDP,
    start: str | None,
    objective: dict[str, Any],
    limits: dict[str, Any],
    query: dict[str, Any],
    placement: Placement,
    matrix_option: str,
    prefers_matrix: bool = False,
) -> Request:
    """Return the request for the options of a command. `query` holds the property options.

    It leaves the choice of solver to the library, unless the limits, `query` or `matrix_option`
    need the built model. With `prefers_matrix` or `start`, whose labels are best parsed against
    that model, it is built unless it is large.
    """
    check_finite(problem)
    keywords = objective | placement._asdict()
    if placement.requires_matrix_free():
        parse_model.reject_options("to a matrix-free solve", **limits, **query)
        if matrix_option:
            raise ctg.ModelError(f"{matrix_option} does not apply to a matrix-free solve.")
    elif (
        matrix_option
        or placement.matrix_free is False
        or isinstance(problem, ctg.MDP)
        or any(value not in (None, False) for value in (limits | query).values())
    ):
        mdp, x = build_model(problem, start, objective, limits)
        return Request(mdp, x, objective | parse_model.parse_property(mdp, *query.values()))
    elif prefers_matrix or start is not None:
        try:
            return Request(
                *build_model(problem, start, objective, {}, EarlyStopStrategy()), objective
            )
        except UnboundedModelError:
            raise
        except SizeLimitError:
            pass
    if start is None or isinstance(problem, ctg.MDP):
        return Request(problem, START, keywords)
    interpreter = Interpreter(make_signature(problem, **objective), DEFAULT_TAIL_MASS)
    example = next(iter(interpreter.start or interpreter.declared_states))
    return Request(problem, parse_model.parse_state_like(start, example), keywords)
