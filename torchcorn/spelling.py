"""How a message names a data option: as a flag of `pack` or `inspect`, or as the recipe key that `--set` takes."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_from_recipe = ContextVar("from_recipe", default=False)


@contextmanager
def recipe_keys() -> Iterator[None]:
    """Within this, the data options come from a recipe, and messages say so."""
    token = _from_recipe.set(True)
    try:
        yield
    finally:
        _from_recipe.reset(token)


def uses_recipe_keys() -> bool:
    return _from_recipe.get()


def option(name: str, value: object = True) -> str:
    """What the user types to give the option `name` this value. `True` is a bare flag."""
    if uses_recipe_keys():
        return "--set " + shell_word(f"data.{name}={'true' if value is True else value}")
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"{flag} {shell_word(value)}"


def shell_word(word: object) -> str:
    """Quoted, where need be, for a command that the user may paste."""
    return subprocess.list2cmdline([str(word)]) if os.name == "nt" else shlex.quote(str(word))
