"""The names in 0.4.0's docs that need no Detectron2. Entries may be added, and never removed."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import rawdet
from rawdet.cli import main
from rawdet.raw import bayer
from tests.support.released_fixtures import FIXTURE_ROOT, FRAME_DIRECTORY, enter_fixture_copy

SCENE_PATH = FRAME_DIRECTORY / "scene.dng"
MODEL_PATH = FIXTURE_ROOT / "0.4.0/adapted_hub"
FRAME_FLAGS = "--output --sensor"
MODEL_FLAGS = "--model --config-file --size --device"
RUNTIME_FLAGS = "--runtime onnxruntime openvino --bfloat16 --no-bfloat16"
SEQUENCE_FLAGS = "--sequence --video --fps"
FLAGS_AND_CHOICES = {
    "demo": "--output --steps",
    "detect": (
        f"{FRAME_FLAGS} {MODEL_FLAGS} {RUNTIME_FLAGS} {SEQUENCE_FLAGS} --frontend "
        "--format coco yolo --classes --min-score --no-pictures"
    ),
    "eval": f"--output {MODEL_FLAGS} {RUNTIME_FLAGS} --frontends --ev --defects --map --classes",
    "adapt": f"{FRAME_FLAGS} {MODEL_FLAGS} --ev --steps --seed",
    "render": f"{FRAME_FLAGS} {SEQUENCE_FLAGS} --frontend --model --config-file",
    "inspect": f"{FRAME_FLAGS} --guess",
    "prepare": "--config-file --output",
    "train": (
        "--config-file --output --resume --eval-only --verbose --num-gpus --num-machines "
        "--machine-rank --dist-url"
    ),
    "compare": "--configs --frontends --runs --seeds --ev --bfloat16 --focus --jobs --output",
    "simulate": (
        "--images --output --ev --seed --bits --full-well --read-noise "
        "--light shade backlight lamps --camera ideal phone full-frame mono bare rccb rccc ryycy "
        "quad-bayer x-trans companded"
    ),
    "export": (
        f"{FRAME_FLAGS} --int8 --half --shape --size --frontend --frontend-only --frames "
        "--config-file --bits"
    ),
}
SENSOR_KEYS = """
    layout black white width height packing byte_order offset stride planes orientation
    white_balance color_matrix noise format knees frame_stride
""".split()
PLUGIN_SOURCE = """
import rawdet, torch

@rawdet.register_frontend("constant")
class Constant(torch.nn.Module):
    def forward(self, mosaic):
        return torch.full_like(mosaic, 77).expand(-1, 3, -1, -1)
