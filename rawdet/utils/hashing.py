"""Content hashes, used to reuse a stored result only if its inputs are unchanged."""

from __future__ import annotations

import hashlib

import xxhash

from rawdet.utils.errors import StrPath, wrap_errors


def compute_file_digest(path: StrPath) -> str:
    """Return the hexadecimal XXH3-128 digest of a file's content."""
    with wrap_errors(path), open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def compute_fingerprint(*values: object) -> str:
    """Return the hexadecimal XXH3-128 digest of `ascii(values)`.

    The `repr` of each value must include all of its content. It also includes class and field
    names, so renaming those invalidates stored fingerprints.
    """
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())
