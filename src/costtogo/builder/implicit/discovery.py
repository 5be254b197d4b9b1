"""Find the reachable states of a Problem, and validate every outcome, without storing any."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from costtogo.builder.implicit import sampling
from costtogo.builder.implicit.expansion import Expander
from costtogo.builder.implicit.label_sets import GrowingSet, LabelSet
from costtogo.builder.implicit.launcher import Launcher
from costtogo.builder.implicit.state_space import StateSpace
from costtogo.errors import ModelError, SizeLimitError
from costtogo.frontend.interpreter import InfiniteCostError, Interpreter
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.codegen import Program
from costtogo.frontend.jit.label_inference import LabelEncodings, LabelSample
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.jit.matrix_free.programs import DiscoveryProgram
from costtogo.frontend.jit.pipeline import Sink, compile_problem
from costtogo.frontend.jit.targets import Target
from costtogo.frontend.limits import iterate_components
from costtogo.frontend.signature import ProblemSignature
from costtogo.model.distributions import DEFAULT_TAIL_MASS, TailTruncation, truncate_tails
from costtogo.runtime import progress, resources

# A solve keeps two vectors of values and a policy on the device. With a horizon, the host keeps a
# value and an action for each state and stage.
BYTES_PER_STATE, BYTES_PER_STAGE_STATE = 18, 10
# Discovery beyond the horizon stops at this size, or at this multiple of the current size.
_EXTRA_STATES, _EXTRA_FACTOR = 5000, 4

type GrowthCheck = Callable[[int, int, int], bool]
"""Given a growing component's range, the outcomes and the hashed states, return False to stop."""


def discover_states(
    signature: ProblemSignature, launcher: Launcher, may_grow: GrowthCheck = lambda *_: True
) -> StateSpace:
    """Return the states that `signature` can reach.

    Infinite distributions are covered far beyond the default tail mass, or as far as the problem's
    methods succeed.
    """
    with truncate_tails(DEFAULT_TAIL_MASS) as truncation:
        interpreter = Interpreter(signature, DEFAULT_TAIL_MASS)
        sample = sampling.sample_labels(interpreter)
    tail = sampling.TAIL_MASSES[-1]
    if truncation.is_used:
        tail = sampling.choose_tail_mass(interpreter, sampling.select_evenly(sample.states, 3))
    while True:
        with truncate_tails(tail) as truncation:
            sink = _DiscoverySink(
                Interpreter(signature, tail), launcher, may_grow, sample, truncation
            )
            try:
                return compile_problem(signature, sink, launcher.device.target, on_failure="raise")
            except (SizeLimitError, InfiniteCostError):
                raise
            except ModelError:
                if tail == DEFAULT_TAIL_MASS or not (sink.is_truncated and sink.has_failed):
                    raise
        tail = sampling.TAIL_MASSES[tail < sampling.TAIL_MASSES[1]]


