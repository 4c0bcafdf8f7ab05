"""Resampling of a frame to the network's input size, for training, evaluation and inference."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from rawdet.raw.bayer import (
    compute_plane_grid,
    crop,
    downsample,
    downsample_for_window,
    interpolate_window,
)
from rawdet.raw.frame import Box, RawFrame, map_box
from rawdet.raw.io.reader import copy_if_borrowed, open_raw
from rawdet.raw.noise import measure_noise
from rawdet.raw.sensor.config import SensorLike
from rawdet.utils.errors import StrPath

_MAX_ASPECT_RATIO = 4


def round_to_even_size(length: float) -> int:
    """Round `length` to the nearest even integer, at least 2. Ties round down."""
    return max(2, 2 * int(length / 2 + 0.499))


@dataclass(frozen=True)
class InputSize:
    """The rule that determines the size of the network's input.

    Attributes:
        downsample: a fixed integer downsampling factor, or 0 for the largest factor that does not
            go below the size that `min_size` and `max_size` give.
        min_size: the target length of the short edge, as in Detectron2. 0 disables resizing.
        max_size: the maximum length of the long edge, as in Detectron2.
        enlarge: whether a frame smaller than the target is upscaled.
    """

    downsample: int = 0
    min_size: int = 0
    max_size: int = 1333
    enlarge: bool = True

    @classmethod
    def from_short_edge(cls, length: int) -> InputSize:
        """Return a rule with a short edge of `length` pixels, and a long edge of at most 4×."""
        return cls(min_size=length, max_size=_MAX_ASPECT_RATIO * length)

    def get_output_shape(self, height: float, width: float) -> tuple[int, int]:
        """Return the even output (height, width) for `height`×`width` mosaic pixels."""
        scale = self._compute_scale(height, width)
        return round_to_even_size(height * scale), round_to_even_size(width * scale)

    def _compute_scale(self, height: float, width: float) -> float:
        if not self.min_size:
            return 1.0
        scale = min(self.min_size / min(height, width), self.max_size / max(height, width))
        return scale if self.enlarge else min(scale, 1.0)

    def downsample_frame(self, frame: RawFrame) -> RawFrame:
        """Apply integer downsampling: the deterministic first step, which the cache stores."""
        factor = self.downsample or int(1 / self._compute_scale(*frame.sensor_size))
        return downsample(frame, max(1, min(factor, min(frame.mosaic.shape) // 2)))

    def read_downsampled(self, path: StrPath, sensor: SensorLike | None) -> RawFrame:
        """Read a frame and apply `downsample_frame`.

        Unknown noise is measured first, since that requires the full resolution.

        Args:
            path: a RAW file or a frame path (`FILE#N`).
            sensor: the sensor config of a mosaic file, or None to search for it.
        """
        with open_raw(path, sensor) as frame:
            if not frame.noise:
                frame = replace(frame, noise=measure_noise(frame), is_noise_measured=True)
            return copy_if_borrowed(self.downsample_frame(frame))

    def plan_full_frame_resampling(self, frame: RawFrame) -> ResamplePlan:
        """Plan the resize of a full downsampled frame, as used for detection and evaluation."""
        return plan_resampling(frame, frame.window, self.get_output_shape(*frame.mosaic.shape))


@dataclass(frozen=True)
class ResamplePlan:
    """A deferred resize, which can be run with NumPy (`resample`) or on another device.

    Attributes:
        frame: the frame to interpolate from.
        window: the box that the output covers, in sensor coordinates.
        shape: the output (height, width).
    """

    frame: RawFrame
    window: Box
    shape: tuple[int, int]

    @property
    def box(self) -> Box:
        """The full output, as a box in output pixels."""
        return (0, 0, self.shape[1], self.shape[0])

    @property
    def is_identity(self) -> bool:
        """Whether `frame` already has the target window and shape."""
        return (self.frame.window, self.frame.mosaic.shape) == (self.window, self.shape)

    def resample(self) -> RawFrame:
        """Run the plan and return the resized frame."""
        if self.is_identity:
            return self.frame
        return interpolate_window(self.frame, self.window, self.shape)

    def resample_to_linear(self) -> np.ndarray:
        """Return `resample().linear()`, with only one array of the output's size in memory."""
        return self.resample().linear(overwrite=not self.is_identity)

    def compute_interpolation_taps(self, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute the linear interpolation along `axis` (0 for rows, 1 for columns).

        Returns:
            For each output line: the index of the same-phase input line before it, the index of the
            one after it, and the float32 weight of the latter.
        """
        origins, step = compute_plane_grid(self.frame, self.window, self.shape, axis)
        cell, parity = np.divmod(np.arange(self.shape[axis]), 2)
        last_index = (self.frame.mosaic.shape[axis] - 1 - parity) // 2
        position = (np.take(origins, parity) + cell * step).clip(0, last_index)
        lower_index = position.astype(np.int64)
        weight = (position - lower_index).astype(np.float32)
        return (
            2 * lower_index + parity,
            2 * np.minimum(lower_index + 1, last_index) + parity,
            weight,
        )


def compute_window_shape(frame: RawFrame, window: Box) -> tuple[float, float]:
    """Return the (height, width) in `frame.mosaic` of `window`, a box in sensor coordinates."""
    x0, y0, x1, y1 = map_box(window, frame.window, frame.mosaic_box)
    return y1 - y0, x1 - x0


def plan_resampling(frame: RawFrame, window: Box, size: tuple[int, int]) -> ResamplePlan:
    """Plan the resize of one window of a frame.

    At the mosaic's native scale interpolation would only blur, so the nearest Bayer cells are
    cropped instead. The plan's `window` can then differ from the requested one by about a pixel.

    Args:
        frame: the input frame.
        window: the box to resize, in sensor coordinates.
        size: the output (height, width).
    """
    x0, y0, x1, y1 = map_box(window, frame.window, frame.mosaic_box)
    if abs(x1 - x0 - size[1]) > 2 or abs(y1 - y0 - size[0]) > 2:
        return ResamplePlan(downsample_for_window(frame, window, size), window, size)
    left = (x0 + x1 - size[1]) / 2
    top = (y0 + y1 - size[0]) / 2
    cropped = crop(frame, 2 * max(0, round(left / 2)), 2 * max(0, round(top / 2)), size[1], size[0])
    return ResamplePlan(cropped, cropped.window, size)
