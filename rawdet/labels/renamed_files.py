"""Recover the names that images had before Label Studio or Roboflow renamed them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from rawdet.labels.file_index import FileIndex


class OriginalName(NamedTuple):
    """An image's name without the parts that a labeling tool added.

    Attributes:
        name: the recovered name.
        sanitizer: the tool's irreversible replacement of special characters, if it applied one.
    """

    name: str
    sanitizer: Callable[[str], str] | None = None


def _sanitize_like_roboflow(stem: str) -> str:
    """Replace each run of special characters in `stem`, which must be lowercase, with "-"."""
    return re.sub(r"[^a-z0-9_]+", "-", stem)


def _sanitize_like_label_studio(stem: str) -> str:
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


_ROBOFLOW_PATTERN = re.compile(
    r"(?P<stem>.+?)(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.(?P<hash>[0-9a-z]{20,32})(?P<suffix>\.\w+)?",
    re.IGNORECASE,
)
# The empty `suffix` group gives all patterns the same named groups.
_LABEL_STUDIO_DOWNLOAD_PATTERN = re.compile(r"(?P<hash>[0-9a-f]{8})__(?P<stem>.+)(?P<suffix>)")
_LABEL_STUDIO_UPLOAD_PATTERN = re.compile(r"(?P<hash>[0-9a-f]{8})-(?P<stem>.+)(?P<suffix>)")
_RENAMING_SCHEMES = (
    (_ROBOFLOW_PATTERN, _sanitize_like_roboflow),
    (_LABEL_STUDIO_DOWNLOAD_PATTERN, None),
    (_LABEL_STUDIO_UPLOAD_PATTERN, _sanitize_like_label_studio),
)
_LOCAL_FILES_URL = "/data/local-files/?d="


def is_roboflow_name(name: str) -> bool:
    """Return whether the base name `name` has Roboflow's form, `STEM_jpg.rf.HASH.jpg`."""
    return bool(_ROBOFLOW_PATTERN.fullmatch(name))


def recover_original_names(names: Sequence[str], file_index: FileIndex) -> list[OriginalName]:
    """Remove from `names` the hashes that Roboflow and Label Studio add.

    A renaming scheme is skipped if a file in `file_index` has one of the hashed stems. A Label
    Studio scheme is also skipped if all matched hashes are decimal, and thus probably dates:
    `20240101-a.jpg` must not match `a.dng` when `20240101-a.dng` is missing.

    Args:
        names: all image names of one split.
        file_index: the files that the names will be matched to.

    Returns:
        The original name of each of `names`.
    """
    originals = [
        OriginalName(
            unquote(name.partition(_LOCAL_FILES_URL)[2]) if _LOCAL_FILES_URL in name else name
        )
        for name in names
    ]
    for pattern, sanitizer in _RENAMING_SCHEMES:
        base_names = [re.split(r"[/\\]", original.name)[-1] for original in originals]
        matches = {
            index: match
            for index, base_name in enumerate(base_names)
            if (match := pattern.fullmatch(base_name))
        }
        all_hashes_are_decimal = pattern is not _ROBOFLOW_PATTERN and all(
            match["hash"].isdecimal() for match in matches.values()
        )
        if all_hashes_are_decimal or any(
            file_index.find_by_stem(match[0]) for match in matches.values()
        ):
            continue
        for index, match in matches.items():
            # The directories are dropped, because the tool created them.
            name = match["stem"] + (match["suffix"] or "")
            originals[index] = OriginalName(name, originals[index].sanitizer or sanitizer)
    return originals
