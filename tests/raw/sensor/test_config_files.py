"""Loading sensor config files."""

import os

import pytest

from rawdet import RawError, read_raw
from rawdet.raw.sensor.config import load_sensor
from tests.support.helpers import REPOSITORY_ROOT

MOSAIC_PATH = REPOSITORY_ROOT / "tests/released/0.2.0/frames/dark.tif"


@pytest.mark.parametrize("black", ['"black": 64, "black": 128', '"black": true'])
def test_sensor_json_rejects_duplicate_key_and_boolean_level(tmp_path, black):
    path = tmp_path / "sensor.json"
    path.write_text(f'{{"layout": "RGGB", "white": 4095, {black}}}')
    with pytest.raises(RawError, match=r"sensor\.json.*black"):
        read_raw(MOSAIC_PATH, path)


def test_sensor_file_is_parsed_again_only_if_its_content_changes(tmp_path):
    path = tmp_path / "sensor.yaml"
    for white in (1023, 4095):
        path.write_text(f"{{layout: RGGB, black: 0, white: {white}}}")
        os.utime(path, (0, 0))
        assert load_sensor(path).white == white
        assert load_sensor(path) is load_sensor(path)


def test_sensor_config_is_read_from_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"{layout: RGGB, black: 0, white: 1023}")
    os.close(write_descriptor)
    with open(read_descriptor):
        assert load_sensor(f"/dev/fd/{read_descriptor}").white == 1023
