"""The processes that share one solve: this process alone, or the ranks of an MPI communicator.

Every rank runs the same program. Each collective operation starts by asking whether any rank has
failed, and a failing rank answers that question once. So no rank waits for one that has left.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.runtime.threads import get_thread_count


class RankError(ModelError):
    """Another rank of the communicator has failed. The message is that rank's."""


class ProcessGroup:
    """A group of one process, in which each collective operation returns its argument."""

    rank, size = 0, 1
    local_rank = 0  # among the ranks on this machine

    def get_thread_count(self) -> int:
        """Return the number of threads for this rank."""
        return get_thread_count()

    def reduce_array(self, array: np.ndarray, operation: str) -> np.ndarray:
        """Combine every rank's `array` in place by "MAX", "SUM" or "BOR", and return it."""
        return array

    def share_slices(self, array: np.ndarray, boundaries: Sequence[Sequence[int]]) -> None:
        """For each row b of `boundaries`, copy `array[b[r] : b[r + 1]]` from rank r to all."""

    def concatenate_arrays(self, array: np.ndarray) -> np.ndarray:
        """Return every rank's one-dimensional `array`, in the order of the ranks."""
        return array

    @contextlib.contextmanager
    def share_failures(self) -> Iterator[None]:
        """Make an exception in any rank's block raise one in every rank's."""
        yield


class MpiGroup(ProcessGroup):
    """The ranks of an mpi4py `communicator`."""

    def __init__(self, communicator: Any) -> None:
        try:
            from mpi4py import MPI
        except ImportError:
            raise ModelError('communicator needs mpi4py: pip install "costtogo[mpi]".') from None
        if not isinstance(communicator, MPI.Intracomm):
            raise ModelError(
                "communicator must be an mpi4py communicator, such as MPI.COMM_WORLD, got "
                f"{communicator!r:.60}."
            )
        self._mpi, self._communicator = MPI, communicator
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        machine = communicator.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self._local_size = machine.Get_rank(), machine.Get_size()
        machine.Free()

    def get_thread_count(self) -> int:
        """Return COSTTOGO_THREADS if it is set, and otherwise at most a share of the machine."""
        if os.environ.get("COSTTOGO_THREADS"):
            return get_thread_count()
        return max(1, min(get_thread_count(), (os.cpu_count() or 1) // self._local_size))

    def reduce_array(self, array: np.ndarray, operation: str) -> np.ndarray:
        self._check_ranks()
        self._communicator.Allreduce(self._mpi.IN_PLACE, array, getattr(self._mpi, operation))
        return array

    def share_slices(self, array: np.ndarray, boundaries: Sequence[Sequence[int]]) -> None:
        self._check_ranks()
        for row in boundaries:
            self._communicator.Allgatherv(
                self._mpi.IN_PLACE, [array[row[0] : row[-1]], np.diff(row)]
            )

    def concatenate_arrays(self, array: np.ndarray) -> np.ndarray:
        self._check_ranks()
        return self._gather_arrays(array)[0]

    def _gather_arrays(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.empty(self.size, np.int64)
        self._communicator.Allgather(np.array([array.size], np.int64), sizes)
        result = np.empty(sizes.sum(), array.dtype)
        if result.size:
            self._communicator.Allgatherv(np.ascontiguousarray(array), [result, sizes])
        return result, sizes

    def _check_ranks(self, own_failure: str = "") -> None:
        """Raise RankError if another rank has failed, unless this one reports `own_failure`."""
        text = np.frombuffer(own_failure.encode(errors="replace"), np.uint8)
        texts, sizes = self._gather_arrays(text)
        if texts.size and not own_failure:
            rank = int(np.flatnonzero(sizes)[0])
            raise RankError(f"Rank {rank} failed: {texts[: sizes[rank]].tobytes().decode()}")

    @contextlib.contextmanager
    def share_failures(self) -> Iterator[None]:
        try:
            yield
        except RankError:
            raise
        except BaseException as error:
            self._check_ranks(str(error) or type(error).__name__)
            raise
        self._check_ranks()


def make_process_group(communicator: Any) -> ProcessGroup:
    """Return the group of `communicator`, or of this process alone if that is None."""
    return ProcessGroup() if communicator is None else MpiGroup(communicator)
