"""A Markdown page with a figure for every problem family, each produced by the code it shows."""

from pathlib import Path
from typing import Any, NamedTuple

from costtogo.errors import ModelError
from costtogo.io import files
from costtogo.runtime import progress
from costtogo.visualization import figures

PAGE_NAME, FIGURE_DIRECTORY = "gallery.md", "gallery"
_SETUP = """\
import gymnasium as gym

import costtogo as ctg
from costtogo import agents, problems
from costtogo.problems import plants
"""


class GalleryEntry(NamedTuple):
    """One gallery item. The `code` of a figure draws on `ax`; that of a GIF writes to `path`."""

    file: str
    title: str
    code: str


ENTRIES = (
    GalleryEntry(
        "car-rental.png",
        "Two dimensions, after a decision",
        "ctg.solve(problems.CarRental()).plot(ax=ax)",
    ),
    GalleryEntry(
        "savings.png", "One dimension, discounted", "ctg.solve(problems.Savings()).plot(ax=ax)"
    ),
    GalleryEntry(
        "lost-sales.png",
        "Slices, under the average criterion",
        "ctg.solve(problems.LostSales(lead_time=3)).plot(ax=ax)",
    ),
    GalleryEntry(
        "perishable.png",
        "Perishable stock, issued oldest first",
        'ctg.solve(problems.Perishable(issuing="fifo")).plot(ax=ax)',
    ),
    GalleryEntry("blackjack.png", "Total reward", "ctg.solve(problems.Blackjack()).plot(ax=ax)"),
    GalleryEntry(
        "gambler.png",
        "A finite horizon",
        'ctg.solve(problems.Gambler(), horizon=8).plot("value", ax)',
    ),
    GalleryEntry(
        "machine.png", "A tiny model", "ctg.solve(problems.MachineReplacement()).plot(ax=ax)"
    ),
    GalleryEntry(
        "windy-gridworld.png",
        "A grid world",
        "ctg.solve(problems.WindyGridworld(diagonals=True, gusts=True)).plot(ax=ax)",
    ),
    GalleryEntry(
        "frozen-lake.png",
        "One of Gymnasium's tables",
        'ctg.solve(ctg.MDP.from_gymnasium(gym.make("FrozenLake8x8-v1"), 0.99)).plot(ax=ax)',
    ),
    GalleryEntry(
        "queue.png",
        "Continuous time: the long-run distribution",
        'ctg.solve(problems.QueueAdmission(fee=60, capacity=15)).plot("occupancy", ax)',
    ),
    GalleryEntry("bus-engine.png", "Logit shocks", "ctg.solve(problems.BusEngine()).plot(ax=ax)"),
    GalleryEntry(
        "convergence.png",
        "A Markov chain: bounds that close in",
        'best = ctg.solve(problems.Pong(), method="value-iteration", tolerance=1e-2)\n'
        'best.plot("convergence", ax)',
    ),
    GalleryEntry(
        "sweep.png",
        "A sweep",
        'vary = {"penalty": [4, 9, 14, 19, 29, 39], "lead_time": [1, 2, 3]}\n'
        "ctg.plot(ctg.sweep(problems.LostSales, vary), ax=ax)",
    ),
    GalleryEntry(
        "learning.png",
        "Tabular learners, scored exactly",
        "env = ctg.make_env(problems.WindyTarget(size=12))\n"
        "learners = [agents.QLearning(env), agents.SarsaLambda(env), agents.DynaQ(env)]\n"
        'ctg.learning_curves(env, learners, 1000, seed=0).plot("value", ax)',
    ),
    GalleryEntry(
        "bandits.png",
        "Bandits",
        "bed = agents.BernoulliBandit()\n"
        "learners = [agents.EpsilonGreedy(bed), agents.UCB(bed, c=1), agents.Thompson(bed)]\n"
        'ctg.bandit_curves(bed, learners, runs=200, seed=0).plot("regret", ax)',
    ),
    GalleryEntry(
        "mountain-car.png",
        "Continuous states, on a grid",
        'ctg.plot(ctg.approximate.solve_on_grid(problems.MountainCar(), (150, 150)), "value", ax)',
    ),
    GalleryEntry(
        "load-frequency.png",
        "A linear regulator",
        "plant = plants.LoadFrequency()\n"
        "ctg.control.simulate(plant, ctg.control.solve(plant), horizon=600).plot(ax=ax)",
    ),
    GalleryEntry(
        "mars-lander.png",
        "A trajectory with limits",
        "ctg.control.solve(plants.MarsLander()).plot(ax=ax)",
    ),
    GalleryEntry("cart-pole.gif", "A plant", "ctg.animate(plants.CartPole(), None, path)"),
    GalleryEntry("pacman.gif", "Pacman", "ctg.animate(problems.Pacman(), None, path)"),
    GalleryEntry(
        "cliff.gif",
        "A run of learning",
        "env = ctg.make_env(problems.CliffWalking(), discount=0.95)\n"
        "ctg.animate_learning(env, agents.QLearning(env, alpha=0.5), path, 500)",
    ),
)


def render_markdown() -> str:
    """Return the Markdown source of the gallery page."""
    parts = [
        "# Gallery\n\n`costtogo gallery docs` makes this page and its figures, each by the code "
        "under it.\n[Plots and reports](plots-and-reports.md) has the options. In the code, `ax` "
        f"is Matplotlib's axes, `path` is a file, and:\n\n```py\n{_SETUP}```"
    ]
    for file, title, code in ENTRIES:
        parts.append(f"## {title}\n\n![{title}]({FIGURE_DIRECTORY}/{file})\n\n```py\n{code}\n```")
    return "\n\n".join(parts) + "\n"


def render_entry(entry: GalleryEntry, output_directory: Path) -> None:
    """Run the code of `entry`, and write its file in `output_directory`."""
    figure, path = figures.create_figure((6.0, 4.2)), output_directory / entry.file
    namespace: dict[str, Any] = {"ax": figure.subplots(), "path": path}
    exec(_SETUP + entry.code, namespace)  # trusted source, from ENTRIES
    if path.suffix == ".png":
        with files.add_error_context(path), files.write_atomically(path) as stream:
            stream.write(figures.encode_palette_png(figure))


def write_gallery(output_directory: Path) -> None:
    """Write the gallery page and all its figures under `output_directory`."""
    try:
        (output_directory / FIGURE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"Cannot write to {output_directory}: {error.strerror}.") from None
    with progress.report_progress("Drawing the gallery", len(ENTRIES)) as task:
        for entry in ENTRIES:
            render_entry(entry, output_directory / FIGURE_DIRECTORY)
            task.advance()
    with (
        files.add_error_context(output_directory / PAGE_NAME),
        files.write_atomically(output_directory / PAGE_NAME) as stream,
    ):
        stream.write(render_markdown().encode())
