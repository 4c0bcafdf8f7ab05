"""Reader for TIFF mosaic files, with one page for each frame or for each color plane."""

from __future__ import annotations

import logging
import math
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

from rawdet.raw.cfa import RGB_LAYOUT
from rawdet.raw.frame import validate_frame_size
from rawdet.raw.io.decoder_isolation import filter_decoder_stderr, open_tiff
from rawdet.raw.io.mosaic.frame_reader import FrameReader, StoredFrame, format_truncation_message
from rawdet.raw.io.mosaic.planes import (
    get_mosaic_shape,
    infer_frame_count_and_shape,
    reject_channels_as_frames,
)
from rawdet.raw.sensor.config import Sensor
from rawdet.utils.errors import RawError

_PHOTOMETRIC_TAG = 262
_ORIENTATION_TAG = 274
_PHOTOMETRIC_WHITE_IS_ZERO = 0
_PHOTOMETRIC_PALETTE = 3
_COUNT_PHOTOMETRICS = (0, 1, 2, 34892)  # grayscale, RGB and LinearRaw
_OPENCV_COMPRESSIONS = (
    tifffile.COMPRESSION.NONE,
    tifffile.COMPRESSION.LZW,
    tifffile.COMPRESSION.JPEG,
    tifffile.COMPRESSION.ADOBE_DEFLATE,
    tifffile.COMPRESSION.PACKBITS,
    tifffile.COMPRESSION.DEFLATE,
)
_OPENCV_MAX_PAGE_BYTES = 2**31 - 2**24  # its buffer limit, less room for the IFD
_DECODING_TAG_NAMES = (
    "ImageWidth ImageLength BitsPerSample Compression FillOrder SamplesPerPixel RowsPerStrip "
    "PlanarConfiguration Predictor TileWidth TileLength SampleFormat"
).split()
_PACKED_BIT_DEPTHS = (10, 12, 14)
_MAX_THUMBNAIL_SIZE_RATIO = 0.25
# The coarsest file system timestamp. A second write within this interval may not change it.
_TIMESTAMP_RESOLUTION_SECONDS = 2


@dataclass(frozen=True)
class _PageIndex:
    """The locations of the full-size images in a TIFF file.

    Attributes:
        ifd_offsets: the byte offset of each image's IFD (image file directory). It has one entry
            if the other images follow the first one's data without IFDs, as in ImageJ stacks.
        complete_image_count: the number of leading images whose data is entirely in the file.
        declared_shape: the stack's axes according to the file's metadata, then one image's shape.
        image_ndim: the number of trailing axes of `declared_shape` that belong to one image.
        has_uniform_size: whether all images have the same number of values.
        is_truncated: whether a declared image is incomplete, or the chain of IFDs is broken.
    """

    ifd_offsets: Sequence[int]
    complete_image_count: int
    declared_shape: tuple[int, ...]
    image_ndim: int
    has_uniform_size: bool
    is_truncated: bool


