"""The components that `Trainer` builds."""

import copy
import json

import pytest
import torch
from detectron2.engine import DefaultTrainer, SimpleTrainer
from detectron2.modeling import build_model
from detectron2.solver.build import maybe_add_gradient_clipping
from detectron2.utils.events import EventStorage

from rawdet.d2 import Trainer
from rawdet.d2.config import load_config
from tests.support.helpers import REPOSITORY_ROOT, write_toy_dataset
from tests.support.training import make_tiny_config


def record_calls(monkeypatch, owner_class, method_name):
    """Return a list that receives the instance of each call to the method."""
    instances = []
    method = getattr(owner_class, method_name)

    def record_call(self, *args):
        instances.append(self)
        return method(self, *args)

    monkeypatch.setattr(owner_class, method_name, record_call)
    return instances


def build_model_and_optimizer(run_directory, *overrides):
    cfg = make_tiny_config(run_directory, *overrides)
    model = Trainer.build_model(cfg)
    return model, Trainer.build_optimizer(cfg, model)


def test_amp_config_on_cpu_uses_default_constructor_and_simple_trainer(tmp_path, monkeypatch):
    write_toy_dataset()
    constructed_trainers = record_calls(monkeypatch, DefaultTrainer, "__init__")
    loops = record_calls(monkeypatch, SimpleTrainer, "run_step")
    cfg = make_tiny_config(tmp_path, "MODEL.DEVICE", "cpu", "SOLVER.AMP.ENABLED", True)
    trainer = Trainer(cfg)
    with EventStorage():
        trainer.run_step()
    assert constructed_trainers == [trainer]
    assert [type(loop) for loop in loops] == [SimpleTrainer]
    assert trainer.cfg.SOLVER == cfg.SOLVER


def test_trainer_merges_classes_of_several_datasets(tmp_path):
    dataset_directory = write_toy_dataset(2, ["car", "person"])
    labels = json.loads((dataset_directory / "train.json").read_text())
    labels["categories"] = [{"id": 1, "name": "Person"}, {"id": 2, "name": "tram"}]
    (dataset_directory / "more.json").write_text(json.dumps(labels))
    overrides = "DATASETS.TRAIN ('toy_train','toy_more') SOLVER.IMS_PER_BATCH 4".split()
    trainer = Trainer(make_tiny_config(tmp_path, *overrides))
    assert trainer.cfg.MODEL.CLASS_NAMES == ["car", "person", "tram"]
    batch = next(iter(trainer.data_loader))
    actual = [(sample["image_id"], sample["instances"].gt_classes.item()) for sample in batch]
    assert sorted(actual) == [(0, 0), (0, 1), (1, 1), (1, 2)]


def test_build_model_keeps_detectron2_modules(tmp_path):
    cfg = make_tiny_config(tmp_path, "MODEL.DEVICE", "cpu")
    model = Trainer.build_model(cfg)
    assert list(map(type, model.modules())) == list(map(type, build_model(cfg).modules()))
    assert not {"preprocess_image", "visualize_training"} & vars(model).keys()


def test_no_config_enables_compilation():
    paths = list(REPOSITORY_ROOT.glob("configs/*.yaml"))
    assert paths
    assert [path.name for path in paths if load_config(path).MODEL.COMPILE] == []


def test_frontend_has_scaled_learning_rate_and_no_weight_decay(tmp_path):
    write_toy_dataset()
    trainer = Trainer(make_tiny_config(tmp_path, "MODEL.FRONTEND.LR_FACTOR", 7))
    parameter = trainer.model.frontend.lmbda
    (group,) = (
        group for group in trainer.optimizer.param_groups if group["params"][0] is parameter
    )
    assert group["weight_decay"] == 0
    assert group["initial_lr"] == 7 * trainer.cfg.SOLVER.BASE_LR


@pytest.mark.parametrize("clip_type", ["value", "norm", "full_model"])
def test_gradient_clipping_matches_reference(tmp_path, clip_type):
    cfg = make_tiny_config(tmp_path, "MODEL.DEVICE", "cpu")
    cfg.SOLVER.CLIP_GRADIENTS.update(ENABLED=True, CLIP_TYPE=clip_type, CLIP_VALUE=0.5)
    model = Trainer.build_model(cfg)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    references = copy.deepcopy(parameters)
    for parameter, reference in zip(parameters, references, strict=True):
        parameter.grad = torch.randn_like(parameter)
        reference.grad = parameter.grad.clone()
    if clip_type == "full_model":
        norm = torch.cat([reference.grad.flatten() for reference in references]).double().norm()
        for reference in references:
            reference.grad *= 0.5 / norm
    else:
        maybe_add_gradient_clipping(cfg, torch.optim.SGD)(references, lr=0).step()
    Trainer.build_optimizer(cfg, model).step()
    for parameter, reference in zip(parameters, references, strict=True):
        torch.testing.assert_close(parameter.grad, reference.grad, rtol=1e-4, atol=0)


def test_gradient_clipping_applies_to_unscaled_gradients(tmp_path):
    overrides = "SOLVER.AMP.ENABLED True SOLVER.CLIP_GRADIENTS.ENABLED True".split()
    model, optimizer = build_model_and_optimizer(tmp_path, *overrides)
    weight = model.backbone.bottom_up.stem.conv1.weight
    scaler = torch.amp.GradScaler(weight.device.type)
    loss = sum(3 * tensor.sum() for group in optimizer.param_groups for tensor in group["params"])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    first_moment = optimizer.state[weight]["exp_avg"]
    expected = torch.full_like(first_moment, 0.1)  # (1 - beta1) times a gradient clipped to 1
    torch.testing.assert_close(first_moment, expected)


def test_optimizer_loads_state_in_other_memory_format(tmp_path):
    model, optimizer = build_model_and_optimizer(tmp_path)
    weight = model.backbone.bottom_up.stem.conv1.weight
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    state_dict = copy.deepcopy(optimizer.state_dict())
    for state in state_dict["state"].values():
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = state[key].contiguous(memory_format=torch.channels_last)
    optimizer.load_state_dict(state_dict)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], 0.19 * weight.grad)
