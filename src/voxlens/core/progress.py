"""Progress of long work: a bar in a terminal, and otherwise one line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from voxlens.core.memory import release_freed_memory

STEPS_BETWEEN_RELEASES = 8
"""Freed memory is returned to the system only this often, since the next forward pass must fault it in."""


@contextmanager
def show_progress(title: str, step_count: int, enabled: bool = True) -> Iterator[Callable[[], None]]:
    """Show a task of `step_count` steps on stderr, and yield the function that counts one step."""
    if not enabled:
        yield lambda: None
        return
    console = Console(stderr=True, force_jupyter=False)
    if not console.is_terminal:
        console.out(f"{title}...", highlight=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(escape(title), total=step_count)

        def advance() -> None:
            progress.advance(task)
            if progress.tasks[0].completed % STEPS_BETWEEN_RELEASES == 0:
                release_freed_memory()

        yield advance
