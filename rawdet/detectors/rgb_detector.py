"""The base class of detectors that take an 8-bit RGB image. Does not import torch."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rawdet.detectors.base import Detector, InferenceOutput, PreprocessedFrame, RegionRenderer
from rawdet.detectors.detections import NetworkInputImage
from rawdet.detectors.renderers.adaptive_graph import AdaptiveGraphRenderer
from rawdet.detectors.renderers.base import FrameRenderer, LibRawRenderer
from rawdet.frontends.spec import parse_frontend_spec
from rawdet.raw.resampling import InputSize
from rawdet.utils.concurrency import count_compute_threads
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_fingerprint

_OVERLAPPED_BATCH_SIZE = 4


class RgbDetector(Detector):
    """An untrained front-end ahead of any RGB detector. A subclass implements `detect_rgb_image`.

    `adaptive` runs in ONNX Runtime, and neither it nor a LibRaw front-end imports torch. Any other
    front-end, including `adaptive` with options, runs in PyTorch on the CPU.

    Args:
        class_names: the name of each class, in index order.
        size: the size of the image that `detect_rgb_image` receives.
        frontend_name: a specification of the form "NAME[,KEY=VALUE...]".

    Raises:
        RawError: if the front-end is unknown, needs training, or needs torch and that is missing.
    """

    def __init__(
        self, class_names: list[str], size: InputSize, frontend_name: str = "adaptive"
    ) -> None:
        super().__init__(class_names, size, frontend_name)
        self._renderer = _build_renderer(frontend_name)
        if count_compute_threads() > 1:
            self.batch_size = _OVERLAPPED_BATCH_SIZE

    def detect_rgb_image(self, image: np.ndarray) -> InferenceOutput:
        """Run the network, including any letterboxing or enlargement that it needs.

        Args:
            image: (H, W, 3) C-contiguous uint8 RGB. It must not be modified.

        Returns:
            The detections, with boxes in the pixels of `image`.
        """
        raise NotImplementedError

    def infer(
        self, batch: Sequence[PreprocessedFrame], pictures: bool = False
    ) -> list[InferenceOutput]:
        """Implement `Detector.infer`, with the front-end running ahead of the network."""
        # A single worker updates the temporal state in frame order. It starts only if it is used.
        with ThreadPoolExecutor(1) as executor:
            map_frames = executor.map if len(batch) > 1 else map
            return [
                self.detect_rgb_image(image)._replace(picture=image if pictures else None)
                for image in map_frames(self._renderer.render_frame, batch)
            ]

    def render_network_input(self, frame: PreprocessedFrame) -> NetworkInputImage:
        """Return the front-end's output for `frame`, without running the network."""
        return NetworkInputImage(self._renderer.render_frame(frame), frame.resample_plan.window)

    def make_region_renderer(self, frame: PreprocessedFrame) -> RegionRenderer:
        """Implement `Detector.make_region_renderer`. The regions are uint8."""
        return self._renderer.make_region_renderer(frame)

    def infer_images(self, images: Sequence[np.ndarray]) -> list[InferenceOutput]:
        """Implement `Detector.infer_images`, one image at a time."""
        return [self.detect_rgb_image(np.ascontiguousarray(image)) for image in images]

    def with_frontend(self, name: str) -> Detector:
        """Return a detector that shares this network and has the untrained front-end `name`."""
        if name == self.frontend_name:
            return self
        detector = copy.copy(self)
        detector.frontend_name = name
        detector._renderer = _build_renderer(name)
        return detector

    def compute_result_fingerprint(self) -> str:
        """Add the front-end's graphs or plugin files. A subclass adds its model."""
        return compute_fingerprint(
            super().compute_result_fingerprint(), self._renderer.compute_fingerprint()
        )

    @property
    def uses_temporal_state(self) -> bool:
        """Whether the front-end is of a type that receives the temporal state."""
        return self._renderer.uses_temporal_state

    def export_temporal_state(self, state: dict[str, Any]) -> dict[str, np.ndarray]:
        """Convert `state`, a `PreprocessedFrame.temporal_state`, to arrays that can be stored."""
        return self._renderer.export_temporal_state(state)

    def import_temporal_state(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Convert `arrays`, a result of `export_temporal_state`, back to a temporal state."""
        return self._renderer.import_temporal_state(arrays)


def _build_renderer(spec_text: str) -> FrameRenderer:
    if parse_frontend_spec(spec_text).is_libraw:
        return LibRawRenderer()
    if spec_text == "adaptive":
        return AdaptiveGraphRenderer()
    try:
        from rawdet.detectors.renderers.torch_module import TorchRenderer
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise RawError(
            f"front-end {spec_text!r} needs PyTorch, which is not installed; "
            "run `pip install torch`, or use adaptive, rgb, rgb_denoised or rgb_tone_mapped"
        ) from error
    return TorchRenderer(spec_text)
