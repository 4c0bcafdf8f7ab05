"""Downloading and caching the files that a config specifies by URL."""

from __future__ import annotations

import os
import re

from detectron2.utils.file_io import Detectron2Handler, PathManager
from iopath.common.file_io import get_cache_dir

from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_fingerprint

_MODEL_ZOO_URL = Detectron2Handler.S3_DETECTRON2_PREFIX


def download_file(url: str, setting_name: str) -> str:
    """Download a file unless it is cached, and return its local path.

    Args:
        url: any URL that Detectron2's `PathManager` supports, including "detectron2://...".
        setting_name: the key or option that accepts a local path instead, for the error message.

    Raises:
        RawError: if `url` contains a ".." segment, or if the download fails.
    """
    resolved_url = url.replace("detectron2://", _MODEL_ZOO_URL)
    # iopath derives the cache path from the URL's path, so ".." would escape the cache directory.
    if ".." in re.split(r"[/\\]", url):
        raise RawError(f"{resolved_url}: a URL must not contain '..'; use the file's direct URL")
    is_web_url = url.startswith(("http://", "https://", "ftp://"))
    try:
        if resolved_url.startswith(_MODEL_ZOO_URL) or not is_web_url:
            return PathManager.get_local_path(url)  # shares Detectron2's cache
        # iopath's cache key omits the host, so each URL gets a separate directory.
        cache_directory = os.path.join(get_cache_dir(), f"url-{compute_fingerprint(url)}")
        # Raise here on failure, because iopath would fall back to a shared temporary directory.
        os.makedirs(cache_directory, exist_ok=True)
        return PathManager.get_local_path(url, cache_dir=cache_directory)
    except Exception as error:  # each path handler raises different exception types
        raise RawError(
            f"{resolved_url}: cannot be downloaded; download it on a machine with network access "
            f"and give its path ({setting_name})"
        ) from error
