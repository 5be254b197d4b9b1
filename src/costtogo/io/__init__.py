"""Read and write models, solutions and learners. The file suffix selects the format."""

__lazy_modules__ = [
    "costtogo.io.archive",
    "costtogo.io.cassandra",
    "costtogo.io.csv",
    "costtogo.io.csv.table_reader",
    "costtogo.io.csv.table_writer",
    "costtogo.io.drn.reader",
    "costtogo.io.drn.writer",
    "costtogo.io.movingai",
    "costtogo.io.npz",
    "costtogo.io.policy",
    "costtogo.simulation.protocols",
]

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from costtogo.builder.api import build
from costtogo.errors import ModelError, suggest_name
from costtogo.io import files, python_loader
from costtogo.io.archive import read_ctg, write_ctg
from costtogo.io.cassandra import read_cassandra
from costtogo.io.csv import delimited
from costtogo.io.csv.table_reader import read_transition_table
from costtogo.io.csv.table_writer import write_transition_table
from costtogo.io.drn.reader import read_drn
from costtogo.io.drn.writer import write_drn
from costtogo.io.movingai import read_movingai_map
from costtogo.io.npz import read_npz
from costtogo.io.policy import write_json
from costtogo.io.policy import write_table as write_policy_table
from costtogo.model.mdp import MDP
from costtogo.runtime.introspection import get_signature
from costtogo.simulation.protocols import Checkpointable
from costtogo.solvers.results.solution import Solution


def list_readers() -> dict[str, Callable[..., MDP]]:
    """Return the reader of each model format, by suffix. The first call imports them."""
    return {
        **dict.fromkeys(delimited.SUFFIXES, read_transition_table),
        ".npz": read_npz,
        ".drn": read_drn,
        ".mdp": read_cassandra,
        ".pomdp": read_cassandra,
        ".map": read_movingai_map,
    }


def _list_writers(is_solution: bool) -> dict[str, Callable[..., None]]:
    write_table: Callable[..., None] = write_policy_table if is_solution else write_transition_table
    return {
        ".csv": write_table,
        ".tsv": functools.partial(write_table, separator="\t"),
        **({".json": write_json} if is_solution else {".drn": write_drn}),
        ".ctg": write_ctg,
    }


def load(path: str | os.PathLike[str], /, **options: Any) -> Any:
    """Load the model, solution or learner at `path`, or the problem in `file.py[:Name]`.

    `options` depend on the format. A table takes `terminal=`, `start=`, `reward=` and `cost=`; a
    workbook also `sheet=`; .npz `transitions=`, `reward=`, `cost=`, `layout=` and `start=`; a map
    `goal=`, `start=` and `slip=`; DRN `reward=`; a POMDP `fully_observed=`; a problem its
    parameters; and a learner `env=` and its hyperparameters. A Python file is executed, as on
    import.
    """
    if python_loader.is_python_reference(os.fspath(path)):
        return python_loader.instantiate_problem(
            python_loader.find_problem(os.fspath(path)), options
        )
    file = Path(path).expanduser()
    with files.add_error_context(file):
        readers = list_readers()
        suffix = files.check_suffix(file, [*readers, ".ctg", ".py"], "costtogo reads")
        reader = readers.get(suffix)
        option_names = list(get_signature(reader).parameters)[2:] if reader else list(options)
        for name in options.keys() - option_names:
            raise ModelError(
                f"the format {suffix} has no option {name!r}. {suggest_name(name, option_names)}"
            )
        if reader:
            return reader(files.read_file(file), file.name, **options)
        return read_ctg(file if suffix == file.suffix.lower() else files.read_file(file), **options)


def get_saved_model(loaded: Any, path: str | os.PathLike[str]) -> Any:
    """Return the model of a solution that was `loaded` from `path`, and anything else as it is."""
    if not isinstance(loaded, Solution):
        return loaded
    if loaded.model.is_matrix_free:
        raise ModelError(
            f"{path} holds a matrix-free solution of {loaded.model.name}, but not its model. "
            "Specify the problem itself."
        )
    return loaded.model


def save(thing: Any, path: str | os.PathLike[str]) -> None:
    """Write `thing` to `path` atomically, in the format that the suffix selects.

    A model is saved as .csv, .tsv or .drn, and a solution's policy as .csv, .tsv or .json. A
    complete model, solution or learner is saved as .ctg.
    """
    file = Path(path).expanduser()
    if isinstance(thing, Checkpointable):
        writer = get_checkpoint_writer(file)
    else:
        writer = get_writer(file, isinstance(thing, Solution))
        thing = thing if isinstance(thing, MDP | Solution) else build(thing)
        (thing.model if isinstance(thing, Solution) else thing).check_unchanged()
    with files.add_error_context(file), files.write_atomically(file) as stream:
        writer(thing, stream)


def get_checkpoint_writer(file: Path) -> Callable[..., None]:
    """Check that a learner checkpoint can be written to `file`, and return the writer."""
    from costtogo.io import checkpoint

    files.check_destination(file, [".ctg"], "A learner is saved as")
    return checkpoint.write_checkpoint


def get_writer(file: Path, is_solution: bool) -> Callable[..., None]:
    """Check the output path `file`, and return the model or solution writer for its suffix.

    Call it before building or solving, so that an invalid path fails early.
    """
    writers = _list_writers(is_solution)
    message_prefix = "A solution is saved as" if is_solution else "A model is saved as"
    return writers[files.check_destination(file, writers, message_prefix)]
