"""`--ray` with the cluster replaced by actors in this process, whose results are interleaved."""

import itertools
import pickle
from pathlib import Path

import pytest

from rawdet import RawError
from rawdet.commands.batch import ray_cluster
from rawdet.commands.batch.ray_worker import PAYLOAD_COLUMN, DetectorWorker, iterate_tasks
from tests.support.helpers import run_cli, run_cli_expecting_error, write_toy_dataset
from tests.support.output_safety import get_exit_code
from tests.support.red_patches import (
    RedPatchDetector,
    make_patch_mosaic,
    read_visible_files,
    write_card,
)
from tests.support.streams import write_bag
from tests.support.video_clips import write_clip

pytestmark = pytest.mark.usefixtures("use_red_patch_detector")


@pytest.fixture(autouse=True)
def cluster_options(monkeypatch):
    """Replace the cluster. It fails after `max_result_count` results."""
    options = {"max_result_count": None}

    def map_frames(cluster, function, groups, get_path):
        def iterate_results(task):
            worker = DetectorWorker(*pickle.loads(pickle.dumps((cluster._context, function))), 1)
            for row in worker({PAYLOAD_COLUMN: pickle.dumps(task)}):
                yield from pickle.loads(row[PAYLOAD_COLUMN])

        tasks = list(iterate_tasks(groups, get_path, 2))[::-1]
        rounds = itertools.zip_longest(*map(iterate_results, tasks))
        for count, result in enumerate(filter(None, itertools.chain.from_iterable(rounds))):
            if count == options["max_result_count"]:
                raise RawError("the cluster is lost")
            yield result

    monkeypatch.setenv("RAWDET_PLUGINS", "")
    monkeypatch.setattr(ray_cluster.RayCluster, "map_frames", map_frames)
    monkeypatch.setattr(ray_cluster, "validate_cluster_address", lambda address: None)
    return options


def write_patch_clip(path, frame_count):
    mosaics = [make_patch_mosaic(8 + index) for index in range(frame_count)]
    write_clip(Path(path), mosaics)
    with Path(path).with_name("sensor.yaml").open("a") as config_file:
        config_file.write(f"\nframe_stride: {mosaics[0].nbytes}")  # flat frames fit other sizes too
    return mosaics


@pytest.mark.parametrize("options", [["--csv", "--crops", "--xmp"], ["--video", "--track"]])
def test_detect_on_cluster_equals_single_process(capsys, options):
    write_card("card", [8, 16])
    Path("card/DCIM/100/2.dng").write_bytes(b"damaged")
    write_bag(Path("a.bag"), write_patch_clip("clips/a.raw", 2))
    Path("a.sensor.yaml").write_text("{black: 0, white: 4095}")
    arguments = ["detect", "card", "clips", "a.bag", *options, "--output"]
    assert get_exit_code([*arguments, "expected"]) == 1
    expected_output = capsys.readouterr()
    assert get_exit_code([*arguments, "out", "--ray", "local"]) == 1
    output = capsys.readouterr()
    assert read_visible_files("out") == read_visible_files("expected")
    assert output.out.startswith("6 of 7 frames")
    assert output.err.splitlines()[-1] == expected_output.err.splitlines()[-1]


def test_tracked_sequence_resumes_from_checkpoint(cluster_options):
    write_patch_clip("clips/a.raw", 36)
    arguments = ["detect", "clips", "--track", "--no-pictures", "--output"]
    run_cli(*arguments, "expected")
    cluster_options["max_result_count"] = 34
    assert "lost" in run_cli_expecting_error(*arguments, "out", "--ray", "local")
    RedPatchDetector.frame_count = 0
    run_cli(*arguments, "out", "--ray", "local")
    assert RedPatchDetector.frame_count == 4
    assert read_visible_files("out") == read_visible_files("expected")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--sequence"]])
def test_resumed_eval_on_cluster_equals_single_process(cluster_options, options):
    def read_predictions(directory):
        journals = sorted(Path(directory).glob(".rawdet-journal-*"))
        lines = [path.read_text().splitlines() for path in journals]
        return [sorted(line for line in part if '\t["frames",' in line) for part in lines]

    arguments = ["eval", write_toy_dataset(3), "--ev", "0", "-2", *options, "--output"]
    run_cli(*arguments, "expected")
    cluster_options["max_result_count"] = 3
    assert "lost" in run_cli_expecting_error(*arguments, "out", "--ray", "local")
    cluster_options["max_result_count"] = None
    run_cli(*arguments, "out", "--ray", "local")
    assert list(map(len, read_predictions("out"))) == [3, 3]
    assert read_predictions("out") == read_predictions("expected")
    assert Path("out/results.csv").read_bytes() == Path("expected/results.csv").read_bytes()


def test_no_merge_reaches_actors(monkeypatch):
    merge_settings = set()

    def record_setting(detector, frame):
        merge_settings.add(detector.temporal_merge)
        return frame

    monkeypatch.setattr(RedPatchDetector, "merge_frame", record_setting)
    write_patch_clip("clips/a.raw", 2)
    run_cli("detect", "clips", "--no-merge", "--output", "out", "--ray", "local")
    assert merge_settings == {False}
