"""`detect`, pre-labeling and `eval` keep finished frames, and process only what changed."""

import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import cv2
import pytest

from rawdet import load_detector
from rawdet.commands.detect import detect_files
from rawdet.commands.frame_writer import FrameWriter
from rawdet.detectors.onnx.detector import OnnxDetector
from rawdet.raw.io.sequence import list_frames
from rawdet.utils.output_directory import OutputDirectory, lock_output_directory
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    run_cli,
    run_cli_expecting_error,
    run_subprocess,
    write_toy_dataset,
)
from tests.support.output_safety import get_exit_code, limit_file_size
from tests.support.released_fixtures import FIXTURE_ROOT, read_json
from tests.support.video_clips import make_scene_counts, write_clip

MODEL_PATH = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
OTHER_MODEL_PATH = RELEASE_0_2_DIRECTORY / "rgb.onnx"
FRAME_COUNT = 5
COMMANDS = {
    "detect": ["detect", "toy/raw"],
    "video": ["detect", "toy/raw", "--video"],
    "prelabel": ["detect", "toy/raw", "--format", "coco", "--min-score", "0"],
    "eval": ["eval", "toy"],
}

# Prints a line for each inference. After inference number argv[1], it sends itself SIGKILL once
# argv[2] more functions have been called or have returned.
SELF_KILLING_PROGRAM = """
import itertools, os, signal, sys
from rawdet.cli import main
from rawdet.detectors.onnx.detector import OnnxDetector

inference_numbers, event_numbers = itertools.count(1), itertools.count(1)
infer = OnnxDetector.infer

def count_event(*arguments):
    if next(event_numbers) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

def count_inference(*arguments):
    print("inference", flush=True)
    if next(inference_numbers) == int(sys.argv[1]):
        sys.setprofile(count_event)
    return infer(*arguments)

OnnxDetector.infer = count_inference
main(sys.argv[3:])
"""


class InferenceCounter:
    """Counts the frames that ONNX models process, and raises `signal_number` at one of them."""

    def __init__(self):
        self.count = 0
        self.signal_number = None
        self.signal_count = None

    def add_frames(self, frame_count):
        self.count += frame_count
        if self.count == self.signal_count:
            self.signal_count = None
            signal.raise_signal(self.signal_number)

    def run_command(self, arguments):
        """Run a command that must succeed, and return the number of frames that it processed."""
        self.count = 0
        run_cli(*arguments)
        return self.count

    def interrupt_command(self, arguments, frame_count, signal_number=signal.SIGINT):
        self.count = 0
        self.signal_number = signal_number
        self.signal_count = frame_count
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*arguments)
        assert exit_info.value.code == 128 + signal_number


@pytest.fixture(autouse=True)
def enter_toy_dataset_root(monkeypatch):
    monkeypatch.chdir(write_toy_dataset(FRAME_COUNT).parent)


@pytest.fixture(scope="module")
def detectors():
    return {str(path): load_detector(path) for path in (MODEL_PATH, OTHER_MODEL_PATH)}


@pytest.fixture
def counter(monkeypatch, detectors):
    counter = InferenceCounter()
    infer = OnnxDetector.infer

    def count_inference(detector, batch, pictures):
        counter.add_frames(len(batch))
        return infer(detector, batch, pictures)

    monkeypatch.setattr(OnnxDetector, "infer", count_inference)
    monkeypatch.setattr("rawdet.factory.load_detector", lambda name, *_, **__: detectors[name])
    return counter


def build_arguments(command, output_directory="out", model_path=MODEL_PATH):
    command = COMMANDS[command] if isinstance(command, str) else command
    return [*command, "--model", str(model_path), "--output", output_directory]


def read_visible_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }


def read_image_names():
    return {entry["file"]: entry.get("picture") for entry in read_json("out/detections.json")}


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_rerun_after_sigkill_equals_uninterrupted_run(counter, command):
    expected_count = counter.run_command(build_arguments(command))
    Path("out").rename("expected")  # a report states its command, so both runs use the same one
    rng = random.Random(command)
    kill_point = [str(rng.randint(2, FRAME_COUNT - 2)), str(rng.randint(1, 1000))]
    arguments = build_arguments(command)
    result = run_subprocess([sys.executable, "-c", SELF_KILLING_PROGRAM, *kill_point, *arguments])
    assert result.returncode == -signal.SIGKILL, result.stderr
    total_count = result.stdout.count("inference") + counter.run_command(arguments)
    assert total_count <= expected_count + OnnxDetector.batch_size
    assert read_visible_files("out") == read_visible_files("expected")
    assert not [path for path in Path("out").glob(".*") if path.is_dir()]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_detect_writes_finished_frames_on_signal(counter, signal_number):
    arguments = build_arguments("detect")
    counter.interrupt_command(arguments, 2, signal_number)
    assert read_image_names() == {"toy/raw/0.dng": "0.jpg", "toy/raw/1.dng": "1.jpg"}
    assert counter.run_command(arguments) == FRAME_COUNT - 2


