"""Generate small programs from the list of constructs that compile.

The data sits where Python and machine arithmetic part: mixed ints and floats, NumPy's scalars,
ties, signed zeros, and integers near 2**31 and 2**53.
"""

import random
import re
import textwrap

HEADER = """
import bisect, itertools, math
from dataclasses import dataclass
from typing import NamedTuple
import numpy as np
import costtogo as ctg
from costtogo import dist

MIXED, TENTHS, COUNTS = [1, 0.1, 0.2, 3, 0.7], [0.1, 0.2, 0.3, 0.6, 0.3], [3, 0, -2, 7, 3]
WEIGHTS, NESTED = (1, 0.1, 0.25, -2, 0.3), [[1, 2], [], [0.5, 4, 0.1], [7], [2, 2]]
REALS, INTEGERS = np.array([0.1, -2.5, 0.0, 3.3, 1e-3]), np.array([4, -1, 0, 2**40, 3])
NARROW, MASK = np.array([1, 50_000, -7, 2**30, 0], np.int32), np.array([1, 0, 1, 1, 0], bool)
MATRIX, LONG = np.arange(25).reshape(5, 5) / 7, np.arange(150) / 3.7
COLUMNS = np.sqrt(LONG).reshape(30, 5).T
PRICES, WALLS = {0: 1, 1: 2.5, 3: 0.1, -2: 4}, {(0, 1), (2, 3), (-1, 0), (3, 3)}
GRID, OPTIONS = ["#.#..", "..#.#", "#####", ".....", "#...#"], {"rate": 0.3, "count": 4, "on": True}

class Point(NamedTuple):
    row: int
    column: float = 0.5

    @property
    def total(self):
        return self.row + self.column

    def scale(self, factor):
        return Point(self.row * factor, column=self.column * factor)

class Tariff:
    base = 2

    def __init__(self, rate):
        self.rate = rate

    def charge(self, quantity, discount=1):
        return self.rate * quantity - discount

    @classmethod
    def charge_base(cls, quantity):
        return cls.base * quantity

class Peak(Tariff):
    base = 0.7

def clamp(value, low=0, high=2.5):
    if value < low:
        return low
    return high if value > high else value

def find_positive(items):
    for index, item in enumerate(items):
        if item > 0:
            return index

def add_first(items, amount):
    items[0] += amount

def get_same(items):
    return items

def make_stock(first, second):
    stock = [first, second, 2]
    stock[1] += 1
    return stock

def make_twice(first):
    stock = [first, 1, 2]
    return stock, stock

def generate_steps(count, size):
    for step in range(count):
        yield step * size

@dataclass
class Base(ctg.Problem):
    states: list
    whole: float = 2
    fraction: float = 0.1
    count: int = 3
    mode: str = "fast"
    horizon = 1

    def __post_init__(self):
        self.low, self.high = Tariff(1).charge, Peak(0.3).charge
        self.tariffs = [Tariff(2), Peak(0.1)]

    def dynamics(self, x):
        return x
"""

