"""Whether the label-free scores justify recommending an adapted model."""

from math import nan

import pytest

from tests.support.adaptation import make_metrics


@pytest.mark.parametrize(
    ("label_count", "gain", "daylight_ap", "expected"),
    [
        pytest.param(300, 2, 99, True, id="gain_without_daylight_loss"),
        pytest.param(3000, 0.5, 99, False, id="negligible_gain"),
        pytest.param(20, 2, 99, False, id="gain_below_standard_error"),
        pytest.param(20, -3, 99, False, id="loss"),
        pytest.param(20, 25, 70, False, id="gain_with_daylight_loss"),
        pytest.param(19, 25, 100, False, id="too_few_pseudo_labels"),
        pytest.param(0, nan, nan, False, id="no_pseudo_labels"),
    ],
)
def test_is_improvement_requires_a_gain_and_no_daylight_loss(
    label_count, gain, daylight_ap, expected
):
    assert make_metrics(gain, daylight_ap, label_count).is_improvement == expected
