"""Appending to a log in an output directory."""

from rawdet.utils.output_directory import OutputDirectory


def test_append_starts_new_line_after_truncated_line(tmp_path):
    OutputDirectory(tmp_path, "train").append_to_log("log", "one\ntwo\n")
    (tmp_path / "log").write_text("one\ntw")
    OutputDirectory(tmp_path, "train").append_to_log("log", "three\n")
    assert (tmp_path / "log").read_text() == "one\ntw\nthree\n"


def test_append_to_empty_log_keeps_it_owned(tmp_path):
    for lines in ("", "one\n", "two\n"):
        OutputDirectory(tmp_path, "train").append_to_log("log", lines)
    assert (tmp_path / "log").read_text() == "one\ntwo\n"
