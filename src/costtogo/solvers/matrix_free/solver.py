"""Run a matrix-free operator to its certified values, under each criterion."""

import math
from typing import Any, NamedTuple

import numpy as np

from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.errors import ConvergenceError
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.runtime import progress
from costtogo.runtime.formatting import format_interval
from costtogo.solvers.backward_induction import UniformErrorBound
from costtogo.solvers.bellman.residual import BellmanResidual
from costtogo.solvers.diagnostics import Attempt
from costtogo.solvers.driver import Assessment, Status, generate_iterates
from costtogo.solvers.iterative.base import make_overflow_error
from costtogo.solvers.iterative.underflow import UNDERFLOW_THRESHOLD
from costtogo.solvers.matrix_free import UnsupportedError
from costtogo.solvers.matrix_free.certificates import CERTIFICATES, Certificate
from costtogo.solvers.matrix_free.checkpoint import Checkpointer, SolverState
from costtogo.solvers.matrix_free.method import SweepingPolicyIteration
from costtogo.solvers.matrix_free.operator import MatrixFreeOperator, Vector
from costtogo.solvers.matrix_free.tables import CompactTable, ErrorRadius
from costtogo.solvers.options import SolverOptions
from costtogo.solvers.request import SolverResult

# The policy sweeps in each iteration of a named method; None adapts them.
SWEEP_LIMITS = {"auto": None, "value-iteration": 0, "modified-policy-iteration": 20}
_MAX_REPORTED_STATES = 10**7  # a ConvergenceError carries bounds up to this size


class Job(NamedTuple):
    """How to solve `model`. If `max_outcomes` is finite, another solver is available."""

    model: ImplicitMDP
    options: SolverOptions
    method: str
    checkpointer: Checkpointer
    max_outcomes: float = math.inf  # the work after which to give up


def run_job(job: Job, bellman: MatrixFreeOperator) -> SolverResult:
    """Return the values of `bellman`, or raise ConvergenceError or UnsupportedError."""
    if job.model.horizon is None:
        return _solve_stationary(job, bellman)
    return _solve_stages(job, bellman, job.model.horizon)


def _solve_stationary(job: Job, bellman: MatrixFreeOperator) -> SolverResult:
    model, options = job.model, job.options
    if bellman.space.maxima[0, discovery_sink.MAX_TERMINAL_COST] == math.inf:
        raise UnsupportedError("an infinite terminal cost without a horizon")
    method = SweepingPolicyIteration(bellman, SWEEP_LIMITS[job.method])
    certificate = CERTIFICATES[model.criterion](method, options.tolerance)
    if state := job.checkpointer.take_state():
        method.set_state(*state)
    first_iteration = method.iteration_count

    def assess_iterate(_: Any) -> Assessment:
        if method.Tv.has_infinite:
            raise make_overflow_error()
        assessment = certificate.assess_iterate()
        return assessment._replace(note=_describe_bounds(model, certificate))

    is_quiet = bellman.launcher.group.rank > 0
    for status in generate_iterates(method, assess_iterate, options, is_quiet, is_logged=True):
        if method.iteration_count > first_iteration:
            job.checkpointer.save_state(method.get_state, status is not Status.RUNNING)
        if status is Status.RUNNING and bellman.visited_outcomes > job.max_outcomes:
            raise ConvergenceError("it converges more slowly than with a stored matrix")

    bellman.check_tails(method.residual.rounding_scale)
    is_certified = certificate.is_tight or (
        status is Status.CONVERGED and certificate.is_acceptable and job.max_outcomes == math.inf
    )
    relative_values = bellman.download_values(method.v) if model.criterion == "average" else None
    table = certificate.make_table()
    if not is_certified:
        raise _make_convergence_error(model, table, status, method.iteration_count, certificate)
    detail = (
        f"{method.iteration_count + 1} backups and {method.sweep_count} policy sweeps"
        + f", resumed at iteration {first_iteration}" * bool(state)
        + ", with bounds relative to the largest value" * (not certificate.is_tight)
    )
    diagnostics = (_make_attempt(bellman, detail),)
    return SolverResult([table], method.iteration_count, None, relative_values, diagnostics)


def _make_attempt(bellman: MatrixFreeOperator, detail: str) -> Attempt:
    device, rank_count = bellman.launcher.device, bellman.launcher.group.size
    hardware = device.description + f" in each of {rank_count} ranks" * (rank_count > 1)
    return Attempt("Bellman operator", "matrix-free", True, f"{detail}, on {hardware}")


def _to_signed_bounds(model: ImplicitMDP, table: CompactTable) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = (model.sign * bounds[:] + 0.0 for bounds in (table.lower, table.upper))
    return (lower, upper) if model.sign > 0 else (upper, lower)