def test_detect_resumes_after_full_disk(counter):
    arguments = [*build_arguments("detect"), "--no-pictures"]
    counter.run_command([*arguments, "--output", "expected"])
    journal_path = max(Path("expected").glob(".rawdet-journal-*"), key=os.path.getsize)
    line_sizes = list(map(len, journal_path.read_bytes().splitlines(keepends=True)))
    with limit_file_size(sum(line_sizes[:2]) + 50):
        assert get_exit_code(arguments)
    assert counter.run_command(arguments) == FRAME_COUNT - 2
    assert read_visible_files("out") == read_visible_files("expected")


@pytest.mark.parametrize("command", ["detect", "prelabel"])
def test_rerun_processes_only_changed_frame_and_deleted_image(counter, command):
    arguments = build_arguments(command)
    counter.run_command(arguments)
    shutil.copy("toy/raw/0.dng", "toy/raw/1.dng")
    next(Path("out").rglob("3.jpg")).unlink()
    assert counter.run_command(arguments) == 2
    counter.run_command(build_arguments(command, "expected"))
    assert read_visible_files("out") == read_visible_files("expected")


@pytest.mark.parametrize("config_name", ["sensor.yaml", "b.sensor.yaml"])
def test_detect_processes_frames_whose_sensor_config_changed(counter, config_name):
    for name in ("a", "b"):
        write_clip(Path(f"clips/{name}.raw"), [make_scene_counts()[:64, :64]])
    arguments = build_arguments(["detect", "clips", "--no-pictures"])
    counter.run_command(arguments)
    config = Path("clips/sensor.yaml").read_text()
    Path("clips", config_name).write_text(config.replace("black: 0", "black: 1"))
    assert counter.run_command(arguments) == (2 if config_name == "sensor.yaml" else 1)


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize("option", ["--no-pictures", "--format=yolo"])
def test_detect_keeps_results_while_sensor_config_is_invalid(counter, option, frame_count):
    for name in ("a", "b"):
        write_clip(Path(name, f"{name}.raw"), [make_scene_counts()[:64, :64]] * frame_count)
    arguments = build_arguments(["detect", "a", "b", option])
    assert counter.run_command(arguments) == 2 * frame_count
    config = Path("b/sensor.yaml").read_text()
    Path("b/sensor.yaml").write_text(config.replace("black", "blakc"))
    assert get_exit_code(arguments)
    Path("b/sensor.yaml").write_text(config)
    assert counter.run_command(arguments) == 0


def test_detect_drops_entries_of_frames_that_a_file_lost(counter):
    for frame_count in (3, 2):
        write_clip(Path("clips/a.raw"), [make_scene_counts()[:64, :64]] * frame_count)
        counter.run_command(build_arguments(["detect", "clips", "--no-pictures"]))
    assert list(read_image_names()) == ["clips/a.raw#0", "clips/a.raw#1"]


def test_detect_adds_inputs_and_keeps_their_image_names(counter, monkeypatch):
    expected_names = {
        "toy/raw/0.dng": "0.jpg",
        "a/night/0.dng": "night_0_dng.jpg",
        "b/night/0.dng": "night_0_dng_2.jpg",
    }
    shutil.copytree("toy/raw", "a/night")
    shutil.copytree("toy/raw", "b/night")
    for path in expected_names:
        assert counter.run_command(build_arguments(["detect", path])) == 1
    assert read_image_names() == expected_names
    assert counter.run_command(build_arguments(["detect", *expected_names])) == 0
    assert read_image_names() == expected_names

    root = Path.cwd().resolve()
    monkeypatch.chdir("toy/raw")
    assert counter.run_command(build_arguments(["detect", "0.dng"], root / "out")) == 0
    file_names = [entry["file"] for entry in read_json(root / "out/detections.json")]
    assert file_names == [str(root / "a/night/0.dng"), str(root / "b/night/0.dng"), "0.dng"]


def test_detect_with_another_model_keeps_earlier_results(counter, caplog):
    counter.run_command(build_arguments("detect"))
    expected_files = read_visible_files("out")
    counter.interrupt_command(build_arguments("detect", model_path=OTHER_MODEL_PATH), 2)
    assert len(read_image_names()) == 2
    (backup_path,) = Path("out").glob("detections-*.json")
    assert backup_path.read_bytes() == expected_files[Path("detections.json")]
    assert backup_path.name in caplog.text
    assert counter.run_command(build_arguments("detect")) == 2  # the images that were replaced
    assert expected_files.items() <= read_visible_files("out").items()


