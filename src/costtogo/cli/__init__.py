"""The command line: parse arguments, call the library and print the result."""

import gc
import os
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

import costtogo as ctg
from costtogo.cli import output, ranks
from costtogo.cli.commands import exact, learning, sweep, visualization
from costtogo.errors import ConvergenceError, ModelError
from costtogo.io import files
from costtogo.runtime import progress
from costtogo.runtime.formatting import escape_unprintable

_COMMANDS: dict[str, Any] = {
    "solve": exact.run_solve,
    "evaluate": exact.run_evaluate,
    "convert": exact.run_convert,
    "verify": exact.run_verify,
    "list": exact.run_list,
    "simulate": learning.run_simulate,
    "train": learning.run_train,
    "reproduce": learning.run_reproduce,
    "sweep": sweep.run_sweep,
    "animate": visualization.run_animate,
    "gallery": visualization.run_gallery,
}

_USAGE_ERROR_STATUS = 2
_GC_THRESHOLD = 50_000  # allocations between collections; importing Numba makes many

app = typer.Typer(
    help="Solve sequential decision problems, with proven error bounds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)


def main() -> None:
    """Run the command in `sys.argv`. Report a model or convergence error without a traceback."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_stop_signal)
    warnings.showwarning = _show_warning
    # Imported modules are never garbage, and scanning them is a tenth of a short command's time.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        app(prog_name="costtogo")
    except (ModelError, ConvergenceError) as error:
        sys.exit(escape_unprintable(f"Error: {error}", keep="\n"))
    except SystemExit as request:
        if request.code == _USAGE_ERROR_STATUS:
            ranks.abort_job(_USAGE_ERROR_STATUS)
        raise
    except MemoryError:
        sys.exit("Error: the model does not fit in this computer's memory.")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"costtogo {ctg.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declare the options that precede the command name."""


def _handle_stop_signal(signal_number: int, _: Any) -> None:
    """Exit immediately. A KeyboardInterrupt would be swallowed while Numba compiles."""
    files.remove_temporary_files()
    progress.hide_progress()
    os.write(2, b"Stopped.\n")
    os._exit(128 + signal_number)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    output.print_note(f"Note: {message}")
