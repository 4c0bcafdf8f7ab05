"""`--ray` on a real two-node cluster on loopback. Skipped unless Ray is installed."""

import importlib.util
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from benchmarks.scale import write_model
from tests.support.helpers import (
    RELEASE_0_2_DIRECTORY,
    build_cli_command,
    run_cli,
    run_subprocess,
    write_toy_dataset,
)
from tests.support.released_fixtures import read_json
from tests.support.video_clips import write_clip

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]

MODEL_PATH = RELEASE_0_2_DIRECTORY / "adaptive.onnx"
FRAME_COUNT = 1000
TIMEOUT_SECONDS = 600
# Prints the address, and stops its nodes when standard input is closed.
CLUSTER_PROGRAM = """
import sys
from rawdet.commands.batch.ray_cluster import restrict_new_nodes_to_loopback

with restrict_new_nodes_to_loopback():
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
    cluster.add_node()
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """Yield the address of a cluster with one CPU on each node, and the id of its parent."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # for the drivers
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        with subprocess.Popen(
            [sys.executable, "-c", CLUSTER_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = process.stdout.readline().strip()
            assert address
            yield address, process.pid


def find_actor_pids(parent_pid):
    """Return the ids of the detector actors among the descendants of `parent_pid`."""
    pids = []
    for path in Path(f"/proc/{parent_pid}/task").glob("*/children"):
        with suppress(OSError):  # the process or thread has ended
            for pid in map(int, path.read_text().split()):
                is_actor = b"ray::MapWorker" in Path(f"/proc/{pid}/cmdline").read_bytes()
                pids += [pid] if is_actor else find_actor_pids(pid)
    return pids


def count_results(directory):
    journals = directory.glob(".rawdet-journal-*")
    return sum(path.read_bytes().count(b'\t["frames",') for path in journals)


def test_detect_with_killed_worker_equals_single_process(cluster, tmp_path):
    address, cluster_pid = cluster
    write_model(tmp_path / "model.onnx")
    rng = np.random.default_rng(0)
    levels = rng.integers(200, 3000, (FRAME_COUNT, 1, 1), "<u2")
    mosaics = levels + rng.integers(0, 200, (FRAME_COUNT, 32, 32), "<u2")
    clips = [*np.split(mosaics[: FRAME_COUNT // 2], 5), *mosaics[FRAME_COUNT // 2 :, None]]
    for index, clip in enumerate(clips):
        write_clip(tmp_path / f"frames/{index}.raw", clip)
    arguments = ["detect", tmp_path / "frames", "--model", tmp_path / "model.onnx"]
    arguments += ["--no-pictures", "--output"]
    run_cli(*arguments, tmp_path / "expected")

    command = build_cli_command(*arguments, tmp_path / "out", "--ray", address)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(command) as driver:
        try:
            while count_results(tmp_path / "out") < FRAME_COUNT // 2:
                assert driver.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            actor_pid, _ = find_actor_pids(cluster_pid)
            os.kill(actor_pid, signal.SIGKILL)
            assert count_results(tmp_path / "out") < 0.8 * FRAME_COUNT
            assert driver.wait(TIMEOUT_SECONDS) == 0
        finally:
            driver.kill()
    assert count_results(tmp_path / "out") == FRAME_COUNT
    assert read_json(tmp_path / "out/detections.json") == read_json(
        tmp_path / "expected/detections.json"
    )


def test_path_that_worker_cannot_see_gives_one_line(cluster, tmp_path):
    # This path names an open file in the driver, and nothing in an actor.
    with (RELEASE_0_2_DIRECTORY / "frames/scene.dng").open("rb") as file:
        descriptor = os.dup2(file.fileno(), 900)
    (tmp_path / "a.dng").symlink_to(f"/proc/self/fd/{descriptor}")
    arguments = [tmp_path / "a.dng", "--model", MODEL_PATH, "--output", tmp_path / "out"]
    try:
        command = build_cli_command("detect", *arguments, "--ray", cluster[0])
        result = run_subprocess(command, pass_fds=[descriptor])
    finally:
        os.close(descriptor)
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"rawdet: {tmp_path / 'a.dng'}: is not visible on Ray node")
    assert result.returncode == 1


def test_eval_equals_single_process(cluster, tmp_path):
    arguments = ["eval", write_toy_dataset(), "--model", MODEL_PATH, "--output"]
    run_cli(*arguments, tmp_path / "expected")
    result = run_subprocess(build_cli_command(*arguments, tmp_path / "out", "--ray", cluster[0]))
    assert result.returncode == 0, result.stderr
    for name in ("results.csv", "confusion.csv"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
