"""Models and solutions in a .ctg archive.

A solution's archive includes its model. Loading validates every array, because the kernels do no
bounds checking.
"""

__lazy_modules__ = ["costtogo.io.matrix_free_archive"]

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from costtogo.errors import ModelError
from costtogo.io import label_encoding
from costtogo.io.archive_entries import (
    decode_kind,
    decode_objective,
    decode_request,
    decode_start,
    encode_objective,
    encode_request,
)
from costtogo.io.container import (
    MATRIX_FREE_KIND,
    check_invariant,
    is_index_array,
    read_archive,
    write_archive,
)
from costtogo.io.matrix_free_archive import decode_solution, write_solution
from costtogo.io.solver_state import KIND as SOLVER_STATE_KIND
from costtogo.model.mdp import MDP
from costtogo.model.objective import (
    get_sense_sign,
)
from costtogo.model.properties import Property, parse_property
from costtogo.model.sparse_mdp import Outcomes, SparseMDP, StateActionIndex, TransitionMatrix
from costtogo.model.validation import check_process
from costtogo.solvers.bellman.error_bounds import ValueBounds
from costtogo.solvers.request import SolverResult
from costtogo.solvers.results.solution import Solution

# The stored keys are part of the format: each is a literal, never derived from a Python name.
_VALUE_KEYS = ("values", "lower", "upper", "policy")


def write_ctg(model_or_solution: MDP | Solution, stream: IO[bytes]) -> None:
    """Write `model_or_solution` to `stream` as a .ctg archive."""
    model = (
        model_or_solution.model if isinstance(model_or_solution, Solution) else model_or_solution
    )
    if isinstance(model_or_solution, Solution) and model.is_matrix_free:
        write_solution(model_or_solution.matrix_free_result, stream)
        return
    model.check_unchanged()
    process, (states, codes) = model.process, label_encoding.encode_labels(model.states)
    header: dict[str, Any] = {
        "sense": model.sense,
        "name": model.name,
        "note": model.note,
        "clock": model.kind.step_rate if model.kind.is_continuous else None,
        "shock_scale": model.kind.shock_size,
        "question": model.applied_property.to_keywords() if model.applied_property else {},
        "endless": str(model.nontermination_reward),
        "states": states,
        "actions": label_encoding.encode_labels(model.actions)[0],
        "objective": encode_objective(model.objective),
        "roundoff": process.roundoff,
        "state_labels": list(model.state_labels),
        "reward_models": None if model.reward_models is None else list(model.reward_models),
    }
    arrays: dict[str, Any] = {
        "first": process.pairs.state_indptr,
        "reward": process.pairs.reward,
        "row": process.pairs.row,
        "start": process.rows.indptr,
        "target": process.rows.indices,
        "probability": process.rows.probability,
        "lag": process.rows.data_offset,
        "cancelled": process.reward_cancellation,
        "action": model.action_of_pair,
        "final": model.terminal_reward,
        "ends_in": model.terminal_copy_labels,
        "codes": codes,
        "start_states": model.start and model.start.states,
        "start_chances": model.start and model.start.probabilities,
        "stages": model.stages and np.array([(s.start, s.stop) for s in model.stages]),
    }
    if process.outcomes is not None:
        arrays["outcome_start"] = process.outcomes.indptr
        arrays["outcome_target"] = process.outcomes.indices
        arrays["outcome_probability"] = process.outcomes.probability
        arrays["outcome_reward"] = process.outcomes.reward
    arrays |= {f"label_{i}": array for i, array in enumerate(model.state_labels.values())}
    arrays |= {f"reward_{i}": array for i, array in enumerate((model.reward_models or {}).values())}
    if isinstance(model_or_solution, Solution):
        header["solution"] = encode_request(model_or_solution)
        stage_bounds: Sequence[ValueBounds] = model_or_solution.solved.tables
        arrays["values"] = np.concatenate([bounds.values for bounds in stage_bounds])
        arrays["lower"] = np.concatenate([bounds.lower for bounds in stage_bounds])
        arrays["upper"] = np.concatenate([bounds.upper for bounds in stage_bounds])
        arrays["policy"] = np.concatenate([bounds.policy for bounds in stage_bounds])
        arrays["bias"] = model_or_solution.solved.bias and model_or_solution.solved.bias()
    write_archive(header, arrays, stream)


def read_ctg(source: Path | bytes, **options: Any) -> Any:
    """Read a model, solution or learner from `source`. Only a learner accepts `options`."""
    with read_archive(source) as (header, arrays):
        if "learner" in header:
            from costtogo.io import checkpoint

            return checkpoint.restore_checkpoint(header["learner"], arrays, **options)
        for name in options:
            raise ModelError(f"the option {name!r} applies only to a learner, and this is not one")
        if header.get("kind") == SOLVER_STATE_KIND:
            raise ModelError(
                "it is the checkpoint of a solve, and not a solution. Pass it as checkpoint= (or "
                "--checkpoint) to the same solve, and save the result"
            )
        if header.get("kind") == MATRIX_FREE_KIND:
            return decode_solution(header, arrays)
        model = _decode_model(header, arrays)
        return (
            _decode_solution(model, header["solution"], arrays) if "solution" in header else model
        )


