"""Run detectors on a labeled dataset, decoding each file once for all configs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from rawdet.detectors.base import Detector, PreprocessedFrame
from rawdet.detectors.detections import Detections, NetworkInputImage
from rawdet.detectors.state_store import TemporalStateStore
from rawdet.evaluation.class_map import ClassMap
from rawdet.evaluation.matching import GroundTruth, MatchResult, match_detections
from rawdet.evaluation.sequences import FrameSequence
from rawdet.labels.label_frame import resolve_label_window
from rawdet.labels.label_set import TAGS_KEY, Record
from rawdet.raw.frame import Box, map_points
from rawdet.raw.io.fingerprint import FrameIdentifier
from rawdet.simulation.defects import Defects
from rawdet.simulation.exposure import Exposure, simulate_evaluation_exposure
from rawdet.utils.concurrency import make_progress_bar, prefetch_results
from rawdet.utils.errors import RawError
from rawdet.utils.frame_errors import format_frame_error, wrap_frame_errors
from rawdet.utils.hashing import compute_fingerprint
from rawdet.utils.iterables import iterate_batches
from rawdet.utils.journal import Journal, decode_arrays, encode_arrays
from rawdet.utils.signals import raise_if_stop_requested

_JOURNAL_TABLE = "frames"
_FIGURE_HISTORY_LENGTH = 8

_Prediction = dict[str, np.ndarray]
"""The `boxes` in the label frame, `scores` and model `classes` of one frame."""


@dataclass(frozen=True)
class EvaluationConfig:
    """A detector and the simulated capture conditions to evaluate it under.

    Attributes:
        detector: the detector.
        exposure: the exposure to simulate on each frame.
        defects: the sensor defects to simulate, or None.
    """

    detector: Detector
    exposure: Exposure = 0.0
    defects: Defects | None = None


class Cluster(Protocol):
    """Runs a function on other processes, each of which has loaded the detector."""

    def map_frames[Item, Result](
        self,
        function: Callable[[Detector, Sequence[Item]], Iterable[Result]],
        groups: Sequence[Sequence[Item]],
        get_path: Callable[[Item], Path],
    ) -> Generator[Result]:
        """Yield the results of `function` on whole `groups`, whose files `get_path` names."""


class _Step(NamedTuple):
    """A frame to process.

    Attributes:
        record: its record. That of an unlabeled frame has only `file_name` and `sensor`.
        record_index: the index of `record` in the dataset, or None if the frame is unlabeled.
        sequence_name: the name of its sequence, or None.
        has_predecessor: whether the previous step is the previous frame of its sequence.
    """

    record: Record
    record_index: int | None
    sequence_name: str | None = None
    has_predecessor: bool = False


def preprocess_record(
    record: Record, configs: Sequence[EvaluationConfig], sequence_name: str | None = None
) -> tuple[Box, list[PreprocessedFrame]]:
    """Read a record's RAW file once, and preprocess it for each config.

    Args:
        record: a record whose `file_name` is the path of its RAW file.
        configs: configs whose detectors all have the same input size.
        sequence_name: the name of the frame's sequence, if it is in one.

    Returns:
        The window of the sensor frame that the labels cover, and a frame for each config.
    """
    path = record["file_name"]
    frame = configs[0].detector.size.read_downsampled(path, record.get("sensor"))
    conditions = {(config.exposure, config.defects) for config in configs}
    exposed_frames = {
        (exposure, defects): simulate_evaluation_exposure(
            frame, exposure, path, defects, sequence_name
        )
        for exposure, defects in conditions
    }
    frames = [
        config.detector.preprocess_downsampled(exposed_frames[config.exposure, config.defects])
        for config in configs
    ]
    return resolve_label_window(record, frame) if "width" in record else frame.window, frames


def render_record(
    record_index: int,
    records: Sequence[Record],
    sequences: Sequence[FrameSequence],
    config: EvaluationConfig,
) -> tuple[Box, NetworkInputImage]:
    """Return the window that a record's labels cover, and the network's input, for a figure.

    A frame of a sequence is merged with only the last few frames before it.
    """
    sequence = next((item for item in sequences if record_index in item.record_indices), None)
    if sequence is None:
        window, (frame,) = preprocess_record(records[record_index], [config])
        return window, config.detector.render_network_input(frame)
    steps = _list_sequence_steps(records, sequence)[: sequence.record_indices.index(record_index)]
    state: dict[str, Any] = {}
    for step in (
        steps[-_FIGURE_HISTORY_LENGTH:] if config.detector.depends_on_earlier_frames else ()
    ):
        _, (frame,) = preprocess_record(step.record, [config], sequence.name)
        config.detector.advance_temporal_state(replace(frame, temporal_state=state))
    window, (frame,) = preprocess_record(records[record_index], [config], sequence.name)
    (detections,) = config.detector.predict([replace(frame, temporal_state=state)], pictures=True)
    assert detections.picture
    return window, detections.picture


def evaluate_dataset(
    records: Sequence[Record],
    configs: Sequence[EvaluationConfig],
    class_map: ClassMap,
    show_progress: bool = True,
    journal_directory: Path | None = None,
    sequences: Sequence[FrameSequence] = (),
    cluster: Cluster | None = None,
) -> list[list[MatchResult]]:
    """Run each config's detector on every record, and match the detections to the labels.

    Args:
        records: the dataset, with x0, y0, x1, y1 boxes.
        configs: configs whose detectors all have the same input size and classes.
        class_map: maps the dataset's and the detectors' classes to shared indices.
        show_progress: whether to show a progress bar.
        journal_directory: holds a journal for each config, whose current detections are reused and
            to which new ones are appended. None keeps no journal.
        sequences: from `find_sequences`. Their frames run in order, with a temporal state.
        cluster: if given, it runs the detectors, which must be `with_frontend` of its model.

    Returns:
        For each config, the match result of each record.

    Raises:
        RawError: at the first frame that cannot be processed.
    """
    steps = _list_steps(records, sequences)
    with ExitStack() as stack:
        identities = _identify_steps(steps) if journal_directory else []
        runs = []
        for config in configs:
            journal = None
            if journal_directory:
                journal = stack.enter_context(_open_journal(journal_directory, config))
            runs.append(_ConfigRun(config, class_map, steps, identities, journal))
        if cluster:
            _process_on_cluster(cluster, steps, runs, class_map, show_progress)
        else:
            done_count = len(steps) - len(set().union(*(run.pending_steps for run in runs)))
            with make_progress_bar(len(steps), "score", "frame", show_progress, done_count) as bar:
                for step_count in _process_pending_steps(steps, runs):
                    bar.update(step_count)
    return [[run.matches[index] for index in range(len(records))] for run in runs]


def _list_steps(records: Sequence[Record], sequences: Sequence[FrameSequence]) -> list[_Step]:
    steps = [step for sequence in sequences for step in _list_sequence_steps(records, sequence)]
    sequence_indices = {step.record_index for step in steps}
    indices = [index for index in range(len(records)) if index not in sequence_indices]
    return [_Step(records[index], index) for index in indices] + steps


def _list_sequence_steps(records: Sequence[Record], sequence: FrameSequence) -> list[_Step]:
    last_index = sequence.record_indices[-1]
    assert last_index is not None
    sensor = records[last_index].get("sensor")
    steps: list[_Step] = []
    for path, index in zip(sequence.paths, sequence.record_indices, strict=True):
        record = {"file_name": str(path), "sensor": sensor} if index is None else records[index]
        steps.append(_Step(record, index, sequence.name, has_predecessor=bool(steps)))
    return steps


def _open_journal(directory: Path, config: EvaluationConfig) -> Journal:
    fingerprint = config.detector.compute_result_fingerprint()
    return Journal(
        directory, "eval", fingerprint, config.exposure, config.exposure and config.defects
    )


def _identify_steps(steps: Sequence[_Step]) -> list[tuple[str, str]]:
    """Return each step's journal key and fingerprint. Neither depends on its labels or tags."""
    identifier = FrameIdentifier()
    identities = []
    previous_files = ""
    for record, _, sequence_name, has_predecessor in steps:
        identity = identifier.identify_frame(Path(record["file_name"]), record.get("sensor"))
        geometry = {
            key: value
            for key, value in record.items()
            if key not in ("annotations", "file_name", "image_id", TAGS_KEY)
        }
        files = identity.fingerprint
        if sequence_name is not None:
            files = compute_fingerprint(previous_files if has_predecessor else sequence_name, files)
        previous_files = files
        identities.append((identity.key, compute_fingerprint(files, geometry)))
    return identities