def test_detect_keeps_results_written_without_journal(counter):
    released_directory = FIXTURE_ROOT / "0.4.0/detections"
    shutil.copytree(released_directory, "out")
    counter.run_command(build_arguments(["detect", "toy/raw/0.dng"]))
    assert read_image_names() == {"toy/raw/0.dng": "raw_0_dng.jpg"}
    (backup_path,) = Path("out").glob("detections-*.json")
    assert backup_path.read_bytes() == (released_directory / "detections.json").read_bytes()
    assert Path("out/0.jpg").read_bytes() == (released_directory / "0.jpg").read_bytes()


@pytest.mark.parametrize("model_path", [MODEL_PATH, OTHER_MODEL_PATH], ids=["same", "other"])
def test_interrupted_prelabel_rerun_removes_nothing(counter, model_path):
    counter.run_command(build_arguments("prelabel"))
    expected_files = read_visible_files("out")
    for path in Path("toy/raw").iterdir():
        path.touch()
    counter.interrupt_command(build_arguments("prelabel", model_path=model_path), 2)
    assert read_visible_files("out") == expected_files


def test_interrupted_video_replaces_only_a_shorter_one(counter):
    def count_video_frames():
        return cv2.VideoCapture("out/raw.mp4").get(cv2.CAP_PROP_FRAME_COUNT)

    arguments = build_arguments("video")
    for expected_count in (2, 4):
        counter.interrupt_command(arguments, 2)
        assert count_video_frames() == expected_count
    assert counter.run_command(arguments) == 1
    assert counter.run_command(arguments) == 0
    counter.interrupt_command(build_arguments("video", model_path=OTHER_MODEL_PATH), 2)
    assert count_video_frames() == FRAME_COUNT


@pytest.mark.parametrize("command", ["detect", "prelabel", "eval"])
def test_overlapping_command_is_refused_before_it_starts(counter, command):
    with lock_output_directory(Path("out"), COMMANDS[command][0]):
        assert "is writing here" in run_cli_expecting_error(*build_arguments(command))
    assert counter.count == 0


def test_output_directory_recognizes_file_of_overlapping_command():
    first_outputs = OutputDirectory("out", "render")
    OutputDirectory("out", "render").write_text("a.png", "second")
    first_outputs.write_text("a.png", "first")
    assert Path("out/a.png").read_text() == "first"


@pytest.mark.parametrize("method_name", ["preprocess_downsampled", "_postprocess_output"])
def test_exception_in_one_frame_keeps_other_frames_of_batch(
    counter, monkeypatch, capsys, method_name
):
    method = getattr(OnnxDetector, method_name)

    def fail_on_narrow_frame(detector, *arguments):
        frame = getattr(arguments[-1], "frame", arguments[-1])
        if frame.sensor_size[1] < 96:
            raise ZeroDivisionError("narrow frame")
        return method(detector, *arguments)

    monkeypatch.setattr(OnnxDetector, "batch_size", 4)
    monkeypatch.setattr(OnnxDetector, method_name, fail_on_narrow_frame)
    assert get_exit_code(build_arguments("detect")) == 1
    assert list(read_image_names().values()) == ["0.jpg", "2.jpg", "4.jpg"]
    assert "3.dng: ZeroDivisionError: narrow frame" in capsys.readouterr().err
    assert "1.dng: ZeroDivisionError" in run_cli_expecting_error(*build_arguments("eval"))


@pytest.mark.slow
def test_resumed_sequence_equals_uninterrupted_sequence():
    mosaics = [make_scene_counts(has_red_object=index > 0)[::3, ::3] for index in range(6)]
    frame_paths = list_frames(write_clip(Path("clips/a.raw"), mosaics)).frame_paths
    detector = load_detector(FIXTURE_ROOT / "0.4.0/transformers_model")
    detector.batch_size = 2

    def detect_frames(paths, output_directory):
        assert not detect_files(detector, FrameWriter(paths), Path(output_directory))
        return json.loads(Path(output_directory, "detections.json").read_text())

    expected_entries = detect_frames(frame_paths, "expected")
    assert detect_frames(frame_paths[4:], "unsmoothed") != expected_entries[4:]
    detect_frames(frame_paths[:4], "out")
    first_modification_time = Path("out/a_frame_000000.jpg").stat().st_mtime_ns
    assert detect_frames(frame_paths, "out") == expected_entries
    Path("out/a_frame_000003.jpg").unlink()
    assert detect_frames(frame_paths, "out") == expected_entries
    assert read_visible_files("out") == read_visible_files("expected")
    assert Path("out/a_frame_000000.jpg").stat().st_mtime_ns == first_modification_time
