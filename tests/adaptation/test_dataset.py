"""Tests of the split and the noise estimate of `AdaptationDataset`."""

import json

import numpy as np
import pytest

from rawdet import RawError, read_raw
from rawdet.adaptation.dataset import AdaptationDataset
from rawdet.commands.input_files import find_frames
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.noise import measure_noise
from rawdet.raw.resampling import InputSize
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.scenes import draw_scene


def write_mosaic_files(directory, mosaics):
    """Write `mosaics` with a sensor config that has no noise profile, and return their paths."""
    sensor_config = {"layout": "RGGB", "black": 128, "white": 4095}
    (directory / "sensor.json").write_text(json.dumps(sensor_config))
    for index, mosaic in enumerate(mosaics):
        np.save(directory / f"{index}.npy", mosaic)
    return sorted(directory.glob("*.npy"))


def test_dataset_estimates_noise_and_holds_out_the_last_frames(tmp_path):
    rng = np.random.default_rng(0)
    camera = CAMERA_PRESETS["ideal"]
    mosaics = [camera.capture_frame(draw_scene(rng)[0], -1, rng).mosaic for _ in range(8)]
    dataset = AdaptationDataset(write_mosaic_files(tmp_path, mosaics), InputSize(), None)
    assert dataset.noise[0] == pytest.approx(camera.noise[0], rel=0.3)
    assert [path.stem for path in dataset.validation_files] == ["6", "7"]
    assert len(dataset.training_files) == 6


def test_dataset_keeps_each_sequence_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    stacks = rng.poisson(1000, (6, 5, 64, 64)).astype(np.uint16)
    frame_paths, _ = find_frames(write_mosaic_files(tmp_path, stacks))
    dataset = AdaptationDataset(frame_paths, InputSize(), None)
    training_sequences, validation_sequences = (
        {split_frame_path(path)[0] for path in paths}
        for paths in (dataset.training_files, dataset.validation_files)
    )
    assert len(training_sequences) == 5
    assert len(validation_sequences - training_sequences) == 1
    assert len(dataset.validation_files) == 5
    assert not dataset.validation_blocks.any()  # one block


def test_dataset_rejects_blank_frames(tmp_path):
    paths = write_mosaic_files(tmp_path, [np.full((64, 64), 128, np.uint16)] * 5)
    with pytest.raises(RawError, match="5 of 5 frames are blank or noise-free"):
        AdaptationDataset(paths, InputSize(), None)


@pytest.mark.slow
def test_dataset_noise_is_in_the_lower_half_of_real_per_frame_estimates(real_data):
    paths = sorted(real_data.glob("scenes/pascalraw_grey/raw/*"))
    shadow_level = 0.02
    variances = [np.dot(measure_noise(read_raw(path)), (shadow_level, 1)) for path in paths]
    shot_gain, read_variance = AdaptationDataset(paths, InputSize(), None).noise
    assert min(variances) < shadow_level * shot_gain + read_variance < np.median(variances)
    assert read_variance >= 1 / 12 / 4095**2  # the quantization variance
