"""Compiled code has Python's semantics, or is rejected. Expected values are explicit."""

import enum
import math
import os
import random
import secrets
import sys
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import differential
import numba
import numpy as np
import pytest
from scipy import stats

import costtogo as ctg
from costtogo.frontend.jit.translator.library import registry
from costtogo.runtime import randomness

TABLE, MASK = np.arange(5.0), np.ones(1, bool)
TENTHS, MIXED = [0.1, 0.2, 0.3], [1, 0.1, 0.1]
PRICES = {"day": 2, "night": [0.5, 0.25], "label": "x"}


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


class Tariff:
    base = 1

    def __init__(self, rate):
        self.rate = rate

    def charge(self, quantity):
        return self.rate * quantity

    @classmethod
    def charge_base(cls, quantity):
        return cls.base * quantity


class PeakTariff(Tariff):
    base = 30


def store_float(self, one):
    parts = [one, 0]
    parts[1] = 0.75
    return parts[0] + parts[1]


def append_through_alias(self, one):
    counts = [one]
    alias = counts
    alias.append(0.5)
    return counts[-1]


def store_in_dict(self, one):
    totals = {0: one}
    totals[0] += 0.5
    return totals[0]


def store_in_integer_array(self, one):
    counts = np.zeros(2, int)
    counts[one] = 2.75
    return counts[1]


def rebind_free_variable(self, one):
    def add_offset(value):
        return value + offset

    offset = one
    first = add_offset(1)
    offset = 10.5
    return first + add_offset(1)


def sort_ties(self, one):
    return sorted(range(40), key=lambda n: n % (1 + one), reverse=True)[17]


# Each is a method of the number 1, with its result.
CASES = {
    "a float stored in a list of ints": (store_float, 1.75),
    "a float appended through an alias": (append_through_alias, 0.5),
    "a float stored in a dict of ints": (store_in_dict, 1.5),
    "a float stored in an array of ints": (store_in_integer_array, 2),
    "a free variable that is rebound": (rebind_free_variable, 13.5),
    "a compensated sum": (lambda self, one: sum(one * w for w in TENTHS) <= 0.6, 1),
    "an uncompensated sum of NumPy's": (lambda self, one: sum(TABLE[one:4] / 10) <= 0.6, 0),
    "a sum that starts with an int": (lambda self, one: sum(MIXED) * one, 1 + 0.1 + 0.1),
    "a stable sort": (sort_ties, 35),
    "the truth of a list": (lambda self, one: (not TENTHS[3 * one :]) + 2 * bool(TENTHS), 3),
    "True + True in NumPy": (lambda self, one: MASK[one - 1] + MASK[0], 1),
    "True + True in Python": (lambda self, one: (one > 0) + (one < 2), 2),
    "counting NumPy's comparisons": (lambda self, one: sum(value > one for value in TABLE), 3),
    "rounding a half": (lambda self, one: round(0.15 * one, 1), 0.1),
    "NumPy's rounding of a half": (lambda self, one: round(0.15 * TABLE[one], 1), 0.2),
    "a list is not a tuple": (lambda self, one: [one, 2] == (one, 2), 0),
    "isinstance": (lambda self, one: isinstance(one, int) + 2 * isinstance(self.fee, float), 1),
    "bound methods": (lambda self, one: self.day_charge(one) + self.night_charge(one), 901),
    "class methods": (lambda self, one: self.low_base(one) + self.high_base(one), 31),
    "objects in a list": (lambda self, one: sum(t.charge(one) for t in self.tariffs), 5),
    "a dict of unlike values": (lambda self, one: PRICES["day"] + PRICES["night"][one], 2.25),
    "an enum field": (lambda self, one: one if self.mode is Mode.SLOW else 7, 1),
}


@dataclass
class Cases(ctg.Problem):
    """One model for all the cases. The state selects one."""

    fee: float = 2
    mode: Mode = Mode.SLOW
    horizon = 1

    def __post_init__(self):
        self.day_charge, self.night_charge = Tariff(1.0).charge, Tariff(900.0).charge
        self.low_base, self.high_base = Tariff.charge_base, PeakTariff.charge_base
        self.tariffs = [Tariff(2), PeakTariff(3)]
        self.cases = [method for method, _ in CASES.values()]

    def states(self):
        return [(index, 1) for index in range(len(CASES))]

    def dynamics(self, x):
        return x

    def reward(self, x):
        for index, method in enumerate(self.cases):
            if index == x[0]:
                return float(method(self, x[1]))
        raise AssertionError


