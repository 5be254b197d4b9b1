"""Run a kernel on a set of states, shared between the ranks of a process group."""

import functools
import math
from collections.abc import Callable

import numpy as np

from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.matrix_free.device import Device, DeviceArray, Totals
from costtogo.runtime.process_group import ProcessGroup

# Ranks take turns over this many slices, since the work per state varies along the keys.
_SLICES_PER_RANK, _MAX_SLICES = 16, 1024
_MIN_SHARED_SECONDS = 0.002  # the least work in a slice that is worth its launch


class Launcher:
    """A `device` in each rank of `group`. Every rank holds all arrays, and computes its share."""

    def __init__(self, device: Device, group: ProcessGroup) -> None:
        self.device, self.group = device, group
        # The ranks' devices may differ, but their partitions must not.
        (self._launch_outcomes,) = group.reduce_array(np.array([device.launch_outcomes]), "MAX")

    def partition_words(self, offsets: np.ndarray | range, outcome_count: float) -> np.ndarray:
        """Return word boundaries: a row for each launch, in which rank r runs from column r on.

        `offsets` has the work before each word, and ends with the total. A launch takes about a
        second at most, so that an interrupt is prompt.
        """
        rank_count, word_count = self.group.size, len(offsets) - 1
        seconds = outcome_count / (self._launch_outcomes * rank_count)
        balancing_count = min(_SLICES_PER_RANK, seconds / _MIN_SHARED_SECONDS) * (rank_count > 1)
        slice_count = min(math.ceil(max(seconds, balancing_count, 1)), _MAX_SLICES)
        boundaries = np.arange(slice_count * rank_count + 1) * offsets[-1]
        boundaries //= slice_count * rank_count
        if not isinstance(offsets, range):
            boundaries = offsets.searchsorted(boundaries)
        boundaries[-1] = word_count
        return np.lib.stride_tricks.sliding_window_view(boundaries, rank_count + 1)[::rank_count]

    def run_kernel(
        self,
        program: Program,
        arguments: tuple,
        partition: np.ndarray,
        callback: Callable[[], None] = lambda: None,
    ) -> Totals:
        """Launch `program` on this rank's words of `partition`. Return the totals of all ranks."""
        group, launches = self.group, []
        for begin, end in partition[:, group.rank : group.rank + 2].tolist():
            launches.append(self.device.launch_kernel(program, arguments, range(begin, end)))
            if launches[-1].failed_key >= 0:
                break
            callback()
        maxima, sums, failed_key = functools.reduce(Totals.merge_totals, launches)
        maxima = group.reduce_array(np.append(maxima, failed_key), "MAX")
        return Totals(maxima[:-1], group.reduce_array(sums, "SUM"), int(maxima[-1]))

    def share_results(self, array: DeviceArray, boundaries: np.ndarray) -> None:
        """Give all ranks the entries of `array` that each has computed, as `boundaries` shows."""
        if self.group.size > 1:
            contents = self.device.download_array(array)
            self.group.share_slices(contents, boundaries.tolist())
            self.device.write_array(array, contents)

    def merge_bits(self, masks: np.ndarray, device_masks: DeviceArray) -> None:
        """Overwrite the host's `masks` with the union of every rank's `device_masks`."""
        contents = self.group.reduce_array(self.device.download_array(device_masks), "BOR")
        if contents is not masks:
            masks[:] = contents
