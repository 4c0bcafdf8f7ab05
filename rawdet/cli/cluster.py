"""The --ray argument of `detect` and `eval`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from rawdet.cli.arguments import load_detector_from_arguments

if TYPE_CHECKING:
    from rawdet.commands.batch.ray_cluster import RayCluster
    from rawdet.detectors.base import Detector


def add_cluster_argument(parser: ArgumentParser) -> None:
    """Add --ray."""
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run on the Ray cluster at HOST:PORT; auto finds this machine's; local starts one",
    )


def validate_cluster_argument(args: Namespace) -> None:
    """Raise `RawError` if --ray names an unreachable cluster. Call it before any slow step."""
    if args.ray is not None:
        from rawdet.commands.batch.ray_cluster import validate_cluster_address

        validate_cluster_address(args.ray)


@contextmanager
def open_cluster(
    args: Namespace, detector: Detector, frontend: str | None = None
) -> Iterator[RayCluster | None]:
    """Yield the cluster of --ray, or None without it.

    Args:
        args: The parsed arguments.
        detector: The result of `load_detector_from_arguments(args, frontend)`.
        frontend: As in `load_detector`.
    """
    if args.ray is None:
        yield None
        return
    from rawdet.commands.batch.ray_cluster import RayCluster

    load_detector = partial(load_detector_from_arguments, args, frontend)
    with closing(RayCluster(args.ray, detector, load_detector, args.device != "cpu")) as cluster:
        yield cluster
