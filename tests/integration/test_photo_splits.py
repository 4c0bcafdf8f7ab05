"""Rebuilding the benchmark's photo splits from COCO with tools/rebuild_photos.py."""

import json
import sys

import pytest

from tests.support.helpers import REPOSITORY_ROOT, run_subprocess


@pytest.mark.slow
def test_rebuild_photos_extracts_splits_from_superset(real_data, tmp_path):
    photo_directory = real_data / "photos"
    splits = {
        name: json.loads((photo_directory / name).read_text())
        for name in ("train.json", "val.json")
    }
    superset = splits["val.json"] | {
        key: [entry for labels in splits.values() for entry in labels[key]]
        for key in ("images", "annotations")
    }
    superset["images"].append({"id": -1, "file_name": "other.jpg"})
    superset["annotations"].append(superset["annotations"][0] | {"iscrowd": 1})
    (tmp_path / "all.json").write_text(json.dumps(superset))
    command = [sys.executable, REPOSITORY_ROOT / "tools/rebuild_photos.py", tmp_path / "all.json"]
    command += ["--images", photo_directory / "images", "--output", tmp_path / "out"]
    assert run_subprocess(command).returncode == 0
    for name, expected in splits.items():
        actual = json.loads((tmp_path / "out" / name).read_text())
        assert all(actual[key] == expected[key] for key in ("images", "annotations"))
    assert len(list(tmp_path.glob("out/images/*.jpg"))) == 560
