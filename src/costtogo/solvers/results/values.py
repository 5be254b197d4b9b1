"""A value for each state with certified bounds: a value function, or the result of a query."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.model.labels import StagedState
from costtogo.runtime.arrays import EPSILON, as_read_only
from costtogo.runtime.backends import get_backend
from costtogo.solvers.backward_induction import StageValues
from costtogo.solvers.bellman.error_bounds import ValueBounds
from costtogo.solvers.diagnostics import Attempt
from costtogo.solvers.request import SolveRequest, SolverResult
from costtogo.solvers.tail_widening import solve_widening

if TYPE_CHECKING:
    import pandas as pd


class _Start:
    def __repr__(self) -> str:
        return "start"


START: Any = _Start()


def make_state_columns(states: list[Any], reserved_names: Collection[str]) -> dict[str, Any]:
    """Return the column "state" and, for named tuples of one type, a column for each field."""
    fields = getattr(states[0], "_fields", ()) if len(set(map(type, states))) == 1 else ()
    has_columns = fields and {"state", *reserved_names}.isdisjoint(fields)
    return {"state": states} | (dict(zip(fields, zip(*states))) if has_columns else {})


class Values:
    """The result of a solve request in each state, with certified bounds that include rounding."""

    def __init__(
        self, task: SolveRequest, about: str | None = None, solved: SolverResult | None = None
    ) -> None:
        """Solve `task` unless `solved` is given. `about` describes values that answer a query."""
        if solved is None:
            task, solved = solve_widening(task)
        self.model, self.tolerance, self.about = task.model, task.options.tolerance, about
        self.objective, self.criterion = task.objective, task.objective.criterion
        self.horizon, self.discount = task.objective.horizon, task.objective.discount
        self.task, self.solved = task, solved
        self._tables = self.solved.tables

    @property
    def diagnostics(self) -> tuple[Attempt, ...]:
        """The strategies that the solver tried, in order of completion. Empty after loading.

        Each has the fields `subproblem`, `strategy`, `succeeded`, `detail` and `run_count`.
        """
        return self.solved.diagnostics

    @property
    def matrix_free_result(self) -> Any:
        """The same result in a form whose queries need no transition matrix, or None."""
        return None

    def covered(self, k: int = 0) -> range:
        """Return the indices of the model's states that have values at stage `k`."""
        self._get_table(k)
        return self.model.get_stage_states(k)

    def _get_table(self, k: int) -> ValueBounds | StageValues:
        if not (isinstance(k, int | np.integer) and self._is_valid_time(k)):
            raise ModelError(f"The stage k runs {self._time_range}, got k={k!r}.")
        return self._tables[0 if self.horizon is None else k]

    def _is_valid_time(self, time: Any) -> bool:
        return 0 <= time < np.inf and (self.horizon is None or time <= self.horizon)

    @property
    def _time_range(self) -> str:
        return "from 0 up" if self.horizon is None else f"from 0 to the horizon, {self.horizon}"

    def _locate_states(self, x: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the stage-`k` table indices of `x`, or of the start, and their probabilities."""
        model, stage_states = self.model, self.covered(k)
        if x is not START:
            return np.array([model.get_state_index(x, k) - stage_states.start]), np.ones(1)
        if model.start is None:
            raise ModelError(f"The model has no start. Name a state, such as {self.states[0]!r}.")
        states, probabilities = model.start
        if stage_states.start:
            states = np.array([model.get_state_index(model.states[state].x, k) for state in states])
        return states - stage_states.start, probabilities

    def first_states(self, x: Any = START) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of `x`, or of the initial states, and their probabilities."""
        return self._locate_states(x, 0)

    def _apply_sign(self, rewards: Any) -> Any:
        return self.model.sign * rewards + 0.0

    def arrays(self, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the values, lower bounds and upper bounds of stage `k`, in the model's sign."""
        table, count = self._get_table(k), len(self.covered(k))
        low, high = (table.lower, table.upper)[:: int(self.model.sign)]
        values, lower, upper = (
            self._apply_sign(array[:count]) for array in (table.values, low, high)
        )
        return values, lower, upper

    @cached_property
    def states(self) -> Sequence[Any]:
        """The states that index `values`: the model's, or those that stage 0 covers."""
        return self._list_states(0) if self.model.stages else self.model.states

    def _list_states(self, k: int) -> list[Any]:
        labels = self.model.states[self.covered(k).start : self.covered(k).stop]
        return [label.x if isinstance(label, StagedState) else label for label in labels]

    @cached_property
    def values(self) -> np.ndarray:
        """The value of each state at stage 0."""
        return as_read_only(self.values_at(0))

    def values_at(self, k: int) -> np.ndarray:
        """Return the values of the states `covered(k)` at stage `k`."""
        return self._apply_sign(self._get_table(k).values[: len(self.covered(k))])

    @cached_property
    def lower(self) -> np.ndarray:
        """A certified lower bound for each state at stage 0."""
        return as_read_only(self.arrays(0)[1])

    @cached_property
    def upper(self) -> np.ndarray:
        """A certified upper bound for each state at stage 0."""
        return as_read_only(self.arrays(0)[2])

    @cached_property
    def bias(self) -> np.ndarray:
        """Under "average", each state's expected total reward or cost in excess of the gain."""
        if self.solved.bias is None:
            raise ModelError(f'Only the criterion "average" has a bias, got {self.criterion!r}.')
        self.model.check_unchanged()
        return as_read_only(self._apply_sign(self.solved.bias()[: self.model.n_states]))

    def value(self, x: Any = START, k: int = 0) -> float:
        """Return the value of state `x` at stage `k`; by default its mean at the start."""
        indices, probabilities = self._locate_states(x, k)
        values = self._get_table(k).values[indices]
        if values.max() == -values.min() == np.inf:
            raise ModelError("The value is inf from one start state and -inf from another.")
        return float(self._apply_sign(probabilities @ values))

    def bounds(self, x: Any = START, k: int = 0) -> tuple[float, float]:
        """Return certified lower and upper bounds on `value(x, k)`."""
        (indices, probabilities), table = self._locate_states(x, k), self._get_table(k)
        rounding = 2 * (probabilities.size + 2) * EPSILON if probabilities.size > 1 else 0.0
        signed_limits = []
        for limits, side in ((table.lower[indices], -1), (table.upper[indices], 1)):
            error = rounding * probabilities @ np.nan_to_num(np.abs(limits), posinf=0.0)
            signed_limits.append(float(self._apply_sign(probabilities @ limits + side * error)))
        return min(signed_limits), max(signed_limits)

    def _make_columns(self, k: int) -> dict[str, Any]:
        columns = dict(zip(("value", "lower", "upper"), self.arrays(k)))
        return columns | ({"bias": self.bias} if self.criterion == "average" else {})

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row per state and stage. Named tuple fields get columns."""
        import pandas as pd

        stages = (k for k in range(self.horizon or 1) if self.covered(k))
        return pd.concat(map(self.make_stage_frame, stages), ignore_index=True)

    def make_stage_frame(self, k: int) -> "pd.DataFrame":
        """Return the rows of `to_frame` at stage `k`."""
        import pandas as pd

        columns = self._make_columns(k)
        state_columns = make_state_columns(self._list_states(k), {"stage", *columns})
        stage = {} if self.horizon is None else {"stage": k}
        return pd.DataFrame({**stage, **state_columns, **columns})

    def plot(self, what: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Plot in the form that suits the states, and return the Matplotlib axes.

        `what` is "policy", "value", "occupancy", "convergence" or "gap". `x` and `y` name the
        components on the axes, `at={component: value or list}` fixes others, and `k` is a stage.
        `kind` is "graph", "arrows", "stages" or "states".
        """
        if hasattr(what, "figure") and ax is None:
            what, ax = None, what
        return get_backend("plot")(self, what, ax, **options)

    def __repr__(self) -> str:
        return get_backend("format_repr")(self)

    def __str__(self) -> str:
        return get_backend("format_text")(self)

    def _repr_html_(self) -> str:
        return get_backend("format_html")(self)
