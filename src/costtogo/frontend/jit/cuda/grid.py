"""The shape of a launch, and the argument in which its threads return their totals."""

from typing import Any, NamedTuple

import numpy as np

BLOCK_SIZE = 128  # threads; a multiple of the 64 bits of a word
TOTAL_ROW_COUNT = 64  # blocks update different rows of totals, since atomics on one are serial


class Grid(NamedTuple):
    """The last argument of a launch. The totals have `TOTAL_ROW_COUNT` rows, flattened."""

    begin: np.uint64
    end: np.uint64
    cursors: Any  # per thread, as in `Lanes`
    finished_counts: Any  # of threads, in the first entry of each row
    maxima: Any
    sums: Any
