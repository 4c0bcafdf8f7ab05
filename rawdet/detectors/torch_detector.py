"""The base class of PyTorch detectors, which resizes and runs the front-end on the device."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from rawdet.detectors.base import Detector, InferenceOutput, PreprocessedFrame, RegionRenderer
from rawdet.detectors.detections import NetworkInputImage
from rawdet.detectors.renderers.base import LibRawRenderer
from rawdet.detectors.uploads import normalize_counts, upload_array
from rawdet.frontends import (
    apply_frontend,
    build_untrained_frontend,
    convert_to_uint8,
    with_temporal_state,
)
from rawdet.frontends.base import Frontend, with_variance_scale
from rawdet.frontends.registry import compute_plugin_digests
from rawdet.frontends.spec import LIBRAW_FRONTEND_NAMES
from rawdet.frontends.tiling import make_region_renderer
from rawdet.raw.resampling import InputSize, ResamplePlan
from rawdet.utils.concurrency import count_available_cores
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.output_directory import OutputDirectory

_GPU_BATCH_SIZE = 4
_MAX_DECODER_THREADS = 8

DetectionTensors = tuple[Tensor, Tensor, Tensor]
"""One image's (N, 4) boxes in that image's pixels, (N,) scores and (N,) classes."""


class Architecture(Enum):
    """How a network decodes its detections, which determines how it is exported."""

    HUB = auto()
    RETINANET = auto()
    FASTER_RCNN = auto()
    """An R-CNN whose proposal and box inference are Detectron2's standard ones."""
    OTHER_RCNN = auto()
    UNKNOWN = auto()


def resample_on_device(plan: ResamplePlan, device: torch.device) -> Tensor:
    """Compute `plan.resample().linear()` with torch.

    Args:
        plan: the frame, its region and the output shape (H, W).
        device: the device on which to normalize and interpolate.

    Returns:
        The (H, W) float32 linear mosaic, on `device`.
    """
    frame = plan.frame
    if device.type == "cpu":
        mosaic = torch.from_numpy(frame.linear())
    else:
        levels = upload_array(np.array([*frame.black, frame.white], np.float32), device)
        mosaic = normalize_counts(upload_array(frame.mosaic, device), levels)
    if plan.is_identity:
        return mosaic
    for axis in (0, 1):
        lower_indices, upper_indices, weights = (
            upload_array(array, device) for array in plan.compute_interpolation_taps(axis)
        )
        lower = mosaic.index_select(axis, lower_indices)
        mosaic = lower.lerp_(mosaic.index_select(axis, upper_indices), weights.unsqueeze(1 - axis))
    return mosaic


def convert_to_rgb_array(frontend: nn.Module | None, image: Tensor) -> np.ndarray:
    """Convert `image`, a (3, H, W) output of `frontend`, to an (H, W, 3) uint8 array."""
    return convert_to_uint8(frontend, image).permute(1, 2, 0).contiguous().cpu().numpy()


def _bind_frame_context(
    frontend: nn.Module, frame: PreprocessedFrame, device: torch.device
) -> nn.Module:
    """Return a shallow copy of `frontend` with the temporal state and variance scale of `frame`."""
    frontend = with_temporal_state(frontend, frame.temporal_state)
    if frame.variance_scale is None:
        return frontend
    return with_variance_scale(frontend, upload_array(frame.variance_scale, device)[None, None])


@torch.inference_mode()
def make_tensor_region_renderer(
    frontend: nn.Module, frame: PreprocessedFrame, device: torch.device
) -> Callable[[slice, slice], Tensor]:
    """Like `Detector.make_region_renderer`, but each region is a (3, H, W) tensor on `device`."""
    plan = frame.resample_plan
    mosaic = torch.from_numpy(plan.resample_to_linear()).to(device)
    color = upload_array(plan.frame.color(), device)
    render_region = make_region_renderer(
        _bind_frame_context(frontend, frame, device), mosaic[None, None], color[None]
    )
    return torch.inference_mode()(lambda rows, columns: render_region(rows, columns)[0])


