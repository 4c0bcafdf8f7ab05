"""The tags of a DNG's raw image, and the crops, white balance and noise derived from them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from rawdet.raw.cfa import REMOSAIC_PATTERNS
from rawdet.raw.color import parse_white_balance
from rawdet.raw.frame import Box
from rawdet.raw.io.dng.xmp import parse_xmp_crop

_BIGTIFF_HEADER_BYTE_COUNT = 16  # a classic TIFF's header has 8 bytes
_NUMERIC_TAG_CODES = {
    "CFARepeatPatternDim": 33421,
    "CFAPattern": 33422,
    "CFALayout": 50711,
    "LinearizationTable": 50712,
    "BlackLevelRepeatDim": 50713,
    "BlackLevel": 50714,
    "BlackLevelDeltaH": 50715,
    "BlackLevelDeltaV": 50716,
    "WhiteLevel": 50717,
    "DefaultCropOrigin": 50719,
    "DefaultCropSize": 50720,
    "ColorMatrix1": 50721,
    "ColorMatrix2": 50722,
    "CameraCalibration1": 50723,
    "CameraCalibration2": 50724,
    "AnalogBalance": 50727,
    "AsShotNeutral": 50728,
    "AsShotWhiteXY": 50729,
    "CalibrationIlluminant1": 50778,
    "CalibrationIlluminant2": 50779,
    "ActiveArea": 50829,
    "SubTileBlockSize": 50974,
    "RowInterleaveFactor": 50975,
    "NoiseProfile": 51041,
    "DefaultUserCrop": 51125,
    "ColumnInterleaveFactor": 52547,
}
_OPCODE_LIST_TAG_CODES = {"OpcodeList1": 51008, "OpcodeList2": 51009, "OpcodeList3": 51022}
# These are skipped if they are unreadable. Any other unreadable tag is an error.
_OPTIONAL_TAGS = ("CFAPattern", "NoiseProfile", "CalibrationIlluminant1", "CalibrationIlluminant2")
_XMP_TAG = 700
_NON_NUMERIC_TAG_TYPES = (2, 7)  # ASCII and UNDEFINED
_SAMPLE_FORMAT_FLOAT = 3
_COMPRESSION_LOSSY_JPEG = 34892

# Color temperatures of EXIF LightSource values. The omitted values are types of daylight.
_ILLUMINANT_KELVIN = {
    2: 4150, 3: 2850, 10: 6500, 11: 7500, 12: 6400, 13: 5050, 14: 4150, 15: 3525,
    16: 2925, 17: 2850, 19: 6500, 21: 6500, 22: 7500, 23: 5000, 24: 3200,
}  # fmt: skip
_DAYLIGHT_KELVIN = 5500


@dataclass(frozen=True)
class DngTags:
    """The tags of a DNG's raw image.

    Attributes:
        numeric_tags: a float64 vector for each tag in the file, by its DNG specification name.
        opcode_lists: the bytes of OpcodeList1, 2 and 3; empty for an absent list.
        shape: the stored (height, width, samples per pixel).
        bits: bits per sample.
        is_float: whether the samples are floating-point.
        is_lossy: whether the image uses lossy JPEG compression.
        page_offset: the byte offset of the image's IFD (image file directory).
        xmp_crop: the result of `parse_xmp_crop`.
    """

    numeric_tags: dict[str, np.ndarray]
    opcode_lists: tuple[bytes, ...]
    shape: tuple[int, int, int]
    bits: int
    is_float: bool
    is_lossy: bool
    page_offset: int
    xmp_crop: tuple[float, ...] | None

    def get(self, name: str, default: Sequence[float] = ()) -> np.ndarray:
        """Return the tag `name`, or `default` if it is absent, as a float64 vector."""
        return self.numeric_tags.get(name, np.array(default, np.float64))

    def find_unsupported_feature(self) -> str | None:
        """Return a description of a feature that LibRaw would decode incorrectly, if any."""
        for name in (
            "CFALayout",
            "SubTileBlockSize",
            "RowInterleaveFactor",
            "ColumnInterleaveFactor",
        ):
            if (self.get(name) > 1).any():
                return f"its pixel order ({name})"
        pattern_shape = self.get("CFARepeatPatternDim", (2, 2)).astype(int).tolist()
        if (
            self.shape[2] == 1
            and max(pattern_shape) > 2
            and pattern_shape != [6, 6]
            and not self.get_quad_bayer_layout()
        ):
            return f"its {'×'.join(map(str, pattern_shape))} color filter"
        if self.bits > 16 and not self.is_float:
            return f"its {self.bits}-bit integer sample format"
        return None

    def get_quad_bayer_layout(self) -> str | None:
        """Return the active area's layout if it is Quad Bayer, which LibRaw misreports as Bayer."""
        color_letters = dict(enumerate("RGB"))
        # Reading one value more than a 4×4 cell makes a longer pattern fail the lookup.
        layout = "".join(color_letters.get(index, "?") for index in self.get("CFAPattern")[:17])
        is_4x4_mosaic = self.get("CFARepeatPatternDim").tolist() == [4, 4] and self.shape[2] == 1
        return layout if is_4x4_mosaic and layout in REMOSAIC_PATTERNS else None

    def compute_crops(self, height: int, width: int) -> list[Box]:
        """Return the XMP crop, DefaultUserCrop and DefaultCrop, in that order, where present.

        Args:
            height: the height of the active area.
            width: the width of the active area.

        Returns:
            (x0, y0, x1, y1) boxes in pixels of the active area, in the stored orientation.
        """
        origin = self.get("DefaultCropOrigin", (0, 0))
        size = self.get("DefaultCropSize")
        user_crop = self.get("DefaultUserCrop")  # top, left, bottom, right
        if len(origin) != 2:
            return []
        # These boxes are fractions of the default crop.
        relative_boxes = [np.array([0, 0, 1, 1])] if len(size) == 2 else []
        if len(user_crop) == 4:
            relative_boxes.insert(0, user_crop[[1, 0, 3, 2]])
        if self.xmp_crop:
            relative_boxes.insert(0, np.array(self.xmp_crop))
        if len(size) != 2:
            size = np.array([width, height]) - origin
        boxes = (np.tile(origin, 2) + np.tile(size, 2) * box for box in relative_boxes)
        return [tuple(map(round, box)) for box in boxes]  # type: ignore[misc]

    def get_noise_profile(self) -> tuple[float, float] | None:
        """Return (a, b) of the variance a·x + b, averaged over planes, or None if invalid."""
        profile = self.get("NoiseProfile")
        if not len(profile) or len(profile) % 2:
            return None
        a, b = profile.reshape(-1, 2).mean(0).tolist()
        return (a, b) if 0 <= a < 1 and 0 <= b < 1 else None

    def compute_white_balance(self) -> tuple[float, ...] | None:
        """Return the as-shot R, G, B gains from AsShotNeutral or AsShotWhiteXY, if valid."""
        neutral = self.get("AsShotNeutral")
        white_xy = self.get("AsShotWhiteXY")
        if len(neutral) != 3 and len(white_xy) == 2 and len(self.get("ColorMatrix1")) == 9:
            x, y = white_xy.tolist()
            camera_from_xyz = self._compute_camera_from_xyz(_estimate_color_temperature(x, y))
            neutral = camera_from_xyz @ (x, y, 1 - x - y)
        if len(neutral) != 3 or not (neutral > 0).all():
            return None
        return parse_white_balance((1 / neutral).tolist())

    def _compute_camera_from_xyz(self, kelvin: float) -> np.ndarray:
        """Return the (3, 3) matrix at `kelvin`, interpolated between the two calibrations."""
        suffixes = "12" if len(self.get("ColorMatrix2")) == 9 else "11"
        illuminants = [
            int(self.get(f"CalibrationIlluminant{suffix}", (0,))[0]) for suffix in suffixes
        ]
        # The specification interpolates linearly in inverse temperature.
        start, end = (1 / _ILLUMINANT_KELVIN.get(code, _DAYLIGHT_KELVIN) for code in illuminants)
        weight = np.clip((1 / kelvin - start) / (end - start), 0, 1) if start != end else 0

        def interpolate_matrix(name: str) -> np.ndarray:
            identity = (1, 0, 0, 0, 1, 0, 0, 0, 1)
            first, second = (self.get(name + suffix, identity).reshape(3, 3) for suffix in suffixes)
            return first + weight * (second - first)

        analog_balance = np.diag(self.get("AnalogBalance", (1, 1, 1)))
        calibration = interpolate_matrix("CameraCalibration")
        return analog_balance @ calibration @ interpolate_matrix("ColorMatrix")


