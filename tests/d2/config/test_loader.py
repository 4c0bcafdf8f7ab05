"""Loading YAML configs, and validating their device."""

import shutil

import pytest
import torch
from detectron2.config import get_cfg

from rawdet import RawError
from rawdet.d2.config import find_config, load_config
from rawdet.d2.runs.directory import load_inference_config
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_cli_expecting_error

RELEASED_RUN = RELEASE_0_2_DIRECTORY / "adaptive"
RETINANET_CONFIG = "COCO-Detection/retinanet_R_50_FPN_1x.yaml"


def test_load_config_matches_detectron2_on_model_zoo_configs(tmp_path):
    zoo_directory = find_config(RETINANET_CONFIG).parents[1]
    base_text = (zoo_directory / "Base-RetinaNet.yaml").read_text()
    (tmp_path / "Base-RetinaNet.yaml").write_text(base_text.replace("[32, 64,", "[24, 48,"))
    (tmp_path / "edited").mkdir()
    edited_path = shutil.copy(zoo_directory / RETINANET_CONFIG, tmp_path / "edited")
    for path in [edited_path, *zoo_directory.glob("[CM]*/*.yaml")]:
        actual = load_config(path)
        expected = get_cfg()
        expected.merge_from_file(str(path))
        for key in ("ANCHOR_GENERATOR", "RESNETS", "ROI_HEADS", "RPN", "WEIGHTS"):
            assert actual.MODEL[key] == expected.MODEL[key]
        assert actual.DATASETS == expected.DATASETS
    assert load_config(edited_path).MODEL.ANCHOR_GENERATOR.SIZES[0][0] == 24


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.py", "model = 1", "a.py: defines no `model`"),
        ("a.yaml", "_BASE_: a.yaml", "is its own _BASE_"),
        ("a.yaml", "_BASE_: b.yaml", "b.yaml does not exist"),
        ("a.yaml", "words", "KEY: VALUE"),
    ],
)
def test_invalid_config_error_names_cause(tmp_path, name, text, expected_message):
    (tmp_path / name).write_text(text)
    assert expected_message in run_cli_expecting_error("train", "--config-file", tmp_path / name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_unavailable_gpu_falls_back_to_cpu_only_in_saved_run_config(tmp_path):
    (tmp_path / "user.yaml").write_text("MODEL: {DEVICE: cuda}")
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    saved_path = run / "config.yaml"
    saved_path.write_text(saved_path.read_text().replace("DEVICE: cpu", "DEVICE: cuda:1"))
    assert load_config(saved_path).MODEL.DEVICE == load_inference_config(run).MODEL.DEVICE == "cpu"
    for arguments in ([tmp_path / "user.yaml"], [saved_path, "MODEL.DEVICE", "cuda"]):
        assert "finds no CUDA GPU" in run_cli_expecting_error("train", "--config-file", *arguments)
    for copy_path in (run / "copy.yaml", tmp_path / "config.yaml"):
        with pytest.raises(RawError, match="finds no CUDA GPU"):
            load_config(shutil.copy(saved_path, copy_path))
    assert "no such device" in run_cli_expecting_error(
        "train", "--config-file", "quick", "MODEL.DEVICE", "gpu"
    )


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine with no Apple GPU")
def test_unavailable_mps_device_is_rejected():
    message = run_cli_expecting_error("train", "--config-file", "quick", "MODEL.DEVICE", "mps")
    assert "MODEL.DEVICE is mps, but torch cannot use that device here" in message
