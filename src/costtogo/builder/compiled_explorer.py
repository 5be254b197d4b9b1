"""State-space exploration with a compiled program, multithreaded while the frontier is wide."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from costtogo.builder.cross_check import cross_check_model
from costtogo.builder.exploration import Exploration, ExploredModel, explore_interpreted
from costtogo.builder.interpreted_explorer import InterpretedExplorer
from costtogo.builder.matrix_builder import BlockConsumer, StateBlock
from costtogo.builder.replay import explain_failure, list_labels
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import transition_sink
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.label_inference import LabelSample
from costtogo.frontend.jit.pipeline import Sink
from costtogo.frontend.jit.program_cache import find_programs
from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.frontend.jit.state_index import (
    ROW_COUNT,
    IndexCapacityError,
    IndexTable,
    StateIndexer,
    find_known_prefix,
    remap_new_indices,
)
from costtogo.frontend.limits import MAX_OUTCOMES_PER_STATE, Limits
from costtogo.frontend.signature import ProblemSignature
from costtogo.model.labels import strip_stage
from costtogo.model.sparse_mdp import Outcomes
from costtogo.runtime.memory import Arena
from costtogo.runtime.threads import get_thread_count, run_pipeline

# Outcomes per block: the maximum fits the cache; the minimum amortizes a thread's wake-up.
_BLOCK_OUTCOMES, _MIN_BLOCK_OUTCOMES = 150_000, 20_000
_MAX_BLOCKS_PER_THREAD = 8  # in one batch
_MAX_SAMPLED_STATES = 100_000


class ExplorationSink(Sink[ExploredModel]):
    """Builds the MDP of the reachable states. The first encodings fit the labels of `probe`."""

    def __init__(
        self, interpreter: Interpreter, limits: Limits, probe: InterpretedExplorer
    ) -> None:
        self.interpreter, self._limits, self._probe = interpreter, limits, probe

    def sample_labels(self) -> LabelSample:
        declared = LabelSample(self.interpreter.declared_states[:_MAX_SAMPLED_STATES])
        return declared.merge_sample(list_labels(self._probe))

    def bind_program(self, program: Program) -> tuple:
        self._explorer = CompiledExplorer(self.interpreter, program)
        return self._explorer.make_example_arguments()

    def run_program(self) -> ExploredModel:
        exploration = Exploration(self.interpreter, self._explorer, self._limits)
        model = exploration.build_model()
        cross_check_model(model, self.interpreter, exploration.matrix_builder.n_outcomes)
        return ExploredModel(model, self._explorer.program)

    def run_interpreter(self) -> ExploredModel:
        explorer = InterpretedExplorer(self.interpreter)
        return explore_interpreted(self.interpreter, explorer, self._limits)


def find_compiled_program(program: Program, interpreter: Interpreter) -> Program | None:
    """Return a program with the state encoding of `program`, compiled for `interpreter`."""
    for other in find_programs(interpreter.signature, type(program), program.target):
        if other.encodings.state == program.encodings.state:
            if other.is_compiled_for(CompiledExplorer(interpreter, other).make_example_arguments()):
                return other
    return None


class _ExpansionError(Exception):
    """Compiled code failed in the state whose index is the argument."""


class CompiledExplorer:
    """Explores with a compiled program. State indices are independent of the thread count."""

    is_compiled = True

    def __init__(self, interpreter: Interpreter, program: Program) -> None:
        signature = interpreter.signature
        self._interpreter, self.program = interpreter, program
        state, self._action_encoding, _ = program.encodings
        self._encoding = state.append_stage() if signature.is_staged else state
        self._fields = program.captured_values.read_fields(signature.problem, interpreter.tail)
        self._state_indexer = StateIndexer(self._encoding.width, has_bounding_box=True)
        self._action_indexer = StateIndexer(self._action_encoding.width, has_bounding_box=True)
        self._workers = [
            _Worker(self._state_indexer.width, self._action_indexer.width)
            for _ in range(get_thread_count())
        ]
        self._get_tables = functools.lru_cache(maxsize=1)(
            functools.partial(program.make_tables, interpreter)
        )
        self._outcomes_per_state = _BLOCK_OUTCOMES / 16
        self.expanded_count = 0

    @property
    def discovered_count(self) -> int:
        return len(self._state_indexer)

    def get_states(self) -> EncodedLabels:
        return EncodedLabels(self._state_indexer.rows, self._encoding)

    def get_actions(self) -> list[Any]:
        return self._action_encoding.decode(self._action_indexer.rows)

    def roll_back(self, expanded_count: int, discovered_count: int) -> None:
        self.expanded_count = expanded_count
        self._state_indexer.truncate_rows(discovered_count)

    def add_states(self, states: Sequence[Any], k: int) -> np.ndarray:
        codes = self.program.encodings.state.encode(states)
        if self._interpreter.signature.is_staged:
            codes = np.column_stack([codes, np.full(len(codes), k)])
        return self._state_indexer.index_rows(codes)

    def load_codes(self, codes: np.ndarray) -> None:
        """Replace the known states by the encoded states `codes` of an explored model."""
        self._state_indexer.load_rows(codes)

    def make_example_arguments(self) -> tuple:
        """Return arguments of `expand_states` that have the real types and an empty state range."""
        lookup = transition_sink.StateLookup.from_tables(
            self._state_indexer.table, self._state_indexer.table, 0
        )
        return self._fields, self._workers[0].buffer, self._get_tables(0), lookup, 0, 0, 0, False

    def expand_batch(
        self, end: int, k: int, is_last: bool, consume: BlockConsumer | None = None
    ) -> list[StateBlock]:
        """Expand the next batch of states below `end` at stage `k`.

        Passes each block to `consume` or, if that is None, returns at most one block per thread.
        """
        frontier = range(self.expanded_count, min(end, self.discovered_count))
        useful_thread_count = int(len(frontier) * self._outcomes_per_state) // _MIN_BLOCK_OUTCOMES
        threads = max(1, min(len(self._workers), useful_thread_count, len(frontier)))
        is_staged = self._interpreter.signature.is_staged
        stage = self._get_tables(k if is_staged and not is_last else 0), k, is_last
        idle_workers, blocks = self._workers[:threads], []

        def process_span(span: range) -> Iterator[None]:
            worker, (states, actions) = idle_workers.pop(), self._snapshots
            block = self._expand_span(
                worker, span, states if threads > 1 else None, actions, *stage
            )
            yield
            if block is None:
                raise _ExpansionError(span.start + worker.state_count)
            indices = self._commit_block(worker, block)
            write_block = consume(block) if consume else None
            if not consume:
                blocks.append(block)
            yield
            if indices is not None:
                _remap_successors(block, int(states.size[ROW_COUNT]), indices)
            if write_block:
                write_block()
                idle_workers.append(worker)

        if threads == 1:  # the span may extend to the states that it discovers
            spans = iter([range(frontier.start, min(end, frontier.start + self._block_length))])
        else:
            spans = self._split_frontier(
                frontier, threads, _MAX_BLOCKS_PER_THREAD if consume else 1
            )
        self._take_snapshots()
        try:
            run_pipeline(map(process_span, spans), threads)
        except _ExpansionError as error:
            state = error.args[0]
        else:
            return blocks
        raise explain_failure(self._interpreter, strip_stage(self.get_states()[state]), k, is_last)

    @property
    def _block_length(self) -> int:
        return max(1, int(_BLOCK_OUTCOMES / self._outcomes_per_state))

    def _split_frontier(self, frontier: range, threads: int, round_count: int) -> Iterator[range]:
        """Yield up to `round_count` spans per thread, each sized by the latest block."""
        max_length = -(-len(frontier) // threads)
        for _ in range(threads * round_count):
            if span := frontier[: min(max_length, self._block_length)]:
                frontier = frontier[len(span) :]
                yield span

    def _take_snapshots(self) -> None:
        self._snapshots = self._state_indexer.take_snapshot(), self._action_indexer.take_snapshot()

    def _commit_block(self, worker: "_Worker", block: StateBlock) -> np.ndarray | None:
        """Index the new labels of the next `block`. Return the indices of its private states."""
        new_rows = worker.new_states.rows
        indices = self._state_indexer.index_rows(new_rows) if len(new_rows) else None
        worker.index_new_actions(self._action_indexer, block.action)
        self._take_snapshots()
        self.expanded_count += worker.state_count
        self._outcomes_per_state = max(
            block.n_outcomes / worker.state_count, self._outcomes_per_state / 64
        )
        return indices

    def _expand_span(
        self,
        worker: "_Worker",
        span: range,
        known_states: IndexTable | None,
        known_actions: IndexTable,
        tables: tuple,
        k: int,
        is_last: bool,
    ) -> StateBlock | None:
        """Expand `span`. Return None if compiled code fails, at offset `worker.state_count`.

        States that the snapshot `known_states` lacks get private indices. If it is None, new states
        go directly into the shared index.
        """
        worker.reset_buffer(len(span))
        new_states, offset = self._state_indexer, 0
        if known_states:
            new_states, offset = worker.new_states, int(known_states.size[ROW_COUNT])
        last_full_state = None  # the state at which the index was last full
        while True:
            begin = span.start + worker.state_count
            lookup = transition_sink.StateLookup.from_tables(
                known_states or new_states.table, new_states.table, offset
            )
            arguments = self._fields, worker.buffer, tables, lookup, begin, span.stop, k, is_last
            try:
                self.program.module.expand_states(arguments)
                return worker.make_block(self._interpreter.signature, known_actions)
            except transition_sink.BufferCapacityError:
                if not worker.grow_buffer():
                    return None
            except IndexCapacityError:
                new_states.reserve_rows(
                    len(new_states) if last_full_state == worker.state_count else 1
                )
                last_full_state = worker.state_count
            except Exception:
                return None


def _remap_successors(block: StateBlock, first_new_index: int, indices: np.ndarray) -> None:
    """Replace a worker's private indices of new states by the shared `indices`, in place."""
    successors = block.merged.rows.indices.view()
    successors.flags.writeable = True
    remap_new_indices(successors, first_new_index, indices)
    if block.outcomes is not None:
        remap_new_indices(block.outcomes.indices, first_new_index, indices)


