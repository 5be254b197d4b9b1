"""The calling convention of kernels: a nested tuple is passed as a flat list of 64-bit words.

An array is its address and its shape, and is C-contiguous. None is passed as False.
"""

import struct
from typing import Any

import numpy as np

type Layout = tuple[tuple[Any, int], ...]
"""All that a kernel assumes about its argument. Its nodes are in preorder.

A node is (class, length) for a tuple, (dtype, ndim) for an array, and (class, 0) for a scalar.
"""

_FLOAT_CLASSES = {float, np.float64}


def flatten_argument(argument: tuple) -> tuple[Layout, np.ndarray]:
    """Return the layout of `argument` and its words. Host arrays get the address 0."""
    nodes: list[tuple[Any, int]] = []
    codes: list[str] = []  # of `struct`
    words: list[Any] = []

    def visit_items(items: tuple) -> None:
        nodes.append((type(items), len(items)))
        for item in items:
            if isinstance(item, tuple):
                visit_items(item)
            elif shape := getattr(item, "shape", ()):
                nodes.append((item.dtype, len(shape)))
                codes.append("Q" * (1 + len(shape)))
                words.extend((getattr(item, "address", 0), *shape))
            else:
                nodes.append((cls := bool if item is None else type(item), 0))
                codes.append("d" if cls in _FLOAT_CLASSES else "Q")
                words.append(item if cls in _FLOAT_CLASSES else int(item or 0) % 2**64)

    visit_items(argument)
    return tuple(nodes), np.frombuffer(struct.pack("".join(codes), *words), np.uint64)
