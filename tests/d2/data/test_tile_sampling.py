"""The samples and settings of training on tiles."""

import numpy as np
import pytest
from detectron2.structures import BoxMode

from rawdet import RawError
from rawdet.d2 import RawMapper
from rawdet.d2.config import load_config
from tests.support.helpers import make_mosaic, make_red_patch_image, write_dng

BOX = (300, 200, 360, 280)


@pytest.mark.parametrize("min_size", [0, 128])
def test_mapper_samples_each_level_with_the_visibility_rule(tmp_path, min_size):
    path = write_dng(tmp_path / "a.dng", make_mosaic(make_red_patch_image(400, 600, BOX)))
    annotation = {"bbox": BOX, "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
    record = {"file_name": str(path), "height": 400, "width": 600, "annotations": [annotation]}
    mapper = RawMapper(True, min_sizes=[min_size], tile_size=128, random_flip="horizontal")
    np.random.seed(0)
    label_heights = set()
    truncated_count = 0
    for _ in range(150):
        sample = mapper(record)
        is_red = sample["image"][0, ::2, ::2].numpy() > 0.4
        boxes = sample["instances"].gt_boxes.tensor.numpy()
        assert min(sample["image"].shape[1:]) <= 128
        if len(boxes):
            rows, columns = np.nonzero(is_red)
            expected = 2 * np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            np.testing.assert_allclose(boxes[0], expected, atol=3)
            label_heights.add(round(float(boxes[0, 3] - boxes[0, 1])))
        elif is_red.any():
            truncated_count += 1
            assert 4 * is_red.sum() < 0.45 * 60 * 80
    assert {80, 40, 26 if min_size else 17} <= label_heights
    assert truncated_count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["INPUT.RAW.TILE_SIZE", 640], "TILE_SIZE 640 requires INPUT.RAW.PATCH_SIZE 0"),
        (["INPUT.RAW.TILE_SIZE", 8], "TILE_SIZE must be an integer size from 64"),
    ],
)
def test_config_rejects_invalid_tile_settings(overrides, message):
    with pytest.raises(RawError, match=message):
        load_config("quick", overrides)
