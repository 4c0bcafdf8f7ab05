"""Tracing a detector, or only its front-end, as an ONNX graph."""

from __future__ import annotations

import io
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rawdet.detectors.onnx.metadata import (
    DETECTION_OUTPUT_NAMES,
    IMAGE_OUTPUT_NAME,
    RGB_OUTPUT_NAME,
)
from rawdet.detectors.onnx.runtimes import DYNAMIC_AXES
from rawdet.export.models.base import ExportNetwork
from rawdet.export.preprocessing import CountsPreprocessor
from rawdet.frontends import apply_frontend, convert_to_uint8

OPSET_VERSION = 17  # before opset 16, RoIAlign has a half-pixel offset
PROBE_OUTPUT_NAMES = ("front-end's output", "network's raw output")
"""Intermediate outputs for validation only, which can be compared even without detections."""

NETWORK_SCOPE = "/network/"
"""The prefix of the names of the network's nodes."""


class ExportModel(nn.Module):
    """The module that is traced: its inputs and outputs are all tensors.

    The attribute names `frontend` and `network` appear in ONNX node names, by which the graph
    transforms and quantization select nodes.

    Args:
        preprocessor: converts the counts of a fixed-shape graph. If None, the graph's input is the
            resized linear mosaic.
        frontend: None if the input is an RGB image from LibRaw.
        network: None to export only the front-end.
    """

    def __init__(
        self,
        preprocessor: CountsPreprocessor | None,
        frontend: nn.Module | None,
        network: ExportNetwork | None,
    ) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.frontend = frontend
        self.network = network

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the file's outputs and the probe outputs, by name.

        Args:
            inputs: the result of `OnnxMetadata.build_inputs`, as tensors.
        """
        if self.preprocessor:
            image = self.preprocessor(inputs["counts"], inputs["levels"])
        else:
            image = inputs["image"]
        if self.frontend is not None:
            image = apply_frontend(self.frontend, image, inputs["color"])
        if self.network is None:
            return {RGB_OUTPUT_NAME: image, PROBE_OUTPUT_NAMES[0]: image.flatten()}
        canvas_arguments = [inputs["canvas"]] if self.network.resize_rule else []
        boxes, scores, classes, raw_predictions = self.network(image, *canvas_arguments)
        has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        if not self.network.has_padded_output:
            scores = scores[has_area]
            selection = has_area
        else:
            # Sorting moves the padding and the empty boxes, whose scores are 0, to the end.
            scores, selection = (scores * has_area).topk(int(len(scores)))
        detections = [boxes[selection], scores, classes[selection]]
        if self.preprocessor:
            detections[0] = self.preprocessor.map_boxes_to_counts(detections[0])
        elif self.network.has_padded_output:
            detection_count = (scores > 0).sum()
            detections = [tensor[:detection_count] for tensor in detections]
        # The cast must be the last node, because TensorRT rejects intermediate uint8 tensors.
        rgb_image = convert_to_uint8(self.frontend, image[0].permute(1, 2, 0))
        output_names = (*DETECTION_OUTPUT_NAMES, IMAGE_OUTPUT_NAME, *PROBE_OUTPUT_NAMES)
        outputs = (*detections, rgb_image, image.flatten(), raw_predictions)
        return dict(zip(output_names, outputs, strict=True))


def trace_to_onnx(module: ExportModel, inputs: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Trace `module`, and return an ONNX model that includes the probe outputs.

    Args:
        module: the module to trace. Shapes are dynamic unless it has a `preprocessor`.
        inputs: example inputs, from `OnnxMetadata.build_inputs`.
    """
    buffer = io.BytesIO()
    output_names = [RGB_OUTPUT_NAME, PROBE_OUTPUT_NAMES[0]]
    dynamic_axes = {RGB_OUTPUT_NAME: DYNAMIC_AXES["image"]}
    if module.network is not None:
        output_names = [*DETECTION_OUTPUT_NAMES, IMAGE_OUTPUT_NAME, *PROBE_OUTPUT_NAMES]
        dynamic_axes = {name: {0: "detections"} for name in DETECTION_OUTPUT_NAMES}
        dynamic_axes[IMAGE_OUTPUT_NAME] = {0: "height", 1: "width"}
    dynamic_axes |= {name: {0: name} for name in PROBE_OUTPUT_NAMES} | DYNAMIC_AXES
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            ({name: torch.from_numpy(array) for name, array in inputs.items()}, {}),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=output_names,
            dynamic_axes=None if module.preprocessor else dynamic_axes,
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    # Detectron2 splits results by image, and the trace records the split size as a constant.
    for node in model.graph.node:
        if node.op_type == "Split" and len(node.output) == 1:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output, node.name))
    return model
