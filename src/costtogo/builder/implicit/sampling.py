"""Interpreted samples of a problem's outcomes, which guide the discovery of its states."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from costtogo.builder.implicit.state_space import NodeCodec
from costtogo.builder.replay import raise_located_error
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter, Outcome, validate_label
from costtogo.frontend.jit import UncompilableError
from costtogo.frontend.jit.label_inference import LabelSample
from costtogo.model.distributions import DEFAULT_TAIL_MASS, truncate_tails
from costtogo.model.labels import PostDecisionState
from costtogo.model.mass_functions import UNDERFLOW

SAMPLED_NODES = 8
_SAMPLED_STEPS, _SAMPLED_ACTIONS, _SAMPLED_OUTCOMES = 3, 4, 16
# The tail masses to cover. The second is always covered, and a later one if its outcomes are few.
TAIL_MASSES = (DEFAULT_TAIL_MASS, DEFAULT_TAIL_MASS**2, 1e-80, 1e-160, UNDERFLOW)
_MAX_TAIL_GROWTH, _FREE_OUTCOMES = 8, 1000


def select_evenly[T](items: Sequence[T], count: int) -> Sequence[T]:
    """Return about `count` evenly spaced `items`, ending with the last."""
    return items[:: -max(1, len(items) // count)][::-1]


def iterate_pairs(
    interpreter: Interpreter, node: Any, k: int, action_count: int
) -> Iterator[tuple[Any, Iterator[Outcome]]]:
    """Yield about `action_count` actions of `node`, with their outcomes; none if it is terminal."""
    terminal = interpreter.signature.terminal
    if type(node) is PostDecisionState:
        yield None, interpreter.iterate_outcomes(node, None, k)
    elif not (terminal and terminal.call(node, None, None, k)):
        actions = list(itertools.islice(interpreter.list_actions(node, k), 10_000))
        for u in select_evenly(actions, action_count):
            yield u, interpreter.iterate_outcomes(node, u, k)


def _list_successors(interpreter: Interpreter, node: Any, k: int) -> tuple[list[Any], list[Any]]:
    """Return some actions of `node`, and a list of the first successors of each."""
    actions, successors = [], []
    for u, outcomes in iterate_pairs(interpreter, node, k, _SAMPLED_ACTIONS):
        first_outcomes = list(itertools.islice(outcomes, _SAMPLED_OUTCOMES))
        if first_outcomes and first_outcomes[-1][2] > -np.inf:
            actions.append(validate_label(u, "action"))
            successors.append([validate_label(y, "state") for _, y, _ in first_outcomes])
    return actions * (type(node) is not PostDecisionState), successors


def sample_labels(interpreter: Interpreter) -> LabelSample:
    """Return the initial states, and some labels of the first steps."""
    signature = interpreter.signature
    initial_states = [*(interpreter.start or ()), *select_evenly(interpreter.declared_states, 1000)]
    try:
        nodes = [validate_label(x, "state") for x in initial_states]
    except ModelError as error:
        raise ModelError(f"In {signature.name}.states: {error}") from None
    states, actions = list(nodes), []
    step_count = min(_SAMPLED_STEPS, signature.objective.horizon or _SAMPLED_STEPS)
    for k, _ in itertools.product(range(step_count), range(1 + signature.noise_parts)):
        frontier, nodes = select_evenly(nodes, SAMPLED_NODES), []
        for node in frontier:
            try:
                node_actions, successors = _list_successors(interpreter, node, k)
            except Exception:
                raise_located_error(interpreter, node, k, is_last=False)
                raise
            actions += node_actions
            nodes += itertools.chain(*successors)
        states += (nodes := list(dict.fromkeys(nodes)))
    return LabelSample(states, actions)


def choose_tail_mass(interpreter: Interpreter, nodes: Sequence[Any]) -> float:
    """Return the least of `TAIL_MASSES` at which the outcomes of `nodes` stay few enough."""

    def count_outcomes(tail: float, limit: int) -> int:
        with truncate_tails(tail):
            pairs = (pair for node in nodes for pair in iterate_pairs(interpreter, node, 0, 1))
            return max((len(list(itertools.islice(o, limit + 1))) for _, o in pairs), default=0)

    tail = TAIL_MASSES[1]
    with contextlib.suppress(Exception):  # discovery reports it, or covers less
        limit = max(_FREE_OUTCOMES, _MAX_TAIL_GROWTH * count_outcomes(DEFAULT_TAIL_MASS, 10**5))
        for wider_tail in TAIL_MASSES[2:]:
            if count_outcomes(wider_tail, limit) > limit:
                break
            tail = wider_tail
    return tail


def order_columns(
    interpreter: Interpreter, codec: NodeCodec, nodes: Sequence[Any], k: int
) -> list[int]:
    """Order the columns of the successors of `nodes`, by how often consecutive ones differ there.

    With that order of keys, a backup reads values that are close together in memory.
    """
    change_counts = np.zeros(codec.width, int)
    for node in nodes:
        groups = _list_successors(interpreter, node, k)[1]
        if all(len(successors) == 1 for successors in groups):  # compare the actions instead
            groups = [[*itertools.chain(*groups)]]
        for successors in groups:
            with contextlib.suppress(UncompilableError):
                rows = codec.encodings.state.encode(successors)[:, -codec.width :]
                change_counts += np.count_nonzero(np.diff(rows, axis=0), axis=0)
    return np.argsort(-change_counts, kind="stable").tolist()
