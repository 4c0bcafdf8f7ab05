"""Tests of `rawdet compare`: planning, running, resuming and scoring jobs."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog

from rawdet import RawError
from rawdet.commands.compare import executor, score
from rawdet.commands.compare.figures import build_figure_data
from rawdet.commands.compare.plan import plan_existing_runs, plan_training_jobs
from rawdet.commands.compare.score import load_cached_scores, score_job, validate_scorable
from rawdet.commands.demo import write_scene_dataset
from rawdet.d2 import Trainer
from rawdet.d2.config import load_config
from rawdet.d2.config.accessors import get_frontend_options
from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.d2.train import train
from rawdet.report.comparison.results import Experiment
from tests.support.helpers import (
    FEW_PROPOSALS_OVERRIDES,
    NARROW_RESNET_OVERRIDES,
    RELEASE_0_2_DIRECTORY,
    TINY_MODEL_OVERRIDES,
    build_cli_command,
    make_voc_xml,
    read_csv_rows,
    run_cli,
    run_cli_expecting_error,
    write_dng,
    write_toy_dataset,
)

PAPER_CONFIGS = ["rgb", "raw_naive", "raw_gamma", "raw_erf", "raw_yj"]
STORED_RUN = RELEASE_0_2_DIRECTORY / "adaptive"


@dataclass
class Comparison:
    """A comparison that was killed after its first job, and then run again to completion.

    The first two experiments train identically, and the third diverges.
    """

    root: Path
    arguments: list
    overrides: list
    first_checkpoint_mtime_ns: int  # before the second call
    resume_stdout: str

    def plan_first_job(self, *extra_overrides):
        overrides = [*self.overrides, *extra_overrides]
        (job,) = plan_training_jobs(["quick"], ["erf"], [3], overrides, self.root / "out")
        return job


def set_data_directories(monkeypatch, root):
    monkeypatch.setenv("RAWDET_CACHE", str(root / "cache"))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root / "datasets"))


@pytest.fixture(scope="module")
def shared_comparison(tmp_path_factory):
    root = tmp_path_factory.mktemp("comparison")
    frontends = ["erf", "erf,TEST.DETECTIONS_PER_IMAGE=100", "gamma,SOLVER.BASE_LR=1e30"]
    overrides = [*TINY_MODEL_OVERRIDES, "MODEL.WEIGHTS", root / "initial.pth"]
    arguments = ["compare", "--configs", "quick", "--frontends", *frontends, "--seeds", 3]
    arguments += ["--ev", 0, "--output", root / "out", *overrides]
    first_run = root / "out/erf/seed3"
    with pytest.MonkeyPatch.context() as patch:
        set_data_directories(patch, root)
        write_toy_dataset()
        torch.manual_seed(0)
        model = Trainer.build_model(load_config("quick", TINY_MODEL_OVERRIDES))
        torch.save(model.state_dict(), root / "initial.pth")
        with subprocess.Popen(build_cli_command(*arguments), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not (first_run / "scores.json").exists():
                time.sleep(0.01)
            process.kill()
        mtime_ns = (first_run / "model_final.pth").stat().st_mtime_ns
        with redirect_stdout(StringIO()) as stdout:
            run_cli(*arguments)
    return Comparison(root, arguments, overrides, mtime_ns, stdout.getvalue())


@pytest.fixture
def comparison(shared_comparison, monkeypatch):
    set_data_directories(monkeypatch, shared_comparison.root)
    return shared_comparison


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Run jobs in this process, since each spawned worker takes seconds to import torch."""

    def run_jobs(jobs, exposures, *_):
        for job in jobs:
            if executor._has_remaining_work(job, exposures):
                executor._train_and_score(job, exposures)
        return {}

    monkeypatch.setattr("rawdet.commands.compare.runner.run_jobs", run_jobs)


@contextmanager
def edit_temporarily(path):
    """Append a byte to the file, and shrink any box of the toy dataset in it."""
    original = path.read_bytes()
    path.write_bytes(original.replace(b"40]", b"39]") + b" ")
    try:
        yield
    finally:
        path.write_bytes(original)


def read_results(directory):
    return read_csv_rows(directory / "results.csv")


def plan_stored_run(dataset_name, output_directory):
    (job,) = plan_existing_runs([STORED_RUN], ["DATASETS.TEST", dataset_name], output_directory)
    return job


