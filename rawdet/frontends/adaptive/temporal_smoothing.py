"""Smoothing of image statistics over a frame sequence, with a reset at each scene cut."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet.frontends.adaptive.statistics import SAMPLE_GRID_SIZE

_UPDATE_RATE = 1 / 60  # the weight of each new frame: a time constant of about 2 s of video
_LOCAL_RATE_FACTOR = 3  # the local gain adapts this many times as fast
# A scene cut changes half of the frame by more than this, after the global change is compensated.
# A global change of twice as much is also a cut.
_CUT_THRESHOLD_STOPS = 0.5
# It is a cut too if this fraction of the frame exceeds the smoothed highlight level in every
# channel: a lagging exposure would render all that a lamp reveals as white.
_MAX_SATURATED_FRACTION = 0.15
_POOL_SIZE = 6  # in samples; larger pools are less sensitive to motion and noise
_NOISE_FLOOR = 2.0**-6  # as a fraction of the frame's mean; changes below this level are noise


def _compute_median(values: Tensor) -> Tensor:
    """Return the lower median of the 1-D `values`. ONNX has no median operator."""
    return values.topk((int(len(values)) + 1) // 2, largest=False).values[-1]


class TemporalSmoother:
    """Updates exponential moving averages, in the log domain, with the statistics of one frame.

    A frame whose statistics are not finite leaves the state unchanged. Until a finite frame sets
    it, an entry of the state is 0. No method synchronizes with the device.

    Args:
        temporal_state: the state after the previous frame, which is updated in place. None
            disables smoothing, for a frame that is not part of a sequence.
        samples: the frame's (1, 3, SAMPLE_GRID_SIZE²) colors, from `sample_colors`.
        frame_interval: the number of frames since the one that last updated the state.
    """

    def __init__(
        self,
        temporal_state: dict[str, Tensor] | None,
        samples: Tensor,
        frame_interval: Tensor | int = 1,
    ) -> None:
        self._state = temporal_state
        if temporal_state is None:
            return
        grid = samples.view(1, 3, SAMPLE_GRID_SIZE, SAMPLE_GRID_SIZE)
        thumbnail = F.avg_pool2d(grid, _POOL_SIZE)[0].flatten(1)
        previous_thumbnail = temporal_state.get("scene", thumbnail)
        self._darkest_channel = thumbnail.amin(0)
        self._is_finite = thumbnail.isfinite().all()
        self._store_if_finite(temporal_state, "scene", thumbnail)
        brightness_ratios = (thumbnail.mean(0) + 1e-12) / (previous_thumbnail.mean(0) + 1e-12)
        self._global_change_stops = _compute_median(brightness_ratios.log2())
        noise_floor = _NOISE_FLOOR * thumbnail.mean() + 1e-12
        predicted_thumbnail = previous_thumbnail * 2**self._global_change_stops
        residual_stops = ((thumbnail + noise_floor) / (predicted_thumbnail + noise_floor)).log2()
        local_change_stops = _compute_median(residual_stops.abs().amax(0))
        is_cut = (local_change_stops > _CUT_THRESHOLD_STOPS) | (
            self._global_change_stops.abs() > 2 * _CUT_THRESHOLD_STOPS
        )
        self._update_rate = torch.where(is_cut, 1.0, 1 - (1 - _UPDATE_RATE) ** frame_interval)

    def smooth_level(self, name: str, level: Tensor, min_fraction: float = 0.0) -> Tensor:
        """Smooth a linear `level` like `smooth_value`, but track global brightness without lag.

        The result is never below `min_fraction * level`.
        """
        if self._state is None:
            return level
        previous_level = level
        if name in self._state:
            predicted_level = self._state[name] * 2**self._global_change_stops
            # The prediction must not exceed saturation.
            previous_level = torch.minimum(predicted_level, level.clamp(min=1))
            is_saturated = self._darkest_channel > previous_level.amax()
            is_cut = is_saturated.to(level).mean() > _MAX_SATURATED_FRACTION
            self._update_rate = torch.where(is_cut, 1.0, self._update_rate)
            # A previous level of 0 is an empty state.
            previous_level = torch.maximum(
                previous_level, previous_level.sign() * min_fraction * level
            )
        return self._update_average(self._state, name, previous_level, level)

    def smooth_value(self, name: str, value: Tensor) -> Tensor:
        """Update the moving average stored as `name` with the positive `value`, and return it."""
        if self._state is None:
            return value
        return self._update_average(self._state, name, self._state.get(name, value), value)

    def smooth_offset(self, name: str, offset: Tensor) -> Tensor:
        """Smooth a linear `offset` of either sign, which tracks global brightness without lag."""
        if self._state is None:
            return offset
        previous = (
            self._state[name] * 2**self._global_change_stops if name in self._state else offset
        )
        average = offset + (previous - offset) * (1 - self._update_rate)
        self._store_if_finite(self._state, name, average)
        return average

    def compute_gain_lag(self, level_stops: Tensor, gain_stops: Tensor) -> Tensor | None:
        """Return the stops to add to a local gain, so that it changes slowly in static areas.

        The lag is measured in unchanged cells and spread to their neighbors, so that a moving
        object gets its own gain at once and leaves no trail.

        Args:
            level_stops: (1, 1, 32, 32), the base-2 logarithm of the sensor's level.
            gain_stops: (1, 1, 32, 32), that of the gain from the sensor's level to the output.

        Returns:
            (1, 1, 32, 32), or None for a frame that is not part of a sequence.
        """
        if self._state is None:
            return None
        current = torch.cat([level_stops, gain_stops], 1)
        previous = self._state.get("local_stops", torch.zeros_like(current))
        level_change, gain_change = (current - previous).split(1, 1)
        level_change = level_change - self._global_change_stops
        gain_change = gain_change + self._global_change_stops
        weight = (2 - 2 * level_change.abs() / _CUT_THRESHOLD_STOPS).clamp(0, 1)
        weight = weight * previous.abs().amax().sign()  # all zeros is an empty state
        sums = F.avg_pool2d(torch.cat([weight * gain_change, weight], 1), 3, 1, 1)
        decay = (1 - self._update_rate) ** _LOCAL_RATE_FACTOR
        lag = -decay * sums[:, :1] / sums[:, 1:].clamp(min=0.3)
        # The lag must not turn a newly lit area white.
        lag = torch.minimum(lag, (-F.max_pool2d(level_stops + gain_stops, 3, 1, 1)).relu())
        self._store_if_finite(
            self._state, "local_stops", torch.cat([level_stops, gain_stops + lag], 1)
        )
        return lag

    def _update_average(
        self, state: dict[str, Tensor], name: str, previous_value: Tensor, value: Tensor
    ) -> Tensor:
        previous_value = torch.where(previous_value > 0, previous_value, value)
        average = value * (previous_value / value) ** (1 - self._update_rate)
        self._store_if_finite(state, name, average)
        return average

    def _store_if_finite(self, state: dict[str, Tensor], name: str, value: Tensor) -> None:
        is_finite = self._is_finite & value.isfinite().all()
        state[name] = torch.where(is_finite, value, state.get(name, torch.zeros_like(value)))
