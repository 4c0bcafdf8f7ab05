"""Pixel format names of V4L2, libcamera, GenICam and ROS."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from rawdet.raw.orientation import BAYER_PATTERNS
from rawdet.raw.sensor.packing import PACKINGS
from rawdet.utils.errors import RawError


class PixelFormat(NamedTuple):
    """The sensor config values that a pixel format name implies.

    Attributes:
        layout: a Bayer layout, or "mono".
        packing: a key of `PACKINGS`.
        bits: the number of significant bits per pixel.
    """

    layout: str
    packing: str
    bits: int


# V4L2's four-character codes, in the order of BAYER_PATTERNS. They are case-sensitive.
_FOURCC_CODES = {
    "8": "RGGB GRBG GBRG BA81",
    "10": "RG10 BA10 GB10 BG10",
    "12": "RG12 BA12 GB12 BG12",
    "14": "RG14 GR14 GB14 BG14",
    "16": "RG16 GR16 GB16 BYR2",
    "10P": "pRAA pgAA pGAA pBAA",
    "12P": "pRCC pgCC pGCC pBCC",
    "14P": "pREE pgEE pGEE pBEE",
}
_NAME_BY_FOURCC = {
    code: f"S{layout}{suffix}"
    for suffix, codes in _FOURCC_CODES.items()
    for layout, code in zip(BAYER_PATTERNS, codes.split(), strict=True)
    if code != layout
} | {"GREY": "Y8"}

_NAME_AFFIXES = re.compile(r"(?i)^(V4L2_PIX_FMT_|formats::|PixelType_|PixelFormat_|\d+x\d+-)|/RAW$")
_UNSUPPORTED_FORMAT_REASONS = {
    f"^({'|'.join(BAYER_PATTERNS)})$": "could be a layout or V4L2's 8-bit code; give it as "
    "`layout`, or a full name such as SRGGB8",
    r"PISP_COMP|^PC[12][RGBM]$": "is compressed by the Raspberry Pi 5; ask the camera for an "
    "uncompressed format, such as SRGGB16",
    r"DPCM|ALAW|^[ab][RGB]A8$|^BD10$|^compressed": "is compressed; ask the camera for an "
    "uncompressed format",
    r"IPU3|^ip3.$|^Y10B": "has a packing that is not supported; ask the camera for an unpacked "
    "format",
    r"_1X\d+$": "is a media bus format, not a buffer format; give the capture format, such as "
    "SRGGB10 or SRGGB10_CSI2P",
    r"JPE?G|^H26|^HEVC|^(YU|YV|UY|VY|NV\d|YCbCr)|^[XA]?(RGB|BGR)": "is a processed image, not "
    "RAW; ask the camera for a Bayer or mono format",
}


def _iterate_named_formats() -> Iterator[tuple[str, PixelFormat]]:
    for layout in (*BAYER_PATTERNS, "mono"):
        if layout == "mono":
            v4l2_prefix = "Y"
            libcamera_prefix = "R"
            genicam_prefix = "Mono"
            ros_prefix = "mono"
        else:
            v4l2_prefix = f"S{layout}"
            libcamera_prefix = v4l2_prefix
            genicam_prefix = f"Bayer{layout[:2]}"
            ros_prefix = f"bayer_{layout}"
        for bits in (8, 10, 12, 14, 16):
            integer_packing = "uint8" if bits == 8 else "uint16"
            packings = {
                f"{prefix}{bits}": integer_packing
                for prefix in (v4l2_prefix, libcamera_prefix, genicam_prefix)
            }
            packings[f"{v4l2_prefix}{bits}P"] = f"mipi{bits}"
            packings[f"{libcamera_prefix}{bits}_CSI2P"] = (
                integer_packing if bits == 8 else f"mipi{bits}"
            )
            packings |= {
                f"{genicam_prefix}{bits}{suffix}": f"{bits}{suffix}" for suffix in ("p", "Packed")
            }
            for name, packing in packings.items():
                if packing in PACKINGS:
                    yield name, PixelFormat(layout, packing, bits)
            if bits in (8, 16):
                yield f"{ros_prefix}{bits}", PixelFormat(layout, integer_packing, bits)
        for bits in (24, 32):
            yield f"{genicam_prefix}{bits}", PixelFormat(layout, f"uint{bits}", bits)


_FORMAT_BY_NAME = {name.lower(): pixel_format for name, pixel_format in _iterate_named_formats()}


def parse_pixel_format(name: str) -> PixelFormat:
    """Look up a pixel format by its name or its V4L2 four-character code.

    Raises:
        RawError: if `name` is unknown, ambiguous, or not an uncompressed RAW format.
    """
    base_name = _NAME_AFFIXES.sub("", name)
    if pixel_format := _FORMAT_BY_NAME.get(_NAME_BY_FOURCC.get(base_name, base_name).lower()):
        return pixel_format
    reasons = (
        reason
        for pattern, reason in _UNSUPPORTED_FORMAT_REASONS.items()
        if re.search(pattern, base_name, re.IGNORECASE)
    )
    default_reason = (
        "is not known; give a name such as SRGGB10_CSI2P, RG10, BayerRG12p or bayer_grbg16, or "
        "set `layout`, `packing` and `white` instead"
    )
    raise RawError(f"sensor `format` {name!r} {next(reasons, default_reason)}")