@pytest.mark.parametrize("compiled", [True, False])
def test_known_differences_from_numba(compiled):
    model = ctg.build(Cases(), compiled=compiled)
    actual = dict(zip(CASES, model.process.pairs.reward.tolist()))
    assert actual == {name: expected for name, (_, expected) in CASES.items()}


class Vector(NamedTuple):
    a: int
    b: int

    def __add__(self, other):
        return Vector(self.a + other.a, self.b + other.b)


@numba.njit
def truncate_in_numba(x):
    return x


def mutate_field(self, x):
    TENTHS[0] += x
    return 0


def reuse_iterator(self, x):
    pairs = zip(TENTHS, MIXED)
    return len(list(pairs)) + len(list(pairs))


def rebind_during_map(self, x):
    for item in map(lambda v: v + x, TENTHS):  # noqa: C417
        x = item
    return x


def call_recursively(self, x):
    return call_recursively(self, x - 1) if x else 0


def rebind_for_named_function(self, x):
    def add_total(value):
        return value + x

    for item in map(add_total, TENTHS):
        x = item
    return x


def append_closures(self, x):
    functions = []
    for factor in range(3):
        functions.append(lambda: factor)  # noqa: B023
    return functions[0]()


def generate_items(items):
    yield from items


def change_during_generator(self, x):
    local_array = np.zeros(5)
    for item in generate_items(local_array if x else TABLE):
        local_array[2] = item + 1
    return local_array[2]


class Pair(NamedTuple):
    a: int
    b: int


class Descending:
    def __lt__(self, other):
        return self.a > other.a


class Job(Descending, Pair):
    pass


QUEUE = deque(range(9))
REJECTED = {
    "number whose class varies": lambda self, x: isinstance(3 if x else 0.5, int),
    "`is` does not compile": lambda self, x: (x + 1000) is self.limit,
    "another order": lambda self, x: next(iter({x, 1})),
    "changes the problem": mutate_field,
    "only if it is consumed once": reuse_iterator,
    "changes meanwhile": rebind_during_map,
    "reads x, which changes": rebind_for_named_function,
    "under the name that defines it": append_closures,
    "shares variables": change_during_generator,
    "cannot call Job": lambda self, x: min(Job(x, 5), Job(2, 3)).b,
    "calls itself": call_recursively,
    "cannot call Vector": lambda self, x: (Vector(x, 1) + Vector(1, 1)).a,
    "Remove its Numba decorator": lambda self, x: truncate_in_numba(x),
    "cannot call copy": lambda self, x: len(QUEUE.copy()),
    "cannot call median": lambda self, x: np.median(TABLE[x:]),
}


@pytest.mark.parametrize("cause", REJECTED)
def test_unsupported_constructs_are_rejected_with_their_line(cause):
    members = {"start": 0, "horizon": 1, "limit": 1000, "dynamics": lambda self, x: x}
    problem = type("Refused", (ctg.Problem,), members | {"reward": REJECTED[cause]})()
    with pytest.raises(ctg.ModelError, match=rf"(?s){cause}.*{Path(__file__).name}\", line"):
        ctg.build(problem, compiled=True)


def test_labels_of_two_named_tuple_classes_are_not_confused():
    class Swapped(NamedTuple):
        b: int
        a: int

    class Trading(ctg.Problem):
        horizon, states = 1, range(30_000)

        def actions(self, x):
            return [Swapped(1, 2) if x == 27_777 else Pair(1, 2)]

        def dynamics(self, x):
            return x

        def reward(self, x, u):
            return u.a

    with pytest.warns(ctg.SlowModelWarning, match="of another class"):
        assert ctg.solve(Trading()).value(27_777) == pytest.approx(2)


def test_a_fixed_action_keeps_its_class():
    class Flagged(ctg.Problem):
        horizon, start, actions = 1, 0, (False, 2)

        def dynamics(self, x):
            return x

        def reward(self, x, u):
            return u is False

    with pytest.raises(ctg.ModelError, match="`is` does not compile"):
        ctg.build(Flagged(), compiled=True)


def test_noise_is_normalised_where_the_interpreter_normalises_it():
    class Rounded(ctg.Problem):
        horizon, states = 1, range(20)

        def __init__(self):
            self.counts = defaultdict(float, {0: 0.3, 1: 0.7 + 3e-13})

        def noise(self, x):
            return self.counts

        def dynamics(self, x):
            return x

        def reward(self, x, w):
            return math.sqrt(x + w)

    compiled, interpreted = (ctg.build(Rounded(), compiled=mode) for mode in (True, False))
    assert compiled.process.pairs.reward.tolist() == interpreted.process.pairs.reward.tolist()


