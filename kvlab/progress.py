"""Progress bars, on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from kvlab.hosts import is_first


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: bool) -> Iterator[Callable[..., None]]:
    """Yields `update(completed, note=None)`."""
    show = show and is_first()
    console = Console(stderr=True, markup=False, highlight=False, quiet=not show)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    live = show and (console.is_terminal or console.is_jupyter)
    with progress.Progress(*columns, console=console, disable=not live) as bar:
        task = bar.add_task(label, total=total, note="")

        def update(completed: int, note: str | None = None) -> None:
            bar.update(task, completed=completed)
            if note is not None:
                bar.update(task, note=note)
                if not live:  # a job's log file cannot show a bar
                    console.print(f"{label} {completed}/{total}: {note}", soft_wrap=True)

        yield update
