"""Downloads from the Hugging Face hub."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from rawdet.utils.errors import RawError

HUB_PREFIX = "hf://"


def parse_hub_name(name: str) -> str | None:
    """Return the repository "OWNER/NAME" of "hf://OWNER/NAME", or None for any other `name`."""
    match = re.fullmatch(f"{HUB_PREFIX}(.+)", name)
    return match[1] if match else None


def download_hub_files(repository: str, file_names: list[str]) -> Path:
    """Download files from the hub. The network is not used if all of them are cached.

    Args:
        repository: "OWNER/NAME".
        file_names: the files to download. Those absent from the repository are skipped.

    Returns:
        The local directory that contains the files.

    Raises:
        RawError: if the repository is not accessible, or the download fails.
    """
    from huggingface_hub import errors, snapshot_download  # slow to import

    try:
        with suppress(errors.LocalEntryNotFoundError):
            directory = Path(
                snapshot_download(repository, allow_patterns=file_names, local_files_only=True)
            )
            if all((directory / name).is_file() for name in file_names):
                return directory
        return Path(snapshot_download(repository, allow_patterns=file_names))
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise RawError(
            f"hf://{repository}: the Hugging Face hub has no such model that you can access; "
            "check OWNER/NAME, and set HF_TOKEN for a private one"
        ) from error
    except Exception as error:  # the client's errors differ between its versions
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RawError(
            f"hf://{repository}: cannot be downloaded from the Hugging Face hub ({reason}); check "
            "the name and the network, or fetch it on another machine and give its path"
        ) from error
