"""`read_raw`, which selects the decoder for a file, its bytes or an array, and reads one frame."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from rawdet.raw.frame import RawFrame
from rawdet.raw.io.camera.libraw import open_camera_file
from rawdet.raw.io.camera.overrides import apply_camera_overrides
from rawdet.raw.io.containers import HEADER_BYTE_COUNT, JPEG_HEADER, reject_unsupported_container
from rawdet.raw.io.format_detection import is_camera_file
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.mosaic.frame_reader import format_frame_count_message, make_frame_index_error
from rawdet.raw.io.mosaic.planes import has_three_channels
from rawdet.raw.io.mosaic.reader import build_frame_from_array, open_mosaic_file, read_mosaic_frame
from rawdet.raw.sensor.config import (
    Sensor,
    SensorLike,
    find_camera_overrides,
    find_sensor,
    load_sensor,
)
from rawdet.utils.errors import RawError, StrPath, wrap_errors

if TYPE_CHECKING:
    from torch import Tensor

BytesLike = bytes | bytearray | memoryview
type RawSource = "StrPath | BytesLike | np.ndarray | Tensor"

CAMERA_SUFFIXES = frozenset(
    f".{name}"
    for name in (
        "3fr ari arq arw cap cine cr2 cr3 crw cs1 dc2 dcr dcs dng drf eip erf fff gpr ia iiq "
        "k25 kc2 kdc mdc mef mos mrw nef nrw orf ori pef ptx pxn qtk raf rdc rw2 rwl rwz sr2 srf "
        "srw sti x3f"
    ).split()
)
MOSAIC_IMAGE_SUFFIXES = frozenset({".bmp", ".png", ".tif", ".tiff"})
MOSAIC_SUFFIXES = (
    MOSAIC_IMAGE_SUFFIXES
    | {".npy", ".pgm", ".raw", ".bin", ".dat", ".bayer", ".mipi", ".bay"}
    | {f".raw{bits}" for bits in (8, 10, 12, 14, 16, 24)}
)

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_CAMERA_HEADER_BYTE_COUNT = 32


class MissingSensorConfigError(RawError):
    """Raised for a mosaic file that has no sensor config."""


def read_raw(source: RawSource, sensor: SensorLike | None = None) -> RawFrame:
    """Read one frame from a camera file, a mosaic file or an array.

    A camera file (DNG, NEF, CR3 and so on) stores its own metadata. A mosaic file (PNG, TIFF, PGM,
    BMP, `.npy` or a headerless dump) stores only pixel values, so it requires a sensor config.

    Args:
        source: the path or the bytes of a single-frame file; `FILE#N` for the frame with zero-based
            index N in a multi-frame file; or an array or tensor of counts.
        sensor: the sensor config of a mosaic file or an array, as a `Sensor`, a mapping of its
            fields, or the path of a YAML or JSON file. By default, it is read from
            `STEM.sensor.yaml` or `sensor.yaml` in the file's directory. For a file under a
            dataset's `raw/` directory, the parent directories up to the dataset's root are searched
            too. Camera files ignore a config without `override_camera`.

    Returns:
        The frame at full resolution, rotated upright and converted to the RGGB layout.

    Raises:
        RawError: if the file is missing, damaged or unsupported, if its sensor config is missing
            or does not match it, or if it has several frames and `source` has no `#N`.
    """
    with open_raw(source, sensor) as frame:
        return copy_if_borrowed(frame)


def copy_if_borrowed(frame: RawFrame) -> RawFrame:
    """Return `frame` with a contiguous mosaic that owns its memory, so it outlives `open_raw`."""
    mosaic = frame.mosaic
    if mosaic.flags.owndata and mosaic.flags.c_contiguous:
        return frame
    if abs(mosaic.strides[0]) < abs(mosaic.strides[1]):
        # OpenCV copies a transposed (portrait) view ten times as fast as NumPy.
        return replace(frame, mosaic=cv2.transpose(mosaic.T))
    return replace(frame, mosaic=np.array(mosaic, order="C"))


def resolve_sensor(path: Path, sensor: SensorLike | None) -> Sensor | None:
    """Return the sensor config that applies to a file, without decoding the file.

    Args:
        path: a file or a frame path.
        sensor: an explicit sensor config, or None to search for a sensor.yaml.

    Returns:
        A camera file's config with `override_camera`, or else a mosaic file's config. None if there
        is no such config.
    """
    path, _ = split_frame_path(path)
    with wrap_errors(path):
        overrides = find_camera_overrides(path, sensor)
        if path.suffix.lower() in CAMERA_SUFFIXES:
            return overrides
        mosaic_sensor = find_sensor(path, sensor)
    if overrides and _is_camera_file_or_jpeg(path, _read_first_bytes(path), mosaic_sensor):
        return overrides
    return mosaic_sensor


@contextmanager
def open_raw(source: RawSource, sensor: SensorLike | None = None) -> Iterator[RawFrame]:
    """Yield the frame that `read_raw` returns for `source` and `sensor`, without copying it.

    The mosaic may be a view of `source` or of the decoder's buffer, so it is valid only inside the
    block.
    """
    if isinstance(source, str | os.PathLike):
        with _open_file(source, sensor) as frame:
            yield frame
    elif isinstance(source, BytesLike):
        with _open_bytes(source, sensor) as frame:
            yield frame
    elif isinstance(source, np.ndarray) or is_tensor(source):
        yield _convert_array(source, sensor)
    else:
        raise RawError(
            "source must be a RAW file's path or bytes, or an array or tensor of sensor counts, "
            f"got {type(source).__name__}"
        )


def is_tensor(source: object) -> bool:
    """Test for a tensor without importing torch, which an ONNX model does not need."""
    return any(base_class.__module__ == "torch" for base_class in type(source).__mro__)


def _convert_array(counts: Any, sensor: SensorLike | None) -> RawFrame:
    if sensor is None and has_three_channels(counts.shape):
        raise RawError(
            f"source has the shape of a color image, {tuple(counts.shape)}; expected the sensor's "
            "mosaic, of shape (H, W), or linear RGB with a sensor config that has `layout: RGB`"
        )
    if sensor is None:
        raise RawError(
            "an array requires a sensor config, got sensor=None; pass sensor=Sensor(...)"
        )
    if is_tensor(counts):
        counts = (counts.float() if counts.is_floating_point() else counts).numpy(force=True)
    # `asarray` removes a mask, which would hide NaN from the validation.
    return build_frame_from_array(np.asarray(counts), load_sensor(sensor))


@contextmanager
def _open_bytes(data: BytesLike, sensor: SensorLike | None) -> Iterator[RawFrame]:
    """Decode `data` through a temporary file, so that it is validated exactly as a file is."""
    sensor_config = load_sensor(sensor) if sensor is not None else None
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "frame.raw")  # with this suffix, the content determines the format
        path.write_bytes(data)
        try:
            with _open_file(path, sensor_config) as frame:
                yield frame
        except RawError as error:
            raise RawError(str(error).replace(str(path), "the bytes")) from error


@contextmanager
def _open_file(path: StrPath, sensor: SensorLike | None) -> Iterator[RawFrame]:
    file, index = split_frame_path(path)
    if mosaic_sensor := resolve_mosaic_sensor(file, sensor):
        reader = open_mosaic_file(file, mosaic_sensor)
        index = reader.resolve_index(file, index)
        yield read_mosaic_frame(Path(path), reader, index, mosaic_sensor)
        return
    first_bytes = _read_first_bytes(file)
    if first_bytes.startswith(_JPEG_SIGNATURE) and not _has_raw_after_jpeg(file, first_bytes):
        raise RawError(f"{file}: is a JPEG, not a RAW file; use the camera's RAW file")
    if index:
        raise make_frame_index_error(format_frame_count_message(file, 1), index)
    overrides = find_camera_overrides(file, sensor)
    orientation = overrides.camera_orientation if overrides else None
    with ExitStack() as stack:
        try:
            frame = stack.enter_context(open_camera_file(file, orientation))
        except RawError:
            if not _is_camera_file_or_jpeg(file, first_bytes, None):
                reject_unsupported_container(file, first_bytes, None)
            raise
        yield apply_camera_overrides(file, frame, overrides) if overrides else frame


def resolve_mosaic_sensor(file: Path, sensor: SensorLike | None) -> Sensor | None:
    """Return the sensor config of a mosaic file, or None for a camera file or a JPEG.

    The file's header is read, but no pixels are decoded.

    Args:
        file: the file's path, without `#N`.
        sensor: an explicit sensor config, or None to search for a sensor.yaml.

    Raises:
        MissingSensorConfigError: if the file is not a camera file and has no sensor config.
    """
    first_bytes = _read_first_bytes(file)
    suffix = file.suffix.lower()
    if suffix in CAMERA_SUFFIXES:
        return None
    with wrap_errors(file):
        sensor = find_sensor(file, sensor)
    if _is_camera_file_or_jpeg(file, first_bytes, sensor):
        return None
    if sensor is None:
        reject_unsupported_container(file, first_bytes, None)
        prefix = "" if suffix in MOSAIC_SUFFIXES else "not a RAW format that LibRaw reads, and "
        raise MissingSensorConfigError(
            f"{file}: {prefix}a mosaic file requires a sensor config; put a sensor.yaml with "
            "`layout`, `black` and `white` in its directory (`rawdet inspect` writes a draft)"
        )
    return sensor


def has_camera_content(file: Path) -> bool:
    """Return whether `file` has the extension or the header of a camera file, or is a JPEG."""
    return file.suffix.lower() in CAMERA_SUFFIXES or _is_camera_file_or_jpeg(
        file, _read_first_bytes(file), None
    )


def _is_camera_file_or_jpeg(file: Path, first_bytes: bytes, sensor: Sensor | None) -> bool:
    may_be_headerless = sensor and sensor.packing and file.suffix.lower() not in (".jpg", ".jpeg")
    if JPEG_HEADER.match(first_bytes) or (
        first_bytes.startswith(_JPEG_SIGNATURE) and not may_be_headerless
    ):
        return True
    return is_camera_file(file, first_bytes[:_CAMERA_HEADER_BYTE_COUNT], bool(sensor))


def _read_first_bytes(path: Path) -> bytes:
    with wrap_errors(path, "invalid file name", ValueError), path.open("rb") as file:
        first_bytes = file.read(HEADER_BYTE_COUNT)
    if not first_bytes:
        raise RawError(f"{path}: the file is empty; copy it again from its source")
    return first_bytes


def _has_raw_after_jpeg(path: Path, first_bytes: bytes) -> bool:
    """Return whether LibRaw can read a mosaic appended to a JPEG, as a Raspberry Pi writes it."""
    # Without the EXIF Make tag, LibRaw would guess the camera from the file size.
    if b"Exif" not in first_bytes[:_CAMERA_HEADER_BYTE_COUNT]:
        return False
    try:
        with open_camera_file(path):
            return True
    except RawError:
        return False
