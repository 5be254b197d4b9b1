"""One-step lookahead from a single state, with the problem's methods run by the interpreter."""

import collections
import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter, Outcome
from costtogo.model.distributions import truncate_tails
from costtogo.model.labels import PostDecisionState, describe_state_action

type ValueLookup = Callable[[np.ndarray], np.ndarray]  # by the indices of the next stage's states


class InterpretedLookahead:
    """The actions of state `x` at stage `k`, except `skipped`, with their rewards and successors.

    In continuous time the weights are rates, and events that lead back to `x` are left out.
    """

    def __init__(
        self,
        model: ImplicitMDP,
        interpreter: Interpreter,
        x: Any,
        k: int,
        skipped: Container[Any] = (),
    ) -> None:
        self._interpreter, self._k, self._objective = interpreter, k, model.objective
        self._is_continuous = model.kind.is_continuous
        self._draws: dict[PostDecisionState, tuple[float, dict[Any, float]]] = {}
        with truncate_tails(interpreter.tail):
            choices = interpreter.expand_state(x, k, False, skipped).choices
            rows = {u: self._compose_draws(outcomes) for u, outcomes in choices if outcomes}
        self.actions, self._rewards = list(rows), np.array([r for r, _ in rows.values()])
        entries = [
            (position, y, weight)
            for position, (_, row) in enumerate(rows.values())
            for y, weight in row.items()
            if not (self._is_continuous and y == x)
        ]
        positions, successors, weights = zip(*entries) if entries else ((), (), ())
        self._positions, self._weights = np.array(positions, int), np.array(weights, float)
        self._indices = model.states.find_in_stage(successors, k + 1)
        for entry in np.flatnonzero(self._indices < 0)[:1].tolist():
            raise ModelError(
                f"At {interpreter.describe_location(x, k, self.actions[positions[entry]])}: the "
                f"next {describe_state_action(successors[entry])} is not among the solved states. "
                f"Has {model.name} changed since it was solved?"
            )

    def _compose_draws(self, outcomes: list[Outcome]) -> tuple[float, dict[Any, float]]:
        """Return the expected reward of `outcomes`, and the weight of each next decision state."""
        total = 1.0 if self._is_continuous else math.fsum(p for p, _, _ in outcomes)
        rewards, row = [], collections.defaultdict[Any, float](float)
        for p, y, reward in outcomes:
            later_reward, later_row = 0.0, {y: 1.0}
            if type(y) is PostDecisionState:
                if y not in self._draws:
                    ((_, draws),) = self._interpreter.expand_state(y, self._k, False).choices
                    self._draws[y] = self._compose_draws(draws)
                later_reward, later_row = self._draws[y]
            rewards.append(p / total * (reward + later_reward))
            for successor, weight in later_row.items():
                row[successor] += p / total * weight
        return math.fsum(rewards), row

    def compute_q(self, get_values: ValueLookup, gain: float = 0.0) -> np.ndarray:
        """Return r - `gain` + discount * E v for each action.

        In continuous time, that is the value of keeping the action until the next jump.
        """
        size, discount = len(self.actions), self._objective.discount
        sums = np.bincount(self._positions, self._weights * get_values(self._indices), size)
        if not self._is_continuous:
            return self._rewards - gain + (discount * sums if discount else 0.0)
        rates = self._objective.rate + np.bincount(self._positions, self._weights, size)
        with np.errstate(divide="ignore", invalid="ignore"):
            return (self._rewards - gain + sums) / rates
