"""What is measured of a model in training: its scores, and at the end what `predict` needs for intervals and flags."""

import numpy as np
from msgspec.structs import replace

from torchcorn.data.recognition import announce_left_out, recognise
from torchcorn.data.samples import Samples, evenly_spaced
from torchcorn.evaluation.familiarity import learn_familiar
from torchcorn.evaluation.intervals import margins_from
from torchcorn.evaluation.outputs import model_outputs
from torchcorn.evaluation.scores import brief, score_model
from torchcorn.evaluation.slope import corrected
from torchcorn.evaluation.verdicts import VERDICT, judge, model_verdicts, one_for_each_sample
from torchcorn.model.user_module import evaluating
from torchcorn.runs.card import Assessment, Margins, RunInfo
from torchcorn.runs.metrics import Row
from torchcorn.runs.seen import UNKNOWN
from torchcorn.training.job import Job
from torchcorn.training.state import TrainState
from torchcorn.training.step import seeded
from torchcorn.training.team import Team

_MOST_IMAGES = 2000


def team_outputs(state: TrainState, samples: Samples, team: Team) -> np.ndarray:
    """The predictor's outputs on every sample once, each rank computing its share."""
    with evaluating(state.network), seeded(state):
        own = model_outputs(state.predictor, samples.subset(team.share(len(samples))), state.device)
    return np.concatenate(team.collect(own))


def scored_row(state: TrainState, samples: Samples, split: str, team: Team) -> Row:
    with evaluating(state.network), seeded(state):
        scores = score_model(state.predictor, samples, state.device, team.share, team.collect)
    return {"step": state.step, "split": split, **brief(scores)}


def assess(state: TrainState, job: Job, out_of_fold: np.ndarray | None) -> RunInfo:
    """`out_of_fold` holds an output for each of `job.train`, from the model that did not see it.

    The margins come from those, or else from the predictor's errors on the test or the validation split.
    """
    info, is_regression = job.info, job.info.card.task == "regression"
    folded = errors = np.zeros(0, VERDICT)
    stretch = 1.0
    if UNKNOWN not in info.seen:
        if out_of_fold is not None:
            folded = errors = _new_to_the_run(job, judge(info.card, out_of_fold, job.train.targets, job.train))
            if is_regression and info.recipe.train.correct_slope and len(folded):
                stretch, folded = corrected(folded, info.card.value_mean)
                errors = folded
        elif is_regression and (held_out := job.test or job.validation):
            with evaluating(state.network), seeded(state):
                errors = model_verdicts(state.predictor, _some_whole_samples(held_out), state.device)
    assessment = Assessment(
        familiar=learn_familiar(job.train, info.recipe.augment, is_regression),
        margins=_margins(errors) if is_regression and len(errors) else None,
        out_of_fold=folded.tobytes(),
        stretch=stretch,
    )
    return replace(info, assessment=assessment)


def _new_to_the_run(job: Job, verdicts: np.ndarray) -> np.ndarray:
    """Every fold starts from the earlier run's weights, so what that run saw is in none of them held out."""
    if not (job.info.data and (inherited := job.info.seen[: job.info.data.inherited])):
        return verdicts
    known = recognise(inherited, job.train, job.info.card)
    announce_left_out(known, "the out-of-fold score")
    return verdicts[~known.lots]


def _some_whole_samples(samples: Samples) -> Samples:
    units = np.unique(samples.units)
    wanted = max(100, _MOST_IMAGES * len(units) // len(samples))
    return samples.subset(np.isin(samples.units, units[evenly_spaced(len(units), wanted)]))


def _margins(verdicts: np.ndarray) -> Margins | None:
    by_sample = one_for_each_sample(verdicts)
    errors = verdicts["said"] - verdicts["target"], by_sample["sample_said"] - by_sample["target"]
    if not np.isfinite(errors[0]).all():
        return None
    return margins_from(*errors, len(verdicts) / len(by_sample), len(np.unique(verdicts["lot"])))
