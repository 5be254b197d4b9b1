"""Size limits for exploration, and the diagnosis of an unbounded state space."""

import dataclasses
import itertools
import marshal
import numbers
import sys
import time
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from costtogo.errors import SizeLimitError
from costtogo.model.labels import PostDecisionState, StagedState
from costtogo.model.sparse_mdp import MAX_ENTRIES
from costtogo.runtime import resources

MAX_OUTCOMES_PER_STATE = 20_000_000
MAX_STATES, MAX_TRANSITIONS = 10_000_000, 250_000_000  # of a stored model, by default
# A model is large from this many predicted transitions. From this many states, the prediction
# assumes that they grow once more as they have so far.
_LARGE_TRANSITIONS, _MIN_GROWING_STATES = 40_000_000, 100_000
_MAX_LABEL_BYTES = 100_000
_MAX_TOTAL_LABEL_BYTES = 2 * 2**30
# Python objects are about this many times larger and slower to create than encoded states.
_INTERPRETED_DIVISOR = 10
_MIN_CHECKED_SIZE = 20_000  # states plus transitions; below this, memory is not checked
_RESERVED_BYTES = 32 << 20  # for the next batch of states
_SCALAR_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


class LargeModelError(SizeLimitError):
    """A build has stopped below its limits, since the model may be better solved matrix-free."""


class UnboundedModelError(SizeLimitError):
    """A model has exceeded a limit, and its states show that no limit would be enough."""