class _ConfigRun:
    """The progress of one config through the steps.

    Args:
        config: the config.
        class_map: as in `evaluate_dataset`.
        steps: the frames of the dataset.
        identities: the result of `_identify_steps`, if there is a `journal`.
        journal: holds earlier results, and receives the new ones.

    Attributes:
        matches: the result of each finished record, by index.
        pending_steps: the indices of the steps to process. They include the frames that are needed
            only for their effect on the temporal state.
    """

    def __init__(
        self,
        config: EvaluationConfig,
        class_map: ClassMap,
        steps: Sequence[_Step],
        identities: Sequence[tuple[str, str]],
        journal: Journal | None,
    ) -> None:
        self.config = config
        self.matches: dict[int, MatchResult] = {}
        self.pending_steps: set[int] = set()
        self._class_map = class_map
        self._steps = steps
        self._identities = identities
        self._journal = journal
        self._store = journal and TemporalStateStore(journal, config.detector)
        self._state: dict[str, Any] = {}
        for index in reversed(range(len(steps))):
            raise_if_stop_requested()
            stored = journal and journal.find_record(_JOURNAL_TABLE, *self._get_identity(index))
            if journal and stored and steps[index].record_index is not None:
                self._add_match(steps[index], decode_arrays(journal.read_result(stored)))
            if self.needs_prediction(index) or self._is_state_missing(index):
                self.pending_steps.add(index)

    def process_batch(self, batch: Sequence[tuple[int, Box, PreprocessedFrame]]) -> list[RawError]:
        """Process each step's index, label window and frame in order, and return the errors."""
        detector = self.config.detector
        errors = []
        for needs_prediction, group in itertools.groupby(
            batch, lambda sample: self.needs_prediction(sample[0])
        ):
            samples = [(i, window, self._attach_state(i, frame)) for i, window, frame in group]
            if not needs_prediction:
                for index, _, frame in samples:
                    with wrap_frame_errors(self._steps[index].record["file_name"]):
                        detector.advance_temporal_state(frame)
                continue
            outcomes = detector.predict_each([frame for _, _, frame in samples])
            for (index, window, frame), outcome in zip(samples, outcomes, strict=True):
                step = self._steps[index]
                if isinstance(outcome, Exception):
                    errors.append(RawError(format_frame_error(step.record["file_name"], outcome)))
                    errors[-1].__cause__ = outcome
                    if frame.temporal_state is not None:  # later frames lack this one's effect
                        return errors
                    continue
                self.add_prediction(index, _map_to_label_frame(outcome, step.record, window))
        if self._store and batch and self._has_state(batch[-1][0]):
            self._store.write_state(*self._get_identity(batch[-1][0]), self._state)
        return errors

    def add_prediction(self, index: int, prediction: _Prediction) -> None:
        """Store and match the `prediction` of step `index`."""
        if self._journal:
            text = encode_arrays(prediction)
            self._journal.append(_JOURNAL_TABLE, *self._get_identity(index), text)
        self._add_match(self._steps[index], prediction)

    def needs_prediction(self, index: int) -> bool:
        """Return whether step `index` is labeled and has no result yet."""
        record_index = self._steps[index].record_index
        return record_index is not None and record_index not in self.matches

    def _has_state(self, index: int) -> bool:
        is_in_sequence = self._steps[index].sequence_name is not None
        return is_in_sequence and self.config.detector.depends_on_earlier_frames

    def _is_state_missing(self, index: int) -> bool:
        """Return whether the next step needs the state after step `index`, and none is stored."""
        return (
            index + 1 in self.pending_steps
            and self._steps[index + 1].has_predecessor
            and self._has_state(index)
            and not (self._store and self._store.has_state(*self._get_identity(index)))
        )

    def _attach_state(self, index: int, frame: PreprocessedFrame) -> PreprocessedFrame:
        if not self._has_state(index):
            return frame
        if not self._steps[index].has_predecessor:
            self._state = {}
        elif self._store and index - 1 not in self.pending_steps:
            self._state = self._store.read_state(*self._get_identity(index - 1))
        return replace(frame, temporal_state=self._state)

    def _get_identity(self, index: int) -> tuple[str, str]:
        key, fingerprint = self._identities[index]
        if self._has_state(index):
            fingerprint = compute_fingerprint(fingerprint, self.config.detector.temporal_merge)
        return key, fingerprint

    def _add_match(self, step: _Step, prediction: _Prediction) -> None:
        assert step.record_index is not None
        self.matches[step.record_index] = match_detections(
            _build_ground_truth(step.record, self._class_map),
            prediction["boxes"],
            prediction["scores"],
            self._class_map.detection_to_index[prediction["classes"]],
        )


