"""Mapping of predictions to the label frame."""

import numpy as np
import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import BitMasks, Boxes, Instances

from rawdet.d2 import RawMapper
from rawdet.d2.modeling.postprocessing import COVERED_BOX_KEY, register_label_frame_hook
from tests.support.helpers import find_red_patch_box, make_mosaic, make_red_patch_image, write_dng


class RedPatchSegmenter(torch.nn.Module):
    """Predicts the box and the mask of the red patch."""

    def forward(self, batched_inputs):
        (sample,) = batched_inputs
        box = torch.tensor(find_red_patch_box(sample["image"][0].numpy()))[None]
        instances = Instances(
            sample["image"].shape[1:], pred_boxes=Boxes(box), pred_masks=torch.ones(1, 1, 28, 28)
        )
        return [{"instances": detector_postprocess(instances, sample["height"], sample["width"])}]


class ConstantProposalNetwork(torch.nn.Module):
    def forward(self, batched_inputs):
        boxes = Boxes(torch.tensor([[20.0, 20, 40, 40]]))
        return [{"proposals": Instances((100, 100), proposal_boxes=boxes)}]


def test_label_frame_hook_maps_full_frame_boxes_and_masks_to_crop(tmp_path):
    # DefaultCropOrigin and DefaultCropSize.
    crop_tags = [(50719, "I", 2, (40, 8)), (50720, "I", 2, (300, 240))]
    mosaic = make_mosaic(make_red_patch_image(256, 352, (60, 88, 206, 148)))
    path = write_dng(tmp_path / "a.dng", mosaic, tags=crop_tags)
    sample = RawMapper(is_train=False)({"file_name": path, "width": 300, "height": 240})
    assert sample["image"].shape == (1, 256, 352)

    model = RedPatchSegmenter().eval()
    for _ in range(2):  # the second call must have no effect
        register_label_frame_hook(model)
    instances = model([sample])[0]["instances"]
    for boxes in (instances.pred_boxes, BitMasks(instances.pred_masks).get_bounding_boxes()):
        np.testing.assert_allclose(boxes.tensor[0], (20, 80, 166, 140), atol=1.01)


def test_label_frame_hook_maps_proposals():
    model = ConstantProposalNetwork().eval()
    register_label_frame_hook(model)
    (output,) = model([{COVERED_BOX_KEY: (-10, -10, 110, 110)}])
    np.testing.assert_allclose(output["proposals"].proposal_boxes.tensor, [[14, 14, 38, 38]])
