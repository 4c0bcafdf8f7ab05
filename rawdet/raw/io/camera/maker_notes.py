"""The multiple-exposure flag in maker notes, which affects color and which rawpy omits."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import IO

_EXIF_IFD_TAG = 0x8769
_MAKER_NOTE_TAG = 0x927C
_DNG_PRIVATE_DATA_TAG = 0xC634
_NIKON_MULTIPLE_EXPOSURE_TAG = 0xB0
_PENTAX_SHOT_INFO_TAG = 0x205
_PENTAX_SHOT_INFO_SIZES_WITH_FLAG = range(11, 25)
_IFD_ENTRY_BYTE_COUNT = 12
_SIGNATURE_BYTE_COUNT = 10  # Nikon's TIFF header follows a signature of this length
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}


class _ImageFileDirectory:
    """A TIFF IFD at byte `ifd_offset`, whose value offsets are relative to `base_offset`."""

    def __init__(self, file: IO[bytes], byte_order: str, base_offset: int, ifd_offset: int) -> None:
        self.file = file
        self.byte_order = byte_order
        file.seek(ifd_offset)
        (entry_count,) = struct.unpack(byte_order + "H", file.read(2))
        entries = list(
            struct.iter_unpack(byte_order + "H2xII", file.read(_IFD_ENTRY_BYTE_COUNT * entry_count))
        )
        self.value_counts = {tag: count for tag, count, _ in entries}
        self.value_offsets = {tag: base_offset + offset for tag, _, offset in entries}

    def read_number(self, tag: int, struct_format: str) -> int:
        """Unpack one number with `struct_format` from `tag`'s value, which must exceed 4 bytes."""
        self.file.seek(self.value_offsets[tag])
        struct_format = self.byte_order + struct_format
        return struct.unpack(struct_format, self.file.read(struct.calcsize(struct_format)))[0]


def _read_first_ifd(file: IO[bytes], base_offset: int) -> _ImageFileDirectory:
    """Read the first IFD of the TIFF structure whose header is at byte `base_offset`."""
    file.seek(base_offset)
    byte_order = _BYTE_ORDERS[file.read(2)]
    (relative_offset,) = struct.unpack(byte_order + "2xI", file.read(6))
    return _ImageFileDirectory(file, byte_order, base_offset, base_offset + relative_offset)


def is_multiple_exposure(file: IO[bytes]) -> bool:
    """Return whether a Nikon or Pentax camera summed several exposures into `file`.

    These cameras apply white balance before summing. Canon cameras do too, but for them LibRaw
    already reports gains of 1.
    """
    with suppress(KeyError, struct.error):  # most files have none of these entries
        root_ifd = _read_first_ifd(file, 0)
        exif_ifd = _ImageFileDirectory(
            file, root_ifd.byte_order, 0, root_ifd.value_offsets[_EXIF_IFD_TAG]
        )
        note_offset = (
            exif_ifd.value_offsets.get(_MAKER_NOTE_TAG)
            or root_ifd.value_offsets[_DNG_PRIVATE_DATA_TAG]
        )
        file.seek(note_offset)
        signature = file.read(_SIGNATURE_BYTE_COUNT)
        if signature.startswith(b"Nikon\0\2"):
            note_ifd = _read_first_ifd(file, note_offset + _SIGNATURE_BYTE_COUNT)
            return note_ifd.read_number(_NIKON_MULTIPLE_EXPOSURE_TAG, "4xI") == 1
        for prefix, base_offset in ((b"AOC\0", 0), (b"PENTAX \0", note_offset)):
            if signature.startswith(prefix):
                byte_order = _BYTE_ORDERS.get(signature[len(prefix) :][:2], root_ifd.byte_order)
                ifd_offset = note_offset + len(prefix) + 2
                note_ifd = _ImageFileDirectory(file, byte_order, base_offset, ifd_offset)
                shot_info_size = note_ifd.value_counts[_PENTAX_SHOT_INFO_TAG]
                has_flag = shot_info_size in _PENTAX_SHOT_INFO_SIZES_WITH_FLAG
                return has_flag and bool(note_ifd.read_number(_PENTAX_SHOT_INFO_TAG, "10xB") & 1)
    return False
