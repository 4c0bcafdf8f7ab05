"""Helpers for the tests of what released versions wrote; see `released/write.py`."""

import json
import shutil
from pathlib import Path

import numpy as np
import xxhash

from rawdet.cli import main

FIXTURE_ROOT = Path(__file__).parents[1] / "released"
FRAME_DIRECTORY = FIXTURE_ROOT / "0.2.0/frames"
MANIFEST_NAME = ".rawdet-written"
BOX_TOLERANCE_PIXELS = 0.05
SCORE_TOLERANCE = 5e-4


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_released_boxes(model_path, version, name, output_directory):
    """Assert that `model_path` detects what `version` stored for its model `name`.

    Detections are matched by class, score and box, since near-equal scores can swap their order.
    """
    options = ["--model", str(model_path), "--no-pictures", "--output", str(output_directory)]
    main(["detect", str(FRAME_DIRECTORY), *options])
    entries = read_json(output_directory / "detections.json")
    actual_by_frame = {Path(entry["file"]).name: entry["detections"] for entry in entries}
    expected_by_frame = read_json(FIXTURE_ROOT / version / "boxes.json")[name]
    assert actual_by_frame.keys() == expected_by_frame.keys()
    for frame_name, expected_detections in expected_by_frame.items():
        unmatched = actual_by_frame[frame_name]
        assert len(unmatched) == len(expected_detections) > 0, frame_name
        for expected in expected_detections:
            matches = [actual for actual in unmatched if _is_match(actual, expected)]
            assert matches, f"{frame_name}: expected {expected} among {unmatched}"
            unmatched.remove(matches[0])


def _is_match(actual, expected):
    return (
        actual["class"] == expected["class"]
        and abs(actual["score"] - expected["score"]) <= SCORE_TOLERANCE
        and np.allclose(actual["box"], expected["box"], rtol=0, atol=BOX_TOLERANCE_PIXELS)
    )


def enter_fixture_copy(root, monkeypatch):
    """Change to a copy of 0.4.0's working directory, as if that release had run under `root`.

    Some manifest tags hash an absolute path. They are recomputed from the text that 0.4.0 hashed,
    with only `root` substituted and without calling rawdet.
    """
    root = root.resolve()
    shutil.copytree(FIXTURE_ROOT / "0.2.0", root / "0.2.0")
    monkeypatch.chdir(shutil.copytree(FIXTURE_ROOT / "0.4.0", root / "0.4.0"))
    monkeypatch.setenv("DETECTRON2_DATASETS", "datasets")
    fingerprint_inputs = read_json("fingerprint_inputs.json")
    for path in Path().rglob(MANIFEST_NAME):
        manifest = path.read_text()
        for fingerprint, template in fingerprint_inputs.items():
            text = template.replace("<root>", str(root))
            manifest = manifest.replace(fingerprint, xxhash.xxh3_128_hexdigest(text.encode()))
        path.write_text(manifest)


def get_released_arguments(output_name):
    """Return the arguments with which 0.4.0 wrote `output_name`."""
    return read_json(FIXTURE_ROOT / "0.4.0/commands.json")[output_name].split()


def read_owner_tags(directory):
    """Return the set of (file name, owner tag) pairs in the manifest of `directory`."""
    lines = Path(directory, MANIFEST_NAME).read_text().splitlines()
    return {tuple(json.loads(line)[:2]) for line in lines if line}


def assert_rerun_replaces_output(output_name):
    """Assert that the released command accepts its earlier output and keeps its owner tags."""
    output_path = Path(output_name)
    directory = output_path if output_path.is_dir() else output_path.parent
    released_tags = read_owner_tags(directory)
    main(get_released_arguments(output_name))
    released_names = {name for name, _ in released_tags}
    actual_tags = {pair for pair in read_owner_tags(directory) if pair[0] in released_names}
    assert actual_tags == released_tags


def assert_adapt_reuses_output(output_name):
    """Assert that the released `adapt` command accepts its finished run and rewrites no file."""

    def read_modification_times():
        return {path: path.stat().st_mtime_ns for path in Path(output_name).iterdir()}

    expected_times = read_modification_times()
    main(get_released_arguments(output_name))
    assert read_modification_times() == expected_times
