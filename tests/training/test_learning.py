"""Learning that a damaged trainer cannot fake: generated marks that differ in shape alone.

Colour, brightness, contrast and the amount of ink say nothing of the answer, so the filters have to be learnt. The
runs are too short for a slower trainer to catch up. The last test holds the limits against such trainers.
"""

import numpy as np
import pytest

import torchcorn
from torchcorn.data.batches import Batches
from torchcorn.records.format.writing import encode_example, write_records

SIDE, CELL, MARKS = 18, 6, 4
# A plus, a cross, a T and an L, of five pixels each.
SHAPES = np.array([list(map(int, shape)) for shape in ("010111010", "101010101", "111010010", "100100111")])

# Over a dozen seeds, sound runs end below 0.007 and 0.17. No damaged one was seen below 0.18 and 0.24.
MOST_LOSS, MOST_MAE = 0.04, 0.21

RECIPE = f"""
data = {{ shape = [{SIDE}, {SIDE}, 3] }}
input = {{ range = [-2, 2] }}
augment = {{ shift = 1 }}
optimizer = {{ type = "adamw", learning_rate = 0.02, orthogonalise = true }}
schedule = {{ steps = 150, warmup_steps = 5, cosine_to = 0.05 }}
average = {{ decay = 0.9 }}
train = {{ batch_size = 16, stratify = true, kernels = "stock", folds = 0, save_every = 1000 }}

[model]
layers = [
    {{ type = "conv", channels = 8, kernel = 3, std = 0.27, bias = false }},
    {{ type = "batch_norm" }},
    {{ type = "relu" }},
    {{ type = "conv", channels = 16, kernel = 3, std = 0.17, bias = false }},
    {{ type = "max_pool" }},
    {{ type = "batch_norm" }},
    {{ type = "relu" }},
    {{ type = "global_pool" }},
    {{ type = "dense", std = 0.5 }},
]
"""


def picture(shapes, random):
    """Each shape in a cell of its own, in noise, on a ground of any colour."""
    ink, across = np.zeros((SIDE, SIDE, 1)), SIDE // CELL
    for shape, cell in zip(shapes, random.permutation(across**2), strict=False):
        top, left = np.multiply(divmod(cell, across), CELL) + random.integers(1, CELL - 3, 2)
        ink[top : top + 3, left : left + 3, 0] = SHAPES[shape].reshape(3, 3)
    pixels = random.uniform(30, 130, 3) + ink * random.uniform(70, 100) + random.normal(0, 10, (SIDE, SIDE, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def labelled_shapes(task, number):
    """A class is a shape. A value is how many of the marks are crosses; the others are pluses."""
    if task == "classification":
        return number % len(SHAPES), [number % len(SHAPES)] * MARKS
    crosses = number % (MARKS + 1)
    return crosses, [1] * crosses + [0] * (MARKS - crosses)


def learn(folder, task, seed=0, overrides=()):
    """The scores on new pictures."""
    random = np.random.default_rng(seed)
    (folder / "records").mkdir(parents=True)
    for split, count in (("train", 400), ("test", 200)):
        labels, shapes = zip(*(labelled_shapes(task, number) for number in random.permutation(count)), strict=True)
        images = (picture(each, random).tobytes() for each in shapes)
        write_records(folder / "records" / f"{split}.tfrecords", map(encode_example, images, map(int, labels)))
    (folder / "recipe.toml").write_text(RECIPE)
    settings = [f"model.task={task}", f"train.seed={seed}", *overrides]
    settings += ["data.numbered_classes=false"] if task == "regression" else []
    return torchcorn.train(folder / "recipe.toml", folder / "records", folder / "run", settings)["test"]


def shortfall(scores):
    """Over 1 is a failure. The loss notices wrong labels and slow learning long before the accuracy does."""
    return scores["loss"] / MOST_LOSS if "loss" in scores else scores["mae"] / MOST_MAE


def test_it_learns_to_tell_shapes_apart(tmp_path):
    scores = learn(tmp_path, "classification")
    assert scores["accuracy"] > 0.97 and shortfall(scores) < 1


def test_it_learns_to_count_one_shape_among_others(tmp_path):
    assert shortfall(learn(tmp_path, "regression")) < 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_limits_lie_between_a_sound_trainer_and_damaged_ones(tmp_path, monkeypatch, task, seed):
    def with_a_quarter_out_of_step(batches, step, sound=Batches.__getitem__):
        batch = sound(batches, step)
        batch.targets[-4:] = batch.targets[-4:].roll(1)
        return batch

    assert shortfall(learn(tmp_path / "sound", task, seed)) < 1
    assert shortfall(learn(tmp_path / "frozen", task, seed, ['model.freeze=["conv*"]'])) > 1
    assert shortfall(learn(tmp_path / "slow", task, seed, ["optimizer.learning_rate=0.002"])) > 1
    monkeypatch.setattr(Batches, "__getitem__", with_a_quarter_out_of_step)
    assert shortfall(learn(tmp_path / "mislabelled", task, seed)) > 1
