"""Reading a stored run's training data as it was read when the run started."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.data.catalog import (
    get_dataset_sources,
    read_dataset_labels,
    register_dataset_sources,
)
from rawdet.d2.runs.paths import find_latest_checkpoint
from rawdet.d2.runs.provenance import Provenance, compute_training_data_fingerprint
from rawdet.labels.dataset_source import DatasetSource
from rawdet.labels.public.base import log_warning_once
from rawdet.labels.public.multiraw import MultirawCamera
from rawdet.utils.errors import RawError

# The sources that the last call replaced, by dataset name. The next call restores them.
_REPLACED_SOURCES: dict[str, DatasetSource] = {}


def restore_dataset_readers(cfg: CfgNode) -> None:
    """Read DATASETS.TRAIN as plain VOC labels, if the run in OUTPUT_DIR was trained on those.

    A MultiRAW camera's directory also has rawdet's own layout, which is how rawdet 0.6 reads it:
    with sorted classes, and in the orientation of each file's tag.
    """
    register_dataset_sources(_REPLACED_SOURCES)
    _REPLACED_SOURCES.clear()
    checkpoint_path = find_latest_checkpoint(Path(cfg.OUTPUT_DIR))
    if checkpoint_path is None:
        return
    for name in cfg.DATASETS.TRAIN:
        read_dataset_labels(name)  # registers `name`
    sources = {
        name: source
        for name, source in get_dataset_sources().items()
        if name in cfg.DATASETS.TRAIN and isinstance(source.public_dataset, MultirawCamera)
    }
    if not sources:
        return
    saved = Provenance.from_checkpoint(read_checkpoint(str(checkpoint_path)))
    register_dataset_sources(
        {
            name: replace(source, raw_directory=source.raw_directory / "raw", public_dataset=None)
            for name, source in sources.items()
        }
    )
    with suppress(RawError):  # the labels may be valid only for MultiRAW's reader
        if saved and saved.data == compute_training_data_fingerprint(cfg):
            _REPLACED_SOURCES.update(sources)
            log_warning_once(
                f"{cfg.OUTPUT_DIR} started on {', '.join(sources)} as plain VOC labels, and "
                "continues on those; a new run uses MultiRAW's classes and orientation"
            )
            return
    register_dataset_sources(sources)
