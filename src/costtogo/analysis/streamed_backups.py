"""One-step lookahead from blocks of implicit states, by the stored builder's explorer.

Only one block's transitions are in memory at a time. None of the solver's kernels is used.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from costtogo.builder.exploration import Explorer
from costtogo.builder.implicit.labels import ImplicitLabels
from costtogo.builder.interpreted_explorer import InterpretedExplorer
from costtogo.builder.matrix_builder import StateBlock
from costtogo.builder.replay import explain_failure
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.model.labels import Labels, strip_stage

_BLOCK_OUTCOMES, _FIRST_BLOCK_STATES, _MAX_BLOCK_GROWTH = 600_000, 16, 4


class _Phase(NamedTuple):
    """The pairs of consecutive nodes. `P` has a column for each node that is known at the end."""

    nodes: slice
    P: Any
    rewards: np.ndarray
    gross_rewards: np.ndarray


class BlockTransitions:
    """The transitions of the states `indices` at stage `k`, through any post-decision states.

    `explorer` must have those states and no others.
    """

    def __init__(
        self, interpreter: Interpreter, explorer: Explorer, indices: np.ndarray, k: int
    ) -> None:
        signature = interpreter.signature
        self.indices, self._interpreter, self._explorer, self._k = indices, interpreter, explorer, k
        self._is_last = k == signature.objective.horizon
        spans, phase_blocks = [], []
        for _ in range(1 + signature.noise_parts):
            if explorer.expanded_count < explorer.discovered_count:
                spans.append(slice(explorer.expanded_count, explorer.discovered_count))
                phase_blocks.append(self._expand_nodes(explorer.discovered_count))
        self._node_count = explorer.discovered_count
        self._phases = list(map(self._join_blocks, spans, phase_blocks))
        self.outcome_count = sum(block.n_outcomes for blocks in phase_blocks for block in blocks)
        self.roundoff = sum(max(b.merged.roundoff for b in blocks) for blocks in phase_blocks)
        self.pair_counts, self.terminal_rewards, self.pair_actions = (
            np.concatenate([getattr(block, name) for block in phase_blocks[0]])
            for name in ("pair_counts", "terminal_reward", "action")
        )
        self.pair_counts = self.pair_counts.astype(np.int64)
        self.first_pairs = np.cumsum(self.pair_counts) - self.pair_counts
        self.is_terminal = self.pair_actions[self.first_pairs] < 0
        self.actions = explorer.get_actions()
        self.rewards = self._sum_backward(np.zeros(self._node_count), lambda p: p.rewards)
        self.gross_rewards = self._sum_backward(
            np.zeros(self._node_count), lambda p: p.gross_rewards
        )
        self._state_nodes = np.r_[: indices.size, explorer.expanded_count : self._node_count]

    def _expand_nodes(self, end: int) -> list[StateBlock]:
        explorer, blocks = self._explorer, []
        while (node := explorer.expanded_count) < end:
            for block in explorer.expand_batch(end, self._k, self._is_last):
                if (pair := block.merged.invalid_pair) is not None:
                    node += int(np.searchsorted(np.cumsum(block.pair_counts), pair, "right"))
                    label = strip_stage(explorer.get_states()[node])
                    raise explain_failure(self._interpreter, label, self._k, self._is_last)
                node += block.pair_counts.size
                blocks.append(copy.deepcopy(block))  # the next batch reuses its memory
        return blocks

    def _join_blocks(self, nodes: slice, blocks: list[StateBlock]) -> _Phase:
        rows = [block.merged.rows for block in blocks]
        indptr = np.append(0, np.cumsum(np.concatenate([np.diff(r.indptr) for r in rows])))
        probabilities = np.concatenate([r.probability for r in rows])
        targets = np.concatenate([r.indices for r in rows]).view(np.int32)
        shape = indptr.size - 1, self._node_count
        P = csr_array((probabilities, targets, indptr.astype(np.int32)), shape)
        P.eliminate_zeros()
        gross_rewards = [
            np.abs(m.reward) + (m.reward_cancellation if m.reward_cancellation.size else 0.0)
            for m in (block.merged for block in blocks)
        ]
        rewards = np.concatenate([block.merged.reward for block in blocks])
        return _Phase(nodes, P, rewards, np.concatenate(gross_rewards))

    def _sum_backward(
        self, node_values: np.ndarray, get_rewards: Callable[[_Phase], Any] = lambda _: 0.0
    ) -> np.ndarray:
        for phase in self._phases[:0:-1]:  # a post-decision state has one pair
            node_values[phase.nodes] = get_rewards(phase) + phase.P @ node_values
        return get_rewards(self._phases[0]) + self._phases[0].P @ node_values

    def compute_expectation(self, state_values: np.ndarray) -> np.ndarray:
        """Return each pair's sum of probability (or rate) times the next state's value.

        `state_values` has an entry for each of `find_next_states`.
        """
        node_values = np.zeros(self._node_count)
        node_values[self._state_nodes] = state_values
        return self._sum_backward(node_values)

    @functools.cached_property
    def _next_states(self) -> Labels:
        labels, signature = self._explorer.get_states(), self._interpreter.signature
        if not isinstance(labels, EncodedLabels):
            return Labels([*map(strip_stage, labels.get_labels(self._state_nodes))])
        if signature.noise_parts:
            labels = labels.select_decision_states(self._state_nodes)
        if signature.is_staged:
            return EncodedLabels(labels.codes[:, :-1], labels.encoding.parts[0])
        return labels

    def find_next_states(self, states: ImplicitLabels, k: int) -> np.ndarray:
        """Return the index at stage `k` of `states`, or -1, of each state that the block knows."""
        return states.find_in_stage(self._next_states, k)


type ExplorerLoader = Callable[[EncodedLabels, int], Explorer]
"""Returns an explorer that has only the given states, at the given stage, none of them expanded."""


def load_interpreted(interpreter: Interpreter, states: EncodedLabels, k: int) -> Explorer:
    """The `ExplorerLoader` that runs the methods in Python."""
    explorer = InterpretedExplorer(interpreter)
    explorer.add_states(states[:], k)
    return explorer


def load_compiled(
    interpreter: Interpreter, explorer: Any, states: EncodedLabels, k: int
) -> Explorer:
    """The `ExplorerLoader` that reuses a `CompiledExplorer`."""
    signature, encoding = interpreter.signature, explorer.program.encodings.state
    first_column = bool(signature.noise_parts)  # the phase comes first
    explorer.roll_back(0, explorer.discovered_count)
    codes = np.zeros((len(states), encoding.width + signature.is_staged), np.int64)
    if (encoding.parts[0] if signature.noise_parts else encoding) == states.encoding:
        codes[:, first_column : first_column + states.encoding.width] = states.codes
    else:
        codes[:, : encoding.width] = encoding.encode(states[:])
    codes[:, encoding.width :] = k
    explorer.load_codes(codes)
    return explorer


def iterate_blocks(
    interpreter: Interpreter, load_explorer: ExplorerLoader, states: ImplicitLabels, k: int
) -> Iterator[BlockTransitions]:
    """Cover the `states` of stage `k` with blocks that have about the same number of outcomes."""
    layer, begin, size = states.layers[k if states.stages else 0], 0, _FIRST_BLOCK_STATES
    while begin < len(layer):
        indices = np.arange(begin, begin := min(begin + size, len(layer)))
        codes = layer.get_rows(indices)[:, : states.encoding.width]
        explorer = load_explorer(EncodedLabels(codes, states.encoding), k)
        yield (block := BlockTransitions(interpreter, explorer, indices, k))
        size = min(_MAX_BLOCK_GROWTH * size, 1 + size * _BLOCK_OUTCOMES // block.outcome_count)
