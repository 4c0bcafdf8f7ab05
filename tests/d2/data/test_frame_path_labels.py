"""Tests of training and evaluation with labels that refer to frames of a multi-frame file."""

import json

from rawdet.labels.splits import find_evaluation_split
from tests.support.helpers import (
    TINY_MODEL_OVERRIDES,
    make_coco_labels,
    read_csv_rows,
    run_cli,
    run_cli_expecting_error,
)
from tests.support.video_clips import make_scene_counts, write_clip


def test_frame_path_labels_are_usable_by_train_and_eval(tmp_path):
    dataset_directory = tmp_path / "datasets/toy"
    run_directory = tmp_path / "run"
    mosaics = [make_scene_counts(seed)[:64, :96] for seed in range(4)]
    clip_path = write_clip(dataset_directory / "raw/clip.v2.raw", mosaics)
    names = ["clip.v2.raw#3", "clip.v2#0", "images/clip.v2_frame_000002.jpg"]
    labels = make_coco_labels([(name, 96, 64) for name in names], [(0, 0, [5, 5, 40, 40])])
    for split in ("train", "val"):
        (dataset_directory / f"{split}.json").write_text(json.dumps(labels))
    records = find_evaluation_split(str(dataset_directory)).read().records
    frame_paths = [record["file_name"] for record in records]
    assert frame_paths == [f"{clip_path}#{index}" for index in (3, 0, 2)]

    run_cli("train", "--config-file", "quick", *TINY_MODEL_OVERRIDES, "OUTPUT_DIR", run_directory)
    arguments = ["eval", dataset_directory, "--model", run_directory, "--output"]
    run_cli(*arguments, tmp_path / "scores")
    assert read_csv_rows(tmp_path / "scores/results.csv")

    labels["images"][1]["file_name"] = "clip.v2.raw#4"
    (dataset_directory / "val.json").write_text(json.dumps(labels))
    assert "no frame #4" in run_cli_expecting_error(*arguments, tmp_path / "invalid")
