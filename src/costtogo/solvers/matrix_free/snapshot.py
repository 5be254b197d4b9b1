"""A snapshot of a problem, for the work that a matrix-free result does after the solve."""

import contextlib
import copy
from typing import Any

from costtogo.errors import ModelError
from costtogo.frontend.signature import ProblemSignature
from costtogo.runtime.backends import get_backend


def compute_fingerprint(subject: Any) -> str:
    """Return a digest of the code and data of `subject`, or "" if some of it cannot be read."""
    fingerprint, repetition = (get_backend("compute_fingerprint")(subject) for _ in range(2))
    return str(fingerprint) if fingerprint == repetition else ""


class ProblemSnapshot:
    """A private copy of the problem of `signature`. The globals that it reads may still change."""

    def __init__(self, signature: ProblemSignature) -> None:
        problem = copy.copy(signature.problem)
        with contextlib.suppress(Exception):
            problem = copy.deepcopy(problem)
        self.signature = ProblemSignature(problem, signature.objective)
        self._fingerprint = compute_fingerprint(problem)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the fingerprint, which serialization may change."""
        return vars(self) | {"_fingerprint": ""}

    def check_unchanged(self) -> None:
        """Raise ModelError if code or data that the problem refers to has changed."""
        if self._fingerprint and compute_fingerprint(self.signature.problem) != self._fingerprint:
            raise ModelError(
                f"A global variable or a function that {self.signature.name} uses has changed "
                "since it was solved matrix-free, and this query runs its methods again. Make the "
                "value a field of the problem, or pass matrix_free=False."
            )