class Limits(NamedTuple):
    """The user's size limits. One that is None takes its default divided by `limit_divisor`."""

    max_states: int | None = None
    max_transitions: int | None = None
    limit_divisor: int = 1
    # A build raises LargeModelError at this multiple of a large model's size; never if it is 0.
    early_stop_factor: int = 0

    def is_large(self, expanded_count: int, state_count: int, transition_count: int) -> bool:
        """Return True if the counts so far predict a model at which to stop early."""
        if not (self.early_stop_factor and expanded_count):
            return False
        growth = state_count / expanded_count
        later_growth = min(growth, 10.0) if state_count >= _MIN_GROWING_STATES else 1.0
        return (
            transition_count * growth * later_growth > self.early_stop_factor * _LARGE_TRANSITIONS
        )

    def find_exceeded_limit(
        self, state_count: int, transition_count: int, is_compiled: bool
    ) -> str | None:
        """Describe the limit that `state_count` or `transition_count` exceeds, or return None."""
        divisor = self.limit_divisor * (1 if is_compiled else _INTERPRETED_DIVISOR)
        for count, name, limit in (
            (state_count, "states", self.max_states or MAX_STATES // divisor),
            (transition_count, "transitions", self.max_transitions or MAX_TRANSITIONS // divisor),
        ):
            if count > min(limit, MAX_ENTRIES):
                return f"the limit of {min(limit, MAX_ENTRIES):,} {name} (max_{name})"
        if state_count + transition_count > _MIN_CHECKED_SIZE:
            model_bytes = 12 * transition_count + 24 * state_count
            total, available = resources.poll_memory_status(time.monotonic() // 1)
            # Near the limit, use a more recent reading.
            if 4 * (_RESERVED_BYTES + model_bytes) > available:
                total, available = resources.poll_memory_status(
                    (time.monotonic() // 0.05, model_bytes >> 24)
                )
            # Finalizing a model copies its arrays, one at a time.
            if (
                available
                < _RESERVED_BYTES + min(total / 10, 12 * transition_count) + 24 * state_count
            ):
                return (
                    f"the {total >> 20:,} MiB of memory that this process may use, at "
                    f"{state_count:,} states and {transition_count:,} transitions"
                )
        return None


def make_size_error(name: str, limit: str, states: Sequence[Any]) -> SizeLimitError:
    """Return the error for problem `name` exceeding `limit`, with a diagnosis from `states`."""
    diagnosis, is_unbounded = diagnose_growth(states)
    error_class = UnboundedModelError if is_unbounded else SizeLimitError
    return error_class(f"{name} has grown past {limit}. {diagnosis}")


class LabelBudget:
    """Rejects labels that grow without bound, such as a history or a doubling number."""

    def __init__(self) -> None:
        self._large_label_bytes = 0

    def add_label(self, label: Any, role: str) -> None:
        """Count a new label. `role` is "the state" or "the action"."""
        try:  # most labels are a few numbers, which `marshal` measures several times faster
            if len(marshal.dumps(label[:] if isinstance(label, tuple) else label, 2)) < 200:
                return
        except ValueError:
            pass
        try:
            size = _measure_label(label)
        except RecursionError:
            raise SizeLimitError(
                "Labels are nested too deeply for the recursion limit of "
                f"{sys.getrecursionlimit():,}: {role} keeps growing. Cap it."
            ) from None
        if size <= 1000:
            return
        previous, self._large_label_bytes = self._large_label_bytes, self._large_label_bytes + size
        if size > _MAX_LABEL_BYTES or self._large_label_bytes > _MAX_TOTAL_LABEL_BYTES:
            parts = list(iterate_components(label, role))
            largest = max(parts, key=lambda named: _measure_label(named[1]))[0]
            raise SizeLimitError(
                f"The labels are past the limit of {_MAX_LABEL_BYTES:,} bytes each, or 2 GiB "
                f"in all: {largest if len(parts) <= 100 else role} keeps growing. Cap it."
            )
        if previous >> 23 != self._large_label_bytes >> 23:  # once for each 8 MiB
            resources.check_memory(_RESERVED_BYTES, "Storing more labels")


def _measure_label(value: Any) -> int:
    """Return its size in bytes, with the immutable values that it contains."""
    if type(value) in _SCALAR_TYPES:
        return value.__sizeof__()
    parts: Any = value
    if not isinstance(value, tuple | frozenset):
        if type(value).__eq__ is object.__eq__ or isinstance(value, type | Enum):
            return 0  # shared by reference
        state: Any = object.__getstate__(value) if hasattr(value, "__slots__") else None
        slots = state[1] if isinstance(state, tuple) else {}
        attributes = *getattr(value, "__dict__", {}).values(), *slots.values()
        parts = [part for part in attributes if type(part).__hash__ is not None]
    return sys.getsizeof(value) + sum(map(_measure_label, parts))


def iterate_components(state: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each scalar in `state`. Paths start with `name`."""
    if isinstance(state, StagedState):
        state = state.x
    if isinstance(state, PostDecisionState):
        state = state.y
    prefix = "x" if name == "the state" else name
    if dataclasses.is_dataclass(state):
        for field in dataclasses.fields(state):
            yield from iterate_components(getattr(state, field.name), f"{prefix}.{field.name}")
    elif isinstance(state, tuple) and state:
        fields = getattr(state, "_fields", None)
        for position, part in enumerate(state):
            yield from iterate_components(
                part, f"{prefix}.{fields[position]}" if fields else f"{prefix}[{position}]"
            )
    else:
        yield name, state


def diagnose_growth(states: Sequence[Any]) -> tuple[str, bool]:
    """Describe the growing components, by comparing the first and the last of `states`.

    The flag is True if the states keep getting longer, or keep taking new values off any grid.
    """

    def sample_components(begin: int, end: int) -> dict[str, list[Any]]:
        values: dict[str, list[Any]] = {}
        # An odd stride samples both branches of a binary split.
        for index in range(begin, end, (end - begin) // 3000 | 1):
            for name, value in iterate_components(states[index], "the state"):
                values.setdefault(name, []).append(value)
        return values

    count = len(states)
    first, last = ([*iterate_components(states[index], "the state")] for index in (0, count - 1))
    if len(last) > 2 * len(first):
        return (
            f"The state keeps getting longer, from {len(first)} components to {len(last)}. (The + "
            "operator concatenates tuples: add them elementwise.)"
        ), True
    early = sample_components(0, count // 8 + 1)
    late = sample_components(count - count // 8 - 1, count)
    diagnoses = [
        diagnosis
        for name, late_values in late.items()
        if (diagnosis := _diagnose_component(name, early.get(name, []), late_values))
    ]
    # A bounded counter also grows until exploration reaches its bound. It takes few values, though,
    # beside the component that causes the growth.
    min_count = max((f.value_count / (4 if f.is_integer else 1) for f in diagnoses), default=0)
    text = " ".join(f.text for f in diagnoses if f.value_count >= min_count or not f.is_integer)
    text = text or "No component is still growing, so the model may just be large."
    text = f"{text.replace('the state', 'The state')} If the size is intended, raise the limit."
    return text, any(not f.is_integer and f.value_count > 1000 for f in diagnoses)


class _Finding(NamedTuple):
    text: str
    value_count: int
    is_integer: bool


def _diagnose_component(
    name: str, early_values: list[Any], late_values: list[Any]
) -> _Finding | None:
    """Diagnose the component `name` by comparing its `early_values` and `late_values`."""
    distinct = {*early_values, *late_values}
    if early_values and all(isinstance(value, numbers.Real) for value in distinct):
        low, high = min(distinct), max(distinct)
        is_integer = all(
            isinstance(value, numbers.Integral) or value % 1 == 0 for value in late_values
        )
        if not is_integer and (pair := _find_rounding_drift(sorted(distinct))):
            text = (
                f"{name} keeps taking new values that differ only by floating-point error, such as "
                f"{pair[0]!r} and {pair[1]!r}: round it to a grid."
            )
            return _Finding(text, len(distinct), False)
        if 10 * (high - low) > (11 if is_integer else 15) * (max(early_values) - min(early_values)):
            verb, end = ("growing", high) if high > max(early_values) else ("falling", low)
            reached = f", and has reached {end:,}" if abs(end) < 1e30 else ""
            grid = "" if is_integer else ", or a grid to round it to"
            text = f"{name} keeps {verb}{reached}: is a cap missing{grid}?"
            return _Finding(text, len(distinct), is_integer)
        if is_integer:
            return None
    if 2 * len(set(late_values) - set(early_values)) > len(late_values):
        hint = ": round it to a grid" if isinstance(late_values[-1], float) else ""
        text = f"{name} keeps taking new values, such as {late_values[-1]!r:.40}{hint}."
        return _Finding(text, len(distinct), False)
    return None


def _find_rounding_drift(values: list[Any]) -> tuple[Any, Any] | None:
    """Return two of the sorted `values` that nearly coincide, if most neighbours do."""
    if not all(isinstance(value, float) for value in values[1:-1] if value % 1):
        return None
    tolerance = 1e-11 * abs(values[len(values) // 2] or values[-1])
    pairs = [(low, high) for low, high in itertools.pairwise(values) if high - low <= tolerance]
    return pairs[len(pairs) // 2] if 2 * len(pairs) >= len(values) else None
