import logging
import os

import click

from torchcorn.cli.options import data_option, device_option, labels_option, module_option, set_option
from torchcorn.cli.output import json_option, print_json, print_line
from torchcorn.spelling import shell_word

logger = logging.getLogger(__name__)


@click.command("train", short_help="Train. The same command again resumes.")
@click.argument("recipe")
@data_option
@click.option("--run", required=True, metavar="RUN", help="The folder for checkpoints and metrics.")
@labels_option
@module_option
@set_option
@device_option
@json_option
def command(
    recipe: str,
    data: str,
    run: str,
    module: str | None,
    overrides: tuple[str, ...],
    device: str,
    as_json: bool,
) -> None:
    """Train RECIPE, a bundled name or a TOML file, on DATA. The same command again resumes.

    Photos are packed into the run folder first. Ctrl-C saves and exits.
    """
    from torchcorn.evaluation.scores import headline
    from torchcorn.training.train import train

    leads = os.environ.get("RANK", "0") == "0"
    if not leads:
        logging.getLogger("torchcorn").setLevel(logging.ERROR)
    result = train(recipe, data, run, overrides, device=device, module=module)
    if not leads:
        return
    if as_json:
        print_json(result)
    else:
        score = "The data has no test split to score."
        if test := result["test"]:
            score = f"{'Cross-validated' if test.get('scored') == 'out-of-fold' else 'Test'} {headline(test)}."
        best = f", and kept the best model, of step {result['best_step']:,}" if result["best_step"] else ""
        print_line(f"Trained to step {result['step']:,}{best}. {score}")
    words = [run, "--module", module] if module else [run]
    logger.info("For curves and mistakes on one page: torchcorn report %s", " ".join(map(shell_word, words)))
