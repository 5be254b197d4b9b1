"""Short lists of numbers are not allocated, unless they have an alias.

The interpreter gives the expected values. Most cases run the generated source as plain Python.
"""

import functools
import itertools
import operator
from dataclasses import dataclass

import pytest

import costtogo as ctg
from costtogo.builder.api import make_signature
from costtogo.frontend.jit import UncompilableError, native
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.label_inference import LabelEncodings
from costtogo.frontend.jit.state_encoding import StateEncoding
from costtogo.frontend.jit.targets import CPU

STATES = list(itertools.product((0, 2, 5), (1, 4), (0, 3), (0, 1, 2)))
SHARED = [1, 2, 3]


def compute_checksum(items):
    total = 0
    for item in items:
        total = 31 * total + item + 1
    return total


def get_same(items):
    return items


def increment_first(items):
    items[0] += 1


def make_twice(x):
    stock = list(x)
    return stock, stock


@functools.cache
def make_cached(first):
    return [first, 1]


def generate_stock(x):
    stock = list(x)
    yield stock
    stock[0] += 1


def issue_oldest(self, x):
    stock, demand = list(x[: self.life]), 6
    for i in range(self.life - 1, -1, -1):
        take = min(stock[i], demand)
        stock[i] -= take
        demand -= take
    return stock


def read_returned_list(self, x):
    left = issue_oldest(self, x)
    left[0] += sum(left[1:]) + max(left) + min(left) + len(left)
    return (*left[1:], *tuple(left), *(left + [7]))  # noqa: RUF005


def issue_until_met(self, x):
    stock, demand = list(x[: self.life]), 4
    for i in reversed(range(self.life)):
        if demand == 0:
            break
        take = min(stock[i], demand)
        stock[i], demand = stock[i] - take, demand - take
    return stock


def write_run_time_index(self, x):
    counts = [0] * self.life
    counts[x[3]] = x[0]
    counts[-1 - x[3]] += 0.5
    return counts


def update_comprehension(self, x):
    stock = [x[i] * i for i in range(self.life)] + [v + 1 for v in x]
    stock[0], stock[x[3]] = stock[x[3]], stock[0]
    return stock


def update_in_branches(self, x):
    stock = [x[0], 1] if x[2] else [2, x[1]]
    if x[3]:
        stock[0] += 3
    while stock[1] < 4:
        stock[1] += 2
    return stock


def update_unread_items(self, x):
    stock = list(x)
    for i, item in enumerate(stock):
        stock[(i + 1) % 4] += item
    for item, offset in zip(reversed(stock), x):
        stock[x[3]] += item + offset
    return stock


def update_after_helper_reads(self, x):
    stock = list(x)
    stock[0] = compute_checksum(stock)
    stock[1] += 1
    return stock


def update_before_closure_reads(self, x):
    def get_first():
        return stock[0]

    stock = list(x)
    stock[0] += 1
    return [get_first()]


def change_length(self, x):
    stock = []
    for i in range(self.life):
        stock.append(x[i] + len(stock))
    stock.insert(1, x[3])
    arrival = 1 + stock.pop(0)
    stock += [arrival]
    stock.extend(x[:2])
    stock.reverse()
    return stock


def extend_tuple(self, x):
    row = ()
    for i in reversed(range(self.life)):
        row = (*row, x[i] + sum(row))
    return row


def update_through_name(self, x):
    alias = stock = list(x)
    stock[0] += 1
    return alias


def alias_in_branch(self, x):
    stock = list(x)
    other = stock if x[2] else [0, 0, 0, 0]
    other[0] += 1
    return stock


def alias_in_earlier_iteration(self, x):
    stock, previous = list(x), [0, 0, 0, 0]
    for _ in range(x[3]):
        stock[0] += 1 + previous[0]
        previous = stock
    return stock


def update_in_helper(self, x):
    stock = list(x)
    increment_first(stock)
    return stock


def update_helper_result(self, x):
    stock = list(x)
    alias = get_same(stock)
    alias[0] += 1
    return stock


def update_one_of_two_results(self, x):
    first, second = make_twice(x)
    first[0] += 1
    return second


def update_in_closure(self, x):
    def clear_last():
        stock[-1] = 9

    stock = list(x)
    clear_last()
    return stock


def update_item_of_tuple(self, x):
    stock = list(x)
    pair = (stock, 1)
    stock[0] += 1
    return pair[0]


def update_repeated_row(self, x):
    total = 0
    for row in [list(x)] * 2:
        row[0] += 1
        total += row[0]
    return [total]


def update_while_unpacking(self, x):
    stock = list(x)
    stock[0], alias = 9, stock
    return alias


def update_under_generator(self, x):
    stock = list(x)
    for item in (v + 1 for v in stock):
        stock[3] += item
    return stock


