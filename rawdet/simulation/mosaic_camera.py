"""Simulated cameras that write mosaic files, with non-Bayer CFAs or companding."""

from __future__ import annotations

import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile

from rawdet.raw.cfa import X_TRANS_PATTERN, parse_layout
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.mosaic.reader import build_frame_from_array
from rawdet.raw.sensor.companding import Knees, build_companding_curve
from rawdet.raw.sensor.config import Sensor
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.illumination import Illumination

# Each filter's response, as weights of the Bayer camera's R, G and B. Like a real sensor's, they
# differ from the ideal dyes that the decoder assumes.
_FILTER_RESPONSES = {
    "R": (1.0, 0.0, 0.0),
    "G": (0.0, 1.0, 0.0),
    "B": (0.0, 0.0, 1.0),
    "C": (1.3, 1.05, 1.15),
    "Y": (1.15, 1.0, 0.05),
    "Cy": (0.1, 0.85, 1.1),
}


@dataclass(frozen=True)
class SimulatedMosaicCamera(SimulatedCamera):
    """A simulated camera that writes TIFF files without color metadata, in any `Sensor` layout.

    Attributes:
        knees: the curve that compands the linear counts of `bits` bits, or None.
    """

    knees: Knees | None = None

    suffix = ".tif"

    def get_sensor_config(self) -> dict[str, Any]:
        """Return the content of `sensor.yaml` for this camera's files."""
        black, white = self._compand_counts(np.array([self.black, self.white])).tolist()
        config = {"layout": self.layout, "black": black, "white": white}
        if self.knees:
            config["knees"] = [list(knee) for knee in self.knees]
        return config

    def capture_frame(
        self,
        photo: np.ndarray,
        ev: float,
        rng: np.random.Generator,
        illumination: Illumination | None = None,
        sequence_rng: np.random.Generator | None = None,
    ) -> RawFrame:
        """Like `SimulatedCamera.capture_frame`, but decode the counts as a mosaic file."""
        counts, _ = self._simulate_counts(photo, ev, rng, illumination, sequence_rng)
        return build_frame_from_array(
            self._compand_counts(counts), Sensor(**self.get_sensor_config()), "photo"
        )

    def _encode_file(self, counts: np.ndarray, white_balance: tuple[float, ...]) -> io.BytesIO:
        buffer = io.BytesIO()
        tifffile.imwrite(buffer, self._compand_counts(counts), metadata=None)
        return buffer

    def _compand_counts(self, counts: np.ndarray) -> np.ndarray:
        if not self.knees:
            return counts
        stored, linear = build_companding_curve(self.knees)
        table = np.interp(np.arange(self.white + 1), linear, stored)
        return np.rint(table).astype(np.uint16)[counts]

    def _apply_color_filters(
        self, linear: np.ndarray, camera_from_srgb: np.ndarray, top: int
    ) -> np.ndarray:
        filter_names = re.findall("Cy|.", parse_layout(self.layout) or "")
        responses = np.array([_FILTER_RESPONSES[name] for name in filter_names]) @ camera_from_srgb
        responses /= responses.sum(1).max()  # white just saturates the most sensitive filter
        period = math.isqrt(len(filter_names))
        levels = np.empty(linear.shape[:2], np.float32)
        for response, (row, column) in zip(responses, np.ndindex(period, period), strict=True):
            sites = np.s_[(row - top) % period :: period, column::period]
            levels[sites] = linear[sites] @ response.astype(np.float32)
        return levels


MOSAIC_CAMERA_PRESETS = {
    "bare": SimulatedMosaicCamera(),
    "rccb": SimulatedMosaicCamera(layout="RCCB"),
    "rccc": SimulatedMosaicCamera(layout="RCCC"),
    "ryycy": SimulatedMosaicCamera(layout="RYYCy"),
    "quad-bayer": SimulatedMosaicCamera(layout="quad_RGGB"),
    "x-trans": SimulatedMosaicCamera(layout=X_TRANS_PATTERN),
    "companded": SimulatedMosaicCamera(
        bits=16, knees=((1024, 1024), (2048, 4096), (3072, 16384), (4095, 65535))
    ),
}
