"""Decoder for floating-point DNG data.

rawpy quantizes such data to 14 bits, which loses the shadows of an HDR merge.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from rawdet.raw.frame import subsample_to_mosaic
from rawdet.raw.io.decoder_isolation import open_tiff

_COMPRESSION_NONE = 1
_ROWS_PER_BAND = 64  # limits memory use, since one strip may be the entire image
_READ_CHUNK_BYTES = 1 << 20
# For each Predictor tag value, the distance in pixels from a byte to the byte that predicts it.
_PREDICTOR_DISTANCES = {3: 1, 34894: 2, 34895: 4}


def read_float_image(path: Path, page_offset: int, site_channels: np.ndarray | None) -> np.ndarray:
    """Read a floating-point DNG image as a mosaic.

    Args:
        path: the DNG file.
        page_offset: the byte offset of the image's IFD (image file directory).
        site_channels: (2, 2) index of the plane to keep at each site, or None for plane 0.

    Returns:
        (H, W, 1) float32. NaN and -inf become 0, and +inf becomes the maximum finite value.
    """
    if site_channels is None:
        site_channels = np.zeros((2, 2), int)
    with open_tiff(path) as tiff:
        tiff.filehandle.seek(page_offset)
        page = tifffile.TiffPage(tiff, 0)
        height = page.imagelength
        width = page.imagewidth
        # A strip is treated as a tile of full width.
        tile_height = page.tilelength or page.rowsperstrip
        tile_width = page.tilewidth or width
        origins = itertools.product(range(0, height, tile_height), range(0, width, tile_width))
        tiles = zip(origins, page.dataoffsets, page.databytecounts, strict=True)
        image = np.empty((height, width, 1), np.float32)
        max_value = 0.0
        for (y, x), offset, byte_count in tiles:
            tiff.filehandle.seek(offset)
            row_count = min(tile_height, height - y)
            for band in _iterate_bands(tiff, page, byte_count, row_count, tile_width):
                band = band[:, : width - x]
                max_value = float(np.max(band, where=band < np.inf, initial=max_value))
                mosaic = subsample_to_mosaic(band, np.roll(site_channels, (y, x), (0, 1)))
                image[y : y + len(band), x : x + tile_width, 0] = mosaic
                y += len(band)
    for top in range(0, height, _ROWS_PER_BAND):
        np.nan_to_num(image[top : top + _ROWS_PER_BAND], copy=False, posinf=max_value, neginf=0)
    return image


def _iterate_bands(
    tiff: Any, page: Any, unread_bytes: int, row_count: int, width: int
) -> Iterator[np.ndarray]:
    """Yield (rows, width, samples) bands of the strip or tile at the file's current position."""
    sample_count = page.samplesperpixel
    sample_bytes = page.bitspersample // 8
    inflater = None if page.compression == _COMPRESSION_NONE else zlib.decompressobj()
    for top in range(0, row_count, _ROWS_PER_BAND):
        band_height = min(_ROWS_PER_BAND, row_count - top)
        band_bytes = band_height * width * sample_count * sample_bytes
        data = bytearray()
        while missing_bytes := band_bytes - len(data):
            chunk = inflater.unconsumed_tail if inflater else b""
            if not chunk:
                read_size = _READ_CHUNK_BYTES if inflater else missing_bytes
                chunk = tiff.filehandle.read(min(unread_bytes, read_size))
                unread_bytes -= len(chunk)
            decoded = inflater.decompress(chunk, missing_bytes) if inflater else chunk
            if not decoded and (not chunk or (inflater and inflater.eof)):
                raise ValueError(f"a strip or tile is too short by at least {missing_bytes} bytes")
            data += decoded
        rows = np.frombuffer(data, np.uint8).reshape(band_height, -1)
        if distance := _PREDICTOR_DISTANCES.get(page.predictor):
            # A row is delta-coded, and stores every sample's first byte, then every second byte.
            summed = rows.reshape(band_height, -1, distance * sample_count).cumsum(1, np.uint8)
            big_endian_bytes = summed.reshape(band_height, sample_bytes, -1).swapaxes(1, 2)
        else:
            big_endian_bytes = rows.reshape(band_height, -1, sample_bytes)
            if tiff.byteorder == "<":
                big_endian_bytes = big_endian_bytes[..., ::-1]
        yield _decode_floats(big_endian_bytes).reshape(band_height, width, sample_count)


def _decode_floats(big_endian_bytes: np.ndarray) -> np.ndarray:
    """Convert (..., N) bytes to floats, where N is 2, 3 or 4."""
    sample_bytes = big_endian_bytes.shape[-1]
    if sample_bytes != 3:
        return np.ascontiguousarray(big_endian_bytes).view(f">f{sample_bytes}")
    # A 24-bit float has 1 sign bit, 7 exponent bits with a bias of 63, and 16 mantissa bits.
    sign_and_exponent, high_byte, low_byte = np.moveaxis(big_endian_bytes, -1, 0).astype(np.int32)
    exponent = sign_and_exponent & 0x7F
    significand = (high_byte << 8 | low_byte) / 2**16 + (exponent > 0)
    magnitude = np.ldexp(significand, np.maximum(exponent, 1) - 63)
    return np.where(sign_and_exponent & 0x80, -magnitude, magnitude)
