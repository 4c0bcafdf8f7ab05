"""The sizes, schedule and warm-up that follow the model and the data."""

import json
import shutil

import pytest
import torch
import transformers

from rawdet.d2 import Trainer
from rawdet.d2.config import find_config, load_config
from rawdet.detectors.huggingface.serialization import load_image_processor
from tests.support.helpers import write_toy_dataset
from tests.support.released_fixtures import FIXTURE_ROOT

RELEASED_HUB_RUN = FIXTURE_ROOT / "0.4.0/hub"


@pytest.fixture
def square_model(tmp_path):
    """The configs of a model that runs at 600×600. The recipe must not need its weights."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "d_fine"}))
    transformers.RTDetrImageProcessor(size={"height": 600, "width": 600}).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected_test_size", "expected_training_sizes"),
    [
        ([], 600, (520, 560, 600, 640)),
        (["INPUT.MIN_SIZE_TEST", 480], 480, (416, 448, 480, 512)),
        (["INPUT.MIN_SIZE_TRAIN", 256], 600, (256,)),
        (["INPUT.MIN_SIZE_TEST", 0], 0, (0,)),
    ],
)
def test_sizes_follow_the_model_unless_set(
    square_model, overrides, expected_test_size, expected_training_sizes
):
    cfg = load_config("detr", ["MODEL.WEIGHTS", square_model, *overrides])
    assert expected_test_size == cfg.INPUT.MIN_SIZE_TEST
    assert expected_training_sizes == cfg.INPUT.MIN_SIZE_TRAIN
    assert 2 * expected_test_size <= cfg.INPUT.MAX_SIZE_TEST  # a wide frame keeps its short edge


def test_settings_in_a_derived_file_are_kept(tmp_path, square_model):
    path = tmp_path / "mine.yaml"
    path.write_text(f"_BASE_: {find_config('detr')}\nSOLVER: {{MAX_ITER: 30, WARMUP_ITERS: 25}}")
    cfg = load_config(path, ["MODEL.WEIGHTS", square_model])
    assert (cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS, cfg.INPUT.MIN_SIZE_TEST) == (30, 25, 600)


def test_learning_rates_follow_the_model_unless_one_is_set(square_model):
    def load_rates(*overrides):
        cfg = load_config("detr", overrides)
        return cfg.SOLVER.BASE_LR, cfg.MODEL.HUB.KNOWN_LR_FACTOR

    assert load_rates() == (3e-5, 0.3)
    assert load_rates("MODEL.WEIGHTS", square_model) == (3e-4, 0.03)
    assert load_rates("MODEL.WEIGHTS", square_model, "SOLVER.BASE_LR", 1e-4) == (1e-4, 0.3)
    assert load_rates("MODEL.WEIGHTS", square_model, "OUTPUT_DIR", RELEASED_HUB_RUN) == (3e-5, 0.3)


@pytest.mark.network
def test_default_size_is_that_of_the_default_model():
    cfg = load_config("detr")
    size = load_image_processor(cfg.MODEL.WEIGHTS).size
    assert size.shortest_edge == cfg.INPUT.MIN_SIZE_TEST
    assert size.longest_edge == cfg.INPUT.MAX_SIZE_TEST


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(RELEASED_HUB_RUN / "model_final.pth", 96), (FIXTURE_ROOT / "0.3.0/adapted_hub", 128)],
)
def test_size_is_the_one_that_the_weights_were_trained_at(weights, expected):
    assert expected == load_config("detr", ["MODEL.WEIGHTS", str(weights)]).INPUT.MIN_SIZE_TEST


@pytest.mark.parametrize(
    ("dataset_count", "batch_size", "expected"),
    [(1, 2, (150, 20)), (25, 2, (300, 40)), (25, 1, (600, 80))],
)
def test_schedule_follows_the_frame_count(dataset_count, batch_size, expected):
    write_toy_dataset(4)
    overrides = ["DATASETS.TRAIN", ("toy_train",) * dataset_count]
    cfg = load_config("detr", [*overrides, "SOLVER.IMS_PER_BATCH", batch_size])
    assert expected == (cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS)


@pytest.mark.parametrize(
    ("name", "step_count"), [("detr", 15), ("quick", 21), ("finetune", 100), ("raw_yj", 100)]
)
def test_shortened_schedule_reaches_its_learning_rate(name, step_count):
    cfg = load_config(name, ["SOLVER.MAX_ITER", step_count])
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    scheduler = Trainer.build_lr_scheduler(cfg, optimizer)
    learning_rates = []
    for _ in range(step_count // 3):
        optimizer.step()
        scheduler.step()
        learning_rates += scheduler.get_last_lr()
    assert max(learning_rates) > 0.9


def test_existing_run_keeps_its_stored_settings(tmp_path):
    run_directory = shutil.copytree(RELEASED_HUB_RUN, tmp_path / "run")
    config_path = run_directory / "config.yaml"
    config_path.write_text(config_path.read_text().replace("WARMUP_ITERS: 0", "WARMUP_ITERS: 20"))
    overrides = ["OUTPUT_DIR", str(run_directory), "MODEL.WEIGHTS", "deleted", "SOLVER.MAX_ITER", 5]
    for name in ("detr", config_path):
        cfg = load_config(name, overrides)
        assert (cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN) == ((96,), 854)
        assert (cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS) == (5, 20)
