"""A matrix-free solution in a .ctg archive: its sets of states, values and policy, but no model.

Loading validates every array, because compiled lookups do no bounds checking.
"""

import functools
import math
from typing import IO, Any, NoReturn

import numpy as np

from costtogo.builder.implicit import bit_sets
from costtogo.builder.implicit.key_spaces import BoxKeys, HashKeys, KeySpace
from costtogo.builder.implicit.label_sets import LabelSet
from costtogo.builder.implicit.labels import ImplicitLabels
from costtogo.builder.implicit.model import ImplicitMDP
from costtogo.builder.implicit.slices import iterate_ranges
from costtogo.errors import ModelError
from costtogo.frontend.jit.matrix_free.backup_sink import TERMINAL
from costtogo.io import archive_entries, label_encoding
from costtogo.io.container import (
    MATRIX_FREE_KIND,
    MATRIX_FREE_VERSION,
    check_invariant,
    is_index_array,
    write_archive,
)
from costtogo.model.distributions import DEFAULT_TAIL_MASS
from costtogo.model.objective import get_sense_sign
from costtogo.solvers.matrix_free.results import MatrixFreeSolution
from costtogo.solvers.matrix_free.tables import CompactTable, ErrorRadius
from costtogo.solvers.request import SolverResult

type _Arrays = dict[str, np.ndarray]


def write_solution(solution: MatrixFreeSolution, stream: IO[bytes]) -> None:
    """Write `solution` to `stream`, without copying its arrays."""
    model, tables = solution.model, solution.solved.tables
    header = {
        "version": MATRIX_FREE_VERSION,
        "kind": MATRIX_FREE_KIND,
        "sense": model.sense,
        "name": model.name,
        "clock": model.kind.step_rate if model.kind.is_continuous else None,
        "shock_scale": 0.0,
        "variable_names": model.variable_names,
        "tail": model.tail,
        "pair_count": model.n_pairs,
        "layout": label_encoding.encode_layout(model.states.encoding),
        "boxes": [_encode_box(layer.keys) for layer in model.states.layers],
        "actions": label_encoding.encode_labels(model.actions)[0],
        "solution": archive_entries.encode_request(solution),
    }
    arrays: dict[str, Any] = {
        "action_indices": model.action_indices,
        "start_states": model.start and model.start.states,
        "start_chances": model.start and model.start.probabilities,
        "radii": np.array([table.radius for table in tables], float),
        "relative_values": solution.solved.relative_values,
    }
    for k, layer in enumerate(model.states.layers):
        arrays[f"members_{k}"] = layer.masks
        if isinstance(layer.keys, HashKeys):
            arrays[f"codes_{k}"] = layer.keys.decode_keys(slice(None))  # type: ignore[arg-type]
    for k, table in enumerate(tables):  # all states share one gain, and none acts at the horizon
        arrays[f"values_{k}"] = table.values[: 1 if solution.criterion == "average" else None]
        arrays[f"policy_{k}"] = None if k == solution.horizon else table.policy
    write_archive(header, arrays, stream)


def _encode_box(keys: KeySpace) -> dict[str, list[int]] | None:
    if isinstance(keys, HashKeys):
        return None
    parts = {"low": keys.low, "high": keys.high, "order": keys.order}
    return {name: list(map(int, part)) for name, part in parts.items()}


def decode_solution(header: dict[str, Any], arrays: _Arrays) -> MatrixFreeSolution:
    """Return the solution that `write_solution` wrote. It shares the memory of `arrays`."""
    model = _decode_model(header, arrays)
    table_count = 1 if model.horizon is None else model.horizon + 1
    radii = _get_array(arrays, "radii", [np.float64], (table_count, 3))
    check_invariant(
        np.isfinite(radii).all() and radii[:, :2].min() >= 0, "'radii' must be finite and >= 0"
    )
    tables = [
        _decode_table(model, arrays, k, ErrorRadius(*r)) for k, r in enumerate(radii.tolist())
    ]
    solved = SolverResult(tables, int(header["solution"]["iterations"]))
    if model.criterion == "average":
        h = _get_array(arrays, "relative_values", [np.float64], (model.n_states,))
        check_invariant(np.isfinite([h.min(), h.max()]).all(), "'relative_values' must be finite")
        solved = solved._replace(
            bias=functools.partial(_reject_bias, model.name), relative_values=h
        )
    request = archive_entries.decode_request(model, header["solution"])
    return MatrixFreeSolution(request, solved, None)


