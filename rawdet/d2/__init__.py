"""The Detectron2 extension. Importing it registers the datasets, `RawRCNN` and `HubModel`."""

from rawdet.d2 import bootstrap  # noqa: F401  must precede every use of Detectron2
from rawdet.d2.config import add_rawdet_config
from rawdet.d2.data.catalog import register_discovered_datasets, register_raw_dataset
from rawdet.d2.data.dataset_mapper import RawMapper
from rawdet.d2.engine.predictor import RawPredictor
from rawdet.d2.engine.trainer import Trainer
from rawdet.d2.modeling.hub_model import HubModel
from rawdet.d2.modeling.meta_arch import RawRCNN, attach_frontend

__all__ = [
    "HubModel",
    "RawMapper",
    "RawPredictor",
    "RawRCNN",
    "Trainer",
    "add_rawdet_config",
    "attach_frontend",
    "register_raw_dataset",
]

register_discovered_datasets()
