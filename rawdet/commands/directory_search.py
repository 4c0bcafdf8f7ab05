"""Searching a directory for frames, and telling them from the other files in it."""

from __future__ import annotations

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from PIL import Image

from rawdet.raw.io.camera.header import read_camera_header
from rawdet.raw.io.format_detection import has_raspberry_pi_raw_block
from rawdet.raw.io.reader import CAMERA_SUFFIXES, MOSAIC_IMAGE_SUFFIXES, MOSAIC_SUFFIXES
from rawdet.raw.sensor.config import has_mosaic_sensor_config
from rawdet.utils.errors import RawError
from rawdet.utils.output_directory import OutputDirectory

_logger = logging.getLogger(__name__)

# All names are lowercase. Operating systems keep deleted files and thumbnails in these directories.
_EXCLUDED_DIRECTORY_NAMES = frozenset(
    ("$recycle.bin", "recycler", "system volume information", "__macosx", "@eadir", "lost+found")
)
_CAMERA_DIRECTORY_NAMES = frozenset(
    "avchd avf_info camset canonmsc eosmisc ffdb m4root pana_grp xdroot".split()
)
# These names are common, so they denote a camera's directory only if it is next to DCIM.
_CARD_ROOT_DIRECTORY_NAMES = frozenset("database log misc ml ncfl nikon private sony upd".split())
_CAMERA_FILE_PATTERN = re.compile(r"nc_fllst\.dat|nc(set|menu)\w*\.bin|fly\d+\.dat")
_JPEG_SUFFIXES = frozenset({".jpg", ".jpeg"})
_GENERIC_BINARY_SUFFIXES = frozenset({".bin", ".dat"})
_NON_FRAME_SUFFIXES = frozenset(
    f".{name}"
    for names in (
        "gif heic heif hif jpe jpeg jpg lrf lrv m4v mov mp4 mts thm wav webp",  # processed media
        "cache csv html json jsonl log md names pdf py sh txt xml yaml yml",  # labels, documents
        "onnx pt pth safetensors",  # models
        "aae bk ctg db dop dsc inf ini pp3 sav srt url xmp",  # sidecars and indexes
    )
    for name in names.split()
)
# The commands that write PNG images. The images that `simulate` writes are frames.
_IMAGE_OWNER_TAGS = ("render", "eval", "compare", "inspect", "demo")
_HIGH_BIT_DEPTH_GRAY_MODES = ("I", "I;16", "I;16B", "I;16L", "F")  # of Pillow


class DirectorySearch:
    """Lists the RAW files under directories, reading each output directory's manifest once.

    Args:
        has_explicit_sensor: Whether a sensor config was given, which applies to every mosaic file.
    """

    def __init__(self, has_explicit_sensor: bool) -> None:
        self._has_explicit_sensor = has_explicit_sensor
        self._output_names_by_directory: dict[Path, set[str]] = {}
        self._skipped_images: list[Path] = []
        self._skipped_previews: list[Path] = []
        self._skipped_card_files: list[Path] = []
        self._unrecognized_files: list[Path] = []

    def list_raw_files(self, directory: Path) -> list[Path]:
        """Return the RAW files under `directory`, sorted.

        A mosaic file without a sensor config and an unreadable directory are listed too, so that
        reading them reports the error. Processed images, and a memory card's binary files next to
        DCIM, are listed only if there is nothing else.

        Raises:
            RawError: There is no such file.
        """
        raw_files: list[Path] = []
        processed_images: list[Path] = []
        card_files = []
        unrecognized_files = []
        unreadable_directories: list[Path] = []
        for file in sorted(_walk_files(directory, unreadable_directories), key=attrgetter("parts")):
            suffix = file.suffix.lower()
            if suffix in _JPEG_SUFFIXES and has_raspberry_pi_raw_block(file):
                raw_files.append(file)
            elif suffix in _NON_FRAME_SUFFIXES or _is_camera_system_file(file, directory):
                continue
            elif suffix in _GENERIC_BINARY_SUFFIXES and self._is_card_root_file(file):
                card_files.append(file)
            elif suffix in MOSAIC_IMAGE_SUFFIXES:
                if not self._is_rawdet_output(file):
                    (raw_files if self._is_raw_image(file) else processed_images).append(file)
            elif suffix in CAMERA_SUFFIXES or suffix in MOSAIC_SUFFIXES:
                raw_files.append(file)
            else:
                unrecognized_files.append(file)
        # Industrial camera software saves a processed BMP next to each dump.
        other_stems = {file.with_suffix("") for file in raw_files if not _is_bmp(file)}
        previews = {
            file for file in raw_files if _is_bmp(file) and file.with_suffix("") in other_stems
        }
        raw_files = [file for file in raw_files if file not in previews]
        self._skipped_previews += sorted(previews)
        if raw_files:
            self._skipped_images += processed_images
            self._skipped_card_files += card_files
        files = (raw_files or processed_images + card_files) + unreadable_directories
        if not files:
            hint = f"; {_describe_unrecognized(unrecognized_files)}" if unrecognized_files else ""
            raise RawError(f"{directory}: contains no RAW files{hint}")
        self._unrecognized_files += unrecognized_files
        return files

    def log_skipped_files(self, input_files: list[Path]) -> None:
        """Log a summary of the skipped files that may be frames, except those in `input_files`."""
        input_paths = set(map(os.path.abspath, input_files))
        images, previews, card_files, unrecognized_files = (
            [file for file in dict.fromkeys(files) if os.path.abspath(file) not in input_paths]
            for files in (
                self._skipped_images,
                self._skipped_previews,
                self._skipped_card_files,
                self._unrecognized_files,
            )
        )
        if images:
            _logger.warning(
                "rawdet: skipped 8-bit or color images without a sensor config (%s); if they are "
                "frames, put a sensor.yaml in their directory",
                _summarize_paths(images),
            )
        if previews:
            _logger.warning(
                "rawdet: skipped BMP files with the stem of a RAW file (%s); if they are frames, "
                "give their paths",
                _summarize_paths(previews),
            )
        if card_files:
            _logger.warning(
                "rawdet: skipped a memory card's binary files next to DCIM (%s); if they are "
                "frames, put a sensor.yaml in their directory",
                _summarize_paths(card_files),
            )
        if unrecognized_files:
            _logger.warning("rawdet: %s", _describe_unrecognized(unrecognized_files))

    def _is_card_root_file(self, file: Path) -> bool:
        """Return whether `file` has no sensor config, and is next to a memory card's DCIM.

        Firmware updates and settings are stored there, under names that vary by camera.
        """
        return _is_card_root(file.parent) and not (
            self._has_explicit_sensor or has_mosaic_sensor_config(file)
        )

    def _is_raw_image(self, file: Path) -> bool:
        """Return whether an image has a sensor config, camera metadata or a mosaic's pixel type."""
        if self._has_explicit_sensor or has_mosaic_sensor_config(file):
            return True
        try:
            return read_camera_header(file).is_from_camera or _is_high_bit_depth_gray(file)
        except (RawError, OSError):
            return True  # reading it as a frame reports the error

    def _is_rawdet_output(self, file: Path) -> bool:
        """Return whether the manifest in the directory of `file` lists it as a processed image."""
        directory = file.parent
        if directory not in self._output_names_by_directory:
            self._output_names_by_directory[directory] = _read_output_names(directory)
        return file.name in self._output_names_by_directory[directory]