def _reject_bias(name: str) -> NoReturn:
    raise ModelError(
        f"The bias needs the problem {name}, which a saved matrix-free solution does not contain. "
        "Solve or evaluate the problem itself."
    )


def _get_array(arrays: _Arrays, name: str, dtypes: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    array = arrays[name]
    check_invariant(
        array.dtype in dtypes and array.shape == shape,
        f"{name!r} must be {np.dtype(dtypes[0])} of shape {shape}",
    )
    return array


def _decode_model(header: dict[str, Any], arrays: _Arrays) -> ImplicitMDP:
    objective = archive_entries.decode_objective(header["solution"]["objective"])
    encoding = label_encoding.decode_layout(header["layout"])
    layers = [_decode_layer(box, arrays, k) for k, box in enumerate(header["boxes"])]
    check_invariant(
        len(layers) in (1, (objective.horizon or 0) + 1)
        and len(layers[0])
        and all(layer.keys.width >= encoding.width for layer in layers),
        "'boxes' must hold the states of one stage or of each",
    )
    actions = label_encoding.decode_labels(header["actions"], None)
    action_indices = arrays["action_indices"]
    check_invariant(
        action_indices[TERMINAL] == -1 and is_index_array(action_indices[1:], 0, len(actions)),
        "'action_indices' must hold -1, then action indices",
    )
    check_invariant(0 < header["tail"] <= DEFAULT_TAIL_MASS, "'tail' must be a small probability")
    check_invariant(not header["shock_scale"], "'shock_scale' must be 0")
    get_sense_sign(header["sense"])
    state_name, action_name = map(str, header["variable_names"])
    return ImplicitMDP(
        int(header["pair_count"]),
        action_indices,
        states=ImplicitLabels(layers, encoding),
        actions=actions,
        sense=header["sense"],
        objective=objective,
        start=archive_entries.decode_start(arrays, len(layers[0])),
        name=str(header["name"]),
        kind=archive_entries.decode_kind(header),
        variable_names=(state_name, action_name),
        tail=float(header["tail"]),
    )


def _decode_layer(box: Any, arrays: _Arrays, k: int) -> LabelSet:
    keys = _decode_hashed_keys(arrays.pop(f"codes_{k}")) if box is None else _decode_box(box)
    masks = _get_array(arrays, f"members_{k}", [np.uint64], (bit_sets.count_words(keys.size),))
    check_invariant(
        int(masks[-1]).bit_length() <= keys.size - 64 * (masks.size - 1),
        f"'members_{k}' must have no bit beyond its keys",
    )
    return LabelSet(keys, masks)


def _decode_box(entry: dict[str, Any]) -> BoxKeys:
    low, high, order = entry["low"], entry["high"], entry["order"]
    check_invariant(
        all(type(code) is int and abs(code) < 2**63 for code in (*low, *high, *order))
        and sorted(order) == list(range(len(low)))
        and all(begin <= end for begin, end in zip(low, high, strict=True)),
        "a box must have integer bounds, and an order of its columns",
    )
    return BoxKeys(low, high, order)


def _decode_hashed_keys(rows: np.ndarray) -> HashKeys:
    check_invariant(
        rows.dtype == np.int64 and rows.ndim == 2 and rows.size, "'codes_*' must be an int64 matrix"
    )
    keys = HashKeys(rows)
    check_invariant(
        all(np.array_equal(keys.find_keys(rows[i]), i) for i in iterate_ranges(len(rows))),
        "'codes_*' must have distinct rows",
    )
    return keys


def _decode_table(model: ImplicitMDP, arrays: _Arrays, k: int, radius: ErrorRadius) -> CompactTable:
    count = len(model.get_stage_states(k))
    shape = (1 if model.criterion == "average" else count,)
    values = _get_array(arrays, f"values_{k}", [np.float64], shape)
    check_invariant(values.max(initial=0) < math.inf, f"'values_{k}' must have no NaN or +inf")
    if k == model.horizon:
        policy = np.broadcast_to(np.uint16(TERMINAL), count)
    else:
        policy = _get_array(arrays, f"policy_{k}", [np.uint16, np.uint32], (count,))
        check_invariant(
            policy.max(initial=0) < model.action_indices.size,
            f"'policy_{k}' must index 'action_indices'",
        )
    return CompactTable(np.broadcast_to(values, count), policy, radius)
