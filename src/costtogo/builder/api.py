"""Build the MDP of a Problem: interpreted if it is small, JIT-compiled otherwise."""

import contextlib
import functools
import sys
from dataclasses import replace
from typing import Any

from costtogo.builder.continuous_states import has_real_states
from costtogo.builder.exploration import Exploration, ExploredModel, explore_interpreted
from costtogo.builder.interpreted_explorer import InterpretedExplorer
from costtogo.builder.post_decision import PostDecisionComposition
from costtogo.builder.tail_probing import TailInterpreter, probe_tails
from costtogo.builder.tail_truncation import (
    ModelSource,
    Truncation,
    widen_until_negligible,
)
from costtogo.errors import ModelError
from costtogo.frontend.interpreter import Interpreter
from costtogo.frontend.jit.program_cache import has_programs
from costtogo.frontend.limits import Limits, UnboundedModelError
from costtogo.frontend.parameters import override_settings
from costtogo.frontend.signature import ProblemSignature
from costtogo.model.distributions import DEFAULT_TAIL_MASS, truncate_tails
from costtogo.model.kinds.continuous_time import check_no_horizon, uniformize_process
from costtogo.model.labels import PostDecisionState
from costtogo.model.mass_functions import UNDERFLOW
from costtogo.model.mdp import MDP
from costtogo.model.objective import Objective, parse_objective_settings
from costtogo.model.problem import ContinuousTime, Problem
from costtogo.runtime.jit_budget import BUILD_OUTCOMES, BUILD_STATES
from costtogo.runtime.validation import validate_real


def build(
    problem: Problem,
    *,
    horizon: float | None = None,
    discount: float | None = None,
    criterion: str | None = None,
    compiled: bool | None = None,
    max_states: int | None = None,
    max_transitions: int | None = None,
) -> MDP:
    """Build the explicit MDP of the states that `problem` can reach.

    `horizon`, `discount` and `criterion` override the problem's attributes. `compiled=True`
    compiles the problem or raises a ModelError with the reason, and `compiled=False` interprets
    it; both give the same model. Raises ModelError above `max_states` (default 10 million) or
    `max_transitions` (default 250 million). The defaults are divided by 10 when interpreting.
    """
    limits = Limits(max_states, max_transitions)
    return build_from_signature(
        make_signature(problem, horizon, discount, criterion), limits, compiled
    )


def build_from_signature(
    signature: ProblemSignature,
    limits: Limits,
    compiled: bool | None = None,
    strategy: "BuildStrategy | None" = None,
) -> MDP:
    """Build the MDP of a problem signature within `limits`.

    The support of truncated distributions is widened until the omitted rewards are negligible.
    `compiled` is as in `build`.
    """
    for name, limit in zip(("max_states", "max_transitions"), limits):
        if limit is not None:
            validate_real(limit, name, "[1, inf]")
    check_enumerable(signature)
    build_at = functools.partial(
        _build_truncated, limits, compiled, strategy or BuildStrategy(), signature
    )
    return widen_until_negligible(build_at(DEFAULT_TAIL_MASS, UNDERFLOW), build_at)


def check_enumerable(signature: ProblemSignature) -> None:
    """Raise UnboundedModelError if the states of `signature` are continuous."""
    if hasattr(signature.problem, "state_bounds") and has_real_states(signature):
        raise UnboundedModelError(
            f"{signature.name}'s states are continuous, so they cannot be enumerated. Solve it "
            "on a grid, with costtogo.approximate.solve_on_grid."
        )


def _build_truncated(
    limits: Limits,
    compiled: bool | None,
    strategy: "BuildStrategy",
    signature: ProblemSignature,
    tail: float,
    limit: float,
    is_thorough: bool = False,
) -> MDP:
    """Build with infinite tails truncated at mass `tail`, and probe them down to `limit`."""
    with truncate_tails(tail) as tail_truncation:
        interpreter = TailInterpreter(signature, tail)
        explored = strategy.explore_problem(interpreter, limits, compiled)
        node_model, program = explored = _complete_stages(explored, interpreter, limits)
    composition = (
        strategy.make_composition(node_model, signature.noise_parts, limits)
        if signature.noise_parts
        else None
    )
    model = composition.apply_to(node_model) if composition else node_model
    if signature.is_continuous:
        process, kind = uniformize_process(model.process)
        model = replace(model, process=process, kind=kind)
    is_read_by_problem = tail_truncation.is_used or bool(program and program.reads_tail)
    if not (
        is_read_by_problem
        or interpreter.has_truncated_noise
        or interpreter.truncated_start is not None
    ):
        return model
    omitted, limit = probe_tails(explored, interpreter, limit, is_read_by_problem, is_thorough)
    if omitted is None and tail == DEFAULT_TAIL_MASS:
        return model  # the methods are undefined on omitted outcomes
    source = ModelSource(
        signature, functools.partial(_build_truncated, limits, compiled, BuildStrategy())
    )
    # Differences within one `roundoff` are not recorded, and recorded ones may add another.
    relative_tolerance = model.process.roundoff
    process = model.process
    arrays = (
        process.pairs.reward,
        process.rows.indices,
        process.rows.probability,
        model.terminal_reward,
    )
    return replace(
        model,
        process=replace(model.process, roundoff=3 * relative_tolerance),
        truncation=Truncation(
            tail, limit, omitted, relative_tolerance, composition, source, arrays
        ),
    )


