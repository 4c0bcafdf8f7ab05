"""Storage of temporal states beside a journal, so that an interrupted sequence resumes exactly."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.numpy
import xxhash

from rawdet.detectors.base import Detector
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.journal import (
    Journal,
    JournalRecord,
    decode_arrays,
    encode_arrays,
    serialize_arrays,
)

_STATE_TABLE = "temporal states"
_RETAINED_STATE_TABLE = "retained temporal states"
_SLOT_TABLE = "temporal state slots"
_SLOTS = ("0", "1")
_MAX_INLINE_BYTES = 8192
_MAX_RETAINED_STATE_COUNT = 8


class TemporalStateStore:
    """The temporal state after each frame, by the frame's journal key and fingerprint.

    A small state is appended to the journal. One that holds a merged frame overwrites the older of
    two files, so disk use is bounded and a kill during a write leaves the other file intact.

    Args:
        journal: the journal of `detector`.
        detector: converts the states to and from arrays.
    """

    def __init__(self, journal: Journal, detector: Detector) -> None:
        self._journal = journal
        self._detector = detector

    def has_state(self, key: str, fingerprint: str) -> bool:
        """Return whether `read_state` can return the state after this frame."""
        is_in_slot = (key, fingerprint) in self._initial_slot_data
        return is_in_slot or self._find_inline_record(key, fingerprint) is not None

    def read_state(self, key: str, fingerprint: str) -> dict[str, Any]:
        """Return the state after a frame for which `has_state` is true."""
        if record := self._find_inline_record(key, fingerprint):
            arrays = decode_arrays(self._journal.read_result(record))
        else:
            arrays = safetensors.numpy.load(self._initial_slot_data[key, fingerprint])
        return self._detector.deserialize_temporal_state(arrays)

    def write_state(self, key: str, fingerprint: str, state: dict[str, Any]) -> None:
        """Store the `state` after a frame. If it is large, only the last two are kept."""
        arrays = self._detector.serialize_temporal_state(state)
        if sum(array.nbytes for array in arrays.values()) <= _MAX_INLINE_BYTES:
            self._journal.append(_STATE_TABLE, key, fingerprint, encode_arrays(arrays))
            return
        _ = self._initial_slot_data  # a later sequence of this run may resume from it
        records = self._journal.get_records(_SLOT_TABLE)
        slot = min(_SLOTS, key=lambda slot: records[slot].offset if slot in records else -1)
        data = serialize_arrays(arrays)
        path = self._get_slot_path(slot)
        # Overwriting in place only dirties the page cache. Renaming or truncating forces a flush.
        with wrap_errors(path), path.open("r+b" if path.exists() else "wb") as file:
            file.write(data)
            file.truncate()
        digest = xxhash.xxh3_64_hexdigest(data)
        self._journal.append(_SLOT_TABLE, slot, fingerprint, frame_key=key, digest=digest)

    def retain_state(self, key: str, fingerprint: str, state: dict[str, Any]) -> None:
        """Like `write_state`, but keep even a large `state`, up to a small number of them."""
        is_full = len(self._journal.get_records(_RETAINED_STATE_TABLE)) >= _MAX_RETAINED_STATE_COUNT
        if not is_full and not self._find_inline_record(key, fingerprint):
            text = encode_arrays(self._detector.serialize_temporal_state(state))
            self._journal.append(_RETAINED_STATE_TABLE, key, fingerprint, text)

    def _find_inline_record(self, key: str, fingerprint: str) -> JournalRecord | None:
        record = self._journal.find_record(_STATE_TABLE, key, fingerprint)
        return record or self._journal.find_record(_RETAINED_STATE_TABLE, key, fingerprint)

    @cached_property
    def _initial_slot_data(self) -> dict[tuple[str, str], bytes]:
        """The content of each intact slot before the first write, by frame key and fingerprint."""
        contents = {}
        for slot in _SLOTS:
            record = self._journal.get_records(_SLOT_TABLE).get(slot)
            path = self._get_slot_path(slot)
            if record and path.exists():
                with wrap_errors(path):
                    data = path.read_bytes()
                if xxhash.xxh3_64_hexdigest(data) == record.metadata["digest"]:
                    contents[record.metadata["frame_key"], record.fingerprint] = data
        return contents

    def _get_slot_path(self, slot: str) -> Path:
        journal_path = self._journal.path
        path = journal_path.with_name(f"{journal_path.name.replace('journal', 'state')}-{slot}")
        if path.is_symlink():
            raise RawError(f"{path}: is a link, whose target rawdet would modify; delete it")
        return path
