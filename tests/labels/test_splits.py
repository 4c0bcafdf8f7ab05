"""Selecting the training and validation frames that a dataset declares."""

import shutil
from pathlib import Path

import pytest

from rawdet import RawError
from rawdet.labels.formats.yolo import link_yolo_subset
from rawdet.labels.splits import find_evaluation_split, find_training_splits
from tests.support.helpers import make_voc_xml
from tests.support.label_files import create_empty_files, write_coco_image_list
from tests.support.tool_exports import write_blank_image, write_text_file


def write_yolo_frames(directory, image_names):
    for name in image_names.split():
        write_blank_image(directory / f"{name}.jpg", 8, 8)
        write_text_file(directory / f"{name.replace('images', 'labels')}.txt", "0 .5 .5 .5 .5")
        write_text_file(directory / f"raw/{Path(name).name}.dng", "")


def read_stems(source):
    labels = source.read()
    assert not labels.errors + labels.missing_file_errors
    return "".join(sorted(Path(record["file_name"]).stem for record in labels.records))


def read_split_stems(directory):
    """Return the stems of both splits, which their label paths alone must select as well."""
    sources = list(filter(None, find_training_splits(str(directory))))
    stems = list(map(read_stems, sources))
    assert [read_stems(find_evaluation_split(str(one.label_path))) for one in sources] == stems
    return stems


FLAT = "images/a images/b images/c"
NAMED = "images/train/a images/val/b images/test/c"


@pytest.mark.parametrize(
    ("image_names", "declarations", "expected"),
    [
        (NAMED, "", ["a", "b"]),
        (NAMED, "val: images/test", ["a", "c"]),
        (NAMED, "train: images/val\nval: images/train", ["b", "a"]),
        (NAMED, "train: [images/train, images/val]\nval: images/test", ["ab", "c"]),
        (NAMED, "train: images/val", ["b", "c"]),
        (NAMED, "train: ../train/images\nval: test.txt", ["a", "c"]),
        (NAMED, "train: images\nval: images/val", ["ac", "b"]),
        (NAMED, "train: /job/images/test/\nval: D:\\job\\images\\train\ntest:", ["c", "a"]),
        ("day/images/a night/images/b", "train: night/images\nval: day", ["b", "a"]),
        ("train/images/a", "train: ../train/images\nval: ../valid/images", ["a"]),
        ("train/images/a", "train: set/train/images\nval: set/valid/images", ["a"]),
        (FLAT, "train: lists/first.txt\nval: images/second.txt", ["ab", "c"]),
        (FLAT, "train: [images/a.jpg]\nval: [images/b.jpg, images/c.jpg]", ["a", "bc"]),
        (FLAT, "train: images\nval: images", ["abc"]),
    ],
)
def test_data_yaml_overrides_directory_names(tmp_path, image_names, declarations, expected):
    write_yolo_frames(tmp_path, image_names)
    if image_names == FLAT:
        write_text_file(tmp_path / "lists/first.txt", "./images/a.jpg\n./images/b.jpg\n")
    if "second" in declarations:
        write_text_file(tmp_path / "images/second.txt", "./c.jpg\n")
    write_text_file(tmp_path / "data.yaml", f"{declarations}\nnames: [car]")
    assert read_split_stems(tmp_path) == expected


def test_list_file_overrides_the_val_entry_of_prelabels(tmp_path):
    write_yolo_frames(tmp_path, FLAT)
    write_text_file(tmp_path / "train.txt", "images/a.jpg\nimages/b.jpg\n")
    write_text_file(tmp_path / "val.txt", "images/c.jpg\n")
    write_text_file(tmp_path / "dataset.yml", "train: train.txt\nval: images\nnames: [car]")
    assert read_split_stems(tmp_path) == ["ab", "c"]


def test_obj_data_declares_list_files(tmp_path):
    write_yolo_frames(tmp_path, FLAT)
    write_text_file(tmp_path / "obj.names", "car")
    write_text_file(tmp_path / "obj.data", "train = data/first.txt\nvalid = data/second.txt")
    write_text_file(tmp_path / "first.txt", "data/images/a.jpg")
    write_text_file(tmp_path / "second.txt", "data/images/c.jpg")
    assert read_split_stems(tmp_path) == ["a", "c"]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("val: images/holdout", "`val` names 'images/holdout'"),
        ("val: [images/val, missing.txt]", "`val` names 'missing.txt'"),
        ("val: {a: b}", "`val` must be a path"),
        ("val: moved.txt", "b.txt is in another directory"),
    ],
)
def test_invalid_declaration_is_reported(tmp_path, declaration, message):
    write_yolo_frames(tmp_path, NAMED)
    write_text_file(tmp_path / "moved.txt", "images/test/c.jpg\nimages/b.jpg")
    write_text_file(tmp_path / "data.yaml", f"{declaration}\nnames: [car]")
    try:
        actual = find_evaluation_split(str(tmp_path)).read().errors[0]
    except RawError as error:
        actual = str(error)
    assert message in actual