def _decode_property(entry: dict[str, Any]) -> Property | None:
    if "reach" in entry:  # it may also name the reward model that was selected before
        return parse_property(reach=entry["reach"], sense=entry["sense"])
    return parse_property(**entry) if entry else None


def _decode_model(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> MDP:
    pairs = StateActionIndex.from_arrays(arrays["first"], arrays["reward"], arrays["row"])
    rows = TransitionMatrix.from_arrays(
        arrays["start"], arrays["target"], arrays["probability"], arrays["lag"]
    )
    outcomes = None
    if "outcome_start" in arrays:
        outcomes = Outcomes.from_arrays(
            arrays["outcome_start"],
            arrays["outcome_target"],
            arrays["outcome_probability"],
            arrays["outcome_reward"],
        )
    reward_cancellation = arrays["cancelled"].astype(float)
    sparse_mdp = SparseMDP(pairs, rows, float(header["roundoff"]), reward_cancellation, outcomes)
    check_process(sparse_mdp)
    states = label_encoding.decode_labels(header["states"], arrays.get("codes"))
    actions = label_encoding.decode_labels(header["actions"], None)
    state_count = sparse_mdp.n_states
    pair_actions = arrays["action"]
    terminal_reward = arrays["final"].astype(float)
    ends_in = arrays["ends_in"]
    check_invariant(
        len(states)
        and len(states) + ends_in.size == state_count
        and is_index_array(ends_in, 0, len(states)),
        "'states' and 'ends_in' must label all states",
    )
    check_invariant(
        pair_actions.size == sparse_mdp.n_pairs and is_index_array(pair_actions, -1, len(actions)),
        "'action' must hold one action index per pair",
    )
    check_invariant(
        terminal_reward.shape in ((0,), (state_count,)),
        "'final' must be empty or have one value per state",
    )
    start, stages, reward_models = decode_start(arrays, len(states)), None, None
    objective = decode_objective(header["objective"])
    if "stages" in arrays:
        stages = tuple(range(*bounds) for bounds in arrays["stages"].tolist())
        check_invariant(
            is_index_array(arrays["stages"].ravel(), 0, state_count + 1)
            and len(stages) - 1 == objective.horizon,
            "'stages' must hold horizon + 1 ranges of states",
        )
    state_labels = {
        str(name): arrays[f"label_{i}"] for i, name in enumerate(header["state_labels"])
    }
    check_invariant(
        all(is_index_array(indices, 0, state_count) for indices in state_labels.values()),
        "'label_*' must hold state indices",
    )
    if header["reward_models"] is not None:
        reward_models = {
            str(name): arrays[f"reward_{i}"].astype(float)
            for i, name in enumerate(header["reward_models"])
        }
        check_invariant(
            all(
                r.shape == pair_actions.shape and np.isfinite(r).all()
                for r in reward_models.values()
            ),
            "'reward_*' must hold one finite value per pair",
        )
    get_sense_sign(header["sense"])
    return MDP(
        states=states,
        actions=actions,
        sense=header["sense"],
        objective=objective,
        process=sparse_mdp,
        action_of_pair=pair_actions,
        start=start,
        terminal_reward=terminal_reward,
        stages=stages,
        name=str(header["name"]),
        terminal_copy_labels=ends_in,
        kind=decode_kind(header),
        nontermination_reward=float(header["endless"]),
        state_labels=state_labels,
        reward_models=reward_models,
        applied_property=_decode_property(header["question"]),
        note=str(header["note"]),
    )


def _decode_solution(model: MDP, entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> Solution:
    objective = decode_objective(entry["objective"])
    state_indptr = model.process.pairs.state_indptr
    stage_count = 1 if objective.horizon is None else objective.horizon + 1
    check_invariant(
        stage_count <= arrays["values"].size + len(model.stages or ()),
        "'values' must cover every stage",
    )
    stage_ranges = model.stages or [range(model.process.n_states)] * stage_count
    stage_ends = np.cumsum([len(stage) for stage in stage_ranges])
    check_invariant(
        len(stage_ranges) == stage_count
        and all(arrays[name].shape == (stage_ends[-1],) for name in _VALUE_KEYS),
        "the values, bounds and policy must cover every state",
    )
    columns = (
        np.split(arrays[name].astype(dtype), stage_ends[:-1])
        for name, dtype in zip(_VALUE_KEYS, (float, float, float, np.uint32))
    )
    stage_bounds = [
        ValueBounds(values=values, lower=lower, upper=upper, policy=policy)
        for values, lower, upper, policy in zip(*columns)
    ]
    for bounds, stage in zip(stage_bounds, stage_ranges):
        stage_indptr = state_indptr[stage.start : stage.stop + 1]
        check_invariant(
            np.all((stage_indptr[:-1] <= bounds.policy) & (bounds.policy < stage_indptr[1:])),
            "'policy' must select a feasible action in each state",
        )
    bias = (
        arrays["bias"].astype(float).reshape(stage_ends[-1])
        if objective.criterion == "average"
        else None
    )
    return Solution(
        decode_request(model, entry),
        SolverResult(stage_bounds, entry["iterations"], None if bias is None else bias.copy),
    )
