"""Tests of the commands' exit statuses after bad input and after Ctrl-C."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

from rawdet import load_detector
from rawdet.simulation.scenes import draw_scene
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    make_coco_labels,
    make_mosaic,
    run_cli,
    run_cli_expecting_error,
    write_toy_dataset,
)
from tests.support.released_fixtures import FIXTURE_ROOT

ONNX_MODEL = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
HUB_MODEL = FIXTURE_ROOT / "0.4.0/transformers_model"


def write_clip_with_partial_frame(directory):
    rng = np.random.default_rng(0)
    scenes = [make_mosaic((draw_scene(rng)[0] / 255) ** 2.2)[:96, :128] for _ in range(5)]
    frames = rng.poisson(np.array(scenes) * 1000).astype("<u2")
    (directory / "clip.raw").write_bytes(frames.tobytes() + bytes(1000))
    (directory / "sensor.yaml").write_text("{format: SRGGB12, black: 0, width: 128, height: 96}")


@pytest.mark.parametrize(
    ("arguments", "output_pattern"),
    [
        pytest.param(["inspect"], None, id="inspect"),
        pytest.param(
            ["render", "--output", "out"], "out/*.png", id="render", marks=pytest.mark.slow
        ),
        pytest.param(
            ["detect", "--model", ONNX_MODEL, "--output", "out"], "out/detections.json", id="detect"
        ),
        pytest.param(
            ["detect", "--model", ONNX_MODEL, "--format", "coco", "--output", "out"],
            "out/prelabels.json",
            id="prelabel",
        ),
        pytest.param(
            ["adapt", "--model", HUB_MODEL, "--size", 96, "--steps", 1, "--output", "out"],
            "out/adapted.txt",
            id="adapt",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "export --frontend-only --frontend gamma --output out/a.onnx --frames".split(),
            "out/a.onnx",
            id="export",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_partial_frame_exits_with_1(tmp_path, monkeypatch, capsys, arguments, output_pattern):
    monkeypatch.chdir(tmp_path)
    write_clip_with_partial_frame(tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments, "clip.raw")
    assert exit_info.value.code == 1
    assert "last frame is partial" in capsys.readouterr().err
    assert output_pattern is None or list(tmp_path.glob(output_pattern))


def test_eval_fails_on_unreadable_frame(tmp_path):
    (write_toy_dataset(2) / "raw/1.dng").write_bytes(b"")
    message = run_cli_expecting_error(
        "eval", "toy_val", "--model", ONNX_MODEL, "--output", tmp_path / "out"
    )
    assert "1.dng: the file is empty" in message


def test_simulate_fails_on_unreadable_photo(tmp_path):
    (tmp_path / "a.jpg").write_text("not a JPEG")
    labels_path = tmp_path / "val.json"
    labels_path.write_text(json.dumps(make_coco_labels([("a.jpg", 96, 64)], [])))
    message = run_cli_expecting_error(
        "simulate", labels_path, "--images", tmp_path, "--output", tmp_path / "out"
    )
    assert "a.jpg: not a readable photo" in message


@pytest.mark.parametrize("arguments", [[], ["--format", "coco"]], ids=["detect", "prelabel"])
def test_interrupt_keeps_finished_frames(tmp_path, monkeypatch, arguments):
    detector = load_detector(ONNX_MODEL)
    predict = detector.predict

    def predict_once(*args):
        monkeypatch.setattr(detector, "predict", Mock(side_effect=KeyboardInterrupt))
        return predict(*args)

    monkeypatch.setattr(detector, "predict", predict_once)
    monkeypatch.setattr(detector, "batch_size", 2)
    monkeypatch.setattr("rawdet.factory.load_detector", lambda *args, **kwargs: detector)
    with pytest.raises(SystemExit) as exit_info:
        run_cli("detect", write_toy_dataset(3) / "raw", "--output", tmp_path / "out", *arguments)
    assert exit_info.value.code == 130
    (results_path,) = tmp_path.glob("out/*.json")
    results = json.loads(results_path.read_text())
    assert len(results["images"] if arguments else results) == 2
    assert sorted(path.name for path in tmp_path.glob("out/**/*.jpg")) == ["0.jpg", "1.jpg"]
