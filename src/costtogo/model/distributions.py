"""Distributions for `noise` and `start`. Each is a read-only mapping {outcome: probability}.

An infinite support is truncated where the tail mass is below 1e-20, and further out if the omitted
outcomes could change a result. With `high=h`, outcomes above h are clipped to h instead.
"""

import contextlib
import functools
import itertools
import math
import numbers
from array import array
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.model import mass_functions
from costtogo.model.labels import to_builtin
from costtogo.model.validation import find_probability_error, to_sentence
from costtogo.runtime.introspection import get_signature

DEFAULT_TAIL_MASS = 1e-20


@dataclass
class TailTruncation:
    """The probability mass that an infinite tail may omit, and whether a read has omitted any."""

    tail: float
    is_used: bool = False


_active_truncation: ContextVar[TailTruncation | None] = ContextVar("truncation", default=None)


@contextlib.contextmanager
def truncate_tails(tail: float) -> Iterator[TailTruncation]:
    """Truncate every distribution that is read within the block at the tail mass `tail`."""
    token = _active_truncation.set(truncation := TailTruncation(tail))
    try:
        yield truncation
    finally:
        _active_truncation.reset(token)


class Distribution(Mapping[Any, float]):
    """A distribution with finitely many outcomes, each of positive probability.

    `recut(tail)` returns it truncated at another tail mass. It is given only if an infinite
    support was truncated automatically.
    """

    def __init__(
        self,
        outcomes: Iterable[Any],
        probabilities: Iterable[float],
        recut: Callable[[float], "Distribution"] | None = None,
    ) -> None:
        table = {w: p for w, p in zip(outcomes, probabilities) if p}
        self._tables_by_tail: dict[float, Mapping[Any, float]] = {DEFAULT_TAIL_MASS: table}
        self._retruncate, self.is_truncated = recut, recut is not None
        self._parts: list[Distribution] = []  # of a product
        self._probes: tuple[Any, dict[Any, float]] = None, {}  # the last result of `sample_tail`

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached tails, so that use does not change a problem's fingerprint."""
        tables = {DEFAULT_TAIL_MASS: self._tables_by_tail[DEFAULT_TAIL_MASS]}
        return vars(self) | {"_tables_by_tail": tables, "_probes": (None, {})}

    @property
    def _masses(self) -> Mapping[Any, float]:
        if self._retruncate is None or (truncation := _active_truncation.get()) is None:
            return self._tables_by_tail[DEFAULT_TAIL_MASS]
        truncation.is_used = True
        return self.tabulate_outcomes(truncation.tail)

    def tabulate_outcomes(self, tail: float) -> Mapping[Any, float]:
        """Return the outcomes that truncation at the tail mass `tail` retains."""
        if self._retruncate is None:
            return self._tables_by_tail[DEFAULT_TAIL_MASS]
        if tail not in self._tables_by_tail:
            self._tables_by_tail[tail] = self._retruncate(tail)._tables_by_tail[DEFAULT_TAIL_MASS]
        return self._tables_by_tail[tail]

    def sample_tail(self, tail: float, probe_tail: float, ratio: float) -> dict[Any, float]:
        """Select outcomes that are omitted at `tail` and retained at `probe_tail`.

        There are about `ratio` per retained outcome, evenly spaced and including both ends of each
        tail. The weight of each is its probability plus that of the outcomes between it and its
        neighbours, so a weighted sum bounds the exact one.
        """
        if (probes := self._probes)[0] != (key := (tail, probe_tail, ratio)) and self.is_truncated:
            sample = self._sample_product_tail if self._parts else self._sample_single_tail
            self._probes = probes = key, sample(*key)
        return probes[1]

    def count_outcomes(self, tail: float) -> int:
        """Count the outcomes retained at `tail`, including those of a product that underflow."""
        if self._parts:
            return math.prod(part.count_outcomes(tail) for part in self._parts)
        return len(self.tabulate_outcomes(tail))

    def _sample_single_tail(self, tail: float, probe_tail: float, ratio: float) -> dict[Any, float]:
        retained = self.tabulate_outcomes(tail)
        table = self.tabulate_outcomes(probe_tail)
        probes = {}
        for is_retained, run in itertools.groupby(table, retained.__contains__):
            if not is_retained:
                outcomes = list(run)
                size, count = len(outcomes), max(2, int(min(ratio * len(retained), len(outcomes))))
                indices = [-1, *sorted({n * (size - 1) // (count - 1) for n in range(count)}), size]
                weights = [table[w] for w in outcomes]
                for previous_index, index, next_index in zip(indices, indices[1:], indices[2:]):
                    probes[outcomes[index]] = sum(weights[previous_index + 1 : next_index])
        return probes

    def _sample_product_tail(
        self, tail: float, probe_tail: float, ratio: float
    ) -> dict[Any, float]:
        """Return the tuples of retained outcomes and probes that contain at least one probe."""
        ratio = (1 + ratio) ** (1 / sum(part.is_truncated for part in self._parts)) - 1
        retained = [dict(part.tabulate_outcomes(tail).items()) for part in self._parts]
        omitted = [part.sample_tail(tail, probe_tail, ratio) for part in self._parts]
        probes: dict[Any, float] = {}
        for first, table in enumerate(omitted):
            later_tables = [a | b for a, b in zip(retained[first + 1 :], omitted[first + 1 :])]
            probes.update(_ProductTable([*retained[:first], table, *later_tables]).items())
        return probes

    def __getitem__(self, outcome: Any) -> float:
        return self._masses[outcome]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._masses)

    def __len__(self) -> int:
        return len(self._masses)

    def items(self) -> Any:
        return self._masses.items()

    def values(self) -> Any:
        return self._masses.values()

    def __repr__(self) -> str:
        entries = [f"{w!r}: {p:.4g}" for w, p in itertools.islice(self.items(), 8)]
        suffix = f", ... {len(self):,} in all" if len(self) > 8 else ""
        return f"Distribution({{{', '.join(entries)}{suffix}}})"

    def mean(self) -> Any:
        """Return the expected outcome."""
        return to_builtin(np.array(list(self.values())) @ np.array(list(self)))


class _ProductTable(Mapping[tuple, float]):
    """The joint distribution of independent draws. Its outcome tuples are generated lazily."""

    def __init__(self, factor_tables: list[dict[Any, float]]) -> None:
        self._factor_tables = factor_tables
        factors = (np.fromiter(table.values(), float) for table in factor_tables)
        probability_array = functools.reduce(np.multiply.outer, factors, np.ones(1)).ravel()
        self._is_nonzero = (probability_array != 0).tobytes()  # a product may underflow
        self.probabilities = array("d", probability_array[probability_array != 0].tobytes())

    def __getitem__(self, outcome: Any) -> float:
        if isinstance(outcome, tuple) and len(outcome) == len(self._factor_tables):
            if probability := math.prod(
                table.get(w, 0.0) for table, w in zip(self._factor_tables, outcome)
            ):
                return float(probability)
        raise KeyError(outcome)

    def __iter__(self) -> Iterator[tuple]:
        return itertools.compress(itertools.product(*self._factor_tables), self._is_nonzero)

    def __len__(self) -> int:
        return len(self.probabilities)

    def items(self) -> ItemsView:
        return _ProductItems(self)

    def values(self) -> Any:
        return self.probabilities.tolist()


class _ProductItems(ItemsView):
    _mapping: _ProductTable

    def __iter__(self) -> Iterator[tuple[tuple, float]]:
        return zip(self._mapping, self._mapping.probabilities)


def poisson(mean: float, high: int | None = None) -> Distribution:
    """Return the Poisson distribution with `mean`, clipped to `high` if that is given."""
    return _make_distribution(mass_functions.poisson, (mean, _parse_high(high)), DEFAULT_TAIL_MASS)


def geometric(p: float, high: int | None = None, low: int = 1) -> Distribution:
    """Return the distribution of the trial count until a success of probability `p`: 1, 2, ...

    With `low=0` it counts the failures. Outcomes are clipped to `high` if that is given.
    """
    return _make_distribution(
        mass_functions.geometric, (p, low, _parse_high(high)), DEFAULT_TAIL_MASS
    )


def binomial(n: int, p: float) -> Distribution:
    """Return the distribution of the success count in `n` trials of probability `p`."""
    return _make_distribution(mass_functions.binomial, (n, p))


def uniform(low: Any, high: int | None = None) -> Distribution:
    """Return the uniform distribution on the integers in [low, high], or on the items of `low`."""
    if high is not None:
        return _make_distribution(mass_functions.uniform, (low, high))
    items = list(low) if isinstance(low, Iterable) else []
    if not items:
        raise ModelError(f"uniform takes (low, high) or some outcomes, got {low!r}.")
    return categorical(items, [1 / len(items)] * len(items))


def normal(mean: float = 0.0, sd: float = 1.0, points: int = 7) -> Distribution:
    """Discretize N(mean, sd**2) by Gauss-Hermite quadrature with `points` nodes.

    Moments of order below `2 * points` are exact.
    """
    if not (isinstance(points, numbers.Integral) and 1 <= int(points) <= 100 and sd >= 0):
        raise ModelError(
            "normal needs sd >= 0 and integer points in [1, 100], "
            f"got sd={sd!r}, points={points!r}."
        )
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    return categorical(mean + sd * nodes, weights / weights.sum())


def categorical(outcomes: Any, probabilities: Iterable[float] | None = None) -> Distribution:
    """Return the distribution of `outcomes` with `probabilities`.

    A single argument is a mapping, or the probabilities of 0, 1, 2, ...
    """
    if isinstance(outcomes, Mapping):
        outcomes, probabilities = outcomes.keys(), outcomes.values()
    elif not isinstance(outcomes, Iterable):
        raise ModelError(f"categorical takes a list of probabilities, got {outcomes!r}.")
    elif probabilities is None:
        probabilities = list(outcomes)
        outcomes = range(len(probabilities))
    try:
        labels = [to_builtin(w) for w in outcomes]
        probability_array = np.array(list(probabilities), float)
        merged = dict.fromkeys(labels, 0.0)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"Outcomes must be hashable, and probabilities numbers: {error}."
        ) from None
    if probability_array.shape != (len(labels),):
        raise ModelError(
            f"There are {len(labels)} outcomes but {probability_array.size} probabilities."
        )
    if error_message := find_probability_error(probability_array):
        raise ModelError(to_sentence(f"In a distribution, {error_message}"))
    for label, probability in zip(labels, (probability_array / probability_array.sum()).tolist()):
        merged[label] += probability
    return Distribution(merged, merged.values())


def product(*parts: Any) -> Distribution:
    """Return the joint distribution of a tuple of independent draws, one from each of `parts`."""
    distributions = [as_distribution(part, "a part of the product") for part in parts]
    return _make_product(distributions, DEFAULT_TAIL_MASS)


def from_scipy(law: Any, high: int | None = None, low: int | None = None) -> Distribution:
    """Convert a frozen discrete SciPy distribution `law`, such as `stats.nbinom(3, 0.4)`.

    Outcomes are clipped to `low` and `high` if those are given.
    """
    if not hasattr(law, "pmf") or _is_continuous(law):
        raise ModelError(
            f"The distribution is not discrete: got {type(law).__name__}. Specify its "
            "probabilities on a grid of outcomes."
        )
    if hasattr(table := getattr(law, "dist", law), "xk"):
        outcomes = table.xk + (law.support()[0] - table.xk.min())
        return categorical(outcomes if low is high is None else outcomes.clip(low, high), table.pk)
    return _tabulate_scipy(law, low, high, DEFAULT_TAIL_MASS)


def is_distribution(value: Any) -> bool:
    """Return True if `value` is a mapping or a SciPy distribution."""
    return isinstance(value, Mapping) or hasattr(value, "cdf")


def as_distribution(value: Any, role: str) -> Distribution:
    """Convert `value` to a Distribution. `role` names it in error messages."""
    if isinstance(value, Distribution):
        return value
    if not is_distribution(value):
        is_several = isinstance(value, tuple | list) and any(map(is_distribution, value))
        hint = ". Join independent ones with costtogo.dist.product(a, b)"
        raise ModelError(
            f"{role.capitalize()} must be a dict {{outcome: probability}} or a distribution from "
            f"costtogo.dist or SciPy, got {'several' + hint if is_several else repr(value)}."
        )
    try:
        return categorical(value) if isinstance(value, Mapping) else from_scipy(value)
    except ModelError as error:
        raise ModelError(str(error).replace("a distribution,", f"{role},")) from None


def _parse_high(high: int | None) -> int:
    if high is not None and not (isinstance(high, numbers.Integral) and high >= 0):
        raise ModelError(f"high must be an integer >= 0, got {high!r}.")
    return -1 if high is None else int(high)


def _make_distribution(
    mass_function: Callable[..., Any], parameters: tuple, tail: float | None = None
) -> Distribution:
    values = tuple(v.item() if getattr(v, "ndim", None) == 0 else v for v in parameters)
    for value in values:
        if not isinstance(value, int | float | numbers.Real):
            raise ModelError(f"{mass_function.__name__} takes scalar parameters, got {value!r}.")
    return _tabulate_cached(mass_function, values, tail)


@functools.lru_cache(maxsize=512)
def _tabulate_cached(
    mass_function: Callable[..., Any], parameters: tuple, tail: float | None
) -> Distribution:
    try:
        min_outcome, probability_array = mass_function(
            *parameters, *([] if tail is None else [tail])
        )
    except ValueError as error:
        arguments = ", ".join(
            f"{name}={value!r:.60}"
            for name, value in zip(get_signature(mass_function).parameters, parameters)
            # In a truncated distribution, high=-1 encodes None.
            if not (tail is not None and name == "high" and value < 0)
        )
        raise ModelError(f"In {mass_function.__name__}({arguments}), {error}.") from None
    is_truncated = tail is not None and parameters[-1] < 0
    retruncate = (
        functools.partial(_tabulate_cached, mass_function, parameters) if is_truncated else None
    )
    return Distribution(itertools.count(min_outcome), probability_array.tolist(), retruncate)


def _make_product(parts: list[Distribution], tail: float) -> Distribution:
    factor_tables = [dict(part.tabulate_outcomes(tail).items()) for part in parts]
    if (count := math.prod(map(len, factor_tables))) > mass_functions.MAX_OUTCOMES:
        raise ModelError(
            f"A product of {count:,} outcomes is past the limit of "
            f"{mass_functions.MAX_OUTCOMES:,}. Truncate its parts with high=."
        )
    is_truncated = any(part.is_truncated for part in parts)
    joint = Distribution((), (), functools.partial(_make_product, parts) if is_truncated else None)
    joint._tables_by_tail[DEFAULT_TAIL_MASS], joint._parts = _ProductTable(factor_tables), parts
    return joint


def _is_continuous(distribution: Any) -> bool:
    return hasattr(distribution, "pdf") and not np.any(distribution.pmf(distribution.median()))


def _tabulate_scipy(
    distribution: Any, low: int | None, high: int | None, tail: float
) -> Distribution:
    try:
        median = float(distribution.median())
        support_min, support_max = map(float, distribution.support())
    except TypeError:
        median = math.nan
    if math.isnan(median):
        raise ModelError("The SciPy distribution needs valid parameters, as in stats.poisson(5).")
    if low is not None and high is not None and high < low:
        raise ModelError(f"high ({high}) is below low ({low}).")
    bounds = (-math.inf if low is None else low), (math.inf if high is None else high)
    support_min, support_max, median = (
        min(max(end, bounds[0]), bounds[1]) for end in (support_min, support_max, median)
    )
    first = median - _find_support_extent(distribution, median, support_min, -1, tail)
    outcomes = np.arange(
        first, median + _find_support_extent(distribution, median, support_max, 1, tail) + 0.5
    )
    probability_array = np.asarray(distribution.pmf(outcomes), float)
    if outcomes[0] == low:
        probability_array[0] = distribution.cdf(low)
    if outcomes[-1] == high:
        probability_array[-1] += (
            distribution.sf(high) if hasattr(distribution, "sf") else distribution.ccdf(high)
        )
    labels = outcomes.astype(int) if float(first).is_integer() else outcomes
    is_truncated = outcomes.size <= support_max - support_min
    retruncate = (
        functools.partial(_tabulate_scipy, distribution, low, high) if is_truncated else None
    )
    return Distribution(
        labels.tolist(), (probability_array / probability_array.sum()).tolist(), retruncate
    )


def _find_support_extent(
    distribution: Any, median: float, end: float, direction: int, tail: float
) -> int:
    """Count the outcomes to retain from `median` in `direction`, at the tail mass `tail`."""
    if abs(end - median) <= mass_functions.MAX_OUTCOMES:
        return round(abs(end - median))
    for doubling in range(6, 22):
        probability_array = distribution.pmf(median + direction * np.arange(2**doubling))
        tail_masses = np.cumsum(probability_array[::-1])[::-1]
        if tail_masses[tail_masses.size // 2] < tail:
            return int(np.argmax(tail_masses < tail))
    raise ModelError(
        "The distribution's tail is too heavy to truncate automatically. Specify a bound, with "
        f"costtogo.dist.from_scipy(law, {'high' if direction > 0 else 'low'}=...)."
    )
