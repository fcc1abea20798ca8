"""What is stored beside the weights: how to feed and read the model, and how it was trained."""

from msgspec import Struct

from torchcorn.recipe.settings import Recipe, Task
from torchcorn.recipe.shapes import Placed, place_layers
from torchcorn.records.photos import Resize


class ModelCard(Struct, frozen=True, kw_only=True):
    """All that a user of the model needs. Every checkpoint and export carries one."""

    task: Task = "classification"
    classes: tuple[str, ...] = ()  # Empty for regression.
    named: bool = True  # False where the data had only numbers, which `classes` then spells out.
    shape: tuple[int, int, int]  # Height, width, channels.
    resize: Resize  # How a photo is brought to that shape.
    value_mean: float = 0.0  # A regression network gives (value - mean) / std.
    value_std: float = 1.0
    value_count: int = 1  # An imported network may give several values for each image.

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "classification" else self.value_count


class TrainingData(Struct, frozen=True, kw_only=True):
    source: str
    count: int
    fingerprint: str
    has_test_split: bool
    packed: str | None = None  # The folder under packed/ that holds the records, where the run packed them.


class RunInfo(Struct, frozen=True, kw_only=True):
    recipe: Recipe
    card: ModelCard
    data: TrainingData | None = None  # None for an imported checkpoint, until it is trained here.
    versions: dict[str, str] = {}

    @property
    def plan(self) -> tuple[Placed, ...]:
        return place_layers(self.recipe, self.card.shape, self.card.outputs)
