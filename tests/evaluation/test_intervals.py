"""Intervals against tables, and against how often they hold the truth in generated draws."""

import numpy as np
import pytest

from torchcorn.evaluation.intervals import (
    accuracy_interval,
    margin_for,
    margins_from,
    mean_interval,
    student_bound,
    wilson_interval,
)


def test_wilson_interval_matches_published_values():
    # Newcombe (1998), Statistics in Medicine 17, table II, method 3.
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=5e-5)


def test_students_bound_matches_the_tables():
    bounds = [student_bound(0.95, freedom) for freedom in (1, 2, 10, 39, 10**6)]
    assert bounds == pytest.approx([12.706, 4.303, 2.228, 2.023, 1.960], abs=1e-3)


def test_intervals_hold_the_truth_as_often_as_they_say_when_a_lot_errs_together():
    random, lots, held = np.random.default_rng(0), np.repeat(np.arange(20), 5), []
    for _ in range(300):
        errors = 0.8 * random.normal(size=20)[lots] + 0.6 * random.normal(size=100)
        low, high = mean_interval(np.abs(errors), lots)
        least, most = accuracy_interval(errors < 0.8416, lots)
        held.append([low < (2 / np.pi) ** 0.5 < high, least < 0.8 < most])
    assert np.mean(held, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)
    assert mean_interval(np.ones(5), np.zeros(5)) is None
    assert accuracy_interval(np.ones(100, bool), lots) == pytest.approx(wilson_interval(20, 20))


@pytest.mark.parametrize("samples", [6, 40])
def test_margins_cover_nine_in_ten_for_any_number_of_shots(samples):
    random, covered = np.random.default_rng(0), []

    def errors(count, shots):
        return random.normal(size=(count, 1)) + 1.5 * random.normal(size=(count, shots))

    for _ in range(150):
        held_out = errors(samples, 5)
        margins = margins_from(held_out.ravel(), held_out.mean(1), 5, samples)
        covered.append([np.mean(np.abs(errors(100, n).mean(1)) < margin_for(margins, n)) for n in (1, 2, 5)])
    assert np.mean(covered, axis=0) == pytest.approx([0.92] * 3, abs=0.04)
