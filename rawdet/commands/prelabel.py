"""`rawdet detect --format`: write images and a model's pre-labels for a labeling tool."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2

from rawdet.commands.detect import resolve_class_indices
from rawdet.commands.detection.pipeline import filter_detections
from rawdet.commands.frame_journal import FRAME_TABLE, FrameJournal
from rawdet.commands.input_files import make_label_stems
from rawdet.commands.render import render_frame
from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.detectors.detections import Detections
from rawdet.labels.formats.coco import to_coco
from rawdet.labels.formats.yolo import get_yolo_label_name, link_yolo_subset, to_yolo
from rawdet.labels.label_set import LabelSet, make_record
from rawdet.raw.bayer import crop_and_resize
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.reader import read_raw
from rawdet.raw.sensor.config import SensorLike
from rawdet.report.drawing import DEFAULT_SCORE_THRESHOLD
from rawdet.utils.errors import RawError
from rawdet.utils.journal import Journal, decode_arrays, encode_arrays
from rawdet.utils.output_directory import OutputDirectory, lock_output_directory
from rawdet.utils.signals import defer_stop_signals

if TYPE_CHECKING:
    from torch import nn

COCO_FILE_NAME = "prelabels.json"

_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
_MAX_JPEG_SIZE = 65_500


def prelabel_files(
    detector: Detector,
    frame_paths: Sequence[Path],
    output_directory: Path,
    label_format: str,
    sensor: SensorLike | None = None,
    min_score: float | None = None,
    class_names: Sequence[str] = (),
) -> list[str]:
    """Write a JPEG of each frame, and its detections as labels. Finished frames are reused.

    Args:
        detector: The model.
        frame_paths: The frames to label.
        output_directory: Receives `images/` and the label files.
        label_format: "coco" or "yolo".
        sensor: The sensor config for mosaic files.
        min_score: The score threshold. Defaults to `DEFAULT_SCORE_THRESHOLD`.
        class_names: The classes to keep, or empty for all.

    Returns:
        An error message for each frame that could not be processed.
    """
    class_indices = resolve_class_indices(detector, class_names)
    if min_score is None:
        min_score = DEFAULT_SCORE_THRESHOLD
    image_names = {path: f"{stem}.jpg" for path, stem in make_label_stems(frame_paths).items()}
    image_paths = {path: f"images/{name}" for path, name in image_names.items()}
    frontend = _build_display_frontend(detector)

    def load_frame(path: Path) -> tuple[PreprocessedFrame, memoryview]:
        frame = read_raw(path, sensor)
        if max(frame.sensor_size) > _MAX_JPEG_SIZE:
            height, width = frame.sensor_size
            raise RawError(
                f"{path}: a JPEG's width and height are at most {_MAX_JPEG_SIZE} pixels, "
                f"got {width}×{height}"
            )
        return detector.preprocess(frame), _render_jpeg(frame, frontend)

    def read_results(paths: Iterable[Path]) -> dict[str, Detections]:
        records = journal.get_records(FRAME_TABLE)
        results = {}
        for path in paths:
            if record := records.get(frames.identities[path].key):
                detections = _decode_detections(journal.read_result(record), detector.class_names)
                results[image_names[path]] = filter_detections(detections, min_score, class_indices)
        return results

    def has_reusable_result(path: Path) -> bool:
        """Return whether the stored result may apply again once the sensor config is corrected."""
        identity = frames.identities[path]
        record = journal.get_records(FRAME_TABLE).get(identity.key)
        has_image = record is not None and frames.find_image_name(record) == image_paths[path]
        return identity.has_invalid_sensor and has_image

    def write_labels(results: dict[str, Detections]) -> None:
        labels = _build_label_set(results, detector.class_names, class_indices)
        _write_labels(outputs, labels, label_format)

    # The journal holds unfiltered detections, so it serves every threshold, class list and format.
    with (
        lock_output_directory(output_directory, "detect"),
        Journal(output_directory, "prelabel", detector.compute_result_fingerprint()) as journal,
    ):
        outputs = OutputDirectory(output_directory, "prelabel")
        frames = FrameJournal(journal, outputs, detector, frame_paths, sensor)
        pending_paths = frames.list_pending_frames(
            lambda path: frames.is_finished(path, image_paths[path])
        )
        unfinished_paths = set(pending_paths)
        owner_tags = _plan_outputs(outputs, image_names, unfinished_paths, label_format)
        thread_count = min(detector.decoder_thread_count, 2)
        predictions = frames.predict_frames(pending_paths, load_frame, thread_count)
        with defer_stop_signals(), closing(predictions):
            try:
                for path, jpeg, detections in predictions:
                    outputs.write_bytes(image_paths[path], jpeg, owner_tags[image_paths[path]])
                    frames.append_result(path, _encode_detections(detections), image_paths[path])
                    unfinished_paths.remove(path)
            except BaseException:
                results = read_results(frame_paths)
                if results and not _would_drop_labels(outputs, image_names.values(), results):
                    write_labels(results)
                raise
            unfinished_paths = {path for path in unfinished_paths if not has_reusable_result(path)}
            results = read_results(path for path in frame_paths if path not in unfinished_paths)
            if results:
                write_labels(results)
                # A stale image with no labels would be imported as an image with no objects.
                for path in unfinished_paths:
                    outputs.remove_owned_file(image_paths[path], owner_tags[image_paths[path]])
                    outputs.remove_owned_file(get_yolo_label_name(image_names[path]))
                    journal.append(FRAME_TABLE, frames.identities[path].key, None)
    return frames.error_messages


def _encode_detections(detections: Detections) -> str:
    names = ("boxes", "scores", "classes", "sensor_size")
    return encode_arrays({name: getattr(detections, name) for name in names})


def _decode_detections(text: str, class_names: Sequence[str]) -> Detections:
    arrays = decode_arrays(text)
    height, width = arrays["sensor_size"].tolist()
    return Detections(
        arrays["boxes"], arrays["scores"], arrays["classes"], class_names, (height, width)
    )


def _would_drop_labels(
    outputs: OutputDirectory, image_names: Iterable[str], results: dict[str, Detections]
) -> bool:
    """Return whether existing labels, of another model, may cover images that `results` lacks."""
    has_labels = any((outputs.directory / name).exists() for name in (COCO_FILE_NAME, "labels"))
    return has_labels and any(
        name not in results and (outputs.directory / "images" / name).exists()
        for name in image_names
    )


def _plan_outputs(
    outputs: OutputDirectory,
    image_names: dict[Path, str],
    pending_paths: Collection[Path],
    label_format: str,
) -> dict[str, str]:
    """Return the owner tag of each file to write. Raise if other images or labels are present."""
    owner_tags = {
        f"images/{name}": outputs.make_owner_tag(path) for path, name in image_names.items()
    }
    if label_format == "coco":
        label_names = [COCO_FILE_NAME]
    else:
        label_names = ["classes.txt", "data.yaml", *map(get_yolo_label_name, image_names.values())]
    owner_tags |= dict.fromkeys(label_names, outputs.owner_tag)
    existing_names = {
        path.relative_to(outputs.directory).as_posix()
        for subdirectory in ("images", "labels")
        for path in outputs.directory.glob(f"{subdirectory}/[!.]*")
    }
    existing_names.update(
        name for name in outputs.list_recorded_names() if (outputs.directory / name).exists()
    )
    if unexpected_names := sorted(existing_names - owner_tags.keys()):
        raise RawError(
            f"{outputs.directory / unexpected_names[0]}: would be imported as part of these "
            f"pre-labels; {outputs.conflict_hint}"
        )
    # Finished images are not written again, and hashing them would slow down resuming.
    for path, name in image_names.items():
        if path not in pending_paths:
            del owner_tags[f"images/{name}"]
    outputs.prepare_outputs(owner_tags)
    return owner_tags


def _build_display_frontend(detector: Any) -> nn.Module | None:
    """Build `adaptive`, since a trained curve's output need not look like a photo.

    Return None, which selects LibRaw, if the detector has no torch front-end.
    """
    if getattr(detector, "frontend", None) is None:
        return None
    from rawdet.frontends import build_untrained_frontend

    return build_untrained_frontend("adaptive").to(detector.device)


def _render_jpeg(frame: RawFrame, frontend: nn.Module | None) -> memoryview:
    """Encode a JPEG whose pixel coordinates are the frame's sensor coordinates."""
    image = crop_and_resize(
        render_frame(frame, frontend), frame.window, frame.sensor_box, frame.sensor_size
    )
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), _JPEG_OPTIONS)[1].data


