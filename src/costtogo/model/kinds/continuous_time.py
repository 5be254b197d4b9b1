"""Uniformization (Jensen's method) of continuous-time MDPs.

With a uniformization rate above every exit rate, each step is either an event or a self-loop.
The first entry of each row is the self-loop probability. Rewards are per unit time.
See https://en.wikipedia.org/wiki/Uniformization_(probability_theory).
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from costtogo.errors import ModelError
from costtogo.model.kinds.base import ModelKind
from costtogo.model.objective import AverageReward, Discounted, Objective
from costtogo.model.sparse_mdp import SparseMDP, TransitionMatrix
from costtogo.runtime.arrays import EPSILON

# Self-loop probabilities are then at least 1/9, so computing them by subtraction is accurate.
_RATE_FACTOR = 9 / 8
_MIN_DECAY = 1e-14


@dataclass(frozen=True)
class ContinuousTimeKind(ModelKind):
    """A continuous-time MDP (CTMDP), stored as its uniformization at `uniformization_rate`."""

    uniformization_rate: float

    feature: ClassVar[str] = "continuous time"
    time_unit: ClassVar[str] = "unit time"
    is_continuous: ClassVar[bool] = True

    @classmethod
    def from_exit_rate(cls, max_exit_rate: float) -> "ContinuousTimeKind":
        """Return the uniformization of a model whose exit rates are at most `max_exit_rate`."""
        return cls(_RATE_FACTOR * float(max_exit_rate) or 1.0)

    @property
    def step_rate(self) -> float:
        return self.uniformization_rate

    def check_objective(self, objective: Objective) -> None:
        check_no_horizon(objective)

    def get_step_discounting(self, objective: Objective) -> tuple[float, float]:
        duration = 1 / (self.step_rate + objective.rate)
        return self.step_rate * duration, duration

    def get_exact_discounting(self, objective: Objective) -> tuple[float, float]:
        """Return a step's rounded discount factor, and the duration for which that is exact."""
        if not (rate := objective.rate):
            return 1.0, 1 / self.step_rate
        discount = self.step_rate / (self.step_rate + rate)
        if not _MIN_DECAY < discount < 1 - _MIN_DECAY:
            raise ModelError(
                f"The discount rate, {rate:.3g}, must be within a factor of {1 / _MIN_DECAY:g} "
                f"of the largest exit rate, {self.step_rate / _RATE_FACTOR:.3g}."
            )
        return discount, (1 - discount) / rate

    def to_discrete_time(self, process: SparseMDP, objective: Objective) -> tuple[SparseMDP, float]:
        check_no_horizon(objective)
        if isinstance(objective, AverageReward):
            return process, 1.0
        discount, duration = self.get_exact_discounting(objective)
        if objective.rate:  # adjust the uniformization rate to that duration
            factor = self.step_rate * duration / discount
            process = _scale_rates(process, *_get_off_diagonal(process.rows), factor)
        rewards = duration * process.pairs.reward
        return process.replace_rewards(rewards, duration * process.reward_cancellation), discount

    def describe_objective(self, objective: Objective) -> list[str]:
        if isinstance(objective, Discounted):
            return [f"at discount rate {objective.rate:.10g}"]
        return super().describe_objective(objective)


def uniformize_process(process: SparseMDP) -> tuple[SparseMDP, ContinuousTimeKind]:
    """Convert `process`, whose rows hold transition rates, to probabilities, with its kind."""
    rates, exit_rates = _get_off_diagonal(process.rows)
    kind = ContinuousTimeKind.from_exit_rate(exit_rates.max())
    return _scale_rates(process, rates, exit_rates, 1 / kind.step_rate), kind


def check_no_horizon(objective: Objective) -> None:
    """Raise ModelError if `objective` has a horizon, which continuous time does not support."""
    if objective.horizon is not None:
        raise ModelError(
            f"A model in continuous time takes no horizon, got horizon={objective.horizon}. "
            'Specify a discount_rate, or the criterion "average" or "total".'
        )


def _get_off_diagonal(rows: TransitionMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of the entries of `rows` with zeros for self-loops, and its row sums."""
    off_diagonal = (
        rows.select_rows(np.arange(rows.n_rows)) if rows.data_offset.size else rows
    ).probability.copy()
    diagonal_entries = rows.indptr[:-1].astype(np.intp)
    off_diagonal[diagonal_entries] = 0.0
    return off_diagonal, np.add.reduceat(off_diagonal, diagonal_entries)


def _scale_rates(
    process: SparseMDP, off_diagonal: np.ndarray, exit_rates: np.ndarray, factor: float
) -> SparseMDP:
    """Return `process` with probabilities `factor * off_diagonal`. Overwrites `off_diagonal`."""
    off_diagonal *= factor
    off_diagonal[process.rows.indptr[:-1]] = 1 - factor * exit_rates
    rows = TransitionMatrix.from_arrays(process.rows.indptr, process.rows.indices, off_diagonal)
    return SparseMDP(
        process.pairs, rows, 2 * process.roundoff + 8 * EPSILON, process.reward_cancellation
    )
