import gc
import random

import pytest

from torchcorn import InputError
from torchcorn.recipe.files import bundled_recipes, dump_recipe, load_recipe, recipe_text
from torchcorn.recipe.shapes import place_layers


@pytest.mark.parametrize("name", bundled_recipes())
def test_bundled_recipes_open_with_their_command_and_survive_a_round_trip(name, tmp_path):
    assert f" {name} --data " in recipe_text(name).splitlines()[1]
    (tmp_path / "copy.toml").write_text(dump_recipe(load_recipe(name)))
    assert load_recipe(tmp_path / "copy.toml") == load_recipe(name)
    gc.collect()  # msgspec's collector crashes on some unions of types.


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "train.step is not a recipe key. The nearest is train.steps."),
        ("trian.steps=3", "The nearest is train.steps."),
        ("batch_size=3", "The nearest is train.batch_size."),
        ("optimizer.lr=1", "The nearest is optimizer.learning_rate."),
        ("model.layers.dense1.unit=3", "The nearest is model.layers.6.units."),
        ("model.layers.dense9.units=3", "there is no layer dense9"),
        ("model.layers.0.type=cnv", "should be one of conv, "),
        ("train.precision=half", "should be one of bfloat16, float32, float64"),
        ("train.steps=0", "train.steps is 0"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate is nan"),
        ("optimizer.learning_rate=0,1", "optimizer.learning_rate is '0,1'"),
        ("model.layers.dropout1.keep=0", "keep is 0"),
        ("train.steps", "KEY=VALUE"),
        ("version=2", "Upgrade torchcorn"),
        pytest.param("data.classes=" + "[" * 5000, "too deeply", id="deep"),
        ("train.folds=1", "at least 2"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(InputError) as error:
        load_recipe("corn-tutorial", [override])
    assert message in str(error.value)


def test_overrides_as_shells_leave_them():
    recipe = load_recipe("corn", ["train.steps = 1e3", "data.classes=[a, b c]", "data.group=^[^_]+", "augment.shift="])
    assert (recipe.train.steps, recipe.data.classes, recipe.data.group) == (1000, ("a", "b c"), "^[^_]+")
    assert recipe.augment.shift == 0


def test_a_recipe_as_windows_saves_it(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(recipe_text("corn"), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(path) == load_recipe("corn")
    path.write_text(recipe_text("corn"), encoding="utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        load_recipe(path)


def test_the_schedule_grows_with_the_data_and_not_with_the_last_step():
    recipe = load_recipe("corn", ["schedule.steps=100", "schedule.epochs=2", "train.batch_size=10"])
    assert (recipe.sized_for(50).last_step, recipe.sized_for(5000).last_step) == (100, 1000)
    early = load_recipe(recipe, ["train.steps=7"]).sized_for(5000)
    assert (early.last_step, early.schedule.steps) == (7, 1000)


def test_mangled_recipes_load_or_get_a_message(tmp_path):
    chance, path, refused = random.Random(0), tmp_path / "mangled.toml", 0
    words = ["0", "-1", "[]", "{}", '"x"', "true", "1.5", "[1, 2]", "[{a = 1}]", "inf", "2020-01-01"]
    for _ in range(400):
        parts = recipe_text(chance.choice(list(bundled_recipes()))).replace("\n", " \n ").replace(",", " ,").split(" ")
        values = [at + 1 for at, part in enumerate(parts) if part == "="]
        parts[chance.choice(values) - chance.choice([0, 0, 2])] = chance.choice(words)
        path.write_text(" ".join(parts))
        try:
            place_layers(load_recipe(path), (32, 32, 3), 10)
        except InputError:
            refused += 1
    assert 200 < refused < 400


@pytest.mark.parametrize(
    ("overrides", "shape", "message"),
    [
        (["model.layers.dense2.units=7"], (8, 8, 3), "gives 7 outputs, but the data needs 3"),
        (["model.layers.conv2.padding=valid"], (8, 8, 3), "conv2 has a window larger"),
        (["input.crop=9"], (8, 8, 3), "images are only 8x8"),
        (["model.layers.dense1.units=100000"], (512, 512, 3), "the limit is"),
    ],
)
def test_layers_that_do_not_fit_the_data(overrides, shape, message):
    with pytest.raises(InputError, match=message):
        place_layers(load_recipe("corn-tutorial", overrides), shape, 3)
