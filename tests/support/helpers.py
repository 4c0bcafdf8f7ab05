"""Shared test utilities. The file writers are independent of rawdet's, to serve as oracles."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rawdet import RawFrame
from rawdet.cli import main

REPOSITORY_ROOT = Path(__file__).parents[2]
RELEASE_0_2_DIRECTORY = REPOSITORY_ROOT / "tests/released/0.2.0"
BAYER_LAYOUTS = ("RGGB", "GRBG", "GBRG", "BGGR")

_PHOTOMETRIC_CFA = 32803
_PHOTOMETRIC_LINEAR_RAW = 34892

# The transform that makes each EXIF orientation upright, from the TIFF specification.
ORIENTATION_TRANSFORMS = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: lambda image: np.rot90(image, -1),
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: np.rot90,
}

FEW_PROPOSALS_OVERRIDES = (
    "MODEL.RPN.POST_NMS_TOPK_TRAIN 16 MODEL.RPN.POST_NMS_TOPK_TEST 16 "
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8 DATALOADER.NUM_WORKERS 0 SOLVER.IMS_PER_BATCH 2"
).split()
NARROW_RESNET_OVERRIDES = (
    "MODEL.RESNETS.STEM_OUT_CHANNELS 8 MODEL.RESNETS.WIDTH_PER_GROUP 4 "
    "MODEL.RESNETS.RES2_OUT_CHANNELS 8 MODEL.FPN.OUT_CHANNELS 8 MODEL.ROI_BOX_HEAD.FC_DIM 16 "
    "MODEL.ROI_MASK_HEAD.CONV_DIM 8"
).split()
TINY_MODEL_OVERRIDES = [
    *FEW_PROPOSALS_OVERRIDES,
    *"MODEL.RESNETS.DEPTH 50 SOLVER.MAX_ITER 3 SOLVER.WARMUP_ITERS 0 SEED 1".split(),
    *NARROW_RESNET_OVERRIDES,
    *("MODEL.FPN.NORM", "", "MODEL.ROI_BOX_HEAD.NUM_CONV", "0", "MODEL.RESNETS.NORM", "FrozenBN"),
    *("MODEL.WEIGHTS", "", "DATASETS.TRAIN", "toy_train", "DATASETS.TEST", "toy_val"),
]


def make_mosaic(rgb, layout="RGGB"):
    """Sample an (H, W, 3) image to an (H, W) mosaic with the Bayer `layout`."""
    mosaic = np.empty(rgb.shape[:2], rgb.dtype)
    for index, color in enumerate(layout):
        row, column = divmod(index, 2)
        mosaic[row::2, column::2] = rgb[row::2, column::2, "RGB".index(color)]
    return mosaic


def write_dng(
    path, pixels, layout="RGGB", black=0, white=4095, orientation=1, margin=(0, 0), tags=()
):
    """Write a minimal DNG, and return its path.

    `layout` and `black` describe the visible area; `layout=None` writes LinearRaw. `margin` is the
    number of masked (rows, columns) before the visible area. `tags` are tifffile `extratags`.
    """
    height, width = pixels.shape[:2]
    top, left = margin
    padded_pixels = np.pad(pixels, [(top, 0), (left, 0), (0, 0)][: pixels.ndim]).astype(np.uint16)
    black = np.atleast_1d(black).tolist()
    tags = [
        (271, "s", 0, "Test"),  # Make
        (272, "s", 0, "Sensor"),  # Model
        (274, "H", 1, orientation),  # Orientation
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50713, "H", 2, (2, 2) if len(black) == 4 else (1, 1)),  # BlackLevelRepeatDim
        (50714, "I", len(black), black),  # BlackLevel
        (50717, "I", 1, white),  # WhiteLevel
        (50829, "I", 4, (top, left, top + height, left + width)),  # ActiveArea
        *tags,
    ]
    if layout:
        cell_size = int(len(layout) ** 0.5)
        tags.append((33421, "H", 2, (cell_size, cell_size)))  # CFARepeatPatternDim
        tags.append(
            (33422, "B", len(layout), ["RGB".index(color) for color in layout])
        )  # CFAPattern
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tiff_options = {
        "photometric": _PHOTOMETRIC_CFA if layout else _PHOTOMETRIC_LINEAR_RAW,
        "planarconfig": "contig",
    }
    if pixels.ndim == 2:
        tiff_options = {"photometric": _PHOTOMETRIC_CFA if layout else "minisblack"}
    tifffile.imwrite(path, padded_pixels, extratags=tags, metadata=None, **tiff_options)
    if not layout and pixels.ndim == 2:  # tifffile cannot write one-channel LinearRaw
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages[0].tags["PhotometricInterpretation"].overwrite(_PHOTOMETRIC_LINEAR_RAW)
    return Path(path)


def make_frame(mosaic, black=(0, 0, 0, 0), white=4095, **metadata):
    """Wrap an RGGB `mosaic` in a `RawFrame` that covers its full sensor."""
    height, width = mosaic.shape
    return RawFrame(mosaic, black, white, (height, width), (0, 0, width, height), **metadata)


def make_red_patch_image(height, width, box):
    """Return (H, W, 3) uint16 counts: a red (x0, y0, x1, y1) `box` on a blue background."""
    rgb = np.empty((height, width, 3), np.uint16)
    rgb[:] = (200, 400, 3000)
    rgb[box[1] : box[3], box[0] : box[2]] = (3000, 400, 200)
    return rgb


def find_red_patch_box(mosaic):
    """Locate the red box in an RGGB mosaic of `make_red_patch_image`, to within one pixel."""
    red = mosaic[::2, ::2]
    blue = mosaic[1::2, 1::2]
    threshold = (float(red.max()) + float(red.min())) / 2
    boxes = []
    for offset, mask in ((0, red > threshold), (1, blue < threshold)):
        rows = np.flatnonzero(mask.any(1))
        columns = np.flatnonzero(mask.any(0))
        corners = [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]
        boxes.append(2 * np.array(corners) + offset - 0.5)
    return np.mean(boxes, 0)


def make_coco_labels(images, annotations, categories=("person", "bicycle", "car")):
    """Build a COCO dictionary with rectangular segmentations.

    `images` are (file name, width, height); `annotations` are (image index, class index,
    [x, y, w, h]).
    """
    return {
        "images": [
            {"id": i, "file_name": name, "width": w, "height": h}
            for i, (name, w, h) in enumerate(images)
        ],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": category + 1,
                "bbox": [x, y, w, h],
                "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
            }
            for i, (image, category, (x, y, w, h)) in enumerate(annotations)
        ],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(categories)],
    }


def write_toy_dataset(count=4, categories=("person", "bicycle", "car")):
    """Write toy_train and toy_val, in mixed sizes, layouts and depths. Return their directory."""
    directory = Path(os.environ["DETECTRON2_DATASETS"], "toy")
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    for i in range(count):
        height = 64
        width = 96 - 8 * (i % 2)
        gain = 4 ** (i % 2)
        layout = BAYER_LAYOUTS[i % 4]
        rgb = make_red_patch_image(height, width, (10 + i % 9, 12, 50 + i % 9, 52))
        rgb = rgb + rng.integers(0, 90, (1, width, 3))
        white = 4096 * gain - 1
        write_dng(
            directory / "raw" / f"{i}.dng", make_mosaic(rgb, layout) * gain, layout, white=white
        )
        images.append((f"{i}.jpg", width, height))
        annotations.append((i, i % len(categories), [10 + i % 9, 12, 40, 40]))
    for split in ("train", "val"):
        (directory / f"{split}.json").write_text(
            json.dumps(make_coco_labels(images, annotations, categories))
        )
    return directory


def make_voc_xml(objects, width=600, height=400):
    """Build a VOC annotation from (name, xmin, ymin, xmax, ymax, difficult) `objects`."""
    body = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox><xmax>{x1}</xmax>"
        f"<xmin>{x0}</xmin><ymax>{y1}</ymax><ymin>{y0}</ymin></bndbox></object>\n"
        for name, x0, y0, x1, y1, difficult in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>\n<filename>other.png</filename>\n{size}\n{body}</annotation>\n"


def run_cli(*arguments):
    """Run the `rawdet` command in this process."""
    main([str(argument) for argument in arguments])


def run_cli_expecting_error(*arguments):
    """Run `rawdet`, assert that it exits with a one-line error message, and return the message."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert isinstance(exit_info.value.code, str) and "\n" not in exit_info.value.code
    return exit_info.value.code


def build_cli_command(*arguments):
    return [sys.executable, "-m", "rawdet", *map(str, arguments)]


def run_subprocess(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=1200, **options)


def read_metrics_json(directory):
    return [json.loads(line) for line in Path(directory, "metrics.json").read_text().splitlines()]


def read_csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def evaluate_with_pycocotools(labels, detections):
    """Return a `COCOeval` that has evaluated the boxes of `detections` against `labels`."""
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, **labels}
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator
