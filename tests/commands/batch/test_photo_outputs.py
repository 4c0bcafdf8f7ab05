"""`detect` with --csv, --crops, --xmp and class groups, and with several memory cards."""

import os
import shutil
from pathlib import Path

import cv2
import pytest

from rawdet.utils.file_io import TEMPORARY_SUFFIX
from tests.support.helpers import read_csv_rows, run_cli, run_cli_expecting_error
from tests.support.output_safety import get_exit_code
from tests.support.red_patches import RedPatchDetector, read_visible_files, write_card
from tests.support.released_fixtures import read_json

pytestmark = pytest.mark.usefixtures("use_red_patch_detector")

ALL_OUTPUTS = ("--csv", "--crops", "--xmp")


def run_detect(*arguments):
    run_cli("detect", "--output", "out", *arguments)
    return read_visible_files("out")


def test_added_flags_write_outputs_without_inference():
    write_card("card", [8])
    run_detect("card")
    assert sorted(run_detect("card", *ALL_OUTPUTS)) == [
        "0.jpg",
        "crops/car/card_DCIM_100_0_dng_2.jpg",
        "crops/dog/card_DCIM_100_0_dng_1.jpg",
        "detections.csv",
        "detections.json",
        "xmp/card/DCIM/100/0.xmp",
    ]
    assert RedPatchDetector.frame_count == 1
    crop = cv2.imread("out/crops/dog/card_DCIM_100_0_dng_1.jpg", cv2.IMREAD_COLOR_RGB)
    assert crop.shape[:2] == pytest.approx((24, 32), abs=2)  # the network saw half of that
    assert (crop[4:-4, 4:-4].argmax(2) == 0).all()


def test_rerun_writes_only_missing_files():
    write_card("card", [8, 16])
    expected_files = run_detect("card", *ALL_OUTPUTS)
    unchanged_path = Path("out/crops/dog/card_DCIM_100_1_dng_1.jpg")
    inode = unchanged_path.stat().st_ino
    Path("out/crops/dog/card_DCIM_100_0_dng_1.jpg").unlink()
    assert run_detect("card", *ALL_OUTPUTS) == expected_files
    assert run_detect("card") == expected_files
    assert unchanged_path.stat().st_ino == inode


def test_csv_follows_json_when_later_run_omits_flag():
    write_card("a", [8])
    write_card("b", [16])
    run_detect("a", "--csv")
    run_detect("b")
    expected = [
        (entry["file"], entry["picture"], detection["class"], detection["box"][0])
        for entry in read_json("out/detections.json")
        for detection in entry["detections"][:2]
    ]
    rows = read_csv_rows("out/detections.csv")
    assert [(r["file"], r["picture"], r["class"], float(r["x0"])) for r in rows] == expected
    assert len(expected) == 4


def test_outdated_crops_and_sidecars_are_deleted():
    write_card("card", [8, 16])
    run_detect("card", *ALL_OUTPUTS)
    Path("card/DCIM/100/1.dng").unlink()
    assert not [name for name in run_detect("card") if "1_dng" in name or "1.xmp" in name]
    files = run_detect("card", "--crops", "--classes", "vehicle")
    assert [name for name in files if "/" in name] == ["crops/car/card_DCIM_100_0_dng_1.jpg"]
    assert not Path("out/crops/dog").exists()


def test_sidecars_of_user_are_never_modified(capsys):
    write_card("card", [8, 16])
    arguments = ["detect", "card/DCIM/100", "--output", "card/DCIM/100", "--xmp"]
    Path("card/DCIM/100/0.xmp").write_text("mine")
    run_cli(*arguments)
    edited_path = Path("card/DCIM/100/xmp/100/1.xmp")
    edited_path.write_text("edited")
    assert get_exit_code(arguments) == 1
    assert f"{edited_path}: would be overwritten" in capsys.readouterr().err
    assert Path("card/DCIM/100/0.xmp").read_text() == "mine"
    assert edited_path.read_text() == "edited"


def test_files_with_one_stem_get_distinct_sidecars():
    write_card("card", [8, 16])
    Path("card/DCIM/100/1.dng").rename("card/DCIM/100/0.nef")
    names = [name for name in run_detect("card/DCIM/100", "--xmp") if name.endswith(".xmp")]
    assert sorted(names) == ["xmp/100/0.dng.xmp", "xmp/100/0.xmp"]


