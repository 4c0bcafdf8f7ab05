"""Header fields of camera files that rawpy does not expose."""

from __future__ import annotations

import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rawdet.raw.io.camera.maker_notes import is_multiple_exposure
from rawdet.raw.io.decoder_isolation import open_tiff
from rawdet.raw.io.dng.tags import DngTags, read_dng_tags, read_tag_codes
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.utils.errors import wrap_errors

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PHASE_ONE_SIGNATURE = re.compile(rb"IIII.waR|MMMMRaw", re.DOTALL)

_SIGNATURE_BYTE_COUNT = 32

_PHOTOMETRIC_TAG = 262
_MAKE_TAG = 271
_DNG_VERSION_TAG = 50706
_PANASONIC_DATA_OFFSET_TAG = 280
_PANASONIC_FORMAT_TAG = 45

_CAMERA_MAKE_PATTERN = re.compile(
    "CANON|EPSON|FUJI|HASSELBLAD|IMACON|KODAK|LEAF|LEICA|MAMIYA|MINOLTA|NIKON|OLYMPUS|PENTAX"
    "|PHASE ONE|RICOH|SAMSUNG|SINAR|SONY"
)
# These limits are needed because the IFDs (image file directories) of a damaged file may loop.
_MAX_SUBIFD_COUNT = 16
_MAX_SUBIFD_DEPTH = 2

_GRAYSCALE_PHOTOMETRICS = (0, 1)
_RGB_PHOTOMETRIC = 2
_YCBCR_PHOTOMETRIC = 6
_RAW_PHOTOMETRICS = (32803, 34892)  # CFA and LinearRaw
_NIKON_COMPRESSION = 34713
_JPEG_XS_SIGNATURE = b"\xff\x10\xff\x50"
_LIBRAW_DNG_COMPRESSIONS = (1, 7, 8, 34892)

_DNG_CONVERTER = "Adobe DNG Converter, with compatibility set to Camera Raw 14 or earlier"
_UNSUPPORTED_CODECS = {52546: ("JPEG XL", _DNG_CONVERTER), 9: ("VC-5", "GoPro's gpr_tools")}


@dataclass
class CameraHeader:
    """Header fields of a camera file. A field has its default if the file does not specify it.

    Attributes:
        data_end_offset: the minimum file size in bytes. With `has_panasonic_blocks`, the size of
            the blocks must be added.
        pixel_count: the number of pixels in a DNG's raw image.
        frame_count: the number of full-resolution raw images in a DNG.
        unsupported_codec: the name of a codec that LibRaw cannot decode, and a tool that can.
        has_panasonic_blocks: whether the data is in Panasonic's format of fixed-size blocks.
        is_phase_one: whether the file is from a Phase One digital back.
        is_white_balanced: whether the camera has applied its white balance to the counts.
        is_linear_data_white_balanced: the same, but only if the file contains demosaiced data.
        is_grayscale_tiff: whether the file is an ordinary single-channel TIFF.
        is_rgb_tiff: whether the file is an RGB TIFF without a Make tag or SubIFDs.
        is_from_camera: whether the file is a DNG or a camera maker's TIFF-based RAW format.
        dng_tags: the tags of a DNG's raw image.
    """

    data_end_offset: int = 0
    pixel_count: int = 0
    frame_count: int = 1
    unsupported_codec: tuple[str, str] | None = None
    has_panasonic_blocks: bool = False
    is_phase_one: bool = False
    is_white_balanced: bool = False
    is_linear_data_white_balanced: bool = False
    is_grayscale_tiff: bool = False
    is_rgb_tiff: bool = False
    is_from_camera: bool = False
    dng_tags: DngTags | None = None


def read_camera_header(path: Path) -> CameraHeader:
    """Read the header of the file at `path`, which may be a frame path.

    Raises:
        RawError: if the file is a DNG with a damaged header.
    """
    header = CameraHeader()
    path, _ = split_frame_path(path)
    with path.open("rb") as file:
        first_bytes = file.read(_SIGNATURE_BYTE_COUNT)
        header.is_phase_one = bool(PHASE_ONE_SIGNATURE.search(first_bytes))
        header.is_white_balanced = is_multiple_exposure(file)
        is_dng = _is_dng(file, first_bytes)
    if is_dng:
        # Errors must propagate, or LibRaw would decode the file without its corrections.
        message = "damaged header; copy the file again from its source"
        with wrap_errors(path, message, Exception), open_tiff(path) as tiff:
            _read_dng_fields(header, tiff)
    else:
        # Many RAW formats are not valid TIFF, so only LibRaw can validate them.
        with suppress(Exception), open_tiff(path) as tiff:
            _read_vendor_fields(header, tiff)
    return header


