"""Random problems that share one compiled program for each class, and their exact models."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

import costtogo as ctg
import rational

END = "end"
ACTION_COUNT, OUTCOME_COUNT = 3, 3


@dataclass
class Table(ctg.Problem):
    """State i is the pair (low + spacing * (i // 3), i % 3). A large spacing needs a hash table."""

    successors: np.ndarray  # by state, action and outcome
    probabilities: np.ndarray
    costs: np.ndarray
    action_counts: np.ndarray
    is_terminal: np.ndarray
    terminal_costs: np.ndarray
    low: int = 0
    spacing: int = 1

    def get_label(self, index):
        return self.low + self.spacing * (index // 3), index % 3

    def get_index(self, x):
        return 3 * ((x[0] - self.low) // self.spacing) + x[1]

    def start(self):
        return self.get_label(0)

    def terminal(self, x):
        return self.is_terminal[self.get_index(x)]

    def terminal_cost(self, x):
        return self.terminal_costs[self.get_index(x)]

    def actions(self, x):
        return range(-1, self.action_counts[self.get_index(x)])

    def noise(self, x, u):
        return {w: self.probabilities[self.get_index(x), u, w] for w in range(OUTCOME_COUNT)}

    def dynamics(self, x, u, w):
        return self.get_label(self.successors[self.get_index(x), u, w])

    def cost(self, x, u, w):
        return self.costs[self.get_index(x), u, w]

    def make_rational_model(self):
        """Return the costs of all states. A terminal state pays its cost, and moves to END."""
        rows = [(END, None, END, 1, 0)]
        for index, action_count in enumerate(self.action_counts.tolist()):
            x = self.get_label(index)
            if self.is_terminal[index]:
                rows.append((x, None, END, 1, self.terminal_costs[index]))
                continue
            for u in range(action_count):
                outcomes = zip(
                    *(
                        a[index, u].tolist()
                        for a in (self.successors, self.probabilities, self.costs)
                    )
                )
                rows += [(x, u, self.get_label(y), p, cost) for y, p, cost in outcomes if p]
        return rational.make_rational_model(rows)


def make_table(seed, criterion, max_states=7):
    """Return a random `Table` that suits `criterion`.

    The action -1 first leads to a state that does not exist, and is then forbidden.
    """
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, max_states + 1))
    shape = n, ACTION_COUNT + 1, OUTCOME_COUNT
    successors = rng.integers(0, n, shape)
    weights = rng.choice([0, 0, 1, 2, 7, 1e-20], shape)
    weights[..., 0] = rng.choice([1, 3], shape[:2])
    sizes = rng.choice([0, 1, 1, 0.3, 2.5, 40], shape) * rng.choice([1.0, 1e-30, 1e40])
    costs = sizes * rng.choice(rng.choice([[1, 1], [-1, -1], [1, -1]]), shape)
    is_terminal = rng.random(n) < 0.2 * (criterion != "average")
    if criterion == "total":  # action 0 may move toward the last state, which is terminal
        costs, is_terminal[-1] = sizes + sizes.max() / 100 + 1e-31, True
        successors[:, 0, 0] = np.minimum(np.arange(n) + 1, n - 1)
    if criterion == "average":  # action 0 can reach every state
        successors[:, 0, 0] = (np.arange(n) + 1) % n
    successors[:, -1, 0], weights[:, -1], costs[:, -1, 1] = 3000, 1, math.inf
    is_terminal[0] = False
    return Table(
        successors,
        weights / weights.sum(axis=2, keepdims=True),
        costs,
        rng.integers(1, ACTION_COUNT + 1, n),
        is_terminal,
        rng.choice([0, 1, -3], n) * sizes.max(),
        int(rng.choice([0, -4, 10**12])),
        int(rng.choice([1, 1, 5, 10**9])),
    )


def compute_stage_values(model, terminal_costs, discount, horizon, policy=None):
    """Return the exact values of stages 0 to `horizon`: optimal, or those of `policy(x, k)`."""
    stages = [{END: 0} | {x: Fraction(cost) for x, cost in terminal_costs.items()}]
    for k in reversed(range(horizon)):
        q = {
            x: {u: rational.compute_q_value(o, discount, stages[0]) for u, o in actions.items()}
            for x, actions in model.items()
        }
        stages.insert(0, {x: q[x].get(policy and policy(x, k), min(q[x].values())) for x in q})
    return stages


@dataclass
class Workshop(ctg.PostDecision):
    """Order, then lose stock to demand and to decay, in two draws. One unit of stock is `step`."""

    capacity: int
    order_costs: np.ndarray
    demand: np.ndarray
    shortage_cost: float
    decay: float

    noise_parts = 2
    start = (0, 0)

    def actions(self, x):
        return range(self.order_costs.size)

    def cost(self, x, u):
        return self.order_costs[u] + x[1] if x[0] + u <= self.capacity else math.inf

    def post_decision(self, x, u):
        return x[0] + u, 0

    def noise(self, y, part):
        return {w: self.demand[part, w] for w in range(3)}

    def dynamics(self, y, w, part):
        return max(y[0] - w, 0), y[1] + (w > y[0]) * (part == 0)

    def noise_cost(self, y, w, part):
        return self.shortage_cost * max(w - y[0], 0) if part == 0 else self.decay * y[0] - w


def make_workshop(seed):
    rng = np.random.default_rng(seed)
    demand = rng.dirichlet(np.ones(3), 2)
    return Workshop(int(rng.integers(1, 7)), rng.random(4), demand, *rng.random(2).tolist())


@dataclass
class Tandem(ctg.ContinuousTime):
    """Two queues in series, with admission control. With `drains`, an empty system is terminal."""

    capacity: int
    arrival_rate: float
    service_rates: tuple[float, float]
    rejection_cost: float
    drains: bool = False
    discount_rate: float | None = None

    start = (1, 1)

    def terminal(self, x):
        return self.drains and x == (0, 0)

    def actions(self, x):
        return range(1 + (x[0] < self.capacity))

    def rates(self, x, admit):
        first = self.service_rates[0] * (x[0] > 0 and x[1] < self.capacity)
        return {0: self.arrival_rate, 1: first, 2: self.service_rates[1] * (x[1] > 0)}

    def dynamics(self, x, admit, event):
        return x[0] + admit * (event == 0) - (event == 1), x[1] + (event == 1) - (event == 2)

    def cost(self, x, admit, event):
        return self.rejection_cost * (event == 0 and not admit)

    def cost_rate(self, x):
        return x[0] + 2 * x[1]


def make_tandem(seed, **settings):
    rng = np.random.default_rng(seed)
    arrival, *service = ((0.5 + rng.random(3)) * 10.0 ** rng.integers(-2, 3)).tolist()
    return Tandem(int(rng.integers(1, 5)), arrival, tuple(service), 20 * rng.random(), **settings)
