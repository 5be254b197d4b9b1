"""Cross-check a sample of a compiled model's states against the interpreter."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.state_encoding import EncodedLabels
from costtogo.frontend.jit.state_index import find_extreme_rows
from costtogo.model.labels import PostDecisionState, StagedState
from costtogo.model.mdp import MDP

_MIN_STATES, _MIN_PAIRS = 4, 8
# The interpreter is a few hundred times slower, so this fraction adds about 10% to the build time.
_CHECKED_FRACTION = 1 / 2000
_MIN_OUTCOMES, _MAX_OUTCOMES = 300, 100_000


def cross_check_model(model: MDP, interpreter: Interpreter, n_outcomes: int) -> None:
    """Check a sample of the states of `model`, and those where a component is extreme.

    Raises UncompilableError on a mismatch. `n_outcomes` is the work of the build.
    """
    assert isinstance(model.states, EncodedLabels)
    outcome_budget = min(max(_MIN_OUTCOMES, _CHECKED_FRACTION * n_outcomes), _MAX_OUTCOMES)
    state_count = max(_MIN_STATES, int(model.n_states * outcome_budget / n_outcomes))
    max_pairs = max(_MIN_PAIRS, int(model.process.n_pairs * outcome_budget / n_outcomes))
    min_states, max_states = find_extreme_rows(model.states.codes)
    extremes = [*max_states.tolist(), *min_states.tolist()]
    states = sorted(
        {*extremes[:state_count], *model.sample_states(max(2, state_count - len(extremes)))}
    )
    for sample in _iterate_samples(model, np.array(states), max_pairs):
        if not _matches_interpreter(sample, interpreter):
            location = interpreter.describe_location(sample.x, sample.k)
            raise UncompilableError(
                f"at {location}, the compiled methods do not give Python's result."
            )


class _Sample(NamedTuple):
    """One state of the compiled model: all its actions, and the transitions of some of them."""

    x: Any
    k: int
    is_last: bool
    terminal_reward: float | None
    actions: list[Any]
    # by action position: next states, probabilities, expected reward
    rows: dict[int, tuple[list[Any], list[float], float]]


def _iterate_samples(model: MDP, states: np.ndarray, max_pairs: int) -> Iterator[_Sample]:
    """Yield a sample for each of `states`. Labels are decoded in bulk, which is faster."""
    pairs, stages = model.process.pairs, model.stages
    spans = list(
        map(range, pairs.state_indptr[states].tolist(), pairs.state_indptr[states + 1].tolist())
    )
    selected_positions = [_select_evenly(len(span), max_pairs) for span in spans]
    selected_pairs = np.array(
        [
            span[position]
            for span, positions in zip(spans, selected_positions)
            for position in positions
        ]
    )
    start, target, probability, _ = model.process.rows.select_rows(
        pairs.get_row_indices(selected_pairs)
    )
    labels, probabilities = model.states.get_labels(target), probability.tolist()
    entries = itertools.starmap(slice, itertools.pairwise(start.tolist()))
    rows = (
        (labels[e], probabilities[e], r)
        for e, r in zip(entries, pairs.reward[selected_pairs].tolist())
    )
    for state, label, span, positions in zip(
        states.tolist(), model.states.get_labels(states), spans, selected_positions
    ):
        x, k = label if isinstance(label, StagedState) else (label, 0)
        is_last = stages is not None and (len(stages) == 1 or state >= stages[-2].stop)
        terminal_reward = model.terminal_reward[state] if model.terminal_reward.size else None
        action_indices = model.action_of_pair[span.start : span.stop]
        state_rows = {position: next(rows) for position in positions}
        if action_indices[0] >= 0:
            yield _Sample(
                x, k, is_last, terminal_reward, model.actions.get_labels(action_indices), state_rows
            )
        elif type(x) is PostDecisionState:
            yield _Sample(x, k, is_last, terminal_reward, [None], state_rows)
        else:
            yield _Sample(x, k, is_last, terminal_reward, [], {})


def _select_evenly(size: int, max_count: int) -> Sequence[int]:
    """Return up to `max_count` evenly spaced indices in `range(size)`, including both ends."""
    return (
        range(size)
        if size <= max_count
        else [n * (size - 1) // (max_count - 1) for n in range(max_count)]
    )


def _matches_interpreter(sample: _Sample, interpreter: Interpreter) -> bool:
    (x, k, is_last, terminal_reward, actions, rows), signature = sample, interpreter.signature
    skipped = {u for position, u in enumerate(actions) if position not in rows}
    pairs, expected_terminal_reward = interpreter.expand_state(x, k, is_last, skipped)
    if not (
        terminal_reward is None
        or math.isnan(expected_terminal_reward)
        or math.isclose(expected_terminal_reward, terminal_reward)
    ):
        return False
    if [u for u, _ in pairs] != actions:
        return False
    for position, (labels, probabilities, expected_reward) in rows.items():
        outcomes = pairs[position][1]
        total = 1.0 if signature.is_continuous else sum([p for p, _, _ in outcomes])
        row: dict = collections.defaultdict(float)
        for p, y, _ in outcomes:
            row[y] += p / total
        next_stage = interpreter.get_next_stage(x, k)
        if labels != (
            [StagedState(y, next_stage) for y in row] if signature.is_staged else list(row)
        ):
            return False
        if not all(map(math.isclose, row.values(), probabilities)):
            return False
        terms = [p * reward / total for p, _, reward in outcomes]
        if not abs(sum(terms) - expected_reward) <= 1e-9 * sum(map(abs, terms)):
            return False
    return True
