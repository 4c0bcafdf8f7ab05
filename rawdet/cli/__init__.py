"""The `rawdet` command line: argument parsing and printing."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from rawdet.cli.parser import build_parser
from rawdet.utils.errors import RawError, wrap_import_errors
from rawdet.utils.log_filters import install_log_filters


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. Bad input exits with status 1 and a one-line message; Ctrl-C with 130.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    args = parser.parse_args(argv)
    args.command_arguments = list(sys.argv[1:] if argv is None else argv)
    if args.command is None:
        parser.print_help()
        return
    install_log_filters()
    try:
        from rawdet.raw.io.decoder_isolation import enable_decoder_stderr_filter
        from rawdet.utils.concurrency import count_compute_threads

        if "OMP_NUM_THREADS" in os.environ:  # OpenCV's thread pool does not read it
            os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(count_compute_threads()))
        with wrap_import_errors(), enable_decoder_stderr_filter():
            exit_status = args.handler(args)
    except RawError as error:
        sys.exit(f"rawdet: {error}")
    except OSError as error:  # raised inside a library: a full disk, or a permission error
        sys.exit(f"rawdet: {error.filename or args.command}: {error.strerror or error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if exit_status:
        sys.exit(exit_status)