def _walk_files(root: Path, unreadable_directories: list[Path]) -> Iterator[Path]:
    """Yield the visible files under `root`, following links, and record what cannot be listed."""
    visited_paths = set()
    for directory, subdirectories, file_names in os.walk(
        root,
        onerror=lambda error: unreadable_directories.append(Path(error.filename)),
        followlinks=True,
    ):
        real_path = os.path.realpath(directory)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and name.lower() not in _EXCLUDED_DIRECTORY_NAMES
        )
        yield from (Path(directory, name) for name in file_names if not name.startswith("."))


def _read_output_names(directory: Path) -> set[str]:
    """Return the names that the manifest of `directory` records with `_IMAGE_OWNER_TAGS`."""
    output_directory = OutputDirectory(directory, _IMAGE_OWNER_TAGS[0])
    names: set[str] = set()
    for owner_tag in _IMAGE_OWNER_TAGS:
        output_directory.owner_tag = owner_tag  # a new instance would parse the manifest again
        names.update(output_directory.list_recorded_names())
    return names


def _is_bmp(file: Path) -> bool:
    return file.suffix.lower() == ".bmp"


def _is_camera_system_file(file: Path, root: Path) -> bool:
    """Return whether `file`, under the searched `root`, is a camera's index, log or settings."""
    suffix = file.suffix.lower()
    is_frame_suffix = suffix in CAMERA_SUFFIXES or suffix in MOSAIC_SUFFIXES
    if is_frame_suffix and suffix not in _GENERIC_BINARY_SUFFIXES:
        return False
    has_system_path = _CAMERA_FILE_PATTERN.fullmatch(file.name.lower()) or any(
        _is_camera_system_directory(root / parent) for parent in file.relative_to(root).parents[:-1]
    )
    return bool(has_system_path) and not has_mosaic_sensor_config(file)


def _is_camera_system_directory(directory: Path) -> bool:
    name = directory.name.lower()
    return name in _CAMERA_DIRECTORY_NAMES or (
        name in _CARD_ROOT_DIRECTORY_NAMES and _is_card_root(directory.parent)
    )


def _is_card_root(directory: Path) -> bool:
    return any(os.path.isdir(directory / name) for name in ("DCIM", "dcim"))


def _is_high_bit_depth_gray(file: Path) -> bool:
    """Return whether an image's header declares one channel of more than 8 bits."""
    # Pillow raises many types for a damaged header, and warns about large images.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), Image.open(file) as image:
        return image.mode in _HIGH_BIT_DEPTH_GRAY_MODES
    return False


def _describe_unrecognized(files: list[Path]) -> str:
    return (
        f"skipped files with an unrecognized extension ({_summarize_paths(files)}); if they are "
        "frames, give their paths instead of the directory"
    )


def _summarize_paths(files: list[Path]) -> str:
    """Return the first file of each of the first few directories, and the number of others."""
    first_file_by_directory: dict[Path, Path] = {}
    for file in files:
        first_file_by_directory.setdefault(file.parent, file)
    examples = list(first_file_by_directory.values())[:3]
    remaining_count = len(files) - len(examples)
    return ", ".join(map(str, examples)) + (f" and {remaining_count} more" * (remaining_count > 0))
