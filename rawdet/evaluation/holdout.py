"""Holding out validation frames from a training split, and recording a run's split."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from rawdet.evaluation.sequences import find_sequences
from rawdet.labels.label_set import LabelSet, Record
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.utils.errors import RawError, StrPath, wrap_errors
from rawdet.utils.file_io import read_json
from rawdet.utils.hashing import compute_fingerprint

SPLIT_FILE_NAME = "split.json"
MIN_DATASET_FRAME_COUNT = 10
"""The size of the smallest dataset from which frames are held out."""

_HOLDOUT_FRACTION = 0.15
_MIN_HOLDOUT_COUNT = 3
_MAX_HOLDOUT_COUNT = 500
_MAX_OVERSHOOT = 1.5  # relative to the target frame count
# A larger directory is more likely a condition, such as night/, which training must also see.
_MAX_INFERRED_SEQUENCE_FRACTION = 1 / 3
_SIGNATURE_BYTE_COUNT = 4096
_SPLIT_FORMAT_VERSION = 1


def list_sequence_indices(labels: LabelSet) -> list[list[int]]:
    """Return the record indices of each video and multi-frame file of `labels`, in frame order."""
    return [
        [index for index in sequence.record_indices if index is not None]
        for sequence in find_sequences(labels)
    ]


def select_holdout_indices(labels: LabelSet, excluded_indices: Set[int] = frozenset()) -> list[int]:
    """Return the sorted indices of the records to hold out: about 15%, and about 500 at most.

    A video or a multi-frame file stays on one side. So do the files of a directory, and those whose
    names differ only in a final number, unless they exceed a third of the dataset. Such a group
    gives a block of consecutive frames, and so does a video if there is no other choice. Every
    class keeps a training box. The result does not depend on the dataset's location.

    Args:
        labels: a dataset whose `file_name`s are paths. Its records need no annotations.
        excluded_indices: the records that must stay on the training side.

    Returns:
        The indices. There are none for fewer than `MIN_DATASET_FRAME_COUNT` records, or if the
        dataset has boxes, and none of them can be held out.
    """
    records = labels.records
    if len(records) < MIN_DATASET_FRAME_COUNT:
        return []
    target_count = round(_HOLDOUT_FRACTION * len(records))
    target_count = min(max(target_count, _MIN_HOLDOUT_COUNT), _MAX_HOLDOUT_COUNT)
    paths = [Path(record["file_name"]) for record in records]
    sequences = list_sequence_indices(labels)
    still_indices = set(range(len(records))).difference(*sequences)
    still_groups = _group_still_frames(paths, still_indices)
    max_group_size = _MAX_INFERRED_SEQUENCE_FRACTION * len(records)

    def order_blocks(groups: Iterable[tuple[list[int], bool]]) -> list[list[int]]:
        """Shuffle the groups, with the last block of each divided group before its other ones."""
        ranked_blocks = []
        for group, is_divided in groups:
            length = math.ceil(len(group) * target_count / len(records)) if is_divided else None
            name_hash = compute_fingerprint([paths[index].name for index in group])
            candidates = [index for index in group if index not in excluded_indices]
            if not is_divided and len(candidates) < len(group):
                continue
            for rank, block in enumerate(_divide_from_end(candidates, length or len(group))):
                ranked_blocks.append((rank, name_hash, block))
        return [block for _, _, block in sorted(ranked_blocks)]

    blocks = order_blocks(
        [(group, False) for group in sequences]
        + [(group, len(group) > max_group_size) for group in still_groups]
    )
    selection = _HoldoutSelection(records)
    max_count = _MAX_OVERSHOOT * target_count
    selection.add_blocks(blocks, target_count, max_count, requires_new_class=True)
    selection.add_blocks(blocks, target_count, max_count)
    min_count = max(target_count // 2, _MIN_HOLDOUT_COUNT)
    selection.add_blocks(sorted(blocks, key=len), min_count, len(records) / 2)
    if len(selection.indices) < _MIN_HOLDOUT_COUNT:
        blocks = order_blocks((group, True) for group in sequences)
        selection.add_blocks(blocks, target_count, len(records) / 2)
    return sorted(selection.indices) if selection.has_boxes else []


def _group_still_frames(paths: Sequence[Path], indices: Iterable[int]) -> list[list[int]]:
    """Group `indices` by directory, and in a large directory by name without the final number."""
    ordered_indices = sorted(indices, key=lambda index: _split_numbers(paths[index].name))
    directory_sizes = Counter(paths[index].parent for index in ordered_indices)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index in ordered_indices:
        path = paths[index]
        is_large = directory_sizes[path.parent] > _MAX_INFERRED_SEQUENCE_FRACTION * len(paths)
        groups[path.parent, path.stem.rstrip("0123456789") if is_large else ""].append(index)
    return list(groups.values())


def _split_numbers(name: str) -> list[int | str]:
    """Return a key that sorts frame2 before frame10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _divide_from_end(indices: list[int], block_length: int) -> Iterator[list[int]]:
    for end in range(len(indices), 0, -block_length):
        yield indices[max(end - block_length, 0) : end]


