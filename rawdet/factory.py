"""`load_detector` and `wrap_detector`, which create a `Detector` for any type of model."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from rawdet.detectors.base import Detector
from rawdet.detectors.huggingface.portable import (
    PORTABLE_DIRECTORY,
    PORTABLE_SOURCE_NAME,
    find_source_mismatch,
)
from rawdet.detectors.tiling.detector import apply_tiling
from rawdet.detectors.tiling.pyramid import validate_tile_size
from rawdet.utils.errors import RawError, StrPath, wrap_errors, wrap_import_errors
from rawdet.utils.huggingface import parse_hub_name
from rawdet.utils.run_checkpoints import find_inference_checkpoint

DEFAULT_MODEL = "hf://facebook/detr-resnet-50"
MIN_INPUT_SIZE = 32
MAX_INPUT_SIZE = 4096

_ULTRALYTICS_MODEL_CLASS = re.compile(rb"c(ultralytics\.nn\.tasks|models\.yolo)\n")
_SUPPORTED_MODELS_TEXT = (
    "hf://OWNER/NAME, a transformers directory, a run directory, a checkpoint, an .onnx file "
    "or coco"
)


def load_detector(
    model: StrPath | None = None,
    frontend: str | None = None,
    size: int | None = None,
    device: str | None = None,
    *,
    bfloat16: bool | None = None,
    runtime: str | None = None,
    config: StrPath | None = None,
    tile: bool | int | None = None,
) -> Detector:
    """Load an object detector for RAW frames.

    Only the libraries that the model needs are imported: an ONNX file needs no PyTorch, and a hub
    model needs no Detectron2, even as the run that fine-tuned it.

    Args:
        model: "hf://OWNER/NAME" for a Hugging Face hub model, a transformers directory, a run
            directory, a checkpoint in a run directory, an .onnx file from `rawdet export` or from
            Ultralytics, YOLOX, D-FINE, RT-DETR or RF-DETR, or "coco" for the Faster R-CNN of
            Detectron2's model zoo. Defaults to "hf://facebook/detr-resnet-50".
        frontend: the name of the front-end, which converts the mosaic to RGB for the network, or
            "rgb" for LibRaw. Defaults to the one that the model was trained with, or else to
            "adaptive". Options follow the name, as in "adaptive,denoise=False". The front-end of a
            run or hub model that was exported to ONNX cannot be changed.
        size: the short edge of the network's input, from 32 to 4096 pixels, or 0 to keep each
            frame's size. For a third-party .onnx file with a dynamic shape, the edge of the square
            that each frame is fitted into. Defaults to the model's input size.
        device: a device such as "cpu" or "cuda:1". Defaults to the GPU if one is available.
        bfloat16: whether to run a hub model in bfloat16, which is faster on hardware that supports
            it. Defaults to True on such a GPU. True is an error for other models, and False
            disables a Detectron2 model's mixed precision.
        runtime: "onnxruntime" (the default) or "openvino". For an .onnx file only.
        config: the LazyConfig file of a run that was trained with one. It is executed as Python
            code, so pass only a file that you trust.
        tile: True to detect on the tiles of an image pyramid, which finds small objects in a large
            frame, or the edge of the smallest tiles, from 64 to 16384 sensor pixels. False detects
            on the full frame only. Defaults to a run's `INPUT.RAW.TILE_SIZE`, or else to False.

    Returns:
        A `Detector`. Call it on one frame, or use its `stream` method for several.

    Raises:
        RawError: if the model cannot be found or loaded, a library that it needs is not installed,
            or an argument is invalid or does not apply to this type of model.
    """
    if not isinstance(model, str | os.PathLike | None):
        raise RawError(f"model must be {_SUPPORTED_MODELS_TEXT}, got {type(model).__name__}")
    validate_input_size(size)
    validate_tile_size(tile)
    model_name = DEFAULT_MODEL if model is None else os.fspath(model)
    if runtime and Path(model_name).suffix.lower() != ".onnx":
        raise RawError(f"runtime={runtime!r} requires an .onnx file, got model={model_name!r}")
    with wrap_import_errors():
        detector = _create_detector(model_name, size, device, bfloat16, runtime, config)
    if tile is None and (preprocessing := getattr(detector, "preprocessing_config", None)):
        tile = preprocessing.tile_size or None
    return apply_tiling(detector.with_frontend(frontend) if frontend else detector, tile)


def wrap_detector(
    function: Callable[[np.ndarray], Sequence[Any]],
    class_names: Sequence[str] | Mapping[int, str],
    size: int = 640,
    *,
    tile: bool | int = False,
) -> Detector:
    """Make a detector for RAW frames from any detector for RGB images.

    The `adaptive` front-end converts each frame to RGB, without PyTorch.

    Args:
        function: takes one (H, W, 3) uint8 RGB array, and returns (N, 4) boxes as x0, y0, x1, y1
            in that array's pixels, (N,) scores from 0 to 1 and (N,) class indices. Each may be a
            list, an array or a PyTorch tensor.
        class_names: the name of each class index, as a list or as a dict from index to name.
        size: the maximum long edge of the image, from 32 to 4096 pixels, or 0 to keep each frame's
            size. A smaller frame is not enlarged.
        tile: as in `load_detector`.

    Returns:
        A `Detector`. It raises a `RawError` for a frame on which `function` returns invalid values.

    Raises:
        RawError: if an argument is invalid, or if ONNX Runtime is not installed.
    """
    validate_input_size(size)
    validate_tile_size(tile)
    with wrap_import_errors():
        from rawdet.detectors.third_party.function_detector import FunctionDetector

        return apply_tiling(FunctionDetector(function, class_names, int(size or 0)), tile)


def validate_input_size(size: int | None) -> None:
    """Raise a `RawError` unless `size` is a valid `size` argument of `load_detector`."""
    if size is None:
        return
    is_integer = isinstance(size, Integral) and not isinstance(size, bool)
    if not (is_integer and (size == 0 or MIN_INPUT_SIZE <= size <= MAX_INPUT_SIZE)):
        raise RawError(
            f"size must be 0 or an integer from {MIN_INPUT_SIZE} to {MAX_INPUT_SIZE} pixels, "
            f"got {size!r}"
        )


def _create_detector(
    model_name: str,
    size: int | None,
    device: str | None,
    bfloat16: bool | None,
    runtime: str | None,
    config: StrPath | None,
) -> Detector:
    """Identify the type of model that `model_name` refers to, and import and call its loader."""
    path = Path(model_name)
    has_run_config = ((path.parent if path.is_file() else path) / "config.yaml").is_file()
    is_checkpoint = path.is_file() and path.suffix.lower() in (".pth", ".pt", ".pkl")
    if config and (path.suffix.lower() == ".onnx" or not (has_run_config or is_checkpoint)):
        raise RawError(
            f"config={str(config)!r} requires a run directory or a .pth, .pt or .pkl checkpoint, "
            f"got model={model_name!r}"
        )
    if has_run_config and not config and (is_checkpoint or path.is_dir()):
        portable_directory = _select_portable_directory(path)
        if portable_directory:
            return _create_detector(str(portable_directory), size, device, bfloat16, None, None)
    if parse_hub_name(model_name) or ((path / "config.json").is_file() and not has_run_config):
        from rawdet.detectors.huggingface.detector import HubDetector

        return HubDetector(model_name, size=size, device=device, bfloat16=bfloat16)
    if path.suffix.lower() == ".onnx":
        if bfloat16:
            raise RawError(
                f"{model_name}: bfloat16=True is not supported for an .onnx file, whose precision "
                "is fixed at export; omit bfloat16"
            )
        return _load_onnx_detector(path, size, device, runtime)
    if is_checkpoint and _is_ultralytics_checkpoint(path):
        raise RawError(
            f"{model_name}: is an Ultralytics checkpoint, and loading one executes its code; "
            "export it with `yolo export format=onnx`, or use rawdet.wrap_detector"
        )
    if has_run_config or is_checkpoint or model_name == "coco":
        from rawdet.d2.engine.predictor import load_run_detector

        return load_run_detector(
            path if has_run_config or is_checkpoint else None, device, size, bfloat16, config
        )
    if path.exists():
        raise RawError(f"{model_name}: is not a model; expected {_SUPPORTED_MODELS_TEXT}")
    resembles_hub_name = re.fullmatch(r"[\w-]+/[\w.-]+", model_name)
    hint = f" (for a hub model, hf://{model_name})" if resembles_hub_name else ""
    raise RawError(
        f"{model_name}: no such file or directory{hint}; expected {_SUPPORTED_MODELS_TEXT}"
    )


def _select_portable_directory(path: Path) -> Path | None:
    """Return the transformers directory of a run, if its checkpoint cannot be opened instead.

    Args:
        path: a run directory, or a checkpoint in one.

    Raises:
        RawError: if that directory is needed, and would give other boxes than the checkpoint.
    """
    run_directory = path if path.is_dir() else path.parent
    if not (run_directory / PORTABLE_SOURCE_NAME).is_file():
        return None
    checkpoint_path = find_inference_checkpoint(path) if path.is_dir() else path
    if checkpoint_path and importlib.util.find_spec("detectron2"):
        return None  # the checkpoint's detector also has the run's config
    directory = run_directory / PORTABLE_DIRECTORY
    if mismatch := find_source_mismatch(run_directory, checkpoint_path):
        remedy = "install Detectron2 (docs/install.md)" if checkpoint_path else "restore the run"
        raise RawError(f"{path}: {mismatch}; {remedy}, or pass {directory} to open it as it is")
    return directory


def _is_ultralytics_checkpoint(path: Path) -> bool:
    """Search the start of the pickle, which `torch.save` writes first and uncompressed."""
    with wrap_errors(path), path.open("rb") as file:
        return bool(_ULTRALYTICS_MODEL_CLASS.search(file.read(2**16)))


def _load_onnx_detector(
    path: Path, size: int | None, device: str | None, runtime: str | None
) -> Detector:
    from rawdet.detectors.onnx.detector import OnnxDetector, read_onnx_file
    from rawdet.detectors.onnx.metadata import OnnxMetadata

    contents = read_onnx_file(path)
    if isinstance(contents.metadata, OnnxMetadata):
        return OnnxDetector(path, size, device, runtime, contents)
    from rawdet.detectors.third_party.onnx_detector import ThirdPartyOnnxDetector

    return ThirdPartyOnnxDetector(
        path, contents.model_bytes, contents.metadata, size, device, runtime
    )