def _describe_bounds(model: ImplicitMDP, certificate: Certificate) -> str:
    """Format the current bounds of the most probable start state."""
    state = int(model.start.states[model.start.probabilities.argmax()]) if model.start else 0
    lower, upper = _to_signed_bounds(model, certificate.make_table(slice(state, state + 1)))
    return f"bounds {format_interval(lower[0], upper[0])}" if np.isfinite(lower[0]) else ""


def _make_convergence_error(
    model: ImplicitMDP, table: CompactTable, status: Status, count: int, certificate: Certificate
) -> ConvergenceError:
    cause = {
        Status.CONVERGED: "float64 rounding prevents tighter bounds. Raise the tolerance",
        Status.ITERATION_LIMIT: "raise max_iterations",
        Status.STALLED: f"the matrix-free bounds no longer improve: {certificate.stall_causes}. "
        "matrix_free=False covers that, if the matrix fits",
    }[status]
    message = f"The tolerance was not reached after {count:,} iterations; {cause}."
    is_small = model.n_states <= _MAX_REPORTED_STATES
    return ConvergenceError(message, *(_to_signed_bounds(model, table) if is_small else ()))


def _solve_stages(job: Job, bellman: MatrixFreeOperator, horizon: int) -> SolverResult:
    """Backward induction. `tables` runs from the horizon back to the latest stage."""
    bellman.stage = horizon
    v = bellman.make_horizon_vector()
    may_be_infinite = bellman.space.maxima[0, discovery_sink.MAX_TERMINAL_COST] == math.inf
    if may_be_infinite and not bellman.discount:
        raise UnsupportedError("an infinite terminal cost with discount=0")
    values = bellman.download_values(v)
    policy = np.broadcast_to(bellman.policy_type(TERMINAL), values.size)
    tables = [CompactTable(values, policy, ErrorRadius(0.0))]
    if state := job.checkpointer.take_state():
        tables += _unpack_tables(state)
        norm = state[0]["norm"]
        v = Vector(bellman.launcher.device.upload_arrays(tables[-1].values.copy()))
        v.residual = BellmanResidual(-norm, norm, -norm, norm, 0.0)
    first_count, scale = len(tables), max(bellman.max_abs_reward, v.residual.Tv_norm)
    bound_error = UniformErrorBound(tables[-1].radius.absolute)
    is_quiet = bellman.launcher.group.rank > 0
    with progress.report_progress("Solving", horizon, quiet=is_quiet, is_logged=True) as task:
        for k in reversed(range(horizon + 1 - len(tables))):
            bellman.stage = k
            next_v, v = v, bellman.apply_backup(v, policy := bellman.make_initial_policy())
            if v.has_infinite and not may_be_infinite:
                raise make_overflow_error()
            radius = ErrorRadius(float(bound_error(bellman, next_v, v).absolute))
            tables.append(CompactTable(*bellman.to_arrays(v, policy), radius))
            scale = max(scale, v.residual.Tv_norm)
            job.checkpointer.save_state(lambda v=v: _pack_tables(tables[1:], v), k == 0)  # type: ignore[misc]
            task.update(horizon - k, note=f"stage {k}")
    if v.residual.Tv_norm:  # later stages may have far larger values, in states that hardly occur
        scale = max(v.residual.Tv_norm, bellman.max_abs_reward)
    bellman.check_tails(scale)
    error = tables[-1].radius.absolute
    if 2 * error > job.options.tolerance * max(scale, UNDERFLOW_THRESHOLD):
        raise ConvergenceError(
            f"The rounding error over {horizon:,} stages may reach {error:.2g}, above "
            f"tolerance={job.options.tolerance:g} of the largest value at stage 0. Raise the "
            "tolerance."
        )
    detail = f"{horizon} backups" + f", resumed at stage {horizon + 1 - first_count}" * bool(state)
    return SolverResult(tables[::-1], horizon, diagnostics=(_make_attempt(bellman, detail),))


def _pack_tables(tables: list[CompactTable], v: Vector) -> SolverState:
    arrays = {f"values_{index}": table.values for index, table in enumerate(tables)}
    arrays |= {f"policy_{index}": table.policy for index, table in enumerate(tables)}
    return {"errors": [t.radius.absolute for t in tables], "norm": v.residual.Tv_norm}, arrays


def _unpack_tables(state: SolverState) -> list[CompactTable]:
    scalars, arrays = state
    return [
        CompactTable(arrays[f"values_{index}"], arrays[f"policy_{index}"], ErrorRadius(error))
        for index, error in enumerate(scalars["errors"])
    ]
