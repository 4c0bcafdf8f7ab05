"""Saving and loading checkpoints. Mismatched weights raise an error instead of a warning."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from fvcore.common.checkpoint import Checkpointer
from torch import nn

from rawdet.d2.checkpoint.frozen_detector import REFERENCE_KEY, store_frozen_detector
from rawdet.d2.checkpoint.huggingface import DETECTOR_PREFIX, load_hub_model, read_hub_checkpoint
from rawdet.d2.checkpoint.loading import (
    CHECKPOINT_FORMAT_VERSION,
    REFERENCE_FORMAT_VERSION,
    Checkpoint,
    read_checkpoint,
    remap_class_head,
)
from rawdet.d2.checkpoint.migration import migrate_optimizer_state
from rawdet.d2.config.accessors import get_frontend_options
from rawdet.d2.modeling.hub_model import HubModel
from rawdet.d2.runs.paths import (
    LAST_CHECKPOINT_FILE_NAME,
    find_latest_checkpoint,
    open_run_directory,
    unwrap_write_errors,
)
from rawdet.detectors.huggingface.portable import remove_outdated_model
from rawdet.frontends import get_frontend_builder
from rawdet.utils.errors import RawError
from rawdet.utils.huggingface import parse_hub_name

_FRONTEND_PREFIX = "frontend."
_RESNET_BLOCK_KEY_PATTERN = re.compile(r"backbone\.(.*\.)?(stem|res\d\.\d+)\.conv1\.weight")


def build_checkpoint_metadata(cfg: CfgNode) -> dict[str, Any]:
    """Return the "rawdet" checkpoint entry for `cfg`: format, front-end, options and classes."""
    frontend_name = cfg.MODEL.FRONTEND.NAME
    options = get_frontend_options(cfg)
    if frontend_name:
        parameters = inspect.signature(get_frontend_builder(frontend_name)).parameters
        if "input_scale" in parameters:
            options.setdefault("input_scale", parameters["input_scale"].default)
    return {
        "format": CHECKPOINT_FORMAT_VERSION,
        "frontend": frontend_name,
        "options": options,
        "classes": list(cfg.MODEL.CLASS_NAMES),
    }


class RawCheckpointer(DetectionCheckpointer):
    """A `DetectionCheckpointer` that saves atomically, validates weights and executes no pickle.

    A frozen hub detector is stored once in the run, and the checkpoints refer to it. Other models
    are always saved in full, because Detectron2 would load their checkpoints with only a warning.

    Args:
        model: the model to save and to load into.
        cfg: the model's config. Checkpoints are saved in its OUTPUT_DIR.
        **checkpointables: other objects with a state dict, such as the optimizer.

    Attributes:
        metadata: the "rawdet" entry that `save` writes.
        loaded_metadata: the "rawdet" entry that `load` last read.
        allow_untrained: whether inference may use a front-end missing from the checkpoint.
        is_rgb_pretrained: whether the weights that `load` read were trained without a front-end.
        has_trained_frontend: whether `load` found weights for the config's front-end.
    """

    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.metadata = build_checkpoint_metadata(cfg)
        if isinstance(self.model, HubModel):
            self.metadata["architecture"] = self.model.architecture
        self._is_frozen_hub_model = (
            isinstance(self.model, HubModel) and cfg.MODEL.FRONTEND.FREEZE_DETECTOR
        )
        self.allow_untrained = cfg.MODEL.FRONTEND.ALLOW_UNTRAINED
        self.is_rgb_pretrained = False
        self.has_trained_frontend = False
        self.loaded_metadata: dict[str, Any] = {}

    def save(self, name: str, **extras: Any) -> None:
        """Save a checkpoint atomically, and point `last_checkpoint` to it.

        Args:
            name: the file name, without ".pth".
            **extras: additional entries, such as `iteration`.

        Raises:
            RawError: if the write fails, or would replace a file that rawdet did not write.
        """
        if not self.save_dir or not self.save_to_disk:
            return
        states = {key: item.state_dict() for key, item in self.checkpointables.items()}
        self.save_weights(name, **states | extras)
        self.tag_last_checkpoint(f"{name}.pth")
        self._remove_outdated_model()  # `last_checkpoint` may now select another checkpoint

    def save_weights(self, name: str, **extras: Any) -> None:
        """Like `save`, without the checkpointables and without changing `last_checkpoint`.

        Args:
            name: the file name, without ".pth".
            **extras: additional entries, such as `iteration`.
        """
        if not self.save_dir or not self.save_to_disk:
            return
        state_dict = self.model.state_dict()
        metadata = self.metadata
        if self._is_frozen_hub_model:
            for key in [key for key in state_dict if key.startswith(DETECTOR_PREFIX)]:
                del state_dict[key]
            metadata = metadata | {
                "format": REFERENCE_FORMAT_VERSION,
                REFERENCE_KEY: {
                    "digest": store_frozen_detector(self.save_dir, self.model.detector),
                    "source": self._get_detector_source(),
                },
            }
        checkpoint = {"model": state_dict, **extras, "rawdet": metadata}
        file_name = f"{name}.pth"
        self.logger.info("Saving checkpoint to %s", Path(self.save_dir, file_name))
        with (
            open_run_directory(self.save_dir).write_atomically(file_name) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            with unwrap_write_errors():
                torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        self._remove_outdated_model()

    def _get_detector_source(self) -> str:
        """Return the hub name or absolute path of the model from which the detector was loaded."""
        if reference := self.loaded_metadata.get(REFERENCE_KEY):
            return reference["source"]
        source = self.model.initial_weights_path
        return source if parse_hub_name(source) else os.path.abspath(source)

    def _remove_outdated_model(self) -> None:
        remove_outdated_model(open_run_directory(self.save_dir), self._is_frozen_hub_model)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        """Write the `last_checkpoint` file, and record it in the `OutputDirectory` manifest.

        Args:
            last_filename_basename: the checkpoint's file name, relative to `save_dir`.
        """
        open_run_directory(self.save_dir).write_text(
            LAST_CHECKPOINT_FILE_NAME, last_filename_basename
        )

    def has_checkpoint(self) -> bool:
        """Return whether `save_dir` contains a checkpoint, even without `last_checkpoint`."""
        return bool(self.get_checkpoint_file())

    def get_checkpoint_file(self) -> str:
        """Return the path of the latest checkpoint, or "" if there is none."""
        return str(find_latest_checkpoint(Path(self.save_dir)) or "")

    def read_checkpoint(self, path: str) -> Checkpoint:
        """Read the checkpoint at `path` (a file, URL or hub name), without modifying the model."""
        if not isinstance(self.model, HubModel):
            return read_checkpoint(path)
        if path != self.model.initial_weights_path:
            checkpoint = read_checkpoint(path)
            if REFERENCE_KEY in checkpoint.get("rawdet", {}):
                detector = load_hub_model(path)[0]
                checkpoint["model"].update(detector.state_dict(prefix=DETECTOR_PREFIX))
            return checkpoint
        # The detector already has these weights, with keys renamed by transformers and the head
        # resized for its classes. Only the front-end's weights are taken from the file.
        checkpoint = read_hub_checkpoint(path)
        frontend_state = {
            key: tensor
            for key, tensor in checkpoint["model"].items()
            if key.startswith(_FRONTEND_PREFIX)
        }
        detector_state = self.model.detector.state_dict(prefix=DETECTOR_PREFIX)
        return checkpoint | {"model": detector_state | frontend_state}

    def load(self, path: str, checkpointables: list[str] | None = None) -> Checkpoint:
        """Load weights for training. They may cover only the backbone, or have other classes.

        The weights of a different front-end are discarded.

        Args:
            path: a path, URL or hub name. If it is empty, nothing is loaded.
            checkpointables: the names of the other objects to restore. None restores all of them.

        Returns:
            The checkpoint's remaining entries, such as "iteration".

        Raises:
            RawError: if the weights are incompatible with the model, or if a requested trainer or
                optimizer state is missing.
        """
        if not path:
            return Checkpointer.load(self, path)
        self.logger.info("Loading %s", path)
        checkpoint = self.read_checkpoint(path)
        self.loaded_metadata = checkpoint.get("rawdet", {})
        self.is_rgb_pretrained = not _has_frontend(checkpoint)
        if checkpoint.get("rawdet", self.metadata)["frontend"] != self.metadata["frontend"]:
            for key in _filter_frontend_keys(checkpoint["model"]):
                del checkpoint["model"][key]
        self.has_trained_frontend = bool(_filter_frontend_keys(checkpoint["model"]))
        if self.metadata["classes"] and not isinstance(self.model, HubModel):
            remap_class_head(checkpoint, self.model.state_dict(), self.metadata["classes"])

        missing_keys = self._load_weights(path, checkpoint).missing_keys
        missing_block_keys = list(filter(_RESNET_BLOCK_KEY_PATTERN.fullmatch, missing_keys))
        loaded_keys = self.model.state_dict().keys() - missing_keys
        if missing_block_keys or not loaded_keys:
            example_key = (missing_block_keys or missing_keys)[0]
            raise RawError(f"{path}: lacks {example_key}; it is for another backbone")

        requested_keys = list(self.checkpointables if checkpointables is None else checkpointables)
        if any(key in requested_keys and key not in checkpoint for key in ("trainer", "optimizer")):
            raise RawError(
                f"{path}: holds no optimizer state to resume; "
                "give it as MODEL.WEIGHTS to a run in a new OUTPUT_DIR"
            )
        if "optimizer" in requested_keys:
            migrate_optimizer_state(checkpoint)
        for key in requested_keys:
            if key in checkpoint:
                self.checkpointables[key].load_state_dict(checkpoint.pop(key))
        return checkpoint

    def load_for_inference(self, path: str, checkpoint: Checkpoint) -> None:
        """Load weights for evaluation or prediction, which requires all of the model's weights.

        Weights trained without a front-end are accepted if the config's front-end works untrained,
        or if `allow_untrained` is set.

        Args:
            path: the checkpoint's source, for error messages.
            checkpoint: the result of `read_checkpoint`.

        Raises:
            RawError: if a weight is missing or has another shape, or if the checkpoint's front-end
                or its options differ from the config's.
        """
        saved_metadata = checkpoint.get("rawdet", {})
        has_frontend = _has_frontend(checkpoint)
        frontend = getattr(self.model, "frontend", None)
        if saved_metadata.get("frontend") and any(
            saved_metadata[key] != self.metadata[key] for key in ("frontend", "options")
        ):
            raise RawError(
                f"{path}: was trained with front-end {_format_frontend(saved_metadata)}, but the "
                f"config has {_format_frontend(self.metadata)}; use the run's own config.yaml"
            )
        incompatible_keys = self._load_weights(path, checkpoint)
        missing_keys = incompatible_keys.missing_keys
        if frontend is not None and not has_frontend:
            missing_keys = [key for key in missing_keys if not key.startswith(_FRONTEND_PREFIX)]
            accepts_untrained = self.allow_untrained or getattr(frontend, "works_untrained", False)
            if not missing_keys and not accepts_untrained:
                raise RawError(
                    f"{path}: was not trained with front-end {self.metadata['frontend']!r}; "
                    "train it, use 'adaptive', or set MODEL.FRONTEND.ALLOW_UNTRAINED True"
                )
        if unexpected_keys := _filter_frontend_keys(incompatible_keys.unexpected_keys):
            raise RawError(
                f"{path}: holds {unexpected_keys[0]}, which belongs to another front-end than "
                f"{_format_frontend(self.metadata)}"
            )
        if missing_keys:
            raise RawError(
                f"{path}: lacks {len(missing_keys)} of the model's weights, such as "
                f"{missing_keys[0]}; set MODEL.WEIGHTS to a checkpoint trained with this config"
            )

    def _load_weights(self, path: str, checkpoint: Checkpoint) -> Any:
        """Load the model's weights, raise on a shape mismatch, and return the incompatible keys."""
        try:
            incompatible_keys = self._load_model(checkpoint)
        except ValueError as error:  # from Detectron2's matching of keys by suffix
            raise RawError(f"{path}: does not fit this model ({error})") from error
        if incompatible_keys.incorrect_shapes:
            key, saved_shape, expected_shape = incompatible_keys.incorrect_shapes[0]
            raise RawError(
                f"{path}: {key} has shape {saved_shape}, but this config needs {expected_shape}"
            )
        return incompatible_keys


def _filter_frontend_keys(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.startswith(_FRONTEND_PREFIX)]


def _has_frontend(checkpoint: Checkpoint) -> bool:
    frontend_name = checkpoint.get("rawdet", {}).get("frontend")
    return bool(frontend_name) or any(_FRONTEND_PREFIX in key for key in checkpoint["model"])


def _format_frontend(metadata: dict[str, Any]) -> str:
    """Format a front-end's name and options, as in `'gamma' (rescale=True)`."""
    name = repr(metadata["frontend"] or "none")
    options = ", ".join(f"{key}={value}" for key, value in metadata["options"].items())
    return f"{name} ({options})" if options else name
