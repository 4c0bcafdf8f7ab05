"""Code in a third party's weights, proposals or YAML config is never executed."""

import os
import pickle
from pathlib import Path

import pytest
import torch

from rawdet import RawError
from rawdet.d2 import Trainer
from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.config import load_config
from tests.support.helpers import TINY_MODEL_OVERRIDES, run_cli_expecting_error, write_toy_dataset


class MkdirOnUnpickle:
    """Creates the directory `path` if a pickle of it is loaded without restrictions."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["w.pkl", "w.pth", "w.pyth"])
def test_checkpoint_with_code_is_rejected_on_read_and_resume(tmp_path, name):
    write_toy_dataset()
    checkpoint = {"model": {}, "extra": MkdirOnUnpickle(tmp_path / "marker")}
    save = pickle.dump if name == "w.pkl" else torch.save
    with open(tmp_path / name, "wb") as file:
        save(checkpoint, file)
    with pytest.raises(RawError, match=f"{name}: holds Python code .*mkdir"):
        read_checkpoint(str(tmp_path / name))
    (tmp_path / "last_checkpoint").write_text(name)
    trainer = Trainer(load_config("quick", [*TINY_MODEL_OVERRIDES, "OUTPUT_DIR", str(tmp_path)]))
    with pytest.raises(RawError, match="holds Python code"):
        trainer.resume_or_load(True)
    assert not (tmp_path / "marker").exists()


def test_proposal_file_is_not_unpickled(tmp_path):
    write_toy_dataset()
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(MkdirOnUnpickle(tmp_path / "marker")))
    overrides = [*TINY_MODEL_OVERRIDES, "MODEL.LOAD_PROPOSALS", True]
    cfg = load_config(
        "quick", [*overrides, "DATASETS.PROPOSAL_FILES_TEST", str(tmp_path / "p.pkl")]
    )
    with pytest.raises(RawError, match="LOAD_PROPOSALS"):
        Trainer.build_test_loader(cfg, "toy_val")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "value",
    [
        "!!python/object/apply:os.mkdir [marker]",
        "!!python/object/apply:eval [\"__import__('os').mkdir('marker')\"]",
        "!!python/object/apply:eval [\"[__import__('os').mkdir('marker') for x in [1]]\"]",
        "!!python/object/apply:eval ['9**9**9**9']",
        "!!python/name:os.mkdir ''",
    ],
)
def test_yaml_python_tag_is_rejected_in_file_and_override(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    Path("base.yaml").write_text(f"SEED: 1\nVIS_PERIOD: {value}\n")
    Path("top.yaml").write_text("_BASE_: base.yaml\n")
    assert "base.yaml: not a usable config (line 2 holds Python code" in run_cli_expecting_error(
        "train", "--config-file", "top.yaml"
    )
    assert "SEED: invalid override" in run_cli_expecting_error(
        "train", "--config-file", "quick", "SEED", value
    )
    assert not Path("marker").exists()