@pytest.mark.parametrize(
    ("xml_names", "lists"),
    [
        (
            "Annotations/a Annotations/b Annotations/c",
            {
                "ImageSets/Main/Train": "a\nb",
                "ImageSets/Main/Validation": "c",
                "ImageSets/Main/car_Train": "a 1\nb -1",
            },
        ),
        ("annotations/a annotations/b annotations/c", {"splits/train": "a\nb", "splits/val": "c"}),
        ("annotations/train/a annotations/train/b annotations/val/c", {}),
        ("labels/det/a labels/det/b labels/det/c", {"train": "a\nb", "test": "c"}),
        ("annotations/a annotations/b annotations/c", {"train": "a\nb\nc", "val": "c"}),
        (
            "Annotations/a Annotations/b Annotations/c",
            {"ImageSets/train": "a\nb", "ImageSets/val": "c"},
        ),
        (
            "Annotations/a Annotations/b Annotations/c",
            {"imagesets/main/train": "a\nb", "imagesets/main/val": "c"},
        ),
        (
            "Annotations/a Annotations/b Annotations/c",
            {"ImageSets/Main/trainval": "a\nb\nc", "ImageSets/Main/val": "c"},
        ),
    ],
)
def test_voc_validation_frames_are_not_trained_on(tmp_path, xml_names, lists):
    create_empty_files(tmp_path / "raw", ["a.dng", "b.dng", "c.dng"])
    for name in xml_names.split():
        write_text_file(tmp_path / f"{name}.xml", make_voc_xml([("car", 1, 1, 9, 9, 0)]))
    for name, text in lists.items():
        write_text_file(tmp_path / f"{name}.txt", text)
    assert read_split_stems(tmp_path) == ["ab", "c"]


def test_coco_files_are_found_under_any_name(tmp_path):
    create_empty_files(tmp_path / "raw", ["a.dng", "b.dng", "c.dng"])
    write_coco_image_list(tmp_path / "annotations/train_annotations.json", ["a.jpg", "b.jpg"])
    write_coco_image_list(tmp_path / "annotations/test_annotations.json", ["b.jpg"])
    other_path = write_coco_image_list(tmp_path / "old/v1/night.json", ["c.jpg"])
    assert read_split_stems(tmp_path) == ["a", "b"]
    assert read_split_stems(other_path) == ["c"]


def test_training_split_that_is_part_of_validation_split_is_an_error(tmp_path):
    create_empty_files(tmp_path / "raw", ["a.dng", "b.dng"])
    write_coco_image_list(tmp_path / "train.json", ["a.jpg"])
    write_coco_image_list(tmp_path / "val.json", ["a.jpg", "b.jpg"])
    (message,) = find_training_splits(str(tmp_path))[0].read().errors
    assert "1 of its 1 images are also in the validation split" in message


@pytest.mark.parametrize("other_name", ["classes.txt", "data.yaml"])
def test_yolo_config_of_any_name_declares_splits(tmp_path, other_name):
    write_yolo_frames(tmp_path, NAMED)
    other_text = "car" if other_name == "classes.txt" else "{train: images, names: [car]}"
    write_text_file(tmp_path / other_name, other_text)
    write_text_file(tmp_path / "hyp.yaml", "lr0: 0.01\nval: true")
    declarations = "train: [images/val, images/test]\nval: images/train\n"
    write_text_file(tmp_path / "cars.yaml", f"{declarations}names: [car]")
    assert read_split_stems(tmp_path) == read_split_stems(tmp_path / "cars.yaml") == ["bc", "a"]
    write_text_file(tmp_path / "cars.yaml", f"{declarations}nc: 1")
    assert read_split_stems(tmp_path) == ["bc", "a"]


def test_conflicting_yolo_configs_are_an_error(tmp_path):
    write_yolo_frames(tmp_path, NAMED)
    for name, split in (("fold1", "val"), ("fold2", "test")):
        write_text_file(tmp_path / f"{name}.yaml", f"names: [car]\nval: images/{split}")
    with pytest.raises(RawError, match=r"fold2\.yaml: declares other splits than fold1\.yaml"):
        read_split_stems(tmp_path)
    (tmp_path / "fold2.yaml").rename(tmp_path / "data.yaml")
    assert read_split_stems(tmp_path) == ["a", "c"]
    with pytest.raises(RawError, match=r"fold1\.yaml: data\.yaml declares"):
        read_split_stems(tmp_path / "fold1.yaml")


def test_linked_subset_is_read_once_and_its_copy_must_not_diverge(tmp_path):
    directory = tmp_path / "linked"
    write_yolo_frames(directory, FLAT)
    image_directory = link_yolo_subset(directory)
    config = f"names: [car]\ntrain: {image_directory}\nval: {image_directory}"
    write_text_file(directory / "data.yaml", config)
    copy_directory = shutil.copytree(directory, tmp_path / "dereferenced")
    assert read_split_stems(directory) == read_split_stems(copy_directory) == ["abc"]
    assert link_yolo_subset(directory) == image_directory
    assert link_yolo_subset(copy_directory) == "images"
    write_text_file(directory / "train.txt", "images/a.jpg\nimages/b.jpg")
    write_text_file(directory / "val.txt", "images/c.jpg")
    assert read_split_stems(directory) == ["ab", "c"]
    write_text_file(copy_directory / "all-frames/labels/b.txt", "")
    with pytest.raises(RawError, match=r"all-frames/labels/b\.txt: differs from"):
        read_split_stems(copy_directory)


def test_voc_lists_with_nonstandard_names_are_not_ignored(tmp_path):
    create_empty_files(tmp_path / "raw", ["a.dng", "b.dng"])
    for stem, split in (("a", "train"), ("b", "val")):
        write_text_file(tmp_path / f"Annotations/{stem}.xml", make_voc_xml([]))
        write_text_file(tmp_path / f"ImageSets/{split}_list.txt", stem)
    with pytest.raises(RawError, match="has no train split; pass a split's path"):
        read_split_stems(tmp_path)
    assert read_split_stems(tmp_path / "ImageSets/train_list.txt") == ["a"]


def test_labels_match_bmp_files_only_if_there_are_no_other_raw_files(tmp_path):
    write_coco_image_list(tmp_path / "train.json", ["a.jpg"])
    for name in ("a.bmp", "a.raw"):
        create_empty_files(tmp_path / "raw", [name])
        (record,) = find_training_splits(str(tmp_path))[0].read().records
        assert record["file_name"] == str(tmp_path / "raw" / name)
