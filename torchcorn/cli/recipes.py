import click

from torchcorn.cli.output import json_option, print_json, print_table


@click.command("recipes", short_help="List the recipes, or print one to copy and edit.")
@click.argument("name", required=False)
@json_option
def command(name: str | None, as_json: bool) -> None:
    """List the bundled recipes, or print NAME as TOML, to save and edit."""
    from torchcorn.recipe.files import bundled_recipes, load_recipe, recipe_text

    if name and as_json:
        print_json(load_recipe(name))
    elif name:
        load_recipe(name)  # A file that is no recipe is refused.
        click.echo(recipe_text(name), nl=False)
    else:
        purposes = {name: recipe_text(name).splitlines()[0].removeprefix("# ") for name in bundled_recipes()}
        if as_json:
            print_json([{"name": name, "purpose": purpose} for name, purpose in purposes.items()])
        else:
            print_table(["recipe", "purpose"], purposes.items())
