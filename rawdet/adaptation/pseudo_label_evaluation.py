"""Label-free evaluation, with the original detector's daylight detections as pseudo-labels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from rawdet.adaptation.dataset import AdaptationDataset, simulate_test_exposure
from rawdet.detectors.torch_detector import TorchDetector
from rawdet.evaluation.average_precision import BootstrapAP, Estimate
from rawdet.evaluation.matching import GroundTruth, MatchResult, match_detections
from rawdet.utils.concurrency import make_progress_bar

MIN_PSEUDO_LABEL_SCORE = 0.5
"""The minimum score of a detection that is used as a pseudo-label."""

MIN_PSEUDO_LABEL_COUNT = 20
"""The minimum number of pseudo-labels that can show an improvement."""

MIN_DAYLIGHT_AP = 95.0
"""The daylight AP below which a checkpoint is worse. It is about 0.5 AP lost on true labels."""

_MIN_DARK_AP_GAIN = 1.0
_SINGLE_LABEL_GAIN_STD = 20.0  # over the square root of the label count, a gain's standard error

type _FrameDetections = list[np.ndarray]  # (N, 4) boxes, (N,) scores and (N,) classes


@dataclass(frozen=True)
class PseudoLabelMetrics:
    """AP against the pseudo-labels of the validation frames, in percent.

    Attributes:
        pseudo_label_count: the number of pseudo-labels in all validation frames.
        dark_ap_before: the AP of the original detector on simulated low-light frames.
        dark_ap_after: the AP of the adapted detector on the same frames.
        dark_ap_gain: the paired difference `dark_ap_after - dark_ap_before`.
        daylight_ap_after: the AP of the adapted detector on the daylight frames.
    """

    pseudo_label_count: int
    dark_ap_before: Estimate
    dark_ap_after: Estimate
    dark_ap_gain: Estimate
    daylight_ap_after: Estimate

    @property
    def has_enough_labels(self) -> bool:
        """Whether there are enough pseudo-labels to detect a loss in daylight."""
        return self.pseudo_label_count >= MIN_PSEUDO_LABEL_COUNT

    @property
    def gains_in_low_light(self) -> bool:
        """Whether the adapted detector is measurably better in low light."""
        if not self.has_enough_labels:
            return False
        standard_error = _SINGLE_LABEL_GAIN_STD / self.pseudo_label_count**0.5
        return self.dark_ap_gain.value >= max(_MIN_DARK_AP_GAIN, standard_error)

    @property
    def is_improvement(self) -> bool:
        """Whether the adapted detector is better in low light, and no worse in daylight."""
        return self.gains_in_low_light and self.daylight_ap_after.value >= MIN_DAYLIGHT_AP


class PseudoLabelEvaluator:
    """Scores detectors on `dataset.validation_files`, in daylight and in simulated low light.

    The AP is micro-averaged: the detections of all classes share one precision-recall curve. On a
    few dozen frames, classes with one or two objects would dominate the variance of a class mean.

    Args:
        original: the detector before adaptation, which provides the pseudo-labels.
        dataset: the daylight frames.
        ev: the simulated exposure, in stops relative to the daylight frames.

    Attributes:
        pseudo_label_count: the number of pseudo-labels in all validation frames.
        original_dark_ap: the AP of `original` in low light.
    """

    def __init__(self, original: TorchDetector, dataset: AdaptationDataset, ev: float) -> None:
        self._dataset = dataset
        self._ev = ev
        daylight_detections, dark_detections = self._detect_objects(original)
        self._pseudo_labels = []
        for boxes, scores, classes in daylight_detections:
            is_label = scores >= MIN_PSEUDO_LABEL_SCORE
            is_crowd = np.zeros(is_label.sum(), bool)
            self._pseudo_labels.append(GroundTruth(boxes[is_label], classes[is_label], is_crowd))
        self.pseudo_label_count = sum(len(labels.classes) for labels in self._pseudo_labels)
        self.original_dark_ap = self._compute_ap(dark_detections)

    def evaluate_detector(self, adapted: TorchDetector) -> PseudoLabelMetrics:
        """Return the scores of `adapted`, paired with those of the original detector."""
        daylight_ap, dark_ap = map(self._compute_ap, self._detect_objects(adapted))
        return PseudoLabelMetrics(
            pseudo_label_count=self.pseudo_label_count,
            dark_ap_before=self.original_dark_ap.compute_estimate("AP"),
            dark_ap_after=dark_ap.compute_estimate("AP"),
            dark_ap_gain=dark_ap.compute_paired_difference(self.original_dark_ap, "AP"),
            daylight_ap_after=daylight_ap.compute_estimate("AP"),
        )

    # Not `predict`: a model may cache tensors, which training cannot use after inference mode.
    @torch.no_grad()
    def _detect_objects(
        self, detector: TorchDetector
    ) -> tuple[list[_FrameDetections], list[_FrameDetections]]:
        """Return the detections in daylight and in low light, in pixels of the resized frames."""
        detections = []
        files = self._dataset.validation_files
        with make_progress_bar(len(files), "score", "frame") as progress_bar:
            for seed, file in enumerate(files):
                daylight_frame = self._dataset.read_frame(file)
                dark_frame = simulate_test_exposure(daylight_frame, self._ev, seed)
                for frame in (daylight_frame, dark_frame):
                    inputs = [detector.preprocess_downsampled(frame)]
                    (tensors,) = detector.network(detector.compute_network_inputs(inputs))
                    detections.append([tensor.numpy(force=True) for tensor in tensors])
                progress_bar.update()
        return detections[0::2], detections[1::2]

    def _compute_ap(self, detections: list[_FrameDetections]) -> BootstrapAP:
        matches = [
            _merge_classes(match_detections(labels, *frame_detections))
            for labels, frame_detections in zip(self._pseudo_labels, detections, strict=True)
        ]
        return BootstrapAP(matches, 1, block_indices=self._dataset.validation_blocks)


def _merge_classes(match: MatchResult) -> MatchResult:
    """Assign every label and detection to class 0, without changing the outcomes."""
    labels = replace(match.ground_truth, classes=np.zeros_like(match.ground_truth.classes))
    return replace(match, ground_truth=labels, classes=np.zeros_like(match.classes))
