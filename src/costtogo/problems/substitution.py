"""Two perishable products with one-way substitution, under the average-reward criterion."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from costtogo.model import distributions
from costtogo.model.problem import Problem
from costtogo.problems.issuing import issue_oldest_first, tabulate_sales
from costtogo.runtime.validation import validate_integer, validate_positive, validate_real

Stocks = tuple[int, ...]  # A's stock with 1, 2, ..., `life` periods left, then B's
Quantities = tuple[int, int]  # of A and of B


@dataclass
class Substitution(Problem):
    """Order products A and B, which arrive next period and expire `life` periods later.

    Demands are Poisson, and stock is issued oldest first. Each customer who finds B sold out asks
    for A with probability `substitution_probability`. Other unmet demand is lost. The reward is
    the revenue minus the cost of the orders.

    This is the model of Hendrix et al. (2019), as mdpax defines it. It has
    ((max_order_a + 1) * (max_order_b + 1)) ** life states.
    """

    life: int = 2
    mean_demand_a: float = 5
    mean_demand_b: float = 5
    max_order_a: int = 10
    max_order_b: int = 10
    substitution_probability: float = 0.5
    price_a: float = 1
    price_b: float = 1
    order_cost_a: float = 0.5
    order_cost_b: float = 0.5
    criterion: str = "average"

    def __post_init__(self) -> None:
        for name in ("life", "max_order_a", "max_order_b"):
            setattr(self, name, validate_integer(getattr(self, name), name, minimum=1))
        validate_positive(self.mean_demand_a, "mean_demand_a")
        validate_positive(self.mean_demand_b, "mean_demand_b")
        validate_real(self.substitution_probability, "substitution_probability", "[0, 1]")
        stocks_a = np.arange(self.life * self.max_order_a + 1)
        stocks_b = np.arange(self.life * self.max_order_b + 1)
        demand_a = _tabulate_poisson(self.mean_demand_a, stocks_a.size)
        demand_b = _tabulate_poisson(self.mean_demand_b, stocks_b.size)
        # Entry [excess, count]: `count` of `excess` unserved customers of B ask for A.
        switches = np.zeros((demand_b.size, demand_b.size))
        for excess in range(demand_b.size):
            for count, p in distributions.binomial(excess, self.substitution_probability).items():
                switches[excess, count] = p
        # Entry [stock_b][d]: B sells out, and the demand for A with substitutes is d.
        stockout_demands = [
            np.convolve(demand_a, demand_b[stock:] @ switches[: demand_b.size - stock])
            for stock in stocks_b
        ]

        limits_a = self.max_order_a, (self.life - 1) * self.max_order_a
        limits_b = self.max_order_b, (self.life - 1) * self.max_order_b
        self._sales_a = tabulate_sales(demand_a, *limits_a)
        self._stockout_sales_a = np.array([tabulate_sales(d, *limits_a) for d in stockout_demands])
        # B's sales, jointly with the event that B does not sell out.
        self._in_stock_sales_b = np.zeros((limits_b[0] + 1, limits_b[1] + 1, limits_b[1] + 1))
        for oldest, fresh in np.ndindex(self._in_stock_sales_b.shape[:2]):
            for demand in range(oldest + fresh):
                self._in_stock_sales_b[oldest, fresh, max(demand - oldest, 0)] += demand_b[demand]

        self._mean_revenue = np.zeros((stocks_a.size, stocks_b.size))  # by total stocks
        for stock_b in stocks_b:
            self._mean_revenue[:, stock_b] = self.price_a * (
                demand_b[:stock_b].sum() * _compute_mean_sales(demand_a, stocks_a)
                + _compute_mean_sales(stockout_demands[stock_b], stocks_a)
            )
        self._mean_revenue += self.price_b * _compute_mean_sales(demand_b, stocks_b)

    def start(self) -> Stocks:
        return (0,) * (2 * self.life)

    def actions(self) -> list[Quantities]:
        return list(itertools.product(range(self.max_order_a + 1), range(self.max_order_b + 1)))

    def noise(self, x: Stocks) -> dict[Quantities, float]:
        """Return the distribution of the sales from the stocks that do not expire this period."""
        oldest_a, fresh_a = x[0], sum(x[1 : self.life])
        oldest_b, fresh_b = x[self.life], sum(x[self.life + 1 :])
        return {
            (a, b): self._sales_a[oldest_a, fresh_a, a]
            * self._in_stock_sales_b[oldest_b, fresh_b, b]
            + (b == fresh_b) * self._stockout_sales_a[oldest_b + fresh_b, oldest_a, fresh_a, a]
            for a in range(fresh_a + 1)
            for b in range(fresh_b + 1)
        }

    def dynamics(self, x: Stocks, orders: Quantities, sold: Quantities) -> Stocks:
        return (
            *issue_oldest_first(x[1 : self.life], sold[0]),
            orders[0],
            *issue_oldest_first(x[self.life + 1 :], sold[1]),
            orders[1],
        )

    def reward(self, x: Stocks, orders: Quantities) -> float:
        revenue = self._mean_revenue[sum(x[: self.life]), sum(x[self.life :])]
        return revenue - self.order_cost_a * orders[0] - self.order_cost_b * orders[1]


def _tabulate_poisson(mean: float, min_size: int) -> NDArray[np.float64]:
    """Return the Poisson probabilities of 0, 1, ..., at least `min_size` of them."""
    high = min_size + max(distributions.poisson(mean))
    demand = distributions.poisson(mean, high=high)
    return np.array([demand.get(quantity, 0.0) for quantity in range(high + 1)])


def _compute_mean_sales(
    demand: NDArray[np.float64], stocks: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the expectation of min(d, stock) under `demand`, for each of `stocks`."""
    return np.minimum.outer(stocks, np.arange(demand.size)) @ demand
