"""Choose between a stored and a matrix-free solve, from counts of states and outcomes.

The build starts as usual. Once its growth predicts a large model, the states are discovered without
the matrix, which is far cheaper and gives the model's exact size.
"""

import contextlib
import itertools
from collections.abc import Callable

from costtogo.builder.implicit import sampling
from costtogo.builder.implicit.state_space import StateSpace
from costtogo.errors import ConvergenceError, ModelError, SizeLimitError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.limits import MAX_STATES, MAX_TRANSITIONS, LargeModelError
from costtogo.model.distributions import DEFAULT_TAIL_MASS
from costtogo.runtime.resources import get_memory_status
from costtogo.solvers.matrix_free import UnsupportedError
from costtogo.solvers.matrix_free.execution import Execution
from costtogo.solvers.matrix_free.results import DeferredSolution, MatrixFreeSolution
from costtogo.solvers.results.solution import Evaluation

# The time of a stored build per outcome, and of a stored solve per transition, in units of one
# matrix-free outcome. A matrix-free solve takes at least the time of this many backups.
_BUILD_COST, _SOLVE_COST, _MIN_BACKUPS = 10, 25, 20
_DISCOUNTED_SPEEDUP = 5  # of a stored solve, from action elimination
_BYTES_PER_TRANSITION, _BYTES_PER_STATE = 20, 400  # at the peak of a stored solve
_ESTIMATE_ERROR, _SAMPLED_NODES, _SAMPLED_OUTCOMES = 1.5, 32, 2000
# A component is taken to be unbounded if it has grown to one of these ranges after that many
# outcomes. Hashed states have no ranges, so their number is limited.
_UNBOUNDED_RANGES = (10**6, 0), (10**4, 2 * 10**9), (250, 10**10)
_MAX_HASHED_STATES = 50_000_000


def may_keep_growing(component_range: int, outcome_count: int, hashed_count: int) -> bool:
    """Return False if discovery should stop. Large models have many components, not long ones."""
    return hashed_count <= _MAX_HASHED_STATES and not any(
        component_range >= limit and outcome_count >= count for limit, count in _UNBOUNDED_RANGES
    )


def solve_large_model(
    size_error: SizeLimitError,
    discover: Callable[[], Execution],
    solve_stored: Callable[[], Evaluation],
    is_evaluation: bool,
) -> Evaluation:
    """Continue after `size_error` ended a build: at a limit or, if a LargeModelError, before it."""
    execution: Execution | None = None
    failure: Exception | None = None
    try:
        execution = discover()
    except ModelError as error:
        failure = error
    if isinstance(size_error, LargeModelError):
        fit = _estimate_fit(execution.space) if execution else None
        if execution and fit and fit.is_certain and not is_evaluation:
            if result := _try_within_budget(execution, fit.budget):
                return DeferredSolution(result)
        if not fit or fit.is_possible:
            try:
                return solve_stored()
            except SizeLimitError as error:
                size_error = error.with_traceback(None)
    if execution:
        try:
            return execution.run_request()
        except UnsupportedError as error:
            failure = error
    if isinstance(size_error, LargeModelError):  # the estimate may have been too high
        try:
            return solve_stored()
        except SizeLimitError as error:
            size_error = error.with_traceback(None)
    raise _combine_errors(size_error, failure)


def _combine_errors(size_error: SizeLimitError, failure: Exception | None) -> Exception:
    if isinstance(failure, SizeLimitError):
        return SizeLimitError(f"{size_error} A matrix-free solve stopped too: {failure}")
    if isinstance(failure, UnsupportedError) or isinstance(failure.__cause__, UncompilableError):  # type: ignore[union-attr]
        return SizeLimitError(f"{size_error} {failure}")
    return failure or size_error


def _try_within_budget(execution: Execution, budget: float) -> MatrixFreeSolution | None:
    """Solve without the matrix, unless that would cost more than `budget` outcomes."""
    space = execution.space
    if space.signature.objective.horizon is None and not space.reads_tail:
        backup_cost = space.estimate_step_outcomes(is_greedy=True)
        with contextlib.suppress(ConvergenceError, ModelError):
            if budget >= _MIN_BACKUPS * backup_cost:
                result = execution.run_request(budget)
                assert isinstance(result, MatrixFreeSolution)
                return result
    return None


class _Fit:
    """Whether the stored model of `space` fits the limits and the memory, and its cost."""

    def __init__(self, space: StateSpace, outcome_count: float, transition_count: float) -> None:
        node_count, criterion = int(space.node_counts.sum()), space.signature.objective.criterion
        solve_cost = _SOLVE_COST / (_DISCOUNTED_SPEEDUP if criterion == "discounted" else 1)
        available = get_memory_status().available - _BYTES_PER_STATE * node_count
        limit = min(MAX_TRANSITIONS, available / _BYTES_PER_TRANSITION) * (node_count <= MAX_STATES)
        self.is_certain = min(outcome_count, _ESTIMATE_ERROR * transition_count) <= limit
        self.is_possible = transition_count <= _ESTIMATE_ERROR * limit
        self.budget = _BUILD_COST * outcome_count + solve_cost * transition_count


def _estimate_fit(space: StateSpace) -> _Fit:
    """Estimate the transitions from the distinct successors in a sample of pairs."""
    interpreter, outcome_count, transition_count = (
        Interpreter(space.signature, DEFAULT_TAIL_MASS),
        0.0,
        0.0,
    )
    k = max(range(max(len(space.layers) - 1, 1)), key=lambda k: len(space.get_layer(k)))
    for phase in range(space.phase_count):
        layer = space.get_layer(k, phase)
        nodes = space.codec.decode_nodes(
            layer.get_rows(layer.sample_indices(_SAMPLED_NODES)), phase
        )
        successors = [
            [y for _, y, _ in itertools.islice(outcomes, _SAMPLED_OUTCOMES)]
            for node in nodes
            for _, outcomes in sampling.iterate_pairs(interpreter, node, k, 1)
        ]
        distinct_count, sampled_count = (
            sum(len(set(s)) for s in successors),
            sum(map(len, successors)),
        )
        pair_count, phase_outcomes = space.sums[phase, : discovery_sink.TERMINAL_COUNT].tolist()
        if space.is_truncated:  # a build covers less of each tail
            phase_outcomes = min(
                phase_outcomes, pair_count * sampled_count / max(len(successors), 1)
            )
        outcome_count += phase_outcomes
        transition_count += phase_outcomes * distinct_count / max(sampled_count, 1)
    return _Fit(space, outcome_count, transition_count)
