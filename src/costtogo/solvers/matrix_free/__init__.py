"""Solve a `Problem` in memory proportional to its states, by recomputing outcomes in each sweep.

For the bounds, see "Matrix-free solving" in docs/accuracy.md.
"""

from costtogo.errors import ModelError


class UnsupportedError(ModelError):
    """The matrix-free solver does not cover a model or a request, which may still be valid."""

    def __init__(self, subject: str) -> None:
        super().__init__(f"The matrix-free solver does not support {subject}.")
        self.subject = subject

    def __reduce__(self) -> tuple:
        return type(self), (self.subject,)
