"""The parts of `--ray` that need no cluster."""

import pickle
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from rawdet import RawError
from rawdet.commands.batch.ray_cluster import plan_actor_pool, validate_cluster_address
from rawdet.commands.batch.ray_worker import (
    PAYLOAD_COLUMN,
    DetectorWorker,
    DriverContext,
    identify_model,
    iterate_tasks,
)
from rawdet.detectors.base import Detector
from rawdet.raw.resampling import InputSize

load_model = partial(Detector, ["car"], InputSize(), "adaptive")


@pytest.fixture
def context(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAWDET_PLUGINS", "")
    Path("a.dng").write_bytes(b"first")
    return DriverContext(load_model, identify_model(load_model()))


def run_task(context, task):
    worker = DetectorWorker(context, lambda detector, items: items, 1)
    rows = worker({PAYLOAD_COLUMN: pickle.dumps(task)})
    return [pickle.loads(row[PAYLOAD_COLUMN]) for row in rows]


@pytest.mark.parametrize(
    ("nodes", "use_gpu", "expected"),
    [
        ([{"CPU": 16}, {"CPU": 8}, {}], True, (6, 4, 0)),
        ([{"CPU": 6}], True, (2, 3, 0)),
        ([{"CPU": 1}, {"CPU": 1}], True, (2, 1, 0)),
        ([{"CPU": 64}, {"CPU": 32, "GPU": 4}, {"CPU": 4, "GPU": 1}], True, (5, 4, 1)),
        ([{"CPU": 8, "GPU": 1}], False, (2, 4, 0)),
    ],
)
def test_plan_actor_pool_fills_nodes(nodes, use_gpu, expected):
    assert plan_actor_pool(nodes, use_gpu) == expected


def test_tasks_cover_each_frame_once_and_keep_sequences_together():
    sequence = [Path(f"clip.raw#{index}") for index in range(100)]
    groups = [[Path(f"{index}.dng")] for index in range(200)]
    groups.insert(50, sequence)
    tasks = [task.items for task in iterate_tasks(groups, Path, 2)]
    assert sum(tasks, []) == sum(groups, [])
    assert [items for items in tasks if len(items) > 32] == [sequence]


def test_worker_yields_long_task_in_parts(context):
    (task,) = iterate_tasks([[Path(f"a.dng#{index}") for index in range(40)]], Path, 1)
    assert run_task(context, task) == [task.items[:32], task.items[32:]]


@pytest.mark.parametrize(
    ("change_file", "reason"),
    [(Path.unlink, "is not visible"), (lambda path: path.write_text("other"), "has other content")],
)
def test_worker_names_file_that_differs_from_drivers(context, change_file, reason):
    (task,) = iterate_tasks([[Path("a.dng")]], Path, 1)
    change_file(Path("a.dng"))
    with pytest.raises(RawError, match=f"^{Path('a.dng').absolute()}: {reason} on Ray node"):
        run_task(context, task)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"code_fingerprint": "0"}, "another version"), ({"model_identity": ("", "0")}, "--model")],
)
def test_worker_rejects_other_code_or_model(context, changes, message):
    (task,) = iterate_tasks([[Path("a.dng")]], Path, 1)
    with pytest.raises(RawError, match=message):
        run_task(replace(context, **changes), task)


def test_closed_port_is_reported_with_its_address():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        with pytest.raises(RawError, match=f"^--ray {address}: cannot reach the cluster"):
            validate_cluster_address(address)


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:x", "ray://127.0.0.1:10001"])
def test_malformed_address_is_rejected(address):
    with pytest.raises(RawError, match="HOST:PORT"):
        validate_cluster_address(address)
