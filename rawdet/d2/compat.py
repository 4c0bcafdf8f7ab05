"""Differences between Detectron2's 0.6 release and its main branch, which both report 0.6."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.engine import create_ddp_model, defaults
from detectron2.engine import launch as detectron2_launch
from detectron2.utils import comm


def compute_padded_size(backbone: Any, sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the (height, width) to which a batch must be padded.

    Args:
        backbone: a Detectron2 backbone, which may require a size divisor or a square input.
        sizes: the (height, width) of each image in the batch.
    """
    constraints = getattr(backbone, "padding_constraints", {})  # main branch only
    stride = max(constraints.get("size_divisibility", backbone.size_divisibility), 1)
    square_size = constraints.get("square_size", 0)
    height, width = (square_size or max(lengths) for lengths in zip(*sizes, strict=True))
    return height + (stride - height % stride) % stride, width + (stride - width % stride) % stride


def compute_repeat_factors(cfg: CfgNode, records: list[dict[str, Any]]) -> torch.Tensor:
    """Return how often each record is sampled per epoch, to oversample rare classes.

    Args:
        cfg: the config, for DATALOADER.REPEAT_THRESHOLD and DATALOADER.REPEAT_SQRT.
        records: N dataset dicts with annotations.

    Returns:
        A float32 tensor of shape (N,), with values of at least 1.
    """
    options = {}
    if "REPEAT_SQRT" in cfg.DATALOADER:  # main branch only
        options["sqrt"] = cfg.DATALOADER.REPEAT_SQRT
    return RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        records, cfg.DATALOADER.REPEAT_THRESHOLD, **options
    )


def build_dense_head_group_norm(channels: int) -> torch.nn.Module:
    """Build the "GN" layer of a RetinaNet or FCOS head.

    Detectron2 0.6 probes the layer with one channel, for which torch rejects 32 groups.
    """
    return torch.nn.GroupNorm(min(32, channels), channels)


def set_float32_precision(cfg: CfgNode) -> None:
    """Apply FLOAT32_PRECISION, a key that only the main branch has, to matmul and cuDNN."""
    if precision := cfg.get("FLOAT32_PRECISION"):
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = precision != "highest"


def override_ddp_options(options: dict[str, Any]) -> AbstractContextManager[Any]:
    """Pass `options` to the `create_ddp_model` call in `DefaultTrainer`'s constructor.

    The constructor has no hook for them, and its own arguments fail on a CPU. With one process or
    no `options`, nothing is replaced.
    """
    if comm.get_world_size() == 1 or not options:
        return nullcontext()

    def wrap_model(model: torch.nn.Module, **default_options: Any) -> torch.nn.Module:
        return create_ddp_model(model, **default_options | options)

    return patch.object(defaults, "create_ddp_model", wrap_model)


def launch(
    main: Callable[..., Any],
    processes_per_machine: int,
    machine_count: int,
    machine_rank: int,
    dist_url: str,
    args: tuple[Any, ...],
) -> None:
    """Call Detectron2's `launch`, or spawn CPU workers where 0.6 would require CUDA.

    Args:
        main: the function that each process calls.
        processes_per_machine: the number of processes to start on each machine.
        machine_count: the number of machines.
        machine_rank: the index of this machine.
        dist_url: the process group's rendezvous URL, or "auto" for a free local port.
        args: the positional arguments of `main`.
    """
    world_size = processes_per_machine * machine_count
    if world_size == 1 or torch.cuda.is_available() or hasattr(comm, "create_local_process_group"):
        detectron2_launch(main, processes_per_machine, machine_count, machine_rank, dist_url, args)
        return
    if dist_url == "auto":
        dist_url = f"tcp://127.0.0.1:{dist.TCPStore('127.0.0.1', 0, is_master=True).port}"
    worker_args = (main, processes_per_machine, world_size, machine_rank, dist_url, args)
    torch.multiprocessing.spawn(_run_cpu_worker, worker_args, processes_per_machine)


def _run_cpu_worker(
    local_rank: int,
    main: Callable[..., Any],
    processes_per_machine: int,
    world_size: int,
    machine_rank: int,
    dist_url: str,
    args: tuple[Any, ...],
) -> None:
    rank = machine_rank * processes_per_machine + local_rank
    dist.init_process_group("gloo", init_method=dist_url, world_size=world_size, rank=rank)
    main(*args)
