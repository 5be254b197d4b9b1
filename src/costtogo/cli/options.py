"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A name from `costtogo list`, file.py, file.py:Class, or a model file.",
    ),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="Change a parameter, or an option of a file. Repeatable.",
    ),
]
Discount = Annotated[
    float | None, Option(metavar="G", help="Override the model's discount factor.")
]
Horizon = Annotated[
    float | None,
    Option(metavar="N", help="Override the horizon: a stage count, a plant's final time, or inf."),
]
Average = Annotated[bool, Option("--average", help="Optimise the long-run average reward.")]
Total = Annotated[bool, Option("--total", help="Optimise the undiscounted total reward.")]
Start = Annotated[str | None, Option(metavar="STATE", help="Report the value from this state.")]
Tolerance = Annotated[
    float | None, Option(metavar="T", help="The relative error bound to prove; 1e-6 by default.")
]
MaxStates = Annotated[int | None, Option(min=1, metavar="N", help="The maximum number of states.")]
MaxTransitions = Annotated[
    int | None, Option(min=1, metavar="N", help="The maximum number of transitions.")
]
Rows = Annotated[int, Option(min=0, metavar="N", help="How many rows to print; 0 for all.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Reach = Annotated[
    str | None,
    Option(metavar="LABEL", help="Compute the probability of reaching this label or state."),
]
Until = Annotated[
    str | None,
    Option(metavar="LABEL", help="Compute the expected reward until this label or state."),
]
Reward = Annotated[str | None, Option(metavar="NAME", help="Select one of a file's reward models.")]
Minimize = Annotated[bool, Option("--min", help="Minimise.")]
Maximize = Annotated[bool, Option("--max", help="Maximise.")]
MatrixFree = Annotated[
    bool | None,
    Option(
        "--matrix-free/--no-matrix-free",
        help="Solve without storing the transitions. By default, if the model is large.",
    ),
]
Device = Annotated[str, Option(metavar="NAME", help="cpu, or cuda, which implies --matrix-free.")]
Checkpoint = Annotated[
    Path | None,
    Option(metavar="FILE", help="Save progress here, and resume from it. Implies --matrix-free."),
]
Mpi = Annotated[
    bool, Option("--mpi", help="Share the solve among the ranks of mpiexec. Implies --matrix-free.")
]
Out = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Save the solution as .ctg, or its policy or plan as .csv, .tsv or .json.",
    ),
]
LearnerSettings = Annotated[
    list[str] | None,
    Option(
        "--with",
        metavar="NAME=VALUE",
        help="A hyperparameter, such as alpha=0.5 or 'epsilon=linear(1,0.1,500)'. Repeatable.",
    ),
]
DEFAULT_EPISODES = 10_000
Episodes = Annotated[
    int | None, Option(min=1, metavar="N", help=f"{DEFAULT_EPISODES:,} by default.")
]
Steps = Annotated[
    int | None, Option(min=1, metavar="N", help="The total step count, instead of --episodes.")
]
Seed = Annotated[int | None, Option(min=0, help="The random seed, for a reproducible run.")]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also write a self-contained HTML report.")
]
