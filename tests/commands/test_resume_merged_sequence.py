"""A dark sequence resumes exactly, although its merged frames are not appended to the journal."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rawdet.commands.frame_journal import FrameJournal
from rawdet.detectors.base import Detector, InferenceOutput
from rawdet.raw.io.sequence import list_frames
from rawdet.raw.resampling import InputSize
from rawdet.utils.errors import RawError
from rawdet.utils.journal import Journal
from rawdet.utils.output_directory import OutputDirectory
from tests.support.noisy_sequences import capture_counts, make_signal
from tests.support.video_clips import write_clip

FRAME_COUNT = 9


class ChecksumDetector(Detector):
    """Returns one box whose score depends on every pixel of the merged frame."""

    def __init__(self, batch_size=1):
        super().__init__(["object"], InputSize(), "adaptive")
        self.batch_size = batch_size
        self.frame_count = 0

    def infer(self, batch, pictures=False):
        self.frame_count += len(batch)
        scores = [frame.resample_plan.resample().linear().std(dtype=float) for frame in batch]
        box = np.array([[0.0, 0, 9, 9]])
        return [InferenceOutput(box, np.array([score]), np.zeros(1, int)) for score in scores]


@pytest.fixture
def paths(tmp_path):
    rng = np.random.default_rng(0)
    mosaics = [capture_counts(make_signal()[:96, :128], rng) for _ in range(FRAME_COUNT)]
    return list_frames(write_clip(tmp_path / "clip/a.raw", mosaics)).frame_paths


def run_detector(detector, paths, directory, max_count=None, unreadable_path=None):
    """Record up to `max_count` more results, and return all recorded scores."""

    def load_frame(path):
        if path == unreadable_path:
            raise RawError("unreadable")
        return detector.preprocess(path), None

    directory.mkdir(exist_ok=True)
    with Journal(directory) as journal:
        outputs = OutputDirectory(directory, "test")
        sequences = dict.fromkeys(paths, Path("clip"))
        frames = FrameJournal(journal, outputs, detector, paths, None, sequences)
        pending_paths = frames.list_pending_frames(frames.is_finished)
        predictions = frames.predict_frames(pending_paths, load_frame, 1)
        for index, (path, _, detections) in enumerate(predictions):
            if index == max_count:
                break
            frames.append_result(path, detections.scores.tolist(), None)
        predictions.close()
        return [journal.read_result(record) for record in map(frames.find_record, paths) if record]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_resume_repeats_at_most_one_batch(paths, tmp_path, batch_size):
    expected = run_detector(ChecksumDetector(), paths, tmp_path / "expected")
    detector = ChecksumDetector(batch_size)
    run_detector(detector, paths, tmp_path / "out", max_count=5)
    assert run_detector(detector, paths, tmp_path / "out") == expected
    assert detector.frame_count <= FRAME_COUNT + batch_size
    frame_bytes = 96 * 128 * 4
    assert sum(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 2.5 * frame_bytes


def test_resume_ignores_damaged_state_files(paths, tmp_path):
    expected = run_detector(ChecksumDetector(), paths, tmp_path / "expected")
    run_detector(ChecksumDetector(), paths, tmp_path / "out", max_count=5)
    for path in (tmp_path / "out").glob(".rawdet-state-*"):
        path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    assert run_detector(ChecksumDetector(), paths, tmp_path / "out") == expected


def test_unreadable_frame_does_not_repeat_the_frames_before_it(paths, tmp_path):
    expected = run_detector(ChecksumDetector(), paths[:4] + paths[5:], tmp_path / "expected")
    detector = ChecksumDetector(batch_size=3)
    for _ in range(2):
        assert run_detector(detector, paths, tmp_path / "out", unreadable_path=paths[4]) == expected
    assert detector.frame_count == FRAME_COUNT - 1


def test_results_of_the_other_merge_setting_are_not_reused(paths, tmp_path):
    detector = ChecksumDetector()
    merged = run_detector(detector, paths, tmp_path / "out")
    detector.temporal_merge = False
    single = run_detector(detector, paths, tmp_path / "out")
    assert single == [detector(path).scores.tolist() for path in paths]
    assert merged[0] == single[0]
    assert merged[-1] < single[-1]


def test_failed_frame_leaves_the_state_unchanged(paths, monkeypatch):
    detector = ChecksumDetector()
    state = {}
    frames = [replace(detector.preprocess(path), temporal_state=state) for path in paths[:3]]
    detector.predict(frames[:2])
    expected = dict(state)
    monkeypatch.setattr(detector, "infer", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        detector.predict(frames[2:])
    assert state.keys() == expected.keys()
    assert all(state[key] is expected[key] for key in expected)