# Each <name> is replaced by a random production of that name. `i` and `j` are ints and `y` a float
# or an int. The variables of the first line of a program are always assigned.
LEAVES = {
    "int": "i | j | i | n | 0 | 1 | 2 | 3 | -1 | 7 | self.count | COUNTS[<index>] | OPTIONS['count']"
    " | INTEGERS[<index>] | len(items)",
    "number": "y | y | a | b | <int> | <int> | 0.1 | 0.5 | -0.0 | 2.5 | 0.3 | 1.0 | self.whole"
    " | self.fraction | MIXED[<index>] | TENTHS[<index>] | WEIGHTS[<index>] | REALS[<index>]"
    " | MATRIX[<index>, <index>] | OPTIONS['rate']",
    "index": "i % 5 | j % 5 | (i + j) % 5 - 5 | 0 | 2 | -1",
    "test": "i > j | y < 1 | i == 2 | MASK[<index>] | REALS[<index>] > 0 | a <= b | j != 0",
    "sequence": "items | MIXED | TENTHS | COUNTS | WEIGHTS | (i, j, y) | NESTED[<index>]"
    " | range(j) | [a, b, 0.1] | REALS | (0.1, y, 0.2, i)",
    "vector": "REALS | INTEGERS | MASK | MATRIX[<index>] | MATRIX[:, <index>] | REALS[::-1]"
    " | np.array(TENTHS) | np.arange(5) | np.array([i, j, 0.5, 1, 2]) | np.full(5, j)",
    "short": "[i, j, 2] | [a, y, 0.1] | [0] * self.count | [i] * 3 | list((i, j, n, 4)[: self.count])"
    " | [k * j for k in range(self.count)] | [v + i for v in (1, j, 3, n)] | make_stock(i, y)"
    " | make_stock(j, n) | [k for k in range(self.count, 0, -1)] | list(WEIGHTS)",
    "position": "0 | 1 | -1 | 2 | i % 3 | j % 3 - 3 | j",
    "positions": "range(len(stock)) | range(self.count - 1, -1, -1) | reversed(range(self.count))"
    " | range(1, self.count) | range(j) | (2, 0)",
    "arithmetic": "+ | - | * | + | - | * | / | // | %",
    "relation": "< | <= | == | != | > | >=",
    "extreme": "min | max",
    "key": "abs | lambda v: -v | lambda v: v % 2 | lambda v: abs(v - i) | lambda v: (v > 0, v // 2)",
    "large": "2**53 + 1 | 2**31 | 94906267 | 3 * 10**9 | 2**62",
    "math": "exp | log1p | sqrt | sin | cos | tanh | atan | erf | expm1 | log2 | log10 | log | fabs"
    " | radians | degrees | asinh | tan",
    "ufunc": "exp | log1p | sqrt | sin | tanh | arctan | cbrt | log | log10 | expm1 | exp2 | floor"
    " | ceil | rint | sign | abs | square | cos | log2 | trunc | deg2rad",
    "reduction": "sum | mean | min | max | argmin | argmax | prod",
    "distribution": "dist.binomial(abs(i), 0.3) | dist.poisson(abs(y), high=4) | dist.uniform(j, 4)"
    " | dist.geometric(0.5, high=3 + abs(j)) | dist.categorical([i, j, 1], [0.1, 0.7, 0.2])"
    " | dist.categorical([0.3, 0.0, 0.7]) | dist.uniform([y, 1, i]) | PRICES",
}
BRANCHES = {
    "int": """(<int> + <int>) | (<int> - <int>) | (<int> * <int>) | (<int> // <int>) | (<int> % <int>)
| (<int> & <int>) | (<int> ^ <int>) | (~<int>) | (-<int>) | abs(<int>) | (<int> << abs(j))
| (<int> >> abs(i)) | (<int> ** abs(j)) | int(<number>) | round(<number>) | math.floor(<number>)
| math.ceil(<number>) | <extreme>(<int>, <int>) | (<int> if <test> else <int>) | len(<sequence>)
| (<test> + <test>) | (<test> * <int>) | (<large> * <int> % 1001) | (NARROW[<index>] * <int>)
| (NARROW[<index>] + NARROW[<index>]) | math.comb(abs(i) + 3, abs(j)) | math.gcd(<int>, <int>)
| math.factorial(abs(j)) | sum(<test> for v in <sequence>) | bisect.bisect(<sequence>, <number>)
| bisect.bisect_left(<sequence>, <number>) | list(<sequence>).count(<number>) | divmod(<int>, 3)[<index> % 2]
| COUNTS.index(COUNTS[<index>]) | (find_positive(<sequence>) or -1) | np.searchsorted(LONG, <number>)
| len(range(<int> % 9, j, -2)) | np.count_nonzero(<vector>) | len(GRID[<index>][abs(j):]) | (<vector> > <number>).sum()""",
    "number": """(<number> <arithmetic> <number>) | (<number> <arithmetic> <number>)
| (<number> <arithmetic> <int>) | (-<number>) | abs(<number>) | (<number> ** 2) | (abs(<number>) ** 0.5)
| (abs(<number>) ** y) | (<int> ** -1) | (<int> ** (1 - self.count)) | float(<number>) | round(<number>, 1) | round(<number>, abs(j))
| <extreme>(<number>, <number>) | <extreme>(0, <number>) | (<number> if <test> else <number>)
| (<number> or <number>) | (<test> and <number>) | sum(<sequence>) | sum(<sequence>, <number>)
| sum(v * <number> for v in <sequence>) | sum(max(0, v - y) for v in <sequence>)
| sum(v * w for v, w in zip(<sequence>, <sequence>)) | math.prod(<sequence>) | sum(map(abs, <sequence>))
| <extreme>(<sequence>, default=<number>) | <extreme>(<sequence>, key=<key>, default=0)
| <extreme>(<number>, <number>, <number>, key=<key>) | [*<sequence>, 1, 0.5][-2 + j % 2]
| sum(k * v for k, v in enumerate(<sequence>, 1)) | math.<math>(abs(<number>) + 0.1) | math.<math>(y)
| np.<ufunc>(abs(<number>) + 0.1) | np.<ufunc>(<number>) | math.copysign(1, <number>)
| math.atan2(<number>, <number>) | math.hypot(<number>, <number>) | math.dist((i, y), (0.3, j))
| math.gamma(abs(<int>) % 9 + 1) | math.lgamma(abs(i) + 1.0) | math.log(abs(<number>) + 1, 3) | math.pow(abs(<number>), y) | np.power(abs(<number>), y)
| np.maximum(<number>, <number>) | np.minimum(<number>, <number>) | np.clip(<number>, -1, <number>)
| np.round(<number>, 1) | np.hypot(<number>, y) | np.<reduction>(<vector>) | <vector>.<reduction>()
| np.dot(<vector>, <vector>) | (<vector> @ <vector>) | <vector>[<index>] | np.linalg.norm(<vector>)
| (LONG[abs(i) :: 3][:40] @ LONG[:40]) | np.dot(LONG[abs(j) :: 2][:70], LONG[::-1][:70])
| (COLUMNS[<index>] @ LONG[:30]) | np.dot(COLUMNS[<index>], LONG[1:31]) | np.interp(<number>, LONG[:5], <vector>)
| sum(k * v for k, v in enumerate(w + y for w in <sequence>)) | [MATRIX[k] for k in range(abs(j) + 1)][-1][<index>]
| sum(w * p for w, p in (<distribution> if <test> else <distribution>).items())
| LONG[abs(i) : 140 - j].sum() | (<large> + <number>) | ((<large> if <test> else 0.5) * <int> % 11)
| (<large> / <int>) | PRICES.get(<int>, <number>) | {0: <number>, 1: <number>}[j % 2] | clamp(<number>)
| clamp(<number>, high=<number>) | self.low(<number>) | self.high(<number>, discount=y)
| Peak.charge_base(<number>) | self.tariffs[1].charge_base(<number>) | sum(t.rate for t in self.tariffs)
| Point(<int>, <number>).scale(<number>).total | Point(<int>)._replace(column=<number>)[j % 2]
| sum(w * p for w, p in <distribution>.items()) | <distribution>.get(<int>, 0) | (c := <number>) * c
| sum(generate_steps(abs(j), <number>)) | sum(v * w for v, w in itertools.product(<sequence>, (1, y)))""",
    "test": """(<number> <relation> <number>) | (<int> <relation> <int>) | (<number> < <number> <= <number>)
| (not <number>) | (not <sequence>) | bool(<sequence>) | (<test> and <test>) | (<test> or <test>)
| (<test> & <test>) | (<number> in <sequence>) | (<int> not in {1, 3, j}) | ((<int>, j) in WALLS)
| (<int> in PRICES) | (list(<sequence>) <relation> list(<sequence>)) | ((i, <number>) <relation> (j, y))
| (tuple(<sequence>) == list(<sequence>)) | any(v > <number> for v in <sequence>)
| all(v <relation> y for v in <sequence>) | isinstance(<number>, int) | isinstance(<number>, float)
| (PRICES.get(<int>) is None) | (<test> is True) | math.isclose(<number>, <number>, abs_tol=0.1)
| (<large> + <int> <relation> 9007199254740992.0) | (GRID[<index>][<index>] == "#") | (self.mode == "fast")
| (sum(<sequence>) <relation> 0.6) | np.any(<vector> > <number>) | float(<number>).is_integer()""",
    "sequence": """[<number>, <number>] | (<number>, <number>, <int>) | [v * <number> for v in <sequence>]
| [v for v in <sequence> if <test>] | tuple(v + <int> for v in <sequence>) | list(<sequence>)[<int> % 3 :]
| tuple(<sequence>)[: <index>] | list(<sequence>)[::-1] | list(<sequence>)[<index> :: 2]
| (list(<sequence>) + list(<sequence>)) | (*<sequence>, <number>) | ([<number>] * abs(j))
| sorted(<sequence>) | sorted(<sequence>, key=<key>) | sorted(<sequence>, key=<key>, reverse=bool(<test>))
| list(reversed(<sequence>)) | [v + w for v in <sequence> for w in range(j) if v != w]
| <vector>.tolist() | list(PRICES.values()) | list({v: 1 for v in <sequence>}) | range(<int> % 4, 5, 2)""",
    "vector": """(<vector> <arithmetic> <number>) | (<vector> + <vector>) | (<vector> * <vector>) | (-<vector>)
| np.<ufunc>(<vector>) | (<vector> ** 2) | (abs(<vector>) ** 0.3) | np.maximum(<vector>, <number>)
| np.where(<vector> > y, <vector>, <number>) | np.cumsum(<vector>) | np.sort(<vector>)
| <vector>.astype(int) | np.clip(<vector>, 0, 2) | <vector>[[0, 2, j % 5, 1, 4]]""",
}
STATEMENTS = [
    "a = <number>",
    "b = <number>",
    "n = <int>",
    "a <arithmetic>= <number>",
    "a, b = b, <number>",
    "items = list(<sequence>)",
    "items.append(<number>)",
    "items.extend(list(<sequence>))",
    "items.insert(j, <number>)",
    "items += [<number>]",
    "items.sort(key=<key>)",
    "if items:\n    items[-1] = <number>",
    "if items:\n    b = items.pop()",
    "alias = items\nif alias:\n    add_first(alias, <number>)",
    "first, *items = (*<sequence>, <number>)\nb = first",
    "if <test>:\n<block>",
    "if <test>:\n<block>\nelse:\n<block>",
    "if <test>:\n    late = <number>\nif i > 0 or <test>:\n    a = late",
    "if <test>:\n    return <number>",
    "for item in tuple(<sequence>):\n    a += item\n<block>",
    "for item in range(j):\n    if item > i:\n        break\n    if <test>:\n        continue\n<block>"
    "\nelse:\n    b = <number>",
    "steps = 0\nwhile steps < 3 and <test>:\n    steps += 1\n    a = <number>",
    "best = None\nfor item in <sequence>:\n    if best is None or item > best:\n        best = item"
    "\nb = 0 if best is None else best",
    "table = {}\nfor item in <sequence>:\n    table[int(item) % 3] = table.get(int(item) % 3, 0) + item"
    "\nitems = list(table.values())",
    "rows = [[0] * 2] * 2\nrows[0][j % 2] = <number>\na = rows[1][0]",
    "work = <vector>.copy()\nwork[<index>] = <number>\nwork[1:3] *= 2\nb = work.sum()",
    "work = <vector> * 1.0\nwork[work < y] = <number>\na = work[<index>]",
    "pairs = zip(<sequence>, COUNTS)\nfor item, count in pairs:\n    b += item * count",
    "for p, q in itertools.product(range(j), COUNTS):\n    if <test>:\n        continue\n    n += p * q",
    "groups = []\nfor k in range(2):\n    groups.append([k])\ngroups[j % 2].append(<number>)\nitems = groups[0]",
    "def shift(v):\n    return v + a\na = <number>\nb = shift(<number>)",
    "match (i % 3, j):\n    case (0, 1) | (1, _):\n        a = <number>"
    "\n    case (_, other) if <test>:\n        a = other",
    *[
        "stock = <short>\nother = [0, 1, 2]\n<update>\n<update>\n<update>\n"
        "items = [*stock, *other, a, b, n]"
    ]
    * 3,
]
# Statements on the lists `stock` and `other`. Some of them create or use an alias.
UPDATES = [
    "stock[<position>] = <number>",
    "stock[<position>] <arithmetic>= <int>",
    "other[<position>] += stock[<position>]",
    "stock[0], stock[<position>] = stock[<position>], stock[0]",
    "stock.append(<number>)",
    "stock.insert(<position>, <int>)",
    "stock.reverse()",
    "stock += [<int>, n]",
    "stock.extend(other)",
    "a = 1 + stock.pop(<position>)",
    "stock = <short>",
    "stock = stock[1:] + [<int>]",
    "b = sum(stock[1:]) + <extreme>(stock) + len(tuple(stock))",
    "n = find_positive(stock) or 0",
    "for k in <positions>:\n    n = min(stock[k], i)\n    stock[k] -= n",
    "for k in <positions>:\n    if stock[k] > i:\n        break\n    stock[k] += k",
    "for k, item in enumerate(stock):\n    stock[<position>] += item * k",
    "for item, count in zip(reversed(stock), other):\n    stock[<position>] = item + count",
    "other = []\nfor k in <positions>:\n    other.append(stock[k] + k)",
    "row = ()\nfor item in stock:\n    row = (*row, item + len(row))\nother = list(row)",
    "for k in <positions>:\n<nested_update>",
    "for item, _ in zip(other, range(4)):\n    b += item\n<nested_update>",
    "for item in map(abs, tuple(stock)):\n    b += item\n<nested_update>",
    "if <test>:\n<nested_update>",
    "if <test>:\n<nested_update>\nelse:\n<nested_update>",
    "other = stock",
    "other = get_same(stock)",
    "other = stock if <test> else other",
    "stock, other = other, stock",
    "stock, other = make_twice(j)",
    "stock[0], other = <int>, stock",
    "add_first(stock, <number>)",
    "def set_last(v):\n    stock[-1] = v\nset_last(<int>)",
    "def get_first():\n    return stock[0]\n<update>\na = get_first()",
    "pair = (stock, 1)\n<update>\nb = pair[0][0]",
    "pair = (stock, 1)\npair[0][0] = <int>",
    "for row in (stock, other, stock):\n    row[0] += 1",
    "for k, item in enumerate(v * 2 for v in (1, j)):\n    stock[k] += item",
    "for item in (stock[k] for k in range(2)):\n    stock[1] += item + 1",
    "entries = enumerate(stock)\nstock[1] = <int>\nb = sum(k * v for k, v in entries)",
    "a = (stock, stock.pop())[0][-1]",
    "other = [stock.pop() for _ in range(2)]",
]


