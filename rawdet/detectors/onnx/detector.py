"""`OnnxDetector`, which runs an exported model. Imports neither torch nor Detectron2."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

import xxhash

from rawdet.detectors.base import (
    Detector,
    InferenceOutput,
    PreprocessedFrame,
    compute_resized_shape,
)
from rawdet.detectors.detections import Detections, NetworkInputImage
from rawdet.detectors.onnx import runtimes
from rawdet.detectors.onnx.metadata import (
    DETECTION_OUTPUT_NAMES,
    IMAGE_OUTPUT_NAME,
    JoinedMetadata,
    OnnxMetadata,
    read_onnx_metadata,
)
from rawdet.detectors.onnx.runtimes import (
    ONNX_RUNTIME,
    OPENVINO,
    RUNTIMES,
    OnnxRuntimeSession,
    OpenVinoSession,
    RuntimeSession,
)
from rawdet.detectors.resize_rule import ResizeMode
from rawdet.frontends.spec import RGB_FRONTEND
from rawdet.raw.frame import RawFrame, map_box
from rawdet.raw.preview import render_preview
from rawdet.raw.resampling import InputSize, ResamplePlan, plan_resampling
from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.hashing import compute_fingerprint

_MAX_STRETCH = 1.05
_MIN_OPENVINO_SIZE = 32
_DAMAGED_MESSAGE = "damaged, or not a valid ONNX model"


class OnnxFile(NamedTuple):
    """The bytes of an ONNX file, and its metadata, which is None if rawdet did not export it."""

    model_bytes: bytes
    metadata: OnnxMetadata | JoinedMetadata | None


def read_onnx_file(path: StrPath) -> OnnxFile:
    """Read an ONNX file and parse its metadata."""
    with wrap_errors(path):
        model_bytes = Path(path).read_bytes()
    with wrap_runtime_errors(path, _DAMAGED_MESSAGE):
        return OnnxFile(model_bytes, read_onnx_metadata(model_bytes))


@contextmanager
def wrap_runtime_errors(path: StrPath, message: str) -> Iterator[None]:
    """Prefix errors with `path`, and convert a runtime's errors to a `RawError` with `message`."""
    try:
        yield
    except RawError as error:
        raise RawError(f"{path}: {error}") from error
    except ImportError:
        raise
    except Exception as error:  # the runtimes' errors share no base class
        raise RawError(f"{path}: {message} ({str(error).strip()[-160:]})") from error


