"""The entries of a .ctg archive that stored and matrix-free solutions share."""

import math
from typing import Any

import numpy as np

from costtogo.io.container import check_invariant, is_index_array
from costtogo.model.kinds.base import ModelKind
from costtogo.model.kinds.continuous_time import ContinuousTimeKind
from costtogo.model.kinds.logit import make_logit_kind
from costtogo.model.mdp import MDP, InitialDistribution
from costtogo.model.objective import Objective, make_objective, parse_objective_settings
from costtogo.solvers.options import SolverOptions
from costtogo.solvers.request import OBJECTIVE_KEYWORDS, SolveRequest
from costtogo.solvers.results.solution import Solution


def encode_objective(objective: Objective) -> dict[str, Any]:
    """Return the header entry of `objective`."""
    return {
        "horizon": objective.horizon,
        "discount": objective.discount,
        "undiscounted": objective.undiscounted_criterion,
        "stated_rate": objective.explicit_rate,
    }


def decode_objective(entry: dict[str, Any]) -> Objective:
    """Invert `encode_objective`."""
    objective = parse_objective_settings(entry["horizon"], entry["discount"], entry["undiscounted"])
    if not (rate := entry["stated_rate"]):
        return objective
    undiscounted = make_objective(objective.horizon, 1.0, objective.undiscounted_criterion)
    return undiscounted.apply_discount_rate(rate)


def decode_kind(header: dict[str, Any]) -> ModelKind:
    """Return the kind that the entries "clock" and "shock_scale" describe."""
    if header["clock"]:
        return ContinuousTimeKind(float(header["clock"]))
    return make_logit_kind(float(header["shock_scale"]))


def decode_start(arrays: dict[str, np.ndarray], state_count: int) -> InitialDistribution | None:
    """Return the initial distribution over `state_count` states, if `arrays` has one."""
    if "start_states" not in arrays:
        return None
    start = InitialDistribution(arrays["start_states"], arrays["start_chances"].astype(float))
    is_distribution = start.probabilities.min() > 0 and math.isclose(start.probabilities.sum(), 1)
    check_invariant(
        is_index_array(start.states, 0, state_count)
        and start.states.shape == start.probabilities.shape
        and is_distribution,
        "'start_states' and 'start_chances' must form a distribution",
    )
    return start


def encode_request(solution: Solution) -> dict[str, Any]:
    """Return the header entry "solution": the request of `solution`, and its iteration count."""
    return {
        "objective": encode_objective(solution.objective),
        "tolerance": solution.tolerance,
        "method": solution.task.method,
        "overridden": solution.task.overridden,
        "iterations": solution.iterations,
    }


def decode_request(model: MDP, entry: dict[str, Any]) -> SolveRequest:
    """Return the request for `model` in `entry`, a result of `encode_request`."""
    objective = decode_objective(entry["objective"])
    tolerance = float(entry["tolerance"])
    options = SolverOptions(tolerance, tolerance, math.inf)
    overridden = tuple(map(str, entry.get("overridden", OBJECTIVE_KEYWORDS)))
    return SolveRequest(model, objective, options, str(entry["method"]), None, overridden)
