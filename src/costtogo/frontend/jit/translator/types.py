"""The static types of translated code, and their join where two paths meet."""

import enum
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from costtogo.frontend.jit import UncompilableError


class NumberClass(enum.Flag):
    """The classes that a number may have in Python."""

    BOOL = enum.auto()
    ZERO = enum.auto()  # the int 0, as in max(0, y): it cannot affect a compensated sum
    INT = enum.auto()
    INTEGRAL_FLOAT = enum.auto()  # a float such as 3.0 in a label's integer component
    FLOAT = enum.auto()
    NUMPY_BOOL = enum.auto()
    NUMPY_INT32 = enum.auto()
    NUMPY_INT64 = enum.auto()
    NUMPY_FLOAT = enum.auto()

    BOOLEANS = BOOL | NUMPY_BOOL
    FLOATS = FLOAT | NUMPY_FLOAT
    NUMPY = NUMPY_BOOL | NUMPY_INT32 | NUMPY_INT64 | NUMPY_FLOAT


NUMBER_CLASSES: dict[type, NumberClass] = {
    bool: NumberClass.BOOL,
    int: NumberClass.INT,
    float: NumberClass.FLOAT,
    np.bool_: NumberClass.NUMPY_BOOL,
    np.int32: NumberClass.NUMPY_INT32,
    np.int64: NumberClass.NUMPY_INT64,
    np.float64: NumberClass.NUMPY_FLOAT,
}
_BUILTIN_CLASSES = {
    NumberClass.NUMPY_BOOL: NumberClass.BOOL,
    NumberClass.NUMPY_INT32: NumberClass.INT,
    NumberClass.NUMPY_INT64: NumberClass.INT,
    NumberClass.NUMPY_FLOAT: NumberClass.FLOAT,
}
# Where a container may come from: the syntax node that creates a list or a dict, the class of a
# named tuple that is typed as a plain one, or a marker below.
type Sites = frozenset[Hashable]
CAPTURED: Sites = frozenset(["captured"])
# The interpreter normalises the probabilities of some classes of mapping, so each has a marker.
DISTRIBUTION, PLAIN_DICT, OTHER_MAPPING = (
    CAPTURED | {m} for m in ("distribution", "dict", "other")
)


@dataclass(frozen=True)
class Scalar:
    """A number. If it is an integer in Python and is stored as a float, it is at most 2**53."""

    number_classes: NumberClass

    @property
    def storage(self) -> type:
        return (
            float
            if self.number_classes & NumberClass.FLOATS
            else int
            if self.number_classes & ~NumberClass.BOOLEANS
            else bool
        )


@dataclass(frozen=True)
class Static:
    """An object that is known during translation, such as None or a function. Stored as None."""

    key: Hashable
    value: Any = field(default=None, compare=False)
    reference: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Tuple:
    """An immutable sequence of known length. The items of a str are its code points."""

    items: tuple["Type", ...]
    cls: Any = tuple
    sites: Sites = frozenset()


@dataclass(frozen=True)
class View:
    """An immutable sequence in columnar storage: (column, start, stop). See `encoding`."""

    item: "Type"
    cls: Any = list
    sites: Sites = frozenset()


@dataclass(frozen=True)
class List:
    """A sequence of variable length, stored as a Numba list."""

    item: "Type"
    cls: Any = list
    sites: Sites = frozenset()
    is_mutable: bool = False


@dataclass(frozen=True)
class Dict:
    """A mutable dict, stored as a Numba dict. `item` is the type of (key, value)."""

    item: "Type"
    sites: Sites


@dataclass(frozen=True)
class Array:
    """The type of a NumPy array."""

    item: Scalar
    ndim: int = 1
    is_mutable: bool = True
    is_captured: bool = False  # it may belong to the problem, and so must not be changed


@dataclass(frozen=True)
class Struct:
    """A range, immutable mapping, set, product distribution or closure. Stored as a tuple."""

    tag: Hashable
    items: tuple["Type", ...]
    sites: Sites = frozenset()


@dataclass(frozen=True)
class Optional:
    """A value that may be None, or an unassigned variable: (is_present, value)."""

    item: "Type"
    absent: Static


@dataclass(frozen=True)
class Iterator:
    """A single-use iterator. It has no storage, so the enclosing expression must consume it."""

    source: Any


type Type = Scalar | Static | Tuple | View | List | Dict | Array | Struct | Optional | Iterator
SEQUENCES = Tuple, View, List

BOOL, INT, FLOAT = Scalar(NumberClass.BOOL), Scalar(NumberClass.INT), Scalar(NumberClass.FLOAT)
NONE, UNBOUND = Static("None"), Static("an unassigned variable")
NEVER = Static("no value")  # the item of an empty sequence
RANGE = Struct("range", (INT, INT, INT))
MAPPING, SET, PRODUCT = "dict", "set", "product distribution"
# A key of the hints. If present, scalar replacement of lists is disabled. See `list_updates`.
HEAP_LISTS = "heap lists"
SINGLE_USE = "an iterator compiles only if it is consumed once. Put list() around it."


class Restart(Exception):
    """Translation assumed too narrow a type for `keys`, and must start again with `widened`."""

    def __init__(self, keys: Iterable[Hashable], widened: Type) -> None:
        self.keys, self.widened = frozenset(keys), widened


def make_mutable(sites: Sites, item: Type) -> Exception:
    """Return the exception that makes the containers of `sites` mutable, to hold `item`."""
    if not sites or sites >= CAPTURED:
        return UncompilableError("it changes the problem, or a global, as it runs.")
    return Restart(sites, item)


def make_scalar(number_classes: NumberClass) -> Scalar:
    """Return the scalar type of `number_classes`, in which INT subsumes ZERO."""
    return Scalar(
        number_classes & ~NumberClass.ZERO if NumberClass.INT in number_classes else number_classes
    )


