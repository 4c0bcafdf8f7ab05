"""The parts of a comparison that require the trained models: latency, curves and examples."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rawdet.commands.compare.plan import Job
from rawdet.commands.compare.score import is_dataset_available, load_job_detector
from rawdet.commands.render import render_frame
from rawdet.d2.config.accessors import get_frontend_options
from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.d2.data.dataset_mapper import RawMapper, get_xyxy_boxes
from rawdet.detectors.tiling.detector import apply_tiling
from rawdet.detectors.torch_detector import TorchDetector
from rawdet.evaluation.runner import EvaluationConfig, preprocess_record
from rawdet.frontends import apply_frontend, build_frontend
from rawdet.frontends.curves import CurveFrontend
from rawdet.labels.class_names import map_class_indices
from rawdet.labels.label_frame import resolve_label_window
from rawdet.labels.label_set import Record
from rawdet.raw.frame import RawFrame, map_points
from rawdet.raw.preview import render_preview
from rawdet.report.comparison.figures import CurvePlot
from rawdet.report.comparison.results import Experiment
from rawdet.report.comparison.writer import FigureData
from rawdet.report.drawing import (
    DEFAULT_SCORE_THRESHOLD,
    draw_boxes,
    draw_detections,
    make_image_grid,
    resize_to_fit,
)
from rawdet.report.tables import format_exposure
from rawdet.simulation.exposure import Exposure

_CELL_SIZE = (280, 400)  # (height, width) of an example image
_HISTOGRAM_FRAME_COUNT = 24
_EXAMPLE_COUNT = 2
_PREFERRED_BOX_COUNT = 4  # in an example image
_TIMING_REPEATS = 9


class _ScoredModel(NamedTuple):
    """An experiment's first trained run, with the experiment's mean AP at 0 EV."""

    ap: float
    label: str
    detector: TorchDetector


def build_figure_data(
    experiments: list[Experiment], jobs: Sequence[Job], darkest_ev: Exposure
) -> FigureData:
    """Load one trained model of each experiment, and compute the data for the report's figures.

    Args:
        experiments: Modified in place: `parameter_count` and `latency_ms` are set.
        jobs: The jobs that did not fail. There must be at least one.
        darkest_ev: The examples are drawn at 0 EV and at this exposure.
    """
    figure_data = FigureData()
    labels = read_dataset_labels(jobs[0].dataset) if is_dataset_available(jobs[0].dataset) else None
    all_records = labels.records if labels else []
    step = max(1, len(all_records) // _HISTOGRAM_FRAME_COUNT)
    records = all_records[::step][:_HISTOGRAM_FRAME_COUNT]
    cache = RawMapper(jobs[0].cfg, False).cache
    frames = [cache.get_frame(record["file_name"], record.get("sensor")) for record in records]
    if frames:
        samples = [frame.linear()[::3, ::3].ravel() for frame in frames]
        figure_data.raw_values = np.concatenate(samples)
        height, width = cache.size.plan_full_frame_resampling(frames[0]).shape
        device = jobs[0].cfg.MODEL.DEVICE
        figure_data.timing_note = (
            f"Time is the latency of the front-end, or of LibRaw, at {width}×{height} ({device})."
        )

    best_models: dict[bool, _ScoredModel] = {}  # by whether the input is RAW
    for experiment in experiments:
        experiment_jobs = (job for job in jobs if job.experiment_name == experiment.name)
        job = next((job for job in experiment_jobs if job.is_trained), None)
        if job is None:
            continue
        detector = load_job_detector(job)
        frontend = detector.frontend
        parameters = frontend.parameters() if frontend else []
        experiment.parameter_count = sum(parameter.numel() for parameter in parameters)
        if frames:
            resized_frame = detector.size.plan_full_frame_resampling(frames[0]).resample()
            experiment.latency_ms = _measure_latency_ms(resized_frame, detector)
        if frontend and experiment.parameter_count and hasattr(frontend, "curve"):
            figure_data.curves.append(_build_curve_plot(experiment.label, frontend, job))
        ap = float(np.nan_to_num(experiment.compute_mean_and_std(0.0, "AP")[0]))
        is_raw = bool(frontend)
        best_ap = best_models[is_raw].ap if is_raw in best_models else 0
        if ap >= best_ap:
            best_models[is_raw] = _ScoredModel(ap, experiment.label, detector)

    if labels and frames and best_models:
        example_indices = sorted(
            range(len(records)),
            key=lambda index: abs(len(records[index]["annotations"]) - _PREFERRED_BOX_COUNT),
        )[:_EXAMPLE_COUNT]
        examples = [
            (records[index], frames[index], exposure)
            for exposure in dict.fromkeys((0.0, darkest_ev))
            for index in example_indices
        ]
        models = [best_models[is_raw] for is_raw in sorted(best_models)]
        figure_data.detections_image = _draw_example_grid(examples, models, labels.class_names)
    return figure_data


def _build_curve_plot(label: str, frontend: nn.Module, job: Job) -> CurvePlot:
    """Sample the tone curve of `frontend` before and after training."""
    initial_frontend = build_frontend(job.cfg.MODEL.FRONTEND.NAME, **get_frontend_options(job.cfg))
    levels = np.linspace(0, 1, 400) ** 2
    initial_curve = compute_normalized_curve(initial_frontend, levels)
    trained_curve = compute_normalized_curve(frontend, levels)
    if not isinstance(frontend, CurveFrontend):
        label += " (after its own gain)"
    return CurvePlot(label, levels, initial_curve, trained_curve)


@torch.no_grad()
def compute_normalized_curve(frontend: Any, levels: np.ndarray) -> np.ndarray:
    """Evaluate a tone curve, rescaled so that its first value is 0 and its last is 1.

    Args:
        frontend: A module with parameters and a `curve` method.
        levels: (N,) increasing linear values from 0 to 1.
    """
    device = next(frontend.parameters()).device
    values = frontend.curve(torch.from_numpy(levels).float().to(device)).cpu().numpy()
    return (values - values[0]) / (values[-1] - values[0])


@torch.inference_mode()
def _measure_latency_ms(frame: RawFrame, detector: TorchDetector) -> float:
    """Return the median time that the detector's front-end, or LibRaw, takes for `frame`."""
    mosaic = torch.from_numpy(frame.linear()[None, None]).to(detector.device)
    color = torch.from_numpy(frame.color()[None]).to(detector.device)
    durations = []
    for _ in range(_TIMING_REPEATS):
        start = time.perf_counter()
        if detector.frontend is None:
            render_frame(frame, None, libraw_name=detector.frontend_name)
        else:  # `item` waits for the GPU
            apply_frontend(detector.frontend, mosaic, color)[0, 0, 0, 0].item()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def _draw_example_grid(
    examples: list[tuple[Record, RawFrame, Exposure]],
    models: list[_ScoredModel],
    class_names: list[str],
) -> np.ndarray:
    """Draw a row of ground truth, then a row of each model's detections on its network input.

    Only detections of the dataset's `class_names` are drawn, under those names.
    """
    rows: list[list[tuple[str, np.ndarray]]] = [[] for _ in range(1 + len(models))]
    for record, frame, exposure in examples:
        image = resize_to_fit(render_preview(frame), frame.window, frame.sensor_box, _CELL_SIZE)
        annotations = [box for box in record["annotations"] if not box.get("iscrowd")]
        boxes = get_xyxy_boxes(annotations)
        label_box = (0, 0, record["width"], record["height"])
        boxes = map_points(boxes, label_box, resolve_label_window(record, frame))
        boxes = map_points(boxes, frame.sensor_box, (0, 0, image.shape[1], image.shape[0]))
        class_indices = [annotation["category_id"] for annotation in annotations]
        captions = [class_names[index] for index in class_indices]
        rows[0].append(("Ground truth", draw_boxes(image, boxes, captions, class_indices)))
        for row, model in zip(rows[1:], models, strict=True):
            detector = apply_tiling(model.detector)
            _, inputs = preprocess_record(record, [EvaluationConfig(detector, exposure)])
            (detections,) = detector.predict(inputs, True)
            dataset_indices = np.array(map_class_indices(detector.class_names, class_names))
            classes = dataset_indices[detections.classes]
            detections = replace(detections, classes=classes, class_names=class_names)
            detections = detections[(detections.scores >= DEFAULT_SCORE_THRESHOLD) & (classes >= 0)]
            caption = f"{model.label}, {format_exposure(exposure)}"
            row.append((caption, draw_detections(detections, _CELL_SIZE)))
    return make_image_grid(rows, _CELL_SIZE)
