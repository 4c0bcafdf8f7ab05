"""`attach_frontend` and `RawRCNN`."""

import pickle

import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetCatalog
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from rawdet.d2 import RawMapper, attach_frontend
from rawdet.d2.config import load_config
from rawdet.d2.data.catalog import register_discovered_datasets
from tests.support.helpers import TINY_MODEL_OVERRIDES, write_toy_dataset
from tests.support.tiny_models import write_lazy_config


def test_attach_frontend_keeps_lazy_config_model_picklable_and_trainable(tmp_path):
    write_toy_dataset()
    register_discovered_datasets()
    model = instantiate(LazyConfig.load(str(write_lazy_config(tmp_path))).model)
    original_keys = set(model.state_dict())
    model = pickle.loads(pickle.dumps(attach_frontend(model, "yeo_johnson")))
    assert set(model.state_dict()) == original_keys | {"frontend.lmbda"}

    mapper = RawMapper(is_train=True, mask_format="polygon")
    batch = [mapper(record) for record in DatasetCatalog.get("toy_train")[:2]]
    with EventStorage():
        sum(model(batch).values()).backward()
    assert model.frontend.lmbda.grad.isfinite()
    assert model.frontend.lmbda.grad != 0
    outputs = model.eval()(batch)
    assert [output["instances"].image_size for output in outputs] == [(64, 96), (64, 88)]


def test_preprocess_image_pads_after_frontend():
    model = build_model(load_config("raw_erf", TINY_MODEL_OVERRIDES))
    batch = [{"image": torch.rand(1, 40, 40)}, {"image": torch.rand(1, 20, 70)}]
    images = model.preprocess_image(batch).tensor
    assert images.shape == (2, 3, 64, 96)
    assert not images[1, :, 20:].any()
