"""Tests of the schedule that follows the dataset."""

import pytest

from rawdet.adaptation.schedule import Schedule, compute_default_step_count


def test_default_step_count_is_proportional_to_a_large_dataset():
    assert compute_default_step_count(800) == 4 * compute_default_step_count(200)
    assert compute_default_step_count(3) == compute_default_step_count(7)


@pytest.mark.parametrize("step_count", [1, 2, 5, 60, 553, 100_000])
def test_schedule_of_any_length_reaches_its_peak_and_scores_its_last_step(step_count):
    schedule = Schedule(-7, step_count, 0)
    factors = [schedule.get_learning_rate_factor(step) for step in range(step_count)]
    assert min(factors) > 0
    assert max(factors) == 1
    assert factors.index(1) <= step_count / 10
    assert schedule.checkpoint_steps[-1] == step_count
    assert len(schedule.checkpoint_steps) <= 8
