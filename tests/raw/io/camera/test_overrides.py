"""Tests for sensor configs with `override_camera`."""

import numpy as np
import pytest

from rawdet import RawError, read_raw
from rawdet.raw.cache import FrameCache
from rawdet.raw.resampling import InputSize
from tests.support.helpers import write_dng

COUNTS = np.full((32, 48), 500, np.uint16)
OVERRIDES = {"override_camera": True, "black": 64, "white_balance": [2, 1, 1.5]}


@pytest.mark.parametrize("name", ["a.dng", "a.raw"])
def test_overrides_replace_camera_values_and_invalidate_cache(tmp_path, name):
    path = write_dng(tmp_path / name, COUNTS, black=66)
    cache = FrameCache(tmp_path / "cache", InputSize())
    (tmp_path / "sensor.yaml").write_text("layout: RGGB\nblack: 1\nwhite: 999\n")
    assert cache.get_frame(path).black == (66,) * 4
    frames = [read_raw(path, OVERRIDES), read_raw(path.read_bytes(), OVERRIDES)]
    (tmp_path / "a.sensor.yaml").write_text(str(OVERRIDES))
    for frame in (*frames, read_raw(path), cache.get_frame(path)):
        assert (frame.black, frame.white, frame.white_balance) == ((64,) * 4, 4095, (2, 1, 1.5))


def test_malformed_mosaic_config_does_not_affect_camera_file(tmp_path):
    (tmp_path / "sensor.yaml").write_text("black: [")
    assert read_raw(write_dng(tmp_path / "a.dng", COUNTS, black=66)).black == (66,) * 4


def test_overrides_do_not_describe_mosaic(tmp_path):
    np.save(tmp_path / "a.npy", COUNTS)
    for source in (tmp_path / "a.npy", COUNTS):
        with pytest.raises(RawError, match="requires a sensor config"):
            read_raw(source, OVERRIDES)


@pytest.mark.parametrize(
    ("fields", "message"), [({"layout": "BGGR"}, "got `layout`"), ({"black": 5000}, "not below")]
)
def test_invalid_overrides_raise(tmp_path, fields, message):
    with pytest.raises(RawError, match=message):
        read_raw(write_dng(tmp_path / "a.dng", COUNTS), OVERRIDES | fields)


def test_camera_orientation_replaces_orientation_tag(tmp_path):
    mosaic = np.arange(40 * 60, dtype=np.uint16).reshape(40, 60)
    path = write_dng(tmp_path / "a.dng", mosaic, orientation=3)
    frame = read_raw(path, {"override_camera": True, "camera_orientation": 1})
    np.testing.assert_array_equal(frame.mosaic, mosaic)
    with pytest.raises(RawError, match="`camera_orientation` requires `override_camera`"):
        read_raw(mosaic, {"layout": "RGGB", "black": 0, "white": 4095, "camera_orientation": 8})
