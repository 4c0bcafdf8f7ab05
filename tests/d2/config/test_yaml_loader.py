from pathlib import Path

import pytest
from detectron2 import model_zoo

from rawdet.d2.config.yaml_loader import read_yaml_config
from rawdet.utils.errors import RawError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOLVER:\n  MAX_ITER: 10\nSOLVER:\n  BASE_LR: 0.1\n", "line 3: duplicate key 'SOLVER'"),
        ("MODEL: &model {BACKBONE: *model}\n", "line 1: aliases expand"),
    ],
)
def test_read_yaml_config_rejects_duplicate_keys_and_unbounded_aliases(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(RawError, match=f"config.yaml: .*{message}"):
        read_yaml_config(str(tmp_path / "config.yaml"))


def test_read_yaml_config_reads_zero_padded_integer_as_decimal(tmp_path):
    (tmp_path / "config.yaml").write_text("SOLVER:\n  MAX_ITER: 0100\n")
    assert read_yaml_config(str(tmp_path / "config.yaml")) == {"SOLVER": {"MAX_ITER": 100}}


def test_read_yaml_config_reads_every_model_zoo_config():
    paths = list(Path(model_zoo.get_config_file("Base-RCNN-FPN.yaml")).parent.rglob("*.yaml"))
    assert len(paths) > 50
    for path in paths:
        assert read_yaml_config(str(path)), path
