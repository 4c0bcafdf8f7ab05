"""The placement of captions by `draw_boxes`."""

import numpy as np

from rawdet.report.drawing import PALETTE, draw_boxes


def count_class_pixels(image, class_index):
    color = tuple(bytes.fromhex(PALETTE[class_index][1:]))
    return (image == color).all(2).sum()


def test_captions_of_coincident_boxes_do_not_overlap():
    boxes = np.array([[100.0, 100, 300, 200]] * 3)
    image = np.zeros((400, 600, 3), np.uint8)
    uncaptioned = draw_boxes(image, boxes, [""] * 3, [0, 1, 2])
    captioned = draw_boxes(image, boxes, ["car 0.99"] * 3, [0, 1, 2])
    caption_areas = [
        count_class_pixels(captioned, index) - count_class_pixels(uncaptioned, index)
        for index in range(3)
    ]
    assert min(caption_areas) > 0.7 * max(caption_areas) > 0