def update_under_stored_iterator(self, x):
    stock = list(x)
    entries = enumerate(stock)
    stock[1] += 1
    return [i * item for i, item in entries]


def rebind_while_iterating(self, x):
    stock, total = list(x), 0
    for item in stock:
        stock[1] += 1
        total += item
        stock = [0, 0]
    return [total]


def pop_after_operand(self, x):
    stock = list(x)
    return (stock, stock.pop())[0]


def pop_in_comprehension(self, x):
    stock = list(x)
    return [stock.pop() + len(stock) for _ in range(2)]


def append_conditionally(self, x):
    stock = []
    for item in x:
        if item:
            stock.append(item)
    return stock


def double_tuple(self, x):
    row = x[:1]
    for _ in range(12):
        row = row + row
    return [len(row)]


def update_cached_result(self, x):
    stock = make_cached(x[0])
    stock[0] += 1
    return stock


def update_global(self, x):
    stock = SHARED
    stock[0] += 1
    return stock


def update_yielded_list(self, x):
    return [*generate_stock(x)][-1]


UNALLOCATED = [
    issue_oldest,
    read_returned_list,
    issue_until_met,
    write_run_time_index,
    update_comprehension,
    update_in_branches,
    update_unread_items,
    update_after_helper_reads,
    update_before_closure_reads,
    change_length,
    extend_tuple,
]
ALLOCATED = [
    update_through_name,
    alias_in_branch,
    alias_in_earlier_iteration,
    update_in_helper,
    update_helper_result,
    update_one_of_two_results,
    update_in_closure,
    update_item_of_tuple,
    update_repeated_row,
    update_while_unpacking,
    update_under_generator,
    update_under_stored_iterator,
    rebind_while_iterating,
    pop_after_operand,
    pop_in_comprehension,
    append_conditionally,
    double_tuple,
]


@dataclass
class Checksum(ctg.Problem):
    function: object
    life: int = 3
    horizon, states = 1, STATES

    def dynamics(self, x):
        return x

    def terminal_reward(self, x):
        return compute_checksum(self.function(self, x))


def translate_problem(problem):
    absent = StateEncoding(type(None))
    encodings = LabelEncodings(StateEncoding.from_values(STATES, "states"), absent, absent)
    return Program(make_signature(problem, None, None, None), encodings, False, CPU)


@pytest.fixture
def python_intrinsics(monkeypatch):
    """Replace the intrinsics, which only Numba can call. No case overflows."""
    for name, function in (
        ("add", operator.add),
        ("subtract", operator.sub),
        ("multiply", operator.mul),
    ):
        monkeypatch.setattr(
            native, f"{name}_with_overflow", lambda a, b, apply=function: (apply(a, b), False)
        )
    monkeypatch.setattr(native, "is_unlikely", bool)


@pytest.mark.usefixtures("python_intrinsics")
@pytest.mark.parametrize("function", UNALLOCATED + ALLOCATED)
def test_generated_source_matches_the_interpreter(function):
    program = translate_problem(problem := Checksum(function))
    (generated,) = [f for n, f in vars(program.module).items() if n.startswith("_terminal_reward")]
    fields = program.captured_values.read_fields(problem, 0.0)
    assert [generated(fields, x) for x in STATES] == [problem.terminal_reward(x) for x in STATES]
    assert ("make_list" in program._source) == (function in ALLOCATED)


def test_compiled_model_matches_the_interpreter():
    def combine_cases(self, x):
        cases = issue_until_met(self, x), write_run_time_index(self, x), change_length(self, x)
        return [compute_checksum(cases[0]), compute_checksum(cases[1]), compute_checksum(cases[2])]

    problem = Checksum(combine_cases)
    compiled, interpreted = (ctg.build(problem, compiled=mode) for mode in (True, False))
    assert compiled.terminal_reward.tolist() == interpreted.terminal_reward.tolist()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (update_cached_result, "a cached function whose result may be changed"),
        (update_global, "changes the problem, or a global"),
        (update_yielded_list, "yields an array or a changed list"),
    ],
)
def test_update_of_a_list_that_outlives_its_function_is_rejected(function, cause):
    with pytest.raises(UncompilableError, match=cause):
        translate_problem(Checksum(function))


def test_only_a_short_length_is_a_guard():
    def make_problem(life):
        return Checksum(write_run_time_index, life)

    short, long = (translate_problem(make_problem(life)).captured_values for life in (3, 40))
    assert short.check_guards(make_problem(3))
    assert not short.check_guards(make_problem(4))
    assert long.check_guards(make_problem(41))


def test_nested_comprehensions_are_not_fully_unrolled():
    def sum_products(self, x):
        sizes = range(self.life)
        return [sum([sum([x[0] * i * j * k for k in sizes]) for j in sizes]) for i in sizes]

    source = translate_problem(Checksum(sum_products, 16))._source
    assert source.count("multiply") < 16**2
