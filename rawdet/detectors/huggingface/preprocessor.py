"""Preprocessing and decoding for a transformers detector, in inference, training and export."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.detectors.detections import MIN_SCORE
from rawdet.detectors.resize_rule import ResizeMode, ResizeRule
from rawdet.detectors.torch_detector import DetectionTensors
from rawdet.raw.resampling import InputSize

HEAD_NAME_PATTERN = "bbox|class_|score_head|reference_point|ref_point|integral|lqe"
"""Matches the names of the modules that predict boxes and scores, which need full precision.

`integral` and `lqe` (location quality estimator) are modules of D-FINE.
"""

# Frame shapes of several aspect ratios. The last is smaller than a typical network input.
_SAMPLE_FRAME_SHAPES = (
    (3000, 4000),
    (4000, 3000),
    (1080, 1920),
    (1920, 1080),
    (700, 2100),
    (46, 62),
)
_BACKBONE_ATTRIBUTE_NAMES = ("backbone", "conv_encoder")  # DEIMv2 uses the second
_YOLOS_MULTIPLE = 16
_UNLIMITED_LENGTH = 2**30


def get_model_class_names(model: Any) -> list[str]:
    """Return the class names of a transformers model. An unnamed class is named by its index."""
    labels = model.config.id2label
    return [labels.get(index, str(index)) for index in range(max(labels) + 1)]


def is_layout_model(model: Any) -> bool:
    """Return whether `model` is a PP-DocLayout, which has no loss and no traceable decoding."""
    return model.config.model_type.startswith("pp_doclayout")


def get_processor_input_size(processor: Any) -> InputSize:
    """Return the smallest input size at which the image processor does not upsample."""
    return _parse_processor_size(processor)[1]


def get_frontend_input_size(size: InputSize) -> InputSize:
    """Return the front-end's input size for a network input of `size`. It never upsamples.

    With a fixed `size.downsample`, the front-end receives the downsampled mosaic unresized, and
    only its output is resized.
    """
    if size.downsample:
        return InputSize(downsample=size.downsample)
    return replace(size, enlarge=False)


@dataclass(frozen=True, eq=False, repr=False)
class HubPreprocessor:
    """The preprocessing and decoding of a transformers detector, as tensor operations.

    Images are (N, 3, H, W) RGB in 0–255, and shapes are (height, width) in pixels.

    Attributes:
        model: the transformers detector.
        processor: its image processor.
        size: overrides the input size of `processor`, and disables its padding.
    """

    model: Any
    processor: Any
    size: InputSize | None = None

    @property
    def feature_stages(self) -> list[nn.Module]:
        """The backbone and the encoder, or the base model if it has no separate backbone."""
        base_model = self.model.base_model
        children = dict(base_model.named_children())
        if children.keys().isdisjoint(_BACKBONE_ATTRIBUTE_NAMES):
            return [base_model]
        names = (*_BACKBONE_ATTRIBUTE_NAMES, "encoder")
        return [children[name] for name in names if name in children]

    @property
    def backbone(self) -> nn.Module:
        """The backbone, or the base model if it has no separate one."""
        return self.feature_stages[0]

    @property
    def heads(self) -> list[nn.Module]:
        """The modules that compute boxes and scores, including their submodules."""
        return [
            module
            for name, module in self.model.named_modules()
            if re.search(HEAD_NAME_PATTERN, name)
            and not isinstance(module, nn.ModuleList | nn.Embedding)
        ]

    @property
    def size_multiple(self) -> int:
        """The length that must divide the input's height and width, in pixels.

        It is the patch size times the attention windows per side, or the largest feature stride.
        """
        config = self.model.config
        backbone_config: Any = getattr(config, "backbone_config", None)
        # LW-DETR has both keys, and its `num_windows` is the square of the first.
        for key in ("num_windows_side", "num_windows"):
            if window_count := getattr(backbone_config, key, None):
                return backbone_config.patch_size * window_count
        return getattr(config, "patch_size", None) or max(getattr(config, "feat_strides", [1]))

    @property
    def requires_size_rounding(self) -> bool:
        """Whether `processor` resizes some frames to a shape that the model cannot run at."""
        if self.size_multiple == 1 or self.padded_shape or "height" in self._processor_size:
            return False
        if self.backbone is self.model.base_model:  # a plain ViT ignores the remainder
            return False
        return any(
            length % self.size_multiple
            for shape in self.probe_shapes
            for length in self.get_resized_shape(*shape)
        )

    @cached_property
    def is_antialiased(self) -> bool:
        """Whether `processor` antialiases when it downsamples. That of RF-DETR does not."""
        images = torch.zeros(2, 3, 64, 64, dtype=torch.uint8)
        images[1, :, :4] = 255  # outside the interpolation taps of the first row
        size = {"height": 4, "width": 4}  # at 1×1, the uint8 kernel of older torch fails
        outputs = self._run_processor(list(images), do_resize=True, do_pad=False, size=size)
        return not torch.equal(*outputs["pixel_values"])

    @property
    def frontend_size(self) -> InputSize:
        """The size of the front-end's input: the smallest that needs no upsampling afterward."""
        return get_frontend_input_size(self.size or get_processor_input_size(self.processor))

    @property
    def padded_shape(self) -> tuple[int, int] | None:
        """The fixed shape to which resized images are padded, if there is one."""
        if self.size or not (self.processor.do_pad and self.processor.pad_size):
            return None
        return self.processor.pad_size.height, self.processor.pad_size.width

    @property
    def probe_shapes(self) -> list[tuple[int, int]]:
        """The front-end's output shapes for a range of sensor sizes and aspect ratios."""
        return [self.frontend_size.get_output_shape(*shape) for shape in _SAMPLE_FRAME_SHAPES]

    @cached_property
    def resize_rule(self) -> ResizeRule | None:
        """The rule for the resized shape, or None if no `ResizeRule` reproduces `processor`."""
        if self.size:
            is_square = "height" in self._processor_size  # it stretches every image to one shape
            mode = ResizeMode.SQUARE if is_square else ResizeMode.INPUT_SIZE
            return ResizeRule(mode, astuple(self.size), step=self.size_multiple)
        rule = replace(_parse_processor_size(self.processor)[0], step=self.size_multiple)
        if not self.processor.do_resize:
            return rule
        # A processor's code can round its declared size further, as YOLOS's does.
        expected_shapes = {
            shape: self._measure_resized_shape(*shape) for shape in self.probe_shapes
        }
        for candidate in (rule, replace(rule, multiple=_YOLOS_MULTIPLE)):
            if all(
                candidate.get_output_shape(*shape) == resized
                for shape, resized in expected_shapes.items()
            ):
                return candidate
        return None

    def get_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the shape to which an image of `height` by `width` is resized, before padding."""
        if self.resize_rule is None:
            return self._measure_resized_shape(height, width)
        return self.resize_rule.get_output_shape(height, width)

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert `images` to the model's input scale. Differentiable and traceable."""
        if self.processor.do_rescale:
            images = images * self.processor.rescale_factor
        if not self.processor.do_normalize:
            return images
        mean = images.new_tensor(self.processor.image_mean).view(-1, 1, 1)
        std = images.new_tensor(self.processor.image_std).view(-1, 1, 1)
        return (images - mean) / std

    def preprocess_float(self, batches: Sequence[Tensor]) -> Tensor:
        """Resize and normalize without rounding, as fine-tuning does. Differentiable.

        Args:
            batches: (N, 3, H, W) tensors. All are resized to `get_resized_shape` of their median
                height and width.

        Returns:
            The model's `pixel_values` for the concatenated batches.
        """
        height, width = np.median([images.shape[-2:] for images in batches], axis=0).tolist()
        shape = self.get_resized_shape(round(height), round(width))
        resized = torch.cat([_resize_images(images, shape) for images in batches])
        return self.normalize_images(resized).to(self.model.dtype)

    def preprocess_uint8(self, images: Tensor) -> Any:
        """Round `images` to uint8 and run `processor`, as transformers' pipeline does.

        Returns:
            The model's keyword arguments, on the device of `images`.
        """
        options = {}
        if self.size:
            height, width = self.get_resized_shape(*images.shape[-2:])
            size = {"height": height, "width": width}
            options = {"do_resize": True, "do_pad": False, "size": size}
        rounded = images.round().clamp_(0, 255).to(torch.uint8)
        return self._run_processor(list(rounded), **options).to(images.device)

    def get_box_scale(self, shape: Sequence[Any], resized_shape: Sequence[Any]) -> list[Any]:
        """Return the (height, width) in image pixels by which to multiply the normalized boxes.

        A model with a `padded_shape` normalizes its boxes by the size of the padded input.

        Args:
            shape: the image's shape, as numbers or traced tensors.
            resized_shape: its shape after resizing. Unused without a `padded_shape`.
        """
        if self.padded_shape is None:
            return list(shape)
        return [shape[axis] * self.padded_shape[axis] / resized_shape[axis] for axis in (0, 1)]

    def decode_detections(self, outputs: Any, shape: tuple[int, int]) -> list[DetectionTensors]:
        """Return the detections above `MIN_SCORE` for each image, in that image's pixels.

        Args:
            outputs: the model's outputs for a batch.
            shape: the shape of every image in the batch, before preprocessing.
        """
        resized_shape = self.get_resized_shape(*shape) if self.padded_shape else shape
        scales = [self.get_box_scale(shape, resized_shape)] * len(outputs.logits)
        results = self.processor.post_process_object_detection(outputs, MIN_SCORE, scales)
        return [(result["boxes"], result["scores"], result["labels"]) for result in results]

    def keep_heads_in_float32(self) -> None:
        """Disable autocast in `heads`: bfloat16's 8-bit significand is too coarse for boxes."""
        for module in self.heads:
            module.forward = partial(_run_in_float32, module.forward)  # type: ignore[method-assign]

    @property
    def _processor_size(self) -> dict[str, int]:
        return _get_declared_size(self.processor)

    def _measure_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        zero_image = torch.zeros(3, height, width, dtype=torch.uint8)
        return tuple(self._run_processor([zero_image], do_pad=False)["pixel_values"].shape[2:])

    def _run_processor(self, images: list[Tensor], **options: Any) -> Any:
        return self.processor(
            images, return_tensors="pt", input_data_format="channels_first", **options
        )


