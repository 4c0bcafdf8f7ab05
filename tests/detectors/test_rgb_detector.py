"""`RgbDetector`, and the region hooks that it shares with `TorchDetector`."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from rawdet import RawError
from rawdet.detectors.base import InferenceOutput
from rawdet.detectors.rgb_detector import RgbDetector
from rawdet.detectors.torch_detector import TorchDetector, build_untrained_frontend_on_device
from rawdet.raw.resampling import InputSize
from tests.support.helpers import make_frame, run_subprocess
from tests.support.video_clips import make_scene_counts

FULL_SIZE = InputSize(downsample=1)


class BrightAreaDetector(RgbDetector):
    def detect_rgb_image(self, image):
        rows, columns = np.nonzero(image[..., 0] > image[..., 0].max() * 0.8)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        return InferenceOutput(
            np.array([box], float), np.array([image.mean() / 255]), np.array([0])
        )


class MeanLevelDetector(TorchDetector):
    def network(self, images):
        return [
            (torch.tensor([[0, 0, 1, 1]]), image[0].mean()[None], torch.zeros(1))
            for image in images
        ]


def build_torch_detector(frontend_name):
    device = torch.device("cpu")
    frontend = build_untrained_frontend_on_device(frontend_name, device)
    return MeanLevelDetector(["area"], FULL_SIZE, frontend_name, frontend, device)


@pytest.mark.parametrize("frontend_name", ["adaptive", "rgb", "gamma"])
def test_rgb_detector_maps_boxes_to_the_sensor_frame(frontend_name):
    counts = np.full((240, 320), 100, np.uint16)
    counts[60:140, 120:200] = 3000
    detector = BrightAreaDetector(["area"], InputSize.from_short_edge(120))
    detections = detector.with_frontend(frontend_name)(make_frame(counts))
    np.testing.assert_allclose(detections.boxes, [[120, 60, 200, 140]], atol=4)


def test_rgb_detector_gives_the_same_sequence_results_in_any_batch_size():
    frames = [make_frame(make_scene_counts(has_red_object=index % 3 > 0)) for index in range(6)]
    detector = BrightAreaDetector(["area"], FULL_SIZE)
    images = []
    for batch_size in (1, 4):
        detector.batch_size = batch_size
        results = detector.stream(frames, pictures=True, sequence=True)
        images.append([result.picture.pixels for result in results])
    assert np.array_equal(*images)


def test_rgb_detector_names_the_missing_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "rawdet.detectors.renderers.torch_module", raising=False)
    with pytest.raises(RawError, match="'gamma' needs PyTorch"):
        BrightAreaDetector(["area"], FULL_SIZE, "gamma")


@pytest.mark.slow
def test_rgb_detector_renders_without_importing_torch():
    script = """
import sys
from rawdet.detectors.rgb_detector import RgbDetector
from rawdet.raw.resampling import InputSize
from rawdet.simulation.scenes import generate_scene_frame
for name in ("adaptive", "rgb"):
    detector = RgbDetector([], InputSize(), name)
    detector.render_network_input(detector.preprocess(generate_scene_frame(0)))
print(sorted({"torch", "onnx"} & set(sys.modules)))
"""
    assert run_subprocess([sys.executable, "-c", script]).stdout == "[]\n"


@pytest.mark.parametrize("frontend_name", ["adaptive", "rgb", "gamma"])
@pytest.mark.parametrize(
    "build_detector", [lambda name: RgbDetector([], FULL_SIZE, name), build_torch_detector]
)
def test_region_equals_the_crop_of_the_full_frame(build_detector, frontend_name):
    rng = np.random.default_rng(0)
    counts = (rng.poisson(np.tile(make_scene_counts(), 2) / 20) * 20).astype(np.uint16)
    detector = build_detector(frontend_name)
    variance_scale = rng.uniform(1, 3, np.array(counts.shape) // 2).astype(np.float32)
    frame = replace(detector.preprocess(make_frame(counts)), variance_scale=variance_scale)
    image = detector.render_network_input(frame).pixels
    render_region = detector.make_region_renderer(frame)
    for region in (np.s_[16:91, 208:301], np.s_[112:1000, 416:1000]):
        np.testing.assert_allclose(render_region(*region).astype(float), image[region], atol=1)


def test_torch_detector_infers_images_of_different_shapes():
    rng = np.random.default_rng(0)
    images = [rng.uniform(0, 255, (height, 8, 3)).astype(np.float32) for height in (4, 4, 6)]
    outputs = build_torch_detector("gamma").infer_images(images)
    expected = [image[..., 0].mean() for image in images]
    np.testing.assert_allclose([output.scores[0] for output in outputs], expected, rtol=1e-5)
