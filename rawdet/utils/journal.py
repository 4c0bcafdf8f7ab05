"""An append-only file of finished results, from which an interrupted command resumes.

A line has three tab-separated fields: a checksum, a JSON header and a JSON result. Only each
record's key, fingerprint and offset are kept in memory. A line that a kill or a full disk truncated
is ignored.
"""

from __future__ import annotations

import base64
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
import xxhash

from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint

_FORMAT_VERSION = 1


class JournalRecord(NamedTuple):
    """The location of a result.

    Attributes:
        fingerprint: a hash of the inputs from which the result was computed.
        offset: the position of the header in the journal, in bytes.
        journal: the journal that contains the result.
    """

    fingerprint: str
    offset: int
    journal: Journal

    @property
    def metadata(self) -> dict[str, Any]:
        """A few JSON values that are needed without the result. Each access reads the journal."""
        return self.journal.read_metadata(self)


class Journal:
    """A context manager that stores results by table and key. The last record of a key applies.

    Only one process may append at a time; see `lock_output_directory`.

    Args:
        directory: an existing directory.
        *settings: all that every result depends on, as for `compute_fingerprint`. Other settings
            select another journal file.

    Attributes:
        path: the journal file.
    """

    def __init__(self, directory: Path, *settings: object) -> None:
        fingerprint = compute_fingerprint(_FORMAT_VERSION, *settings)
        self.path = directory / f".rawdet-journal-{fingerprint}"
        self._tables: dict[str, dict[str, JournalRecord]] = defaultdict(dict)
        self._needs_newline = False
        if self.path.is_symlink():
            raise RawError(f"{self.path}: is a link, whose target rawdet would modify; delete it")
        with wrap_errors(self.path):
            self._writer = self.path.open("ab", buffering=0)
            self._reader = self.path.open("rb")
            offset = 0
            for line in self._reader:
                self._index_line(line, offset)
                offset += len(line)
                self._needs_newline = not line.endswith(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._reader.close()
        self._writer.close()

    def get_records(self, table: str) -> Mapping[str, JournalRecord]:
        """Return the records of `table` by key, in the order in which the keys first appeared."""
        return self._tables[table]

    def find_record(self, table: str, key: str, fingerprint: str | None) -> JournalRecord | None:
        """Return the record of `key` in `table`, or None unless it has this `fingerprint`."""
        record = self._tables[table].get(key)
        return record if record and record.fingerprint == fingerprint else None

    def read_metadata(self, record: JournalRecord) -> dict[str, Any]:
        """Return `record.metadata`."""
        metadata: dict[str, Any] = json.loads(self._read_fields(record)[0])[3]
        return metadata

    def read_result_json(self, record: JournalRecord) -> str:
        """Return the result of `record` as one line of JSON, without a newline."""
        return self._read_fields(record)[1]

    def _read_fields(self, record: JournalRecord) -> list[str]:
        """Return the JSON of the header and of the result."""
        try:
            self._reader.seek(record.offset)
            return self._reader.readline().rstrip(b"\n").decode().split("\t", 1)
        except OSError as error:  # `wrap_errors` would double the time of this method
            raise RawError(f"{self.path}: {error.strerror or error}") from error

    def read_result(self, record: JournalRecord) -> Any:
        """Return the result of `record`."""
        return json.loads(self.read_result_json(record))

    def append(
        self, table: str, key: str, fingerprint: str | None, result: Any = None, **metadata: Any
    ) -> None:
        """Write a record. It survives a kill of the process once this returns.

        Args:
            table: the type of the record, such as "frames".
            key: identifies the record within `table`.
            fingerprint: as in `JournalRecord`. None deletes the record of `key`.
            result: any JSON value.
            **metadata: as in `JournalRecord`.
        """
        content = f"{json.dumps([table, key, fingerprint, metadata])}\t{json.dumps(result)}"
        line = _compute_checksum(content.encode()) + f"\t{content}\n".encode()
        data = b"\n" + line if self._needs_newline else line
        self._needs_newline = True  # until the line is complete
        with wrap_errors(self.path):
            while data:
                data = data[self._writer.write(data) :]
            self._needs_newline = False
            self._index_line(line, self._writer.seek(0, os.SEEK_END) - len(line))

    def _index_line(self, line: bytes, offset: int) -> None:
        checksum, _, content = line.rstrip(b"\n").partition(b"\t")
        if checksum != _compute_checksum(content):
            return
        header = content[: content.find(b"\t")]
        table, key, fingerprint, _ = json.loads(header.decode())
        if fingerprint is None:
            self._tables[table].pop(key, None)
        else:
            self._tables[table][key] = JournalRecord(fingerprint, offset + len(checksum) + 1, self)


def _compute_checksum(content: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(content).encode()


def serialize_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return named arrays in the safetensors format."""
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous_arrays)


def encode_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    """Encode named arrays as a string for a journal, with their exact values and types."""
    return base64.b64encode(serialize_arrays(arrays)).decode()


def decode_arrays(text: str) -> dict[str, np.ndarray]:
    """Invert `encode_arrays`."""
    return safetensors.numpy.load(base64.b64decode(text))


@cache
def compute_code_fingerprint() -> str:
    """Hash rawdet's source and bundled weights, which can change within a version."""
    paths = sorted(Path(__file__).parents[1].rglob("*"))
    return compute_fingerprint(
        [compute_file_digest(path) for path in paths if path.suffix in (".py", ".safetensors")]
    )
