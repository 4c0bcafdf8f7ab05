"""Random detections and labels for the tests of `rawdet.evaluation`."""

import numpy as np

from rawdet.evaluation.matching import GroundTruth, match_detections
from tests.support.helpers import evaluate_with_pycocotools


def make_random_match_results(
    rng, frame_count, class_count=3, max_false_positives=4, crowd_probability=0.15, max_corner=40
):
    """Return a `MatchResult` for each frame. The first frame has at least one non-crowd label.

    The coordinates are integers, so that IoUs tie and can equal the thresholds exactly.
    """

    def make_boxes(count):
        corners = rng.integers(0, max_corner, (count, 2))
        return np.hstack([corners, corners + rng.integers(10, 30, (count, 2))]).astype(float)

    frames = []
    for index in range(frame_count):
        label_count = rng.integers(0 if index else 1, 6)
        ground_truth = GroundTruth(
            make_boxes(label_count),
            rng.integers(class_count, size=label_count),
            rng.random(label_count) < (crowd_probability if index else 0),
        )
        # Some detections are jittered copies of labels, with higher scores. The rest are random.
        copied = rng.integers(max(label_count, 1), size=rng.integers(2 * label_count + 1))
        random_count = rng.integers(1, max_false_positives + 1)
        jittered_boxes = ground_truth.boxes[copied] + rng.integers(-3, 4, (len(copied), 4))
        random_classes = rng.integers(class_count, size=random_count)
        classes = np.concatenate([ground_truth.classes[copied], random_classes])
        scores = rng.random(len(classes))
        scores[: len(copied)] += 0.3
        boxes = np.vstack([jittered_boxes, make_boxes(random_count)])
        frames.append(match_detections(ground_truth, boxes, scores, classes))
    return frames


def evaluate_match_results(frames, class_count):
    """Return pycocotools' evaluator for the labels and detections of `frames`."""

    def make_entry(image_id, box, class_index, **fields):
        bbox = [*box[:2], *(box[2:] - box[:2])]
        ids = {"image_id": image_id, "category_id": int(class_index)}
        return {**ids, "bbox": bbox, "area": bbox[2] * bbox[3], **fields}

    annotations = []
    detections = []
    for image_id, frame in enumerate(frames):
        labels = frame.ground_truth
        for row, box in enumerate(labels.boxes):
            fields = {"id": len(annotations) + 1, "iscrowd": int(labels.is_crowd[row])}
            if labels.areas is not None:
                fields["area"] = labels.areas[row]
            annotations.append(make_entry(image_id, box, labels.classes[row], **fields))
        for box, index, score in zip(frame.boxes, frame.classes, frame.scores, strict=True):
            detections.append(make_entry(image_id, box, index, score=score))
    dataset = {
        "images": [{"id": index} for index in range(len(frames))],
        "categories": [{"id": index} for index in range(class_count)],
        "annotations": annotations,
    }
    return evaluate_with_pycocotools(dataset, detections)
