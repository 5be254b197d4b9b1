"""Expand the pending members of a set of nodes with the discovery kernel."""

import copy
import functools
from collections.abc import Callable

import numpy as np

from costtogo.builder.implicit.label_sets import GrowingSet
from costtogo.builder.implicit.launcher import Launcher
from costtogo.builder.implicit.state_space import NodeCodec
from costtogo.builder.replay import explain_failure
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.jit.matrix_free.cpu_primitives import REGISTER_COUNT
from costtogo.frontend.jit.matrix_free.discovery_sink import DiscoveryData, GrowingView
from costtogo.frontend.jit.matrix_free.key_maps import SetView

_OVERFLOW_ROWS = 2**14
_EDGE_EXPONENT = 0.9  # the edge of a tail is the last tenth of its orders of magnitude


class Expander:
    """Runs `program`, and keeps the discovered `actions` and the totals of each phase."""

    def __init__(self, interpreter: Interpreter, program: Program, launcher: Launcher) -> None:
        signature = interpreter.signature
        self._interpreter, self._program, self._launcher = interpreter, program, launcher
        self.codec = NodeCodec(program.encodings, signature.noise_parts)
        self._fields = program.captured_values.read_fields(signature.problem, interpreter.tail)
        self._get_tables = functools.lru_cache(maxsize=1)(
            functools.partial(program.make_tables, interpreter)
        )
        self.has_failed = False  # in a state, which every rank learns at the same point
        self.actions = GrowingSet(program.encodings.action.width)
        shape = 1 + signature.noise_parts, REGISTER_COUNT
        self.maxima, self.sums = np.full(shape, -np.inf), np.zeros(shape, np.int64)

    def copy_totals(self) -> "Expander":
        """Return an expander that continues from this one's actions and totals."""
        result = copy.copy(self)
        result.actions = self.actions.copy_members()
        result.maxima, result.sums = self.maxima.copy(), self.sums.copy()
        return result

    def make_example_arguments(self) -> tuple:
        """Return arguments of the kernel that have the real types."""
        nodes = GrowingSet(self.codec.width)
        return self._fields, self._get_tables(0), self._make_data(nodes, nodes), -1, 0, False

    def _make_data(self, source: GrowingSet, target: GrowingSet) -> DiscoveryData:
        view = SetView(source.keys.to_key_map(), source.masks, source.masks, np.uint64(0), False)
        targets, actions = map(_make_growing_view, (target, self.actions))
        edge_probability = self._interpreter.tail**_EDGE_EXPONENT
        return DiscoveryData(view, source.expanded, targets, actions, edge_probability)

    def expand_nodes(
        self,
        source: GrowingSet,
        target: GrowingSet,
        k: int,
        phase: int,
        is_last: bool,
        callback: Callable[[], None],
    ) -> None:
        """Expand `source`, of stage `k` and `phase`, until no member is pending.

        `target` gets the successors, and may be `source`. `callback` follows each pass.
        """
        device, is_staged = self._launcher.device, self._interpreter.signature.is_staged
        tables = self._get_tables(k if is_staged and not is_last else 0)
        fields, tables = device.upload_arrays((self._fields, tables))
        while source.has_pending():
            data = device.upload_arrays(self._make_data(source, target))
            if source is target:  # a launch then also expands what it has just found
                data = data._replace(source=data.source._replace(masks=data.target.masks))
            pair_count, outcome_count = self.sums[phase, : discovery_sink.TERMINAL_COUNT]
            work = 64 * source.masks.size * 8 * float(outcome_count / max(pair_count, 1) + 1)
            partition = self._launcher.partition_words(range(source.masks.size + 1), work)
            arguments = fields, tables, data, phase - 1, k, is_last
            maxima, sums, failed_key = self._launcher.run_kernel(
                self._program, arguments, partition
            )
            if failed_key >= 0:
                rows = source.keys.decode_keys(np.array([failed_key]))
                (node,) = self.codec.decode_nodes(rows, phase)
                self.has_failed = True
                raise explain_failure(self._interpreter, node, k, is_last)
            np.maximum(self.maxima[phase], maxima, out=self.maxima[phase])
            self.sums[phase] += sums
            self._launcher.merge_bits(source.expanded, data.expanded)
            self._collect_members(target, data.target)
            self._collect_members(self.actions, data.actions)
            callback()

    def _collect_members(self, labels: GrowingSet, view: GrowingView) -> None:
        device, group = self._launcher.device, self._launcher.group
        self._launcher.merge_bits(labels.masks, view.masks)
        row_count = int(device.download_array(view.overflow_count)[0])
        size = min(row_count * labels.width, view.overflow.size)
        codes = device.download_array(view.overflow[:size]) if size else np.empty(0, np.int64)
        labels.insert_rows(group.concatenate_arrays(codes).reshape(-1, labels.width))


def _make_growing_view(labels: GrowingSet) -> GrowingView:
    """A box grows at once to cover what overflows. A hash table needs every new member listed."""
    row_count = max(_OVERFLOW_ROWS, labels.keys.size // 2 * labels.keys.is_hashed)
    overflow = np.empty(row_count * labels.width, np.int64)
    return GrowingView(
        labels.keys.to_key_map(), labels.masks, overflow, overflow.size, np.zeros(1, np.uint64)
    )
