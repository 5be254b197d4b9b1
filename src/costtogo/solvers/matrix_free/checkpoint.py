"""Periodic checkpoints of a matrix-free solve, and resumption from the last one."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from costtogo.runtime.backends import get_backend
from costtogo.runtime.process_group import ProcessGroup

type SolverState = tuple[dict[str, Any], dict[str, np.ndarray]]  # scalars and arrays

# The time between checkpoints is at least this, and this multiple of the time that one takes.
_MIN_INTERVAL_SECONDS, _INTERVAL_FACTOR = 2.0, 20


class Checkpointer:
    """Keeps a solver's state at `path`, unless that is None. Only rank 0 uses the file.

    `fingerprint` identifies the model and the request.
    """

    def __init__(self, path: Path | None, fingerprint: str, group: ProcessGroup) -> None:
        self._path, self._fingerprint, self._group = path, fingerprint, group
        self._due_time = 0.0
        # Read at once, so that another model's file is refused before any work.
        is_present = path is not None and group.rank == 0 and path.exists()
        self._state = get_backend("read_solver_state")(path, fingerprint) if is_present else None

    def take_state(self) -> SolverState | None:
        """Return the saved state in every rank, or None if there is none."""
        state, self._state = self._state, None
        if self._group.size == 1:
            return state
        scalars, arrays = state or ({}, {})
        description = [scalars, {name: array.dtype.str for name, array in arrays.items()}]
        text = json.dumps(description).encode() if state else b""
        if not (text := self._group.concatenate_arrays(np.frombuffer(text, np.uint8)).tobytes()):
            return None
        scalars, dtypes = json.loads(text)
        return scalars, {
            name: self._group.concatenate_arrays(arrays.get(name, np.empty(0, dtype)))
            for name, dtype in dtypes.items()
        }

    def save_state(self, get_state: Callable[[], SolverState], is_final: bool = False) -> None:
        """Write `get_state()` atomically, if a checkpoint is due or `is_final`."""
        start_time = time.monotonic()
        if self._path is None or self._group.rank or (start_time < self._due_time and not is_final):
            return
        get_backend("write_solver_state")(self._path, self._fingerprint, *get_state())
        interval = _INTERVAL_FACTOR * (time.monotonic() - start_time)
        self._due_time = time.monotonic() + max(_MIN_INTERVAL_SECONDS, interval)
