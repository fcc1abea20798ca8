import pytest

from tests.helpers import make_photos
from torchcorn.comparing.child import tensorflow_child
from torchcorn.comparing.twin.feeding import ShortRun
from torchcorn.recipe.files import load_recipe
from torchcorn.training.job import prepare_job
from torchcorn.training.state import initial_checkpoint

# Every row of the table of differences has a part to play here.
EVERYTHING = """
[data]
size = 14
[input]
range = [0, 255]
crop = 12
standardise = true
[augment]
random_crop = true
shift = 1
flip_left_right = true
flip_up_down = true
transpose = true
brightness = 63
contrast = [0.2, 1.8]
[model]
layers = [
    { type = "conv", channels = 12, kernel = 3, stride = 2, std = 0.2, bias = 0.1 },
    { type = "max_pool", kernel = 3, stride = 2 },
    { type = "relu" },
    { type = "lrn", radius = 4, alpha = 0.01, beta = 0.75 },
    { type = "conv", channels = 4, kernel = [2, 3], std = 0.2, bias = false },
    { type = "average_pool" },
    { type = "dense", units = 32, std = 0.2, bias = 0.1, l2 = 1e-3 },
    { type = "relu" },
    { type = "dropout", keep = 0.7 },
    { type = "dense", std = 0.2, l2 = 1e-3 },
]
[optimizer]
learning_rate = 0.01
[schedule]
decay = 0.9
decay_every = 2.5
[average]
decay = 0.5
[train]
steps = 23
batch_size = 5
kernels = "stock"
precision = "float64"
"""


@pytest.fixture(scope="session")
def tensorflow(tensorflow_python):
    with tensorflow_child(tensorflow_python) as child:
        child.ask("start", threads=1)
        yield child


@pytest.fixture(scope="session")
def prepare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    make_photos(folder / "photos", ("11.8", "13", "20"))
    make_photos(folder / "photos", ("11.8",), seed=1)
    (folder / "everything.toml").write_text(EVERYTHING)

    def prepared(*overrides, recipe=folder / "everything.toml"):
        job = prepare_job(load_recipe(recipe, overrides), folder / "photos", folder / "packed")
        return ShortRun(initial_checkpoint(job.info), job.train)

    return prepared
