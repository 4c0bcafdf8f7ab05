"""The `adaptive` front-end in ONNX Runtime. Does not import torch."""

from __future__ import annotations

import itertools
from functools import cache

import cv2
import numpy as np

from rawdet.detectors.base import PreprocessedFrame, RegionRenderer
from rawdet.detectors.onnx.runtimes import GraphFunction, NamedArrays
from rawdet.detectors.renderers.base import FrameRenderer
from rawdet.detectors.renderers.scene_change import (
    compute_level_bounds,
    compute_scene_signature,
    is_same_scene,
    is_within_bounds,
    sample_cells,
)
from rawdet.frontends.adaptive.graphs import (
    CLEAN_SNR,
    GAIN_CELL_SIZE,
    GRAPH_NAMES,
    MIN_MOSAIC_SIZE,
    TEMPORAL_STATE_SHAPES,
    get_graph_path,
)
from rawdet.frontends.regions import add_region_margin
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint

STATISTICS_INTERVAL = 8
"""The maximum number of consecutive frames of a sequence that share one set of statistics."""

# Holding gains that the temporal smoothing is still changing would turn a ramp into visible steps.
_MAX_DRIFT_STOPS = 0.02
_BAND_HEIGHT = 512  # a multiple of the size of the noise blocks
_MAX_UNSPLIT_PIXELS = 4_000_000
_STATISTICS_PREFIX = "statistics."


@cache
def _load_graph(name: str) -> GraphFunction:
    # Only the denoiser's operators are large enough to gain from threads.
    return GraphFunction(get_graph_path(name), is_multithreaded=name == "render_noisy")


