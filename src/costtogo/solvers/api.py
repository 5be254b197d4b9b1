"""The entry points `solve` and `evaluate`, and the validation of their arguments."""

import functools
import os
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from costtogo.builder.api import (
    BuildStrategy,
    EarlyStopStrategy,
    build_from_signature,
    get_objective,
    make_signature,
)
from costtogo.builder.property_reduction import apply_property
from costtogo.errors import ModelError, SizeLimitError
from costtogo.frontend.limits import Limits, UnboundedModelError
from costtogo.model.mdp import MDP
from costtogo.model.objective import Objective
from costtogo.model.problem import Problem
from costtogo.model.properties import parse_property
from costtogo.runtime.process_group import ProcessGroup, make_process_group
from costtogo.runtime.validation import validate_real
from costtogo.solvers import classical, finite_horizon
from costtogo.solvers.dispatch import supports_methods
from costtogo.solvers.matrix_free import UnsupportedError
from costtogo.solvers.matrix_free.placement import Placement, describe_unsupported
from costtogo.solvers.options import SolverOptions
from costtogo.solvers.policy_adapter import make_choice_function
from costtogo.solvers.request import OBJECTIVE_KEYWORDS, SolveRequest
from costtogo.solvers.results.solution import Evaluation, Solution

if TYPE_CHECKING:
    from costtogo.solvers.matrix_free.execution import Execution

DEFAULT_TOLERANCE = 1e-6
DEFAULT_MAX_ITERATIONS = 100_000


def solve(
    model: Problem | MDP,
    *,
    horizon: float | None = None,
    discount: float | None = None,
    criterion: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    method: str | None = None,
    max_iterations: int = DEFAULT_MAX_ITERATIONS,
    reach: Any = None,
    until: Any = None,
    reward: str | None = None,
    sense: str | None = None,
    matrix_free: bool | None = None,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    communicator: Any = None,
) -> Solution:
    """Compute the optimal value function and policy of `model`, with certified error bounds.

    `horizon`, `discount` and `criterion` override the model's own. Each state's bounds are within
    `tolerance` relative to its value or, where positive and negative rewards cancel, relative to
    the rewards that cancel. If that cannot be certified within `max_iterations`, or at all,
    `ConvergenceError` is raised. `method` selects a classical method, whose iterates are then in
    the solution's `iterates`.

    `reach` requests the probability of reaching a label or a set of states instead, and `until` the
    expected reward or cost until then. `reward` selects a named reward model of a file, and `sense`
    is "min" or "max".

    `matrix_free=True` solves a problem without storing its transitions, and the default does so if
    they would not fit or would be slower. The last three keywords imply it. `device` is "cpu" or
    "cuda". The solve saves its progress to the file `checkpoint`, and resumes from it. The ranks of
    the mpi4py `communicator` share the work, and each gets the solution.
    """
    settings = horizon, discount, criterion, tolerance, method, max_iterations
    placement = Placement(matrix_free, device, checkpoint, communicator)
    return cast(
        Solution, _run_request(model, (), settings, (reach, until, reward, sense), placement)
    )


def evaluate(
    model: Problem | MDP,
    policy: Any = None,
    *,
    horizon: float | None = None,
    discount: float | None = None,
    criterion: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    method: str | None = None,
    max_iterations: int = DEFAULT_MAX_ITERATIONS,
    reach: Any = None,
    until: Any = None,
    reward: str | None = None,
    sense: str | None = None,
    matrix_free: bool | None = None,
    device: str = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    communicator: Any = None,
) -> Evaluation:
    """Compute the value function of `policy`, with the keywords and error bounds of `solve`.

    `policy` is a solution, a mapping from states, or a function of x or of (x, k). It gives an
    action, or {action: probability}. An agent stands for its greedy policy. A model with one action
    per state needs no policy.
    """
    settings = horizon, discount, criterion, tolerance, method, max_iterations
    placement = Placement(matrix_free, device, checkpoint, communicator)
    return _run_request(model, (policy,), settings, (reach, until, reward, sense), placement)


