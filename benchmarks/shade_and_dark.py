"""Measure person AP in daylight, shade and low light, on simulated RAW from the `ideal` camera.

    python benchmarks/shade_and_dark.py PHOTOS_DIR WORK_DIR MODEL... [--conditions ...]

PHOTOS_DIR holds images/ and val.json. This evaluates the requested conditions and front-ends, and
prints a table of every result for these models in WORK_DIR.
"""

from __future__ import annotations

from pathlib import Path

from accuracy_common import build_argument_parser, simulate_splits
from frontend_table import add_table_arguments, evaluate_cells, format_table

# The `rawdet simulate` options of each lighting condition.
CONDITIONS = {
    "daylight": [],
    "shade": ["--light", "shade", "--bits", "16"],
    "narrow-shadows": ["--light", "narrow-shadows"],
    "dark": ["--ev", "-7"],
}


def main() -> None:
    """Parse the arguments, evaluate the missing cells and print the table."""
    parser = build_argument_parser(__doc__)
    add_table_arguments(parser, list(CONDITIONS))
    args = parser.parse_args()

    def simulate_condition(name: str) -> tuple[Path, float]:
        directory = args.work_directory / name
        return simulate_splits(args.photos_directory, directory, ["val"], CONDITIONS[name]), 0.0

    evaluate_cells(args, simulate_condition, ["person"])
    print(format_table(args.work_directory, args.models, list(CONDITIONS)))


if __name__ == "__main__":
    main()
