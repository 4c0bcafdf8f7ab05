"""The dataset mapper, which converts a dataset record into a model input.

Three coordinate frames occur. Annotations are in the label frame: the pixels of the labeled image.
A window is a box in the sensor frame. The mapper's output is in the pixels of the resampled mosaic.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import detection_utils
from detectron2.data.transforms import RandomCrop
from detectron2.structures import Boxes, BoxMode, Instances

from rawdet.d2.config.accessors import is_hub_model, sample_min_size
from rawdet.d2.config.validation import validate_augmentation_settings
from rawdet.d2.data.augmentation import RandomRelight
from rawdet.d2.modeling.postprocessing import COVERED_BOX_KEY
from rawdet.detectors.huggingface.preprocessor import get_frontend_input_size
from rawdet.detectors.tiling.levels import compute_level_shape
from rawdet.detectors.tiling.network_input import bound_input_size, compute_tile_length
from rawdet.detectors.tiling.pyramid import plan_level_factors
from rawdet.labels.label_frame import resolve_label_window
from rawdet.labels.label_set import Record
from rawdet.raw.bayer import crop_and_resize, flip
from rawdet.raw.cache import FrameCache, get_default_cache_directory
from rawdet.raw.frame import Box, RawFrame, map_box, map_points
from rawdet.raw.isp import run_isp
from rawdet.raw.resampling import (
    InputSize,
    compute_window_shape,
    plan_resampling,
    round_to_even_size,
)
from rawdet.simulation.exposure import simulate_evaluation_exposure
from rawdet.utils.errors import RawError

Annotation = dict[str, Any]

FRAME_KEY = "frame"
"""The key in an evaluation input for the full-resolution `RawFrame`, from which tiles are cut."""

_MIN_VISIBLE_TILE_FRACTION = 0.4  # of an object's area, as in AODRaw's sliced benchmark
_FINEST_LEVEL_PROBABILITY = 0.5
_OBJECT_TILE_PROBABILITY = 0.75  # the other tiles are mostly background, as in inference


class RawMapper:
    """The equivalent of Detectron2's `DatasetMapper` for RAW files.

    In training it relights, crops, resizes and flips the labeled region of the frame, in that
    order. In evaluation it resizes the full frame, as `rawdet detect` does, and a `RawRCNN` or a
    model from `attach_frontend` maps its boxes back to the label frame.

    Construct it either as `RawMapper(cfg, is_train)`, which reads the `INPUT` keys, or with the
    arguments below.

    Args:
        is_train: Whether to augment the frame and output ground truth.
        min_sizes: The candidate lengths of the short edge, in pixels. 0 disables resizing.
            Evaluation uses the first.
        max_size: The maximum length of the long edge, in pixels.
        size_sampling: "choice" samples one of `min_sizes`, and "range" samples between its two
            values. "jitter" applies the sampled length to the long edge, then crops to `max_size`.
        downsample: The integer factor of the Bayer-preserving downsampling that precedes resizing,
            or 0 for the largest that the sizes allow.
        random_flip: "none", "horizontal" or "vertical".
        crop: A Detectron2 `RandomCrop`, which determines the size of a crop before resizing.
        enlarge: Whether to upscale a frame that is smaller than the sampled size.
        patch_size: The width and height of a patch around a random object, which is cropped after
            resizing. 0 disables patches.
        tile_size: The edge of the smallest tiles, in sensor pixels. Training samples the tiles
            of `rawdet detect --tile SIZE`, at random positions. 0 disables tiles.
        relight: A random change of exposure, illuminant color and noise.
        test_ev: A simulated change of exposure for every frame, in EV.
        rgb_format: "RGB" or "BGR" to output LibRaw's image, or None to output the mosaic.
        as_shot_balance: Whether LibRaw's image uses the as-shot white balance instead of daylight.
        mask_format: "polygon" or "bitmask" to output `gt_masks`, or None for boxes only.
        cache_dir: The directory for decoded frames. Defaults to `$RAWDET_CACHE`, and otherwise to
            the user's cache directory.
    """

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        min_sizes: Sequence[int] = (0,),
        max_size: int = sys.maxsize,
        size_sampling: str = "choice",
        downsample: int = 0,
        random_flip: str = "none",
        crop: RandomCrop | None = None,
        enlarge: bool = True,
        patch_size: int = 0,
        tile_size: int = 0,
        relight: RandomRelight | None = None,
        test_ev: float = 0.0,
        rgb_format: str | None = None,
        as_shot_balance: bool = True,
        mask_format: str | None = None,
        cache_dir: str = "",
    ) -> None:
        self.is_train = is_train
        self.min_sizes = min_sizes
        self.max_size = max_size
        self.size_sampling = size_sampling
        self.downsample = downsample
        self.random_flip = random_flip
        self.crop = crop
        self.enlarge = enlarge
        self.patch_size = patch_size
        self.tile_size = tile_size
        self.relight = relight
        self.test_ev = test_ev
        self.rgb_format = rgb_format
        self.as_shot_balance = as_shot_balance
        self.mask_format = mask_format
        directory = Path(cache_dir).expanduser() if cache_dir else get_default_cache_directory()
        self.cache = FrameCache(directory, self._compute_cache_size())

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`, as Detectron2's `configurable` requires.

        Args:
            cfg: A config with the keys of `add_rawdet_config`.
            is_train: Whether to read the training keys instead of the test keys.

        Raises:
            RawError: If `cfg` enables keypoints or precomputed proposals, or if a range of
                the augmentations is invalid.
        """
        if cfg.MODEL.KEYPOINT_ON or cfg.MODEL.LOAD_PROPOSALS:
            raise RawError("MODEL.KEYPOINT_ON and MODEL.LOAD_PROPOSALS must be False for RAW data")
        input_cfg = cfg.INPUT
        raw_cfg = cfg.INPUT.RAW
        min_size_setting = input_cfg.MIN_SIZE_TRAIN if is_train else input_cfg.MIN_SIZE_TEST
        min_sizes = np.atleast_1d(min_size_setting).tolist()
        max_size = input_cfg.MAX_SIZE_TRAIN if is_train else input_cfg.MAX_SIZE_TEST
        input_size = InputSize(raw_cfg.DOWNSAMPLE, max(min_sizes), max_size, raw_cfg.ENLARGE)
        if is_hub_model(cfg):
            # A hub model resizes after the front-end, so that upscaling does not smooth the noise
            # in the front-end's input.
            input_size = get_frontend_input_size(input_size)
            min_sizes = [input_size.min_size]
        arguments = {
            "is_train": is_train,
            "downsample": raw_cfg.DOWNSAMPLE,
            "rgb_format": None if cfg.MODEL.FRONTEND.NAME else input_cfg.FORMAT,
            "as_shot_balance": raw_cfg.AS_SHOT_BALANCE,
            "cache_dir": raw_cfg.CACHE_DIR,
            "min_sizes": min_sizes,
            "max_size": input_size.max_size,
            "enlarge": input_size.enlarge,
            "tile_size": raw_cfg.TILE_SIZE,
        }
        if not is_train:
            return arguments | {"test_ev": raw_cfg.TEST_EV}
        validate_augmentation_settings(cfg)
        crop_cfg = input_cfg.CROP
        relight_arguments = {key.lower(): value for key, value in raw_cfg.RELIGHT.items()}
        return arguments | {
            "size_sampling": input_cfg.MIN_SIZE_TRAIN_SAMPLING,
            "random_flip": input_cfg.RANDOM_FLIP,
            "crop": RandomCrop(crop_cfg.TYPE, crop_cfg.SIZE) if crop_cfg.ENABLED else None,
            "patch_size": raw_cfg.PATCH_SIZE,
            "relight": RandomRelight(**relight_arguments),
            "mask_format": input_cfg.MASK_FORMAT if cfg.MODEL.MASK_ON else None,
        }

    def __call__(self, record: Record) -> dict[str, Any]:
        """Load and transform one frame.

        Args:
            record: A dict in Detectron2's dataset format, whose "file_name" is a RAW file. It is
                not modified.

        Returns:
            The record without its "annotations". "height" and "width" remain those of the label
            frame. It has these additional keys:

            - "image": the (1, H, W) float32 linear mosaic, or with `rgb_format`, LibRaw's
              (3, H, W) uint8 image.
            - "color": the (4, 3) values of `RawFrame.color`, with a mosaic only.
            - "instances": the ground truth in the pixels of "image", in training only.
            - "covers": the box of the label frame that "image" shows, in evaluation only.
            - "frame": the `RawFrame` before resizing, in evaluation with `tile_size` only.
        """
        path = record["file_name"]
        sensor = record.get("sensor")
        cached_frame = self.cache.get_frame(path, sensor)
        height, width = cached_frame.sensor_size
        record = {"height": height, "width": width, **record}
        frame = simulate_evaluation_exposure(cached_frame, self.test_ev, path)
        if self.relight:
            frame = self.relight(frame)
        annotations = [
            annotation
            for annotation in record.pop("annotations", ())
            if not annotation.get("iscrowd")
        ]
        label_box = (0, 0, record["width"], record["height"])
        label_window = resolve_label_window(record, cached_frame)
        if self.is_train:
            output_frame, record["instances"] = self._augment_frame(
                frame, label_window, label_box, annotations
            )
        else:
            input_size = self._make_input_size(self.min_sizes[0])
            if self.tile_size:
                record[FRAME_KEY] = frame
                input_size = bound_input_size(input_size, self.tile_size)
                frame = input_size.downsample_frame(frame)
            output_frame = input_size.plan_full_frame_resampling(frame).resample()
            record[COVERED_BOX_KEY] = map_box(output_frame.window, label_window, label_box)

        if self.rgb_format is None:
            record["image"] = torch.from_numpy(
                output_frame.linear(overwrite=FRAME_KEY not in record)
            )[None]
            record["color"] = torch.from_numpy(output_frame.color())
            return record
        if frame is cached_frame:
            rgb_image = self.cache.get_isp_image(path, sensor, self.as_shot_balance)
        else:
            rgb_image = run_isp(frame, self.as_shot_balance)
        image = torch.from_numpy(
            crop_and_resize(rgb_image, frame.window, output_frame.window, output_frame.mosaic.shape)
        )
        if self.rgb_format == "BGR":
            image = image.flip(2)
        record["image"] = image.permute(2, 0, 1)
        return record

    def _compute_cache_size(self) -> InputSize:
        """Return the highest resolution that any sample requires, which the cache must store."""
        if self.tile_size:
            return InputSize(downsample=1)
        min_size = max(self.min_sizes)
        max_size = min_size if self.size_sampling == "jitter" else self.max_size
        if self.crop and self.crop.crop_type.startswith("absolute"):
            return InputSize(self.downsample or 1)
        crop_fraction = min(self.crop.crop_size) if self.crop else 1
        return InputSize(
            self.downsample, int(min_size / crop_fraction), int(max_size / crop_fraction)
        )

    def _make_input_size(self, min_size: int) -> InputSize:
        return InputSize(self.downsample, min_size, self.max_size, self.enlarge)

    def _augment_frame(
        self, frame: RawFrame, label_window: Box, label_box: Box, annotations: list[Annotation]
    ) -> tuple[RawFrame, Instances]:
        """Randomly crop, resize and flip `label_window`, and return it with its ground truth."""
        boxes = get_xyxy_boxes(annotations)
        object_centers = map_points((boxes[:, :2] + boxes[:, 2:]) / 2, label_box, label_window)
        sample_window = self._sample_tile if self.tile_size else self._sample_window
        window, output_shape = sample_window(frame, label_window, object_centers)
        output_frame = plan_resampling(frame, window, output_shape).resample()
        if not (self.crop or self.patch_size or self.tile_size or self.size_sampling == "jitter"):
            # Without a crop, Detectron2 treats the image as exactly the label frame.
            label_window = output_frame.window
        if self.random_flip != "none" and np.random.rand() < 0.5:
            output_frame = flip(output_frame, horizontal=self.random_flip == "horizontal")
        visible_box = map_box(output_frame.window, label_window, label_box)
        instances = self._build_instances(annotations, boxes, label_box, visible_box, output_frame)
        return output_frame, instances

    def _sample_window(
        self, frame: RawFrame, window: Box, object_centers: np.ndarray
    ) -> tuple[Box, tuple[int, int]]:
        """Return a random region of `window`, and the (height, width) to resample it to.

        `object_centers` is (N, 2), as x, y in the sensor frame.
        """
        if self.crop:
            height, width = compute_window_shape(frame, window)
            crop_shape = self.crop.get_crop_size((int(height), int(width)))
            window = _sample_crop_window(window, (height, width), crop_shape)
        input_size = self._make_input_size(sample_min_size(self.min_sizes, self.size_sampling))
        patch_size = self.patch_size
        if self.size_sampling == "jitter":
            # The sampled length applies to the long edge, and the result is cropped to `max_size`.
            input_size = replace(input_size, max_size=input_size.min_size)
            patch_size = patch_size or self.max_size
        output_shape = input_size.get_output_shape(*compute_window_shape(frame, window))
        if not patch_size:
            return window, output_shape
        patch_size = round_to_even_size(patch_size)
        patch_shape = (min(patch_size, output_shape[0]), min(patch_size, output_shape[1]))
        object_center = None
        if len(object_centers) and self.patch_size:
            object_center = object_centers[np.random.randint(len(object_centers))]
        return _sample_crop_window(window, output_shape, patch_shape, object_center), patch_shape

    def _sample_tile(
        self, frame: RawFrame, window: Box, object_centers: np.ndarray
    ) -> tuple[Box, tuple[int, int]]:
        """Like `_sample_window`, but return a tile of a random level, or all of `window`."""
        input_size = self._make_input_size(sample_min_size(self.min_sizes, self.size_sampling))
        tile_length = compute_tile_length(input_size, self.tile_size)
        height, width = compute_window_shape(frame, window)
        factors = plan_level_factors(self.tile_size / tile_length, max(height, width) / tile_length)
        level = 0
        if factors and np.random.rand() >= _FINEST_LEVEL_PROBABILITY:
            level = 1 + np.random.randint(len(factors))
        if level == len(factors):
            factor = self.downsample or 1
            full_size = bound_input_size(input_size, self.tile_size)
            return window, full_size.get_output_shape(height / factor, width / factor)
        length = round(tile_length * factors[level])
        crop_shape = (min(length, int(height)), min(length, int(width)))
        object_center = None
        if len(object_centers) and np.random.rand() < _OBJECT_TILE_PROBABILITY:
            object_center = object_centers[np.random.randint(len(object_centers))]
        tile_window = _sample_crop_window(window, (height, width), crop_shape, object_center)
        return tile_window, compute_level_shape(crop_shape, factors[level])

    def _build_instances(
        self,
        annotations: list[Annotation],
        boxes: np.ndarray,
        label_box: Box,
        visible_box: Box,
        output_frame: RawFrame,
    ) -> Instances:
        """Return the visible ground truth in the pixels of `output_frame`.

        `boxes`, `label_box` and `visible_box`, the region that `output_frame` shows, are in the
        label frame.
        """
        image_size = output_frame.mosaic.shape
        corners = map_points(boxes, visible_box, output_frame.mosaic_box).reshape(-1, 2, 2)
        full_areas = np.ptp(corners, axis=1).prod(1)
        corners = np.sort(corners, axis=1).clip(0, image_size[::-1])
        visible_areas = np.ptp(corners, axis=1).prod(1)
        # Drop objects that a patch mostly cuts off, or the model learns to detect parts of objects.
        image_area = image_size[0] * image_size[1]
        min_areas = np.minimum(full_areas / 2, image_area / 6) if self.patch_size else 1e-6
        if self.tile_size:
            min_areas = _MIN_VISIBLE_TILE_FRACTION * full_areas
        keep_indices = np.flatnonzero(visible_areas > min_areas)
        boxes = corners[keep_indices].reshape(-1, 4)
        annotations = [annotations[index] for index in keep_indices]
        if not self.mask_format:
            class_indices = [annotation["category_id"] for annotation in annotations]
            return Instances(
                image_size,
                gt_boxes=Boxes(torch.from_numpy(boxes)),
                gt_classes=torch.tensor(class_indices, dtype=torch.int64),
            )
        annotations = [
            {
                **annotation,
                "bbox": box,
                "bbox_mode": BoxMode.XYXY_ABS,
                "segmentation": self._transform_segmentation(
                    annotation["segmentation"], label_box, visible_box, output_frame
                ),
            }
            for annotation, box in zip(annotations, boxes, strict=True)
        ]
        return detection_utils.annotations_to_instances(annotations, image_size, self.mask_format)

    def _transform_segmentation(
        self,
        segmentation: list[list[float]] | dict[str, Any],
        label_box: Box,
        visible_box: Box,
        output_frame: RawFrame,
    ) -> list[np.ndarray] | np.ndarray:
        """Map COCO polygons or a run-length mask from the label frame to `output_frame`."""
        if isinstance(segmentation, list):
            return [
                map_points(polygon, visible_box, output_frame.mosaic_box)
                for polygon in segmentation
            ]
        if self.mask_format != "bitmask":
            raise RawError(
                f"INPUT.MASK_FORMAT must be bitmask for run-length masks, got {self.mask_format}"
            )
        if isinstance(segmentation["counts"], list):  # an uncompressed run-length encoding
            segmentation = pycocotools.mask.frPyObjects(segmentation, *segmentation["size"])
        mask = np.ascontiguousarray(pycocotools.mask.decode(segmentation))
        return crop_and_resize(
            mask, label_box, visible_box, output_frame.mosaic.shape, cv2.INTER_NEAREST
        )