def _build_label_set(
    results: dict[str, Detections], model_class_names: list[str], class_indices: list[int]
) -> LabelSet:
    """Build labels with `class_indices`, or else only the detected classes: tools list them all."""
    class_indices = class_indices or sorted(
        {index for detections in results.values() for index in detections.classes.tolist()}
    )
    class_names = [model_class_names[index] for index in class_indices]
    labels = LabelSet(Path(), class_names, list(range(1, len(class_names) + 1)))
    category_ids = {index: category_id for category_id, index in enumerate(class_indices)}
    for image_id, (name, detections) in enumerate(results.items(), 1):
        height, width = detections.sensor_size
        record = make_record(name, image_id, width, height)
        boxes = detections.boxes.astype(float).round(2).tolist()
        for box, index in zip(boxes, detections.classes.tolist(), strict=True):
            labels.add_box(record, name, box, category_id=category_ids[index], iscrowd=0)
        labels.records.append(record)
    return labels


def _write_labels(outputs: OutputDirectory, labels: LabelSet, label_format: str) -> None:
    if label_format == "yolo":
        for name, text in to_yolo(labels, link_yolo_subset(outputs.directory)):
            outputs.write_text(name, text)
        return
    # Roboflow requires `licenses`, and CVAT requires `segmentation`.
    content: dict[str, Any] = to_coco(labels) | {
        "info": {"description": "Model-labelled by rawdet"},
        "licenses": [],
    }
    for annotation in content["annotations"]:
        annotation["segmentation"] = []
    outputs.write_json(COCO_FILE_NAME, content)
