"""Non-maximum suppression with a fixed number of results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import nms


class _OnnxNms(torch.autograd.Function):
    """ONNX's NonMaxSuppression, which adds a score threshold and a limit to torchvision's `nms`."""

    @staticmethod
    def forward(
        _: Any,
        boxes: Tensor,
        scores: Tensor,
        max_count: int,
        iou_threshold: float,
        score_threshold: float,
    ) -> Tensor:
        (candidates,) = (scores[0, 0] > score_threshold).nonzero().unbind(1)
        keep_indices = candidates[
            nms(boxes[0, candidates], scores[0, 0, candidates], iou_threshold)[:max_count]
        ]
        # Each row of the operator's output is (batch index, class index, box index).
        return torch.nn.functional.pad(keep_indices[:, None], (2, 0))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, *parameters: float) -> Any:
        constants = (graph.op("Constant", value_t=torch.tensor([value])) for value in parameters)
        return graph.op("NonMaxSuppression", boxes, scores, *constants)


def apply_padded_nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor,
    max_count: int,
    iou_threshold: float,
    score_threshold: float,
) -> tuple[Tensor, Tensor]:
    """Run batched NMS, and pad the result to `max_count` rows.

    Args:
        boxes: (N, 4) x0, y0, x1, y1.
        scores: (N,) scores or logits.
        groups: (N,) class or level indices. A box suppresses only boxes of the same group.
        max_count: the number of rows to return.
        iou_threshold: a box is suppressed by a higher-scoring one whose IoU exceeds this.
        score_threshold: boxes must score above this.

    Returns:
        (max_count,) indices into `boxes` in descending order of score, and a (max_count,) mask
        that is False for the padding rows, whose index is 0.
    """
    group_offsets = groups.float() * (boxes.max() - boxes.min().clamp(max=0) + 1)
    shifted_boxes = boxes + group_offsets[:, None]
    # Prepend a distant dummy box that is always kept, because OpenVINO mishandles an empty result.
    shifted_boxes = torch.cat([torch.tensor([[-2e6, -2e6, -1e6, -1e6]]), shifted_boxes])
    scores = torch.cat([torch.tensor([1e9]), scores])
    selected = _OnnxNms.apply(
        shifted_boxes[None],
        scores[None, None],
        max_count + 1,
        float(iou_threshold),
        float(score_threshold),
    )
    padded = torch.cat([selected[:, 2], torch.zeros(max_count, dtype=torch.int64)])
    indices = padded.index_select(0, torch.arange(1, max_count + 1))
    # `clamp` would export as Clip, which TensorRT supports only for floating-point types.
    return torch.maximum(indices - 1, torch.tensor(0)), indices > 0
