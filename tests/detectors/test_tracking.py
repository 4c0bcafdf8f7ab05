"""Tests of `Tracker`, against constructed motion and the MOT labels of a real video."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from rawdet import Detections
from rawdet.detectors.detections import NetworkInputImage
from rawdet.detectors.tracking import Tracker
from rawdet.report.drawing import draw_detections

BOX = [10, 30, 30, 70]


def test_tracker_does_not_continue_track_in_another_class():
    tracker = Tracker()
    track_ids = [tracker.assign_ids([BOX], [0.9], [name])[0] for name in ("cat", "dog", "cat")]
    assert track_ids == [1, 2, 1]


def test_tracker_continues_but_does_not_start_track_with_low_score():
    tracker = Tracker()
    track_ids = [tracker.assign_ids([BOX], [score], [0])[0] for score in (0.3, 0.5, 0.3, 0.05)]
    assert track_ids == [-1, 1, 1, -1]


@pytest.mark.parametrize(("absent_frame_count", "expected_id"), [(29, 1), (35, 2)])
def test_tracker_ends_track_after_30_frames(absent_frame_count, expected_id):
    tracker = Tracker()
    tracker.assign_ids([BOX], [0.9], [0])
    for _ in range(absent_frame_count):
        tracker.assign_ids([], [], [])
    assert tracker.assign_ids([BOX], [0.9], [0]).tolist() == [expected_id]


def test_tracker_update_sets_ids_that_are_indexed_and_drawn():
    image = NetworkInputImage(np.zeros((100, 100, 3), np.uint8), (0, 0, 100, 100))
    boxes = np.array([BOX, np.add(BOX, 25)], float)
    detections = Detections(boxes, np.array([0.9, 0.8]), np.zeros(2, int), "a", (100, 100), image)
    tracked = Tracker().update(detections)
    assert tracked[1].track_ids.tolist() == [2]
    assert (draw_detections(tracked) != draw_detections(detections)).any()


@pytest.mark.parametrize(("frame_step", "min_idf1"), [(1, 0.75), (3, 0.5)])
def test_tracker_matches_mot_identities(real_data, frame_step, min_idf1):
    labels = np.loadtxt(real_data / "video/pets09_s2l1_gt.txt", delimiter=",")
    rng = np.random.default_rng(0)
    labels = labels[(labels[:, 6] > 0) & (rng.random(len(labels)) > 0.1)]
    tracker = Tracker()
    overlaps = np.zeros((100, 1000))
    for frame_number in range(401, 796, frame_step):
        rows = labels[labels[:, 0] == frame_number]
        boxes = np.c_[rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]] + rng.normal(0, 2, (len(rows), 4))
        track_ids = tracker.assign_ids(boxes.tolist(), [0.9] * len(rows), [0] * len(rows))
        np.add.at(overlaps, (rows[:, 1].astype(int), track_ids), 1)
    assert overlaps[linear_sum_assignment(-overlaps)].sum() / overlaps.sum() > min_idf1
