"""Checks that a command loses no data, on a full disk or among files that it does not own."""

import errno
import io
import os
import re
import resource
import shutil
import signal
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from tests.support.helpers import run_cli

FILE_TOO_LARGE = os.strerror(errno.EFBIG)


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: a write past `max_bytes` of any file fails with EFBIG."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        # The limit also applies to pytest's capture files, so print to memory.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)


def read_output_files(directory):
    """Map each path to its bytes, except manifests, locks and uniquely named TensorBoard events."""
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.startswith((".rawdet", "events."))
    }


def get_exit_code(arguments):
    """Run a command. Return None on success, 1 after skipped files, or a fatal error's message."""
    try:
        run_cli(*arguments)
    except SystemExit as error:
        assert error.code == 1 or re.fullmatch(r"rawdet: .+", error.code)
        return error.code


def capture_error_output(arguments):
    """Return the error messages of a command that must fail."""
    with redirect_stderr(io.StringIO()) as stderr:
        exit_code = get_exit_code(arguments)
    assert exit_code is not None
    return stderr.getvalue() if exit_code == 1 else exit_code


def assert_command_loses_no_data(arguments, rerun_error=FILE_TOO_LARGE):
    """Run a command that writes to ./out, and then rerun it in each hazardous situation.

    Args:
        arguments: the command line.
        rerun_error: part of the error expected from a rerun on a full disk, or None for success.
    """
    output_directory = Path("out").absolute()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert get_exit_code(arguments) is None
    original_files = read_output_files(output_directory)
    assert original_files

    # A rerun on a full disk keeps the earlier results.
    with limit_file_size(100):
        if rerun_error is None:
            assert get_exit_code(arguments) is None
        else:
            assert rerun_error in capture_error_output(arguments)
    current_files = read_output_files(output_directory)
    assert current_files.keys() == original_files.keys()
    for path, content in original_files.items():
        if path.name in ("log.txt", "metrics.json"):
            assert current_files[path].startswith(content), path
        else:
            assert current_files[path] == content, path

    # A rerun keeps outputs that the user edited, and (with no manifest) another tool's files.
    for has_manifest in (True, False):
        for path in original_files:
            path.write_text("user data")
        if not has_manifest:
            for manifest_path in list(output_directory.rglob(".rawdet*")):
                manifest_path.unlink()
        assert re.search(r"\bout[/:]", capture_error_output(arguments))
        assert read_output_files(output_directory) == dict.fromkeys(original_files, b"user data")

    # A first run on a full disk leaves no temporary files.
    shutil.rmtree(output_directory)
    with limit_file_size(1000):
        assert FILE_TOO_LARGE in capture_error_output(arguments)
    assert not list(output_directory.rglob("*.partial"))
