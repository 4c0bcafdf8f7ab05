"""A PNG encoder based on ISA-L. Imaging libraries take five times as long, for a larger file."""

from __future__ import annotations

import struct

import numpy as np
from isal import isal_zlib

from rawdet.utils.concurrency import count_available_cores, prefetch_results

_ZLIB_HEADER = b"\x78\x01"
_BAND_BYTES = 1 << 21  # the uncompressed size of a band of rows that one thread compresses
_FILTER_UP = 2  # the PNG filter type that stores each byte minus the byte above it


def encode_png(image: np.ndarray) -> bytes:
    """Return the PNG file content of the (H, W, 3) uint8 RGB `image`."""
    height, width, _ = image.shape
    rows = image.reshape(height, -1)
    rows_per_band = max(1, _BAND_BYTES // (3 * width))

    def compress_band(top: int) -> tuple[np.ndarray, bytes]:
        band = rows[top : top + rows_per_band]
        scanlines = np.empty((len(band), 1 + 3 * width), np.uint8)
        scanlines[:, 0] = _FILTER_UP
        scanlines[0, 1:] = band[0] - rows[top - 1] if top else band[0]
        np.subtract(band[1:], band[:-1], out=scanlines[1:, 1:])
        # Byte-aligned raw deflate blocks can be concatenated into one zlib stream.
        compressor = isal_zlib.compressobj(1, wbits=-isal_zlib.MAX_WBITS)
        flush_mode = isal_zlib.Z_SYNC_FLUSH if top + rows_per_band < height else isal_zlib.Z_FINISH
        header = b"" if top else _ZLIB_HEADER
        data = header + compressor.compress(scanlines.data) + compressor.flush(flush_mode)
        return scanlines, _encode_chunk(b"IDAT", data)

    chunks = [_encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))]
    checksum = 1  # the initial value of Adler-32
    thread_count = min(count_available_cores(), 4)
    for scanlines, chunk in prefetch_results(
        compress_band, range(0, height, rows_per_band), thread_count
    ):
        checksum = isal_zlib.adler32(scanlines.data, checksum)
        chunks.append(chunk)
    chunks += [_encode_chunk(b"IDAT", struct.pack(">I", checksum)), _encode_chunk(b"IEND", b"")]
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks])


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)