def open_tiff_reader(path: Path, sensor: Sensor) -> FrameReader:
    """Return a reader for the TIFF mosaic file at `path`, which `sensor` describes."""
    stat = path.stat()
    if time.time() - stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS:
        page_index = _read_page_index_cached(
            path.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        )
    else:
        page_index = _read_page_index(path)
    stack_shape = page_index.declared_shape[: -page_index.image_ndim]
    image_shape = page_index.declared_shape[-page_index.image_ndim :]
    has_channel_pages = (
        sensor.layout == RGB_LAYOUT and stack_shape[-1:] == (3,) and len(image_shape) == 2
    )
    channel_axis = (3,) if has_channel_pages else ()
    validate_frame_size(path, *get_mosaic_shape(path, (*channel_axis, *image_shape), sensor))
    image_count = math.prod(stack_shape)
    declared_frame_count = image_count
    frame_shape = image_shape
    ambiguity_message = None
    if page_index.has_uniform_size:
        declared_frame_count, frame_shape, ambiguity_message = infer_frame_count_and_shape(
            path, page_index.declared_shape, sensor, has_page_axis=image_count > 1
        )
    images_per_frame = max(1, image_count // declared_frame_count)
    frame_count = page_index.complete_image_count * declared_frame_count // image_count
    if not frame_count:
        raise RawError(f"{path}: truncated or damaged TIFF; copy it again from its source")

    def read_frame(frame_index: int) -> StoredFrame:
        first_image_index = frame_index * image_count // declared_frame_count
        with open_tiff(path) as tiff:
            images = [
                _read_image(path, tiff, page_index, first_image_index + plane_index)
                for plane_index in range(images_per_frame)
            ]
        pixels, orientation = images[0]
        if images_per_frame > 1:
            pixels = np.stack([plane for plane, _ in images]).reshape(frame_shape)
        # tifffile writes a (4, H, W) array as one page with four samples per pixel.
        if declared_frame_count > image_count:
            pixels = pixels.reshape(-1, *frame_shape)[frame_index]
        return pixels, orientation

    error_message = None
    if page_index.is_truncated:
        error_message = format_truncation_message(path, frame_count)
    reader = FrameReader(frame_count, read_frame, error_message, ambiguity_message)
    if page_index.has_uniform_size:
        reject_channels_as_frames(path, page_index.declared_shape, reader, sensor)
    return reader


@lru_cache(maxsize=4096)
def _read_page_index_cached(path: Path, *_cache_key: int) -> _PageIndex:
    """Cache the index, since IFDs form a linked list that each frame would traverse again."""
    return _read_page_index(path)


def _read_page_index(path: Path) -> _PageIndex:
    with open_tiff(path) as tiff:
        last_page = tiff.pages.first
        page_records = []
        # After an error, `last_page` has a nonzero next-IFD pointer, which sets `is_truncated`.
        with suppress(tifffile.TiffFileError, struct.error):
            for last_page in (page.aspage() for page in tiff.pages):
                page_records.append(
                    (
                        last_page.offset,
                        last_page.size,
                        last_page.is_reduced or last_page.is_mask,
                        _is_page_complete(last_page),
                        last_page.samplesperpixel * np.max(last_page.bitspersample),
                    )
                )
        offsets, sizes, auxiliary_flags, complete_flags, pixel_bits = np.array(
            page_records, np.int64
        ).T
        image_page_indices = _select_frame_pages(path, sizes, auxiliary_flags != 0, pixel_bits)
        first_page = _read_page_at(tiff, offsets[image_page_indices[0]])
        complete_image_count = len(list(takewhile(bool, complete_flags[image_page_indices])))
        stack_shape = _get_declared_stack_shape(tiff, first_page)
        # `is_final`: the data is uncompressed and contiguous, so images can follow without IFDs.
        if len(image_page_indices) == 1 and math.prod(stack_shape) > 1 and first_page.is_final:
            data_byte_count = tiff.filehandle.size - first_page.dataoffsets[0]
            complete_image_count = min(data_byte_count // first_page.nbytes, math.prod(stack_shape))
        elif math.prod(stack_shape) < len(image_page_indices):
            stack_shape = (len(image_page_indices),)
        is_truncated = complete_image_count < math.prod(stack_shape)
        if not is_truncated:
            _, next_ifd_offset = _read_next_ifd_pointer(tiff, last_page)
            is_truncated = bool(next_ifd_offset)
        return _PageIndex(
            ifd_offsets=offsets[image_page_indices].tolist(),
            complete_image_count=complete_image_count,
            declared_shape=(*stack_shape, *first_page.shape),
            image_ndim=len(first_page.shape),
            has_uniform_size=not np.ptp(sizes[image_page_indices]),
            is_truncated=is_truncated,
        )


def _select_frame_pages(
    path: Path, sizes: np.ndarray, is_auxiliary: np.ndarray, pixel_bits: np.ndarray
) -> np.ndarray:
    """Return the indices of the pages that are not masks or thumbnails.

    Args:
        path: the file.
        sizes: each page's number of values.
        is_auxiliary: whether each page is flagged as a mask or a reduced image.
        pixel_bits: each page's bits per pixel, summed over its channels.
    """
    if is_auxiliary.all():
        return np.flatnonzero(sizes == sizes.max())
    largest_index = np.argmax(sizes * ~is_auxiliary)
    # Some writers do not flag thumbnails. A binned frame is small too, but has the same format.
    is_small = sizes <= _MAX_THUMBNAIL_SIZE_RATIO * sizes[largest_index]
    is_thumbnail = is_small & (pixel_bits != pixel_bits[largest_index])
    if len(thumbnail_indices := np.flatnonzero(is_thumbnail & ~is_auxiliary)):
        logging.getLogger(__name__).warning(
            "%s: skipped %d small page(s) of another pixel format as thumbnails, from page %d",
            path,
            len(thumbnail_indices),
            thumbnail_indices[0],
        )
    return np.flatnonzero(~is_auxiliary & ~is_thumbnail)


def _get_declared_stack_shape(tiff: Any, page: Any) -> tuple[int, ...]:
    """Return the stack's leading axes from ImageJ, MetaMorph or tifffile metadata."""
    if tiff.is_imagej:
        metadata = tiff.imagej_metadata
        image_count = int(metadata.get("images", 1))
        channel_count = metadata.get("channels")
        if channel_count in (3, 4) and image_count > channel_count and page.samplesperpixel == 1:
            return (image_count // channel_count, channel_count)
        return (image_count,)
    if tiff.is_stk:
        return (int(tiff.stk_metadata["NumberPlanes"]),)
    if description := page.shaped_description:
        shape = tuple(map(int, tifffile.tifffile.shaped_description_metadata(description)["shape"]))
        image_count = math.prod(shape) // page.size
        page_ndim = len(page.shape)
        return shape[:-page_ndim] if shape[-page_ndim:] == page.shape else (image_count,)
    return ()


def _read_page_at(tiff: Any, ifd_offset: int) -> Any:
    tiff.filehandle.seek(ifd_offset)
    return tifffile.TiffPage(tiff, index=0)


def _is_page_complete(page: Any) -> bool:
    end_offsets = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    return max(end_offsets, default=0) <= page.parent.filehandle.size


def _read_next_ifd_pointer(tiff: Any, page: Any) -> tuple[int, int | None]:
    """Return the byte offset of a page's next-IFD pointer, and its value (None if truncated)."""
    tiff_format = tiff.tiff
    file = tiff.filehandle
    file.seek(page.offset)
    (tag_count,) = struct.unpack(tiff_format.tagnoformat, file.read(tiff_format.tagnosize))
    pointer_offset = page.offset + tiff_format.tagnosize + tag_count * tiff_format.tagsize
    file.seek(pointer_offset)
    data = file.read(tiff_format.offsetsize)
    if len(data) != tiff_format.offsetsize:
        return pointer_offset, None
    return pointer_offset, struct.unpack(tiff_format.offsetformat, data)[0]


def _read_image(path: Path, tiff: Any, page_index: _PageIndex, image_index: int) -> StoredFrame:
    has_ifd = image_index < len(page_index.ifd_offsets)
    page = _read_page_at(tiff, page_index.ifd_offsets[image_index if has_ifd else 0])
    validate_frame_size(path, page.imagelength, page.imagewidth)
    if page.size > 4 * page.imagelength * page.imagewidth:
        raise RawError(f"{path}: has a page of shape {page.shape}, expected at most four channels")
    if not has_ifd:
        page.dataoffsets = tuple(offset + image_index * page.nbytes for offset in page.dataoffsets)
    return _decode_page(path, page), int(page.tags.valueof(_ORIENTATION_TAG, 1))


def _decode_page(path: Path, page: Any) -> np.ndarray:
    bits_per_sample = page.bitspersample
    is_inverted = _PHOTOMETRIC_TAG in page.tags and page.photometric == _PHOTOMETRIC_WHITE_IS_ZERO
    has_palette = page.photometric == _PHOTOMETRIC_PALETTE
    if has_palette or (is_inverted and page.dtype.kind != "u"):
        photometric_name = "Palette" if has_palette else "WhiteIsZero"
        raise RawError(
            f"{path}: PhotometricInterpretation={photometric_name} is not supported for dtype "
            f"{page.dtype}; save the counts as a BlackIsZero grayscale TIFF"
        )
    if page.photometric not in _COUNT_PHOTOMETRICS and page.samplesperpixel >= 3:
        name = getattr(page.photometric, "name", page.photometric)
        raise RawError(f"{path}: has the color space {name}, expected linear RGB")
    if bits_per_sample not in (8, 16, 32, 64, *_PACKED_BIT_DEPTHS):
        raise RawError(
            f"{path}: BitsPerSample must be 8, 10, 12, 14, 16, 32 or 64, got {bits_per_sample}"
        )
    # tifffile requires imagecodecs for other encodings, such as LZW, which OpenCV and image
    # editors write by default.
    if (
        page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.predictor < tifffile.PREDICTOR.FLOATINGPOINT
        and bits_per_sample % 8 == 0
    ):
        pixels = page.asarray()
    elif page.compression in _OPENCV_COMPRESSIONS:
        pixels = _decode_page_with_opencv(path, page)
    else:
        compression = getattr(page.compression, "name", page.compression)
        raise RawError(f"{path}: {compression} compression is not supported; save it with Deflate")
    return 2**bits_per_sample - 1 - pixels if is_inverted else pixels


def _extract_page(page: Any, is_rgb: bool) -> bytearray:
    """Return a single-page TIFF with the encoded data of `page`, since OpenCV cannot seek to one.

    It omits Orientation and WhiteIsZero, which OpenCV would apply: the sensor config describes the
    stored pixels.
    """
    byte_order = page.parent.byteorder
    file = page.parent.filehandle
    data = bytearray(8)  # the header

    def append_block(block: bytes) -> int:
        offset = len(data)
        data.extend(block + bytes(len(block) % 2))  # offsets are word-aligned
        return offset

    segment_offsets = []
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
        file.seek(offset)
        segment_offsets.append(append_block(file.read(byte_count)))
    segment_type = "Tile" if page.is_tiled else "Strip"
    values = {name: page.tags.valueof(name) for name in _DECODING_TAG_NAMES if name in page.tags}
    values |= {
        "PhotometricInterpretation": 2 if is_rgb else 1,  # RGB or BlackIsZero
        f"{segment_type}Offsets": segment_offsets,
        f"{segment_type}ByteCounts": page.databytecounts,
    }
    # Each entry is (tag code, data type, count, value or offset).
    entries = []
    for name, value in values.items():
        numbers = np.array(value, f"{byte_order}u4", ndmin=1)
        field = int(numbers[0]) if len(numbers) == 1 else append_block(numbers.tobytes())
        entries.append((tifffile.TIFF.TAGS[name], tifffile.DATATYPE.LONG, len(numbers), field))
    if tables := page.jpegtables:
        code = tifffile.TIFF.TAGS["JPEGTables"]
        entries.append((code, tifffile.DATATYPE.UNDEFINED, len(tables), append_block(tables)))
    ifd = b"".join(struct.pack(f"{byte_order}HHII", *entry) for entry in sorted(entries))
    ifd_offset = append_block(struct.pack(f"{byte_order}H", len(entries)) + ifd + bytes(4))
    signature = b"II" if byte_order == "<" else b"MM"
    struct.pack_into(f"{byte_order}2sHI", data, 0, signature, 42, ifd_offset)
    return data


def _decode_page_with_opencv(path: Path, page: Any) -> np.ndarray:
    is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB and page.shape[2:] == (3,)
    if page.samplesperpixel > 1 and not is_rgb:
        raise RawError(
            f"{path}: Compression={page.compression} with Predictor={page.predictor} and "
            f"BitsPerSample={page.bitspersample} requires one channel or interleaved RGB, "
            f"got shape {page.shape}; save it with Deflate"
        )
    if (byte_count := sum(page.databytecounts)) > _OPENCV_MAX_PAGE_BYTES:
        raise RawError(
            f"{path}: has a page of {byte_count} bytes; one of 2 GB must have 8, 16 or 32 bits per "
            "sample, and be uncompressed or use Deflate"
        )
    data = np.frombuffer(_extract_page(page, is_rgb), np.uint8)
    with filter_decoder_stderr():
        pixels = cv2.imdecode(data, cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.shape != page.shape:
        raise ValueError(
            f"OpenCV decoded the page to shape {getattr(pixels, 'shape', None)}, "
            f"expected {page.shape}"
        )
    if is_rgb:
        pixels = pixels[..., ::-1]  # OpenCV returns BGR
    if page.bitspersample in _PACKED_BIT_DEPTHS:
        return pixels >> (16 - page.bitspersample)  # OpenCV left-aligns them in 16 bits
    return pixels
