"""The `Detector` base class: decoding, batching and postprocessing. Does not import torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rawdet.detectors.detections import Detections, NetworkInputImage
from rawdet.detectors.inputs import BytesLike, DetectorInput, copy_if_mutable, open_input_frame
from rawdet.frontends.spec import (
    LIBRAW_FRONTEND_NAMES,
    RGB_DENOISED_FRONTEND,
    RGB_TONE_MAPPED_FRONTEND,
)
from rawdet.raw.bayer import crop_and_resize
from rawdet.raw.frame import RawFrame, map_points
from rawdet.raw.io.reader import copy_if_borrowed
from rawdet.raw.io.sequence import FrameIterator
from rawdet.raw.isp import denoise_rgb_image, run_isp
from rawdet.raw.resampling import InputSize, ResamplePlan
from rawdet.raw.sensor.config import SensorLike, load_sensor
from rawdet.raw.temporal.state import MERGE_KEY_PREFIX, merge_into_state
from rawdet.utils.concurrency import prefetch_results
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.iterables import iterate_batches

_RESET_SENTINEL_KEY = "reset sentinel"

type RegionRenderer = Callable[[slice, slice], np.ndarray]
"""Maps a row slice and a column slice, which start at multiples of 16, to (H, W, 3) RGB."""


@dataclass(frozen=True)
class PreprocessedFrame:
    """A decoded frame that is ready for `Detector.predict`.

    Attributes:
        resample_plan: the frame, the region of it to use, and the shape to resize that region to.
        rgb_image: the resized region as (H, W, 3) uint8 RGB, for a LibRaw front-end only.
        temporal_state: the merged earlier frames and the front-end's smoothing state, which the
            frames of a sequence share. Its values are replaced, and never modified in place.
        variance_scale: (H/2, W/2) float32, the noise variance of each Bayer cell of the resampled
            mosaic, as a multiple of the variance that the front-end estimates for the full frame.
        timestamp: the capture time in seconds, if the source has one.
    """

    resample_plan: ResamplePlan
    rgb_image: np.ndarray | None = None
    temporal_state: dict[str, Any] | None = None
    variance_scale: np.ndarray | None = None
    timestamp: float | None = None


class InferenceOutput(NamedTuple):
    """The network's unsorted detections for one frame.

    Attributes:
        boxes: (N, 4) x0, y0, x1, y1 in the output pixels of the frame's `ResamplePlan`.
        scores: (N,) confidences from 0 to 1.
        classes: (N,) class indices.
        picture: the network's input as (H, W, 3) uint8 RGB, if it was requested.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    picture: np.ndarray | None = None


