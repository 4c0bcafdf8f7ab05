"""Round trips of pre-labels through the converters of Label Studio and of CVAT (Datumaro).

The tests are skipped unless `label-studio-sdk` or `datumaro` is installed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from rawdet.labels.formats.coco import to_coco
from rawdet.labels.formats.yolo import link_yolo_subset, to_yolo
from rawdet.labels.label_set import LabelSet, make_record
from rawdet.labels.splits import find_training_splits
from tests.support.tool_exports import write_blank_image, write_text_file

pytestmark = pytest.mark.slow

CLASSES = ["person", "traffic light"]
SIZE = (256, 128)
BOXES = {
    "a": [("person", 0, 0, 32, 16), ("traffic light", 100.25, 60.25, 160.25, 120.25)],
    "v1.2": [("person", 192, 64, 256, 128)],
    "c": [("traffic light", 8, 16, 40, 48)],
}
# The ids differ from the order of the labels, which is the order of the exported classes.txt.
LABEL_STUDIO_CONFIG = """<View><Image name="image" value="$image"/>
<RectangleLabels name="label" toName="image">
<Label value="person" category="1"/><Label value="traffic light" category="0"/>
</RectangleLabels></View>"""


@pytest.fixture
def prelabel_directory(tmp_path):
    """Write `BOXES` in both pre-label formats, and an empty RAW file for each in export/raw."""
    directory = tmp_path / "prelabels"
    labels = LabelSet(directory, CLASSES, [1, 2])
    for image_id, (stem, boxes) in enumerate(BOXES.items(), 1):
        record = make_record(f"{stem}.jpg", image_id, *SIZE)
        for class_name, *box in boxes:
            labels.add_box(record, stem, box, category_id=CLASSES.index(class_name), iscrowd=0)
        labels.records.append(record)
        write_blank_image(directory / f"images/{stem}.jpg", *SIZE)
        write_text_file(tmp_path / f"export/raw/{stem}.dng", "")
    for name, text in to_yolo(labels, link_yolo_subset(directory)):
        write_text_file(directory / name, text)
    content = to_coco(labels) | {"licenses": []}
    for annotation in content["annotations"]:
        annotation["segmentation"] = []
    write_text_file(directory / "prelabels.json", json.dumps(content))
    return directory


def assert_split_has_boxes(source, stems):
    labels = source.read()
    assert not labels.errors + labels.missing_file_errors
    records = {Path(record["file_name"]).stem: record for record in labels.records}
    assert records.keys() == set(stems)
    for stem, record in records.items():
        assert (record["width"], record["height"]) == SIZE
        annotations = sorted(record["annotations"], key=lambda annotation: annotation["bbox"])
        for annotation, (class_name, *box) in zip(annotations, BOXES[stem], strict=True):
            assert labels.class_names[annotation["category_id"]] == class_name
            np.testing.assert_allclose(annotation["bbox"], box, rtol=0, atol=0.5)


def import_into_label_studio(directory, label_format):
    """Return the path of a task file, whose images are local so that nothing is downloaded."""
    importer = pytest.importorskip(f"label_studio_sdk.converter.imports.{label_format}")
    path = directory.parent / "tasks.json"
    if label_format == "yolo":
        importer.convert_yolo_to_ls(str(directory), str(path))
    else:
        importer.convert_coco_to_ls(str(directory / "prelabels.json"), str(path))
    tasks = json.loads(path.read_text())
    image_directory = shutil.copytree(directory / "images", directory.parent / "export/images")
    for task_id, task in enumerate(tasks):
        image_path = image_directory / Path(task["data"]["image"].rpartition("=")[2]).name
        assert image_path.is_file()
        task |= {"id": task_id, "data": {"image": str(image_path)}}
        for result in task["annotations"][0]["result"]:
            result["from_name"] = "label"  # each importer has its own name for the control tag
    path.write_text(json.dumps(tasks))
    return path


def export_from_label_studio(task_path, label_format):
    module = pytest.importorskip("label_studio_sdk.converter")
    converter = module.Converter(LABEL_STUDIO_CONFIG, None, download_resources=False)
    directory = task_path.parent / "export"
    getattr(converter, f"convert_to_{label_format}")(str(task_path), str(directory), is_dir=False)
    return find_training_splits(str(directory))[0]


@pytest.mark.parametrize("export_format", ["coco", "yolo", "voc"])
@pytest.mark.parametrize("import_format", ["coco", "yolo"])
def test_label_studio_round_trip_preserves_boxes(prelabel_directory, import_format, export_format):
    task_path = import_into_label_studio(prelabel_directory, import_format)
    if export_format == "voc":
        # This exporter truncates to integers, so the pre-labels' rounding error can cost a pixel.
        tasks = json.loads(task_path.read_text())
        for task in tasks:
            for result in task["annotations"][0]["result"]:
                for key in ("x", "y", "width", "height"):
                    result["value"][key] += 1e-3
        task_path.write_text(json.dumps(tasks))
    assert_split_has_boxes(export_from_label_studio(task_path, export_format), BOXES)


def test_label_studio_coco_export_of_exif_rotated_image_is_upright(prelabel_directory):
    task_path = import_into_label_studio(prelabel_directory, "coco")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", SIZE[::-1]).save(task_path.parent / "export/images/a.jpg", exif=exif)
    assert_split_has_boxes(export_from_label_studio(task_path, "coco"), BOXES)


@pytest.mark.parametrize("export_format", ["coco_instances", "voc", "yolo", "yolo_ultralytics"])
@pytest.mark.parametrize("import_format", ["coco", "yolo"])
def test_datumaro_round_trip_preserves_boxes_and_splits(
    prelabel_directory, import_format, export_format
):
    datumaro = pytest.importorskip("datumaro")
    if import_format == "coco":
        path = prelabel_directory / "annotations/instances_default.json"
        write_text_file(path, (prelabel_directory / "prelabels.json").read_text())
        imported = datumaro.Dataset.import_from(str(path), "coco_instances")
    else:
        imported = datumaro.Dataset.import_from(str(prelabel_directory), "yolo")
    image = datumaro.Image.from_numpy(np.zeros((*SIZE[::-1], 3), np.uint8), ext=".jpg")
    items = [
        item.wrap(subset="val" if item.id == "c" else "train", media=image) for item in imported
    ]
    directory = prelabel_directory.parent / "export"
    dataset = datumaro.Dataset.from_iterable(items, categories=imported.categories())
    options = {"label_map": "source"} if export_format == "voc" else {}
    dataset.export(str(directory), export_format, save_media=True, **options)
    training_split, validation_split = find_training_splits(str(directory))
    assert_split_has_boxes(training_split, ["a", "v1.2"])
    assert_split_has_boxes(validation_split, ["c"])
