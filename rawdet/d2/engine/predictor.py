"""Inference with Detectron2 models, through the `Detector` and `DefaultPredictor` interfaces."""

from __future__ import annotations

import copy
import io
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import RetinaNet, StandardROIHeads
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from rawdet.d2.checkpoint.checkpointer import RawCheckpointer, build_checkpoint_metadata
from rawdet.d2.checkpoint.huggingface import load_hub_model, read_hub_checkpoint
from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.config.accessors import get_inference_size, is_hub_model
from rawdet.d2.config.lazy import (
    compute_lazy_model_fingerprint,
    is_lazy_config,
    load_lazy_config,
    set_lazy_config_path,
)
from rawdet.d2.config.loader import find_config, load_config
from rawdet.d2.modeling.frontend import build_frontend_from_config
from rawdet.d2.modeling.meta_arch import detach_frontend
from rawdet.d2.runs.directory import load_inference_config, load_trained_model
from rawdet.d2.runs.paths import CONFIG_FILE_NAME, FINAL_CHECKPOINT_NAME
from rawdet.d2.runs.provenance import compute_plugin_fingerprint, get_result_settings
from rawdet.detectors.inputs import DetectorInput
from rawdet.detectors.torch_detector import Architecture, DetectionTensors, TorchDetector
from rawdet.frontends.spec import RGB_FRONTEND
from rawdet.raw.resampling import InputSize
from rawdet.raw.sensor.config import SensorLike
from rawdet.utils.errors import RawError, StrPath
from rawdet.utils.output_directory import OutputDirectory
from rawdet.utils.torch_utils import resolve_device

# The methods that the ONNX export of a Faster R-CNN reimplements.
_INFERENCE_METHODS: dict[type, tuple[str, ...]] = {
    RPN: ("forward", "predict_proposals", "_decode_proposals"),
    StandardROIHeads: ("forward", "_forward_box"),
    FastRCNNOutputLayers: ("inference", "predict_boxes", "predict_probs"),
}


def _resolve_config(
    model: StrPath | CfgNode | None, lazy_config_path: StrPath | None = None
) -> CfgNode:
    """Return the config for the `model` argument of `load_run_detector`."""
    if isinstance(model, CfgNode):
        return model
    if lazy_config_path and model:
        return _resolve_lazy_config(Path(model), find_config(lazy_config_path))
    if model is None:
        return load_config("coco")
    if Path(model).suffix == ".pkl":
        return load_config("coco", ["MODEL.WEIGHTS", str(model)])
    return load_inference_config(model)


def _resolve_lazy_config(model_path: Path, config_path: Path) -> CfgNode:
    """Return the config for a run or checkpoint whose model the LazyConfig file defines."""
    if config_path.suffix != ".py":
        raise RawError(
            f"{config_path}: expected a LazyConfig (.py) file; omit the config for other runs"
        )
    # Other training scripts also write config.yaml, so it alone does not identify a rawdet run.
    has_config = model_path.with_name(CONFIG_FILE_NAME).is_file()
    if model_path.is_file() and not (has_config and "rawdet" in read_checkpoint(str(model_path))):
        return load_config(config_path, ["MODEL.WEIGHTS", str(model_path)])
    cfg = load_inference_config(model_path)
    if not is_lazy_config(cfg):
        raise RawError(
            f"{model_path}: was not trained with a LazyConfig; omit the config {config_path}"
        )
    set_lazy_config_path(cfg, config_path)
    if (
        model_path.is_dir()
        and compute_lazy_model_fingerprint(load_lazy_config(cfg)) != cfg.LAZY.MODEL
    ):
        raise RawError(
            f"{config_path}: defines another `model` or `optimizer` than {model_path} was trained "
            f"with; pass the original file, or pass the checkpoint {cfg.MODEL.WEIGHTS} as the "
            "model to skip this check"
        )
    return cfg


def load_run_detector(
    model: StrPath | CfgNode | None,
    device: str | None = None,
    size: int | None = None,
    bfloat16: bool | None = None,
    lazy_config_path: StrPath | None = None,
) -> TorchDetector:
    """Load the detector of a training run or a config.

    Args:
        model: A run directory, a checkpoint, a config, or None; see `RawPredictor`.
        device: A torch device name. Defaults to the config's `MODEL.DEVICE`.
        size: The short edge of the network input in pixels, as in `load_detector`.
        bfloat16: Whether a hub model runs in bfloat16. For other models, False disables mixed
            precision. None chooses automatically.
        lazy_config_path: The LazyConfig file that the model was trained with. It is executed.

    Returns:
        A `HubDetector` for a hub model, and otherwise a `Detectron2Detector`.

    Raises:
        RawError: If `bfloat16` is true for a model that is not a hub model, or if the LazyConfig
            does not match the run.
    """
    cfg = _resolve_config(model, lazy_config_path)
    if is_hub_model(cfg):
        return _load_hub_detector(cfg, device or cfg.MODEL.DEVICE, size, bfloat16)
    if bfloat16:
        raise RawError(f"{cfg.MODEL.WEIGHTS}: only hub models run in bfloat16; omit that option")
    return Detectron2Detector(cfg, device, size, force_float32=bfloat16 is False)


