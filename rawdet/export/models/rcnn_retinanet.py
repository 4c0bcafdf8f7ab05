"""Detectron2's R-CNN and RetinaNet as `ExportNetwork`s.

Detectron2's decoding filters by value, so its shapes depend on the frame, and a trace of RetinaNet
would record one frame's detection counts as constants. Faster R-CNN and RetinaNet are therefore
decoded here, from the outputs of their submodules.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rawdet.detectors.torch_detector import Architecture, TorchDetector
from rawdet.export.models.base import ExportNetwork, NetworkOutput
from rawdet.export.models.nms import apply_padded_nms
from rawdet.utils.errors import RawError

_MIN_OBJECTNESS_LOGIT = -1e9  # the proposals' NMS threshold, below every real logit


def build_detectron2_network(detector: TorchDetector, has_fixed_shape: bool) -> ExportNetwork:
    """Return the traceable form of a Detectron2 detector.

    Args:
        detector: an R-CNN or RetinaNet detector.
        has_fixed_shape: whether every tensor in the graph must have a fixed shape.

    Raises:
        RawError: if the architecture cannot be exported, or not with fixed shapes.
    """
    model = detector.model
    if detector.architecture is Architecture.UNKNOWN:
        raise RawError(
            f"export supports R-CNN, RetinaNet and hub models, got {type(model).__name__}"
        )
    is_bgr = detector.cfg.INPUT.FORMAT == "BGR"
    if detector.architecture is Architecture.RETINANET:
        return RetinaNetExportNetwork(model, is_bgr)
    if detector.architecture is Architecture.FASTER_RCNN:
        return FasterRCNNExportNetwork(model, is_bgr, has_fixed_shape)
    if has_fixed_shape:
        heads_name = type(model.roi_heads).__name__
        raise RawError(f"its {heads_name} has dynamic shapes; export without --shape")
    return TracedRCNNExportNetwork(model, is_bgr)


def _flatten_by_anchor(predictions: Tensor, value_count: int) -> Tensor:
    """Reshape (1, A·value_count, H, W) to (H·W·A, value_count), which is the anchors' order."""
    return predictions.permute(0, 2, 3, 1).reshape(-1, value_count)


