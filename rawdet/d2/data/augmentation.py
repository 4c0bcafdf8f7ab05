"""Random relighting of RAW frames, for training."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rawdet.raw.frame import RawFrame
from rawdet.simulation.defects import Defects
from rawdet.simulation.exposure import simulate_exposure
from rawdet.simulation.illumination import sample_illumination


@dataclass(frozen=True)
class RandomRelight:
    """Randomly changes the exposure, illuminant color and read noise of a frame.

    The fields correspond to the `INPUT.RAW.RELIGHT` config keys.

    Attributes:
        probability: The fraction of the frames that are changed.
        ev: The range of the exposure change, in EV.
        color_ev: The maximum change of red and blue relative to green, in EV.
        max_read_noise_gain: The maximum factor applied to the read noise.
        uneven: The fraction of the changed frames that get uneven illumination instead of a
            random exposure.
        defects: Whether to add row noise, hot pixels and a black level error.
    """

    probability: float = 0.0
    ev: tuple[float, float] = (-5.0, 0.0)
    color_ev: float = 0.5
    max_read_noise_gain: float = 2.0
    uneven: float = 0.0
    defects: bool = False

    def __call__(self, frame: RawFrame) -> RawFrame:
        """Return a relit copy of `frame`, or `frame` itself. Uses NumPy's global generator."""
        if not self.probability or np.random.rand() >= self.probability:
            return frame
        rng = np.random.default_rng(np.random.randint(2**31))
        tint_ev = rng.uniform(-self.color_ev, self.color_ev, 3) * (1, 0, 1)
        if frame.layout == "mono":
            tint_ev = np.zeros(3)
        ev = rng.uniform(*self.ev)
        read_noise_gain = rng.uniform(1, self.max_read_noise_gain)
        illumination = None
        if rng.random() < self.uneven:
            ev = self.ev[1]
            illumination = sample_illumination(None, frame.mosaic.shape, rng)
        red, green, blue = (2.0 ** (ev + tint_ev - tint_ev.max())).tolist()
        defects = Defects.sample_random(rng) if self.defects else None
        return simulate_exposure(
            frame, rng, (red, green, blue), read_noise_gain, defects, illumination
        )