def write_pascalraw(directory):
    """Write two noise frames in PASCALRAW's directory layout, both in both splits."""
    rng = np.random.default_rng(0)
    image_ids = ["2014_000000", "2014_000001"]
    objects = [("car", 50, 60, 350, 300, 0), ("person", 400, 100, 500, 390, 0)]
    for name in ("annotations", "trainval"):
        (directory / name).mkdir(parents=True)
    for image_id in image_ids:
        write_dng(directory / f"original/raw/{image_id}.nef", rng.integers(0, 4096, (400, 600)))
        (directory / f"annotations/{image_id}.xml").write_text(make_voc_xml(objects))
    for split in ("train", "val"):
        (directory / f"trainval/{split}.txt").write_text("\n".join(image_ids))


def test_compare_resumes_after_kill(comparison):
    assert "1 of 3 runs need no more work" in comparison.resume_stdout
    checkpoint_path = comparison.root / "out/erf/seed3/model_final.pth"
    assert checkpoint_path.stat().st_mtime_ns == comparison.first_checkpoint_mtime_ns


def test_compare_trains_identical_weights_for_one_seed(comparison):
    paths = comparison.root.glob("out/erf*/seed3/model_final.pth")
    first_weights, second_weights = (torch.load(path)["model"] for path in paths)
    assert all(torch.equal(first_weights[key], second_weights[key]) for key in first_weights)


def test_compare_reports_divergence(comparison):
    statuses = [row["status"] for row in read_results(comparison.root / "out")]
    assert statuses == ["finished", "finished", "diverged"]


def test_compare_states_its_setup(comparison):
    content = json.loads((comparison.root / "out/report.json").read_text())
    assert content["command"].startswith("rawdet compare --configs quick --frontends erf ")
    assert content["frames"] == len(read_dataset_labels("toy_val").records)
    trainings = [run["training"] for run in content["runs"]]
    solver = comparison.plan_first_job().cfg.SOLVER
    rates = [training["schedule"]["learning_rate"] for training in trainings]
    assert rates == [solver.BASE_LR, solver.BASE_LR, 1e30]
    assert [training["seed"] for training in trainings] == [3, 3, 3]
    assert trainings[0]["checkpoint_step"] == solver.MAX_ITER
    report = (comparison.root / "out/report.md").read_text()
    assert "**Seeds:** 3" in report and "initial.pth" in report
    assert "| Input | Schedule |" in report and "at 1e+30" in report


def test_experiment_names_and_directories_omit_credentials(tmp_path):
    write_toy_dataset()

    def plan_job():
        specs = ["erf", "erf,INPUT.RAW.CACHE_DIR=s3://me:s3cret@bucket"]
        return plan_training_jobs(["quick"], specs, [0], TINY_MODEL_OVERRIDES, tmp_path / "out")[1]

    job = plan_job()
    assert "s3cret" not in f"{job.experiment_name} {job.run_directory}"
    earlier_directory = tmp_path / "out/erf_INPUT.RAW.CACHE_DIR_s3___me_s3cret_bucket"
    earlier_directory.mkdir(parents=True)
    assert plan_job().run_directory.parent == earlier_directory


def test_example_images_show_only_classes_of_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("rawdet.commands.demo.SPLIT_SIZES", {"train": 1, "val": 2})
    write_scene_dataset(tmp_path / "datasets/scenes")
    label_path = tmp_path / "datasets/scenes/val.json"
    labels_text = label_path.read_text()
    drawn_names = []

    def record_detections(detections, cell_size):
        drawn_names.extend(detections.names)
        return np.zeros((*cell_size, 3), np.uint8)

    monkeypatch.setattr("rawdet.commands.compare.figures.draw_detections", record_detections)
    job = plan_stored_run("scenes_val", tmp_path)
    build_figure_data([Experiment(job.experiment_name)], [job], 0.0)
    assert "car" in drawn_names and len(set(drawn_names)) > 1
    expected = [name.title() for name in drawn_names if name != "car"]
    drawn_names.clear()
    labels_text = labels_text.replace("person", "Person").replace("bicycle", "Bicycle")
    label_path.write_text(labels_text.replace('"car"', '"tram"'))
    build_figure_data([Experiment(job.experiment_name)], [job], 0.0)
    assert drawn_names == expected


