"""Encode state and action labels as JSON, preserving their types. Decoding runs no user code."""

import collections
import datetime
import functools
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.frontend.jit.state_encoding import EncodedLabels, StateEncoding
from costtogo.model.labels import Labels, StagedState, to_builtin

# Types that are stored as text. Maps the JSON key to (type, formatter, parser).
_TEXT_CODECS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, float.hex, float.fromhex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "fraction": (
        Fraction,
        lambda x: f"{x.numerator}/{x.denominator}",
        lambda s: Fraction(*map(int, s.split("/"))),
    ),
    "decimal": (Decimal, str, Decimal),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda x: str(x // datetime.timedelta(microseconds=1)),
        lambda s: datetime.timedelta(microseconds=int(s)),
    ),
    "datetime64": (np.datetime64, str, np.datetime64),
}
_SCALAR_TYPES = {
    scalar_type.__name__: scalar_type for scalar_type in (int, bool, float, type(None))
}


def encode_labels(labels: Labels) -> tuple[Any, np.ndarray | None]:
    """Return the JSON entry for `labels`, and the array of encoded states if they are compiled."""
    if isinstance(labels, EncodedLabels):
        return {"layout": encode_layout(labels.encoding)}, labels.codes
    if isinstance(labels[:], range):
        return {"count": len(labels)}, None
    return {"list": [encode_label(label) for label in labels]}, None


def decode_labels(entry: Any, codes: np.ndarray | None) -> Labels:
    """Invert `encode_labels`, given its JSON `entry` and its array `codes`."""
    if "layout" in entry:
        state_encoding = decode_layout(entry["layout"])
        if codes is None or codes.dtype != np.int64 or codes.shape[1:] != (state_encoding.width,):
            raise ValueError(
                "the array 'codes' does not match the state encoding: expected int64 of shape (n, "
                f"{state_encoding.width}), got dtype {getattr(codes, 'dtype', None)} and shape "
                f"{getattr(codes, 'shape', None)}"
            )
        return EncodedLabels(codes, state_encoding)
    if "count" in entry:
        return Labels(range(entry["count"]))
    labels = [decode_label(item) for item in entry["list"]]
    if len(set(labels)) < len(labels):
        raise ValueError(
            f"the labels contain a duplicate: {len(set(labels)):,} of {len(labels):,} are distinct"
        )
    return Labels(labels)


def encode_label(label: Any) -> Any:
    """Convert `label` to a JSON value that records its type."""
    # a pandas Timestamp with nanoseconds
    label = to_builtin(label.to_numpy() if getattr(label, "nanosecond", 0) else label)
    if label is None or type(label) in (int, bool, str):
        return label
    if isinstance(label, tuple):
        parts = [encode_label(part) for part in label]
        return (
            {"tuple": parts, "type": _encode_tuple_type(type(label))}
            if hasattr(label, "_fields")
            else parts
        )
    if isinstance(label, frozenset):
        return {"set": [encode_label(part) for part in label]}
    for name, (label_type, to_text, _) in _TEXT_CODECS.items():
        if isinstance(label, label_type):
            return {name: to_text(label)}
    if isinstance(label, int | str):  # an enum member that compares equal to its value
        return int(label) if isinstance(label, int) else str.__str__(label)
    raise ModelError(
        f"the label {label!r:.60} cannot be saved, since reading it would need its class. Use "
        "numbers, strings and (named) tuples, or save the policy as CSV"
    )


def decode_label(entry: Any) -> Any:
    """Convert `entry`, a result of `encode_label`, back to the label."""
    if isinstance(entry, list):
        return tuple(map(decode_label, entry))
    if not isinstance(entry, dict):
        return entry
    if "tuple" in entry:
        return _make_tuple_type(*entry["type"])(*map(decode_label, entry["tuple"]))
    ((name, text),) = entry.items()
    return frozenset(map(decode_label, text)) if name == "set" else _TEXT_CODECS[name][2](text)


def _encode_tuple_type(tuple_type: Any) -> list[str]:
    return (
        ["", "x", "k"] if tuple_type is StagedState else [tuple_type.__name__, *tuple_type._fields]
    )


@functools.cache
def _make_tuple_type(name: str, *fields: str) -> Any:
    """Create a named tuple type whose instances compare and print like those of the user's type.

    An empty `name` denotes the type of staged states.
    """
    return collections.namedtuple(name, fields, rename=True) if name else StagedState


def encode_layout(state_encoding: StateEncoding) -> Any:
    """Return the JSON entry for `state_encoding`."""
    if not state_encoding.parts:
        return state_encoding.value_type.__name__
    parts = [encode_layout(part) for part in state_encoding.parts]
    return (
        parts
        if state_encoding.value_type is tuple
        else {"tuple": parts, "type": _encode_tuple_type(state_encoding.value_type)}
    )


def decode_layout(entry: Any) -> StateEncoding:
    """Invert `encode_layout`."""
    if isinstance(entry, str):
        return StateEncoding(_SCALAR_TYPES[entry])
    if isinstance(entry, list):
        return StateEncoding(tuple, tuple(map(decode_layout, entry)))
    return StateEncoding(
        _make_tuple_type(*entry["type"]), tuple(map(decode_layout, entry["tuple"]))
    )
