"""Holding out validation frames, and the split that a run records."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rawdet import RawError
from rawdet.evaluation.holdout import (
    RunSplit,
    compute_frame_keys,
    exclude_training_frames,
    select_holdout_indices,
)
from rawdet.labels.label_set import LabelSet, VideoFrame


def make_labels(names, classes=None, root="/data/raw"):
    """Return a record for each name, with one box of its class, or none if that is None."""
    records = [
        {
            "file_name": f"{root}/{name}",
            "image_id": index,
            "annotations": [] if class_index is None else [{"category_id": class_index}],
        }
        for index, (name, class_index) in enumerate(
            zip(names, classes or [0] * len(names), strict=True)
        )
    ]
    return LabelSet(Path(root), records=records)


def select_names(names, classes=None, root="/data/raw"):
    return {names[index] for index in select_holdout_indices(make_labels(names, classes, root))}


@pytest.mark.parametrize(
    "pattern", ["clip{0}.npy#{1}", "burst{0}/{1}.dng", "take{0}_{1:04}.dng", "video"]
)
@pytest.mark.parametrize("seed", range(5))
def test_holdout_keeps_each_sequence_on_one_side(pattern, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(5, 12, rng.integers(7, 20))
    frames = [(clip, frame) for clip, length in enumerate(lengths) for frame in range(length)]
    frames = rng.permutation(frames).tolist()
    if pattern == "video":
        labels = make_labels([f"{index}.dng" for index in range(len(frames))])
        labels.video_frames = {index: VideoFrame(*frame) for index, frame in enumerate(frames)}
    else:
        labels = make_labels([pattern.format(*frame) for frame in frames])
    indices = select_holdout_indices(labels)
    assert 0.07 * len(frames) <= len(indices) <= 0.25 * len(frames)
    assert len(indices) == sum(lengths[clip] for clip in {frames[index][0] for index in indices})


def test_holdout_takes_the_shorter_of_two_videos():
    names = [
        f"{name}.npy#{index}" for name, count in (("a", 30), ("b", 20)) for index in range(count)
    ]
    assert select_names(names) == set(names[30:])


@pytest.mark.parametrize("pattern", ["clip.npy#{}", "frame{}.dng"])
def test_holdout_takes_the_end_of_a_single_sequence(pattern):
    names = [pattern.format(index) for index in range(100)]
    assert select_names(sorted(names)) == set(names[85:])


def test_holdout_samples_each_large_directory():
    names = [f"{directory}/{index}.dng" for directory in ("day", "night") for index in range(40)]
    assert select_names(names) == {*names[34:40], *names[74:]}


def test_holdout_is_independent_of_location_and_order():
    names = [f"{index}x.dng" for index in range(60)]
    assert select_names(names) == select_names(names[::-1], root="/elsewhere")
    assert len(select_names(names)) == 9


@pytest.mark.parametrize(("frame_count", "expected_count"), [(1, 0), (9, 0), (10, 3), (5000, 500)])
def test_holdout_size_is_bounded(frame_count, expected_count):
    assert len(select_names([f"{index}.dng" for index in range(frame_count)])) == expected_count


def test_holdout_has_a_box_and_leaves_a_box_of_every_class():
    names = [f"{index}.dng" for index in range(20)]
    assert select_names(names, [0] * 14 + [None] * 5 + [1]) == set(names[11:14])
    assert not select_names(names, [None] * 19 + [0])
    assert len(select_names(names, [None] * 20)) == 3  # an unlabeled dataset


def write_frames(directory, seed):
    directory.mkdir()
    rng = np.random.default_rng(seed)
    names = [f"{index}.dng" for index in range(20)]
    for name in names:
        (directory / name).write_bytes(rng.bytes(100))
    return names


def test_exclude_training_frames_recognizes_moved_frames_only(tmp_path):
    names = write_frames(tmp_path / "raw", 0)
    split = RunSplit.from_holdout(make_labels(names, root=tmp_path / "raw"))
    run_directory = tmp_path / "run"
    run_directory.mkdir()
    (run_directory / "split.json").write_text(json.dumps(split.to_dict()))
    moved_directory = shutil.move(tmp_path / "raw", tmp_path / "moved")

    labels, note = exclude_training_frames(make_labels(names, root=moved_directory), run_directory)
    assert [record["image_id"] for record in labels.records] == [17, 18, 19]
    assert "3 of 20 frames" in note
    assert "selected the run's checkpoint" in note
    training_labels = make_labels(names[:5], root=moved_directory)
    assert "training scores" in exclude_training_frames(training_labels, run_directory)[1]
    other_labels = make_labels(write_frames(tmp_path / "other", 1), root=tmp_path / "other")
    assert exclude_training_frames(other_labels, run_directory) == (other_labels, "")


def test_holdout_avoids_the_initial_models_training_frames(tmp_path):
    names = write_frames(tmp_path / "raw", 0)
    labels = make_labels(names, root=tmp_path / "raw")
    keys = compute_frame_keys(labels.records)
    assert RunSplit.from_holdout(labels, set(keys[5:])).validation_keys == set(keys[2:5])
    assert RunSplit.from_holdout(labels, set(keys[2:])) == RunSplit.from_holdout(labels)


def test_holdout_omits_a_sequence_with_an_excluded_frame():
    labels = make_labels([f"burst{index // 4}/{index}.dng" for index in range(28)])
    indices = select_holdout_indices(labels)
    other_indices = select_holdout_indices(labels, {indices[0]})
    assert len(other_indices) == 4
    assert set(indices).isdisjoint(other_indices)


def test_run_split_rejects_a_damaged_file(tmp_path):
    (tmp_path / "split.json").write_text('{"rawdet_split": 1}')
    with pytest.raises(RawError, match=r"split\.json: damaged"):
        RunSplit.read(tmp_path)
