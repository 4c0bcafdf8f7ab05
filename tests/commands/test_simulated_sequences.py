"""`simulate` writes sequences, and `eval` and `render` process them as `detect` does."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from rawdet import load_detector, read_frames, read_raw
from rawdet.commands.evaluate import read_dataset, run_evaluation
from rawdet.detectors.onnx.detector import OnnxDetector
from rawdet.utils.errors import RawError
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    run_cli,
    run_cli_expecting_error,
)
from tests.support.noisy_sequences import capture_counts, make_signal
from tests.support.video_clips import write_clip

FRAME_COUNT = 6


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def detector(monkeypatch):
    """An exported model. The figures, which take most of `eval`'s time, are not plotted."""
    monkeypatch.setattr("rawdet.commands.evaluate.write_evaluation_report", lambda *_: None)
    return load_detector(RELEASE_0_2_DIRECTORY / "adaptive.onnx")


def make_photo(left):
    """Return a textured RGB image with a white square at x = `left`, y = 30."""
    photo = cv2.cvtColor((make_signal()[:96, :128] * 7).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    photo[30:54, left : left + 24] = 255
    return photo


def write_video():
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (128, 96))
    lines = []
    for number in range(1, FRAME_COUNT + 1):
        writer.write(make_photo(8 * number))
        lines.append(f"{number},1,{8 * number + 1},31,24,24,1,-1,-1,-1")
    writer.release()
    Path("gt.txt").write_text("\n".join(lines))


def assert_boxes_cover_square(dataset, tolerance):
    for record in read_dataset(dataset).records:
        green = read_raw(record["file_name"]).linear()[::2, 1::2]
        x, y, width, height = cv2.boundingRect((green > 0.6).astype(np.uint8))
        expected = 2 * np.array([x, y, x + width, y + height])
        np.testing.assert_allclose(record["annotations"][0]["bbox"], expected, atol=tolerance)


def get_scores(labels, detector, output_directory="scores", **options):
    report = run_evaluation(labels, detector, "model", Path(output_directory), **options)
    return [frame.scores.tolist() for frame in report.results[0].scores.frames]


def test_simulate_video_keeps_boxes_order_and_camera_settings():
    write_video()
    run_cli("simulate", "gt.txt", "--video", "clip.avi", "--frames", "3-5", "--output", "out")
    assert_boxes_cover_square("out", tolerance=0)
    labels = read_dataset("out")
    assert list(labels.video_frames.values()) == [("clip", 2), ("clip", 3), ("clip", 4)]
    assert len({read_raw(record["file_name"]).white_balance for record in labels.records}) == 1


def test_simulate_reads_directory_of_frames_in_numeric_order():
    Path("frames").mkdir()
    for number in (9, 10):
        cv2.imwrite(f"frames/{number}.png", make_photo(4 * number))
    Path("gt.txt").write_text("1,1,37,31,24,24\n2,1,41,31,24,24\n")
    run_cli("simulate", "gt.txt", "--video", "frames", "--output", "out")
    assert_boxes_cover_square("out", tolerance=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--video", "clip.avi", "--frames", "5-9"], "clip.avi: ends before frame 7"),
        (["--video", "gt.txt"], "gt.txt: not a readable video"),
        (["--video", "missing.avi"], "missing.avi: No such file"),
        (["--video", "clip.avi", "--motion", "3"], "--motion requires --images"),
    ],
)
def test_simulate_video_reports_bad_input(options, message):
    write_video()
    assert message in run_cli_expecting_error("simulate", "gt.txt", *options, "--output", "out")
    assert not Path("out/gt.json").exists()


def test_simulate_motion_moves_boxes_with_subject():
    cv2.imwrite("a.png", make_photo(50))
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 128, "height": 96}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [50, 30, 24, 24]}],
        "categories": [{"id": 1, "name": "person"}],
    }
    Path("val.json").write_text(json.dumps(content))
    run_cli("simulate", "val.json", "--images", ".", "--motion", "16", "--output", "out")
    assert_boxes_cover_square("out", tolerance=2)
    records = read_dataset("out").records
    assert np.ptp([record["annotations"][0]["bbox"] for record in records], axis=0).max() > 5


@pytest.mark.parametrize("source", ["labels", "directory"])
def test_eval_scores_sequence_as_detect_runs_it(detector, source):
    write_video()
    run_cli("simulate", "gt.txt", "--video", "clip.avi", "--ev", "-7", "--output", "out")
    labels = read_dataset("out")
    paths = [record["file_name"] for record in labels.records]
    expected = [result.scores.tolist() for result in detector.stream(paths, sequence=True)]
    assert expected[-1] != detector(paths[-1]).scores.tolist()
    labels.records.reverse()
    expected.reverse()
    if source == "directory":
        labels.video_frames.clear()
        del labels.records[2:4], expected[2:4]
    assert get_scores(labels, detector, group_by_directory=source == "directory") == expected


def test_eval_resumes_multi_frame_file_with_unlabeled_frames(detector, monkeypatch):
    rng = np.random.default_rng(0)
    mosaics = [capture_counts(make_signal()[:96, :128], rng) for _ in range(FRAME_COUNT)]
    path = write_clip(Path("data/raw/a.raw"), mosaics)
    path.with_name("sensor.yaml").write_text("format: SRGGB12\nblack: 64\nwidth: 128\nheight: 96")
    content = {
        "images": [
            {"id": index, "file_name": f"a.raw#{index}", "width": 128, "height": 96}
            for index in (1, 3, 5)
        ],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 5, 24, 24]}],
        "categories": [{"id": 1, "name": "person"}],
    }
    Path("data/val.json").write_text(json.dumps(content))
    labels = read_dataset("data")
    expected = [result.scores.tolist() for result in detector.stream(read_frames(path))][1::2]
    monkeypatch.setattr("rawdet.commands.evaluate._draw_worst_frames", lambda *_: None)
    infer = OnnxDetector.infer
    calls = []

    def fail_once(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise MemoryError
        return infer(*arguments)

    monkeypatch.setattr(OnnxDetector, "infer", fail_once)
    with pytest.raises(RawError, match=r"a\.raw#4"):
        get_scores(labels, detector)
    assert get_scores(labels, detector) == expected
    assert len(calls) == FRAME_COUNT + 1
    detector.temporal_merge = False
    assert get_scores(labels, detector)[-1] == detector(f"{path}#5").scores.tolist()


@pytest.mark.slow
def test_render_merges_unless_turned_off():
    rng = np.random.default_rng(0)
    signal = make_signal()[:96, :128]
    path = write_clip(Path("clip/a.raw"), [capture_counts(signal, rng) for _ in range(8)])
    path.with_name("sensor.yaml").write_text("format: SRGGB12\nblack: 64\nwidth: 128\nheight: 96")

    def compute_unexplained_variance(*options):
        run_cli("render", path, "--frontend", "gamma,gamma=0.5", "--output", "out", *options)
        image = cv2.imread("out/a_frame_000007.png", cv2.IMREAD_GRAYSCALE)
        return 1 - np.corrcoef(image.ravel(), signal.ravel())[0, 1] ** 2

    assert compute_unexplained_variance() < 0.4 * compute_unexplained_variance("--no-merge")
