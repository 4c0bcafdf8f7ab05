"""Reading Roboflow exports."""

import json

import pytest

from rawdet import RawError
from tests.support.label_files import read_valid_labels
from tests.support.tool_exports import (
    write_roboflow_coco,
    write_text_file,
)

IMAGES = {"a.jpg": (200, 100, [("car", 50, 37.5, 150, 62.5)])}


def test_export_uses_original_name_and_keeps_used_parent_category(tmp_path):
    write_roboflow_coco(tmp_path, ["car"], {"valid": IMAGES})
    path = tmp_path / "valid/_annotations.coco.json"
    content = json.loads(path.read_text())
    content["images"][0]["extra"] = {"name": "夜.jpg"}
    content["annotations"][0]["category_id"] = 0
    path.write_text(json.dumps(content))
    for name in ("a.dng", "夜.dng"):
        write_text_file(tmp_path / "raw" / name, "")
    labels = read_valid_labels(tmp_path / "valid")
    assert labels.records[0]["file_name"].endswith("夜.dng") and labels.class_names == [
        "things",
        "car",
    ]


def test_readme_with_augmentation_or_cropping_raises(tmp_path):
    write_roboflow_coco(tmp_path, ["car"], {"train": IMAGES, "valid": IMAGES})
    write_text_file(tmp_path / "raw/a.dng", "")
    readme = tmp_path / "README.roboflow.txt"
    readme.write_text("The following augmentation was applied to create 1 versions of each:\n")
    assert read_valid_labels(tmp_path).source_path.parent.name == "valid"
    with pytest.raises(RawError, match="no augmentations"):
        read_valid_labels(tmp_path / "train")
    for step in ("Resize to 640x640 (Fit (black edges))", "Static Crop: 25-75% Horizontal Region"):
        readme.write_text(f"* {step}\n")
        with pytest.raises(RawError, match="padded or cropped"):
            read_valid_labels(tmp_path)
