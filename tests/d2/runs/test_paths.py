"""Finding the latest checkpoint of a run directory."""

import shutil

import pytest

from rawdet import RawError, load_detector
from rawdet.d2.runs.directory import load_inference_config
from rawdet.d2.runs.paths import find_latest_checkpoint
from tests.support.helpers import RELEASE_0_2_DIRECTORY

RELEASED_RUN = RELEASE_0_2_DIRECTORY / "adaptive"


def test_checkpoint_symlink_is_followed_unless_broken(tmp_path):
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    final_path = run / "model_final.pth"
    shutil.copy(final_path, run / "model_0000001.pth")
    final_path.symlink_to(final_path.rename(tmp_path / "blob"))
    assert str(final_path) == load_inference_config(run).MODEL.WEIGHTS
    assert load_detector(run).class_names == load_detector(RELEASED_RUN).class_names
    (tmp_path / "blob").unlink()
    with pytest.raises(RawError, match="model_final.pth: is a broken symbolic link"):
        load_inference_config(run)


@pytest.mark.parametrize("name", ["../outside.pth", "{tmp}/outside.pth", "a/../../outside.pth"])
def test_last_checkpoint_outside_run_directory_is_rejected(tmp_path, name):
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    shutil.copy(run / "model_final.pth", tmp_path / "outside.pth")
    (run / "last_checkpoint").write_text(name.format(tmp=tmp_path))
    with pytest.raises(RawError, match="last_checkpoint: .* points outside"):
        load_inference_config(run)


def test_run_opens_selected_checkpoint_and_resumes_from_latest(tmp_path):
    run = shutil.copytree(RELEASED_RUN, tmp_path / "run")
    shutil.copy(run / "model_final.pth", run / "model_best.pth")  # of Detectron2's hook
    assert str(run / "model_final.pth") == load_inference_config(run).MODEL.WEIGHTS
    shutil.copy(run / "model_final.pth", run / "model_selected.pth")
    assert str(run / "model_selected.pth") == load_inference_config(run).MODEL.WEIGHTS
    assert find_latest_checkpoint(run) == run / "model_final.pth"
