"""Simulated RAW, by inverting a photo's processing as in Brooks et al., CVPR 2019."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from rawdet.raw.color import compute_camera_from_xyz
from rawdet.raw.frame import SITES, RawFrame
from rawdet.raw.io.dng.writer import write_dng
from rawdet.raw.orientation import build_upright_frame
from rawdet.simulation.defects import TYPICAL_DEFECTS, Defects
from rawdet.simulation.illumination import Illumination, sample_illumination
from rawdet.utils.errors import StrPath
from rawdet.utils.file_io import write_atomically

_DAYLIGHT_BALANCE = (2.15, 1.0, 1.7)
_RED_GAIN_RANGE = (1.9, 2.4)
_BLUE_GAIN_RANGE = (1.5, 1.9)
_LUMINANCE_WEIGHTS = np.array([[0.2126, 0.7152, 0.0722]])
_BAND_PIXELS = 1 << 23  # bounds memory; changing it changes the random noise of large photos


@dataclass(frozen=True)
class SimulatedCamera:
    """A simulated camera that converts sRGB photos to DNG files.

    Attributes:
        bits: the bit depth of the counts.
        black: the black level, in counts.
        full_well: the number of electrons at the white level.
        read_noise: the standard deviation of the read noise, in electrons.
        layout: a Bayer layout, or "mono".
        color_matrix: the row-major 3×3 matrix from balanced camera RGB to linear sRGB.
        defects: the sensor defects to add.
        suffix: the extension of the files that this class writes.
    """

    bits: int = 12
    black: int = 128
    full_well: float = 10_000.0
    read_noise: float = 3.0
    layout: str = "RGGB"
    color_matrix: tuple[float, ...] = (1.7, -0.6, -0.1, -0.2, 1.55, -0.35, 0.05, -0.55, 1.5)
    defects: Defects = Defects()

    suffix = ".dng"

    @property
    def white(self) -> int:
        """The white level, in counts."""
        return 2**self.bits - 1

    @property
    def noise(self) -> tuple[float, float]:
        """The noise model (a, b), as in `RawFrame.noise`."""
        return 1 / self.full_well, (self.read_noise / self.full_well) ** 2

    def get_sensor_config(self) -> dict[str, Any] | None:
        """Return the content of `sensor.yaml` for this camera's files, or None if not needed."""
        return None

    def write_raw_file(
        self,
        photo: np.ndarray,
        path: StrPath,
        ev: float,
        rng: np.random.Generator,
        illumination_name: str | None = None,
        sequence_rng: np.random.Generator | None = None,
    ) -> None:
        """Simulate a capture of `photo`, and write it atomically.

        Args:
            photo: an (H, W, 3) uint8 sRGB image.
            path: the output file.
            ev: the exposure relative to the photo, in EV.
            rng: the source of the noise, the white balance and the illumination pattern.
            illumination_name: a key of `ILLUMINATION_PATTERNS`, or None for uniform illumination.
            sequence_rng: replaces `rng` for the white balance, the illumination and the fixed
                defects. Give each frame of a sequence a new generator with the same seed.
        """
        illumination = None
        if illumination_name:
            illumination = sample_illumination(illumination_name, photo.shape, sequence_rng or rng)
        # Encode in memory: NumPy's file writer reports a full disk only as a byte count.
        buffer = self._encode_file(
            *self._simulate_counts(photo, ev, rng, illumination, sequence_rng)
        )
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def _encode_file(self, counts: np.ndarray, white_balance: tuple[float, ...]) -> io.BytesIO:
        has_color = self.layout != "mono"
        camera_from_xyz = None
        if has_color:
            camera_from_xyz = compute_camera_from_xyz(self.color_matrix, _DAYLIGHT_BALANCE)
        buffer = io.BytesIO()
        write_dng(
            buffer,
            counts,
            black=(self.black,) * 4,
            white=self.white,
            layout=self.layout,
            white_balance=white_balance if has_color else None,
            camera_from_xyz=camera_from_xyz,
            noise=self.noise,
        )
        return buffer

    def capture_frame(
        self,
        photo: np.ndarray,
        ev: float,
        rng: np.random.Generator,
        illumination: Illumination | None = None,
        sequence_rng: np.random.Generator | None = None,
    ) -> RawFrame:
        """Simulate a capture like `write_raw_file`, but return the frame without writing a file.

        Args:
            photo: an (H, W, 3) uint8 sRGB image.
            ev: the exposure relative to the photo, in EV.
            rng: the source of the noise and the white balance.
            illumination: the lighting condition at the size of `photo`, or None for uniform.
            sequence_rng: as in `write_raw_file`.
        """
        counts, white_balance = self._simulate_counts(photo, ev, rng, illumination, sequence_rng)
        metadata: dict[str, Any] = {
            "white_balance": white_balance,
            "color_matrix": self.color_matrix,
            "noise": self.noise,
        }
        return build_upright_frame(
            "photo", counts, self.layout, (self.black,) * 4, self.white, **metadata
        )

    def _simulate_counts(
        self,
        photo: np.ndarray,
        ev: float,
        rng: np.random.Generator,
        illumination: Illumination | None,
        sequence_rng: np.random.Generator | None,
    ) -> tuple[np.ndarray, tuple[float, ...]]:
        """Return (H, W) uint16 counts, and the randomly sampled white balance."""
        sequence_rng = sequence_rng or rng
        white_balance = np.array(
            [sequence_rng.uniform(*_RED_GAIN_RANGE), 1.0, sequence_rng.uniform(*_BLUE_GAIN_RANGE)]
        )
        camera_from_srgb = (
            np.linalg.inv(np.reshape(self.color_matrix, (3, 3))) / white_balance[:, None]
        )
        counts = np.empty(photo.shape[:2], np.uint16)
        band_height = max(2, _BAND_PIXELS // photo.shape[1] // 2 * 2)
        black_error = illumination.black_error if illumination else 0.0
        for top in range(0, len(photo), band_height):
            band = slice(top, top + band_height)
            linear = cv2.LUT(photo[band], build_linearization_table())
            is_gray = illumination and illumination.factors.shape[2] == 1
            if illumination and not is_gray:
                linear = self._apply_colored_factors(linear, illumination.factors[band])
            levels = self._apply_color_filters(linear, camera_from_srgb, top)
            levels *= 2.0**ev
            if illumination and is_gray:
                levels *= illumination.factors[band, :, 0]
            if illumination and illumination.veil is not None:
                veil = cv2.transform(illumination.veil[band], np.reshape(self.color_matrix, (3, 3)))
                levels += self._apply_color_filters(veil, camera_from_srgb, top) * 2.0**ev
            counts[band] = self._digitize_levels(levels, rng, sequence_rng, black_error)
        return counts, tuple(white_balance.tolist())

    def _apply_colored_factors(self, linear: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Multiply (H, W, 3) linear sRGB by (H, W, 3) `factors` that are in camera RGB."""
        srgb_from_camera = np.reshape(self.color_matrix, (3, 3))
        camera_rgb = cv2.transform(linear, np.linalg.inv(srgb_from_camera))
        return cv2.transform(camera_rgb * factors, srgb_from_camera)

    def _apply_color_filters(
        self, linear: np.ndarray, camera_from_srgb: np.ndarray, top: int
    ) -> np.ndarray:
        """Convert an (H, W, 3) linear sRGB band at the even row `top` to (H, W) float32 levels."""
        if self.layout == "mono":
            return cv2.transform(linear, _LUMINANCE_WEIGHTS)
        linear = cv2.transform(linear, camera_from_srgb)
        levels = np.empty(linear.shape[:2], np.float32)
        for (row, column), color in zip(SITES, self.layout, strict=True):
            levels[row::2, column::2] = linear[row::2, column::2, "RGB".index(color)]
        return levels

    def _digitize_levels(
        self,
        levels: np.ndarray,
        rng: np.random.Generator,
        sequence_rng: np.random.Generator,
        black_error: float,
    ) -> np.ndarray:
        """Add shot noise, read noise and defects to linear `levels`, and round to counts."""
        electrons = rng.poisson(levels.clip(0, 2) * self.full_well).astype(np.float32)
        electrons += self.read_noise * rng.standard_normal(levels.shape, np.float32)
        self.defects.add_to_mosaic(electrons, self.read_noise, rng, sequence_rng=sequence_rng)
        electrons += black_error * self.full_well
        counts = electrons * ((self.white - self.black) / self.full_well) + self.black
        return np.rint(counts).clip(0, self.white)


CAMERA_PRESETS = {
    "ideal": SimulatedCamera(),
    "phone": SimulatedCamera(
        bits=10,
        black=64,
        full_well=4_000,
        read_noise=1.5,
        layout="BGGR",
        color_matrix=(1.9, -0.8, -0.1, -0.3, 1.6, -0.3, 0.0, -0.9, 1.9),
        defects=TYPICAL_DEFECTS,
    ),
    "full-frame": SimulatedCamera(
        bits=14,
        black=2048,
        full_well=40_000,
        read_noise=12,
        layout="GBRG",
        color_matrix=(1.5, -0.4, -0.1, -0.15, 1.4, -0.25, 0, -0.4, 1.4),
        defects=TYPICAL_DEFECTS,
    ),
    "mono": SimulatedCamera(layout="mono", defects=TYPICAL_DEFECTS),
}


def build_linearization_table() -> np.ndarray:
    """Return a (256,) float32 table that inverts a smoothstep tone curve, then the sRGB curve."""
    encoded = 0.5 - np.sin(np.arcsin(1 - 2 * np.linspace(0, 1, 256)) / 3)
    power = ((encoded + 0.055) / 1.055) ** 2.4
    return np.where(encoded <= 0.04045, encoded / 12.92, power).astype(np.float32)
