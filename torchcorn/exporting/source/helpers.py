"""The definitions that written-out source refers to, copied from ours so that both do the same."""

import ast
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import GenericAlias, ModuleType
from typing import Any

_HEADER = ("torch", "Tensor", "nn", "functional")


@dataclass
class Helpers:
    imports: set[str] = field(default_factory=set)
    constants: dict[str, str] = field(default_factory=dict)
    definitions: dict[str, str] = field(default_factory=dict)  # Each after those that it needs.

    def add(self, name: str, value: Any) -> None:
        home = getattr(value, "__module__", "")
        if name in (*_HEADER, *self.definitions):
            return
        if isinstance(value, ModuleType):
            self.imports.add(f"import {name}")
        elif isinstance(value, GenericAlias) or not home:
            self.constants[name] = f"{name} = {value!r}".replace("'", '"')
        elif home.startswith("torchcorn."):
            tree = ast.parse(source := inspect.getsource(value))
            self.add_names(_names(tree) - {name}, home)
            self.definitions[name] = _without_dispatch(source, tree)
        else:
            self.imports.add(f"from {home} import {name}")

    def add_names(self, names: Iterable[str], module: str) -> None:
        known = vars(sys.modules[module])
        for name in sorted({*names} & known.keys()):
            if not name.endswith(("torch_function", "torch_function_unary")):
                self.add(name, known[name])

    def add_needs_of(self, function: Any) -> None:
        self.add_names(function.__code__.co_names, function.__module__)


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _without_dispatch(source: str, tree: ast.AST) -> str:
    """Leave out the lines by which `accelerate` recognises a function."""
    dropped = {
        number
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and "has_torch_function_unary" in _names(node.test)
        for number in range(node.lineno, (node.end_lineno or 0) + 1)
    }
    return "".join(line for number, line in enumerate(source.splitlines(True), 1) if number not in dropped)
