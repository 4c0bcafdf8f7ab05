"""`HubDetector`: a front-end followed by any transformers object detector."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rawdet.detectors.conv_bn_fusion import (
    convert_to_channels_last,
    fuse_batch_norms,
    fuse_batch_norms_on_forward,
)
from rawdet.detectors.features import capture_features
from rawdet.detectors.huggingface.preprocessor import (
    HubPreprocessor,
    get_model_class_names,
    get_processor_input_size,
)
from rawdet.detectors.huggingface.serialization import (
    RUN_FILE_NAMES,
    PreprocessingConfig,
    load_preprocessing,
    load_pretrained_model,
    save_pretrained_model,
    serialize_nondefault_settings,
)
from rawdet.detectors.torch_detector import Architecture, DetectionTensors, TorchDetector
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.torch_utils import has_fast_bfloat16, resolve_device


class ModelComponents(NamedTuple):
    """The components from which a `HubDetector` is built.

    Attributes:
        load_model: returns a new copy of the transformers model, and its image processor.
        preprocessing_config: the front-end's name and the input size.
        frontend: the front-end, or None for LibRaw.
    """

    load_model: Callable[[], tuple[Any, Any]]
    preprocessing_config: PreprocessingConfig
    frontend: nn.Module | None


class HubDetector(TorchDetector):
    """A hub model, whose image processor defines the resizing, normalization and decoding.

    A mosaic is never upsampled, because that would blur the noise that the front-end measures. If
    the network needs a larger image, the front-end's output is upsampled instead.

    Args:
        name: "hf://OWNER/NAME" or a transformers directory. With `components`, it is used only in
            error messages.
        size: as in `load_detector`.
        device: as in `load_detector`.
        bfloat16: as in `load_detector`.
        components: the model and front-end to use. By default they are loaded from `name`.

    Attributes:
        preprocessing_config: the stored config, with `size` applied.
        preprocessor: the adapter for the model's image processor.
    """

    architecture = Architecture.HUB
    run_file_names = RUN_FILE_NAMES
    _load_model: Callable[[], tuple[Any, Any]]
    _settings_override: object = None

    def __init__(
        self,
        name: str,
        size: int | None = None,
        device: str | None = None,
        bfloat16: bool | None = None,
        components: ModelComponents | None = None,
    ) -> None:
        torch_device = resolve_device(device)
        self._load_model, config, frontend = components or (
            partial(load_pretrained_model, name),
            *load_preprocessing(name),
        )
        model, processor = self._load_model()
        self.model = convert_to_channels_last(fuse_batch_norms(model))
        self.model.eval().requires_grad_(False).to(torch_device)
        if bfloat16 is None:
            bfloat16 = torch_device.type == "cuda" and has_fast_bfloat16(torch_device)
        self._name = name
        self._use_bfloat16 = bfloat16
        if size is not None:
            config = replace(config, size=size)
        self.preprocessing_config = config
        self.preprocessor = HubPreprocessor(self.model, processor, config.input_size)
        if config.input_size is None and self.preprocessor.requires_size_rounding:
            self.preprocessor = replace(self.preprocessor, size=get_processor_input_size(processor))
        if bfloat16:
            self.preprocessor.keep_heads_in_float32()
        super().__init__(
            get_model_class_names(model),
            self.preprocessor.frontend_size,
            config.frontend,
            None if frontend is None else frontend.eval().requires_grad_(False).to(torch_device),
            torch_device,
            config.as_shot,
        )

    def network(self, images: Tensor) -> list[DetectionTensors]:
        """Resize and normalize `images`, run the model, and decode its outputs."""
        height, width = images.shape[-2:]
        if self.preprocessing_config.trained_size:
            inputs = {"pixel_values": self.preprocessor.preprocess_float([images])}
        else:
            with self._wrap_processor_errors(height, width):
                inputs = self.preprocessor.preprocess_uint8(images)
        input_height, input_width = inputs["pixel_values"].shape[-2:]
        try:
            with torch.autocast(self.device.type, torch.bfloat16, self._use_bfloat16):
                outputs = self.model(**inputs)
        except (RuntimeError, ValueError) as error:
            if self.preprocessor.size is None:
                raise
            raise RawError(
                f"{self._name}: cannot run at {input_width}×{input_height} "
                f"({str(error)[:120]}); choose another size, or omit it"
            ) from error
        return self.preprocessor.decode_detections(outputs, (height, width))

    def get_feature_stages(self) -> list[nn.Module]:
        """Return the backbone and the encoder, or else the base model."""
        return self.preprocessor.feature_stages

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the outputs of the feature stages for `images`, which are not resized.

        Rows and columns beyond the last multiple of the model's `size_multiple` are cropped.
        """
        multiple = self.preprocessor.size_multiple
        height, width = (length - length % multiple for length in images.shape[-2:])
        images = self.preprocessor.normalize_images(images[..., :height, :width])
        return capture_features(
            self.get_feature_stages(), lambda: self.model(images.to(self.model.dtype))
        )

    def compute_network_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the resized (height, width) of an image, before any padding."""
        with self._wrap_processor_errors(height, width):
            return self.preprocessor.get_resized_shape(height, width)

    def get_result_settings(self) -> object:
        """Return the JSON of the model's config and of its image processor."""
        if self._settings_override is not None:
            return self._settings_override
        return self.model.config.to_json_string(), self.preprocessor.processor.to_json_string()

    def compute_portable_fingerprint(self) -> str:
        """Like `compute_fingerprint`, without transformers' version and default settings."""
        sources = (self.model.config, self.preprocessor.processor)
        return self._compute_fingerprint_with(list(map(serialize_nondefault_settings, sources)))

    def compute_versioned_fingerprint(self, version: str) -> str:
        """Return the result of `compute_fingerprint` under another `version` of transformers."""
        config_json = re.sub(
            r'("transformers_version": )".*"',
            lambda match: match[1] + json.dumps(version),
            self.model.config.to_json_string(),
        )
        processor_json = self.preprocessor.processor.to_json_string()
        return self._compute_fingerprint_with((config_json, processor_json))

    def _compute_fingerprint_with(self, settings: object) -> str:
        detector = copy.copy(self)
        detector._settings_override = settings
        return detector.compute_fingerprint()

    def load_trainable_copy(self) -> TorchDetector:
        """Reload the model with its batch norms intact, and fuse them on each forward pass."""
        detector = copy.copy(self)
        model = convert_to_channels_last(self._load_model()[0])
        model.eval().requires_grad_(False).to(self.device)
        detector.model = fuse_batch_norms_on_forward(model)
        detector.preprocessor = replace(self.preprocessor, model=detector.model)
        return detector

    def save_run(self, output_directory: OutputDirectory) -> None:
        """Write a transformers directory with the front-end, the input size and the tile size."""
        config = self.preprocessing_config
        if self.cfg:
            config = replace(config, tile_size=self.cfg.INPUT.RAW.TILE_SIZE)
        save_pretrained_model(
            output_directory, self.model, self.preprocessor.processor, config, self.frontend
        )

    def _wrap_processor_errors(self, height: int, width: int) -> AbstractContextManager[None]:
        message = f"its image processor cannot resize a {width}×{height} image"
        return wrap_errors(self._name, message, ValueError, RuntimeError)