def _estimate_color_temperature(x: float, y: float) -> float:
    """Return the temperature in kelvin of the chromaticity (x, y), by McCamy's approximation."""
    slope = (x - 0.3320) / max(y - 0.1858, 1e-3)
    return max(1000.0, float(np.polyval((-449, 3525, -6823.3, 5520.33), slope)))


def read_tag_codes(file: IO[bytes], offset: int | None = None) -> set[int]:
    """Return the tag codes in a TIFF IFD, including those of invalid tags, which tifffile drops.

    Args:
        file: a TIFF or BigTIFF file.
        offset: the byte offset of the IFD, or None for the first IFD.
    """
    file.seek(0)
    header = file.read(_BIGTIFF_HEADER_BYTE_COUNT)
    byte_order = "<" if header.startswith(b"II") else ">"
    is_bigtiff = b"+" in header[2:4]
    pointer_format = byte_order + ("8xQ" if is_bigtiff else "4xI")
    count_format = byte_order + ("Q" if is_bigtiff else "H")
    entry_bytes = 20 if is_bigtiff else 12
    file.seek(offset or struct.unpack_from(pointer_format, header)[0])
    (entry_count,) = struct.unpack(count_format, file.read(struct.calcsize(count_format)))
    entries = file.read(min(entry_count, 0xFFFF) * entry_bytes)
    words = np.frombuffer(entries, f"{byte_order}u2", len(entries) // 2)
    return set(words[:: entry_bytes // 2].tolist())


def read_dng_tags(tiff: Any, page: Any) -> DngTags:
    """Read the tags of a DNG's raw image. Numeric tags may also come from the first page.

    Args:
        tiff: an open `tifffile.TiffFile`.
        page: the `tifffile.TiffPage` of its raw image.

    Raises:
        ValueError: if a tag that affects the result is present but unreadable.
    """
    pages_and_codes = [
        (source_page, read_tag_codes(tiff.filehandle, source_page.offset))
        for source_page in (page, tiff.pages.first)
    ]

    def find_tag(name: str, code: int) -> Any:
        is_numeric = name in _NUMERIC_TAG_CODES
        for source_page, codes in pages_and_codes if is_numeric else pages_and_codes[:1]:
            if code in codes:
                tag = source_page.tags.get(code)
                if tag and not (is_numeric and tag.count and tag.dtype in _NON_NUMERIC_TAG_TYPES):
                    return tag
                if name not in _OPTIONAL_TAGS:
                    raise ValueError(f"tag {name} has the wrong type or points outside the file")
        return None

    def read_bytes(tag: Any) -> bytes:
        tiff.filehandle.seek(tag.valueoffset)
        return tiff.filehandle.read(tag.valuebytecount)

    def read_numbers(tag: Any) -> np.ndarray:
        items_per_value, type_code = tag.dataformat  # such as "1H", or "2I" for a rational
        values = np.frombuffer(read_bytes(tag), tiff.byteorder + type_code)
        values = np.where(np.isfinite(values), values, 0).astype(np.float64)
        if items_per_value == "1":
            return values
        numerators = values[::2]
        denominators = values[1::2]
        return np.divide(
            numerators, denominators, out=np.zeros_like(numerators), where=denominators != 0
        )

    tags = {name: find_tag(name, code) for name, code in _NUMERIC_TAG_CODES.items()}
    opcode_tags = [find_tag(name, code) for name, code in _OPCODE_LIST_TAG_CODES.items()]
    xmp_tag = tiff.pages.first.tags.get(_XMP_TAG) or page.tags.get(_XMP_TAG)
    return DngTags(
        numeric_tags={name: read_numbers(tag) for name, tag in tags.items() if tag and tag.count},
        opcode_lists=tuple(read_bytes(tag) if tag else b"" for tag in opcode_tags),
        shape=(page.imagelength, page.imagewidth, page.samplesperpixel),
        bits=int(page.bitspersample),
        is_float=page.sampleformat == _SAMPLE_FORMAT_FLOAT,
        is_lossy=page.compression == _COMPRESSION_LOSSY_JPEG,
        page_offset=page.offset,
        xmp_crop=parse_xmp_crop(read_bytes(xmp_tag)) if xmp_tag else None,
    )
