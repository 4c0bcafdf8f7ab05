"""The validation of ranges in a config."""

import pytest

from rawdet import RawError
from rawdet.d2.config import load_config
from rawdet.d2.train import train


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (
            "INPUT.RAW.RELIGHT.EV (0,-5)",
            r"EV must be \(low, high\), got \(0, -5\); write \(-5, 0\)",
        ),
        ("INPUT.RAW.RELIGHT.EV -3", "EV must be two numbers"),
        ("INPUT.RAW.RELIGHT.EV ('a',0)", "EV must be two numbers"),
        ("INPUT.RAW.RELIGHT.COLOR_EV -1", "COLOR_EV must be from 0"),
        ("INPUT.RAW.RELIGHT.MAX_READ_NOISE_GAIN 0.5", "GAIN must be at least 1"),
        ("INPUT.RAW.RELIGHT.PROBABILITY 50", "PROBABILITY must be from 0 to 1"),
        ("INPUT.MIN_SIZE_TRAIN (480,320) INPUT.MIN_SIZE_TRAIN_SAMPLING range", r"\(low, high\)"),
        ("INPUT.MIN_SIZE_TRAIN ()", "MIN_SIZE_TRAIN must be sizes"),
        ("INPUT.CROP.ENABLED True INPUT.CROP.TYPE absolute_range INPUT.CROP.SIZE [9,5]", "low"),
        ("INPUT.CROP.ENABLED True INPUT.CROP.SIZE [384,384]", "CROP.SIZE must be two numbers"),
        ("INPUT.CROP.ENABLED True INPUT.CROP.TYPE center", "CROP.TYPE must be one of"),
        ("INPUT.RAW.DOWNSAMPLE -2", "DOWNSAMPLE must be at least 0"),
        ("DATALOADER.NUM_WORKERS -1", "NUM_WORKERS must be at least 0"),
    ],
)
def test_train_rejects_invalid_range_before_writing(tmp_path, overrides, expected_message):
    with pytest.raises(RawError, match=expected_message):
        train(load_config("finetune", ["OUTPUT_DIR", str(tmp_path / "run"), *overrides.split()]))
    assert not (tmp_path / "run").exists()
