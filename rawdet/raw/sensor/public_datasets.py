"""The sensor configs of the public datasets whose frames are mosaic files.

They end the sensor config search path, so every command reads these files without a sensor.yaml.
A file's name only selects the dataset to test for. Its size, header or label files confirm it.
"""

from __future__ import annotations

import os
import re
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rawdet.raw.color import parse_color_matrix, parse_white_balance
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_json

SensorFields = dict[str, Any]

AODRAW_LABEL_GLOB = "annotations/t*_annotations*.json"
# The authors' README has the first spelling, and their configs the second.
AODRAW_DOWNSAMPLED_DIRECTORIES = ("images_downsampled_raw", "images_downsample_raw")
AODRAW_SLICE_DIRECTORY = "images_slice_raw"
LIS_DIRECTORY_PATTERN = re.compile(r"RAW[-_](dark|normal)", re.IGNORECASE)
LIS_LABEL_GLOB = "annotations/lis_coco_*.json"
MULTIRAW_CAMERAS = ("asi_294mcpro", "huawei_p30pro", "iphone_xsmax", "oneplus_5t")
MULTIRAW_LABEL_DIRECTORY = "labels/detection"
MULTIRAW_TIFF_SUFFIX = ".raw.tif"
ROD_SIZE = (2880, 1856)
ROD_SPLIT_DIRECTORIES = {"train": "00Train", "val": "01Valid"}
ROD_STEM_PATTERN = re.compile(r"(day|night)-\d{5}")

_AODRAW_STEM_PATTERN = re.compile(r"(\d{8})(__\d+__\d+___\d+)?")
_AODRAW_SIGNATURE_CLASSES = frozenset({"surveillance_camera", "bus_stop_sign", "computer_box"})
# The arrays keep the black level, which is the same in every Sony Alpha camera's 14-bit files.
_AODRAW_BLACK = 512
_AODRAW_WHITE = 2**14 - 1
_MAX_AODRAW_DEPTH = 3  # an archive may add directories below an image directory
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_8_BIT_RGB = struct.pack("BB", 8, 2)


class AodrawSummary(NamedTuple):
    """What identifies an AODRaw label file, and whether each image is a portrait, by stem."""

    has_aodraw_classes: bool
    is_portrait_by_stem: dict[str, bool]


def find_public_sensor_fields(path: Path) -> SensorFields | None:
    """Return the `Sensor` fields of a public dataset's mosaic file, or None for any other file.

    Raises:
        RawError: if the dataset's file that describes `path` is missing or invalid.
    """
    find_fields = _FINDER_BY_SUFFIX.get(path.suffix.lower())
    return find_fields(path) if find_fields else None


def read_aodraw_summary(label_path: Path) -> AodrawSummary:
    """Summarize a JSON file, which is parsed again only if it has changed.

    Raises:
        RawError: if the file is unreadable or malformed.
    """
    with wrap_errors(label_path):
        stat = label_path.stat()
    return _read_cached_aodraw_summary(label_path.absolute(), stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=16)
def _read_cached_aodraw_summary(label_path: Path, *_cache_key: int) -> AodrawSummary:
    content = read_json(label_path)
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        class_names = {category["name"] for category in content["categories"]}
        is_portrait_by_stem = {
            image["file_name"].partition(".")[0]: float(image["height"]) > float(image["width"])
            for image in content["images"]
        }
        return AodrawSummary(class_names >= _AODRAW_SIGNATURE_CLASSES, is_portrait_by_stem)
    return AodrawSummary(False, {})


