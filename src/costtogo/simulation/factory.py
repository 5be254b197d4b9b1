"""`make_env`, and the choice between the tabular and the generative simulator."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np

from costtogo.builder.api import build_from_signature, make_signature
from costtogo.builder.continuous_states import has_real_states
from costtogo.builder.converters.gymnasium_table import convert_environment
from costtogo.builder.property_reduction import apply_property
from costtogo.errors import ModelError, SizeLimitError
from costtogo.frontend.limits import Limits
from costtogo.model.mdp import MDP
from costtogo.model.objective import parse_objective_settings
from costtogo.model.properties import RewardSelection
from costtogo.simulation.environment import ModelEnv, get_model_env
from costtogo.simulation.generative_simulator import GenerativeSimulator
from costtogo.simulation.protocols import is_environment, is_environment_factory
from costtogo.simulation.tabular_simulator import TabularSimulator
from costtogo.solvers.api import resolve_objective, to_explicit_mdp
from costtogo.solvers.results.solution import Solution

# The generative simulator is a fallback, so enumeration stops at this fraction of `build`'s limits.
_LIMIT_DIVISOR = 10


def make_env(
    model: Any,
    *,
    observe: str = "state",
    infeasible: str = "error",
    max_episode_steps: float | None = None,
    render_mode: str | None = None,
    **options: Any,
) -> Any:
    """Create a Gymnasium environment for a Problem, an MDP, a plant or a toy-text environment.

    `observe` is "state", "number" (the state's index in the model) or "vector" (of floats).
    `infeasible="nearest"` takes the nearest feasible action instead of raising an error.
    `max_episode_steps` truncates an episode. It defaults to 1,000 if no state is terminal, and
    otherwise to the larger of 10,000 and ten per state. `render_mode` may be "rgb_array". The other
    `options` are those of `make_simulator`.
    """
    if is_environment_factory(model):
        limit = {} if max_episode_steps is None else {"max_episode_steps": max_episode_steps}
        return model.as_env(**limit, **options, render_mode=render_mode)
    if isinstance(model, gym.Env):
        model, time_limit = convert_environment(model, parse_objective_settings(None, None, None))
        max_episode_steps = time_limit if max_episode_steps is None else max_episode_steps
    simulator = make_simulator(model, **options)
    return ModelEnv(simulator, observe, infeasible, max_episode_steps, render_mode)


def make_simulator(
    model: Any,
    *,
    horizon: float | None = None,
    discount: float | None = None,
    criterion: str | None = None,
    reward: str | None = None,
    listed: bool | None = None,
    max_states: int | None = None,
    max_transitions: int | None = None,
    actions: Any = None,
    clock: float | None = None,
) -> TabularSimulator | GenerativeSimulator:
    """Create the simulator of `model`. The objective's parameters are as in `solve`.

    A Problem's states are enumerated, up to `max_states` (a million) and `max_transitions` (25
    million outcomes), or a tenth of those if it cannot be compiled. Beyond that, or with
    `listed=False`, it is simulated from its methods. Then `actions` may give the action space, and
    `clock` the uniformization rate in continuous time; trial episodes infer both by default.
    """
    objective = resolve_objective(model, horizon, discount, criterion)
    if isinstance(model, MDP):
        if listed is False:
            raise ModelError("listed=False requires a Problem, got an MDP. Omit `listed`.")
        return TabularSimulator(
            apply_property(to_explicit_mdp(model, objective), RewardSelection(reward)), objective
        )
    signature = make_signature(model, horizon, discount, criterion)
    if listed or (listed is None and not has_real_states(signature)):
        signature.keeps_outcomes = not signature.is_continuous
        try:
            limits = Limits(max_states, max_transitions, 1 if listed else _LIMIT_DIVISOR)
            simulator = TabularSimulator(
                apply_property(build_from_signature(signature, limits), RewardSelection(reward)),
                objective,
            )
            simulator.signature = signature
            return simulator
        except SizeLimitError:
            if listed:
                raise
    return GenerativeSimulator(signature, actions, clock)


def choose_simulator_options(policies: Collection[Any]) -> dict[str, Any]:
    """Return the options of `make_simulator` that avoid a build, if a policy is matrix-free.

    In continuous time the methods run interpreted, so a model that fits is still built.
    """
    solutions = [p for p in policies if isinstance(p, Solution) and p.matrix_free_result]
    if not solutions or any(isinstance(p, np.ndarray | list | tuple) for p in policies):
        return {}
    model = solutions[0].matrix_free_result.model
    if not model.kind.is_continuous:
        return {"listed": False}
    limits = Limits(limit_divisor=_LIMIT_DIVISOR)
    is_large = limits.find_exceeded_limit(model.n_states, model.n_pairs, is_compiled=True)
    return {"listed": False, "clock": model.kind.step_rate} if is_large else {}


def make_generative_simulator(model: Any, **objective: Any) -> GenerativeSimulator:
    """Return the generative simulator of `model`, which is a Problem or its environment."""
    if (base_env := get_model_env(model)) and base_env.observe == "state":
        if isinstance(base_env.simulator, GenerativeSimulator):
            return base_env.simulator
        if base_env.simulator.signature:
            return GenerativeSimulator(base_env.simulator.signature)
    if isinstance(model, MDP) or is_environment(model):
        raise ModelError(
            f"This needs a Problem, or an environment that observes its states, got {model!r:.60}."
        )
    return GenerativeSimulator(
        make_signature(model, *map(objective.get, ("horizon", "discount", "criterion")))
    )
