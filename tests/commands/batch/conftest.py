import pytest

from tests.support.red_patches import RedPatchDetector, load_red_patch_detector


@pytest.fixture
def use_red_patch_detector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rawdet.factory.load_detector", load_red_patch_detector)
    monkeypatch.setattr(RedPatchDetector, "frame_count", 0)