def convert_to_builtin_type(type_: Any) -> Any:
    """Return the type of a number or a tuple once NumPy's scalars are replaced by Python's."""
    if isinstance(type_, Tuple):
        return replace(type_, items=tuple(map(convert_to_builtin_type, type_.items)))
    number_classes = (
        _BUILTIN_CLASSES.get(number_class, number_class) for number_class in type_.number_classes
    )
    return make_scalar(functools.reduce(operator.or_, number_classes))


def join_types(*types: Type) -> Type:
    """Return a type that holds the values of all `types`. Raises Uncompilable if there is none."""
    return functools.reduce(_join_pair, types) if types else NEVER


def _join_pair(first: Type, second: Type) -> Type:
    if first == second:
        return first
    for a, b in ((first, second), (second, first)):
        if a == NEVER:
            return b
    if isinstance(first, Iterator) or isinstance(second, Iterator):
        raise UncompilableError(SINGLE_USE)
    for absent in (UNBOUND, NONE):
        present = [_strip_absent(member, absent) for member in (first, second)]
        if present != [first, second]:
            return Optional(join_types(*present), absent)
    match first, second:
        case Scalar(), Scalar():
            return make_scalar(first.number_classes | second.number_classes)
        case Array(), Array() if (first.item, first.ndim) == (second.item, second.ndim):
            is_captured = first.is_captured or second.is_captured
            return Array(first.item, first.ndim, first.is_mutable or second.is_mutable, is_captured)
        case Tuple() | View() | List(), Tuple() | View() | List():
            return _join_sequences(first, second)
        case Struct(), Struct() if (first.tag, len(first.items)) == (second.tag, len(second.items)):
            items = tuple(map(join_types, first.items, second.items))
            return Struct(first.tag, items, first.sites | second.sites)
        case Dict(), Dict():
            return _join_mutable(first, second)
        case (Dict(item=item), Struct(tag="dict", sites=sites)) | (
            Struct(tag="dict", sites=sites),
            Dict(item=item),
        ):
            raise make_mutable(sites, item)
    raise UncompilableError(f"a value may be {describe_type(first)} or {describe_type(second)}.")


def _strip_absent(type_: Type, absent: Static) -> Type:
    if isinstance(type_, Optional) and type_.absent == absent:
        return type_.item
    return NEVER if type_ == absent else type_


def _join_sequences(first: Tuple | View | List, second: Tuple | View | List) -> Type:
    if (cls := get_base_class(first)) is not get_base_class(second):
        raise UncompilableError(
            f"a value may be {describe_type(first)} or {describe_type(second)}."
        )
    sites = first.sites | second.sites | ({first.cls, second.cls} - {cls})
    if any(isinstance(member, List) and member.is_mutable for member in (first, second)):
        return _join_mutable(first, second)
    if isinstance(first, Tuple) and isinstance(second, Tuple):
        if len(first.items) == len(second.items):
            items = tuple(map(join_types, first.items, second.items))
            return Tuple(items, first.cls if first.cls is second.cls else cls, sites)
    item = join_types(get_item_type(first), get_item_type(second))
    if isinstance(first, View) and isinstance(second, View) and first.item == second.item:
        return View(item, cls, sites)
    return List(item, cls, sites)


def _join_mutable(first: Any, second: Any) -> Type:
    """A mutable container may have aliases, so it is never converted: its site is widened."""
    item, sites = (
        join_types(get_item_type(first), get_item_type(second)),
        first.sites | second.sites,
    )
    for member in (first, second):
        if (
            not (isinstance(member, Dict) or getattr(member, "is_mutable", False))
            or member.item != item
        ):
            raise make_mutable(sites, item)
    return replace(first, sites=sites)


def get_base_class(sequence: Tuple | View | List) -> type:
    """Return the class of `sequence`, with `tuple` for any named tuple."""
    return tuple if issubclass(sequence.cls, tuple) else sequence.cls


def get_item_type(container: Tuple | View | List | Dict) -> Type:
    """Return the common type of the items of `container`."""
    return join_types(*container.items) if isinstance(container, Tuple) else container.item


def contains_type(type_: Type, predicate: Callable[[Type], bool]) -> bool:
    """Return True if `predicate` holds for `type_` or for any type nested in it."""
    if isinstance(type_, Tuple | Struct):
        return predicate(type_) or any(contains_type(item, predicate) for item in type_.items)
    if isinstance(type_, View | List | Dict | Optional):
        return predicate(type_) or contains_type(type_.item, predicate)
    return predicate(type_)


def is_mutable(type_: Type) -> bool:
    """Return True if translated code may change a value of this type, or a part of it."""
    return contains_type(type_, lambda t: isinstance(t, Dict) or getattr(t, "is_mutable", False))


def is_closure(type_: Type) -> bool:
    """Return True if `type_` is that of a nested function."""
    return isinstance(type_, Struct) and not isinstance(type_.tag, str)


def describe_type(type_: Type) -> str:
    """Return a noun phrase for `type_`, for error messages."""
    match type_:
        case Scalar():
            return {bool: "a bool", int: "an int", float: "a float"}[type_.storage]
        case Tuple() | View() | List():
            return f"a {type_.cls.__name__}"
        case Array():
            return f"a {type_.ndim}-dimensional array"
        case Struct():
            return "a function" if is_closure(type_) else f"a {type_.tag}"
        case Optional():
            return f"{describe_type(type_.item)} or {type_.absent.key}"
        case Static():
            return f"{type_.value!r:.40}" if type_.reference else str(type_.key)
    return "a dict" if isinstance(type_, Dict) else "an iterator"