class Ring(ctg.Problem):
    discount, start, size = 0.5, 0, 30

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def dynamics(self, x):
        return (x + 1) % self.size

    def cost(self, x):
        return float(self.draw() < 1e-9) if x == self.size - 17 else 0.0


DRAWS = {
    "random": lambda self: random.random(),
    "a field's generator": lambda self: self.rng.random(),
    "a new generator": lambda self: np.random.default_rng().random(),
    "NumPy's global generator": lambda self: np.random.rand(),  # noqa: NPY002
    "SciPy": lambda self: stats.uniform.rvs(),
    "os.urandom": lambda self: 1 + os.urandom(1)[0],
    "secrets": lambda self: 1 + secrets.randbelow(10),
}


@pytest.mark.filterwarnings("ignore::costtogo.SlowModelWarning")
@pytest.mark.parametrize("size", [30, 12_000])
@pytest.mark.parametrize("source", DRAWS)
def test_a_random_draw_is_an_error_even_if_the_result_hardly_varies(source, size):
    problem = type("Drawing", (Ring,), {"draw": DRAWS[source], "size": size})()
    with pytest.raises(
        ctg.ModelError, match=rf"(?s)state {size - 17}: it draws random numbers.*line \d+"
    ):
        ctg.build(problem)
    assert randomness.__name__ not in map(sys.monitoring.get_tool, range(6))


def test_a_random_property_is_not_compiled_as_a_constant():
    class Drawing(Ring):
        shock = property(lambda self: self.rng.random())

        def cost(self, x):
            return self.shock if x < 0 else 0

    with pytest.raises(ctg.ModelError, match="it draws random numbers"):
        ctg.build(Drawing(), compiled=True)


def test_a_random_start_is_an_error():
    class Drawing(Ring):
        def start(self):
            return random.randrange(3)

    with pytest.raises(ctg.ModelError, match=r"Drawing\.start: it draws random numbers"):
        ctg.build(Drawing())


def test_a_generator_that_a_method_seeds_is_allowed():
    class Seeded(Ring):
        def cost(self, x):
            return np.random.default_rng(x).random() + random.Random(x).random()

    expected = np.random.default_rng(0).random() + random.Random(0).random()
    assert ctg.solve(Seeded(), horizon=1).value() == pytest.approx(expected)


def test_a_change_of_class_in_the_data_is_not_missed():
    @dataclass
    class Summed(ctg.Problem):
        first: float = 1
        start, horizon = 0, 1

        def dynamics(self, x):
            return x

        def reward(self, x):
            return sum((self.first, 0.1, 0.1))

    for first, expected in ((1, 1 + 0.1 + 0.1), (1.0, math.fsum([1, 0.1, 0.1]))):
        assert ctg.build(Summed(first), compiled=True).process.pairs.reward[0] == expected


def test_a_float_field_with_an_integral_value_may_grow_past_2_to_the_53():
    @dataclass
    class Compound(ctg.Problem):
        base: float = 3.0
        horizon, states = 1, (60,)

        def dynamics(self, x):
            return x

        def reward(self, x):
            return self.base**x

    assert ctg.build(Compound(), compiled=True).process.pairs.reward[0] == 3.0**60


def test_a_repeated_key_in_a_noise_comprehension_keeps_its_last_probability():
    class Overwritten(ctg.Problem):
        horizon, states = 1, (2,)

        def noise(self, x):
            return {(a, a): b / 4 for a in range(x) for b in range(x + 1)}

        def dynamics(self, x, w):
            return x

        def reward(self, x, u, w):
            return w[0]

    assert ctg.build(Overwritten(), compiled=True).process.pairs.reward[0] == 0.5


@pytest.mark.parametrize("start", [0, 6, 12])
def test_generated_programs(start):
    counts = differential.compare_batch(range(start, start + differential.BATCH_SIZE))
    assert counts["programs compiled"] >= 4
    assert counts["states equal"] > 5 * counts["states left to Python"]


def test_docs_list_every_function_that_compiles():
    page = (Path(__file__).parents[3] / "docs" / "large-models.md").read_text()
    names = {function.__name__ for function in registry.FUNCTIONS} - {"set", "frozenset"}
    assert {name for name in names if f"`{name}`" not in page} == set()