class Detector:
    """An object detector for RAW frames. Create one with `rawdet.load_detector`.

    Call it on one frame, or use `stream` for several. A subclass implements `infer`.

    Attributes:
        class_names: the name of each class, in the order of the indices in `Detections.classes`.
        size: the downsampling factor and size limits that are applied to each frame.
        frontend_name: the name of the front-end, such as "adaptive", or "rgb" for LibRaw.
        as_shot: whether LibRaw applies the camera's as-shot white balance instead of daylight.
        batch_size: the number of frames in one forward pass of `stream`.
        decoder_thread_count: the number of threads that decode frames ahead in `stream`.
        temporal_merge: whether a noisy frame of a sequence is merged with the earlier frames. Set
            it to False to turn that off.
    """

    batch_size = 1
    decoder_thread_count = 1
    temporal_merge = True

    def __init__(
        self, class_names: list[str], size: InputSize, frontend_name: str, as_shot: bool = True
    ) -> None:
        self.class_names = class_names
        self.size = size
        self.frontend_name = frontend_name
        self.as_shot = as_shot

    def detect(self, source: DetectorInput, sensor: SensorLike | None = None) -> Detections:
        """Detect the objects in one frame. `detector(source, sensor)` is equivalent.

        Args:
            source: a file's path or bytes, a `RawFrame`, or an (H, W) array or tensor of counts.
            sensor: a `Sensor`, a dict of its arguments, or the path of a sensor config. Required
                for an array, a tensor or the bytes of a mosaic file. For the path of a mosaic
                file, it defaults to the nearest sensor.yaml.

        Returns:
            The detections in descending order of score, in the upright, full-size frame.

        Raises:
            RawError: if `source` cannot be decoded, or needs a `sensor` and has none.
        """
        return self.predict([self.preprocess(source, sensor)])[0]

    __call__ = detect

    def stream(
        self,
        sources: Iterable[DetectorInput],
        sensor: SensorLike | None = None,
        pictures: bool = False,
        sequence: bool | None = None,
    ) -> Generator[Detections]:
        """Yield the `Detections` of each source, in order.

        If `sources` has a length or comes from `read_frames`, frames are decoded ahead, and
        batched on a GPU. Any other iterable is treated as a live source: a frame is not requested
        until the previous result has been consumed.

        Args:
            sources: an iterable of the inputs that `detect` accepts.
            sensor: the sensor config of every source, as in `detect`.
            pictures: whether to return the network's input image in `Detections.picture`.
            sequence: whether to merge noisy frames with earlier ones, and to smooth exposure and
                white balance. Defaults to True for the result of `read_frames`, otherwise False.

        Raises:
            RawError: if `sources` is a single frame or is not iterable. Also raised on reaching an
                invalid frame, whose zero-based index is then the error's `position`.
        """
        if isinstance(sources, str | os.PathLike | BytesLike) or not isinstance(sources, Iterable):
            raise RawError(
                f"sources must be a list or an iterator, got {type(sources).__name__}; "
                "for one frame, call the detector itself"
            )
        is_sequence = isinstance(sources, FrameIterator) if sequence is None else sequence
        sensor = None if sensor is None else load_sensor(sensor)
        return self._iterate_detections(sources, sensor, pictures, {} if is_sequence else None)

    def _iterate_detections(
        self,
        sources: Iterable[DetectorInput],
        sensor: SensorLike | None,
        pictures: bool,
        temporal_state: dict[str, Any] | None,
    ) -> Generator[Detections]:
        if isinstance(sources, Sized | FrameIterator):
            preprocess = partial(self.preprocess, sensor=sensor)
            batch_size = self.batch_size
            frames = prefetch_results(
                preprocess, map(copy_if_mutable, sources), self.decoder_thread_count, batch_size
            )
        else:
            frames = (self.preprocess(source, sensor) for source in sources)
            batch_size = 1
        position = 0
        try:
            with closing(frames):
                for batch in iterate_batches(frames, batch_size):
                    batch = [replace(frame, temporal_state=temporal_state) for frame in batch]
                    for result in self.predict_each(batch, pictures):
                        if isinstance(result, Exception):
                            raise result
                        yield result
                        position += 1
        except RawError as error:
            raise RawError(f"frame {position}: {error}", position) from error

    def preprocess(
        self, source: DetectorInput, sensor: SensorLike | None = None
    ) -> PreprocessedFrame:
        """Decode and downsample one frame on the CPU, for `predict`. Thread-safe.

        Args:
            source: any input that `detect` accepts.
            sensor: the sensor config of `source`, as in `detect`.
        """
        with open_input_frame(source, sensor) as frame:
            return self.preprocess_downsampled(copy_if_borrowed(self.size.downsample_frame(frame)))

    def preprocess_downsampled(self, frame: RawFrame) -> PreprocessedFrame:
        """Finish `preprocess` for a `frame` that `size.downsample_frame` returned."""
        return self.preprocess_with_plan(frame, self.size.plan_full_frame_resampling(frame))

    def preprocess_with_plan(self, frame: RawFrame, plan: ResamplePlan) -> PreprocessedFrame:
        """Preprocess any region of a frame, at any shape.

        Args:
            frame: a frame that `size.downsample_frame` returned.
            plan: the region of `frame` to use, and its output shape.
        """
        if self.frontend_name not in LIBRAW_FRONTEND_NAMES:
            return PreprocessedFrame(plan)
        rgb_image = run_isp(frame, self.as_shot, self.frontend_name == RGB_TONE_MAPPED_FRONTEND)
        rgb_image = crop_and_resize(rgb_image, frame.window, plan.window, plan.shape)
        if self.frontend_name == RGB_DENOISED_FRONTEND:
            rgb_image = denoise_rgb_image(rgb_image)
        return PreprocessedFrame(plan, rgb_image)

    def predict(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[Detections]:
        """Return the detections of each preprocessed frame, in the upright, full-size frame.

        Args:
            batch: results of `preprocess`. Their shapes may differ.
            pictures: whether to return the network's input image in `Detections.picture`.
        """
        with _restore_temporal_states_on_error(batch):
            return [
                self._postprocess_output(output, frame.resample_plan)
                for frames in self._iterate_merged_batches(batch)
                for output, frame in zip(self.infer(frames, pictures), frames, strict=True)
            ]

    def _iterate_merged_batches(
        self, batch: Sequence[PreprocessedFrame]
    ) -> Iterator[list[PreprocessedFrame]]:
        """Merge each frame of `batch`, and split the batch before each reset of a temporal state.

        The front-end must have processed the earlier frames when a cut clears its state.
        """
        frames: list[PreprocessedFrame] = []
        for frame in batch:
            if (state := frame.temporal_state) is not None:
                next_state = state | {_RESET_SENTINEL_KEY: True}
                frame = self.merge_frame(replace(frame, temporal_state=next_state))
                if not next_state.pop(_RESET_SENTINEL_KEY, False) and frames:
                    yield frames
                    frames = []
                state.clear()
                state.update(next_state)
                frame = replace(frame, temporal_state=state)
            frames.append(frame)
        yield frames

    def merge_frame(self, frame: PreprocessedFrame) -> PreprocessedFrame:
        """Merge `frame` with the earlier frames of its sequence, and update its temporal state.

        `predict` calls this once for each frame, in order. A wrapper whose `infer` makes several
        frames of one, each with its own state, overrides it to return `frame`, and calls
        `Detector.merge_frame(self, ...)` on each of those.

        Returns:
            A frame with the same window and shape, and with `variance_scale` if it was merged.
        """
        if frame.temporal_state is None or frame.rgb_image is not None:
            return frame
        result = merge_into_state(
            frame.resample_plan, frame.temporal_state, frame.timestamp, self.temporal_merge
        )
        if result.variance_scale is None:
            return frame
        return replace(frame, resample_plan=result.plan, variance_scale=result.variance_scale)

    def advance_temporal_state(self, frame: PreprocessedFrame) -> None:
        """Update the temporal state as `predict([frame])` does, without the network if possible."""
        try:
            with _restore_temporal_states_on_error([frame]):
                self.make_region_renderer(self.merge_frame(frame))
        except NotImplementedError:
            self.predict([frame])

    def predict_each(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[Detections | Exception]:
        """Like `predict`, but return the exception of a frame that fails as that frame's result.

        A frame that fails affects neither the other results nor its sequence's temporal state.

        Args:
            batch: results of `preprocess`. Their shapes may differ.
            pictures: whether to return the network's input image in `Detections.picture`.
        """
        try:
            with _restore_temporal_states_on_error(batch):  # a subclass may override `predict`
                return list(self.predict(batch, pictures))
        except ImportError:
            raise
        except Exception as error:
            if len(batch) == 1:
                return [error]
        return [self.predict_each([frame], pictures)[0] for frame in batch]

    @property
    def fixed_mosaic_shape(self) -> tuple[int, int] | None:
        """The (height, width) of the mosaic that `infer` requires, or None if it accepts any."""
        return None

    def compute_frontend_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) at which the front-end receives a full frame of this size."""
        return compute_resized_shape(self.size, height, width)

    def compute_network_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) to which the network resizes a front-end's output."""
        return height, width

    def compute_result_fingerprint(self) -> str:
        """Return a hash of all that determines the detections. A subclass adds its model."""
        return compute_fingerprint(self.class_names, self.size, self.frontend_name, self.as_shot)

    @property
    def uses_temporal_state(self) -> bool:
        """Whether the front-end keeps a temporal state. See also `depends_on_earlier_frames`."""
        return False

    @property
    def depends_on_earlier_frames(self) -> bool:
        """Whether a frame's detections can depend on the earlier frames of its sequence."""
        is_merged = self.temporal_merge and self.frontend_name not in LIBRAW_FRONTEND_NAMES
        return is_merged or self.uses_temporal_state

    def serialize_temporal_state(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        """Convert `state`, a `PreprocessedFrame.temporal_state`, to arrays that can be stored.

        A wrapper that keeps several states overrides this and `deserialize_temporal_state`, and
        calls them on the wrapped detector for each state.
        """
        merge_state, frontend_state = _split_temporal_state(state)
        return merge_state | self.export_temporal_state(frontend_state)

    def deserialize_temporal_state(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Convert `arrays`, a result of `serialize_temporal_state`, back to a temporal state."""
        merge_state, frontend_state = _split_temporal_state(arrays)
        return merge_state | self.import_temporal_state(frontend_state)

    def export_temporal_state(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        """Convert the front-end's entries of a temporal `state` to arrays."""
        return state

    def import_temporal_state(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Convert `arrays`, a result of `export_temporal_state`, back to the front-end's types."""
        return arrays

    def _postprocess_output(self, output: InferenceOutput, plan: ResamplePlan) -> Detections:
        """Map the boxes to the sensor frame, clip them, drop the empty ones and sort by score."""
        sensor_size = plan.frame.sensor_size
        corners = map_points(output.boxes, plan.box, plan.window).reshape(-1, 2, 2)
        corners = np.sort(corners, axis=1).clip(0, sensor_size[::-1])
        image = None if output.picture is None else NetworkInputImage(output.picture, plan.window)
        boxes = corners.reshape(-1, 4)
        detections = Detections(
            boxes, output.scores, output.classes, self.class_names, sensor_size, image
        )
        order = np.argsort(-output.scores, kind="stable")
        has_area = (corners[order, 1] > corners[order, 0]).all(1)
        return detections[order[has_area]]

    def render_network_input(self, frame: PreprocessedFrame) -> NetworkInputImage:
        """Return the RGB image that the network receives for `frame`, a result of `preprocess`."""
        image = self.predict([frame], pictures=True)[0].picture
        assert image is not None
        return image

    def infer(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[InferenceOutput]:
        """Run the front-end and the network. A subclass implements this; callers use `predict`.

        Args:
            batch: results of `preprocess`. Their shapes may differ.
            pictures: whether to set `InferenceOutput.picture`.

        Returns:
            One output for each frame, with boxes in the pixels of the resized frame.
        """
        raise NotImplementedError

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        """Return a function that runs the front-end on one region of the resampled `frame`.

        Every region is rendered with the statistics of the full frame, which are computed once.

        Raises:
            NotImplementedError: if the front-end cannot run without the network.
        """
        raise NotImplementedError

    def infer_images(self, images: Sequence[np.ndarray]) -> list[InferenceOutput]:
        """Run the network alone on results of a `RegionRenderer`. Boxes are in their pixels.

        Raises:
            NotImplementedError: if the network cannot run without the front-end.
        """
        raise NotImplementedError

    def with_frontend(self, name: str) -> Detector:
        """Return a detector with the same network and another, untrained, front-end.

        Args:
            name: the front-end's name. If it equals `frontend_name`, this detector is returned.

        Raises:
            RawError: if the front-end is unknown or needs training, or if the model is an ONNX
                file, whose front-end cannot be replaced.
        """
        raise NotImplementedError


@contextmanager
def _restore_temporal_states_on_error(batch: Sequence[PreprocessedFrame]) -> Iterator[None]:
    states = [frame.temporal_state for frame in batch if frame.temporal_state is not None]
    snapshots = [dict(state) for state in states]
    try:
        yield
    except Exception:
        for state, snapshot in zip(states, snapshots, strict=True):
            state.clear()
            state.update(snapshot)
        raise


def compute_resized_shape(size: InputSize, height: int, width: int) -> tuple[int, int]:
    """Return the (height, width) of a full frame after the downsampling and resizing of `size`."""
    factor = size.downsample or 1
    return size.get_output_shape(height / factor, width / factor)


def _split_temporal_state(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the merge's entries of `state`, which are NumPy arrays, and the other entries."""
    merge_state = {key: state[key] for key in state if str(key).startswith(MERGE_KEY_PREFIX)}
    return merge_state, {key: state[key] for key in state if key not in merge_state}


def build_image_inputs(frame: PreprocessedFrame) -> dict[str, np.ndarray]:
    """Return the float32 inputs of a dynamic-shape ONNX graph for `frame`.

    Returns:
        The (1, 1, H, W) linear mosaic as "image" and the (1, 4, 3) color data as "color". For a
        LibRaw front-end, only "image", as (1, 3, H, W) RGB in 0–255.
    """
    if frame.rgb_image is not None:
        return {"image": np.ascontiguousarray(frame.rgb_image.transpose(2, 0, 1), np.float32)[None]}
    resampled = frame.resample_plan.resample()
    return {"image": resampled.linear()[None, None], "color": resampled.color()[None]}
