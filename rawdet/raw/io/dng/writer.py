"""Writer for uncompressed DNG files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import tifffile

MIN_DNG_SIZE = 22
"""The minimum width and height, in pixels, that LibRaw accepts."""

_PHOTOMETRIC_CFA = 32803
_PHOTOMETRIC_LINEAR_RAW = 34892
_ILLUMINANT_D65 = 21


def write_dng(
    file: IO[bytes],
    mosaic: np.ndarray,
    black: Sequence[int],
    white: int,
    layout: str = "RGGB",
    white_balance: Sequence[float] | None = None,
    camera_from_xyz: np.ndarray | None = None,
    noise: tuple[float, float] | None = None,
) -> None:
    """Write a mosaic as an uncompressed DNG.

    Args:
        file: a seekable binary file. It must also be readable if `layout` is "mono".
        mosaic: (H, W) uint16 counts.
        black: the black level of each site of the top-left 2×2 cell, in row-major order.
        white: the white level.
        layout: a Bayer pattern, such as "RGGB", or "mono".
        white_balance: the as-shot R, G, B gains.
        camera_from_xyz: the (3, 3) matrix from XYZ to camera RGB under D65 illumination.
        noise: (a, b), where the variance at linear level x is a·x + b.
    """
    tags: list[tuple[Any, ...]] = [
        (271, "s", 0, "rawdet"),  # Make
        (272, "s", 0, "simulated"),  # Model
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50708, "s", 0, "rawdet simulated"),  # UniqueCameraModel
        (50713, "H", 2, (2, 2)),  # BlackLevelRepeatDim
        (50714, "I", 4, tuple(black)),  # BlackLevel
        (50717, "I", 1, white),  # WhiteLevel
    ]
    if layout != "mono":
        tags.append((33421, "H", 2, (2, 2)))  # CFARepeatPatternDim
        tags.append((33422, "B", 4, ["RGB".index(color) for color in layout]))  # CFAPattern
    if camera_from_xyz is not None:
        tags.append((50721, "2i", 9, _encode_rationals(camera_from_xyz)))  # ColorMatrix1
        tags.append((50778, "H", 1, _ILLUMINANT_D65))  # CalibrationIlluminant1
    if white_balance is not None:
        tags.append(
            (50728, "2I", 3, _encode_rationals(1 / np.array(white_balance)))
        )  # AsShotNeutral
    if noise is not None:
        tags.append((51041, "d", 2, noise))  # NoiseProfile
    tifffile.imwrite(
        file, mosaic, photometric=_PHOTOMETRIC_CFA, extratags=tags, metadata=None, software=False
    )
    if layout == "mono":  # tifffile cannot write single-channel LinearRaw directly
        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            tiff.pages.first.tags["PhotometricInterpretation"].overwrite(_PHOTOMETRIC_LINEAR_RAW)


def _encode_rationals(values: np.ndarray) -> list[int]:
    """Return `values` as a flat list of TIFF (numerator, denominator) pairs."""
    return [part for value in values.ravel() for part in (round(value * 10**6), 10**6)]