class _HoldoutSelection:
    """A growing set of record indices that leaves a training box of every class."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.indices: set[int] = set()
        self._records = records
        self._training_box_counts = self._count_boxes(range(len(records)))
        self._classes: set[int] = set()

    @property
    def has_boxes(self) -> bool:
        """Whether a selected record has a box. It is true for a dataset without any."""
        return bool(self._classes) or not self._training_box_counts

    def add_blocks(
        self,
        blocks: Iterable[list[int]],
        target_count: int,
        max_count: float,
        requires_new_class: bool = False,
    ) -> None:
        """Add `blocks` in order until there are `target_count` indices, and at most `max_count`."""
        for block in blocks:
            if len(self.indices) >= target_count:
                return
            if len(self.indices) + len(block) > max_count or not self.indices.isdisjoint(block):
                continue
            box_counts = self._count_boxes(block)
            if (requires_new_class or not self.has_boxes) and box_counts.keys() <= self._classes:
                continue
            if all(count < self._training_box_counts[key] for key, count in box_counts.items()):
                self.indices.update(block)
                self._classes.update(box_counts)
                self._training_box_counts.subtract(box_counts)

    def _count_boxes(self, indices: Iterable[int]) -> Counter[int]:
        return Counter(
            annotation["category_id"]
            for index in indices
            for annotation in self._records[index].get("annotations", ())
            if not annotation.get("iscrowd")
        )


def compute_frame_keys(records: Iterable[Record]) -> list[str]:
    """Return each frame's file name with a hash of a part of its content.

    A key is unchanged if the dataset moves, and differs for another dataset's file of that name.
    """
    compute_signature = cache(_compute_file_signature)
    paths = [Path(record["file_name"]) for record in records]
    return [f"{path.name} {compute_signature(split_frame_path(path)[0])}" for path in paths]


def _compute_file_signature(path: Path) -> str:
    # A missing file is reported with the labels' other errors.
    with suppress(OSError, ValueError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        return compute_fingerprint(size, file.read(_SIGNATURE_BYTE_COUNT))[:16]
    return ""


@dataclass(frozen=True)
class RunSplit:
    """The frames that a run trained on and that selected its checkpoint, as in split.json.

    Attributes:
        training_keys: the `compute_frame_keys` of the training frames, including those of the
            runs that its initial weights come from.
        validation_keys: those of the frames that selected the checkpoint.
    """

    training_keys: frozenset[str]
    validation_keys: frozenset[str]

    @classmethod
    def from_records(cls, training: Iterable[Record], validation: Iterable[Record]) -> RunSplit:
        """Return the split of two lists of records."""
        return cls(
            frozenset(compute_frame_keys(training)), frozenset(compute_frame_keys(validation))
        )

    @classmethod
    def from_holdout(cls, labels: LabelSet, excluded_keys: Set[str] = frozenset()) -> RunSplit:
        """Return the split of `labels` that `select_holdout_indices` gives.

        Args:
            labels: the dataset to divide.
            excluded_keys: the frames that the initial model was trained on. They are held out only
                if too few of the others can be.
        """
        keys = compute_frame_keys(labels.records)
        excluded_indices = {index for index, key in enumerate(keys) if key in excluded_keys}
        indices = set(select_holdout_indices(labels, excluded_indices))
        if excluded_indices and len(indices) < _MIN_HOLDOUT_COUNT:
            indices = set(select_holdout_indices(labels))
        return cls(
            frozenset(key for index, key in enumerate(keys) if index not in indices),
            frozenset(keys[index] for index in indices),
        )

    @classmethod
    def read(cls, run_directory: StrPath) -> RunSplit | None:
        """Return the split that a run recorded, or None if it has none.

        Raises:
            RawError: if the file is damaged, or a later release wrote it.
        """
        path = Path(run_directory, SPLIT_FILE_NAME)
        if not os.path.isfile(path):
            return None
        content = read_json(path)
        if not isinstance(content, dict) or "rawdet_split" not in content:
            return None  # another program's file
        if content["rawdet_split"] != _SPLIT_FORMAT_VERSION:
            raise RawError(f"{path}: has format {content['rawdet_split']!r:.20}; upgrade rawdet")
        with wrap_errors(path, "damaged", KeyError, TypeError):
            return cls(frozenset(content["training"]), frozenset(content["validation"]))

    def to_dict(self) -> dict[str, object]:
        """Return the content of split.json."""
        return {
            "rawdet_split": _SPLIT_FORMAT_VERSION,
            "validation": sorted(self.validation_keys),
            "training": sorted(self.training_keys),
        }

    def remove_training_frames(self, labels: LabelSet) -> LabelSet:
        """Return a copy of `labels` without the frames that the run trained on."""
        return _remove_frames(labels, self.training_keys)

    def remove_holdout_frames(self, labels: LabelSet) -> LabelSet:
        """Return a copy of `labels` without the frames that the run held out."""
        return _remove_frames(labels, self.validation_keys - self.training_keys)


def _remove_frames(labels: LabelSet, removed_keys: frozenset[str]) -> LabelSet:
    keyed_records = zip(compute_frame_keys(labels.records), labels.records, strict=True)
    return replace(
        labels, records=[record for key, record in keyed_records if key not in removed_keys]
    )


def read_model_split(model: StrPath | None) -> RunSplit:
    """Return the recorded split of a run directory, or of a checkpoint or model directory in one.

    The split of any other `model` is empty.
    """
    split = None
    if model and os.path.exists(model):
        split = RunSplit.read(model) or RunSplit.read(Path(model).parent)
    return split or RunSplit(frozenset(), frozenset())


def exclude_training_frames(labels: LabelSet, model: StrPath | None) -> tuple[LabelSet, str]:
    """Remove the frames that a run trained on, unless `labels` has no others.

    Args:
        labels: the dataset to evaluate on.
        model: as in `read_model_split`.

    Returns:
        The labels, and a sentence on how the run has used them, or "" if it has not.
    """
    split = read_model_split(model)
    if not split.training_keys:
        return labels, ""
    unseen_labels = split.remove_training_frames(labels)
    frame_count = len(unseen_labels.records)
    if not frame_count:
        return labels, f"{model} was trained on all of these frames, so these are training scores."
    sentences = []
    if frame_count < len(labels.records):
        sentences.append(
            f"Scored on the {frame_count} of {len(labels.records)} frames that {model} was not "
            "trained on."
        )
    keys = compute_frame_keys(unseen_labels.records)
    if selection_count := sum(key in split.validation_keys for key in keys):
        sentences.append(
            f"{selection_count} of the scored frames selected the run's checkpoint, so the scores "
            "are optimistic."
        )
    return unseen_labels, " ".join(sentences)
