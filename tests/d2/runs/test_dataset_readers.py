"""Resuming a run that read a MultiRAW camera's directory as plain VOC labels."""

import pytest

from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.d2.runs.dataset_readers import restore_dataset_readers
from rawdet.d2.train import train
from rawdet.labels.public.multiraw import MultirawCamera
from tests.support.helpers import make_mosaic, make_red_patch_image, make_voc_xml, write_dng
from tests.support.tool_exports import write_text_file
from tests.support.training import load_final_checkpoint, make_tiny_config


@pytest.mark.slow
def test_run_resumes_with_the_reader_that_it_started_with(tmp_path, monkeypatch):
    camera = tmp_path / "iphone_xsmax"
    mosaic = make_mosaic(make_red_patch_image(64, 96, (10, 12, 50, 52)))
    write_dng(camera / "raw/1.dng", mosaic)
    xml = make_voc_xml([("person", 11, 13, 50, 52, 0)], 96, 64)
    write_text_file(camera / "labels/detection/1.xml", xml)
    write_text_file(camera / "train.txt", "1\n")
    name = str(camera / "train.txt")

    def make_config(run_name, step_count):
        overrides = ["DATASETS.TRAIN", name, "DATASETS.TEST", (), "SOLVER.MAX_ITER", step_count]
        return make_tiny_config(tmp_path / run_name, *overrides)

    with monkeypatch.context() as patch:
        patch.setattr(MultirawCamera, "is_present", lambda _: False)
        train(make_config("plain", 1), evaluate=False)
    train(make_config("plain", 2), resume=True, evaluate=False)
    checkpoint = load_final_checkpoint(tmp_path / "plain")
    assert (checkpoint["iteration"], checkpoint["rawdet"]["classes"]) == (1, ["person"])

    expected_classes = ["car", "person", "traffic sign", "traffic light"]
    train(make_config("public", 1), evaluate=False)
    assert load_final_checkpoint(tmp_path / "public")["rawdet"]["classes"] == expected_classes
    restore_dataset_readers(make_config("public", 2))
    assert read_dataset_labels(name).class_names == expected_classes
