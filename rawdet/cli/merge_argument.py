"""The option that turns temporal merging off, which `detect`, `eval` and `render` share."""

from __future__ import annotations

from argparse import ArgumentParser


def add_merge_argument(parser: ArgumentParser) -> None:
    """Add --no-merge, which sets `temporal_merge` to False."""
    parser.add_argument(
        "--no-merge",
        dest="temporal_merge",
        action="store_false",
        help="do not merge the noisy frames of a sequence with earlier ones",
    )
