"""Tests of the report that `rawdet eval` writes for a Detectron2 run with several front-ends."""

import json

import cv2
import pytest

from rawdet.commands.demo import write_scene_dataset
from tests.support.helpers import RELEASE_0_2_DIRECTORY, read_csv_rows, run_cli


def test_eval_report_is_consistent_across_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rawdet.commands.demo.SPLIT_SIZES", {"train": 1, "val": 20})
    dataset_directory = tmp_path / "datasets/scenes"
    write_scene_dataset(dataset_directory)
    labels = json.loads((dataset_directory / "val.json").read_text())
    for image in labels["images"]:
        image["tags"] = ["all", "fog"] if image["id"] < 4 else ["all"]
    (dataset_directory / "val.json").write_text(json.dumps(labels))
    output_directory = tmp_path / "out"
    arguments = ["eval", dataset_directory, "--model", RELEASE_0_2_DIRECTORY / "adaptive"]
    arguments += ["--output", output_directory]
    run_cli(*arguments, "--frontends", "adaptive", "rgb", "--ev", 0, -6)
    stdout = capsys.readouterr().out

    result_rows = read_csv_rows(output_directory / "results.csv")
    ap = {(row["frontend"], float(row["ev"])): float(row["AP"]) for row in result_rows}
    assert len(ap) == 4
    assert ap["adaptive", 0] > ap["adaptive", -6] + 5
    assert f"{ap['rgb', 0]:.1f} (" in stdout
    assert "adaptive − rgb" in stdout

    difference = float(read_csv_rows(output_directory / "differences.csv")[0]["AP"])
    assert difference == pytest.approx(ap["adaptive", 0] - ap["rgb", 0], abs=2e-3)

    # A tag of every frame has the dataset's paired interval, and a rare tag has none.
    expected_row = read_csv_rows(output_directory / "differences.csv")[0]
    all_row, _, fog_row, _ = read_csv_rows(output_directory / "tag-differences.csv")
    assert all_row["AP_low"] == expected_row["AP_low"] != ""
    assert (fog_row["frames"], fog_row["AP_low"]) == ("3", "")

    training = json.loads((output_directory / "report.json").read_text())["training"]
    assert (training["schedule"]["steps"], training["checkpoint_step"]) == (200, 200)
    assert (training["seed"], training["datasets"]) == (0, ["scenes_train"])

    class_rows = read_csv_rows(output_directory / "classes.csv")[:3]
    mean_class_ap = sum(float(row["AP"]) for row in class_rows) / 3
    assert mean_class_ap == pytest.approx(ap["adaptive", 0], abs=2e-3)

    confusion_rows = read_csv_rows(output_directory / "confusion.csv")
    box_count = len(json.loads((dataset_directory / "val.json").read_text())["annotations"])
    assert sum(int(row["count"]) for row in confusion_rows if row["labelled"]) == 4 * box_count

    report = (output_directory / "report.md").read_text()
    assert "200 steps of" in report and "0 for training" in report
    assert "with 95% intervals" in report
    assert "with 95% intervals" in stdout
    image_paths = [*output_directory.glob("*.png"), *output_directory.glob("*.jpg")]
    assert len(image_paths) == 9
    for path in image_paths:
        assert path.name in report
        assert cv2.imread(str(path)).std() > 10

    # A rerun with fewer conditions deletes the stale files.
    run_cli(*arguments)
    assert not list(output_directory.glob("*rgb*"))
    assert len(read_csv_rows(output_directory / "results.csv")) == 1
