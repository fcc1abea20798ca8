"""The report's opening lines, for someone who did not train the model."""

from torchcorn.errors import some_of
from torchcorn.evaluation.scores import CAVEATS, Scores, extent, interval_text
from torchcorn.runs.card import RunInfo

_SOURCES = {"names": "file names", "folders": "folders", "sheet": "label file", "group": "given group"}


def title_of(info: RunInfo) -> str:
    if quantity := _quantity(info):
        return f"{quantity} from photos"
    return "A value from photos" if info.card.task == "regression" else "Classes from photos"


def summary_of(info: RunInfo, scores: Scores | None, is_own_data: bool) -> list[tuple[str, str]]:
    lines = [_subject(info)]
    if data := info.data:
        if data.samples_from:
            has_lots = is_own_data and scores and scores.get("samples", 0) < scores.get("answers", 0)
            units = "lots" if has_lots else "samples"
            basis = f" of {data.samples:,} independent {units}, going by the {_SOURCES[data.samples_from]}"
        else:
            basis = ", each taken as an independent sample" * bool(data.samples)
        lines.append(("Trained on", f"{data.count:,} images{basis}."))
    if scores is None:
        return [*lines, ("Tested on", "Nothing: the run has no test data at hand.")]
    lines += [("Tested on", f"{extent(scores)}. {_split(info, scores, is_own_data)}"), *_result(scores)]
    if info.assessment and (margins := info.assessment.margins):
        mean = f", and ±{margins.sample:.3g} for the mean of {margins.shots:.0f} shots" * (margins.shots >= 1.5)
        lines.append(("A new answer", f"Its 90% interval is ±{margins.photo:.3g} for one photo{mean}."))
    return lines


def _quantity(info: RunInfo) -> str | None:
    return info.recipe.data.quantity or (info.data.quantity if info.data else None)


def _subject(info: RunInfo) -> tuple[str, str]:
    if info.card.task == "classification":
        return "Classes", f"{len(info.card.classes):,}: {some_of(info.card.classes, 12)}."
    values = info.assessment.familiar.values if info.assessment else None
    span = ", from {:g} to {:g} in training".format(*values) if values else ""
    if quantity := _quantity(info):
        return "Quantity", f"{quantity}{span}. Every error below is in its unit."
    return "Quantity", f"The value in the labels{span}. Its name and unit were not given (data.quantity)."


def _split(info: RunInfo, scores: Scores, is_own_data: bool) -> str:
    scored = scores.get("scored", "held-out")
    if scored == "out-of-fold" and info.data:
        return (
            f"By cross-validation: the samples were split into {info.data.folds} folds, and each was scored by a model "
            "that had seen none of its photos. The final model has used every sample."
        )
    if scored in CAVEATS:
        return f"This is {CAVEATS[scored]}."
    if info.data is None:
        return "The model was imported, so what it was trained on is not known."
    where = "They were split off before training" if is_own_data else "They were given for this report"
    return f"{where}, and the model has seen no photo of them."


def _result(scores: Scores) -> list[tuple[str, str]]:
    is_averaged = scores.get("answers", scores["count"]) < scores["count"]
    if "accuracy" in scores:
        text = f"accuracy {scores['accuracy']:.2%}{interval_text(scores)}."
        if is_averaged:
            text += f" Each sample's shots are averaged; single photos are {scores['photo_accuracy']:.1%} right."
        counts = [row["count"] for row in scores.get("per_class", ())]
        baseline = f"{max(counts) / sum(counts):.1%}, by always naming the commonest class." if counts else None
        return [("Result", f"It has {text}"), *([("Baseline", baseline)] if baseline else [])]
    text = f"{scores['mae']:.3g} on average{interval_text(scores)}, as the mean absolute error (MAE)."
    text += f" The bias is {scores['bias']:+.3g}."
    if is_averaged:
        text += f" Each sample's shots are averaged; a single photo is off by {scores['photo_mae']:.3g}."
    return [("Error", text), ("Baseline", f"{scores['baseline_mae']:.3g}, by always guessing the training mean.")]