def test_compare_rejects_changed_schedule(comparison):
    assert "SOLVER.MAX_ITER" in run_cli_expecting_error(*comparison.arguments, "SOLVER.MAX_ITER", 9)


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [
        ("datasets/toy/train.json", "other labels or frames than toy_train"),
        ("initial.pth", "from other weights"),
        ("out/erf/seed3/scores.json", "scores.json: would be overwritten"),
    ],
)
def test_compare_rejects_edited_file(comparison, file_name, expected_message):
    with edit_temporarily(comparison.root / file_name):
        assert expected_message in run_cli_expecting_error(*comparison.arguments)


def test_cached_scores_depend_on_result_settings_and_labels(comparison):
    assert load_cached_scores(comparison.plan_first_job("DATALOADER.NUM_WORKERS", 1))
    assert not load_cached_scores(comparison.plan_first_job("TEST.DETECTIONS_PER_IMAGE", 1))
    with edit_temporarily(comparison.root / "datasets/toy/val.json"):
        assert not load_cached_scores(comparison.plan_first_job())


def test_compare_reuses_finished_runs(comparison, capsys):
    run_cli(*comparison.arguments)
    assert "3 of 3 runs need no more work" in capsys.readouterr().out


def test_compare_prints_error_of_failed_job(tmp_path, capsys):
    write_toy_dataset()
    arguments = ["compare", "--configs", "quick", "--seeds", 0, "--output", tmp_path / "out"]
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments, *TINY_MODEL_OVERRIDES, "SOLVER.LR_SCHEDULER_NAME", "Nope")
    assert exit_info.value.code == 1
    assert "seed0: SOLVER: Unknown LR scheduler: Nope" in capsys.readouterr().err


def test_compare_reports_paper_configs(tmp_path, in_process_jobs):
    write_pascalraw(tmp_path / "datasets/PASCALRAW")
    directory = tmp_path / "table1"
    overrides = [*FEW_PROPOSALS_OVERRIDES, *NARROW_RESNET_OVERRIDES, "SOLVER.MAX_ITER", 2]
    run_cli("compare", "--configs", *PAPER_CONFIGS, "--seeds", 0, "--output", directory, *overrides)
    report = (directory / "report.md").read_text()
    assert "Published AP" in report and "52.6 ± 0.4" in report and "−6 EV" in report
    expected_names = [name for name in PAPER_CONFIGS for _ in range(3)]  # one for each exposure
    assert [row["input"] for row in read_results(directory)] == expected_names
    for name in ("exposure.png", "curves.pdf", "parameters.png", "detections.jpg"):
        assert (directory / name).stat().st_size > 5000

    # The same runs, as if they were copied to a machine that lacks the dataset.
    shutil.rmtree(tmp_path / "datasets")
    run_cli("compare", "--runs", directory, "--output", tmp_path / "copy")
    scored_names = {row["input"] for row in read_results(tmp_path / "copy") if row["AP"]}
    assert scored_names == set(PAPER_CONFIGS)
    assert "from the runs’ logs" in (tmp_path / "copy/report.md").read_text()
    assert not any(row["APs"] for row in read_results(tmp_path / "copy"))  # every box is large


