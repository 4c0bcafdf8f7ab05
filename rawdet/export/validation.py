"""Validating that an exported graph gives the same results as PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from rawdet.detectors.base import PreprocessedFrame
from rawdet.detectors.onnx.metadata import DETECTION_OUTPUT_NAMES, OnnxMetadata
from rawdet.detectors.onnx.runtimes import RuntimeSession
from rawdet.detectors.torch_detector import TorchDetector
from rawdet.export.tracing import PROBE_OUTPUT_NAMES, ExportModel
from rawdet.raw.frame import SITES, map_points
from rawdet.utils.boxes import compute_pairwise_iou
from rawdet.utils.errors import RawError

MIN_DETECTIONS = 10
"""The smallest number of detections on which a network can be validated."""

_TARGET_DETECTIONS = 5 * MIN_DETECTIONS


@dataclass(frozen=True)
class ParityTolerance:
    """The largest accepted differences between an exported graph and PyTorch.

    Attributes:
        max_probe_errors: for each of `PROBE_OUTPUT_NAMES`, the limit on the RMS error divided by
            1 + the standard deviation of PyTorch's values.
        min_score: detections with a lower score need no match.
        min_match_fraction: the fraction of the other detections that must match. It is below 1
            because two nearly equal scores can change order in NMS.
        max_score_error: the largest score difference of a match.
        max_box_error: the largest coordinate difference of a match, in pixels of the front-end's
            output.
        min_iou: the smallest IoU of a match.
    """

    max_probe_errors: tuple[float, float]
    min_score: float
    min_match_fraction: float
    max_score_error: float
    max_box_error: float = np.inf
    min_iou: float = 0.0


FLOAT32_TOLERANCE = ParityTolerance(
    (1e-4, 1e-3), min_score=0.0, min_match_fraction=0.95, max_score_error=1e-3, max_box_error=0.1
)
REDUCED_PRECISION_TOLERANCE = ParityTolerance(
    (1e-4, 1e-2), min_score=0.0, min_match_fraction=0.8, max_score_error=0.02, min_iou=0.95
)
"""For float16, and for hub models, where a pixel may round to the adjacent uint8 value."""

INT8_TOLERANCE = ParityTolerance(
    (1e-4, 0.15), min_score=0.3, min_match_fraction=0.7, max_score_error=0.2, min_iou=0.8
)
INT8_NMS_TOLERANCE = replace(INT8_TOLERANCE, min_iou=0.5)
"""For networks with NMS, where rounding may keep the other of two boxes with similar scores."""


@dataclass(frozen=True)
class ParityResult:
    """The agreement between an exported graph and PyTorch.

    Attributes:
        matched_count: the number of PyTorch's detections that the graph matches.
        total_count: that number plus, for each frame, the unmatched detections of the graph or
            of PyTorch, whichever has more.
    """

    matched_count: int
    total_count: int


class ValidationSample:
    """A frame and PyTorch's reference outputs for it, which are computed lazily and cached.

    Args:
        export_model: the module that is traced.
        metadata: the metadata of the exported file.
        detector: the PyTorch detector.
        frame: the input of the exported graph.
        reference_frame: the input of `detector`. It differs from `frame` only for a fixed-shape
            graph, which does its own resizing.
    """

    def __init__(
        self,
        export_model: ExportModel,
        metadata: OnnxMetadata,
        detector: TorchDetector,
        frame: PreprocessedFrame,
        reference_frame: PreprocessedFrame,
    ) -> None:
        self._export_model = export_model
        self._metadata = metadata
        self._detector = detector
        self.frame = frame
        self._reference_frame = reference_frame

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The graph's input arrays, by name."""
        return self._metadata.build_inputs(self.frame)

    @cached_property
    def is_blank(self) -> bool:
        """Whether the frame is uniform, so that scores tie and rounding selects the boxes."""
        mosaic = self._reference_frame.resample_plan.frame.mosaic
        return not any(np.ptp(mosaic[row::2, column::2]) for row, column in SITES)

    @cached_property
    def reference_detections(self) -> list[np.ndarray]:
        """The non-empty boxes, and their scores and classes, in the resized frame's pixels.

        They come from the detector, not the traced module, so that decoding is validated too.
        """
        boxes, scores, classes = self._detector.infer([self._reference_frame])[0][:3]
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return [array[has_area] for array in (boxes, scores, classes)]

    @cached_property
    @torch.inference_mode()
    def reference_probes(self) -> dict[str, np.ndarray]:
        """PyTorch's flattened values of the probe outputs, by name."""
        frontend_output = self._detector.compute_network_inputs([self._reference_frame])
        probes = {PROBE_OUTPUT_NAMES[0]: frontend_output.flatten().numpy()}
        if self._export_model.network is not None:
            inputs = {name: torch.from_numpy(array) for name, array in self.inputs.items()}
            outputs = self._export_model(inputs)
            probes[PROBE_OUTPUT_NAMES[1]] = outputs[PROBE_OUTPUT_NAMES[1]].numpy()
        return probes

    def map_to_reference_coordinates(self, detections: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Drop the padding rows, and map the boxes to the pixels of `reference_detections`.

        Args:
            detections: the graph's boxes, scores and classes.
        """
        boxes, scores, classes = (array[detections[1] > 0] for array in detections)
        graph_plan = self.frame.resample_plan
        reference_plan = self._reference_frame.resample_plan
        sensor_boxes = map_points(boxes, graph_plan.box, graph_plan.window)
        return [
            map_points(sensor_boxes, reference_plan.window, reference_plan.box),
            scores,
            classes,
        ]


def validate_parity(
    session: RuntimeSession,
    samples: Sequence[ValidationSample],
    extra_samples: Sequence[ValidationSample],
    tolerance: ParityTolerance,
    has_network: bool = True,
) -> ParityResult:
    """Compare the outputs of an exported graph with PyTorch's.

    Args:
        session: runs the graph, which must include the probe outputs.
        samples: compared on the probe outputs and on the detections.
        extra_samples: compared on the detections only, until there are enough of those.
        tolerance: the largest accepted differences.
        has_network: False if the graph contains only a front-end.

    Raises:
        RawError: if `tolerance` is exceeded, or there are fewer than `MIN_DETECTIONS` detections.
    """
    detection_names = DETECTION_OUTPUT_NAMES if has_network else ()
    matched_count = 0
    total_count = 0
    for index, sample in enumerate([*samples, *extra_samples]):
        is_extra = index >= len(samples)
        if is_extra and (total_count >= _TARGET_DETECTIONS or not has_network):
            break
        probes = {} if is_extra else sample.reference_probes
        outputs = session.run([*probes, *detection_names], sample.inputs)
        for (name, expected), actual, max_error in zip(
            probes.items(), outputs, tolerance.max_probe_errors, strict=False
        ):
            error = np.inf
            if actual.shape == expected.shape:
                error = np.sqrt(np.mean((actual - expected) ** 2)) / (expected.std() + 1)
            if not error <= max_error:  # also true for NaN
                height, width = sample.frame.resample_plan.shape
                raise RawError(
                    f"the {name} differs from PyTorch's by {error:.2%} at {width}×{height}, "
                    f"expected at most {max_error:.2%}"
                )
        if has_network and not sample.is_blank:
            reference = sample.reference_detections
            detections = sample.map_to_reference_coordinates(outputs[len(probes) :])
            frame_counts = count_matches(reference, detections, tolerance)
            matched_count += frame_counts[0]
            total_count += frame_counts[1]
    parity = ParityResult(matched_count, total_count)
    if has_network:
        validate_match_counts(parity, tolerance, "PyTorch")
    return parity


def count_matches(
    reference: Sequence[np.ndarray], detections: Sequence[np.ndarray], tolerance: ParityTolerance
) -> tuple[int, int]:
    """Return one frame's contribution to the two counts of a `ParityResult`.

    Args:
        reference: the expected boxes, scores and classes.
        detections: the graph's boxes, scores and classes.
        tolerance: the largest differences of a match.
    """
    is_matched = _match_detections(reference, detections, tolerance)
    is_spurious = ~_match_detections(detections, reference, tolerance)
    matched_count = int(is_matched.sum())
    return matched_count, matched_count + max(int((~is_matched).sum()), int(is_spurious.sum()))


def validate_match_counts(
    parity: ParityResult, tolerance: ParityTolerance, reference_name: str
) -> None:
    """Raise a `RawError` if `parity` has too few detections, or too few matches for `tolerance`.

    Args:
        parity: the counts over all frames.
        tolerance: gives the fraction that must match.
        reference_name: what the graph was compared with, for the message.
    """
    if parity.total_count < MIN_DETECTIONS:
        raise RawError(
            f"the model finds only {parity.total_count} objects, and validation needs at least "
            f"{MIN_DETECTIONS}; pass --frames that contain objects"
        )
    if parity.matched_count < tolerance.min_match_fraction * parity.total_count:
        raise RawError(
            f"the graph agrees with {reference_name} on only {parity.matched_count} of "
            f"{parity.total_count} detections, expected at least {tolerance.min_match_fraction:.0%}"
        )


def _match_detections(
    detections: Sequence[np.ndarray], candidates: Sequence[np.ndarray], tolerance: ParityTolerance
) -> np.ndarray:
    """Return whether each detection that reaches `tolerance.min_score` matches a candidate."""
    boxes, scores, classes = detections
    candidate_boxes, candidate_scores, candidate_classes = candidates
    matches = classes[:, None] == candidate_classes
    matches &= np.abs(scores[:, None] - candidate_scores) <= tolerance.max_score_error
    matches &= np.abs(boxes[:, None] - candidate_boxes).max(2, initial=0) <= tolerance.max_box_error
    matches &= compute_pairwise_iou(boxes, candidate_boxes) >= tolerance.min_iou
    return matches.any(1)[scores >= tolerance.min_score]
