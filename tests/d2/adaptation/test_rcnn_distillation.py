"""Tests of `rawdet adapt` with Detectron2 runs."""

import shutil

import pytest
import torch

from rawdet import load_detector
from rawdet.commands.demo import write_scene_dataset
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    read_csv_rows,
    run_cli,
    run_cli_expecting_error,
)

SOURCE_RUN_DIRECTORY = RELEASE_0_2_DIRECTORY / "adaptive"


@pytest.fixture(scope="module")
def scene_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("rawdet.commands.demo.SPLIT_SIZES", {"train": 20, "val": 30})
        write_scene_dataset(directory)
    return directory


def test_adapt_improves_the_low_light_ap_of_an_rcnn(scene_dataset, tmp_path, capsys):
    run_directory = tmp_path / "night"
    frame_paths = sorted(scene_dataset.glob("raw/train_*"))
    options = ["--ev", -6, "--keep-last", "--output", run_directory]
    run_cli("adapt", *frame_paths, "--model", SOURCE_RUN_DIRECTORY, *options)
    assert "Before" in capsys.readouterr().out
    file_names = {path.name for path in run_directory.glob("[!.]*")}
    assert file_names == {"config.yaml", "model_final.pth", "adapted.txt", "split.json"}
    assert str(run_directory / "model_final.pth") in (run_directory / "config.yaml").read_text()

    def evaluate_ap50(model):
        run_cli("eval", scene_dataset, "--model", model, "--ev", -6, "--output", tmp_path / "eval")
        return float(read_csv_rows(tmp_path / "eval/results.csv")[0]["AP50"])

    assert evaluate_ap50(run_directory) > evaluate_ap50(SOURCE_RUN_DIRECTORY) + 5
    onnx_path = tmp_path / "night.onnx"
    run_cli("export", run_directory, "--frames", *frame_paths[:2], "--output", onnx_path)
    assert onnx_path.is_file()


def test_trainable_copy_of_an_rcnn_has_the_same_features():
    detector = load_detector(RELEASE_0_2_DIRECTORY / "yeo_johnson")
    images = 255 * torch.rand(2, 3, 64, 96)
    actual = detector.load_trainable_copy().extract_features(images)
    torch.testing.assert_close(actual, detector.extract_features(images), atol=1e-3, rtol=1e-3)


def test_adapt_does_not_reuse_a_run_after_the_model_config_changes(scene_dataset, tmp_path):
    source_directory = shutil.copytree(SOURCE_RUN_DIRECTORY, tmp_path / "source")
    arguments = ["adapt", *sorted(scene_dataset.glob("raw/train_*"))[:5]]
    arguments += ["--model", source_directory, "--steps", 1, "--output", tmp_path / "night"]
    run_cli(*arguments)
    config_path = source_directory / "config.yaml"
    config_path.write_text(config_path.read_text().replace(" FORMAT: RGB", " FORMAT: BGR"))
    assert "other settings" in run_cli_expecting_error(*arguments)
