"""Deduplicating identical files with hard links."""

import errno
from pathlib import Path

from rawdet.utils.hard_links import deduplicate_file
from rawdet.utils.hashing import compute_file_digest


def store_file(path, content=b"weights"):
    path.write_bytes(content)
    deduplicate_file(path, compute_file_digest(path), path.parent / "index")
    return path


def test_identical_files_share_one_read_only_inode(tmp_path):
    first, second = store_file(tmp_path / "a"), store_file(tmp_path / "b")
    assert first.samefile(second)
    assert not second.stat().st_mode & 0o222
    assert not store_file(tmp_path / "other", b"other").samefile(first)
    first.unlink()
    assert store_file(tmp_path / "c").samefile(second)
    assert second.read_bytes() == b"weights"


def test_edited_file_is_not_linked(tmp_path):
    first = store_file(tmp_path / "a")
    mode = first.stat().st_mode
    first.chmod(0o600)
    first.write_bytes(b"edited!")
    first.chmod(mode)
    assert store_file(tmp_path / "b").read_bytes() == b"weights"


def test_file_remains_a_copy_without_hard_links(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", raise_unsupported)
    first, second = store_file(tmp_path / "a"), store_file(tmp_path / "b")
    assert not first.samefile(second)
    assert second.read_bytes() == b"weights"


def test_file_remains_a_copy_with_unusable_index(tmp_path):
    (tmp_path / "index").write_text("not a directory")
    assert store_file(tmp_path / "a").read_bytes() == b"weights"