class TorchDetector(Detector):
    """A detector that runs a front-end and then an RGB network. A subclass implements `network`.

    Attributes:
        model: the Detectron2 or transformers model.
        cfg: the Detectron2 config of a model that was trained with one, and otherwise None.
        architecture: determines how the model is exported.
        run_file_names: the names of the files that `save_run` writes.
        frontend: the module that converts a mosaic to RGB, or None for LibRaw.
        device: the device of `frontend` and `model`.
    """

    model: Any
    cfg: Any = None
    architecture = Architecture.UNKNOWN
    run_file_names: tuple[str, ...]

    def __init__(
        self,
        class_names: list[str],
        size: InputSize,
        frontend_name: str,
        frontend: nn.Module | None,
        device: torch.device,
        as_shot: bool = True,
    ) -> None:
        super().__init__(class_names, size, frontend_name, as_shot)
        self.frontend = frontend
        self.device = device
        if device.type != "cpu":
            self.batch_size = _GPU_BATCH_SIZE
            self.decoder_thread_count = min(count_available_cores(), _MAX_DECODER_THREADS)

    def network(self, images: Tensor) -> list[DetectionTensors]:
        """Return the detections of each image, in that image's pixels.

        Args:
            images: (N, 3, H, W) float RGB on the front-end's output scale, usually 0–255.
        """
        raise NotImplementedError

    def get_feature_stages(self) -> list[nn.Module]:
        """Return the modules that compute features from an image, in execution order."""
        raise NotImplementedError

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps that the modules of `get_feature_stages` output. Differentiable.

        Args:
            images: as for `network`. They are not resized.
        """
        raise NotImplementedError

    def load_trainable_copy(self) -> TorchDetector:
        """Return a copy of this detector with a reloaded model that can be trained and saved."""
        raise NotImplementedError

    def save_run(self, output_directory: OutputDirectory) -> None:
        """Write a result of `load_trainable_copy` as a run directory for `load_detector`."""
        raise NotImplementedError

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights and of every setting that affects the detections."""
        state_dicts = [
            module.state_dict() for module in (self.model, self.frontend) if module is not None
        ]
        arrays = (
            tensor.cpu().contiguous().numpy()
            for state_dict in state_dicts
            for tensor in state_dict.values()
        )
        digests = [xxhash.xxh3_64_hexdigest(array.tobytes()) for array in arrays]
        return compute_fingerprint(
            digests, self.size, self.frontend_name, self.get_result_settings()
        )

    def compute_result_fingerprint(self) -> str:
        """Extend `compute_fingerprint`, which is a stored format, with the run-time options."""
        names = ("preprocessing_config", "_use_bfloat16", "_is_autocast_enabled")
        options = [getattr(self, name, None) for name in names]
        return compute_fingerprint(
            super().compute_result_fingerprint(),
            self.compute_fingerprint(),
            options,
            compute_plugin_digests(),
        )

    @property
    def uses_temporal_state(self) -> bool:
        """Whether the front-end is of a type that receives the temporal state."""
        return isinstance(self.frontend, Frontend)

    def export_temporal_state(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        """Copy the tensors of `state` to the host."""
        return {name: tensor.numpy(force=True) for name, tensor in state.items()}

    def import_temporal_state(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Copy `arrays` to this detector's device."""
        return {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}

    def get_result_settings(self) -> object:
        """Return the settings that affect the detections, excluding weights and hardware."""
        raise NotImplementedError

    def with_frontend(self, name: str) -> Detector:
        """Return a detector that shares this network and has the untrained front-end `name`."""
        if name == self.frontend_name:
            return self
        detector = copy.copy(self)
        detector.frontend_name = name
        detector.frontend = build_untrained_frontend_on_device(name, self.device)
        return detector

    @torch.inference_mode()
    def infer(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[InferenceOutput]:
        """Implement `Detector.infer`, with one forward pass for consecutive same-shape frames."""
        outputs = []
        # Padding frames to a common shape would make each result depend on the rest of the batch.
        for _, frames in itertools.groupby(batch, lambda frame: frame.resample_plan.shape):
            outputs += self._run_network(self.compute_network_inputs(list(frames)), pictures)
        return outputs

    def _run_network(self, images: Tensor, pictures: bool = False) -> list[InferenceOutput]:
        outputs = []
        for image, detections in zip(images, self.network(images), strict=True):
            boxes, scores = (tensor.float().cpu().numpy() for tensor in detections[:2])
            classes = detections[2].cpu().numpy()
            rgb_image = convert_to_rgb_array(self.frontend, image) if pictures else None
            outputs.append(InferenceOutput(boxes, scores, classes, rgb_image))
        return outputs

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        """Implement `Detector.make_region_renderer`.

        The regions are float32 on the front-end's output scale, or uint8 for a LibRaw front-end.
        """
        if self.frontend is None:
            return LibRawRenderer().make_region_renderer(frame)
        render_region = make_tensor_region_renderer(self.frontend, frame, self.device)
        return lambda rows, columns: render_region(rows, columns).permute(1, 2, 0).cpu().numpy()

    @torch.inference_mode()
    def infer_images(self, images: Sequence[np.ndarray]) -> list[InferenceOutput]:
        """Implement `Detector.infer_images`, with one forward pass for same-shape neighbors."""
        outputs = []
        for _, group in itertools.groupby(images, lambda image: image.shape):
            planes = np.stack([image.transpose(2, 0, 1) for image in group])
            outputs += self._run_network(upload_array(planes, self.device).float())
        return outputs

    @torch.inference_mode()
    def render_network_input(self, frame: PreprocessedFrame) -> NetworkInputImage:
        """Return the front-end's output for `frame`, without running the network."""
        image = self.compute_network_inputs([frame])[0]
        rgb_image = convert_to_rgb_array(self.frontend, image)
        return NetworkInputImage(rgb_image, frame.resample_plan.window)

    def compute_network_inputs(self, frames: Sequence[PreprocessedFrame]) -> Tensor:
        """Return the (N, 3, H, W) float RGB input of `network` for `frames` of one shape."""
        if self.frontend is None:
            rgb_images = upload_array(
                np.stack([np.asarray(frame.rgb_image) for frame in frames]), self.device
            )
            return rgb_images.permute(0, 3, 1, 2).float()
        mosaics = torch.stack(
            [resample_on_device(frame.resample_plan, self.device) for frame in frames]
        )
        color = upload_array(
            np.stack([frame.resample_plan.frame.color() for frame in frames]), self.device
        )
        if all(frame.temporal_state is None and frame.variance_scale is None for frame in frames):
            return apply_frontend(self.frontend, mosaics[:, None], color)
        # Each frame of a sequence updates the temporal state that the next one reads.
        images = [
            apply_frontend(
                _bind_frame_context(self.frontend, frame, self.device),
                mosaic[None, None],
                frame_color[None],
            )
            for frame, mosaic, frame_color in zip(frames, mosaics, color, strict=True)
        ]
        return torch.cat(images)


def build_untrained_frontend_on_device(name: str, device: torch.device) -> nn.Module | None:
    """Return the untrained front-end `name` on `device`, or None for a LibRaw front-end."""
    return None if name in LIBRAW_FRONTEND_NAMES else build_untrained_frontend(name).to(device)
