"""The plots of a comparison. Lines differ in marker or line style as well as in color."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rawdet.report.comparison.results import Experiment, list_exposures
from rawdet.report.drawing import PALETTE
from rawdet.report.fonts import make_drawable
from rawdet.report.plotting import LINE_COLORS, LINE_STYLES, create_subplots, wrap_label
from rawdet.utils.output_directory import OutputDirectory

_MARKERS = "os^vD*PX<>"


@dataclass(frozen=True)
class CurvePlot:
    """A front-end's tone curve before and after training, with black at 0 and white at 1.

    Attributes:
        name: the title of the subplot.
        levels: (K,) linear input levels.
        initial_values: (K,) outputs before training.
        trained_values: (K,) outputs after training.
    """

    name: str
    levels: np.ndarray
    initial_values: np.ndarray
    trained_values: np.ndarray


def _get_file_names(stem: str) -> list[str]:
    return [f"{stem}.png", f"{stem}.pdf"]


def plot_exposure(
    output_directory: OutputDirectory,
    stem: str,
    experiments: list[Experiment],
    metric_key: str,
    metric_label: str,
) -> None:
    """Plot each experiment's score against EV, with the standard deviation over seeds.

    Args:
        output_directory: the directory to write to.
        stem: the name of the PNG and PDF files, without the extension.
        experiments: the experiments, one line for each.
        metric_key: the score to plot, such as "AP" or "AP-person".
        metric_label: the label of the y axis.
    """
    evs = [ev for ev in list_exposures(experiments) if not isinstance(ev, str)]
    with create_subplots(output_directory, _get_file_names(stem), 1, (6.8, 4.0)) as (axes,):
        handles = []
        for index, experiment in enumerate(experiments):
            mean, std = np.transpose(
                [experiment.compute_mean_and_std(ev, metric_key) for ev in evs]
            )
            # The offset keeps the experiments' error bars from overlapping.
            x_offset = (index - (len(experiments) - 1) / 2) * np.ptp(evs) / 200
            handles.append(
                axes.errorbar(
                    np.add(evs, x_offset),
                    mean,
                    np.nan_to_num(std),
                    color=LINE_COLORS[index % len(LINE_COLORS)],
                    marker=_MARKERS[index % len(_MARKERS)],
                    linestyle=LINE_STYLES[index // len(LINE_COLORS) % len(LINE_STYLES)],
                    capsize=2,
                    linewidth=1.4,
                    elinewidth=0.8,
                )
            )
        axes.set(xlabel="Exposure of the validation frames (EV)", xticks=evs)
        axes.set_ylabel(make_drawable(metric_label))
        axes.set_ylim(bottom=0)
        axes.grid(axis="y", alpha=0.3)
        labels = [wrap_label(experiment.label) for experiment in experiments]
        axes.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5))


def plot_curves(
    output_directory: OutputDirectory, stem: str, curves: list[CurvePlot], raw_values: np.ndarray
) -> None:
    """Plot each tone curve over the histogram of `raw_values`.

    Args:
        output_directory: the directory to write to.
        stem: the name of the PNG and PDF files, without the extension.
        curves: the curves, one subplot for each.
        raw_values: a sample of linear pixel values, with white at 1.
    """
    histogram, bin_edges = np.histogram(raw_values.clip(0, 1), 64, (0, 1))
    with create_subplots(output_directory, _get_file_names(stem), len(curves)) as subplots:
        for axes, curve in zip(subplots, curves, strict=True):
            heights = histogram / histogram.max()
            axes.stairs(heights, bin_edges, fill=True, color="0.85", label="RAW values (peak = 1)")
            axes.plot(
                curve.levels, curve.initial_values, "--", color=PALETTE[5], label="Before training"
            )
            axes.plot(curve.levels, curve.trained_values, color=PALETTE[4], label="After training")
            axes.set_title(wrap_label(curve.name))
            axes.set(xlabel="RAW value (white = 1)", ylabel="Output (white = 1)")
        subplots[0].figure.legend(
            *subplots[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=3 if len(curves) > 1 else 1,
        )


def plot_parameters(
    output_directory: OutputDirectory, stem: str, experiments: list[Experiment]
) -> None:
    """Plot the first two front-end parameters of each experiment against the iteration.

    Args:
        output_directory: the directory to write to.
        stem: the name of the PNG and PDF files, without the extension.
        experiments: the experiments. Each parameter has one subplot, with one line for each seed.
    """
    parameters = [
        (experiment, name)
        for experiment in experiments
        for name in list(
            dict.fromkeys(name for run in experiment.runs for name in run.parameter_history)
        )[:2]
    ]
    with create_subplots(output_directory, _get_file_names(stem), len(parameters)) as subplots:
        for axes, (experiment, name) in zip(subplots, parameters, strict=True):
            for index, run in enumerate(
                run for run in experiment.runs if name in run.parameter_history
            ):
                iterations, values = zip(*run.parameter_history[name], strict=True)
                color = LINE_COLORS[index % len(LINE_COLORS)]
                line_style = LINE_STYLES[index % len(LINE_STYLES)]
                marker = "o" if len(iterations) == 1 else ""
                label = f"Seed {run.seed}" if run.seed >= 0 else f"Run {index + 1}, no seed"
                axes.plot(iterations, values, line_style, marker=marker, color=color, label=label)
            axes.set_title(wrap_label(experiment.label))
            axes.set(xlabel="Iteration", ylabel="λ" if name == "lmbda" else make_drawable(name))
            axes.ticklabel_format(axis="y", useOffset=False)
        legend_labels = [axes.get_legend_handles_labels()[1] for axes in subplots]
        for index, axes in enumerate(subplots):
            if index == 0 or legend_labels[index] != legend_labels[0]:
                axes.legend()
