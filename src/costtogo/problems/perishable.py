"""Perishable inventory with a lead time, issued oldest first (FIFO) or newest first (LIFO)."""

__lazy_modules__ = ["scipy.special"]

from dataclasses import dataclass

import numpy as np
from scipy.special import gammainc

from costtogo.model.problem import Problem
from costtogo.problems.issuing import issue_newest_first, issue_oldest_first, tabulate_sales
from costtogo.runtime.validation import validate_choice, validate_integer, validate_positive

# The stock with 1, 2, ..., `life` periods left, then the arrivals in 1, 2, ... periods.
Pipeline = tuple[int, ...]


@dataclass
class Perishable(Problem):
    """Order stock that arrives after `lead_time` periods and expires `life` periods later.

    `issuing` is "lifo" or "fifo". Demand is gamma with mean `mean_demand` and coefficient of
    variation `demand_variation`, rounded, and capped at `max_demand`. Unmet demand is lost. The
    four costs are per unit, and `holding_cost` applies to unsold stock that does not expire.

    This is the model of De Moor, Gijsbrechts and Boute (2022), as mdpax defines it. It has
    (max_order + 1) ** (life + lead_time - 1) states.
    """

    life: int = 2
    lead_time: int = 1
    issuing: str = "lifo"
    max_order: int = 10
    mean_demand: float = 4
    demand_variation: float = 0.5
    max_demand: int = 100
    order_cost: float = 3
    shortage_cost: float = 5
    waste_cost: float = 7
    holding_cost: float = 1
    discount: float = 0.99

    def __post_init__(self) -> None:
        for name in ("life", "lead_time", "max_order", "max_demand"):
            setattr(self, name, validate_integer(getattr(self, name), name, minimum=1))
        validate_positive(self.mean_demand, "mean_demand")
        validate_positive(self.demand_variation, "demand_variation")
        validate_choice(self.issuing, "issuing", ("fifo", "lifo"))
        shape = self.demand_variation**-2
        cdf = gammainc(shape, (np.arange(self.max_demand) + 0.5) * shape / self.mean_demand)
        demand = np.diff(cdf, prepend=0, append=1)
        self._sales_probabilities = tabulate_sales(
            demand, self.max_order, (self.life - 1) * self.max_order
        )
        surplus = np.arange(self.life * self.max_order + 1)[:, None] - np.arange(demand.size)
        self._mean_unsold = np.maximum(surplus, 0) @ demand  # by total stock
        self._mean_shortage = np.maximum(-surplus, 0) @ demand

    def start(self) -> Pipeline:
        return (0,) * (self.life + self.lead_time - 1)

    def actions(self) -> range:
        return range(self.max_order + 1)

    def noise(self, x: Pipeline) -> dict[int, float]:
        """Return the distribution of the sales from the stock that does not expire this period."""
        offset = x[0] if self.issuing == "fifo" else 0
        fresh = sum(x[1 : self.life])
        return {sold: self._sales_probabilities[offset, fresh, sold] for sold in range(fresh + 1)}

    def dynamics(self, x: Pipeline, order: int, sold: int) -> Pipeline:
        if self.issuing == "fifo":
            return (*issue_oldest_first(x[1 : self.life], sold), *x[self.life :], order)
        return (*issue_newest_first(x[1 : self.life], sold), *x[self.life :], order)

    def cost(self, x: Pipeline, order: int) -> float:
        stock, waste = sum(x[: self.life]), self.waste(x)
        return (
            self.order_cost * order
            + self.shortage_cost * self._mean_shortage[stock]
            + self.waste_cost * waste
            + self.holding_cost * (self._mean_unsold[stock] - waste)
        )

    def waste(self, x: Pipeline) -> float:
        """Return the expected number of units that expire in state `x`."""
        if self.issuing == "fifo":
            return self._mean_unsold[x[0]]
        fresh = sum(x[1 : self.life])
        return self._mean_unsold[x[0] + fresh] - self._mean_unsold[fresh]
