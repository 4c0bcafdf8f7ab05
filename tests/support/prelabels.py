"""RAW files and their pre-labels, for the tests of `rawdet detect --format`."""

from pathlib import Path

import numpy as np
import pytest
import supervision

from tests.support.helpers import make_mosaic, make_red_patch_image, run_cli, write_dng
from tests.support.tiny_models import save_tiny_model

# The image name, Bayer pattern, EXIF orientation and upright (width, height) of each RAW file.
FRAMES = {
    "shot (1).dng": ("shot (1).jpg", "RGGB", 1, (240, 160)),
    "a/cam/0.dng": ("a_cam_0_dng.jpg", "GRBG", 1, (241, 161)),
    "b/cam/0.dng": ("b_cam_0_dng.jpg", "BGGR", 6, (160, 240)),
    "v1.2.dng": ("v1.2.jpg", "GBRG", 1, (200, 120)),
}


PATCH_BOX = (40, 30, 100, 90)


def write_prelabel_workspace(directory):
    """Write raw/, a tiny detector in model/, and its pre-labels in coco/ and yolo/."""
    for name, (_, layout, orientation, (width, height)) in FRAMES.items():
        image = make_red_patch_image(height, width, PATCH_BOX)
        if orientation == 6:
            image = np.rot90(image)
        mosaic = make_mosaic(image, layout)
        write_dng(directory / "raw" / name, mosaic, layout, orientation=orientation)
    model_path = save_tiny_model(directory / "model")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAWDET_CACHE", str(directory / "cache"))
        for label_format in ("coco", "yolo"):
            options = (
                "--model",
                model_path,
                "--min-score",
                0,
                "--output",
                directory / label_format,
            )
            run_cli("detect", directory / "raw", "--format", label_format, *options)
    return directory


def read_with_supervision(workspace, label_format):
    """Read pre-labels with an independent library.

    Returns:
        The class names, and the images in the form that `tool_exports` takes.
    """
    directory = workspace / label_format
    if label_format == "coco":
        paths = (directory / "images", directory / "prelabels.json")
        dataset = supervision.DetectionDataset.from_coco(*map(str, paths))
    else:
        paths = (directory / "images", directory / "labels", directory / "data.yaml")
        dataset = supervision.DetectionDataset.from_yolo(*map(str, paths))
    images = {}
    for path, pixels, detections in dataset:
        rows = zip(detections.class_id, detections.xyxy.tolist(), strict=True)
        boxes = [(dataset.classes[index], *box) for index, box in rows]
        height, width = pixels.shape[:2]
        images[Path(path).name] = (width, height, boxes)
    return dataset.classes, images
