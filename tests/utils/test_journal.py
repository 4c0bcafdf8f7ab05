"""Appending to a journal, and reading it after a kill or a full disk."""

import numpy as np
import pytest

from rawdet import RawError
from rawdet.utils.journal import Journal, decode_arrays, encode_arrays
from tests.support.output_safety import FILE_TOO_LARGE, limit_file_size


def read_results(directory, settings="model"):
    with Journal(directory, settings) as journal:
        records = journal.get_records("frames")
        return {key: journal.read_result(record) for key, record in records.items()}


def test_journal_returns_last_record_of_each_key_and_settings(tmp_path):
    with Journal(tmp_path, "model") as journal:
        journal.append("frames", "a\t\udcff\n", "old", 1)
        journal.append("frames", "b", "old", 2)
        journal.append("frames", "a\t\udcff\n", "new", ["\t"])
        journal.append("frames", "b", None)
        assert journal.find_record("frames", "a\t\udcff\n", "old") is None
    assert read_results(tmp_path) == {"a\t\udcff\n": ["\t"]}
    assert read_results(tmp_path, "other model") == {}


def test_journal_ignores_last_line_truncated_at_any_byte(tmp_path):
    with Journal(tmp_path, "model") as journal:
        journal.append("frames", "a", "fingerprint", 1)
        first_line_size = journal.path.stat().st_size
        journal.append("frames", "b", "fingerprint", 234)
    content = journal.path.read_bytes()
    for size in range(first_line_size, len(content) - 1):
        journal.path.write_bytes(content[:size])
        with Journal(tmp_path, "model") as journal:
            journal.append("frames", "c", "fingerprint", 5)
        assert read_results(tmp_path) == {"a": 1, "c": 5}


def test_journal_continues_after_full_disk(tmp_path):
    with Journal(tmp_path, "model") as journal:
        with limit_file_size(30), pytest.raises(RawError, match=FILE_TOO_LARGE):
            journal.append("frames", "a", "fingerprint", 1)
        journal.append("frames", "b", "fingerprint", 2)
        assert journal.read_result(journal.get_records("frames")["b"]) == 2
    assert read_results(tmp_path) == {"b": 2}


def test_journal_rejects_link(tmp_path):
    with Journal(tmp_path, "model") as journal:
        journal.path.unlink()
    journal.path.symlink_to(tmp_path / "user file")
    with pytest.raises(RawError, match="is a link"):
        Journal(tmp_path, "model")


def test_decode_arrays_restores_values_shapes_and_types():
    arrays = {"a": np.empty((0, 4)), "b": np.arange(6, dtype="f4").reshape(2, 3).T / 7}
    for name, array in decode_arrays(encode_arrays(arrays)).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
