"""The reachable states of a problem, and what discovery measured on their outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from costtogo.builder.implicit.label_sets import LabelSet
from costtogo.frontend.jit.label_inference import LabelEncodings
from costtogo.frontend.jit.matrix_free import discovery_sink
from costtogo.frontend.signature import ProblemSignature
from costtogo.model.labels import PostDecisionState


class NodeCodec(NamedTuple):
    """Encodes the nodes of each phase of a step, padded to one width.

    Phase 0 has the decision states. Phase i + 1 has the post-decision states before noise part i.
    """

    encodings: LabelEncodings
    noise_parts: int

    @property
    def width(self) -> int:
        return self.encodings.state.width - bool(self.noise_parts)

    def get_encoding(self, phase: int) -> Any:
        """Return the encoding of the labels in `phase`, without padding."""
        encoding = self.encodings.state
        return encoding.parts[min(phase, 1)] if self.noise_parts else encoding

    def encode_states(self, states: Sequence[Any]) -> np.ndarray:
        """Return the codes of decision states. Raise UncompilableError if one does not fit."""
        rows = self.get_encoding(0).encode(states)
        return np.pad(rows, ((0, 0), (0, self.width - rows.shape[1])))

    def decode_nodes(self, rows: np.ndarray, phase: int = 0) -> list[Any]:
        """Return the nodes in `phase` with the codes `rows`, as the interpreter takes them."""
        labels = self.get_encoding(phase).decode(rows)
        return [PostDecisionState(y, phase - 1) for y in labels] if phase else labels


@dataclass(frozen=True, eq=False)
class StateSpace:
    """The reachable nodes of `signature`, with infinite distributions truncated at mass `tail`."""

    signature: ProblemSignature
    tail: float
    codec: NodeCodec
    is_exact: bool  # as in `CapturedValues`
    # The nodes by stage and phase. There is one stage if all stages have the same nodes.
    layers: list[list[LabelSet]]
    actions: LabelSet
    # By phase, over all stages: the entries that `discovery_sink` names, and the expanded nodes.
    maxima: np.ndarray
    sums: np.ndarray
    node_counts: np.ndarray
    reads_tail: bool  # the compiled code creates truncated distributions
    is_truncated: bool  # any distribution is truncated

    @property
    def phase_count(self) -> int:
        return 1 + self.codec.noise_parts

    @property
    def has_stages(self) -> bool:
        """Whether each stage has its own states."""
        return len(self.layers) > 1

    def get_layer(self, k: int, phase: int = 0) -> LabelSet:
        """Return the nodes of stage `k` in `phase`. The phase after the last is the next stage."""
        k, phase = k + phase // self.phase_count, phase % self.phase_count
        return self.layers[k if self.has_stages else 0][phase]

    def estimate_outcomes(self, k: int, phase: int, is_greedy: bool = True) -> float:
        """Estimate the outcomes in a sweep of a layer, over all actions or one for each node."""
        pair_count, outcome_count = self.sums[phase, : discovery_sink.TERMINAL_COUNT]
        divisor = self.node_counts[phase] if is_greedy else pair_count
        return len(self.get_layer(k, phase)) * float(outcome_count / max(divisor, 1))

    def estimate_step_outcomes(self, is_greedy: bool) -> float:
        """Return the sum of `estimate_outcomes` over the phases of stage 0."""
        return sum(self.estimate_outcomes(0, phase, is_greedy) for phase in range(self.phase_count))
