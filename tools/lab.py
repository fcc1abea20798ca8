"""Play a lab with 40 samples of 5 shots, and score the other heaps as new samples: the figures of docs/lab.md.

SHARED holds corn-count/, corn-varieties/ and tfrecords/.
"""

import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image, ImageOps

import torchcorn
from torchcorn.runs.folder import open_checkpoint

SAMPLES, SHOTS = 40, 5
DEFECTIVE_PERCENT = {"a1": 30, "a2": 25, "a3": 20, "a4": 15, "a5": 10}
GENERATED = {"hue": 10, "size": 30}  # The most that colours are turned, in degrees, and that a heap is shrunk, in %.
DARKER = 0.88
RECIPES = {"corn-moisture": [], "pretrained": ["model.task=regression", "train.stratify=true"]}
NO_FOLDS = ["train.folds=0", "data.test=0", "data.validation=0"]


def draw_heaps(data, seed, new_shots):
    """The lab's heaps and the new ones, each as {name: shots}."""
    shots, random = defaultdict(list), np.random.default_rng(seed)
    for photo in sorted(Path(data).rglob("a*_*_*.jpg"), key=lambda path: path.name):
        shots[heap_of(photo)].append(photo)
    names = random.permutation(sorted(shots)).tolist()
    drawn = [(name, list(random.permutation(shots[name]))) for name in names]
    lab = {name: photos[:SHOTS] for name, photos in drawn[:SAMPLES]}
    return lab, {name: photos[:new_shots] for name, photos in drawn[SAMPLES:]}


def heap_of(photo):
    return Path(photo).name.rsplit("_", 1)[0]


def true_value(heap, target):
    batch, count = heap.split("_")
    if target in GENERATED:
        return round(np.random.default_rng([int(batch[1:]), int(count)]).uniform(0, GENERATED[target]), 1)
    return int(count) if target == "count" else DEFECTIVE_PERCENT.get(batch, 0)


def turn_hue(pixels, degrees):
    """Rotate each colour about the grey axis."""
    grey, angle = pixels.mean(2, keepdims=True), np.radians(degrees)
    return grey + (pixels - grey) * np.cos(angle) + np.cross(np.full(3, 3**-0.5), pixels) * np.sin(angle)


def shrunk(image, percent):
    border = round(image.width * percent / (100 - percent) / 2)
    return ImageOps.expand(image, border).resize(image.size, Image.Resampling.BICUBIC)


def write_photos(heaps, target, folder, gain=1.0):
    for heap, shots in heaps.items():
        value = true_value(heap, target)
        (folder / str(value)).mkdir(parents=True, exist_ok=True)
        for shot in shots:
            image = Image.open(shot).convert("RGB")
            pixels = np.asarray(shrunk(image, value) if target == "size" else image, float)
            pixels = gain * (turn_hue(pixels, value) if target == "hue" else pixels)
            image = Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))
            image.save(folder / str(value) / f"{shot.stem}.png", compress_level=1)
    return folder


def by_heap(photos, values):
    """The mean of each heap's shots, in the order of the heaps' names."""
    members = np.unique([heap_of(photo) for photo in photos], return_inverse=True)[1]
    return np.bincount(members, values) / np.bincount(members)


def column(rows, key):
    return np.array([row[key] for row in rows])


def strangers(shared):
    """Pictures that a model of heaps should flag."""
    colours = ("black", "white", "grey", "orange")
    return {
        "blank": [Image.new("RGB", (256, 256), colour) for colour in colours],
        "dogs": next((shared / "tfrecords").glob("imgraw_lchenyao_dog_train*")),
        "kernels": sorted((shared / "corn-varieties").rglob("*.jpg"))[::10],
    }


