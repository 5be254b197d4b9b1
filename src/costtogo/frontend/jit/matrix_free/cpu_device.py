"""The host's threads as a `Device`."""

import contextlib
import functools
from typing import Any

import numpy as np

from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.matrix_free.cpu_primitives import CURSOR_SPACING, REGISTER_COUNT, Lanes
from costtogo.frontend.jit.matrix_free.device import Totals
from costtogo.frontend.jit.targets import CPU
from costtogo.runtime import resources
from costtogo.runtime.process_group import ProcessGroup
from costtogo.runtime.threads import run_jobs

_BLOCKS_PER_THREAD, _MAX_BLOCK_SIZE = 64, 256


class CpuDevice:
    """Implements `Device` with threads, which claim blocks of words as they go."""

    target = CPU

    def __init__(self, group: ProcessGroup) -> None:
        self._thread_count = thread_count = group.get_thread_count()
        self.description = f"{thread_count} thread{'s' * (thread_count > 1)}"
        self.launch_outcomes = 5e8 * thread_count

    def check_memory(self, byte_count: int, purpose: str) -> None:
        resources.check_memory(byte_count, purpose)

    def allocate_zeros(self, size: int, dtype: Any) -> np.ndarray:
        return np.zeros(size, dtype)

    def upload_arrays[T](self, value: T) -> T:
        return value

    def download_array(self, array: np.ndarray) -> np.ndarray:
        return array

    def write_array(self, array: np.ndarray, contents: np.ndarray) -> None:
        if not np.may_share_memory(array, contents):
            array[:] = contents

    def compile_kernel(self, program: Program, arguments: tuple) -> None:
        program.module.run_kernel((*arguments, self._make_lanes(range(0))))

    def launch_kernel(self, program: Program, arguments: tuple, words: range) -> Totals:
        lanes = self._make_lanes(words)
        job = functools.partial(_run_lane, program.module.run_kernel, (*arguments, lanes))
        thread_count = max(1, min(self._thread_count, len(words)))
        run_jobs([job] * thread_count, thread_count)
        return Totals(lanes.maxima, lanes.sums, int(lanes.cursors.max()) - 1)

    def _make_lanes(self, words: range) -> Lanes:
        block_size = min(len(words) // (_BLOCKS_PER_THREAD * self._thread_count), _MAX_BLOCK_SIZE)
        return Lanes(
            np.uint64(words.start),
            np.uint64(words.stop),
            np.uint64(1 << (block_size >> 1).bit_length()),
            np.zeros(2, np.uint64),
            np.zeros(self._thread_count * int(CURSOR_SPACING), np.uint64),
            np.full(REGISTER_COUNT, -np.inf),
            np.zeros(REGISTER_COUNT, np.int64),
        )


def _run_lane(kernel: Any, arguments: tuple) -> None:
    with contextlib.suppress(Exception):  # the lane's cursor reports the state
        kernel(arguments)
