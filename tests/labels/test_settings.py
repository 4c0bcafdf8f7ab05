"""Reading label_settings.yaml."""

import pytest

from rawdet import RawError
from rawdet.labels.settings import read_label_settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("whole", "expected label settings as `key: value` lines, got 'whole'"),
        ("frame: whole", "unknown label key 'frame'; expected one of label_frame, match_folders"),
        ("label_frame: [0, 0, 0, 9]", r"`label_frame` must be whole, .* got \[0, 0, 0, 9\]"),
        ("label_frame: [0, 0, 9]", r"`label_frame` must be whole, .* got \[0, 0, 9\]"),
        ("label_frame: 0", "`label_frame` must be whole, .* got 0"),
        ("match_folders: x", "`match_folders` must be true or false, got 'x'"),
    ],
)
def test_read_label_settings_reports_invalid_value_with_file_name(tmp_path, text, message):
    (tmp_path / "label_settings.yaml").write_text(text)
    with pytest.raises(RawError, match=rf"label_settings\.yaml: {message}"):
        read_label_settings(tmp_path)