def measure_recipe(recipe, overrides, folders, truth, shared):
    run, start = folders["lab"].with_name(recipe), time.process_time()
    stated = torchcorn.train(recipe, folders["lab"], run, [*RECIPES[recipe], *overrides])["test"]
    seconds = time.process_time() - start
    rows = torchcorn.predict(run, folders["new"])
    photos, values = column(rows, "file"), column(rows, "value")
    moves = column(torchcorn.predict(run, folders["darker"]), "value") - values
    found = {
        "mae": np.abs(by_heap(photos, values) - truth).mean(),
        "cpu_seconds": seconds,
        "darker_moves_photo": np.abs(moves).mean(),
        "darker_moves_sample": np.abs(by_heap(photos, moves)).mean(),
    }
    if not (stated and stated["scored"] == "out-of-fold"):
        return found
    samples = torchcorn.predict(run, folders["new"], by_sample=True)
    samples.sort(key=lambda row: Path(row["sample"]).name)
    folds = [column(torchcorn.predict(fold, folders["new"]), "value") for fold in run.glob("folds/[0-9]*")]
    flags = {name: column(torchcorn.predict(run, each), "unfamiliar") for name, each in strangers(shared).items()}
    return found | {
        "stated_mae": stated["mae"],
        "stated_interval": stated["mae_interval"],
        "stretch": open_checkpoint(run).info.assessment.stretch,
        "covered": ((column(samples, "low") <= truth) & (truth <= column(samples, "high"))).mean(),
        "half_width": (column(samples, "high") - column(samples, "value")).mean(),
        "ensemble_mae": np.abs(by_heap(photos, np.mean(folds, 0)) - truth).mean(),
        "flagged": {
            name: f"{np.count_nonzero(reasons)} of {len(reasons)}"
            for name, reasons in (flags | {"new": column(rows, "unfamiliar")}).items()
        },
    }


def frozen_features(photos):
    """ResNet-18's pooled features at its own 224 pixels."""
    import timm

    network = torchcorn.accelerate(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval())
    pixels = np.stack([Image.open(photo).resize((224, 224), Image.Resampling.BICUBIC) for photo in photos]) / 255
    pixels = (pixels - network.pretrained_cfg["mean"]) / network.pretrained_cfg["std"]
    with torch.no_grad():
        batches = torch.from_numpy(pixels).float().permute(0, 3, 1, 2).split(32)
        return torch.cat([network(batch) for batch in batches]).double().numpy()


def ridge(features, values, strength, asked):
    centre = features.mean(0)
    gram = (features - centre) @ (features - centre).T
    weights = np.linalg.solve(gram + strength * gram.trace() * np.eye(len(gram)), values - values.mean())
    return (asked - centre) @ (features - centre).T @ weights + values.mean()


def measure_ridge(folders, truth):
    """The strength is chosen by five folds of the lab's own samples."""
    lab, new = (sorted(folders[name].rglob("*.png")) for name in ("lab", "new"))
    features, values = frozen_features(lab), np.array([float(photo.parent.name) for photo in lab])
    folds = np.unique([heap_of(photo) for photo in lab], return_inverse=True)[1] % 5

    def out_of_fold_error(strength):
        answers = np.empty(len(lab))
        for held in (folds == fold for fold in range(5)):
            answers[held] = ridge(features[~held], values[~held], strength, features[held])
        return np.abs(by_heap(lab, answers - values)).mean()

    answers = ridge(features, values, min(np.logspace(-6, 0, 13), key=out_of_fold_error), frozen_features(new))
    return {"mae": np.abs(by_heap(new, answers) - truth).mean()}


@click.command(help=__doc__)
@click.argument("shared", type=click.Path(exists=True, path_type=Path))
@click.option("--target", type=click.Choice(["count", "defective", *GENERATED]), default="count", show_default=True)
@click.option("--method", type=click.Choice([*RECIPES, "ridge"]), default="corn-moisture", show_default=True)
@click.option("--draw", "draws", type=int, multiple=True, default=(401, 402, 403), show_default=True)
@click.option("--new-shots", default=SHOTS, show_default=True, help="The most shots of each new sample.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder in which the photos and runs stay.")
@click.option("--no-folds", is_flag=True, help="Train only the final model, with no slope correction or stated error.")
def main(shared, target, method, draws, new_shots, overrides, keep, no_folds):
    errors, overrides = [], [*overrides, *(NO_FOLDS if no_folds else [])]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for draw in draws:
            folder = (keep or Path(scratch)) / f"{target}-{draw}"
            lab, new = draw_heaps(shared / "corn-count", draw, new_shots)
            sources = {"lab": (lab, 1), "new": (new, 1), "darker": (new, DARKER)}
            folders = {name: write_photos(heaps, target, folder / name, k) for name, (heaps, k) in sources.items()}
            known, truth = (np.array([true_value(heap, target) for heap in sorted(heaps)]) for heaps in (lab, new))
            if method == "ridge":
                found = measure_ridge(folders, truth)
            else:
                found = measure_recipe(method, overrides, folders, truth, shared)
            found = {"draw": draw, "baseline_mae": np.abs(truth - known.mean()).mean()} | found
            errors.append(found["mae"])
            click.echo(json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 3)))
    click.echo(f"{target}, {method}: mean MAE {np.mean(errors):.2f}")


if __name__ == "__main__":
    main()
