"""Detecting a change to the sensor config that applies to a frame."""

import numpy as np

from rawdet.raw.io.fingerprint import FrameIdentifier
from tests.support.helpers import write_dng


def test_camera_file_and_dump_with_one_suffix_have_their_own_configs(tmp_path):
    (tmp_path / "raw").mkdir()
    counts = np.full((32, 32), 600, np.uint16)
    paths = [tmp_path / "raw/a.raw", tmp_path / "raw/b.raw"]
    counts.tofile(paths[0])
    write_dng(tmp_path / "b.dng", counts).rename(paths[1])

    def compute_signatures(dump_black, camera_black):
        (tmp_path / "raw/sensor.yaml").write_text(
            f"{{format: SRGGB12, width: 32, height: 32, black: {dump_black}}}"
        )
        (tmp_path / "sensor.yaml").write_text(f"{{override_camera: true, black: {camera_black}}}")
        identifier = FrameIdentifier()
        return np.array([identifier.identify_frame(path, None).file_signature for path in paths])

    signatures = compute_signatures(0, 0)
    assert (compute_signatures(1, 0) != signatures).tolist() == [True, False]
    assert (compute_signatures(0, 1) != signatures).tolist() == [False, True]
