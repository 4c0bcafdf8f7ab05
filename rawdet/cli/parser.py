"""The top-level argument parser.

Each command has a module in this package that defines `SUMMARY`, `add_arguments` and
`run_command`. It imports NumPy and torch only inside `run_command`, so that --help is instant.
"""

from __future__ import annotations

import argparse
from importlib import import_module

from rawdet import __version__

_COMMANDS = "demo detect eval adapt render inspect prepare train compare simulate export".split()
_MODULE_NAMES = {"eval": "evaluate"}


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. `args.handler(args)` runs a command and returns its exit status or None."""
    parser = argparse.ArgumentParser("rawdet", description="Object detection from RAW files.")
    parser.add_argument("--version", action="version", version=f"rawdet {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in _COMMANDS:
        module = import_module(f"rawdet.cli.{_MODULE_NAMES.get(name, name)}")
        subparser = subparsers.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        subparser.set_defaults(handler=module.run_command)
        module.add_arguments(subparser)
    return parser