def _load_hub_detector(
    cfg: CfgNode, device: str, size: int | None, bfloat16: bool | None
) -> TorchDetector:
    # These modules import transformers, which is optional.
    from rawdet.detectors.huggingface.detector import HubDetector, ModelComponents
    from rawdet.detectors.huggingface.serialization import PreprocessingConfig

    weights_path = cfg.MODEL.WEIGHTS
    frontend_name = cfg.MODEL.FRONTEND.NAME
    frontend = None
    if frontend_name:
        frontend = build_frontend_from_config(cfg)
        # The container adds the "frontend." prefix that the checkpoint's keys have.
        checkpointer = RawCheckpointer(nn.ModuleDict({"frontend": frontend}), cfg)
        checkpointer.load_for_inference(weights_path, read_hub_checkpoint(weights_path))
    preprocessing = PreprocessingConfig(
        frontend_name or RGB_FRONTEND,
        build_checkpoint_metadata(cfg)["options"],
        cfg.INPUT.RAW.AS_SHOT_BALANCE,
        trained_size=get_inference_size(cfg),
    )
    components = ModelComponents(partial(load_hub_model, weights_path), preprocessing, frontend)
    detector = HubDetector(weights_path, size, device, bfloat16, components)
    detector.cfg = cfg
    return detector


def get_architecture(model: nn.Module) -> Architecture:
    """Classify a Detectron2 model by the inference code that it runs."""
    if isinstance(model, RetinaNet):
        return Architecture.RETINANET
    roi_heads = getattr(model, "roi_heads", None)
    if roi_heads is None:
        return Architecture.UNKNOWN
    is_standard = (
        _inherits_inference(model.proposal_generator, RPN)
        and _inherits_inference(roi_heads, StandardROIHeads)
        and _inherits_inference(roi_heads.box_predictor, FastRCNNOutputLayers)
    )
    return Architecture.FASTER_RCNN if is_standard else Architecture.OTHER_RCNN


def _inherits_inference(module: object, base_class: type) -> bool:
    """Return whether `module` is a `base_class` that overrides none of its inference methods."""
    return isinstance(module, base_class) and all(
        getattr(type(module), name) is getattr(base_class, name)
        for name in _INFERENCE_METHODS[base_class]
    )


