"""`rawdet render`: write the output of a front-end as full-size images."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from rawdet.commands.frame_writer import FrameWriter, TemporalState
from rawdet.frontends.spec import RGB_DENOISED_FRONTEND, RGB_FRONTEND, RGB_TONE_MAPPED_FRONTEND
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.reader import read_raw
from rawdet.raw.isp import denoise_rgb_image, run_isp
from rawdet.raw.resampling import ResamplePlan
from rawdet.raw.sensor.config import SensorLike
from rawdet.raw.temporal.state import merge_into_state
from rawdet.utils.concurrency import consume_in_background, make_progress_bar, prefetch_results
from rawdet.utils.errors import RawError
from rawdet.utils.frame_errors import format_frame_error, wrap_frame_errors
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.signals import defer_stop_signals, raise_if_stop_requested

if TYPE_CHECKING:
    from torch import nn


def render_frame(
    frame: RawFrame,
    frontend: nn.Module | None,
    as_shot: bool = True,
    temporal_state: TemporalState | None = None,
    libraw_name: str = RGB_FRONTEND,
    temporal_merge: bool = True,
) -> np.ndarray:
    """Render a frame at full resolution.

    Args:
        frame: The frame to render.
        frontend: The front-end, or None for LibRaw.
        as_shot: Whether LibRaw uses the as-shot white balance.
        temporal_state: The temporal state of the frame's sequence, which is updated.
        libraw_name: The LibRaw front-end to use if `frontend` is None.
        temporal_merge: Whether a noisy frame is merged with the earlier ones. LibRaw's never is.

    Returns:
        (H, W, 3) uint8 RGB, of the size of `frame.mosaic`.
    """
    if frontend is None:
        image = run_isp(frame, as_shot, libraw_name == RGB_TONE_MAPPED_FRONTEND)
        return denoise_rgb_image(image) if libraw_name == RGB_DENOISED_FRONTEND else image
    # Imported here, so that rendering with LibRaw does not load torch.
    import torch

    from rawdet.frontends.base import with_variance_scale
    from rawdet.frontends.tiling import render_tiled

    if temporal_state is not None and temporal_merge:
        plan = ResamplePlan(frame, frame.window, frame.mosaic.shape)
        result = merge_into_state(plan, temporal_state)
        if result.variance_scale is not None:
            frame = result.plan.frame
            device = next(frontend.parameters(), torch.empty(0)).device
            variance_scale = torch.from_numpy(result.variance_scale).to(device)
            frontend = with_variance_scale(frontend, variance_scale[None, None])
    return render_tiled(frontend, frame.linear(), frame.color(), temporal_state)


def render_files(
    frame_writer: FrameWriter,
    frontend: nn.Module | None,
    output_directory: Path,
    sensor: SensorLike | None = None,
    as_shot: bool = True,
    libraw_name: str = RGB_FRONTEND,
    temporal_merge: bool = True,
) -> list[str]:
    """Write each frame as a PNG of the sensor's size, or into a video.

    Args:
        frame_writer: Lists the frames, and writes their images or videos.
        frontend: As in `render_frame`.
        output_directory: Receives the images or videos.
        sensor: The sensor config for mosaic files.
        as_shot: As in `render_frame`.
        libraw_name: As in `render_frame`.
        temporal_merge: As in `render_frame`.

    Returns:
        An error message for each frame that could not be processed.
    """
    error_messages = []
    outputs = OutputDirectory(output_directory, "render")
    outputs.prepare_outputs(frame_writer.plan_outputs(outputs, ".png"))

    def read_frame(path: Path) -> tuple[Path, RawFrame | str]:
        try:
            with wrap_frame_errors(path):
                return path, read_raw(path, sensor)
        except RawError as error:
            return path, str(error)

    def render_image(path: Path, frame: RawFrame) -> np.ndarray | str:
        state = frame_writer.get_temporal_state(path)
        next_state = None if state is None else dict(state)  # discarded if the frame fails
        try:
            with wrap_frame_errors(path):
                image = render_frame(
                    frame, frontend, as_shot, next_state, libraw_name, temporal_merge
                )
                image = _pad_to_sensor_size(image, frame)
        except RawError as error:
            return format_frame_error(path, error)
        if state is not None:
            state.clear()
            state.update(next_state or {})
        return image

    def iterate_images() -> Iterator[tuple[Path, np.ndarray]]:
        for path, frame in prefetch_results(read_frame, frame_writer.frames, 1):
            raise_if_stop_requested()
            result = frame if isinstance(frame, str) else render_image(path, frame)
            if isinstance(result, str):
                error_messages.append(result)
            else:
                yield path, result
            progress_bar.update()

    # One image is encoded while the next is computed.
    with (
        defer_stop_signals(),
        make_progress_bar(len(frame_writer.frames), "render", "frame") as progress_bar,
        frame_writer.close_video_on_exit(),
    ):
        consume_in_background(lambda item: frame_writer.save(*item), iterate_images())
    return error_messages


def _pad_to_sensor_size(image: np.ndarray, frame: RawFrame) -> np.ndarray:
    """Restore the edges that were cropped to align the Bayer phase, so that boxes line up."""
    left, top, right, bottom = map(int, frame.window)
    padding = (top, frame.sensor_size[0] - bottom, left, frame.sensor_size[1] - right)
    return cv2.copyMakeBorder(image, *padding, cv2.BORDER_REPLICATE) if any(padding) else image
