"""`TiledDetector`, which runs any detector on the tiles of an image pyramid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rawdet.detectors.base import Detector, InferenceOutput, PreprocessedFrame
from rawdet.detectors.detections import Detections, NetworkInputImage
from rawdet.detectors.tiling.content import has_structure, measure_highlight_snr, select_binning
from rawdet.detectors.tiling.fusion import TileDetections, fuse_tile_detections
from rawdet.detectors.tiling.level_states import (
    BINNING_STATE_NAME,
    LevelStates,
    TemporalState,
    convert_states,
)
from rawdet.detectors.tiling.levels import (
    compute_level_shape,
    fill_white_balance,
    make_array_renderer,
    plan_mosaic_level,
    render_level,
)
from rawdet.detectors.tiling.network_input import (
    bound_input_size,
    compute_shrink_factor,
    compute_tile_shape,
)
from rawdet.detectors.tiling.pyramid import (
    Region,
    Shape,
    plan_level_factors,
    plan_tiles,
    select_finest_factor,
    validate_tile_size,
)
from rawdet.frontends.spec import (
    LIBRAW_FRONTEND_NAMES,
    RGB_DENOISED_FRONTEND,
    RGB_TONE_MAPPED_FRONTEND,
)
from rawdet.raw.bayer import crop
from rawdet.raw.frame import Box, RawFrame, map_box, map_points
from rawdet.raw.isp import denoise_rgb_image, run_isp
from rawdet.raw.resampling import InputSize, ResamplePlan
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.iterables import iterate_batches

_MAX_DECODER_THREADS = 2  # each holds a full-resolution frame
_BINNING_HYSTERESIS = 1.5  # a change of binning discards a sequence's merged frames
_FULL_FRAME_STATE_NAME = "full"


@dataclass(frozen=True, kw_only=True)
class TiledFrame(PreprocessedFrame):
    """A frame at the sensor's resolution, for `TiledDetector.predict`.

    Attributes:
        full_frame: the same frame, preprocessed for the untiled detector.
        shrink_factor: the number of mosaic pixels along a pixel of the network's input for it.
        level_factors: the ascending number of mosaic pixels along a tile pixel, for each level.
    """

    full_frame: PreprocessedFrame
    shrink_factor: float
    level_factors: Sequence[float]


def apply_tiling(detector: Detector, tile: bool | int | None = None) -> Detector:
    """Return `detector`, or a `TiledDetector` of it, for the `tile` argument of `load_detector`."""
    if tile is None:
        cfg = getattr(detector, "cfg", None)
        tile = cfg.INPUT.RAW.TILE_SIZE if cfg else False
    if not tile:
        return detector
    return TiledDetector(detector, None if isinstance(tile, bool | np.bool_) else tile)


class TiledDetector(Detector):
    """Runs a detector on the full frame and on overlapping tiles, and fuses the detections.

    Args:
        detector: the untiled detector.
        tile_size: the edge of the smallest tiles in sensor pixels, or None to choose the levels
            from the frame's size and noise.

    Attributes:
        untiled_detector: `detector`. Its other public attributes are available on this object.
        tile_size: as above.
    """

    def __init__(self, detector: Detector, tile_size: int | None = None) -> None:
        validate_tile_size(tile_size)
        super().__init__(
            detector.class_names, InputSize(downsample=1), detector.frontend_name, detector.as_shot
        )
        self.untiled_detector = detector
        self.tile_size = None if tile_size is None else int(tile_size)
        self.temporal_merge = detector.temporal_merge
        self.decoder_thread_count = min(detector.decoder_thread_count, _MAX_DECODER_THREADS)
        self._tile_shape = compute_tile_shape(detector, self.tile_size)
        self._uses_libraw = detector.frontend_name in LIBRAW_FRONTEND_NAMES
        self._uses_rgb_levels = self._uses_libraw or _can_resize_frontend_output(detector)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "untiled_detector":
            raise AttributeError(name)
        return getattr(self.untiled_detector, name)

    def with_frontend(self, name: str) -> Detector:
        """Return a detector with the same network and tiles, and the untrained front-end `name`."""
        if name == self.frontend_name:
            return self
        detector = TiledDetector(self.untiled_detector.with_frontend(name), self.tile_size)
        detector.temporal_merge = self.temporal_merge
        return detector

    def compute_frontend_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the shape of the full-frame pass."""
        return self.untiled_detector.compute_frontend_shape(height, width)

    def compute_network_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the shape of the full-frame pass."""
        return self.untiled_detector.compute_network_shape(height, width)

    def compute_result_fingerprint(self) -> str:
        """Extend the untiled detector's hash with the tile size."""
        fingerprint = self.untiled_detector.compute_result_fingerprint()
        return compute_fingerprint(fingerprint, "tiles", self.tile_size)

    def preprocess_with_plan(self, frame: RawFrame, plan: ResamplePlan) -> PreprocessedFrame:
        """Preprocess the resampled region of `plan` as if it were a frame."""
        return self.preprocess_downsampled(plan.resample())

    def preprocess_downsampled(self, frame: RawFrame) -> PreprocessedFrame:
        """Plan the pyramid of `frame`, which is at the sensor's resolution."""
        detector = self.untiled_detector
        plan = plan_mosaic_level(frame, 1)
        shrink_factor = compute_shrink_factor(detector, plan.shape)
        full_size = bound_input_size(detector.size, self.tile_size)
        if full_size != detector.size and not detector.fixed_mosaic_shape:
            shrink_factor = max(1.0, max(plan.shape) / full_size.max_size)
            shrunk_frame = full_size.plan_full_frame_resampling(frame).resample()
        else:
            shrunk_frame = detector.size.downsample_frame(frame)
        if self.tile_size:
            finest_factor = self.tile_size / max(self._tile_shape)
        else:
            finest_factor = select_finest_factor(
                plan.shape, self._tile_shape, shrink_factor, self._uses_rgb_levels
            )
        factors = plan_level_factors(finest_factor, shrink_factor)
        if self.tile_size and finest_factor <= 1 and self.tile_size < max(plan.shape):
            factors = factors or [finest_factor]  # the network may enlarge a small tile
        rgb_image = None
        if self._uses_libraw and factors:
            is_tone_mapped = self.frontend_name == RGB_TONE_MAPPED_FRONTEND
            rgb_image = run_isp(plan.frame, self.as_shot, is_tone_mapped)
        return TiledFrame(
            plan,
            rgb_image,
            full_frame=detector.preprocess_downsampled(shrunk_frame),
            shrink_factor=shrink_factor,
            level_factors=factors,
        )

    def render_network_input(self, frame: PreprocessedFrame) -> NetworkInputImage:
        """Return the network's input for the full frame."""
        assert isinstance(frame, TiledFrame)
        return self.untiled_detector.render_network_input(frame.full_frame)

    def predict(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[Detections]:
        """Implement `Detector.predict`. The picture is the coarsest tiled level, if that is RGB."""
        return [self._predict_frame(frame, pictures) for frame in batch]

    def advance_temporal_state(self, frame: PreprocessedFrame) -> None:
        """Update the state of every level, as `predict([frame])` does."""
        self._predict_frame(frame, pictures=False)

    def _predict_frame(self, frame: PreprocessedFrame, pictures: bool) -> Detections:
        assert isinstance(frame, TiledFrame)
        states = LevelStates(frame.temporal_state)
        full_frame = replace(
            frame.full_frame,
            temporal_state=states.get_state(_FULL_FRAME_STATE_NAME),
            timestamp=frame.timestamp,
        )
        full_frame = self.merge_frame(full_frame)
        detector = self.untiled_detector
        (output,) = detector.infer([full_frame], pictures)
        detections = detector._postprocess_output(output, full_frame.resample_plan)
        if frame.level_factors:
            detections = self._add_tiles(frame, detections, states, pictures)
        states.commit()
        return detections

    def _add_tiles(
        self, frame: TiledFrame, full_detections: Detections, states: LevelStates, pictures: bool
    ) -> Detections:
        """Return the fusion of `full_detections` with the detections of every level."""
        source = frame.resample_plan.frame
        binning = self._select_binning(frame, states)
        factors = [factor for factor in frame.level_factors if factor >= binning]
        picture = full_detections.picture
        if self._uses_rgb_levels:
            tiles, image = self._detect_rgb_levels(frame, binning, factors, states)
            if pictures:
                picture = replace(image, pixels=_convert_to_uint8(image.pixels))
        else:
            tiles = list(self._detect_mosaic_levels(frame, factors, states))
        frame_box = _sort_corners(source.window)
        full_output = InferenceOutput(
            full_detections.boxes, full_detections.scores, full_detections.classes
        )
        pixel_pitch = (frame_box[2] - frame_box[0]) / source.mosaic.shape[1]
        tiles.append(TileDetections(frame_box, frame.shrink_factor * pixel_pitch, full_output))
        sensor_plan = ResamplePlan(source, source.sensor_box, source.sensor_size)
        detections = self._postprocess_output(fuse_tile_detections(tiles, frame_box), sensor_plan)
        return replace(detections, picture=picture)

    def _select_binning(self, frame: TiledFrame, states: LevelStates) -> int:
        if self.tile_size:
            return 1
        snr = measure_highlight_snr(frame.resample_plan.frame)
        min_binning, binning, max_binning = (
            select_binning(snr * ratio, frame.level_factors[-1])
            for ratio in (_BINNING_HYSTERESIS, 1, 1 / _BINNING_HYSTERESIS)
        )
        state = states.get_state(BINNING_STATE_NAME)
        if state is not None:
            if min_binning <= int(state.get("factor", 0)) <= max_binning:
                binning = int(state["factor"])
            state["factor"] = np.array(binning)
        return binning

    def _merge_level(
        self, frame: TiledFrame, source: RawFrame, factor: float, states: LevelStates
    ) -> PreprocessedFrame:
        """Shrink `source` by `factor`, and merge it with that level of the earlier frames."""
        plan = plan_mosaic_level(source, factor)
        state = states.get_state(f"{factor:g}")
        return self.merge_frame(PreprocessedFrame(plan, None, state, timestamp=frame.timestamp))

    def _detect_rgb_levels(
        self, frame: TiledFrame, binning: int, factors: Sequence[float], states: LevelStates
    ) -> tuple[list[TileDetections], NetworkInputImage]:
        """Render the frame once, and return the detections of each level and the last level."""
        if frame.rgb_image is None:
            base = self._merge_level(frame, frame.resample_plan.frame, binning, states)
            render_region = self.untiled_detector.make_region_renderer(base)
        else:
            base = frame
            render_region = make_array_renderer(frame.rgb_image)
        plan = base.resample_plan
        source_shape = plan.shape
        mosaic = plan.resample()
        tiles = []
        for factor in factors:
            shape = compute_level_shape(frame.resample_plan.shape, factor)
            image = render_level(render_region, source_shape, shape)
            render_region = make_array_renderer(image)
            source_shape = shape
            if self.frontend_name == RGB_DENOISED_FRONTEND:
                image = denoise_rgb_image(image)
            regions = self._select_tiles(mosaic, shape)
            for batch in iterate_batches(regions, self.untiled_detector.batch_size):
                outputs = self._infer_images([image[region] for region in batch], plan)
                for region, output in zip(batch, outputs, strict=True):
                    window = _map_region(region, shape, plan.window)
                    tiles.append(_map_to_sensor(output, image[region].shape, window))
        return tiles, NetworkInputImage(image, plan.window)

    def _infer_images(self, images: list[np.ndarray], plan: ResamplePlan) -> list[InferenceOutput]:
        if not self._uses_libraw:
            return self.untiled_detector.infer_images(images)
        # An exported graph has no `infer_images`, but every `infer` accepts a LibRaw image.
        return self.untiled_detector.infer(
            [PreprocessedFrame(replace(plan, shape=image.shape[:2]), image) for image in images]
        )

    def _detect_mosaic_levels(
        self, frame: TiledFrame, factors: Sequence[float], states: LevelStates
    ) -> Iterator[TileDetections]:
        """Run both the front-end and the network on each tile of each level's mosaic."""
        detector = self.untiled_detector
        source = fill_white_balance(frame.resample_plan.frame)
        for factor in factors:
            level = self._merge_level(frame, source, factor, states)
            mosaic = level.resample_plan.resample()
            regions = self._select_tiles(mosaic, level.resample_plan.shape)
            for batch in iterate_batches(regions, detector.batch_size):
                frames = [self._crop_tile(mosaic, level.variance_scale, region) for region in batch]
                for region, tile, output in zip(batch, frames, detector.infer(frames), strict=True):
                    plan = tile.resample_plan
                    tile_length = region[1].stop - region[1].start
                    detections = _map_to_sensor(output, plan.shape, plan.window)
                    # A fixed-shape graph enlarges the tile, and then shrinks it again.
                    yield detections._replace(
                        factor=detections.factor * plan.shape[1] / tile_length
                    )

    def _crop_tile(
        self, mosaic: RawFrame, variance_scale: np.ndarray | None, region: Region
    ) -> PreprocessedFrame:
        rows, columns = region
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        tile = crop(mosaic, columns.start, rows.start, shape[1], shape[0])
        if self.untiled_detector.fixed_mosaic_shape:
            return self.untiled_detector.preprocess_downsampled(tile)
        if variance_scale is not None:
            cell_rows, cell_columns = (slice(span.start // 2, span.stop // 2) for span in region)
            variance_scale = variance_scale[cell_rows, cell_columns]
        return PreprocessedFrame(ResamplePlan(tile, tile.window, shape), None, None, variance_scale)

    def _select_tiles(self, mosaic: RawFrame, level_shape: Shape) -> Iterator[Region]:
        """Yield the tiles of a level in which `mosaic`, which covers that level, is not empty."""
        for region in plan_tiles(level_shape, self._tile_shape):
            if has_structure(mosaic, _map_region(region, level_shape, mosaic.mosaic_box)):
                yield region

    @property
    def uses_temporal_state(self) -> bool:
        """Whether the front-end keeps a temporal state, or the binning can depend on one."""
        return self.untiled_detector.uses_temporal_state or not self.tile_size

    def serialize_temporal_state(self, state: TemporalState) -> dict[str, np.ndarray]:
        """Serialize the state of each level."""
        return convert_states(state, self.untiled_detector.serialize_temporal_state)

    def deserialize_temporal_state(self, arrays: dict[str, np.ndarray]) -> TemporalState:
        """Deserialize the state of each level."""
        return convert_states(arrays, self.untiled_detector.deserialize_temporal_state)


def _can_resize_frontend_output(detector: Detector) -> bool:
    """Return whether the front-end runs without the network, and outputs an ordinary image."""
    frontend = getattr(detector, "frontend", None)
    return (
        type(detector).make_region_renderer is not Detector.make_region_renderer
        and not getattr(frontend, "outputs_mosaic", False)
        and getattr(frontend, "rescale", True)
    )


def _convert_to_uint8(image: np.ndarray) -> np.ndarray:
    return image if image.dtype == np.uint8 else image.round().clip(0, 255).astype(np.uint8)


def _sort_corners(box: Box) -> Box:
    x0, y0, x1, y1 = box
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def _map_region(region: Region, level_shape: Shape, level_box: Box) -> Box:
    """Return a region of a level, in the coordinates in which the level covers `level_box`."""
    rows, columns = region
    box = (columns.start, rows.start, columns.stop, rows.stop)
    return map_box(box, (0, 0, level_shape[1], level_shape[0]), level_box)


def _map_to_sensor(output: InferenceOutput, shape: tuple[int, ...], window: Box) -> TileDetections:
    """Map the `output` for an image of `shape` to `window`, which may be mirrored."""
    corners = map_points(output.boxes, (0, 0, shape[1], shape[0]), window).reshape(-1, 2, 2)
    output = output._replace(boxes=np.sort(corners, axis=1).reshape(-1, 4))
    return TileDetections(_sort_corners(window), abs(window[2] - window[0]) / shape[1], output)
