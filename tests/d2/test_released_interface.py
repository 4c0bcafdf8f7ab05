"""The names in 0.4.0's docs that need Detectron2. Entries may be added, and never removed."""

import inspect
from functools import reduce

import pytest
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer
from detectron2.modeling import META_ARCH_REGISTRY, build_model

from rawdet import Sensor
from rawdet.cli import main
from rawdet.d2 import (
    HubModel,
    RawMapper,
    RawPredictor,
    RawRCNN,
    Trainer,
    add_rawdet_config,
    attach_frontend,
    register_raw_dataset,
)
from rawdet.d2.config import load_config
from rawdet.d2.train import train
from tests.support.released_fixtures import FIXTURE_ROOT, FRAME_DIRECTORY

SCENE_PATH = str(FRAME_DIRECTORY / "scene.dng")
DATASET_ROOT = FIXTURE_ROOT / "0.4.0/datasets"
CONFIG_NAMES = """
    coco demo detr finetune frozen_detr nod quick raw_erf raw_gamma raw_naive raw_yj rgb
""".split()
CONFIG_DEFAULTS = {
    "INPUT.RAW.AS_SHOT_BALANCE": True,
    "INPUT.RAW.CACHE_DIR": "",
    "INPUT.RAW.DOWNSAMPLE": 0,
    "INPUT.RAW.ENLARGE": True,
    "INPUT.RAW.PATCH_SIZE": 0,
    "INPUT.RAW.RELIGHT.COLOR_EV": 0.5,
    "INPUT.RAW.RELIGHT.DEFECTS": False,
    "INPUT.RAW.RELIGHT.EV": (-5, 0),
    "INPUT.RAW.RELIGHT.MAX_READ_NOISE_GAIN": 2,
    "INPUT.RAW.RELIGHT.PROBABILITY": 0,
    "INPUT.RAW.RELIGHT.UNEVEN": 0,
    "INPUT.RAW.TEST_EV": 0,
    "MODEL.CLASS_NAMES": [],
    "MODEL.COMPILE": False,
    "MODEL.FRONTEND.ALLOW_UNTRAINED": False,
    "MODEL.FRONTEND.DEMOSAIC_IN_STEM": False,
    "MODEL.FRONTEND.FIT_STEPS": 0,
    "MODEL.FRONTEND.FREEZE_DETECTOR": False,
    "MODEL.FRONTEND.INPUT_SCALE": 0,
    "MODEL.FRONTEND.LR_FACTOR": 1,
    "MODEL.FRONTEND.NAME": "",
    "MODEL.FRONTEND.OPTIONS": {},
    "MODEL.FRONTEND.RESCALE": True,
    "MODEL.HUB.CLASS_LR_FACTOR": 1,
    "MODEL.HUB.FREEZE_BACKBONE": False,
    "MODEL.HUB.KNOWN_LR_FACTOR": 1,
    "SOLVER.BACKBONE_LR_FACTOR": 1,
    "SOLVER.OPTIMIZER": "SGD",
}


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_config_loads_by_name(name):
    assert load_config(name).MODEL.META_ARCHITECTURE in ("RawRCNN", "HubModel")


def test_config_has_documented_keys_and_defaults():
    cfg = get_cfg()
    add_rawdet_config(cfg)
    assert {key: reduce(getattr, key.split("."), cfg) for key in CONFIG_DEFAULTS} == CONFIG_DEFAULTS


def test_config_accepts_frontend_options():
    cfg = load_config("quick", ["MODEL.FRONTEND.OPTIONS.lmbda", 0.5])
    assert cfg.MODEL.FRONTEND.OPTIONS.lmbda == 0.5


def test_meta_architectures_and_trainer_extend_detectron2():
    assert META_ARCH_REGISTRY.get("RawRCNN") is RawRCNN
    assert META_ARCH_REGISTRY.get("HubModel") is HubModel
    assert issubclass(Trainer, DefaultTrainer)


def test_train_has_documented_parameters():
    arguments = inspect.signature(train).bind("config", progress=True).arguments
    assert arguments == {"cfg": "config", "progress": True}


def test_predictor_returns_instances():
    predictor = RawPredictor(str(FIXTURE_ROOT / "0.4.0/rcnn"))
    instances = predictor(SCENE_PATH)["instances"]
    assert predictor.class_names == ["person", "bicycle", "car"]
    assert instances.pred_classes.shape == (10,)


def test_mapper_and_attached_frontend_run_detectron2_model():
    overrides = ["MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.DEVICE", "cpu"]
    cfg = load_config(FIXTURE_ROOT / "0.4.0/rcnn/config.yaml", overrides)
    model = build_model(cfg)
    attach_frontend(model, "adaptive")
    for mapper in (RawMapper(is_train=False, min_sizes=[96], max_size=160), RawMapper(cfg, False)):
        (output,) = model.eval()([mapper({"file_name": SCENE_PATH})])
        assert output["instances"].image_size == (192, 288)


def test_register_raw_dataset_accepts_documented_keywords():
    register_raw_dataset(
        "released_interface",
        DATASET_ROOT / "bare/train.json",
        DATASET_ROOT / "bare/raw",
        sensor=Sensor(layout="GRBG", black=64, white=4095),
        annotations=None,
        label_frame="whole",
        match_folders=False,
    )
    assert len(DatasetCatalog.get("released_interface")) == 5


def test_environment_variables_locate_datasets_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(DATASET_ROOT))
    monkeypatch.setenv("RAWDET_CACHE", str(tmp_path / "custom_cache"))
    overrides = ["DATASETS.TRAIN", "dng_train", "DATASETS.TEST", "()"]
    main(["prepare", "--config-file", "quick", "--output", str(tmp_path / "output"), *overrides])
    assert any(path.is_file() for path in (tmp_path / "custom_cache").rglob("*"))
