"""Tiny problems for the matrix-free tests. Each class is compiled once, whatever its parameters."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import costtogo as ctg


class Stock(NamedTuple):
    on_hand: int
    next_day: int
    later: int


@dataclass
class Shop(ctg.Problem):
    """Lost sales. It suits every criterion: with `can_close`, an empty shop may close for good."""

    capacity: int = 5
    penalty: float = 4.0
    can_close: bool = False
    final_stockout_cost: float = 0.0
    discount: float = 0.9

    def start(self):
        return Stock(1, 0, 0)

    def terminal(self, x):
        return x.on_hand < 0

    def terminal_cost(self, x):
        return 0.5 * abs(x.on_hand) if x.on_hand else self.final_stockout_cost

    def actions(self, x):
        return range(min(2, self.capacity - x.on_hand - x.next_day - x.later) + 1)

    def noise(self):
        return {0: 0.3, 1: 0.4, 2: 0.3}

    def dynamics(self, x, order, demand):
        if self.can_close and demand == 2 and x.on_hand <= 1:
            return Stock(-1, 0, 0)
        return Stock(max(x.on_hand - demand, 0) + x.next_day, x.later, order)

    def cost(self, x, order, demand):
        return 0.25 + 0.1 * order + x.on_hand + self.penalty * max(demand - x.on_hand, 0)


@dataclass
class Reservoir(ctg.PostDecision):
    """Post-decision states, two noise parts, a float component (so hashed), and stages."""

    price: float = 1.0
    horizon: int = 4

    noise_parts = 2

    def start(self):
        return {(0.5, 0): 0.25, (1.0, 1): 0.75}

    def actions(self, x):
        return [0.0, 0.5] if x[0] > 0 else [0.0]

    def post_decision(self, x, release):
        return x[0] - release, x[1]

    def reward(self, x, release, k):
        return self.price * release * (1 + x[1] + 0.3 * k)

    def noise(self, part):
        return {0: 0.6, 1: 0.4}

    def dynamics(self, x, outcome, part):
        return (min(x[0] + 0.5 * outcome, 2.0), x[1]) if part == 0 else (x[0], outcome)

    def terminal_reward(self, x):
        return 1.7 * x[0]


def order_up_to(x, level):
    """A base-stock policy for `Shop`."""
    return max(0, min(2, level - x.on_hand - x.next_day - x.later))


CASES = {
    "discounted": (Shop(), {}),
    "average": (Shop(), {"criterion": "average"}),
    "total": (Shop(can_close=True), {"criterion": "total"}),
    "finite": (Shop(can_close=True), {"horizon": 3}),
    "stages": (Reservoir(), {}),
    "continuous-average": (ctg.problems.QueueAdmission(capacity=8), {}),
    "continuous-discounted": (
        ctg.problems.QueueAdmission(capacity=8, criterion=None, discount_rate=0.2),
        {},
    ),
}


@functools.cache
def solve_case(name, matrix_free=True):
    """Return the solution of `CASES[name]`, which callers must not modify."""
    problem, objective = CASES[name]
    return ctg.solve(problem, matrix_free=matrix_free, **objective)
