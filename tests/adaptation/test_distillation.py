"""Tests of `rawdet adapt` with hub models."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rawdet import load_detector
from rawdet.adaptation.pseudo_label_evaluation import PseudoLabelEvaluator
from rawdet.evaluation.holdout import RunSplit
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import draw_scene, generate_scene_frame
from tests.support.adaptation import make_metrics
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_cli, run_cli_expecting_error
from tests.support.released_fixtures import FIXTURE_ROOT
from tests.support.tiny_models import MODEL_FAMILIES, save_tiny_model, simulate_transformers_upgrade

pytestmark = pytest.mark.slow

HUB_MODEL_DIRECTORY = FIXTURE_ROOT / "0.4.0/transformers_model"


@pytest.fixture(scope="module")
def frame_paths(tmp_path_factory):
    """Six daylight scenes as simulated RAW."""
    directory = tmp_path_factory.mktemp("scenes")
    rng = np.random.default_rng(0)
    paths = [directory / f"{index}.dng" for index in range(6)]
    for path in paths:
        SimulatedCamera().write_raw_file(draw_scene(rng)[0], path, rng.uniform(-3, 0), rng)
    return paths


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_adapt_saves_a_hub_model_as_a_transformers_directory(frame_paths, tmp_path, family):
    source_directory = save_tiny_model(tmp_path / "source", family)
    run_directory = tmp_path / "night"
    options = ["--model", source_directory, "--size", 128, "--steps", 2, "--output", run_directory]
    run_cli("adapt", *frame_paths[:5], *options, "--keep-last")
    original = load_file(source_directory / "model.safetensors")
    adapted = load_file(run_directory / "model.safetensors")
    assert original.keys() == adapted.keys()
    changed_keys = [key for key in original if not torch.equal(original[key], adapted[key])]
    assert len(changed_keys) > 5
    assert not any("bbox" in key or "decoder" in key or "running" in key for key in changed_keys)
    model = transformers.AutoModelForObjectDetection.from_pretrained(run_directory)
    assert model.config.model_type == family
    detector = load_detector(run_directory)
    assert detector.size.min_size == 128
    assert len(detector(generate_scene_frame(0)))


def test_trainable_copy_of_a_hub_model_has_the_same_features(tmp_path):
    detector = load_detector(save_tiny_model(tmp_path, "rt_detr"))
    images = 255 * torch.rand(2, 3, 64, 96)
    actual = detector.load_trainable_copy().extract_features(images)
    torch.testing.assert_close(actual, detector.extract_features(images), atol=1e-3, rtol=1e-3)


def add_setting(to_dict):
    return lambda config: to_dict(config) | {"setting_of_a_later_release": 1}


def test_adapt_does_not_reuse_a_run_after_the_processor_changes(frame_paths, tmp_path, capsys):
    source_directory = shutil.copytree(HUB_MODEL_DIRECTORY, tmp_path / "source")
    options = ["--model", source_directory, "--steps", 1, "--output", tmp_path / "night"]
    run_cli("adapt", *frame_paths, *options)
    assert "Use it with" not in capsys.readouterr().out  # one step gains nothing
    path = source_directory / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0.1, 0.1, 0.1]}))
    assert "other settings" in run_cli_expecting_error("adapt", *frame_paths, *options)


@pytest.fixture
def set_scores(monkeypatch):
    """Return a function that fixes the (low-light gain, daylight AP) of successive checkpoints."""
    monkeypatch.setattr("rawdet.adaptation.pseudo_label_evaluation.MIN_PSEUDO_LABEL_SCORE", 0)

    def set_scores(*scores):
        remaining_scores = iter(scores)
        monkeypatch.setattr(
            PseudoLabelEvaluator,
            "evaluate_detector",
            lambda *_: make_metrics(*next(remaining_scores)),
        )

    return set_scores


def has_equal_weights(directory, other_directory):
    weights = load_file(directory / "model.safetensors")
    other_weights = load_file(other_directory / "model.safetensors")
    return all(torch.equal(weights[key], other_weights[key]) for key in weights)


@pytest.mark.parametrize(("gain", "is_better"), [(10, True), (-10, False)])
def test_adapt_writes_and_recommends_only_a_better_model(
    frame_paths, tmp_path, set_scores, capsys, gain, is_better
):
    set_scores((gain, 99))
    options = ["--model", HUB_MODEL_DIRECTORY, "--steps", 1, "--output", tmp_path / "night"]
    for _ in range(2):  # the second call reads the stored summary
        run_cli("adapt", *frame_paths, *options)
        output = capsys.readouterr().out
        assert ("Use it with" in output) == is_better
        assert ("nothing measurably better" in output) != is_better
    assert has_equal_weights(tmp_path / "night", HUB_MODEL_DIRECTORY) != is_better
    training_names = {key.split()[0] for key in RunSplit.read(tmp_path / "night").training_keys}
    assert training_names == {path.name for path in frame_paths[:4] if is_better}


def test_adapt_without_pseudo_labels_writes_the_original_model(
    frame_paths, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("rawdet.adaptation.pseudo_label_evaluation.MIN_PSEUDO_LABEL_SCORE", 2)
    run_cli("adapt", *frame_paths, "--model", HUB_MODEL_DIRECTORY, "--output", tmp_path / "night")
    output = capsys.readouterr().out
    assert "for 60 steps on 4 frames" in output
    assert "No AP to report" in output
    assert has_equal_weights(tmp_path / "night", HUB_MODEL_DIRECTORY)


def test_adapt_resumes_to_the_weights_of_an_uninterrupted_run(
    frame_paths, tmp_path, monkeypatch, request, set_scores
):
    monkeypatch.setattr("rawdet.adaptation.schedule._STEPS_PER_CHECKPOINT", 2)
    set_scores(*[(5, 99), (9, 99)] * 2)
    options = ["--model", HUB_MODEL_DIRECTORY, "--steps", 5, "--output"]
    run_cli("adapt", *frame_paths, *options, tmp_path / "uninterrupted")
    monkeypatch.setattr("rawdet.adaptation.training._SAVE_INTERVAL_SECONDS", 0)
    learning_rates = []

    def interrupt_fourth_step(optimizer, *_):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        if len(learning_rates) == 4:
            raise KeyboardInterrupt

    request.addfinalizer(register_optimizer_step_pre_hook(interrupt_fourth_step).remove)
    options.append(tmp_path / "resumed")
    with pytest.raises(SystemExit):
        run_cli("adapt", *frame_paths, *options)
    assert "other input" in run_cli_expecting_error("adapt", *frame_paths[1:], *options)
    simulate_transformers_upgrade(monkeypatch)
    monkeypatch.setattr(
        transformers.DetrConfig, "to_dict", add_setting(transformers.DetrConfig.to_dict)
    )
    for _ in range(2):  # the second call finds a finished run and must not train
        run_cli("adapt", *frame_paths, *options)

    np.testing.assert_allclose(learning_rates, [1, 1, 0.9, 0.6, 0.6, 0.3])
    assert has_equal_weights(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert "weights of step 5." in (tmp_path / "resumed/adapted.txt").read_text()


@pytest.mark.parametrize(
    ("frame_count", "model_path", "expected_message"),
    [
        (4, HUB_MODEL_DIRECTORY, "at least 5 frames, got 4"),
        (5, RELEASE_0_2_DIRECTORY / "adaptive.onnx", "cannot be trained"),
        (5, HUB_MODEL_DIRECTORY, "contains notes.txt, which is not part of this run"),
    ],
    ids=["too_few_frames", "onnx_model", "nonempty_output_directory"],
)
def test_adapt_rejects_invalid_arguments(
    frame_paths, tmp_path, frame_count, model_path, expected_message
):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "notes.txt").touch()
    options = ["--model", model_path, "--output", output_directory]
    assert expected_message in run_cli_expecting_error(
        "adapt", *frame_paths[:frame_count], *options
    )
