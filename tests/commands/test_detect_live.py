"""Tests of `rawdet detect` with pipes, ROS bags, `--output -` and `--track`."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from rawdet.cli import detect as detect_cli
from rawdet.commands.detection import stream_writers
from rawdet.detectors.base import Detector, InferenceOutput
from rawdet.raw.resampling import InputSize
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    build_cli_command,
    run_cli,
    run_cli_expecting_error,
)
from tests.support.released_fixtures import read_json
from tests.support.streams import (
    FIRST_STAMP_SECONDS,
    parse_json_lines,
    start_named_pipe,
    write_bag,
)
from tests.support.video_clips import make_scene_counts, write_clip

MODEL_PATH = RELEASE_0_2_DIRECTORY / "adaptive.onnx"


class PatchDetector(Detector):
    """Detects the pixels at two levels. It calls `on_frame` with each frame before that."""

    def __init__(self):
        super().__init__(["bright", "dim"], InputSize(), "adaptive")
        self.on_frame = lambda frame: None

    def infer(self, batch, pictures=False):
        (frame,) = batch
        self.on_frame(frame)
        mosaic = frame.resample_plan.frame.mosaic
        classes = [index for index, level in enumerate((4000, 2000)) if (mosaic == level).any()]
        points = [np.argwhere(mosaic == (4000, 2000)[index])[:, ::-1] for index in classes]
        boxes = np.array([[*xy.min(0), *xy.max(0) + 1] for xy in points], float).reshape(-1, 4)
        image = np.zeros((*mosaic.shape, 3), np.uint8) if pictures else None
        return [InferenceOutput(boxes, np.full(len(boxes), 0.9), np.array(classes, int), image)]


def make_mosaics(frame_count):
    """A dim patch is in the first two frames. A bright one moves in from the second on."""
    mosaics = np.full((frame_count, 32, 48), 100, "<u2")
    mosaics[:2, 20:30, 30:40] = 2000
    for index in range(1, frame_count):
        mosaics[index, 4:14, index % 30 : index % 30 + 10] = 4000
    return mosaics


def write_patch_clip(path, mosaics):
    write_clip(path, mosaics)
    with path.with_name("sensor.yaml").open("a") as config_file:
        config_file.write(f"\nframe_stride: {mosaics[0].nbytes}")  # flat frames fit other sizes too
    return path


@pytest.fixture
def detector(monkeypatch):
    detector = PatchDetector()
    monkeypatch.setattr(detect_cli, "load_detector_from_arguments", lambda *_: detector)
    return detector


@pytest.fixture
def clip(tmp_path, monkeypatch):
    """A dump of six frames in the working directory, with its sensor.yaml."""
    monkeypatch.chdir(tmp_path)
    return write_patch_clip(Path("clip.raw"), make_mosaics(6))


def get_detections(entries):
    return [entry["detections"] for entry in entries]


def get_track_ids(entries):
    return [{box["class"]: box["track_id"] for box in entry["detections"]} for entry in entries]


def interrupt_after(detector, frame_count):
    frames = []

    def count_frame(frame):
        frames.append(frame)
        if len(frames) == frame_count:
            signal.raise_signal(signal.SIGINT)

    detector.on_frame = count_frame
    return frames


@pytest.mark.slow
def test_detect_gives_same_entries_for_file_pipe_stdin_and_bag(tmp_path, monkeypatch, capsys):
    mosaics = [make_scene_counts(seed) for seed in range(3)]
    clip = write_clip(tmp_path / "clip.raw", mosaics)
    run_cli("detect", clip, "--model", MODEL_PATH, "--output", tmp_path / "out", "--no-pictures")
    expected = read_json(tmp_path / "out/detections.json")
    assert all(get_detections(expected))
    options = ["--model", MODEL_PATH, "--output", "-", "--sensor", tmp_path / "sensor.yaml"]
    capsys.readouterr()
    run_cli("detect", clip, *options)
    assert parse_json_lines(capsys.readouterr().out) == expected
    pipe = start_named_pipe(tmp_path / "camera", clip.read_bytes())
    with clip.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        for source in ("-", pipe, write_bag(tmp_path / "drive", mosaics)):
            run_cli("detect", source, *options)
            entries = parse_json_lines(capsys.readouterr().out)
            assert get_detections(entries) == get_detections(expected)
            assert entries[2]["file"] == f"{'stdin' if source == '-' else source}#2"


def test_detect_pipe_continues_after_bad_frames_and_reports_partial_frame(detector, clip, capsys):
    mosaics = make_mosaics(5)
    mosaics[1:3, 0, 0] = 60_000
    states = []
    detector.on_frame = lambda frame: states.append(frame.temporal_state)
    pipe = start_named_pipe(Path("camera"), mosaics.tobytes() + bytes(100))
    with pytest.raises(SystemExit, match="^1$"):
        run_cli("detect", pipe, "--output", "-")
    output, log = capsys.readouterr()
    entries = parse_json_lines(output)
    assert [entry["file"] for entry in entries] == [f"camera#{index}" for index in range(5)]
    assert ["error" in entry for entry in entries] == [False, True, True, False, False]
    assert "values reach 60000" in entries[2]["error"] and entries[2]["detections"] == []
    bad_frame_line, partial_frame_line = [line for line in log.splitlines() if "rawdet:" in line]
    assert "camera#1: values reach 60000" in bad_frame_line
    assert "camera#5: the last frame is partial, with 100 of 3072 bytes" in partial_frame_line
    assert "3 of 5 frames" in log
    assert states[0] is not None and all(state is states[0] for state in states)


def test_detect_keeps_results_of_every_pipe_in_one_directory(detector, clip):
    log_path = Path("out/camera/detections.jsonl")
    line_counts = []
    detector.on_frame = lambda _: line_counts.append(
        len(log_path.read_text().splitlines()) if log_path.exists() else 0
    )
    for _ in range(2):
        run_cli("detect", start_named_pipe(Path("camera"), clip.read_bytes()), "--output", "out")
    assert line_counts[:6] == list(range(6))
    Path("out/detections.json").unlink()  # as after a kill, which also truncates a line
    with log_path.open("a") as log_file:
        log_file.write('{"file": "camera#6", "detections": [{"class": "dim"}')
    run_cli("detect", clip, "--output", "out")
    entries = read_json(Path("out/detections.json"))
    sources = Counter(entry["file"].partition("#")[0] for entry in entries)
    assert sources == {"camera": 6, "camera_2": 6, "clip.raw": 6}
    assert len({entry["picture"] for entry in entries}) == 18
    assert all(Path("out", entry["picture"]).is_file() for entry in entries)
    log_path.unlink()
    run_cli("detect", clip, "--output", "out")
    (backup_path,) = Path("out").glob("detections-*.json")
    assert read_json(backup_path) == entries


def test_detect_pipe_splits_video_and_finishes_it_on_interrupt(detector, clip, monkeypatch, capsys):
    monkeypatch.setattr(stream_writers, "_FRAMES_PER_VIDEO", 3)
    interrupt_after(detector, 5)
    pipe = start_named_pipe(Path("camera"), clip.read_bytes())
    with pytest.raises(SystemExit, match="^130$"):
        run_cli("detect", pipe, "--output", "out", "--video", "--track")
    assert "5 of 5 frames" in capsys.readouterr().out
    frame_counts = Counter(entry["picture"] for entry in read_json(Path("out/detections.json")))
    assert list(frame_counts.values()) == [3, 2]
    for name, frame_count in frame_counts.items():
        assert cv2.VideoCapture(f"out/{name}").get(cv2.CAP_PROP_FRAME_COUNT) == frame_count


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--video"]])
def test_detect_pipe_memory_does_not_grow(detector, clip, options):
    frame_indices = iter(range(50))
    allocated_bytes = []

    def measure_memory(frame):
        if next(frame_indices) in (19, 49):
            gc.collect()
            snapshot = tracemalloc.take_snapshot()
            statistics = snapshot.statistics("filename")
            allocated_bytes.append(
                sum(item.size for item in statistics if "/rawdet/" in item.traceback[0].filename)
            )

    detector.on_frame = measure_memory
    pipe = start_named_pipe(Path("camera"), make_mosaics(50).tobytes())
    tracemalloc.start()
    try:
        run_cli("detect", pipe, "--output", "out", "--track", *options)
    finally:
        tracemalloc.stop()
    assert allocated_bytes[1] - allocated_bytes[0] < 30 * 60  # a record takes over 100 bytes


def test_detect_drop_frames_keeps_source_indices_and_counts(detector, clip, capsys):
    timestamps = []

    def process_slowly(frame):
        timestamps.append(frame.timestamp)
        time.sleep(0.1)

    detector.on_frame = process_slowly
    pipe = start_named_pipe(Path("camera"), make_mosaics(25).tobytes())
    run_cli("detect", pipe, "--output", "-", "--drop-frames")
    output, log = capsys.readouterr()
    entries = parse_json_lines(output)
    indices = [int(entry["file"].partition("#")[2]) for entry in entries]
    assert len(indices) < 25 and indices[-1] == 24
    assert entries[-1]["detections"][0]["box"] == [24, 4, 34, 14]
    assert 0 < timestamps[0] <= timestamps[-1] < time.monotonic() and "timestamp" not in entries[0]
    assert f"{len(indices)} of 25 frames" in log and f"dropped: {25 - len(indices)}\n" in log


def test_detect_track_restarts_ids_and_resumes_with_same_ids(detector, clip, capsys):
    other_clip = write_patch_clip(Path("other.raw"), make_mosaics(6)[2:])
    arguments = ["detect", clip, other_clip, "--track", "--output"]
    run_cli(*arguments, "complete")
    expected = read_json(Path("complete/detections.json"))
    assert get_track_ids(expected) == [
        {"dim": 1},
        {"dim": 1, "bright": 2},
        *[{"bright": 2}] * 4,
        *[{"bright": 1}] * 4,
    ]
    expected_summary = capsys.readouterr().out.splitlines()
    assert expected_summary[:3] == [
        "10 of 10 frames: complete/detections.json",
        "detections with score >= 0.5: bright 9, dim 2",
        "tracks: bright 2, dim 1",
    ]
    frames = interrupt_after(detector, 3)
    with pytest.raises(SystemExit, match="^130$"):
        run_cli(*arguments, "resumed")
    run_cli(*arguments, "resumed")
    assert len(frames) == 10
    assert read_json(Path("resumed/detections.json")) == expected
    assert capsys.readouterr().out.splitlines()[1:3] == expected_summary[1:3]
    image_name = expected[5]["picture"]
    assert Path("resumed", image_name).read_bytes() == Path("complete", image_name).read_bytes()


def test_detect_track_updates_later_frames_after_a_file_changes(detector, clip):
    mosaics = make_mosaics(3)
    for index, mosaic in enumerate(mosaics):
        write_patch_clip(Path(f"frames/{index}.raw"), [mosaic])
    for expected_id in (2, 1):
        run_cli("detect", "frames", "--track", "--no-pictures", "--output", "out")
        assert get_track_ids(read_json(Path("out/detections.json")))[2] == {"bright": expected_id}
        write_patch_clip(Path("frames/0.raw"), [mosaics[2]])


def test_detect_bag_resumes_and_has_timestamps(detector, clip):
    bag = write_bag(Path("drive.bag"), make_mosaics(6), topics=("/left", "/right"))
    arguments = ["detect", bag, "--topic", "/right", "--video", "--output", "out"]
    frames = interrupt_after(detector, 2)
    with pytest.raises(SystemExit, match="^130$"):
        run_cli(*arguments)
    run_cli(*arguments)
    entries = read_json(Path("out/detections.json"))
    expected_timestamps = [FIRST_STAMP_SECONDS + index / 4 for index in range(6)]
    assert [frame.timestamp for frame in frames] == expected_timestamps
    assert [entry["timestamp"] for entry in entries] == expected_timestamps
    assert [entry["detections"][0]["box"][0] for entry in entries[1:]] == [1, 2, 3, 4, 5]
    assert {entry["picture"] for entry in entries} == {"drive.mp4"}
    Path("sensor.yaml").write_text("white: 4090")
    run_cli(*arguments)
    assert len(frames) == 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clip.raw --output - --video", "--video requires an output directory"),
        ("clip.raw --output o --drop-frames", "--drop-frames requires a pipe"),
        ("clip.raw --output o --topic /raw", "clip.raw is not a ROS bag"),
        ("clip.raw - --output o", "a pipe must be the only input"),
        ("- --output o --format coco", "--format requires RAW files"),
        ("- --output o", "requires --sensor FILE"),
    ],
)
def test_detect_rejects_conflicting_arguments(clip, arguments, message):
    assert message in run_cli_expecting_error("detect", *arguments.split())


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "closed output"])
def test_detect_process_answers_each_frame_and_stops_cleanly(tmp_path, ending):
    frame_bytes = write_clip(tmp_path / "clip.raw", [make_scene_counts()]).read_bytes()
    command = build_cli_command(
        "detect", "-", "--sensor", tmp_path / "sensor.yaml", "--model", MODEL_PATH, "--output", "-"
    )
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        # A background job of a shell starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for index in range(2):
            process.stdin.write(frame_bytes)
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["file"] == f"stdin#{index}"
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(frame_bytes)
            process.stdin.flush()
        exit_status = process.wait(timeout=60)  # with the input still open
        log = process.stderr.read().decode()
    if ending == "interrupt":
        assert exit_status == 130 and "frames per second" in log and "Traceback" not in log
    else:
        assert exit_status == 1
        assert log == "rawdet: standard output: the reader closed the pipe before stdin#2\n"
