"""Checkpointing of the float16 gradient scaler, with a CPU substitute for `AMPTrainer`."""

import pytest
import torch
from detectron2.engine import AMPTrainer

from rawdet.d2 import Trainer
from rawdet.d2.train import train
from tests.support.helpers import write_toy_dataset
from tests.support.training import interrupt_training_at, load_final_checkpoint, make_tiny_config


class CpuAMPTrainer(AMPTrainer):
    """Scales the loss without CUDA. The scale starts at 4, and doubles every two steps."""

    def __init__(self, model, data_loader, optimizer):
        grad_scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        super().__init__(model, data_loader, optimizer, grad_scaler=grad_scaler)

    def run_step(self):
        losses = self.model(next(self._data_loader_iter))
        self.optimizer.zero_grad()
        self.grad_scaler.scale(sum(losses.values())).backward()
        self._write_metrics(losses, 0.0)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()


@pytest.fixture
def cfg(tmp_path, monkeypatch):
    write_toy_dataset()
    monkeypatch.setattr("detectron2.engine.defaults.SimpleTrainer", CpuAMPTrainer)
    overrides = "MODEL.DEVICE cpu SOLVER.MAX_ITER 4 SOLVER.CHECKPOINT_PERIOD 3".split()
    return make_tiny_config(tmp_path / "run", *overrides)


def test_resume_restores_scale_and_growth_counter(cfg):
    with interrupt_training_at(3):
        train(cfg, evaluate=False)
    train(cfg, resume=True, evaluate=False)
    state = load_final_checkpoint(cfg.OUTPUT_DIR)["grad_scaler"]
    assert (state["scale"], state["_growth_tracker"]) == (16, 0)


@pytest.mark.parametrize(("saved_scale", "expected_scale"), [(512.0, 512), (None, 4)])
def test_checkpointer_reads_optional_top_level_key(cfg, tmp_path, saved_scale, expected_scale):
    """0.4.0 stores the scaler only at the top level, and a float32 run stores none."""
    trainer = Trainer(cfg, evaluate=False)
    checkpoint = {
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "trainer": {"iteration": 0},
    }
    if saved_scale:
        checkpoint["grad_scaler"] = torch.amp.GradScaler("cpu", saved_scale).state_dict()
    torch.save(checkpoint, tmp_path / "checkpoint.pth")
    trainer.checkpointer.load(str(tmp_path / "checkpoint.pth"))
    assert trainer._trainer.grad_scaler.get_scale() == expected_scale
