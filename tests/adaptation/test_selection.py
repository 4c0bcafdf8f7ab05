"""Tests of checkpoint selection, on a model whose one weight is the number of steps."""

import io

import pytest
import torch

from rawdet.adaptation.selection import StudentSelector
from tests.support.adaptation import make_metrics


@pytest.mark.parametrize(
    ("scores_by_weight", "keep_last", "expected_weight"),
    [
        pytest.param({2: (3, 99), 4: (6, 98)}, False, 4, id="last"),
        pytest.param({2: (6, 99), 4: (3, 99)}, False, 2, id="earlier"),
        pytest.param({2: (0, 99), 4: (-2, 70)}, False, 0, id="start"),
        pytest.param({2: (3, 99), 4: (9, 70), 3: (7, 98)}, False, 3, id="interpolated"),
        pytest.param(
            {2: (3, 70), 4: (9, 60), 3: (7, 65), 1: (2, 90)}, False, 0, id="worse_in_daylight"
        ),
        pytest.param({4: (-2, 70)}, True, 4, id="keep_last"),
    ],
)
def test_selector_loads_the_best_weights(scores_by_weight, keep_last, expected_weight):
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    model.weight.zero_()
    reported_checkpoints = []
    selector = StudentSelector(
        model,
        lambda: make_metrics(*scores_by_weight[model.weight.item()]),
        reported_checkpoints.append,
        keep_last,
    )
    for step in (2, 4):
        model.weight.fill_(step)
        selector.score_checkpoint(step, is_last=step == 4)
        assert model.weight.item() == step
    buffer = io.BytesIO()
    torch.save(selector.state_dict(), buffer)
    model.weight.zero_()
    selector = StudentSelector(model, None, None, keep_last)  # as in a resumed run
    selector.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    selector.load_selected_weights()
    assert model.weight.item() == expected_weight
    assert repr(reported_checkpoints) == repr(selector.checkpoints)  # they contain NaN