def _process_pending_steps(steps: Sequence[_Step], runs: Sequence[_ConfigRun]) -> Generator[int]:
    """Decode each pending step once, for each run that needs it. Yield the size of each batch."""
    detector = runs[0].config.detector
    indices = sorted(set().union(*(run.pending_steps for run in runs)))

    def load_sample(index: int) -> tuple[int, Box, dict[_ConfigRun, PreprocessedFrame]]:
        step = steps[index]
        step_runs = [run for run in runs if index in run.pending_steps]
        configs = [run.config for run in step_runs]
        with wrap_frame_errors(step.record["file_name"]):
            window, frames = preprocess_record(step.record, configs, step.sequence_name)
        return index, window, dict(zip(step_runs, frames, strict=True))

    thread_count = detector.decoder_thread_count
    samples = prefetch_results(load_sample, indices, thread_count, detector.batch_size - 1)
    with closing(samples):
        for batch in iterate_batches(samples, detector.batch_size):
            errors = []
            for run in runs:
                raise_if_stop_requested()
                errors += run.process_batch(
                    [(i, window, frames[run]) for i, window, frames in batch if run in frames]
                )
            if errors:
                raise errors[0]
            yield len(batch)


class _StepRequest(NamedTuple):
    """A step for a cluster, its index, and the indices of the configs that lack its prediction."""

    step: _Step
    step_index: int
    config_indices: list[int]


