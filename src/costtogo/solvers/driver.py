"""The one loop that runs an iterative method: iteration limit, stalls, progress and warm starts.

A method supplies the update rule, and a criterion supplies the stopping rule.
"""

import enum
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from costtogo.runtime import progress
from costtogo.solvers.iterative.base import IterativeMethod, make_overflow_error
from costtogo.solvers.options import SolverOptions


class Status(enum.Enum):
    """The state of a method at one iterate. Every member except `RUNNING` ends the loop."""

    RUNNING = "running"
    CONVERGED = "converged"
    STALLED = "stalled"
    ITERATION_LIMIT = "reached max_iterations"


class Assessment(NamedTuple):
    """A stopping rule's evaluation of one iterate."""

    gap: float  # the error measure that progress reports show; not finite after an overflow
    is_converged: bool  # the target tolerance is met, or rounding prevents further progress
    residual_tolerance: float  # the span below which the next iteration need not reduce T v - v
    note: str = ""  # what progress reports show instead of `gap`


type StoppingRule = Callable[[IterativeMethod], Assessment]


def generate_iterates(
    method: IterativeMethod,
    stopping_rule: StoppingRule,
    options: SolverOptions,
    is_quiet: bool = False,
    is_logged: bool = False,
) -> Iterator[Status]:
    """Iterate a new `method`, and yield its status at each iterate, the initial one included.

    At each yield, `method` holds the iterate last passed to `stopping_rule`. The sequence is
    deterministic, so equal arguments replay a solve. The flags are those of `report_progress`.
    """
    method.load_warm_start(options)
    with progress.report_progress("Solving", quiet=is_quiet, is_logged=is_logged) as progress_task:
        while True:
            gap, is_converged, residual_tolerance, note = stopping_rule(method)
            if not math.isfinite(gap):
                raise make_overflow_error()
            iteration_count = method.iteration_count
            if is_converged and method.may_stop:
                status = Status.CONVERGED
            elif method.is_stalled:
                status = Status.STALLED
            elif iteration_count >= options.max_iterations:
                status = Status.ITERATION_LIMIT
            else:
                status = Status.RUNNING
            yield status
            if status is not Status.RUNNING:
                return
            note = f"step {iteration_count}, {note or f'gap {gap:.2g}'}"
            progress_task.update(iteration_count, note=note)
            method.run_iteration(residual_tolerance)


def run_method(
    method: IterativeMethod, stopping_rule: StoppingRule, options: SolverOptions
) -> Status:
    """Iterate a new `method` until it stops, save its last iterate, and return its last status."""
    *_, status = generate_iterates(method, stopping_rule, options)
    method.save_warm_start(options)
    return status