class AdaptiveGraphRenderer(FrameRenderer):
    """Runs the graphs that are generated from the untrained `AdaptiveFrontend`.

    For speed it differs from that module in three ways: a clean frame skips the chroma denoiser,
    the learned denoiser runs in INT8, and similar frames of a sequence share their statistics.
    """

    uses_temporal_state = True

    def compute_fingerprint(self) -> str:
        return compute_fingerprint([compute_file_digest(get_graph_path(n)) for n in GRAPH_NAMES])

    def render_frame(self, frame: PreprocessedFrame) -> np.ndarray:
        height, width = frame.resample_plan.shape
        if height * width <= _MAX_UNSPLIT_PIXELS:
            return super().render_frame(frame)
        # A session never releases the memory of its largest call.
        render_region = self.make_region_renderer(frame)
        bands = (slice(top, top + _BAND_HEIGHT) for top in range(0, height, _BAND_HEIGHT))
        return np.concatenate([render_region(rows, slice(None)) for rows in bands])

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        plan = frame.resample_plan
        mosaic = plan.resample_to_linear()
        variance_scale = frame.variance_scale
        if min(plan.shape) < MIN_MOSAIC_SIZE:
            repeats = [-(-MIN_MOSAIC_SIZE // length) for length in plan.shape]
            mosaic = np.tile(mosaic, repeats)
            variance_scale = None if variance_scale is None else np.tile(variance_scale, repeats)
        if frame.temporal_state is None:
            statistics = _compute_statistics(mosaic, plan.frame.color(), {})
        else:
            statistics = _update_statistics(mosaic, plan.frame.color(), frame.temporal_state)
        max_scale = 1.0 if variance_scale is None else variance_scale.max()
        is_noisy = statistics["snr"].item() < CLEAN_SNR * max_scale**0.5
        graph = _load_graph("render_noisy" if is_noisy else "render_clean")

        def render_region(rows: slice, columns: slice) -> np.ndarray:
            rows = slice(*rows.indices(plan.shape[0]))
            columns = slice(*columns.indices(plan.shape[1]))
            outer, inner = add_region_margin(rows, columns, mosaic.shape)
            inputs = _build_render_inputs(mosaic, statistics, variance_scale, outer)
            outputs = graph(inputs)
            return _compose_image(outputs["luma"][0], outputs["chroma"][0], inner)

        return render_region


def _update_statistics(mosaic: np.ndarray, color: np.ndarray, state: NamedArrays) -> NamedArrays:
    """Return the statistics in `state` if they are recent and valid for `mosaic`, else new ones."""
    samples = sample_cells(mosaic)
    signature = compute_scene_signature(samples)
    frame_format = np.concatenate([mosaic.shape, color.ravel()])
    previous = {
        name.removeprefix(_STATISTICS_PREFIX): array
        for name, array in state.items()
        if name.startswith(_STATISTICS_PREFIX)
    }
    frame_interval = 1
    is_same_format = previous and np.array_equal(state["frame_format"], frame_format)
    if is_same_format and is_same_scene(signature, state["signature"]):
        frame_interval += state["reuse_count"].item()
        drift_stops = frame_interval * state["drift_rate"].item()
        is_recent = frame_interval < STATISTICS_INTERVAL and drift_stops < _MAX_DRIFT_STOPS
        if is_recent and is_within_bounds(samples, state["level_bounds"]):
            state["reuse_count"] = np.array([frame_interval])
            return previous
    statistics = _compute_statistics(mosaic, color, state, frame_interval)
    if all(np.isfinite(array).all() for array in (signature, *statistics.values())):
        reference = previous if is_same_format else statistics
        change_stops = np.abs(np.log2(statistics["gains"] / reference["gains"])).max(1)
        gain_ratios = (
            statistics["local_maps"][0, 0, ::4, ::4] / reference["local_maps"][0, 0, ::4, ::4]
        )
        state["drift_rate"] = (change_stops + abs(np.log2(gain_ratios).mean())) / frame_interval
        local_gain = statistics["local_maps"][0, 0]
        state["level_bounds"] = compute_level_bounds(samples, signature, local_gain)
        state.update(signature=signature, frame_format=frame_format, reuse_count=np.array([0]))
        state.update({_STATISTICS_PREFIX + name: array for name, array in statistics.items()})
    return statistics


def _compute_statistics(
    mosaic: np.ndarray, color: np.ndarray, state: NamedArrays, frame_interval: int = 1
) -> NamedArrays:
    """Return the fields of `ImageStatistics` by name, and update the moving averages in `state`."""
    tensors = {
        "mosaic": mosaic[None, None],
        "color": color[None],
        "frame_interval": np.array([frame_interval], np.float32),
    }
    for name, shape in TEMPORAL_STATE_SHAPES.items():
        tensors[f"previous_{name}"] = state.get(name, np.zeros(shape, np.float32))
    tensors |= _load_graph("highlight")(tensors)
    # Bands avoid several full copies of a 100 MP frame.
    band_tops = range(_BAND_HEIGHT, len(mosaic) - MIN_MOSAIC_SIZE + 1, _BAND_HEIGHT)
    bands = [
        _load_graph("blocks")(tensors | {"mosaic": mosaic[None, None, top:bottom]})
        for top, bottom in itertools.pairwise([0, *band_tops, None])
    ]
    tensors |= {name: np.concatenate([band[name] for band in bands], 2) for name in bands[0]}
    outputs = _load_graph("statistics")(tensors)
    state.update({name: outputs.pop(f"next_{name}") for name in TEMPORAL_STATE_SHAPES})
    return outputs


def _build_render_inputs(
    mosaic: np.ndarray,
    statistics: NamedArrays,
    variance_scale: np.ndarray | None,
    region: tuple[slice, slice],
) -> NamedArrays:
    """Return the arguments of `AdaptiveFrontend.render_cells` for `region`, by name."""
    height, width = mosaic[region].shape
    gain_rows, gain_columns = (
        slice(span.start // GAIN_CELL_SIZE, span.stop // GAIN_CELL_SIZE + 1) for span in region
    )
    gain, profile = statistics["local_maps"][0, :, gain_rows, gain_columns]
    cell_profile = np.ones((1, width // 2), np.float32)
    if profile.max() > 1.0001:  # only in dense haze
        cell_profile = _upsample_2x(profile)
    if variance_scale is None:
        region_scale = np.ones((1, 1), np.float32)
    else:
        region_scale = variance_scale[*(slice(span.start // 2, span.stop // 2) for span in region)]
    return statistics | {
        "mosaic": mosaic[None, None, *region],
        "cell_gain": _upsample_2x(gain)[None, None, : height // 2, : width // 2],
        "cell_profile": cell_profile[None, None, : height // 2, : width // 2],
        "variance_scale": region_scale[None, None],
    }


def _upsample_2x(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane, (2 * plane.shape[1], 2 * plane.shape[0]))


def _compose_image(
    cell_luma: np.ndarray, cell_chroma: np.ndarray, crop: tuple[slice, slice]
) -> np.ndarray:
    """Add luma and chroma at full size, which is several times slower in ONNX Runtime.

    Args:
        cell_luma: (4, H/2, W/2), from `AdaptiveFrontend.render_cells`.
        cell_chroma: (3, H/2, W/2), from the same.
        crop: the rows and columns to return, as (H, W, 3) uint8 RGB.
    """
    _, row_count, column_count = cell_luma.shape
    sites = np.empty((row_count, 2, column_count, 2), np.float32)
    for row in (0, 1):
        cv2.merge(list(cell_luma[2 * row : 2 * row + 2]), sites[:, row])
    luma = sites.reshape(2 * row_count, 2 * column_count)[crop]
    return cv2.merge(
        [cv2.add(_upsample_2x(chroma)[crop], luma, dtype=cv2.CV_8U) for chroma in cell_chroma]
    )
