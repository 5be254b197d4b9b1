"""The option `--mpi`: every rank runs the command, and only rank 0 prints and writes files."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from costtogo.errors import ConvergenceError, ModelError
from costtogo.runtime.process_group import ProcessGroup, make_process_group


def get_communicator(uses_mpi: bool) -> Any:
    """Initialize MPI and return the communicator of all ranks, or return None unless `uses_mpi`."""
    if not uses_mpi:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if mpi4py finds no MPI library
        raise ModelError(
            '--mpi needs mpi4py and an MPI library: pip install "costtogo[mpi]" mpich. '
            f"Importing mpi4py failed with: {error}"
        ) from None
    return MPI.COMM_WORLD


def abort_job(status: int) -> None:
    """Stop every rank with `status`, if the command line has `--mpi`.

    It is for a rank that exits before `join_ranks`, where the others would wait for it.
    """
    if "--mpi" in sys.argv[1:]:
        sys.stderr.flush()
        with contextlib.suppress(ModelError):
            get_communicator(True).Abort(status)


@contextlib.contextmanager
def join_ranks(communicator: Any) -> Iterator[ProcessGroup]:
    """Yield the group of `communicator`, and discard the block's output except in rank 0.

    Each step before the solve must run within `share_failures`, so that no rank waits for one that
    has failed, and rank 0 has the message. No rank may wait for another after the solve.
    """
    group = make_process_group(communicator)
    if not group.rank:
        yield group
        return
    with (
        open(os.devnull, "w") as null_stream,
        contextlib.redirect_stdout(null_stream),
        contextlib.redirect_stderr(null_stream),
    ):
        try:
            yield group
        except (ModelError, ConvergenceError, MemoryError):
            sys.exit(1)
