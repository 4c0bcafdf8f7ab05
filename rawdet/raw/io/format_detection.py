"""Content-based detection of whether a file is a camera file or a mosaic file."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from rawdet.raw.io.camera.header import PHASE_ONE_SIGNATURE, TIFF_SIGNATURES, read_camera_header

_CAMERA_SIGNATURE = re.compile(
    rb"IIU\0|IIR[OS].\0\0\0|MMOR\0\0\0|II.{4}HEAPCCDR|II\*\0.{4}CR\x02|.{4}ftypcrx |FUJIFILM|\0MRM"
    rb"|DSC-Image|.{25}ARECOYK",
    re.DOTALL,
)
# A dump may start with these bytes by chance, or in a header that its sensor's `offset` skips.
_WEAK_SIGNATURE = re.compile(rb"BRCM|NOKIARAW|FOVb|PWAD|qkt[kn]|PXN\0|CI,\0")

# LibRaw identifies a headerless file by its size in bytes, and its table includes the sizes of
# common dumps, such as 1920×1080 at 16 bits. The sizes below match no common sensor mode.
_KODAK_SIZES = "2247168 3370752 4159302 4162462 6163328 6166488 9116448 12241200 12272756"
_CASIO_SIZES = (
    "1976352 2937856 3217760 4948608 6054400 6218368 7426656 7530816 7542528 7562048 7684000 "
    "7753344 7816704 9313536 10834368 10843712 10979200 12310144 12489984 15499264 18702336"
)
HEADERLESS_CAMERA_FILE_SIZES = frozenset(map(int, f"{_KODAK_SIZES} {_CASIO_SIZES}".split()))

# The sizes in bytes of the block that `raspistill --raw` appends, for the V1, V2 and HQ cameras.
_RASPBERRY_PI_BLOCK_SIZES = (6404096, 10270208, 18711040)


def has_raspberry_pi_raw_block(path: Path) -> bool:
    """Return whether the JPEG at `path` ends with a Raspberry Pi camera's mosaic."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        for block_size in _RASPBERRY_PI_BLOCK_SIZES:
            file.seek(-block_size, os.SEEK_END)  # raises `OSError` if the file is shorter
            if file.read(4) == b"BRCM":
                return True
    return False


def is_camera_file(path: Path, first_bytes: bytes, has_sensor_config: bool) -> bool:
    """Return whether LibRaw should decode the file.

    Args:
        path: the file.
        first_bytes: the first 32 bytes of the file.
        has_sensor_config: whether a sensor config applies to the file. If so, a file with
            ambiguous content is treated as a mosaic file.
    """
    if _CAMERA_SIGNATURE.match(first_bytes) or PHASE_ONE_SIGNATURE.search(first_bytes):
        return True
    if first_bytes.startswith(TIFF_SIGNATURES):
        header = read_camera_header(path)
        return (
            header.is_from_camera
            if has_sensor_config
            else not (header.is_grayscale_tiff or header.is_rgb_tiff)
        )
    if has_sensor_config:
        return False
    if _WEAK_SIGNATURE.match(first_bytes):
        return True
    return path.stat().st_size in HEADERLESS_CAMERA_FILE_SIZES
