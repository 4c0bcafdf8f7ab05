"""Tiled, multithreaded rendering of a front-end's output, which bounds its memory use."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from rawdet.frontends.base import (
    Frontend,
    apply_frontend,
    convert_to_uint8,
    resize_to_mosaic,
    with_temporal_state,
)
from rawdet.frontends.regions import add_region_margin
from rawdet.utils.concurrency import count_available_cores

_TILE_SIZE = 768
_MAX_THREADS = 8


def make_region_renderer(
    frontend: nn.Module, mosaic: Tensor, color: Tensor
) -> Callable[[slice, slice], Tensor]:
    """Return a function that renders one region of `mosaic`, as (1, 3, h, w) float RGB.

    The statistics of the full frame are computed once. A front-end that is not a `Frontend` has no
    such step, and receives each region with its margin.

    Args:
        frontend: the front-end, on the device of `mosaic`.
        mosaic: (1, 1, H, W) linear RGGB, of even height and width.
        color: (1, 4, 3), from `RawFrame.color`.

    Returns:
        A function of the region's row slice and column slice, which start at multiples of 16.
    """
    render_tile = (
        frontend.make_tile_renderer(mosaic, color)
        if isinstance(frontend, Frontend)
        else lambda rows, columns: apply_frontend(frontend, mosaic[..., rows, columns], color)
    )

    def render_region(rows: slice, columns: slice) -> Tensor:
        outer, inner = add_region_margin(rows, columns, mosaic.shape[-2:])
        return resize_to_mosaic(mosaic[..., *outer], render_tile(*outer))[..., *inner]

    return render_region


@torch.inference_mode()
def render_tiled(
    frontend: nn.Module,
    linear: np.ndarray,
    color: np.ndarray,
    temporal_state: dict[str, Tensor] | None = None,
) -> np.ndarray:
    """Render one frame with `frontend`.

    A front-end that is not a `Frontend`, or a frame of odd height or width, is rendered untiled.

    Args:
        frontend: the front-end, on any device.
        linear: the (H, W) mosaic, from `RawFrame.linear`.
        color: the (4, 3) color metadata, from `RawFrame.color`.
        temporal_state: the state of the frame's sequence; see `with_temporal_state`.

    Returns:
        (H, W, 3) uint8 RGB.
    """
    device = next(frontend.parameters(), torch.empty(0)).device
    mosaic = torch.from_numpy(linear[None, None]).to(device)
    color_batch = torch.from_numpy(color[None]).to(device)
    height, width = linear.shape
    frontend = with_temporal_state(frontend, temporal_state)

    def convert_to_array(batch: Tensor) -> np.ndarray:
        return cv2.merge(list(convert_to_uint8(frontend, batch[0]).contiguous().cpu().numpy()))

    if not isinstance(frontend, Frontend) or height % 2 or width % 2:
        return convert_to_array(apply_frontend(frontend, mosaic, color_batch))
    image = np.empty((height, width, 3), np.uint8)
    render_region = make_region_renderer(frontend, mosaic, color_batch)

    @torch.inference_mode()  # the mode is thread-local
    def write_tile(origin: tuple[int, int]) -> None:
        rows, columns = (slice(start, start + _TILE_SIZE) for start in origin)
        image[rows, columns] = convert_to_array(render_region(rows, columns))

    origins = list(itertools.product(range(0, height, _TILE_SIZE), range(0, width, _TILE_SIZE)))
    _run_in_thread_pool(write_tile, origins)
    return image


def _run_in_thread_pool(
    function: Callable[[tuple[int, int]], None], items: list[tuple[int, int]]
) -> None:
    """Call `function` on each of `items`, with one torch thread in each worker."""
    # A tile is hundreds of small operations, for which intra-op parallelism is inefficient.
    torch_thread_count = torch.get_num_threads()
    worker_count = min(count_available_cores(), torch_thread_count, len(items), _MAX_THREADS)
    if worker_count == 1:
        list(map(function, items))
        return
    try:
        with ThreadPoolExecutor(
            worker_count, initializer=torch.set_num_threads, initargs=(1,)
        ) as pool:
            list(pool.map(function, items))
    finally:
        torch.set_num_threads(torch_thread_count)
