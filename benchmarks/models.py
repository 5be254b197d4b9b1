"""Problems for the builder's benchmarks."""

from dataclasses import dataclass

import costtogo as ctg


@dataclass
class LostSales(ctg.Problem):
    """Long rows, most of whose outcomes merge."""

    lead_time: int = 4
    position: int = 32
    penalty: float = 9
    discount: float = 0.99

    def start(self):
        return (0,) * self.lead_time

    def actions(self, x):
        return range(min(8, self.position - sum(x)) + 1)

    def noise(self):
        return ctg.dist.poisson(5)

    def dynamics(self, x, u, w):
        return (max(x[0] - w, 0) + x[1], *x[2:], u)

    def cost(self, x, u, w):
        return max(x[0] - w, 0) + self.penalty * max(w - x[0], 0)


@dataclass
class Tandem(ctg.Problem):
    """Short rows, a narrow frontier, and slow mixing."""

    capacity: int = 180
    discount: float = 0.999

    def start(self):
        return 0, 0

    def actions(self):
        return range(4)

    def transitions(self, x, u):
        first, second = x
        serve1 = (0.35 if u & 1 else 0.2) if first > 0 and second < self.capacity else 0.0
        serve2 = (0.35 if u & 2 else 0.2) if second > 0 else 0.0
        reward = -(first + 2 * second + 30 * (u & 1) + 10 * (u & 2))
        yield 0.27, (min(first + 1, self.capacity), second), reward
        yield serve1, (first - 1, second + 1), reward
        yield serve2, (first, second - 1), reward
        yield 0.73 - serve1 - serve2, x, reward


@dataclass
class TwoProducts(ctg.Problem):
    """Tuples for actions and outcomes, and many pairs that share a row."""

    capacity: int = 175
    discount: float = 0.95

    def start(self):
        return 0, 0

    def actions(self, x):
        free_capacity = self.capacity - x[0], self.capacity - x[1]
        return [
            (a, b)
            for a in (0, 4, 9)
            for b in (0, 3, 8)
            if a <= free_capacity[0] and b <= free_capacity[1]
        ]

    def noise(self):
        return ctg.dist.product(ctg.dist.binomial(5, 0.5), ctg.dist.binomial(4, 0.4))

    def dynamics(self, x, u, w):
        return max(x[0] + u[0] - w[0], 0), max(x[1] + u[1] - w[1], 0)

    def reward(self, x, u, w):
        sold = 5 * min(x[0] + u[0], w[0]) + 4 * min(x[1] + u[1], w[1])
        return sold - 2 * (u[0] + u[1]) - (6 if u[0] or u[1] else 0) - 0.02 * (x[0] + x[1])


@dataclass
class Fleet(ctg.Problem):
    """Exactly 50 transitions a state, on a cube of any size."""

    side: int = 32
    discount: float = 0.95

    def start(self):
        return 0, 0, 0

    def actions(self):
        return range(5)

    def noise(self):
        return ctg.dist.binomial(9, 0.4)

    def dynamics(self, x, u, w):
        n = self.side
        return (x[0] + u + w) % n, (x[1] + x[0] * u + w // 2) % n, (x[2] + x[1] % 3 + w // 4) % n

    def cost(self, x, u, w):
        return 1 + abs(x[0] - x[1]) / self.side + 0.1 * u + (x[2] + w) % 7


@dataclass
class SharedWarehouse(ctg.PostDecision):
    """Three products with independent demands. An order fills one product's shelf."""

    shelf: int = 69
    discount: float = 0.8

    noise_parts = 3

    def start(self):
        return 0, 0, 0

    def actions(self):
        return range(4)

    def post_decision(self, x, u):
        full = self.shelf
        return full if u == 1 else x[0], full if u == 2 else x[1], full if u == 3 else x[2]

    def cost(self, x, u):
        return 20 * (u > 0) + 0.05 * sum(x)

    def noise(self, part):
        return ctg.dist.binomial(4, 0.4 + 0.1 * part)

    def dynamics(self, y, w, part):
        stock = max(y[part] - w, 0)
        return (
            stock if part == 0 else y[0],
            stock if part == 1 else y[1],
            stock if part == 2 else y[2],
        )

    def noise_cost(self, y, w, part):
        return 9 * max(w - y[part], 0)