class _Worker:
    """One thread's transition buffer, and an index of the new states that it discovered."""

    def __init__(self, state_width: int, action_width: int) -> None:
        self._widths = state_width, action_width
        self.buffer = transition_sink.allocate_buffer(0, 0, *self._widths)
        self.new_states = StateIndexer(state_width)
        self._arena = Arena()  # holds the current block

    @property
    def state_count(self) -> int:
        return int(self.buffer.committed[transition_sink.STATE_COUNT])

    def reset_buffer(self, state_count: int) -> None:
        """Clear the buffer, and ensure capacity for `state_count` states."""
        if state_count > self.buffer.terminal_reward.size:
            capacity = max(2 * _BLOCK_OUTCOMES, self.buffer.target.size)
            self.buffer = transition_sink.allocate_buffer(2 * state_count, capacity, *self._widths)
        self.buffer.committed[:] = 0
        self.new_states.truncate_rows(0)
        self._arena.release_arrays()

    def grow_buffer(self) -> bool:
        """Double the outcome capacity. Return False if the current state exceeds the limit."""
        old_buffer = self.buffer
        if (
            old_buffer.target.size - int(old_buffer.committed[transition_sink.OUTCOME_COUNT])
            > MAX_OUTCOMES_PER_STATE
        ):
            return False
        self.buffer = transition_sink.allocate_buffer(
            old_buffer.terminal_reward.size, 2 * old_buffer.target.size, *self._widths
        )
        transition_sink.copy_committed(old_buffer, self.buffer, self._widths[1])
        return True

    def make_block(self, signature: ProblemSignature, actions: IndexTable) -> StateBlock:
        """Convert the committed contents of the buffer to a block of the model.

        `index_new_actions` must complete it, since the snapshot `actions` may lack some.
        """
        buffer, allocate = self.buffer, self._arena.allocate_array
        pair_counts = buffer.pair_count[: self.state_count]
        pair_count = int(buffer.committed[transition_sink.PAIR_COUNT])
        codes = buffer.action_codes[: pair_count * self._widths[1]].reshape(pair_count, -1)
        action = allocate(pair_count, np.int32)
        # The pairs that take an action, unless all do.
        self._action_pairs: np.ndarray | None = None
        if not pair_counts.all():
            has_action, pair_counts = pair_counts > 0, np.maximum(pair_counts, 1)
            self._action_pairs = np.flatnonzero(np.repeat(has_action, pair_counts))
            codes = codes[self._action_pairs]
        indices = action[: len(codes)].view(np.uint32)
        known_count = find_known_prefix(actions, codes, indices)
        if self._action_pairs is not None:
            action = np.full(pair_count, -1, np.int32)
            action[self._action_pairs] = indices
        self._unindexed_codes = codes[known_count:]
        outcomes = Outcomes.from_arrays(
            buffer.indptr[: pair_count + 1], buffer.target, buffer.probability, buffer.reward
        )
        terminal_reward = buffer.terminal_reward[: pair_counts.size]
        return StateBlock.from_outcomes(
            pair_counts, terminal_reward, action, outcomes, signature, allocate
        )

    def index_new_actions(self, actions: StateIndexer, action: np.ndarray) -> None:
        """Set the block's `action` from the first pair whose action was not in `actions`."""
        if count := len(self._unindexed_codes):
            pairs = (
                slice(-count, None) if self._action_pairs is None else self._action_pairs[-count:]
            )
            action[pairs] = actions.index_rows(self._unindexed_codes)
