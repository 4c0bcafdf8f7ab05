"""Resolving an image name in the labels to a file."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rawdet import RawError
from rawdet.commands.input_files import make_output_stems
from rawdet.labels.file_index import FileIndex
from tests.support.label_files import create_empty_files


def build_index(root, names):
    create_empty_files(root, names)
    return FileIndex(root, lambda suffix: True)


@pytest.mark.parametrize(
    ("label", "files", "expected_index"),
    [
        ("night/a.jpg", ["day/a.nef"], None),
        ("C:\\Users\\me\\night\\a.jpg", ["day/a.nef"], None),
        ("night/images/a.jpg", ["day/a.nef"], None),
        ("2023/day/a.jpg", ["2024/day/a.nef"], None),
        ("2023/day/a.jpg", ["day/a.nef", "2023/day/b.nef"], None),
        ("night/a.jpg", ["a.nef", "night/b.nef"], None),
        ("val/a.jpg", ["train/a.nef"], None),
        ("bay/a.jpg", ["harbor/a.nef"], None),
        ("night/a.jpg", ["cine/a.nef"], None),
        ("a.2", ["a.nef"], None),
        ("C:\\Users\\me\\a.JPG", ["100NIKON/a.nef"], 0),
        ("/home/me/Pictures/a.jpg", ["100NIKON/a.nef"], 0),
        ("images/train/a.jpg", ["100NIKON/a.nef"], 0),
        ("D:\\any\\where\\a.jpg", ["a.nef"], 0),
        ("/mnt/job/day/a.jpg", ["day/a.nef", "night/a.nef"], 0),
        ("day/a.jpg", ["2024/day/a.nef", "2024/night/a.nef"], 0),
        ("day/JPG/a.jpg", ["day/NEF/a.nef", "night/NEF/a.nef"], 0),
        ("photos/a.jpg", ["images/a.nef", "photos/a.nef"], 1),
    ],
)
def test_find_requires_compatible_directories(tmp_path, label, files, expected_index):
    actual = build_index(tmp_path, files).find(label)
    assert actual == (None if expected_index is None else str(tmp_path / files[expected_index]))


IMAGE_NAMES = [
    f"{year}/{time}/{stem}"
    for year in ("2023", "2024")
    for time in ("day", "night")
    for stem in "ab"
]


@given(st.sets(st.sampled_from(IMAGE_NAMES)), st.sampled_from(["", "images/", "E:\\job\\"]))
def test_find_never_returns_file_of_another_directory(tmp_path_factory, existing_names, prefix):
    root = tmp_path_factory.mktemp("raw")
    index = build_index(root, [f"{name}.nef" for name in existing_names])
    for name in IMAGE_NAMES:
        expected = str(root / f"{name}.nef") if name in existing_names else None
        assert index.find(f"{prefix}{name}.jpg") == expected


def test_find_resolves_output_stems_of_render(tmp_path):
    names = ["a.NEF", "a.dng", "day/a.dng", "day/b.dng", "x/dusk/c.dng", "y/dusk/c.dng"]
    index = build_index(tmp_path, names)
    stems = list(make_output_stems([tmp_path / name for name in names]).values())
    assert [index.find(f"{stem}.png") for stem in stems[:4]] == [
        str(tmp_path / name) for name in names[:4]
    ]
    for stem in stems[4:]:  # their numbers depend on the order of the inputs to `render`
        with pytest.raises(RawError, match="dusk/c.dng"):
            index.find(f"{stem}.png")


def test_find_ignores_case_and_suffix_and_rejects_ambiguity(tmp_path):
    files = ["DSC_1.NEF", "day/x.dng", "night/x.dng", "night/y.dng", "z.cr2", "z.dng"]
    index = build_index(tmp_path, files)
    for name, expected in {
        "dsc_1.jpg": "DSC_1.NEF",
        "C:\\Users\\me\\DSC_1.JPG": "DSC_1.NEF",
        "images\\night\\x.jpg": "night/x.dng",
        "y": "night/y.dng",
        "z.dng": "z.dng",
    }.items():
        assert os.path.relpath(index.find(name), tmp_path) == expected
    assert index.find("day/y.jpg") is None
    for name in ("x.jpg", "z.jpg"):
        with pytest.raises(RawError, match="could be .* or "):
            index.find(name)
