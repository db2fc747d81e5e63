"""Progress on standard error: a bar in a terminal or a notebook, and lines in a pipe or a log."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from time import monotonic

from rich import progress
from rich.console import Console

from kvlab.errors import printable
from kvlab.parallel.hosts import is_first

SLOW_BYTES = 1 << 30  # more weights than this are read and written with a progress bar
_SECONDS_BETWEEN_LINES = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stops printing instead of exiting, so that a run can save after its terminal closes."""
        self.quiet = True


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, show: bool) -> Iterator[Callable[..., None]]:
    """Yields `update(completed, note=None)`. `total` is None if it is not known."""
    label, show = printable(label), show and is_first()
    as_text = functools.partial(_Console, stderr=True, markup=False, emoji=False, highlight=False)
    console = as_text(quiet=not show)
    if console.is_jupyter and not find_spec("ipywidgets"):  # which rich's bar needs there
        console = as_text(quiet=not show, force_jupyter=False, force_terminal=False)
    if not (show and (console.is_terminal or console.is_jupyter)):
        yield _line_printer(console, label, total)
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with progress.Progress(*columns, console=console) as bar:
        task = bar.add_task(label, total=total, note="")

        def update(completed: int, note: str | None = None) -> None:
            bar.update(task, completed=completed)
            if note is not None:
                bar.update(task, note=printable(note))

        yield update


def _line_printer(console: Console, label: str, total: int | None) -> Callable[..., None]:
    """Prints the first update, the last, those with a note, and others every few seconds."""
    due, printed = monotonic(), None

    def update(completed: int, note: str | None = None) -> None:
        nonlocal due, printed
        if note is None and (completed == printed or (monotonic() < due and completed != total)):
            return
        count = str(completed) if total is None else f"{completed}/{total}"
        with contextlib.suppress(OSError):  # the terminal has gone
            line = f"{label} {count}" + (f": {printable(note)}" if note else "")
            console.print(line, soft_wrap=True)
        due, printed = monotonic() + _SECONDS_BETWEEN_LINES, completed

    return update
