"""The models and output directories of released versions that need no Detectron2."""

import json
from pathlib import Path

import onnx
import pytest

from rawdet.cli import main
from tests.support.released_fixtures import (
    FIXTURE_ROOT,
    assert_adapt_reuses_output,
    assert_released_boxes,
    assert_rerun_replaces_output,
    enter_fixture_copy,
    get_released_arguments,
    read_json,
)
from tests.support.tiny_models import simulate_transformers_upgrade

pytestmark = pytest.mark.slow


@pytest.fixture
def fixture_copy(tmp_path, monkeypatch):
    enter_fixture_copy(tmp_path, monkeypatch)


def read_onnx_interface(path):
    """Return the metadata, and the input and output names, of the ONNX file at `path`."""
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    input_names = [value.name for value in model.graph.input]
    output_names = [value.name for value in model.graph.output]
    return json.loads(metadata["rawdet"]), input_names, output_names


@pytest.mark.parametrize(
    ("version", "file_name", "format_version"),
    [
        ("0.2.0", "adaptive.onnx", 1),
        ("0.2.0", "rgb.onnx", 1),
        ("0.3.0", "rcnn.onnx", 2),
        ("0.4.0", "rcnn.onnx", 3),
        ("0.4.0", "hub.onnx", 3),
        ("0.6.0", "joined.onnx", 4),
    ],
)
def test_onnx_file_gives_released_boxes(tmp_path, version, file_name, format_version):
    path = FIXTURE_ROOT / version / file_name
    assert read_onnx_interface(path)[0]["format"] == format_version
    name = path.stem if version == "0.2.0" else file_name
    assert_released_boxes(path, version, name, tmp_path)


@pytest.mark.parametrize(("version", "format_version"), [("0.3.0", 1), ("0.4.0", 2)])
def test_adapted_hub_model_gives_released_boxes(tmp_path, version, format_version):
    path = FIXTURE_ROOT / version / "adapted_hub"
    assert read_json(path / "rawdet.json")["format"] == format_version
    assert_released_boxes(path, version, "adapted_hub", tmp_path)


def test_transformers_directory_of_a_run_gives_released_boxes(tmp_path):
    path = FIXTURE_ROOT / "0.7.0/frozen_hub/transformers"
    assert read_json(path / "rawdet.json")["format"] == 3
    assert_released_boxes(path, "0.7.0", "frozen_hub", tmp_path)


@pytest.mark.parametrize(
    "output_name",
    ["datasets/dng", "datasets/bare", "detections", "prelabels", "rendered", "evaluation"],
)
def test_rerun_replaces_released_output(fixture_copy, output_name):
    released_paths = set(Path(output_name).rglob("*"))
    assert_rerun_replaces_output(output_name)
    assert released_paths <= set(Path(output_name).rglob("*"))


def test_rerun_with_another_seed_does_not_overwrite_released_output(fixture_copy):
    with pytest.raises(SystemExit, match="datasets/dng/raw/0.dng"):
        main([*get_released_arguments("datasets/dng"), "--seed", "4"])


def test_frontend_export_replaces_released_file_and_keeps_its_interface(fixture_copy):
    released_interface = read_onnx_interface("frontend.onnx")
    assert_rerun_replaces_output("frontend.onnx")
    assert read_onnx_interface("frontend.onnx") == released_interface


def test_adapt_reuses_released_hub_run_after_a_transformers_upgrade(fixture_copy, monkeypatch):
    simulate_transformers_upgrade(monkeypatch)
    assert_adapt_reuses_output("adapted_hub")