def test_cards_at_one_path_keep_their_results():
    def insert_card(name):
        shutil.rmtree("card", ignore_errors=True)
        shutil.copytree(name, "card", copy_function=shutil.copyfile)
        return run_detect("card", *ALL_OUTPUTS)

    write_card("a", [8, 16])
    write_card("b", [40])
    first_files = insert_card("a")
    first_entries = read_json("out/detections.json")
    both_files = insert_card("b")
    *earlier_entries, new_entry = read_json("out/detections.json")
    assert earlier_entries == first_entries
    assert (new_entry["file"], new_entry["volume"]) == ("card/DCIM/100/0.dng", 2)
    assert [row["volume"] for row in read_csv_rows("out/detections.csv")] == list("111122")
    assert both_files.keys() - first_files.keys() == {
        new_entry["picture"],
        "crops/car/card_2_DCIM_100_0_dng_2.jpg",
        "crops/dog/card_2_DCIM_100_0_dng_1.jpg",
        "xmp/card_2/DCIM/100/0.xmp",
    }
    changed_names = {name for name in first_files if first_files[name] != both_files[name]}
    assert changed_names == {"detections.json", "detections.csv"}

    assert insert_card("a").keys() == both_files.keys()
    assert read_json("out/detections.json") == [new_entry, *first_entries]


def test_unmounted_card_with_same_relative_path_keeps_its_entries(monkeypatch, tmp_path):
    for name, left in (("a", 8), ("b", 40)):
        write_card(tmp_path / name, [left])
        monkeypatch.chdir(tmp_path / name)
        run_cli("detect", "DCIM", "--output", tmp_path / "out")
        shutil.rmtree("DCIM")
    assert len(read_json(tmp_path / "out/detections.json")) == 2


def test_prelabels_take_groups_and_refuse_second_card():
    write_card("card", [8])
    arguments = ["card", "--format", "coco", "--classes", "animal", "vehicle"]
    expected_files = run_detect(*arguments)
    categories = read_json("out/prelabels.json")["categories"]
    assert [category["name"] for category in categories] == ["dog", "car"]
    write_card("card", [40])
    message = run_cli_expecting_error("detect", "--output", "out", *arguments)
    assert "choose another output directory" in message
    assert read_visible_files("out") == expected_files


def test_sidecars_follow_input_layout_when_later_run_has_parent_directory(caplog):
    write_card("photos/spring", [8])
    run_detect("photos/spring", "--xmp")
    assert "sidecars are in" not in caplog.text
    write_card("photos/autumn", [16])
    names = [name for name in run_detect("photos", "--xmp") if name.endswith(".xmp")]
    assert sorted(names) == ["xmp/photos/autumn/DCIM/100/0.xmp", "xmp/spring/DCIM/100/0.xmp"]
    assert "photos/spring: its sidecars are in out/xmp/spring\n" in caplog.text


def test_sidecars_follow_input_layout_when_later_run_has_subdirectory():
    write_card("card", [8])
    run_detect("card", "--xmp")
    shutil.copytree("card/DCIM/100", "card/DCIM/101")
    assert "xmp/card/DCIM/101/0.xmp" in run_detect("card/DCIM", "--xmp")


def test_numbered_sidecar_directory_is_reported(caplog):
    for year, left in (("2025", 8), ("2026", 40)):
        write_card(f"{year}/trip", [left])
        run_detect(f"{year}/trip", "--xmp")
    assert caplog.messages == ["2026/trip: its sidecars are in out/xmp/trip_2"]
    assert Path("out/xmp/trip_2/DCIM/100/0.xmp").is_file()


def test_files_with_one_flattened_stem_get_distinct_crops():
    write_card("card", [8, 16])
    Path("card/DCIM/100/1.dng").rename("card/DCIM/100_0.dng")
    files = run_detect("card", "--crops")
    assert len([name for name in files if name.startswith("crops/dog/")]) == 2
    assert run_detect("card", "--crops") == files


def test_stale_temporary_file_among_crops_is_deleted():
    write_card("card", [8])
    run_detect("card", "--crops")
    path = Path(f"out/crops/dog/.{'0' * 32}{TEMPORARY_SUFFIX}")
    path.touch()
    os.utime(path, (0, 0))
    run_detect("card", "--crops")
    assert not path.exists()