def _is_dng(file: IO[bytes], first_bytes: bytes) -> bool:
    with suppress(struct.error, OSError, ValueError):
        return first_bytes.startswith(TIFF_SIGNATURES) and _DNG_VERSION_TAG in read_tag_codes(file)
    return False


def _get_camera_make(tiff: Any) -> str:
    return str(tiff.pages.first.tags.valueof(_MAKE_TAG, "")).upper()


def _list_page_tree(page: Any, max_depth: int = _MAX_SUBIFD_DEPTH) -> list[Any]:
    """Return `page` and its SubIFDs. Unreadable ones, such as a damaged preview, are skipped."""
    pages = [page]
    child_count = min(len(page.subifds or ()), _MAX_SUBIFD_COUNT) if max_depth else 0
    for index in range(child_count):
        with suppress(Exception):
            pages += _list_page_tree(page.pages[index], max_depth - 1)
    return pages


def _read_vendor_fields(header: CameraHeader, tiff: Any) -> None:
    """Fill in `header` from a TIFF-based file that is not a DNG."""
    first_page = tiff.pages.first
    make = _get_camera_make(tiff)
    is_grayscale = first_page.photometric in _GRAYSCALE_PHOTOMETRICS and (
        _PHOTOMETRIC_TAG in first_page.tags or not make
    )
    header.is_grayscale_tiff = is_grayscale and not first_page.subifds
    header.is_rgb_tiff = first_page.photometric == _RGB_PHOTOMETRIC and not (
        make or first_page.subifds
    )
    header.is_from_camera = bool(_CAMERA_MAKE_PATTERN.search(make)) and not header.is_grayscale_tiff
    if _PANASONIC_FORMAT_TAG in first_page.tags:
        header.data_end_offset = int(first_page.tags.valueof(_PANASONIC_DATA_OFFSET_TAG, 0))
        header.has_panasonic_blocks = first_page.tags.valueof(_PANASONIC_FORMAT_TAG) == 4
    for page in _list_page_tree(first_page):
        if make.startswith("NIKON") and page.compression == _NIKON_COMPRESSION:
            header.is_linear_data_white_balanced = True
            tiff.filehandle.seek(page.dataoffsets[0])
            if tiff.filehandle.read(4) == _JPEG_XS_SIGNATURE:
                header.unsupported_codec = ("Nikon High Efficiency (HE or HE*)", _DNG_CONVERTER)
        if (
            make.startswith("SONY")
            and page.photometric == _YCBCR_PHOTOMETRIC
            and page.bitspersample != 8
        ):
            header.is_linear_data_white_balanced = True


def _read_dng_fields(header: CameraHeader, tiff: Any) -> None:
    """Fill in `header` from the main raw image of a DNG."""
    page_trees = []
    for index in range(len(tiff.pages)):
        with suppress(Exception):
            page_trees.append(_list_page_tree(tiff.pages[index]))
    pages = [page for tree in page_trees for page in tree]
    raw_pages = [page for page in pages if page.photometric in _RAW_PHOTOMETRICS]
    # Previews, masks and enhanced copies have a nonzero subfile type.
    candidates = raw_pages or [page for page in pages if page.subfiletype == 0]
    if not candidates:
        raise ValueError("the file has no raw image")
    main_page = min(candidates, key=lambda page: (page.subfiletype != 0, -page.imagewidth))
    header.is_from_camera = True
    header.pixel_count = int(main_page.imagelength * main_page.imagewidth)
    segments = zip(main_page.dataoffsets, main_page.databytecounts, strict=True)
    header.data_end_offset = max(map(sum, segments))
    if main_page.compression not in _LIBRAW_DNG_COMPRESSIONS:
        unknown_codec = (f"method {int(main_page.compression)}", _DNG_CONVERTER)
        header.unsupported_codec = _UNSUPPORTED_CODECS.get(main_page.compression, unknown_codec)
    header.dng_tags = read_dng_tags(tiff, main_page)
    # A pixel-shift file from these makers stores four raw images of one frame.
    if not _get_camera_make(tiff).startswith(("PENTAX", "RICOH")):
        frame_offsets = {page.offset for page in raw_pages if page.subfiletype == 0}
        header.frame_count = sum(
            any(page.offset in frame_offsets for page in tree) for tree in page_trees
        )