def _find_aodraw_fields(path: Path) -> SensorFields | None:
    match = _AODRAW_STEM_PATTERN.fullmatch(path.stem)
    if not match:
        return None
    names = (AODRAW_SLICE_DIRECTORY,) if match[2] else AODRAW_DOWNSAMPLED_DIRECTORIES
    parents = Path(os.path.abspath(path)).parents[:_MAX_AODRAW_DEPTH]
    label_paths = [
        label_path
        for parent in parents
        if parent.name in names
        for label_path in sorted(parent.parent.glob(AODRAW_LABEL_GLOB))
    ]
    if not any(read_aodraw_summary(label_path).has_aodraw_classes for label_path in label_paths):
        return None
    if not match[2]:
        return {"layout": "RGB", "black": _AODRAW_BLACK * 255 / _AODRAW_WHITE, "white": 255}
    for label_path in label_paths:
        is_portrait = read_aodraw_summary(label_path).is_portrait_by_stem.get(match[1])
        if is_portrait is not None:
            # The planes are in clockwise order from the top left of the cell. A portrait's RGGB
            # mosaic was rotated by 90° before it was sliced.
            layout, planes = ("GBRG", "GBGR") if is_portrait else ("RGGB", "RGBG")
            levels = {"black": _AODRAW_BLACK, "white": _AODRAW_WHITE}
            return {"layout": layout, "planes": planes, **levels}
    raise RawError(
        f"{path}: the color order of an AODRaw slice depends on its full image's size; put "
        f"train_annotations.json and test_annotations.json in {label_paths[0].parent}"
    )


def _find_lis_fields(path: Path) -> SensorFields | None:
    if not path.stem.isdecimal():
        return None
    image_directory = Path(os.path.abspath(path)).parent.parent
    if not LIS_DIRECTORY_PATTERN.fullmatch(image_directory.name):
        return None
    if not any(image_directory.parent.glob(LIS_LABEL_GLOB)):
        return None
    with wrap_errors(path), path.open("rb") as file:
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        is_8_bit_rgb = file.read(len(_PNG_8_BIT_RGB)) == _PNG_8_BIT_RGB
    return {"layout": "RGB", "black": 0, "white": 255} if is_8_bit_rgb else None


def _find_rod_fields(path: Path) -> SensorFields | None:
    if not ROD_STEM_PATTERN.fullmatch(path.stem):
        return None
    width, height = ROD_SIZE
    with wrap_errors(path):
        missing_byte_count = 3 * width * height - path.stat().st_size
    if missing_byte_count > 0 and path.absolute().parent.name in ROD_SPLIT_DIRECTORIES.values():
        raise RawError(
            f"{path}: is {missing_byte_count} bytes shorter than a ROD frame; download it again, "
            "or if it is from another sensor, put a sensor.yaml in its directory"
        )
    if missing_byte_count:
        return None
    size = {"width": width, "height": height}
    return {"layout": "RGGB", "black": 0, "white": 2**24 - 1, "packing": "uint24", **size}


def _find_multiraw_fields(path: Path) -> SensorFields | None:
    if not path.name.lower().endswith(MULTIRAW_TIFF_SUFFIX):
        return None
    parents = Path(os.path.abspath(path)).parents[:2]
    camera_directory = next((parent.parent for parent in parents if parent.name == "raw"), None)
    if not camera_directory or not (camera_directory / MULTIRAW_LABEL_DIRECTORY).is_dir():
        return None
    image_id = path.name[: -len(MULTIRAW_TIFF_SUFFIX)]
    metadata_path = camera_directory / "metainfo" / f"{image_id}.json"
    if metadata_path.is_file():
        return _read_multiraw_metadata(metadata_path)
    if camera_directory.name == "asi_294mcpro":
        return {"layout": "RGGB", "black": 0, "white": 2**14 - 1}
    return None


def _read_multiraw_metadata(path: Path) -> SensorFields:
    metadata = read_json(path)
    expected = "expected MultiRAW's `bayer_pattern`, `black_level` and `white_level`"
    with wrap_errors(path, expected, KeyError, TypeError, ValueError):
        fields = {
            "layout": metadata["bayer_pattern"],
            "black": metadata["black_level"],
            "white": metadata["white_level"],
        }
        if gains := metadata.get("white_balance"):
            fields["white_balance"] = parse_white_balance(gains)
        if matrix := metadata.get("color_matrix"):
            fields["color_matrix"] = parse_color_matrix(np.reshape(matrix, (3, -1))[:, :3])
    return fields


_FINDER_BY_SUFFIX = {
    ".npy": _find_aodraw_fields,
    ".png": _find_lis_fields,
    ".raw": _find_rod_fields,
    ".tif": _find_multiraw_fields,
}
