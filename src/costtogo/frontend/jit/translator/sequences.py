"""Create, index, slice and concatenate tuples, lists, strings and ranges.

A list is an immutable value until some statement changes it. Translation then restarts with a hint
for the list's site, which makes it a Numba list whose item type holds all that is ever stored.
`list_updates` avoids that for a short list of numbers that has no alias.
"""

from dataclasses import replace

from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.translator import iteration, scalars
from costtogo.frontend.jit.translator.builder import Builder
from costtogo.frontend.jit.translator.captures import specialize_integer
from costtogo.frontend.jit.translator.collector import Collector
from costtogo.frontend.jit.translator.conversion import (
    convert_value,
    copy_to_list,
    get_stored_length,
)
from costtogo.frontend.jit.translator.iteration import Indexed, LoopOptions, Stream
from costtogo.frontend.jit.translator.types import (
    INT,
    NEVER,
    NONE,
    SEQUENCES,
    Array,
    Dict,
    Iterator,
    List,
    NumberClass,
    Scalar,
    Struct,
    Tuple,
    View,
    get_base_class,
    get_item_type,
    join_types,
    make_mutable,
)
from costtogo.frontend.jit.translator.values import (
    Value,
    check_persistent,
    get_items,
    make_constant,
    make_tuple,
    reject_operation,
)

MAX_SHORT_LENGTH = 32  # of a repeated or updated sequence that is stored as a tuple


def is_sequence(value: Value) -> bool:
    """Return True if `value` has one of the SEQUENCES types."""
    return isinstance(value.type, SEQUENCES)


def create_sequence(builder: Builder, source: Value, cls: type) -> Value:
    """Return a new `cls` that has the stored items of the sequence `source`."""
    sites = frozenset([builder.site] if cls is list else [])
    item = builder.hints.get(builder.site) if cls is list else None
    if item is not None:
        if (widened := join_types(item, get_item_type(source.type))) != item:
            raise make_mutable(sites, widened)
        return copy_to_list(builder, source, List(item, list, sites, is_mutable=True))
    if isinstance(source.type, List) and source.type.is_mutable:
        return builder.assign_result(f"{source.code}.copy()", List(source.type.item, cls, sites))
    return Value(replace(source.type, cls=cls, sites=sites), source.code, items=source.items)


def collect_items(builder: Builder, iterable: Value, cls: type) -> Value:
    """Return `cls(iterable)`. Its length is known if no item is made in a branch or a loop."""
    if is_sequence(iterable := builder.unwrap_optional(iterable)) and iterable.type.cls is not str:
        return create_sequence(builder, iterable, cls)
    collector = Collector(builder)
    options = LoopOptions(unroll=True, specialize_limit=_get_specialize_limit(builder, cls))
    iteration.visit_items(builder, iterable, collector.add, options)
    return create_sequence(builder, collector.build_sequence(), cls)


def _get_specialize_limit(builder: Builder, cls: type) -> int:
    """Return the greatest length of a new `cls` for which a field becomes a constant."""
    if cls is tuple:
        return iteration.MAX_UNROLLED
    is_value_list = cls is list and builder.site not in builder.hints
    return iteration.get_unroll_limit(builder) if is_value_list else 0


def chain_iterables(builder: Builder, iterables: list[Value]) -> Value:
    """Return an iterator over the items of each of `iterables` in turn."""

    def push_items(body: iteration.Body, options: LoopOptions) -> None:
        for iterable in iterables:
            iteration.visit_items(builder, iterable, body, options)

    return iteration.make_iterator(Stream(push_items))


def unpack_items(builder: Builder, iterable: Value, count: int) -> tuple[Value, ...]:
    """Return the items of an iterable that must have `count` of them."""
    if isinstance(iterable.type, Iterator) and isinstance(iterable.type.source, Stream):
        iterable = collect_items(builder, iterable, tuple)
    indexed = iteration.get_indexed(builder, iterable)
    if indexed.length.constant is None:
        builder.require_condition(f"{indexed.length.code} == {count}")
    elif indexed.length.constant != count:
        raise builder.fall_back()
    return tuple(indexed.read(make_constant(index)) for index in range(count))


def resolve_index(builder: Builder, index: Value, length: Value) -> Value:
    """Return a position from 0 to `length` - 1."""
    index = scalars.check_integer(builder, index, "indexing")
    if index.constant is None or length.constant is None:
        return builder.assign_result(f"_containers.resolve_index({index.code}, {length.code})", INT)
    if not -length.constant <= index.constant < length.constant:
        raise builder.fall_back()
    return make_constant(index.constant % length.constant)


def index_sequence(builder: Builder, sequence: Value, index: Value) -> Value:
    """Emit `sequence[index]`, with a bounds check."""
    indexed = iteration.get_indexed(builder, sequence)
    return indexed.read(resolve_index(builder, index, indexed.length))


def resolve_slice(builder: Builder, bounds: list[Value], length: Value) -> Value:
    """Return `range(length)[start:stop:step]`."""
    start, stop, step = (
        None if bound.type == NONE else scalars.check_integer(builder, bound, "slicing")
        for bound in bounds
    )
    if any(bound.type != NONE and not isinstance(bound.type, Scalar) for bound in bounds):
        raise reject_operation("slicing", *bounds)
    if length.constant is not None:
        known = [b and specialize_integer(builder.captured_values, b) for b in (start, stop, step)]
        if all(not bound or bound.constant is not None for bound in known):
            constants = slice(*(bound and bound.constant for bound in known))
            if constants.step != 0:
                return iteration.make_range(*map(make_constant, constants.indices(length.constant)))
    step = step or make_constant(1)

    def clamp_bound(bound: Value | None, default: int) -> Value:
        code = bound.code if bound else f"{default} if {step.code} > 0 else {-default}"
        return builder.assign_result(
            f"_containers.clamp_slice_bound({code}, {length.code}, {step.code})", INT
        )

    return iteration.make_range(clamp_bound(start, -(2**62)), clamp_bound(stop, 2**62), step)


