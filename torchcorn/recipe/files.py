"""Recipes as TOML: bundled ones, users' files, overrides, and messages for mistakes."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from torchcorn.errors import InputError
from torchcorn.recipe.layers import KINDS
from torchcorn.recipe.settings import RECIPE_VERSION, Recipe
from torchcorn.recipe.shapes import layer_names

RecipeSource = str | os.PathLike[str] | Recipe

MAX_RECIPE_BYTES = 1_000_000
_OPTIMIZER_DEFAULTS = {"adamw": {"weight_decay": 0.01}, "rmsprop": {"epsilon": 1e-10}}


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds configs/ inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def earlier_forms(source: RecipeSource) -> list[Path]:
    """A bundled recipe as earlier releases had it, so that the command that began a run still resumes it."""
    if isinstance(source, Recipe) or str(source) not in bundled_recipes():
        return []
    return sorted(Path(__file__).with_name("earlier").glob(f"*/{source}.toml"))


def recipe_text(source: str | os.PathLike[str]) -> str:
    bundled = bundled_recipes()
    path = bundled.get(str(source), Path(source))
    if not path.is_file():
        raise InputError(
            f"{source} is neither a recipe file nor a bundled recipe.{_suggest(str(source), bundled)} "
            f"The bundled ones are: {', '.join(bundled)}."
        )
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{source} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it with the UTF-8 encoding.") from error


def load_recipe(source: RecipeSource, overrides: Iterable[str] = ()) -> Recipe:
    """Read a bundled name or a TOML file, then apply overrides such as "train.steps=300"."""
    origin = "the recipe" if isinstance(source, Recipe) else str(source)
    try:
        table = tomllib.loads(dump_recipe(source) if isinstance(source, Recipe) else recipe_text(source))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{origin} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{origin} nests lists or tables too deeply.") from error
    for override in overrides:
        _override(table, override)
    if isinstance(version := table.get("version"), int) and version > RECIPE_VERSION:
        raise InputError(
            f"{origin} has recipe format {version}, and this torchcorn reads up to {RECIPE_VERSION}. Upgrade torchcorn."
        )
    if isinstance(optimizer := table.get("optimizer"), dict):
        table["optimizer"] = _OPTIMIZER_DEFAULTS.get(str(optimizer.get("type")), {}) | optimizer
    try:
        return msgspec.convert(table, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"In {origin}, {_explain(str(error), table)}") from error


def dump_recipe(recipe: Recipe) -> str:
    table = {"version": RECIPE_VERSION, **msgspec.to_builtins(recipe)}
    for key in _OPTIMIZER_DEFAULTS.get(recipe.optimizer.type, {}):
        table["optimizer"][key] = getattr(recipe.optimizer, key)
    return tomli_w.dumps(table)


def differences(old: object, new: object, key: str = "") -> Iterator[tuple[str, object, object]]:
    """Each dotted key at which two recipes, or two sections, differ, with both values."""
    if isinstance(old, msgspec.Struct) and type(old) is type(new):
        for field in old.__struct_fields__:
            yield from differences(getattr(old, field), getattr(new, field), f"{key}.{field}".lstrip("."))
    elif key.endswith("layers") and isinstance(old, tuple) and isinstance(new, tuple):
        if len(old) != len(new):
            yield key, f"{len(old)} layers", f"{len(new)} layers"
        else:
            for index, layers in enumerate(zip(old, new, strict=True)):
                yield from differences(layers[0], layers[1], f"{key}.{index}")
    elif old != new:
        yield key, old, new


def _override(table: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"The override {override!r} should be KEY=VALUE, such as train.steps=300.")
    *parents, last = key.split(".")
    for part in parents:
        table = _child(table, part, key)
    if not isinstance(table, dict):
        raise InputError(f"{key} is not a recipe key. A layer's keys look like model.layers.dense1.units.")
    if not text:
        table.pop(last, None)
        return
    try:
        table[last] = tomllib.loads(f"value = {text}")["value"]
    except RecursionError as error:
        raise InputError(f"{key} nests lists or tables too deeply.") from error
    except tomllib.TOMLDecodeError:
        # Shells strip quotes, so bare words are text, also inside a list.
        is_list = text[0] + text[-1] == "[]"
        table[last] = [word.strip() for word in text[1:-1].split(",")] if is_list else text


def _child(parent: Any, part: str, key: str) -> Any:
    if isinstance(parent, dict):
        return parent.setdefault(part, {})
    if not (isinstance(parent, list) and all(isinstance(layer, dict) for layer in parent)):
        raise InputError(f"{key} is not a recipe key.")
    names = layer_names((str(layer.get("type")) for layer in parent), (layer.get("name") for layer in parent))
    for index, name in enumerate(names):
        if part in (name, str(index)):
            return parent[index]
    raise InputError(f"{key}: there is no layer {part}. The layers are {', '.join(names)}.")


def _explain(message: str, table: dict[str, Any]) -> str:
    """Reword msgspec's message around the dotted key, and add the nearest valid choice."""
    problem, _, place = message.partition(" - at `$")
    path = re.findall(r"\w+", place)
    value: Any = table
    parent = None
    for part in path:
        parent = value
        value = value[int(part)] if isinstance(value, list) else value.get(part)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        if not path and isinstance(inner := table[unknown[1]], dict) and inner:
            path = [unknown[1], next(iter(inner))]
        else:
            path.append(unknown[1])
        key = ".".join(path)
        return f"{key} is not a recipe key. The nearest is {_nearest_key(path, value)}."
    key = ".".join(path) or "the top level"
    problem = problem[0].lower() + problem[1:]
    if choices := _choices(path, parent):
        return f"{key} is {value!r}, but should be one of {', '.join(choices)}."
    return f"{key}: {problem}." if isinstance(value, dict) else f"{key} is {value!r}: {problem}."


def _sections() -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(Recipe) if field.name != "version"}


def _nearest_key(path: list[str], parent: dict[str, Any]) -> str:
    if path[:2] == ["model", "layers"]:
        keys = [".".join([*path[:-1], field]) for field in ("type", *KINDS[parent["type"]].__struct_fields__)]
    else:
        keys = [f"{name}.{field}" for name, section in _sections().items() for field in section.__struct_fields__]
        if path[-1] == "lr":
            return "optimizer.learning_rate"
    same_ending = [key for key in keys if key.endswith(f".{path[-1]}")]
    # Ties go to the later section, so a bare `steps` points to train.steps.
    return max(reversed(same_ending or keys), key=lambda key: difflib.SequenceMatcher(a=".".join(path), b=key).ratio())


def _choices(path: list[str], parent: Any) -> list[str]:
    is_layer_key = path[:2] == ["model", "layers"] and len(path) == 4
    if is_layer_key and path[-1] == "type":
        return list(KINDS)
    if not is_layer_key and len(path) != 2:
        return []
    owner = KINDS[parent["type"]] if is_layer_key else _sections()[path[0]]
    field = next(field for field in msgspec.structs.fields(owner) if field.name == path[-1])
    options = msgspec.inspect.type_info(field.type)
    if isinstance(options, msgspec.inspect.UnionType):
        kinds = [kind for kind in options.types if not isinstance(kind, msgspec.inspect.NoneType)]
        options = kinds[0] if len(kinds) == 1 else options
    return list(map(str, options.values)) if isinstance(options, msgspec.inspect.LiteralType) else []


def _suggest(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