def _split_choices(productions):
    return {name: re.split(r"\s+\|\s+", text) for name, text in productions.items()}


_LEAVES, _BRANCHES = _split_choices(LEAVES), _split_choices(BRANCHES)


def _expand_template(rng, template, depth):
    def expand_symbol(match):
        if (name := match[1]) == "block":
            statement = _expand_template(rng, rng.choice(STATEMENTS[:15]), depth - 1)
            return textwrap.indent(statement, "    ")
        if name in ("update", "nested_update"):
            statement = _expand_template(rng, rng.choice(UPDATES), 0)
            return textwrap.indent(statement, "    " * (name == "nested_update"))
        is_leaf = name not in _BRANCHES or depth <= 0 or rng.random() < 0.2
        text = _expand_template(
            rng, rng.choice((_LEAVES if is_leaf else _BRANCHES)[name]), depth - 1
        )
        return (
            f"({text})"
            if is_leaf and name in ("test", "int", "number") and not text.isalnum()
            else text
        )

    return re.sub(r"<(\w+)>", expand_symbol, template)


def generate_program(seed):
    """Return statements that compute a number from i, j and y. The state picks one of three."""
    rng = random.Random(seed)
    statements = [rng.choice(STATEMENTS) for _ in range(rng.randint(1, 2))]
    checksum = "sum(k * v for k, v in enumerate(items))" if "items" in "".join(statements) else "0"
    result = f"return <number> if (i + j) % 2 else a + n if i % 2 else b + {checksum}"
    lines = [
        "a, b, n, items = 0, y, j, [1, i]",
        *(_expand_template(rng, statement, 1) for statement in statements),
        _expand_template(rng, result, 2),
    ]
    return "\n".join(lines)


def generate_module(seeds):
    """Return the source of a class `Programs`. The first component of a state picks a program."""
    lines = [HEADER, "class Programs(Base):", "    def terminal_reward(self, x):"]
    for seed in seeds:
        lines += [f"        if x[0] == {seed}:", "            _, i, j, y = x"]
        lines += [f"            {line}" for line in generate_program(seed).splitlines()]
    return "\n".join([*lines, "        return 0.0", ""])
