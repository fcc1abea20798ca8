"""Scores as rows of text, for the terminal and the report."""

from torchcorn.evaluation.scores import Scores

Table = tuple[list[str], list[list[str]]]


def detail_table(scores: Scores) -> Table:
    """One row for each class, or for each level of the true value."""
    if "per_level" in scores:
        return ["level", "count", "MAE", "RMSE", "bias"], [
            [f"{row['level']:g}", str(row["count"]), f"{row['mae']:.3g}", f"{row['rmse']:.3g}", f"{row['bias']:+.3g}"]
            for row in scores["per_level"]
        ]
    return ["class", "count", "recall", "precision"], [
        [row["class"], str(row["count"]), _percent(row["recall"]), _percent(row["precision"])]
        for row in scores["per_class"]
    ]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
