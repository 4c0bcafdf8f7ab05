"""Dataset fingerprints."""

import numpy as np

from rawdet.d2.data import fingerprint
from rawdet.d2.data.fingerprint import compute_dataset_fingerprint
from tests.support.helpers import write_dng, write_toy_dataset
from tests.support.training import make_tiny_config


def test_dataset_fingerprint_rereads_only_changed_files(tmp_path, monkeypatch):
    dataset_directory = write_toy_dataset()
    cfg = make_tiny_config(tmp_path)
    monkeypatch.setattr(fingerprint, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    original = compute_dataset_fingerprint(cfg, "toy_train")
    hashed_names = []

    def record_file_name(path):
        hashed_names.append(path.name)
        return "new digest"

    monkeypatch.setattr(fingerprint, "compute_file_digest", record_file_name)
    assert compute_dataset_fingerprint(cfg, "toy_train") == original
    assert hashed_names == []
    write_dng(dataset_directory / "raw/2.dng", np.ones((64, 96)))
    assert compute_dataset_fingerprint(cfg, "toy_train") != original
    assert hashed_names == ["2.dng"]