class OnnxDetector(Detector):
    """A detector that runs a file from `rawdet export`.

    Args:
        path: the .onnx file.
        size: as in `load_detector`.
        device: as in `load_detector`.
        runtime: as in `load_detector`.
        contents: the result of `read_onnx_file`, if the caller has read the file.

    Attributes:
        runtime: the name of the runtime in use, "onnxruntime" or "openvino".
    """

    def __init__(
        self,
        path: StrPath,
        size: int | None = None,
        device: str | None = None,
        runtime: str | None = None,
        contents: OnnxFile | None = None,
    ) -> None:
        self._path = path
        model_bytes, stored_metadata = contents or read_onnx_file(path)
        self._model_digest = xxhash.xxh3_128_hexdigest(model_bytes)
        with wrap_runtime_errors(path, _DAMAGED_MESSAGE):
            if not isinstance(stored_metadata, OnnxMetadata):
                raise RawError("contains a third-party network; open it with load_detector")
            metadata = _apply_size_override(stored_metadata, size)
            self._metadata = metadata
            if metadata.classes is None:
                raise RawError("contains only a front-end; export it without --frontend-only")
            if runtime == OPENVINO and not metadata.portable:
                raise RawError(
                    f"requires the runtime onnxruntime, got {runtime!r}: it was exported by an "
                    "earlier rawdet, or has heads other than Faster R-CNN's, RetinaNet's or a hub "
                    "model's"
                )
            self.runtime, self._session = create_session(
                model_bytes,
                device,
                runtime,
                is_quantized=metadata.precision == "int8",
                specialize_shapes=metadata.portable and not metadata.shape,
            )
        full_size = InputSize(downsample=1)  # a fixed-shape graph includes the downsampling
        super().__init__(
            metadata.classes,
            full_size if metadata.shape else metadata.size,
            metadata.frontend or RGB_FRONTEND,
            metadata.libraw_balance != "daylight",
        )

    @property
    def fixed_mosaic_shape(self) -> tuple[int, int] | None:
        """The shape of the `counts` input of a graph that was exported with --shape."""
        return self._metadata.shape

    def compute_frontend_shape(self, height: int, width: int) -> tuple[int, int]:
        """Include the resizing inside a fixed-shape graph."""
        return compute_resized_shape(self._metadata.size, *self._metadata.shape or (height, width))

    def compute_network_shape(self, height: int, width: int) -> tuple[int, int]:
        """Apply the resize rule of the graph's `canvas` input, if it has one."""
        resize_rule = self._metadata.canvas
        return resize_rule.get_output_shape(height, width) if resize_rule else (height, width)

    def compute_result_fingerprint(self) -> str:
        """Return a hash of the file's content, the input size and the runtime."""
        return compute_fingerprint(self._model_digest, self._metadata, self.runtime)

    def with_frontend(self, name: str) -> Detector:
        """Return this detector, or raise a `RawError` unless `name` is the graph's front-end."""
        if name != self.frontend_name:
            raise RawError(
                f"{self._path}: its front-end was fixed to {self.frontend_name!r} at export; "
                f"to use {name!r}, load the run that it was exported from"
            )
        return self

    def preprocess_downsampled(self, frame: RawFrame) -> PreprocessedFrame:
        """Plan the resampling of `frame`, to the graph's input shape if that is fixed."""
        if not self._metadata.shape:
            return super().preprocess_downsampled(frame)
        validate_aspect_ratio(self._path, self._metadata.shape, frame)
        return PreprocessedFrame(plan_fixed_shape_resampling(frame, self._metadata.shape))

    def infer(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[InferenceOutput]:
        """Implement `Detector.infer`, running the graph once for each frame."""
        has_image_output = self._metadata.format >= 2
        output_names = list(DETECTION_OUTPUT_NAMES)
        if pictures and has_image_output:
            output_names.append(IMAGE_OUTPUT_NAME)
        outputs = []
        for frame in batch:
            inputs = self._metadata.build_inputs(frame)
            message = f"{self.runtime} cannot run it"
            if self.runtime == OPENVINO and min(frame.resample_plan.shape) < _MIN_OPENVINO_SIZE:
                message += f" on a frame under {_MIN_OPENVINO_SIZE} px; use the runtime onnxruntime"
            with wrap_runtime_errors(self._path, message):
                arrays = self._session.run(output_names, inputs)
            is_valid = arrays[1] > 0  # padding rows have a score of 0
            arrays[:3] = (array[is_valid] for array in arrays[:3])
            if pictures and not has_image_output:
                arrays.append(
                    render_preview(frame.resample_plan.resample())
                    if frame.rgb_image is None
                    else frame.rgb_image
                )
            outputs.append(InferenceOutput(*arrays))
        return outputs

    def _postprocess_output(self, output: InferenceOutput, plan: ResamplePlan) -> Detections:
        """Also correct the image's window, since a fixed-shape graph may crop its input."""
        detections = super()._postprocess_output(output, plan)
        if not (detections.picture and self._metadata.window):
            return detections
        window = map_box(self._metadata.window, plan.box, plan.window)
        return replace(detections, picture=NetworkInputImage(detections.picture.pixels, window))


def validate_aspect_ratio(source: object, shape: tuple[int, int], frame: RawFrame) -> None:
    """Raise a `RawError` if resizing `frame` to `shape` would stretch it by more than 5%.

    Args:
        source: the file to name in the error.
        shape: the (height, width) of a fixed-shape graph's input.
        frame: the frame to validate.
    """
    height, width = shape
    left, top, right, bottom = frame.window
    frame_height = round(bottom - top)
    frame_width = round(right - left)
    stretch = (frame_width / frame_height) / (width / height)
    if not 1 / _MAX_STRETCH <= stretch <= _MAX_STRETCH:
        raise RawError(
            f"{source}: the aspect ratio of a {frame_width}×{frame_height} frame does not match "
            f"--shape {width}x{height}; export with the frame's shape, or without --shape"
        )


def plan_fixed_shape_resampling(frame: RawFrame, shape: tuple[int, int]) -> ResamplePlan:
    """Return the plan that resizes a full frame to the `counts` input of a fixed-shape graph.

    Args:
        frame: the frame to resize.
        shape: the (height, width) of that input.
    """
    return plan_resampling(frame, frame.window, shape)


def _apply_size_override(metadata: OnnxMetadata, size: int | None) -> OnnxMetadata:
    if size is None:
        return metadata
    if not metadata.resizable:
        raise RawError(
            f"size={size} is not supported, because the input size was fixed at export; "
            f"omit size, or export with --size {size}"
        )
    input_size = InputSize.from_short_edge(size)
    if not metadata.canvas:
        return replace(metadata, size=input_size)
    resize_rule = replace(metadata.canvas, rule=ResizeMode.INPUT_SIZE, sides=astuple(input_size))
    return replace(metadata, size=replace(input_size, enlarge=False), canvas=resize_rule)


def create_session(
    model_bytes: bytes,
    device: str | None,
    runtime: str | None,
    is_quantized: bool,
    specialize_shapes: bool,
) -> tuple[str, RuntimeSession]:
    """Return the name of the selected runtime, and a session in it.

    Args:
        model_bytes: the serialized ONNX model.
        device: as in `load_detector`.
        runtime: as in `load_detector`.
        is_quantized: whether the model has INT8 layers, and so defaults to the CPU.
        specialize_shapes: as in `OnnxRuntimeSession`.
    """
    runtime, gpu_index = _select_runtime(device, runtime, is_quantized)
    if runtime == OPENVINO:
        return runtime, OpenVinoSession(model_bytes)
    return runtime, OnnxRuntimeSession(
        model_bytes, specialize_shapes, gpu_index, require_gpu=bool(device)
    )


def _select_runtime(
    device: str | None, runtime: str | None, is_quantized: bool
) -> tuple[str, int | None]:
    """Return the runtime's name and the CUDA device index, which is None for the CPU."""
    if runtime not in (None, *RUNTIMES):
        raise RawError(f"runtime must be {' or '.join(RUNTIMES)}, got {runtime!r}")
    if device is None:
        # The CUDA provider would run INT8 layers on the CPU anyway.
        use_gpu = runtime != OPENVINO and not is_quantized and runtimes.has_cuda_provider()
        device = "cuda" if use_gpu else "cpu"
    if str(device) == "cpu":
        return runtime or ONNX_RUNTIME, None
    cuda_match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if not cuda_match or runtime == OPENVINO or not runtimes.has_cuda_provider():
        raise RawError(
            f"device {str(device)!r} is not available; use cpu, or for cuda use the runtime "
            "onnxruntime from the package onnxruntime-gpu"
        )
    return ONNX_RUNTIME, int(cuda_match[1] or 0)
