"""An NVIDIA GPU as a `Device`."""

import functools
import importlib.metadata
import os
from typing import Any

import numpy as np

from costtogo.errors import SizeLimitError
from costtogo.frontend.jit.codegen import Program, get_cache_directory
from costtogo.frontend.jit.cuda.arguments import Layout, flatten_argument
from costtogo.frontend.jit.cuda.arrays import CudaArray
from costtogo.frontend.jit.cuda.driver import Driver
from costtogo.frontend.jit.cuda.grid import BLOCK_SIZE, TOTAL_ROW_COUNT, Grid
from costtogo.frontend.jit.cuda.support import CUDA
from costtogo.frontend.jit.matrix_free.cpu_primitives import REGISTER_COUNT
from costtogo.frontend.jit.matrix_free.device import Totals
from costtogo.runtime.compile_cache import EntryStore
from costtogo.runtime.process_group import ProcessGroup
from costtogo.runtime.source_digests import digest_modules

_MAX_BLOCKS_PER_MULTIPROCESSOR = 128
_OUTCOMES_PER_MULTIPROCESSOR = 2e9  # in a second
_TOTALS_SHAPE = 3, TOTAL_ROW_COUNT, REGISTER_COUNT  # the last three fields of a `Grid`

_open_driver = functools.cache(Driver)
_handles: dict[tuple, Any] = {}  # loaded kernels, by driver, module name and layout


class CudaDevice:
    """Implements `Device` with one GPU. The ranks of `group` take the visible GPUs in turn."""

    target = CUDA

    def __init__(self, group: ProcessGroup) -> None:
        self._driver = driver = _open_driver(group.local_rank)
        self.description = driver.name
        self.launch_outcomes = _OUTCOMES_PER_MULTIPROCESSOR * driver.multiprocessor_count
        self._max_block_count = _MAX_BLOCKS_PER_MULTIPROCESSOR * driver.multiprocessor_count
        self._cursors = self.allocate_zeros(self._max_block_count * BLOCK_SIZE, np.uint64)
        self._initial_totals = np.zeros(_TOTALS_SHAPE, np.int64)
        self._initial_totals[1].view(float)[:] = -np.inf
        self._totals = totals = self.allocate_zeros(self._initial_totals.size, np.int64)
        size = TOTAL_ROW_COUNT * REGISTER_COUNT
        self._total_views = totals[:size], totals[size : 2 * size].view(float), totals[2 * size :]

    def check_memory(self, byte_count: int, purpose: str) -> None:
        free_bytes, total_bytes = self._driver.get_memory_status()
        if byte_count > free_bytes:
            raise SizeLimitError(
                f"{purpose} needs {byte_count >> 20:,} MiB of GPU memory, but only "
                f"{free_bytes >> 20:,} MiB of the {self.description}'s {total_bytes >> 20:,} MiB "
                'is free. Use device="cpu", or a GPU with more memory.'
            )

    def _allocate_array(self, shape: tuple[int, ...], dtype: Any) -> CudaArray:
        try:
            return CudaArray.allocate_empty(self._driver, shape, dtype)
        except SizeLimitError:
            byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
            self.check_memory(byte_count, f"An array of shape {shape}")
            raise

    def allocate_zeros(self, size: int, dtype: Any) -> CudaArray:
        array = self._allocate_array((int(size),), dtype)
        self._driver.clear_memory(array.address, array.nbytes)
        return array

    def upload_arrays(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self.upload_arrays, value))
        if not isinstance(value, np.ndarray):
            return value
        self.write_array(array := self._allocate_array(value.shape, value.dtype), value)
        return array

    def download_array(self, array: CudaArray) -> np.ndarray:
        self._driver.copy_to_host(contents := np.empty(array.shape, array.dtype), array.address)
        return contents

    def write_array(self, array: CudaArray, contents: np.ndarray) -> None:
        contents = np.ascontiguousarray(np.broadcast_to(contents, array.shape), array.dtype)
        self._driver.copy_to_device(array.address, contents)

    def compile_kernel(self, program: Program, arguments: tuple) -> None:
        layout, _ = flatten_argument((*arguments, self._make_grid(range(0))))
        self._get_handle(program, layout)

    def launch_kernel(self, program: Program, arguments: tuple, words: range) -> Totals:
        layout, parameters = flatten_argument((*arguments, self._make_grid(words)))
        block_count = min(max(1, -(-len(words) * 64 // BLOCK_SIZE)), self._max_block_count)
        self._driver.copy_to_device(self._totals.address, self._initial_totals)
        handle = self._get_handle(program, layout)
        self._driver.launch_kernel(handle, block_count, BLOCK_SIZE, parameters)
        finished_counts, maxima, sums = self.download_array(self._totals).reshape(_TOTALS_SHAPE)
        failed_key, thread_count = -1, block_count * BLOCK_SIZE
        if finished_counts.sum() < thread_count:
            failed_key = int(self.download_array(self._cursors[:thread_count]).max()) - 1
        return Totals(maxima.view(float).max(axis=0), sums.sum(axis=0), failed_key)

    def _make_grid(self, words: range) -> Grid:
        return Grid(
            np.uint64(words.start), np.uint64(words.stop), self._cursors, *self._total_views
        )

    def _get_handle(self, program: Program, layout: Layout) -> Any:
        if (handle := _handles.get(key := (self._driver, program.module.__name__, layout))) is None:
            handle = _handles[key] = self._driver.load_kernel(*self._get_cubin(program, layout))
        return handle

    def _get_cubin(self, program: Program, layout: Layout) -> tuple[str, bytes]:
        """Return a kernel from the disk cache, or else import the compiler and compile it."""
        directory = get_cache_directory(os.environ.get("COSTTOGO_CACHE"))
        versions = (
            importlib.metadata.version("numba-cuda-mlir"),
            digest_modules("costtogo.frontend.jit.cuda.compiler"),
        )
        store = EntryStore(directory / program.module.__name__, versions)
        if (cubin := store.load(key := (repr(layout), self._driver.capability))) is None:
            from costtogo.frontend.jit.cuda import compiler

            kernel = compiler.make_kernel(program.module.run_kernel.py_func, layout)
            store.save(key, cubin := compiler.compile_cubin(kernel, self._driver.capability))
        return cubin
