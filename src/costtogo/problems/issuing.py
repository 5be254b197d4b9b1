"""Issuing of perishable stock, shared by `perishable` and `substitution`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Stock = tuple[int, ...]  # units by remaining life, oldest first


def issue_oldest_first(stock: Stock, sold: int) -> Stock:
    """Return what remains of `stock` after `sold` units are issued, oldest first (FIFO)."""
    return tuple(min(units, max(sum(stock[: i + 1]) - sold, 0)) for i, units in enumerate(stock))


def issue_newest_first(stock: Stock, sold: int) -> Stock:
    """Return what remains of `stock` after `sold` units are issued, newest first (LIFO)."""
    return issue_oldest_first(stock[::-1], sold)[::-1]


def tabulate_sales(demand: NDArray[Any], max_offset: int, max_stock: int) -> NDArray[np.float64]:
    """Return the distribution of the sales from a stock that is issued after `offset` other units.

    `demand[d]` is the probability of demand d. Entry [offset, stock, sold] of the result is the
    probability that min(max(d - offset, 0), stock) equals `sold`.
    """
    table = np.zeros((max_offset + 1, max_stock + 1, max_stock + 1))
    for offset, stock in np.ndindex(table.shape[:2]):
        sold = np.clip(np.arange(demand.size) - offset, 0, stock)
        table[offset, stock] = np.bincount(sold, demand, max_stock + 1)
    return table