class _DiscoverySink(Sink[StateSpace]):
    program_class = DiscoveryProgram
    _reads_tail = False
    _expander: Any = None

    def __init__(
        self,
        interpreter: Interpreter,
        launcher: Launcher,
        may_grow: GrowthCheck,
        sample: LabelSample,
        truncation: TailTruncation,
    ) -> None:
        self._truncation = truncation
        self.interpreter, self._launcher, self._may_grow = interpreter, launcher, may_grow
        self._sample, self._signature = sample, interpreter.signature

    @property
    def is_truncated(self) -> bool:
        """Whether an infinite distribution has been read."""
        return self._truncation.is_used or self._reads_tail

    @property
    def has_failed(self) -> bool:
        """Whether the problem's methods have failed in a state. Other errors may be one rank's."""
        return self._expander is not None and self._expander.has_failed

    def sample_labels(self) -> LabelSample:
        return self._sample

    def make_program(
        self, signature: ProblemSignature, encodings: LabelEncodings, is_exact: bool, target: Target
    ) -> Program:
        return DiscoveryProgram.get_program(self._launcher.device, signature, encodings, is_exact)

    def bind_program(self, program: Program) -> tuple:
        self._program, self._reads_tail = program, program.reads_tail
        self._expander = Expander(self.interpreter, program, self._launcher)
        return self._expander.make_example_arguments()

    def run_interpreter(self) -> StateSpace:
        raise UncompilableError("matrix-free solving needs compiled methods.")

    def run_program(self) -> StateSpace:
        signature = self._signature
        self._phase_count = 1 + signature.noise_parts
        self._node_counts = np.zeros(self._phase_count, np.int64)
        self._finished_count = 0  # the states of earlier stages
        layers = self._make_layers()
        layers[0].insert_rows(self._expander.codec.encode_states([*(self.interpreter.start or ())]))
        title, is_quiet = f"Finding the states of {signature.name}", self._launcher.group.rank > 0
        with progress.report_progress(title, quiet=is_quiet) as self._task:
            if (horizon := signature.objective.horizon) is None:
                stages = [self._discover_closure(layers)]
            else:
                stages = self._discover_stages(layers, horizon)
        expander = self._expander
        return StateSpace(
            signature,
            self.interpreter.tail,
            expander.codec,
            self._program.captured_values.is_exact,
            stages,
            expander.actions.freeze_members(range(expander.actions.width)[::-1]),
            expander.maxima,
            expander.sums,
            self._node_counts,
            self._reads_tail,
            self.is_truncated,
        )

    def _make_layers(self) -> list[GrowingSet]:
        """Return a set for each phase. The first has the declared states."""
        codec = self._expander.codec
        layers = [GrowingSet(codec.width) for _ in range(self._phase_count)]
        layers[0].insert_rows(codec.encode_states(self.interpreter.declared_states))
        return layers

    def _discover_closure(self, layers: list[GrowingSet]) -> list[LabelSet]:
        while layers[0].has_pending():
            self._expand_step(layers, layers[0], 0)
        self._node_counts += list(map(len, layers))
        return self._freeze_layers(layers, layers[-1], 0)

    def _expand_step(self, layers: list[GrowingSet], next_states: GrowingSet, k: int) -> None:
        for phase, (source, target) in enumerate(zip(layers, [*layers[1:], next_states])):
            callback = functools.partial(self._check_size, target, phase + 1)
            self._expander.expand_nodes(source, target, k, phase, False, callback)

    def _discover_stages(self, layers: list[GrowingSet], horizon: int) -> list[list[LabelSet]]:
        """Return each stage's layers, or one stage if the states reachable at all are few more.

        Unless the methods take the stage, a stage also has the states of earlier ones.
        """
        is_staged, stages = self._signature.is_staged, [layers]
        while len(stages) <= horizon and (is_staged or layers[0].has_pending()):
            self._finished_count += len(layers[0])
            stages.append(layers := self._advance_stage(layers, len(stages) - 1))
        if not is_staged and (closure := self._try_closure(layers, horizon)):
            self._finished_count = horizon * len(closure[0])
            self._check_size(closure[0], 0)
            self._node_counts += list(map(len, closure))
            return [self._freeze_layers(closure, closure[-1], 0)]
        self._expand_horizon(layers[0], horizon)
        for stage in stages[:-1] if is_staged else stages[-2:-1]:
            self._node_counts += list(map(len, stage))
        predecessors = [None, *(stage[-1] for stage in stages)]
        stages[-1] = stages[-1][:1]
        return [self._freeze_layers(*pair, k) for k, pair in enumerate(zip(stages, predecessors))]

    def _advance_stage(self, layers: list[GrowingSet], k: int) -> list[GrowingSet]:
        """Expand the `layers` of stage `k`, and return those of the next stage."""
        if self._signature.is_staged:
            next_layers = self._make_layers()
            self._expand_step(layers, next_layers[0], k)
            return next_layers
        next_states = layers[0].copy_members(layers[0].masks)
        self._expand_step(layers, next_states, k)
        return [next_states, *(layer.copy_members() for layer in layers[1:])]

    def _try_closure(self, layers: list[GrowingSet], horizon: int) -> list[GrowingSet] | None:
        """Continue beyond the horizon, where the methods may fail. Return None if it is long."""
        max_count = max(_EXTRA_STATES, _EXTRA_FACTOR * len(layers[0]))
        expander, layers = self._expander, [layer.copy_members() for layer in layers]
        self._expander = expander.copy_totals()
        try:
            while len(layers[0]) <= max_count and layers[0].has_pending():
                layers = self._advance_stage(layers, 0)
            if not layers[0].has_pending():
                self._expand_horizon(layers[0], horizon)
                return layers
        except (ModelError, UncompilableError):
            if not self.has_failed:
                raise
        self._expander = expander
        return None

    def _expand_horizon(self, states: GrowingSet, horizon: int) -> None:
        """Validate the terminal reward of each of `states`."""
        states, unused = states.copy_members(np.zeros_like(states.masks)), GrowingSet(states.width)
        self._expander.expand_nodes(states, unused, horizon, 0, True, lambda: None)

    def _freeze_layers(
        self, layers: list[GrowingSet], predecessor: GrowingSet | None, k: int
    ) -> list[LabelSet]:
        """Freeze each layer, in the order of columns that suits the backups of the one before."""
        codec, frozen_layers = self._expander.codec, []
        for phase, (layer, previous) in enumerate(zip(layers, [predecessor, *layers])):
            nodes: list[Any] = []
            if previous is not None:
                members = previous.get_members()
                if members.keys.is_hashed:  # their order would depend on timing
                    members = previous.freeze_members(range(previous.width))
                rows = members.get_rows(members.sample_indices(sampling.SAMPLED_NODES))
                nodes = codec.decode_nodes(rows, (phase - 1) % self._phase_count)
            order = sampling.order_columns(self.interpreter, codec, nodes, max(0, k - (not phase)))
            frozen_layers.append(layer.freeze_members(order))
        return frozen_layers

    def _check_size(self, nodes: GrowingSet, phase: int) -> None:
        """Report progress, and raise SizeLimitError if the solve would not fit."""
        name, count = self._signature.name, len(nodes)
        self._task.update(0, note=f"{self._finished_count + count:,} states")
        outcome_count = int(self._expander.sums[:, discovery_sink.OUTCOME_COUNT].sum())
        extents = nodes.get_growing_extents()
        try:
            if not self._may_grow(int(extents.max()), outcome_count, count * nodes.keys.is_hashed):
                raise SizeLimitError(
                    f"{name} has over {count:,} states, and seems unbounded. If the size is "
                    "intended, pass matrix_free=True."
                )
            purpose = f"{name}, at {self._finished_count + count:,} states so far,"
            self._launcher.device.check_memory(BYTES_PER_STATE * count, purpose)
            resources.check_memory(BYTES_PER_STAGE_STATE * (self._finished_count + count), purpose)
        except SizeLimitError as error:
            if extents.any():
                encoding = self._expander.codec.get_encoding(phase % self._phase_count)
                (label,) = encoding.decode(np.zeros((1, nodes.width), np.int64))
                component, _ = [*iterate_components(label, "the state")][extents.argmax()]
                error.args = (f"{error} Is a cap on {component} missing? It keeps growing.",)
            raise
