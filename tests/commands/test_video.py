"""Tests of frame sequences in `rawdet render`, `rawdet detect` and `Detector.stream`."""

import tracemalloc

import cv2
import numpy as np
import pytest

from rawdet import load_detector, read_frames
from rawdet.labels.splits import find_evaluation_split
from tests.support.adaptive import mark_unmet_tolerance
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_cli, run_cli_expecting_error
from tests.support.released_fixtures import FIXTURE_ROOT
from tests.support.video_clips import make_scene_counts, write_clip

MODEL_PATH = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
COMMANDS = [["render"], ["detect", "--model", MODEL_PATH]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "tolerance", [6, mark_unmet_tolerance(4, reason="the background changes by 5.1")]
)
def test_stream_applies_temporal_smoothing_only_to_sequences(tmp_path, tolerance):
    mosaics = [make_scene_counts(), make_scene_counts(has_red_object=True)]
    clip_path = write_clip(tmp_path / "a.raw", mosaics)
    detector = load_detector(FIXTURE_ROOT / "0.4.0/transformers_model")

    def measure_background_change(frames, **options):
        first_color, second_color = (
            detections.picture.pixels[:, :30].mean((0, 1))
            for detections in detector.stream(frames, pictures=True, **options)
        )
        return np.abs(second_color - first_color).max()

    frame_list = list(read_frames(clip_path))
    smoothed_change = measure_background_change(read_frames(clip_path))
    assert smoothed_change == measure_background_change(frame_list, sequence=True) < tolerance
    unsmoothed_change = measure_background_change(frame_list)
    assert unsmoothed_change == measure_background_change(read_frames(clip_path), sequence=False)
    assert unsmoothed_change > 20


@pytest.mark.parametrize("command", COMMANDS)
def test_partial_last_frame_is_reported_after_the_complete_frames(tmp_path, capsys, command):
    clip_path = write_clip(tmp_path / "in/clip.raw", [make_scene_counts()] * 3, bytes(1000))
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*command, clip_path, "--output", tmp_path / "out")
    assert exit_info.value.code == 1
    captured = capsys.readouterr()
    assert "3 of 3 frames" in captured.out
    assert "last frame is partial" in captured.err
    stems = sorted(path.stem for path in tmp_path.glob("out/clip*"))
    assert stems == [f"clip_frame_{index:06}" for index in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_video_option_writes_each_sequence_in_numeric_order(tmp_path, command):
    write_clip(tmp_path / "in/clip.raw", [make_scene_counts()] * 4)
    for number, seed in ((1, 1), (2, 2), (10, 1)):
        write_clip(tmp_path / f"in/drive/f{number}.raw", [make_scene_counts(seed)])
    arguments = [*command, tmp_path / "in", "--video", "--output", tmp_path / "out"]
    run_cli(*arguments, "--fps", 12)
    file_names = {path.name for path in tmp_path.glob("out/[!.]*")}
    assert file_names - {"detections.json"} == {"clip.mp4", "drive.mp4"}
    clip_video = cv2.VideoCapture(tmp_path / "out/clip.mp4")
    assert clip_video.get(cv2.CAP_PROP_FRAME_COUNT) == 4
    assert clip_video.get(cv2.CAP_PROP_FPS) == 12
    drive_video = cv2.VideoCapture(tmp_path / "out/drive.mp4")
    first, second, third = (drive_video.read()[1].astype(int) for _ in range(3))
    assert np.abs(first - third).mean() < 0.3 * np.abs(first - second).mean()

    (tmp_path / "out/clip.mp4").write_text("edited by the user")
    assert "has changed" in run_cli_expecting_error(*arguments)


@pytest.mark.slow
def test_render_peak_memory_is_independent_of_the_frame_count(tmp_path):
    mosaic = make_scene_counts()
    peak_bytes = {}
    for frame_count in (2, 10, 150):  # the first run only absorbs the lazy imports
        clip_path = write_clip(tmp_path / f"{frame_count}/clip.raw", [mosaic] * frame_count)
        output_directory = tmp_path / f"out{frame_count}"
        tracemalloc.start()
        run_cli("render", clip_path, "--frontend", "gamma", "--video", "--output", output_directory)
        peak_bytes[frame_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes[150] - peak_bytes[10] < 10 * mosaic.nbytes


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_detect_writes_labels_that_resolve_to_frame_paths(tmp_path, label_format):
    clip_path = write_clip(tmp_path / "clips/a b.raw", [make_scene_counts(0), make_scene_counts(1)])
    options = ["--format", label_format, "--min-score", 0, "--output", tmp_path / "out"]
    run_cli("detect", clip_path, "--model", MODEL_PATH, *options)
    (tmp_path / "out/raw").symlink_to(clip_path.parent)
    records = find_evaluation_split(str(tmp_path / "out")).read().records
    assert [record["file_name"][-9:] for record in records] == ["a b.raw#0", "a b.raw#1"]
