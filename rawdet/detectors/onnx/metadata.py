"""The metadata of an exported ONNX file, and the graph inputs that it specifies."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from rawdet.detectors.base import PreprocessedFrame, build_image_inputs
from rawdet.detectors.onnx.protobuf import read_properties
from rawdet.detectors.resize_rule import ResizeRule
from rawdet.raw.frame import Box, RawFrame
from rawdet.raw.resampling import InputSize
from rawdet.utils.errors import RawError

ONNX_FORMAT_VERSION = 3
JOINED_FORMAT_VERSION = 4
"""The format of a file that joins the front-end to a third-party network."""

JOINED_SCOPE = "rawdet/"
"""In a joined file, the name prefix of each node and initializer that is not the network's."""

METADATA_KEY = "rawdet"
DETECTION_OUTPUT_NAMES = ("boxes", "scores", "classes")
IMAGE_OUTPUT_NAME = "picture"
RGB_OUTPUT_NAME = "rgb"

_MAX_EXACT_FLOAT32_INTEGER = 2**24


@dataclass(frozen=True)
class OnnxMetadata:
    """The `rawdet` metadata entry of an ONNX file. The field names are its JSON keys.

    Attributes:
        format: the version of the file format.
        classes: the class names, or None if the file contains only a front-end.
        size: the downsampling factor and size limits of the mosaic.
        frontend: the front-end's name. Empty for plain LibRaw.
        libraw_balance: "as-shot" or "daylight" for a LibRaw front-end, and otherwise None.
        precision: "float32", "float16" or "int8".
        portable: whether OpenVINO runs the graph correctly.
        canvas: the rule for the shape of the `canvas` input, if the graph has one.
        resizable: whether the `size` argument of `load_detector` may override `size`.
        shape: the (height, width) of the `counts` input of a fixed-shape graph.
        window: the box, in pixels of `counts`, that the `picture` output covers.
    """

    format: int
    classes: list[str] | None
    size: InputSize
    frontend: str
    libraw_balance: str | None
    precision: str = "float32"
    portable: bool = False
    canvas: ResizeRule | None = None
    resizable: bool = True
    shape: tuple[int, int] | None = None
    window: Box | None = None

    def to_json(self) -> str:
        """Return the text of the metadata entry."""
        return json.dumps(asdict(self))

    def build_inputs(self, frame: PreprocessedFrame) -> dict[str, np.ndarray]:
        """Return the graph's inputs for `frame`, by name. The graph may not use all of them."""
        if self.shape:
            return _build_fixed_shape_inputs(
                convert_to_integer_counts(frame.resample_plan.resample())
            )
        arrays = build_image_inputs(frame)
        if self.canvas:
            arrays["canvas"] = np.zeros(
                self.canvas.get_output_shape(*frame.resample_plan.shape), np.uint8
            )
        return arrays


@dataclass(frozen=True)
class JoinedMetadata:
    """The `rawdet` metadata entry of a joined file. The field names are its JSON keys.

    Attributes:
        format: the version of the file format.
        network: the fields of the network's `NetworkDescription`.
        network_inputs: the names of the tensors that were the network's inputs.
        size: as in `OnnxMetadata`.
        frontend: as in `OnnxMetadata`.
        precision: as in `OnnxMetadata`.
        shape: as in `OnnxMetadata`.
        window: as in `OnnxMetadata`.
    """

    format: int
    network: dict[str, Any]
    network_inputs: list[str]
    size: InputSize
    frontend: str
    precision: str
    shape: tuple[int, int] | None
    window: Box | None


def convert_to_integer_counts(frame: RawFrame) -> RawFrame:
    """Convert a float `frame.mosaic` to integer values, for the int32 `counts` input.

    To preserve the fractions of averaged or corrected counts, the mosaic, `black` and `white` are
    scaled by the largest power of two that keeps `white` at or below 2**24.
    """
    if frame.mosaic.dtype.kind != "f":
        return frame
    scale = 2.0 ** np.floor(np.log2(_MAX_EXACT_FLOAT32_INTEGER / frame.white)).item()
    mosaic = np.rint(frame.mosaic * scale).clip(-(2**30), 2**30)
    black = tuple(level * scale for level in frame.black)
    return replace(frame, mosaic=mosaic, black=black, white=frame.white * scale)


def _build_fixed_shape_inputs(frame: RawFrame) -> dict[str, np.ndarray]:
    counts = np.ascontiguousarray(frame.mosaic, np.int32)[None, None]
    levels = np.array([*frame.black, frame.white], np.float32)
    return {"counts": counts, "levels": levels, "color": frame.color()[None]}


def read_onnx_metadata(model_bytes: bytes) -> OnnxMetadata | JoinedMetadata | None:
    """Return the metadata of a serialized ONNX model, or None if rawdet did not export it.

    Raises:
        RawError: if the format is newer than this version supports.
        ValueError: if the model is truncated.
    """
    text = read_properties(model_bytes).get(METADATA_KEY)
    if text is None:
        return None
    stored = json.loads(text)
    if stored["format"] > JOINED_FORMAT_VERSION:
        raise RawError(
            f"has format version {stored['format']}, expected at most {JOINED_FORMAT_VERSION}; "
            "upgrade rawdet to open it"
        )
    size = InputSize(**stored["size"])
    shape = tuple(stored["shape"]) if stored.get("shape") else None
    if "network" in stored:
        return replace(JoinedMetadata(**stored), size=size, shape=shape)
    metadata = OnnxMetadata(**stored)
    resize_rule = ResizeRule(**stored["canvas"]) if metadata.canvas else None
    return replace(metadata, size=size, canvas=resize_rule, shape=shape)