class BuildStrategy:
    """The steps of a build. A subclass may override them to reuse work between builds."""

    def explore_problem(
        self, interpreter: Interpreter, limits: Limits, compiled: bool | None
    ) -> ExploredModel:
        """Return the MDP of the reachable states, including post-decision states."""
        return explore_problem(interpreter, limits, compiled)

    def make_composition(self, nodes: MDP, parts: int, limits: Limits) -> PostDecisionComposition:
        """Return the transformation that eliminates the post-decision states of `nodes`."""
        return PostDecisionComposition(nodes, parts, limits)


class EarlyStopStrategy(BuildStrategy):
    """Raises LargeModelError as soon as the model promises to be large."""

    def explore_problem(
        self, interpreter: Interpreter, limits: Limits, compiled: bool | None
    ) -> ExploredModel:
        # Under the other criteria, a stored solve is the faster one for as long as it fits.
        factor = 1 if interpreter.signature.objective.criterion == "average" else 6
        return explore_problem(interpreter, limits._replace(early_stop_factor=factor), compiled)


def get_objective(problem: Any) -> Objective:
    """Return the objective that the attributes of `problem` specify."""
    if not isinstance(problem, Problem):
        is_class = isinstance(problem, type) and issubclass(problem, Problem)
        hint = f" Make an instance: {problem.__name__}()." if is_class else ""
        hint += " A plant is solved by costtogo.control.solve." * hasattr(problem, "as_env")
        raise ModelError(f"model must be a costtogo.Problem or an MDP, got {problem!r:.80}.{hint}")
    settings = (getattr(problem, name, None) for name in ("horizon", "discount", "criterion"))
    objective, rate = parse_objective_settings(*settings), getattr(problem, "discount_rate", None)
    has_discount_rate = isinstance(problem, ContinuousTime) and rate is not None
    return objective.apply_discount_rate(rate) if has_discount_rate else objective


def make_signature(problem: Any, horizon: Any, discount: Any, criterion: Any) -> ProblemSignature:
    """Return the signature of `problem`, with `horizon`, `discount` and `criterion` overridden."""
    objective = get_objective(problem).apply_overrides(horizon, discount, criterion)
    if isinstance(problem, ContinuousTime):
        check_no_horizon(objective)
    settings = {"horizon": objective.horizon, "discount": objective.discount}
    overrides = {"horizon": horizon, "discount": discount}
    changes = {n: v for n, v in settings.items() if overrides[n] is not None and v is not None}
    return ProblemSignature(override_settings(problem, changes), objective)


class _JitThresholdReached(Exception):
    """Stops interpretation when the model is large enough to compile."""


def explore_problem(
    interpreter: Interpreter, limits: Limits, compiled: bool | None
) -> ExploredModel:
    """Explore the reachable states, including post-decision states.

    With `compiled=None`, interpret until the JIT budget is exhausted and then compile. If
    compilation fails, emit a SlowModelWarning and interpret.
    """

    def check_size(exploration: Exploration) -> None:
        state_count = probe.discovered_count
        outcome_count = exploration.matrix_builder.n_outcomes * state_count / probe.expanded_count
        if BUILD_STATES.is_exhausted(state_count) or BUILD_OUTCOMES.is_exhausted(outcome_count):
            raise _JitThresholdReached

    signature, probe = interpreter.signature, InterpretedExplorer(interpreter)
    if compiled is False:
        return explore_interpreted(interpreter, probe, limits)
    if has_programs(signature):
        from costtogo.builder.compiled_explorer import ExplorationSink
        from costtogo.frontend.jit.pipeline import run_cached_program

        sink = ExplorationSink(interpreter, limits, probe)
        if explored := run_cached_program(signature, sink):
            return explored
    initial_states = max(interpreter.declared_states, list(interpreter.start or ()), key=len)
    if BUILD_STATES.is_exhausted(len(initial_states)):
        probe.add_states(initial_states[:: len(initial_states) // 100], 0)
        probe.expand_batch(100, 0, is_last=False)
    else:
        with contextlib.suppress(_JitThresholdReached):
            explored = explore_interpreted(interpreter, probe, limits, check_size)
            if not compiled:
                return explored
    from costtogo.builder.compiled_explorer import ExplorationSink
    from costtogo.frontend.jit.pipeline import compile_problem

    sink = ExplorationSink(interpreter, limits, probe)
    return compile_problem(signature, sink, on_failure="raise" if compiled else "warn")


def _complete_stages(
    explored: ExploredModel, interpreter: Interpreter, limits: Limits
) -> ExploredModel:
    """Extend a small stage-dependent model to every state at every stage, if that succeeds."""
    model, max_states = explored.model, int(BUILD_STATES.limit)
    if not interpreter.signature.is_staged or model.stages is None:
        return explored
    if model.n_states > max_states:
        return explored
    labels = [label.x for label in model.states if type(label.x) is not PostDecisionState]
    states = list(dict.fromkeys(labels))
    growth = len(states) * len(model.stages) / len(labels)
    relative_size = max(model.n_states / max_states, model.n_transitions / BUILD_OUTCOMES.limit)
    if growth > 1 and growth * relative_size <= 1:
        interpreter.declared_states = states
        limits = Limits(min(limits.max_states or sys.maxsize, 4 * max_states))
        with contextlib.suppress(ModelError):
            exploration = Exploration(interpreter, InterpretedExplorer(interpreter), limits)
            return ExploredModel(exploration.build_model())
    return explored
