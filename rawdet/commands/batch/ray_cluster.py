"""`--ray ADDRESS`: processing frames with a pool of Ray Data actors."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
import secrets
import signal
import socket
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rawdet.commands.batch.ray_worker import (
    PAYLOAD_COLUMN,
    DetectorWorker,
    DriverContext,
    FrameFunction,
    identify_model,
    iterate_tasks,
)
from rawdet.detectors.base import Detector
from rawdet.utils.errors import RawError
from rawdet.utils.signals import raise_if_stop_requested

LOCAL_ADDRESS = "local"

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_CPUS_PER_ACTOR = 4


class ActorPoolPlan(NamedTuple):
    """The number of actors, and the resources of each."""

    actor_count: int
    cpu_count: int
    gpu_count: int


def plan_actor_pool(node_resources: Sequence[Mapping[str, float]], use_gpu: bool) -> ActorPoolPlan:
    """Plan an actor for each GPU, or without GPUs, actors that fill the nodes' CPUs.

    Args:
        node_resources: The "CPU" and "GPU" counts of each live node.
        use_gpu: False ignores the GPUs.
    """
    nodes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in node_resources]
    if gpu_nodes := [(cpus, gpus) for cpus, gpus in nodes if gpus and use_gpu]:
        cpu_count = min(cpus // gpus for cpus, gpus in gpu_nodes)
        return ActorPoolPlan(sum(gpus for _, gpus in gpu_nodes), cpu_count, 1)
    cpu_counts = [cpus for cpus, _ in nodes if cpus] or [1]  # an autoscaler may add a node
    cpu_count = max(
        range(1, _MAX_CPUS_PER_ACTOR + 1),
        key=lambda size: (sum(cpus // size * size for cpus in cpu_counts), size),
    )
    return ActorPoolPlan(sum(cpus // cpu_count for cpus in cpu_counts), cpu_count, 0)


def validate_cluster_address(address: str) -> None:
    """Raise `RawError` unless `address` accepts connections and Ray is installed.

    Ray itself would retry an unreachable address for minutes.
    """
    if address not in (LOCAL_ADDRESS, "auto"):
        try:
            url = urlsplit(f"//{address}")
            if not (url.hostname and url.port) or url.path:
                raise ValueError
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
        except ValueError as error:
            raise RawError(
                f"--ray must be local, auto or the head node's HOST:PORT, got {address!r}"
            ) from error
        except OSError as error:
            raise RawError(
                f"--ray {address}: cannot reach the cluster ({error.strerror or error})"
            ) from error
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas"))):
        raise RawError(
            "--ray requires Ray Data; run `pip install 'ray[data]'` (rawdet's [ray] extra)"
        )


@contextmanager
def restrict_new_nodes_to_loopback() -> Iterator[None]:
    """Make the Ray nodes that this process starts use only loopback. Must precede `import ray`."""
    from unittest import mock  # slow to import

    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, also on Linux
    # Even without a dashboard and usage reporting, this server queries cloud metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def _discard_stderr() -> Iterator[None]:
    with open(os.devnull, "wb") as null_file, open(os.dup(2), "wb") as original_file:
        os.dup2(null_file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_file.fileno(), 2)


class RayCluster:
    """Runs a detector on a cluster. It connects on first use; call `close` to disconnect.

    Args:
        address: "local" to start a cluster on this machine, "auto", or HOST:PORT.
        detector: The driver's instance of the model.
        load_detector: Loads the same model on an actor. It must be picklable.
        use_gpu: Whether the actors run on the cluster's GPUs, if it has any.
    """

    def __init__(
        self, address: str, detector: Detector, load_detector: Callable[[], Detector], use_gpu: bool
    ) -> None:
        self._address = address
        self._context = DriverContext(
            load_detector, identify_model(detector), detector.temporal_merge
        )
        self._use_gpu = use_gpu
        self._ray: Any = None

    def close(self) -> None:
        """Disconnect, and stop the cluster if it is local."""
        if self._ray:
            self._ray.shutdown()

    def map_frames[Item, Result](
        self,
        function: FrameFunction[Item, Result],
        groups: Sequence[Sequence[Item]],
        get_path: Callable[[Item], Path],
    ) -> Generator[Result]:
        """Yield each result once, as it arrives. A group's results are in order.

        Args:
            function: Runs on the actors.
            groups: As in `iterate_tasks`.
            get_path: As in `iterate_tasks`.

        Raises:
            RawError: The cluster fails, or `function` raises.
        """
        if not groups:
            return
        with self._wrap_ray_errors():
            ray = self._ray or self._connect()
            resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            plan = plan_actor_pool(resources, self._use_gpu)
            rows = [
                {PAYLOAD_COLUMN: pickle.dumps(task)}
                for task in iterate_tasks(groups, get_path, plan.actor_count)
            ]
            actor_count = min(plan.actor_count, len(rows))
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).flat_map(
                DetectorWorker,
                fn_constructor_args=(self._context, function, max(plan.cpu_count, 1)),
                compute=ray.data.ActorPoolStrategy(
                    min_size=1,
                    max_size=actor_count,
                    initial_size=actor_count,
                    # A queued sequence would wait for its actor while another is idle.
                    max_tasks_in_flight_per_actor=2 if max(map(len, groups)) == 1 else 1,
                ),
                num_cpus=plan.cpu_count,
                num_gpus=plan.gpu_count,
            )
            del rows
            for batch in dataset.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                for payload in batch[PAYLOAD_COLUMN].to_pylist():
                    yield from pickle.loads(payload)
                raise_if_stop_requested()

    def _connect(self) -> Any:
        """Initialize Ray, and return its module."""
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_DATA_LOG_LEVEL", "CRITICAL")
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if self._address == LOCAL_ADDRESS:
            # Without a token, any user of this machine could run code on the cluster.
            os.environ["RAY_AUTH_MODE"] = "token"
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
            with restrict_new_nodes_to_loopback():
                self._initialize_ray()
        else:
            os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
            self._initialize_ray()
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray replaces it
        context = self._ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        context.target_max_block_size = 1  # so that each row reaches the driver at once
        context.raise_original_map_exception = True
        return self._ray

    def _initialize_ray(self) -> None:
        import ray.data

        with _discard_stderr():  # the C++ core announces its log level there
            ray.init(
                self._address,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
        self._ray = ray

    @contextmanager
    def _wrap_ray_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Ray's errors share no base class
            cause = getattr(error, "cause", None) or error  # the exception of an actor
            if isinstance(cause, RawError):
                raise RawError(str(cause)) from error
            raise RawError(
                f"--ray {self._address}: {type(cause).__name__}: {cause!s:.300}"
            ) from error
