"""Tests of the tables and figures of a comparison report, from hand-written scores."""

import numpy as np
import pytest

from rawdet.evaluation.score_record import ScoreRecord
from rawdet.report.comparison.figures import plot_parameters
from rawdet.report.comparison.results import Experiment, RunResult
from rawdet.report.comparison.writer import FigureData, write_comparison_report
from rawdet.report.metadata import ReportMetadata
from rawdet.utils.output_directory import OutputDirectory
from tests.support.helpers import read_csv_rows


def make_run(name, samples):
    """Return a run at two exposures. `samples` are its AP and bootstrap APs; its AP50 is 99."""
    values = {"AP": samples[0], "AP-car": samples[0], "AP50-car": 99.0}
    bootstrap_samples = dict.fromkeys(("AP", "AP-car"), np.array(samples))
    records = {ev: ScoreRecord(name, ev, values, bootstrap_samples) for ev in (0.0, -3.0)}
    return RunResult(0, records=records)


def make_experiment(name, *samples_by_run):
    return Experiment(name, [make_run(name, samples) for samples in samples_by_run])


def write_report(directory, experiments, focus_class=None):
    """Write the report's files, and return its text."""
    outputs = OutputDirectory(directory, "compare")
    path = write_comparison_report(
        outputs, ReportMetadata("set", 30), experiments, FigureData(), focus_class
    )
    return path.read_text()


def test_parameter_plot_legends_list_seeds_of_their_panel(tmp_path, monkeypatch):
    figures = []

    def record_figure(figure, path, **options):
        figures.append(figure)
        path.touch()

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", record_figure)
    history = {"gamma": [(0, 1.0)]}
    experiments = [
        Experiment(str(seed), [RunResult(seed, parameter_history=history)]) for seed in (-1, 4)
    ]
    plot_parameters(OutputDirectory(tmp_path, "compare"), "parameters", experiments)
    legends = [axes.get_legend().get_texts()[0].get_text() for axes in figures[0].axes]
    assert legends == ["Run 1, no seed", "Seed 4"]


def test_experiment_label_shortens_only_frontend_keys():
    name = "erf,MODEL.FRONTEND.OPTIONS.mu=0,MODEL.FRONTEND.LR_FACTOR=8,MODEL.FPN.NORM=GN"
    assert Experiment(name).label == "erf, mu=0, LR_FACTOR=8,MODEL.FPN.NORM=GN"


@pytest.mark.slow
def test_report_averages_seeds_and_escapes_names(tmp_path):
    name = "=1|<b>$x_{$"
    runs = []
    for seed, ap in enumerate((10.0, 12.0, 17.0)):
        values = {0.0: {"AP": ap, f"AP-{name}": 1.0}, -3.0: {"AP": 2.0}}
        records = {ev: ScoreRecord(name, ev, values[ev]) for ev in values}
        runs.append(RunResult(seed, records=records))
    report = write_report(tmp_path, [Experiment(name, [*runs, RunResult(3, "diverged")])])
    assert r"| =1\|\<b\>\$x\_{\$ | 3 (1 diverged) | 13.0 ± 3.6 |" in report
    assert read_csv_rows(tmp_path / "results.csv")[0]["input"] == f"'{name}"
    assert "standard deviation" in report
    assert r"=1\textbar{}\textless{}b" in (tmp_path / "report.tex").read_text()


@pytest.mark.slow
def test_report_with_focus_uses_one_metric(tmp_path):
    experiments = [make_experiment("a", [30.0, 26.0, 30.0, 34.0]), make_experiment("b", [20.0] * 4)]
    gaps_section, exposure_section = write_report(tmp_path, experiments, "car").split("## ")[2:4]
    assert "AP of car" in gaps_section and "95% interval" in gaps_section
    assert "| b | 20.0, −10.0 (−13.8 to −6.2) |" in gaps_section
    assert "AP of car" in exposure_section and "| a | 30.0 | 30.0 |" in exposure_section


@pytest.mark.slow
def test_report_without_bootstrap_samples_has_no_interval(tmp_path):
    report = write_report(tmp_path, [make_experiment("a", [30.0]), make_experiment("b", [20.0])])
    assert "| b | 20.0, −10.0 |" in report
    assert "standard deviation" not in report
    assert "95%" not in report and "fewer than 20 frames" in report


@pytest.mark.slow
def test_leads_csv_pairs_seed_means_at_each_exposure(tmp_path):
    experiments = [
        make_experiment("a", [30.0, 31.0], [40.0, 41.0]),
        Experiment("failed", [RunResult(0, "diverged")]),
        make_experiment("b", [20.0, 21.0]),
    ]
    write_report(tmp_path, experiments)
    assert (tmp_path / "leads.csv").read_text(encoding="utf-8-sig").splitlines() == [
        "input,over,ev,metric,lead,low,high",
        "a,b,0.0,AP,15.0,15.0,15.0",
        "a,b,-3.0,AP,15.0,15.0,15.0",
    ]


def test_unscored_run_has_no_exposure(tmp_path):
    report = write_report(tmp_path, [Experiment("a", [RunResult(0, "diverged")])])
    assert read_csv_rows(tmp_path / "results.csv")[0]["ev"] == ""
    assert "EV" not in report


def test_size_table_averages_seeds_and_says_which_scores_lack_intervals(tmp_path):
    runs = []
    for offset in (0.0, 10.0):
        samples = {"AP": [30, 26, 30, 34], "APs": [10], "APl": [50, 46, 50, 54]}
        record = ScoreRecord("a", 0.0, {}).with_samples(
            {key: np.add(values, offset) for key, values in samples.items()}
        )
        runs.append(RunResult(0, records={0.0: record}))
    report = write_report(tmp_path, [Experiment("a", runs)])
    assert "| a | 0 EV | 35.0 (31.2 to 38.8) | 15.0 | – | 55.0 (51.2 to 58.8) |" in report
    assert "except for scores with labels in fewer than 20" in report
    assert [row["APs"] for row in read_csv_rows(tmp_path / "results.csv")] == ["10.0", "20.0"]
