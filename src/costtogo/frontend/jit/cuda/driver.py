"""The calls of the CUDA driver that a solve needs, on the primary context of one GPU."""

import importlib.util
from typing import Any

import numpy as np

from costtogo.errors import ModelError, SizeLimitError


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


class Driver:
    """Memory and launches on the GPU `ordinal`, modulo the number of GPUs. Calls are blocking."""

    def __init__(self, ordinal: int) -> None:
        if importlib.util.find_spec("numba_cuda_mlir") is None:
            raise ModelError(
                'device="cuda" needs numba-cuda-mlir. Install it with:\n'
                '    pip install "costtogo[gpu]"'
            )
        from cuda.bindings import driver

        self._api, self._context = driver, None
        try:
            self._call_function("cuInit", 0)
            device = self._call_function(
                "cuDeviceGet", ordinal % self._call_function("cuDeviceGetCount")
            )
            self._context = self._call_function("cuDevicePrimaryCtxRetain", device)
        except Exception as error:  # the class for a missing libcuda depends on the version
            reason = error if isinstance(error, DriverError) else "the driver cannot be loaded"
            raise ModelError(
                f'device="cuda" needs an NVIDIA GPU and its driver, but found none ({reason}). '
                'Use device="cpu".'
            ) from None
        name = self._call_function("cuDeviceGetName", 256, device)
        self.name = name.partition(b"\0")[0].decode()
        attributes = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
        major, minor, self.multiprocessor_count = (
            self._call_function(
                "cuDeviceGetAttribute",
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}"),
                device,
            )
            for attribute in attributes
        )
        self.capability = major, minor

    def _call_function(self, name: str, *arguments: Any) -> Any:
        """Call the driver from any thread, and return the result, or a list of several."""
        if self._context is not None:
            self._api.cuCtxSetCurrent(self._context)
        status, *results = getattr(self._api, name)(*arguments)
        if status == self._api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise SizeLimitError(f"The GPU is out of memory in {name}.")
        if status != self._api.CUresult.CUDA_SUCCESS:
            raise DriverError(f"{name} returned {status.name}")
        return results[0] if len(results) == 1 else results

    def get_memory_status(self) -> tuple[int, int]:
        """Return the free and the total number of bytes."""
        return tuple(self._call_function("cuMemGetInfo"))

    def allocate_memory(self, byte_count: int) -> int:
        """Return the address of `byte_count` new bytes, which must be at least one."""
        return int(self._call_function("cuMemAlloc", byte_count))

    def free_memory(self, address: int) -> None:
        """Release an allocation. The status is ignored, since finalizers call this."""
        self._api.cuCtxSetCurrent(self._context)
        self._api.cuMemFree(address)

    def clear_memory(self, address: int, byte_count: int) -> None:
        """Set `byte_count` bytes from `address` to zero."""
        self._call_function("cuMemsetD8", address, 0, byte_count)

    def copy_to_device(self, address: int, source: np.ndarray) -> None:
        """Copy the contiguous `source` to `address`."""
        self._call_function("cuMemcpyHtoD", address, source.ctypes.data, source.nbytes)

    def copy_to_host(self, destination: np.ndarray, address: int) -> None:
        """Fill the contiguous `destination` from `address`."""
        self._call_function("cuMemcpyDtoH", destination.ctypes.data, address, destination.nbytes)

    def load_kernel(self, symbol: str, cubin: bytes) -> Any:
        """Return the handle of the kernel `symbol` in `cubin`."""
        module = self._call_function("cuModuleLoadData", cubin)
        return self._call_function("cuModuleGetFunction", module, symbol.encode())

    def launch_kernel(
        self, handle: Any, block_count: int, block_size: int, words: np.ndarray
    ) -> None:
        """Run a kernel whose parameters are the 64-bit `words`."""
        pointers = words.ctypes.data + words.itemsize * np.arange(words.size, dtype=np.uint64)
        shape = block_count, 1, 1, block_size, 1, 1
        self._call_function("cuLaunchKernel", handle, *shape, 0, 0, pointers.ctypes.data, 0)
        self._call_function("cuCtxSynchronize")
