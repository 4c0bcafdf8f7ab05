"""Tests of `rawdet detect`, with a stored ONNX model."""

import os
import shutil
import sys
import tracemalloc

import pytest

from rawdet import load_detector
from rawdet.commands.detect import detect_files
from rawdet.commands.frame_writer import FrameWriter
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    run_cli,
    run_cli_expecting_error,
    run_subprocess,
)
from tests.support.released_fixtures import read_json

MODEL_PATH = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
SCENE_PATH = RELEASE_0_2_DIRECTORY / "frames/scene.dng"

# Runs the command line, then prints what it imported and the telemetry setting during the import.
IMPORT_RECORDING_PROGRAM = """
import os, sys
from rawdet.cli import main

telemetry_settings = set()

def record_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        telemetry_settings.add(os.environ.get("ORT_DISABLE_TELEMETRY"))

sys.addaudithook(record_import)
main()
print({"torch", "detectron2"} & sys.modules.keys(), telemetry_settings)
"""


@pytest.fixture
def input_directory(tmp_path):
    """Four frames, of which three have the same stem, beside an empty file and a camera's JPEG."""
    directory = tmp_path / "in"
    for name in ("x/a.dng", "y/a.dng", "y/A.DNG", "y/b.dng"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SCENE_PATH, directory / name)
    (directory / "bad.nef").write_bytes(b"")
    (directory / "y/b.jpg").write_text("written by the camera")
    return directory


def test_detect_skips_unreadable_file_and_names_images_uniquely(input_directory, tmp_path, capsys):
    output_directory = tmp_path / "out"
    for _ in range(2):  # the second call replaces the files of the first
        with pytest.raises(SystemExit) as exit_info:
            run_cli("detect", input_directory, "--model", MODEL_PATH, "--output", output_directory)
        assert exit_info.value.code == 1
    assert "bad.nef: the file is empty" in capsys.readouterr().err
    entries = read_json(output_directory / "detections.json")
    assert len({entry["picture"].lower() for entry in entries}) == 4
    assert len(list(output_directory.glob("*.jpg"))) == 4


def test_detect_does_not_overwrite_camera_jpeg(input_directory):
    message = run_cli_expecting_error(
        "detect", input_directory, "--model", MODEL_PATH, "--output", input_directory / "y"
    )
    assert "b.jpg: would be overwritten" in message


@pytest.mark.slow
def test_detect_with_onnx_model_imports_no_torch_and_disables_telemetry(tmp_path):
    arguments = ["detect", SCENE_PATH, "--model", MODEL_PATH, "--output", tmp_path]
    environment = dict(os.environ)
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    result = run_subprocess(
        [sys.executable, "-c", IMPORT_RECORDING_PROGRAM, *arguments], env=environment
    )
    assert result.stdout.endswith("set() {'1'}\n"), result.stderr
    assert read_json(tmp_path / "detections.json")[0]["detections"]


@pytest.mark.slow
def test_detect_memory_does_not_grow_with_frame_count(tmp_path):
    detector = load_detector(MODEL_PATH, size=32)
    frame_paths = [tmp_path / f"{index}.dng" for index in range(200)]
    for path in frame_paths:
        path.symlink_to(SCENE_PATH)
    peak_bytes = {}
    for frame_count in (20, 200):
        tracemalloc.start()
        frame_writer = FrameWriter(frame_paths[:frame_count])
        error_messages = detect_files(detector, frame_writer, tmp_path / str(frame_count))
        peak_bytes[frame_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert not error_messages
    assert peak_bytes[200] < peak_bytes[20] + 20 * SCENE_PATH.stat().st_size