def _run_request(
    model: Any, policies: tuple[Any, ...], settings: tuple, query: tuple, placement: Placement
) -> Evaluation:
    """Evaluate the one item of `policies` or, if there is none, solve."""

    def solve_stored(strategy: BuildStrategy | None = None) -> Evaluation:
        arguments: Any = *settings, *query, strategy
        request = make_solve_request(model, *arguments)
        return evaluate_request(request, *policies) if policies else Solution(request)

    def discover(**keywords: Any) -> "Execution":
        from costtogo.solvers.matrix_free.execution import Execution

        *overrides, tolerance, method, max_iterations = settings
        resolve_objective(model, *overrides)
        if unsupported := describe_unsupported(model, query):
            raise UnsupportedError(unsupported)
        signature = make_signature(model, *overrides)
        method = classical.resolve_method_name(method, signature.objective.criterion)
        options = _make_solver_options(tolerance, max_iterations)
        overridden = _list_overridden(*overrides)
        return Execution(signature, options, method, policies, overridden=overridden, **keywords)

    if placement.requires_matrix_free():
        group = make_process_group(placement.communicator)
        with group.share_failures():
            device, checkpoint = placement.device, placement.checkpoint
            return discover(group=group, device=device, checkpoint=checkpoint).run_request()
    if placement.matrix_free is not None or describe_unsupported(model, query):
        return solve_stored()
    try:
        # A named method runs on the stored model whenever that fits.
        return solve_stored(EarlyStopStrategy() if settings[4] in (None, "auto") else None)
    except UnboundedModelError:
        raise
    except SizeLimitError as error:
        size_error = error.with_traceback(None)  # which would keep the partial model alive
    from costtogo.solvers.matrix_free import selection

    keywords = {"group": ProcessGroup(), "may_grow": selection.may_keep_growing}
    discover_locally = functools.partial(discover, **keywords)
    return selection.solve_large_model(size_error, discover_locally, solve_stored, bool(policies))


def evaluate_request(request: SolveRequest, policy: Any) -> Evaluation:
    """Evaluate `policy` with the model, objective and options of `request`."""
    choices_at = make_choice_function(request.model, policy, request.objective.horizon)
    settings = request.objective, request.options, request.method
    return Evaluation(SolveRequest(request.model, *settings, choices_at, policy=policy))


def make_solve_request(
    model: Problem | MDP,
    horizon: float | None = None,
    discount: float | None = None,
    criterion: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    method: str | None = None,
    max_iterations: int = DEFAULT_MAX_ITERATIONS,
    reach: Any = None,
    until: Any = None,
    reward: str | None = None,
    sense: str | None = None,
    strategy: BuildStrategy | None = None,
) -> SolveRequest:
    """Validate the arguments of `solve`, then build the model and return the request."""
    if (reach is not None or until is not None) and discount is criterion is None:
        is_finite = resolve_objective(model, horizon, None, None).horizon is not None
        discount, criterion = (1.0, None) if is_finite else (None, "total")
    objective = resolve_objective(model, horizon, discount, criterion)
    method_name = classical.resolve_method_name(method, objective.criterion)
    options = _make_solver_options(tolerance, max_iterations)
    mdp = to_explicit_mdp(model, objective, horizon, discount, criterion, strategy)
    mdp = apply_property(mdp, parse_property(reach, until, reward, sense))
    if mdp.applied_property is not None:
        mdp.applied_property.check_objective(objective)
    if method_name != "auto" and not supports_methods(mdp.kind, objective):
        raise ModelError(f"method={method!r} does not support {mdp.kind.feature}. Omit `method`.")
    overridden = _list_overridden(horizon, discount, criterion)
    return SolveRequest(mdp, objective, options, method_name, None, overridden)


def _list_overridden(*overrides: Any) -> tuple[str, ...]:
    return tuple(name for name, value in zip(OBJECTIVE_KEYWORDS, overrides) if value is not None)


def resolve_objective(model: Problem | MDP, *overrides: Any) -> Objective:
    """Return the objective of `model` with `overrides` applied, and check its horizon's size."""
    model_objective = model.objective if isinstance(model, MDP) else get_objective(model)
    objective = model_objective.apply_overrides(*overrides)
    finite_horizon.check_table_size(objective.horizon or 0, objective.horizon or 0)
    return objective


def _make_solver_options(tolerance: Any, max_iterations: Any) -> SolverOptions:
    tolerance = validate_real(tolerance, "tolerance", "(0, 1)")
    max_iterations = validate_real(max_iterations, "max_iterations", "[0, inf]")
    return SolverOptions(tolerance, tolerance, max_iterations)


def to_explicit_mdp(
    model: Any,
    objective: Objective,
    horizon: Any = None,
    discount: Any = None,
    criterion: Any = None,
    strategy: BuildStrategy | None = None,
) -> MDP:
    """Build `model` if it is a problem. If it is an MDP, check that it supports `objective`."""
    if not isinstance(model, MDP):
        signature = make_signature(model, horizon, discount, criterion)
        return build_from_signature(signature, Limits(), None, strategy)
    has_other_horizon = model.stages is not None and objective.horizon != model.horizon
    if has_other_horizon or (
        objective.horizon is not None
        and model.stages is None
        and np.isnan(model.terminal_reward).any()
    ):
        raise ModelError(
            f"This MDP was built for the horizon {model.horizon}, got horizon={objective.horizon}. "
            "Pass the problem itself, or build it with that horizon."
        )
    return model
