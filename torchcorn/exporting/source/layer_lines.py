"""A network's layers as the lines of an `__init__` and a `forward`."""

import ast
import copy
import inspect
import keyword
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from torch.nn import functional

from torchcorn.model.forms import torch_form
from torchcorn.model.forms.joins import Joining
from torchcorn.recipe.layer_rules import Weighted
from torchcorn.recipe.shapes import INPUT, Placed

_NESTED_WIDTH = 80
_OWN_WORDS = {"x", "l", "self", "images", "torch", "nn", "functional", "math", "standardise", "stock_lrn"}


@dataclass
class NetworkLines:
    children: dict[str, partial[Any]] = field(default_factory=dict)
    statements: list[str] = field(default_factory=list)
    result: str = "x"
    homes: list[Any] = field(default_factory=list)  # Methods whose bodies were written in place.


def network_lines(plan: Sequence[Placed], network: nn.Module) -> NetworkLines:
    """The normalised images are in `x`. A layer's output keeps a name only where more than the next layer reads it."""
    readers = Counter(source for placed in plan for source in placed.sources)
    lines, names = NetworkLines(), {INPUT, *(placed.name for placed in plan)} | _OWN_WORDS
    values, previous = {INPUT: "x"}, INPUT
    for placed in plan:
        module = network.get_submodule(placed.name)
        is_passed_on = readers[previous] == 1 and previous in placed.sources
        stays_nested = is_passed_on and len(placed.sources) == 1 and not isinstance(placed.layer, Weighted)
        if not stays_nested or len(values[previous]) + len(placed.name) > _NESTED_WIDTH or _repeats_input(module):
            variable = "x" if is_passed_on else _variable(previous, names)
            if variable != values[previous]:
                lines.statements.append(f"{variable} = {values[previous]}")
            values[previous] = variable
        values[placed.name] = _call(placed, module, [values[source] for source in placed.sources], lines)
        previous = placed.name
    lines.result = values[previous]
    return lines


def constructor(form: partial[Any]) -> tuple[str, list[str]]:
    """The class and those arguments that are not its defaults."""
    kind: Any = form.func
    defaults = {
        name: parameter.default
        for parent in reversed(kind.__mro__[:2])
        for name, parameter in inspect.signature(parent.__init__).parameters.items()
    }
    named = [f"{key}={literal(value)}" for key, value in form.keywords.items() if value != defaults.get(key)]
    return f"{'nn.' * _is_stock(kind)}{kind.__name__}", [*map(literal, form.args), *named]


def literal(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str):
        return f'"{value}"' if value.isprintable() and not {*value} & {'"', "\\"} else ascii(value)
    return repr(float(f"{value:.12g}") if isinstance(value, float) else value)  # 1 - 0.9 is 0.1.


def _variable(layer: str, taken: set[str]) -> str:
    """The layer's name, where that serves as a variable's."""
    if layer != INPUT and layer not in _OWN_WORDS and layer.islower():
        return layer
    name = "inputs" if layer == INPUT else layer.lower()
    while name in taken or keyword.iskeyword(name):
        name += "_out"
    taken.add(name)
    return name


def _call(placed: Placed, module: Any, arguments: list[str], lines: NetworkLines) -> str:
    form, kind = torch_form(placed), type(module)
    if isinstance(module, Joining):
        if kind.forward is not Joining.forward:
            return _in_place(module, kind.forward, f"[{', '.join(arguments)}]")
        flat = form.keywords["flat"]
        joined, *others = (each + "[:, :, None, None]" * (index in flat) for index, each in enumerate(arguments))
        for other in others:
            joined = _in_place(module, kind.join, joined, other)
        return joined
    if _is_stock(kind) and not (form.args or form.keywords):
        return f"functional.{getattr(functional, kind.__name__.lower()).__name__}({arguments[0]})"
    if _formula(module) is not None:
        lines.homes.append(kind.forward)
        return _in_place(module, kind.forward, arguments[0])
    lines.children[placed.name] = form
    return f"self.{placed.name}({arguments[0]})"


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _definition(function: Any) -> ast.FunctionDef:
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _formula(module: nn.Module) -> ast.AST | None:
    """The one expression that a module of ours computes, if it holds no tensors and calls no method of its own."""
    if _is_stock(type(module)) or [*module.parameters(), *module.buffers(), *module.children()]:
        return None
    body = _definition(type(module).forward).body
    calls_itself = any(isinstance(node, ast.Call) and _own_attribute(node.func) for node in ast.walk(body[0]))
    return body[0] if len(body) == 1 and not calls_itself else None


def _repeats_input(module: nn.Module) -> bool:
    formula = _formula(module)
    return formula is not None and sum(getattr(node, "id", "") == "x" for node in ast.walk(formula)) > 1


def _own_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"


def _in_place(module: nn.Module, method: Any, *arguments: str) -> str:
    """What a one-line method returns, with the module's settings and the arguments written in."""
    definition = _definition(method)
    parameters = (parameter.arg for parameter in definition.args.args[1:])
    given = {name: ast.parse(text, mode="eval").body for name, text in zip(parameters, arguments, strict=True)}

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return copy.deepcopy(given.get(node.id, node))

        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            if _own_attribute(node):
                return ast.parse(literal(getattr(module, node.attr)), mode="eval").body
            return self.generic_visit(node)

        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            self.generic_visit(node)
            is_neutral = (type(node.op), getattr(node.right, "value", None)) in ((ast.Mult, 1), (ast.Add, 0))
            return node.left if is_neutral else node

    returned = definition.body[-1]
    assert isinstance(returned, ast.Return) and returned.value
    return ast.unparse(Substitution().visit(returned.value)).replace(" + -", " - ")