class _RemoteRun(_ConfigRun):
    """A run on a cluster's process, which collects its predictions for the driver."""

    def __init__(self, config: EvaluationConfig, class_map: ClassMap, steps: list[_Step]) -> None:
        super().__init__(config, class_map, steps, [], None)
        self.predictions: list[tuple[int, _Prediction]] = []

    def add_prediction(self, index: int, prediction: _Prediction) -> None:
        self.predictions.append((index, prediction))


def _process_on_cluster(
    cluster: Cluster,
    steps: Sequence[_Step],
    runs: Sequence[_ConfigRun],
    class_map: ClassMap,
    show_progress: bool,
) -> None:
    """Add the missing predictions to `runs`. An unfinished sequence starts at its first frame."""
    groups: list[list[_StepRequest]] = []
    for index, step in enumerate(steps):
        if not step.has_predecessor:
            groups.append([])
        config_indices = [i for i, run in enumerate(runs) if run.needs_prediction(index)]
        groups[-1].append(_StepRequest(step, index, config_indices))
    groups = [group for group in groups if any(request.config_indices for request in group)]
    configs = [run.config for run in runs]
    conditions = [(item.detector.frontend_name, item.exposure, item.defects) for item in configs]
    results = cluster.map_frames(
        partial(_predict_requests, conditions, class_map),
        groups,
        lambda request: Path(request.step.record["file_name"]),
    )
    result_count = sum(len(request.config_indices) for group in groups for request in group)
    with make_progress_bar(result_count, "score", "frame", show_progress) as bar, closing(results):
        for config_index, step_index, prediction in results:
            runs[config_index].add_prediction(step_index, prediction)
            bar.update()


def _predict_requests(
    conditions: Sequence[tuple[str, Exposure, Defects | None]],
    class_map: ClassMap,
    detector: Detector,
    requests: Sequence[_StepRequest],
) -> Generator[tuple[int, int, _Prediction]]:
    """Yield the config index, step index and prediction of each requested pair, on a cluster."""
    runs = []
    for config_index, (frontend_name, exposure, defects) in enumerate(conditions):
        variant = detector.with_frontend(frontend_name)
        variant.temporal_merge = detector.temporal_merge
        # A step without a record index is processed only for its effect on the temporal state.
        steps = [
            step if config_index in config_indices else step._replace(record_index=None)
            for step, _, config_indices in requests
        ]
        runs.append(_RemoteRun(EvaluationConfig(variant, exposure, defects), class_map, steps))
    for _ in _process_pending_steps([request.step for request in requests], runs):
        # Step by step, so that the order does not depend on the batch size of a retry's device.
        results = [
            (config_index, requests[index].step_index, prediction)
            for config_index, run in enumerate(runs)
            for index, prediction in run.predictions
        ]
        yield from sorted(results, key=lambda result: result[1])
        for run in runs:
            run.predictions.clear()


def _build_ground_truth(record: Record, class_map: ClassMap) -> GroundTruth:
    """Return the labels of `record` whose classes are scored."""
    labels = [
        label
        for label in record["annotations"]
        if class_map.label_to_index[label["category_id"]] >= 0
    ]
    boxes = np.array([label["bbox"] for label in labels], float).reshape(-1, 4)
    areas = [
        label.get("area") or (x1 - x0) * (y1 - y0)
        for label, (x0, y0, x1, y1) in zip(labels, boxes.tolist(), strict=True)
    ]
    return GroundTruth(
        boxes,
        class_map.label_to_index[[label["category_id"] for label in labels]],
        np.array([label.get("iscrowd", 0) for label in labels], bool),
        np.array(areas, float),
    )


def _map_to_label_frame(detections: Detections, record: Record, window: Box) -> _Prediction:
    """Return the clipped boxes, scores and classes of the detections that overlap `window`."""
    size = (record["width"], record["height"])
    boxes = map_points(detections.boxes, window, (0, 0, *size)).clip(0, size * 2)
    is_nonempty = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return {
        "boxes": boxes[is_nonempty],
        "scores": detections.scores[is_nonempty],
        "classes": detections.classes[is_nonempty],
    }
