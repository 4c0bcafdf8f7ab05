from dataclasses import replace

import numpy as np
import pytest

from rawdet.report.detections import crops
from tests.support.helpers import make_frame


def test_class_directory_names_are_safe_and_distinct():
    expected = {
        "traffic light": "traffic light",
        "../../etc": "_.._etc",
        "N/A": "N_A",
        "n_a": "n_a_2",
        "..": "_",
        "": "__2",
        "NUL.x": "_NUL.x",
        "-rf": "_-rf",
        "a\0\n\udce9": "a___",
        "猫" * 200: "猫" * 33,
    }
    assert crops.make_class_directory_names(list(expected)) == expected


@pytest.mark.parametrize(
    ("box", "rows", "columns"),
    [
        ((20.5, 18, 90, 70.2), slice(17, 70), slice(19, 89)),
        ((0, 0, 102, 76), slice(0, 74), slice(0, 100)),
        ((101.5, 0, 102, 0.5), slice(0, 1), slice(99, 100)),
    ],
)
def test_render_crop_equals_slice_of_full_image(monkeypatch, box, rows, columns):
    monkeypatch.setattr(crops, "_TILE_SIZE", 32)
    image = np.random.default_rng(0).integers(0, 256, (74, 100, 3), np.uint8)
    frame = replace(make_frame(image[..., 0]), sensor_size=(76, 102), window=(1, 1, 101, 75))

    def render_region(region_rows, region_columns):
        assert region_rows.start % 16 == region_columns.start % 16 == 0
        return image[region_rows, region_columns]

    np.testing.assert_array_equal(
        crops.render_crop(render_region, frame, box), image[rows, columns]
    )
