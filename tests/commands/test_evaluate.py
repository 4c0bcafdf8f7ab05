"""Tests of `rawdet eval` that need no Detectron2."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest

from rawdet import __version__
from rawdet.cli.arguments import ILLUMINATION_NAMES
from rawdet.cli.simulate import _CAMERA_NAMES
from rawdet.labels.splits import find_evaluation_split
from rawdet.simulation.camera import CAMERA_PRESETS, SimulatedCamera
from rawdet.simulation.illumination import ILLUMINATION_PATTERNS
from rawdet.simulation.mosaic_camera import MOSAIC_CAMERA_PRESETS
from rawdet.simulation.scenes import SCENE_CLASSES, SCENE_HEIGHT, SCENE_WIDTH, draw_scene
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    make_coco_labels,
    make_voc_xml,
    read_csv_rows,
    run_cli,
    run_cli_expecting_error,
    write_toy_dataset,
)

MODEL_OPTION = ("--model", RELEASE_0_2_DIRECTORY / "adaptive.onnx")


@pytest.fixture(scope="module")
def scene_dataset_template(tmp_path_factory):
    """Eight labeled scenes as simulated RAW, too few for confidence intervals."""
    directory = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(1)
    images = []
    annotations = []
    for index in range(8):
        image, objects = draw_scene(rng)
        name = f"val_{index:03}.dng"
        SimulatedCamera().write_raw_file(image, directory / "raw" / name, rng.uniform(-3, 0), rng)
        images.append((name, SCENE_WIDTH, SCENE_HEIGHT))
        for class_index, (x0, y0, x1, y1) in objects:
            annotations.append((index, class_index, [x0, y0, x1 - x0, y1 - y0]))
    labels = make_coco_labels(images, annotations, SCENE_CLASSES)
    (directory / "val.json").write_text(json.dumps(labels))
    return directory


@pytest.fixture
def scene_dataset(scene_dataset_template, tmp_path):
    return shutil.copytree(scene_dataset_template, tmp_path / "datasets/scenes")


@pytest.mark.slow
def test_eval_matches_classes_by_synonym_or_map(scene_dataset, tmp_path, capsys):
    def evaluate_class_ap(*options):
        run_cli("eval", scene_dataset, *MODEL_OPTION, *options, "--output", tmp_path / "out")
        rows = read_csv_rows(tmp_path / "out/classes.csv")
        return {row["class"]: float(row["AP"]) for row in rows}

    baseline_ap = evaluate_class_ap()
    assert baseline_ap["car"] > 0
    special_name = "=auto|<b>"  # needs escaping in both CSV and Markdown
    csv_name = f"'{special_name}"
    label_path = scene_dataset / "val.json"
    label_text = label_path.read_text()
    label_path.write_text(label_text.replace("person", "Pedestrian").replace("car", special_name))
    assert evaluate_class_ap() == {
        "Pedestrian": baseline_ap["person"],
        "bicycle": baseline_ap["bicycle"],
        csv_name: 0,
    }
    assert f"No class of the model matches {special_name}" in capsys.readouterr().out
    assert r"=auto\|\<b\>" in (tmp_path / "out/report.md").read_text()
    mapped_ap = evaluate_class_ap("--map", f"car={special_name}", "--classes", special_name)
    assert mapped_ap == {csv_name: baseline_ap["car"]}


@pytest.mark.slow
def test_eval_writes_nothing_for_a_missing_or_incomplete_dataset(scene_dataset, tmp_path):
    def get_error_message(dataset):
        return run_cli_expecting_error("eval", dataset, *MODEL_OPTION, "--output", tmp_path / "out")

    assert "nowhere: no such directory" in get_error_message("nowhere")
    assert "a dataset is a directory with raw/" in get_error_message(tmp_path)
    os.truncate(scene_dataset / "raw/val_007.dng", 5000)
    assert "val_007.dng: truncated" in get_error_message(scene_dataset)
    shutil.move(scene_dataset / "raw/val_007.dng", tmp_path)
    assert "no RAW file for 'val_007.dng'" in get_error_message(scene_dataset)
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.slow
def test_eval_accepts_an_illumination_name_as_ev(scene_dataset, tmp_path):
    options = ["--ev", 0, "shade", "--defects", "--output", tmp_path / "out"]
    run_cli("eval", scene_dataset, *MODEL_OPTION, *options)
    daylight_row, shade_row = read_csv_rows(tmp_path / "out/results.csv")
    assert shade_row["ev"] == "shade"
    assert float(shade_row["AP"]) < float(daylight_row["AP"]) - 5


@pytest.mark.slow
def test_eval_omits_intervals_for_few_frames(tmp_path, capsys):
    run_cli("eval", write_toy_dataset(), *MODEL_OPTION, "--output", tmp_path / "out")
    for text in (capsys.readouterr().out, (tmp_path / "out/report.md").read_text()):
        assert "95%" not in text
        assert "fewer than 20 frames" in text


@pytest.mark.slow
def test_eval_states_its_setup_and_scores_each_tag(scene_dataset, tmp_path, monkeypatch):
    output_directory = tmp_path / "out,token=s3cret"
    arguments = ["eval", scene_dataset, *MODEL_OPTION, "--output", output_directory]
    for name in ("plot_precision_recall", "plot_confusion_matrix"):
        monkeypatch.setattr(f"rawdet.report.evaluation.writer.{name}", lambda *_: None)
    label_path = scene_dataset / "val.json"
    labels = json.loads(label_path.read_text())
    for annotation in labels["annotations"]:
        annotation["area"] = 5  # it outranks the area of the box
    subset = labels | {"images": labels["images"][:3]}
    subset["annotations"] = [entry for entry in labels["annotations"] if entry["image_id"] < 3]
    label_path.write_text(json.dumps(subset))
    run_cli(*arguments)
    (expected,) = read_csv_rows(output_directory / "results.csv")
    assert float(expected["APs"]) >= float(expected["AP"]) > 0
    assert expected["APm"] == ""
    assert not (output_directory / "tags.csv").exists()

    tag = "=night|100%"
    for image in labels["images"][:3]:
        image["tag"] = [tag, *(f"tag {image['id']} {index}" for index in range(10))]
    label_path.write_text(json.dumps(labels))
    run_cli(*arguments)
    rows = read_csv_rows(output_directory / "tags.csv")
    assert len(rows) == 32
    assert [(row["tag"], row["frames"]) for row in rows[:2]] == [("", "5"), (f"'{tag}", "3")]
    assert rows[1]["AP"] == expected["AP"]
    (journal_path,) = output_directory.glob(".rawdet-journal-*")
    assert journal_path.read_text().count('["frames",') == 8  # adding tags reran no frame

    texts = {path.suffix: path.read_text() for path in output_directory.glob("report.*")}
    assert r"| =night\|100% | 3 |" in texts[".md"]
    assert r"=night\textbar{}100\% & 3 &" in texts[".tex"]
    for text in (texts[".md"], texts[".tex"]):
        assert "20 most frequent of 32 tags" in text
        assert "8 frames of" in text and f"rawdet {__version__}" in text
    assert not any("s3cret" in text for text in texts.values())
    content = json.loads(texts[".json"])
    assert (content["frames"], content["version"], content["training"]) == (8, __version__, None)
    assert shlex.split(content["command"])[:-1] == ["rawdet", *map(str, arguments[:-1])]
    assert content["command"] in texts[".md"]


def test_find_evaluation_split_accepts_a_directory_label_file_or_name(monkeypatch):
    directory = write_toy_dataset()
    monkeypatch.chdir(directory / "raw")
    for name in (directory, directory / "val.json", "toy_val", "..", "../val.json"):
        assert find_evaluation_split(str(name)).label_path.samefile(directory / "val.json")
    assert find_evaluation_split(str(directory / "train.json")).label_path.name == "train.json"


def test_find_evaluation_split_recognizes_the_pascalraw_layout(tmp_path):
    directory = tmp_path / "datasets/PASCALRAW"
    for name in ("original/raw", "annotations", "trainval"):
        (directory / name).mkdir(parents=True)
    (directory / "original/raw/2014_000000.nef").symlink_to(write_toy_dataset(1) / "raw/0.dng")
    annotation = make_voc_xml([("car", 50, 60, 350, 300, 0)])
    (directory / "annotations/2014_000000.xml").write_text(annotation)
    for split in ("train", "val"):
        (directory / f"trainval/{split}.txt").write_text("2014_000000")
    for name in (directory, directory / "trainval/val.txt", "pascalraw_val"):
        source = find_evaluation_split(str(name))
        assert source.label_path.name == "val.txt"
        assert not source.read().missing_file_errors
    moved_directory = directory.rename(tmp_path / "download")
    assert not find_evaluation_split(str(moved_directory)).read().missing_file_errors


def test_cli_choices_equal_the_simulator_presets():
    """The parser lists the names itself, because importing the presets would slow down --help."""
    assert list(ILLUMINATION_NAMES) == list(ILLUMINATION_PATTERNS)
    assert sorted(_CAMERA_NAMES) == sorted([*CAMERA_PRESETS, *MOSAIC_CAMERA_PRESETS])
