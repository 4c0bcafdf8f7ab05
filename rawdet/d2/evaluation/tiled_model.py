"""Evaluation on tiles of a model that is being trained, as `rawdet detect` will run it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rawdet.d2.config.accessors import get_inference_size, is_hub_model
from rawdet.d2.data.dataset_mapper import FRAME_KEY
from rawdet.d2.modeling.frontend import BatchedInputs
from rawdet.d2.modeling.meta_arch import attach_frontend, detach_frontend
from rawdet.detectors.tiling.detector import TiledDetector
from rawdet.detectors.torch_detector import DetectionTensors, TorchDetector
from rawdet.frontends.spec import RGB_FRONTEND
from rawdet.labels.label_frame import resolve_label_window
from rawdet.raw.frame import map_points


class TiledModel(nn.Module):
    """A model for `inference_on_dataset`, which runs another on the tiles of each input's frame.

    Args:
        cfg: A config with an `INPUT.RAW.TILE_SIZE`.
        model: The model of `cfg`, with its front-end. It may be wrapped for distributed training.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        super().__init__()
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
        self.training = model.training  # the mode that `inference_on_dataset` restores
        self._detector = TiledDetector(_AttachedDetector(cfg, self.model), cfg.INPUT.RAW.TILE_SIZE)

    def forward(self, batched_inputs: BatchedInputs) -> list[dict[str, Instances]]:
        """Return the detections, in the label frame, for each output of `RawMapper`."""
        return [{"instances": self._predict_instances(sample)} for sample in batched_inputs]

    def _predict_instances(self, sample: dict[str, Any]) -> Instances:
        frame = sample[FRAME_KEY]
        detections = self._detector(frame)
        label_box = (0, 0, sample["width"], sample["height"])
        boxes = map_points(detections.boxes, resolve_label_window(sample, frame), label_box)
        instances = Instances(
            (sample["height"], sample["width"]),
            pred_boxes=Boxes(torch.from_numpy(boxes)),
            scores=torch.from_numpy(detections.scores),
            pred_classes=torch.from_numpy(detections.classes),
        )
        instances.pred_boxes.clip(instances.image_size)
        return instances[instances.pred_boxes.nonempty()]


class _AttachedDetector(TorchDetector):
    """A `Detector` that shares the weights of a training model."""

    def __init__(self, cfg: CfgNode, model: Any) -> None:
        self.model = model
        self.cfg = cfg
        super().__init__(
            list(cfg.MODEL.CLASS_NAMES),
            model.preprocessor.frontend_size if is_hub_model(cfg) else get_inference_size(cfg),
            cfg.MODEL.FRONTEND.NAME or RGB_FRONTEND,
            getattr(model, "frontend", None),
            model.device,
            cfg.INPUT.RAW.AS_SHOT_BALANCE,
        )

    def compute_network_shape(self, height: int, width: int) -> tuple[int, int]:
        if is_hub_model(self.cfg):
            return self.model.preprocessor.get_resized_shape(height, width)
        return height, width

    def network(self, images: Tensor) -> list[DetectionTensors]:
        # A tensor that the model caches in inference mode would break a later backward pass.
        with torch.inference_mode(False), torch.no_grad(), self._bypass_frontend():
            images = images.flip(1) if self.cfg.INPUT.FORMAT == "BGR" else images.clone()
            height, width = images.shape[-2:]
            outputs = self.model(
                [{"image": image, "height": height, "width": width} for image in images]
            )
        results = [output["instances"] for output in outputs]
        return [
            (instances.pred_boxes.tensor, instances.scores, instances.pred_classes)
            for instances in results
        ]

    @contextmanager
    def _bypass_frontend(self) -> Iterator[None]:
        frontend = detach_frontend(self.model)
        try:
            yield
        finally:
            if frontend is not None and is_hub_model(self.cfg):
                self.model.frontend = frontend
            elif frontend is not None:
                attach_frontend(self.model, frontend, self.model.frontend_format)
