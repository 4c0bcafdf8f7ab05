"""The baseline of tiling.py: rawpy's default processing, then SAHI with the same network."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rawpy
import xxhash
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from rawdet import Detector
from rawdet.detectors.base import InferenceOutput


class SahiConfig(NamedTuple):
    """SAHI's slice size in pixels, its postprocessing, and the overlap metric of that."""

    slice_size: int
    postprocess_type: str
    match_metric: str


class NetworkModel(DetectionModel):
    """A SAHI model that runs the network of a `Detector`, in the same runtime and precision.

    Args:
        detector: an untiled detector.
        use_cache: whether to reuse the output for an identical slice, to compare postprocessing.
    """

    def __init__(self, detector: Detector, use_cache: bool = False) -> None:
        super().__init__(device="cpu", confidence_threshold=0.0, load_at_init=False)
        self._detector = detector
        self._use_cache = use_cache
        self._outputs: dict[str, InferenceOutput] = {}

    def set_device(self, device: str | None = None) -> None:
        """Keep the detector's device."""
        self.device = device

    def perform_inference(self, image: np.ndarray) -> None:
        """Run the network on one (H, W, 3) uint8 RGB slice."""
        key = xxhash.xxh3_64_hexdigest(image.tobytes()) if self._use_cache else ""
        if not (key and key in self._outputs):
            (self._outputs[key],) = self._detector.infer_images([image])
        self._original_predictions = self._outputs[key]

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = ((0, 0),), full_shape_list: Any = None
    ) -> None:
        boxes, scores, classes, _ = self._original_predictions
        shift = np.ravel(shift_amount_list).tolist()
        full_shape = None if full_shape_list is None else np.ravel(full_shape_list).tolist()
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(
                    bbox=box,
                    category_id=index,
                    category_name=self._detector.class_names[index],
                    score=score,
                    shift_amount=shift,
                    full_shape=full_shape,
                )
                for box, score, index in zip(
                    boxes.clip(min=0).tolist(), scores.tolist(), classes.tolist(), strict=True
                )
            ]
        ]


def render_with_rawpy(path: Path) -> np.ndarray:
    """Return the (H, W, 3) uint8 RGB image of a RAW file, with its as-shot white balance."""
    with rawpy.imread(str(path)) as raw:
        return raw.postprocess(use_camera_wb=True)


def detect_with_sahi(model: NetworkModel, image: np.ndarray, config: SahiConfig) -> InferenceOutput:
    """Run SAHI on `image`, with its default overlap of 20% and its full-image pass."""
    predictions = get_sliced_prediction(
        image,
        model,
        config.slice_size,
        config.slice_size,
        postprocess_type=config.postprocess_type,
        postprocess_match_metric=config.match_metric,
        force_postprocess_type=True,
        verbose=0,
    ).object_prediction_list
    return InferenceOutput(
        np.array([entry.bbox.to_xyxy() for entry in predictions], float).reshape(-1, 4),
        np.array([entry.score.value for entry in predictions]),
        np.array([entry.category.id for entry in predictions], int),
    )
