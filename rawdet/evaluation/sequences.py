"""The frame sequences of a labeled dataset, and the blocks of them that the bootstrap resamples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rawdet.labels.label_set import LabelSet, Record
from rawdet.raw.io.frame_path import make_frame_path, split_frame_path

_TARGET_BLOCK_COUNT = 25
_MIN_BLOCK_LENGTH = 5


class FrameSequence(NamedTuple):
    """Consecutive frames, through the last labeled one.

    Attributes:
        name: seeds what is simulated alike for all frames.
        paths: the path of each frame, in order.
        record_indices: the index of each frame's record, or None if it is unlabeled.
    """

    name: str
    paths: list[Path]
    record_indices: list[int | None]


def find_sequences(
    labels: LabelSet, list_directory: Callable[[list[Record]], list[Path]] | None = None
) -> list[FrameSequence]:
    """Return the videos that `labels` declares, and the multi-frame files of its other records.

    Args:
        labels: a dataset whose `file_name`s are paths.
        list_directory: if given, the remaining files of each directory form a sequence too. It
            maps the records of one directory to all frames there, in order.
    """
    videos = defaultdict(list)
    files = defaultdict(list)
    directories = defaultdict(list)
    paths = [Path(record["file_name"]) for record in labels.records]
    for index, (record, path) in enumerate(zip(labels.records, paths, strict=True)):
        file, frame_index = split_frame_path(path)
        if video_frame := labels.video_frames.get(record.get("image_id", "")):
            videos[video_frame.video_id].append((video_frame.frame_id, index))
        elif frame_index is not None:
            files[file].append((frame_index, index))
        elif list_directory:
            directories[path.parent].append(index)

    sequences = []
    for video_id, frames in videos.items():
        indices = [index for _, index in sorted(frames)]
        sequences.append(FrameSequence(str(video_id), [paths[i] for i in indices], list(indices)))
    for file, frames in files.items():
        index_by_position = dict(frames)
        positions = range(max(index_by_position) + 1)
        frame_paths = [make_frame_path(file, position) for position in positions]
        sequences.append(
            FrameSequence(file.name, frame_paths, list(map(index_by_position.get, positions)))
        )
    for directory, indices in directories.items():
        assert list_directory
        index_by_path = {paths[index]: index for index in indices}
        frame_paths = list_directory([labels.records[index] for index in indices])
        while frame_paths[-1] not in index_by_path:
            frame_paths.pop()
        sequences.append(
            FrameSequence(directory.name, frame_paths, list(map(index_by_path.get, frame_paths)))
        )
    return sequences


def assign_bootstrap_blocks(record_count: int, sequences: Sequence[FrameSequence]) -> np.ndarray:
    """Return the (record_count,) index of each record's block, numbered from 0 without gaps.

    Neighboring frames have nearly the same errors, so resampling them separately would give too
    narrow an interval. A record outside `sequences` is a block by itself. Sequences are divided
    into blocks that are as long as possible, while there are enough to resample.
    """
    lengths = [len(sequence.paths) for sequence in sequences]
    block_length = max(lengths, default=0)
    while True:
        block_ids = np.arange(record_count)
        first_id = record_count
        for sequence, length in zip(sequences, lengths, strict=True):
            block_count = max(1, length // block_length)
            for position, index in enumerate(sequence.record_indices):
                if index is not None:
                    block_ids[index] = first_id + position * block_count // length
            first_id += block_count
        unique_ids, block_indices = np.unique(block_ids, return_inverse=True)
        if len(unique_ids) >= _TARGET_BLOCK_COUNT or block_length <= _MIN_BLOCK_LENGTH:
            return block_indices
        block_length = max(_MIN_BLOCK_LENGTH, block_length * 9 // 10)
