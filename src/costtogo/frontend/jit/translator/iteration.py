"""Loops over sequences, ranges, mappings and iterators."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.translator import scalars
from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.captures import specialize_integer
from costtogo.frontend.jit.translator.collector import Collector
from costtogo.frontend.jit.translator.conversion import get_stored_length, read_item
from costtogo.frontend.jit.translator.types import (
    HEAP_LISTS,
    INT,
    MAPPING,
    RANGE,
    SEQUENCES,
    SET,
    SINGLE_USE,
    Array,
    Dict,
    Iterator,
    List,
    NumberClass,
    Scalar,
    Tuple,
)
from costtogo.frontend.jit.translator.values import (
    Value,
    get_items,
    has_tag,
    make_constant,
    make_tuple,
    reject_operation,
)

MAX_UNROLLED = 16
_MAX_COPIES = 64  # of a statement in nested loops that are unrolled for scalar replacement
type Body = Callable[[Value], Any]


@dataclass(frozen=True)
class Indexed:
    """An iterable whose items can be read by position."""

    length: Value
    read: Callable[[Value], Value]
    is_uniform: bool = True  # if not, unrolling the loop keeps each item's own type
    # Generates a check that the container still has the length that it had at the start.
    check_length: Callable[[], Any] = lambda: None

    def defer_iteration(self) -> "Indexed":
        """Return the iterable in a form that can be stored in a variable."""
        return self


@dataclass(frozen=True)
class LoopOptions:
    """Options for the code that is generated for a loop."""

    unroll: bool = False  # a short loop whose length is known
    specialize_limit: int = 0  # take a length up to this as known, if it is a field of the problem
    until: str = ""  # a Boolean variable that ends the loop


@dataclass(frozen=True)
class Stream:
    """An iterable that can only generate a loop around a body, such as a generator expression."""

    push: Callable[[Body, LoopOptions], Any]
    is_stable: bool = False  # its items are the same if they are all computed at once
    holds_closure: bool = False

    def defer_iteration(self) -> "Stream":
        """Return the stream for use in a later statement."""
        if self.holds_closure:
            raise UncompilableError(SINGLE_USE)
        return Stream(self.push)


def make_iterator(source: Indexed | Stream) -> Value:
    """Wrap `source` as an iterator value."""
    return Value(Iterator(source))


def make_range(start: Value, stop: Value, step: Value) -> Value:
    """Return the value of `range(start, stop, step)`."""
    parts = make_tuple([start, stop, step])
    return Value(RANGE, parts.code, items=parts.items)


def get_indexed(builder: Builder, iterable: Value) -> Indexed:
    """Return a random-access view of `iterable`, collecting a stream if necessary."""
    type_ = (iterable := builder.unwrap_optional(iterable)).type
    if isinstance(type_, Iterator):
        if isinstance(type_.source, Indexed):
            return type_.source
        if not type_.source.is_stable:
            raise UncompilableError("a generator does not compile here. Put list() around it.")
        type_.source.push((collector := Collector(builder)).add, LoopOptions(unroll=True))
        return get_indexed(builder, collector.build_sequence())
    if type_ == RANGE:
        return _index_range(builder, *get_items(iterable))
    if has_tag(iterable, MAPPING) or has_tag(iterable, SET):
        return get_indexed(builder, get_items(iterable)[0])
    if not isinstance(type_, (*SEQUENCES, Array, Dict)):
        raise reject_operation("iteration", iterable)
    length = get_stored_length(builder, iterable)
    check_length = functools.partial(
        builder.require_condition, f"len({iterable.code}) == {length.code}"
    )
    if isinstance(type_, Dict):
        key = type_.item.items[0] if isinstance(type_.item, Tuple) else type_.item
        keys = builder.assign_result(f"list({iterable.code}.keys())", List(key))
        return Indexed(length, functools.partial(read_item, builder, keys), True, check_length)
    if isinstance(type_, Array):
        row = type_.item if type_.ndim == 1 else replace(type_, ndim=type_.ndim - 1)
        return Indexed(
            length, lambda index: builder.assign_result(f"{iterable.code}[{index.code}]", row)
        )
    read_position = functools.partial(read_item, builder, iterable)
    if type_.cls is str:
        return Indexed(length, lambda index: make_tuple([read_position(index)], str))
    if isinstance(type_, List) and type_.is_mutable:
        return Indexed(length, read_position, True, check_length)
    is_uniform = not isinstance(type_, Tuple) or len(set(map(_widen_zero, type_.items))) < 2
    return Indexed(length, read_position, is_uniform)


def _widen_zero(type_: Any) -> Any:
    if isinstance(type_, Tuple):
        return tuple(map(_widen_zero, type_.items))
    return INT if type_ == Scalar(NumberClass.ZERO) else type_


def _index_range(builder: Builder, start: Value, stop: Value, step: Value) -> Indexed:
    parts = start, stop, step
    if None not in (constants := [part.constant for part in parts]) and step.constant:
        length = make_constant(len(range(*constants)))
    elif step.constant == 1:
        span = stop
        if start.constant != 0:
            span = scalars.apply_binary(builder, operator.sub, stop, start)
        reference = span.reference and span.reference.derive_reference(
            "length", lambda n: max(0, int(n))
        )
        length = Value(
            INT, builder.assign_result(f"max(0, {span.code})", INT).code, reference=reference
        )
    else:
        length = builder.assign_result(
            f"_containers.count_range({start.code}, {stop.code}, {step.code})", INT
        )

    def read_position(index: Value) -> Value:
        if None not in (index.constant, start.constant, step.constant):
            return make_constant(start.constant + index.constant * step.constant)
        if (start.constant, step.constant) == (0, 1):
            return index
        return builder.assign_result(f"{start.code} + {index.code} * {step.code}", INT)

    return Indexed(length, read_position)


def visit_items(
    builder: Builder, iterable: Value, body: Body, options: LoopOptions | None = None
) -> None:
    """Generate `body` for each item."""
    options = options or LoopOptions()
    if isinstance(iterable.type, Iterator) and isinstance(iterable.type.source, Stream):
        iterable.type.source.push(body, options)
        return
    if iterable.type == RANGE and get_items(iterable)[2].constant != 1:
        iterable = specialize_range(builder, iterable, options.specialize_limit)
    indexed = get_indexed(builder, iterable)
    length = indexed.length
    if options.specialize_limit and length.reference:
        if builder.captured_values.read_value(length.reference) <= options.specialize_limit:
            length = specialize_integer(builder.captured_values, length)
    if not should_unroll(builder, indexed, length, options.unroll):
        run_loop(builder, indexed, body, until=options.until)
        return
    outer_copy_count = builder.copy_count
    builder.copy_count *= length.constant
    try:
        for index in map(make_constant, range(length.constant)):
            is_done = builder.variables[options.until] if options.until else make_constant(False)
            builder.emit_branch(
                is_done, lambda: None, functools.partial(_run_body, indexed, body, index)
            )
    finally:
        builder.copy_count = outer_copy_count
    indexed.check_length()


def get_unroll_limit(builder: Builder) -> int:
    """Return the greatest length of a loop that is unrolled here to avoid a Numba list."""
    if HEAP_LISTS in builder.hints:
        return 0
    return min(MAX_UNROLLED, _MAX_COPIES // builder.copy_count)


def specialize_range(builder: Builder, iterable: Value, limit: int) -> Value:
    """Make the bounds of a range constant, if they are fields and its length is at most `limit`."""
    if iterable.type != RANGE or not limit or HEAP_LISTS in builder.hints:
        return iterable
    captured_values, parts = builder.captured_values, get_items(iterable)
    bounds = [
        captured_values.read_value(part.reference) if part.reference else part.constant
        for part in parts
    ]
    if None in bounds or not bounds[2] or range(*map(int, bounds))[limit:]:
        return iterable
    return make_range(*(specialize_integer(captured_values, part) for part in parts))


def should_unroll(builder: Builder, indexed: Indexed, length: Value, is_preferred: bool) -> bool:
    """Return True if a loop over `length` items of `indexed` is to be unrolled."""
    if length.constant is None:
        return False
    if builder.captured_values.is_exact and not indexed.is_uniform:
        return True
    is_useful = is_preferred or builder.captured_values.is_exact
    return length.constant <= (MAX_UNROLLED if is_useful else 1)


def run_loop(
    builder: Builder,
    indexed: Indexed,
    body: Body,
    on_exit: Callable[[], Any] = lambda: None,
    until: str = "",
) -> None:
    """Generate a loop at run time, in which `body` may break or continue."""
    index = Value(INT, builder.make_name())

    def run_iteration() -> None:
        if until:
            builder.emit_branch(builder.variables[until], builder.leave_loop)
        _run_body(indexed, body, index)

    def finish_loop() -> None:
        indexed.check_length()
        on_exit()

    builder.emit_loop(
        f"for {index.code} in range({indexed.length.code}):", run_iteration, finish_loop
    )


def _run_body(indexed: Indexed, body: Body, index: Value) -> None:
    indexed.check_length()
    body(indexed.read(index))


def reduce_items(
    builder: Builder,
    iterable: Value,
    initial: Value,
    step: Callable[[Value, Value], Value],
    *,
    unroll: bool = False,
    stops_at_true: bool = False,
) -> Value:
    """Return `functools.reduce(step, iterable, initial)`."""
    name = f"%{builder.make_name()}"
    builder.variables[name] = initial

    def update_state(item: Value) -> None:
        result = step(builder.variables[name], item)
        builder.variables[name] = result

    visit_items(builder, iterable, update_state, LoopOptions(unroll, until=name * stops_at_true))
    return builder.check_defined(builder.variables.pop(name))


def zip_iterables(builder: Builder, iterables: list[Value], is_strict: bool = False) -> Indexed:
    """Translate `zip(*iterables, strict=is_strict)`."""
    parts = [get_indexed(builder, iterable) for iterable in iterables]
    length = parts[0].length
    for part in parts[1:]:
        if is_strict:
            builder.require_condition(f"{part.length.code} == {length.code}")
        is_shorter = scalars.compare_numbers(builder, operator.lt, part.length, length)
        length = scalars.select_number(builder, is_shorter, part.length, length)
    return Indexed(
        length,
        lambda index: make_tuple([part.read(index) for part in parts]),
        all(part.is_uniform for part in parts),
        lambda: [part.check_length() for part in parts],
    )


def reverse_indexed(builder: Builder, items: Indexed) -> Indexed:
    """Return `items` in reverse order."""
    last = scalars.apply_binary(builder, operator.sub, items.length, make_constant(1))
    return replace(
        items, read=lambda i: items.read(scalars.apply_binary(builder, operator.sub, last, i))
    )
