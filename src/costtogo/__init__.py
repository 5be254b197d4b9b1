"""Markov decision processes, reinforcement learning and control, with proven error bounds."""

# A plain solve needs none of these, so they load on first use (PEP 810).
__lazy_modules__ = [
    "costtogo",
    "costtogo.analysis.heuristic_search",
    "costtogo.analysis.open_loop",
    "costtogo.analysis.truncation",
    "costtogo.analysis.verification",
    "costtogo.experiments.bandit_curves",
    "costtogo.experiments.curves",
    "costtogo.experiments.learning_curves",
    "costtogo.experiments.sweeps.api",
    "costtogo.io",
    "costtogo.reporting.html_report",
    "costtogo.simulation.agent",
    "costtogo.simulation.estimates",
    "costtogo.simulation.factory",
    "costtogo.simulation.monte_carlo",
    "costtogo.simulation.training",
    "costtogo.visualization.animation",
    "costtogo.visualization.api",
]

from costtogo import agents, approximate, control, dist, problems
from costtogo.analysis.heuristic_search import best_heuristic
from costtogo.analysis.open_loop import open_loop
from costtogo.analysis.truncation import check_truncation
from costtogo.analysis.verification import verify
from costtogo.builder.api import build
from costtogo.builder.converters import arrays
from costtogo.errors import ConvergenceError, ModelError, SlowModelWarning, VerificationError
from costtogo.experiments.bandit_curves import bandit_curves
from costtogo.experiments.curves import Curves
from costtogo.experiments.learning_curves import learning_curves
from costtogo.experiments.sweeps.api import sweep
from costtogo.io import load, save
from costtogo.model.mdp import MDP
from costtogo.model.problem import ContinuousTime, LogitShocks, PostDecision, Problem
from costtogo.reporting.html_report import report
from costtogo.runtime.backends import BACKEND_PATHS
from costtogo.simulation import registry
from costtogo.simulation.agent import Agent
from costtogo.simulation.estimates import Comparison, Estimate
from costtogo.simulation.factory import make_env
from costtogo.simulation.monte_carlo import compare, simulate
from costtogo.simulation.training import train
from costtogo.solvers.api import evaluate, solve
from costtogo.solvers.results.iterates import Iterate
from costtogo.solvers.results.solution import Evaluation, Solution
from costtogo.solvers.results.state_distributions import Law
from costtogo.solvers.results.values import Values
from costtogo.visualization.animation import animate, animate_learning
from costtogo.visualization.api import plot

BACKEND_PATHS.update(
    {
        "from_arrays": "costtogo.builder.converters.arrays:from_arrays",
        "from_gymnasium": "costtogo.builder.converters.gymnasium_table:from_gymnasium",
        "from_pairs": "costtogo.builder.converters.arrays:from_pairs",
        "from_table": "costtogo.builder.converters.tables:from_table",
        "compute_fingerprint": "costtogo.experiments.sweeps.cache_key:compute_fingerprint",
        "format_html": "costtogo.reporting.dispatch:format_html",
        "format_repr": "costtogo.reporting.dispatch:format_repr",
        "format_text": "costtogo.reporting.dispatch:format_text",
        "iterate_policy_json": "costtogo.reporting.policy_json:iterate_policy_json",
        "load": "costtogo.io:load",
        "read_solver_state": "costtogo.io.solver_state:read_solver_state",
        "write_solver_state": "costtogo.io.solver_state:write_solver_state",
        "make_plant_env": "costtogo.control.plants.environment:PlantEnv",
        "plot": "costtogo.visualization.api:dispatch_plot",
        "read_columns": "costtogo.io.csv.time_series:read_columns",
        "render_model_frame": "costtogo.visualization.rendering:render_model_frame",
        "render_plant_frame": "costtogo.visualization.rendering:render_plant_frame",
        "save": "costtogo.io:save",
        "to_pymdptoolbox": "costtogo.io.interop:to_pymdptoolbox",
        "to_quantecon": "costtogo.io.interop:to_quantecon",
    }
)
registry.register_catalogue(problems.ENVIRONMENTS, "costtogo.problems.environments:make")
del registry, arrays  # the second is imported so that its kernels are compiled with the rest

__version__ = "0.1.0"
__all__ = [
    "MDP",
    "Agent",
    "Comparison",
    "ContinuousTime",
    "ConvergenceError",
    "Curves",
    "Estimate",
    "Evaluation",
    "Iterate",
    "Law",
    "LogitShocks",
    "ModelError",
    "PostDecision",
    "Problem",
    "SlowModelWarning",
    "Solution",
    "Values",
    "VerificationError",
    "agents",
    "animate",
    "animate_learning",
    "approximate",
    "bandit_curves",
    "best_heuristic",
    "build",
    "check_truncation",
    "compare",
    "control",
    "dist",
    "evaluate",
    "learning_curves",
    "load",
    "make_env",
    "open_loop",
    "plot",
    "problems",
    "report",
    "save",
    "simulate",
    "solve",
    "sweep",
    "train",
    "verify",
]
