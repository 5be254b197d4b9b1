"""The keywords of `solve` that say where it runs. Checking them does not import the compiler."""

import os
from typing import Any, NamedTuple

from costtogo.errors import ModelError
from costtogo.model.problem import Problem
from costtogo.runtime.validation import validate_boolean, validate_choice

DEVICE_NAMES = ("cpu", "cuda")


class Placement(NamedTuple):
    """The arguments of `solve` with these names."""

    matrix_free: bool | None
    device: str
    checkpoint: str | os.PathLike[str] | None
    communicator: Any

    def requires_matrix_free(self) -> bool:
        """Validate the arguments, and return True if they rule out a stored matrix."""
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ModelError(f"checkpoint must be a path, got {self.checkpoint!r:.60}.")
        names = ["device"] * (validate_choice(self.device, "device", DEVICE_NAMES) != "cpu")
        names += [n for n in ("checkpoint", "communicator") if getattr(self, n) is not None]
        if self.matrix_free is None:
            return bool(names)
        is_matrix_free = validate_boolean(self.matrix_free, "matrix_free")
        if names and not is_matrix_free:
            raise ModelError(f"{names[0]} needs the matrix-free solver, got matrix_free=False.")
        return is_matrix_free


def describe_unsupported(model: Any, query: tuple) -> str:
    """Name what rules out a matrix-free solve of `model` and the property `query`, if anything."""
    if not isinstance(model, Problem):
        return "an MDP, which already stores its matrix. Pass a Problem"
    if any(keyword is not None for keyword in query):
        return "reach, until, reward or sense"
    return ""
