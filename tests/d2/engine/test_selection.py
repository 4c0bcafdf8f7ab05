"""The validation split of `rawdet train DATASET`, and the checkpoint that it selects."""

import json
import shutil

import pytest
import torch

from rawdet import RawError
from rawdet.commands.compare.plan import plan_existing_runs
from rawdet.commands.compare.score import validate_scorable
from rawdet.commands.train import _format_selection
from rawdet.d2.config import load_config
from rawdet.d2.data import catalog
from rawdet.d2.engine import selection
from rawdet.d2.recipe import get_validation_settings
from rawdet.d2.runs.directory import load_inference_config
from rawdet.d2.train import train
from rawdet.evaluation.holdout import RunSplit
from tests.support.helpers import run_cli, write_toy_dataset
from tests.support.released_fixtures import FIXTURE_ROOT
from tests.support.tiny_models import save_tiny_model
from tests.support.training import TINY_HUB_OVERRIDES, interrupt_training_at, make_tiny_config


@pytest.mark.parametrize(
    ("config_name", "test_name", "expected_selection"),
    [
        ("detr", "val.json", "val.json"),
        ("detr", "test.json", "train.json#holdout"),
        ("raw_yj", "val.json", None),
        ("frozen_detr", "val.json", None),
    ],
)
def test_only_fine_tuning_selects_and_never_on_a_test_split(
    config_name, test_name, expected_selection
):
    directory = write_toy_dataset(10)
    test_names = (str((directory / "val.json").rename(directory / test_name)),)
    overrides = ["DATASETS.TRAIN", str(directory / "train.json"), "DATASETS.TEST", test_names]
    cfg = load_config(config_name, overrides)
    assert not cfg.TEST.SELECTION_DATASET  # as in `compare`
    settings = get_validation_settings(cfg, False, True)
    expected_name = expected_selection and str(directory / expected_selection)
    assert settings.get("TEST.SELECTION_DATASET") == expected_name
    assert settings.get("DATASETS.TEST", test_names) == test_names


def test_released_run_resumes_without_a_holdout():
    label_path = write_toy_dataset(10) / "train.json"
    overrides = ["DATASETS.TRAIN", str(label_path), "OUTPUT_DIR", str(FIXTURE_ROOT / "0.4.0/hub")]
    settings = get_validation_settings(load_config("detr", overrides), True, True)
    assert settings == {"TEST.SELECTION_DATASET": ""}


@pytest.mark.parametrize(("step_count", "expected_period"), [(4, 4), (9, 5), (1000, 200)])
def test_evaluation_period_bounds_the_cost(step_count, expected_period):
    write_toy_dataset(4)
    overrides = ["TEST.SELECTION_DATASET", "toy_val", "SOLVER.MAX_ITER", step_count]
    assert expected_period == load_config("detr", overrides).TEST.EVAL_PERIOD
    assert load_config("detr", [*overrides, "TEST.EVAL_PERIOD", 3]).TEST.EVAL_PERIOD == 3


@pytest.mark.slow
def test_best_score_survives_a_resume(tmp_path, monkeypatch):
    write_toy_dataset(2)
    scores = iter([30.0, 20.0, 10.0])  # after steps 1, 2 and 3; the random model has none
    monkeypatch.setattr(selection, "compute_mean_box_ap", lambda _: next(scores))
    overrides = "TEST.SELECTION_DATASET toy_val TEST.EVAL_PERIOD 1 SOLVER.CHECKPOINT_PERIOD 1"
    cfg = make_tiny_config(tmp_path, *overrides.split(), "SOLVER.MAX_ITER", 3)
    with interrupt_training_at(2):
        train(cfg)
    scores = iter([20.0, 10.0])
    with pytest.raises(RawError, match="would keep opening"):
        train(cfg, resume=True, evaluate=False)
    train(cfg, resume=True)

    assert selection.read_selection(tmp_path).ap == 30
    selected_weights = torch.load(load_inference_config(tmp_path).MODEL.WEIGHTS)["model"]
    for name, is_selected in (("model_0000000.pth", True), ("model_final.pth", False)):
        weights = torch.load(tmp_path / name)["model"]
        assert is_selected == all(map(torch.equal, weights.values(), selected_weights.values()))


@pytest.mark.slow
def test_run_keeps_its_holdout_after_the_dataset_changes(tmp_path, capsys, monkeypatch):
    directory = write_toy_dataset(12)
    shutil.copy(directory / "train.json", directory / "val.json")  # not a validation split
    run_directory = tmp_path / "run"
    overrides = ["MODEL.WEIGHTS", save_tiny_model(tmp_path / "model"), *TINY_HUB_OVERRIDES]
    run_cli("train", directory, "--output", run_directory, *overrides)
    output = capsys.readouterr().out
    assert "3 of the 12 training frames are held out" in output
    assert "train.json#training: 9 frames" in output
    assert "these frames selected the checkpoint" in output
    assert selection.read_selection(run_directory).initial_ap is not None

    directory = directory.rename(tmp_path / "moved")
    (directory / "val.json").unlink()
    run_cli("train", directory, "--output", run_directory, "--resume", "SOLVER.MAX_ITER", 3)
    assert "moved/train.json#holdout: 3 frames" in capsys.readouterr().out

    # Without its last frame, a new split of the dataset would hold out training frame 8.
    labels = json.loads((directory / "train.json").read_text())
    labels |= {key: labels[key][:-1] for key in ("images", "annotations")}
    (directory / "train.json").write_text(json.dumps(labels))
    run_cli("train", directory, "--output", run_directory, "--eval-only")
    assert "these frames selected the checkpoint" in capsys.readouterr().out
    predictions = torch.load(run_directory / "inference/instances_predictions.pth")
    assert [prediction["image_id"] for prediction in predictions] == [9, 10]

    monkeypatch.setattr(catalog, "_RECORDED_SPLITS", {})  # as in a new process
    (job,) = plan_existing_runs([run_directory], [], tmp_path / "comparison")
    with pytest.raises(RawError, match="was trained on 1 of the 3 frames"):
        validate_scorable(job)


@pytest.mark.slow
def test_run_inherits_the_training_frames_of_its_initial_model(tmp_path):
    directory = write_toy_dataset(12)
    (directory / "val.json").unlink()
    records = catalog.read_dataset_labels(str(directory / "train.json")).records
    initial_split = RunSplit.from_records([*records[3:], {"file_name": "removed.dng"}], records[:3])
    model_directory = save_tiny_model(tmp_path / "model")
    (tmp_path / "model/split.json").write_text(json.dumps(initial_split.to_dict()))
    overrides = ["MODEL.WEIGHTS", model_directory, *TINY_HUB_OVERRIDES]
    run_cli("train", directory, "--output", tmp_path / "run", *overrides)
    assert RunSplit.read(tmp_path / "run") == initial_split


@pytest.mark.parametrize(
    ("step_count", "ap", "initial_ap", "expected_text", "is_recommended"),
    [
        (5, 40.0, 30.0, "before training 30.0, after 40.0", True),
        (5, 40.0, None, "the initial model has no score", True),
        (0, 30.0, 30.0, "opens the initial model", False),
        (5, 0.0, None, "0 at every checkpoint", False),
    ],
)
def test_only_an_improved_model_is_recommended(
    step_count, ap, initial_ap, expected_text, is_recommended
):
    result = selection.Selection(step_count, ap, initial_ap, "")
    text = _format_selection(load_config("raw_yj"), result, "Use it")
    assert expected_text in text
    assert ("Use it" in text) == is_recommended
