from typing import Any

import click

from torchcorn.cli.options import data_option, device_option, labels_option, module_option, set_option, weights_option
from torchcorn.cli.output import json_option, print_json, print_line, print_table

_MAX_MATRIX_CLASSES = 30


@click.command("evaluate", short_help="Score the images that a model has not seen.")
@click.argument("run")
@data_option
@labels_option
@weights_option
@click.option("--watch", is_flag=True, help="Score each new checkpoint, one line each, until the run's last step.")
@click.option("--include-training", is_flag=True, help="Leave nothing out, and call the score a training score.")
@module_option
@set_option
@device_option
@json_option
def command(run: str, data: str, watch: bool, as_json: bool, **options: Any) -> None:
    """Score RUN, a run folder, checkpoint or export, on the test split of DATA, or on all of it if it has none.

    Images and samples that the model was trained on are left out.
    --set takes data.* keys, for data laid out differently from the training data.
    """
    from torchcorn.evaluation import evaluate
    from torchcorn.evaluation.scores import headline

    results = evaluate.watch(run, data, **options) if watch else [evaluate.evaluate(run, data, **options)]
    for scores in results:
        if as_json:
            print_json(scores, one_line=watch)
            continue
        print_line(f"Step {scores['step']:,}, {scores['weights']} weights: {headline(scores)}")
        if not watch:
            _print_details(scores)


def _print_details(scores: dict[str, Any]) -> None:
    from torchcorn.evaluation.tables import detail_table

    click.echo()
    print_table(*detail_table(scores))
    if scores.get("confusion") and len(scores["confusion"]) <= _MAX_MATRIX_CLASSES:
        names = [row["class"] for row in scores["per_class"]]
        click.echo()
        rows = [[name, *counts] for name, counts in zip(names, scores["confusion"], strict=True)]
        print_table(["true \\ predicted", *names], rows)
