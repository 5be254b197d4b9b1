"""What a result's values mean, and which of them to show: shared by summaries and plots."""

from typing import Any

from costtogo.model.properties import RewardSelection
from costtogo.runtime.formatting import format_label
from costtogo.solvers.results.solution import Solution
from costtogo.solvers.results.values import START, Values


def resolve_start_state(result: Values, x: Any) -> tuple[Any, str]:
    """Return the state whose value is reported, and its description.

    It is `x` if given, else the initial state or distribution, else the state with index 0.
    """
    start = result.model.start
    if x is START and start is not None and start.states.size > 1:
        return START, "the random start"
    if x is START:
        x = result.model.get_state_and_stage(0 if start is None else start.states[0])[0]
    return x, f"state {format_label(x)}"


def format_title(result: Values) -> str:
    """Describe the model and the objective of `result` in one line."""
    model, objective = result.model, result.objective
    applied = model.applied_property or RewardSelection()
    noun, extreme = ("reward", "greatest") if model.sense == "max" else ("cost", "least")
    owner = extreme if isinstance(result, Solution) else "the policy's"
    quantity = result.about or f"{owner} {applied.describe_quantity(objective, noun)}"
    qualifiers = model.kind.describe_objective(objective)
    qualifiers += [] if result.about else applied.list_qualifiers()
    suffix = f", with {model.kind.feature}" * model.kind.has_stochastic_optimum
    return " ".join([f"{model.name}: {quantity}", *qualifiers]) + suffix


def get_bias_name(result: Values) -> str:
    """Name what is shown for the bias. A matrix-free excerpt has it up to a constant."""
    return "relative value" if result.model.is_matrix_free else "bias"


def should_show_bias(result: Values) -> bool:
    """Return True if the gain is the same in every state, so that the bias is more informative."""
    is_average = result.criterion == "average" and result.about is None
    return is_average and bool(result.lower.max() <= result.upper.min())