"""


@pytest.fixture(scope="module")
def detector():
    return rawdet.load_detector(model=MODEL_PATH, size=96, device="cpu", bfloat16=False)


@pytest.mark.parametrize("command", FLAGS_AND_CHOICES)
def test_command_has_documented_flags_and_choices(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # no line break inside a flag
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(FLAGS_AND_CHOICES[command].split()) <= set(re.findall(r"[\w-]+", usage))


@pytest.mark.parametrize(
    ("name", "positional_names", "keyword_names"),
    [
        ("load_detector", "model frontend size device", "bfloat16 runtime"),
        ("read_raw", "source sensor", ""),  # 0.4.0's docs pass the first only by position
        ("read_frames", "path sensor", ""),
        ("Sensor", "", " ".join(SENSOR_KEYS)),
    ],
)
def test_callable_has_documented_parameters(name, positional_names, keyword_names):
    parameter_names = list(inspect.signature(getattr(rawdet, name)).parameters)
    assert parameter_names[: len(positional_names.split())] == positional_names.split()
    assert set(keyword_names.split()) <= set(parameter_names)


def test_frame_has_documented_attributes():
    frame = rawdet.read_raw(SCENE_PATH)
    assert isinstance(frame, rawdet.RawFrame)
    assert frame.mosaic.shape == frame.linear().shape == (192, 288)
    assert frame.color().shape == (4, 3)
    assert frame.window == (0, 0, 288, 192)
    assert (frame.camera_crops, frame.has_turned_crop, frame.lens_warp) == ((), False, 0)
    assert [frame.mosaic.shape for frame in rawdet.read_frames(SCENE_PATH)] == [(192, 288)]
    assert rawdet.read_raw(f"{FRAME_DIRECTORY}/dark.tif#0").mosaic.shape == (120, 180)


def test_bayer_transforms_are_importable():
    frame = rawdet.read_raw(SCENE_PATH)
    assert rawdet.downsample(frame, 2).mosaic.shape == (96, 144)
    assert bayer.crop(frame, 2, 4, 20, 10).window == (2, 4, 22, 14)
    assert bayer.flip(frame).window[0] > bayer.flip(frame).window[2]
    assert bayer.resize(frame, (48, 72)).mosaic.shape == (48, 72)


@pytest.mark.slow
def test_detections_have_documented_attributes(detector):
    counts = rawdet.read_raw(SCENE_PATH).mosaic
    detections = detector(counts, sensor=rawdet.Sensor(layout="RGGB", black=128, white=4095))
    assert isinstance(detector, rawdet.Detector)
    assert isinstance(detections, rawdet.Detections)
    selected = detections[detections.scores > np.median(detections.scores)]
    assert 0 < len(selected.scores) < len(detections.scores)
    assert selected.boxes.shape == (len(selected.scores), 4)
    assert selected.names == [detector.class_names[index] for index in selected.classes]


@pytest.mark.slow
def test_stream_has_documented_keywords_and_error_position(detector, tmp_path):
    sources = [SCENE_PATH, tmp_path / "missing.dng"]
    stream = detector.stream(sources=sources, sensor=None, pictures=True, sequence=True)
    assert next(stream).picture.pixels.dtype == np.uint8
    with pytest.raises(rawdet.RawError) as error:
        next(stream)
    assert error.value.position == 1


@pytest.mark.slow
def test_detector_has_documented_extension_points(detector):
    (torch_detector,) = (cls for cls in type(detector).__mro__ if cls.__name__ == "TorchDetector")
    assert callable(rawdet.Detector.infer)
    assert callable(torch_detector.network)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("identity", {"rescale": False, "input_scale": 1}),
        ("gamma", {"rescale": False, "input_scale": 1}),
        ("erf", {"rescale": False, "input_scale": 1}),
        ("yeo_johnson", {"rescale": False, "input_scale": 1, "lmbda": 0.5}),
        ("adaptive", {"denoise": True}),
        ("adaptive", {"denoise_luma": True}),
        ("ram", {}),
        ("simrod", {}),
    ],
)
def test_frontend_accepts_documented_options(name, options):
    frame = rawdet.downsample(rawdet.read_raw(SCENE_PATH), 3)
    mosaic = torch.from_numpy(frame.linear())[None, None]
    color = torch.from_numpy(frame.color())[None]
    image = rawdet.build_frontend(name, **options).eval()(mosaic, color)
    is_half_size = name in ("ram", "simrod")  # one pixel for each Bayer quad
    assert image.shape == ((1, 3, 32, 48) if is_half_size else (1, 3, 64, 96))


@pytest.mark.slow
def test_rawdet_plugins_variable_registers_frontend(tmp_path, monkeypatch):
    (tmp_path / "my_frontends.py").write_text(PLUGIN_SOURCE)
    monkeypatch.setenv("RAWDET_PLUGINS", str(tmp_path / "my_frontends.py"))
    # In a subprocess, since a registration cannot be undone.
    arguments = ["render", SCENE_PATH, "--frontend", "constant", "--output", tmp_path / "output"]
    subprocess.run([sys.executable, "-m", "rawdet", *arguments], check=True, timeout=400)
    assert (cv2.imread(str(tmp_path / "output/scene.png")) == 77).all()


@pytest.mark.slow
def test_label_settings_accepts_documented_keys(tmp_path, monkeypatch):
    enter_fixture_copy(tmp_path, monkeypatch)
    settings_path = Path("datasets/dng/label_settings.yaml")
    arguments = "eval dng_train --model adapted_hub --output new_evaluation".split()
    settings = "label_frame: whole\nmatch_folders: false\nlens_corrected: false\nstretched: true\n"
    settings_path.write_text(settings)
    main(arguments)
    for name in ("report.md", "results.csv", "classes.csv", "differences.csv", "confusion.csv"):
        assert Path("new_evaluation", name).is_file()
    settings_path.write_text(settings + "unknown_key: true\n")
    with pytest.raises(SystemExit, match="unknown_key"):
        main(arguments)
