"""Identify the public dataset in a directory."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from rawdet.labels.public.aodraw import Aodraw
from rawdet.labels.public.base import PublicDataset
from rawdet.labels.public.lis import Lis
from rawdet.labels.public.lod import Lod
from rawdet.labels.public.multiraw import Multiraw, MultirawCamera
from rawdet.labels.public.rod import Rod


def find_public_dataset(directory: Path) -> PublicDataset | None:
    """Return the public dataset whose download is `directory`, or None.

    A directory with `raw/` has rawdet's own layout, unless it is that of a MultiRAW camera.
    """
    datasets: list[PublicDataset] = [MultirawCamera(directory)]
    if not os.path.lexists(directory / "raw"):
        datasets += [dataset_type(directory) for dataset_type in (Aodraw, Lis, Lod, Rod, Multiraw)]
    with suppress(OSError):  # such as a parent directory that may not be searched
        return next((dataset for dataset in datasets if dataset.is_present()), None)
    return None
