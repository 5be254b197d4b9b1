"""Select the summary of a result by its type. Results reach these functions as backends."""

# Each case of `summarize_result` imports its type when it is tried, so light types come first.
__lazy_modules__ = [
    "costtogo.analysis.heuristic_search",
    "costtogo.analysis.truncation",
    "costtogo.approximate.discretization",
    "costtogo.experiments.curves",
    "costtogo.reporting.html_renderer",
    "costtogo.reporting.summaries.agents",
    "costtogo.reporting.summaries.analysis",
    "costtogo.reporting.summaries.approximate",
    "costtogo.reporting.summaries.estimates",
    "costtogo.simulation.agent",
    "costtogo.simulation.estimates",
    "costtogo.simulation.greedy_policy",
    "costtogo.simulation.training_log",
]

from costtogo.analysis.heuristic_search import BestHeuristic
from costtogo.analysis.truncation import TruncationCheck
from costtogo.approximate.discretization import Refinement
from costtogo.experiments.curves import Curves
from costtogo.reporting.html_renderer import render_html
from costtogo.reporting.summaries.agents import summarize_agent
from costtogo.reporting.summaries.analysis import summarize_heuristic, summarize_truncation_check
from costtogo.reporting.summaries.approximate import (
    summarize_approximate_policy,
    summarize_refinement,
)
from costtogo.reporting.summaries.estimates import (
    summarize_comparison,
    summarize_curves,
    summarize_estimate,
    summarize_statistics,
)
from costtogo.reporting.summaries.exact import summarize_distribution, summarize_values
from costtogo.reporting.summary import Summary
from costtogo.reporting.text_renderer import render_text
from costtogo.simulation.agent import Agent
from costtogo.simulation.estimates import Comparison, Estimate
from costtogo.simulation.greedy_policy import FixedGreedyPolicy
from costtogo.simulation.training_log import Statistics
from costtogo.solvers.results.state_distributions import Law
from costtogo.solvers.results.values import Values


def summarize_result(result: object, allow_computation: bool = True) -> Summary:
    """Return the summary of `result`. It runs no simulation or solve unless `allow_computation`."""
    match result:
        case Values():
            return summarize_values(result, allow_solve=allow_computation)
        case Law():
            return summarize_distribution(result)
        case TruncationCheck():
            return summarize_truncation_check(result)
        case BestHeuristic():
            return summarize_heuristic(result)
        case Estimate():
            return summarize_estimate(result)
        case Comparison():
            return summarize_comparison(result)
        case Statistics():
            return summarize_statistics(result)
        case Curves():
            return summarize_curves(result)
        case FixedGreedyPolicy():
            return summarize_approximate_policy(result, allow_computation)
        case Agent():
            return summarize_agent(result)
        case Refinement():
            return summarize_refinement(result, allow_computation)
    raise TypeError(f"There is no summary for a result of type {type(result).__name__}.")


def format_repr(result: object) -> str:
    """Return the `repr` of `result`, without running a simulation or a solve."""
    summary = summarize_result(result, allow_computation=False)
    return summary.one_line or render_text(summary)


def format_text(result: object) -> str:
    """Return the complete summary of `result` as text."""
    return render_text(summarize_result(result))


def format_html(result: object) -> str:
    """Return the complete summary of `result` as HTML for a notebook."""
    return render_html(summarize_result(result))
