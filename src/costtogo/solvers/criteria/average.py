"""The entry point for the average-reward criterion."""

import numpy as np

from costtogo.solvers.average_reward.multichain import solve_average, solve_average_with_method
from costtogo.solvers.request import (
    SolveRequest,
    SolverResult,
    remove_infeasible_pairs,
)


def solve_request(request: SolveRequest) -> SolverResult:
    """Solve `request` under the average-reward criterion."""
    reduction = remove_infeasible_pairs(request, request.make_stationary_process()[0])
    uniformization_rate = request.model.kind.step_rate
    iteration_count = None
    if request.method == "auto":
        terminal_reward = request.terminal_reward
        if terminal_reward.any():
            terminal_reward = uniformization_rate * np.nan_to_num(terminal_reward, neginf=0.0)
        gains, bias, relative_values = solve_average(
            reduction.process, terminal_reward, request.choose_options(reduction.process)
        )
    else:
        method = request.make_method(reduction.process, 1.0)
        (gains, bias, relative_values) = solve_average_with_method(method, request.options)
        iteration_count = method.iteration_count
    return SolverResult(
        [reduction.lift_solution(gains)],
        iteration_count,
        lambda: bias() / uniformization_rate,
        relative_values / uniformization_rate,
    )
