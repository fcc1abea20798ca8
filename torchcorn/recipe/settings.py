"""Every key of a recipe, with its range and default. docs/recipes.md explains them."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from torchcorn.recipe.layers import Amount, Backbone, Count, Layer, Number, Window

RECIPE_VERSION = 1

Steps = Annotated[int, Meta(ge=0, le=1_000_000_000)]
Period = Annotated[int, Meta(ge=1, le=1_000_000_000)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Task = Literal["classification", "regression"]


class _Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


class Data(_Section, frozen=True):
    size: Window = 128
    channels: Literal[1, 3] = 3
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    test: Fraction | None = None  # Unless it is given, cross-validation holds out no test split.
    validation: Fraction = 0.0
    validation_first: Steps = 0
    split_seed: Seed = 0
    group: str | None = None
    group_column: str | int | None = None
    labels: str | None = None
    label_column: str | int | None = None
    decimal: Literal["point", "comma"] | None = None
    skip_bad: bool = False
    numbered_classes: bool | None = None  # Whether labels that are numbers are classes, or measured values.
    quantity: str | None = None  # What is measured, with its unit, for the report.
    classes: tuple[str | int | float, ...] | None = None
    image_key: str | None = None
    label_key: str | None = None
    shape: tuple[Count, Count, Count] | None = None
    dtype: Literal["uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64"] | None = None
    pixel_range: tuple[Number, Number] | None = None
    channel_order: Literal["rgb", "bgr"] | None = None  # Of the records' pixels. Every model takes RGB.

    def __post_init__(self) -> None:
        if self.validation and self.validation_first:
            raise ValueError("set `validation` or `validation_first`, and the other to 0")

    @property
    def test_share(self) -> float:
        return 0.3 if self.test is None else self.test


class Input(_Section, frozen=True):
    range: tuple[Number, Number] = (0.0, 1.0)  # What black and white become.
    crop: Window | None = None
    standardise: bool = False

    def __post_init__(self) -> None:
        if self.range[0] == self.range[1]:
            raise ValueError("`range` needs two different values")


class Augment(_Section, frozen=True):
    random_crop: bool = False
    shift: Annotated[int, Meta(ge=0, le=10_000)] = 0
    flip_left_right: bool = False
    flip_up_down: bool = False
    transpose: bool = False
    zoom: Fraction = 0.0  # Enlarge or shrink half of the images by a factor of up to 1 + zoom.
    gain: Fraction = 0.0  # Multiply each image by a factor up to this far from 1, as another exposure would.
    channel_gain: Fraction = 0.0  # And each channel by a factor of its own, as another white balance would.
    brightness: Amount = 0.0
    contrast: tuple[Amount, Amount] | None = None

    @property
    def turns(self) -> bool:
        """Whether training shows square images in all four orientations."""
        return self.transpose and self.flip_left_right and self.flip_up_down


class Model(_Section, frozen=True):
    layers: Annotated[tuple[Layer, ...], Meta(max_length=10_000)] = ()  # Empty for the user's own module.
    freeze: tuple[str, ...] = ()
    task: Task = "classification"
    tie_turns: bool = False  # Only where the augmentation says that orientation means nothing.
    tf_step: tuple[str, Literal["int32", "int64"]] | None = None  # The step's name and type in a TensorFlow checkpoint.

    @property
    def has_backbone(self) -> bool:
        return any(isinstance(layer, Backbone) for layer in self.layers)


class Loss(_Section, frozen=True):
    reduction: Literal["mean", "sum"] = "mean"
    class_weights: Literal["balanced"] | tuple[Amount, ...] | None = None
    label_smoothing: Fraction = 0.0
    error: Literal["squared", "absolute"] = "squared"


class Optimizer(_Section, frozen=True):
    type: Literal["adam", "adamw", "sgd", "rmsprop"] = "adam"
    learning_rate: Annotated[float, Meta(gt=0, le=1e30)] = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Amount = 1e-8  # `load_recipe` gives RMSProp TensorFlow's default instead.
    weight_decay: Amount = 0.0  # And AdamW torch's.
    momentum: Fraction = 0.0
    nesterov: bool = False
    decay: Fraction = 0.9  # Of RMSProp's mean square.
    centered: bool = False
    orthogonalise: bool = False  # The filters' gradients, before any L2 term is added.


class Schedule(_Section, frozen=True):
    steps: Period = 1000
    epochs: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    warmup_steps: Steps = 0
    decay: Annotated[float, Meta(gt=0, le=1)] = 1.0
    decay_every: Annotated[float, Meta(gt=0, le=1e12)] = 1.0
    cosine_to: Fraction | None = None


class Average(_Section, frozen=True):
    decay: Fraction = 0.0  # 0 keeps no average.
    warm_up: bool = True  # TensorFlow's `num_updates` argument.


class Train(_Section, frozen=True):
    steps: Period | None = None
    batch_size: Count = 100
    stratify: bool = False
    seed: Seed = 0
    log_every: Period = 10
    save_every: Period = 100
    evaluate_every: Period = 100
    keep: Annotated[int, Meta(ge=2)] = 3  # One alone would leave nothing behind a damaged file.
    precision: Literal["float32", "float64", "bfloat16"] = "float32"
    kernels: Literal["auto", "fused", "stock"] = "auto"
    start_from: str | None = None
    patience: Period | None = None  # In evaluations.
    folds: Annotated[int, Meta(ge=0, le=1000)] | None = None  # None leaves it to the data, and 0 turns it off.
    correct_slope: bool = False  # Of a cross-validated regression.

    def __post_init__(self) -> None:
        if self.folds == 1:
            raise ValueError("`folds` should be at least 2, or 0 for no cross-validation")
        if self.folds and self.patience:
            raise ValueError("`patience` needs a validation split, and with `folds` every sample is trained on")

    @property
    def weight_type(self) -> str:
        """The type of weights and inputs. bfloat16 is autocast over float32."""
        return "float64" if self.precision == "float64" else "float32"


class Recipe(_Section, frozen=True, kw_only=True):
    version: int = RECIPE_VERSION
    data: Data = Data()
    input: Input = Input()
    augment: Augment = Augment()
    model: Model = Model()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    average: Average = Average()
    train: Train = Train()

    def __post_init__(self) -> None:
        if self.model.task == "regression" and (self.loss.class_weights or self.loss.label_smoothing):
            raise ValueError("loss.class_weights and loss.label_smoothing are for classification only")

    @property
    def last_step(self) -> int:
        """Where the run stops. It is apart from the schedule's length, so raising it changes no earlier step."""
        return self.train.steps or self.schedule.steps

    def sized_for(self, record_count: int) -> "Recipe":
        """The recipe with its schedule lengthened to cover `schedule.epochs` of this many records."""
        steps = max(self.schedule.steps, math.ceil(self.schedule.epochs * record_count / self.train.batch_size))
        return replace(self, schedule=replace(self.schedule, steps=steps))
