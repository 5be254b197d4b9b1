"""The results of a matrix-free solve. No query of one state builds the matrix or lists labels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from costtogo.builder.api import build_from_signature
from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.errors import ModelError, SizeLimitError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.limits import Limits
from costtogo.model.distributions import truncate_tails
from costtogo.model.mdp import MDP
from costtogo.model.sparse_mdp import TransitionMatrix
from costtogo.runtime.arrays import as_read_only
from costtogo.solvers.bellman.error_bounds import ValueBounds
from costtogo.solvers.induced_chain import make_deterministic_choices
from costtogo.solvers.matrix_free.lookahead import InterpretedLookahead
from costtogo.solvers.matrix_free.snapshot import ProblemSnapshot
from costtogo.solvers.policy_adapter import OrderedActions, make_choice_function
from costtogo.solvers.request import SolveRequest, SolverResult
from costtogo.solvers.results.solution import Evaluation, Solution
from costtogo.solvers.results.values import START


class ProblemSource(NamedTuple):
    """The problem of a result, and the tail mass at which its distributions were truncated."""

    snapshot: ProblemSnapshot
    tail: float


def _delegate_to_stored(name: str) -> Any:
    @functools.wraps(getattr(Evaluation, name))
    def call_stored(self: "MatrixFreeEvaluation", *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.stored_result, name)(*arguments, **keywords)

    return call_stored


class MatrixFreeEvaluation(Evaluation):
    """The values of a policy. Queries about its Markov chain build the matrix, if that fits.

    `source` is None after loading. `solve_optimum` returns the `optimum`.
    """

    model: ImplicitMDP

    def __init__(
        self,
        task: SolveRequest,
        solved: SolverResult,
        source: ProblemSource | None,
        solve_optimum: Callable[[], Solution] | None = None,
    ) -> None:
        super().__init__(task, solved=solved)
        self.source, self._solve_optimum = source, solve_optimum

    def __getstate__(self) -> dict[str, Any]:
        """Compute the lazy bias now, because its closure cannot be pickled."""
        if self.source is None:
            return vars(self)
        bias = self.solved.bias and functools.partial(np.copy, self.solved.bias())
        return vars(self) | {"solved": self.solved._replace(bias=bias), "_solve_optimum": None}

    @property
    def matrix_free_result(self) -> "MatrixFreeEvaluation":
        return self

    def get_source(self, purpose: str) -> ProblemSource:
        """Return `source`, or raise ModelError if there is none. `purpose` starts the message."""
        if self.source is None:
            raise ModelError(
                f"{purpose} needs the problem {self.model.name}, which a saved matrix-free "
                "solution does not contain. Solve or evaluate the problem itself."
            )
        self.source.snapshot.check_unchanged()
        return self.source

    @cached_property
    def states(self) -> Sequence[Any]:
        """The states that index `values`, at stage 0. They are decoded on demand."""
        labels = self.model.states
        return type(labels)(labels.layers[:1], labels.encoding) if labels.stages else labels

    @cached_property
    def optimum(self) -> Solution:
        """The optimal solution of the same model, computed on first access."""
        self.get_source("The optimum")
        return self._solve_optimum() if self._solve_optimum else self.stored_result.optimum

    def _compute_losses(self, k: int, indices: Any = slice(None)) -> np.ndarray:
        if self.optimum.model is not self.model:
            return super()._compute_losses(k)[indices]
        table, optimal_table = self._get_table(k), self.optimum._get_table(k)
        is_worse = table.upper[indices] < optimal_table.lower[indices]
        losses = np.zeros(is_worse.size)
        return np.subtract(
            optimal_table.values[indices], table.values[indices], losses, where=is_worse
        )

    def loss(self, x: Any = START, k: int = 0) -> float:
        """Return the optimality gap in state `x` at stage `k`; by default its mean at the start."""
        indices, probabilities = self._locate_states(x, k)
        return float(probabilities @ self._compute_losses(k, indices))

    def _build_stored_request(self) -> SolveRequest:
        """Return the request for the optimum of the built model, which has another state order."""
        signature, model, limits = self.get_source("This").snapshot.signature, self.model, Limits()
        try:
            if limit := limits.find_exceeded_limit(model.n_states, model.n_pairs, True):
                raise SizeLimitError(f"{model.name} is past {limit}.")
            stored_model = build_from_signature(signature, limits)
        except SizeLimitError as error:
            raise SizeLimitError(
                "This needs the transition matrix, which is too large to build: "
                f"{str(error).partition('. ')[0].rstrip('.')}. Use simulate, or evaluate the "
                "policy on a problem whose cost is the quantity of interest."
            ) from None
        return dataclasses.replace(self.task, model=stored_model, choices_at=None, policy=None)

    @cached_property
    def stored_result(self) -> Evaluation:
        """The same result on the built model. Raises SizeLimitError if that does not fit."""
        request, policy = self._build_stored_request(), self.task.policy
        if isinstance(policy, np.ndarray | list | tuple):
            policy = dict(
                zip(self.states, map(self.model.get_entry_action, self._get_table(0).policy))
            )
        choices_at = make_choice_function(request.model, policy, self.horizon)
        return Evaluation(dataclasses.replace(request, choices_at=choices_at, policy=policy))

    law_after, stationary, occupancy, mean, total, hitting_time, reach_probability = map(
        _delegate_to_stored,
        (
            "law_after",
            "stationary",
            "occupancy",
            "mean",
            "total",
            "hitting_time",
            "reach_probability",
        ),
    )


class MatrixFreeSolution(MatrixFreeEvaluation, Solution):
    """The optimal values and policy. `q` runs the problem's methods on the state asked for."""

    @property
    def optimum(self) -> Solution:
        """This solution itself."""
        return self

    @cached_property
    def iterates(self) -> list[Any]:
        """Every iterate of the same method on the built model, computed on first access."""
        return Solution(self._build_stored_request()).iterates

    @cached_property
    def policy(self) -> np.ndarray:
        """Each state's action at stage 0, as an index into `model.actions`; -1 if terminal."""
        return OrderedActions.from_array(as_read_only(self.policy_at(0)), self.states)

    def policy_at(self, k: int) -> np.ndarray:
        """Return the action indices, as in `policy`, of the states `covered(k)` at stage `k`."""
        return self.model.action_indices.astype(np.int64)[self._get_table(k).policy]

    def find_action_indices(self, rows: np.ndarray, k: int) -> np.ndarray:
        """Return the index in `model.actions` of the action in each encoded state, or -1."""
        table, indices = self._get_table(k), self.model.states.find_rows(rows, k)
        return np.where(indices < 0, -1, self.model.action_indices[table.policy[indices]])

    def action(self, x: Any = START, k: int = 0) -> Any:
        """Return an optimal action in state `x` at stage `k`; None in a terminal state."""
        _, index = self._locate_decision(x, k)
        return self.model.get_entry_action(self._get_table(k).policy[index])

    def probabilities(self, x: Any = START, k: int = 0) -> dict[Any, float]:
        """Return each feasible action's probability: 1 for `action`, and 0 for the others."""
        lookahead, action = self._look_ahead(x, k), self.action(x, k)
        return {u: float(u == action) for u in lookahead.actions}

    @property
    def _interpreter(self) -> Interpreter:
        snapshot, tail = self.get_source("A lookahead")
        with truncate_tails(tail):
            return Interpreter(snapshot.signature, tail)

    def _look_ahead(self, x: Any, k: int) -> InterpretedLookahead:
        label = self.model.get_state_and_stage(self._locate_decision(x, k)[0])[0]
        return InterpretedLookahead(self.model, self._interpreter, label, k)

    def q(self, x: Any = START, k: int = 0) -> dict[Any, float]:
        """Return the optimal Q-value of each feasible action in state `x` at stage `k`.

        Under "average" these are relative values. The first call then computes the bias.
        """
        lookahead, table = self._look_ahead(x, k), self._get_table(k + 1)
        if self.criterion == "average":
            q = lookahead.compute_q(self._bias.__getitem__, table.values[0])
        else:
            q = lookahead.compute_q(table.values.__getitem__)
        return dict(zip(lookahead.actions, self._apply_sign(q).tolist()))

    def best_actions(self, x: Any = START, k: int = 0) -> list[Any]:
        """Return `action(x, k)` and every action that ties with it within the error bounds."""
        lookahead, table, action = self._look_ahead(x, k), self._get_table(k + 1), self.action(x, k)
        if (h := self.solved.relative_values) is None:
            low, high = (lookahead.compute_q(b.__getitem__) for b in (table.lower, table.upper))
        else:
            low, high = (
                lookahead.compute_q(h.__getitem__, b[0]) for b in (table.upper, table.lower)
            )
        is_tied = high >= np.fmax.reduce(low, initial=-np.inf)
        return [u for u, ties in zip(lookahead.actions, is_tied) if ties or u == action]

    def choices_in(self, model: MDP, k: int) -> TransitionMatrix | None:
        """Return the choices at stage `k` in a stored `model`, or None if that needs each state."""
        pairs = None if k == self.horizon else self._find_pairs(model, k)[1]
        return None if pairs is None else make_deterministic_choices(pairs)

    def _find_pairs(self, model: MDP, k: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the index here of each state of `model`, and its pair there if each has one."""
        if model.stages or model.n_states != model.process.n_states:
            return np.empty(0, int), None
        indices = self.model.states.find_in_stage(model.states, k)
        actions = [*(model.actions.find_index(u) for u in self.model.actions), -1]
        own_actions = self.model.action_indices[self._get_table(k).policy[indices]]
        taken = np.take([-2 if index is None else index for index in actions], own_actions)
        pairs = np.flatnonzero(model.action_of_pair == model.process.broadcast_to_pairs(taken))
        indptr = model.process.pairs.state_indptr
        pairs = np.append(pairs, indptr[-1])[pairs.searchsorted(indptr[:-1])].astype(np.uint32)
        return indices, pairs if np.all((indices >= 0) & (pairs < indptr[1:])) else None

    @cached_property
    def stored_result(self) -> Solution:
        """The same solution on the built model. Raises SizeLimitError if that does not fit."""
        request = self._build_stored_request()
        indices, pairs = self._find_pairs(request.model, 0)
        if pairs is None or self.horizon is not None:
            return Solution(request)
        table, solved = self._get_table(0), self.solved
        bounds = (side[indices] for side in (table.values, table.lower, table.upper))
        solved = solved._replace(tables=[ValueBounds(*bounds, pairs)])  # type: ignore[call-arg]
        if (h := solved.relative_values) is not None:
            solved = solved._replace(bias=lambda: self._bias[indices], relative_values=h[indices])
        return Solution(request, solved)


def _forward_attribute(name: str) -> Any:
    return cached_property(lambda self: getattr(self._result.stored_result, name))


class DeferredSolution(Solution):
    """A matrix-free solution of a model that also fits in memory, in the built model's order.

    Values, bounds and actions need no matrix. Everything else builds it first.
    """

    model, task, solved, _tables = map(_forward_attribute, ("model", "task", "solved", "_tables"))

    def __init__(self, result: MatrixFreeSolution) -> None:
        names = "tolerance", "about", "objective", "criterion", "horizon", "discount", "method"
        vars(self).update({name: getattr(result, name) for name in (*names, "iterations")})
        self._result, self._underflow_by_stage = result, {}

    def __reduce__(self) -> tuple:
        return type(self), (self._result,)

    @property
    def matrix_free_result(self) -> MatrixFreeSolution:
        return self._result

    @property
    def diagnostics(self) -> tuple:
        return self._result.diagnostics

    @property
    def is_randomized(self) -> bool:
        return False

    def value(self, x: Any = START, k: int = 0) -> float:
        return self._result.value(x, k)

    def bounds(self, x: Any = START, k: int = 0) -> tuple[float, float]:
        return self._result.bounds(x, k)

    def action(self, x: Any = START, k: int = 0) -> Any:
        return self._result.action(x, k)

    @cached_property
    def iterates(self) -> list[Any]:
        return self._result.iterates

    def __repr__(self) -> str:
        return repr(self._result)

    def __str__(self) -> str:
        return str(self._result)

    def _repr_html_(self) -> str:
        return self._result._repr_html_()
