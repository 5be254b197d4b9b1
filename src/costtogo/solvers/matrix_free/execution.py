"""The steps of a matrix-free request: discover the states, iterate, and cross-check."""

import dataclasses
import functools
import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from costtogo.builder.api import check_enumerable
from costtogo.builder.implicit.discovery import GrowthCheck, discover_states
from costtogo.builder.implicit.launcher import Launcher
from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.errors import ModelError
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.jit.matrix_free.devices import open_device
from costtogo.frontend.signature import ProblemSignature
from costtogo.runtime.process_group import ProcessGroup
from costtogo.solvers.matrix_free import UnsupportedError
from costtogo.solvers.matrix_free.bias import compute_bias
from costtogo.solvers.matrix_free.checkpoint import Checkpointer
from costtogo.solvers.matrix_free.cross_check import cross_check_result
from costtogo.solvers.matrix_free.operator import FixedPolicyOperator, MatrixFreeOperator
from costtogo.solvers.matrix_free.results import (
    MatrixFreeEvaluation,
    MatrixFreeSolution,
    ProblemSource,
)
from costtogo.solvers.matrix_free.snapshot import ProblemSnapshot, compute_fingerprint
from costtogo.solvers.matrix_free.solver import SWEEP_LIMITS, Job, run_job
from costtogo.solvers.matrix_free.tabulation import PolicyTabulator
from costtogo.solvers.options import SolverOptions
from costtogo.solvers.request import OBJECTIVE_KEYWORDS, SolveRequest, SolverResult


class Execution:
    """The discovered states of one request. Every rank of `group` makes the same calls."""

    def __init__(
        self,
        signature: ProblemSignature,
        options: SolverOptions,
        method: str,
        policies: tuple[Any, ...],
        group: ProcessGroup,
        device: str = "cpu",
        checkpoint: str | os.PathLike[str] | None = None,
        may_grow: GrowthCheck = lambda *_: True,
        overridden: tuple[str, ...] = OBJECTIVE_KEYWORDS,
    ) -> None:
        """`policies` holds the policy to evaluate, or is empty to solve."""
        self._overridden = overridden
        if signature.shock_scale:
            raise UnsupportedError("logit shocks")
        if signature.objective.horizon is None and method not in SWEEP_LIMITS:
            raise UnsupportedError(f"method={method!r}, only {', '.join(SWEEP_LIMITS)}")
        check_enumerable(signature)
        snapshot = ProblemSnapshot(signature)
        self._options, self._method, self._policies = options, method, policies
        fingerprint = ""
        if checkpoint is not None or group.size > 1:
            fingerprint = _compute_fingerprint(signature, policies, checkpoint is not None)
            _check_same_model(fingerprint, group)
        path = None if checkpoint is None else Path(checkpoint)
        self._checkpointer = Checkpointer(path, fingerprint, group)
        self._launcher = Launcher(open_device(device, group), group)
        self.space = discover_states(snapshot.signature, self._launcher, may_grow)
        self.model = ImplicitMDP.from_space(self.space)
        self._source = ProblemSource(snapshot, self.space.tail)

    def run_request(self, max_outcomes: float = math.inf) -> MatrixFreeEvaluation:
        """Solve, or evaluate the policy. Raise ConvergenceError after `max_outcomes` of work."""
        job = Job(self.model, self._options, self._method, self._checkpointer, max_outcomes)
        if not self._policies:
            return self._solve_optimum(job, self._launcher)
        (policy,) = self._policies
        local_job = job._replace(checkpointer=Checkpointer(None, "", ProcessGroup()))
        solve_optimum = functools.partial(self._solve_optimum, local_job, self._local_launcher)
        if policy is not None:
            tabulator = PolicyTabulator(self.model, policy)
            bellman: Any = FixedPolicyOperator(self.space, self._launcher, tabulator)
        elif self.space.sums[0, discovery_sink.CHOICE_COUNT]:
            raise ModelError("The model has a choice of actions, so it needs a policy.")
        else:
            bellman = MatrixFreeOperator(self.space, self._launcher)
        request = dataclasses.replace(self._make_request(), policy=policy)
        return MatrixFreeEvaluation(
            request, self._run_job(job, bellman), self._source, solve_optimum
        )

    @property
    def _local_launcher(self) -> Launcher:
        """For work that a result does later, and that other ranks do not take part in."""
        return Launcher(self._launcher.device, ProcessGroup())

    def _make_request(self) -> SolveRequest:
        settings = self.model.objective, self._options, self._method
        return SolveRequest(self.model, *settings, overridden=self._overridden)

    def _solve_optimum(self, job: Job, launcher: Launcher) -> MatrixFreeSolution:
        result = self._run_job(job, MatrixFreeOperator(self.space, launcher))
        return MatrixFreeSolution(self._make_request(), result, self._source)

    def _run_job(self, job: Job, bellman: MatrixFreeOperator) -> SolverResult:
        result = run_job(job, bellman)
        cross_check_result(self.model, result, bellman.interpreter)
        if result.relative_values is None:
            return result
        bellman.replace_launcher(self._local_launcher)
        arrays = result.relative_values, result.tables[0].policy
        get_bias = functools.partial(compute_bias, bellman, *arrays, self._options.tolerance)
        return result._replace(bias=functools.cache(get_bias))


def _compute_fingerprint(
    signature: ProblemSignature, policies: tuple[Any, ...], is_required: bool
) -> str:
    """Digest the code and data of a request. Return "" if they are unreadable and not required."""
    policies = tuple(
        [(table.policy, policy.model.actions[:]) for table in policy.solved.tables]
        if isinstance(policy, MatrixFreeSolution)
        else policy
        for policy in policies
    )
    subject = signature.problem, dataclasses.astuple(signature.objective), policies
    if not (fingerprint := compute_fingerprint(subject)) and is_required:
        raise ModelError(
            f"checkpoint needs to identify {signature.name} by its code and data, but it refers to "
            "an object that cannot be read, such as an open file. Remove that from the problem."
        )
    return fingerprint


def _check_same_model(fingerprint: str, group: ProcessGroup) -> None:
    digest = np.frombuffer(hashlib.sha256(fingerprint.encode()).digest(), np.uint8)
    digests = group.concatenate_arrays(digest).reshape(group.size, -1)
    for rank in np.flatnonzero((digests != digests[0]).any(axis=1))[:1]:
        raise ModelError(
            f"Rank {rank} has another problem than rank 0: its code, data or objective differs. "
            "Every rank must pass the same one."
        )
