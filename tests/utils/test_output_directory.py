"""Ownership of output files, and the manifest that records it."""

import os

import pytest

from rawdet import RawError
from rawdet.utils.output_directory import MANIFEST_FILE_NAME, OutputDirectory


@pytest.fixture
def directory(tmp_path):
    """A directory with x.jpg, written under the owner tag "first"."""
    OutputDirectory(tmp_path / "out", "first").write_text("x.jpg", "original")
    return tmp_path / "out"


def test_write_overwrites_owned_file_after_directory_moves(directory, tmp_path):
    moved_directory = directory.rename(tmp_path / "moved")
    OutputDirectory(moved_directory, "first").write_text("x.jpg", "updated")
    assert (moved_directory / "x.jpg").read_text() == "updated"


def test_prepare_outputs_rejects_another_owner_tag(directory):
    with pytest.raises(RawError, match="another command"):
        OutputDirectory(directory, "second").prepare_outputs(["x.jpg"])


def test_prepare_outputs_ignores_case(directory):
    (directory / "Y.JPG").write_text("camera JPEG")
    with pytest.raises(RawError, match="Y.JPG: would be overwritten"):
        OutputDirectory(directory, "first").prepare_outputs(["y.jpg"])


def test_write_atomically_keeps_file_edited_during_write(directory):
    with (
        pytest.raises(RawError, match="has changed"),
        OutputDirectory(directory, "first").write_atomically("x.jpg") as temporary_path,
    ):
        temporary_path.write_text("updated")
        (directory / "x.jpg").write_text("user edit")
    assert (directory / "x.jpg").read_text() == "user edit"


def test_prepare_outputs_removes_only_stale_rawdet_temporary_files(tmp_path):
    stale_path = tmp_path / f".{'a' * 32}.partial"
    recent_path = tmp_path / f".{'b' * 32}.partial"
    unrelated_path = tmp_path / ".download.partial"
    for path in (stale_path, recent_path, unrelated_path):
        path.touch()
    for path in (stale_path, unrelated_path):
        os.utime(path, (0, 0))
    OutputDirectory(tmp_path, "any").prepare_outputs(["x"])
    assert set(tmp_path.glob(".*")) == {recent_path, unrelated_path}


def test_manifest_cannot_affect_files_outside_its_directory(tmp_path):
    OutputDirectory(tmp_path / "out", "any").write_text("../external", "user data")
    OutputDirectory(tmp_path / "out", "any").remove_stale_files()
    (tmp_path / MANIFEST_FILE_NAME).symlink_to(tmp_path / "external")
    with pytest.raises(RawError, match="got a symbolic link"):
        OutputDirectory(tmp_path, "any")
    assert (tmp_path / "external").read_text() == "user data"


@pytest.mark.parametrize(
    ("source", "seed", "reason"), [("a", 1, "with other settings"), ("b", 0, "from other input")]
)
def test_conflict_is_attributed_to_input_or_settings(tmp_path, source, seed, reason):
    outputs = OutputDirectory(tmp_path, "simulate")
    outputs.write_text("x", "", outputs.make_owner_tag("a", 0))
    outputs = OutputDirectory(tmp_path, "simulate")
    assert outputs.list_recorded_names() == ["x"]
    with pytest.raises(RawError, match=f"was written {reason};"):
        outputs.write_text("x", "", outputs.make_owner_tag(source, seed))
    OutputDirectory(tmp_path, "adapt a0", input_fingerprint="a").write_text("y", "")
    outputs = OutputDirectory(tmp_path, f"adapt {source}{seed}", input_fingerprint=source)
    with pytest.raises(RawError, match=f"was written {reason};"):
        outputs.write_text("y", "")
