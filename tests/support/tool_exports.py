"""Write datasets as CVAT, Label Studio and Roboflow export them, without rawdet's own writers.

Each writer takes a directory, class names and {split: {image name: (width, height, boxes)}},
where a box is (class name, x0, y0, x1, y1) in image pixels.
"""

import hashlib
import json
import re
from pathlib import Path

import yaml
from PIL import Image


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_blank_image(path, width, height):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (width, height)).save(path)


def _compute_hash(name):
    return "f" + hashlib.md5(name.encode()).hexdigest()[1:]


def _make_coco(images, classes, first_category_id, **extra_sections):
    entries = []
    annotations = []
    for image_id, (name, (width, height, boxes)) in enumerate(images.items()):
        entries.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for class_name, x0, y0, x1, y1 in boxes:
            ids = {"id": len(annotations), "image_id": image_id}
            ids["category_id"] = first_category_id + classes.index(class_name)
            annotations.append({**ids, "bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": []})
    categories = [
        {"id": category_id, "name": name}
        for category_id, name in enumerate(classes, first_category_id)
    ]
    return {
        "images": entries,
        "annotations": annotations,
        "categories": categories,
        **extra_sections,
    }


def _format_yolo(classes, width, height, boxes):
    return "\n".join(
        f"{classes.index(class_name)} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
        f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f}"
        for class_name, x0, y0, x1, y1 in boxes
    )


def write_cvat_coco(directory, classes, splits):
    for split, images in splits.items():
        path = (
            directory / f"annotations/instances_{split.replace('valid', 'validation').title()}.json"
        )
        write_text_file(path, json.dumps(_make_coco(images, classes, 1)))


def write_cvat_darknet(directory, classes, splits):
    """The export contains no images."""
    write_text_file(directory / "obj.names", "".join(f"{name}\n" for name in classes))
    write_text_file(directory / "obj.data", f"classes = {len(classes)}\nnames = data/obj.names\n")
    for split, images in splits.items():
        write_text_file(
            directory / f"{split}.txt",
            "".join(f"data/obj_{split}_data/{name}\n" for name in images),
        )
        for name, content in images.items():
            write_text_file(
                directory / f"obj_{split}_data/{Path(name).stem}.txt",
                _format_yolo(classes, *content),
            )


def write_cvat_ultralytics(directory, classes, splits):
    """The export contains no images, and no text file for an image without boxes."""
    list_names = {split: f"{split}.txt" for split in splits}
    write_text_file(
        directory / "data.yaml",
        yaml.dump({"names": dict(enumerate(classes)), "path": ".", **list_names}),
    )
    for split, images in splits.items():
        write_text_file(
            directory / list_names[split],
            "".join(f"data/images/{split}/{name}\n" for name in images),
        )
        for name, content in images.items():
            if content[2]:
                write_text_file(
                    directory / f"labels/{split}/{Path(name).stem}.txt",
                    _format_yolo(classes, *content),
                )


def _import_into_label_studio(splits):
    """Merge the splits, which Label Studio does not have, and rename the images as on upload."""
    return {
        f"{_compute_hash(name)[:8]}-" + re.sub(r"[^-\w.]", "", name.replace(" ", "_")): content
        for images in splits.values()
        for name, content in images.items()
    }


def write_label_studio_coco(directory, classes, splits):
    images = {
        f"../../media/upload/2/{name}": content if content[2] else (None, None, [])
        for name, content in _import_into_label_studio(splits).items()
    }
    content = _make_coco(images, classes, 0, info={"contributor": "Label Studio"})
    write_text_file(directory / "result.json", json.dumps(content))


def write_label_studio_yolo(directory, classes, splits):
    write_text_file(directory / "classes.txt", "".join(f"{name}\n" for name in classes))
    write_text_file(directory / "notes.json", json.dumps({"categories": [], "info": {}}))
    for name, content in _import_into_label_studio(splits).items():
        name = f"{_compute_hash(name)[:8]}__{name}"
        write_blank_image(directory / "images" / name, *content[:2])
        write_text_file(
            directory / f"labels/{Path(name).stem}.txt", _format_yolo(classes, *content)
        )


def make_roboflow_name(name, copy_id=""):
    return (
        re.sub(r"[^A-Za-z0-9_]+", "-", Path(name).stem)
        + f"_jpg.rf.{_compute_hash(name + copy_id)}.jpg"
    )


def _apply_roboflow_preprocessing(directory, images):
    """Write the README files, and return the images renamed and stretched to 640×640."""
    steps = "The following pre-processing was applied to each image:\n* Resize to 640x640 (Stretch)"
    write_text_file(
        directory / "README.roboflow.txt", f"{steps}\n\nNo image augmentation techniques.\n"
    )
    write_text_file(directory / "README.dataset.txt", "# Things\n")
    stretched_images = {}
    for name, (width, height, boxes) in images.items():
        stretched_boxes = [
            (class_name, 640 * x0 / width, 640 * y0 / height, 640 * x1 / width, 640 * y1 / height)
            for class_name, x0, y0, x1, y1 in boxes
        ]
        stretched_images[make_roboflow_name(name)] = (640, 640, stretched_boxes)
    return stretched_images


def write_roboflow_coco(directory, classes, splits):
    for split, images in splits.items():
        content = _make_coco(_apply_roboflow_preprocessing(directory, images), classes, 1)
        content["categories"] = [
            {"id": 0, "name": "things", "supercategory": "none"},
            *({**category, "supercategory": "things"} for category in content["categories"]),
        ]
        write_text_file(directory / split / "_annotations.coco.json", json.dumps(content))


def write_roboflow_yolo(directory, classes, splits):
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_text_file(directory / "data.yaml", f"{paths}\nnc: {len(classes)}\nnames: {classes}\n")
    for split, images in splits.items():
        for name, content in _apply_roboflow_preprocessing(directory, images).items():
            write_blank_image(directory / split / "images" / name, *content[:2])
            write_text_file(
                directory / split / f"labels/{Path(name).stem}.txt", _format_yolo(classes, *content)
            )


EXPORT_WRITERS = (
    write_cvat_coco,
    write_cvat_darknet,
    write_cvat_ultralytics,
    write_label_studio_coco,
    write_label_studio_yolo,
    write_roboflow_coco,
    write_roboflow_yolo,
)
