"""The platelet inventory problem of Mirjalili (2022), with mdpax's default parameters."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

import costtogo as ctg
from costtogo.problems.issuing import issue_oldest_first

# The weekday, then the stock with 1, 2, ..., `life` days left.
State = tuple[int, ...]

# Negative binomial demand, Monday to Sunday.
DEMAND_SHAPES = np.array([3.5, 11.0, 7.2, 11.1, 5.9, 5.5, 2.2])
DEMAND_MEANS = np.array([5.7, 6.9, 6.5, 6.2, 5.8, 3.3, 3.4])


@dataclass
class Platelets(ctg.PostDecision):
    """Order units that arrive at once, each with a random remaining life. The oldest sell first.

    `life_logits` are the log odds of arriving with 2, 3, ... days left, against 1 day. An order
    enters the state as the newest stock. Noise component i then moves a binomial share of it to
    the stock with i + 1 days left, which makes the lives multinomial. The last one is the demand.
    """

    life_logits: tuple[float, ...] = (1.0, 0.5)
    max_order: int = 20  # also the cap on the stock of each age
    max_demand: int = 20
    fixed_cost: float = 10
    shortage_cost: float = 20
    waste_cost: float = 5
    holding_cost: float = 1
    discount: float = 0.95

    def __post_init__(self) -> None:
        self.life = self.noise_parts = len(self.life_logits) + 1
        weights = np.exp([0, *self.life_logits])
        shares = weights / np.cumsum(weights[::-1])[::-1]
        counts = np.arange(self.max_order + 1)
        self._arrival_probabilities = stats.binom.pmf(
            counts, counts[:, None], shares[:-1, None, None]
        )
        demand = stats.nbinom(DEMAND_SHAPES, DEMAND_SHAPES / (DEMAND_SHAPES + DEMAND_MEANS))
        cdf = demand.cdf(np.arange(self.max_demand)[:, None]).T
        self._demand_probabilities = np.diff(cdf, prepend=0, append=1)

    def start(self) -> State:
        return (0,) * (self.life + 1)

    def actions(self) -> range:
        return range(self.max_order + 1)

    def post_decision(self, x: State, order: int) -> State:
        return (*x[:-1], order)

    def cost(self, x: State, order: int) -> float:
        return self.fixed_cost * (order > 0)

    def noise(self, y: State, part: int) -> dict[int, float]:
        if part < self.life - 1:
            return {n: self._arrival_probabilities[part, y[-1], n] for n in range(y[-1] + 1)}
        return {n: self._demand_probabilities[y[0], n] for n in range(self.max_demand + 1)}

    def dynamics(self, y: State, count: int, part: int) -> State:
        if part < self.life - 1:
            older = tuple(
                min(units + count * (i == part), self.max_order) for i, units in enumerate(y[1:-1])
            )
            return (y[0], *older, y[-1] - count)
        next_day = y[0] + 1 if y[0] < 6 else 0
        return (next_day, *issue_oldest_first(y[1:], count)[1:], 0)

    def noise_cost(self, y: State, count: int, part: int) -> float:
        if part < self.life - 1:
            return 0.0
        surplus = sum(y[1:]) - count
        return (
            self.holding_cost * max(surplus, 0)
            + self.shortage_cost * max(-surplus, 0)
            + self.waste_cost * max(y[1] - count, 0)
        )
