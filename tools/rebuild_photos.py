#!/usr/bin/env python
"""Rebuild the two photo splits of docs/accuracy.md from COCO val2017."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a bare checkout runs

from rawdet.utils.errors import RawError, wrap_errors  # noqa: E402
from rawdet.utils.file_io import read_json  # noqa: E402
from rawdet.utils.output_directory import OutputDirectory  # noqa: E402


def rebuild_splits(instances: Path, images: Path, output: Path) -> None:
    """Write the splits' photos and labels, without crowd regions.

    Args:
        instances: COCO's instances_val2017.json.
        images: COCO's val2017 directory.
        output: the directory to write images/, train.json and val.json to.
    """
    coco = read_json(instances)
    splits = read_json(ROOT / "benchmarks/photo_ids.json")
    with wrap_errors(instances, "is not COCO's instances_val2017.json", KeyError, TypeError):
        images_by_id = {image["id"]: image for image in coco["images"]}
        images_by_split = {
            f"{split}.json": [images_by_id[id_] for id_ in image_ids]
            for split, image_ids in splits.items()
        }
    photos = [
        image["file_name"] for split_images in images_by_split.values() for image in split_images
    ]
    output_directory = OutputDirectory(output, "photos")
    output_directory.prepare_outputs([*images_by_split, *(f"images/{name}" for name in photos)])
    for name in photos:
        with wrap_errors(images / name):
            output_directory.write_bytes(f"images/{name}", (images / name).read_bytes())
    for name, split_images in images_by_split.items():
        image_ids = {image["id"] for image in split_images}
        boxes = [
            box
            for box in coco["annotations"]
            if box["image_id"] in image_ids and not box["iscrowd"]
        ]
        output_directory.write_json(name, coco | {"images": split_images, "annotations": boxes})
        print(f"{output / name}: {len(split_images)} photos, {len(boxes)} boxes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", type=Path, help="annotations/instances_val2017.json")
    parser.add_argument("--images", type=Path, required=True, help="the val2017 directory")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    try:
        rebuild_splits(args.instances, args.images, args.output)
    except RawError as error:
        sys.exit(str(error))