def test_rgb_denoised_scores_rgb_run_as_eval_does(tmp_path, monkeypatch, in_process_jobs):
    monkeypatch.setattr("rawdet.commands.demo.SPLIT_SIZES", {"train": 1, "val": 4})
    dataset = tmp_path / "datasets/scenes"
    write_scene_dataset(dataset)
    directory = tmp_path / "out"
    options = ["--frontends", "rgb_denoised", "rgb", "--ev", -7]
    # One step with a learning rate of 0 keeps the stored weights, which detect the scenes' objects.
    overrides = ["MODEL.WEIGHTS", RELEASE_0_2_DIRECTORY / "rgb/model_final.pth"]
    overrides += ["SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0, "SOLVER.IMS_PER_BATCH", 1]
    overrides += ["DATASETS.TRAIN", "scenes_train", "DATASETS.TEST", "scenes_val"]
    config = RELEASE_0_2_DIRECTORY / "rgb/config.yaml"
    run_cli(
        "compare", "--configs", config, *options, "--seeds", 0, "--output", directory, *overrides
    )
    assert [path.name for path in directory.iterdir() if path.is_dir()] == ["rgb"]

    run_directory = directory / "rgb/seed0"
    run_cli("eval", dataset, "--model", run_directory, *options, "--output", tmp_path / "eval")
    actual = {row["input"]: float(row["AP"]) for row in read_results(directory)}
    expected = {row["frontend"]: float(row["AP"]) for row in read_results(tmp_path / "eval")}
    assert expected["rgb_denoised"] != pytest.approx(expected["rgb"], abs=0.02)
    assert actual == pytest.approx(expected, abs=0.005)


def test_job_is_trained_when_checkpoint_completes_schedule(tmp_path):
    run_directory = shutil.copytree(STORED_RUN, tmp_path / "run")  # trained for 200 steps
    config_text = (run_directory / "config.yaml").read_text()
    checkpoint_path = run_directory / "model_final.pth"

    def is_trained(step_count, reference_world_size=0):
        text = config_text.replace("MAX_ITER: 200", f"MAX_ITER: {step_count}")
        text = text.replace("WORLD_SIZE: 0", f"WORLD_SIZE: {reference_world_size}")
        (run_directory / "config.yaml").write_text(text)
        return plan_existing_runs([run_directory], [], tmp_path / "out")[0].is_trained

    assert is_trained(200) and not is_trained(201)
    checkpoint = torch.load(checkpoint_path)
    checkpoint["rawdet"]["processes"] = 2  # halves a schedule that was written for one process
    torch.save(checkpoint, checkpoint_path)
    assert is_trained(400, reference_world_size=1) and not is_trained(402, reference_world_size=1)
    torch.save({"model": checkpoint["model"]}, checkpoint_path)
    assert is_trained(200) and not is_trained(90000)


def test_cached_scores_depend_on_scoring_code(tmp_path, monkeypatch, request):
    write_toy_dataset()
    package = shutil.copytree(score._PACKAGE_DIRECTORY, tmp_path / "package")
    monkeypatch.setattr(score, "_PACKAGE_DIRECTORY", package)
    request.addfinalizer(score._compute_code_fingerprint.cache_clear)
    job = plan_stored_run("toy_val", tmp_path / "out")

    def load_scores():
        score._compute_code_fingerprint.cache_clear()  # as in a new process
        return load_cached_scores(job)

    def load_scores_after_edit(path):
        with edit_temporarily(path):
            return load_scores()

    assert not load_scores()
    score_job(job, [0])
    for subpackage in ("labels", "raw", "frontends", "detectors", "d2", "commands/compare"):
        assert not load_scores_after_edit(max((package / subpackage).rglob("*.py"))), subpackage
    assert not load_scores_after_edit(next(package.rglob("denoiser.safetensors")))
    for subpackage in ("cli", "report"):
        assert list(load_scores_after_edit(max((package / subpackage).rglob("*.py")))) == [0]
    monkeypatch.setattr(score, "compute_decoder_fingerprint", lambda: "another")
    assert not load_scores()


def test_interrupted_scoring_resumes_from_its_journal(tmp_path, monkeypatch):
    write_toy_dataset(2)
    job = plan_stored_run("toy_val", tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(score, "assign_dataset_blocks", Mock(side_effect=KeyboardInterrupt))
        score_job(job, [0])
    monkeypatch.setattr(score.TorchDetector, "predict_each", Mock(side_effect=AssertionError))
    score_job(job, [0])
    assert list(load_cached_scores(job)) == [0]
    assert not any(job.scores_path.parent.glob(".rawdet-journal*"))


def test_validate_scorable_accepts_score_file_of_version_0_2_0(tmp_path):
    write_toy_dataset()
    job = plan_stored_run("toy_val", tmp_path / "out")
    job.scores_path.parent.mkdir(parents=True)
    job.scores_path.write_text('{"scores": {}}')
    with pytest.raises(RawError, match="would be overwritten"):
        validate_scorable(job)
    job.scores_path.write_text('{"fingerprint": "0", "scores": {}}')
    validate_scorable(job)
    assert not load_cached_scores(job)


def test_frontend_specs_set_options_and_config_keys(tmp_path):
    write_toy_dataset()
    specs = [
        "rgb",
        "gamma,SOLVER.BASE_LR=0.03,SOLVER.STEPS=(1,2)",
        "erf,MODEL.FRONTEND.OPTIONS.rescale=False",
        "erf,SEED=5",
        "adaptive,denoise=False,SEED=7",
    ]
    jobs = plan_training_jobs(["quick"], specs, [0], TINY_MODEL_OVERRIDES, tmp_path)
    assert [job.run_directory.relative_to(tmp_path).as_posix() for job in jobs] == [
        "rgb/seed0",
        "gamma/seed0",
        "erf_MODEL.FRONTEND.OPTIONS.rescale_False/seed0",
        "erf_SEED_5/seed5",
        "adaptive_denoise_False_SEED_7/seed7",
    ]
    rgb_cfg, gamma_cfg, erf_cfg, _, adaptive_cfg = (job.cfg for job in jobs)
    assert rgb_cfg.MODEL.FRONTEND.NAME == ""
    assert (gamma_cfg.SOLVER.BASE_LR, gamma_cfg.SOLVER.STEPS) == (0.03, (1, 2))
    assert get_frontend_options(erf_cfg)["rescale"] is False
    assert get_frontend_options(adaptive_cfg)["denoise"] is False
    with pytest.raises(RawError, match="'adaptive'.*'denoyse'"):
        plan_training_jobs(
            ["quick"], ["adaptive,denoyse=False"], [0], TINY_MODEL_OVERRIDES, tmp_path
        )


def test_example_images_accept_annotations_without_iscrowd(tmp_path, request):
    write_toy_dataset()
    labels = read_dataset_labels("toy_val")
    for record in labels.records:
        for annotation in record["annotations"]:
            del annotation["iscrowd"]
    DatasetCatalog.register("third_party", lambda: labels.records)
    request.addfinalizer(lambda: DatasetCatalog.remove("third_party"))
    MetadataCatalog.get("third_party").thing_classes = labels.class_names
    job = plan_stored_run("third_party", tmp_path)
    figure_data = build_figure_data([Experiment(job.experiment_name)], [job], 0.0)
    assert figure_data.detections_image.std() > 10


def test_logged_scores_are_used_only_for_logged_dataset(tmp_path):
    dataset = write_toy_dataset()
    overrides = [*TINY_MODEL_OVERRIDES, "OUTPUT_DIR", str(tmp_path / "run")]
    train(load_config("quick", overrides))
    arguments = ["compare", "--runs", tmp_path / "run", "--output", tmp_path / "out"]
    labels_text = (dataset / "val.json").read_text()
    (dataset / "night.json").write_text(labels_text.replace("0.jpg", "x.jpg"))
    (dataset / "truncated.json").write_text("{")
    for dataset_name, expected_message in (
        ("toy_night", "x.jpg"),
        ("toy_truncated", "truncated.json"),
        ("toy_nihgt", "'toy_nihgt' is not available"),
    ):
        message = run_cli_expecting_error(*arguments, "DATASETS.TEST", dataset_name)
        assert expected_message in message

    (dataset / "day.json").write_text(labels_text)
    cfg = load_config("quick", [*overrides, "DATASETS.TEST", "toy_day"])
    train(cfg, resume=True, evaluate=False)
    shutil.rmtree(dataset)
    run_cli(*arguments)
    assert read_results(tmp_path / "out")[0]["status"].startswith("never evaluated")


def test_existing_runs_form_one_experiment_if_only_seed_differs(tmp_path):
    dataset = write_toy_dataset()

    def train_run(name, *extra_overrides):
        overrides = [*TINY_MODEL_OVERRIDES, "SOLVER.MAX_ITER", 1, *extra_overrides]
        overrides += ["OUTPUT_DIR", str(tmp_path / "runs" / name)]
        train(load_config("quick", overrides), evaluate=False)

    train_run("baseline")
    train_run("other_seed", "SEED", 2)
    train_run("other_setting", "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False)
    write_dng(dataset / "raw/0.dng", np.ones((64, 96)))
    train_run("other_data")
    jobs = plan_existing_runs([tmp_path / "runs"], [], tmp_path / "out")
    names = {job.run_directory.name: job.experiment_name for job in jobs}
    assert names["baseline"] == names["other_seed"]
    assert len({names["baseline"], names["other_setting"], names["other_data"]}) == 3
