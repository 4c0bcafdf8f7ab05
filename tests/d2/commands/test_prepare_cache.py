"""`rawdet prepare` fills the frame cache despite a full disk, a kill or invalid input."""

import json
import multiprocessing
import time
import tracemalloc

import cv2
import numpy as np
import pytest

import rawdet.commands.prepare  # noqa: F401 (imported once, before any fork or memory tracing)
from tests.support.helpers import (
    make_coco_labels,
    run_cli,
    run_cli_expecting_error,
    write_dng,
    write_toy_dataset,
)
from tests.support.output_safety import limit_file_size


@pytest.fixture
def arguments(tmp_path):
    return (
        *("prepare", "--config-file", "quick", "OUTPUT_DIR", tmp_path / "out"),
        *("DATASETS.TRAIN", "toy_train", "DATASETS.TEST", "toy_val"),
    )


def get_change_times(directory):
    return {path: path.stat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


def test_prepare_reports_full_disk_and_leaves_no_temporary_files(arguments, tmp_path):
    write_toy_dataset()
    with limit_file_size(4096):
        message = run_cli_expecting_error(*arguments)
    assert "cannot write the cache" in message
    assert not list((tmp_path / "cache").iterdir())


def test_prepare_resumes_after_kill_without_modifying_dataset(arguments, tmp_path, capsys):
    dataset_directory = write_toy_dataset(100)
    cache_directory = tmp_path / "cache"
    initial_change_times = get_change_times(dataset_directory)
    process = multiprocessing.get_context("fork").Process(target=run_cli, args=arguments)
    process.start()
    try:
        while process.is_alive() and len(list(cache_directory.glob("*.frame"))) < 5:
            time.sleep(0.005)
    finally:
        process.kill()
        process.join()
    entry_times = {path: path.stat().st_mtime_ns for path in cache_directory.glob("*.frame")}
    assert entry_times

    run_cli(*arguments)
    assert "toy_train: 100 images, 100 ready" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in entry_times} == entry_times
    assert get_change_times(dataset_directory) == initial_change_times


def test_prepare_reports_all_errors_in_one_pass(arguments, tmp_path, capsys):
    directory = write_toy_dataset(6)
    (directory / "raw/0.dng").unlink()
    (directory / "raw/1.dng").write_bytes((directory / "raw/1.dng").read_bytes()[:2000])
    labels = json.loads((directory / "train.json").read_text())
    labels["images"][2].update(width=60, height=60)
    labels["annotations"][3]["category_id"] = 77
    labels["annotations"][4]["bbox"][2] = -5
    (directory / "train.json").write_text(json.dumps(labels))
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert exit_info.value.code == 1
    stdout, stderr = capsys.readouterr()
    for expected in ("'0.jpg'", "1.dng: truncated", "60×60", "category_id 77", "negative width"):
        assert expected in stderr
    for expected in ("boxes: person 1, bicycle 1, car 2", "white 16383", "clipped"):
        assert expected in stdout
    assert cv2.imread(str(tmp_path / "out/prepare/toy_train.jpg")).std() > 20


def test_prepare_memory_does_not_grow_with_frame_count(arguments):
    directory = write_toy_dataset(1)
    pixels = np.ones((400, 600), np.uint16)
    peak_bytes = []
    for frame_count in (20, 120):
        file_names = [f"{index}.dng" for index in range(frame_count)]
        for file_name in file_names:
            write_dng(directory / "raw" / file_name, pixels)
        labels = make_coco_labels([(file_name, 600, 400) for file_name in file_names], [])
        (directory / "train.json").write_text(json.dumps(labels))
        tracemalloc.start()
        try:
            run_cli(*arguments, "DATASETS.TEST", "()")
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 20 * pixels.nbytes
