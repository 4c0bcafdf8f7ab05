"""A hub model as an `ExportNetwork`, including its preprocessing and decoding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rawdet.detectors.huggingface.detector import HubDetector
from rawdet.detectors.huggingface.preprocessor import MIN_SCORE, is_layout_model
from rawdet.detectors.resize_rule import ResizeMode
from rawdet.export.models.base import ExportNetwork, NetworkOutput
from rawdet.export.models.resize import BICUBIC, BILINEAR, resize_antialiased, upsample_bilinear
from rawdet.frontends.conditional import ConditionalBranch
from rawdet.utils.errors import RawError


class _KeepAllThreshold:
    """A score threshold that keeps shapes static: `scores[scores > threshold]` is `scores[:]`."""

    def __lt__(self, scores: Tensor) -> slice:
        return slice(None)


class _TraceableFunctionMode(TorchFunctionMode):
    """Replaces the calls in transformers' models that a trace records wrongly or cannot export."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.interpolate and kwargs.get("antialias"):
            # RF-DETR resizes its position embeddings, and the ONNX opset has no antialiasing.
            method = BICUBIC if kwargs["mode"] == "bicubic" else BILINEAR
            height, width = kwargs["size"]
            return resize_antialiased(args[0], height, width, method, round_to_uint8=False)
        if function is torch.as_tensor and _is_traced_shape_list(args[0]):
            # The feature map shapes of deformable attention, which would become constants.
            return torch.stack([torch.stack(list(shape)) for shape in args[0]])
        return function(*args, **kwargs)


def _is_traced_shape_list(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(shape, tuple) and all(isinstance(length, Tensor) for length in shape)
        for shape in value or [None]
    )


class HubExportNetwork(ExportNetwork):
    """The traceable form of a hub model.

    Args:
        detector: the detector to export.
        shape: the fixed (height, width) of the input image, or None to accept any shape.

    Raises:
        RawError: if the image processor's resizing or decoding cannot be expressed in the graph.
    """

    def __init__(self, detector: HubDetector, shape: tuple[int, int] | None) -> None:
        super().__init__()
        if is_layout_model(detector.model):
            raise RawError(
                f"the decoding of {detector.model.config.model_type!r} models cannot be traced"
            )
        self.model = detector.model
        preprocessor = detector.preprocessor
        self._preprocessor = preprocessor
        input_shapes = [shape] if shape else preprocessor.probe_shapes
        target_shapes = {
            input_shape: detector.compute_network_shape(*input_shape)
            for input_shape in input_shapes
        }
        self._target_shape: tuple[int, int] | None = None
        if shape:
            self._target_shape = target_shapes[shape]
        elif preprocessor.resize_rule is None:
            raise RawError("its image processor has an unsupported resize rule; pass --shape")
        elif preprocessor.resize_rule.rule not in (ResizeMode.FIXED_SHAPE, ResizeMode.SQUARE):
            self.resize_rule = preprocessor.resize_rule
        elif len(set(target_shapes.values())) == 1:
            self._target_shape = target_shapes[input_shapes[0]]
        else:
            raise RawError(
                "its square input's size depends on the frame; pass --shape or a nonzero --size"
            )
        self.is_resizable = self.resize_rule is not None and preprocessor.padded_shape is None
        self.shortcut = ConditionalBranch()  # `graph_transforms` matches this name in node names
        self._round_to_uint8 = not detector.preprocessing_config.trained_size
        self._method = int(preprocessor.processor.resample) if self._round_to_uint8 else BILINEAR
        if self._method not in (BILINEAR, BICUBIC):
            raise RawError(
                f"its image processor has resample={self._method}, expected {BILINEAR} (bilinear) "
                f"or {BICUBIC} (bicubic)"
            )
        # A processor without antialiasing also resizes in floating point.
        self._is_plain_bilinear = (
            self._round_to_uint8 and self._method == BILINEAR and not preprocessor.is_antialiased
        )
        is_downsampling = any(
            target_height < height or target_width < width
            for (height, width), (target_height, target_width) in target_shapes.items()
        )
        self._only_upsamples = (
            self._method == BILINEAR and not is_downsampling and preprocessor.size_multiple == 1
        )
        self._keeps_shape = shape is not None and target_shapes[shape] == shape

    def forward(self, image: Tensor, canvas: Tensor | None = None) -> NetworkOutput:
        """Resize and normalize `image`, run the model, and decode its outputs.

        Args:
            image: (1, 3, H, W) RGB in 0–255.
            canvas: a tensor whose shape is the (height, width) to resize to. None if that shape is
                constant.
        """
        height, width = self._target_shape or canvas.shape  # type: ignore[union-attr]
        unresized = image.round().clamp(0, 255) if self._round_to_uint8 else image

        def resize_image() -> Tensor:
            if self._is_plain_bilinear:
                return upsample_bilinear(unresized, height, width, round_to_uint8=False)
            if self._only_upsamples:
                return upsample_bilinear(unresized, height, width, self._round_to_uint8)
            return resize_antialiased(unresized, height, width, self._method, self._round_to_uint8)

        if self._target_shape:
            pixels = unresized if self._keeps_shape else resize_image()
        else:
            # Most frames already have the target shape, and skip resizing. The padding only gives
            # both branches the same output shape.
            extra_width = width - image.shape[3]
            extra_height = height - image.shape[2]
            shape_difference = torch.zeros(1) + abs(extra_width) + abs(extra_height)
            pixels = self.shortcut.run_if_nonzero(
                shape_difference,
                resize_image,
                lambda: F.pad(unresized, (0, extra_width, 0, extra_height)),
            )
        pixels = self._preprocessor.normalize_images(pixels)
        if padded_shape := self._preprocessor.padded_shape:
            padding = (0, padded_shape[1] - width, 0, padded_shape[0] - height)
            mask = F.pad(torch.ones_like(pixels[:, 0]), padding).long()
            outputs = self._run_model(pixel_values=F.pad(pixels, padding), pixel_mask=mask)
        else:
            with _drop_noop_attention_masks(self.model):
                outputs = self._run_model(pixel_values=pixels)
        image_shape = [torch.zeros(1) + length for length in image.shape[2:]]
        box_scale = self._preprocessor.get_box_scale(image_shape, (height, width))
        decode = self._preprocessor.processor.post_process_object_detection
        (detections,) = decode(outputs, _KeepAllThreshold(), torch.cat(box_scale)[None])
        scores = detections["scores"] * (detections["scores"] > MIN_SCORE)
        # Sorted, because queries with nearly equal scores can change order between runtimes.
        raw_predictions = outputs.logits.flatten().sort().values
        return NetworkOutput(detections["boxes"], scores, detections["labels"], raw_predictions)

    def _run_model(self, **inputs: Tensor) -> Any:
        with _TraceableFunctionMode() if torch.jit.is_tracing() else nullcontext():
            return self.model(**inputs)


@contextmanager
def _drop_noop_attention_masks(model: nn.Module) -> Iterator[None]:
    """Drop masks that mask nothing, which a trace would otherwise add to every attention matrix."""

    def drop_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        mask: Tensor | None = kwargs.get("attention_mask")
        if mask is not None and mask.ndim == 4:
            is_noop = mask.all() if mask.dtype == torch.bool else not mask.any()
            if is_noop:
                kwargs["attention_mask"] = None
        return args, kwargs

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Attention"):
                hooks.enter_context(module.register_forward_pre_hook(drop_mask, with_kwargs=True))
        yield
