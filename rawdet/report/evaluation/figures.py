"""Images and plots of a detector's errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rawdet.evaluation.error_analysis import BACKGROUND, FrameErrors
from rawdet.evaluation.matching import MatchResult
from rawdet.raw.frame import Box, map_points
from rawdet.report.drawing import draw_boxes, make_image_grid, resize_to_fit
from rawdet.report.evaluation.results import EvaluationReport, EvaluationResult
from rawdet.report.fonts import make_drawable
from rawdet.report.plotting import (
    LINE_COLORS,
    LINE_STYLES,
    create_subplots,
    shorten_label,
    wrap_label,
)
from rawdet.utils.output_directory import OutputDirectory

WORST_FRAME_COUNT = 6
MAX_PLOTTED_CLASSES = 12
ERROR_LEGEND = (
    "False negatives (FN) are orange, false positives (FP) pink and true positives green."
)

# Indices into `PALETTE`.
_FALSE_NEGATIVE_COLOR = 0
_TRUE_POSITIVE_COLOR = 2
_FALSE_POSITIVE_COLOR = 3
_GRID_CELL_SHAPE = (480, 640)
_GRID_COLUMN_COUNT = 2


def draw_frame_errors(
    image: np.ndarray,
    image_box: Box,
    match_result: MatchResult,
    errors: FrameErrors,
    class_names: Sequence[str],
) -> np.ndarray:
    """Draw one frame's false negatives, false positives and true positives.

    Args:
        image: (H, W, 3) uint8 RGB.
        image_box: the region that `image` covers, in label coordinates.
        match_result: the frame's ground truth and detections, in label coordinates.
        errors: the indices of the boxes to draw.
        class_names: the name of each class index.

    Returns:
        The annotated image, resized to fit a cell of `make_error_grid`.
    """
    image = resize_to_fit(image, image_box, image_box, _GRID_CELL_SHAPE)
    ground_truth = match_result.ground_truth
    box_groups = [
        ground_truth.boxes[errors.false_negatives],
        match_result.boxes[errors.false_positives],
        match_result.boxes[errors.true_positives],
    ]
    group_colors = (_FALSE_NEGATIVE_COLOR, _FALSE_POSITIVE_COLOR, _TRUE_POSITIVE_COLOR)
    color_indices = np.repeat(group_colors, [len(group) for group in box_groups])
    captions = [
        f"FN {class_names[class_index]}"
        for class_index in ground_truth.classes[errors.false_negatives]
    ]
    captions += [
        f"FP {class_names[match_result.classes[index]]} {match_result.scores[index]:.2f}"
        for index in errors.false_positives
    ]
    captions += [""] * len(errors.true_positives)
    pixel_box = (0, 0, image.shape[1], image.shape[0])
    boxes = map_points(np.concatenate(box_groups), image_box, pixel_box)
    return draw_boxes(image, boxes, captions, color_indices.tolist())


def make_error_grid(frames: Sequence[tuple[str, FrameErrors, np.ndarray]]) -> np.ndarray:
    """Return a grid image of `frames`, each a (name, errors, `draw_frame_errors` image) tuple."""
    cells = [
        (f"{name}: {len(errors.false_negatives)} FN, {len(errors.false_positives)} FP", image)
        for name, errors, image in frames
    ]
    cell_height = max(image.shape[0] for _, image in cells)
    rows = [
        cells[start : start + _GRID_COLUMN_COUNT]
        for start in range(0, len(cells), _GRID_COLUMN_COUNT)
    ]
    return make_image_grid(rows, (cell_height, _GRID_CELL_SHAPE[1]))


def plot_precision_recall(
    output_directory: OutputDirectory, file_name: str, report: EvaluationReport
) -> None:
    """Plot the precision-recall curves of the most frequent classes, one subplot for each.

    Args:
        output_directory: the directory to write to.
        file_name: the name of the image file.
        report: the results. Each front-end has a color, and each exposure a line style.
    """
    class_indices = report.scored_classes[:MAX_PLOTTED_CLASSES]
    frontends = list(dict.fromkeys(record.name for record in report.records))
    exposures = list(dict.fromkeys(record.exposure for record in report.records))
    with create_subplots(output_directory, [file_name], len(class_indices), (3.6, 3.2)) as subplots:
        for axes, class_index in zip(subplots, class_indices, strict=True):
            for result in report.results:
                ranking = result.scores.rankings[class_index]
                precision, recall, _ = ranking.compute_precision_recall_curve()
                color = LINE_COLORS[frontends.index(result.record.name) % len(LINE_COLORS)]
                line_style = LINE_STYLES[exposures.index(result.record.exposure) % len(LINE_STYLES)]
                label = make_drawable(result.label)
                axes.plot(recall, precision, line_style, color=color, linewidth=1.2, label=label)
                if point := result.error_analysis.operating_points[class_index]:
                    axes.plot(point.recall, point.precision, "o", color=color, markersize=4)
            title = f"{report.classes.names[class_index]} ({report.count_labels(class_index)})"
            axes.set_title(wrap_label(title))
            axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
        handles, labels = subplots[0].get_legend_handles_labels()
        subplots[0].figure.legend(
            handles, labels, loc="outside lower center", ncols=min(len(subplots), 3)
        )


def plot_confusion_matrix(
    output_directory: OutputDirectory,
    file_name: str,
    report: EvaluationReport,
    result: EvaluationResult,
) -> None:
    """Plot the confusion matrix of the most frequent classes.

    Up to four more columns show the other classes that they are most often predicted as.

    Args:
        output_directory: the directory to write to.
        file_name: the name of the image file.
        report: the evaluation, which provides the classes.
        result: the element of `report.results` to plot.
    """
    confusion_counts = result.error_analysis.confusion_counts
    plotted_classes = report.scored_classes[:MAX_PLOTTED_CLASSES]
    other_class_counts: Counter[int] = Counter()
    for (true_class, predicted_class), count in confusion_counts.items():
        if true_class in plotted_classes and predicted_class not in (*plotted_classes, BACKGROUND):
            other_class_counts[predicted_class] += count
    other_classes = [class_index for class_index, _ in other_class_counts.most_common(4)]
    columns = [*plotted_classes, *other_classes, BACKGROUND]
    rows = [*plotted_classes, BACKGROUND]
    matrix = np.array([[confusion_counts[row, column] for column in columns] for row in rows])
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    names = {index: shorten_label(report.classes.names[index]) for index in columns[:-1]}
    names[BACKGROUND] = "(background)"
    figure_size = (2.2 + 0.5 * len(columns), 1.9 + 0.4 * len(rows))
    with create_subplots(output_directory, [file_name], 1, figure_size) as (axes,):
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for row, column in np.argwhere(matrix).tolist():
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=color)
        axes.set_xticks(range(len(columns)), [names[i] for i in columns], rotation=45, ha="right")
        axes.set_yticks(range(len(rows)), [names[i] for i in rows])
        axes.set(xlabel="Predicted class", ylabel="Ground-truth class")
        axes.set_title(make_drawable(result.label))
