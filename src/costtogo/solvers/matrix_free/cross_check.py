"""Cross-check a matrix-free result against the interpreter, in a sample of states."""

import numpy as np

from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.solvers.matrix_free.lookahead import InterpretedLookahead
from costtogo.solvers.request import SolverResult

_STATE_COUNT = 4
_MARGIN = 1e-9  # relative to the terms of a Q-value


class _OtherActions:
    def __init__(self, action: object) -> None:
        self._action = action

    def __contains__(self, action: object) -> bool:
        return action != self._action


def cross_check_result(model: ImplicitMDP, result: SolverResult, interpreter: Interpreter) -> None:
    """Raise ModelError unless a sampled state's action has the Q-value that the bounds imply."""
    horizon = model.horizon
    for k in [0] if horizon is None else sorted({0, horizon - 1}) * (horizon > 0):
        layer = model.states.layers[k if model.stages else 0]
        table, next_table = result.tables[k], result.tables[k + (horizon is not None)]
        indices = layer.sample_indices(_STATE_COUNT)
        for index, x in zip(indices, model.states.encoding.decode(layer.get_rows(indices))):
            if model.action_indices[table.policy[index]] < 0:
                continue
            action = model.get_entry_action(table.policy[index])
            lookahead = InterpretedLookahead(model, interpreter, x, k, _OtherActions(action))
            low, high = table.lower[index], table.upper[index]
            if (h := result.relative_values) is None:
                bounds = next_table.lower, next_table.upper
                q_low, q_high = (lookahead.compute_q(side.__getitem__) for side in bounds)
            else:
                q_low, q_high = (lookahead.compute_q(h.__getitem__, gain) for gain in (high, low))
                low = high = h[index]
            next_values = next_table.values if h is None else h
            size = lookahead.compute_q(lambda i, v=next_values: np.abs(v[i]))  # type: ignore[misc]
            margin = _MARGIN * np.nan_to_num(np.abs(size) + np.abs(q_high), posinf=0.0)
            is_violated = (q_low - margin > high) | (q_high + margin < low)
            if lookahead.actions != [action] or is_violated.any():
                raise ModelError(
                    f"At {interpreter.describe_location(x, k, action)}, the compiled methods do "
                    "not give Python's result. Pass matrix_free=False to interpret them."
                )
