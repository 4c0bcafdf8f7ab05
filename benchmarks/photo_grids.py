"""Labeled images that are each a 2×2 grid of labeled photos, for frontends.py."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path

import cv2

_GRID_SIZE = 2  # photos along each edge
_CELL_SIZE = 480  # pixels


def write_photo_grids(photos_directory: Path, output_directory: Path, split: str) -> None:
    """Write the grids of a split and their COCO file, unless that file exists.

    Photos are taken in the order of the label file, and each is stretched to a square.

    Args:
        photos_directory: holds images/ and the COCO file SPLIT.json.
        output_directory: receives images/ and SPLIT.json.
        split: the name of the split.
    """
    label_path = output_directory / f"{split}.json"
    if label_path.exists():
        return
    source = json.loads((photos_directory / f"{split}.json").read_text(encoding="utf-8"))
    annotations_by_photo = defaultdict(list)
    for annotation in source["annotations"]:
        annotations_by_photo[annotation["image_id"]].append(annotation)
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    cell_count = _GRID_SIZE**2
    grid_length = _GRID_SIZE * _CELL_SIZE
    images = []
    annotations = []
    for grid_index in range(len(source["images"]) // cell_count):
        cells = []
        for cell_index, photo in enumerate(
            source["images"][grid_index * cell_count :][:cell_count]
        ):
            pixels = cv2.imread(str(photos_directory / "images" / photo["file_name"]))
            cells.append(
                cv2.resize(pixels, (_CELL_SIZE, _CELL_SIZE), interpolation=cv2.INTER_CUBIC)
            )
            row, column = divmod(cell_index, _GRID_SIZE)
            x_scale = _CELL_SIZE / photo["width"]
            y_scale = _CELL_SIZE / photo["height"]
            for annotation in annotations_by_photo[photo["id"]]:
                x, y, width, height = annotation["bbox"]
                left = column * _CELL_SIZE + x * x_scale
                top = row * _CELL_SIZE + y * y_scale
                annotations.append(
                    {
                        "id": annotation["id"],
                        "image_id": grid_index,
                        "category_id": annotation["category_id"],
                        "bbox": [left, top, width * x_scale, height * y_scale],
                    }
                )
        rows = [cv2.hconcat(cells[i : i + _GRID_SIZE]) for i in range(0, cell_count, _GRID_SIZE)]
        file_name = f"{split}_{grid_index:03}.png"
        cv2.imwrite(str(output_directory / "images" / file_name), cv2.vconcat(rows))
        images.append(
            {"id": grid_index, "file_name": file_name, "width": grid_length, "height": grid_length}
        )
    content = {"images": images, "annotations": annotations, "categories": source["categories"]}
    label_path.write_text(json.dumps(content), encoding="utf-8")
