"""Progress reports on standard error, for work that takes longer than `QUIET_SECONDS`."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

QUIET_SECONDS = 1.5
_LOG_INTERVAL_SECONDS = 10.0
_display_lock = threading.Lock()


class ProgressTask:
    """The progress of one task: a bar on a terminal, otherwise a single line.

    If `is_logged`, that line has the latest note, and is repeated from time to time.
    """

    _visible_task: "ProgressTask | None" = None

    def __init__(
        self, title: str, total: float | None, slow: bool, quiet: bool, is_logged: bool = False
    ) -> None:
        self.title, self.total, self.done, self._is_logged = title, total, 0.0, is_logged
        self._display_time = time.monotonic() + (0 if slow else QUIET_SECONDS)
        self._bar: Any = None
        if quiet or os.environ.get("COSTTOGO_QUIET"):
            self._display_time = math.inf

    def advance(self) -> None:
        """Add one to the count of completed units."""
        self.update(self.done + 1)

    def update(self, done: float, total: float | None = None, note: str = "") -> None:
        """Set the count of completed units to `done`, and optionally `total` and a `note`."""
        self.done, self.total = done, total or self.total
        if self._bar is None and time.monotonic() >= self._display_time:
            with _display_lock:  # several threads may report on one task
                if self._bar is None and self._display_time < math.inf:
                    self._show_bar(note)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=self.total, note=note)

    def _show_bar(self, note: str) -> None:
        if sys.stderr is None or not sys.stderr.isatty():
            suffix = f": {note}" if self._is_logged and note else "..."
            print(self.title + suffix, file=sys.stderr, flush=True)
            interval = _LOG_INTERVAL_SECONDS if self._is_logged else math.inf
            self._display_time = time.monotonic() + interval
            return
        from rich import progress as rich_progress
        from rich.console import Console

        hide_progress()
        ProgressTask._visible_task = self
        bar = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(bar_width=24),
            rich_progress.TextColumn("{task.fields[note]}", markup=False),
            rich_progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self.title, total=self.total, note="")
        bar.start()
        self._bar = bar

    def hide_bar(self) -> None:
        """Remove this task's bar from the terminal, if it is shown."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = ProgressTask._visible_task = None


def hide_progress() -> None:
    """Remove the progress bar from the terminal, and restore the cursor."""
    if ProgressTask._visible_task is not None:
        ProgressTask._visible_task.hide_bar()


@contextlib.contextmanager
def report_progress(
    title: str,
    total: float | None = None,
    *,
    slow: bool = False,
    quiet: bool = False,
    is_logged: bool = False,
) -> Iterator[ProgressTask]:
    """Report progress of the block after `QUIET_SECONDS`, or immediately if `slow`."""
    task_state = ProgressTask(title, total, slow, quiet, is_logged)
    try:
        task_state.update(0)
        yield task_state
    finally:
        task_state.hide_bar()