def _get_declared_size(processor: Any) -> dict[str, int]:
    return {key: length for key, length in dict(processor.size or {}).items() if length}


def _parse_processor_size(processor: Any) -> tuple[ResizeRule, InputSize]:
    """Return the processor's rule, and the smallest front-end size that needs no upsampling."""
    size = _get_declared_size(processor)
    if not processor.do_resize:
        return ResizeRule(ResizeMode.NO_RESIZE, ()), InputSize()
    if "height" in size:
        shape = (size["height"], size["width"])
        return ResizeRule(ResizeMode.FIXED_SHAPE, shape), InputSize.from_short_edge(max(shape))
    if "max_height" in size:
        shape = (size["max_height"], size["max_width"])
        input_size = InputSize(min_size=max(shape), max_size=max(shape))
        return ResizeRule(ResizeMode.MAX_SHAPE, shape), input_size
    short_edge = size.get("shortest_edge", 0)
    max_long_edge = size.get("longest_edge", _UNLIMITED_LENGTH)
    rule = ResizeRule(ResizeMode.SHORT_EDGE, (short_edge, max_long_edge))
    if max_long_edge == _UNLIMITED_LENGTH:
        return rule, InputSize.from_short_edge(short_edge)
    return rule, InputSize(min_size=short_edge or max_long_edge, max_size=max_long_edge)


def _resize_images(images: Tensor, shape: tuple[int, int]) -> Tensor:
    if images.shape[-2:] == shape:
        return images
    is_shrinking = images.shape[-2] > shape[0] or images.shape[-1] > shape[1]
    return F.interpolate(images, shape, mode="bilinear", antialias=is_shrinking)


def _run_in_float32(forward: Callable[..., Any], *inputs: Any) -> Any:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return forward(*(value.float() if isinstance(value, Tensor) else value for value in inputs))
