"""Tests of the PNG encoder against independent decoders."""

import io

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rawdet.report.png import encode_png


@given(st.integers(1, 40), st.integers(1, 40))
def test_encode_png_is_decoded_by_pillow_and_opencv(monkeypatch, height, width):
    monkeypatch.setattr("rawdet.report.png._BAND_BYTES", 500)
    image = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    encoded = encode_png(image)
    assert np.array_equal(Image.open(io.BytesIO(encoded)), image)
    assert np.array_equal(
        cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB), image
    )
