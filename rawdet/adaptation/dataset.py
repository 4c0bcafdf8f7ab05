"""The daylight frames to adapt on, and the simulation of their low-light versions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from rawdet.evaluation.holdout import select_holdout_indices
from rawdet.evaluation.sequences import assign_bootstrap_blocks, find_sequences
from rawdet.labels.label_set import LabelSet
from rawdet.raw.cache import FrameCache, get_default_cache_directory
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.resampling import InputSize
from rawdet.raw.sensor.config import SensorLike
from rawdet.simulation.defects import TYPICAL_DEFECTS, Defects
from rawdet.simulation.exposure import simulate_exposure
from rawdet.utils.concurrency import map_with_progress
from rawdet.utils.errors import RawError
from rawdet.utils.hashing import compute_file_digest, compute_fingerprint
from rawdet.utils.iterables import sample_evenly

MIN_FRAMES = 5
MAX_FRAMES = 1000
_FALLBACK_VALIDATION_FRAMES = 2  # of a dataset that is too small for `select_holdout_indices`
_MAX_VALIDATION_FRAMES = 40
_NOISE_REFERENCE_LEVEL = 0.02  # the linear level at which the frames' noise variances are compared
_MIN_NOISE_VARIANCE = 1e-20  # a frame at or below it is blank or noise-free
_ROUNDING_VARIANCE = 1 / 12  # of a uniform error of ±0.5 counts
_MAX_NORMALIZED_RANGE = 100  # a white-to-black range up to this is treated as unquantized
_READ_NOISE_RANGE_STOPS = 0.7  # the maximum random change of the read noise in training
# Training exposures are sampled from this range around the target EV.
_STOPS_BELOW_TARGET = 1.0
_STOPS_ABOVE_TARGET = 2.0


class AdaptationDataset:
    """Unlabeled daylight frames, read through the frame cache.

    Args:
        files: frame paths, of which at most `MAX_FRAMES` evenly spaced ones are used.
        size: the size to which the frames are downsampled.
        sensor: the sensor config of mosaic files.

    Attributes:
        files: the frames that are used.
        training_files: the frames to train on.
        validation_files: at most 40 evenly spaced frames of those that `select_holdout_indices`
            holds out, or the last two if it holds out none.
        noise: the sensor's (shot noise gain, read noise variance), estimated from all frames.
            It is used for frames whose metadata has no noise profile.
        fingerprint: a hash of the content and metadata of all frames.

    Raises:
        RawError: if there are fewer than `MIN_FRAMES` frames, one cannot be read, or most of them
            are blank or noise-free.
    """

    def __init__(self, files: Sequence[Path], size: InputSize, sensor: SensorLike | None) -> None:
        if len(files) < MIN_FRAMES:
            raise RawError(
                f"{files[0].parent}: adaptation requires at least {MIN_FRAMES} frames, "
                f"got {len(files)}"
            )
        files = sample_evenly(files, MAX_FRAMES)
        self._cache = FrameCache(get_default_cache_directory(), size)
        self._sensor = sensor

        noise_estimates = []
        fingerprints = []
        for _, result in map_with_progress(self._analyze_frame, files, "measure"):
            if isinstance(result, RawError):
                raise result
            noise_estimate, fingerprint = result
            noise_estimates.append(noise_estimate)
            fingerprints.append(fingerprint)
        self.noise = _aggregate_noise_estimates(np.array(noise_estimates), files[0])
        self.fingerprint = compute_fingerprint(fingerprints)
        holdout_indices = select_holdout_indices(_build_label_set(files))
        holdout_files = [files[index] for index in holdout_indices]
        holdout_files = holdout_files or files[-_FALLBACK_VALIDATION_FRAMES:]
        self.files = files
        self.training_files = [file for file in files if file not in holdout_files]
        self.validation_files = sample_evenly(holdout_files, _MAX_VALIDATION_FRAMES)

    @property
    def validation_blocks(self) -> np.ndarray:
        """The bootstrap block index of each of `validation_files`."""
        sequences = find_sequences(_build_label_set(self.validation_files))
        return assign_bootstrap_blocks(len(self.validation_files), sequences)

    def _analyze_frame(self, frame_path: Path) -> tuple[tuple[float, ...], str]:
        """Return one row for `_aggregate_noise_estimates`, and the frame's fingerprint."""
        frame = self._cache.get_frame(frame_path, self._sensor)
        assert frame.noise is not None
        count_range = frame.white - max(frame.black)
        quantization_variance = (
            _ROUNDING_VARIANCE / count_range**2 if count_range > _MAX_NORMALIZED_RANGE else 0.0
        )
        _, frame_index = split_frame_path(frame_path)
        if frame_index is None:
            digest = compute_file_digest(frame_path)
        else:  # a multi-frame file can be very large, so hash only this frame's pixels
            digest = xxhash.xxh3_128_hexdigest(frame.mosaic.data)
        fingerprint = compute_fingerprint(digest, replace(frame, mosaic=np.empty(0)))
        return (*frame.noise, quantization_variance), fingerprint

    def read_frame(self, file: Path) -> RawFrame:
        """Return the downsampled frame, with `noise` in place of a single-frame noise estimate."""
        frame = self._cache.get_frame(file, self._sensor)
        return replace(frame, noise=self.noise) if frame.is_noise_measured else frame


