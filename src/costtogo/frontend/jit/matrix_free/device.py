"""The interface of the processor that holds a solve's arrays and runs its kernels."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from costtogo.frontend.jit.targets import Target

if TYPE_CHECKING:
    from costtogo.frontend.jit.codegen import Program

type DeviceArray = Any  # one-dimensional, with `size`, `dtype` and contiguous slicing


class Totals(NamedTuple):
    """The reductions of one or more launches. The sink module names the entries."""

    maxima: np.ndarray
    sums: np.ndarray
    failed_key: int  # of a state in which the kernel failed, or -1

    def merge_totals(self, other: "Totals") -> "Totals":
        """Return the totals of both."""
        failed_key = max(self.failed_key, other.failed_key)
        return Totals(np.maximum(self.maxima, other.maxima), self.sums + other.sums, failed_key)


class Device(Protocol):
    """A processor with its memory. If that is the host's, transfers do not copy."""

    target: Target
    description: str  # such as "2 threads"
    launch_outcomes: float  # about how many outcomes it visits in a second

    def check_memory(self, byte_count: int, purpose: str) -> None:
        """Raise SizeLimitError unless `byte_count` more bytes fit. `purpose` starts the message."""

    def allocate_zeros(self, size: int, dtype: Any) -> DeviceArray:
        """Return a new array of zeros."""

    def upload_arrays[T](self, value: T) -> T:
        """Return `value`, which may be a nested tuple, with its host arrays on the device."""

    def download_array(self, array: DeviceArray) -> np.ndarray:
        """Return the contents of `array` in host memory."""

    def write_array(self, array: DeviceArray, contents: np.ndarray) -> None:
        """Overwrite `array` with `contents`, which may be its own download."""

    def compile_kernel(self, program: "Program", arguments: tuple) -> None:
        """Compile `program` for the host `arguments`, or raise an exception with the reason.

        `arguments` are those of `run_kernel` without the last, which is the `Lanes`.
        """

    def launch_kernel(self, program: "Program", arguments: tuple, words: range) -> Totals:
        """Run the compiled `program` on these `words` of its source set, and wait for it."""
