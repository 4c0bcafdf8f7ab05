"""Matching records to RAW files, also after a labeling tool has renamed the images."""

import pytest

from rawdet import RawError
from rawdet.commands.input_files import make_label_stems
from rawdet.labels.dataset_source import DatasetSource
from tests.support.label_files import create_empty_files, read_valid_labels, write_coco_image_list
from tests.support.tool_exports import make_roboflow_name


def match_image_names(directory, names, files):
    """Return the file under raw/ that each of the image `names` is matched to."""
    create_empty_files(directory / "raw", files)
    write_coco_image_list(directory / "a.json", names)
    records = read_valid_labels(directory).records
    return [record["file_name"].partition("/raw/")[2] for record in records]


@pytest.mark.parametrize(
    ("names", "files"),
    [
        ([r"..\upload\2\5e1f09ab-a_1.jpg", "12345678-b.jpg"], ["day/a (1).dng", "b.dng"]),
        (["images/0c77d2e4__20240101-a.jpg"], ["20240101-a.dng", "a.dng"]),
        (["0c77d2e4__5e1f09ab-20240101-a.jpg"], ["20240101-a.dng", "a.dng"]),
        (["5e1f09ab-a.jpg"], ["5e1f09ab-a.dng", "a.dng"]),
        (["/data/local-files/?d=images/a%20b.jpg"], ["a b.dng"]),
        (
            [make_roboflow_name("IMG_1 (1).jpg"), make_roboflow_name("v1.2.jpg")],
            ["IMG_1 (1).NEF", "v1.2.dng"],
        ),
        ([make_roboflow_name("day_1_png.jpg")], ["day/1.png", "night/1.png"]),
    ],
)
def test_renamed_images_match_their_files(tmp_path, names, files):
    assert match_image_names(tmp_path, names, files) == files[: len(names)]


@pytest.mark.parametrize(
    ("names", "files", "message"),
    [
        (["20240101-a.jpg"], ["a.dng"], "no RAW file"),
        (["5e1f09ab-a.jpg", "0c77d2e4-b.jpg"], ["5e1f09ab-a.dng", "b.dng"], "no RAW file"),
        (["5e1f09ab-a.jpg"], ["day/a.dng", "night/a.dng"], "could be"),
        (["5e1f09ab-a_b.jpg"], ["a b.dng", "a_b.dng"], "could be"),
        (["5e1f09ab-a.jpg", "0c77d2e4-a.jpg"], ["a.dng"], "both resolve to"),
        ([make_roboflow_name("a-b.jpg")], ["a b.dng", "a-b.dng"], "could be"),
        ([make_roboflow_name("a.jpg", copy) for copy in "12"], ["a.dng"], "no augmentations"),
    ],
)
def test_unmatched_or_ambiguous_name_raises(tmp_path, names, files, message):
    with pytest.raises(RawError, match=message):
        match_image_names(tmp_path, names, files)


def test_make_label_stems_rejects_names_that_cannot_be_matched_back(tmp_path):
    for names in (["day/1.dng", "job/day/1.dng"], ["a/1.dng", "b/1.dng", "a_1_dng.dng"]):
        with pytest.raises(RawError, match="also matches another file"):
            make_label_stems([tmp_path / name for name in names])


def test_match_folders_false_ignores_directories(tmp_path):
    create_empty_files(tmp_path / "raw", ["100NIKON/a.nef"])
    source = DatasetSource(
        write_coco_image_list(tmp_path / "a.json", ["batch7/a.jpg"]), tmp_path / "raw"
    )
    (message,) = source.read().missing_file_errors
    assert "100NIKON/a.nef is in another directory" in message
    (tmp_path / "label_settings.yaml").write_text(message.split("`")[1])
    assert source.read().records[0]["file_name"] == str(tmp_path / "raw/100NIKON/a.nef")


def test_video_frame_names_match_only_an_unambiguous_sequence(tmp_path):
    names = ["frame_000000.PNG", "frame_000012.PNG"]
    assert match_image_names(tmp_path, names, ["a.raw"]) == ["a.raw#0", "a.raw#12"]
    assert match_image_names(tmp_path, ["b/frame_000003"], ["b.raw"]) == ["b.raw#3"]
    with pytest.raises(RawError, match="if it is a video frame"):
        match_image_names(tmp_path, names, [])


def test_video_frame_of_another_clip_does_not_match_the_only_sequence(tmp_path):
    assert match_image_names(tmp_path, ["default/frame_000001.png"], ["a.raw"]) == ["a.raw#1"]
    with pytest.raises(RawError):
        match_image_names(tmp_path, ["other/frame_000001.png"], [])