def _select_top_scores(scores: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the values and indices of at most `max_count` of the highest `scores`."""
    count: Any = scores.shape[0]  # during tracing, a dimension is a tensor
    return scores.topk(
        count.clamp(max=max_count) if torch.jit.is_tracing() else min(count, max_count)
    )


def _clip_boxes(boxes: Tensor, image: Tensor) -> Tensor:
    height, width = (torch.zeros(1) + length for length in image.shape[2:])
    return torch.minimum(boxes.clamp(min=0), torch.cat([width, height] * 2))


def _flatten_and_concatenate(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


class _Detectron2Network(ExportNetwork):
    """Wraps a Detectron2 `model`, whose input channel order is BGR if `is_bgr`."""

    def __init__(self, model: Any, is_bgr: bool) -> None:
        super().__init__()
        self.model = model
        self._is_bgr = is_bgr

    def _build_batched_inputs(self, image: Tensor) -> list[dict[str, Tensor]]:
        return [{"image": (image.flip(1) if self._is_bgr else image)[0]}]

    def _run_backbone(self, image: Tensor) -> dict[str, Tensor]:
        images = self.model.preprocess_image(self._build_batched_inputs(image))
        return self.model.backbone(images.tensor)


class RetinaNetExportNetwork(_Detectron2Network):
    """RetinaNet, decoded to a fixed number of detections."""

    def forward(self, image: Tensor) -> NetworkOutput:
        """Return the padded detections for a (1, 3, H, W) RGB `image`."""
        model = self.model
        features = self._run_backbone(image)
        feature_maps = [features[name] for name in model.head_in_features]
        logits, deltas = model.head(feature_maps)
        candidates = []
        for anchors, level_logits, level_deltas in zip(
            model.anchor_generator(feature_maps), logits, deltas, strict=True
        ):
            top_logits, top_indices = _select_top_scores(
                _flatten_by_anchor(level_logits, 1)[:, 0], model.test_topk_candidates
            )
            anchor_indices = top_indices // model.num_classes
            boxes = model.box2box_transform.apply_deltas(
                _flatten_by_anchor(level_deltas, 4)[anchor_indices], anchors.tensor[anchor_indices]
            )
            scores = top_logits.sigmoid()
            classes = top_indices - anchor_indices * model.num_classes
            candidates.append((boxes, scores, classes))
        boxes, scores, classes = map(torch.cat, zip(*candidates, strict=True))
        keep_indices, is_valid = apply_padded_nms(
            boxes,
            scores,
            classes,
            max_count=model.max_detections_per_image,
            iou_threshold=model.test_nms_thresh,
            score_threshold=model.test_score_thresh,
        )
        raw_predictions = _flatten_and_concatenate(*logits, *deltas)
        return NetworkOutput(
            _clip_boxes(boxes[keep_indices], image),
            scores[keep_indices] * is_valid,
            classes[keep_indices],
            raw_predictions,
        )


class FasterRCNNExportNetwork(_Detectron2Network):
    """Faster R-CNN, decoded to a fixed number of proposals and detections.

    Args:
        model: an R-CNN with Detectron2's standard proposal and box inference.
        is_bgr: whether the model's input channel order is BGR.
        has_fixed_shape: whether every intermediate tensor must also have a fixed shape.
    """

    def __init__(self, model: Any, is_bgr: bool, has_fixed_shape: bool) -> None:
        super().__init__(model, is_bgr)
        self._has_fixed_shape = has_fixed_shape

    def forward(self, image: Tensor) -> NetworkOutput:
        """Return the padded detections for a (1, 3, H, W) RGB `image`."""
        heads = self.model.roi_heads
        features = self._run_backbone(image)
        proposals, is_valid, raw_predictions = self._generate_proposals(features, image)
        feature_maps = [features[name] for name in heads.box_in_features]
        pooled, order = self._pool_rois(feature_maps, proposals)
        proposal_indices = order.clamp(max=len(proposals) - 1)
        proposals = proposals[proposal_indices]
        is_valid = is_valid[proposal_indices] & (order == proposal_indices)  # excludes dummy ROIs
        predictor = heads.box_predictor
        class_count = heads.num_classes
        logits, deltas = predictor(heads.box_head(pooled))
        scores = (logits.softmax(1)[:, :-1] * is_valid[:, None]).flatten()
        boxes = predictor.box2box_transform.apply_deltas(deltas, proposals)
        boxes = _clip_boxes(boxes.view(boxes.shape[0], -1, 4), image).expand(-1, class_count, 4)
        classes = torch.arange(class_count).repeat(boxes.shape[0])
        boxes = boxes.reshape(-1, 4)
        max_count = predictor.test_topk_per_image
        keep_indices, is_valid = apply_padded_nms(
            boxes,
            scores,
            classes,
            max_count=max_count if max_count >= 0 else int(len(boxes)),
            iou_threshold=predictor.test_nms_thresh,
            score_threshold=max(0, predictor.test_score_thresh),
        )
        return NetworkOutput(
            boxes[keep_indices],
            scores[keep_indices] * is_valid,
            classes[keep_indices],
            raw_predictions,
        )

    def _generate_proposals(
        self, features: dict[str, Tensor], image: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the padded proposal boxes, their validity mask and the RPN's raw predictions."""
        rpn = self.model.proposal_generator
        feature_maps = [features[name] for name in rpn.in_features]
        logits, deltas = rpn.rpn_head(feature_maps)
        candidates = []
        for level, anchors in enumerate(rpn.anchor_generator(feature_maps)):
            # The RPN's top-k limits are keyed by `training`.
            scores, top_indices = _select_top_scores(
                _flatten_by_anchor(logits[level], 1)[:, 0], rpn.pre_nms_topk[False]
            )
            top_deltas = _flatten_by_anchor(deltas[level], 4)[top_indices]
            top_anchors = anchors.tensor[top_indices]
            candidates.append((top_deltas, top_anchors, scores, torch.full_like(scores, level)))
        top_deltas, top_anchors, scores, levels = map(torch.cat, zip(*candidates, strict=True))
        boxes = _clip_boxes(rpn.box2box_transform.apply_deltas(top_deltas, top_anchors), image)
        is_large_enough = (boxes[:, 2:] - boxes[:, :2]).amin(1) > rpn.min_box_size
        scores = torch.where(is_large_enough, scores, 2 * _MIN_OBJECTNESS_LOGIT)
        keep_indices, is_valid = apply_padded_nms(
            boxes,
            scores,
            levels,
            max_count=rpn.post_nms_topk[False],
            iou_threshold=rpn.nms_thresh,
            score_threshold=_MIN_OBJECTNESS_LOGIT,
        )
        boxes = torch.where(is_valid[:, None], boxes[keep_indices], torch.tensor([0.0, 0, 1, 1]))
        return boxes, is_valid, _flatten_and_concatenate(*logits, *deltas)

    def _pool_rois(self, feature_maps: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Pool each box from the FPN level for its size, as Detectron2's `ROIPooler` does.

        Returns:
            The pooled features, and each row's index into `boxes`. An index of `len(boxes)` or
            more marks a dummy ROI.
        """
        pooler = self.model.roi_heads.box_pooler
        box_count = int(len(boxes))
        level_count = len(feature_maps)
        box_sizes = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
        box_levels = pooler.canonical_level + (box_sizes / pooler.canonical_box_size + 1e-8).log2()
        box_levels = box_levels.floor().clamp(pooler.min_level, pooler.max_level) - pooler.min_level
        rois = torch.nn.functional.pad(boxes, (1, 0))  # prepends the batch index
        dummy_roi = torch.tensor([[0.0, 0, 0, 1, 1]])
        level_inputs = list(zip(pooler.level_poolers, feature_maps, strict=True))
        if self._has_fixed_shape:
            # Every level pools every row, with a dummy 1x1 ROI for the boxes of other levels.
            pooled = None
            for level, (roi_align, feature_map) in enumerate(level_inputs):
                is_on_level = (box_levels == level)[:, None]
                level_pooled = roi_align(feature_map, torch.where(is_on_level, rois, dummy_roi))
                if pooled is None:
                    pooled = level_pooled
                else:
                    pooled = torch.where(is_on_level[..., None, None], level_pooled, pooled)
            assert pooled is not None
            return pooled, torch.arange(box_count)
        # Append one dummy 1x1 ROI per FPN level, so that ROIAlign never receives an empty input.
        box_levels = torch.cat([box_levels, torch.arange(level_count).float()])
        order = box_levels.topk(box_count + level_count, largest=False).indices
        rois = torch.cat([rois, dummy_roi.expand(level_count, 5)])[order]
        pooled_by_level = []
        for level, (roi_align, feature_map) in enumerate(level_inputs):
            level_rois = rois[(box_levels < level).sum() : (box_levels <= level).sum()]
            pooled_by_level.append(roi_align(feature_map, level_rois))
        pooled = torch.cat(pooled_by_level)
        return pooled.view(len(order), int(pooled.shape[1]), *pooler.output_size), order


class TracedRCNNExportNetwork(_Detectron2Network):
    """Any other R-CNN, traced through its `inference` method."""

    has_padded_output = False

    def forward(self, image: Tensor) -> NetworkOutput:
        """Return a variable number of detections for a (1, 3, H, W) RGB `image`."""
        rpn_outputs: list[Tensor] = []
        rpn_head = self.model.proposal_generator.rpn_head
        with rpn_head.register_forward_hook(
            lambda _, __, output: rpn_outputs.extend([*output[0], *output[1]])
        ):
            batched_inputs = self._build_batched_inputs(image)
            (instances,) = self.model.inference(batched_inputs, do_postprocess=False)
        return NetworkOutput(
            instances.pred_boxes.tensor,
            instances.scores,
            instances.pred_classes,
            _flatten_and_concatenate(*rpn_outputs),
        )
