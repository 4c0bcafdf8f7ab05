"""`detect` does not keep or reuse results that no longer describe its inputs."""

import shutil

import pytest

from rawdet import load_detector
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_cli
from tests.support.released_fixtures import FIXTURE_ROOT, read_json


def detect_frames(frame_directory="frames"):
    model_path = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
    run_cli("detect", frame_directory, "--model", model_path, "--output", "out")
    return [entry["file"] for entry in read_json("out/detections.json")]


def test_corrected_sensor_config_replaces_entries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "frames").mkdir()
    (tmp_path / "frames/a.raw").write_bytes(bytes(64 * 64))
    for height, expected in ((32, ["frames/a.raw#0", "frames/a.raw#1"]), (64, ["frames/a.raw"])):
        config = f"{{format: SRGGB8, black: 0, width: 64, height: {height}}}"
        (tmp_path / "frames/sensor.yaml").write_text(config)
        assert detect_frames() == expected


def test_moved_and_deleted_inputs_lose_their_entries(tmp_path, monkeypatch):
    (tmp_path / "project/frames").mkdir(parents=True)
    for name in "ab":
        path = tmp_path / f"project/frames/{name}.dng"
        shutil.copy(RELEASE_0_2_DIRECTORY / "frames/scene.dng", path)
    monkeypatch.chdir(tmp_path / "project")
    detect_frames()
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert detect_frames() == ["frames/a.dng", "frames/b.dng"]
    (tmp_path / "moved/frames/a.dng").unlink()
    assert detect_frames() == ["frames/b.dng"]


@pytest.mark.slow
def test_result_fingerprint_depends_on_plugin_files(tmp_path, monkeypatch):
    detector = load_detector(FIXTURE_ROOT / "0.4.0/transformers_model")
    plugin_path = tmp_path / "plugin.py"
    monkeypatch.setenv("RAWDET_PLUGINS", str(plugin_path))
    plugin_path.write_text("GAIN = 1")
    original_fingerprint = detector.compute_result_fingerprint()
    plugin_path.write_text("GAIN = 2")
    assert detector.compute_result_fingerprint() != original_fingerprint
