"""Reading the preview image that a camera embeds in its RAW file."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import rawpy
from PIL import Image

from rawdet.raw.io.camera.libraw import open_libraw_file
from rawdet.raw.io.decoder_isolation import filter_decoder_stderr


def read_embedded_preview(path: Path, min_length: int) -> np.ndarray | None:
    """Return the upright (H, W) uint8 luminance of a file's preview, without decoding the mosaic.

    Args:
        path: a camera file.
        min_length: a JPEG is decoded at reduced scale while both sides keep this many pixels.

    Returns:
        None if the file has no readable preview.
    """
    try:
        with rawpy.RawPy() as raw, filter_decoder_stderr():
            open_libraw_file(raw, path)
            flip = raw.sizes.flip
            thumbnail = raw.extract_thumb()
        image: Image.Image
        if isinstance(thumbnail.data, bytes):
            image = Image.open(io.BytesIO(thumbnail.data))
            image.draft("L", (min_length, min_length))
        else:
            image = Image.fromarray(thumbnail.data.squeeze())
        luminance = np.asarray(image.convert("L"))
    except (rawpy.LibRawError, Image.DecompressionBombError, OSError, RuntimeError, ValueError):
        return None
    # LibRaw's bits: 1 mirrors the columns, 2 mirrors the rows, and then 4 transposes.
    luminance = luminance[:: -1 if flip & 2 else 1, :: -1 if flip & 1 else 1]
    return np.ascontiguousarray(luminance.T if flip & 4 else luminance)