def slice_sequence(builder: Builder, sequence: Value, bounds: list[Value]) -> Value:
    """Emit the slice of `sequence` with the (start, stop, step) `bounds`."""
    if not is_sequence(sequence):
        raise reject_operation("slicing", sequence)
    cls, positions = (
        get_base_class(sequence.type),
        resolve_slice(builder, bounds, get_stored_length(builder, sequence)),
    )
    start, stop, step = get_items(positions)
    if isinstance(sequence.type, Tuple) and start.constant is not None:
        indices = range(start.constant, stop.constant, step.constant)
        return create_sequence(builder, make_tuple(get_items(sequence)[i] for i in indices), cls)
    if isinstance(sequence.type, View) and step.constant == 1:
        first = f"{sequence.code}[1]"
        rows = f"{first} + {start.code}, {first} + max({start.code}, {stop.code})"
        code = f"({sequence.code}[0], {rows})"
        return create_sequence(builder, builder.assign_result(code, sequence.type), cls)
    source, indexed = _index_stored(builder, sequence), iteration.get_indexed(builder, positions)
    selected = Indexed(indexed.length, lambda index: source.read(indexed.read(index)))
    return collect_items(builder, iteration.make_iterator(selected), cls)


def _index_stored(builder: Builder, sequence: Value) -> Indexed:
    return iteration.get_indexed(builder, get_stored(sequence))


def get_stored(sequence: Value) -> Value:
    """Return the sequence with a str's items as code points, not as strings."""
    if sequence.type.cls is not str:
        return sequence
    return Value(replace(sequence.type, cls=tuple), sequence.code, items=sequence.items)


def concatenate_sequences(builder: Builder, left: Value, right: Value) -> Value:
    """Emit `left + right` for sequences of the same base class."""
    if not (is_sequence(left) and is_sequence(right)):
        raise reject_operation("+", left, right)
    if (cls := get_base_class(left.type)) is not get_base_class(right.type):
        raise reject_operation("+", left, right)
    if isinstance(left.type, Tuple) and isinstance(right.type, Tuple):
        return create_sequence(builder, make_tuple(get_items(left) + get_items(right)), cls)
    return collect_items(builder, chain_iterables(builder, [*map(get_stored, (left, right))]), cls)


def repeat_sequence(builder: Builder, sequence: Value, count: Value) -> Value:
    """Emit `sequence * count`."""
    if isinstance(count.type, Scalar) and count.type.number_classes & NumberClass.NUMPY:
        raise UncompilableError("* does not compile for a sequence and a NumPy scalar. Use int().")
    cls, count = get_base_class(sequence.type), scalars.check_integer(builder, count, "repetition")
    if isinstance(sequence.type, Tuple):
        limit, captured_values = _get_specialize_limit(builder, cls), builder.captured_values
        if cls is tuple or (
            limit and count.reference and captured_values.read_value(count.reference) <= limit
        ):
            count = specialize_integer(captured_values, count)
        if (
            count.constant is not None
            and count.constant * len(sequence.type.items) <= MAX_SHORT_LENGTH
        ):
            return create_sequence(builder, make_tuple(get_items(sequence) * count.constant), cls)
    repetitions = iteration.make_range(make_constant(0), count, make_constant(1))

    def push_items(body: iteration.Body, _: LoopOptions) -> None:
        stored = get_stored(sequence)
        iteration.visit_items(
            builder, repetitions, lambda _: iteration.visit_items(builder, stored, body)
        )

    return collect_items(builder, iteration.make_iterator(Stream(push_items)), cls)


def prepare_store(builder: Builder, container: Value, item: Value | None = None) -> str:
    """Check that a list may be changed, and return code for `item` in the list's item type."""
    type_ = container.type
    if not is_sequence(container) or type_.cls is not list:
        raise reject_operation("changing an item", container)
    widened = join_types(get_item_type(type_), check_persistent(item).type if item else NEVER)
    if not getattr(type_, "is_mutable", False) or widened != type_.item:
        raise make_mutable(type_.sites, widened)
    return convert_value(builder, item, widened).code if item else ""


def store_item(builder: Builder, container: Value, index: Value, item: Value) -> None:
    """Emit `container[index] = item` for a list."""
    code = prepare_store(builder, container, item)
    index = resolve_index(builder, index, get_stored_length(builder, container))
    builder.emit_statement(f"{container.code}[{index.code}] = {code}")


def append_item(builder: Builder, container: Value, item: Value) -> None:
    """Emit `container.append(item)`."""
    code = prepare_store(builder, container, item)
    builder.emit_statement(f"_containers.append_item({container.code}, {code})")


def extend_list(builder: Builder, container: Value, iterable: Value) -> None:
    """Emit `container.extend(iterable)`."""
    prepare_store(builder, container)
    iteration.visit_items(builder, iterable, lambda item: append_item(builder, container, item))


def get_length(builder: Builder, value: Value) -> Value:
    """Emit `len(value)`."""
    if isinstance((value := builder.unwrap_optional(value)).type, Struct):
        return iteration.get_indexed(builder, value).length
    if isinstance(value.type, (*SEQUENCES, Array, Dict)):
        return get_stored_length(builder, value)
    raise reject_operation("len", value)
