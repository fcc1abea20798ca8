"""Progress on stderr, and users' text made safe to show."""

import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STEERING_CHARACTERS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: object, keep: str = "") -> str:
    """Spell out control characters, so that a file or class name cannot steer the terminal."""
    return "".join(
        ascii(character)[1:-1]
        if character not in keep
        and (unicodedata.category(character) in ("Cc", "Cs") or character in _STEERING_CHARACTERS)
        else character
        for character in str(text)
    )


@contextmanager
def progress(title: str, total: int, done: int = 0, show: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, status="")`, which moves a bar with the time left. Only terminals show it."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        bars.TimeRemainingColumn(),
        console=console,
        disable=not (show and console.is_terminal),
        refresh_per_second=2,
        redirect_stdout=False,
        transient=True,
    ) as bar:
        task = bar.add_task(printable(title), total=total, completed=done, status="")
        yield lambda count=1, status="": bar.update(task, advance=count, status=status)