def _build_label_set(files: Sequence[Path]) -> LabelSet:
    """Return `files` as a dataset without annotations."""
    return LabelSet(files[0].parent, records=[{"file_name": str(file)} for file in files])


def _aggregate_noise_estimates(
    noise_estimates: np.ndarray, first_frame_path: Path
) -> tuple[float, float]:
    """Combine rows of (shot noise gain, read noise variance, quantization variance) into one model.

    Texture biases the estimates upward, so the least noisy third of the frames is averaged.
    Both parameters come from the same frames, because their errors are anticorrelated.
    """
    variances = noise_estimates[:, 0] * _NOISE_REFERENCE_LEVEL + noise_estimates[:, 1]
    noisy_frame_indices = [
        index for index in np.argsort(variances) if variances[index] > _MIN_NOISE_VARIANCE
    ]
    if 2 * len(noisy_frame_indices) < len(noise_estimates):
        raise RawError(
            f"{first_frame_path.parent}: {len(noise_estimates) - len(noisy_frame_indices)} of "
            f"{len(noise_estimates)} frames are blank or noise-free; "
            "at least half must have measurable noise"
        )
    least_noisy_indices = noisy_frame_indices[: len(noisy_frame_indices) // 3 + 1]
    mean_estimate = noise_estimates[least_noisy_indices].mean(0)
    shot_noise_gain, read_noise_variance, quantization_variance = mean_estimate.tolist()
    return shot_noise_gain, max(read_noise_variance, quantization_variance)


def simulate_training_exposure(frame: RawFrame, ev: float, rng: np.random.Generator) -> RawFrame:
    """Simulate `frame` at a random exposure near `ev`.

    The read noise and sensor defects are randomized too, because they cannot be estimated reliably
    from daylight frames.

    Args:
        frame: a daylight frame with a noise model.
        ev: the target exposure, in stops relative to `frame`.
        rng: the source of the random parameters and of the noise.
    """
    scale = 2.0 ** rng.uniform(ev - _STOPS_BELOW_TARGET, min(ev + _STOPS_ABOVE_TARGET, 0))
    read_noise_gain = 2 ** rng.uniform(-_READ_NOISE_RANGE_STOPS, _READ_NOISE_RANGE_STOPS)
    return simulate_exposure(frame, rng, (scale,) * 3, read_noise_gain, Defects.sample_random(rng))


def simulate_test_exposure(frame: RawFrame, ev: float, seed: int) -> RawFrame:
    """Simulate `frame` at exactly `ev`, with typical sensor defects.

    Args:
        frame: a daylight frame with a noise model.
        ev: the exposure, in stops relative to `frame`.
        seed: the seed of the noise.
    """
    return simulate_exposure(
        frame, np.random.default_rng(seed), (2.0**ev,) * 3, defects=TYPICAL_DEFECTS
    )