def get_xyxy_boxes(annotations: Sequence[Annotation]) -> np.ndarray:
    """Return the (N, 4) boxes of `annotations` as x0, y0, x1, y1 in the label frame."""
    boxes = [
        BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)
        for annotation in annotations
    ]
    return np.array(boxes).reshape(-1, 4)


def convert_records_to_xyxy(records: Sequence[Record]) -> list[Record]:
    """Return copies of Detectron2 records with `XYXY_ABS` boxes, the format of `LabelSet`."""
    converted_records = []
    for record in records:
        annotations = record.get("annotations", [])
        boxes = get_xyxy_boxes(annotations).tolist()
        converted_annotations = [
            {**annotation, "bbox": box, "bbox_mode": BoxMode.XYXY_ABS}
            for annotation, box in zip(annotations, boxes, strict=True)
        ]
        converted_records.append({**record, "annotations": converted_annotations})
    return converted_records


def _sample_crop_window(
    window: Box,
    window_shape: tuple[float, float],
    crop_shape: tuple[int, int],
    anchor_point: np.ndarray | None = None,
) -> Box:
    """Return a random region of `window`, in the sensor frame.

    Args:
        window: The region to crop from.
        window_shape: The (height, width) of `window`, in the same units as `crop_shape`.
        crop_shape: The (height, width) of the crop.
        anchor_point: An x, y in the sensor frame that the crop must contain.
    """
    full_box = (0, 0, window_shape[1], window_shape[0])
    crop_extent = np.array(crop_shape[::-1])
    max_offset = np.maximum(full_box[2:] - crop_extent, 0)
    offset = np.random.rand(2) * max_offset
    if anchor_point is not None:
        anchor_position = map_points(anchor_point, window, full_box)
        offset = anchor_position - crop_extent * np.random.uniform(0.2, 0.8, 2)
    offset = offset.clip(0, max_offset)
    return map_box((*offset, *(offset + crop_extent)), full_box, window)