class Detectron2Detector(TorchDetector):
    """A `Detector` for any Detectron2 model that predicts boxes.

    Args:
        model: A run directory, a checkpoint, a config, or None; see `RawPredictor`.
        device: A torch device name. Defaults to the config's `MODEL.DEVICE`.
        size: The short edge of the network input in pixels, as in `load_detector`.
        force_float32: Whether to disable autocast. By default, a model that was trained in mixed
            precision also runs in mixed precision on a GPU.

    Attributes:
        model: The Detectron2 model, without its front-end.
        cfg: The model's config, with the `device` and `size` arguments applied.
    """

    run_file_names = (FINAL_CHECKPOINT_NAME, CONFIG_FILE_NAME)

    def __init__(
        self,
        model: StrPath | CfgNode | None = None,
        device: str | None = None,
        size: int | None = None,
        force_float32: bool = False,
    ) -> None:
        cfg = _resolve_config(model).clone()
        cfg.defrost()
        torch_device = resolve_device(device or cfg.MODEL.DEVICE)
        cfg.MODEL.DEVICE = str(torch_device)
        if size is not None:
            input_size = InputSize.from_short_edge(size)
            cfg.INPUT.MIN_SIZE_TEST = input_size.min_size
            cfg.INPUT.MAX_SIZE_TEST = input_size.max_size
            cfg.INPUT.RAW.DOWNSAMPLE = input_size.downsample
            cfg.INPUT.RAW.ENLARGE = input_size.enlarge
        self.model, self.cfg = load_trained_model(cfg)
        super().__init__(
            list(self.cfg.MODEL.CLASS_NAMES),
            get_inference_size(cfg),
            cfg.MODEL.FRONTEND.NAME or RGB_FRONTEND,
            detach_frontend(self.model),
            torch_device,
            cfg.INPUT.RAW.AS_SHOT_BALANCE,
        )
        self.architecture = get_architecture(self.model)
        self._is_autocast_enabled = (
            torch_device.type == "cuda" and cfg.SOLVER.AMP.ENABLED and not force_float32
        )
        if roi_heads := getattr(self.model, "roi_heads", None):
            # Only boxes are returned, and 100 masks of 24 megapixels would take gigabytes.
            roi_heads.mask_on = False
            roi_heads.keypoint_on = False

    def network(self, images: Tensor) -> list[DetectionTensors]:
        """Return the boxes, scores and classes for each of the (N, 3, H, W) RGB `images`."""
        images = self._convert_channel_order(images)
        if torch.jit.is_tracing():  # post-processing would record the image size as a constant
            results = self.model.inference([{"image": images[0]}], do_postprocess=False)
        else:
            with torch.autocast("cuda", enabled=self._is_autocast_enabled):
                outputs = self.model([{"image": image} for image in images])
            results = [output["instances"] for output in outputs]
        return [
            (instances.pred_boxes.tensor, instances.scores, instances.pred_classes)
            for instances in results
        ]

    def _convert_channel_order(self, images: Tensor) -> Tensor:
        """Convert (N, 3, H, W) RGB images to the model's `INPUT.FORMAT`."""
        return images.flip(1) if self.cfg.INPUT.FORMAT == "BGR" else images

    def get_feature_stages(self) -> list[nn.Module]:
        """Return the modules that `extract_features` runs: the backbone alone."""
        return [self.model.backbone]

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the backbone's feature maps for the (N, 3, H, W) RGB `images`."""
        batched_inputs = [{"image": image} for image in self._convert_channel_order(images)]
        image_list = self.model.preprocess_image(batched_inputs)
        return list(self.model.backbone(image_list.tensor).values())

    def get_result_settings(self) -> object:
        """Return the config values and the plugin fingerprint that affect the detections."""
        settings = get_result_settings(self.cfg) | {"MODEL.WEIGHTS": None}
        return settings, compute_plugin_fingerprint(self.cfg)

    def load_trainable_copy(self) -> TorchDetector:
        """Return a shallow copy whose model is reloaded without inference optimizations."""
        detector = copy.copy(self)
        detector.model = load_trained_model(self.cfg, trainable=True)[0]
        detach_frontend(detector.model)
        return detector

    def save_run(self, output_directory: OutputDirectory) -> None:
        """Write the checkpoint and the config of a trainable copy, as a run directory."""
        state_dict = self.model.state_dict()
        if self.frontend is not None:
            state_dict |= self.frontend.state_dict(prefix="frontend.")
        buffer = io.BytesIO()
        torch.save({"model": state_dict, "rawdet": build_checkpoint_metadata(self.cfg)}, buffer)
        output_directory.write_bytes(FINAL_CHECKPOINT_NAME, buffer.getbuffer())
        cfg = self.cfg.clone()
        cfg.MODEL.WEIGHTS = str(output_directory.directory / FINAL_CHECKPOINT_NAME)
        cfg.OUTPUT_DIR = str(output_directory.directory)
        output_directory.write_text(CONFIG_FILE_NAME, cfg.dump())


class RawPredictor:
    """The equivalent of Detectron2's `DefaultPredictor` for RAW files.

    Args:
        model: A run directory, a checkpoint in a run directory, or a config. Defaults to the model
            zoo's COCO Faster R-CNN with the `adaptive` front-end. A `.pkl` path is read as a local
            copy of that model's weights.
        device: A torch device name, such as "cpu" or "cuda:1". Defaults to the `MODEL.DEVICE` of a
            config, and otherwise to the GPU if there is one.
        size: The short edge of the network input in pixels, or 0 to keep each frame's size.
            Defaults to the model's test size.

    Attributes:
        detector: The underlying `Detector`. Its attributes, such as `class_names`, are also
            available on the predictor.
    """

    def __init__(
        self,
        model: StrPath | CfgNode | None = None,
        device: str | None = None,
        size: int | None = None,
    ) -> None:
        self.detector = load_run_detector(model, device, size)

    def __getattr__(self, name: str) -> Any:
        # `self.detector` would recurse while the instance is being copied or unpickled.
        return getattr(object.__getattribute__(self, "detector"), name)

    def __call__(
        self, source: DetectorInput, sensor: SensorLike | None = None
    ) -> dict[str, Instances]:
        """Detect objects in one frame.

        Args:
            source: A RAW file's path or bytes, a `RawFrame`, or an (H, W) mosaic array or tensor.
            sensor: The sensor config of a mosaic file or array: a `Sensor`, a mapping of its keys,
                or the path of a sensor.yaml.

        Returns:
            A dict whose "instances" has `pred_boxes`, `scores` and `pred_classes`, on the CPU.
            Boxes are in the pixels of the upright, full-size frame.
        """
        detections = self.detect(source, sensor)
        instances = Instances(
            detections.sensor_size,
            pred_boxes=Boxes(torch.from_numpy(detections.boxes)),
            scores=torch.from_numpy(detections.scores),
            pred_classes=torch.from_numpy(detections.classes),
        )
        return {"instances": instances}
