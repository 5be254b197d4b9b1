"""Arrays in the memory of a GPU."""

import dataclasses
import math
import weakref
from typing import Any

import numpy as np

from costtogo.frontend.jit.cuda.driver import Driver


class Allocation:
    """Device memory that is released when the last array in it is collected."""

    def __init__(self, driver: Driver, byte_count: int) -> None:
        self.address = driver.allocate_memory(max(byte_count, 1))
        weakref.finalize(self, driver.free_memory, self.address).atexit = False


@dataclasses.dataclass(frozen=True, eq=False)
class CudaArray:
    """A C-contiguous array that starts at `address`, inside `allocation`."""

    allocation: Allocation
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def allocate_empty(cls, driver: Driver, shape: tuple[int, ...], dtype: Any) -> "CudaArray":
        """Return an uninitialized array."""
        allocation = Allocation(driver, math.prod(shape) * np.dtype(dtype).itemsize)
        return cls(allocation, allocation.address, shape, np.dtype(dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, items: slice) -> "CudaArray":
        """Return a view of consecutive `items` of a vector."""
        start, stop, step = items.indices(self.size)
        if step != 1 or len(self.shape) != 1:
            raise IndexError(
                f"Only a vector can be sliced, with step 1; got {self.shape}, {items}."
            )
        address = self.address + start * self.dtype.itemsize
        return dataclasses.replace(self, address=address, shape=(max(stop - start, 0),))

    def view(self, dtype: Any) -> "CudaArray":
        """Return the same memory as `dtype`, which must have the same item size."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))
