"""Tests for excluding non-image pixels, with `crop` or with `offset` and `frame_stride`."""

import numpy as np
import pytest

from rawdet import RawError, Sensor, read_raw
from tests.support.helpers import BAYER_LAYOUTS, make_mosaic, make_red_patch_image

IMAGE = make_red_patch_image(32, 48, (8, 10, 20, 18))


@pytest.mark.parametrize("layout", [*BAYER_LAYOUTS, "RGB"])
@pytest.mark.parametrize(("x0", "y0"), [(2, 4), (3, 4), (2, 5), (3, 5)])
def test_crop_preserves_colors_and_black_levels(layout, x0, y0):
    pixels = IMAGE.copy() if layout == "RGB" else make_mosaic(IMAGE, layout)
    pixels[:4] = 65535  # embedded data
    black = ["RGB".index(color) for color in layout]
    frame = read_raw(pixels, Sensor(layout, black, 4095, 48, 32, crop=[x0, y0, 40, 30]))
    left, top, right, bottom = frame.window
    expected = make_mosaic(IMAGE[y0:30, x0:40][top:bottom, left:right])
    np.testing.assert_array_equal(frame.mosaic, expected)
    assert (frame.sensor_size, frame.black) == ((30 - y0, 40 - x0), (0, 1, 1, 2))


def test_crop_shifts_quad_bayer_layout():
    pixels = make_mosaic(IMAGE).repeat(2, 0).repeat(2, 1)
    frame = read_raw(pixels, Sensor("quad_RGGB", 0, 4095, crop=[2, 0, 96, 64]))
    expected = read_raw(pixels[:, 2:], Sensor("quad_GRBG", 0, 4095))
    np.testing.assert_array_equal(frame.mosaic, expected.mosaic)


@pytest.mark.parametrize("crop", [[0, 0, 50, 32], [8, 0, 4, 32], [0.5, 0, 8, 8], [0, 0, 8]])
def test_invalid_crop_raises(crop):
    with pytest.raises(RawError, match="`crop`"):
        read_raw(make_mosaic(IMAGE), Sensor("RGGB", 0, 4095, crop=crop))


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_offset_and_frame_stride_exclude_rows_of_array(tmp_path, dtype):
    buffer = np.pad(make_mosaic(IMAGE), ((2, 4), (0, 8)), constant_values=65535).view(dtype)
    sensor = Sensor(
        format="SRGGB12",
        black=0,
        width=48,
        height=32,
        stride=112,
        offset=224,
        frame_stride=38 * 112,
    )
    np.save(tmp_path / "a.npy", [buffer * 0, buffer])
    for source in (buffer, buffer.tobytes(), tmp_path / "a.npy#1"):
        np.testing.assert_array_equal(read_raw(source, sensor).mosaic, make_mosaic(IMAGE))
